"""Hands one value at a time to another thread."""

import ctypes
import time
from typing import Generic, TypeVar

T = TypeVar("T")

_libc = ctypes.CDLL(None)
_Semaphore = ctypes.c_long * 4
_Timespec = ctypes.c_long * 2


class Mailbox(Generic[T]):
    """Like a queue of one, at fewer context switches.

    Python's own locks wake a thread while the waker holds the GIL, so that it runs only
    to sleep again. ctypes lets go of the GIL first.
    """

    __slots__ = ("_semaphore", "_value")
    _value: T

    def __init__(self) -> None:
        self._semaphore = _Semaphore()
        _libc.sem_init(self._semaphore, 0, 0)

    def put(self, value: T) -> None:
        self._value = value
        _libc.sem_post(self._semaphore)

    def take(self) -> T:
        # A signal ends the wait, and its handler runs before the next one.
        while _libc.sem_wait(self._semaphore) != 0:
            pass
        return self._empty()

    def take_within(self, seconds: int) -> T | None:
        """Give up after about that long, or at a signal."""
        deadline = _Timespec(int(time.time()) + seconds)
        is_full = _libc.sem_timedwait(self._semaphore, deadline) == 0
        return self._empty() if is_full else None

    def _empty(self) -> T:
        value = self._value
        del self._value
        return value
