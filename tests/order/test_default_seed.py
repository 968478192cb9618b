"""The seed of a dataset that was given none: alone, on several ranks, copied and resumed."""

import copy
import pickle

import pytest
import torch

import asyncload
from asyncload._order.schedule import Schedule
from tests.order.drive import Fingerprint, flat, make, new_process, saved, take


@pytest.fixture(autouse=True)
def own_generator():
    with torch.random.fork_rng(devices=[]):
        yield


def shard(rank=0, **options):
    usual = {"batch_size": 2, "shuffle": True, "rank": rank, "world_size": 2}
    return make(20, **usual | options)


def seed_of_a_pass(schedule, steps=None):
    take(schedule, steps)
    return saved(schedule)["seed"]


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_dataset_built_each_epoch_shuffles_afresh_and_reproducibly(paths, wrapped):
    def epoch():
        options = {"batch_size": 30, "shuffle": True, "num_workers": 0}
        source = (range(30),) if wrapped else (paths, len)
        with (asyncload.wrap if wrapped else asyncload.AsyncDataset)(*source, **options) as train:
            return flat([batch.tolist() for batch in train])

    runs = []
    for _ in range(2):
        torch.manual_seed(0)
        runs.append([epoch(), epoch()])
    assert runs[0] == runs[1] and runs[0][0] != runs[0][1]


def test_torchs_generator_moves_once_and_only_for_a_default_seed():
    before = torch.get_rng_state()
    take(make(9, shuffle=True, seed=3))
    assert torch.equal(before, torch.get_rng_state())
    with torch.device("meta"):  # as around the building of a large model
        schedule = make(9, shuffle=True)
    built = torch.get_rng_state()
    assert saved(schedule)["seed"] == seed_of_a_pass(schedule) == seed_of_a_pass(schedule)
    assert not torch.equal(before, built) and torch.equal(built, torch.get_rng_state())


def test_ranks_seeded_differently_agree_on_a_new_seed_for_each_dataset():
    for count in range(3):
        shards = []
        for rank in range(2):
            torch.manual_seed(rank)
            shards.append(shard(rank))
        for _ in range(2):
            assert sorted(flat([take(schedule) for schedule in shards])) == list(range(20))
            assert [saved(schedule)["seed"] for schedule in shards] == [count, count]


def test_datasets_built_together_count_as_they_run():
    schedules = [shard(), shard(seed=50), shard(batch_size=10), shard()]
    assert [seed_of_a_pass(schedule) for schedule in schedules] == [0, 50, 2, 3]
    assert seed_of_a_pass(schedules[0]) == 0


def test_what_one_rank_may_do_alone_is_not_counted():
    len(shard()), saved(shard())
    take(shard(), 1)
    take(shard(shard=False))
    take(shard(world_size=3))
    take(Schedule(lambda: 20, Fingerprint("validation"), rank=0, world_size=2))
    assert seed_of_a_pass(shard(), 2) == 0
    assert seed_of_a_pass(shard()) == 1


@pytest.mark.parametrize("size", [1, 3])
def test_a_rank_with_fewer_batches_keeps_count(size):
    for count in range(2):
        shards = [make(size, rank=rank, world_size=2, even_batches=False) for rank in range(2)]
        assert [seed_of_a_pass(schedule, len(schedule) or None) for schedule in shards] == [
            count
        ] * 2


def test_a_sampler_that_ranks_split_draws_afresh_in_each_dataset():
    def epoch(rank):
        sampler = torch.utils.data.RandomSampler(range(20))
        return flat(take(shard(rank, shuffle=False, sampler=sampler, shard="sampler")))

    first, second = epoch(0) + epoch(1), epoch(0) + epoch(1)
    assert sorted(first) == sorted(second) == list(range(20)) and first != second


@pytest.mark.parametrize("world_size", [1, 2])
def test_a_loaded_seed_wins_over_the_default(world_size):
    take(shard(world_size=world_size))
    stopped = shard(world_size=world_size)
    before, state = take(stopped, 2), saved(stopped)
    stopped.set_epoch(0)
    expected = take(stopped)[2:], take(stopped)
    new_process()
    resumed = shard(world_size=world_size)
    resumed.load_state_dict(state)
    assert len(before) == 2 and (take(resumed), take(resumed)) == expected


def test_datasets_built_after_a_resume_do_not_repeat_earlier_seeds():
    take(shard()), take(shard())
    take(stopped := shard(), 2)
    new_process()
    (resumed := shard()).load_state_dict(saved(stopped))
    assert [seed_of_a_pass(resumed), seed_of_a_pass(shard())] == [2, 3]


@pytest.mark.parametrize("world_size", [1, 2])
@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_has_the_originals_seed(duplicate, world_size):
    take(shard(world_size=world_size))
    schedule = shard(world_size=world_size)
    for _ in range(2):
        assert take(duplicate(schedule)) == take(schedule)


def test_a_pickle_keeps_its_seed_in_another_process():
    take(shard())
    take(schedule := shard())
    pickled, expected = pickle.dumps(schedule), take(schedule)
    new_process()
    assert take(pickle.loads(pickled)) == expected


def test_a_dataset_that_ran_on_the_driver_takes_the_ranks_seed(monkeypatch):
    take(schedule := make(20, shuffle=True))
    sent = pickle.loads(pickle.dumps(schedule))
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "1")
    assert saved(sent)["seed"] == seed_of_a_pass(sent) == 0


def test_a_copy_has_a_cursor_of_its_own(paths):
    with asyncload.AsyncDataset(paths, len, batch_size=4, shuffle=True, num_workers=0) as train:
        batches = iter(train)
        next(batches), next(batches)
        with copy.copy(train) as twin:
            assert len(list(twin)) == len(train)
        next(batches)
        assert (train.state_dict()["epoch"], train.state_dict()["cursor"]) == (0, 12)
