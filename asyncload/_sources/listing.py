"""Finding the files that a pattern names, with as little listing as it allows."""

import asyncio
import functools
import os
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import aclosing, asynccontextmanager
from typing import TYPE_CHECKING, Any, TypeVar

from asyncload._errors import ReadError, redact, show
from asyncload._progress import Progress
from asyncload._sources.strings import common_start
from asyncload._storage.base import Backend, Info, StorageError, as_folder, is_local
from asyncload._storage.versions import same_version

if TYPE_CHECKING:
    from asyncload._storage.router import Storage


Options = dict[str, Any] | None
T = TypeVar("T")
R = TypeVar("R")

_MAX_CONCURRENT = 64  # listings or stats; a recursive listing fans out further by itself
_MAX_STATS = 64  # for more names in one folder, listing it takes fewer requests

_HIDDEN = re.compile(r"/\.(?!\.?/)")
_JUNK = re.compile(
    r"/(?:\._|__MACOSX/|@eaDir/|(?:\.DS_Store|Thumbs\.db|[dD]esktop\.ini|_SUCCESS|Icon\r)\Z)"
)

MAX_EXPANSIONS = 1_000_000

_WILDCARD = re.compile(r"[*?]|\[[!^]?+[^/][^\]/]*\]")
_TOKEN = re.compile(rf"(?:^|(?<=/))\*\*/(?:\*\*/)*|\*+|{_WILDCARD.pattern}|.", re.DOTALL)
_RANGE = re.compile(r"([0-9]{1,18})\.\.([0-9]{1,18})(?:\.\.([1-9][0-9]{0,17}))?")
_BRACE = re.compile(r"[{},]")


def is_web(url: str) -> bool:
    return url.lower().startswith(("http://", "https://"))


def absolute(url: str) -> str:
    """A URL as it is, or a path that no longer depends on the working directory."""
    url = url.removeprefix("file://")
    if "://" in url:
        return url
    path = os.path.expanduser(url)
    if not path.startswith("/"):
        path = os.path.join(os.getcwd(), path)
    # `..` stays, because what it means depends on the links before it.
    return re.sub(r"/(?:\.?/)+|/\.\Z", "/", path)


def is_junk(name: str, *, hidden: bool = True) -> bool:
    """Whether a path below the listed folder is something that tools leave beside the data."""
    path = "/" + name
    if _JUNK.search(path) or name.endswith("_$folder$"):
        return True
    return hidden and "/." in path and _HIDDEN.search(path) is not None


def _is_skipped(folder: str, hidden: bool) -> bool:
    """Whether a recursive listing stays out of the folder with this name."""
    return folder == "lost+found" or is_junk(folder + "/", hidden=hidden)


async def find(storage: Backend, pattern: str) -> list[Info]:
    """The files under a folder, or matching a glob, sorted by path. No match is a `ReadError`."""
    async with searching(storage, pattern) as search:
        await search.run(pattern)
    if not search.found:
        raise ReadError(f"no files match {show(pattern)}: {search.advice()}", url=redact(pattern))
    return [search.found[url] for url in sorted(search.found)]


async def find_names(storage: "Storage", pattern: str) -> list[Info]:
    """As `find`, for files that are read whole, and so can do without sizes and versions."""
    storage.omit_costly_sizes()
    return await find(storage, pattern)


async def check_unchanged(storage: Backend, versions: dict[str, str]) -> None:
    """Raise if one of these files has another version now. One that is out of reach passes."""

    async def check(url: str) -> None:
        if not same_version((await storage.stat(url)).version, versions[url]):
            raise StorageError(
                "changed", url, "it has changed since its values were read; build the source again"
            )

    try:
        await for_each(versions, check)
    except StorageError as error:
        if error.kind == "changed":
            raise


def is_pattern(text: str) -> bool:
    """Whether a name has wildcards or braces. The query of a web URL does not count."""
    text = redact(text) if is_web(text) else text
    return literal_start(text) != text or expand(text) != [text]


