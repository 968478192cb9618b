"""Serve a folder on loopback as a distant, unreliable, read-only S3 endpoint.

It answers GET (Range, If-Match, If-None-Match), HEAD and ListObjectsV2 for `<bucket>/<key>`, and
checks no signature. `GET /_stats` returns the counters, `GET /_reset` zeroes them, and
`GET /_set?tail_rate=0.01` changes any field of `Conditions`. `SlowS3` starts it and does all that.
"""

import asyncio
import bisect
import contextlib
import dataclasses
import http.client
import json
import os
import random
import signal
import socket
import ssl
import stat
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from http import HTTPStatus
from typing import Any, NamedTuple, Self, cast
from urllib.parse import parse_qsl, quote, unquote, urlencode
from xml.sax.saxutils import escape

import uvloop

from asyncload._machine import raise_descriptor_limit

_MODIFIED = "Last-Modified: Thu, 01 Jan 2026 00:00:00 GMT\r\n"
_XML = "Content-Type: application/xml\r\n"
_KEPT_BYTES = 1_500_000_000

FAULTS = ("tail", "throttle", "reset", "cut", "hang", "trickle", "garbage")
COUNTERS = ("get", "head", "list", "bytes", "not_modified", "connections", "peak_in_flight")
_PIECE_BYTES = 128 * 1024
_PHRASES = {status.value: status.phrase for status in HTTPStatus}


class Response(NamedTuple):
    status: int
    headers: str  # whole lines
    body: bytes | memoryview = b""


def error(status: int, code: str) -> Response:
    body = f"<Error><Code>{code}</Code><Message>{code}</Message></Error>"
    return Response(status, _XML, body.encode())


def _etag(found: os.stat_result) -> str:
    return f"{found.st_mtime_ns:016x}{found.st_ino ^ found.st_size << 24:016x}-1"


class _KeyList:
    """A bucket's sorted keys, good until one of its folders changes."""

    def __init__(self, top: str) -> None:
        self.keys: list[str] = []
        self.folders: dict[str, int] = {}
        self.trusted_until = 0.0
        began = time.time_ns()
        for folder, _, names in os.walk(top):
            self.folders[folder] = os.stat(folder).st_mtime_ns
            prefix = f"{folder}/"[len(top) + 1 :]
            self.keys += [prefix + name for name in names]
        self.keys.sort()
        # File times are coarse, so a folder that has only just changed may change again unseen.
        self.settled = max(self.folders.values()) < began - 20_000_000

    def is_current(self) -> bool:
        began = time.monotonic()
        if began < self.trusted_until:
            return True
        try:
            same = all(os.stat(path).st_mtime_ns == at for path, at in self.folders.items())
        except OSError:
            return False
        if len(self.folders) > 50 and same and self.settled:  # too dear to check every time
            self.trusted_until = began + 20 * (time.monotonic() - began)
        return same and self.settled


