"""Shuffled mixes, through a dataset."""

import functools
import itertools
import json

import numpy as np
import pytest

import asyncload
from asyncload._order import guards


def shards(folder, count, rows, **fields):
    """`count` JSON Lines shards of one size, whose rows are numbered through."""
    folder.mkdir()
    for s in range(count):
        lines = (json.dumps({"n": f"{s * rows + i:06}", **fields}) + "\n" for i in range(rows))
        (folder / f"{s:03}.jsonl").write_text("".join(lines))
    return f"{folder}/*.jsonl"


def name_of(row):
    return row["c"] + row["n"]


def joined(batches):
    return [sample for batch in batches for sample in batch]


@pytest.fixture
def load(make):
    return functools.partial(make, shuffle=True, seed=0, num_workers=0, collate_fn=list)


def test_records_and_arrays_keep_their_weights_from_the_start(load, tmp_path):
    pattern = shards(tmp_path / "text", 100, 200)
    window = 10 * (tmp_path / "text/000.jsonl").stat().st_size
    text = asyncload.records(pattern, counts=200, shuffle_bytes=window)
    np.arange(5000, dtype="u2").tofile(tmp_path / "t.bin")
    tokens = asyncload.arrays(tmp_path / "t.bin", dtype="uint16", window=1)
    mixed = asyncload.mix([text, tokens], [80, 20])
    train = load(mixed, lambda x: not isinstance(x, dict), batch_size=500)
    assert [sum(batch) for batch in itertools.islice(train, 6)] == [100] * 6
    assert train.stats().drawn == ((2400, 0.12), (600, 0.12))


def test_small_and_large_blocks_keep_their_weights_and_are_fetched_once(load, tmp_path):
    small, large = shards(tmp_path / "a", 400, 20, c=0), shards(tmp_path / "b", 20, 400, c=1)
    window = 5 * (tmp_path / "b/000.jsonl").stat().st_size
    pairs = (small, 20), (large, 400)
    sources = [asyncload.records(p, counts=n, shuffle_bytes=window) for p, n in pairs]
    train = load(asyncload.mix(sources), lambda row: row["c"], batch_size=500)
    assert [sum(batch) for batch in train] == [250] * 32
    assert train.stats().bytes_read <= 2 * 8 * window  # this epoch's, and the next one's ahead


def test_a_change_of_weights_does_not_repeat_before_a_source_is_used_up(load, tmp_path):
    a, b = (asyncload.records(shards(tmp_path / c, 10, 100, c=c), counts=100) for c in "ab")
    train = load(asyncload.mix([a, b], [3, 1], 800), name_of, batch_size=100)
    before, state = joined(train), train.state_dict()
    train = load(asyncload.mix([a, b], [1, 3], 800), name_of, batch_size=100, num_workers=2)
    train.load_state_dict(state)
    assert len({*before, *joined(train)}) == 1600
    assert [(source.samples, source.laps) for source in train.stats().drawn] == [(800, 0.8)] * 2


@pytest.mark.parametrize("kind", ["records", "arrays"])
def test_a_long_mix_uses_a_source_up_before_it_repeats(load, tmp_path, kind):
    np.save(tmp_path / "t.npy", np.arange(2000))
    source = asyncload.arrays(tmp_path / "t.npy")
    if kind == "records":
        pattern = shards(tmp_path / "text", 100, 20)
        source = asyncload.records(pattern, counts=20, shuffle_bytes=4000)
    endless = asyncload.mix([source], num_samples=20_000)
    train = load(endless, lambda x: int(x["n"] if isinstance(x, dict) else x), batch_size=500)
    assert sorted(joined(itertools.islice(train, 4))) == list(range(2000))


def test_a_mix_starts_though_it_is_too_long_to_work_through(load, tmp_path):
    source = asyncload.records(shards(tmp_path / "text", 80, 10), counts=10)
    train = load(asyncload.mix([source], num_samples=10**14), None, batch_size=100, num_workers=1)
    assert len({row["n"] for row in joined(itertools.islice(train, 8))}) == 800


def test_mixes_within_a_mix_and_under_map_share_their_weight(load, tmp_path):
    def files(name, count):
        for n in range(count):
            (tmp_path / f"{name}{n}").write_text(f"{name}{n}")
        return [tmp_path / f"{name}{n}" for n in range(count)]

    inner = asyncload.mix([files("a", 12), files("b", 4)], [3, 1], 8).map(lambda path: path)
    mixed = asyncload.mix([inner, files("c", 16)], num_samples=32).lazy()
    batches = list(load(mixed, lambda file: file.read().decode(), batch_size=8))
    assert {"".join(sorted(name[0] for name in batch)) for batch in batches} == {"aaabcccc"}
    assert len(set(joined(batches))) == 32


def test_ranks_and_pipelines_give_the_same_samples_and_each_rank_fetches_its_own(load, tmp_path):
    patterns = [shards(tmp_path / c, 30, 20, c=c) for c in "ab"]
    stored = sum(path.stat().st_size for path in tmp_path.glob("[ab]/*"))
    mixed = asyncload.mix([asyncload.records(p, counts=20, shuffle_bytes=4000) for p in patterns])
    options = {"batch_size": 10, "world_size": 2}
    one, other = (load(mixed, name_of, rank=rank, **options) for rank in range(2))
    first = joined(one)
    assert len({*first, *joined(other)}) == 1200
    assert len({(name[0], int(name[1:]) // 20) for name in first}) == 30
    assert one.stats().bytes_read <= stored  # half in this epoch, and at most half ahead
    assert joined(load(mixed, name_of, rank=0, num_workers=2, io_processes=2, **options)) == first


def test_lightning_keeps_the_other_cursors_if_a_source_is_gone(load, tmp_path, monkeypatch):
    monkeypatch.setattr(guards, "lightning_resumes_between_epochs", lambda: True)
    a, b = (asyncload.records(shards(tmp_path / c, 2, 10, c=c), counts=10) for c in "ab")
    before = joined(train := load(asyncload.mix([a, b], num_samples=20), name_of))
    (later := load(asyncload.mix([b], num_samples=10), name_of)).load_state_dict(train.state_dict())
    assert len({*before, *joined(later)}) == 30


def test_a_changed_read_is_refused_in_mid_epoch(load, tmp_path):
    pattern = shards(tmp_path / "a", 4, 10)

    def build(read):
        return load(
            asyncload.mix([asyncload.records(pattern, read=read, counts=10)]), None, batch_size=8
        )

    train = build(lambda file: file.read().splitlines())
    next(iter(train))
    later = build(lambda file: file.read().split(b"\n")[:-1])
    with pytest.raises(ValueError, match=r"read= of source 0.*strict=False"):
        later.load_state_dict(train.state_dict())
    later.load_state_dict(train.state_dict(), strict=False)
    assert len(joined(later)) == 32
