"""Starts the programs in `jobs` on loopback, and reads what their ranks report."""

import contextlib
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import psutil

from tests.frameworks.jobs.common import SIZE

ROOT = Path(__file__).parents[2]
EVERY_ID = list(range(SIZE))
OFFLINE = {
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "OMP_NUM_THREADS": "1",
}


def write_samples(folder):
    folder.mkdir(parents=True, exist_ok=True)
    for n in EVERY_ID:
        (folder / f"{n:02}.txt").write_text(str(n))
    return folder


def write_shards(folder):
    folder.mkdir(parents=True, exist_ok=True)
    for first in EVERY_ID[::6]:
        (folder / f"{first:02}.txt").write_text("".join(f"{first + n}\n" for n in range(6)))


def launch(job, folder, *arguments, ranks=None, env=None, fails=False):
    """Runs a job to its end, under torchrun if `ranks` is given. Returns what it printed."""
    command = [sys.executable, "-m"]
    if ranks:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        command += ["torch.distributed.run", f"--nproc-per-node={ranks}", f"--master-port={port}"]
        command += ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1", "-m"]
    command += [f"tests.frameworks.jobs.{job}", *map(str, arguments)]
    env = os.environ | OFFLINE | {"PYTHONPATH": str(ROOT), "JOB_FOLDER": str(folder)} | (env or {})
    log = folder / f"{job}.log"
    with log.open("w") as out:
        process = psutil.Popen(command, cwd=folder, env=env, stdout=out, stderr=subprocess.STDOUT)
    try:
        code = process.wait(400)
    finally:
        if process.is_running():
            for stray in [*process.children(recursive=True), process]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    stray.kill()
            process.wait()
    assert bool(code) == fails, log.read_text()[-6000:]
    return log.read_text()


def reports(folder, name):
    """What each rank reported under this name, in rank order."""
    found = [json.loads(path.read_text()) for path in sorted(folder.glob(f"{name}.rank*.json"))]
    assert found, f"no rank reported {name}"
    return found


def ids(runs, epoch):
    """The sorted ids that these lists of (epoch, ids) steps saw in an epoch."""
    return sorted(n for steps in runs for when, batch in steps if when == epoch for n in batch)


def check_exact_resume(folder, whole, resumed, *, done, epochs=3):
    """Each epoch has every id once, and the resumed run is the uninterrupted one's remainder."""
    whole, resumed = reports(folder, whole), reports(folder, resumed)
    assert [ids(whole, epoch) for epoch in range(epochs)] == [EVERY_ID] * epochs
    assert len({json.dumps([b for e, b in whole[0] if e == n]) for n in range(epochs)}) == epochs
    assert resumed == [steps[done:] for steps in whole]
