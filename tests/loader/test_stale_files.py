"""Nothing that was read or cached before a pass is used until it has been checked in that pass."""

import pytest

import asyncload
from tests.loader.test_actors import Threads
from tests.loader.work import eventually, io_process, ready, settled

PATTERN = "s3://data/train/"


def upload(s3, count, name="train/{:05}.bin"):
    return [s3.put(name.format(n), b"old %d" % n) for n in range(count)]


def rewrite(s3, urls, numbers):
    """Returns what a pass should now give."""
    for n in numbers:
        s3.put(urls[n].removeprefix("s3://data/"), b"new %d" % n)
    return [b"%s %d" % (b"new" if n in numbers else b"old", n) for n in range(len(urls))]


def epoch(dataset):
    return [sample for batch in dataset for sample in batch]


def requests(s3):
    return sum(s3.stats()[kind] for kind in ("get", "head", "list"))


class Repeated:
    """A sampler whose next pass cannot be guessed."""

    def __init__(self, count):
        self.count = count

    def __iter__(self):
        return iter(range(self.count))


@pytest.fixture
def load(make):
    def build(source=PATTERN, decode=bytes, **options):
        defaults = {"batch_size": 10, "collate_fn": list, "num_workers": 1, "io_processes": 1}
        return make(source, decode, **defaults | options)

    return build


@pytest.fixture(params=["cache", "no cache"])
def cache(request, tmp_path):
    return {"cache_dir": tmp_path / "cache"} if request.param == "cache" else {}


def test_25_of_5000_rewritten_files_are_seen(load, s3, cache):
    urls = upload(s3, 5000)
    dataset = load(batch_size=50, **cache)
    assert epoch(dataset) == rewrite(s3, urls, ())
    eventually(lambda: ready(dataset) >= 20)
    expected = rewrite(s3, urls, range(3, 5000, 200))
    s3.reset()
    assert epoch(dataset) == expected
    if cache:
        assert s3.stats()["bytes"] <= 50 * len(b"new 4803")  # a late read is raced by a second
        assert requests(s3) < 5000 / 20


@pytest.mark.parametrize("kind", ["decoded", "mapped", "lazy", "ranges", "pipelines", "actors"])
def test_a_rewritten_file_is_seen_however_it_was_read_ahead(load, s3, tmp_path, kind):
    urls = upload(s3, 40)
    files = asyncload.files(PATTERN)
    ranges = [(asyncload.File(url, 0, 2), asyncload.File(url, 2)) for url in urls]
    options = {
        "decoded": {"cache_dir": tmp_path / "cache", "cache_decoded": "v1"},
        "mapped": {"source": files.map(lambda file: file), "num_workers": 0},
        "lazy": {"source": files.lazy(), "decode": lambda file: file.read()},
        "ranges": {"source": ranges, "decode": b"".join, "cache_dir": tmp_path / "cache"},
        "pipelines": {"io_processes": 2, "num_workers": 2},
        "actors": {"decode_on": Threads(1, local=False), "io_processes": "auto"},
    }[kind]
    dataset = load(**options)
    assert epoch(dataset) == rewrite(s3, urls, ())
    eventually(lambda: kind == "mapped" or ready(dataset) == 4)
    expected = rewrite(s3, urls, [1, 39])
    assert epoch(dataset) == expected
    expected = rewrite(s3, urls, [1, 2, 39])  # in the middle of reading ahead
    assert epoch(dataset) == expected


@pytest.mark.parametrize("guessed", [True, False], ids=["read ahead", "kept"])
def test_records_of_a_shard_that_has_been_rewritten_are_not_served(load, s3, cache, guessed):
    s3.put("train/0.jsonl", b'{"label": "cat"}\n' * 20)
    options = {} if guessed else {"sampler": Repeated(20)}
    dataset = load(asyncload.records(PATTERN + "*.jsonl"), None, **options | cache)
    assert epoch(dataset) == [{"label": "cat"}] * 20
    settled(lambda: ready(dataset))
    s3.reset()
    assert epoch(dataset) == [{"label": "cat"}] * 20
    settled(lambda: ready(dataset))
    assert not cache or s3.stats()["bytes"] == 0
    s3.put("train/0.jsonl", b'{"label": "dog"}\n' * 20)
    with pytest.raises(asyncload.ReadError, match="build the source again"):
        next(iter(dataset))


