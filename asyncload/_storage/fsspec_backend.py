"""Any other scheme, through fsspec: on the loop where the file system is async, else on threads."""

import asyncio
import contextlib
import errno
import hashlib
import inspect
import re
import ssl
import threading
from collections.abc import AsyncIterator, Iterator, Mapping
from datetime import datetime
from functools import partial
from typing import Any

from asyncload._errors import AsyncloadError, printable, redact, show
from asyncload._storage.base import Info, Read, Skip, StorageError
from asyncload._storage.context import BadSettings, Context, changed, wanted_length
from asyncload._storage.fanout import fan_out
from asyncload._storage.http.client import failure
from asyncload._storage.retry import Retry, Transient
from asyncload._storage.s3.s3fs_backend import s3fs_options
from asyncload._storage.s3.settings import resolve
from asyncload._storage.threads import Stalled
from asyncload._storage.urls import as_folder, scheme_of, without_secrets

_Page = list[Info]

_CHUNK = 32 << 20  # fsspec shows no progress within a call, so long reads are several
_LISTING_WIDTH = 32
_DEEPEST = 64  # fsspec cannot tell a loop of links from a deep tree
_TAGS = ("etag", "ETag", "generation", "blob_id", "sha", "md5Hash", "CRC")
_TIMES = ("mtime", "last_modified", "LastModified", "Last-Modified", "updated", "modify", "created")
_LOCATING_OPTIONS = (
    "endpoint_url",
    "endpoint",
    "account_name",
    "host",
    "port",
    "fo",
    "org",
    "repo",
    "sha",
)
_BEFORE_AT = re.compile(r"://([^/:]*)[^/]*@")  # less any password
_PASSING_NAMES = re.compile("Timeout|Connect|Payload|Incomplete|ServiceRe|SSHException|EOFError")
_PASSING = {errno.EMFILE, errno.ESTALE, errno.EBUSY, errno.EHOSTUNREACH, errno.ENETUNREACH}


def _version(entry: Mapping[str, Any]) -> str | None:
    for name in _TAGS:
        if entry.get(name):
            return str(entry[name]).strip('"')
    when = next((entry[name] for name in _TIMES if entry.get(name)), None)
    if isinstance(when, datetime):  # some list a time in one form and describe it in another
        when = when.timestamp()
    return None if when is None else f"{when} {entry.get('size')}"


class FsspecBackend:
    def __init__(self, context: Context, options: Mapping[str, Any]) -> None:
        self._context, self._options = context, dict(options)
        self._systems: dict[str, Any] = {}
        self._opening = asyncio.Lock()

    async def read(self, read: Read) -> None:
        await self._context.retrying(read.url, partial(self._read, read))

    async def stat(self, url: str) -> Info:
        return await self._context.retrying(url, partial(self._stat, url))

    def list(
        self, url: str, *, recursive: bool, prefix: str = "", skip: Skip = None
    ) -> AsyncIterator[list[Info]]:
        top = _inside(url, "")

        async def take(folder: str) -> tuple[list[Info], list[str]]:
            if folder.count("/") - top.count("/") > _DEEPEST:
                raise StorageError("other", url, "its folders nest without end; is there a loop?")
            scan = partial(self._scan, folder, prefix if folder is top else "")
            found = await self._context.retrying(folder, scan)
            if not recursive:
                return found, []
            return [i for i in found if not i.is_folder], [i.url for i in found if i.is_folder]

        return fan_out(top, take, _LISTING_WIDTH)

    def identity(self, url: str) -> str:
        given = self._options | dict(self._options.get("client_kwargs") or {})
        location = [
            redact(f"{name}={given[name]}") for name in _LOCATING_OPTIONS if given.get(name)
        ]
        # A name before an @ may be a container, as in abfs://, or else a token.
        if names := _BEFORE_AT.findall(url):
            location.append(hashlib.sha256(ascii(names).encode()).hexdigest())
        return " ".join([*location, without_secrets(url)])

    async def close(self) -> None:
        systems, self._systems = self._systems, {}
        for fs in systems.values():
            await _close(self._context, fs)

    async def _read(self, read: Read, retry: Retry) -> None:
        url = read.url
        info = await self._stat(url, retry)
        if info.is_folder:
            raise StorageError("missing", url, "it is a folder, not a file")
        if read.if_match not in (None, info.version):
            raise changed(url)
        if info.version is None or info.version != read.if_none_match:
            chunks = [chunk async for chunk in self._chunks(read, info.size, retry)]
            # One call gives one version, no older than `info`. Offsets and joins need more.
            unsure = read.if_match is not None or len(chunks) > 1
            if unsure and await self._stat(url, retry) != info:
                raise Transient("it keeps being replaced while it is read", wait=0)
            block, at = read.allocate(sum(map(len, chunks))), 0
            for chunk in chunks:
                block.view[at : at + len(chunk)] = chunk
                at += len(chunk)
            read.block = block
        read.version = info.version

    async def _chunks(self, read: Read, size: int, retry: Retry) -> AsyncIterator[bytes]:
        url, read.received = read.url, 0
        if size < 0:  # the file system does not know
            whole = await self._call(url, retry, "cat_file")
            yield whole[read.start : read.start + wanted_length(read, len(whole))]
            return
        stop = read.start + wanted_length(read, size)
        for start in range(read.start, stop, _CHUNK):
            end = min(stop, start + _CHUNK)
            span = {} if end - start == size else {"start": start, "end": end}
            chunk = await self._call(url, retry, "cat_file", **span)
            if span and len(chunk) == size:  # the range was ignored
                yield chunk[start:stop]
                return
            if len(chunk) != end - start:
                raise Transient(f"got {len(chunk)} bytes where {end - start} were expected")
            read.received += len(chunk)
            retry.advance(read.received, self._context.now())
            yield chunk

    async def _stat(self, url: str, retry: Retry) -> Info:
        return _info(url, await self._call(url, retry, "info"))

    async def _scan(self, folder: str, prefix: str, retry: Retry) -> _Page:
        try:
            entries = await self._call(folder, retry, "ls", detail=True)
        except StorageError as error:
            if error.kind == "missing":
                return []
            raise
        own = (await self._open(folder))[1].strip("/")
        found = []
        for entry in entries:
            path = entry["name"].strip("/")
            name = path.rpartition("/")[2]
            if path == own or name in (".", "..") or not name.startswith(prefix):
                continue  # the folder's marker, or the file that was listed in place of a folder
            found.append(_info(_inside(folder, name), entry))
        return found

    async def _call(self, url: str, retry: Retry, method: str, **arguments: Any) -> Any:
        context = self._context
        try:
            fs, path = await self._open(url)
            context.counters.requests += 1
            if getattr(fs, "async_impl", False):
                # The whole reply must fit in this, so it is longer than for a silent socket.
                seconds = min(max(retry.attempt_timeout(), retry.timeout / 4), retry.timeout)
                async with context.within(min(seconds, retry.deadline - context.now())):
                    return await getattr(fs, f"_{method}")(path, **arguments)
            call = partial(getattr(fs, method), path, **arguments)
            return await context.threads.call(call, retry.deadline - context.now())
        except (TimeoutError, Stalled):
            retry.silences += 1
            raise Transient("the storage did not answer") from None
        except StorageError:
            raise
        except Exception as error:
            raise _translate(url, error, self._options) from None

    async def _open(self, url: str) -> tuple[Any, str]:
        """The file system, and the path within it."""
        inner, chain, outer = url.partition("::")
        if "://" not in outer:
            inner, chain, outer = url, "", ""
        scheme, _, rest = inner.partition("://")
        key = f"{scheme}::{outer}" if chain else f"{scheme}://{rest.partition('/')[0]}"
        if key not in self._systems:
            async with self._opening:
                if key not in self._systems:
                    build = partial(_build, url, self._options)
                    self._systems[key] = await self._context.threads.call(build)
        fs = self._systems[key]
        return fs, fs._strip_protocol(inner if "://" in inner else outer)


