"""Local disks and network mounts: reading them, and telling which kind holds a path.

No call that touches a path runs on the loop, since its mount may be dead.
"""

import contextlib
import errno
import functools
import os
import re
import stat
import subprocess
import sys
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple, TypeVar

from asyncload._storage.base import Info, Read, ReadBuffer, Skip, StorageError, as_folder, path_of
from asyncload._storage.context import Context, Retry, Transient, changed, wanted_length
from asyncload._storage.key_listing import fan_out
from asyncload._storage.threads import Call, FunctionCall, Stalled
from asyncload._storage.versions import local_version, same_version

DiskKind = Literal["network", "spinning", "fast"]

_TABLE = Path("/proc/self/mountinfo")
_NETWORK = re.compile(
    r"nfs\d?|cifs|smb.*|.*fuse.*|9p|afs|afpfs|webdav|ceph|lustre|gpfs|beegfs|glusterfs|wekafs"
    r"|panfs|pvfs2|orangefs|gfs2|ocfs2|virtiofs|vboxsf|drvfs|autofs|dvs|cvfs|yrfs|wekafsgw|fhgfs|mmfs"
    r"|prl_fs|vmhgfs|coda|ncpfs"
)
# Whatever its type, a mount of `host:/path`, `host@tcp:/name` or `//host/share` is remote.
_REMOTE_SOURCE = re.compile(r"[^/]+:/.*|//.+")

T = TypeVar("T")

_CHUNK = 4 << 20  # how often a long read shows progress and notices a cancellation
_MAX_FAST_FOLDERS = 200_000
MAX_PLAIN_READ = 256 << 10  # a larger file is worth its trip to a thread, and must be in the budget
_NAMES_A_STEP = 1000
_LISTING_WIDTH = 32
_PASSING = {errno.EMFILE, errno.ENFILE, errno.EAGAIN, errno.ENOMEM, errno.ETIMEDOUT, errno.EBUSY}
_MOUNT_TROUBLE = {errno.ESTALE, errno.EIO, errno.ENOTCONN, errno.ECONNABORTED, errno.EHOSTDOWN}
_MOUNT_ATTEMPTS = 8


class _ReadFile(Call[tuple[ReadBuffer | None, str]]):
    """Opens, checks and reads a file in one trip to a thread."""

    __slots__ = ("folders", "read")

    def __init__(self, read: Read, folders: "FastFolders") -> None:
        super().__init__()
        self.read, self.folders = read, folders

    def run(self) -> tuple[ReadBuffer | None, str]:
        read, path = self.read, path_of(self.read.url)
        # Without O_NONBLOCK, opening a named pipe would wait for a writer.
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            found = os.fstat(fd)
            if not stat.S_ISREG(found.st_mode):
                what = "a folder" if stat.S_ISDIR(found.st_mode) else "a pipe or device"
                raise StorageError("missing", read.url, f"it is {what}, not a file")
            version = local_version(found)
            self.folders.note(read.url, found.st_dev)
            if read.if_match is not None and not same_version(version, read.if_match):
                raise changed(read.url)
            if same_version(version, read.if_none_match) or self.abandoned:
                return None, version
            buffer = read.allocate(wanted_length(read, found.st_size))
            try:
                self._fill(fd, buffer.view, version)
            except BaseException:
                buffer.release()
                raise
            return buffer, version
        finally:
            os.close(fd)

    def _fill(self, fd: int, view: memoryview, version: str) -> None:
        read, size, done = self.read, len(view), 0
        while done < size and not self.abandoned:
            count = os.preadv(fd, [view[done : done + _CHUNK]], read.start + done)
            if not count:
                raise OSError(errno.ESTALE, "it is shorter than its stated size")
            self.progress = read.received = done = done + count
        if size > _CHUNK and local_version(os.fstat(fd)) != version:
            raise OSError(errno.ESTALE, "it keeps changing while it is read")

    def discard(self, result: tuple[ReadBuffer | None, str]) -> None:
        if result[0] is not None:
            result[0].release()


