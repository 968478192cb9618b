"""Each fault gives one error that names its shard and place, or is passed over alike on replay."""

import contextlib
import itertools
import random
import re
import signal
import threading

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import asyncload
from asyncload import AsyncDataset, Buckets, DecodeError, ReadError, mix, pack, records, stream
from asyncload._sources.streams import lanes
from asyncload._workers import chunks as tasks
from tests.loader.work import contents, write_files
from tests.records.shards import CODECS, flat, id_and_draw, id_of, lines_of, shard_of, write_shards
from tests.streams import faulty
from tests.streams.reading import LocalReads, in_order, lap, small_blocks  # noqa: F401

ENDINGS = ["parquet", "arrow", "jsonl", "jsonl.gz", "jsonl.zst", "tar", "tar.xz"]


def take(dataset, count):
    return flat(itertools.islice(dataset, count))


# The reader alone


def damaged(data, draw):
    at = draw.randrange(1, len(data))
    return draw.choice([data[:at], data[:at] + b"\xff" * 4 + data[at + 4 :], data + b"junk"])


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("seed", range(3))
def test_damage_that_records_notices_is_named_or_passed_over_alike(tmp_path, ending, seed):
    write_shards(tmp_path, ending, [3, 22, 3], 150)
    path = tmp_path / f"001.{ending}"
    path.write_bytes(damaged(path.read_bytes(), random.Random(f"{seed} {ending}")))
    given, expected = stream(tmp_path), None
    with contextlib.suppress(DecodeError):
        expected = list(records(tmp_path))
    if expected:
        assert in_order(given) == expected
        return
    with pytest.raises(DecodeError, match=re.escape(f"cannot use {path}")) as caught:
        in_order(given)
    assert caught.value.url == str(path)
    found, faults = lap(given, 2, seed, size=1000, skips=True)
    assert faults and all(str(path) in fault for fault in faults)
    assert all(record in found for record in records([tmp_path / f"00[02].{ending}"]))


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("codec", ["", ".gz"])
def test_a_bad_line_is_found_where_the_error_says(tmp_path, codec):
    data = lines_of(range(60), 100) + b"{oops\n" + lines_of(range(60, 70), 100)
    (tmp_path / f"a.jsonl{codec}").write_bytes(CODECS["gz"](data) if codec else data)
    found, [fault] = lap(stream(tmp_path), 3, 1, size=500, skips=True)
    assert sorted(map(id_of, found)) == list(range(70))
    place = re.search(r"line (\d+)(?: \(counting from byte ([\d,]+)\))? is not JSON", fault)
    line, byte = (int(text.replace(",", "")) for text in place.groups("0"))
    assert data[byte:].splitlines()[line - 1] == b"{oops"


def test_a_value_that_python_cannot_hold_costs_only_its_row_group(tmp_path):
    times = pa.array([0, 1, 2**62, 3, 4, 5], pa.timestamp("us"))
    pq.write_table(pa.table({"id": range(6), "at": times}), tmp_path / "a.parquet", 2)
    found, [fault] = lap(stream(tmp_path), 1, 0, size=1, skips=True)
    assert sorted(map(id_of, found)) == [0, 1, 4, 5] and "a.parquet at row 2: Overflow" in fault


def test_a_record_that_cannot_be_pickled_is_named(tmp_path):
    given = stream(write_shards(tmp_path, "jsonl", [1]), read=lambda _: [1, threading.Lock(), 3])
    found, [fault] = lap(given, 1, 0, size=1, skips=True)
    assert found == [1, 3] and "000.jsonl at record 1: " in fault


def forgiving(file):
    with contextlib.suppress(Exception):
        yield from file


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("ending", [*ENDINGS, "read", "source"])
def test_no_failed_read_is_passed_over(tmp_path, ending):
    folder = write_shards(tmp_path, ending if ending in ENDINGS else "jsonl.gz", [25, 2], 200)
    given = stream(folder, read=forgiving if ending == "read" else None)
    for number in itertools.count(1):
        given = stream(records(folder)) if ending == "source" else given
        reads = LocalReads(fails_at=number)
        with contextlib.suppress(ReadError):
            in_order(given, skips=True, reads=reads)
            break
    assert number > max(2, reads.taken)


