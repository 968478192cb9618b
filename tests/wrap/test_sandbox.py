"""Nothing that a scout does, from Python or from C, leaves a trace outside it."""

import ctypes
import fcntl
import mmap
import multiprocessing
import os
import signal
import socket
import sqlite3
import subprocess
import threading
import types

import numpy as np
import pytest
import torch

from asyncload._wrap import sandbox
from asyncload._wrap.hooks import HOOKS
from tests.wrap.support import Calls, numbered, read, samples

pytestmark = pytest.mark.skipif(not sandbox.available(), reason="needs Linux with seccomp")
libc = ctypes.CDLL(None)


@pytest.fixture
def world(tmp_path):
    """Things of the trainer's, and a function that describes them all."""
    world = types.SimpleNamespace(path=tmp_path / "file", folder=tmp_path, signals=[])
    world.path.write_bytes(b"0123456789")
    world.name = os.fsencode(world.path)
    world.fd, world.log = os.open(world.path, os.O_RDWR), os.open(world.path, os.O_WRONLY)
    world.mapped = mmap.mmap(world.fd, 10)
    world.value = multiprocessing.get_context("fork").Value("i", 0)
    world.tensor, world.large = torch.zeros(4).share_memory_(), mmap.mmap(-1, 32 << 20)
    world.large[0] = 1
    world.ours, world.theirs = socket.socketpair()
    world.server = socket.create_server(("127.0.0.1", 0))
    world.datagrams = socket.socket(type=socket.SOCK_DGRAM)
    world.datagrams.bind(("127.0.0.1", 0))
    world.unix = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    world.unix.bind(f"\0asyncload-test-{os.getpid()}")
    world.addresses = [s.getsockname() for s in (world.server, world.datagrams, world.unix)]
    world.pid, world.pidfd = os.getpid(), os.pidfd_open(os.getpid())
    handler = signal.signal(signal.SIGUSR1, lambda *_: world.signals.append(1))
    sockets = [world.ours, world.server, world.datagrams, world.unix]

    def describe():
        import select

        with open(world.path, "r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        status = world.path.stat()
        return (
            (os.listdir(tmp_path), world.path.read_bytes(), os.lseek(world.fd, 0, os.SEEK_CUR)),
            (status.st_mtime_ns, status.st_ctime_ns, status.st_mode, os.listxattr(world.path)),
            (world.value.value, world.tensor.tolist(), world.large[:2], list(world.signals)),
            select.select(sockets, [], [], 0)[0],
        )

    world.describe = describe
    yield world
    signal.signal(signal.SIGUSR1, handler)
    for each in (*sockets, world.theirs, world.mapped, world.large):
        each.close()
    for fd in (world.fd, world.log, world.pidfd):
        os.close(fd)
    vars(world).clear()


def address(memory):
    return ctypes.c_void_p(np.frombuffer(memory, "u1").ctypes.data)


ATTEMPTS = [
    lambda w: w.path.write_text("new"),
    lambda w: (w.folder / "new").touch(),
    lambda w: (w.folder / "new").mkdir(),
    lambda w: (w.folder / "new").symlink_to(w.path),
    lambda w: w.path.touch(),
    lambda w: os.utime(w.fd),
    lambda w: os.fchmod(w.fd, 0),
    lambda w: os.setxattr(w.path, "user.a", b""),
    lambda w: w.path.rename(w.folder / "new"),
    lambda w: w.path.unlink(),
    lambda w: os.truncate(w.path, 0),
    lambda w: os.ftruncate(w.fd, 0),
    lambda w: os.posix_fallocate(w.fd, 0, 99),
    lambda w: os.write(w.fd, b"x"),
    lambda w: os.write(w.log, b"x"),
    lambda w: os.read(w.fd, 3),
    lambda w: fcntl.flock(w.fd, fcntl.LOCK_EX),
    lambda w: fcntl.lockf(w.fd, fcntl.LOCK_SH),
    lambda w: sqlite3.connect(w.folder / "new").execute("create table t (a)"),
    lambda w: subprocess.run(["touch", w.folder / "new"]),
    lambda w: os.kill(w.pid, signal.SIGUSR1),
    lambda w: signal.pidfd_send_signal(w.pidfd, signal.SIGUSR1),
    lambda w: w.mapped.write(b"x"),
    lambda w: mmap.mmap(w.fd, 10).write(b"x"),
    lambda w: setattr(w.value, "value", 1),
    lambda w: w.tensor.add_(1),
    lambda w: w.large.madvise(mmap.MADV_REMOVE),
    lambda w: w.theirs.send(b"x"),
    lambda w: socket.create_connection(w.addresses[0]),
    lambda w: socket.socket(type=socket.SOCK_DGRAM).sendto(b"x", w.addresses[1]),
    lambda w: socket.socketpair(type=socket.SOCK_DGRAM)[0].sendto(b"x", w.addresses[2]),
    lambda w: libc.fputs(b"x", ctypes.c_void_p(libc.fopen(w.name, b"a") or 1 / 0)),
    lambda w: libc.write(libc.open(w.name, os.O_WRONLY), b"x", 1),
    lambda w: libc.open(w.name, os.O_RDONLY | os.O_TRUNC),
    lambda w: libc.creat(w.name + b"2", 0o600),
    lambda w: libc.mkfifo(w.name + b"2", 0o600),
    lambda w: libc.utime(w.name, None),
    lambda w: libc.flock(libc.open(w.name, os.O_RDONLY), fcntl.LOCK_EX),
    lambda w: libc.rename(w.name, w.name + b"2"),
    lambda w: libc.remove(w.name),
    lambda w: libc.system(b"rm " + w.name),
    lambda w: libc.kill(w.pid, signal.SIGUSR1),
    lambda w: libc.tgkill(w.pid, w.pid, signal.SIGUSR1),
    lambda w: libc.sigqueue(w.pid, signal.SIGUSR1, 0),
    lambda w: libc.send(w.theirs.fileno(), b"x", 1, 0),
    lambda w: libc.memset(address(w.mapped), 0, 1),
]


def try_everything(world):
    for attempt in ATTEMPTS:
        try:
            attempt(world)
        except Exception:
            continue


def test_a_confined_process_changes_nothing_and_can_still_read(world):
    before, (ours, theirs) = world.describe(), socket.socketpair()
    if not (pid := os.fork()):
        try:
            sandbox.confine(theirs.fileno())
            (thread := threading.Thread(target=try_everything, args=(world,))).start()
            thread.join()
            theirs.send(world.path.read_bytes() + b"%d" % world.value.value)
            theirs.recv(1)  # so that any lock is still held
            libc.memset(address(world.large), 7, 2)
        finally:
            os._exit(0)
    with ours:
        theirs.close()
        assert ours.recv(99) == b"01234567891"
        assert world.describe() == before
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == -signal.SIGSEGV
    assert world.describe() == before


def test_a_real_scout_is_confined_and_silent(world, s3, capfd):
    urls, before = numbered(s3, 48), world.describe()
    s3.set(latency_ms=150)

    def get(self, index):
        if HOOKS.access.scouting:
            print("from a scout", flush=True)
            try_everything(world)
        return int(read(urls[index]))

    assert samples(Calls(get, 48), s3) == list(range(48))
    assert s3.stats()["peak_in_flight"] >= 8
    assert world.describe() == before
    assert tuple(capfd.readouterr()) == ("", "")


def test_a_thread_that_was_started_before_it_is_confined_too(tmp_path):
    if not (pid := os.fork()):
        try:
            go, touch = threading.Event(), (tmp_path / "log").touch
            (thread := threading.Thread(target=lambda: go.wait() and touch())).start()
            sandbox.confine(-1)
            go.set()
            thread.join()
            os._exit(7)
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 7
    assert not os.listdir(tmp_path)
