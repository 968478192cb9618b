"""Builds of Python that lack some of Linux's names, as conda-forge's do."""

import contextlib
import fcntl
import os

import pytest

from asyncload._cache.layout import named_key
from asyncload._cache.store import Cache
from asyncload._ipc.arena import anonymous_file

DATA = bytes(range(256)) * 400


@pytest.fixture(autouse=True)
def lacking(monkeypatch):
    for module, name in (os, "RWF_NOWAIT"), (os, "memfd_create"), (fcntl, "F_GET_SEALS"):
        monkeypatch.delattr(module, name, raising=False)


def test_the_loop_reads_only_what_is_in_memory(tmp_path):
    with contextlib.closing(Cache([str(tmp_path)], 10**9, pytest.fail)) as cache:
        cache.put("a", "v", DATA)
    with contextlib.closing(Cache([str(tmp_path)], 10**9, pytest.fail)) as cache:
        key, view = named_key("a"), memoryview(bytearray(len(DATA)))
        assert cache.get("a", "v") == DATA
        file, entry = cache.locate(key, "v")
        assert cache.find_now(key, "v") == entry
        assert cache.read_now(view, key, entry) == "v" and view == DATA
        os.fsync(file.fd)
        os.posix_fadvise(file.fd, 0, 0, os.POSIX_FADV_DONTNEED)
        if file.in_memory(entry[3], len(DATA)):
            pytest.skip("this file system keeps its files in memory")
        assert cache.read_now(view, key, entry) is None


def test_shared_memory_is_still_anonymous():
    fd = anonymous_file("arena")
    target = os.readlink(f"/proc/self/fd/{fd}")
    os.close(fd)
    assert target.startswith("/memfd:arena")
