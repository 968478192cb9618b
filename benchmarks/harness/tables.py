"""Results as Markdown, for the terminal and for the marked parts of the pages in docs/."""

import re
from pathlib import Path

_COLUMNS = {
    "rate": "Samples/s",
    "megabytes_per_second": "MB/s",
    "seconds": "Seconds",
    "first_batch": "First batch, s",
    "later_first_batch": "Later starts, s",
    "longest_wait": "Longest wait, s",
    "gap_ratio": "Longest gap / mean",
    "step_ms": "Step, ms",
    "slowdown": "Step / step alone",
    "decode_ms": "CPU, ms",
    "difference": "Mean difference",
    "later_rate": "Later epochs, samples/s",
    "hit_share": "Hit share",
    "disk_share": "Disk / limit",
    "classes": "Classes a batch",
    "padding": "Padding",
    "cpu_us": "CPU a sample, µs",
    "cpu_training_us": "in training",
    "cpu_io_us": "in I/O",
    "pss_mb": "PSS, MB",
    "worker_private_mb": "Worker's own, MB",
    "samples": "Samples",
    "retries": "Retries",
    "kills": "Workers killed",
    "descriptors": "Descriptors",
    "open_us": "Open, µs",
    "lookup_us": "Look-up, µs",
    "runs": "Runs",
}


def number(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{round(value, 5):.3g}"


def _table(head: list[str], body: list[list[str]]) -> str:
    lines = [head, ["---"] * len(head), *body]
    return "\n".join(f"| {' | '.join(c.replace('|', '/') for c in line)} |" for line in lines)


def _settings(row: dict) -> str:
    if "error" in row:
        return f"failed: {row['error']}"
    return ", ".join(f"{key}={value}" for key, value in row.get("settings", {}).items())


def _target(target: dict) -> list[str]:
    return [target["what"], number(target["measured"]), target["goal"], target["verdict"]]


def suite(result: dict) -> str:
    rows = result["rows"]
    keys = [key for key in _COLUMNS if any(key in row for row in rows.values())]
    figures = [
        [name, *(number(row.get(key)) for key in keys), _settings(row)]
        for name, row in rows.items()
    ]
    parts = [_table(["", *map(_COLUMNS.get, keys), "Settings"], figures), *result["notes"]]
    if result["targets"]:
        parts.append(_table(["Target", "Measured", "Goal", ""], [*map(_target, result["targets"])]))
    return "\n\n".join(parts)


def summary(results: dict) -> str:
    body = [
        [f"`{name}`", *_target(target)]
        for name, result in results.items()
        for target in result["targets"]
    ]
    return _table(["Suite", "Target", "Measured", "Goal", ""], body)


def _machine(results: dict) -> str:
    machine = max(results.values(), key=lambda result: result["finished"])["machine"]
    versions = machine["peer_versions"] | machine["versions"]
    return (
        "{cpu}, {cores} cores shared with the storage server, {memory_gb} GB, Linux {kernel}, "
        "Python {python}. Measured on {date}.\n\n".format(**machine)
        + ", ".join(f"{name} {version}" for name, version in sorted(versions.items()))
        + "."
    )


def rewrite(page: Path, results: dict) -> None:
    """Replace what lies between `<!-- results: NAME -->` and `<!-- end -->`."""
    parts = {name: suite(result) for name, result in results.items()}
    parts |= {"machine": _machine(results), "summary": summary(results)}

    def block(match: re.Match) -> str:
        if match[1] not in parts:
            return match[0]
        return f"<!-- results: {match[1]} -->\n{parts[match[1]]}\n<!-- end -->"

    marked = re.compile(r"<!-- results: (\S+) -->.*?<!-- end -->", re.DOTALL)
    page.write_text(marked.sub(block, page.read_text()))
