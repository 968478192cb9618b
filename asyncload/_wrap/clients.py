"""The hooks for libraries that make their own requests: boto3, fsspec, requests, urllib, pyarrow.

A hook only ever stands in for a request that succeeds, and the I/O process sends that with the
client's own endpoint, credentials and headers. After any failure, and for any argument that is not
understood here, the library does the work. So its exceptions and retries are its own.
"""

import asyncio
import contextlib
import contextvars
import functools
import hashlib
import inspect
import io
import json
import os
import re
import sys
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import urlsplit

from asyncload._ipc.protocol import ReadFile, StatFile
from asyncload._storage.base import StorageError
from asyncload._storage.clients import (
    Account,
    FsspecAccount,
    HttpAccount,
    credential_variables,
    describe_request,
)
from asyncload._storage.s3.settings import Keys, resolve
from asyncload._workers.lazy_files import HeldPages, PagedFile
from asyncload._wrap import libraries
from asyncload._wrap.access import WHOLE_LIMIT, StorageAccess
from asyncload._wrap.hooks import HOOKS
from asyncload._wrap.routes import as_text

_SALT = os.urandom(16)  # accounts' ids show in traces, and must not give a password away
_PER_REQUEST = ("range", "if-match")
_NOT_SENT = ("host", "connection")
_BOTO_OWN = {"authorization", "x-amz-date", "x-amz-content-sha256", "x-amz-security-token"}
_BOTO_OWN |= {"amz-sdk-invocation-id", "amz-sdk-request", "user-agent"}
_BOTO_UNDERSTOOD = {"x-amz-checksum-mode", "x-amz-request-payer", "x-amz-expected-bucket-owner"}
_SIGNATURE = re.compile(r"AWS4-HMAC-SHA256 Credential=([^/]+)/\d+/([^/]+)/s3/aws4_request")
_BOTO_WRITES = ("Put", "Copy", "Delete", "Complete", "Rename")
# Arguments and options of fsspec that change how a file is read, and not what it holds.
_TUNING = {"autocommit", "block_size", "cache_options", "cache_type", "chunksize", "concurrency"}
_TUNING |= {"fill_cache", "max_concurrency", "size", "asynchronous", "loop"}

# Within `get_object` or `head_object`: the client, and the object's name.
_boto_call: contextvars.ContextVar[tuple[Any, str] | None]
_boto_call = contextvars.ContextVar("asyncload_boto_call", default=None)


def _hosted() -> StorageAccess | None:
    access = HOOKS.access
    return access if access is not None and access.is_hosted() else None


def _prefix(access: StorageAccess, account: Account, known_as: object = None) -> str | None:
    """What goes before an address to read it as `account`. None if there are too many of those.

    `known_as` is what a scout can tell of an account whose credentials it cannot reach.
    """
    assert access.client
    name = _digest(account if known_as is None else known_as)
    if not access.client.settings.cache_validate:  # nothing would check another account's entries
        account = account._replace(cache_scope=_digest(known_as or account, b""))
    if access.scouting:
        return f"client+{name}://"
    account_id = _digest([*account, *(getattr(account, "keys", None) or ())])
    return f"client+{account_id}://" if access.client.use(name, account_id, account) else None


def _digest(value: object, salt: bytes = _SALT) -> str:
    return hashlib.blake2b(ascii(value).encode(), digest_size=12, key=salt).hexdigest()


def _try(access: StorageAccess, call: ReadFile | StatFile) -> Any:
    """The answer, or None to leave the call to its library, which a scout cannot do."""
    answer = access.answer(call)
    failed = isinstance(answer, StorageError) or getattr(answer, "data", b"") is None
    if failed and access.scouting and access.sample:
        access.sample.stop()
    return None if failed else answer


# HTTP requests.


class _Wire(io.BytesIO):
    """A reply's bytes, as both the socket and its file. botocore may set a timeout on either."""

    raw = _sock = property(lambda self: self)

    def makefile(self, mode: str) -> "_Wire":
        return self

    def settimeout(self, seconds: float) -> None:
        pass


