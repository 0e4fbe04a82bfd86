"""The three timeouts. Those between tokens cost one clock reading for each socket read."""

import asyncio
import math
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from time import monotonic

from asyncstop.errors import TraceError

_TICKS = 20


@asynccontextmanager
async def patient_timeout(seconds: float) -> AsyncIterator[None]:
    """Like `asyncio.timeout`, but time in which the event loop is held up hardly counts.

    Starting thousands of requests holds it up for seconds, through no fault of the server's.
    """
    loop = asyncio.get_running_loop()
    timer: asyncio.TimerHandle

    def tick(left: int) -> None:
        nonlocal timer
        if left:
            timer = loop.call_later(seconds / _TICKS, tick, left - 1)
        else:
            scope.reschedule(0)

    async with asyncio.timeout(None) as scope:
        timer = loop.call_later(seconds / _TICKS, tick, _TICKS - 1)
        try:
            yield
        finally:
            timer.cancel()


class Activity:
    """When a backend's streams last gave a token, grouped by when they were sent.

    A server with few slots queues requests, so a trace's wait for its first token starts afresh
    whenever a stream that may be ahead of it makes progress. Streams sent much later do not
    count: if they are being served and it is not, it has been lost.
    """

    def __init__(self, first_token: float, idle: float) -> None:
        self.first_token = first_token
        self.idle = idle
        self.latest: dict[float, float] = {}

    def ahead_of(self, group: float) -> float:
        return max((at for each, at in self.latest.items() if each <= group + 1), default=-math.inf)

    def forget(self, now: float) -> None:
        for group in [each for each, at in self.latest.items() if at < now - self.first_token]:
            del self.latest[group]


class Watch:
    """One request's timer. It looks at the time of the last token only when it fires.

    Attributes:
        interrupt: Called with the error when time is up.
        since: When we began to wait for the server; infinite while it waits for us.
    """

    def __init__(self, activity: Activity, interrupt: Callable[[TraceError], object]) -> None:
        self._loop = asyncio.get_running_loop()
        self._activity = activity
        self._limit = activity.first_token
        self._started = False
        self._first_token_at = 0.0
        self._timer: asyncio.TimerHandle | None = None
        self.interrupt = interrupt
        self.since = monotonic()
        self._group = self.since // activity.first_token
        activity.forget(self.since)
        self._arm(self.since + self._limit)

    def tokens_arrived(self) -> float:
        """Start the wait for the next token, and give the seconds since the first."""
        self.since = self._activity.latest[self._group] = monotonic()
        if not self._started:
            self.allow(self._activity.idle)
            self._first_token_at = self.since
        return self.since - self._first_token_at

    def allow(self, seconds: float) -> None:
        """From now on, allow `seconds` of silence."""
        self._started, self._limit, self.since = True, seconds, monotonic()
        self._arm(self.since + seconds)

    def stop(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _arm(self, when: float) -> None:
        self.stop()
        if when < math.inf:
            self._timer = self._loop.call_later(when - monotonic(), self._check)

    def _check(self) -> None:
        now = monotonic()
        since = min(now, self.since)
        if not self._started:
            since = max(since, self._activity.ahead_of(self._group))
        if since + self._limit > now:
            self._arm(since + self._limit)
        elif self._started:
            self.interrupt(TraceError(f"The stream stalled for idle_timeout={self._limit:g} s"))
        else:
            self.interrupt(TraceError(f"No token came in first_token_timeout={self._limit:g} s"))
