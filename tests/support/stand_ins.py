"""The fixtures `gcs` and `hub`, written from the documented APIs, and `azure`, a relay to Azurite.

Each counts what it is asked, and has `root`, `put(key, data)` and `storage_options`. The tests
drive the first two with the vendors' own libraries as well, which keeps them honest.
"""

import asyncio
import base64
import contextlib
import gzip
import hashlib
import itertools
import json
import threading
from collections import Counter
from urllib.parse import parse_qsl, quote, unquote, urlencode

import pytest

from tests.support.scripted import Scripted, reply
from tests.support.servers import azure_options


def as_json(value, status=200, **headers):
    return reply(status, json.dumps(value).encode(), Content_Type="application/json", **headers)


def ranged(request, data, **headers):
    if "range" not in request.headers:
        return reply(200, data, Accept_Ranges="bytes", **headers)
    first, last = request.headers["range"].removeprefix("bytes=").split("-")
    if int(first) >= len(data):
        return reply(416)
    part = data[int(first) : int(last) + 1 if last else None]
    span = f"bytes {first}-{int(first) + len(part) - 1}/{len(data)}"
    return reply(206, part, Content_Range=span, **headers)


class StandIn:
    """Serves on a thread of its own. `fault(kind, request)` may answer in its place."""

    page = 1000

    def __init__(self):
        self.counts, self.seen, self.sent = Counter(), [], 0
        self.fault = lambda kind, request: None
        self._gate = None

    def hold_until(self, count):
        """Answer no request for an object until this many are waiting."""
        self._gate = asyncio.Barrier(count)

    def reset(self):
        self.counts.clear()
        self.seen.clear()
        self.sent = 0

    @contextlib.contextmanager
    def serving(self):
        """On two ports: `url`, and `other_url` for another origin."""
        loop, servers = asyncio.new_event_loop(), [Scripted(self._answer) for _ in range(2)]
        self.url, self.other_url = (loop.run_until_complete(s.__aenter__()).url for s in servers)
        thread = threading.Thread(target=loop.run_forever)
        thread.start()
        try:
            yield self
        finally:
            for server in servers:
                asyncio.run_coroutine_threadsafe(server.__aexit__(), loop).result()
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
            loop.run_until_complete(asyncio.sleep(0))
            loop.close()

    async def _answer(self, request):
        path, _, query = request.target.partition("?")
        query = dict(parse_qsl(query))
        kind = self.kind(path, query)
        self.counts[kind] += 1
        self.seen.append((kind, request))
        if kind == "object" and self._gate:
            await self._gate.wait()
            self._gate = None
        answer = self.fault(kind, request) or await self.answer(kind, path, query, request)
        if request.method == "HEAD":
            answer = answer[: answer.index(b"\r\n\r\n") + 4]
        self.sent += len(answer)
        return answer


class Gcs(StandIn):
    root = "gs://data/"

    def __init__(self):
        super().__init__()
        self.objects, self.token = {}, None
        self._generations = itertools.count(1_760_000_000_000_000)

    @property
    def storage_options(self):
        return {"endpoint_url": self.url, "token": "anon"}

    def put(self, key, data, **about):
        generation = next(self._generations)
        varint = bytes(generation >> 7 * i & 0x7F | 0x80 * (i < 7) for i in range(8))
        about |= {"kind": "storage#object", "bucket": "data", "name": key, "size": str(len(data))}
        about |= {"generation": str(generation), "updated": "2026-01-01T00:00:00.000Z"}
        about["etag"] = base64.b64encode(b"\x08" + varint + b"\x10\x01").decode()
        self.objects[key] = data, about
        return self.root + key

    def kind(self, path, query):
        if path == "/token":
            return "token"
        return "object" if query.get("alt") == "media" else "about" if "/o/" in path else "list"

    async def answer(self, kind, path, query, request):
        if kind == "token":
            return as_json({"access_token": self.token, "expires_in": 3600})
        if self.token and request.headers.get("authorization") != f"Bearer {self.token}":
            return self._error(401)
        bucket, _, key = path.partition("/b/")[2].partition("/o")
        if bucket.rstrip("/") != "data" or (
            kind != "list" and unquote(key[1:]) not in self.objects
        ):
            return self._error(404)
        if kind == "list":
            return as_json(self._list(query))
        data, about = self.objects[unquote(key[1:])]
        generation = about["generation"]
        if kind == "about":
            return as_json(about)
        if query.get("ifGenerationMatch", generation) != generation:
            return self._error(412)
        if query.get("ifGenerationNotMatch") == generation:
            return reply(304)
        headers = {"x_goog_generation": generation, "ETag": about["etag"]}
        headers["x_goog_storage_class"] = about.get("storageClass", "STANDARD")
        if about.get("contentEncoding") == "gzip":
            if "gzip" not in request.headers.get("accept-encoding", ""):
                return reply(200, gzip.decompress(data), **headers)  # whatever the range
            headers["Content_Encoding"] = "gzip"
        return ranged(request, data, **headers)

    def _list(self, query):
        prefix, rows = query.get("prefix", ""), {}
        for key in sorted(self.objects):
            if key.startswith(prefix) and key >= query.get("startOffset", ""):
                cut = key.find("/", len(prefix)) + 1 if query.get("delimiter") else 0
                rows[key[: cut or None]] = None if cut else self.objects[key][1]
        at, size = (
            int(query.get("pageToken", 0)),
            min(self.page, int(query.get("maxResults", 1000))),
        )
        names = list(rows)[at : at + size]
        page = {
            "kind": "storage#objects",
            "items": [rows[name] for name in names if rows[name]],
            "prefixes": [name for name in names if not rows[name]],
            "nextPageToken": str(at + size) * (at + size < len(rows)),
        }
        return {name: value for name, value in page.items() if value}

    def _error(self, status):
        return as_json({"error": {"code": status, "message": "No", "errors": []}}, status)


