"""Small tools for async code: closing streams, task groups, signals and blocking calls."""

import asyncio
import atexit
import inspect
import os
import threading
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeVar

import anyio
import anyio.abc
import anyio.lowlevel

T = TypeVar("T")

CLOSE_TIMEOUT = 5.0
"""Seconds that a stream gets to close, before every ``await`` in it is cancelled."""


def current_time() -> float:
    """`anyio.current_time`, without its look-up of the async library, which is slow on asyncio."""
    try:
        return asyncio.get_running_loop().time()
    except RuntimeError:
        return anyio.current_time()


async def close(stream: object) -> None:
    """Close a stream or an unawaited coroutine from any library, even under a cancelled scope."""
    if isinstance(stream, AsyncGenerator):
        # No cancel scope here: the generator may hold one open, and scopes must exit in order.
        await stream.aclose()
    elif method := getattr(stream, "aclose", None) or getattr(stream, "close", None):
        with anyio.move_on_after(CLOSE_TIMEOUT, shield=True):
            if inspect.isawaitable(closing := method()):
                await closing


@asynccontextmanager
async def task_group() -> AsyncIterator[anyio.abc.TaskGroup]:
    """A task group that raises its first error as it is, and not inside an ExceptionGroup."""
    try:
        async with anyio.create_task_group() as tasks:
            yield tasks
    except BaseExceptionGroup as group:
        first: BaseException = group
        while isinstance(first, BaseExceptionGroup):
            first = first.exceptions[0]
        raise first from first.__cause__


class Signal:
    """Wakes every task that is waiting for something to change."""

    _event: anyio.Event | None = None

    async def wait(self) -> None:
        """Wait for the next `notify`."""
        self._event = self._event or anyio.Event()
        await self._event.wait()

    def notify(self) -> None:
        """Wake the tasks that are waiting now."""
        if self._event is not None:
            self._event.set()
            self._event = None


class Wakeup:
    """Wakes the task that made it, from any thread, on asyncio or trio.

    anyio's own calls from a thread wait for the loop, so one stalled loop would stall the caller.
    """

    def __init__(self) -> None:
        loop: Any = anyio.lowlevel.current_token().native_token
        self._call_soon = getattr(loop, "call_soon_threadsafe", None) or loop.run_sync_soon
        self._thread = threading.get_ident()
        self._event = anyio.Event()

    async def wait(self) -> None:
        """Wait for a `wake`. Return at once if there has been one since the last wait."""
        await self._event.wait()
        self._event = anyio.Event()

    def wake(self) -> None:
        """End the wait, without blocking. Raises RuntimeError if the task's loop has ended."""
        if threading.get_ident() == self._thread:
            self._event.set()
        else:
            self._call_soon(lambda: self._event.set())


_idle_loops: list[asyncio.AbstractEventLoop] = []


def run_blocking(function: Callable[[], Coroutine[Any, Any, T]]) -> T:
    """Run `function` on an event loop in another thread, and wait for it. Ctrl-C cancels it.

    Consecutive calls reuse one loop, because an async client's open connections work only on the
    loop that made them. Concurrent calls each get their own loop.
    """
    try:
        loop = _idle_loops.pop()
    except IndexError:
        loop = asyncio.new_event_loop()
    task = loop.create_task(function())
    begin, ended = threading.Event(), threading.Event()

    def work() -> None:
        begin.wait()  # Until the caller is ready to answer Ctrl-C.
        with suppress(BaseException):  # `task.result()` raises it below.
            loop.run_until_complete(task)
        _idle_loops.append(loop)
        ended.set()

    threading.Thread(target=work, name="asyncstop", daemon=True).start()
    try:
        begin.set()
        while not ended.wait(0.1):  # A wait with no timeout can miss a signal.
            pass
    finally:
        if not ended.is_set():
            loop.call_soon_threadsafe(task.cancel)
            begin.set()
            ended.wait()
    return task.result()


@atexit.register
def _close_idle_loops() -> None:
    while _idle_loops:
        loop = _idle_loops.pop()
        if tasks := asyncio.all_tasks(loop):  # Such as a library's background worker.
            for task in tasks:
                task.cancel()
            loop.run_until_complete(asyncio.wait(tasks, timeout=CLOSE_TIMEOUT))
        loop.close()


_parents_loops: list[asyncio.AbstractEventLoop] = []


def _set_aside_after_fork() -> None:
    """Keep a child process from using or closing idle loops, whose selectors its parent shares."""
    _parents_loops.extend(_idle_loops)
    _idle_loops.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_set_aside_after_fork)