class FastFolders(set[str]):
    """The folders in which a read has found a file on a local SSD, which does not stall."""

    def __init__(self) -> None:
        self._devices: dict[int, bool] = {}

    def note(self, url: str, device: int) -> None:
        """It runs on the thread that has just opened the file."""
        folder = url.rpartition("/")[0]
        if device not in self._devices:
            self._devices[device] = real_disk_kind(path_of(url)) == "fast"
        if not self._devices[device] or folder in self or len(self) >= _MAX_FAST_FOLDERS:
            return
        # A link may have led here from a mount, and every `open` would then go through that.
        if folder.startswith("/") and disk_kind(folder) == "fast":
            with contextlib.suppress(OSError):
                if os.stat(folder).st_dev == device:
                    self.add(folder)


def read_plainly(url: str, start: int, length: int | None, if_match: str | None) -> bytes | None:
    """Read a file in one of `FastFolders` on this thread. `None` leaves it to `LocalBackend`.

    That is for any fault, and for a link, which may lead to a mount.
    """
    try:
        fd = os.open(url, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
        try:
            found = os.fstat(fd)
            length = found.st_size - start if length is None else length
            is_small = stat.S_ISREG(found.st_mode) and 0 <= length <= MAX_PLAIN_READ
            if not is_small or (if_match and not same_version(local_version(found), if_match)):
                return None
            data = os.pread(fd, length, start)
        finally:
            os.close(fd)
    except (OSError, ValueError):
        return None
    return data if len(data) == length and start <= found.st_size else None


class _Step(NamedTuple):
    """A folder to scan, or with `names`, some of its entries to describe."""

    url: str
    prefix: str
    # The real paths of the folders that lead here, to stop at a loop of links. Inode numbers would
    # not do: over NFS, the root of every btrfs subvolume has the same one.
    above: tuple[str, ...]
    real: str | None = None  # its own real path, unless it is the top or behind a link
    names: Sequence[str] | None = None


class _Scan(Call[tuple[list[Info], list[_Step]]]):
    """One step of a listing, on a thread."""

    __slots__ = ("names_only", "recursive", "skip", "step")

    def __init__(
        self, step: _Step, recursive: bool, skip: Skip, names_only: tuple[str, ...]
    ) -> None:
        super().__init__()
        self.names_only = names_only
        self.step, self.recursive, self.skip = step, recursive, skip if recursive else None

    def run(self) -> tuple[list[Info], list[_Step]]:
        url, prefix, above, real, names = self.step
        path = as_folder(path_of(url)) or "./"
        page: list[Info] = []
        steps: list[_Step] = []
        real = real or os.path.realpath(path)
        if names is None:
            if real in above:
                return page, steps
            above += (real,)
            try:
                entries = self._entries(path, prefix)
            except (FileNotFoundError, NotADirectoryError):
                return page, steps
            if as_folder(real).startswith(self.names_only):
                page = [Info(url + e.name, -1, None) for e in entries if e.is_file()]
                entries = [entry for entry in entries if not entry.is_file()]
            names = [entry.name for entry in entries]
            for at in range(_NAMES_A_STEP, len(names), _NAMES_A_STEP):
                steps.append(_Step(url, "", above, real, names[at : at + _NAMES_A_STEP]))
        for name in names[:_NAMES_A_STEP]:
            self.progress += 1
            try:
                found = os.lstat(path + name)
                if is_link := stat.S_ISLNK(found.st_mode):
                    found = os.stat(path + name)
            except OSError as error:
                if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
                    continue  # just deleted, or a link to nowhere
                raise
            if stat.S_ISREG(found.st_mode):
                page.append(Info(url + name, found.st_size, local_version(found)))
            elif stat.S_ISDIR(found.st_mode) and self.recursive:
                below = None if is_link else os.path.join(real, name)
                steps.append(_Step(f"{url}{name}/", "", above, below))
            elif stat.S_ISDIR(found.st_mode):
                page.append(Info(f"{url}{name}/", 0, None, True))
        return page, steps

    def _entries(self, path: str, prefix: str) -> list[os.DirEntry[str]]:
        kept = []
        with os.scandir(path) as entries:
            for entry in entries:
                self.progress += 1
                skipped = self.skip is not None and self.skip(entry.name) and _is_folder(entry)
                if entry.name.startswith(prefix) and not skipped:
                    kept.append(entry)
        return kept


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a link into a folder that this user may not search
        return True


class LocalBackend:
    """Files by path, read on threads."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self.names_only: tuple[str, ...] = ()  # folders whose files are listed with no `stat`
        self.fast_folders = FastFolders()

    async def read(self, read: Read) -> None:
        read.buffer, read.version = await self._run(read.url, _ReadFile, read, self.fast_folders)

    async def stat(self, url: str) -> Info:
        return await self._run(url, FunctionCall, functools.partial(_stat, url))

    def list(
        self, url: str, *, recursive: bool, prefix: str = "", skip: Skip = None
    ) -> AsyncIterator[list[Info]]:
        return fan_out(
            _Step(as_folder(url), prefix, ()),
            lambda step: self._run(step.url, _Scan, step, recursive, skip, self.names_only),
            _LISTING_WIDTH,
        )

    def identity(self, url: str) -> str:
        path = path_of(url)
        # Not normalised: through a link, `a/../b` need not be `b`.
        return "file://" + (path if path.startswith("/") else os.path.join(os.getcwd(), path))

    async def close(self) -> None:
        pass

    async def _run(self, url: str, make: Callable[..., Call[T]], *arguments: object) -> T:
        context = self._context
        retry = None
        while True:
            context.counters.requests += 1
            try:
                left = retry and retry.deadline - context.now()
                return await context.threads.run(make(*arguments), left)
            except Stalled:
                reason = (
                    f"the file system did not answer in {context.timeout:g} s. "
                    "Check the mount and its server, or raise timeout="
                )
                raise StorageError("unavailable", url, reason) from None
            except ValueError as error:  # a NUL in the name
                raise StorageError("missing", url, f"it is not a valid path ({error})") from None
            except OSError as error:
                retry = retry or Retry(context.timeout, context.now())
                again = error.errno in _MOUNT_TROUBLE and retry.failures < _MOUNT_ATTEMPTS
                if not again and error.errno not in _PASSING:
                    raise _translate(url, error) from error
                await context.back_off(url, retry, Transient(str(error.strerror)))


def _stat(url: str) -> Info:
    found = os.stat(path_of(url) or ".")
    if stat.S_ISDIR(found.st_mode):
        return Info(as_folder(url), 0, None, True)
    return Info(url, found.st_size, local_version(found))


def _translate(url: str, error: OSError) -> StorageError:
    if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG):
        return StorageError("missing", url, "no such file")
    if isinstance(error, PermissionError):
        return StorageError("denied", url, "permission denied; check its owner and mode")
    if error.errno in _MOUNT_TROUBLE:
        return StorageError("unavailable", url, f"{error.strerror}; check the disk or mount")
    return StorageError("other", url, str(error.strerror or error))


# Kinds of disk, from the mount table.


def disk_kind(path: str | os.PathLike[str]) -> DiskKind:
    """The kind of disk that holds this path. It touches no path, and so follows no link."""
    path = os.path.abspath(path)
    mounts = _mounts()
    return mounts[path] if path in mounts else _folder_kind(os.path.dirname(path))


def real_disk_kind(path: str) -> DiskKind:
    """As `disk_kind`, after following links. Unlike that, it may block on a dead mount."""
    forget()  # an automounter may have acted since
    if disk_kind(path) == "network" or "\0" in path:
        return "network"
    return disk_kind(os.path.realpath(path))


def bucket_mounts() -> tuple[str, ...]:
    """The folders where mountpoint-s3 is mounted. It makes two requests for each `stat`."""
    with contextlib.suppress(OSError):
        entries = _entries(os.fsdecode(_TABLE.read_bytes()))
        return tuple(f"{mount.point}/" for mount in entries if mount.source == "mountpoint-s3")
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


class _Mount(NamedTuple):
    point: str
    device: str
    kind: str
    source: str


def _entries(table: str) -> Iterator[_Mount]:
    for line in table.split("\n"):
        mount, separator, filesystem = line.partition(" - ")
        if separator:
            _, _, device, _, escaped, *_ = mount.split(" ")
            point = re.sub(r"\\([0-7]{3})", lambda digits: chr(int(digits[1], 8)), escaped)
            kind, source, *_ = *filesystem.split(" "), ""
            yield _Mount(point, device, kind, source)


def _spins(device: Path) -> bool:
    device = device.resolve()
    if device.name.startswith(("vd", "xvd", "loop")):
        return False  # virtual disks claim to rotate whatever is behind them
    for disk in (device, device.parent):  # a partition's queue is its disk's
        with contextlib.suppress(OSError):
            return (disk / "queue/rotational").read_text().strip() == "1"
    return False
