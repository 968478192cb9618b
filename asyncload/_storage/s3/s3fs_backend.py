"""S3 through s3fs's client, for whatever the fast path does not support.

s3fs interprets the options and builds the client. Requests go to that client directly, because
s3fs's own reads give no ETag, take no conditions and show no progress.
"""

import contextlib
import importlib
import ssl
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar

from asyncload._storage.base import Counters, StorageError
from asyncload._storage.context import (
    PROGRESS_BYTES,
    BadSettings,
    Context,
    Retry,
    Shared,
    Transient,
)
from asyncload._storage.http.connection import Exchange
from asyncload._storage.http.pool import trace_config
from asyncload._storage.key_listing import ListingPage, Piece
from asyncload._storage.s3 import listing
from asyncload._storage.s3.credentials import explain
from asyncload._storage.s3.listing import STALE_KEYS, S3Client, field, s3_failure
from asyncload._storage.s3.settings import S3Settings

T = TypeVar("T")

_REBUILD_SECONDS = 30  # a client this new already has the newest credentials


def s3fs_options(settings: S3Settings) -> dict[str, Any]:
    options = {k: v for k, v in settings.options.items() if k != "client"}
    return options | {"skip_instance_cache": True, "asynchronous": True}


def import_s3fs() -> Any:
    try:
        return importlib.import_module("s3fs")
    except ImportError as error:
        raise BadSettings(
            "writing to S3, a proxy, a special bucket or endpoint, and s3fs's own options "
            f"need the s3fs package, which cannot be imported ({error}); run `pip install s3fs`"
        ) from None


def _traced_session(counters: Counters) -> type:
    """aiobotocore's HTTP session, with hooks that it has no option for."""
    from aiobotocore.httpsession import AIOHTTPSession

    hooks = trace_config(counters)

    class TracedSession(AIOHTTPSession):  # type: ignore[misc]
        async def _get_session(self, *arguments: Any) -> Any:
            session = await super()._get_session(*arguments)
            if hooks not in session.trace_configs:
                session.trace_configs.append(hooks)
            return session

    return TracedSession