def _reply(
    access: StorageAccess, method: str, url: str, account: HttpAccount, known_as: object = None
) -> Any:
    """An `http.client.HTTPResponse`, or None. The account's headers are all of the request's."""
    import http.client

    headers, parts = account.headers, urlsplit(url)
    conditional = any(name.startswith("if-") and name not in _PER_REQUEST for name in headers)
    if conditional or parts.username or headers.get("host", parts.netloc) != parts.netloc:
        return None
    lasting = {name: headers[name] for name in sorted(headers.keys() - {*_PER_REQUEST, *_NOT_SENT})}
    known_as = known_as and (known_as, lasting, account.verify)
    prefix = _prefix(access, account._replace(headers=lasting), known_as)
    request = describe_request(method, url, *(headers.get(name, "") for name in _PER_REQUEST))
    if not prefix or not (answer := _try(access, ReadFile(prefix + request))):
        return None
    reply = http.client.HTTPResponse(_Wire(answer.data), method=method, url=url)  # type: ignore[arg-type]
    reply.begin()
    return reply


def _in_lower_case(headers: Mapping[str, Any]) -> dict[str, str]:
    text = {n: v.decode("latin-1") if isinstance(v, bytes) else str(v) for n, v in headers.items()}
    return {name.lower(): value for name, value in text.items()}


def _for_urllib3(reply: Any, method: str) -> Any:
    import urllib3

    return urllib3.HTTPResponse(
        reply,
        reply.getheaders(),
        reply.status,
        reply.version,
        reason=reply.reason,
        preload_content=False,
        decode_content=False,
        original_response=reply,
        request_method=method,
    )


def _boto_api_call(real: Any) -> Any:
    def call(client: Any, operation_name: str, api_params: dict[str, Any]) -> Any:
        access, reading = _hosted(), None
        if access and client.meta.service_model.service_name == "s3":
            name = f"s3://{api_params.get('Bucket')}/{api_params.get('Key')}"
            if operation_name in ("GetObject", "HeadObject"):
                reading = client, name
            elif operation_name.startswith(_BOTO_WRITES):
                named = "Key" in api_params and operation_name != "RenameObject"
                access.written.add(name) if named else access.written.add_all()
        token = _boto_call.set(reading)
        try:
            return real(client, operation_name, api_params)
        finally:
            _boto_call.reset(token)

    return call


def _boto_send(real: Any) -> Any:
    """By now the request is addressed and signed, and the user's event handlers have run."""

    def send(session: Any, request: Any) -> Any:
        access, reading = _hosted(), _boto_call.get()
        reply = None
        if access and reading and reading[1] not in access.written:
            with contextlib.suppress(AttributeError, KeyError):  # a botocore with other insides
                reply = _boto_reply(access, *reading, session, request)
        if reply is None:
            if access and access.scouting and access.sample:
                access.sample.stop()  # or botocore would wait between its retries
            return real(session, request)
        raw = _for_urllib3(reply, request.method)
        response = sys.modules["botocore.awsrequest"].AWSResponse
        return response(request.url, raw.status, raw.headers, raw)

    return send


def _boto_reply(access: StorageAccess, client: Any, name: str, session: Any, request: Any) -> Any:
    sent, settings = _in_lower_case(request.headers), vars(session)
    headers = {header: value for header, value in sent.items() if header not in _BOTO_OWN}
    if (
        session is not client._endpoint.http_session  # it is fetching credentials
        or headers.keys() - _BOTO_UNDERSTOOD - {*_PER_REQUEST}
        or not re.fullmatch(r"(versionId=[^&]*)?", urlsplit(request.url).query)
        or settings["_cert_file"]
        or settings["_proxy_config"].proxy_url_for(request.url)
    ):
        return None
    verify = sys.modules["botocore.httpsession"].get_cert_path(settings["_verify"])
    account = HttpAccount(headers, settings["_verify"] and os.fspath(verify))
    if "authorization" not in sent:
        return _reply(access, request.method, request.url, account)
    signed, credentials = (
        _SIGNATURE.match(sent["authorization"]),
        client._request_signer._credentials,
    )
    if not signed or not credentials:
        return None
    keys = Keys(*credentials.get_frozen_credentials()[:3])
    if keys.access != signed[1] or keys.token != sent.get("x-amz-security-token"):
        return None
    account = account._replace(region=signed[2], keys=keys)
    # With the server and the bucket, so that a scout never has keys sent where they do not belong.
    place = urlsplit(request.url)[:2], name.split("/")[2], signed[2]
    known_as = place, credentials.method == "explicit" and keys.access
    return _reply(access, request.method, request.url, account, known_as)


