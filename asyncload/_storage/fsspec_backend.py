"""Any other scheme, through the fsspec file system that the user's own process would get."""

import asyncio
import contextlib
import errno
import hashlib
import inspect
import os
import re
import ssl
import threading
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from datetime import datetime
from functools import partial
from typing import Any, NamedTuple

from asyncload._errors import AsyncloadError, printable, redact, show
from asyncload._storage.base import (
    Info,
    Read,
    Skip,
    StorageError,
    as_folder,
    scheme_of,
    without_secrets,
)
from asyncload._storage.context import (
    BadSettings,
    Context,
    Retry,
    Transient,
    changed,
    check_size,
    wanted_length,
)
from asyncload._storage.http.client import MEMORY, failure, too_large
from asyncload._storage.key_listing import fan_out
from asyncload._storage.s3.s3fs_backend import import_s3fs, s3fs_options
from asyncload._storage.s3.settings import resolve
from asyncload._storage.threads import Stalled
from asyncload._storage.versions import same_version

MAX_IDLE_SYSTEMS = 64  # one for each host, or for each archive in a chained URL
_CHUNK = 32 << 20  # fsspec shows no progress within a call, so long reads are several
_LISTING_WIDTH = 32
# fsspec cannot tell a loop of links from a deep tree.
_MAX_DEPTH = 64
_MAX_LINKS = 8
_TAGS = ("etag", "ETag", "generation", "blob_id", "sha", "md5Hash", "CRC")
_TIMES = ("mtime", "last_modified", "LastModified", "Last-Modified", "updated", "modify", "created")
# The options that say where a URL leads.
_LOCATING = (
    *("endpoint_url", "endpoint", "account_name", "host", "port", "fo", "org", "repo", "sha"),
    *("account_host", "base_url", "instance"),
)
# The variables that a file system takes in place of those options.
_VARIABLES = {
    scheme: variables
    for schemes, variables in {
        ("az", "abfs", "abfss"): {
            "account_name": "AZURE_STORAGE_ACCOUNT_NAME",
            "connection_string": "AZURE_STORAGE_CONNECTION_STRING",
        },
        ("gs", "gcs"): {"endpoint_url": "STORAGE_EMULATOR_HOST"},
        ("s3", "s3a"): {"endpoint_url": "AWS_ENDPOINT_URL"},
    }.items()
    for scheme in schemes
}
# The fields of an Azure connection string that are not secrets.
_ACCOUNT_FIELD = re.compile(
    r"(?:^|;)\s*((?:AccountName|BlobEndpoint|EndpointSuffix|UseDevelopmentStorage)=[^;?]*)", re.I
)
_INFLATED = (
    "it has a Content-Encoding, which its file system undoes, so its listed size does not hold and "
    "it cannot be read by range. Store it uncompressed, and without that header"
)
_NOT_THREAD_SAFE = {"ftp", "sftp", "ssh", "tar", "libarchive", "memory"}
# These file systems would take a ? or # in a file's name for a query, and open another file.
_HOST_AND_PATH = re.compile(r"((?:s?ftp|ssh|smb|(?:web)?hdfs)://[^/]*)(/.*[?#].*)", re.S)
_BEFORE_AT = re.compile(r"://([^/:]*)[^/]*@")  # less any password
_PASSING_NAMES = re.compile("Timeout|Connect|Payload|Incomplete|ServiceRe|SSHException|EOFError")
_PASSING = {errno.EMFILE, errno.ESTALE, errno.EBUSY, errno.EHOSTUNREACH, errno.ENETUNREACH}
_BROKEN = re.compile(
    "Socket is closed|[Cc]onnection (closed|lost|dropped|not open)|ChannelOpen|EOFError"
)


class _Folder(NamedTuple):
    """A folder that is yet to be listed."""

    url: str
    links: int = 0  # symbolic links on the way here


