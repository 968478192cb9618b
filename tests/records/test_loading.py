"""Records through a real pipeline."""

import functools
import itertools
import json
import os
import random
import signal
import time

import numpy as np
import pytest

import asyncload
from asyncload import DecodeError, ReadError, records
from asyncload._order.schedule import Schedule
from asyncload._sources.records import index
from asyncload._sources.source import table_of
from tests.cli.command import asyncload as command
from tests.loader.work import bits, eventually, first_time, io_process, write_files
from tests.records.shards import flat, id_and_draw, id_of, shard_of, write_shards


@pytest.fixture
def one_epoch(monkeypatch):
    """Nothing is read ahead for the next."""
    monkeypatch.setattr(Schedule, "guess", lambda self: None)


def id_or_number(item):
    return 1000 + int.from_bytes(item[:4], "little") if isinstance(item, bytes) else id_of(item)


def test_every_format_joins_with_files_and_gives_the_same_bits_however_it_is_run(make, tmp_path):
    endings = ["parquet", "arrow", "jsonl", "jsonl.zst", "tar", "tar.gz"]
    parts = [
        records(write_shards(tmp_path / e, e, [21, 0, 9], 300), shuffle_bytes="40kB")
        for e in endings
    ]
    source = sum(parts) + write_files(tmp_path / "files", 9)
    source += asyncload.mix([parts[0][5:], parts[2]], num_samples=11)

    def decode(item):
        return id_or_number(item), random.random()

    options = {"shuffle": True, "seed": 1, "batch_size": 8}
    dataset = make(source, decode, num_workers=0, **options)
    first, second = list(dataset), list(dataset)
    seen = np.bincount(flat(ids for ids, _ in first))
    assert len(first) == len(dataset) == 25 and seen.sum() == 200
    assert seen[:30].min() >= 6 and seen[1000:].tolist() == [1] * 9
    dataset = make(source, decode, num_workers=3, io_processes=3, prefetch_bytes="50kB", **options)
    assert bits(dataset) + bits(dataset) == bits(first) + bits(second)
    assert dataset.stats().io_processes == 3


def test_an_epoch_and_each_rank_fetch_little_more_than_their_own_columns(make, s3, one_epoch):
    write_shards(s3.root / "data", "parquet", [200] * 6, size=5000)
    wanted = 1200 * 5008

    def run(**options):
        s3.reset()
        source = records("s3://data/", columns=["id", "data"], shuffle_bytes="500kB")
        options |= {"batch_size": 16, "shuffle": True, "seed": 0, "num_workers": 1}
        with make(source, id_of, prefetch_bytes="100kB", **options) as dataset:
            return flat(dataset), s3.stats()["bytes"]

    seen, fetched = run()
    assert sorted(seen) == list(range(1200)) and wanted < fetched <= 1.15 * wanted
    ranks = [run(rank=rank, world_size=4) for rank in range(4)]
    assert sorted(n for seen, _ in ranks for n in seen) == list(range(1200))
    assert max(fetched for _, fetched in ranks) <= 1.3 * wanted / 4


@pytest.mark.parametrize("shuffle", [False, True])
def test_pipelines_take_stretches_so_that_few_fetch_each_block(make, s3, one_epoch, shuffle):
    write_shards(s3.root / "data", "parquet", [400] * 6, size=1000)
    source = records("s3://data/", columns=["id", "data"], shuffle_bytes="100kB")
    options = {"batch_size": 8, "shuffle": shuffle, "seed": 0}
    s3.reset()
    shared = bits(make(source, id_and_draw, num_workers=3, io_processes=3, **options))
    assert s3.stats()["bytes"] <= 1.3 * table_of(source).blocks.stored.sum()
    assert shared == bits(make(source, id_and_draw, num_workers=0, **options))


def test_a_resume_is_exact_and_fetches_about_one_window_first(make, s3, one_epoch):
    write_shards(s3.root / "data", "jsonl", [300] * 4, size=2000)
    source = records("s3://data/", shuffle_bytes="400kB")
    options = {"batch_size": 32, "shuffle": True, "prefetch_bytes": "100kB", "num_workers": 1}
    batches = iter(whole := make(source, id_and_draw, **options))
    list(itertools.islice(batches, 15))
    state, rest = json.loads(json.dumps(whole.state_dict())), list(batches)
    s3.reset()
    (resumed := make(source, id_and_draw, **options)).load_state_dict(state)
    first = next(batches := iter(resumed))
    assert s3.stats()["bytes"] <= 1.1 * 400_000 + 100_000
    again = [first, *itertools.islice(batches, 5)]
    io_process(resumed).kill()
    assert bits([*again, *batches]) == bits(rest)


