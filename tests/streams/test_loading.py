"""Streams through real pipelines, and what they cost at the server."""

import copy
import io
import itertools
import json
import os
import pickle
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from asyncload import Buckets, DecodeError, files, mix, pack, stream
from tests.records.shards import flat, id_of, lines_of, parquet_of, shard_of, write_shards
from tests.streams.work import Keep, ids_and_draws, speech_seconds, tokens_of


def take(dataset, steps):
    return list(itertools.islice(dataset, steps))


def put_shards(s3, ending, count, records, size):
    for number in range(count):
        data = shard_of(ending, range(number * records, (number + 1) * records), size)
        s3.put(f"shards/{number:05}.{ending}", data)
    return "s3://data/shards"


def test_workers_pipelines_and_a_device_change_no_bit(tmp_path, make):
    text = stream(write_shards(tmp_path / "a", "jsonl.gz", [300, 200]), pack(tokens_of, 32))
    more = stream(write_shards(tmp_path / "b", "parquet", [400]), pack(tokens_of, 32, split=False))

    def batches(**options):
        def noisy(sample):
            return sample | {"draw": random.random()}

        dataset = make(mix([text, more], [3, 1]), noisy, shuffle=True, seed=1, steps=20, **options)
        assert len(dataset) == 20
        return [*dataset, *dataset]

    expected = batches(num_workers=1)
    assert expected[0]["input_ids"].dtype == torch.int64
    assert expected[0]["labels"].shape == (4, 32)
    for options in {"num_workers": 0}, {"num_workers": 3, "io_processes": 2, "device": "cpu"}:
        torch.testing.assert_close(batches(**options), expected, rtol=0, atol=0)


def test_a_resume_goes_on_in_the_middle_of_a_pass_and_counts_the_draws(tmp_path, make):
    shards = stream(write_shards(tmp_path / "a", "tar.zst", [100] * 4), Keep(), chunk_bytes=1000)
    (tmp_path / "b").mkdir()
    for number in range(40):
        (tmp_path / "b" / f"{number}").write_text(str(1000 + number))

    def build(weights):
        return make(mix([shards, files(tmp_path / "b")], weights), int, shuffle=True, steps=40)

    first = build([3, 1])
    batches = iter(first)
    take(batches, 16)
    state, rest = json.loads(json.dumps(first.state_dict())), flat(batches)
    twin, following = pickle.loads(pickle.dumps(copy.copy(first))), flat(first)
    with twin:
        assert flat(twin) == following
    [(records, laps), loose] = first.stats().drawn
    assert (records, loose) == (240, (80, 2.0))
    assert 0.3 < laps < 1

    second = build([3, 1])
    second.load_state_dict(state)
    assert [drawn.samples for drawn in second.stats().drawn] == [48, 16]
    assert flat(second) == rest
    assert flat(second) == following


def test_a_stream_has_no_length_or_index(tmp_path, make):
    source = stream(write_shards(tmp_path, "jsonl", [10]))
    with pytest.raises(TypeError, match="Pass steps="):
        len(make(source, shuffle=True))
    with pytest.raises(TypeError, match="no indices"):
        list(make(source).sampler)
    dataset = make(source, id_of, batch_size=None)
    assert list(dataset) == list(dataset) == list(range(10))
    assert flat(make(source, id_of, drop_last=True)) == list(range(8))


def test_a_bad_sample_follows_on_error_and_names_its_shard(tmp_path, make):
    def decode(record):
        assert record["id"] % 10 == 0
        return record["id"]

    source = stream(write_shards(tmp_path, "jsonl", [100]), lanes=1)
    with pytest.raises(DecodeError, match=r"decode failed on item \d+ \(.*000.jsonl\)"):
        list(make(source, decode))
    options = {"max_errors": None, "batch_size": 2}
    assert flat(make(source, decode, on_error="skip", **options)) == list(range(0, 100, 10))
    dataset = make(source, decode, on_error="replace", shuffle=True, steps=7, **options)
    for _ in range(6):  # most batches have no good sample, and borrow one from a later step
        assert [batch.remainder(10).tolist() for batch in dataset] == [[0, 0]] * 7


