"""How the driver cancels one of its tasks, so that the task's cleanup can still await.

anyio's cancellation fires again at every ``await``. That cuts short the ``finally`` block of a
source written for plain asyncio, and some libraries then leak their connection. So on asyncio a job
is cancelled natively, once, as ``asyncio.timeout`` would do it. On trio, where code expects to
shield its cleanup, it is cancelled by scope. Either way it has `GRACE` seconds to stop.
"""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import anyio

from asyncstop._async import current_time

GRACE = 5.0
"""Seconds that a stream gets to close, before every ``await`` in it is cancelled."""


class Job:
    """How one task is cancelled. It is made before the task starts."""

    cancelled = False
    _scope: anyio.CancelScope
    _target: asyncio.Task[Any] | anyio.CancelScope | None = None

    def shield(self) -> anyio.CancelScope:
        """The scope of the whole task. A cancel from outside the run reaches it by `cancel`."""
        self._scope = anyio.CancelScope(shield=True)
        return self._scope

    def cancel(self) -> None:
        """Interrupt the task's `interruptible` block, once."""
        if not self.cancelled:
            self.cancelled = True
            if (target := self._target) is None:
                return
            self.start_grace()
            # A task that cancels itself is not waiting, and sees `cancelled` on its own.
            if not (isinstance(target, asyncio.Task) and target is asyncio.current_task()):
                target.cancel()

    def start_grace(self) -> None:
        """Start the time limit on cleanup."""
        self._scope.deadline = min(self._scope.deadline, current_time() + GRACE)

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """A block that `cancel` ends quietly."""
        try:
            task = self._target = asyncio.current_task()
        except RuntimeError:  # This is trio.
            task = None
        try:
            if task is None:
                with anyio.CancelScope() as self._target:
                    yield
            else:
                yield
        except asyncio.CancelledError as error:
            if not (task and self.cancelled):  # For example, it awaited a task that was cancelled.
                raise RuntimeError("cancelled by something other than the run") from error
            task.uncancel()
        finally:
            self._target = None
