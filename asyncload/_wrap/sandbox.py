"""Has the kernel keep a forked process from changing anything outside itself. It needs Linux.

The process loses every way out that it inherited, and then all system calls but those listed here.
That stops whatever a dataset or a C library does in good faith. It is no defence against an attack.
"""

import contextlib
import ctypes
import errno
import fcntl
import mmap
import os
import platform
import resource
import socket
import struct
import sys
from typing import NamedTuple

from asyncload._workers.positions import open_again, open_files, replace
from asyncload._wrap.spool import anonymous_copy

libc = ctypes.CDLL(None, use_errno=True)
libc.mmap.restype = ctypes.c_void_p
libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
libc.mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]

_MAX_COPIED = 16 << 20  # bytes of one shared mapping; a larger one is made read-only
_MAX_COPIED_IN_ALL = 256 << 20
_MAX_COPIED_FILE = 1 << 20  # one that is open to write and read; a larger one is made read-only
_MAP_FIXED = 0x10
_PR_GET_SECCOMP, _PR_SET_NO_NEW_PRIVS = 21, 38
_SECCOMP, _SET_FILTER, _EVERY_THREAD = "seccomp:317:277", 1, 1
_CLONE_THREAD = 0x10000

# A system call is written `name:x86-64's number:ARM64's`, with no number where there is none.
_MACHINES = {"x86_64": (1, 0xC000003E), "aarch64": (2, 0xC00000B7)}  # the field, the kernel's tag

# These touch only the process itself. It can write only to pipes and memory of its own making.
_HARMLESS = """
read:0:63 pread64:17:67 readv:19:65 preadv2:327:286 lseek:8:62 close:3:57 getdents64:217:61
write:1:64 pwrite64:18:68 writev:20:66 sendfile:40:71 ftruncate:77:46 fadvise64:221:223
stat:4: lstat:6: fstat:5:80 newfstatat:262:79 statx:332:291 statfs:137:43 fstatfs:138:44
access:21: faccessat:269:48 faccessat2:439:439 readlink:89: readlinkat:267:78 getcwd:79:17
chdir:80:49 dup:32:23 dup2:33: dup3:292:24 pipe:22: pipe2:293:59 memfd_create:319:279
eventfd2:290:19 sendto:44:206 recvfrom:45:207 recvmsg:47:212 getsockname:51:204 getsockopt:55:209
poll:7: ppoll:271:73 select:23: pselect6:270:72 epoll_create1:291:20 epoll_ctl:233:21
epoll_wait:232: epoll_pwait:281:22 mmap:9:222 munmap:11:215 mremap:25:216 mprotect:10:226 brk:12:214
rt_sigaction:13:134 rt_sigprocmask:14:135 rt_sigreturn:15:139 sigaltstack:131:132
restart_syscall:219:128 futex:202:98 set_robust_list:273:99 rseq:334:293 sched_yield:24:124
nanosleep:35:101 clock_nanosleep:230:115 clock_gettime:228:113 clock_getres:229:114
gettimeofday:96:169 getpid:39:172 getppid:110:173 gettid:186:178 getuid:102:174 geteuid:107:175
getgid:104:176 getegid:108:177 uname:63:160 sysinfo:99:179 getrusage:98:165 getrlimit:97:163
sched_getaffinity:204:123 getcpu:309:168 getrandom:318:278 exit:60:93 exit_group:231:94
"""
# These succeed and do nothing. A real lock, once abandoned, would hang a worker.
_PRETENDED = "flock:73:32 mkdir:83: mkdirat:258:34 fsync:74:82 fdatasync:75:83"

# Classic BPF. A step is an operation, the steps to skip if true and if false, and a value.
_LOAD, _EQUALS, _HAS_BITS, _RETURN = 0x20, 0x15, 0x45, 0x06
_ALLOW, _FAIL_WITH = 0x7FFF0000, 0x50000
_SUCCEED, _REFUSE = _FAIL_WITH, _FAIL_WITH | errno.EPERM


class _Rule(NamedTuple):
    """A call whose outcome depends on one argument."""

    call: str
    argument: int
    test: int
    outcomes: dict[int, int]  # by the value to test for
    otherwise: int = _REFUSE


def available() -> bool:
    """Whether `confine` is likely to work here."""
    return (
        sys.platform == "linux"
        and platform.machine() in _MACHINES
        and os.path.exists("/proc/self/maps")
        and libc.prctl(_PR_GET_SECCOMP, 0, 0, 0, 0) >= 0
    )