class _FileSystem:
    """An fsspec file system, called the way that suits it: on a loop, or on a thread."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        """Open the file system. It is slow, so call it off the loop."""
        self.fs = fs = open_filesystem(url, options)
        self.users = 0
        self.broken = False  # its connection has gone, and only a new instance would reconnect
        self._is_async = bool(getattr(fs, "async_impl", False))
        self._forgets = options.get("use_listings_cache") is not True
        names = {fs.protocol} if isinstance(fs.protocol, str) else set(fs.protocol)
        shared = (names | set(re.findall(r"(\w+):[:/]", url))) & _NOT_THREAD_SAFE
        self._turn = threading.Lock() if shared and not self._is_async else contextlib.nullcontext()

    async def call(
        self, context: Context, retry: Retry, method: str, path: str, arguments: dict[str, Any]
    ) -> Any:
        """Call `info`, `ls` or `cat_file`. Raises `TimeoutError` or `Stalled` if it is late."""
        fs, left = self.fs, retry.deadline - context.now()
        if self._is_async and (fs.asynchronous or "start" not in arguments or self._ranges()):
            # The whole reply must fit in this, and all the pages of a listing.
            seconds = left if method == "ls" else max(retry.attempt_timeout(), retry.timeout / 4)
            with contextlib.suppress(NotImplementedError):
                async with context.within(min(seconds, left)):
                    work = self._call_async(method, path, arguments)
                    if fs.asynchronous:
                        return await work
                    return await asyncio.wrap_future(
                        asyncio.run_coroutine_threadsafe(work, fs.loop)
                    )
        return await context.threads.call(
            partial(self._call_blocking, method, path, arguments), left
        )

    async def close(self, context: Context) -> None:
        """Close it in each way that fsspec's implementations have, as there is no common one."""
        fs = self.fs
        with contextlib.suppress(Exception):
            if not self._is_async:
                await context.threads.call(getattr(fs, "client", fs).close, 1)
                return
            async with context.within(1):
                if fs.asynchronous:
                    await self._close_async()
                else:
                    closing = asyncio.run_coroutine_threadsafe(self._close_async(), fs.loop)
                    await asyncio.wrap_future(closing)

    async def _close_async(self) -> None:
        for name in ("_session", "service_client", "client"):
            if (connection := getattr(self.fs, name, None)) is not None:
                if inspect.isawaitable(closing := connection.close()):
                    await closing
                return

    def _ranges(self) -> bool:
        """Whether its async `cat_file` takes a range. sshfs's would fetch the whole file."""
        return "start" in inspect.signature(self.fs._cat_file).parameters

    async def _call_async(self, method: str, path: str, arguments: dict[str, Any]) -> Any:
        try:
            return await getattr(self.fs, f"_{method}")(path, **arguments)
        finally:
            self._forget(path)

    def _call_blocking(self, method: str, path: str, arguments: dict[str, Any]) -> Any:
        from fsspec import AbstractFileSystem

        with self._turn:
            try:
                inherited = type(self.fs).cat_file is AbstractFileSystem.cat_file
                if method == "cat_file" and (self._is_async or inherited):
                    return self._read(path, **arguments)
                return getattr(self.fs, method)(path, **arguments)
            finally:
                self._forget(path)

    def _read(self, path: str, start: int = 0, end: int | None = None) -> Any:
        """`cat_file` without the megabytes that a buffered file would read ahead."""
        from fsspec.caching import BaseCache

        with self.fs.open(path, "rb") as file:
            cache = getattr(file, "cache", None)
            if isinstance(cache, BaseCache) and cache.name in ("readahead", "bytes"):
                file.cache = BaseCache(cache.blocksize, cache.fetcher, cache.size)
            if start:
                file.seek(start)
            return file.read() if end is None else file.read(end - start)

    def _forget(self, path: str) -> None:
        """Drop the listings that a call has cached, which would hide a later change."""
        if self._forgets and getattr(self.fs, "dircache", None):
            with contextlib.suppress(Exception):
                self.fs.invalidate_cache(path)
                self.fs.invalidate_cache(self.fs._parent(path))


