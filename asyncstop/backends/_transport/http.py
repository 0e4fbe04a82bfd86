"""`OpenAICompatible`: the fast transport, on aiohttp, with its address, key and proxy."""

import asyncio
import base64
import errno
import math
import os
import re
import urllib.request
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from typing import Any, Self, final

import aiohttp
from yarl import URL

from asyncstop._checks import one_of
from asyncstop._wire.api import ApiName
from asyncstop._wire.chat_client import CHAT
from asyncstop._wire.decoder import WireDecoder
from asyncstop._wire.faults import header_secrets, quote, status_error
from asyncstop._wire.messages_client import MESSAGES
from asyncstop._wire.responses_client import RESPONSES
from asyncstop.backends._flow.limits import Limits, positive
from asyncstop.backends._flow.retry import RETRIES, govern
from asyncstop.backends._transport.backend import EOF_TIMEOUT, USAGE_TIMEOUT, OpenAIBackend
from asyncstop.backends._transport.connections import (
    Body,
    Pool,
    Timeouts,
    Watch,
    pause_above,
    read_up_to,
    ticks_to_pause,
)
from asyncstop.backends._transport.requests import (
    HttpCall,
    SharedPrompt,
    describe_request,
    route_of,
)
from asyncstop.backends._transport.server import ANTHROPIC, OPENAI, provider_at
from asyncstop.errors import AsyncstopError, SetupError, TraceError, TransientError
from asyncstop.sources import Chunk, DescribedSource, Profile, TraceRequest

_APIS = {"chat": CHAT, "responses": RESPONSES, "messages": MESSAGES}
_PROMPT_TOKENS = re.compile(rb'"prompt_tokens":\s*(\d{1,12})\D')
_ABOUT_KEY = re.compile("api.?key|authori[sz]ation|authentic", re.IGNORECASE)
_NO_KEY_SENT = (
    "No key was sent. Pass api_key=, or name the variable that holds it with api_key_env= "
    "(--api-key-env on the command line). OPENAI_API_KEY is sent only to OpenAI and to the server "
    "in OPENAI_BASE_URL."
)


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
        url = _parse_url(base_url)
        path = url.path.rstrip("/").removesuffix(f"/{_APIS[api].path}")
        endpoint = str(url.origin().with_user(None).with_path(path)).rstrip("/")
        super().__init__(endpoint, model, limits, retries)
        self._chat_api = _APIS[api]
        self._query = url.query
        key = key_for(url, api_key, api_key_env)
        self._headers = _headers_for(url, key, api, headers or {})
        self._route = route_of(url.query.items(), self._headers)
        found = [*header_secrets(self._headers), *header_secrets(url.query), key, url.password]
        self._secrets = [secret for secret in found if secret]
        self._proxy = _proxy_for(url)
        self._timeouts = Timeouts(
            positive("connect_timeout", connect_timeout),
            positive("first_token_timeout", first_token_timeout),
            positive("idle_timeout", idle_timeout),
        )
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
        prompt, settings = SharedPrompt(fields), {"model": model or self.model}

        async def pass_through(request: TraceRequest) -> AsyncGenerator[Chunk]:
            call = HttpCall(request, "embeddings", prompt, settings, {})
            async with self._post(call) as (response, watch, _):
                try:
                    async for data in response.content.iter_any():
                        counted = _PROMPT_TOKENS.search(data)
                        count = int(counted[1]) if counted else None
                        watch.since = math.inf
                        yield Chunk(tokens=0, prompt_tokens=count, payload=data)
                        watch.tokens_arrived()
                except (aiohttp.ClientError, OSError) as error:
                    raise TraceError(f"The response broke: {quote(error, self._secrets)}") from None

        info = replace(describe_request(self._endpoint, fields), profile=Profile())
        return govern(DescribedSource(pass_through, info), self.limits, self._retries)

    def _join_pool(self) -> Pool:
        """Join this event loop's connection pool, which lasts while a block or a trace uses it."""
        try:
            loop = asyncio.get_running_loop()
        except RuntimeError:
            raise SetupError("OpenAICompatible needs asyncio; on trio, use OpenAIClient") from None
        if loop not in self._pools:
            self._pools[loop] = Pool(self._headers, self._timeouts)
        self._pools[loop].users += 1
        return self._pools[loop]

    async def _leave_pool(self) -> None:
        loop = asyncio.get_running_loop()
        self._pools[loop].users -= 1
        if not self._pools[loop].users:
            await self._pools.pop(loop).close()

    async def _stream(self, call: HttpCall, decoder: WireDecoder[Any]) -> AsyncGenerator[Chunk]:
        async with self._post(call) as (response, watch, pool):
            content, finished, many = response.content, False, pause_above(call.request)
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
                        is_one_of_many = pool.users > many and not decoder.finished
                        if is_one_of_many and (ticks := ticks_to_pause(seconds, len(data))):
                            watch.since += pool.pauses.pause(response, ticks)
                    if decoder.finished and not finished:
                        finished = True
                        watch.allow(min(USAGE_TIMEOUT, self._timeouts.idle))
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
                    watch = Watch(pool, interrupt)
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
            return SetupError(f"{error} {_NO_KEY_SENT}", status=response.status)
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
            reason = f"no connection in connect_timeout={self._timeouts.connect:g} s"
        elif isinstance(error, aiohttp.ClientConnectorError):
            reason = quote(error, self._secrets)
        else:
            # Most often a pooled connection that the server had just closed, so retry at once.
            pool.avoid_reuse()
            return TransientError(f"{self._endpoint} hung up without answering", retry_after=0)
        return self._unreachable(reason)


