"""A folder seen as S3 buckets: what the slow server answers, before any delay or fault."""

import bisect
import os
import stat
import time
from urllib.parse import quote
from xml.sax.saxutils import escape

Answer = tuple[int, str, bytes | memoryview]  # status, header lines, body

_MODIFIED = "Last-Modified: Thu, 01 Jan 2026 00:00:00 GMT\r\n"
_XML = "Content-Type: application/xml\r\n"
_KEPT_BYTES = 1_500_000_000


def error(status: int, code: str) -> Answer:
    return status, _XML, f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()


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


class Buckets:
    """Answers GET and ListObjectsV2 from a folder that holds a subfolder for each bucket."""

    def __init__(self, root: str) -> None:
        self.root = os.path.realpath(root)
        self._indexes: dict[str, _KeyList] = {}
        self._contents: dict[tuple[int, int, int], memoryview] = {}  # hard links share an entry
        self._kept = 0

    def forget(self) -> None:
        self._indexes.clear()

    def get(self, path: str, headers: dict[str, str]) -> Answer:
        try:
            found = None if ".." in path.split("/") else os.stat(self.root + path)
        except (OSError, ValueError):
            found = None
        if found is None or not stat.S_ISREG(found.st_mode):
            is_bucket = found is not None and path.rstrip("/").count("/") == 1
            return (200, "", b"") if is_bucket else error(404, "NoSuchKey")
        etag, size = _etag(found), found.st_size
        extra = f'ETag: "{etag}"\r\n{_MODIFIED}Accept-Ranges: bytes\r\n'
        if headers.get("if-match", etag).strip('"') != etag:
            return error(412, "PreconditionFailed")
        if headers.get("if-none-match", "").strip('"') == etag:
            return 304, extra, b""
        if "range" not in headers:
            return 200, extra, self._whole(path, found)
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
        return 206, f"{extra}Content-Range: bytes {start}-{stop - 1}/{size}\r\n", body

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

    def list(self, bucket: str, query: dict[str, str]) -> Answer:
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
        return 200, _XML + "Server: asyncload-lab\r\n", body.encode()  # known for byte order
