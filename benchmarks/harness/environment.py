"""The peers' own virtual environment, and a record of what ran where."""

import contextlib
import functools
import json
import os
import platform
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from asyncload._lab.slow_s3 import no_account
from benchmarks.data import CHECKOUT

PEERS = CHECKOUT / ".venv-peers"
_BASE = ["torch", "numpy", "pillow", "psutil", "boto3", "obstore"]
_OUR_DECODER = ["simplejpeg", "cykooz.resizer", "deflate", "xxhash", "uvloop"]
_LOADERS = ["spdl", "grain", "s3torchconnector", "webdataset", "datasets", "tokenizers"]
# For `datasets` and its resume, and for LitData's Parquet reader.
_STREAMING_NEEDS = ["s3fs", "zstandard", "torchdata", "polars"]
# LitData asks for torchvision, which would replace the CPU build of torch.
_LITDATA_NEEDS = ["lightning-utilities", "filelock", "requests", "tifffile", "tqdm", "fsspec"]
_INSTALLS = [
    [*_BASE, *_OUR_DECODER, *_LITDATA_NEEDS, *_STREAMING_NEEDS],
    *([name] for name in _LOADERS),
    ["--no-deps", "litdata"],
    ["zephon[cloud,parquet]==0.2.*"],
    ["lhotse", "smart_open", "soundfile"],
]
_SHOWN = [*_BASE, *_LOADERS, "litdata", "zephon", "lhotse"]
_SHOWN += ["torch-asyncload", "simplejpeg", "uvloop", "s3fs", "pandas"]
# A download may need the proxy that `isolated` hides.
run_as_user = functools.partial(subprocess.run, env=dict(os.environ))


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    with no_account():
        for name in ("ASYNCLOAD_CACHE_DIR", "RANK", "WORLD_SIZE"):
            os.environ.pop(name, None)
        os.environ.update(TQDM_DISABLE="1", LITDATA_DISABLE_VERSION_CHECK="1")
        yield


def peers_python() -> str:
    """Install the peers unless that is done. One that will not install fails in its own row."""
    python, stamp = str(PEERS / "bin" / "python"), PEERS / "installed"
    if not stamp.exists() or stamp.read_text() != str(_INSTALLS):
        print(f"Installing the other loaders into {PEERS.name}", flush=True)
        subprocess.run([sys.executable, "-m", "venv", PEERS], check=True)
        pip = [python, "-m", "pip", "install", "-q", "-c", CHECKOUT / "constraints-dev.txt"]
        run_as_user([*pip, *_INSTALLS[0]], check=True)
        if not [names for names in _INSTALLS[1:] if run_as_user([*pip, *names]).returncode]:
            stamp.write_text(str(_INSTALLS))
    return python


@functools.cache
def _versions(python: str) -> dict[str, str]:
    script = "import importlib.metadata as m, json\n"
    script += "print(json.dumps({d.name.lower(): d.version for d in m.distributions()}))"
    found = json.loads(subprocess.check_output([python, "-I", "-c", script]))
    return {name: found[name] for name in _SHOWN if name in found}


def uncommitted() -> list[str]:
    """The changed and new files, but for those that a run writes itself."""
    git = ["git", "-C", CHECKOUT, "status", "--porcelain", "--", ":!docs", ":!*/results.json"]
    return [line[3:] for line in subprocess.check_output(git, text=True).splitlines()]


def describe() -> dict:
    models = [
        line.partition(":")[2].strip()
        for line in Path("/proc/cpuinfo").read_text().splitlines()
        if line.startswith("model name")
    ]
    git = ["git", "-C", CHECKOUT, "rev-parse", "--short", "HEAD"]
    return {
        "date": time.strftime("%Y-%m-%d"),
        "commit": subprocess.run(git, capture_output=True, text=True).stdout.strip(),
        "cpu": models[0] if models else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "memory_gb": round(psutil.virtual_memory().total / 1e9),
        "kernel": platform.release(),
        "python": platform.python_version(),
        "versions": _versions(sys.executable),
        "peer_versions": _versions(peers_python()) if (PEERS / "installed").exists() else {},
    }
