"""The calls into the native library."""

import ctypes
import errno
from pathlib import Path
from typing import Literal, cast

Mechanism = Literal["lsm", "seccomp", "seccomp+supervisor", "learning"]

_native = ctypes.CDLL(str(next(Path(__file__).parent.glob("_native*.so"))))
_native.threadbox_declare.argtypes = [ctypes.c_char_p, ctypes.c_char_p, ctypes.c_int]
_native.threadbox_mechanism.restype = ctypes.c_char_p
_native.threadbox_last_error.restype = ctypes.c_char_p


class ThreadboxError(OSError):
    """The thread could not be sandboxed, or has declared its promises before."""


def _check(status: int) -> None:
    if status != 0:
        message = _native.threadbox_last_error().decode()
        if status == errno.EINVAL:
            raise ValueError(message)
        raise ThreadboxError(status, message)


def sandbox_ps() -> None:
    """Get the process ready for sandboxed threads.

    It is optional, and costs least when it is called early.
    """
    _check(_native.threadbox_prepare())


def permissions(promises: str, name: str = "", complain: bool = False) -> Mechanism:
    """Limit the calling thread, for good, and return what enforces that.

    `promises` has words from "proc rpath wpath net id ipc threading"; an unknown one
    raises ValueError. Threads and processes that the thread starts are not limited.

    A violation kills the process, with a line that names the promise, `name` and the
    call. With `complain`, nothing is refused, and each promise is logged when it is
    first used.
    """
    if "\0" in promises + name:
        raise ValueError("promises and names may hold no NUL")
    label = name.encode(errors="surrogateescape")
    _check(_native.threadbox_declare(promises.encode(), label, bool(complain)))
    return cast(Mechanism, _native.threadbox_mechanism().decode())