class BucketFolders:
    """Answers GET and ListObjectsV2, with no delay or fault, from a folder of bucket folders."""

    def __init__(self, root: str) -> None:
        self.root = os.path.realpath(root)
        self._indexes: dict[str, _KeyList] = {}
        self._contents: dict[tuple[int, int, int], memoryview] = {}  # hard links share an entry
        self._kept = 0

    def forget(self) -> None:
        self._indexes.clear()

    def get(self, path: str, headers: dict[str, str]) -> Response:
        try:
            found = None if ".." in path.split("/") else os.stat(self.root + path)
        except (OSError, ValueError):
            found = None
        if found is None or not stat.S_ISREG(found.st_mode):
            is_bucket = found is not None and path.rstrip("/").count("/") == 1
            return Response(200, "") if is_bucket else error(404, "NoSuchKey")
        etag, size = _etag(found), found.st_size
        extra = f'ETag: "{etag}"\r\n{_MODIFIED}Accept-Ranges: bytes\r\n'
        if headers.get("if-match", etag).strip('"') != etag:
            return error(412, "PreconditionFailed")
        if headers.get("if-none-match", "").strip('"') == etag:
            return Response(304, extra)
        if "range" not in headers:
            return Response(200, extra, self._whole(path, found))
        first, _, last = headers["range"].removeprefix("bytes=").partition("-")
        start = int(first) if first else max(0, size - int(last))
        stop = min(size, int(last) + 1) if first and last else size
        if start >= size:
            return error(416, "InvalidRange")
        body: bytes | memoryview
        if found.st_nlink > 1 and size <= _KEPT_BYTES // 8:  # it stands for many files
            body = self._whole(path, found)[start:stop]
        else:
            with open(self.root + path, "rb", buffering=0) as file:
                body = os.pread(file.fileno(), stop - start, start)
        return Response(206, f"{extra}Content-Range: bytes {start}-{stop - 1}/{size}\r\n", body)

    def _whole(self, path: str, found: os.stat_result) -> memoryview:
        key = (found.st_ino, found.st_ctime_ns, found.st_size)
        body = self._contents.get(key)
        if body is None:
            with open(self.root + path, "rb") as file:
                body = memoryview(file.read())
            if self._kept > _KEPT_BYTES:
                self._contents.clear()
                self._kept = 0
            if found.st_ctime_ns < time.time_ns() - 20_000_000:
                self._contents[key] = body
                self._kept += len(body)
        return body

    def list(self, bucket: str, query: dict[str, str]) -> Response:
        top = os.path.join(self.root, bucket)
        if bucket not in os.listdir(self.root):
            return error(404, "NoSuchBucket")
        if bucket not in self._indexes or not self._indexes[bucket].is_current():
            self._indexes[bucket] = _KeyList(top)
        keys = self._indexes[bucket].keys
        prefix, sep = query.get("prefix", ""), query.get("delimiter", "")
        encoded = query.get("encoding-type") == "url"

        def show(text: str) -> str:
            return quote(text) if encoded else escape(text)

        at = max(bisect.bisect_left(keys, prefix), int(query.get("continuation-token", 0)))
        at = max(at, bisect.bisect_right(keys, query.get("start-after", "")))
        rows: list[str] = []
        page = min(1000, int(query.get("max-keys", 1000)))
        while (more := at < len(keys) and keys[at].startswith(prefix)) and len(rows) < page:
            key = keys[at]
            if sep and (cut := key.find(sep, len(prefix))) >= 0:
                folder = key[: cut + len(sep)]
                rows.append(f"<CommonPrefixes><Prefix>{show(folder)}</Prefix></CommonPrefixes>")
                at = bisect.bisect_left(keys, folder + "\U0010ffff")
                continue
            at += 1
            try:
                found = os.stat(f"{top}/{key}")
            except OSError:
                continue
            rows.append(
                f"<Contents><Key>{show(key)}</Key>"
                "<LastModified>2026-01-01T00:00:00.000Z</LastModified>"
                f"<ETag>&quot;{_etag(found)}&quot;</ETag><Size>{found.st_size}</Size>"
                "<StorageClass>STANDARD</StorageClass></Contents>"
            )
        body = (
            '<?xml version="1.0" encoding="UTF-8"?>'
            '<ListBucketResult xmlns="http://s3.amazonaws.com/doc/2006-03-01/">'
            f"<Name>{bucket}</Name><Prefix>{show(prefix)}</Prefix><KeyCount>{len(rows)}</KeyCount>"
            f"<MaxKeys>{page}</MaxKeys><IsTruncated>{str(more).lower()}</IsTruncated>"
            + ("<EncodingType>url</EncodingType>" if encoded else "")
            + (f"<NextContinuationToken>{at}</NextContinuationToken>" if more else "")
            + "".join(rows)
            + "</ListBucketResult>"
        )
        # The client knows that a server of this name lists in byte order.
        return Response(200, _XML + "Server: asyncload-lab\r\n", body.encode())


@dataclasses.dataclass
class Conditions:
    """What the network and the service do to each request. A rate is a fraction of requests."""

    latency_ms: float = 30  # median time to first byte
    jitter: float = 0.25  # sigma of the log-normal around that median
    stream_mbps: float = 80  # MB/s of one connection; 0 is unlimited
    total_mbps: float = 0  # MB/s of all connections together; 0 is unlimited
    tail_rate: float = 0  # answered tail_ms late
    tail_ms: float = 2000
    throttle_rate: float = 0  # answered 503 SlowDown
    throttle_above: float = 0  # so is any request beyond this many in flight; 0 is unlimited
    reset_rate: float = 0  # connection dropped before any byte
    cut_rate: float = 0  # connection dropped halfway through the body
    hang_rate: float = 0  # never answered
    trickle_rate: float = 0  # the body comes at ten bytes a second
    garbage_rate: float = 0  # answered with something that is not HTTP
    ignore_range: float = 0  # 1 answers every GET with the whole object
    # One reply in this many closes its connection; 0 is never. AWS closes each after 100 requests.
    # Counting over all connections costs clients the same, and even a short run sees some.
    close_every: float = 0


