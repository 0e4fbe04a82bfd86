"""aiohttp's side of `OpenAICompatible`: its sessions, timeouts, request bodies and proxy."""

import asyncio
import math
import urllib.request
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from time import monotonic
from typing import Any

import aiohttp
import anyio
from aiohttp.abc import AbstractStreamWriter
from yarl import URL

from asyncstop.backends._transport.batching import Pauses
from asyncstop.errors import TraceError

_SLICE = 2**16

_FRESH_REQUESTS = 100
"""How many requests get a new connection each, after the server has hung up on one.

llama-server offers keep-alive, then closes after every stream. Under a concurrency limit a retry
starts just as another trace ends, so it would get another closing connection from the pool.
"""


class Pool:
    """The connections of one backend on one event loop.

    Attributes:
        fresh: A session that opens a new connection for each request.
        users: How many blocks and requests are using the pool.
    """

    def __init__(
        self, headers: Mapping[str, str], connect_timeout: float, activity: "Activity"
    ) -> None:
        def session(**reuse: Any) -> aiohttp.ClientSession:
            return aiohttp.ClientSession(
                connector=_Connector(connect_timeout, **reuse),
                timeout=aiohttp.ClientTimeout(total=None),
                cookie_jar=aiohttp.DummyCookieJar(),
                headers=headers,
                read_bufsize=_SLICE,  # A quarter of the default, and no slower.
            )

        self.activity = activity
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


def proxy_for(url: URL) -> str | None:
    """The environment's proxy. aiohttp's `trust_env` would look it up again for every request."""
    if url.host in ("localhost", "127.0.0.1", "::1") or urllib.request.proxy_bypass(url.host or ""):
        return None
    return urllib.request.getproxies().get(url.scheme)


_TICKS = 20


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

    A server with few slots queues requests, so a trace's first-token timeout restarts whenever a
    stream that may be ahead of it makes progress. Streams sent much later do not count: if they are
    being served and this trace is not, its request has been lost.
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
    """One request's timeout. It checks the time of the last token only when its timer fires.

    Attributes:
        interrupt: Called with the error when time is up.
        since: When we began to wait for the server; infinite while our reader is the one behind.
    """

    def __init__(self, activity: Activity, interrupt: Callable[[TraceError], object]) -> None:
        self._loop = asyncio.get_running_loop()
        self._activity = activity
        self._limit = activity.first_token
        self._started = False
        self._first_token_at = 0.0
        self._timer: asyncio.TimerHandle | None = None
        self._due = math.inf
        self.interrupt = interrupt
        self.since = monotonic()
        self._group = self.since // activity.first_token
        activity.forget(self.since)
        # With an early first check, a quick request never has to reschedule its timer.
        self._arm(self.since + min(self._limit, 1.0))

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
            since = max(since, self._activity.ahead_of(self._group))
        if since + self._limit > now:
            self._arm(since + self._limit)
        elif self._started:
            self.interrupt(TraceError(f"The stream stalled for idle_timeout={self._limit:g} s"))
        else:
            self.interrupt(TraceError(f"No token came in first_token_timeout={self._limit:g} s"))
