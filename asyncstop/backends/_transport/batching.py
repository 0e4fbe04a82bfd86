"""Reading long streams a few tokens at a time, while a backend has many of them open.

Waking up for a token costs several times as much CPU as decoding it. So after a read, such a
stream's socket is paused briefly, and the next read gets all the tokens that came meanwhile. A
pause is at most a tenth of the time for which the stream has run, and never over 0.3 s.
"""

import asyncio
import math

from asyncstop.sources import TraceRequest

TICK = 0.05
"""The seconds between two moments at which paused streams resume."""

_MOST_TICKS = 6

_MANY_STREAMS = 48
"""With no more streams open than this, as in one vote, each token is read as it comes."""

_MANY_COSTLY_STREAMS = 16
"""The same for a gateway's runs, which share one core, and for traces with logprobs."""

_BACKLOG = 2**15
"""A read of this many bytes shows that we are behind, and should read on."""


def pause_above(request: TraceRequest) -> float:
    """The number of open streams above which this one may be paused."""
    if request.run_order and (request.takes_turns or request.top_logprobs):
        return _MANY_COSTLY_STREAMS
    # A person may be watching a stream that is read outside a run, or a run's only trace.
    return _MANY_STREAMS if request.run_order and request.index else math.inf


def ticks_to_pause(seconds: float, size: int) -> int:
    """How long to pause a stream that has run for `seconds`, after a read of `size` bytes."""
    return min(int(seconds / 10 / TICK), _MOST_TICKS) if size < _BACKLOG else 0


class Pauses:
    """Pauses sockets, and resumes them together with one timer."""

    def __init__(self) -> None:
        self._due: list[list[asyncio.Transport]] = [[] for _ in range(_MOST_TICKS)]
        self._is_ticking = False

    def pause(self, transport: asyncio.Transport, ticks: int) -> float:
        """Stop reading from `transport`, and give the most seconds until it resumes."""
        transport.pause_reading()
        self._due[ticks - 1].append(transport)
        if not self._is_ticking:
            self._schedule()
        return ticks * TICK

    def _schedule(self) -> None:
        self._is_ticking = any(self._due)
        if self._is_ticking:
            asyncio.get_running_loop().call_later(TICK, self._tick)

    def _tick(self) -> None:
        self._due.append([])
        for transport in self._due.pop(0):
            if not transport.is_closing():
                transport.resume_reading()
        self._schedule()
