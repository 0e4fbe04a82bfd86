"""Any function or iterator as a source."""

import contextvars
import inspect
import json
import math
import re
import threading
from collections.abc import AsyncGenerator, Callable, Collection, Generator
from contextlib import AsyncExitStack, ExitStack, suppress
from functools import partial
from typing import Any, Self

import anyio
import anyio.to_thread

from asyncstop._async import close
from asyncstop._wire.chat_client import ChatDecoder
from asyncstop._wire.decoder import WireDecoder
from asyncstop._wire.faults import sdk_error
from asyncstop._wire.messages_client import MessagesDecoder
from asyncstop._wire.responses_client import ResponsesDecoder
from asyncstop.backends._flow.limits import Limits
from asyncstop.backends._flow.retry import check_options, govern
from asyncstop.errors import SetupError
from asyncstop.sources import Chunk, DescribedSource, Profile, SourceInfo, TraceRequest

_LOOP_CALLS = {"create_task", "ensure_future", "gather", "run_in_executor"}
_END = object()


def as_source(
    function: Callable[..., Any],
    *,
    info: SourceInfo | None = None,
    tools: bool = False,
    limits: Limits | None = None,
    retries: int = 0,
) -> DescribedSource:
    """A source that calls `function` once for each trace, and closes whatever it returns.

    A blocking function runs in a thread for each trace. A thread cannot be interrupted, so when its
    trace is cancelled the run goes on without it, and it ends once its call or its next piece does.

    An error from OpenAI's or Anthropic's SDK, or any with an HTTP `status_code`, is treated as the
    other backends treat it. Any other fails its trace.

    Args:
        function: Plain or async; it takes nothing, or the `TraceRequest`. It returns a reply, an
            iterator of its pieces, or a context manager that gives either. A reply or a piece is a
            string, a `Chunk`, or a response or event in OpenAI's or Anthropic's format. A list of
            strings or numbers is one reply, which is read as JSON.
        info: What is known about it, such as the model's name and the prompt's size.
        tools: Whether its events may hold a tool call, so that any prose before the call must be
            kept out of the vote.
        limits: Limits to share with other sources and backends.
        retries: As for `OpenAICompatible`, but 0 by default, as the function may have side effects.

    Raises:
        TypeError: `function` is not callable. An open stream, for example, gives only one trace.
    """
    if not callable(function):
        raise TypeError(f"as_source needs a function to call for each trace, not {function!r}")
    check_options(limits, retries)
    caller = _Function(function, tools)
    source = DescribedSource(caller.trace, info or SourceInfo())
    source = govern(source, limits or Limits(), retries)
    caller.profile = source.info.profile or caller.profile
    return source


class _Function:
    """Calls a user's function: on the event loop if it is async, and otherwise in a thread."""

    def __init__(self, function: Callable[..., Any], tools: bool) -> None:
        self.profile = Profile()
        self._function, self._tools = function, tools
        self._is_async = inspect.iscoroutinefunction(function)
        self._is_async |= inspect.isasyncgenfunction(inspect.unwrap(function))
        if getattr(function, "__name__", "") == "<lambda>":  # It cannot be declared async.
            self._is_async |= bool(_LOOP_CALLS & set(inspect.unwrap(function).__code__.co_names))
        self._takes_request = True
        with suppress(TypeError):
            inspect.signature(function).bind()
            self._takes_request = False

    async def trace(self, request: TraceRequest) -> AsyncGenerator[Chunk | str]:
        """Call the function, and turn what it gives into chunks."""
        decoder, has_output = None, False
        stack = AsyncExitStack()
        try:
            async for piece in await _pieces(await self._call(request, stack), stack):
                if _is_plain_list(piece):
                    piece = json.dumps(piece, ensure_ascii=False)
                if isinstance(piece, str | Chunk):
                    has_output = True
                    yield piece
                elif piece is not None:  # A message's content is None when the model refuses.
                    piece = getattr(piece, "chunk", piece)  # OpenAI's stream helper wraps events.
                    is_model = hasattr(piece, "model_dump")
                    event = piece.model_dump(warnings=False) if is_model else piece
                    decoder = decoder or _decoder_for(event, piece)(tools=self._tools, n=request.n)
                    for chunk in decoder.feed_event(event):
                        has_output = True
                        yield chunk
                    if decoder.done:
                        break
        except Exception as error:
            if translated := sdk_error(error, has_output=has_output):
                raise translated from None
            raise
        finally:
            await stack.aclose()
        for chunk in decoder.end() if decoder else ():
            yield chunk

    async def _call(self, request: TraceRequest, stack: AsyncExitStack) -> Any:
        """What the function returns, with a blocking reply as an async iterator."""
        call = partial(self._function, request) if self._takes_request else self._function
        blocking = None
        if self._is_async:
            reply = call()
        else:
            # Only its return value shows whether a function is async, so first calls use a thread.
            blocking = _BlockingCall(call)
            stack.push_async_callback(blocking.aclose)
            reply = await anext(blocking)
            if _is_async(reply):
                self._is_async, blocking = True, None
        reply = await reply if inspect.isawaitable(reply) else reply
        # A request that does not stream cannot be stopped.
        is_opened = hasattr(type(reply), "__enter__") or hasattr(type(reply), "__aenter__")
        self.profile.bills_in_full |= not (_is_stream(reply) or is_opened)
        return blocking or reply