def test_a_second_run_reads_from_the_cache(tmp_path, make, s3):
    lines, rows = (
        put_shards(s3, "jsonl.zst", 4, 50, 100),
        s3.put("a.parquet", parquet_of(range(90))),
    )

    def one_pass():
        source = mix([stream(lines, Keep()), stream(rows, Keep())])
        s3.reset()
        with make(source, None, cache_dir=tmp_path / "cache") as dataset:
            return flat(dataset), s3.stats()["get"], dataset.stats().cache_hits

    samples, reads, _ = one_pass()
    assert reads >= 5
    again, reads, hits = one_pass()
    assert (again, reads) == (samples, 0)
    assert hits >= 5


def test_a_lost_pipeline_goes_on_from_its_anchors(tmp_path, make):
    source = stream(write_shards(tmp_path, "jsonl.zst", [900] * 3), ids_and_draws, chunk_bytes=900)
    options = {"shuffle": True, "seed": 0, "steps": 300, "collate_fn": list, "prefetch_bytes": 9000}
    dataset = make(source, None, **options)
    batches = iter(dataset)
    seen = take(batches, 150)
    os.kill(dataset._epochs._pipelines.local[0].process.pid, 9)
    assert seen + list(batches) == list(make(source, None, **options))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ending", "options"),
    [
        ("parquet", {"batch_size": 25}),
        ("tar", {"batch_sampler": Buckets(speech_seconds, max_total=250), "batch_size": 1}),
    ],
)
def test_each_of_four_ranks_fetches_little_more_than_it_uses(make, s3, ending, options):
    """A rank's two lanes have 50 shards a lap. It takes over two laps, and reads a little ahead."""
    pattern, size = put_shards(s3, ending, 200, 20, 3000), len(shard_of(ending, range(20), 3000))
    for rank in range(4):
        source = stream(pattern, chunk_bytes=100_000)
        s3.reset()
        ranked = {"shuffle": True, "rank": rank, "world_size": 4, "prefetch_bytes": "1MB"}
        with make(source, id_of, **ranked, **options) as dataset:
            sizes = itertools.accumulate(map(len, dataset))
            used = next(total for total in sizes if total >= 2900)
        assert s3.stats()["bytes"] <= 1.3 * used * size / 20


@pytest.mark.slow
def test_one_rank_of_512_over_20000_shards_starts_at_once(make, s3):
    (folder := s3.root / "data" / "many").mkdir()
    for number in range(20_000):
        (folder / f"{number:05}.jsonl").write_bytes(lines_of([number] * 9))
    source = stream("s3://data/many/*.jsonl")
    dataset = make(source, id_of, shuffle=True, rank=77, world_size=512, prefetch_bytes=20_000)
    next(iter(dataset))
    assert sum(s3.stats()[name] for name in ("get", "head", "list")) < 400
    assert len(json.dumps(dataset.state_dict())) < 10_000


def test_the_first_batch_needs_little_of_one_large_shard(make, s3):
    """A fiftieth of a 2 GB shard in row groups of 3 MB, with chunks to match."""
    rows = [{"id": n, "text": random.Random(n).randbytes(2000)} for n in range(20_000)]
    pq.write_table(pa.Table.from_pylist(rows), out := io.BytesIO(), 30, write_statistics=False)
    data = out.getvalue()
    source = stream(s3.put("large.parquet", data), chunk_bytes=20_000)
    s3.reset()
    dataset = make(source, id_of, batch_size=8, shuffle=True, prefetch_bytes=100_000)
    next(iter(dataset))
    assert s3.stats()["bytes"] < 0.05 * len(data)