@pytest.mark.parametrize("counts", [100, "estimate"])
def test_the_first_batch_comes_before_a_tenth_of_the_shards_are_read(make, s3, counts):
    shard = shard_of("tar.gz", range(100))
    for number in range(200):
        (s3.root / "data" / f"{number:03}.tar.gz").write_bytes(shard)
    source, fetched = records("s3://data/", counts=counts), []

    def decode(record):  # runs here, before the pipeline has heard that it may read on
        fetched.append(s3.stats()["get"])
        return 0

    next(iter(make(source, decode, batch_size=16, shuffle=True, num_workers=0)))
    assert 8 <= fetched[0] < 20


def test_an_estimate_leaves_out_and_repeats_other_records_each_epoch(make, tmp_path, one_epoch):
    for number, count in enumerate([10, 10, 10, 10, 10, 10, 8, 10, 12, 10]):
        data = shard_of("jsonl", range(100 * number, 100 * number + count))
        (tmp_path / f"{number}.jsonl").write_bytes(data.ljust(400))
    os.rename(tmp_path / "6.jsonl", tmp_path / "0a.jsonl")  # out of the sample's way
    os.rename(tmp_path / "8.jsonl", tmp_path / "9a.jsonl")
    os.rename(tmp_path / "0.jsonl", tmp_path / "1a.jsonl")
    dataset = make(records(tmp_path, counts="estimate"), id_of, shuffle=True, num_workers=0)
    first, stats = flat(dataset), dataset.stats()
    epochs = [np.bincount(seen, minlength=1000) for seen in (first, flat(dataset))]
    assert [counts.sum() for counts in epochs] == [100, 100]
    assert [sorted(counts[600:608]) for counts in epochs] == [[1] * 6 + [2] * 2] * 2
    assert [sorted(counts[800:812]) for counts in epochs] == [[0] * 2 + [1] * 10] * 2
    assert sum(epochs)[800:812].min() == 1 and sum(epochs)[600:608].max() == 3
    assert stats.estimate_error == 0.04 and "4.0% of records left" in str(stats)


@pytest.mark.parametrize("on_error", ["raise", "skip", "replace"])
def test_a_bad_shard_is_one_error_and_the_step_count_holds(make, tmp_path, on_error):
    write_shards(tmp_path, "jsonl.gz", [8, 4000, 7, 8, 8])
    (path := tmp_path / "001.jsonl.gz").write_bytes(path.read_bytes()[:5000])
    source = records(tmp_path, counts=[8, 4000, 8, 8, 8])
    (tmp_path / "003.jsonl.gz").unlink()
    dataset = make(source, id_of, batch_size=200, on_error=on_error, max_errors=3, num_workers=0)
    message = r"001\.jsonl\.gz.*4,000 records from line 1 on: it is truncated or corrupt at line"
    if on_error == "raise":
        with pytest.raises(DecodeError, match=message):
            list(dataset)
        return
    batches = list(dataset)
    assert len(batches) == len(dataset) == 21
    assert set(flat(batches)) == {*range(8), *range(4023, 4031)}
    assert on_error == "skip" or len(flat(batches)) == len(source)
    assert [type(error) for error in dataset.errors] == [DecodeError, DecodeError, ReadError]
    assert "it holds 7 records, where 8 were expected" in str(dataset.errors[1])


def test_a_bad_line_costs_only_itself(make, tmp_path):
    (tmp_path / "x.jsonl").write_bytes(b'{"id": 0}\n\n{"id": 1\n{"id": 2}\n')
    dataset = make(records(tmp_path), id_of, on_error="skip", num_workers=0)
    assert flat(dataset) == [0, 2]
    [error] = dataset.errors
    assert "line 3 is not JSON" in str(error) and (error.index, error.url) == (
        1,
        f"{tmp_path}/x.jsonl",
    )


def test_what_read_yields_may_not_pass_the_limit(make, tmp_path, monkeypatch):
    (tmp_path / "x").write_bytes(b"x")
    source = records(tmp_path, read=lambda file: itertools.repeat(bytes(1000)), counts=5)
    monkeypatch.setattr(index, "MAX_BLOCK", 100_000)
    with pytest.raises(DecodeError, match=r"/x\).*as far as its record 9\d.*limit of 100 kB"):
        list(make(source, len, num_workers=0))


