import os
import random
import subprocess
import sys
import time
from pathlib import Path

from asyncload._cache import layout

REPO = Path(__file__).parents[2]


def content(name, size=3000):
    return random.Random(str(name)).randbytes(size)


def home(folder):
    return Path(layout.home(str(folder)))


def segments(folder):
    return sorted(home(folder).glob("*.seg"))


def disk_use(*folders):
    return sum(path.stat().st_size for folder in folders for path in home(folder).iterdir())


def flip(path, *offsets):
    with open(path, "r+b") as file:
        for offset in offsets:
            os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, offset)[0] ^ 0x10]), offset)


def fill(cache, names, size=3000):
    cache.add(
        [layout.CacheEntry(layout.named_key(str(n)), "v", [content(n, size)], size) for n in names]
    )


def hits(cache, names, size=3000):
    """The names that hit, having checked that each gave the right bytes."""
    found = {name: cache.get(str(name), "v") for name in names}
    assert all(data in (None, content(name, size)) for name, data in found.items())
    return [name for name, data in found.items() if data is not None]


def python(code, *args, prefix=()):
    command = [*prefix, sys.executable, "-c", code, *map(str, args)]
    pipe = subprocess.PIPE
    return subprocess.Popen(command, cwd=REPO, stdin=pipe, stdout=pipe, text=True)


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