def _boto_credentials(real: Any) -> Any:
    """A scout cannot reach a credential server, and needs none: it only names requests."""

    def load_credentials(resolver: Any) -> Any:
        if HOOKS.access is None or not HOOKS.access.scouting:
            return real(resolver)
        return sys.modules["botocore.credentials"].Credentials("scout", "scout", method="scout")

    return load_credentials


def _is_listed(method: str, url: str, body: Any) -> StorageAccess | None:
    """The way to storage, if this is a plain GET of a file. Any other method may change one."""
    access = _hosted()
    if access is None or not access.routes.is_listed(url):
        return None
    if method not in ("GET", "HEAD"):
        access.written.add(url.partition("?")[0])
    plain = method == "GET" and not body and url.partition("?")[0] not in access.written
    return access if plain else None


def _requests_send(real: Any) -> Any:
    def send(adapter: Any, request: Any, *args: Any, **options: Any) -> Any:
        requests, reply = sys.modules["requests"], None
        access = _is_listed(request.method, request.url, request.body)
        plain = type(adapter) is requests.adapters.HTTPAdapter and not (args or options.get("cert"))
        if (
            access
            and plain
            and not requests.utils.select_proxy(request.url, options.get("proxies"))
        ):
            verify = options.get("verify", True)
            verify = requests.certs.where() if verify is True else verify and os.fspath(verify)
            account = HttpAccount(_in_lower_case(request.headers), verify or False)
            reply = _reply(access, "GET", request.url, account)
        if reply is None:
            return real(adapter, request, *args, **options)
        return adapter.build_response(request, _for_urllib3(reply, "GET"))

    return send


def _urllib_open(real: Any) -> Any:
    def do_open(handler: Any, http_class: Any, request: Any, **options: Any) -> Any:
        url, reply = request.full_url, None
        access = _is_listed(request.get_method(), url, request.data)
        plain = http_class.__module__ == "http.client" and request.host == urlsplit(url).netloc
        if access and plain and _is_default_tls(options.get("context")):
            headers = {"Accept-Encoding": "identity", **dict(request.header_items())}
            reply = _reply(access, "GET", url, HttpAccount(_in_lower_case(headers), True))
        if reply is None:
            return real(handler, http_class, request, **options)
        reply.url, reply.msg = url, reply.reason
        return reply

    return do_open


@functools.lru_cache(maxsize=4)
def _is_default_tls(context: Any) -> bool:
    if context is None:
        return True
    usual = sys.modules["ssl"].create_default_context()
    return bool(context.check_hostname and context.cert_store_stats() == usual.cert_store_stats())


# fsspec.


def _with_options(access: StorageAccess, url: str, options: Mapping[str, Any]) -> str | None:
    """The URL to ask for, if a storage with these options would read what their owner does."""
    options = {name: value for name, value in options.items() if name not in _TUNING}
    try:
        json.dumps(options)
    except (TypeError, ValueError):  # a session or a credential object cannot be sent
        return None
    web = url.startswith(("http://", "https://"))
    if url in access.written or (not access.routes.is_listed(url) if web else "?" in url):
        return None
    prefix = _prefix(access, FsspecAccount(options, credential_variables()))
    return prefix and prefix + url


def _fsspec_url(fs: Any, path: str) -> str:
    return str(fs.unstrip_protocol(fs._strip_protocol(path)))


def _in_filesystem(access: StorageAccess, fs: Any, path: str) -> str | None:
    """A subclass of the user's own may read anything, and is left alone."""
    library = type(fs).__module__.partition(".")[0]
    if fs.storage_args or not any(module.startswith(f"{library}.") for module in _FILESYSTEMS):
        return None
    return _with_options(access, _fsspec_url(fs, path), fs.storage_options)