class FsspecBackend:
    """Reads through fsspec. Each read is an `info` call for the version, and then a `cat_file`."""

    def __init__(
        self,
        context: Context,
        options: Mapping[str, Any],
        escape: Callable[[str], str] = str,
        counts_itself: bool = False,
    ) -> None:
        """`escape` is applied to each path. With `counts_itself`, the client counts requests."""
        self._context, self._options = context, dict(options)
        self._escape, self._counts_itself = escape, counts_itself
        self._systems: dict[str, _FileSystem] = {}
        self._opening = asyncio.Lock()
        self._identities = Identities(options)

    async def read(self, read: Read) -> None:
        await self._context.retrying(read.url, partial(self._read, read))

    async def stat(self, url: str) -> Info:
        return await self._context.retrying(url, partial(self._stat, url))

    def list(
        self, url: str, *, recursive: bool, prefix: str = "", skip: Skip = None
    ) -> AsyncIterator[list[Info]]:
        top = _Folder(_inside(url, ""))

        async def take(folder: _Folder) -> tuple[list[Info], list[_Folder]]:
            depth = folder.url.count("/") - top.url.count("/")
            if depth > _MAX_DEPTH or folder.links > _MAX_LINKS:
                raise StorageError("other", url, "its folders nest without end; is there a loop?")
            page, below = [], []
            scan = partial(self._scan, folder.url, folder is not top)
            entries = await self._context.retrying(folder.url, scan)
            for name, entry in entries.items():
                if folder is top and not name.startswith(prefix):
                    continue
                inside, is_link = _inside(folder.url, name), entry["type"] == "link"
                info = await self._stat_if_there(inside) if is_link else _info(inside, entry)
                if info is None:
                    continue  # a link to nowhere
                if not (recursive and info.is_folder):
                    page.append(info)
                elif skip is None or not skip(name):
                    below.append(_Folder(info.url, folder.links + is_link))
            return page, below

        return fan_out(top, take, _LISTING_WIDTH)

    def identity(self, url: str) -> str:
        return self._identities.of(url)

    async def close(self) -> None:
        systems, self._systems = self._systems, {}
        for system in systems.values():
            await system.close(self._context)

    async def _read(self, read: Read, retry: Retry) -> None:
        url = read.url
        entry = await self._call(url, retry, "info")
        info = _info(url, entry)
        if info.is_folder:
            raise StorageError("missing", url, "it is a folder, not a file")
        if read.if_match is not None and not same_version(read.if_match, info.version):
            raise changed(url)
        check_size(read, None if info.size < 0 else info.size, info.version)
        if not same_version(info.version, read.if_none_match):
            read.received, whole, size = 0, None, info.size
            if size < 0 or _is_encoded(entry):
                whole = await self._call(url, retry, "cat_file")
                if read.length is not None and read.size is not None and 0 <= size != len(whole):
                    raise StorageError("other", url, _INFLATED)
                size = len(whole)
            if (wanted := wanted_length(read, size)) > MEMORY:
                raise too_large(read, wanted)
            buffer = read.allocate(wanted)  # which may refuse it, so before any is fetched
            try:
                if whole is None:
                    await self._fill(read, buffer.view, size, retry)
                else:
                    buffer.view[:] = whole[read.start : read.start + wanted]
                # One call gives one version, no older than `info`. Offsets and joins need more.
                unsure = read.if_match is not None or (whole is None and wanted > _CHUNK)
                if unsure and await self._stat(url, retry) != info:
                    raise Transient("it keeps being replaced while it is read", wait=0)
            except BaseException:
                buffer.release()
                raise
            read.buffer = buffer
        read.version = info.version

    async def _fill(self, read: Read, view: memoryview, size: int, retry: Retry) -> None:
        stop = read.start + len(view)
        for start in range(read.start, stop, _CHUNK):
            end = min(stop, start + _CHUNK)
            span = {} if end - start == size else {"start": start, "end": end}
            chunk = await self._call(read.url, retry, "cat_file", **span)
            if span and len(chunk) == size:  # the range was ignored
                view[start - read.start :] = memoryview(chunk)[start:stop]
                return
            if len(chunk) != end - start:
                raise Transient(f"got {len(chunk)} bytes where {end - start} were expected")
            view[start - read.start : end - read.start] = chunk
            read.received += len(chunk)
            retry.advance(read.received, self._context.now())

    async def _stat(self, url: str, retry: Retry) -> Info:
        return _info(url, await self._call(url, retry, "info"))

    async def _stat_if_there(self, url: str) -> Info | None:
        try:
            return await self.stat(url)
        except StorageError as error:
            if error.kind != "missing":
                raise
        return None

    async def _scan(self, folder: str, is_there: bool, retry: Retry) -> dict[str, Any]:
        """What is in a folder, by name. `is_there` if its parent's listing has shown it."""
        try:
            entries = await self._call(folder, retry, "ls", detail=True)
        except StorageError as error:
            if error.kind not in ("missing", "other"):
                raise
            # The same error may come from a later page, so ask whether the folder is there.
            if not is_there:
                info = await self._stat_if_there(folder.removesuffix("/"))
                if info is None or not info.is_folder:
                    return {}
            reason = f"the folder is there, but listing it failed part way ({error.reason})"
            raise StorageError("other", folder, reason) from None
        own = (await self._open(folder))[1].strip("/")
        paths = {entry["name"].strip("/"): entry for entry in entries}
        paths.pop(own, None)  # the folder's marker, or the file that was listed in its place
        names = {path.rpartition("/")[2]: entry for path, entry in paths.items()}
        return {name: entry for name, entry in names.items() if name not in (".", "..")}

    async def _call(self, url: str, retry: Retry, method: str, **arguments: Any) -> Any:
        system = None
        try:
            system, path = await self._open(url)
            system.users += 1
            self._context.counters.requests += not self._counts_itself
            return await system.call(self._context, retry, method, self._escape(path), arguments)
        except (TimeoutError, Stalled):
            retry.silences += 1
            raise Transient("the storage did not answer") from None
        except StorageError:
            raise
        except Exception as error:
            if system is not None and _BROKEN.search(repr(error)):
                system.broken = True
                raise Transient(describe(error, self._options)) from None
            raise _translate(url, error, self._options) from None
        finally:
            if system is not None:
                system.users -= 1

    async def _open(self, url: str) -> tuple[_FileSystem, str]:
        """The file system, and the path within it."""
        inner, chain, outer = url.partition("::")
        if "://" not in outer:
            inner, chain, outer = url, "", ""
        scheme, _, rest = inner.partition("://")
        key = f"{scheme}::{outer}" if chain else f"{scheme}://{rest.partition('/')[0]}"
        system = self._systems.get(key)
        if system is None or system.broken:
            async with self._opening:
                system = self._systems.get(key)
                if system is None or system.broken:
                    idle = [name for name, other in self._systems.items() if not other.users]
                    for name in {*idle[:-MAX_IDLE_SYSTEMS], key} & self._systems.keys():
                        await self._systems.pop(name).close(self._context)
                    build = partial(_FileSystem, url, self._options)
                    system = self._systems[key] = await self._context.threads.call(build)
        if host_and_path := _HOST_AND_PATH.fullmatch(inner):
            return system, host_and_path[2]
        return system, system.fs._strip_protocol(inner if "://" in inner else outer)


