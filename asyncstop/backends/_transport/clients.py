"""Users' own clients as backends. Each keeps its client's authentication, proxy and timeouts."""

import importlib
from abc import abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Self, final
from urllib.parse import parse_qsl

import anyio

from asyncstop._async import CLOSE_TIMEOUT, close
from asyncstop._wire.decoder import WireDecoder
from asyncstop._wire.faults import header_secrets, quote, sdk_error
from asyncstop._wire.messages_client import MESSAGES
from asyncstop.backends._flow.limits import Limits
from asyncstop.backends._flow.retry import RETRIES
from asyncstop.backends._transport.backend import (
    EOF_TIMEOUT,
    USAGE_TIMEOUT,
    Backend,
    OpenAIBackend,
)
from asyncstop.backends._transport.requests import HttpCall, route_of
from asyncstop.errors import SetupError, TraceError
from asyncstop.sources import Chunk


class _Wrapper(Backend):
    """The base of the SDK backends: translates their errors."""

    async def _send(self, sending: Awaitable[Any]) -> Any:
        try:
            response = await sending
        except Exception as error:
            # Not chained: an SDK's exception quotes the server, which may quote the key.
            raise (
                sdk_error(error, self._secrets, unreachable=self._unreachable)
                or SetupError(f"{type(error).__name__}: {quote(error, self._secrets)}")
            ) from None
        self._has_answered = True
        return response

    @contextmanager
    def _reading(self, decoder: WireDecoder[Any]) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if isinstance(body := getattr(error, "body", None), dict) and body.get("error"):
                decoder.feed_event(body)  # An SDK raises an error event instead of yielding it.
            elif not decoder.finished:
                reason = quote(error, self._secrets) or type(error).__name__
                raise TraceError(f"The stream broke: {reason}") from None


class _SdkWrapper(_Wrapper):
    """The openai and anthropic SDKs, which share one design."""

    _version = ""
    """The prefix that this SDK needs before an API's path, such as ``/v1``."""

    def __init__(
        self, client: Any, *, model: str, limits: Limits | None = None, retries: int = RETRIES
    ) -> None:
        if not hasattr(client, "__aenter__") or not hasattr(client, "with_options"):
            raise TypeError(
                f"client must be an SDK's async client, not {type(client).__name__}; "
                "a blocking client works through as_source"
            )
        url = client.base_url.copy_with(username=None, password=None, query=None)
        super().__init__(str(url).rstrip("/") + self._version, model, limits, retries)
        self._client = client
        keys = {name: getattr(client, name, None) for name in ("api_key", "auth_token")}
        self._secrets = header_secrets({**client.default_headers, **client.default_query, **keys})
        query = [*client.base_url.params.multi_items(), *client.default_query.items()]
        self._route = route_of(query, client.default_headers)
        self._in_block = False

    async def __aenter__(self) -> Self:
        self._in_block = True
        return self

    async def __aexit__(self, *exception: object) -> None:
        await close(self._client)

    @abstractmethod
    async def _open(self, call: HttpCall) -> tuple[Any, AsyncIterator[Any]]:
        """Send `call`, and give the SDK's stream and an iterator of its bytes or events."""

    async def _post(self, call: HttpCall, **how: Any) -> Any:
        # A kept connection belongs to this event loop, and the next run may be on another.
        headers = call.headers if self._in_block else call.headers | {"Connection": "close"}
        # We retry, so that `Limits` sees each 429. A redirect would take the key along.
        options = {"headers": headers, "max_retries": 0, "follow_redirects": False}
        path = f"{self._version}/{call.path}"
        sending = self._client.post(path, body=call.body(), options=options, stream=True, **how)
        return await self._send(sending)

    async def _stream(self, call: HttpCall, decoder: WireDecoder[Any]) -> AsyncGenerator[Chunk]:
        stream, pieces = await self._open(call)
        try:
            with self._reading(decoder):
                while (piece := await _read(pieces, decoder)) is not None:
                    feed = decoder.feed if isinstance(piece, bytes) else decoder.feed_event
                    for chunk in feed(piece):
                        yield chunk
        finally:
            # Draining it ends the SDK's nested generators now, and not in garbage collection.
            with anyio.move_on_after(CLOSE_TIMEOUT, shield=True), suppress(Exception):
                await close(stream)
                async for _ in pieces:
                    pass


