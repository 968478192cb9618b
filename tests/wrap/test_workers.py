"""Workers are forks of the trainer, and live and end as DataLoader's do."""

import itertools
import multiprocessing
import multiprocessing.util
import os
import random
import signal
import subprocess
import sys
import time
from collections import namedtuple

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import DataLoader, get_worker_info

import asyncload
from tests.loader.work import dealer, eventually
from tests.wrap.support import Calls, flat, loader, numbered, read, samples

FORKS = []
os.register_at_fork(before=lambda: FORKS.append(os.getpid()))


@pytest.fixture
def urls(s3):
    s3.set(latency_ms=10)
    return numbered(s3, 64)


@pytest.mark.parametrize(("workers", "pipelines"), [(3, 1), (3, 2), (4, 2)])
def test_batch_k_is_made_by_worker_k_mod_w_with_one_fork_a_pass(workers, pipelines):
    dataset = Calls(lambda self, index: (get_worker_info().id, os.getpid()), 26)
    with loader(dataset, batch_size=2, num_workers=workers, io_processes=pipelines) as wrapped:
        FORKS.clear()
        passes = [[set(batch) for batch in wrapped] for _ in range(2)]
    assert len(FORKS) == 2
    for batches in passes:
        assert [worker for ((worker, _),) in batches] == [k % workers for k in range(13)]
    assert len(set().union(*passes[0], *passes[1])) == 2 * workers


@pytest.mark.parametrize(("workers", "factor", "ahead"), [(2, None, 4), (2, 3, 6), (0, None, 0)])
def test_workers_run_no_further_ahead_than_prefetch_factor(s3, urls, workers, factor, ahead):
    made = multiprocessing.get_context("fork").Value("i", 0)

    def get(self, index):
        with made.get_lock():
            made.value += 1
        return read(urls[index])

    options = {"batch_size": 1, "num_workers": workers, "prefetch_factor": factor}
    with loader(Calls(get, 64), s3, **options) as wrapped:
        batches = iter(wrapped)
        next(batches)
        eventually(lambda: made.value == 1 + ahead)
        eventually(lambda: not workers or s3.stats()["get"] >= 64)
        time.sleep(0.2)
        assert made.value == 1 + ahead


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_finalizers_have_run_when_the_pass_ends(tmp_path, context):
    def init(worker):
        multiprocessing.util.Finalize(None, (tmp_path / str(worker)).touch, exitpriority=0)

    options = {"num_workers": 2, "worker_init_fn": init, "multiprocessing_context": context}
    with loader(Calls(lambda self, index: index, 32), **options) as wrapped:
        for _ in range(2):
            assert flat(wrapped) == list(range(32))
            assert sorted(os.listdir(tmp_path)) == ["0", "1"]
            for name in "01":
                (tmp_path / name).unlink()


def test_each_worker_has_its_own_connection_to_a_manager(s3, urls):
    with multiprocessing.get_context("fork").Manager() as manager:
        table, seen = manager.dict({n: -n for n in range(64)}), manager.list()

        def get(self, index):
            seen.append(index)
            return table[int(read(urls[index]))]

        assert samples(Calls(get, 64), s3, num_workers=3) == [-n for n in range(64)]
        assert sorted(seen) == list(range(64))


def test_nothing_of_a_finished_pass_holds_the_trainers_descriptors(s3, urls):
    with (
        subprocess.Popen(["cat"], stdin=subprocess.PIPE) as encoder,
        loader(Calls(lambda self, index: read(urls[index]), 64), s3) as wrapped,
    ):
        flat(wrapped)
        encoder.stdin.close()
        assert encoder.wait(30) == 0


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_persistent_workers_keep_their_state_until_refresh(context):
    def get(self, index):
        self.calls += 1
        return self.calls, self.size_now

    dataset = Calls(get, 2, calls=0, size_now=1)
    with loader(dataset, persistent_workers=True, multiprocessing_context=context) as wrapped:
        assert flat(wrapped) == [(1, 1), (2, 1)]
        dataset.size_now = 2
        assert flat(wrapped) == [(3, 1), (4, 1)]
        wrapped.refresh()
        assert flat(wrapped) == [(1, 2), (2, 2)]


