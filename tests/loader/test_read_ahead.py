import itertools

import pytest

from tests.loader.work import (
    augmented,
    bits,
    dealer,
    eventually,
    fork_server,
    ids,
    io_process,
    ready,
    settled,
    upload,
)


def test_prefetch_and_a_finished_pass_ready_the_next_and_then_nothing_runs(make, s3):
    dataset = make(upload(s3, 20))
    dataset.prefetch()
    for passes in (1, 2):
        eventually(lambda: ready(dataset) == 5)
        assert s3.stats()["get"] - dataset.stats().hedges == 20 * passes
        assert len(ids(dataset)) == 5
    eventually(lambda: ready(dataset) == 5)
    helpers = [io_process(dataset), fork_server(dataset), *fork_server(dataset).children()]
    wakings = settled(lambda: [p.num_ctx_switches() for p in helpers], 1.5)
    assert wakings == [p.num_ctx_switches() for p in helpers]


def test_the_guess_follows_a_repeated_epoch_number(make, paths):
    dataset = make(paths, augmented, shuffle=True)
    passes = []
    for _ in range(3):
        dataset.sampler.set_epoch(7)
        passes.append(bits(dataset))
    guessed = dealer(dataset).runs[0]
    dataset.sampler.set_epoch(7)
    batches = iter(dataset)
    assert bits([next(batches)]) == passes[0][:1] == passes[2][:1]
    assert dataset._epochs._current is guessed


def test_a_wrong_guess_is_never_delivered(make, paths):
    expected = make(paths, augmented, shuffle=True, seed=3)
    expected.set_epoch(9)
    dataset = make(paths, augmented, shuffle=True, seed=3)
    first = bits(dataset)
    eventually(lambda: ready(dataset) == 10)
    dataset.set_epoch(9)
    assert bits(dataset) == bits(expected) != first


def test_iter_changes_nothing_and_a_newer_iterator_supersedes(make, paths):
    dataset = make(paths, shuffle=True, seed=1)
    iter(dataset)
    assert dealer(dataset) is None
    peek = iter(dataset)
    first = next(peek).tolist()
    assert ids(dataset)[0] == first
    with pytest.raises(RuntimeError, match="newer iterator"):
        next(peek)


def test_breaking_out_and_closing_leave_it_usable(make, paths):
    dataset = make(paths)
    for _ in range(3):
        assert ids(itertools.islice(dataset, 2)) == [[0, 1, 2, 3], [4, 5, 6, 7]]
    dataset.close()
    dataset.close()
    assert len(ids(dataset)) == 10
    assert dataset.stats().samples == 64


def test_an_endless_sampler(make, paths):
    dataset = make(paths, sampler=itertools.cycle(range(7)), batch_size=3)
    flat = [n for batch in ids(itertools.islice(dataset, 200)) for n in batch]
    assert flat == [n % 7 for n in range(600)]


def test_a_read_that_hangs_is_raced(make, s3):
    urls = upload(s3, 600)
    s3.set(hang_rate=0.01)
    dataset = make(urls, batch_size=50, sampler=range(600))
    assert [n for batch in ids(dataset) for n in batch] == list(range(600))
    assert dataset.stats().hedges >= s3.stats()["hang"] - dataset.stats().retries > 0
