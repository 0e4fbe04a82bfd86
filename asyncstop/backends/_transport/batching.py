"""Reading long streams a few tokens at a time, while a backend has many.

Waking up for a token costs several times as much CPU as decoding it. So after a read, the next
tokens of such a stream wait in its socket until the next round.
"""

import asyncio
import math

from asyncstop.sources import TraceRequest

ROUND = 0.1
"""The seconds between rounds, and so the most by which a token or a reply's end is seen late."""

_CROWD = 48
"""With no more streams open than this, as in one vote, each token is read as it comes."""

_CROWD_IN_A_SERVICE = 16
"""The same for runs that take turns, as a gateway's do. Its clients all share one core."""

_LONG_STREAM = 1.0
"""The seconds for which a stream must have given tokens. For a short one, a round is too long."""

_BACKLOG = 2**15
"""A read of this many bytes shows that we are behind, and should read on."""


def crowd_for(request: TraceRequest) -> float:
    """The number of open streams past which this one may be held."""
    if request.run_order and request.takes_turns:
        return _CROWD_IN_A_SERVICE
    # A person may be watching a stream that is read outside a run, or a run's only trace.
    return _CROWD if request.run_order and request.index else math.inf


def may_wait(seconds: float, size: int) -> bool:
    """Whether to hold a stream in a crowd, which has run for `seconds` and gave `size` bytes."""
    return seconds > _LONG_STREAM and size < _BACKLOG


class Rounds:
    """Holds sockets back, with one timer for them all."""

    def __init__(self) -> None:
        self._held: list[asyncio.Transport] = []

    def hold(self, transport: asyncio.Transport) -> None:
        """Read nothing more from `transport` until the next round."""
        if not self._held:
            asyncio.get_running_loop().call_later(ROUND, self._begin)
        transport.pause_reading()
        self._held.append(transport)

    def _begin(self) -> None:
        held, self._held = self._held, []
        for transport in held:
            if not transport.is_closing():
                transport.resume_reading()