async def _pieces(reply: Any, stack: AsyncExitStack) -> Any:
    """An async iterator of the pieces of `reply`, which `stack` will close."""
    # Check the type: entering a wrapper that only forwards attributes would bypass the wrapper.
    if hasattr(type(reply), "__aenter__"):
        reply = await stack.enter_async_context(reply)
    if not hasattr(reply, "__aiter__"):
        reply = _once(reply)
    stack.push_async_callback(close, reply)
    if (pieces := reply.__aiter__()) is not reply:
        stack.push_async_callback(close, pieces)
    return pieces


async def _once(reply: Any) -> AsyncGenerator[Any]:
    yield reply


def _decoder_for(event: Any, piece: Any) -> type[WireDecoder[Any]]:
    """The decoder for the API format of `event`, which is a first event or a complete reply."""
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
        f"not {type(piece).__name__}. To vote on other values, use asyncstop.consensus."
    )


def _is_plain_list(piece: Any) -> bool:
    return isinstance(piece, list | tuple) and all(isinstance(i, str | int | float) for i in piece)


def _is_async(reply: Any) -> bool:
    """Whether `reply` must be awaited, entered or iterated on the event loop."""
    return inspect.isawaitable(reply) or hasattr(reply, "__aiter__") or hasattr(reply, "__aenter__")


def _is_stream(reply: Any) -> bool:
    """Whether `reply` is a stream of pieces. A list or a pydantic model is a single value."""
    is_value = isinstance(reply, Collection) or hasattr(reply, "model_dump")
    return not is_value and (hasattr(reply, "__iter__") or hasattr(reply, "__aiter__"))


class _BlockingCall:
    """An async iterator that gives what a blocking call returns, and then each of its pieces."""

    def __init__(self, call: Callable[[], Any]) -> None:
        self._steps = _steps(call)
        self._context = contextvars.copy_context()
        self._running = threading.Lock()
        # A separate limiter: anyio's shared one would run only 40 traces at a time.
        self._limiter = anyio.CapacityLimiter(math.inf)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        piece = await anyio.to_thread.run_sync(
            self._locked, next, self._steps, _END, abandon_on_cancel=True, limiter=self._limiter
        )
        if piece is _END:
            raise StopAsyncIteration
        return piece

    async def aclose(self) -> None:
        """Close the reply: now or, if a thread is still waiting for it, as soon as that ends."""
        close = (self._steps.close,)
        if self._running.locked():
            threading.Thread(target=self._locked, args=close, daemon=True).start()
        elif self._steps.gi_frame:  # type: ignore[attr-defined]
            with anyio.CancelScope(shield=True):
                await anyio.to_thread.run_sync(self._locked, *close, limiter=self._limiter)

    def _locked(self, function: Callable[..., Any], *arguments: Any) -> Any:
        with self._running:
            return self._context.run(function, *arguments)


def _steps(call: Callable[[], Any]) -> Generator[Any]:
    """What `call` returns, and then each of its pieces."""
    with ExitStack() as stack:
        try:
            reply = call()
        except RuntimeError as error:
            if re.search("no (running|current) event loop", str(error)):
                raise SetupError(
                    "A plain function runs in a thread, which has no event loop. Define it with "
                    "`async def`, or use asyncio.run inside it."
                ) from error
            raise
        if inspect.iscoroutine(reply) or (not _is_async(reply) and hasattr(reply, "close")):
            stack.callback(reply.close)
        yield reply
        if hasattr(type(reply), "__enter__"):
            reply = stack.enter_context(reply)
        yield from reply.__iter__() if _is_stream(reply) else [reply]
