"""What the names of array files say: which belong side by side, and which are shards of one."""

import re

from asyncload._errors import redact, show
from asyncload._sources.listing import absolute
from asyncload._sources.strings import common_start
from asyncload._storage.base import Info

Name = tuple[str, ...]  # runs of letters, and numbers without their leading zeros

_DIGITS = "0123456789"
_TOKEN = re.compile(r"[0-9]+|[^\W0-9_]+")
# What writers number or hash their shards by.
_SERIAL = re.compile(r"(?=[0-9a-f-]*[0-9])\b[0-9a-f][0-9a-f-]{6,}[0-9a-f](?![a-z])|[0-9]+")
# A number that only tells two views apart, as in x1 and x2, follows a word other than these.
_SHARD_NUMBER = re.compile(
    r"(?:^|[^a-z0-9]|shard|part|chunk|batch|split|file|data|train|val|test|tokens)[0-9]|0[0-9]"
)


def look_like_shards(urls: list[str], in_list: bool) -> bool:
    """Whether these names differ only in their numbers, other than a tuple such as (x1, x2)."""
    names = [redact(url).lower() for url in urls]
    if len(set(names)) == 1 or len({_SERIAL.sub("0", n.replace("_", "-")) for n in names}) > 1:
        return False
    start = common_start(names).rfind("/") + 1
    return in_list or len(names) > 2 or any(_SHARD_NUMBER.search(n[start:]) for n in names)


def pair_by_name(found: dict[str, list[Info]]) -> dict[str, list[Info]]:
    """Each pattern's files, ordered so that the nth of every pattern is the same shard.

    The order is that of the first pattern's files. A file with no partner is an error.
    """
    if len({len(infos) for infos in found.values()}) > 1:
        listing = ", ".join(f"{len(infos):,} for {show(url)}" for url, infos in found.items())
        raise ValueError(f"the arrays must have the same number of files, but there are {listing}")
    (first, leaders), *others = found.items()
    paired = {first: leaders}
    for pattern, infos in others:
        names = _shard_names(leaders)
        partners = dict(zip(_shard_names(infos), infos, strict=True))
        paired[pattern] = []
        for leader, name in zip(leaders, names, strict=True):
            partner = partners.pop(name, None)
            if partner is None or _contradict(_numbers(first, leader), _numbers(pattern, partner)):
                raise ValueError(
                    f"shards read side by side are paired by name, but nothing in {show(pattern)} "
                    f"is named like {show(leader.url)}. Add the shard if it is missing, or pair "
                    "them yourself: sum(arrays(pair) for pair in zip(xs, ys))"
                )
            paired[pattern].append(partner)
    return paired


def _shard_names(infos: list[Info]) -> list[Name]:
    """What tells each of one pattern's files from the rest: its path less what all paths share."""
    paths = [redact(info.url) for info in infos]
    names = [_tokens(middle) for middle in _middles(paths, paths)]
    if len({len(name) for name in names}) == 1:
        varying = [at for at, column in enumerate(zip(*names, strict=True)) if len(set(column)) > 1]
        return [tuple(name[at] for at in varying) for name in names]
    shared = {word for word in set(names[0]).intersection(*names) if word[0] not in _DIGITS}
    return [tuple(token for token in name if token not in shared) for name in names]


def _numbers(pattern: str, info: Info) -> Name:
    """The numbers in a file's path that the pattern's wildcards and braces stand for."""
    path, spelt = redact(info.url), redact(absolute(pattern))
    [middle] = _middles([path], [path, spelt]) if path != spelt else [""]
    return tuple(token for token in _tokens(middle) if token[0] in _DIGITS)


def _contradict(one: Name, other: Name) -> bool:
    """Whether two files are numbered alike and by other numbers, as 2023-01 and 2024-01 are."""
    return len(one) == len(other) and one != other


def _middles(paths: list[str], texts: list[str]) -> list[str]:
    """The paths without the start and end that all the texts share. No number is cut in two."""
    start = len(common_start(texts).rstrip(_DIGITS))
    end = len(common_start([text[start:][::-1] for text in texts]).rstrip(_DIGITS))
    return [path[start : len(path) - end] for path in paths]


def _tokens(text: str) -> Name:
    return tuple(str(int(t)) if t[0] in _DIGITS else t for t in _TOKEN.findall(text))
