"""aiohttp's side of `OpenAICompatible`: its sessions, its timeouts, and pausing busy sockets."""

import asyncio
import math
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from time import monotonic
from typing import Any, NamedTuple

import aiohttp
import anyio
from aiohttp.abc import AbstractStreamWriter

from asyncstop.errors import TraceError
from asyncstop.sources import TraceRequest

_SLICE = 2**16

_FRESH_REQUESTS = 100
"""How many requests get a new connection each, after the server has hung up on one.

llama-server offers keep-alive, then closes after every stream. Under a concurrency limit a retry
starts just as another trace ends, so it would get another closing connection from the pool.
"""

_TIMEOUT_STEPS = 20

TICK = 0.05
"""The seconds between two moments at which paused streams resume."""

_MOST_TICKS = 6

_MANY_STREAMS = 48
"""With no more streams open than this, as in one vote, each token is read as it comes."""

_MANY_COSTLY_STREAMS = 16
"""The same for a gateway's runs, which share one core, and for traces with logprobs."""

_BACKLOG = 2**15
"""A read of this many bytes shows that we are behind, and should read on."""


class Timeouts(NamedTuple):
    """`OpenAICompatible`'s timeouts, in seconds."""

    connect: float
    first_token: float
    idle: float


class Pool:
    """The connections of one backend on one event loop.

    Attributes:
        fresh: A session that opens a new connection for each request.
        users: How many blocks and requests are using the pool.
        progress: When streams last gave a token, by the period in which they were sent.
    """

    def __init__(self, headers: Mapping[str, str], timeouts: Timeouts) -> None:
        def session(**reuse: Any) -> aiohttp.ClientSession:
            return aiohttp.ClientSession(
                connector=_Connector(timeouts.connect, **reuse),
                timeout=aiohttp.ClientTimeout(total=None),
                cookie_jar=aiohttp.DummyCookieJar(),
                headers=headers,
                read_bufsize=_SLICE,  # A quarter of the default, and no slower.
            )

        self.timeouts = timeouts
        self.progress: dict[float, float] = {}
        self.pauses = Pauses()
        self.users = 0
        self.fresh = session(force_close=True)
        self._reusing = session(keepalive_timeout=4)  # vLLM closes an idle one after five seconds.
        self._fresh_left = 0

    def next_session(self) -> aiohttp.ClientSession:
        if not self._fresh_left:
            return self._reusing
        self._fresh_left -= 1
        return self.fresh

    def avoid_reuse(self) -> None:
        """Open new connections for a while, as the server has hung up on one."""
        self._fresh_left = _FRESH_REQUESTS

    async def close(self) -> None:
        with anyio.CancelScope(shield=True):
            async with self.fresh:
                await self._reusing.close()


class _Connector(aiohttp.TCPConnector):
    """A connector with no limit (`Limits` does the queueing), and an `_io_timeout` to connect."""

    def __init__(self, seconds: float, **reuse: Any) -> None:
        super().__init__(limit=0, **reuse)
        self._seconds = seconds

    async def connect(self, *args: Any, **kwargs: Any) -> aiohttp.connector.Connection:
        async with _io_timeout(self._seconds):
            return await super().connect(*args, **kwargs)


class Body(aiohttp.Payload):
    """A request's body. A large one is written in slices, so that no trace holds a copy of it."""

    _autoclose = True

    def __init__(self, parts: tuple[memoryview, bytes]) -> None:
        super().__init__(parts, content_type="application/json")
        self._size = sum(map(len, parts))

    def decode(self, encoding: str = "utf-8", errors: str = "strict") -> str:
        return b"".join(self._value).decode(encoding, errors)

    async def write(self, writer: AbstractStreamWriter) -> None:
        rest, tail = self._value
        while len(rest) > _SLICE:
            await writer.write(rest[:_SLICE])
            rest = rest[_SLICE:]
        await writer.write(bytes(rest) + tail)


async def read_up_to(response: aiohttp.ClientResponse, size: int) -> bytes:
    body = bytearray()
    with suppress(aiohttp.ClientError, OSError, TraceError):
        while len(body) < size and (data := await response.content.readany()):
            body += data
    return bytes(body)


