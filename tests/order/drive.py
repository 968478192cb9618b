"""Runs schedules as a dataset would, without reading anything."""

import functools
import itertools
import json
import pickle

from asyncload._order import ranks
from asyncload._order.schedule import Schedule


class Fingerprint:
    def __init__(self, text="source"):
        self.text = text

    def __call__(self, count):
        return self.text


def new_process():
    """Forget the datasets that have run, which decide a sharded one's default seed."""
    ranks._counts.clear()


def make(size, **options):
    schedule = Schedule(functools.partial(int, size), Fingerprint(), **options)
    schedule.order.recount()
    return schedule


def make_ranks(size, world, **options):
    return [make(size, rank=rank, world_size=world, **options) for rank in range(world)]


def draws(schedule):
    """Yields (positions, indices). The plan is pickled, as on its way to the I/O process."""
    begun = schedule.begin()
    if begun.plan is None:
        batches = iter(begun.draw, None)
    else:
        plan = pickle.loads(pickle.dumps(begun.plan))
        plan.bind(schedule.shared)
        batches = map(plan.batch, range(plan.first, plan.stop))
    for draw in batches:
        begun.advance()
        yield draw
    begun.finish()


def take(schedule, limit=None):
    return [indices for _, indices in itertools.islice(draws(schedule), limit)]


def flat(nest):
    return [leaf for x in nest for leaf in (flat(x) if isinstance(x, list) else [x])]


def saved(schedule):
    return json.loads(json.dumps(schedule.state_dict()))
