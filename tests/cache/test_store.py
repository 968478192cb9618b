import os
import random
import shutil
import stat
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from asyncload._cache import directory, layout
from asyncload._cache.store import Cache, cache_folders
from tests.cache.helpers import content, disk_use, fill, hits, home, segments


def test_entries_outlive_the_run_and_answer_only_to_their_version(open_cache, warned):
    first = open_cache()
    first.put("a", "1", b"old")
    first.put("a", "2", b"new")
    first.put("empty", None, b"")
    first.close()
    cache = open_cache()
    assert [cache.get("a", version) for version in ("1", "2", None)] == [None, b"new", b"new"]
    assert cache.get("empty", None) == b""
    assert cache.get("b", None) is None
    assert not warned


@settings(max_examples=25)
@given(st.lists(st.tuples(st.text(max_size=3), st.text(max_size=80), st.binary(max_size=200))))
def test_it_behaves_as_a_dict(tmp_path_factory, puts):
    cache = Cache([str(tmp_path_factory.mktemp("cache"))], 10**9, pytest.fail)
    for put in puts:
        cache.put(*put)
    for name, (version, data) in {name: rest for name, *rest in puts}.items():
        assert cache.get(name, version) == data
        assert cache.get(name, version + "x") is None
    cache.close()


def test_names_are_never_paths(open_cache, folder):
    cache = open_cache()
    for name in ("../../up", "/abs", "a\0b", "\udcff", "x" * 5000):
        cache.put(name, "\udc80", name.encode("utf-8", "surrogatepass"))
        assert cache.get(name, "\udc80") == name.encode("utf-8", "surrogatepass")
    assert list(folder.parent.iterdir()) == [folder]


@pytest.mark.parametrize("length", [4060, 4061, 100_000])
@pytest.mark.parametrize("letter", "vé")
def test_a_version_of_any_length_is_kept_and_told_from_others(open_cache, warned, length, letter):
    versions = {"a": "v", "b": letter * length, "c": "w"}
    cache = open_cache()
    cache.add([layout.CacheEntry(layout.named_key(n), v, [b"x"], 1) for n, v in versions.items()])
    assert [cache.get(name, version) for name, version in versions.items()] == [b"x"] * 3
    assert not cache.absent_now(layout.named_key("b"), versions["b"])
    assert cache.locate(layout.named_key("b"), versions["b"][:-1] + "x") is None
    assert not warned


def test_a_reader_follows_the_index_as_it_grows(open_cache, warned):
    writer, reader = open_cache(), open_cache()
    for end in (10, 300, 20_000):
        fill(writer, range(end), 10)
        assert len(hits(reader, range(end), 10)) == end
    assert not warned


def test_room_for_two_fifths_hits_two_fifths_of_a_shuffled_epoch(open_cache, folder, warned):
    names, size = list(range(500)), 16_000
    limit = len(names) * size * 2 // 5
    for run in range(2):
        cache = open_cache(limit)
        for epoch in range(2):
            random.Random(f"{run} {epoch}").shuffle(names)
            count = 0
            for name in names:
                if hits(cache, [name], size):
                    count += 1
                else:
                    fill(cache, [name], size)
            assert count >= 0.36 * len(names) or (run, epoch) == (0, 0)
            assert disk_use(folder) <= limit * 1.01
        cache.close()
    assert len(set(warned)) == 1 and "is full" in warned[0]


def test_unused_data_makes_room_oldest_first(open_cache, folder):
    for age, job in enumerate(("old", "newer", "running")):
        before = set(segments(folder))
        cache = open_cache(1_000_000)
        fill(cache, [f"{job}{n}" for n in range(100)])
        cache.close()
        for path in set(segments(folder)) - before:
            os.utime(path, (0, [200, 300, 100][age]))
    running = open_cache(1_000_000)
    assert len(hits(running, [f"running{n}" for n in range(100)])) == 100
    for path in segments(folder):  # in use, yet still the oldest
        if path.stat().st_mtime > 1000:
            os.utime(path, (0, 100))

    cache = open_cache(1_000_000)
    fill(cache, range(80))
    left = {job: len(hits(cache, [f"{job}{n}" for n in range(100)])) for job in ("old", "newer")}
    assert left["old"] < 60 and left["newer"] == 100
    assert len(hits(cache, [f"running{n}" for n in range(100)])) == 100
    assert len(hits(cache, range(80))) == 80
    assert disk_use(folder) <= 1_000_016


def test_a_job_that_has_ended_protects_nothing(open_cache, monkeypatch):
    monkeypatch.setattr("asyncload._cache.writer.RETRY_SECONDS", 0)
    first, second = open_cache(300_000), open_cache(300_000)
    fill(first, range(200))
    fill(second, range(200, 250))
    assert not hits(second, range(200, 250))
    first.close()
    fill(second, range(200, 250))
    assert len(hits(second, range(200, 250))) == 50


