import itertools
import random

import numpy as np
import pytest
import torch
from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler, SequentialSampler

from asyncload import AsyncloadError
from tests.order.drive import draws, flat, make, saved, take


class Seeded:
    def __init__(self, seed=0):
        self.seed, self.told, self.runs = seed, [], 0

    def set_epoch(self, epoch):
        self.told.append(epoch)

    def __len__(self):
        return 10

    def __iter__(self):
        self.runs += 1
        return iter(random.Random(self.seed * 1000 + self.told[-1]).sample(range(10), 10))


def distributed(rank=1, **options):
    return DistributedSampler(range(11), num_replicas=2, rank=rank, **options)


def test_a_sampler_runs_once_an_epoch_and_is_told_which():
    sampler = Seeded()
    schedule = make(10, sampler=sampler, batch_size=4)
    assert (len(schedule), schedule.guess(), sampler.runs) == (3, None, 0)
    assert [len(batch) for batch in take(schedule)] == [4, 4, 2]
    take(schedule)
    assert (sampler.told, sampler.runs) == ([0, 1], 2)


def test_a_sampler_is_not_sharded_again_but_ranks_draw_their_own_positions():
    ranks = [make(9, sampler=[5, 3, 1], batch_size=2, rank=r, world_size=2) for r in range(2)]
    assert list(draws(ranks[0])) == [([0, 2], [5, 3]), ([4], [1])]
    assert list(draws(ranks[1])) == [([1, 3], [5, 3]), ([5], [1])]


@pytest.mark.parametrize("steps", [2, 3, 4])
@pytest.mark.parametrize(
    "options",
    [
        lambda: {"sampler": Seeded(), "batch_size": 3},
        lambda: {"sampler": Seeded(), "batch_size": 2, "drop_last": True},
        lambda: {"batch_sampler": BatchSampler(Seeded(), 3, False)},
        lambda: {"sampler": distributed(), "batch_size": 1},
        lambda: {"batch_sampler": BatchSampler(SequentialSampler(range(11)), 3, False)},
    ],
)
def test_resume_replays_the_sampler(options, steps):
    whole, broken, resumed, skipped = (make(11, seed=0, **options()) for _ in range(4))
    expected = [list(draws(whole)) for _ in range(3)]
    take(broken), take(broken, steps)
    resumed.load_state_dict(saved(broken))
    skipped.set_epoch(1, start_batch=steps)
    assert list(draws(resumed)) == (expected[1][steps:] or expected[2])
    assert list(draws(skipped)) == expected[1][steps:]


def test_the_state_ignores_what_was_drawn_ahead():
    eager, lazy = (make(10, sampler=Seeded(), batch_size=4, seed=0) for _ in range(2))
    ahead, steady = eager.begin(), lazy.begin()
    while ahead.draw():
        pass
    for _ in range(3):
        steady.draw()
        ahead.advance(), steady.advance()
        assert saved(eager) == saved(lazy)
    assert saved(lazy)["finished"]


def test_an_endless_sampler_resumes_at_another_batch_size():
    before = make(5, sampler=itertools.cycle(range(5)), batch_size=3)
    after = make(5, sampler=itertools.cycle(range(5)), batch_size=2)
    take(before, 4)
    after.load_state_dict(saved(before))
    assert take(after, 2) == [[2, 3], [4, 0]]
    with pytest.raises(TypeError, match="no len"):
        len(after)


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"sampler": Seeded(1)}, "indices that differ"),
        ({"sampler": Seeded(), "rank": 0, "world_size": 2}, "world size"),
    ],
)
def test_a_replay_that_differs_raises(options, text):
    before, after = make(10, sampler=Seeded()), make(10, **options)
    take(before, 3)
    after.load_state_dict(saved(before))
    with pytest.raises(AsyncloadError, match=text):
        after.begin()


def test_a_finished_epoch_needs_no_replay():
    def build(seed):
        sampler = RandomSampler(range(9), generator=torch.Generator().manual_seed(seed))
        return make(9, sampler=sampler, batch_size=3)

    before, after = build(0), build(1)
    take(before, 3)
    after.load_state_dict(saved(before))
    assert sorted(flat(take(after))) == list(range(9))


def test_a_distributed_sampler_is_read_ahead_on_a_copy():
    sampler, twin = distributed(), distributed()
    schedule = make(11, sampler=sampler, batch_size=4)
    for epoch in range(3):
        twin.set_epoch(epoch)
        assert schedule.guess().batch(0)[1] == list(twin)[:4]
        assert sampler.epoch == max(0, epoch - 1)
        assert flat(take(schedule)) == list(twin)


def test_distributed_samplers_share_one_state_and_refuse_another_recipe():
    ranks = [make(11, sampler=distributed(r), batch_size=2, seed=0) for r in range(2)]
    for rank in ranks:
        take(rank, 2)
    assert saved(ranks[0]) == saved(ranks[1])
    with pytest.raises(ValueError, match="seed=5"):
        make(11, sampler=distributed(seed=5)).load_state_dict(saved(ranks[0]))


@pytest.mark.parametrize("through_dataset", [True, False])
def test_set_epoch_on_the_sampler_is_obeyed(through_dataset):
    sampler, twin = distributed(), distributed()
    schedule = make(11, sampler=sampler)
    assert isinstance(schedule.sampler, DistributedSampler)
    assert schedule.sampler == sampler
    for epoch in (4, 5, 5, 2):
        (schedule.sampler if through_dataset else sampler).set_epoch(epoch)
        twin.set_epoch(epoch)
        assert flat(take(schedule)) == list(twin)


def test_without_a_sampler_the_stand_in_lists_the_coming_pass():
    schedule = make(9, batch_size=2, shuffle=True, rank=0, world_size=2)
    schedule.sampler.set_epoch(3)
    assert (schedule.batch_sampler, len(schedule.sampler)) == (None, 5)
    assert list(schedule.sampler) == flat(take(schedule))


def test_indices_become_plain_integers():
    batches = take(make(5, batch_sampler=[np.array([1, 2]), torch.tensor([3]), (np.int8(4),)]))
    assert batches == [[1, 2], [3], [4]]
    assert {type(index) for index in flat(batches)} == {int}


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"sampler": [0, 5]}, "index 5, but the source has 5"),
        ({"sampler": [-1]}, "index -1"),
        ({"sampler": [1.0]}, "must be integers"),
        ({"sampler": [[0, 1]]}, "goes in batch_sampler"),
        ({"batch_sampler": [[0], []]}, "empty batch at step 1"),
        ({"batch_sampler": [0]}, "not a list of indices"),
        ({"sampler": distributed()}, "built over 11 items"),
    ],
)
def test_bad_indices_are_named(options, text):
    with pytest.raises(AsyncloadError, match=text):
        take(make(5, **options))


def test_a_wrong_length_is_a_warning(caplog):
    class Boastful(list):
        def __len__(self):
            return 3

    assert take(make(5, batch_sampler=Boastful([[0], [1]]))) == [[0], [1]]
    assert "len() is 3 but it yielded 2" in caplog.text


def test_a_used_up_iterator_is_a_warning(caplog):
    schedule = make(5, sampler=iter([1, 2]))
    assert (take(schedule), take(schedule)) == ([[1], [2]], [])
    assert "Epoch 1 is empty" in caplog.text