def dying(folder, file):
    """The first worker to unpack a shard dies part way, and every one freezes on the last."""
    for line in file:
        record = json.loads(line)
        if record["id"] % 10 == 5 and first_time(f"{folder}/{record['id']}"):
            os.kill(os.getpid(), signal.SIGKILL)
        if record["id"] == 37:
            time.sleep(60)
        yield record


def test_a_worker_that_dies_while_unpacking_loses_nothing(make, s3, tmp_path, one_epoch):
    write_shards(s3.root / "data", "jsonl", [10] * 4)
    source = records("s3://data/", read=functools.partial(dying, tmp_path), counts=10)
    dataset = make(source, id_of, shuffle=True, num_workers=2, on_error="skip", timeout=1.5)
    assert set(flat(dataset)) == set(range(30))
    assert (dataset.stats().worker_restarts, s3.stats()["get"]) == (5, 4)
    [error] = dataset.errors
    assert "003.jsonl" in str(error) and "made no progress for 1.5 s" in str(error)


def test_read_may_yield_anything_and_what_outgrows_memory_goes_to_disk(make, tmp_path):
    class Packed:
        def __init__(self, tokens):
            self.tokens, self.noise = tokens, random.random()

    scale = [1]

    def read(file):
        buffer = np.zeros(5000, np.int64)
        for line in file:
            buffer[:] = json.loads(line)["id"] * scale[0]
            yield Packed(buffer)

    def decode(record):
        record.tokens += 1
        # The tokens fill the budget, so that reading ahead stops while the blocks are in use.
        return int(record.tokens[-1]) - 1, record.noise, record.tokens

    source = records(
        write_shards(tmp_path / "in", "jsonl.gz", [10] * 8), read=read, shuffle_bytes=9999
    )
    dataset = make(source, decode, shuffle=True, num_workers=2, prefetch_bytes="1MB")
    passes = [list(zip(*dataset, strict=True)) for _ in "12"]
    made = [dict(zip(flat(numbers), flat(noise), strict=True)) for numbers, noise, _ in passes]
    assert sorted(made[0]) == list(range(80)) and made[0] == made[1]

    def spilled():
        with open(f"/proc/{io_process(dataset).pid}/maps") as maps:
            return sum("(deleted)" in line and "memfd" not in line for line in maps)

    eventually(lambda: 5 <= spilled() <= 8)  # as the next pass is read ahead
    scale[0] = 2
    dataset.refresh()
    assert sorted(flat(ids for ids, _, _ in dataset)) == list(range(0, 160, 2))


def test_a_sampler_is_followed(make, tmp_path):
    source = records(write_shards(tmp_path, "parquet", [50, 50], 1000), shuffle_bytes="30kB")
    order = np.random.default_rng(0).integers(100, size=120).tolist()
    assert flat(make(source, id_of, sampler=order, batch_size=50, num_workers=0)) == order


def test_the_commands_index_once_and_warm_the_cache(make, s3, tmp_path):
    write_shards(s3.root / "data", "parquet", [30, 30], size=1000)
    saved, cache = str(tmp_path / "saved"), str(tmp_path / "cache")
    flags = ["--kind", "records", "--column", "id", "--column", "data", "--shuffle-bytes", "5MB"]
    assert "Saved 60 items" in command("index", "s3://data/", "-o", saved, *flags).stdout
    warmed = command("cache", "warm", saved, "--saved", "--cache-dir", cache, "--json")
    assert json.loads(warmed.stdout)["fetched"] == 12
    source = asyncload.Source.load(saved)
    s3.reset()
    dataset = make(source, id_of, shuffle=True, cache_dir=cache, num_workers=0)
    assert sorted(flat(dataset)) == list(range(60)) and table_of(source).blocks.window == 5_000_000
    assert s3.stats()["bytes"] == 0 and dataset.stats().cache_hits > 0


def test_what_cannot_work_is_refused_at_once(make, tmp_path):
    source = records(write_shards(tmp_path / "in", "jsonl", [3]))
    with pytest.raises(ValueError, match="cache_decoded cannot be used with records"):
        make(source, cache_dir=tmp_path, cache_decoded="v1")
    with pytest.raises(TypeError, match="records cannot be lazy"):
        source.lazy()
    with pytest.raises(TypeError, match="makes its items on demand"):
        make(source + asyncload.Source(["/a"]).map(str))
