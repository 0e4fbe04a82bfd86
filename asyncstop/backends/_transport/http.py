"""`OpenAICompatible`: the fast transport, on aiohttp."""

import asyncio
import errno
import math
import re
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any, Self, final

import aiohttp

from asyncstop._checks import one_of
from asyncstop._wire.api import ApiName
from asyncstop._wire.chat_client import CHAT
from asyncstop._wire.decoder import WireDecoder
from asyncstop._wire.faults import header_secrets, quote, status_error
from asyncstop._wire.messages_client import MESSAGES
from asyncstop._wire.responses_client import RESPONSES
from asyncstop.backends._flow.limits import Limits, positive
from asyncstop.backends._flow.retry import RETRIES, govern
from asyncstop.backends._transport.address import (
    NO_KEY_SENT,
    headers_for,
    key_for,
    parse_url,
    route_of,
)
from asyncstop.backends._transport.backend import EOF_TIMEOUT, USAGE_TIMEOUT, OpenAIBackend
from asyncstop.backends._transport.batching import ticks_to_pause
from asyncstop.backends._transport.connections import (
    Activity,
    Body,
    Pool,
    Watch,
    proxy_for,
    read_up_to,
)
from asyncstop.backends._transport.requests import HttpCall, SharedPrompt, describe_request
from asyncstop.errors import AsyncstopError, SetupError, TraceError, TransientError
from asyncstop.sources import Chunk, DescribedSource, Profile, TraceRequest

_APIS = {"chat": CHAT, "responses": RESPONSES, "messages": MESSAGES}
_PROMPT_TOKENS = re.compile(rb'"prompt_tokens":\s*(\d{1,12})\D')
_ABOUT_KEY = re.compile("api.?key|authori[sz]ation|authentic", re.IGNORECASE)


