"""A sandbox for one thread or function. It needs no root and no special kernel."""

from threadbox._core import Mechanism, ThreadboxError, permissions, sandbox_ps
from threadbox._function import sandbox_function

__all__ = [
    "Mechanism",
    "ThreadboxError",
    "permissions",
    "sandbox_function",
    "sandbox_ps",
]
