"""Listing an object store's keys with many requests in flight, whatever its protocol.

A store lists about 1,000 names a round trip. After a full page, what remains is cut into pieces.

Where keys are known to come in byte order, a piece can start after any name. The rest is split by
folder if there are large folders, and otherwise by guessing the next characters of the names. The
pieces cover everything exactly once whatever the guesses; a bad guess costs one empty request.

Other servers order by folder, or not at all, and "after" means something else to each. There a
piece is always a whole folder, followed to its end by the server's own tokens.
"""

import asyncio
import functools
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from typing import NamedTuple, TypeVar

from asyncload._storage.base import Info, Skip, StorageError

Step = TypeVar("Step")

MAX_PAGE_BYTES = 32 << 20  # 5,000 keys of the greatest length, all escaped, take 20 MB
_WIDTH = 64
_LAST = "\U0010ffff"
_FEW_FOLDERS = 20  # on a page; with more, a request for each folder would cost more than it saves
_DIGITS = frozenset("0123456789")


class ListingPage(NamedTuple):
    """One reply to a listing request."""

    files: list[tuple[str, int, str | None]]  # key, size, version
    folders: list[str]
    token: str | None  # None on the last page
    byte_order: bool = False  # whether this server is known to list keys in byte order


class Piece(NamedTuple):
    """A part of the key space, and how far its listing has come."""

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


def list_keys(
    root: str,
    folder: str,
    fetch: Callable[[Piece], Awaitable[ListingPage]],
    *,
    recursive: bool,
    prefix: str = "",
    skip: Skip = None,
    whole_folders: bool = False,
) -> AsyncIterator[list[Info]]:
    """`Backend.list` for the keys in `folder`. A key's URL is `root` and the key.

    `whole_folders` is for servers that refuse a prefix unless it ends in a slash.
    """
    start = folder + prefix
    unfinished = 1
    followed: set[Piece] = set()
    is_skipped = skipped_below(folder, skip if recursive else None)

    async def take(piece: Piece) -> tuple[list[Info], list[Piece]]:
        nonlocal unfinished
        files, folders, token, byte_order = await fetch(piece)
        keys = [key for key, _, _ in files]
        if byte_order and keys != sorted(keys):
            raise StorageError("other", root + folder, "the server's listing is out of order")
        more = []
        if token is not None:
            if piece in followed:
                raise StorageError("other", root + folder, "its listing goes round in a circle")
            followed.add(piece)
            names = sorted(keys + folders)
            split = unfinished < _WIDTH // 2 or any(map(is_skipped, names[-1:]))
            if byte_order:
                more = _rest(piece, names, token, split)
            elif split and piece.token is None and _has_large_folders(piece, names):
                files, more = [], [piece._replace(delimited=True)]  # which gives these again
            else:
                more = [piece._replace(token=token)]
        if piece.after or piece.before is not None or not piece.prefix.startswith(start):
            files = [file for file in files if piece.holds(file[0]) and file[0].startswith(start)]
            folders = [name for name in folders if piece.holds(name) and name.startswith(start)]
        folders = [name for name in folders if name != folder]
        page = [
            Info(root + key, size, version)
            for key, size, version in files
            if key[-1] != "/" and not is_skipped(key)
        ]
        if recursive:
            more += [Piece(name) for name in folders]
        else:
            page += [Info(root + name, 0, None, True) for name in folders]
        more = [later for later in more if not is_skipped(later.prefix)]
        unfinished += len(more) - 1
        return page, more

    return fan_out(Piece(folder if whole_folders else start, not recursive), take, _WIDTH)


def skipped_below(folder: str, skip: Skip) -> Callable[[str], bool]:
    """A test of whether a key lies in a subfolder of `folder` whose name `skip` takes."""
    if skip is None:
        return lambda _: False

    @functools.lru_cache(maxsize=1024)
    def is_skipped(parent: str) -> bool:
        return any(map(skip, parent[len(folder) :].split("/")[:-1]))

    return lambda key: is_skipped(key[: key.rfind("/") + 1])


def _has_large_folders(piece: Piece, names: list[str]) -> bool:
    """Whether a full page of these names shows that listing folder by folder would be quicker."""
    if piece.delimited:
        return False
    start = len(piece.prefix)
    folders = {name[: name.find("/", start) + 1] for name in names}
    return any(folders) and len(folders) <= _FEW_FOLDERS


def _rest(piece: Piece, names: list[str], token: str, split: bool) -> list[Piece]:
    """What is left of `piece` after a page that held these sorted names and was not the last."""
    if piece.before is not None and names and names[-1] >= piece.before:
        return []
    onward = [piece._replace(token=token)]
    if not split or piece.before is not None or len(names) < 2 or not piece.holds(names[0]):
        return onward
    last, start = names[-1], len(piece.prefix)
    if len(last.encode("utf-8", "surrogatepass")) > 1000:  # S3 refuses markers over 1,024 bytes
        return onward
    if (cut := last.find("/", start)) >= 0 and _has_large_folders(piece, names):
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


async def fan_out(
    first: Step, take: Callable[[Step], Awaitable[tuple[list[Info], Iterable[Step]]]], width: int
) -> AsyncIterator[list[Info]]:
    """Run a listing's steps, `width` at a time, and yield their pages. Each may give more steps.

    The first failure, or closing the iterator, cancels the steps in flight.
    """
    waiting = [first]
    running: set[asyncio.Future[tuple[list[Info], Iterable[Step]]]] = set()
    done: asyncio.Queue[asyncio.Future[tuple[list[Info], Iterable[Step]]]] = asyncio.Queue()
    try:
        while waiting or running:
            while waiting and len(running) < width:
                task = asyncio.ensure_future(take(waiting.pop()))
                task.add_done_callback(done.put_nowait)
                running.add(task)
            finished = await done.get()
            running.remove(finished)
            page, more = finished.result()
            waiting += more
            if page:
                yield page
    finally:
        for unfinished in running:
            unfinished.cancel()
        await asyncio.gather(*running, return_exceptions=True)
