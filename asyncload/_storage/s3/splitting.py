"""Cutting the rest of a listing into pieces that can be listed at once. Plain policy.

S3 lists 1,000 names a round trip, in order. After a full page, what remains is split by folder if
there are large folders, and otherwise by guessing the next characters of the names. The pieces
cover everything exactly once whatever the guesses; a bad guess costs one empty request.
"""

from typing import NamedTuple

_LAST = "\U0010ffff"
_FEW_FOLDERS = 20  # on a page; with more, a request for each folder would cost more than it saves
_DIGITS = frozenset("0123456789")


class Piece(NamedTuple):
    prefix: str
    delimited: bool = False  # folders come back as names that end in "/"
    after: str = ""
    before: str | None = None
    token: str | None = None
    past: str | None = None  # names that begin so belong to another piece

    def holds(self, name: str) -> bool:
        if name <= self.after or (self.past is not None and name.startswith(self.past)):
            return False
        return self.before is None or name < self.before


def rest(piece: Piece, names: list[str], token: str, split: bool) -> list[Piece]:
    """What is left of `piece` after a page that held these sorted names and was not the last."""
    if piece.before is not None and names and names[-1] >= piece.before:
        return []
    onward = [piece._replace(token=token)]
    if not split or piece.before is not None or len(names) < 2 or not piece.holds(names[0]):
        return onward
    last, start = names[-1], len(piece.prefix)
    if len(last.encode("utf-8", "surrogatepass")) > 1000:  # S3 refuses markers over 1,024 bytes
        return onward
    if not piece.delimited and (cut := last.find("/", start)) >= 0:
        folders = {name[: name.find("/", start) + 1] for name in names}
        if len(folders) <= _FEW_FOLDERS:
            return [Piece(last[: cut + 1], after=last), Piece(piece.prefix, True, last)]
    if piece.token is None:  # two pages are too few to be worth guessing about
        return onward
    return _by_character(piece, names) or onward


def _by_character(piece: Piece, names: list[str]) -> list[Piece]:
    last, delimited = names[-1], piece.delimited
    varies = next((i for i, c in enumerate(last) if names[0][i : i + 1] != c), len(last) - 1)
    seen = {c for name in names for c in name[varies : varies + 2] if c.isascii() and c.isalnum()}
    # One step of the character before the first that varies is worth a page or more.
    at = max(varies - 1, len(piece.prefix))
    if at == varies and len({name[at : at + 1] for name in names}) > 3:
        return []
    pieces: list[Piece] = []
    stem = last
    for depth in (at, at - 1):
        # Some servers refuse a prefix whose last folder is "." or "..".
        if depth < len(piece.prefix) or not last[depth].isalnum() or last[:depth].endswith("."):
            break
        if not pieces:
            pieces.append(Piece(last[: depth + 1], delimited, last))
        stem, previous = last[:depth], last[depth]
        for guess in sorted(c for c in seen | _DIGITS if c > previous):
            if ord(guess) > ord(previous) + 1:
                pieces.append(_beyond(stem, stem + previous, delimited, stem + guess))
            pieces.append(Piece(stem + guess, delimited))
            previous = guess
        pieces.append(_beyond(stem, stem + previous, delimited))
    if pieces and stem != piece.prefix:
        pieces.append(_beyond(piece.prefix, stem, delimited))
    return pieces


def _beyond(prefix: str, past: str, delimited: bool, before: str | None = None) -> Piece:
    return Piece(prefix, delimited, past + _LAST, before, past=past)
