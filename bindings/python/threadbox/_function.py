"""Runs a function on threads that have its promises."""

import contextvars
import functools
import inspect
import os
import threading
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from threadbox._core import permissions, sandbox_ps
from threadbox._mailbox import Mailbox

P = ParamSpec("P")
R = TypeVar("R")

_Outcome = tuple[Any, BaseException | None]
_Job = tuple[Callable[[], Any], Mailbox[_Outcome]]
_Inbox = Mailbox[_Job]

_IDLE_SECONDS = 10


class _Pool:
    """Threads with one sandbox. They are kept, as making one costs more than a call."""

    def __init__(self, promises: str, name: str, complain: bool) -> None:
        self._declaration = (promises, name, complain)
        self._idle: list[_Inbox] = []
        self._own = threading.local()
        os.register_at_fork(after_in_child=self._idle.clear)

    def call(self, work: Callable[[], R]) -> R:
        # A function that calls itself is in its sandbox already.
        if getattr(self._own, "process", None) == os.getpid():
            return work()
        try:
            inbox = self._idle.pop()
        except IndexError:
            # With a supervisor, even a violation in `subprocess` is reported.
            sandbox_ps()
            inbox = Mailbox()
            name = self._declaration[1]
            threading.Thread(None, self._serve, name, [inbox], daemon=True).start()
        reply: Mailbox[_Outcome] = Mailbox()
        inbox.put((work, reply))
        result: R
        result, error = reply.take()
        if error is not None:
            raise error
        return result

    def _serve(self, inbox: _Inbox) -> None:
        try:
            permissions(*self._declaration)
        except (OSError, ValueError) as error:
            inbox.take()[1].put((None, error))
            return
        self._own.process = os.getpid()
        while self._serve_one(inbox):
            pass

    def _serve_one(self, inbox: _Inbox) -> bool:
        job = inbox.take_within(_IDLE_SECONDS)
        if job is None:
            try:
                self._idle.remove(inbox)
            except ValueError:
                # A caller has just taken it.
                return True
            return False
        work, reply = job
        outcome: _Outcome
        try:
            outcome = (work(), None)
        except BaseException as error:  # noqa: BLE001 - the caller raises it
            outcome = (None, error)
        self._idle.append(inbox)
        reply.put(outcome)
        return True


def _is_lazy(function: Callable[..., Any]) -> bool:
    return (
        inspect.iscoroutinefunction(function)
        or inspect.isgeneratorfunction(function)
        or inspect.isasyncgenfunction(function)
    )


def sandbox_function(
    promises: str, name: str = "", complain: bool = False
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Make a function run on a thread that has only `promises`, while its caller waits.

    Arguments, the result, exceptions and context variables pass as in a plain call.
    `name` is the thread's label, and by default the function's name.
    """

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        if _is_lazy(function) or _is_lazy(inspect.unwrap(function)):
            raise TypeError("a coroutine or generator would run outside its sandbox")
        pool = _Pool(promises, name or function.__name__, complain)

        @functools.wraps(function)
        def sandboxed(*arguments: P.args, **keywords: P.kwargs) -> R:
            context = contextvars.copy_context()
            try:
                return pool.call(lambda: context.run(function, *arguments, **keywords))
            finally:
                for variable, value in context.items():
                    if variable.get(context) is not value:
                        variable.set(value)

        return sandboxed

    return decorate
