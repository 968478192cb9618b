"""What kind of disk a path is on, answered without touching the path: its mount may be dead."""

import contextlib
import functools
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

DiskKind = Literal["network", "spinning", "fast"]

_TABLE = Path("/proc/self/mountinfo")
_NETWORK = re.compile(
    r"nfs\d?|cifs|smb.*|.*fuse.*|9p|afs|afpfs|webdav|ceph|lustre|gpfs|beegfs|glusterfs|wekafs"
    r"|panfs|pvfs2|orangefs|gfs2|ocfs2|virtiofs|vboxsf|drvfs|autofs|dvs|cvfs|yrfs|wekafsgw|fhgfs|mmfs"
    r"|prl_fs|vmhgfs|coda|ncpfs"
)
# Whatever its type, a mount of `host:/path`, `host@tcp:/name` or `//host/share` is remote.
_REMOTE_SOURCE = re.compile(r"[^/]+:/.*|//.+")


def disk_kind(path: str | os.PathLike[str]) -> DiskKind:
    """The kind of disk that holds this path. Symbolic links are not followed."""
    path = os.path.abspath(path)
    mounts = _mounts()
    return mounts[path] if path in mounts else _folder_kind(os.path.dirname(path))


def bucket_mounts() -> tuple[str, ...]:
    """The folders where mountpoint-s3 is mounted. It makes two requests for each `stat`."""
    with contextlib.suppress(OSError):
        entries = _entries(os.fsdecode(_TABLE.read_bytes()))
        return tuple(f"{point}/" for point, _, _, source in entries if source == "mountpoint-s3")
    return ()


def forget() -> None:
    """Read the mount table again at the next question."""
    _mounts.cache_clear()
    _folder_kind.cache_clear()


@functools.lru_cache(maxsize=4096)
def _folder_kind(folder: str) -> DiskKind:
    mounts = _mounts()
    while folder not in mounts and folder != (parent := os.path.dirname(folder)):
        folder = parent
    return mounts.get(folder, "fast")


@functools.cache
def _mounts() -> dict[str, DiskKind]:
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        if sys.platform == "linux":
            return parse_mountinfo(os.fsdecode(_TABLE.read_bytes()))
        table = subprocess.run(["mount"], capture_output=True, text=True, timeout=10).stdout
        found = re.findall(r" on (.+) \((\w+)", table)
        return {point: "network" if _NETWORK.fullmatch(kind) else "fast" for point, kind in found}
    return {}


def parse_mountinfo(table: str, devices: str = "/sys/dev/block") -> dict[str, DiskKind]:
    """The kind of disk at each mount point. A later mount hides an earlier one at its point."""
    mounts: dict[str, DiskKind] = {}
    for point, device, kind, source in _entries(table):
        if _NETWORK.fullmatch(kind) or _REMOTE_SOURCE.fullmatch(source):
            mounts[point] = "network"
        else:
            mounts[point] = "spinning" if _spins(Path(devices, device)) else "fast"
    return mounts


def _entries(table: str) -> Iterator[tuple[str, str, str, str]]:
    """Each mount's point, device, type and source."""
    for line in table.split("\n"):
        mount, separator, filesystem = line.partition(" - ")
        if separator:
            _, _, device, _, escaped, *_ = mount.split(" ")
            point = re.sub(r"\\([0-7]{3})", lambda digits: chr(int(digits[1], 8)), escaped)
            kind, source, *_ = *filesystem.split(" "), ""
            yield point, device, kind, source


def _spins(device: Path) -> bool:
    device = device.resolve()
    if device.name.startswith(("vd", "xvd", "loop")):
        return False  # virtual disks claim to rotate whatever is behind them
    for disk in (device, device.parent):  # a partition's queue is its disk's
        with contextlib.suppress(OSError):
            return (disk / "queue/rotational").read_text().strip() == "1"
    return False
