"""Descriptors on their way to another process, as macOS needs them sent."""

import contextlib
import os
import socket
import sys

import pytest

from asyncload._ipc import channel, protocol
from asyncload._ipc.channel import Channel, wait
from tests.support.leaks import descriptors

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="looks in /proc")


@pytest.fixture
def ends(monkeypatch):
    monkeypatch.setattr(channel, "_AWAITS_RECEIPT", True)
    sender, receiver = map(Channel, socket.socketpair())
    with contextlib.closing(sender), contextlib.closing(receiver):
        yield sender, receiver


def send_socket(sender):
    """Returns the end that stays, and the name of the one that goes."""
    ours, theirs = socket.socketpair()
    name = os.readlink(f"/proc/self/fd/{theirs.fileno()}")
    sender.send(protocol.UseRelay(), theirs.detach())
    ours.settimeout(20)
    return ours, name


def is_open(name):
    return name in {target for _, target in descriptors()}


def test_a_socket_stays_open_in_the_sender_until_it_is_received(ends):
    sender, receiver = ends
    ours, name = send_socket(sender)
    with ours:
        assert is_open(name)
        while not receiver.receive():
            pass
        with socket.socket(fileno=receiver.fds.popleft()) as theirs:
            theirs.send(b"hello")
        assert not receiver.fds
        assert [ours.recv(9), ours.recv(9)] == [b"hello", b""]


def test_a_receiver_that_dies_first_shows_as_a_hang_up(ends):
    sender, receiver = ends
    with send_socket(sender)[0] as ours:
        receiver.close()
        assert ours.recv(1) == b""


@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_a_fork_does_not_keep_a_socket_that_is_on_its_way(ends):
    ours, name = send_socket(ends[0])
    with ours:
        if not (pid := os.fork()):
            os._exit(is_open(name))
        assert os.waitpid(pid, 0)[1] == 0


def test_many_descriptors_arrive_in_order(ends, tmp_path):
    sender, receiver = ends
    for number in range(11):
        (tmp_path / str(number)).write_text(str(number))
    sender.put(protocol.Attach(), *(os.open(tmp_path / str(n), os.O_RDONLY) for n in range(11)))
    sender.send_all()
    while wait([receiver], 0):
        receiver.receive()
    assert [int(os.read(fd, 9)) for fd in receiver.fds] == [*range(11)]