def _arguments(real: Any) -> Callable[[Any, Any], dict[str, Any]]:
    """A function that gives a call's arguments by name, less those that change nothing."""
    signature = inspect.signature(real)

    def named(args: Any, keywords: Any) -> dict[str, Any]:
        given = dict(signature.bind(*args, **keywords).arguments)
        given |= given.pop("kwargs", {})
        if "url" in given:
            given["path"] = given.pop("url")
        return {n: value for n, value in given.items() if value is not None and n not in _TUNING}

    return named


def _fsspec_cat_file(real: Any) -> Any:
    named = _arguments(real)

    async def _cat_file(*args: Any, **keywords: Any) -> Any:
        access, given, data = _hosted(), named(args, keywords), None
        understood = access and not given.keys() - {"self", "path", "start", "end"}
        if access and understood and (url := _in_filesystem(access, given["self"], given["path"])):
            start, end = given.get("start", 0), given.get("end")
            data = await asyncio.to_thread(_cat, access, url, start, end)
        return await real(*args, **keywords) if data is None else data

    return _cat_file


def _cat(access: StorageAccess, url: str, start: int, end: int | None) -> bytes | None:
    if start < 0 or (end or 0) < 0:
        if not (info := _try(access, StatFile(url))):
            return None
        start, end, _ = slice(start, end).indices(info.size)
    if end is not None and end <= start:
        return None
    length, limit = (None, WHOLE_LIMIT) if end is None else (int(end - start), None)
    answer = _try(access, ReadFile(url, int(start), length, limit))
    return answer and answer.data  # type: ignore[no-any-return]


def _fsspec_open(real: Any) -> Any:
    named = _arguments(real)

    def _open(*args: Any, **keywords: Any) -> Any:
        access, given = _hosted(), named(args, keywords)
        fs, path, reader = given.pop("self"), given.pop("path"), None
        if access and given.pop("mode", "rb") != "rb":
            access.written.add(_fsspec_url(fs, path))
        elif access and not given and (url := _in_filesystem(access, fs, path)):
            reader = _seekable(access, url)
        if reader is None:
            return real(*args, **keywords)
        return _buffered_file_class()(fs, path, reader, functools.partial(real, *args, **keywords))

    return _open


def _seekable(access: StorageAccess, url: str) -> io.BufferedIOBase | None:
    file = access.answer(ReadFile(url, 0, None, WHOLE_LIMIT))
    if isinstance(file, StorageError):
        return access.sample.stop() if access.scouting and access.sample else None
    if file.data is not None:
        return io.BytesIO(file.data)
    pages = HeldPages(file.size)
    return PagedFile(url, pages, lambda n: pages.add(n.start, access.pages(url, file, n)))


@functools.cache
def _buffered_file_class() -> Any:
    from fsspec.spec import AbstractBufferedFile

    class FetchedFile(AbstractBufferedFile):  # type: ignore[misc]
        """What only the filesystem's own kind of file has comes from one of those."""

        def __init__(self, fs: Any, path: str, reader: Any, open_real: Callable[[], Any]) -> None:
            self._reader, self._real = reader, functools.cache(open_real)
            size = reader.seek(0, os.SEEK_END)
            super().__init__(fs, path, "rb", 1 << 16, cache_type="none", size=size)

        def _fetch_range(self, start: int, end: int) -> Any:
            self._reader.seek(start)
            return self._reader.read(end - start)

        def __getattr__(self, name: str) -> Any:
            if name[0] == "_" or name in ("name", "fileno", "peek"):
                raise AttributeError(name)
            return getattr(self._real(), name)

    return FetchedFile


def _fsspec_write(real: Any) -> Any:
    """These take folders and patterns too, so any file may change."""

    async def write(fs: Any, *args: Any, **keywords: Any) -> Any:
        if access := _hosted():
            if real.__name__ == "_pipe_file" and args:
                access.written.add(_fsspec_url(fs, args[0]))
            else:
                access.written.add_all()
        return await real(fs, *args, **keywords)

    return write


# pyarrow, whose own filesystems are written in C++.


