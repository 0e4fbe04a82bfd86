"""Any async function or iterator as a source."""

import inspect
from collections.abc import AsyncGenerator, AsyncIterable, Callable
from contextlib import AsyncExitStack
from functools import partial
from typing import Any

from asyncstop._wire.chat.client import ChatDecoder
from asyncstop._wire.decoder import Decoder
from asyncstop._wire.faults import sdk_error
from asyncstop._wire.messages.client import MessagesDecoder
from asyncstop._wire.responses.client import ResponsesDecoder
from asyncstop.backends._flow.limits import Limits
from asyncstop.backends._flow.retry import check_options, govern
from asyncstop.backends.closing import close
from asyncstop.errors import SetupError
from asyncstop.sources import Chunk, DescribedSource, SourceInfo, TraceRequest


def as_source(
    function: Callable[..., Any],
    *,
    info: SourceInfo | None = None,
    tools: bool = False,
    limits: Limits | None = None,
    retries: int = 0,
) -> DescribedSource:
    """A source that calls `function` once for each trace, and closes whatever it returns.

    An exception with an HTTP `status_code`, as the SDKs raise, is treated as that status is by the
    other backends. Any other fails its trace.

    Args:
        function: Takes nothing, or the `TraceRequest`. It returns a reply or an async iterator of
            its pieces: directly, when awaited, or when entered with ``async with``. A reply or a
            piece is a string, a `Chunk`, or an OpenAI-shaped completion or event.
        info: What is known about it, such as the model's name and the prompt's size.
        tools: Whether OpenAI-shaped events may hold a tool call, so that any prose before the
            call must be kept out of the vote.
        limits: Limits to share with other sources and backends.
        retries: As for `OpenAICompatible`, but none by default: the function may have effects.

    Raises:
        TypeError: `function` is not callable; an open stream, say, which can give only one trace.
    """
    if not callable(function):
        raise TypeError(f"as_source needs a function to call for each trace, not {function!r}")
    check_options(limits, retries)
    opener = function if _takes_request(function) else lambda request: function()
    source = DescribedSource(partial(_trace, opener, tools), info or SourceInfo())
    return govern(source, limits or Limits(), retries)


def _takes_request(function: Callable[..., Any]) -> bool:
    try:
        inspect.signature(function).bind()
    except TypeError:
        return True
    return False


async def _trace(
    opener: Callable[[TraceRequest], Any], tools: bool, request: TraceRequest
) -> AsyncGenerator[Chunk | str]:
    decoder = None
    stack = AsyncExitStack()
    try:
        reply = opener(request)
        if inspect.isawaitable(reply):
            reply = await reply
        if hasattr(reply, "__aenter__"):
            reply = await stack.enter_async_context(reply)
        if not isinstance(reply, AsyncIterable):
            reply = _once(reply)
        stack.push_async_callback(close, reply)
        if (pieces := aiter(reply)) is not reply:
            stack.push_async_callback(close, pieces)
        async for piece in pieces:
            if isinstance(piece, str | Chunk):
                yield piece
                continue
            event = piece.model_dump(warnings=False) if hasattr(piece, "model_dump") else piece
            decoder = decoder or _decoder_for(event, piece)(tools=tools)
            for chunk in decoder.feed_event(event):
                yield chunk
            if decoder.done:
                break
    except Exception as error:
        if translated := sdk_error(error):
            raise translated from None
        raise
    finally:
        await stack.aclose()
    for chunk in decoder.end() if decoder else ():
        yield chunk


async def _once(reply: Any) -> AsyncGenerator[Any]:
    yield reply


def _decoder_for(event: Any, piece: Any) -> type[Decoder[Any]]:
    """The decoder of the format whose first event, or whole reply, this is."""
    match event:
        case {"choices": _}:
            return ChatDecoder
        case {"object": "response"}:
            return ResponsesDecoder
        case {"type": str(kind)} if kind.startswith("response."):
            return ResponsesDecoder
        case {"type": "message" | "message_start"}:
            return MessagesDecoder
        case {"type": "error"} | {"error": _}:
            return ChatDecoder
    raise SetupError(
        "A source must give strings, Chunks, or OpenAI's or Anthropic's replies or events, "
        f"not {type(piece).__name__}."
    )
