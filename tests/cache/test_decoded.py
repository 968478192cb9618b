import os
import pickle

import numpy as np
import pytest

from asyncload._cache import layout
from asyncload._cache.decoded import Checked, DecodedCache
from tests.cache.helpers import flip, home, segments

SIZES = pytest.mark.parametrize("size", [100, 500_000], ids=["copied", "mapped"])


def store(decoded, sample):
    buffers = []
    pickled = pickle.dumps(sample, 5, buffer_callback=buffers.append)
    decoded.store(b"item", "etag", pickled, [buffer.raw() for buffer in buffers])


def load(decoded, version="etag"):
    found = decoded.load(b"item", version)
    return found and pickle.loads(found[0], buffers=found[1])


@pytest.fixture
def open_decoded(open_cache, warned):
    return lambda label="v1", code="code": DecodedCache(open_cache(), label, code, warned.append)


@SIZES
def test_arrays_come_back_aligned_and_writes_do_not_reach_the_entry(open_decoded, size, warned):
    sample = [np.arange(3, dtype="u1"), np.arange(size, dtype="f4"), np.empty(0), np.eye(3).T]
    store(open_decoded(), sample)
    decoded = open_decoded()
    for _ in range(2):
        arrays = load(decoded)
        for array, expected in zip(arrays, sample, strict=True):
            np.testing.assert_array_equal(array, expected)
            assert not array.size or array.ctypes.data % 64 == 0
            array += 1
    assert not warned


def test_a_large_sample_is_mapped_and_holds_no_descriptor(open_cache, folder):
    before = len(os.listdir("/proc/self/fd"))
    cache = open_cache()
    decoded = DecodedCache(cache, "v1", "code", pytest.fail)
    store(decoded, [np.arange(500_000)])
    (array,) = load(decoded)
    cache.close()
    (path,) = segments(folder)
    path.unlink()
    assert len(os.listdir("/proc/self/fd")) == before
    with open("/proc/self/maps") as maps:
        assert str(path) in maps.read()
    assert array[-1] == 499_999


def test_more_buffers_than_one_system_call_takes(open_decoded):
    decoded = open_decoded()
    store(decoded, [np.full(3, n) for n in range(1500)])
    assert [array[2] for array in load(decoded)] == list(range(1500))


def test_another_version_or_label_is_a_miss(open_decoded):
    decoded = open_decoded()
    store(decoded, "sample")
    assert decoded.contains(b"item", "etag") and decoded.contains(b"item", None)
    assert load(decoded, None) == "sample"
    assert not decoded.contains(b"item", "other") and load(decoded, "other") is None
    assert not open_decoded("v2").contains(b"item", None) and load(open_decoded("v2")) is None


def test_changed_code_is_a_miss_and_its_result_replaces_the_old(open_decoded, warned):
    store(open_decoded(), "sample")
    decoded = open_decoded(code="edited")
    assert load(decoded) is load(decoded) is None
    assert len(warned) == 1 and "decoded again" in warned[0]
    store(decoded, "new sample")
    assert load(decoded) == load(open_decoded(code="edited")) == "new sample"
    assert load(open_decoded()) is None


@SIZES
@pytest.mark.parametrize("cut", [False, True])
def test_damage_after_a_good_load_is_a_miss(open_decoded, folder, warned, size, cut):
    decoded = open_decoded()
    store(decoded, [np.arange(size)])
    (path,) = segments(folder)
    os.utime(path, (0, 0))
    assert load(decoded)
    os.truncate(path, size) if cut else flip(path, size * 4)
    assert load(decoded) is None
    assert not decoded.contains(b"item", None)
    assert len(warned) == 1


def test_one_workers_checksum_serves_the_others_until_the_segment_changes(
    open_cache, open_decoded, folder, monkeypatch
):
    store(open_decoded(), [np.arange(500_000)])
    (path,) = segments(folder)
    os.utime(path, (0, 0))
    checked, summed, version_in = Checked(), [], layout.version_in

    def worker():
        return DecodedCache(open_cache(), "v1", "code", lambda text: None, checked)

    if not (child := os.fork()):
        os._exit(0 if load(worker()) else 1)
    assert os.waitpid(child, 0)[1] == 0
    monkeypatch.setattr(layout, "version_in", lambda *a: summed.append(a[2]) or version_in(*a))
    assert load(worker())
    assert summed == [None]
    flip(path, 2_000_000)
    assert load(worker()) is None


def give_away(folder):
    if os.geteuid():
        pytest.skip("only root can give a file away")
    os.chown(segments(folder)[0], 12345, 12345)


@pytest.mark.parametrize(
    "expose",
    [lambda f: segments(f)[0].chmod(0o620), lambda f: home(f).chmod(0o707), give_away],
    ids=["file", "folder", "owner"],
)
def test_what_another_user_could_write_is_not_loaded(open_decoded, folder, warned, expose):
    store(open_decoded(), "sample")
    expose(folder)
    decoded = open_decoded()
    assert decoded.load(b"item", None) is None and not decoded.contains(b"item", None)
    assert len(warned) == 1 and "other users" in warned[0]