def open_filesystem(url: str, options: Mapping[str, Any]) -> Any:
    """A new file system for this URL, given no options but the user's. It may block."""
    import fsspec

    for scheme in scheme_of(url).split("::"):
        try:
            fsspec.get_filesystem_class(scheme)
        except (ImportError, ValueError) as error:
            reason = f"nothing installed can open {scheme}:// ({printable(str(error))})"
            raise StorageError("denied", url, reason) from None
    if host_and_path := _HOST_AND_PATH.fullmatch(url):
        url = host_and_path[1]
    # fsspec's metaclass takes this one, so no file system sees it.
    return fsspec.core.url_to_fs(url, **{"skip_instance_cache": True, **options})[0]


class Identities:
    """`Backend.identity` for the schemes of fsspec. Cache keys depend on its exact form."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self._options = options
        self._locations: dict[tuple[str, ...], list[str]] = {}  # by the schemes of a chain

    def of(self, url: str) -> str:
        schemes = tuple(re.findall(r"(?:^|::)([\w+.-]+)(?=::|://)", url))
        if (location := self._locations.get(schemes)) is None:
            found = [part for scheme in schemes for part in self._location(scheme.lower())]
            location = self._locations[schemes] = list(dict.fromkeys(found))
        # A name before an @ may be a container, as in abfs://, or else a token.
        if names := _BEFORE_AT.findall(url):
            location = [*location, hashlib.sha256(ascii(names).encode()).hexdigest()]
        return " ".join([*location, without_secrets(url)])

    def _location(self, scheme: str) -> list[str]:
        """Where a scheme leads, by the options, fsspec's configuration and the environment."""
        from fsspec.config import conf

        given = {
            option: os.environ.get(name) for option, name in _VARIABLES.get(scheme, {}).items()
        }
        for options in (conf.get(scheme), self._options, self._options.get(scheme)):
            if isinstance(options, Mapping):
                merged = {**options, **(options.get("client_kwargs") or {})}
                given |= {name: value for name, value in merged.items() if value}
        location = [redact(f"{name}={given[name]}") for name in _LOCATING if given.get(name)]
        return location + sorted(_ACCOUNT_FIELD.findall(str(given.get("connection_string"))))