def _build(url: str, options: Mapping[str, Any]) -> Any:
    import fsspec

    options = {"skip_instance_cache": True, "use_listings_cache": False, **options}
    scheme = scheme_of(url)
    try:
        if "::" not in url and fsspec.get_filesystem_class(scheme).async_impl:
            options["asynchronous"] = True
    except (ImportError, ValueError) as error:
        reason = f"nothing installed can open {scheme}:// ({printable(str(error))})"
        raise StorageError("denied", url, reason) from None
    fs = fsspec.core.url_to_fs(url, **options)[0]
    return fs if options.get("asynchronous") else _Blocking(fs)


class _Blocking:
    """A file system for threads. Those that share one connection or file take turns."""

    def __init__(self, fs: Any) -> None:
        self.fs = fs
        self._strip_protocol = fs._strip_protocol
        names = {fs.protocol} if isinstance(fs.protocol, str) else set(fs.protocol)
        shares = names & {"ftp", "sftp", "ssh", "tar", "libarchive", "memory"}
        self._turn = threading.Lock() if shares else contextlib.nullcontext()

    def __getattr__(self, name: str) -> Any:
        if name not in ("info", "ls", "cat_file"):
            raise AttributeError(name)
        return partial(self._call, getattr(self.fs, name))

    def _call(self, method: Any, path: str, **arguments: Any) -> Any:
        with self._turn:
            return method(path, **arguments)


async def _close(context: Context, fs: Any) -> None:
    """fsspec has no common way to close; these are the ways that its implementations have."""
    with contextlib.suppress(Exception):
        if isinstance(fs, _Blocking):
            await context.threads.call(getattr(fs.fs, "client", fs.fs).close, 1)
            return
        closing = (getattr(fs, "_session", None) or fs.service_client).close()
        if inspect.isawaitable(closing):
            await asyncio.wait_for(closing, 1)


def _inside(folder: str, name: str) -> str:
    """In a chained URL such as `zip://a::s3://b/c.zip`, the path is in the first link."""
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
    names = ("status", "status_code", "code")
    status = next((getattr(error, name) for name in names if hasattr(error, name)), None)
    if isinstance(status, int) and 400 <= status < 600:
        return failure(url, status)
    if isinstance(error, FileNotFoundError | NotADirectoryError | IsADirectoryError | KeyError):
        return StorageError("missing", url, "no such file")
    said = _describe(error, options)
    if isinstance(error, PermissionError | ssl.SSLCertVerificationError):
        return StorageError("denied", url, f"access denied ({said})")
    passing = isinstance(error, ConnectionError) or getattr(error, "errno", None) in _PASSING
    if passing or _PASSING_NAMES.search(type(error).__name__):
        return Transient(said)
    return StorageError("other", url, said)


def _describe(error: BaseException, options: Mapping[str, Any]) -> str:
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
        fs = fsspec.filesystem("s3", **s3fs_options(resolve(options)))
        client = await fs.set_session()
        try:
            await fs._pipe_file(url, data)
        finally:
            await client.close()
    except Exception as error:
        said = error if isinstance(error, BadSettings) else _describe(error, options)
        raise AsyncloadError(f"cannot write {show(url)}: {said}") from None
