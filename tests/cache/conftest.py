import contextlib
import shutil
import subprocess

import pytest

from asyncload._cache.store import Cache
from tests.cache import helpers


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def warned():
    return []


@pytest.fixture
def open_cache(folder, warned):
    with contextlib.ExitStack() as stack:

        def make(size=10**9, folders=(folder,)):
            cache = Cache([str(path) for path in folders], size, warned.append)
            stack.callback(cache.close)
            return cache

        yield make


@pytest.fixture
def spawn():
    with contextlib.ExitStack() as stack:

        def start(*args, **options):
            child = stack.enter_context(helpers.python(*args, **options))
            stack.callback(child.kill)
            return child

        yield start


@pytest.fixture
def own_mounts():
    prefix = ["unshare", "--map-root-user", "--mount"]
    probe = [*prefix, "mount", "-t", "tmpfs", "tmpfs", "/tmp"]
    if not shutil.which("unshare") or subprocess.run(probe, capture_output=True).returncode:
        pytest.skip("needs a private mount namespace")
    return prefix
