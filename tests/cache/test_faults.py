import json
import os
import random
import shutil
import signal
import threading

import pytest

from asyncload._cache import layout, writer
from asyncload._cache.handles import Handle
from tests.cache.helpers import content, disk_use, fill, flip, hits, home, segments, wait_for

NAMES = range(200)
PRELUDE = """
import json, os, signal, sys
from asyncload._cache.store import Cache
from tests.cache.helpers import fill, hits
folder, warned = sys.argv[1], []
"""


def test_a_flip_anywhere_in_a_record_is_a_miss(open_cache, folder, warned):
    cache = open_cache()
    for offset in range(64 + 64):
        cache.put("a", "v", content("a", 64))
        (path,) = segments(folder)
        flip(path, path.stat().st_size - 128 + offset)
        assert cache.get("a", None) is None
    assert len(warned) == 1 and "damaged" in warned[0]


def test_a_flip_anywhere_in_the_index_gives_no_wrong_byte(open_cache, folder, warned):
    cache = open_cache()
    fill(cache, range(20), 50)
    path = home(folder) / "index"
    sound = path.read_bytes()
    index_entries = [at for at in range(1024, len(sound), 32) if any(sound[at : at + 32])]
    for offset in range(32):
        flip(path, *(at + offset for at in index_entries))
        assert len(hits(cache, range(20), 50)) < 20
        with open(path, "r+b") as file:
            file.write(sound)
    assert len(hits(cache, range(20), 50)) == 20
    assert len(warned) == 1


def test_a_slot_that_points_at_another_entry_is_a_miss(open_cache):
    cache = open_cache()
    fill(cache, "ab")
    _, index_entry = cache.locate(layout.named_key("b"), None)
    with cache.writers[0].locked():
        cache.writers[0].publish([index_entry._replace(short_key=layout.named_key("a")[:8])])
    assert hits(cache, "ab") == ["b"]


def garble(path):
    with open(path, "r+b") as file:
        file.write(random.Random(0).randbytes(path.stat().st_size))


