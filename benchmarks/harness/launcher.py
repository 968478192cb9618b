"""Fresh processes without torch's import each time: a clean parent imports it once and forks."""

import importlib
import json
import os
import select
import signal
import subprocess
import sys
import tempfile
import time
import traceback
import warnings

import psutil

from benchmarks.data import CHECKOUT


class Launcher:
    """Calls `module:function` with JSON arguments in a new process of one interpreter."""

    def __init__(self, python: str) -> None:
        self._process = subprocess.Popen(
            [python, "-m", __name__],
            cwd=CHECKOUT,
            env={**os.environ, "PYTHONPATH": str(CHECKOUT)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def call(self, function: str, arguments: dict, env: dict, timeout: float) -> dict:
        """The function's result, or `{"error": ...}`."""
        print(json.dumps([function, arguments, env, timeout]), file=self._process.stdin, flush=True)
        line = self._process.stdout.readline()
        return json.loads(line) if line else {"error": "its environment could not import torch"}

    def close(self) -> None:
        self._process.communicate()


def _child(function: str, arguments: dict, env: dict, result) -> None:
    os.setsid()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    os.environ.update(env)
    tempfile.tempdir = None  # the launcher has settled on one, and `env` may name another
    try:
        module, name = function.split(":")
        text = json.dumps(getattr(importlib.import_module(module), name)(**arguments))
    except BaseException as error:
        traceback.print_exc()
        last_line = (str(error).strip().splitlines() or [""])[-1]
        text = json.dumps({"error": f"{type(error).__name__}: {last_line[:200]}"})
    result.write(text)
    result.flush()


def _wait(watch: int, timeout: float) -> str | None:
    """Wait for the process to end, or return why it must be stopped."""
    deadline = time.monotonic() + timeout
    while not select.select([watch], [], [], 0.2)[0]:
        if psutil.virtual_memory().percent > 80:  # before the kernel picks something to kill
            return "out of memory"
        if time.monotonic() > deadline:
            return f"no result in {timeout:.0f} s"
    return None


def _run(function: str, arguments: dict, env: dict, timeout: float) -> str:
    with tempfile.TemporaryFile("w+") as result:
        if not (pid := os.fork()):
            try:
                _child(function, arguments, env, result)
            finally:
                os._exit(0)
        watch = os.pidfd_open(pid)
        try:
            stopped = _wait(watch, timeout)
        finally:
            os.killpg(pid, signal.SIGKILL)  # with whatever workers it left behind
            status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            os.close(watch)
        result.seek(0)
        return result.read() or json.dumps({"error": stopped or f"exit status {status}"})


if __name__ == "__main__":
    import torch.utils.data  # noqa: F401

    warnings.filterwarnings("ignore", "This DataLoader will create")  # more workers than cores
    warnings.filterwarnings("ignore", ".set_vital. is deprecated")  # in torchdata
    for request in sys.stdin:
        print(_run(*json.loads(request)), flush=True)
