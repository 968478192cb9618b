"""Counts, estimates and `read=`: what is checked, what is kept, and what it may cost."""

import collections
import contextlib
import errno
import functools
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import asyncload
from asyncload import DecodeError, Source, records
from asyncload._pipeline import record_blocks
from asyncload._sources.records import index
from asyncload._sources.source import table_of
from tests.cache.conftest import own_mounts  # noqa: F401
from tests.records.shards import CODECS, id_of, lines_of, shard_of, tar_of, write_shards

FIXTURES = Path(__file__).parent / "fixtures"


def even_shards(folder, count, rows, **fields):
    """JSON Lines shards of one size, whose rows are numbered through."""
    folder.mkdir(exist_ok=True)
    for shard in range(count):
        made = ({"id": f"{shard * rows + n:06}", **fields} for n in range(rows))
        (folder / f"{shard:03}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in made))
    return f"{folder}/*.jsonl"


def numbers(file):
    return [id_of(json.loads(line)) for line in file]


def loader(source, decode=None, **options):
    usual = {"batch_size": 16, "seed": 0, "num_workers": 0, "collate_fn": list}
    return asyncload.AsyncDataset(source, decode, **usual | options)


def epoch(dataset):
    return [sample for batch in dataset for sample in batch]


def once(source, decode=None, **options):
    with loader(source, decode, **options) as dataset:
        return epoch(dataset)


@pytest.fixture
def script(tmp_path):
    started = []

    def start(source, *prefix):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        command = [*prefix, sys.executable, "-c", textwrap.dedent(source), tmp_path]
        started.append(subprocess.Popen(command, start_new_session=True, **pipes))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def peak_of(process, cap):
    """The most memory that a script's tree had. It is ended once that passes `cap`."""
    top, peak = psutil.Process(process.pid), 0
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            tree = [top, *top.children(recursive=True)]
            peak = max(peak, sum(member.memory_info().rss for member in tree))
            for member in tree if peak > cap else ():
                member.kill()
        time.sleep(0.05)
    return peak


# Every count is checked.


@pytest.mark.parametrize("how", ["sizes.json", "stats", "list"])
def test_a_stale_count_of_zero_does_not_hide_a_shard(tmp_path, how):
    write_shards(tmp_path, "tar", [2, 1])
    if how == "sizes.json":
        (tmp_path / how).write_text('{"000.tar": 0, "001.tar": 1}')
    elif how == "stats":
        (tmp_path / "000_stats.json").write_text('{"successes": 0, "failed_to_resize": 0}')
    with pytest.raises(DecodeError, match=r"000\.tar: it holds 2 records, and .* says 0"):
        records(tmp_path, counts=[0, 1] if how == "list" else None)


@pytest.mark.parametrize(
    "how", ["counts=100", "sizes.json", "parquet", "arrow", "tar", "jsonl.gz", "jsonl.zst"]
)
def test_a_shard_cut_to_nothing_is_an_error(s3, how):
    ending = "jsonl" if how in ("counts=100", "sizes.json") else how
    s3.put(f"0.{ending}", shard_of(ending, range(100)))
    s3.put(f"1.{ending}", b"")  # a failed upload
    if how == "sizes.json":
        s3.put(how, json.dumps({"0.jsonl": 100, "1.jsonl": 100}).encode())
    with pytest.raises(DecodeError, match=f"1.{ending}"):
        records(f"s3://data/*.{ending}", counts=100 if how == "counts=100" else None)
    assert len(records(f"s3://data/*.{ending}", counts=[100, 0])) == 100


def test_plain_text_may_have_no_bytes(tmp_path):
    assert len(records(write_shards(tmp_path, "jsonl", [0, 3]))) == 3


@pytest.mark.parametrize(
    "text", [b'{"000.jsonl": 1%s}' % (b"0" * 30), b"[" * 100_000], ids=["huge", "deep"]
)
def test_a_malformed_sidecar_is_named(tmp_path, text):
    (tmp_path / "sizes.json").write_bytes(text)
    with pytest.raises(DecodeError, match=r"sizes\.json"):
        records(write_shards(tmp_path, "jsonl", [3]))


# Estimates.


def test_what_needs_a_records_identity_is_refused_on_an_estimate(tmp_path):
    rows = records(even_shards(tmp_path, 12, 10), counts="estimate")
    for source in rows, rows + rows, asyncload.mix([rows]):
        with pytest.raises(TypeError, match="estimated records have no subsets"):
            source.subset(np.arange(len(source)) % 10 == 0)
        with pytest.raises(TypeError, match="estimated records have no subsets or slices"):
            source[:10]
    lengths = asyncload.LengthBatches([1] * 120, 10)
    for options in {"sampler": [0, 1]}, {"batch_sampler": lengths, "batch_size": 1}:
        with pytest.raises(TypeError, match="sampler cannot be used with estimated"):
            loader(rows, **options)
    sampler = torch.utils.data.DistributedSampler(range(120), 1, 0)
    assert sorted(once(rows, id_of, sampler=sampler)) == list(range(120))


@pytest.mark.parametrize("kept", [2, 66, 151])
def test_an_estimate_that_is_far_out_is_an_error(tmp_path, kept):
    """A score filter passes all of most shards and few of some, as across crawl years."""

    def good(file):
        found = numbers(file)
        return (found * 2)[:kept] if found[0] // 100 % 4 == 0 else found

    source = records(even_shards(tmp_path, 16, 100), read=good, counts="estimate")
    with pytest.raises(DecodeError, match=f"holds {kept} records.*factor of 1.5.*not streamed"):
        once(source, batch_size=100, shuffle=True)


def test_an_estimate_that_its_own_sample_belies_is_replaced_by_a_count(tmp_path, caplog):
    def good(file):
        return [n for n in numbers(file) if n < 800 or n % 50 == 0]

    source = records(even_shards(tmp_path, 16, 100), read=good, counts="estimate")
    assert len(source) == len(source[:]) == 816 and "all are counted" in caplog.text


@pytest.mark.parametrize("empty", [0, 2, 7, 15])
def test_an_estimate_survives_a_shard_that_the_filter_empties(tmp_path, empty):
    def keep(file):
        return [n for n in numbers(file) if n // 10 != empty]

    source = records(even_shards(tmp_path, 16, 10), read=keep, counts="estimate")
    seen = collections.Counter(once(source, batch_size=10, shuffle=empty > 0))
    assert seen == collections.Counter(source) and max(seen.values()) <= 2
    assert set(seen) == {n for n in range(160) if n // 10 != empty}


def test_an_estimate_does_not_survive_a_run_of_empty_shards(tmp_path):
    def keep(file):
        return [n for n in numbers(file) if n >= 20]

    source = records(even_shards(tmp_path, 16, 10), read=keep, counts="estimate")
    with pytest.raises(DecodeError, match=r"000\.jsonl.*holds 0 records.*Leave counts= out"):
        once(source)


def test_saved_estimates_are_not_made_again(s3, tmp_path):
    for shard in range(12):
        s3.put(f"t/{shard}.txt", b"line\n" * 100)
    records("s3://data/t/*.txt", read=list, counts="estimate").save(tmp_path / "index")
    s3.reset()
    source = records("s3://data/t/*.txt", read=list, counts=Source.load(tmp_path / "index"))
    assert s3.stats()["get"] == 0 and len(source) == 1200 and table_of(source).is_estimated()


# A `read` that draws, or changes.


def test_a_column_lines_up_with_the_loader_when_read_draws(tmp_path):
    def shuffled(file):
        return random.sample(rows := [json.loads(line) for line in file], len(rows))

    rows = records(write_shards(tmp_path, "jsonl", [100]), read=shuffled)
    even = rows.subset(rows.column("id") % 2 == 0)
    assert sorted(once(even, id_of)) == list(range(0, 100, 2))


def test_read_may_filter_at_random_and_leaves_the_callers_generators_alone(tmp_path):
    held = np.random.default_rng()

    def draws():
        return random.random(), np.random.rand(), torch.rand(()).item(), held.random()

    def states():
        states = random.getstate(), np.random.get_state(), torch.get_rng_state().tolist()
        return repr([states, held.bit_generator.state])

    before = states()
    pattern = write_shards(tmp_path, "jsonl", [200] * 8)
    rows = records(pattern, read=lambda file: (n for n in numbers(file) if sum(draws()) < 2))
    indexed = list(rows)
    assert states() == before and 600 < len(rows) < 1000
    assert once(rows) == once(rows[:], num_workers=1) == indexed


def packer(vocabulary):
    tokenizers = pytest.importorskip("tokenizers")
    merges = [("a", "a")] if "aa" in vocabulary else []
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({t: n for n, t in enumerate(vocabulary)}, merges)
    )

    def read(file):
        ids = [n for line in file for n in tokenizer.encode(json.loads(line)["text"]).ids]
        return [ids[n : n + 8] for n in range(0, len(ids), 8)]

    return read


@pytest.mark.parametrize("counts", [None, "estimate"])
def test_kept_counts_follow_a_change_of_tokenizer(s3, tmp_path, counts):
    even_shards(s3.root / "data", 8, 10, text="a" * 16)
    build = functools.partial(records, "s3://data/", counts=counts, cache_dir=tmp_path)
    assert len(build(read=packer(["a", "aa"]))) == 80
    assert len(build(read=packer(["a"]))) == 160
    s3.reset()
    assert len(build(read=packer(["a", "aa"]))) == 80 and not s3.stats()["get"]


def test_a_state_is_refused_when_read_has_changed(tmp_path):
    pattern = even_shards(tmp_path, 4, 100)

    def build(start):
        source = records(pattern, read=lambda file: numbers(file)[start:][:90], counts=90)
        return loader(source, batch_size=180, shuffle=True)

    with build(0) as old, build(0) as same, build(10) as new:
        batches = iter(old)
        seen, state = next(batches), json.loads(json.dumps(old.state_dict()))
        same.load_state_dict(state)
        assert epoch(same) == epoch(batches) and len(seen) == 180
        with pytest.raises(ValueError, match=r"read=.*has changed.*strict=False"):
            new.load_state_dict(state)
        new.load_state_dict(state, strict=False)
        assert len(epoch(new)) == 180
        new.load_state_dict(state | {"version": 2, "source": state["source"].split()[0]})
        assert len(epoch(new)) == 180
        new.load_state_dict(old.state_dict())  # of a finished epoch


def test_only_a_finished_state_loads_after_the_blocks_have_changed(tmp_path):
    """To lower shuffle_bytes is the loader's own advice when records do not fit."""
    pattern = write_shards(tmp_path, "jsonl", [400])
    with loader(records(pattern), id_of, shuffle=True) as first:
        epoch(first)
        finished = first.state_dict()
        next(iter(first))
        midway = first.state_dict()
    small = records(pattern, shuffle_bytes="64KB")
    with loader(small, id_of, shuffle=True) as second:
        with pytest.raises(ValueError, match="shuffle_bytes=64000"):
            second.load_state_dict(midway)
        second.load_state_dict(finished)
        assert sorted(epoch(second)) == list(range(400))
        next(iter(second))
        midway = second.state_dict()
    third = loader(records(pattern, shuffle_bytes="64KB", counts=400), shuffle=True)
    with third, pytest.raises(ValueError, match="cut into other blocks"):
        third.load_state_dict(midway)
    with loader(small[::-1], shuffle=True) as other, pytest.raises(ValueError, match="different"):
        other.load_state_dict(finished)


def test_the_name_that_read_is_given_has_no_terminal_escapes(tmp_path):
    def read(file):
        raise ValueError(f"cannot read {file.name}")

    (tmp_path / "\x1b[2J.txt").write_text("a")
    with pytest.raises(DecodeError) as caught:
        records(f"{tmp_path}/*.txt", read=read)
    assert "\x1b" not in str(caught.value)


def test_no_warning_about_a_sampler_when_all_blocks_are_kept(tmp_path, caplog):
    source = records(even_shards(tmp_path, 1, 30))
    lengths = asyncload.LengthBatches([1] * 30, 10)
    assert len(once(source, batch_sampler=lengths, batch_size=1, shuffle=True)) == 30
    assert not caplog.text


# Hangs, memory and disk.


def test_ctrl_c_ends_a_script_that_is_counting(tmp_path, script):
    (tmp_path / "0.txt").write_bytes(b"a\n")
    done = script("""
        import signal, sys, time, asyncload
        signal.signal(signal.SIGINT, signal.default_int_handler)
        def tokenise(file):
            print("counting", flush=True)
            for _ in range(6000):
                time.sleep(0.1)
            return file
        asyncload.records(sys.argv[1], read=tokenise)""")
    assert done.stdout.readline() == "counting\n"
    done.send_signal(signal.SIGINT)
    assert "KeyboardInterrupt" in done.communicate(timeout=15)[1]


@pytest.mark.slow
@pytest.mark.parametrize("store_schema", [True, False])
def test_a_small_parquet_file_that_inflates_past_the_limit_is_refused_within_it(
    tmp_path, script, store_schema
):
    """2 KB that hold 2,000 rows of one 50 MB string. The limit for a block is 4 GB."""
    column = pa.DictionaryArray.from_arrays(np.zeros(2000, "i4"), pa.array(["x" * 50_000_000]))
    options = {"compression": "zstd", "write_statistics": False, "store_schema": store_schema}
    pq.write_table(pa.table({"a": column}), tmp_path / "0.parquet", **options)
    done = script("""
        import sys, asyncload
        next(iter(asyncload.AsyncDataset(asyncload.records(sys.argv[1]), len, num_workers=1)))""")
    assert peak_of(done, 4e9) < 4e9 and "over the limit" in done.stderr.read()


def test_a_block_that_only_looks_like_passing_the_limit_is_whole(tmp_path, monkeypatch):
    (tmp_path / "x").write_bytes(b"x")
    made = [bytes(5000)] * 5 + [b"small"] * 95
    monkeypatch.setattr(index, "MAX_BLOCK", 100_000)
    assert once(records(tmp_path, read=lambda file: made)) == made


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["jsonl", "tar", "read"])
def test_counting_does_not_hold_eight_inflated_shards_at_once(tmp_path, script, kind):
    """Each is a few kB, and 400 MB once inflated."""
    line = json.dumps({"pad": "x" * 1_000_000}).encode() + b"\n"
    parts = [line * 16] * 25
    if kind == "tar":
        parts = (tar_of([(f"{n}-{k}.x", line) for k in range(16)]) for n in range(25))
    data = b"".join(map(CODECS["zst"], parts))
    for shard in range(8):
        (tmp_path / f"{shard}.{kind}.zst").write_bytes(data)
    read = "iter" if kind == "read" else None
    done = script(f"""
        import sys, asyncload
        assert len(asyncload.records(sys.argv[1], read={read})) == 3200""")
    assert peak_of(done, 1.3e9) < 1.3e9 and done.returncode == 0


def test_records_spill_elsewhere_when_the_caches_disk_is_full(tmp_path, script, own_mounts):  # noqa: F811
    write_shards(tmp_path / "in", "jsonl", [10] * 3)
    code = """
        import os, subprocess, sys, asyncload
        os.mkdir(cache := sys.argv[1] + "/cache")
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=80k", "tmpfs", cache], check=True)
        read = lambda file: (line * 9999 for line in file)
        source = asyncload.records(sys.argv[1] + "/in", read=read, shuffle_bytes=99)
        options = {"prefetch_bytes": "1MB", "cache_dir": cache, "num_workers": 0}
        with asyncload.AsyncDataset(source, len, batch_size=None, **options) as train:
            print(sum(train) // 9999)"""
    out, errors = script(code, *own_mounts).communicate()
    assert out == f"{len(lines_of(range(30)))}\n", errors


def test_a_spill_file_goes_to_the_first_folder_with_room(tmp_path, monkeypatch):
    (full := tmp_path / "full").mkdir()
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda at: usage._replace(free=9 * (at != str(full))))
    file = record_blocks.SpillFile([str(full), str(tmp_path / "absent"), str(tmp_path)], 5)
    assert Path(os.readlink(file.path)).parent == tmp_path
    file.release()