@pytest.mark.parametrize("error", [ReadError("refused"), MemoryError()])
def test_what_a_resume_might_not_meet_is_never_passed_over(tmp_path, error):
    def fail(_):
        raise error

    folder = write_shards(tmp_path, "jsonl", [5])
    for given in stream(folder, read=fail), stream(asyncload.files(folder).map(fail)):
        with pytest.raises((ReadError, DecodeError), match=r"refused|MemoryError"):
            in_order(given, skips=True)


def test_a_bad_item_or_block_of_a_source_is_one_fault(tmp_path):
    write_files(tmp_path / "files", 5)
    source = asyncload.files(tmp_path / "files").map(lambda f: f if "3.bin" not in f.url else 1 / 0)
    found, faults = lap(stream(source), 2, 0, skips=True)
    assert len(found) == 4
    assert faults == ["the source failed on item 3: ZeroDivisionError: division by zero"]
    folder = write_shards(tmp_path / "lines", "jsonl.gz", [9, 9])
    found, faults = lap(stream(records(folder, counts=[9, 8])), 2, 0, skips=True)
    [fault] = set(faults)
    assert len(found) == 9 and "001.jsonl.gz: the 8 records from line 1 on: it holds 9" in fault


def test_a_chunk_of_records_has_a_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(lanes, "MAX_BYTES", 1000)
    with pytest.raises(DecodeError, match=r"line 3 of \S+000.jsonl.*limit of 1 kB. Lower chunk_"):
        in_order(stream(write_shards(tmp_path, "jsonl", [9], 400)), skips=True)


# Through a pipeline

SHUFFLED = {"shuffle": True, "seed": 0, "num_workers": 0}
SMALL = {"chunk_bytes": 1000, "lanes": 2}


@pytest.fixture
def lines(tmp_path):
    return write_shards(tmp_path / "data", "jsonl.gz", [20, 20, 20], 100)


@pytest.mark.parametrize("on_error", ["skip", "replace"])
def test_faults_are_listed_counted_and_passed_over_alike_on_replay(make, tmp_path, lines, on_error):
    (tmp_path / "data" / "003.jsonl.gz").write_bytes(shard_of("jsonl.gz", range(60, 80))[:-30])
    (tmp_path / "data" / "004.jsonl").write_bytes(b'{"id": 80}\n{oops\n{"id": 81}\n')
    given = stream(lines, faulty.Raises(30, KeyError("text")), **SMALL)
    options = SHUFFLED | {"on_error": on_error}
    dataset = make(given, id_of, **options)
    batches, states = [], []
    for batch in itertools.islice(dataset, 40):
        batches.append(batch.tolist())
        states.append(dataset.state_dict())
    assert {*map(len, batches)} == {4} and {80, 81} <= {*itertools.chain(*batches)}
    assert {error.url.rpartition("/")[2] for error in dataset.errors} == {
        "001.jsonl.gz",
        "003.jsonl.gz",
        "004.jsonl",
    }
    for step in 25, 3:
        dataset.load_state_dict(states[step])
        assert take(dataset, 12) == [*itertools.chain(*batches[step + 1 : step + 13])]
    if on_error == "skip":
        with pytest.raises(DecodeError, match="more than max_errors=2"):
            take(make(given, id_of, max_errors=2, **options), 40)


@pytest.mark.parametrize(
    ("process", "on_error", "message"),
    [
        (faulty.Raises(25, KeyError("text")), "raise", r"KeyError: 'text' \(at line 6 of \S+001"),
        (faulty.Raises(25, MemoryError()), "skip", r"MemoryError.*at line 6 of \S+001"),
        (faulty.endless, "raise", r"limit is 500 .*Lower chunk_bytes.*line 1 of \S+jsonl"),
        (faulty.nothing, "skip", r"no sample from \d+ chunks.*line \d+ of \S+jsonl"),
        (id_of, "skip", "A function of one record belongs in decode"),
    ],
    ids=["raises", "memory", "endless", "nothing", "of one record"],
)
def test_a_process_that_fails(make, lines, monkeypatch, process, on_error, message):
    monkeypatch.setattr(tasks, "MAX_SAMPLES", 500)
    given = stream(lines, process, lanes=1)
    with pytest.raises(DecodeError, match=message):
        take(make(given, id_of, on_error=on_error, **SHUFFLED), 100)


