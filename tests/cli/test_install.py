"""The package works once installed away from the checkout. Dependencies are reused, not fetched."""

import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]
CHECKOUT = Path(__file__).parents[2]


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def as_wheel(project):
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", cwd=project)
    (wheel,) = project.glob("dist/*.whl")
    return wheel


def as_git_url(project):
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Snapshot"]):
        run(*git, *command, cwd=project)
    return f"git+{project.as_uri()}"


@pytest.mark.parametrize("package", [as_wheel, as_git_url])
def test_demo_runs_after_installing(package, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    project, home = tmp_path / "project", tmp_path / "venv"
    shutil.copytree(CHECKOUT / "asyncload", project / "asyncload")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(CHECKOUT / name, project)
    venv.create(home, symlinks=True)
    python = home / "bin" / "python"
    (site,) = home.glob("lib/*/site-packages")
    # A folder added this way lends its packages, but its own editable installs stay inactive.
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--ignore-installed"]
    run(python, "-m", "pip", "install", *offline, package(project), cwd=tmp_path)
    shutil.rmtree(project)

    found = run(python, "-c", "import asyncload; print(asyncload.__file__)", cwd=tmp_path)
    assert Path(found.strip()).parent == site / "asyncload"
    assert (site / "asyncload" / "py.typed").exists()
    output = run(home / "bin" / "asyncload", "demo", "--images", "128", cwd=tmp_path)
    assert "All three delivered the same images" in output