async def _read(pieces: AsyncIterator[Any], decoder: WireDecoder[Any]) -> Any:
    """The next piece of a response, or None. Once its reply has ended, wait only briefly."""
    if not decoder.done and not decoder.finished:
        return await anext(pieces, None)
    with anyio.move_on_after(EOF_TIMEOUT if decoder.done else USAGE_TIMEOUT):
        piece = await anext(pieces, None)
        return None if decoder.done else piece
    return None


@final
class OpenAIClient(_SdkWrapper, OpenAIBackend):
    """Your own `AsyncOpenAI` or `AsyncAzureOpenAI`, with the methods of `OpenAICompatible`.

    Every trace closes its stream. Inside ``async with``, connections are kept for reuse, and the
    client is closed at the end. Without it they last only while a trace is open, which suits
    `Controller.run_sync`.

    Args:
        client: The client. Its own retries are replaced by `retries`.
        model: The model's name or, on Azure, the deployment's.
        limits: As for `OpenAICompatible`.
        retries: As for `OpenAICompatible`.
    """

    async def _open(self, call: HttpCall) -> tuple[Any, AsyncIterator[Any]]:
        import openai

        # The header is what the SDK's `with_streaming_response` sets, to leave the bytes unread.
        call.headers["X-Stainless-Raw-Response"] = "stream"
        raw = await self._post(call, cast_to=openai.AsyncAPIResponse[object])
        call.response_headers = raw.headers
        return raw, raw.iter_bytes()


@final
class AnthropicClient(_SdkWrapper):
    """Your own `AsyncAnthropic`. It votes but cannot prune, since the API gives no logprobs.

    The arguments and ``async with`` are as for `OpenAIClient`. Messages, tools and settings may be
    in OpenAI's chat format or in Anthropic's own. The API takes no seed. It requires a token limit,
    so `max_tokens` is 32,000 unless you give one.
    """

    _version = "/v1"
    _chat_api = MESSAGES

    async def _open(self, call: HttpCall) -> tuple[Any, AsyncIterator[Any]]:
        # The SDK cuts the stream into events, since on Bedrock they are not server-sent events.
        stream_cls = importlib.import_module("anthropic").AsyncStream[object]
        events = await self._post(call, cast_to=object, stream_cls=stream_cls)
        call.response_headers = events.response.headers
        return events, events


# Passed to the constructor, these would be hidden from the cache and the check for greedy sampling.
_SAMPLING = {"max_tokens", "n", "response_format", "seed", "temperature", "tools", "top_k", "top_p"}


@final
class LiteLLM(_Wrapper):
    """Any of LiteLLM's providers, with the `chat` method of `OpenAICompatible`.

    Args:
        model: LiteLLM's name for the model, such as ``"groq/llama-3.3-70b-versatile"``.
        completion: By default `litellm.acompletion`; pass a router's `acompletion` to use that.
        limits: As for `OpenAICompatible`.
        retries: As for `OpenAICompatible`.
        **options: Passed to every call, such as `api_key` and `api_base`.
    """

    def __init__(
        self,
        model: str,
        *,
        completion: Callable[..., Awaitable[Any]] | None = None,
        limits: Limits | None = None,
        retries: int = RETRIES,
        **options: Any,
    ) -> None:
        if misplaced := sorted(options.keys() & _SAMPLING):
            raise ValueError(f"{misplaced[0]} is a setting of chat(), not of LiteLLM()")
        address = str(options.get("api_base") or options.get("base_url") or "")
        address, _, query = address.rpartition("@")[2].partition("?")
        super().__init__(f"litellm:{address}", model, limits, retries)
        self._completion = completion or importlib.import_module("litellm").acompletion
        # A cached reply would be counted as a second vote.
        self._options: dict[str, Any] = {"max_retries": 0, "cache": {"no-cache": True}} | options
        headers = {**(options.get("headers") or {}), **(options.get("extra_headers") or {})}
        self._secrets = header_secrets(options | headers | dict(parse_qsl(query)))
        self._route = route_of(
            [*parse_qsl(query), ("api-version", options.get("api_version"))], headers
        )

    async def _stream(self, call: HttpCall, decoder: WireDecoder[Any]) -> AsyncGenerator[Chunk]:
        headers = (self._options.get("extra_headers") or {}) | call.headers
        arguments = self._options | call.body() | {"extra_headers": headers}
        events = await self._send(self._completion(**arguments))
        try:
            with self._reading(decoder):
                async for event in events:
                    for chunk in decoder.feed_event(event.model_dump(warnings=False)):
                        yield chunk
                    if decoder.done:
                        break
        finally:
            await close(events)
