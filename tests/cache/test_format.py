"""Releases wrote these fixtures. Never write one again: add another for a new format."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from asyncload._cache.decoded import DecodedCache
from asyncload._cache.layout import file_key
from asyncload._storage.base import HeapBuffer
from tests.cache.helpers import home
from tests.loader.work import run


@pytest.mark.parametrize("index", [True, False], ids=["whole", "segments alone"])
def test_a_version_1_cache_opens(open_cache, folder, warned, index):
    home(folder).mkdir(0o700, parents=True)
    for path in (Path(__file__).parent / "fixtures/v1").iterdir():
        if index or path.name != "index":
            shutil.copyfile(path, home(folder) / path.name).chmod(0o600)
    cache = open_cache()
    cache.put("new", None, b"entry")

    def file(start, length):
        block, version = cache.load(file_key("/mnt/data/é.bin", start, length), None, HeapBuffer)
        return bytes(block.view), version

    assert file(0, None) == (bytes(range(256)), "etag-1")
    assert file(16, 4) == (bytes(range(16, 20)), "etag-1")
    assert cache.get("name", "2") == b"second"
    pickled, buffers = DecodedCache(cache, "v1", "code", warned.append).load(b"item", "etag-1")
    assert [bytes(part) for part in (pickled, *buffers)] == [b"pickle", b"one", b"two"]
    assert len(warned) == (not index)


SAME_BYTECODE = pytest.mark.skipif(
    sys.version_info[:2] != (3, 11), reason="on another Python, decoded entries are rightly a miss"
)


@SAME_BYTECODE
def test_version_1_decoded_samples_are_found_and_open(folder):
    """Keys and entries both name our own functions and classes. With no server, a miss fails."""
    fixtures = Path(__file__).parent / "fixtures"
    home(folder).mkdir(0o700, parents=True)
    for path in (fixtures / "decoded-v1").iterdir():
        shutil.copyfile(path, home(folder) / path.name).chmod(0o600)
    assert run([sys.executable, fixtures / "decoded_v1.py", folder]).splitlines() == [
        "b'abcd' 44850 2",
        "Pair(file=b'bc', label=7) 44850 2",
        "{'files': [b'abcd']} 44850 2",
    ]


@SAME_BYTECODE
def test_all_that_the_second_release_stored_opens(tmp_path, folder):
    """Each kind of source, saved and pickled, with its state, its index and its cache entries."""
    fixtures = Path(__file__).parent / "fixtures"
    shutil.unpack_archive(fixtures / "second-release.zip", tmp_path)
    home(folder).mkdir(0o700, parents=True)
    for path in (tmp_path / "kept-cache").iterdir():
        shutil.copyfile(path, home(folder) / path.name).chmod(0o600)
    expected = json.loads((tmp_path / "seen.json").read_text())
    seen = json.loads(run([sys.executable, fixtures / "second_release.py", tmp_path]))
    # Other indexes are made again, since their shards are now read by other rules.
    expected["lines"]["fetched to index"] = False
    assert seen == expected