@asynccontextmanager
async def _io_timeout(seconds: float) -> AsyncIterator[None]:
    """Like `asyncio.timeout`, but time in which the event loop is blocked hardly counts.

    Starting thousands of requests blocks the loop for seconds, which is not the server's fault.
    """
    loop = asyncio.get_running_loop()
    timer: asyncio.TimerHandle

    def tick(left: int) -> None:
        nonlocal timer
        if left:
            timer = loop.call_later(seconds / _TIMEOUT_STEPS, tick, left - 1)
        else:
            scope.reschedule(0)

    async with asyncio.timeout(None) as scope:
        timer = loop.call_later(seconds / _TIMEOUT_STEPS, tick, _TIMEOUT_STEPS - 1)
        try:
            yield
        finally:
            timer.cancel()


class Watch:
    """One request's timeout. It checks the time of the last token only when its timer fires.

    A server with few slots queues requests, so the first-token timeout restarts whenever a stream
    that may be ahead of this one makes progress. Streams sent much later do not count: if they are
    being served and this one is not, its request has been lost.

    Attributes:
        interrupt: Called with the error when time is up.
        since: When we began to wait for the server; infinite while our reader is the one behind.
    """

    def __init__(self, pool: Pool, interrupt: Callable[[TraceError], object]) -> None:
        self._loop = asyncio.get_running_loop()
        self._progress, self._idle = pool.progress, pool.timeouts.idle
        self._limit = pool.timeouts.first_token
        self._started = False
        self._first_token_at = 0.0
        self._timer: asyncio.TimerHandle | None = None
        self._due = math.inf
        self.interrupt = interrupt
        self.since = monotonic()
        self._period = self.since // self._limit
        for period in [p for p, at in self._progress.items() if at < self.since - self._limit]:
            del self._progress[period]
        # With an early first check, a quick request never has to reschedule its timer.
        self._arm(self.since + min(self._limit, 1.0))

    def tokens_arrived(self) -> float:
        """Start the wait for the next token, and give the seconds since the first."""
        self.since = self._progress[self._period] = monotonic()
        if not self._started:
            self.allow(self._idle)
            self._first_token_at = self.since
        return self.since - self._first_token_at

    def allow(self, seconds: float) -> None:
        """From now on, allow `seconds` of silence."""
        self._started, self._limit, self.since = True, seconds, monotonic()
        if self.since + seconds < self._due:
            self._arm(self.since + seconds)

    def stop(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _arm(self, when: float) -> None:
        self.stop()
        self._due = when
        if when < math.inf:
            self._timer = self._loop.call_later(when - monotonic(), self._check)

    def _check(self) -> None:
        now = monotonic()
        since = min(now, self.since)
        if not self._started:
            since = max([since, *(at for p, at in self._progress.items() if p <= self._period + 1)])
        if since + self._limit > now:
            self._arm(since + self._limit)
        elif self._started:
            self.interrupt(TraceError(f"The stream stalled for idle_timeout={self._limit:g} s"))
        else:
            self.interrupt(TraceError(f"No token came in first_token_timeout={self._limit:g} s"))


class Pauses:
    """Pauses sockets, and resumes them together with one timer.

    Waking up for a token costs several times as much CPU as decoding it. So while a backend has
    many streams, a long one's socket is paused after a read, and the next read gets all the tokens
    that came meanwhile. A pause is at most a tenth of the stream's age, and never over 0.3 s.
    """

    def __init__(self) -> None:
        self._due: list[list[asyncio.Transport]] = [[] for _ in range(_MOST_TICKS)]

    def pause(self, response: aiohttp.ClientResponse, ticks: int) -> float:
        """Stop reading `response`, and give the most seconds until it resumes."""
        # Once the body is complete, its connection may be another request's.
        if not (response.connection and (transport := response.connection.transport)):
            return 0.0
        if not any(self._due):
            asyncio.get_running_loop().call_later(TICK, self._tick)
        transport.pause_reading()
        self._due[ticks - 1].append(transport)
        return ticks * TICK

    def _tick(self) -> None:
        self._due.append([])
        for transport in self._due.pop(0):
            if not transport.is_closing():
                transport.resume_reading()
        if any(self._due):
            asyncio.get_running_loop().call_later(TICK, self._tick)


def pause_above(request: TraceRequest) -> float:
    """The number of open streams above which this one may be paused."""
    if request.run_order and (request.takes_turns or request.top_logprobs):
        return _MANY_COSTLY_STREAMS
    # A person may be watching a stream that is read outside a run, or a run's only trace.
    return _MANY_STREAMS if request.run_order and request.index else math.inf


def ticks_to_pause(seconds: float, size: int) -> int:
    """How long to pause a stream that has run for `seconds`, after a read of `size` bytes."""
    return min(int(seconds / 10 / TICK), _MOST_TICKS) if size < _BACKLOG else 0