async def find_shards(storage: Backend, pattern: str) -> list[Info]:
    """The file that has exactly this name, such as `x[1].npy`, or else those that match it."""
    try:
        info = await storage.stat(absolute(pattern))
    except StorageError as error:
        if error.kind == "unavailable" or not is_pattern(pattern):
            raise
        return await find(storage, pattern)
    if info.is_folder or await _marks_folder(storage, info):
        raise ReadError(
            f"{show(pattern)} is a folder. Name one file, or several by a pattern such as "
            f"{show(as_folder(pattern))}*",
            url=redact(pattern),
        )
    return [info._replace(url=absolute(pattern))]


async def _marks_folder(storage: Backend, info: Info) -> bool:
    """Whether this is an empty object with others below its name, as Hadoop and s3fs-fuse write."""
    if info.size or is_local(info.url) or is_web(info.url):
        return False
    try:
        return bool(await first_page(storage, as_folder(info.url)))
    except StorageError as error:
        if error.kind != "denied":  # reading may be allowed where listing is not
            raise
    return False


async def first_page(storage: Backend, folder: str) -> list[Info]:
    """Some of what is in a folder, unless it is empty."""
    pages: Any = storage.list(folder, recursive=False)
    async with aclosing(pages):
        async for page in pages:
            if page:
                return list(page)
    return []


def _without_markers(entries: list[tuple[str, Info]]) -> list[tuple[str, Info]]:
    """A listing less the empty objects that are named as a folder in it, or as a skipped one."""
    empty = {name for name, info in entries if not (info.size or info.is_folder)}
    if not empty:
        return entries
    folders: set[str] = set()
    for name, _ in entries:
        while (name := name.rpartition("/")[0]) and name not in folders:
            folders.add(name)
    markers = {n for n in empty if n in folders or _is_skipped(n.rpartition("/")[2], False)}
    return [entry for entry in entries if entry[0] not in markers]


@asynccontextmanager
async def searching(storage: Backend, label: str) -> AsyncIterator["Search"]:
    """A search that shows its progress once it proves slow."""
    search = Search(storage)
    async with Progress(f"Listing {show(label)}", "files").following(lambda: search.seen):
        yield search


async def for_each_file(what: str, files: list[T], work: Callable[[T], Awaitable[R]]) -> list[R]:
    """`for_each`, showing its progress once it proves slow."""
    done = 0

    async def counted(file: T) -> R:
        nonlocal done
        result = await work(file)
        done += 1
        return result

    async with Progress(what, "files", len(files)).following(lambda: done):
        return await for_each(files, counted)


async def for_each(values: Iterable[T], work: Callable[[T], Awaitable[R]]) -> list[R]:
    """Work on several values at once. The first failure cancels the rest, and is raised."""
    values = list(values)
    queue = enumerate(values)
    results: list[Any] = [None] * len(values)

    async def drain() -> None:
        for number, value in queue:
            results[number] = await work(value)

    try:
        async with asyncio.TaskGroup() as group:
            for _ in values[:_MAX_CONCURRENT]:
                group.create_task(drain())
    except ExceptionGroup as errors:
        failure = errors.exceptions[0]
    else:
        return results
    raise failure


