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
def mount(request, tmp_path_factory):
    manner = getattr(request, "param", ())
    root = tmp_path_factory.mktemp("mounted")
    with contextlib.ExitStack() as stack:
        try:
            path, pid = stack.enter_context(serve(root, 1, *manner))
        except MountUnavailable as error:
            pytest.skip(str(error))
        yield Mount(root, path, pid)
