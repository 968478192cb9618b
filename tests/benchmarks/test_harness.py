import json
import math
import re

import numpy as np
import pytest

from benchmarks import data
from benchmarks.harness import tables
from benchmarks.harness.bench import Bench, Rows
from benchmarks.job import Job, Receipt
from benchmarks.suites import SUITES


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.setattr(data, "ROOT", tmp_path / "s3")
    files = data.Files("tiny", 10, ".bin", 3, lambda seed: data.noise(100, seed))
    monkeypatch.setitem(data.FILES, "tiny", files)
    data.ensure("tiny")
    return Job("tiny", "raw")


def check(job, contents, indices):
    receipt = Receipt(job)
    receipt.add((np.stack([job.sample(index) for index in contents]), np.array(indices)))
    receipt.check()


def test_only_the_right_samples_pass(job):
    check(job, [7, 2, 9], [7, 2, 9])
    with pytest.raises(AssertionError, match="2 wrong samples, the first 7"):
        check(job, [2, 7, 9], [7, 2, 9])
    with pytest.raises(AssertionError, match="sample 7 came 2 times"):
        check(job, [7, 2, 7], [7, 2, 7])


def test_a_failed_contestant_neither_meets_nor_misses_a_target():
    rows = Rows(ours={"rate": 30.0}, slow={"rate": 10.0}, broken={"error": "no"})
    bench = Bench({}, quick=True, only=[], repeats=None)
    for peer, goal in (("slow", 2), ("slow", 4), ("broken", 2)):
        bench.target("ratio", rows.ratio("ours", peer), ">=", goal)
    assert [target["verdict"] for target in bench.targets] == ["met", "missed", "not measured"]
    assert math.isnan(rows.figure("absent"))


def test_only_the_marked_tables_of_measured_suites_are_rewritten(tmp_path):
    kept = "<!-- results: b -->\nkept\n<!-- end -->\n"
    (page := tmp_path / "page.md").write_text(
        f"prose\n<!-- results: a -->\nold\n<!-- end -->\n{kept}"
    )
    machine = dict.fromkeys(("cpu", "cores", "memory_gb", "kernel", "python", "date"), "x")
    machine |= {"versions": {}, "peer_versions": {}}
    rows = {"ours": {"rate": 1234.5}, "peer": {"error": "a | b"}}
    result = {"rows": rows, "targets": [], "notes": [], "machine": machine, "finished": 0}
    tables.rewrite(page, {"a": result})
    text = page.read_text()
    assert text.startswith("prose\n") and text.endswith(kept) and "old" not in text
    assert "| ours | 1,234 |" in text
    assert "| peer |  | failed: a / b |" in text


def test_a_table_from_another_machine_says_so(tmp_path):
    (page := tmp_path / "page.md").write_text("<!-- results: machine -->\n<!-- end -->")
    rest = dict.fromkeys(("cores", "memory_gb", "kernel", "python", "date"), "x")
    rest |= {"versions": {}, "peer_versions": {}}
    results = {
        name: {"rows": {}, "machine": rest | {"cpu": cpu}, "finished": at}
        for at, (name, cpu) in enumerate([("a", "Usual"), ("b", "Usual"), ("c", "Other")])
    }
    tables.rewrite(page, results)
    assert "-->\nUsual, " in page.read_text() and "For `c`: Other, " in page.read_text()


def test_the_manual_has_each_recorded_suite_once_and_no_other():
    pages = "".join(page.read_text() for page in (data.CHECKOUT / "docs").glob("*.md"))
    recorded = json.loads((data.CHECKOUT / "benchmarks/results.json").read_text())["suites"]
    assert sorted(re.findall(r"<!-- results: (\S+) -->", pages)) == sorted([*recorded, "machine"])
    assert set(recorded) <= set(SUITES)
    assert all(tables.suite(result) in pages for result in recorded.values())
