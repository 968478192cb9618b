import os
import threading

import numpy as np
import pytest

from asyncload import AsyncloadError, DecodeError, File, ReadError, Source
from tests.loader.work import contents, eventually, ids, number, ready, upload


def failing_on(*bad):
    def decode(data):
        if number(data) in bad:
            raise ValueError(f"bad sample {number(data)}")
        return number(data)

    return decode


def test_a_missing_file_fails_at_its_batch_and_the_dataset_recovers(make, s3):
    urls = upload(s3, 12)
    os.remove(s3.root / "data/00009.bin")
    dataset = make(urls)
    batches = iter(dataset)
    assert ids([next(batches), next(batches)]) == [[0, 1, 2, 3], [4, 5, 6, 7]]
    with pytest.raises(ReadError, match=r"s3://data/00009\.bin") as caught:
        next(batches)
    assert (caught.value.index, caught.value.url) == (9, urls[9])
    with pytest.raises(RuntimeError, match="no longer valid"):
        next(batches)
    s3.put("00009.bin", contents(9))
    assert ids(dataset)[2] == [8, 9, 10, 11]


@pytest.mark.minio
def test_a_refused_credential_raises_whatever_on_error_says(make, minio):
    minio.client.put_object(Bucket=minio.bucket, Key="a", Body=b"data")
    options = minio.storage_options | {"secret": "not-the-secret"}
    dataset = make([f"s3://{minio.bucket}/a"], storage_options=options, on_error="skip")
    with pytest.raises(ReadError, match=f"s3://{minio.bucket}/a") as caught:
        list(dataset)
    assert "403" in str(caught.value) and "not-the-secret" not in str(caught.value)


def test_an_outage_raises_whatever_on_error_says(make, s3):
    urls = upload(s3, 4)
    s3.set(reset_rate=1)
    with pytest.raises(ReadError, match="s3://data/0000"):
        list(make(urls, on_error="replace", timeout=1))


@pytest.mark.parametrize("workers", [0, 1])
def test_an_exception_comes_with_the_url_and_the_traceback(make, paths, workers):
    with pytest.raises(DecodeError, match="ValueError: bad sample 6") as caught:
        list(make(paths, failing_on(6), num_workers=workers))
    assert (caught.value.index, caught.value.url) == (6, paths[6])
    assert paths[6] in str(caught.value) and ", in decode" in str(caught.value)


def test_exceptions_of_any_kind_and_results_that_cannot_be_pickled(make, paths):
    class Awkward(Exception):
        def __init__(self, a, b):
            self.lock = threading.Lock()

        def __str__(self):
            raise TypeError

    def decode(data):
        errors = [StopIteration(), SystemExit(3), KeyboardInterrupt(), Awkward(1, 2)]
        if number(data) < 4:
            raise errors[number(data)]
        return threading.Lock() if number(data) == 4 else number(data)

    dataset = make(paths, decode, batch_size=8, on_error="skip")
    assert ids(dataset)[0] == [5, 6, 7]
    kinds = ["StopIteration", "SystemExit", "KeyboardInterrupt", "Awkward", "cannot pickle"]
    for kind, error in zip(kinds, dataset.errors, strict=True):
        assert kind in str(error) and "Traceback" in str(error)


def test_each_stage_is_named(make, paths):
    for stage, options in {
        "transform": {"transform": lambda n: 1 / 0},
        "collate_fn": {"collate_fn": lambda samples: 1 / 0},
        "pickling the batch": {"collate_fn": lambda samples: threading.Lock()},
        "worker_init_fn": {"worker_init_fn": lambda worker: 1 / 0},
    }.items():
        with pytest.raises(AsyncloadError, match=f"(?s)^{stage} failed.*Traceback"):
            list(make(paths, **options))
    with pytest.raises(DecodeError, match="the source failed on item"):
        list(make(Source(paths).map(lambda item: 1 / 0)))
    with pytest.raises(DecodeError, match="File"):
        list(make(Source(paths).map(lambda item: ("no", "file"))))


def test_code_that_cannot_travel_says_so(make, paths):
    class Unloadable:
        def __reduce__(self):
            return __import__, ("no_such_module",)

    lock, unloadable = threading.Lock(), Unloadable()
    with pytest.raises(TypeError, match=r"lock.*worker_init_fn"):
        list(make(paths, lambda data: lock))
    with pytest.raises(AsyncloadError, match="No module named 'no_such_module'"):
        list(make(paths, lambda data: unloadable))


@pytest.mark.parametrize("sampler", [None, list(range(16))])
@pytest.mark.parametrize(
    ("on_error", "expected"),
    [
        ("replace", [[0, 2, 2, 0], [9, 9, 9, 9], [9, 9, 10, 11], [0, 0, 0, 0]]),
        ("skip", [[0, 2], [9], [9, 10, 11], [0]]),
    ],
)
def test_bad_samples_never_change_the_step_count(make, paths, on_error, expected, sampler):
    os.remove(paths[5])
    decode = failing_on(1, 3, 4, 6, 7, 8, 12, 13, 14, 15)
    dataset = make(paths[:16], decode, on_error=on_error, sampler=sampler)
    assert ids(dataset) == expected
    assert [error.index for error in dataset.errors] == [1, 3, 4, 5, 6, 7, 8, 12, 13, 14, 15]
    assert type(dataset.errors[3]) is ReadError