class Hub(StandIn):
    """One dataset. Files of 1,000 bytes or more are on the CDN, behind a signed URL."""

    root = "hf://datasets/me/data/"
    signs_ranges = False  # whether a URL serves only the range that it was resolved with

    def __init__(self):
        super().__init__()
        self.files, self.commits, self.signature = {}, {}, "first"

    @property
    def storage_options(self):
        return {"endpoint": self.url, "token": "dummy-token"}

    def put(self, key, data):
        """Commit a file."""
        self.files = self.files | {key: data}
        self.head = hashlib.sha1(b"%d" % len(self.commits)).hexdigest()
        self.commits[self.head] = self.files
        return self.root + key

    def kind(self, path, query):
        if path.startswith(("/cdn/", "/api/resolve-cache/")):
            return "object"
        return "api" if path.startswith("/api/") else "resolve"

    async def answer(self, kind, path, query, request):
        if path.startswith("/cdn/"):
            commit, _, key = path[5:].partition("/")
            if query["Signature"] not in (self.signature, request.headers.get("range")):
                return reply(403)
            return ranged(request, self.commits[commit][unquote(key)], ETag='"the-cdns-own"')
        _, found, rest = path.partition("/datasets/me/data")
        if not found or request.headers.get("authorization") != "Bearer dummy-token":
            return reply(401, X_Error_Code="RepoNotFound")
        if kind == "object":
            rest = "/cached" + rest
        _, action, revision, key, *_ = *(rest or "/revision/main").split("/", 3), ""
        commit = self.head if unquote(revision) in ("main", "refs/convert/parquet") else revision
        if commit not in self.commits:
            return reply(404, X_Error_Code="RevisionNotFound")
        files, key = self.commits[commit], unquote(key)
        if action == "revision":
            return as_json({"id": "me/data", "sha": commit})
        if action == "paths-info":
            paths = [value for name, value in parse_qsl(request.body.decode()) if name == "paths"]
            return as_json([row for row in self._rows(files) if row["path"] in paths])
        if action == "tree":
            return self._tree(files, key, path, query)
        if key not in files:
            return reply(404, X_Error_Code="EntryNotFound")
        if action == "cached":
            return ranged(request, files[key], ETag=f'"{self._oid(files[key])}"')
        location = f"/api/resolve-cache/datasets/me/data/{commit}/{quote(key)}"
        if len(files[key]) >= 1000:
            signature = (self.signs_ranges and request.headers.get("range")) or self.signature
            location = f"{self.other_url}/cdn/{commit}/{quote(key)}?Signature={signature}"
        return reply(302, Location=location, X_Repo_Commit=commit)

    def _oid(self, data):
        return hashlib.sha1(b"blob %d\0%b" % (len(data), data)).hexdigest()

    def _rows(self, files):
        folders = {key[:at] for key in files for at, letter in enumerate(key) if letter == "/"}
        rows = [
            {"type": "directory", "oid": "0" * 40, "size": 0, "path": f} for f in sorted(folders)
        ]
        return rows + [
            {"type": "file", "oid": self._oid(data), "size": len(data), "path": key}
            for key, data in sorted(files.items())
        ]

    def _tree(self, files, folder, path, query):
        folder, recursive = folder and folder + "/", query.get("recursive", "").lower() == "true"
        rows = [row for row in self._rows(files) if row["path"].startswith(folder)]
        rows = [row for row in rows if recursive or "/" not in row["path"][len(folder) :]]
        if not rows:
            return reply(404, X_Error_Code="EntryNotFound")
        at = int(query.get("cursor", 0)) + self.page
        link = f'<{self.url}{path}?{urlencode(query | {"cursor": at})}>; rel="next"'
        return as_json(rows[at - self.page : at], **({"Link": link} if at < len(rows) else {}))


class AzureRelay(StandIn):
    def __init__(self, azurite):
        super().__init__()
        self.root, self.put, self.bucket = f"az://{azurite.bucket}/", azurite.put, azurite.bucket
        self._port = azurite.port

    @property
    def port(self):
        return int(self.url.rpartition(":")[2])

    @property
    def storage_options(self):
        return azure_options(self.port)

    def kind(self, path, query):
        return "list" if "restype" in query else "object"

    async def answer(self, kind, path, query, request):
        headers = "".join(f"{k}: {v}\r\n" for k, v in request.headers.items() if k != "connection")
        head = f"{request.method} {request.target} HTTP/1.1\r\n{headers}Connection: close\r\n\r\n"
        reader, writer = await asyncio.open_connection("127.0.0.1", self._port)
        with contextlib.closing(writer):
            writer.write(head.encode() + request.body)
            return (await reader.read()).replace(b"Connection: close\r\n", b"", 1)


@pytest.fixture
def gcs():
    with Gcs().serving() as server:
        yield server


@pytest.fixture
def hub():
    from huggingface_hub import close_session

    with Hub().serving() as server:
        yield server
        close_session()


@pytest.fixture
def azure(azurite):
    with AzureRelay(azurite).serving() as server:
        yield server
