"""Gives a stand-in's Python the system calls that the official images have. conda-forge's is built for an older Linux.

That Python imports this file as it starts, before `os` copies the names of `posix`. So it must run on Python 3.6, and
it loads ctypes only when a function is called.
"""

import posix
import sys

_PIDFD_SEND_SIGNAL, _PIDFD_OPEN = 424, 434  # The same on every architecture.


def _call(name: str, *arguments: object) -> int:
    import ctypes

    function = getattr(ctypes.CDLL(None, use_errno=True), name)
    result: int = function(*arguments)
    if result < 0:
        raise OSError(ctypes.get_errno(), posix.strerror(ctypes.get_errno()))
    return result


def memfd_create(name: "str | bytes", flags: int = 1) -> int:
    import os

    return _call("memfd_create", os.fsencode(name), flags)


def copy_file_range(
    src: int, dst: int, count: int, offset_src: "int | None" = None, offset_dst: "int | None" = None
) -> int:
    from ctypes import byref, c_int64, c_size_t

    start, target = (None if offset is None else byref(c_int64(offset)) for offset in (offset_src, offset_dst))
    return _call("copy_file_range", src, start, dst, target, c_size_t(count), 0)  # Linux copies under 2 GiB a call.


def pidfd_open(pid: int, flags: int = 0) -> int:
    return _call("syscall", _PIDFD_OPEN, pid, flags)


def pidfd_send_signal(pidfd: int, signalnum: int, siginfo: None = None, flags: int = 0) -> None:
    _call("syscall", _PIDFD_SEND_SIGNAL, pidfd, int(signalnum), siginfo, flags)


def _add(since: "tuple[int, int]", **names: object) -> None:
    if sys.version_info >= since:
        vars(posix).update({**names, **vars(posix)})


_add((3, 8), memfd_create=memfd_create, MFD_CLOEXEC=1, MFD_ALLOW_SEALING=2, copy_file_range=copy_file_range)
_add((3, 9), pidfd_open=pidfd_open, P_PIDFD=3)
