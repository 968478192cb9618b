"""A listing never loses or repeats a key, in whatever order the server keeps them."""

import asyncio
import bisect
import hashlib
import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import asyncload
from asyncload._storage import sync
from asyncload._storage.base import StorageError
from asyncload._storage.context import Transient
from asyncload._storage.key_listing import ListingPage, list_keys
from asyncload._storage.s3 import listing
from asyncload._storage.s3.settings import resolve
from tests.storage.helpers import listed, on_loop, opened
from tests.support.scripted import Scripted, reply


class Model:
    """ListObjectsV2 over a list of keys. A round is one trip for all requests then in flight."""

    def __init__(self, keys, page, start_after=True, known=True):
        self.known = known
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
                return ListingPage(files, folders, str(at), self.known)
            if piece.delimited and (cut := keys[at].find("/", len(piece.prefix))) >= 0:
                folders.append(keys[at][: cut + 1])
                at = bisect.bisect_left(keys, keys[at][:cut] + "0")
            else:
                files.append((keys[at], 1, "v"))
                at += 1
        return ListingPage(files, folders, None, self.known)

    async def names(self, recursive=True, prefix="", skip=None):
        pages = list_keys("s3://b/", "", self.fetch, recursive=recursive, prefix=prefix, skip=skip)
        return sorted([info.url[7:] async for page in pages for info in page])


class ByFolder(Model):
    """Walks a tree, as SeaweedFS does: `cat/1` comes before `cat 2/1` and `cat.json`."""

    async def fetch(self, piece):
        rows = {}
        for key in sorted(self.keys, key=lambda key: key.split("/")):
            if key.startswith(piece.prefix) and key.split("/") > piece.after.split("/"):
                cut = key.find("/", len(piece.prefix)) + 1 if piece.delimited else 0
                rows[key[: cut or None]] = bool(cut)
        at = int(piece.token or 0)
        page = list(rows)[at : at + self.page]
        token = str(at + self.page) if at + self.page < len(rows) else None
        return ListingPage(
            [(k, 1, "v") for k in page if not rows[k]], [k for k in page if rows[k]], token
        )


SERVERS = {
    "byte order": Model,
    "byte order, ignoring start-after": lambda *given: Model(*given, start_after=False),
    "byte order, unknown to us": lambda *given: Model(*given, known=False),
    "by folder": ByFolder,
}


@pytest.mark.parametrize("server", SERVERS)
@settings(max_examples=25)
@given(
    keys=st.sets(st.text("019a/.é -\U0010ffff", min_size=1, max_size=5), min_size=20, max_size=120),
    page=st.integers(2, 5),
    prefix=st.sampled_from(["", "", "0"]),
)
def test_every_key_comes_once(server, keys, page, prefix):
    model = SERVERS[server](keys, page)
    keys = [key for key in keys if key.startswith(prefix)]
    files = sorted(key for key in keys if not key.endswith("/"))
    top = sorted({"".join(key.partition("/")[:2]) for key in keys})
    shown = [key for key in files if "a" not in key.split("/")[:-1]]
    assert asyncio.run(model.names(True, prefix)) == files
    assert asyncio.run(model.names(True, prefix, "a".__eq__)) == shown
    assert asyncio.run(model.names(False, prefix)) == top


@pytest.mark.parametrize("known", [True, False])
def test_a_large_skipped_folder_is_not_walked(known):
    model = Model([f".cache/{i}" for i in range(50_000)] + ["a/1", "b"], 1000, known=known)
    assert asyncio.run(model.names(skip=lambda name: name[0] == ".")) == ["a/1", "b"]
    assert model.requests == 3


def test_large_folders_are_listed_at_once_where_the_order_is_unknown():
    model = Model(map(LAYOUTS["large folders"], range(60_000)), 1000, known=False)
    assert asyncio.run(model.names()) == model.keys
    assert model.rounds <= 6


@pytest.mark.parametrize(
    ("endpoint", "bucket", "server", "known"),
    [
        ("https://s3.eu-west-1.amazonaws.com", "b", "AmazonS3", True),
        ("https://bucket.vpce-1a.s3.us-east-1.vpce.amazonaws.com", "b", "AmazonS3", True),
        ("https://s3.eu-west-1.amazonaws.com", "b--euw1-az1--x-s3", "AmazonS3", False),
        ("https://s3-gate-1.eu-west-1.elb.amazonaws.com", "b", "SeaweedFS", False),
        ("http://127.0.0.1:1", "b", "AmazonS3", False),
        ("http://127.0.0.1:1", "b", "MinIO", True),
    ],
)
def test_which_servers_are_trusted_to_list_in_byte_order(endpoint, bucket, server, known):
    on_aws = resolve({"endpoint_url": endpoint}).on_aws
    assert listing.in_byte_order(f"s3://{bucket}/", on_aws, server) == known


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


@pytest.mark.parametrize(
    "server",
    [
        pytest.param("minio", marks=pytest.mark.minio),
        pytest.param("seaweedfs", marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("client", [None, "s3fs"])
@on_loop
async def test_real_servers_understand_the_pieces(request, server, monkeypatch, client):
    server = request.getfixturevalue(server)
    monkeypatch.setattr(listing, "page_size", lambda _: 4)
    keys = [f"flat/a {i * 3:03}" for i in range(40)] + [f"d/{i % 3}+/{i}" for i in range(20)]
    keys += [f"cat{end}/{i}" for end in ("", " 2", "-wild", "s") for i in range(7)]
    keys += ["cat.json", "d/0+.x", "d/0+0", "flat/a 05_", "z"]
    urls = sorted(server.put(key, b"x") for key in keys)
    root = f"s3://{server.bucket}/"
    async with opened(server.storage_options | {"client": client}) as storage:
        assert [info.url for info in await listed(storage, root)] == urls
        flat = await listed(storage, root + "flat", recursive=False)
        assert [info.url for info in flat] == [url for url in urls if "/flat/" in url]


@pytest.mark.slow
@pytest.mark.parametrize("server", ["minio", "seaweedfs"])
def test_generated_keys_on_real_servers(request, server, monkeypatch):
    server, runs = request.getfixturevalue(server), itertools.count()
    monkeypatch.setattr(listing, "page_size", lambda _: 3)
    folders = st.lists(st.sampled_from(["c", "c 2", "c-w", "c.d", "c0", "d"]), max_size=3)
    paths = st.builds("{}{}.x".format, folders.map(lambda f: "/".join([*f, ""])), st.text("c01é"))

    @settings(max_examples=12)
    @given(st.sets(paths, min_size=15, max_size=40))
    def check(keys):
        top = f"run{next(runs)}/"
        urls = sorted(server.put(top + key, b"x") for key in keys)
        root = f"s3://{server.bucket}/{top}"
        found = sync.run(lambda storage: listed(storage, root), server.storage_options)
        assert [info.url for info in found] == urls

    check()


@pytest.mark.slow
def test_no_class_is_lost_on_seaweedfs(seaweedfs):
    counts = {"cat": 1100, "cat-wild": 100, "cat 2": 100, "dog": 100}
    keys = [f"{name}/{i}.jpg" for name, count in counts.items() for i in range(count)]
    urls = sorted(seaweedfs.put(key, b"") for key in keys)
    found = asyncload.files(f"s3://{seaweedfs.bucket}", storage_options=seaweedfs.storage_options)
    assert [file.url for file in found] == urls