class S3fsBackend(S3Client):
    """S3 for the settings that the built-in client does not support."""

    def __init__(self, context: Context, settings: S3Settings) -> None:
        super().__init__(context, settings)
        self._fs: Any = None
        self._rebuilt_at = -float(_REBUILD_SECONDS)
        self._opening = Shared(self._open)
        self._clients = contextlib.AsyncExitStack()

    async def close(self) -> None:
        await self._opening.close()
        await self._clients.aclose()

    async def _open(self) -> Any:
        s3fs = await self._context.threads.call(import_s3fs)
        options = s3fs_options(self._settings)
        options["config_kwargs"] = {
            "max_pool_connections": self._context.max_connections,
            "http_session_cls": _traced_session(Counters()),  # `_call` does the counting
            "connect_timeout": self._context.timeout,
            "read_timeout": self._context.timeout,
            **options.get("config_kwargs", {}),
            "retries": {"total_max_attempts": 1},  # they are ours to make and to count
        }
        fs = s3fs.S3FileSystem(**options | {"cache_regions": False})
        self._clients.push_async_callback((await fs.set_session()).close)
        self._fs = fs
        return fs

    async def _list_page(self, url: str, piece: Piece, retry: Retry) -> ListingPage:
        query: dict[str, Any] = {
            name.title().replace("-", ""): value for name, value in listing.query(piece).items()
        }
        query["MaxKeys"] = int(query["MaxKeys"])
        reply = await self._guard(url, retry, lambda _: self._call(url, "list_objects_v2", query))
        if "Error" in reply:
            status = reply["ResponseMetadata"]["HTTPStatusCode"]
            raise s3_failure(url, status, field(_error_body(reply), b"Code"))
        if "IsTruncated" not in reply or (
            reply["IsTruncated"] and not reply.get("NextContinuationToken")
        ):
            raise Transient("the reply is not a valid ListObjectsV2 listing")
        rows = reply.get("Contents", ())
        server = reply["ResponseMetadata"]["HTTPHeaders"].get("server", "")
        return ListingPage(
            [(row["Key"], row["Size"], row.get("ETag", "").strip('"') or None) for row in rows],
            [row["Prefix"] for row in reply.get("CommonPrefixes", ())],
            reply["NextContinuationToken"] if reply["IsTruncated"] else None,
            listing.in_byte_order(url, self._settings.on_aws, server),
        )

    async def _send(self, url: str, headers: str, exchange: Exchange) -> None:
        await self._guard(url, exchange.retry, partial(self._exchange, url, headers, exchange))

    async def _exchange(
        self, url: str, headers: str, exchange: Exchange, progress: Callable[[int], None]
    ) -> None:
        lines = (line.split(": ", 1) for line in headers.splitlines())
        arguments = {name.replace("-", ""): value for name, value in lines}
        key = listing.split_url(url)[1]
        if self._settings.options.get("version_aware") and "?versionId=" in key:
            key, _, arguments["VersionId"] = key.partition("?versionId=")
        if not key:
            raise StorageError("missing", url, "it is a bucket, not a file")
        reply = await self._call(url, f"{exchange.method.lower()}_object", arguments | {"Key": key})
        body = reply.get("Body")
        try:
            exchange.reset()
            exchange.status = reply["ResponseMetadata"]["HTTPStatusCode"]
            for name, value in reply["ResponseMetadata"]["HTTPHeaders"].items():
                exchange.on_header(name.encode(), value.encode("latin-1", "replace"))
            exchange.begin(reply.get("ContentLength"))
            if "Error" in reply:
                exchange.body += _error_body(reply)
            while body is not None and (data := await body.read(1 << 20)):
                exchange.received += len(data)
                progress(exchange.received)
                if exchange.take(memoryview(data)):
                    break
        finally:
            exchange.view = None
            if body is not None:
                body.close()

    async def _call(self, url: str, method: str, arguments: dict[str, Any]) -> dict[str, Any]:
        """The parsed reply, whatever its status."""
        from botocore.exceptions import ClientError

        while True:
            fs = self._fs
            client = await fs.get_s3()
            operation = client.meta.method_to_api_mapping[method]
            known = client.meta.service_model.operation_model(operation).input_shape.members
            extra = {k: v for k, v in (fs.s3_additional_kwargs | fs.req_kw).items() if k in known}
            self._context.counters.requests += 1
            try:
                call = getattr(client, method)
                return dict(await call(Bucket=listing.split_url(url)[0], **extra, **arguments))
            except ClientError as error:
                reply = dict(error.response)
            if reply["Error"].get("Code") not in STALE_KEYS:
                return reply
            if fs is self._fs:
                if self._context.now() < self._rebuilt_at + _REBUILD_SECONDS:
                    return reply
                await self._opening.join()
                self._rebuilt_at = self._context.now()

    async def _guard(
        self, url: str, retry: Retry, attempt: Callable[[Callable[[int], None]], Awaitable[T]]
    ) -> T:
        """Run an attempt for as long as it reports progress, and translate its errors."""
        context, marked = self._context, 0

        def progress(received: int) -> None:
            nonlocal marked
            if received >= marked + PROGRESS_BYTES:
                marked = received
                retry.advance(received, context.now())
                timer.at = context.now() + min(retry.attempt_timeout(), retry.timeout)

        try:
            if self._fs is None:
                async with context.within(max(context.timeout, 60)):
                    await self._opening.join()
                retry.deadline = context.now() + retry.timeout
            seconds = min(retry.attempt_timeout(), retry.deadline - context.now())
            async with context.within(seconds) as timer:
                return await attempt(progress)
        except BadSettings as error:
            raise StorageError("denied", url, str(error)) from None
        except TimeoutError:
            retry.silences += 1
            raise Transient("the server did not answer, or only in a trickle", wait=0) from None
        except Exception as error:
            if type(error).__module__.startswith("asyncload"):
                raise
            raise _translate(url, error) from None

    def _failure(self, url: str, reply: Exchange) -> Exception:
        return s3_failure(url, reply.status, field(reply.body, b"Code"))


def _error_body(reply: dict[str, Any]) -> bytes:
    code = str(reply["Error"].get("Code"))
    return b"" if code.isdigit() else f"<Code>{code}</Code>".encode()


def _translate(url: str, error: Exception) -> Exception:
    """The client's own messages quote proxy URLs and parameters, so only the class is named."""
    import aiohttp
    from botocore import exceptions, parsers

    name = type(error).__name__
    cause = getattr(error, "kwargs", {}).get("error", error)
    if isinstance(cause, ssl.SSLCertVerificationError):
        reason = "the server's certificate is not trusted. For a private one, set AWS_CA_BUNDLE"
        return StorageError("denied", url, reason)
    if any(word in name for word in ("Credential", "Token", "Profile")):
        return StorageError("denied", url, explain(error))
    passing = (
        OSError,
        aiohttp.ClientError,
        exceptions.ConnectionError,
        exceptions.HTTPClientError,
        exceptions.IncompleteReadError,
        parsers.ResponseParserError,
    )
    if isinstance(error, passing) or "Checksum" in name:
        return Transient(f"the request failed ({name})")
    if isinstance(error, TypeError):  # Python's own message, which names the keyword
        return StorageError("denied", url, f"s3fs refuses storage_options: {error}")
    return StorageError("other", url, f"s3fs failed ({name}); check the URL and storage_options")