def test_a_local_file_that_is_rewritten_after_prefetch_is_seen(load, tmp_path):
    (path := tmp_path / "label").write_bytes(b"cat")
    dataset = load([path])
    dataset.prefetch()
    eventually(lambda: ready(dataset))
    path.write_bytes(b"horse")
    assert epoch(dataset) == [b"horse"]


def test_files_that_came_or_went_between_passes_are_noticed(load, s3, cache):
    urls = upload(s3, 2)
    dataset = load([*urls, f"{PATTERN}late.bin"], batch_size=2, on_error="skip", **cache)
    dataset.prefetch()
    eventually(lambda: ready(dataset) == 2)
    s3.put("train/late.bin", b"late")
    (s3.root / "data/train/00000.bin").unlink()
    assert epoch(dataset) == [b"old 1", b"late"]


@pytest.mark.parametrize("how", ["new dataset", "subset", "its files", "refresh", "close"])
def test_a_kept_source_sees_files_that_were_uploaded_again(load, s3, tmp_path, how):
    s3.put("train/0.bin", b"old")
    source = asyncload.files(PATTERN)
    dataset = load(source, cache_dir=tmp_path / "cache")
    assert epoch(dataset) == [b"old"]
    s3.put("train/0.bin", b"corrected")
    if how == "refresh":
        dataset.refresh()
    else:
        dataset.close()
    if source := {"new dataset": source, "subset": source[:1], "its files": [*source]}.get(how):
        dataset = load(source, cache_dir=tmp_path / "cache", cache_validate="run")
    assert epoch(dataset) == [b"corrected"]


def test_a_restarted_pipeline_does_not_go_back_to_the_listing(load, s3, tmp_path):
    urls = upload(s3, 20)
    with load(cache_dir=tmp_path / "cache") as filler:
        epoch(filler)
    dataset = load(cache_dir=tmp_path / "cache")
    epoch(dataset)
    expected = rewrite(s3, urls, [5])
    io_process(dataset).kill()
    assert epoch(dataset) == expected


@pytest.mark.parametrize("validate", ["run", False])
def test_later_passes_make_no_request_if_told_not_to_check(load, s3, tmp_path, validate):
    urls = upload(s3, 20)
    with load(cache_dir=tmp_path / "cache") as filler:
        old = epoch(filler)
    new = rewrite(s3, urls, [5])
    dataset = load(urls, cache_dir=tmp_path / "cache", cache_validate=validate)
    assert epoch(dataset) == epoch(dataset) == (new if validate else old)
    settled(lambda: requests(s3))
    s3.reset()
    assert epoch(dataset) == (new if validate else old) and requests(s3) == 0


def test_the_report_says_when_checks_are_the_limit(load, s3):
    dataset = load(upload(s3, 10))
    s3.set(latency_ms=300)
    for _ in range(3):
        dataset.prefetch()
        eventually(lambda: ready(dataset))
        epoch(dataset)
    assert 'cache_validate="run"' in str(dataset.stats())


def test_a_second_pass_fetches_no_bytes_and_asks_singly_only_for_its_start(load, s3, tmp_path):
    upload(s3, 400)
    dataset = load(cache_dir=tmp_path / "cache", shuffle=True)
    first = epoch(dataset)
    eventually(lambda: ready(dataset) == 40)
    s3.reset()
    assert sorted(epoch(dataset)) == sorted(first)
    assert (s3.stats()["bytes"], s3.stats()["list"]) == (0, 1) and requests(s3) <= 35


def test_with_no_cache_a_short_read_ahead_is_checked_without_a_listing(load, s3):
    urls = upload(s3, 400)
    dataset = load(shuffle=True, prefetch_bytes=100_000)
    epoch(dataset)
    settled(lambda: requests(s3))
    new = rewrite(s3, urls, range(0, 400, 7))
    s3.reset()
    assert sorted(epoch(dataset)) == sorted(new)
    assert s3.stats()["head"] > 40 and s3.stats()["list"] == 0


def test_an_unknown_way_to_validate_is_refused(load, paths):
    with pytest.raises(ValueError, match='True, "run" or False'):
        load(paths, cache_validate="epoch")
