import platform
import tomllib
from pathlib import Path

import numpy as np
import pytest

import asyncload
from asyncload._cli import main


def test_the_version_is_the_projects_and_comes_with_what_a_bug_report_needs(capsys):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert asyncload.__version__ == project["version"]
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    first, python, _, libraries = capsys.readouterr().out.splitlines()
    assert first == f"asyncload {project['version']}" and platform.python_version() in python
    assert f"numpy {np.__version__}" in libraries and "torch 2." in libraries