class Search:
    """One pattern's search of storage: the files found so far, and why others were not."""

    def __init__(self, storage: Backend) -> None:
        self.storage = storage
        self.found: dict[str, Info] = {}
        self.seen = 0
        self._passed_over: Info | None = None
        self._listings = asyncio.Semaphore(_MAX_CONCURRENT)

    async def run(self, pattern: str) -> None:
        # Absolute last, so that brackets and braces in the working directory's name stay text.
        web = is_web(pattern)
        if pattern.startswith("~"):
            pattern = os.path.expanduser(pattern)
        names: list[str] = []
        globs: list[str] = []
        for text in expand(pattern):
            wild = redact(text) if web else text
            (names if literal_start(wild) == wild else globs).append(text)
        missing = await self._find_names([absolute(name) for name in names])
        await self._find_globs("", [glob + "**" if glob[-1] == "/" else glob for glob in globs])
        if not self.found and names != [pattern]:
            await self._find_names([absolute(pattern)])  # its name may really hold those marks
        elif missing and self.found:
            raise ReadError(
                f"{show(pattern)} names {len(missing)} that are missing or empty, such as "
                f"{show(min(missing))}. Correct the braces, or use * to take what is there",
                url=redact(min(missing)),
            )

    def advice(self) -> str:
        if self._passed_over is None:
            return "nothing is there. Check the spelling and case; hidden folders are skipped"
        url = show(self._passed_over.url)
        if self._passed_over.is_folder:
            return f"there are folders, such as {url}. * stays in one folder and ** goes below it"
        return f"there are other files, such as {url}. Letter case counts; hidden files are skipped"

    async def entries(
        self, folder: str, *, recursive: bool, prefix: str = "", hidden: bool = True
    ) -> list[tuple[str, Info]]:
        """What is in a folder, each with its path from there."""
        entries = []
        skip = len(folder)
        async with self._listings:
            left_out = functools.partial(_is_skipped, hidden=hidden)
            pages = self.storage.list(folder, recursive=recursive, prefix=prefix, skip=left_out)
            async for page in pages:
                self.seen += len(page)
                entries += [(info.url[skip:], info) for info in page]
        return _without_markers(entries)

    async def _find_names(self, urls: list[str]) -> list[str]:
        """Take these files, and all under these folders. Returns those that gave nothing."""
        by_folder: dict[str, set[str]] = {}
        for url in urls:
            folder, _, name = url.rpartition("/")
            by_folder.setdefault(folder + "/", set()).add(name)

        async def list_together(folder: str) -> None:
            names = by_folder[folder]
            if len(names) > _MAX_STATS and not is_web(folder):
                prefix = common_start(names)
                try:
                    entries = await self.entries(folder, recursive=False, prefix=prefix)
                except StorageError as error:
                    if error.kind != "denied":  # reading may be allowed where listing is not
                        raise
                    return
                self.found.update((info.url, info) for name, info in entries if name in names)

        missing = []

        async def look_up(url: str) -> None:
            if url not in self.found and not await self._find_name(url):
                missing.append(url)

        await for_each(by_folder, list_together)
        await for_each(urls, look_up)
        return missing

    async def _find_name(self, url: str) -> bool:
        refusal = None
        if not url.endswith("/"):
            try:
                info = await self.storage.stat(url)
            except StorageError as error:
                web = is_web(url)
                if error.kind == "unavailable" or (web and error.kind != "missing"):
                    raise
                if web:
                    return False
                refusal = None if error.kind == "missing" else error
            else:
                if not (info.is_folder or await _marks_folder(self.storage, info)):
                    self.found[info.url] = info
                    self.seen += 1
                    return True
        entries = await self.entries(as_folder(url), recursive=True)
        if refusal and not entries:
            raise refusal
        return self._keep(entries, lambda name: not is_junk(name))

    async def _find_globs(self, root: str, globs: list[str]) -> None:
        by_folder: dict[str, list[str]] = {}
        for glob in globs:
            cut = literal_start(glob).rfind("/") + 1
            folder = root + glob[:cut] if root else absolute(glob[:cut])
            by_folder.setdefault(folder, []).append(glob[cut:])
        await for_each(by_folder, lambda folder: self._find_in(folder, by_folder[folder]))

    async def _find_in(self, folder: str, globs: list[str]) -> None:
        """Match globs whose first part has a wildcard, or is their last."""
        recursive = any("**" in glob.partition("/")[0] for glob in globs)
        prefix = common_start([literal_start(glob) for glob in globs])
        hidden = not any(_HIDDEN.search("/" + glob) for glob in globs)
        entries = await self.entries(folder, recursive=recursive, prefix=prefix, hidden=hidden)
        matches = matcher(globs).fullmatch
        self._keep(entries, lambda name: bool(matches(name)) and not is_junk(name, hidden=hidden))

        below: dict[str, list[str]] = {}
        folders = [(n, i) for n, i in entries if i.is_folder and not _is_skipped(n[:-1], hidden)]
        for glob in globs:
            first, _, rest = glob.partition("/")
            if rest and folders:
                enters = matcher([first]).fullmatch
                for name, info in folders:
                    if enters(name[:-1]):
                        below.setdefault(info.url, []).append(rest)
        await for_each(below, lambda url: self._find_globs(url, below[url]))

    def _keep(self, entries: list[tuple[str, Info]], wanted: Callable[[str], bool]) -> bool:
        kept = {info.url: info for name, info in entries if not info.is_folder and wanted(name)}
        self.found.update(kept)
        if entries and not kept:
            self._passed_over = min(entries)[1]
        return bool(kept)