def test_a_smaller_limit_shrinks_the_cache(open_cache, folder):
    cache = open_cache(2_000_000)
    fill(cache, range(500))
    cache.close()
    fill(open_cache(400_000), ["one"])
    assert disk_use(folder) <= 400_016


def test_the_index_counts_against_the_limit(open_cache, folder):
    cache = open_cache(500_000)
    fill(cache, range(10_000), 8)
    assert len(hits(cache, range(10_000), 8)) > 1000
    assert disk_use(folder) <= 500_016


def test_slots_of_evicted_entries_are_reused(open_cache, folder):
    for job in range(12):
        cache = open_cache(400_000)
        names = [f"{job}.{n}" for n in range(200)]
        fill(cache, names, 1000)
        assert hits(cache, names, 1000) == names
        cache.close()
    assert (home(folder) / "index").stat().st_size < 40_000


def test_several_folders_share_one_limit_in_any_order(open_cache, tmp_path):
    folders = [tmp_path / name for name in "abc"]
    cache = open_cache(900_000, folders)
    fill(cache, range(600))
    kept = hits(cache, range(600))
    assert len(kept) > 250 and all(segments(folder) for folder in folders)
    assert disk_use(*folders) <= 900_048
    assert hits(open_cache(900_000, folders[::-1]), range(600)) == kept


def test_the_default_limit_is_half_the_free_space(open_cache, folder, monkeypatch):
    real = shutil.disk_usage(folder.parent)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: real._replace(free=1_000_000))
    fill(open_cache(None), range(400))
    assert 480_000 < disk_use(folder) < 510_000


def test_other_files_survive_eviction(open_cache, folder):
    open_cache().close()
    others = [folder / "notes.txt", folder / "00000001.seg", home(folder) / "mine.seg"]
    for path in others:
        path.write_bytes(content("other"))
    for job in range(3):
        cache = open_cache(200_000)
        fill(cache, range(job * 100, job * 100 + 100))
        cache.close()
    assert all(path.read_bytes() == content("other") for path in others)


def test_entries_are_private_whatever_the_umask(open_cache, folder):
    before = os.umask(0)
    try:
        fill(open_cache(), range(300))
    finally:
        os.umask(before)
    for path in (home(folder), *home(folder).iterdir()):
        assert not path.stat().st_mode & 0o077


def test_a_link_to_a_group_folder_shares_entries(open_cache, folder, tmp_path):
    (tmp_path / "team").mkdir()
    (tmp_path / "team").chmod(0o2770)
    folder.mkdir()
    home(folder).symlink_to(tmp_path / "team")
    fill(open_cache(), range(300))
    assert {stat.S_IMODE(path.stat().st_mode) for path in (tmp_path / "team").iterdir()} == {0o660}


def test_no_folders_is_no_cache(open_cache):
    cache = open_cache(None, [])
    cache.put("a", None, b"x")
    assert cache.get("a", None) is None


def test_victims_stop_once_there_is_room():
    all_ = [directory.Segment(used_at, used_at, 10) for used_at in (4, 1, 3, 2)]
    assert [v.number for v in directory.victims(all_, 11, lambda number: number == 2)] == [1, 3]
    assert directory.victims(all_, 0, lambda _: False) == []


def test_a_reprieve_lasts_only_while_old_data_keeps_turning_up():
    reprieve = directory.EvictionGrace()
    assert not reprieve.holds(0, [b"nothing found yet"])
    assert [reprieve.holds(1, [bytes([n])]) for n in range(66)] == [True] * 64 + [False] * 2
    assert [reprieve.holds(2, [key]) for key in (b"a", b"b", b"a", b"c")] == [1, 1, 0, 0]


def test_cache_dir_forms(monkeypatch):
    assert cache_folders(None) == []
    assert cache_folders([Path("a"), "a", "/b"]) == [os.path.abspath("a"), "/b"]
    monkeypatch.setenv("ASYNCLOAD_CACHE_DIR", "/x:/y")
    assert cache_folders(None) == ["/x", "/y"]
    assert cache_folders("~/z") == [os.path.expanduser("~/z")]
    monkeypatch.setenv("ASYNCLOAD_CACHE_DIR", "s3://bucket/cache")
    with pytest.raises(ValueError, match="local disk"):
        cache_folders(None)


@pytest.mark.parametrize("bad", [3, True, [None], "", "s3://bucket/cache"])
def test_a_bad_cache_dir_is_quoted(bad):
    with pytest.raises((TypeError, ValueError), match="cache_dir") as caught:
        cache_folders(bad)
    assert repr(bad) in str(caught.value)
