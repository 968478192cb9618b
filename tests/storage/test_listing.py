"""Splitting a listing never loses or repeats a key, and saves round trips."""

import asyncio
import bisect
import hashlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from asyncload._storage.base import StorageError
from asyncload._storage.retry import Transient
from asyncload._storage.s3 import listing
from tests.storage.helpers import listed, on_loop, opened
from tests.support.scripted import Scripted, reply


class Model:
    """ListObjectsV2 over a list of keys. A round is one trip for all requests then in flight."""

    def __init__(self, keys, page, start_after=True):
        self.keys, self.page, self.start_after = sorted(keys), page, start_after
        self.requests = self.rounds = 0

    async def fetch(self, piece):
        self.requests += 1
        began = self.rounds
        for _ in range(20):
            await asyncio.sleep(0)
        self.rounds = max(self.rounds, began + 1)
        keys, files, folders = self.keys, [], []
        at = max(bisect.bisect_left(keys, piece.prefix), int(piece.token or 0))
        if self.start_after:
            at = max(at, bisect.bisect_right(keys, piece.after))
        while at < len(keys) and keys[at].startswith(piece.prefix):
            if len(files) + len(folders) == min(self.page, listing.page_size(piece)):
                return listing.Page(files, folders, str(at))
            if piece.delimited and (cut := keys[at].find("/", len(piece.prefix))) >= 0:
                folders.append(keys[at][: cut + 1])
                at = bisect.bisect_left(keys, keys[at][:cut] + "0")
            else:
                files.append((keys[at], 1, "v"))
                at += 1
        return listing.Page(files, folders, None)

    async def names(self, recursive=True, prefix="", ordered=True):
        pages = listing.list_folder("s3://b", recursive, prefix, self.fetch, ordered)
        return sorted([info.url[7:] async for page in pages for info in page])


@settings(max_examples=50)
@given(
    keys=st.sets(st.text("019a/.é\U0010ffff", min_size=1, max_size=5), min_size=20, max_size=120),
    page=st.integers(2, 5),
    prefix=st.sampled_from(["", "", "0"]),
    start_after=st.booleans(),
)
def test_every_key_comes_once(keys, page, prefix, start_after):
    model = Model(keys, page, start_after)
    keys = [key for key in keys if key.startswith(prefix)]
    files = sorted(key for key in keys if not key.endswith("/"))
    top = sorted({"".join(key.partition("/")[:2]) for key in keys})
    assert asyncio.run(model.names(True, prefix)) == files
    assert asyncio.run(model.names(True, prefix, ordered=False)) == files
    assert asyncio.run(model.names(False, prefix)) == top


LAYOUTS = {
    "100 folders": lambda i: f"train/c{i % 100:03}/{i}.jpg",
    "large folders": lambda i: f"n{i % 40 * 7919:08}/n{i % 40 * 7919:08}_{i}.JPEG",
    "tiny folders": lambda i: f"clip{i // 4:06}/{i % 4}.jpg",
    "numbered": lambda i: f"img_{i:09}.jpg",
    "unpadded": lambda i: f"{i}.jpg",
    "hashed": lambda i: hashlib.md5(b"%d" % i).hexdigest(),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_60000_keys_take_few_round_trips(layout):
    model = Model(map(LAYOUTS[layout], range(60_000)), 1000)
    assert asyncio.run(model.names()) == model.keys
    assert model.rounds <= 15  # page by page it takes 60
    assert model.requests <= 300


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"<html></html>",
        b"<ListBucketResult><Contents><Key>a</Key>",
        b"<ListBucketResult><Contents><Key>a</Key></Contents></ListBucketResult>",
        b"<ListBucketResult><IsTruncated>true</IsTruncated></ListBucketResult>",
        b"<!DOCTYPE a [<!ENTITY b 'c'>]><ListBucketResult/>",
    ],
)
def test_malformed_pages_are_refused(body):
    with pytest.raises(Transient):
        listing.parse_page(body)


@on_loop
async def test_a_listing_that_never_ends_is_an_error():
    page = b"<IsTruncated>true</IsTruncated><NextContinuationToken>t</NextContinuationToken>"
    server = Scripted(lambda _: reply(200, b"<ListBucketResult>%b</ListBucketResult>" % page))
    async with server, opened({"endpoint_url": server.url}) as storage:
        with pytest.raises(StorageError, match="circle"):
            await listed(storage, "s3://b")


@pytest.mark.minio
@pytest.mark.parametrize("client", [None, "s3fs"])
@on_loop
async def test_minio_understands_the_pieces(minio, monkeypatch, client):
    monkeypatch.setattr(listing, "page_size", lambda _: 4)
    keys = [f"flat/a {i * 3:03}" for i in range(40)] + [f"d/{i % 3}+/{i}" for i in range(20)]
    urls = sorted(minio.put(key, b"x") for key in [*keys, "d/0+.x", "d/0+0", "flat/a 05_", "z"])
    root = f"s3://{minio.bucket}/"
    async with opened(minio.storage_options | {"client": client}) as storage:
        assert [info.url for info in await listed(storage, root)] == urls
        flat = await listed(storage, root + "flat", recursive=False)
        assert [info.url for info in flat] == [url for url in urls if "/flat/" in url]