class Service:
    """What the server's connections share: the buckets, the conditions and the counters."""

    def __init__(self, root: str, conditions: Conditions) -> None:
        self.buckets, self.conditions = BucketFolders(root), conditions
        self.stats: Counter[str] = Counter()
        self.in_flight = self.replies = 0
        self.link_free_at = 0.0
        self.random = random.Random(0)

    def control(self, path: str, query: dict[str, str]) -> bytes:
        if path == "/_reset":
            self.stats.clear()
            self.buckets.forget()
            self.random.seed(0)
        if path == "/_set":
            self.conditions = dataclasses.replace(
                self.conditions, **{k: float(v) for k, v in query.items()}
            )
            self.link_free_at = 0.0
        counts = {name: self.stats[name] for name in COUNTERS + FAULTS}
        now = {"in_flight": self.in_flight, "cpu_s": time.process_time()}
        return json.dumps(counts | now).encode()

    def answer(
        self, kind: str, path: str, query: dict[str, str], headers: dict[str, str]
    ) -> Response:
        conditions = self.conditions
        if self.happens("throttle", conditions.throttle_rate):
            return error(503, "SlowDown")
        if 0 < conditions.throttle_above <= self.in_flight:
            self.stats["throttle"] += 1
            return error(503, "SlowDown")
        if kind == "list":
            return self.buckets.list(path.strip("/"), query)
        if kind not in ("get", "head"):
            return error(405, "MethodNotAllowed")
        if conditions.ignore_range:
            headers.pop("range", None)
        return self.buckets.get(path, headers)

    def delay(self, size: int) -> float:
        """Seconds until the last byte of an answer of this size has arrived."""
        conditions = self.conditions
        delay = conditions.latency_ms and conditions.latency_ms / 1e3 * self.random.lognormvariate(
            0, conditions.jitter
        )
        if self.happens("tail", conditions.tail_rate):
            delay += conditions.tail_ms / 1e3
        if conditions.stream_mbps:
            delay += size / conditions.stream_mbps / 1e6
        if conditions.total_mbps:
            now = time.monotonic()
            self.link_free_at = max(self.link_free_at, now) + size / conditions.total_mbps / 1e6
            delay = max(delay, self.link_free_at - now)
        return delay

    def happens(self, fault: str, rate: float) -> bool:
        if rate and self.random.random() < rate:
            self.stats[fault] += 1
            return True
        return False


