"""Runs a suite's contestants in turn, sweeps their settings, and holds its figures and targets."""

import contextlib
import functools
import math
import operator
import statistics
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from asyncload._lab.slow_s3 import SlowS3
from benchmarks import data
from benchmarks.harness.environment import peers_python
from benchmarks.harness.launcher import Launcher
from benchmarks.harness.meter import SERVER_PID

LINK = {"latency_ms": 30, "stream_mbps": 80, "total_mbps": 0, "tail_rate": 0, "close_every": 100}
_COMPARISONS = {">=": operator.ge, "<=": operator.le, "<": operator.lt, ">": operator.gt}


@dataclass
class Entry:
    """One row of a table: a function that runs in a fresh process and returns figures."""

    name: str
    function: Callable[..., dict] | str
    arguments: dict = field(default_factory=dict)
    sweep: Sequence[dict] = ({},)  # settings, of which the one with the highest "rate" is kept
    peer: bool = False  # runs in the peers' environment
    link: dict = field(default_factory=dict)
    https: bool = False
    env: dict = field(default_factory=dict)
    once: bool = False  # long, and its figure already spans many steps
    timeout: float = 120
    then: str = ""  # a function that runs next, in another process, and adds its figures


class Rows(dict):
    """Figures by contestant. One that is missing reads as NaN, so its target is not measured."""

    def figure(self, name: str, key: str = "rate") -> float:
        return self.get(name, {}).get(key, math.nan)

    def ratio(self, name: str, other: str, key: str = "rate") -> float:
        return self.figure(name, key) / (self.figure(other, key) or math.nan)


class Bench(contextlib.ExitStack):
    def __init__(self, results: dict, quick: bool, only: list[str], repeats: int | None) -> None:
        super().__init__()
        self.results, self.quick, self.only, self.repeats = results, quick, only, repeats
        self.seconds = 0.6 if quick else 3.0
        self.rows, self.targets, self.notes = Rows(), [], []
        # For suites that are run piece by piece.
        self.cores: Sequence[int] = ()  # the counts to run now
        self.sweep_only = False
        self.window: float | None = None  # seconds, for the suites of streams
        self.earlier: dict = {}  # the rows of the suite's last run
        self.sweeps: dict = {}  # kept with its results
        self._launchers: dict[bool, Launcher] = {}
        self._s3: SlowS3 | None = None
        self._mount = ""

    def mount(self) -> str:
        """The folder in which the buckets appear with 5 ms of latency."""
        if not self._mount:
            from benchmarks.mount import slow_mount

            self._mount = str(self.enter_context(slow_mount(data.ROOT, 5)))
        return self._mount

    def compare(self, *entries: Entry, turns: int = 3) -> Rows:
        """Sweep each entry, then repeat its best setting, taking turns. Figures are medians.

        Unless `repeats` was given, peers under half as fast as the fastest are not repeated.
        More `turns` suit a ratio that the machine's noise could carry across its goal.
        """
        entries = [e for e in entries if not self.only or e.name.startswith(tuple(self.only))]
        runs, settings = {}, {}
        for entry in entries:
            sweep = entry.sweep[:1] if self.quick else entry.sweep
            tried = [(self.run(entry, setting), setting) for setting in sweep]
            best, settings[entry.name] = max(tried, key=lambda pair: pair[0].get("rate", 0))
            runs[entry.name] = [best]
        rates = {e.name: runs[e.name][0].get("rate", 0) for e in entries if e.peer}
        loose = [rate for name, rate in rates.items() if not name.startswith("webdataset")]
        trailing = {name for name, rate in rates.items() if rate < max(loose, default=0) / 2}
        for _ in range((self.repeats or (1 if self.quick else turns)) - 1):
            for entry in entries:
                spared = not self.repeats and (entry.once or entry.name in trailing)
                if not spared and "error" not in runs[entry.name][-1]:
                    runs[entry.name].append(self.run(entry, settings[entry.name]))
        for name, results in runs.items():
            self.rows[name] = {**_medians(results), "settings": settings[name]}
        return self.rows

    def target(self, what: str, measured: float, comparison: str, goal: float) -> None:
        known = math.isfinite(measured)
        met = _COMPARISONS[comparison](measured, goal)
        self.targets.append(
            {
                "what": what,
                "measured": measured if known else None,
                "goal": f"{comparison} {goal:g}",
                "verdict": ("met" if met else "missed") if known else "not measured",
            }
        )

    def _launcher(self, peer: bool) -> Launcher:
        if peer not in self._launchers:
            self._launchers[peer] = Launcher(peers_python() if peer else sys.executable)
            self.callback(self._launchers[peer].close)
        return self._launchers[peer]

    def _call(self, entry: Entry, function: str, arguments: dict, env: dict) -> dict:
        """A run is killed at its end, so its temporary files go in a folder that we remove."""
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            env = env | {"TMPDIR": folder}
            return self._launcher(entry.peer).call(function, arguments, env, entry.timeout)

    @functools.cached_property
    def _certificates(self) -> tuple[str, str]:
        """The files of an authority, and of the server's key and certificate."""
        import trustme

        folder, authority = self.enter_context(tempfile.TemporaryDirectory()), trustme.CA()
        trusted, pem = f"{folder}/ca.pem", f"{folder}/server.pem"
        authority.cert_pem.write_to_path(trusted)
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
        return trusted, pem

    def run(self, entry: Entry, setting: dict) -> dict:
        """The figures of one run, which go in no row."""
        function = entry.function
        if not isinstance(function, str):
            function = f"{function.__module__}:{function.__name__}"
        self._s3 = self._s3 or self.enter_context(SlowS3(data.ROOT, **LINK))
        with contextlib.ExitStack() as stack:
            server, env, pem = self._s3, dict(entry.env), None
            if entry.https:
                trusted, pem = self._certificates
                env |= {"AWS_CA_BUNDLE": trusted, "SSL_CERT_FILE": trusted}
            if entry.link or pem:  # its own server, so that no backlog on the link outlives the run
                server = stack.enter_context(SlowS3(data.ROOT, pem=pem, **LINK | entry.link))
            env = {"AWS_ENDPOINT_URL": server.url, SERVER_PID: str(server.pid), **env}
            arguments = entry.arguments | setting
            result = {}
            for each in filter(None, (function, entry.then)):
                if "error" not in result:
                    result |= self._call(entry, each, arguments, env)
            if entry.link:
                result["served_bytes"] = server.stats().get("bytes", 0)
        shown = [f"{key} {n:.5g}" for key, n in result.items() if isinstance(n, int | float)]
        print(f"  {entry.name} {setting or ''}: {result.get('error') or ', '.join(shown)}")
        return result


def _medians(runs: list[dict]) -> dict:
    if "error" in runs[-1]:
        return {"error": runs[-1]["error"]}
    row = {
        key: statistics.median(run[key] for run in runs) if type(value) in (int, float) else value
        for key, value in runs[-1].items()
    }
    if "rate" in row:
        row["rates"] = [run["rate"] for run in runs]
    each = {key: [run[key] for run in runs] for key in row if type(runs[-1].get(key)) is float}
    ranges = {key: [min(values), max(values)] for key, values in each.items()}
    return row | {"ranges": ranges, "runs": len(runs)}