DAMAGE = {
    "index emptied": lambda folder: os.truncate(home(folder) / "index", 0),
    "index halved": lambda f: os.truncate(i := home(f) / "index", i.stat().st_size // 2),
    "index deleted": lambda folder: os.unlink(home(folder) / "index"),
    "index garbled": lambda folder: garble(home(folder) / "index"),
    "lock garbled": lambda folder: garble(home(folder) / "lock"),
    "lock deleted": lambda folder: os.unlink(home(folder) / "lock"),
    "segment cut": lambda folder: os.truncate(segments(folder)[0], 10_000),
    "segment garbled": lambda folder: garble(segments(folder)[0]),
    "segment deleted": lambda folder: os.unlink(segments(folder)[0]),
    "folder deleted": shutil.rmtree,
}


@pytest.mark.parametrize("reopen", [False, True], ids=["running", "between runs"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_the_cache_recovers(open_cache, folder, warned, damage, reopen):
    cache = open_cache()
    fill(cache, NAMES)
    if reopen:
        cache.close()
    DAMAGE[damage](folder)
    cache = open_cache() if reopen else cache
    hits(cache, NAMES)
    fill(cache, ["new"])
    kept = hits(cache, NAMES)
    if damage in ("index emptied", "index halved", "index deleted"):
        assert kept == list(NAMES)
    fill(cache, set(NAMES) - set(kept))
    assert hits(cache, NAMES) == list(NAMES)
    assert len(warned) <= 1


def test_an_index_cut_during_a_write_is_an_error_not_a_signal(open_cache, folder):
    cache = open_cache()
    fill(cache, NAMES)
    index = cache.directories[0].index
    index_entry = index.find(layout.named_key("0"))
    index.insert([index_entry], set)
    os.truncate(home(folder) / "index", 0)
    with pytest.raises(OSError, match=r"Bad address|cut short"):
        index.insert([index_entry], set)


def test_a_cache_smaller_than_a_file(open_cache, warned):
    cache = open_cache(100_000)
    fill(cache, "ab", 200_000)
    fill(cache, "cd")
    assert hits(cache, "abcd") == ["c", "d"]
    assert len(warned) == 1 and "cache_size" in warned[0]


def test_a_file_where_the_folder_should_be(open_cache, folder, warned):
    folder.write_text("mine")
    cache = open_cache()
    fill(cache, NAMES)
    assert not hits(cache, NAMES)
    assert len(warned) == 1 and folder.read_text() == "mine"


@pytest.mark.skipif(os.geteuid(), reason="only root can give a folder away")
def test_a_folder_made_by_another_user_is_not_used(open_cache, folder, warned):
    home(folder).mkdir(parents=True)
    os.chown(home(folder), 12345, 12345)
    fill(open_cache(), NAMES)
    assert not list(home(folder).iterdir())
    assert len(warned) == 1 and "another user" in warned[0]


def test_a_cache_on_a_network_mount_warns_and_works(open_cache, warned, monkeypatch):
    monkeypatch.setattr("asyncload._cache.store.disk_kind", lambda _: "network")
    cache = open_cache()
    fill(cache, NAMES)
    assert hits(cache, NAMES) == list(NAMES)
    assert len(warned) == 1 and "network filesystem" in warned[0]


def test_the_disk_fills_and_then_goes_read_only(spawn, tmp_path, own_mounts):
    code = """
import subprocess
subprocess.run(["mount", "-t", "tmpfs", "-o", "size=400k", "tmpfs", folder], check=True)
results = []
for start in (0, 1000):
    cache, before = Cache([folder], 10**9, warned.append), len(warned)
    for first in range(start, start + 400, 10):
        fill(cache, range(first, first + 10))
    results.append([len(hits(cache, range(2000))), warned[before:]])
    cache.close()
    subprocess.run(["mount", "-o", "remount,ro,bind", folder], check=True)
print(json.dumps(results))
"""
    child = spawn(PRELUDE + code, tmp_path, prefix=own_mounts)
    (kept, [full]), (served, [read_only]) = json.loads(child.stdout.readline())
    assert 100 <= kept == served < 400
    assert "No space" in full and "Read-only" in read_only


@pytest.mark.parametrize("filesystem", ["overlay", "tmpfs"])
def test_the_loop_reads_only_from_memory_where_nowait_is_refused(
    spawn, tmp_path, own_mounts, filesystem
):
    code = """
import subprocess
from asyncload._cache.layout import named_key
os.chdir(folder)
for name in ("lower", "upper", "work", "top"):
    os.mkdir(name)
layers = ["-o", "lowerdir=lower,upperdir=upper,workdir=work"] * (sys.argv[2] == "overlay")
if subprocess.run(["mount", "-t", sys.argv[2], *layers, "none", "top"]).returncode:
    sys.exit(print("null"))
cache, key = Cache(["top"], 10**9, warned.append), named_key("a")
fill(cache, "a", 100_000)
cache.close()  # a writer maps the index, and mapped pages cannot be evicted
cache = Cache(["top"], 10**9, warned.append)
hits(cache, "a", 100_000)
def hits_now():
    found, view = cache.find_now(key, "v"), memoryview(bytearray(100_000))
    return isinstance(found, tuple) and bool(cache.read_now(view, key, found))
def evict(file):
    os.fsync(file.fd)
    os.posix_fadvise(file.fd, 0, 0, os.POSIX_FADV_DONTNEED)
hits_now()
results = [hits_now()]
for file in cache.locate(key, "v")[0], cache.directories[0].index.file:
    evict(file)
    results += [hits_now(), hits(cache, "a", 100_000) == ["a"] and hits_now()]
print(json.dumps(results))
"""
    child = spawn(PRELUDE + code, tmp_path, filesystem, prefix=own_mounts)
    results = json.loads(child.stdout.readline())
    if results is None:
        pytest.skip(f"cannot mount {filesystem} here")
    on_disk = filesystem == "overlay" and not Handle(str(tmp_path), os.O_RDONLY).on_tmpfs()
    assert results == [True, not on_disk, True, not on_disk, True]


def test_a_stopped_lock_holder_costs_only_new_entries(
    open_cache, folder, warned, spawn, monkeypatch
):
    monkeypatch.setattr(writer, "LOCK_SECONDS", 0.1)
    monkeypatch.setattr(writer, "RETRY_SECONDS", 0)
    fill(open_cache(), NAMES)
    code = """
with Cache([folder], 10**9, print).writers[0].locked():
    print("locked", flush=True)
    os.kill(os.getpid(), signal.SIGSTOP)
"""
    child = spawn(PRELUDE + code, folder)
    assert child.stdout.readline() == "locked\n"
    cache = open_cache()
    fill(cache, "a")
    fill(cache, "b")
    assert hits(cache, [*NAMES, "a", "b"]) == list(NAMES)
    assert len(warned) == 1 and "stopped" in warned[0]
    child.kill()
    child.wait()
    fill(cache, "a")
    assert hits(cache, "a")


@pytest.mark.parametrize("moment", ["write", "insert", "double"])
def test_four_processes_share_a_limit_while_one_is_killed(open_cache, folder, spawn, moment):
    code = """
from asyncload._cache.handles import Handle
from asyncload._cache.layout import CacheIndex
first, moment = int(sys.argv[2]), sys.argv[3]
write = Handle.write

def die(self, parts=None, offset=0):
    if moment != "insert":
        if not (offset and self.path.endswith(".seg" if moment == "write" else ".new")):
            return write(self, parts, offset)
        if len(parts[0]) == 4096 and not os.path.exists(self.path[:-4]):
            return write(self, parts, offset)  # the first index, not a doubled one
        data = b"".join(parts)
        write(self, [data[: len(data) // 2]], offset)
    os.kill(os.getpid(), signal.SIGKILL)

if moment != "none":
    patched = (write, die) if moment == "insert" else (die, CacheIndex.insert)
    Handle.write, CacheIndex.insert = patched
cache = Cache([folder], 3_000_000, warned.append)
print("ready", flush=True)
for start in range(first, first + 400, 5):
    fill(cache, range(start, start + 5))
    hits(cache, range(start % 400, 1600, 400))
    if start == first + 5 and moment == "none":
        sys.stdin.readline()
print(json.dumps(warned), flush=True)
sys.stdin.readline()
"""
    children = [spawn(PRELUDE + code, folder, n * 400, "none") for n in range(3)]
    for child in children:
        assert child.stdout.readline() == "ready\n"
    assert spawn(PRELUDE + code, folder, 1200, moment).wait() == -signal.SIGKILL
    for child in children:
        child.stdin.write("\n")
        child.stdin.flush()
    for child in children:
        assert all("is full" in text for text in json.loads(child.stdout.readline()))
    assert disk_use(folder) <= 3_000_016
    assert len(hits(open_cache(), range(1600))) > 880


def test_threads_share_one_cache(open_cache, warned):
    cache = open_cache()
    threads = [threading.Thread(target=fill, args=(cache, range(n, 4000, 4), 40)) for n in range(4)]
    for thread in threads:
        thread.start()
    wait_for(lambda: len(hits(cache, range(0, 4000, 40), 40)) == 100)
    for thread in threads:
        thread.join()
    assert len(hits(cache, range(4000), 40)) == 4000
    assert not warned
