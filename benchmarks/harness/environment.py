"""The peers' own virtual environment, and a record of what ran where."""

import json
import os
import platform
import subprocess
import sys
import time
from pathlib import Path

import psutil

from benchmarks.data import CHECKOUT

PEERS = CHECKOUT / ".venv-peers"
_BASE = ["torch", "numpy", "pillow", "psutil", "boto3", "obstore"]
_OUR_DECODER = ["simplejpeg", "cykooz.resizer", "xxhash", "uvloop"]
_LOADERS = ["spdl", "grain", "s3torchconnector", "webdataset"]
# LitData asks for torchvision, which would replace the CPU build of torch.
_LITDATA_NEEDS = ["lightning-utilities", "filelock", "requests", "tifffile", "tqdm", "fsspec"]
_SHOWN = [*_BASE, *_LOADERS, "litdata", "torch-asyncload", "simplejpeg", "uvloop", "s3fs", "pandas"]


def isolate() -> None:
    """Nothing that a benchmark starts sees real credentials, a proxy or a metadata service."""
    for name in list(os.environ):
        if name.startswith(("AWS_", "FSSPEC_", "ASYNCLOAD_")) or name in ("RANK", "WORLD_SIZE"):
            del os.environ[name]
    os.environ.update(
        AWS_ACCESS_KEY_ID="dummy-key",
        AWS_SECRET_ACCESS_KEY="dummy-secret",
        AWS_REGION="us-east-1",
        AWS_DEFAULT_REGION="us-east-1",
        AWS_EC2_METADATA_DISABLED="true",
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        AWS_ENDPOINT_URL="http://127.0.0.1:9",
        NO_PROXY="127.0.0.1,localhost",
        no_proxy="127.0.0.1,localhost",
        TQDM_DISABLE="1",
        LITDATA_DISABLE_VERSION_CHECK="1",
    )


def peers_python() -> str:
    """Install the peers unless that is done. One that will not install fails in its own row."""
    python, stamp = str(PEERS / "bin" / "python"), PEERS / "installed"
    if not stamp.exists():
        print(f"Installing the other loaders into {PEERS.name}", flush=True)
        subprocess.run([sys.executable, "-m", "venv", PEERS], check=True)
        pip = [python, "-m", "pip", "install", "-q", "-c", CHECKOUT / "constraints-dev.txt"]
        subprocess.run([*pip, *_BASE, *_OUR_DECODER, *_LITDATA_NEEDS], check=True)
        each = [*([name] for name in _LOADERS), ["--no-deps", "litdata"]]
        if not [names for names in each if subprocess.run([*pip, *names]).returncode]:
            stamp.touch()
    return python


def _versions(python: str) -> dict[str, str]:
    script = "import importlib.metadata as m, json\n"
    script += "print(json.dumps({d.name.lower(): d.version for d in m.distributions()}))"
    found = json.loads(subprocess.check_output([python, "-I", "-c", script]))
    return {name: found[name] for name in _SHOWN if name in found}


def describe() -> dict:
    models = [
        line.partition(":")[2].strip()
        for line in Path("/proc/cpuinfo").read_text().splitlines()
        if line.startswith("model name")
    ]
    git = ["git", "-C", CHECKOUT, "describe", "--always", "--dirty"]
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
