"""An asyncio event loop whose clock jumps to the next timer, so that sleeping takes no time."""

import asyncio
import contextvars
import selectors
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")


def run_virtual(main: Coroutine[Any, Any, T]) -> T:
    """Like ``asyncio.run``, on a virtual clock that starts at 0.

    Time moves only when every task is waiting, and then straight to the next timer. So do not mix
    it with real sockets or threads: a timeout would fire before they could answer.

    Inside a running event loop, as in a notebook, it blocks while another thread runs `main`.
    """
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        context = contextvars.copy_context()
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(lambda: context.run(lambda: run_virtual(main))).result()
    with asyncio.Runner(loop_factory=_VirtualLoop) as runner:
        return runner.run(main)


class _JumpingSelector(selectors.DefaultSelector):
    now = 0.0

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        ready = super().select(None if timeout is None else 0)
        if timeout and not ready:
            self.now += timeout
        return ready


class _VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self) -> None:
        self._jumping = _JumpingSelector()
        super().__init__(self._jumping)
        # Timers this close to now are due. The default is lost to rounding at large clock values.
        self._clock_resolution = 1e-6

    def time(self) -> float:
        return self._jumping.now