def test_a_fork_of_the_users_shares_no_socket_and_ends_no_helper():
    def sockets():
        names = [os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd")]
        return {name.rpartition("/")[2] for name in names if "socket:" in name}

    before = sockets()
    with loader(Calls(lambda self, index: index, 64)) as wrapped:
        batches = iter(wrapped)
        found, ours = next(batches), sockets() - before
        beside = DataLoader(Calls(lambda *_: sockets(), 2), None, num_workers=2)
        assert ours and not ours & set().union(*beside)
        assert found + flat(batches) == list(range(64))
        assert wrapped.stats().worker_restarts == 0


def test_a_class_made_in_a_function_comes_back_as_itself():
    Pair = namedtuple("Pair", "left right")
    with loader(Calls(lambda self, index: Pair(index, 0), 4), collate_fn=None) as wrapped:
        assert type(next(iter(wrapped))) is Pair


def test_a_samples_seed_fits_an_int64_and_each_pass_has_new_worker_seeds():
    dataset = Calls(lambda *_: (torch.initial_seed(), get_worker_info().seed), 64)
    with loader(dataset, collate_fn=None) as wrapped:
        first, second = ([*wrapped][0] for _ in range(2))  # noqa: RUF015
    assert first[0].dtype == torch.int64 and first[1][0] != second[1][0]


@pytest.mark.parametrize("on_error", ["raise", "skip"])
def test_a_getitems_that_keeps_crashing_follows_on_error(on_error):
    class Crashing(Calls):
        def __getitems__(self, indices):
            if 2 in indices:
                os.kill(os.getpid(), signal.SIGKILL)
            return indices

    options = {"batch_size": 2, "on_error": on_error, "even_batches": False}
    with loader(Crashing(None, 6), **options) as wrapped:
        if on_error == "raise":
            with pytest.raises(asyncload.DecodeError, match="two workers ended"):
                list(wrapped)
        else:
            assert list(wrapped) == [[0, 1], [4, 5]]
            assert [error.index for error in wrapped.errors] == [2, 3]


def test_a_pass_outlives_its_io_process_and_its_snapshot(s3, urls):
    with loader(Calls(lambda self, index: int(read(urls[index])), 64), s3, batch_size=2) as wrapped:
        batches = iter(wrapped)
        found = flat(itertools.islice(batches, 3))
        psutil.Process(dealer(wrapped).local[0].process.pid).kill()
        found += flat(itertools.islice(batches, 9))
        psutil.Process(dealer(wrapped).fork_server.pid).kill()
        assert found + flat(batches) == list(range(64)) == flat(wrapped)


@pytest.mark.parametrize(("init", "warned"), [(None, True), (lambda worker: None, False)])
def test_copies_of_a_held_generator_draw_one_warning(caplog, init, warned):
    dataset = Calls(lambda self, index: self.rng.random(), 32, rng=np.random.default_rng(0))
    found = samples(dataset, num_workers=2, worker_init_fn=init)
    assert found[:8] == found[8:16] == list(np.random.default_rng(0).random(8))
    assert caplog.text.count("dataset.rng") == warned


def test_draws_and_grad_mode_do_not_depend_on_timing(s3, urls, tmp_path):
    def get(self, index):
        draws = []
        with torch.set_grad_enabled(index % 2 == 0):
            for url in (urls[index], urls[index], urls[-index]):
                draws += [random.gauss(0, 1), np.random.normal(), torch.randn(1).item()]
                read(url)
            with torch.inference_mode(index % 3 == 0):
                read(urls[0])
                assert torch.is_inference_mode_enabled() == (index % 3 == 0)
            return draws, torch.is_grad_enabled()

    dataset = Calls(get, 24)
    alone = samples(dataset, s3, seed=1, num_workers=0)
    assert [grad for _, grad in alone] == [i % 2 == 0 for i in range(24)]
    assert len({draws[4] for draws, _ in alone}) == 24
    with loader(dataset, s3, seed=1, num_workers=2, cache_dir=tmp_path) as wrapped:
        for _ in ("cold", "warm"):
            wrapped.set_epoch(0)
            assert flat(wrapped) == alone


def test_an_import_that_reads_is_never_seen_half_done(s3, urls, tmp_path):
    (tmp_path / "late.py").write_text(f"with open({urls[7]!r}) as f:\n    VALUE = f.read()\n")

    def get(self, index):
        if index == 0:
            return "7"
        sys.path.append(str(tmp_path))
        import late

        return late.VALUE

    assert samples(Calls(get, 16), s3) == ["7"] * 16


def test_a_large_shared_handle_is_not_moved_between_seek_and_read(s3, urls):
    step = 3 * 2**19
    url = s3.put("large", b"".join(bytes([i]) * step for i in range(24)))

    def get(self, index):
        if self.file is None:
            self.file = open(url, "rb")  # noqa: SIM115
        read(urls[index])
        self.file.seek(index * step)
        return self.file.read(1)[0]

    assert samples(Calls(get, 24, file=None), s3) == list(range(24))


@pytest.mark.parametrize("caught", [Exception, BaseException])
def test_an_abandoned_pass_is_no_harm_to_a_retry_loop(s3, urls, caught):
    def get(self, index):
        while True:
            try:
                return [int(read(url)) for url in urls[index::-12]][0]  # noqa: RUF015
            except caught:
                continue

    with loader(Calls(get, 24), s3, batch_size=2) as wrapped:
        for epoch in (0, 5, 9):
            wrapped.set_epoch(epoch)
            assert next(iter(wrapped)) == [0, 1]
        wrapped.set_epoch(20)
        assert flat(wrapped) == list(range(24))


@pytest.mark.parametrize("remote", [True, False])
def test_large_results_keep_their_bytes_when_a_worker_dies(s3, tmp_path, remote):
    s3.set(latency_ms=2, tail_rate=0.05, tail_ms=150)
    urls, marker = numbered(s3, 200), tmp_path / "killed"

    def get(self, index):
        value = int(read(urls[index])) if remote else index
        if index == 120 and not marker.exists():
            marker.touch()
            os.kill(os.getpid(), 9)
        return np.full(50_000 * (1 + index // 16 % 5), value, np.int32)

    options = {"batch_size": 16, "collate_fn": None, "num_workers": 2}
    with loader(Calls(get, 200), s3, **options) as wrapped:
        for _ in range(2):
            found = [np.unique(row.numpy()).tolist() for batch in wrapped for row in batch]
            assert found == [[index] for index in range(200)]
        assert wrapped.stats().worker_restarts == 1


@pytest.mark.parametrize("options", [{}, {"overlap": False}, {"num_workers": 0}], ids=str)
def test_transform_runs_before_the_next_sample_reuses_a_buffer(s3, urls, options):
    def get(self, index):
        self.scratch[:] = int(read(urls[index]))
        return self.scratch

    found = samples(Calls(get, 64, scratch=np.zeros(20_000)), s3, transform=np.copy, **options)
    assert [int(sample[0]) for sample in found] == list(range(64))
