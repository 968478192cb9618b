"""A real Ray cluster of several nodes on loopback, for benchmarks and tests.

It reports no usage, asks no metadata service, and keeps its files in one temporary folder. It runs
under a process of its own, which ends the nodes when its standard input closes.
"""

import contextlib
import ctypes
import json
import os
import secrets
import select
import socket
import subprocess
import sys
import tempfile
from unittest import mock

import psutil

from benchmarks.data import CHECKOUT

_ADOPT_ORPHANS = 36  # PR_SET_CHILD_SUBREAPER
# Ray reads some of these when it is imported.
OFFLINE = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # keeps it to loopback
    "RAY_ENABLE_AUTO_CONNECT": "0",
    "RAY_memory_monitor_refresh_ms": "0",
    # With these set, Ray does not ask a metadata service for them.
    "TPU_NAME": "none",
    "TPU_WORKER_ID": "0",
}


class LoopbackCluster(contextlib.ExitStack):
    """A head with no CPUs, to which a driver connects. It needs `env` in its environment."""

    def __init__(self) -> None:
        super().__init__()
        self.folder = self.enter_context(tempfile.TemporaryDirectory())  # short, for the sockets
        self._proxy = self.enter_context(socket.create_server(("127.0.0.1", 0)))
        proxy = f"http://127.0.0.1:{self._proxy.getsockname()[1]}"
        self.env = OFFLINE | {
            **dict.fromkeys(("HOME", "RAY_TMPDIR"), self.folder),
            **dict.fromkeys(("http_proxy", "https_proxy"), proxy),
            "no_proxy": "127.0.0.1,localhost",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
        }
        self.process = psutil.Popen(
            [sys.executable, "-m", __name__],
            cwd=CHECKOUT,
            env=os.environ | self.env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.callback(self._stop)
        head = self.add_node(num_cpus=0, include_dashboard=False, object_store_memory=1_000_000_000)
        self.env["RAY_ADDRESS"], self.head_raylet = head["address"], head["raylet"]

    def add_node(self, **options: object) -> dict:
        """Takes the options of Ray's `Cluster.add_node`. Gives the node's id and raylet's pid."""
        return self._call({"add": options})

    def remove_node(self, node: dict) -> None:
        """As a pre-emption would, with no warning."""
        self._call({"remove": node["id"]})

    def tried_the_web(self) -> bool:
        """Any web request from a process with `env` ends at our proxy, which never answers."""
        return bool(select.select([self._proxy], [], [], 0)[0])

    def _call(self, request: dict) -> dict:
        print(json.dumps(request), file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())

    def _stop(self) -> None:
        descendants = self.process.children(recursive=True)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.communicate(timeout=30)
        for process in [*descendants, self.process]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()


def _serve() -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    ctypes.CDLL(None).prctl(_ADOPT_ORPHANS, 1)  # so that they can be found, and ended
    from ray.cluster_utils import Cluster

    cluster, nodes = Cluster(), {}
    for request in map(json.loads, sys.stdin):
        answer = {}
        if "add" in request:
            node = cluster.add_node(node_ip_address="127.0.0.1", **request["add"])
            nodes[node.node_id] = node
            raylet = node.all_processes["raylet"][0].process.pid
            answer = {"id": node.node_id, "raylet": raylet, "address": cluster.address}
        else:
            cluster.remove_node(nodes.pop(request["remove"]), allow_graceful=False)
        print(json.dumps(answer), file=answers, flush=True)
    for node in reversed(nodes.values()):
        cluster.remove_node(node, allow_graceful=False)


if __name__ == "__main__":
    # Ray's API server asks cloud metadata services where it is, even with the dashboard and the
    # usage statistics off. Actors do not need it.
    with mock.patch("ray._private.node.Node.start_api_server"):
        _serve()
