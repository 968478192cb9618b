"""A folder behind a FUSE mount that waits as a distant NFS server would."""

import contextlib
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

SOURCE = Path(__file__).with_name("slow_mount.c")


class MountUnavailable(RuntimeError):
    """This machine cannot build or mount the file system."""


def build(folder: Path) -> Path:
    missing = [name for name in ("cc", "pkg-config", "fusermount3") if not shutil.which(name)]
    if missing or not os.access("/dev/fuse", os.R_OK | os.W_OK):
        raise MountUnavailable(f"the slow mount needs {', '.join(missing) or '/dev/fuse'}")
    flags = subprocess.run(
        ["pkg-config", "fuse3", "--cflags", "--libs"], capture_output=True, text=True
    )
    if flags.returncode:
        raise MountUnavailable("the slow mount needs FUSE's headers (libfuse3-dev)")
    program = folder / "slow_mount"
    subprocess.run(["cc", "-O2", SOURCE, "-o", program, *flags.stdout.split()], check=True)
    return program


@contextlib.contextmanager
def serve(root: str | os.PathLike[str], ms: float) -> Iterator[tuple[Path, int]]:
    """The mount point and the server's process id."""
    with tempfile.TemporaryDirectory(prefix="slow-mount-") as folder:
        program, point = build(Path(folder)), Path(folder, "mount")
        point.mkdir()
        with subprocess.Popen([program, root, point, str(ms)]) as server:
            try:
                deadline = time.monotonic() + 30
                while not os.path.ismount(point):
                    if server.poll() is not None or time.monotonic() > deadline:
                        raise MountUnavailable("FUSE refused to mount here")
                    time.sleep(0.01)
                yield point, server.pid
            finally:
                server.kill()
                server.wait()
                subprocess.run(["fusermount3", "-uzq", point], check=False)


@contextlib.contextmanager
def slow_mount(root: str | os.PathLike[str], ms: float = 5) -> Iterator[Path]:
    """Show `root`, read-only, where each open, read and listing takes `ms` milliseconds."""
    with serve(root, ms) as (point, _):
        yield point
