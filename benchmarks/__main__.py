"""Measure asyncload beside other loaders, and update results.json, the charts and the docs."""

import argparse
import compileall
import json
import sys
import time
import traceback

from benchmarks.data import CHECKOUT, ROOT
from benchmarks.harness import environment, tables
from benchmarks.harness.bench import Bench, Rows
from benchmarks.suites import SUITES
from benchmarks.suites.cores import COUNTS

RESULTS = CHECKOUT / "benchmarks" / "results.json"


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("suites", nargs="*", metavar="suite", help=f"default all: {' '.join(SUITES)}")
    add("--quick", action="store_true", help="a rough look at a small scale; saves nothing")
    add("--only", default="", help="contestants, by the start of their names; saves nothing")
    add("--repeats", type=int, metavar="N", help="run every contestant N times")
    add(
        "--cores",
        type=int,
        nargs="+",
        choices=COUNTS,
        default=COUNTS[-1:],
        help="for the cores suites, which keep their rows for other counts",
    )
    add(
        "--sweep",
        action="store_true",
        help="for cores-*, pretrain and buckets: only tune the peers",
    )
    add("--window", type=float, metavar="SECONDS", help="for pretrain and buckets: time for longer")
    args = parser.parse_args()
    if unknown := [name for name in args.suites if name not in SUITES]:
        parser.error(f"no suite {unknown[0]!r}; choose from {', '.join(SUITES)}")
    if args.repeats is not None and args.repeats < 1:
        parser.error(f"--repeats must be at least 1, got {args.repeats}")
    if args.window is not None and not args.window >= 1:
        parser.error(f"--window must be at least 1 second, got {args.window}")
    return args


def load() -> dict:
    return json.loads(RESULTS.read_text())["suites"] if RESULTS.exists() else {}


def save(measured: dict) -> dict:
    merged, published = load() | measured, tables.published(CHECKOUT / "docs")
    results = {name: merged[name] for name in SUITES if name in merged and name in published}
    RESULTS.write_text(json.dumps({"format": 1, "suites": results}, indent=1) + "\n")
    for page in (CHECKOUT / "docs").glob("*.md"):
        tables.rewrite(page, results)
    return results


def main() -> int:
    args = parse()
    sys.stdout.reconfigure(line_buffering=True)
    ROOT.mkdir(parents=True, exist_ok=True)
    compileall.compile_dir(CHECKOUT / "asyncload", quiet=1)  # as pip does for every peer
    only = [name for name in args.only.split(",") if name]
    saving, measured, failed = not (args.quick or only), {}, []
    if saving and (changed := environment.uncommitted()):
        sys.exit(
            f"A figure must come from a commit. Commit or remove {changed[0]}, or pass --only."
        )
    with environment.isolated(), Bench(load(), args.quick, only, args.repeats) as bench:
        bench.cores, bench.sweep_only, bench.window = args.cores, args.sweep, args.window
        for name in args.suites or SUITES:
            print(f"\n## {name}")
            bench.rows, bench.targets, bench.notes, start = Rows(), [], [], time.time()
            last = bench.results.get(name, {})
            bench.earlier = last.get("rows", {}) if saving else {}
            bench.sweeps = dict(last.get("sweeps", {}))
            try:
                SUITES[name](bench)
            except Exception:
                traceback.print_exc()
                failed.append(name)
                continue
            failed += [f"{name}: {who}" for who, row in bench.rows.items() if "error" in row]
            measured[name] = bench.results[name] = result = {
                "rows": bench.rows,
                "targets": bench.targets,
                "notes": bench.notes,
                "machine": environment.describe(),
                "finished": round(time.time()),
            } | ({"sweeps": bench.sweeps} if bench.sweeps else {})
            print(f"\n{tables.suite(result)}\n\n{tables.summary({name: result})}")
            print(f"\n{name} took {time.time() - start:.0f} s")
            if saving:
                save({name: result})
    if saving and measured:
        from benchmarks.harness import charts

        charts.draw(load(), CHECKOUT / "docs" / "img")
    if len(measured) > 1:
        print(f"\n{tables.summary(measured)}")
    if failed:
        print(f"\nCould not run: {'; '.join(failed)}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