def _parquet(entry: libraries.EntryPoint, real: Any) -> Any:
    """A path is left to the usual adapter. A file in a store is given as a buffer."""
    with_copy, at = libraries.adapter(entry, real), int("." in entry.name)

    def read(*args: Any, **keywords: Any) -> Any:
        access, filesystem = _hosted(), keywords.get("filesystem")
        name = as_text(args[at] if len(args) > at else keywords.get(entry.argument))
        if name is None or "=" in name or keywords.get("storage_options"):
            return real(*args, **keywords)  # a folder such as `year=2020` may add a column
        if filesystem is None and "://" not in name:
            return with_copy(*args, **keywords)
        url = access and _arrow_url(access, name, filesystem)
        if not access or not url or (data := _cat(access, url, 0, None)) is None:
            return real(*args, **keywords)
        rest = {
            n: value for n, value in keywords.items() if n not in ("filesystem", entry.argument)
        }
        return real(*args[:at], sys.modules["pyarrow"].BufferReader(data), *args[at + 1 :], **rest)

    return read


def _arrow_url(access: StorageAccess, name: str, filesystem: Any) -> str | None:
    if hasattr(filesystem, "storage_options"):
        return _in_filesystem(access, filesystem, name)
    if filesystem is None:  # pyarrow takes an endpoint from the environment, not from a profile
        endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
        plain = re.fullmatch(r"s3://[^@%#]*", name) and (endpoint or not resolve({}).endpoint)
        return _with_options(access, name, {}) if plain else None
    if filesystem.type_name != "s3":
        return None
    given = {n: value for n, value in filesystem.__reduce__()[1][0].items() if value}
    endpoint, scheme = given.get("endpoint_override"), given.get("scheme", "https")
    unusual = {"role_arn", "proxy_options", "tls_ca_file_path", "force_virtual_addressing"}
    if given.keys() & unusual or (not endpoint and resolve({}).endpoint):
        return None
    options = {
        "key": given.get("access_key"),
        "secret": given.get("secret_key"),
        "token": given.get("session_token"),
        "anon": given.get("anonymous"),
        "endpoint_url": endpoint and (endpoint if "://" in endpoint else f"{scheme}://{endpoint}"),
        "client_kwargs": {"region_name": given.get("region")},
    }
    return _with_options(access, f"s3://{name}", options)


_FILESYSTEMS = {
    "s3fs.core": "S3FileSystem",
    "gcsfs.core": "GCSFileSystem",
    "adlfs.spec": "AzureBlobFileSystem",
    "huggingface_hub.hf_file_system": "HfFileSystem",
    "fsspec.implementations.http": "HTTPFileSystem",
}
_FSSPEC_METHODS = {"_open": _fsspec_open, "_cat_file": _fsspec_cat_file} | dict.fromkeys(
    ("_pipe_file", "_put_file", "_cp_file", "_rm_file", "_rm"), _fsspec_write
)
_PARQUET_READERS = {
    "pyarrow.parquet.core": [
        libraries.EntryPoint("read_table", "source"),
        libraries.EntryPoint("ParquetFile.__init__", "source"),
    ],
    "pandas.io.parquet": [libraries.EntryPoint("PyArrowImpl.read", "path")],
}

# By module, and then by name within it: what makes a hook from the real function.
HOOK_MAKERS: dict[str, dict[str, Callable[[Any], Any]]] = {
    "botocore.client": {"BaseClient._make_api_call": _boto_api_call},
    "botocore.httpsession": {"URLLib3Session.send": _boto_send},
    "botocore.credentials": {"CredentialResolver.load_credentials": _boto_credentials},
    "h5py._hl.dataset": {"Dataset.__init__": libraries.refusing_virtual_datasets},
    "requests.adapters": {"HTTPAdapter.send": _requests_send},
    "urllib.request": {"AbstractHTTPHandler.do_open": _urllib_open},
    **{
        module: {f"{kind}.{method}": make for method, make in _FSSPEC_METHODS.items()}
        for module, kind in _FILESYSTEMS.items()
    },
    **{
        module: {entry.name: functools.partial(_parquet, entry) for entry in entries}
        for module, entries in _PARQUET_READERS.items()
    },
}
