"""A `chown` changes no version, and versions in the forms of 0.1.0 still match."""

import math
import os
import zipfile

import numpy as np
import pytest

import asyncload
from asyncload._cache import layout
from asyncload._cache.decoded import DecodedCache
from asyncload._migrations import current_form, old_google_version
from asyncload._storage import versions
from asyncload._storage.versions import local_version, same_version
from tests.cache.test_reader import DATA, get, run  # noqa: F401


def released_form(path):
    found = path.stat()
    return f"{found.st_size:x}-{found.st_mtime_ns:x}-{found.st_ctime_ns:x}"


def chown(path):
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        os.chown(path, before.st_uid, before.st_gid)


@pytest.fixture
def path(tmp_path):
    (tmp_path / "file").write_bytes(DATA)
    return tmp_path / "file"


def test_a_chown_does_not_end_a_job(tmp_path):
    np.save(tmp_path / "x.npy", np.zeros((4, 1000)))
    rows = asyncload.arrays(tmp_path / "x.npy")
    chown(tmp_path / "x.npy")
    with asyncload.AsyncDataset(rows, batch_size=4, num_workers=0) as train:
        assert next(iter(train)).shape == (4, 1000)


@pytest.mark.parametrize("released", [True, False], ids=["0.1.0's entry", "today's entry"])
@pytest.mark.parametrize("listed", [True, False], ids=["listed", "unlisted"])
@pytest.mark.parametrize("pinned", [True, False], ids=["0.1.0's pin", "no pin"])
@pytest.mark.parametrize("validate", [True, False])
def test_entries_hit_after_a_chown(run, open_cache, path, released, listed, pinned, validate):  # noqa: F811
    old = released_form(path)
    version = old if released else local_version(path.stat())
    key = layout.file_key(f"file://{path}", 0, None)
    open_cache().add([layout.CacheEntry(key, version, [DATA], len(DATA))])
    chown(path)

    async def twice(cached):
        cached.cover_everything()
        known = {
            "listed": local_version(path.stat()) * listed or None,
            "if_match": old * pinned or None,
        }
        return [await get(cached, str(path), **known) for _ in range(2)]

    assert run(twice, validate=validate) == [(DATA, True)] * 2
    if validate and not pinned:
        path.write_bytes(DATA[::-1])
        assert run(twice)[0] == (DATA[::-1], False)


def test_archive_indexes_and_decoded_samples_of_the_release_hit(open_cache, path, warned):
    cache, old = open_cache(), released_form(path)
    decoded = DecodedCache(cache, "v1", "code", warned.append)
    cache.put("index", f"5000 {old}", b"members")
    decoded.store(b"item", ascii([old, "etag"]), b"pickle", [])
    chown(path)
    for same in (True, False):
        now = local_version(path.stat())
        assert (cache.get("index", f"5000 {now}") == b"members") == same
        assert decoded.contains(b"item", ascii([now, "etag"])) == same
        assert bool(decoded.load(b"item", ascii([now, "etag"]))) == same
        os.utime(path, (0, 1_700_000_000))


def test_a_replacement_shows_where_times_are_placeholders(path):
    os.utime(path, (0, 1))
    before = local_version(path.stat())
    chown(path)
    path.write_bytes(DATA[::-1])
    os.utime(path, (0, 1))
    assert not same_version(before, local_version(path.stat()))


def test_a_cloud_storage_etag_gives_its_generation():
    for etag in ("CKj6iJzGkc8CEAE=", "CKj6iJzGkc8CEAI="):  # before and after a change of metadata
        assert current_form(etag) == "1473948546121000"
    for other in ("0x8DC2A1B3C4D5E6F", "9b2cf535f27731c974343645a3985328-12", "CKj6iJzGkc8CQAE="):
        assert current_form(other) == other


@pytest.mark.parametrize("kind", ["rows", "members"])
def test_decoded_entries_whose_keys_hold_an_old_local_version_still_hit(
    tmp_path, monkeypatch, kind
):
    np.save(tmp_path / "x.npy", np.zeros((4, 1000)))
    with zipfile.ZipFile(tmp_path / "x.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for number in range(4):
            archive.writestr(f"{number}.txt", "text")

    def decoded_hits():
        rows = kind == "rows"
        source = (
            asyncload.arrays(tmp_path / "x.npy") if rows else asyncload.archives(tmp_path / "x.zip")
        )
        options = {"cache_dir": tmp_path / "cache", "cache_decoded": "v1", "sampler": range(4)}
        with asyncload.AsyncDataset(source, len, **options) as dataset:
            assert len(list(dataset)) == 4
            return dataset.stats().decoded_hits

    with monkeypatch.context() as patch:
        patch.setattr(versions, "_FIRST_REAL_TIME", math.inf)  # the source gets the old form
        assert decoded_hits() == 0
    assert decoded_hits() == 4


def test_a_generation_gives_the_etag_that_it_came_from():
    etag = old_google_version("1700000000123456")
    assert len(etag) == 16 and current_form(etag) == "1700000000123456"
