"""aiohttp's side of `OpenAICompatible`: its sessions, a request's body and the proxy."""

import urllib.request
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import aiohttp
import anyio
from aiohttp.abc import AbstractStreamWriter
from yarl import URL

from asyncstop.backends._transport.batching import Rounds
from asyncstop.backends._transport.timeouts import Activity, patient_timeout
from asyncstop.errors import TraceError

_SLICE = 2**16

_WARY_REQUESTS = 100
"""How many requests get a new connection each after a hang-up.

llama-server offers keep-alive, then closes after every stream. Under a concurrency limit a resend
starts just as another trace ends, so from the pool it would draw a dying connection again.
"""


class Pool:
    """The connections of one backend on one event loop.

    Attributes:
        fresh: A session that opens a new connection for each request.
        users: How many blocks and requests are using the pool.
    """

    def __init__(
        self, headers: Mapping[str, str], connect_timeout: float, activity: Activity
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
        self.rounds = Rounds()
        self.users = 0
        self.fresh = session(force_close=True)
        self._reusing = session(keepalive_timeout=4)  # vLLM closes an idle one after five seconds.
        self._wary = 0

    def next_session(self) -> aiohttp.ClientSession:
        if not self._wary:
            return self._reusing
        self._wary -= 1
        return self.fresh

    def avoid_reuse(self) -> None:
        """Open new connections for a while, as the server has hung up on one."""
        self._wary = _WARY_REQUESTS

    async def close(self) -> None:
        with anyio.CancelScope(shield=True):
            async with self.fresh:
                await self._reusing.close()


class _Connector(aiohttp.TCPConnector):
    """Has no limit, as queueing is for `Limits`, and a timeout that our own work cannot use up."""

    def __init__(self, seconds: float, **reuse: Any) -> None:
        super().__init__(limit=0, **reuse)
        self._seconds = seconds

    async def connect(self, *args: Any, **kwargs: Any) -> aiohttp.connector.Connection:
        async with patient_timeout(self._seconds):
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
