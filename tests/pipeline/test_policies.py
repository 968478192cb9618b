"""The scheduler's policies, on a fake clock."""

import heapq
import os
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from asyncload import _machine
from asyncload._ipc import arena
from asyncload._ipc.protocol import Share
from asyncload._pipeline.fetcher import Concurrency, Hedging
from asyncload._pipeline.sizing import Budget
from asyncload._pipeline.tasks import parked_task_size, replace_bad, samples_to_park, task_sizes
from asyncload._storage.base import Counters


def drive(policy, latency, size, link, reads, refuses_above=10**9, start=0.0, shaking=0.0):
    """Keep the policy's limit of reads in flight on a shared link. Returns the late rate."""
    chance, flight, now, free_at, ends = random.Random(0), [], start, start, []
    handshakes, throttled = 0.0, policy._before.throttled
    policy.expect(size)
    policy.want(2048)  # as for a loader that is never short of CPU
    while len(ends) < reads:
        while len(flight) < policy.limit:
            throttled += len(flight) >= refuses_above
            free_at = max(free_at, now) + size / link
            heapq.heappush(
                flight, (max(now + latency * chance.lognormvariate(0, 0.25), free_at), now)
            )
        now, began = heapq.heappop(flight)
        handshakes += shaking * (now - (ends[-1] if ends else start))
        policy.record(now, now - began, size, Counters(0, 0, throttled, handshakes))
        ends.append(now)
    return reads / 2 / (ends[-1] - ends[reads // 2]) * size


@pytest.mark.parametrize("latency", [0.002, 0.03, 0.15])
@pytest.mark.parametrize(("size", "link"), [(16e3, 160e6), (1e6, 1e9), (11e6, 400e6), (11e6, 10e9)])
def test_concurrency_fills_the_link_and_then_stops_growing(latency, size, link):
    policy = Concurrency(None, 2048)
    assert drive(policy, latency, int(size), link, 20_000) > 0.9 * link
    assert policy.limit <= max(160, 4 * latency * link / size)
    assert policy.limit * size <= max(200e6, 4 * latency * link)


def test_concurrency_follows_storage_that_becomes_slower():
    policy = Concurrency(None, 2048)
    drive(policy, 0.002, 16_000, 160e6, 5000)
    assert drive(policy, 0.1, 16_000, 160e6, 30_000, start=100) > 0.9 * 160e6


def test_replies_that_waited_for_our_own_handshakes_do_not_lower_the_limit():
    policy = Concurrency(None, 2048)
    drive(policy, 0.03, 16_000, 1e10, 5000)
    before = policy.limit, policy.best
    drive(policy, 0.3, 16_000, 1e10, 5000, start=100, shaking=0.9)
    assert policy.limit >= before[0] // 2 and policy.best == before[1]


@pytest.mark.parametrize("slower", [1.5, 2.2])
def test_concurrency_recovers_from_throttling_though_the_storage_stays_slower(slower):
    policy = Concurrency(None, 2048)
    drive(policy, 0.03, 16_000, 1e10, 2000, refuses_above=4)
    drive(policy, 0.03 * slower, 16_000, 1e10, 20_000, start=100)
    assert policy.limit > 200


def test_concurrency_backs_off_when_throttled_but_a_fixed_one_stays():
    auto, fixed = Concurrency(None, 2048), Concurrency(200, 150)
    for policy in (auto, fixed):
        drive(policy, 0.03, 16_000, 1e10, 5000, refuses_above=20)
    assert 10 <= auto.limit <= 45
    assert fixed.limit == 150


@given(st.lists(st.tuples(st.floats(0, 0.1), st.integers(0, 50), st.booleans()), max_size=200))
def test_racing_keeps_to_its_budget_and_stops_while_throttled(events):
    policy, now, finished, hedged, throttled, throttled_at = Hedging(), 0.0, 0, 0, 0, -9.0
    for elapsed, reads, refused in events:
        now += elapsed
        for _ in range(reads):
            policy.record(1000, 0.03)
        finished += reads
        if refused and reads > 45:
            throttled, throttled_at = throttled + 1, now
        while policy.allow(now, throttled):
            hedged += 1
            assert now - throttled_at >= 1.999
    assert hedged <= 4.001 + 0.04 * finished + now


def test_lateness_is_judged_among_reads_of_a_size():
    policy = Hedging()
    for _ in range(64):
        policy.record(16_000, 0.03)
        policy.record(11_000_000, 0.5)
    assert policy.is_late(16_000, 0.2, moving=False, lanes=1)
    assert policy.is_late(16_000, 0.2, moving=False, lanes=2)
    assert not policy.is_late(16_000, 0.2, moving=True, lanes=1)
    assert not policy.is_late(11_000_000, 0.6, moving=False, lanes=1)


@given(st.integers(1, 10**9), st.integers(0, 10**8), st.integers(1, 10**8))
def test_what_the_budget_admits_fits_before_and_after_decoding(limit, raw, decoded):
    budget = Budget(limit, 10**12)
    budget.saw_raw(raw)
    budget.saw_decoded(decoded, 1)
    count = budget.room()
    assert count * max(raw, decoded) <= limit
    budget.raw, budget.undecoded, budget.samples = count * raw, count, count
    assert budget.room() == 0


@given(st.integers(10**8, 10**12), st.integers(1, 10**8), st.integers(1, 512))
def test_an_automatic_budget_holds_three_batches_where_memory_allows(memory, each, batch):
    budget = Budget(None, memory)
    budget.saw_raw(each // 2)
    budget.saw_decoded(each * batch, batch)
    budget.fit(batch, 4)
    assert min(3 * batch * each, memory // 8) <= budget.limit <= memory // 8


@pytest.mark.parametrize(
    ("fixed", "each", "more"),
    [(None, 16_000, 8), (None, 150_000, 6.6), (None, 10**7, 3), (10**8, 150_000, 0)],
)
def test_one_of_several_pipelines_has_room_for_batches_that_wait_their_turn(fixed, each, more):
    def batches(pipelines):
        budget = Budget(fixed and fixed * pipelines, 10**12)
        budget.set_share(Share(0, pipelines))
        budget.saw_decoded(each * 64, 64)
        budget.expect(64)
        budget.fit(64, 4)
        return budget.samples_in() / 64

    assert batches(4) - batches(1) == pytest.approx(more, abs=0.05)


@given(st.floats(1e-6, 10), st.integers(1, 1024), st.integers(1, 64))
def test_a_costly_batch_is_split_among_all_workers(seconds, batch, workers):
    fewest, most = task_sizes(seconds, batch, workers)
    assert 1 <= fewest <= most
    if seconds * batch > 0.01 * workers:
        assert most <= -(-batch // workers)


@given(st.floats(1e-5, 1), st.floats(0, 10), st.integers(1, 64))
def test_parked_samples_cover_the_wait_for_storage(seconds, waited, chunk):
    beyond_a_task = samples_to_park(seconds, waited, chunk) - chunk
    assert waited - 1e-9 <= beyond_a_task * seconds <= 3 * waited + 1e-9


@given(st.floats(0, 10), st.floats(0, 1e9), st.integers(1, 1024), st.integers(1, 64))
def test_a_parked_task_is_small_and_leaves_work_for_the_others(seconds, size, batch, workers):
    chunk = parked_task_size(seconds, size, batch, workers)
    assert 1 <= chunk <= -(-batch // workers)
    assert chunk <= 4 or chunk * size < 6e6
    assert chunk == 1 or chunk * seconds < 0.1


def test_a_sweep_frees_only_what_lay_unused_since_the_last():
    fd = arena.create()
    allocator = arena.Allocator(arena.Arena(fd))
    os.close(fd)
    blocks = _, reused, stale = [allocator.allocate(2**bits) for bits in (14, 15, 16)]
    for block in blocks:
        block.view[:4] = b"kept"
    allocator.release([reused, stale])
    allocator.sweep()
    assert stale.view[:4] == b"kept"
    allocator.allocate(reused.size).release()
    allocator.sweep()
    assert [bytes(block.view[:4]) for block in blocks] == [b"kept", b"kept", bytes(4)]


def test_trimming_spares_the_size_in_steady_use():
    fd = arena.create()
    allocator = arena.Allocator(arena.Arena(fd))
    os.close(fd)
    batch, stale = allocator.allocate(2**20), [allocator.allocate(2**16) for _ in range(4)]
    for block in [*stale, batch]:
        block.view[:4] = b"kept"
        block.release()
    allocator.trim(2**20)
    assert allocator.allocate(2**20).view[:4] == b"kept"
    assert [bytes(allocator.allocate(2**16).view[:4]) for _ in stale] == [bytes(4)] * 4


def test_a_bad_sample_is_replaced_by_the_next_good_one():
    assert replace_bad([None, "a", None, "b", None]) == ["a", "a", "b", "b", "a"]


@given(st.lists(st.one_of(st.integers(0, 300_000), st.none()), max_size=60))
def test_live_blocks_keep_their_bytes_through_reuse_and_trimming(steps):
    fd = arena.create()
    allocator, live = arena.Allocator(arena.Arena(fd)), []
    os.close(fd)
    for at, size in enumerate(steps, 1):
        if size is not None:
            live.append((allocator.allocate(size), bytes([at]) * size))
            live[-1][0].view[:] = live[-1][1]
        elif live:
            live.pop(at % len(live))[0].release()
            allocator.trim(0 if at % 2 else 10**9)
    assert all(block.view == data for block, data in live)
    assert allocator.used == sum(block.capacity for block, _ in live)


@pytest.mark.parametrize(
    "files",
    [
        {"cgroup": "0::/job/step", "job/cpu.max": "800000 100000", "job/step/cpu.max": "max 100000"}
        | {"job/step/memory.max": "4000000", "job/memory.max": "max"},
        {"cgroup": "2:memory:/job\n1:cpu,cpuacct:/job", "memory/memory.limit_in_bytes": "4000000"}
        | {"cpu/job/cpu.cfs_quota_us": "800000", "cpu/job/cpu.cfs_period_us": "100000"},
    ],
)
def test_cgroup_limits_and_affinity_are_shared_among_local_ranks(tmp_path, monkeypatch, files):
    for name, text in files.items():
        path = tmp_path / ("proc/self" if name == "cgroup" else "sys/fs/cgroup") / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    assert (_machine.cpus(4, tmp_path), _machine.memory(4, tmp_path)) == (2, 1_000_000)
    assert _machine.cpus(4, tmp_path / "none") == 16
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    assert _machine.cpus(4, tmp_path / "none") == 8


def test_rising_sizes_do_not_use_up_a_small_arena(tmp_path):
    with open(tmp_path / "arena", "w+b") as file:
        file.truncate(2**24)
        allocator, live = arena.Allocator(arena.Arena(file.fileno())), []
    for number, size in enumerate(range(10_000, 1_500_000, 3000)):
        live.append((allocator.allocate(size), bytes([number % 256]) * 8))
        live[-1][0].view[:8] = live[-1][0].view[-8:] = live[-1][1]
        if len(live) > 4:
            block, mark = live.pop(0)
            assert block.view[:8] == block.view[-8:] == mark
            block.release()
    with pytest.raises(MemoryError, match="ulimit -v"):
        allocator.allocate(2**24)


def test_a_slice_keeps_its_block():
    with open(arena.create()) as memory:
        allocator = arena.Allocator(arena.Arena(memory.fileno()))
    whole = allocator.allocate(4)
    whole.view[:] = b"abcd"
    part = whole.slice(1, 2)
    whole.release()
    assert part.view == b"bc" and allocator.used
    part.release()
    assert not allocator.used


def test_where_pages_cannot_be_given_back_other_sizes_reuse_them(monkeypatch):
    monkeypatch.setattr(arena, "advise", lambda *_: False)  # as gVisor answers MADV_REMOVE
    with open(arena.create()) as memory:
        allocator, reach = arena.Allocator(arena.Arena(memory.fileno())), 0
    for size in range(2**20, 2**23, 2**18):
        blocks = [allocator.allocate(size) for _ in range(16)]
        reach = max(reach, *(block.offset + block.size for block in blocks))
        allocator.release(blocks)
        allocator.trim(0)
    assert reach < 1.5 * 16 * 2**23