def test_a_substitute_far_ahead_in_a_sampler(make, paths):
    dataset = make(paths, failing_on(*range(30)), on_error="skip", batch_size=1, sampler=range(40))
    assert ids(dataset) == [[max(n, 30)] for n in range(40)]


def test_a_whole_bad_batch_on_one_rank(make, paths):
    options = {"on_error": "skip", "world_size": 2}
    steps = [ids(make(paths, failing_on(4, 5, 6, 7), rank=rank, **options)) for rank in (0, 1)]
    assert len(steps[0]) == len(steps[1]) == 5
    assert steps[1][0] == [12]


def test_max_errors_counts_within_an_epoch(make, paths):
    dataset = make(paths, failing_on(0, 10), on_error="replace", max_errors=2)
    assert len(ids(dataset)) == len(ids(dataset)) == 10
    with pytest.raises(DecodeError, match=r"max_errors=2.*bad sample 20"):
        list(make(paths, failing_on(0, 10, 20), on_error="replace", max_errors=2))
    with pytest.raises(DecodeError, match="no good sample"):
        list(make(paths, failing_on(*range(40)), on_error="replace"))


def test_no_presigned_query_is_shown_or_stored(make, s3, tmp_path, caplog):
    upload(s3, 2)
    urls = [f"{s3.url}/data/0000{n}.bin?X-Amz-Signature=TOPSECRET" for n in range(3)]

    def decode(item):
        assert number(item[0]) == 0, f"could not use {item[1]}"
        return np.zeros(1)

    dataset = make([(File(u), u) for u in urls], decode, on_error="skip", cache_dir=tmp_path / "c")
    assert len(list(dataset)) == 1
    dataset.save_trace(tmp_path / "trace.json")
    said = [dataset.stats(), repr(dataset.stats()), dataset.state_dict(), caplog.text]
    said += [(str(error), error.url) for error in dataset.errors]
    dataset.close()
    assert len(dataset.errors) == 2 and "TOPSECRET" not in repr(said)
    assert not any(b"TOPSECRET" in f.read_bytes() for f in tmp_path.rglob("*") if f.is_file())


def test_a_failure_that_was_read_ahead_is_not_raised_once_mended(make, paths):
    os.rename(paths[0], paths[0] + ".away")
    dataset = make(paths)
    dataset.prefetch()
    eventually(lambda: ready(dataset))
    os.rename(paths[0] + ".away", paths[0])
    assert ids(dataset)[0] == [0, 1, 2, 3]


def test_a_substitute_from_a_sampler_is_the_same_after_a_refresh(make, paths):
    dataset = make(paths, failing_on(39), on_error="skip", batch_size=1, sampler=range(40))
    for step, batch in enumerate(dataset):
        assert batch.tolist() == [step % 39]
        if step == 20:
            dataset.refresh()


@pytest.mark.parametrize("sampler", [None, list(range(16))])
def test_uneven_batches_leave_out_a_bad_batch_and_repeat_nothing(make, paths, sampler):
    options = {"on_error": "skip", "even_batches": False, "sampler": sampler}
    dataset = make(paths[:16], failing_on(1, 4, 5, 6, 7, 12, 13, 14, 15), **options)
    batches = iter(dataset)
    assert ids([next(batches), next(batches)]) == [[0, 2, 3], [8, 9, 10, 11]]
    state = dataset.state_dict()
    assert (ids(batches), len(dataset), len(dataset.errors)) == ([], 4, 9)
    assert dataset.state_dict()["finished"] and dataset.stats().batches == 2
    dataset.load_state_dict(state)
    assert ids(dataset) == []


def test_max_errors_may_be_unlimited(make, paths):
    options = {"on_error": "replace", "max_errors": None, "batch_size": 100}
    dataset = make(paths * 5, failing_on(*range(39)), **options)
    assert ids(dataset) == [[39] * 100] * 2 and len(dataset.errors) == 195


@pytest.mark.parametrize("fileless", [0, 5])
@pytest.mark.parametrize("cached", [False, True])
def test_an_item_with_no_file_may_come_first_in_an_epoch(make, paths, tmp_path, cached, fileless):
    items = [{"images": [File(path)], "n": n} for n, path in enumerate(paths[:8])]
    source = Source(items).map(lambda item: {"n": fileless} if item["n"] == fileless else item)
    options = {"cache_dir": tmp_path / "cache", "cache_decoded": "v1"} if cached else {}
    dataset = make(source, lambda item: item["n"], batch_size=8, shuffle=True, seed=0, **options)
    epochs = [ids(dataset)[0] for _ in range(32)]
    assert all(sorted(epoch) == list(range(8)) for epoch in epochs)
    assert fileless in [epoch[0] for epoch in epochs]


def test_the_default_collate_names_the_part_that_it_cannot_collate(make, paths):
    def decode(data):
        return 0, {"meta": {"width": None if number(data) == 2 else 640}}

    with pytest.raises(DecodeError, match=r"sample\[1\]\['meta'\]\['width'\].*NoneType and int"):
        list(make(paths, decode))
    with pytest.raises(DecodeError, match=r"only some samples have sample\['[ab]'\]"):
        list(make(paths, lambda data: {"b" if number(data) else "a": 1}))
