"""The package installs beside what its users have, with the pip that comes with Python."""

import importlib.metadata
import json
import shutil
import venv

import pytest

from tests.cli.test_install import CHECKOUT, run

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]
EXTRAS = "[image,audio,video,manifest,plot]"


@pytest.fixture
def pip(tmp_path):
    """Runs `pip install` in a new environment, and gives the versions that it chose."""
    shutil.copytree(CHECKOUT / "asyncload", tmp_path / "project" / "asyncload")
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(CHECKOUT / name, tmp_path / "project")
    venv.create(tmp_path / "venv", symlinks=True, with_pip=True)
    # With the metadata of our torch, pip takes it for installed and does not fetch gigabytes.
    (site,) = tmp_path.glob("venv/lib/*/site-packages")
    torch = importlib.metadata.distribution("torch")
    (record := site / f"torch-{torch.version}.dist-info").mkdir()
    (record / "METADATA").write_text(torch.read_text("METADATA"))

    def install(*arguments):
        command = [tmp_path / "venv/bin/pip", "install", "--no-compile", "--report", "report.json"]
        run(*command, f"torch=={torch.version}", *arguments, cwd=tmp_path)
        chosen = json.loads((tmp_path / "report.json").read_text())["install"]
        return {entry["metadata"]["name"]: entry["metadata"]["version"] for entry in chosen}

    return install


def test_no_neighbour_is_held_back_in_one_command_or_in_two(pip):
    newest = pip("--dry-run", "--no-deps", "boto3", "datasets", "lightning")
    together = pip("--dry-run", f"./project{EXTRAS}", *newest, "torchvision")
    assert len(newest) == 3 and newest.items() <= together.items() and "torchvision" in together

    assert "s3fs" not in pip("./project")
    for upgrade in False, True:
        if upgrade:
            pip("--upgrade", "pip")
        assert newest.items() <= pip("--dry-run", *newest).items()