def _is_encoded(entry: Mapping[str, Any]) -> bool:
    """Whether gcsfs or adlfs will inflate the file, so that its stated size does not hold."""
    settings = entry.get("content_settings") or {}
    return (entry.get("contentEncoding") or settings.get("content_encoding")) == "gzip"


def _version(entry: Mapping[str, Any]) -> str | None:
    for name in _TAGS:
        if entry.get(name):
            # An object in a zonal bucket of Cloud Storage keeps its tags when it is appended to.
            grown = f"+{entry.get('size')}" * (entry.get("storageClass") == "RAPID")
            return str(entry[name]).strip('"') + grown
    when = next((entry[name] for name in _TIMES if entry.get(name)), None)
    if isinstance(when, datetime):  # some list a time in one form and describe it in another
        when = when.timestamp()
    return None if when is None else f"{when} {entry.get('size')}"


def _inside(folder: str, name: str) -> str:
    """The URL of a name in a folder, which in `zip://a::s3://b/c.zip` is the first link."""
    inner, chain, outer = folder.partition("::")
    if "://" in inner and "://" in outer:
        return as_folder(inner) + name + chain + outer
    return as_folder(folder) + name


def _info(url: str, entry: Mapping[str, Any]) -> Info:
    if entry["type"] == "directory":
        return Info(_inside(url, ""), 0, None, True)
    return Info(url, -1 if entry.get("size") is None else int(entry["size"]), _version(entry))


def _translate(url: str, error: BaseException, options: Mapping[str, Any]) -> Exception:
    if isinstance(error, FileNotFoundError) and scheme_of(url) in ("http", "https"):
        error = error.__cause__ or error  # fsspec reports every web failure as a missing file
    response = getattr(error, "response", None)
    for holder in (error, response):
        names = ("status", "status_code", "code")
        status = next((getattr(holder, name) for name in names if hasattr(holder, name)), None)
        if isinstance(status, int) and 400 <= status < 600:
            headers = getattr(holder, "headers", None) or getattr(response, "headers", None)
            return failure(url, status, "", str((headers or {}).get("Retry-After", "")))
    if isinstance(error, FileNotFoundError | NotADirectoryError | IsADirectoryError | KeyError):
        return StorageError("missing", url, "no such file")
    said = describe(error, options)
    refused = re.search("Authentication|PermissionDenied", type(error).__name__)
    if refused or isinstance(error, PermissionError | ssl.SSLCertVerificationError):
        return StorageError("denied", url, f"access denied ({said})")
    passing = isinstance(error, ConnectionError) or getattr(error, "errno", None) in _PASSING
    if passing or _PASSING_NAMES.search(type(error).__name__):
        return Transient(said)
    return StorageError("other", url, said)


def describe(error: BaseException, options: Mapping[str, Any]) -> str:
    """Another library's message, less the URLs' secrets and the options' values."""
    text = re.sub(r"\w+://[^\s'\"]+", lambda url: redact(url[0]), str(error))
    # What urllib takes for a port, and quotes, may be the start of a password.
    text = re.sub(r"(Port could not be cast).*", r"\1; write a / in a password as %2F", text)
    for value in sorted(_texts(options), key=len, reverse=True):
        text = text.replace(value, "...") if len(value) > 3 else text
    return printable(f"{type(error).__name__}: {text}"[:500])


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for inner in value.values() if isinstance(value, Mapping) else value:
            yield from _texts(inner)


async def write(url: str, data: bytes, options: Mapping[str, Any]) -> None:
    import fsspec

    try:
        if scheme_of(url) not in ("s3", "s3a"):
            fs, path = fsspec.core.url_to_fs(url, **options)
            fs.pipe_file(path, data)
            return
        fs = import_s3fs().S3FileSystem(**s3fs_options(resolve(options)))
        client = await fs.set_session()
        try:
            await fs._pipe_file(url, data)
        finally:
            await client.close()
    except Exception as error:
        said = error if isinstance(error, BadSettings) else describe(error, options)
        raise AsyncloadError(f"cannot write {show(url)}: {said}") from None