def confine(keep: int) -> None:
    """Confine this process, but for its socket `keep`. Raises `OSError`.

    That includes any thread that a library has started again after the fork, as loggers do.
    """
    if not available():
        raise OSError("this system has no seccomp")
    with contextlib.suppress(ValueError):  # a limit of one byte also stops a dump to a program
        resource.setrlimit(resource.RLIMIT_CORE, (1, 1))
    _unshare_memory()
    _unshare_descriptors(keep)
    code = b"".join(struct.pack("HBBI", *step) for step in _filter())
    steps = ctypes.create_string_buffer(code)
    program = struct.pack("HP", len(code) // 8, ctypes.addressof(steps))
    seccomp = int(_SECCOMP.split(":")[_MACHINES[platform.machine()][0]])
    libc.prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    if libc.syscall(seccomp, _SET_FILTER, _EVERY_THREAD, program):
        raise OSError(ctypes.get_errno(), "the kernel refuses a seccomp filter")


def _unshare_descriptors(keep: int) -> None:
    """Files can still be read. Everything else leads to /dev/null, standard output too."""
    files, null = open_files(), os.open(os.devnull, os.O_RDWR)
    for descriptor in files.keys() - {keep}:
        if descriptor > 2 and files[descriptor] in (os.O_RDONLY, os.O_RDWR):
            with contextlib.suppress(OSError):
                fresh = open_again(descriptor)
                if files[descriptor] == os.O_RDWR and os.fstat(fresh).st_size <= _MAX_COPIED_FILE:
                    with open(fresh, "rb") as file:  # only a copy can be written to
                        fresh = anonymous_copy(file.read())
                replace(descriptor, fresh)
                continue
        os.dup2(null, descriptor)
    os.close(null)


def _unshare_memory() -> None:
    """Copy what is small, since even reading a `multiprocessing.Value` writes to its lock."""
    with open("/proc/self/maps", "rb") as maps:
        shared = [fields for fields in map(bytes.split, maps) if fields[1][1::2] == b"ws"]
    room, memory = _MAX_COPIED_IN_ALL, os.open("/proc/self/mem", os.O_RDONLY)
    for addresses, *_ in shared:
        start, stop = (int(edge, 16) for edge in addresses.split(b"-"))
        size, data = stop - start, b""
        if size <= min(room, _MAX_COPIED):
            with contextlib.suppress(OSError):  # a device's memory, or past the end of a file
                data = os.pread(memory, size, start)
        if data:
            flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
            done = libc.mmap(start, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, 0) == start
        else:
            done = libc.mprotect(start, size, mmap.PROT_READ) == 0
        if not done:
            raise OSError(ctypes.get_errno(), "shared memory cannot be protected")
        ctypes.memmove(start, data, len(data))
        room -= len(data)
    os.close(memory)


def _rules() -> list[_Rule]:
    writing = {os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC: _FAIL_WITH | errno.EROFS}
    flags = (fcntl.F_DUPFD, fcntl.F_DUPFD_CLOEXEC, *range(fcntl.F_GETFD, fcntl.F_SETFL + 1))
    locks = (fcntl.F_SETLK, fcntl.F_SETLKW, 37, 38)  # the last two are F_OFD_SETLK(W)
    controls = dict.fromkeys(flags, _ALLOW) | dict.fromkeys(locks, _SUCCEED)
    own_flags = dict.fromkeys((0x5421, 0x5450, 0x5451), _ALLOW)  # FIONBIO, FIONCLEX and FIOCLEX
    # A datagram socket could send to any address. A stream reaches only its pair.
    stream = socket.SOCK_STREAM | socket.SOCK_CLOEXEC
    streams = dict.fromkeys((socket.SOCK_STREAM, stream, stream | socket.SOCK_NONBLOCK), _ALLOW)
    return [
        _Rule("open:2:", 1, _HAS_BITS, writing, _ALLOW),
        _Rule("openat:257:56", 2, _HAS_BITS, writing, _ALLOW),
        _Rule("fcntl:72:25", 1, _EQUALS, controls),
        _Rule("ioctl:16:29", 1, _EQUALS, own_flags, _FAIL_WITH | errno.ENOTTY),
        _Rule("socketpair:53:199", 1, _EQUALS, streams),
        _Rule("clone:56:220", 0, _HAS_BITS, {_CLONE_THREAD: _ALLOW}),
        _Rule("clone3:435:435", 0, _EQUALS, {}, _FAIL_WITH | errno.ENOSYS),  # so `clone` is used
        _Rule("madvise:28:233", 2, _EQUALS, {9: _REFUSE}, _ALLOW),  # MADV_REMOVE erases a file
        _Rule("tgkill:234:131", 0, _EQUALS, {os.getpid(): _ALLOW}),
        _Rule("prlimit64:302:261", 0, _EQUALS, {0: _ALLOW}),
    ]


def _filter() -> list[tuple[int, int, int, int]]:
    field, tag = _MACHINES[platform.machine()]
    bodies = {call: [(_RETURN, 0, 0, _ALLOW)] for call in _HARMLESS.split()}
    bodies |= {call: [(_RETURN, 0, 0, _SUCCEED)] for call in _PRETENDED.split()}
    for rule in _rules():
        body = bodies[rule.call] = [(_LOAD, 0, 0, 16 + 8 * rule.argument)]
        for value, outcome in rule.outcomes.items():
            body += [(rule.test, 0, 1, value), (_RETURN, 0, 0, outcome)]
        body.append((_RETURN, 0, 0, rule.otherwise))
    steps = [(_LOAD, 0, 0, 4), (_EQUALS, 1, 0, tag), (_RETURN, 0, 0, _REFUSE), (_LOAD, 0, 0, 0)]
    for call, body in bodies.items():
        if number := call.split(":")[field]:
            steps += [(_EQUALS, 0, len(body), int(number)), *body]
    return [*steps, (_RETURN, 0, 0, _REFUSE)]