def _parse_url(base_url: str) -> URL:
    """Parse and validate `base_url`."""
    with suppress(ValueError):
        url = URL(str(base_url).strip())
        if url.scheme in ("http", "https") and url.host:
            return url
    shown = str(base_url).rpartition("@")[2].partition("?")[0]
    raise ValueError(f"base_url must look like 'http://localhost:8000/v1', not {shown!r}")


def key_for(url: URL, api_key: str | None, api_key_env: str | None) -> str:
    """The key to send to `url`, or an empty string."""
    if api_key_env is not None:
        if api_key is not None:
            raise ValueError("give api_key or api_key_env, not both")
        if not (api_key := os.environ.get(api_key_env, "").strip()):
            # A key that was pasted in place of its variable's name must not be printed.
            shown = (
                api_key_env if re.fullmatch(r"[A-Z_][A-Z0-9_]*", api_key_env) else "the one given"
            )
            raise ValueError(
                f"api_key_env names the environment variable that holds the key, and {shown} is "
                "not set"
            )
    elif api_key is None and url.user is None and _may_see_openai_key(url):
        api_key = os.environ.get("OPENAI_API_KEY")
    return (api_key or "").strip()


def _may_see_openai_key(url: URL) -> bool:
    with suppress(ValueError):
        own = _parse_url(os.environ.get("OPENAI_BASE_URL", ""))
        if (own.scheme, own.host, own.port) == (url.scheme, url.host, url.port):
            return True
    return url.scheme == "https" and provider_at(url.host or "") is OPENAI


def _headers_for(url: URL, key: str, api: str, given: Mapping[str, str]) -> dict[str, str]:
    """The headers of every request."""
    headers = {"content-type": "application/json", "accept-encoding": "identity"}
    if api == "messages":
        headers["anthropic-version"] = "2023-06-01"
    if key:
        headers |= {"x-api-key": key} if api == "messages" else {}
        if provider_at(url.host or "") is not ANTHROPIC or api != "messages":
            headers["authorization"] = f"Bearer {key}"
    elif url.user or url.password:
        pair = f"{url.user or ''}:{url.password or ''}".encode()
        headers["authorization"] = f"Basic {base64.b64encode(pair).decode()}"
    headers |= {name.lower(): value for name, value in given.items()}
    for name, value in headers.items():
        if not (isinstance(value, str) and value.isascii() and value.isprintable()):
            what = "api_key" if name in ("authorization", "x-api-key") else f"The header {name!r}"
            raise ValueError(f"{what} must be one line of ASCII text")
    return headers


def _proxy_for(url: URL) -> str | None:
    """The environment's proxy. aiohttp's `trust_env` would look it up again for every request."""
    if url.host in ("localhost", "127.0.0.1", "::1") or urllib.request.proxy_bypass(url.host or ""):
        return None
    return urllib.request.getproxies().get(url.scheme)
