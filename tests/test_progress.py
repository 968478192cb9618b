import asyncio
import os
import pty
import select
import sys
import termios

import numpy as np
import pytest

import asyncload
from asyncload import _progress
from asyncload._cli import main
from asyncload._progress import Progress


@pytest.fixture
def slow(monkeypatch):
    """All work has already taken long."""
    monkeypatch.setattr(_progress, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(_progress, "_LOG_SECONDS", 0)


@pytest.fixture
def on_terminal():
    """Runs a function with a terminal as its standard error, and returns what that shows."""

    def run(work):
        screen, device = pty.openpty()
        termios.tcsetwinsize(device, (24, 100))
        with open(device, "w") as file, pytest.MonkeyPatch.context() as patch:
            patch.setattr(sys, "stderr", file)
            work()
            print("the end", file=file, flush=True)
            shown = b""
            while b"the end" not in shown and select.select([screen], [], [], 30)[0]:
                shown += os.read(screen, 65536)
        os.close(screen)
        return shown.decode().partition("the end")[0]

    return run


def count_three():
    with Progress("Counting", "shards", 3, advice="Keep the counts.") as progress:
        for _ in range(3):
            progress.add()


def test_quick_work_shows_nothing(on_terminal, caplog):
    count_three()
    assert on_terminal(count_three) == "" and not caplog.messages


def test_a_terminal_gets_a_bar_and_the_advice_once(slow, on_terminal, caplog):
    assert "Counting: 100%|" in on_terminal(count_three)
    assert caplog.messages == ["Keep the counts."]


def test_a_log_gets_lines_and_no_bar(slow, caplog, capsys):
    count_three()
    assert caplog.messages[-1] == "Counting: 3 of 3 shards"
    assert caplog.messages.count("Keep the counts.") == 1 and not capsys.readouterr().err


def test_one_slow_step_is_not_silent(slow, caplog):
    async def wait():
        async with Progress("Waiting", "files").following(lambda: 1234):
            while "Waiting: 1,234 files" not in caplog.messages:
                await asyncio.sleep(0.05)

    asyncio.run(asyncio.wait_for(wait(), 30))
    assert "Waiting: 1,234 files" in caplog.messages


@pytest.mark.parametrize(
    ("work", "label"),
    [
        (lambda folder: asyncload.files(folder), "Listing "),
        (lambda folder: asyncload.arrays(f"{folder}/*.npy"), "Opening arrays: "),
        (lambda folder: asyncload.manifest(f"{folder}/*.jsonl", "a"), "Reading a manifest: "),
        (lambda folder: asyncload.records(f"{folder}/*.jsonl"), "Indexing "),
        (lambda folder: asyncload.records(f"{folder}/*.jsonl", read=list), "Indexing "),
        (lambda folder: main(["cache", "verify", "--cache-dir", f"{folder}/cache"]), "verify: "),
    ],
)
def test_long_work_reports(work, label, tmp_path, slow, caplog):
    np.save(tmp_path / "a.npy", np.zeros((2, 2)))
    (tmp_path / "a.jsonl").write_text('{"a": "a.npy"}\n')
    (tmp_path / "cache").mkdir()
    work(str(tmp_path))
    assert any(message.startswith(label) for message in caplog.messages)


def test_a_listing_hides_a_signature(slow, caplog):
    from asyncload._sources.listing import searching

    async def search():
        async with searching(None, "https://h/slow?sig=1"):
            pass

    asyncio.run(search())
    assert caplog.messages == ["Listing https://h/slow: 0 files"]