class ServerConnection(asyncio.Protocol):
    """One client's connection. It parses requests, and answers them late or wrongly as told."""

    def __init__(self, service: Service) -> None:
        self.service, self.buffer = service, b""
        self.loop = asyncio.get_running_loop()
        self.counted = self.paused = self.closes = False
        self.unsent = memoryview(b"")  # the rest of a long body

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        *requests, self.buffer = (self.buffer + data).split(b"\r\n\r\n")
        for request in requests:
            line, *fields = request.decode("latin-1").split("\r\n")
            headers = {}
            for field in fields:
                if field.startswith(("R", "r", "I", "i")):  # only Range and If-* matter
                    name, _, value = field.partition(":")
                    headers[name.lower()] = value.strip()
            method, target, _ = line.split(" ")
            path, _, query = target.partition("?")
            self.answer(method, unquote(path), dict(parse_qsl(query)) if query else {}, headers)

    def answer(self, verb: str, path: str, query: dict[str, str], headers: dict[str, str]) -> None:
        service = self.service
        stats, conditions = service.stats, service.conditions
        if path.startswith("/_"):
            counts = service.control(path, query)
            return self.transport.writelines([_head(200, "", len(counts)), counts])
        if not self.counted:
            self.counted = True
            stats["connections"] += 1
        kind = "list" if "list-type" in query else verb.lower()
        stats[kind] += 1
        if service.happens("hang", conditions.hang_rate):
            return None
        if service.happens("reset", conditions.reset_rate):
            return self.transport.abort()
        if service.happens("garbage", conditions.garbage_rate):
            return self.transport.write(b"\x00\xffnot HTTP\r\n\r\n")
        status, extra, body = service.answer(kind, path, query, headers)
        service.replies += 1
        last = bool(conditions.close_every) and not service.replies % conditions.close_every
        head = _head(status, extra + "Connection: close\r\n" * last, len(body))
        if status == 304:
            stats["not_modified"] += 1
        if kind == "head":
            body = b""
        if body and service.happens("trickle", conditions.trickle_rate):
            self.transport.write(head)
            return self.trickle(memoryview(body))
        cut = bool(body) and service.happens("cut", conditions.cut_rate)
        if cut:
            body = body[: len(body) // 2]
        service.in_flight += 1
        if service.in_flight > stats["peak_in_flight"]:
            stats["peak_in_flight"] = service.in_flight
        delay = service.delay(len(body))
        self.loop.call_later(delay, self.finish, head, body, kind == "get", cut or last)
        return None

    def finish(self, head: bytes, body: bytes | memoryview, counts: bool, close: bool) -> None:
        self.service.in_flight -= 1
        if self.transport.is_closing():
            return
        if counts:
            self.service.stats["bytes"] += len(body)
        self.transport.writelines([head, body[:_PIECE_BYTES]])
        self.unsent, self.closes = memoryview(body)[_PIECE_BYTES:], close
        self.send_rest()

    def send_rest(self) -> None:
        """Send a long body as the client takes it. Encrypting it whole would stop the loop."""
        while self.unsent and not self.paused and not self.transport.is_closing():
            piece, self.unsent = self.unsent[:_PIECE_BYTES], self.unsent[_PIECE_BYTES:]
            self.transport.write(piece)
        if self.closes and not self.unsent:
            self.transport.close()

    def pause_writing(self) -> None:
        self.paused = True

    def resume_writing(self) -> None:
        self.paused = False
        self.loop.call_soon(self.send_rest)

    def trickle(self, rest: memoryview) -> None:
        if rest and not self.transport.is_closing():
            self.transport.write(rest[:1])
            self.loop.call_later(0.1, self.trickle, rest[1:])


def _head(status: int, extra: str, size: int) -> bytes:
    return f"HTTP/1.1 {status} {_PHRASES[status]}\r\n{extra}Content-Length: {size}\r\n\r\n".encode()


class SlowS3:
    """The server in a subprocess, which ends with the `with` block or with this process.

    `pem` is a file holding a key and its certificate chain; other keywords are `Conditions`.
    With several `processes`, each has its own counters and conditions, and any may answer.
    """

    def __init__(
        self,
        root: str | os.PathLike[str],
        *,
        pem: str | os.PathLike[str] | None = None,
        processes: int = 1,
        **conditions: float,
    ) -> None:
        Conditions(**conditions)  # refuses unknown names
        self._pem = None if pem is None else os.fspath(pem)
        self._setup = json.dumps([os.fspath(root), self._pem, processes, conditions])

    def __enter__(self) -> Self:
        self._process = subprocess.Popen(
            [sys.executable, "-m", "asyncload._lab.slow_s3", self._setup],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        assert self._process.stdout is not None
        self.pid = self._process.pid
        self.url: str = self._process.stdout.readline().strip()
        if not self.url:
            self.__exit__()
            raise RuntimeError("the slow S3 server did not start; its error is printed above")
        return self

    def __exit__(self, *exc_info: object) -> None:
        with self._process:
            self._process.kill()

    @property
    def storage_options(self) -> dict[str, Any]:
        return {
            "endpoint_url": self.url,
            "key": "dummy-key",
            "secret": "dummy-secret",
            "client_kwargs": {"region_name": "us-east-1"},
        }

    def stats(self) -> dict[str, Any]:
        """`COUNTERS` and `FAULTS` since the last reset, and `in_flight` and `cpu_s` now."""
        return self._control("/_stats")

    def reset(self) -> None:
        self._control("/_reset")

    def set(self, **conditions: float) -> None:
        Conditions(**conditions)
        self._control("/_set?" + urlencode({k: float(v) for k, v in conditions.items()}))

    def _control(self, target: str) -> dict[str, Any]:
        address = self.url.partition("://")[2]
        connection = http.client.HTTPConnection(address, timeout=60)
        if self._pem:  # our own child, with whatever certificate it was given
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
            connection = http.client.HTTPSConnection(address, timeout=60, context=context)
        try:
            connection.request("GET", target)
            return dict(json.load(connection.getresponse()))
        finally:
            connection.close()


@contextlib.contextmanager
def no_account() -> Iterator[None]:
    """Hide the user's credentials, profiles, proxies and metadata service in this context."""
    saved = dict(os.environ)
    for name in saved:
        if name.startswith(("AWS_", "FSSPEC_")) or name.lower().endswith("_proxy"):
            del os.environ[name]
    os.environ.update(
        AWS_ACCESS_KEY_ID="dummy-key",
        AWS_SECRET_ACCESS_KEY="dummy-secret",
        AWS_REGION="us-east-1",
        AWS_DEFAULT_REGION="us-east-1",
        AWS_EC2_METADATA_DISABLED="true",
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        AWS_ENDPOINT_URL="http://127.0.0.1:9",  # a client with no endpoint fails on loopback
    )
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(saved)


def main(root: str, pem: str | None, processes: int, conditions: dict[str, float]) -> None:
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH) if pem else None
    if tls and pem:
        tls.load_cert_chain(pem)
    raise_descriptor_limit(10240)
    listener = socket.create_server(("127.0.0.1", 0), backlog=4096)
    print(f"http{'s' if tls else ''}://127.0.0.1:{listener.getsockname()[1]}", flush=True)
    for _ in range(processes - 1):
        if not os.fork():
            break
    uvloop.run(_serve(Service(root, Conditions(**conditions)), listener, tls))


async def _serve(service: Service, listener: socket.socket, tls: ssl.SSLContext | None) -> None:
    loop = asyncio.get_running_loop()
    loop.add_reader(0, os.kill, os.getpid(), signal.SIGKILL)  # when our parent's pipe closes
    server = await loop.create_server(
        lambda: ServerConnection(service), sock=listener, backlog=4096, ssl=tls
    )
    await server.serve_forever()


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