def test_one_pass_with_no_sample_is_an_error_unless_other_ranks_may_have_some(make, lines):
    with pytest.raises(DecodeError, match=r"no sample in the whole stream.*line 1 of \S+000"):
        list(make(stream(lines, faulty.nothing), num_workers=0))
    with pytest.raises(DecodeError, match=r"002.jsonl.gz: line 20 has no 'txet'"):
        list(make(stream(lines, columns=["txet"]), num_workers=0, on_error="skip"))
    rank = {"rank": 0, "world_size": 2, "even_batches": False}
    assert not list(make(stream(lines, faulty.nothing), num_workers=0, **rank))


def test_a_process_that_gives_another_count_on_replay(make, lines, tmp_path):
    given = stream(lines, faulty.Fickle(str(tmp_path / "marker")), **SMALL)
    take(dataset := make(given, id_of, on_error="skip", **SHUFFLED), 4)
    (tmp_path / "marker").touch()
    dataset.load_state_dict(dataset.state_dict())
    with pytest.raises(DecodeError, match=r"line \d+ of \S+gz gave 6 samples before.*strict=False"):
        take(dataset, 1)


def test_ctrl_c_in_read_loses_nothing(make, lines):
    reader = faulty.Raises(30, KeyboardInterrupt())
    dataset = make(stream(lines, read=reader.read, **SMALL), id_of, num_workers=0)
    with pytest.raises(KeyboardInterrupt):
        list(dataset)
    reader.at = -1
    assert flat(dataset) == list(range(60))


def test_a_worker_that_dies_once_in_each_stage_changes_no_bit(make, lines, tmp_path):
    def run(workers, in_read, in_process):
        read, process = (faulty.Dies(at, str(tmp_path / str(at))) for at in (in_read, in_process))
        given = stream(lines, process.process, read=read.read, **SMALL)
        dataset = make(given, id_and_draw, steps=30, **SHUFFLED | {"num_workers": workers})
        return [[column.tolist() for column in batch] for batch in dataset]

    assert run(2, 33, 51) == run(0, -1, -1)
    assert (tmp_path / "33").exists() and (tmp_path / "51").exists()


@pytest.mark.parametrize(
    ("stage", "message"),
    [
        ("read", r"two workers ended while reading \S+001.jsonl.gz; the second .*SIGKILL"),
        ("process", r"two workers ended; the second .*SIGKILL.*at line 14 of \S+001.jsonl.gz"),
    ],
)
def test_a_worker_that_is_always_killed_gives_one_error(make, lines, stage, message):
    given = stream(lines, **SMALL, **{stage: getattr(faulty.Dies(33), stage)})
    with pytest.raises(DecodeError, match=message) as caught:
        list(make(given, id_of, num_workers=1, on_error="skip"))
    assert caught.value.url.endswith("001.jsonl.gz")


def test_a_chunk_that_always_crashes_process_can_be_passed_over(make, lines):
    given = stream(lines, faulty.Dies(33, how=signal.SIGSEGV).process, **SMALL)
    dataset = make(given, id_of, num_workers=1, on_error="skip")
    assert flat(dataset) == [*range(30), *range(36, 60)] and len(dataset.errors) == 1


@pytest.mark.parametrize("ending", ["parquet", "jsonl.gz"])
def test_a_rewritten_shard_is_an_error_and_never_stale(make, s3, tmp_path, ending):
    url = s3.put(f"a.{ending}", shard_of(ending, range(8)))
    dataset = make(stream(url), id_of, num_workers=0, on_error="skip", cache_dir=tmp_path)
    assert flat(dataset) == flat(dataset) == list(range(8))
    s3.put(f"a.{ending}", shard_of(ending, range(1, 9)))
    for _ in range(2):
        with pytest.raises(ReadError, match=rf"a\.{ending}.*changed"):
            next(iter(dataset))


