import numpy as np
import pytest

from benchmarks import stream_trials
from benchmarks.harness.bench import Bench
from benchmarks.stream_work import END_OF_TEXT
from benchmarks.suites import common, pretrain


def test_what_is_ready_when_the_window_opens_does_not_count():
    steady = [(step / 10, 500 + step * 10) for step in range(101)]
    assert stream_trials.slope([(-0.001, 0), *steady]) == pytest.approx(100, rel=0.005)


def test_a_rate_is_found_through_bursts():
    """A hundred a second, of which 300 come at once, and the window opens just before some."""
    burst = (0, 0), (0.001, 300)
    points = [(time + late, 100 * time + size) for time in range(0, 15, 3) for late, size in burst]
    assert stream_trials.slope(points) == pytest.approx(100, rel=0.1)
    assert points[-1][1] / points[-1][0] > 120


def test_padding_is_left_out_and_documents_are_told_by_their_first_word():
    web, code, reject = pretrain.FIRST_TOKENS
    tokens = np.ones((pretrain.BATCH, pretrain.CONTEXT), int)
    tokens[0, :7] = END_OF_TEXT, web, reject, END_OF_TEXT, web, END_OF_TEXT, code
    tokens[1, pretrain.CONTEXT // 2 :] = 0
    assert pretrain.count({"input_ids": tokens}) == [pretrain.BATCH - 0.5, 2, 1, 0]


def ours(): ...


def peer(): ...


def test_a_peer_is_swept_once_and_takes_five_turns_at_its_best(monkeypatch):
    runs = []

    def run(entry, setting):
        runs.append((entry.name, setting, entry.arguments["seconds"], bool(entry.then)))
        return {"rate": {1: 5.0, 2: 20.0, 3: 10.0, None: 30.0}[setting.get("workers")]}

    bench = Bench({}, quick=False, only=[], repeats=None)
    monkeypatch.setattr(bench, "run", run)
    for _ in range(2):
        peers = {"peer": (peer, common.workers(1, 2, 3))}
        common.stream_race(bench, print, ours, peers, env={}, seconds=8)
    sweep = [("peer", {"workers": count}, 4, False) for count in (1, 2, 3)]
    turn = [("asyncload", {}, 8, True), ("peer", {"workers": 2}, 8, True)]
    assert runs == sweep + 10 * turn
    assert bench.targets[-1]["measured"] == 1.5