# The syntax of globs: `*`, `?`, `[a-z]`, `**`, `{a,b}` and `{000..123}`


def expand(pattern: str) -> list[str]:
    """Every pattern that the braces stand for. Braces that hold no comma or range are text."""
    done: list[str] = []
    rest = [pattern]
    while rest:
        text = rest.pop()
        group = _first_group(text)
        if group is None:
            done.append(text)
            continue
        start, end, choices = group
        _check_count(len(done) + len(rest) + len(choices))
        rest += [text[:start] + choice + text[end:] for choice in reversed(choices)]
    return list(dict.fromkeys(done))


def _check_count(count: int) -> None:
    if count > MAX_EXPANSIONS:
        raise ValueError(
            f"the pattern's braces stand for over {MAX_EXPANSIONS:,} names: use * in their place"
        )


def _first_group(text: str) -> tuple[int, int, list[str]] | None:
    """The first group of choices to close: where it starts and ends, and the choices."""
    open_groups: list[list[int]] = []
    for match in _BRACE.finditer(text):
        if match[0] == "{":
            open_groups.append([match.start()])
        elif open_groups:
            open_groups[-1].append(match.start())
            if match[0] == "}":
                cuts = open_groups.pop()
                choices = [text[cuts[i] + 1 : cuts[i + 1]] for i in range(len(cuts) - 1)]
                if len(choices) > 1 or (choices := _numbers(choices[0])):
                    return cuts[0], match.end(), choices
    return None


def _numbers(text: str) -> list[str]:
    if not (match := _RANGE.fullmatch(text)):
        return []
    ends = match[1], match[2]
    width = max(map(len, ends)) if any(len(end) > 1 and end[0] == "0" for end in ends) else 0
    first, last, step = int(ends[0]), int(ends[1]), int(match[3] or 1)
    numbers = range(first, last + 1, step) if first <= last else range(first, last - 1, -step)
    _check_count(len(numbers))
    return [str(number).zfill(width) for number in numbers]


def literal_start(pattern: str) -> str:
    """What comes before the first wildcard."""
    match = _WILDCARD.search(pattern)
    return pattern[: match.start()] if match else pattern


def matcher(patterns: Iterable[str]) -> re.Pattern[str]:
    """An expression whose `fullmatch` takes the paths that any of the patterns does."""
    return re.compile("|".join(_TOKEN.sub(_translate, text) for text in patterns), re.DOTALL)


def _translate(match: re.Match[str]) -> str:
    token = match[0]
    if token.startswith("**"):
        return "(?:.*/)?" if token.endswith("/") else ".*"
    if token in ("*", "?"):
        return "[^/]*" if token == "*" else "[^/]"
    if len(token) == 1:
        return re.escape(token)
    negated = token[1] in "!^"
    members = re.findall(r"(.)(?:-(.))?", token[1 + negated : -1], re.DOTALL)
    body = "".join(f"{re.escape(a)}-{re.escape(b or a)}" for a, b in members if a <= (b or a))
    if negated:
        return f"[^/{body}]"
    return f"(?!/)[{body}]" if body else "(?!)"
