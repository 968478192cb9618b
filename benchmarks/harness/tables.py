"""Results as Markdown, for the terminal and for the marked parts of the pages in docs/."""

import re
from pathlib import Path

_MARKED = re.compile(r"<!-- results: (\S+) -->.*?<!-- end -->", re.DOTALL)
_COLUMNS = {
    "rate": "Samples/s",
    "first_rate": "In the first seconds",
    "waiting": "Waiting at 80% load",
    "megabytes_per_second": "MB/s",
    "seconds": "Seconds",
    "first_batch": "First batch, s",
    "resume": "After a resume, s",
    "same_batch": "Same batch",
    "later_first_batch": "Later starts, s",
    "longest_wait": "Longest wait, s",
    "gap_ratio": "Longest gap / mean",
    "step_ms": "Step, ms",
    "slowdown": "Step / step alone",
    "classes": "Classes a batch",
    "padding": "Padding",
    "fetched": "Fetched / used",
    "delivered": "Delivered / tokenised",
    "cpu_us": "CPU a sample, µs",
    "cores_used": "Cores in use",
    "trainer_ms_per_mb": "Trainer's CPU, ms/MB",
    "raylet_ms_per_mb": "Raylet's CPU, ms/MB",
    "pss_mb": "PSS, MB",
    "growth": "Times the first",
    "worker_private_mb": "Worker's own, MB",
    "samples": "Samples",
    "retries": "Retries",
    "kills": "Workers killed",
    "faults": "Wrong",
    "left": "Left behind",
}


def number(value: float | None) -> str:
    if value is None:
        return ""
    if isinstance(value, bool):
        return "yes" if value else "no"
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


def _with_range(row: dict, key: str) -> str:
    values = row.get("rates") if key == "rate" else row.get("ranges", {}).get(key)
    if not values or row.get("runs", 1) == 1:
        return number(row.get(key))
    return f"{number(row[key])} ({number(min(values))} to {number(max(values))})"


def suite(result: dict) -> str:
    """Medians. The first column also has the lowest and the highest run."""
    rows = result["rows"]
    keys = [key for key in _COLUMNS if any(key in row for row in rows.values())]
    head = ["", *map(_COLUMNS.get, keys)]
    body = [
        [name, *(_with_range(row, k) if k == keys[0] else number(row.get(k)) for k in keys)]
        for name, row in rows.items()
    ]
    if any(settings := [_settings(row) for row in rows.values()]):
        head.append("Settings")
        body = [[*line, text] for line, text in zip(body, settings, strict=True)]
    return "\n\n".join([_table(head, body), *result["notes"]])


def summary(results: dict) -> str:
    """The targets. They are for whoever changes the code, so they go in no page."""
    body = [
        [f"`{name}`", *_target(target)]
        for name, result in results.items()
        for target in result["targets"]
    ]
    return _table(["Suite", "Target", "Measured", "Goal", ""], body)


def _machine(results: dict) -> str:
    """Each machine, the one with the most tables first, and the latest run's versions."""
    line = "{cpu}, {cores} cores shared with the storage server, {memory_gb} GB, Linux {kernel}, "
    line += "Python {python}"
    hosts: dict[str, list[str]] = {}
    for name, result in results.items():
        hosts.setdefault(line.format(**result["machine"]), []).append(f"`{name}`")
    usual, *others = sorted(hosts, key=lambda host: -len(hosts[host]))
    latest = max(results.values(), key=lambda result: result["finished"])["machine"]
    versions = latest["peer_versions"] | latest["versions"]
    paragraphs = [
        f"{usual}. Last measured on {latest['date']}",
        *(f"For {', '.join(hosts[host])}: {host}" for host in others),
        ", ".join(f"{name} {version}" for name, version in sorted(versions.items())),
    ]
    return ".\n\n".join(paragraphs) + "."


def published(folder: Path) -> set[str]:
    """The suites that have a table in the manual."""
    return {name for page in folder.glob("*.md") for name in _MARKED.findall(page.read_text())}


def rewrite(page: Path, results: dict) -> None:
    """Replace what lies between `<!-- results: NAME -->` and `<!-- end -->`."""
    parts = {name: suite(result) for name, result in results.items() if result["rows"]}
    parts["machine"] = _machine(results)

    def block(match: re.Match) -> str:
        if match[1] not in parts:
            return match[0]
        return f"<!-- results: {match[1]} -->\n{parts[match[1]]}\n<!-- end -->"

    page.write_text(_MARKED.sub(block, page.read_text()))
