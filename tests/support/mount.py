"""The `mount` fixture: write under `.root`, read under `.path`."""

import contextlib
from pathlib import Path
from typing import NamedTuple

import pytest

from benchmarks.mount import MountUnavailable, serve


class Mount(NamedTuple):
    root: Path
    path: Path
    pid: int  # SIGSTOP it for a server that stops answering


@pytest.fixture
def mount(tmp_path_factory):
    root = tmp_path_factory.mktemp("mounted")
    with contextlib.ExitStack() as stack:
        try:
            path, pid = stack.enter_context(serve(root, 1))
        except MountUnavailable as error:
            pytest.skip(str(error))
        yield Mount(root, path, pid)