@pytest.mark.parametrize("options", [{"num_workers": 0}, SHUFFLED | {"steps": 5}])
def test_a_rewritten_or_missing_file_is_never_stale(make, s3, options):
    urls = [s3.put(f"{n:02}.bin", contents(n, 64)) for n in range(30)]
    given = stream(asyncload.files("s3://data/"), faulty.numbers, chunk_bytes=500, lanes=2)
    dataset = make(given, None, on_error="skip", **options)
    for first in 100, 200:
        assert {n // 100 for n in flat(dataset)} == {first // 100 - 1}
        for n in range(30):
            s3.put(f"{n:02}.bin", contents(first + n, 64))
    for url in urls:
        (s3.root / url.removeprefix("s3://")).unlink()
    with pytest.raises(ReadError, match=r"s3://data/\d+\.bin"):
        next(iter(dataset))


def test_no_error_shows_a_signature(make, s3):
    s3.put("a.jsonl", lines_of(range(9)) + b"{oops\n")
    s3.put("b.jsonl.gz", b"not gzip")
    urls = [f"{s3.url}/data/{name}?sig=SECRET" for name in ("a.jsonl", "b.jsonl.gz")]
    given = stream(urls, faulty.Raises(3, ValueError(urls[0])), chunk_bytes=200)
    dataset = make(given, id_of, num_workers=0, on_error="skip")
    assert len(flat(dataset)) == 6 and len(dataset.errors) == 3
    (s3.root / "data" / "a.jsonl").unlink()
    with pytest.raises(ReadError) as caught:
        list(dataset)
    shown = [(error, vars(error)) for error in (*dataset.errors, caught.value)]
    assert "SECRET" not in repr([shown, given, dataset, dataset.state_dict()])


# Mistaken arguments


async def waits(records):
    yield


MISTAKES = [
    (lambda at, s: stream([s, s]), "asyncload.mix"),
    (lambda at, s: stream([{"a": 1}]), r"Source\(items\)"),
    (lambda at, s: stream(s), "one process function"),
    (lambda at, s: stream(at, pack), r"pack\(encode, 4096\)"),
    (lambda at, s: stream(at, ["text"]), "process must be a function of an iterator"),
    (lambda at, s: stream(at, lambda a, b: a), "missing a required argument: 'b'"),
    (lambda at, s: stream(at, waits), "not an async one"),
    (lambda at, s: stream(at, read=lambda: 1), "read must be a function of a binary file"),
    (lambda at, s: stream(at, read=pack(len, 8)), "pack cannot be read"),
    (lambda at, s: stream(at, chunk_bytes="2GB"), "at most 1 GB"),
    (lambda at, s: stream(at, lanes=0), "lanes must be at least 1"),
    (lambda at, s: stream(records(at), columns=["id"]), "their pattern"),
    (lambda at, s: list(s), r"AsyncDataset\(stream\)"),
    (lambda at, s: s + s, "asyncload.mix"),
    (lambda at, s: records(at) + s, "asyncload.mix"),
    (lambda at, s: asyncload.Source(s), "no length or index"),
    (lambda at, s: pack(8, len), "encode must be a function of one record"),
    (lambda at, s: pack(len, int(1e30)), "length must be at most"),
    (lambda at, s: pack(len, 8, pad=None), "pad must be an integer"),
    (lambda at, s: pack(len, 8, pad=2**63), "pad must be a token id"),
    (lambda at, s: Buckets(len), "needs batch_size"),
    (lambda at, s: Buckets([1, 2], max_total=9), "key must be a function of a sample"),
    (lambda at, s: mix(s), "a list of sources"),
    (lambda at, s: mix([s, s], s), "weights|no length"),
    (lambda at, s: mix([s, s], num_samples=9), "steps="),
    (lambda at, s: mix([stream(at, lanes=2), stream(at, lanes=4)]), "one number of lanes"),
    (lambda at, s: AsyncDataset([s, s]), "asyncload.mix"),
    (lambda at, s: AsyncDataset(s, pack(len, 8)), "pack cannot be decode"),
    (lambda at, s: AsyncDataset(s, steps=3), "needs shuffle=True"),
    (lambda at, s: AsyncDataset(s, steps=10**30, shuffle=True), "leave it out"),
    (lambda at, s: AsyncDataset(s, sampler=[0]), "asyncload.Buckets"),
    (lambda at, s: AsyncDataset(records(at), steps=3), "is for streams"),
]


def test_a_mistaken_argument_is_refused_at_once(lines):
    given = stream(lines)
    for mistake, fix in MISTAKES:
        with pytest.raises((TypeError, ValueError), match=fix):
            mistake(lines, given)
