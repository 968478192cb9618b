"""The automatic settings, on a simulated machine with a fake clock."""

import dataclasses
import itertools
import math
import random

import pytest

from asyncload._ipc.protocol import Costs, Share, Usage
from asyncload._loader.dealer import Growth
from asyncload._pipeline.sizing import (
    Budget,
    Period,
    Sizing,
    Tuning,
    cores_for_workers,
    tune,
    workers_when_blocked,
)

MEMORY_A_CORE = 8 * 10**9
MOST_PIPELINES = 16


@dataclasses.dataclass
class Machine:
    """The rate is that of the slowest stage, and each measurement is out by up to `noise`."""

    cpus: int
    latency: float
    size: int
    decode: float
    blocked: float = 0.0
    demand: float = math.inf
    noise: float = 0.0

    def __post_init__(self):
        self.cores, self.memory = cores_for_workers(self.cpus), self.cpus * MEMORY_A_CORE
        self.io, self.trip = 130e-6 + self.size * 1e-9, self.latency + 1e-4 + self.size / 80e6
        self.batch = max(1, min(64, 200_000_000 // self.size))
        self.most = max(1, min(MOST_PIPELINES, self.cpus * 3 // 4))
        self.growth = Growth(self.most, self.cores, self.memory // 8)
        self.sizings, self.budgets, self.now, self.chance = [], [], 0.0, random.Random(0)
        self.add(1)

    def add(self, count):
        for _ in range(count):
            self.sizings.append(Sizing(None, self.cpus))
            self.budgets.append(Budget(None, self.memory))
            self.budgets[-1].saw_raw(self.size)
        for number, part in itertools.chain(enumerate(self.sizings), enumerate(self.budgets)):
            part.set_share(Share(number, len(self.sizings), self.growth.workers))
        for budget in self.budgets:
            budget.expect(self.batch)

    @property
    def settings(self):
        workers, reads = (sum(getattr(s, n) for s in self.sizings) for n in ("wanted", "reads"))
        return Tuning(len(self.sizings), workers, reads, sum(b.samples_in() for b in self.budgets))

    def rate(self, pipelines, workers, reads, ahead):
        stages = pipelines / self.io, workers / (self.decode + self.blocked)
        flowing = min(reads, ahead) / self.trip
        return min(*stages, flowing, self.cores / (self.io + self.decode), self.demand)

    @property
    def best(self):
        workers = workers_when_blocked(self.cores, self.decode / (self.decode + self.blocked))
        return self.rate(self.most, workers, math.inf, self.memory / 8 / self.size)

    def correct(self):
        """One period, in which each pipeline measures and corrects itself, and then the dealer."""
        rate, count, usages = self.rate(*self.settings), len(self.sizings), []
        self.now += (seconds := max(1.0, 200 * count / rate))
        samples, step = round(rate * seconds / count), max(1e-6, self.batch / self.demand)
        for sizing, budget in zip(self.sizings, self.budgets, strict=True):
            io, decode = (
                samples * s * (1 + self.noise * self.chance.uniform(-1, 1))
                for s in (self.io, self.decode)
            )
            sizing.record(
                self.now, decode + samples * self.blocked, samples * self.blocked, samples
            )
            sizing.trainer_waited, sizing.step_seconds = rate < self.demand, step
            sizing.correct(Period(io, 0.0, samples, samples), self.trip, budget)
            budget.fit(self.batch, 3 * sizing.wanted)
            usages.append(Usage(io / seconds, decode / seconds, sizing.costs, 0))
        if rate < self.demand:
            self.add(self.growth.to_add(usages, step))


@pytest.mark.parametrize("cpus", [2, 4, 8, 16, 32, 128])
@pytest.mark.parametrize("latency", [0, 0.005, 0.03, 0.3])
def test_three_corrections_give_nine_tenths_of_the_best_rate_and_then_it_stays(cpus, latency):
    sizes, decodes = [10**3, 10**5, 10**6, 10**8], [5e-5, 2e-3, 0.1]
    for size, decode, noise in itertools.product(sizes, decodes, [0, 0.05]):
        machine, later = Machine(cpus, latency, size, decode, noise=noise), []
        for _ in range(3):
            machine.correct()
        for _ in range(20):
            assert machine.rate(*machine.settings) >= 0.9 * machine.best, machine
            later.append(machine.settings)
            machine.correct()
        # Noise may tip a setting that is on the edge, but never to and fro.
        assert len(set(later)) == 1 or noise, machine
        assert len(set(later)) == len([*itertools.groupby(later)]), machine
        assert sum(budget.limit for budget in machine.budgets) <= machine.memory // 8


@pytest.mark.parametrize(("demand", "pipelines"), [(100, 1), (3000, 1), (12_000, 5)])
def test_a_slow_consumer_gets_only_what_keeps_ahead_of_it(demand, pipelines):
    machine = Machine(64, 0.03, 16_000, 1e-4, demand=demand)
    for _ in range(6):
        machine.correct()
    assert machine.rate(*machine.settings) == demand
    assert machine.settings.pipelines <= pipelines
    assert machine.settings.workers <= 4 + pipelines
    assert machine.settings.reads <= max(64, 4 * demand * machine.trip)


@pytest.mark.parametrize(("blocked", "workers"), [(0, 15), (0.18, 32)])
def test_workers_fill_the_cores_or_more_if_they_are_blocked(blocked, workers):
    machine = Machine(16, 0.03, 16_000, 0.02, blocked)
    machine.correct()
    assert machine.settings[:2] == (1, workers)


@pytest.mark.parametrize("corrections_before", [0, 3])
def test_a_new_pipeline_has_its_part_of_the_workers_before_it_has_measured(corrections_before):
    machine = Machine(16, 0.03, 16_000, 2e-3)
    for _ in range(corrections_before):
        machine.correct()
    machine.io, before = 6e-4, len(machine.sizings)
    machine.correct()
    workers = [sizing.wanted for sizing in machine.sizings]
    assert len(workers) > before
    assert sum(workers) >= 0.8 * machine.cores
    assert max(workers) - min(workers) <= 1


def test_a_rank_keeps_to_its_part_of_the_cores():
    costs = Costs(io=1e-4, decode=3e-4, blocked=0, reads=1, latency=0.03, size=1e4, batch=64)
    assert [tune(costs, cores, range(1, 17))[:2] for cores in (4, 16)] == [(2, 4), (5, 16)]


def test_handshakes_are_not_taken_for_the_cost_of_reading():
    sizing, budget = Sizing(None, 16), Budget(None, 10**10)
    sizing.record(1.0, 0.2, 0.0, 100)
    sizing.correct(Period(io=0.3, handshakes=0.25, samples=0, reads=0), 0.03, budget)
    sizing.correct(Period(io=0.3, handshakes=0.28, samples=100, reads=100), 0.03, budget)
    assert sizing.costs.io == pytest.approx(2e-4)


@pytest.mark.parametrize(
    ("count", "io", "workers", "decode", "added"),
    [
        (1, 1.0, 0.3, 3e-5, 11),
        (4, 1.0, 0.3, 1e-4, 5),
        (2, 0.5, 0.3, 3e-5, 0),  # it is the storage that is slow
        (1, 1.0, 14, 1.4e-3, 0),  # the cores are full
        (1, 1.0, 9, 9e-4, 1),
    ],
)
def test_how_many_pipelines_are_added(count, io, workers, decode, added):
    usage = Usage(io, workers, Costs(1e-4, decode, 0, 1, 0.03, 1e4, 64), 4)
    assert Growth(12, 15, 1e9).to_add([usage] * count, 1e-6) == added
    assert Growth(12, 15, 1.4 * count * 64e4).to_add([usage] * count, 1e-6) <= count // 2
