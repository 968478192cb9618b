"""The python blocks of each page run as one script, in a temporary folder, on a test server.

A block marked `<!-- needs LIBRARY -->` runs where that is installed: see `make test-newest`.
Each recipe is a script of its own, as it is for the reader who copies it.
"""

import importlib.util
import re
import subprocess
import sys
import textwrap
from itertools import product
from pathlib import Path

import pytest
from PIL import Image

from asyncload._lab.slow_s3 import SlowS3

CHECKOUT = Path(__file__).parents[2]
BLOCK = re.compile(
    r"^(?: *<!-- (?:(?P<skip>not run)|needs (?P<needs>\w+)) -->\n)?"
    r" *```python\n(?P<code>.*?)^ *```$",
    re.MULTILINE | re.DOTALL,
)


def script_of(page):
    """The blocks to run, each on the lines that it has in the page, so that tracebacks match."""
    script = ""
    for block in BLOCK.finditer(page):
        if not block["skip"] and (not block["needs"] or importlib.util.find_spec(block["needs"])):
            script += "\n" * (page.count("\n", 0, block.start("code")) - script.count("\n"))
            script += textwrap.dedent(block["code"])
    return script


RECIPES_PAGE = CHECKOUT / "docs" / "recipes.md"
RECIPES = {
    section.partition("\n")[0]: [block["code"] for block in BLOCK.finditer(section)]
    for section in RECIPES_PAGE.read_text().split("\n## ")[1:]
}
PAGES = [
    page
    for page in [CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/*.md"))]
    if page != RECIPES_PAGE and script_of(page.read_text())
]


def test_blocks_keep_their_lines_and_marked_ones_are_left_out():
    page = "# A\n```python\na\n```\n<!-- not run -->\n```python\nb\n```\n  ```python\n  c\n  ```\n"
    assert script_of(page).splitlines() == ["", "", "a", "", "", "", "", "", "", "c"]


@pytest.fixture(scope="module")
def endpoint(tmp_path_factory):
    root = tmp_path_factory.mktemp("docs-s3")
    for split, label, index in product(("train", "val"), ("cat", "dog"), range(20)):
        (folder := root / "bucket" / split / label).mkdir(parents=True, exist_ok=True)
        colour = (index * 12, 200 * (label == "dog"), 90)
        Image.new("RGB", (320, 240), colour).save(folder / f"{index:03d}.jpg")
    with SlowS3(root, latency_ms=0) as server:
        yield server.url


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_runs(page, endpoint, tmp_path, monkeypatch):
    if page.name != "README.md":  # which must run with no server
        monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
    monkeypatch.setenv("HOME", str(tmp_path))
    (script := tmp_path / f"page_{page.stem}.py").write_text(script_of(page.read_text()))
    done = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("title", RECIPES)
def test_recipe_runs_as_written_and_from_a_bucket(title, tmp_path, monkeypatch):
    generate, recipe = RECIPES[title]
    from_bucket, roots = re.subn(r'^ROOT = "', 'ROOT = "s3://', recipe, flags=re.MULTILINE)
    assert roots == 1
    # One process imports torch once. Each block has its own globals, since a reader with real data
    # leaves out the first, and the bucket's run has its own folder, where no checkpoint lies.
    blocks = {"generate": generate, "recipe": recipe, "from_bucket": from_bucket}
    for name, code in blocks.items():
        (tmp_path / f"{name}.py").write_text(code)
    (tmp_path / "elsewhere").mkdir()
    driver = """
        import os, runpy
        runpy.run_path("generate.py", run_name="__main__")
        runpy.run_path("recipe.py", run_name="__main__")
        os.chdir("elsewhere")
        runpy.run_path("../from_bucket.py", run_name="__main__")
    """
    monkeypatch.setenv("HOME", str(tmp_path))
    with SlowS3(tmp_path, latency_ms=0) as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        command = [sys.executable, "-c", textwrap.dedent(driver)]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
def test_the_pretraining_recipe_resumes_when_it_is_run_again(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (script := tmp_path / "twice.py").write_text("".join(RECIPES["Language-model pretraining"]) * 2)
    done = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert re.findall(r"\[.*\]", done.stdout) == ["[120, 40]", "[240, 80]"]