def test_a_spill_file_needs_no_proc_and_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(record_blocks, "_DESCRIPTORS", "/absent/{}")
    monkeypatch.delattr(os, "posix_fallocate", raising=False)
    file = record_blocks.SpillFile([str(tmp_path)], 5)
    Path(file.path).write_bytes(b"hello")
    assert Path(file.path).parent == tmp_path and file.finish() == b"hello"
    record_blocks.SpillFile([str(tmp_path)], 5).release()
    assert not os.listdir(tmp_path)


def test_a_spill_file_with_no_room_anywhere_says_so(tmp_path):
    with pytest.raises(OSError, match=os.strerror(errno.ENOSPC)):
        record_blocks.SpillFile([str(tmp_path / "absent")], 2**60)


def test_version_3_of_a_state_and_version_2_of_saved_records_still_load():
    """Both were made from `rows-v1.parquet`, as s3://data/label=cat/rows.parquet."""
    source, path = Source.load(FIXTURES / "records-v2.source"), FIXTURES / "rows-v1.parquet"
    with loader(source, batch_size=2, shuffle=True) as dataset:
        dataset.load_state_dict(state := json.loads((FIXTURES / "state-v3.json").read_text()))
        assert dataset.state_dict() == state and state["cursor"] == 2
    table = table_of(source)
    [(_, size, _, _, *rest)] = table.blocks.state()["shards"]
    table.blocks = table.blocks.replace(shards=[(str(path), size, None, None, *rest)])
    assert list(source) == [row | {"label": "cat"} for row in pq.read_table(path).to_pylist()]