@final
class OpenAICompatible(OpenAIBackend):
    """Any server that speaks OpenAI's API: vLLM, SGLang, llama-server, Ollama or a hosted one.

    Inside ``async with``, connections are kept for reuse. Without it, they last only while a
    trace is open, which suits `Controller.run_sync`. Cancelling or closing a trace closes its
    connection. It needs asyncio; on trio, use `OpenAIClient`.

    Args:
        base_url: The API's address, such as ``"http://localhost:8000/v1"``.
        model: The model's name.
        api_key: The server's key; ``""`` sends none. By default ``OPENAI_API_KEY`` is sent to
            OpenAI and to the server in ``OPENAI_BASE_URL``, and no key is sent anywhere else.
        api_key_env: In place of `api_key`, the name of the environment variable that holds it.
        api: The format that `chat` speaks: ``"chat"`` completions, OpenAI's ``"responses"`` or
            Anthropic's ``"messages"``. What you pass to `chat` is translated.
        headers: Sent with every request.
        limits: Shared by every controller that uses this backend. By default there are none.
        retries: How often to resend a trace after a 408, 409, 429, 5xx or a disconnect, provided
            that it has no output yet.
        connect_timeout: Seconds to open a connection.
        first_token_timeout: Seconds to wait for a first token, not counting time in which the
            server is seen to serve earlier traces.
        idle_timeout: Seconds to wait between tokens. None turns any of the timeouts off.
    """

    def __init__(
        self,
        base_url: str,
        *,
        model: str,
        api_key: str | None = None,
        api_key_env: str | None = None,
        api: ApiName = "chat",
        headers: Mapping[str, str] | None = None,
        limits: Limits | None = None,
        retries: int = RETRIES,
        connect_timeout: float | None = 5.0,
        first_token_timeout: float | None = 600.0,
        idle_timeout: float | None = 300.0,
    ) -> None:
        one_of("api", api, _APIS)
        url = parse_url(base_url)
        path = url.path.rstrip("/").removesuffix(f"/{_APIS[api].path}")
        endpoint = str(url.origin().with_user(None).with_path(path)).rstrip("/")
        super().__init__(endpoint, model, limits, retries)
        self._chat_api = _APIS[api]
        self._query = url.query
        key = key_for(url, api_key, api_key_env)
        self._headers = headers_for(url, key, api, headers or {})
        self._route = route_of(url.query.items(), self._headers)
        found = [*header_secrets(self._headers), *header_secrets(url.query), key, url.password]
        self._secrets = [secret for secret in found if secret]
        self._proxy = proxy_for(url)
        self._connect_timeout = positive("connect_timeout", connect_timeout)
        self._first_token_timeout = positive("first_token_timeout", first_token_timeout)
        self._idle_timeout = positive("idle_timeout", idle_timeout)
        self._pools: dict[asyncio.AbstractEventLoop, Pool] = {}

    async def __aenter__(self) -> Self:
        self._join_pool()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._leave_pool()

    def embeddings(self, *, model: str | None = None, **fields: Any) -> DescribedSource:
        """One request for embeddings, under this backend's limits, for a `Gateway` to pass on.

        Its chunks' payloads are the bytes of the response, as the server sent them.
        """
        call = HttpCall("embeddings", SharedPrompt(fields), {"model": model or self.model}, {})
        info = replace(describe_request(self._endpoint, fields), profile=Profile())
        source = DescribedSource(partial(self._pass_through, call), info)
        return govern(source, self.limits, self._retries)

    async def _pass_through(self, call: HttpCall, request: TraceRequest) -> AsyncGenerator[Chunk]:
        async with self._post(call) as (response, watch, _):
            try:
                async for data in response.content.iter_any():
                    counted = _PROMPT_TOKENS.search(data)
                    watch.since = math.inf
                    yield Chunk(
                        tokens=0, prompt_tokens=int(counted[1]) if counted else None, payload=data
                    )
                    watch.tokens_arrived()
            except (aiohttp.ClientError, OSError) as error:
                raise TraceError(f"The response broke: {quote(error, self._secrets)}") from None

    def _join_pool(self) -> Pool:
        """Join this event loop's connection pool, which lasts while a block or a trace uses it."""
        try:
            loop = asyncio.get_running_loop()
        except RuntimeError:
            raise SetupError("OpenAICompatible needs asyncio; on trio, use OpenAIClient") from None
        if loop not in self._pools:
            activity = Activity(self._first_token_timeout, self._idle_timeout)
            self._pools[loop] = Pool(self._headers, self._connect_timeout, activity)
        self._pools[loop].users += 1
        return self._pools[loop]

    async def _leave_pool(self) -> None:
        loop = asyncio.get_running_loop()
        self._pools[loop].users -= 1
        if not self._pools[loop].users:
            await self._pools.pop(loop).close()

    async def _stream(self, call: HttpCall, decoder: WireDecoder[Any]) -> AsyncGenerator[Chunk]:
        async with self._post(call) as (response, watch, pool):
            content, finished = response.content, False
            # Every read empties the buffer. At its default mark, aiohttp would restart its parser
            # for each HTTP chunk in it, which is a quarter of a token's CPU. It has no setting.
            with suppress(AttributeError):
                content._low_water = 1
            try:
                while not decoder.done and (data := await content.readany()):
                    if chunks := decoder.feed(data):
                        watch.since = math.inf
                        for chunk in chunks:
                            yield chunk
                        seconds = watch.tokens_arrived()
                        is_one_of_many = pool.users > call.pause_above and not decoder.finished
                        if is_one_of_many and (ticks := ticks_to_pause(seconds, len(data))):
                            watch.since += _pause(response, pool, ticks)
                    if decoder.finished and not finished:
                        finished = True
                        watch.allow(min(USAGE_TIMEOUT, self._idle_timeout))
                if finished and not content.at_eof():
                    watch.allow(EOF_TIMEOUT)
                    await content.readany()
            except Exception as error:
                if not finished:
                    if isinstance(error, TraceError):
                        raise
                    raise TraceError(f"The stream broke: {quote(error, self._secrets)}") from None

    @asynccontextmanager
    async def _post(
        self, call: HttpCall
    ) -> AsyncIterator[tuple[aiohttp.ClientResponse, Watch, Pool]]:
        """Send a request and yield its 200 response. The connection is closed afterwards."""
        pool = self._join_pool()
        response = watch = None
        expired: list[TraceError] = []

        def interrupt(error: TraceError) -> None:
            expired.append(error)
            if response is None:
                scope.reschedule(0)
            else:
                response.content.set_exception(error)

        try:
            try:
                async with asyncio.timeout(None) as scope:
                    watch = Watch(pool.activity, interrupt)
                    response = await pool.next_session().post(
                        f"{self._endpoint}/{call.path}",
                        params=self._query,
                        data=Body(call.encoded()),
                        headers=call.headers,
                        allow_redirects=False,
                        proxy=self._proxy,
                    )
            except (aiohttp.ClientError, OSError) as error:
                # Not chained: aiohttp's exceptions hold the request's headers, and so the key.
                raise (expired[0] if expired else self._unanswered(error, pool)) from None
            self._has_answered = True
            if expired:  # The timeout fired just as the headers came.
                raise expired[0]
            if response.status != 200:
                watch.allow(5)
                raise await self._refusal(response, call)
            call.response_headers = response.headers
            yield response, watch, pool
        finally:
            if watch:
                watch.stop()
            if response is not None:
                if response.connection and response.connection.transport:
                    response.connection.transport.abort()  # A graceful TLS shutdown can be slow.
                response.close()
            await self._leave_pool()

    async def _get(self, path: str) -> bytes:
        url = self._endpoint.removesuffix("/v1") + path
        session = self._join_pool().fresh
        try:
            async with (
                asyncio.timeout(2),
                session.get(url, allow_redirects=False, proxy=self._proxy) as response,
            ):
                return await read_up_to(response, 2**23)
        except (aiohttp.ClientError, OSError):
            return b""
        finally:
            await self._leave_pool()

    async def _refusal(self, response: aiohttp.ClientResponse, call: HttpCall) -> AsyncstopError:
        body = await read_up_to(response, 2**16)
        reason = response.headers.get("location", "").partition("?")[0] or body
        secrets = [*self._secrets, *header_secrets(call.headers)]
        error = status_error(response.status, reason, response.headers, secrets)
        # Gemini answers a missing key with a 400, and some proxies with a 403.
        is_about_key = response.status in (400, 403) and _ABOUT_KEY.search(str(error))
        if not secrets and (response.status == 401 or is_about_key):
            return SetupError(f"{error} {NO_KEY_SENT}", status=response.status)
        return error

    def _unanswered(self, error: Exception, pool: Pool) -> AsyncstopError:
        """The error for a request that got no response headers."""
        if isinstance(error, OSError) and error.errno == errno.EMFILE:
            return TransientError(
                "This process may open no more sockets. Raise its limit with `ulimit -n`, or "
                "send fewer requests at once with Limits(concurrency=...)."
            )
        if isinstance(error, aiohttp.ClientResponseError):
            reason = f"it did not answer in HTTP ({quote(error.message, self._secrets)})"
        elif isinstance(error, TimeoutError):
            reason = f"no connection in connect_timeout={self._connect_timeout:g} s"
        elif isinstance(error, aiohttp.ClientConnectorError):
            reason = quote(error, self._secrets)
        else:
            # Most often a pooled connection that the server had just closed, so retry at once.
            pool.avoid_reuse()
            return TransientError(f"{self._endpoint} hung up without answering", retry_after=0)
        return self._unreachable(reason)


def _pause(response: aiohttp.ClientResponse, pool: Pool, ticks: int) -> float:
    """Have a stream's next tokens wait in its socket, and say for how long at most."""
    # Once the body is complete, its connection may be another request's.
    if response.connection and response.connection.transport:
        return pool.pauses.pause(response.connection.transport, ticks)
    return 0.0
