"""Sampling a LangChain chat model.

This calls the methods that a model implements, such as `_astream`, and not their public wrappers.
Those would add the cache, and callbacks that stream and count each losing trace.
"""

import asyncio
import warnings
from collections import deque
from collections.abc import AsyncGenerator, Generator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, closing, suppress
from typing import Any, cast

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage, message_chunk_to_message
from langchain_core.messages.ai import add_ai_message_chunks
from langchain_core.outputs import ChatGeneration
from langchain_core.utils.function_calling import convert_to_json_schema

from asyncstop._wire.api import token_limit
from asyncstop._wire.schemas import requested_schema
from asyncstop._wire.serving import Counts
from asyncstop.errors import TraceError
from asyncstop.integrations._shared import (
    Ending,
    Request,
    keys_of,
    require_hooks,
    responses_reason,
    scored,
)
from asyncstop.sources import Chunk, TraceRequest
from asyncstop.turns import ANY_OBJECT

_REASONS = ("finish_reason", "stop_reason", "done_reason", "normalized_finish_reason")
# The prefixes of the `type` of a tool that the application runs, for OpenAI and Anthropic.
_HARMLESS = ("function", "custom", "computer", "bash", "text_editor", "memory", "tool_search")
_HOSTED_BY_GOOGLE = {"google_search", "code_execution", "url_context"}
_MAX_BUFFERED_CHUNKS = 10_000


def check_hooks(model: BaseChatModel) -> None:
    """Raise `SetupError` if a method that sampling calls or overrides is missing."""
    require_hooks(BaseChatModel, "_generate", "_agenerate", "_stream", "_astream")
    require_hooks(BaseChatModel, "_convert_input", "_get_ls_params", "_streaming_disabled")
    if _is_openai(model):
        require_hooks(model, "_use_responses_api")


def _is_openai(model: BaseChatModel) -> bool:
    return any(kind.__name__ == "BaseChatOpenAI" for kind in type(model).__mro__)


def request_for(
    model: BaseChatModel,
    messages: list[BaseMessage],
    kwargs: dict[str, Any],
    *,
    blocking: bool = False,
) -> Request:
    """One call to `model`. If `blocking`, it uses the model's sync client, in threads."""

    async def sample(
        trace: TraceRequest, extras: Mapping[str, Any]
    ) -> AsyncGenerator[Chunk | Ending]:
        own = _for_trace(model, kwargs, trace, extras)
        if own.rate_limiter:
            await own.rate_limiter.aacquire()
        read = _read_in_thread if blocking or _lacks(own, "_astream", "_agenerate") else _read
        pieces: list[Any] = []
        reasons: list[Any] = []
        async with aclosing(read(own, messages, kwargs)) as generations:
            async for generation in generations:
                piece = generation.message
                if generation.generation_info:
                    piece.response_metadata = generation.generation_info | piece.response_metadata
                reasons += _reasons_of(piece)
                yield chunk_of(piece)
                if not settings.get("logprobs"):
                    piece.response_metadata.pop("logprobs", None)
                pieces.append(piece)
        if not pieces:
            raise TraceError("the stream was empty")
        whole = add_ai_message_chunks(*pieces) if pieces[1:] else pieces[0]
        message = cast(AIMessage, message_chunk_to_message(whole))
        # Its own `tool_calls` are parsed leniently, so half a call would pass for a complete one.
        calls = getattr(whole, "tool_call_chunks", None) or [
            *message.tool_calls,
            *message.invalid_tool_calls,
        ]
        yield Ending(
            payload=message,
            calls=[(call["name"] or "", call["args"]) for call in calls],
            reasons=reasons + ending_of(message, token_limit(settings), must_say=_is_openai(model)),
            counts=counts_of(message),
        )

    settings = vars(model) | kwargs
    asked = (getattr(model, "model_kwargs", None) or {}) | kwargs
    tools = asked.get("tools") or ()
    answer_format = asked.get("response_format")
    is_json = bool(answer_format) and answer_format != {"type": "text"}
    structured = is_json and (requested_schema(answer_format) or ANY_OBJECT)
    if isinstance(answer_format, type):
        structured = convert_to_json_schema(answer_format)
        # ChatOpenAI gives this spurious warning whenever it streams a class, quoting the reply.
        warnings.filterwarnings("ignore", r"Pydantic serializer warnings:\s.*field_name='parsed'")
    return Request(
        sample=sample,
        model=model._get_ls_params(**kwargs).get("ls_model_name"),
        settings=settings,
        secrets=keys_of(model),
        prompt=[message.content for message in messages],
        effects=_hosted(tools),
        tools=[tool if isinstance(tool, Mapping) else {} for tool in tools],
        structured=structured,
        always=bool(tools) and _is_forced(asked.get("tool_choice")),
    )


def chunk_of(message: BaseMessage) -> Chunk:
    """A message, or a piece of one, as a piece of a trace."""
    # Blocks are slow to make, and a plain string has no reasoning to find in them.
    is_plain = isinstance(message.content, str) and not message.additional_kwargs
    blocks: Sequence[Any] = () if is_plain else message.content_blocks
    return scored(
        (message.response_metadata.get("logprobs") or {}).get("content") or (),
        str(message.content if is_plain else message.text),
        "".join(block.get("reasoning", "") for block in blocks if block["type"] == "reasoning"),
        "".join(call["args"] or "" for call in getattr(message, "tool_call_chunks", ())),
    )


def ending_of(message: BaseMessage, limit: int | None, *, must_say: bool = False) -> list[Any]:
    """The finish reasons of a complete message. Raises TraceError if a required one is missing."""
    reasons, metadata = _reasons_of(message), message.response_metadata
    if not reasons and (must_say or metadata.get("model_provider") == "openai"):
        raise TraceError("the stream ended with no finish reason")
    if metadata.get("status") == "completed":
        reasons.append(responses_reason("completed", counts_of(message).output, limit))
    return reasons


def counts_of(message: BaseMessage) -> Counts:
    """What the server counted for `message`."""
    usage: Mapping[str, Any] = getattr(message, "usage_metadata", None) or {}
    cache = usage.get("input_token_details") or {}
    return Counts(
        usage.get("input_tokens", 0),
        usage.get("output_tokens", 0),
        cache.get("cache_read") or 0,
        cache.get("cache_creation") or 0,
    )


def _reasons_of(message: BaseMessage) -> list[Any]:
    """Why `message` ended, in each provider's field for it."""
    reasons = map(message.response_metadata.get, _REASONS)
    # "other" is LangChain's word for any that it does not know, and the provider's is beside it.
    return [reason for reason in reasons if reason and reason != "other"]


def _hosted(tools: Sequence[Any]) -> list[str]:
    specs = [tool for tool in tools if isinstance(tool, Mapping)]
    kinds = [str(spec.get("type", "function")) for spec in specs]
    hosted = [kind for kind in kinds if not kind.startswith(_HARMLESS)]
    return hosted + [name for spec in specs for name in _HOSTED_BY_GOOGLE if name in spec]


def _is_forced(choice: Any) -> bool:
    kind = choice.get("type") if isinstance(choice, Mapping) else choice
    return kind not in (None, False, "auto", "none")


def _for_trace(
    model: BaseChatModel, kwargs: dict[str, Any], trace: TraceRequest, extras: Mapping[str, Any]
) -> BaseChatModel:
    """A copy of `model` with the trace's settings, in whichever of the fields it has."""
    fields: dict[str, Any] = {}
    if "stream_options" in extras and getattr(model, "stream_usage", False) is None:
        fields["stream_usage"] = True
    # The Responses API takes neither a seed nor these logprobs.
    if not (_is_openai(model) and cast(Any, model)._use_responses_api(kwargs)):
        if "seed" in extras:
            fields["seed"] = trace.seed
        if trace.top_logprobs:
            fields |= {"logprobs": True, "top_logprobs": trace.top_logprobs}
    known = {name: fields[name] for name in fields if name in type(model).model_fields}
    return model.model_copy(update=known) if known else model


def _lacks(model: BaseChatModel, *methods: str) -> bool:
    return all(getattr(type(model), name) is getattr(BaseChatModel, name) for name in methods)


async def _read(
    model: BaseChatModel, messages: list[BaseMessage], kwargs: dict[str, Any]
) -> AsyncGenerator[ChatGeneration]:
    if _lacks(model, "_astream") or model._streaming_disabled(**kwargs):
        yield (await model._agenerate(messages, **kwargs)).generations[0]
        return
    async with aclosing(cast(Any, model._astream(messages, **kwargs))) as stream:
        try:
            async for generation in stream:
                yield generation
        except GeneratorExit:
            # Closing it would leave the generators inside it, and their socket, to the garbage
            # collector. A cancel at its next wait unwinds them all.
            with suppress(Exception):
                for _ in range(_MAX_BUFFERED_CHUNKS):
                    async with asyncio.timeout(0):
                        await anext(stream)
            raise


async def _read_in_thread(
    model: BaseChatModel, messages: list[BaseMessage], kwargs: dict[str, Any]
) -> AsyncGenerator[ChatGeneration]:
    """Stream a blocking model. The thread reads ahead, since a hand-off costs more than a chunk."""
    loop, news, is_closed = asyncio.get_running_loop(), asyncio.Event(), False
    unread: deque[ChatGeneration] = deque()

    def generate() -> Generator[ChatGeneration]:
        if _lacks(model, "_stream") or model._streaming_disabled(**kwargs):
            yield model._generate(messages, **kwargs).generations[0]
        else:
            yield from model._stream(messages, **kwargs)

    def read() -> None:
        with closing(generate()) as stream:
            for generation in stream:
                if is_closed:
                    return
                unread.append(generation)
                if len(unread) == 1:
                    loop.call_soon_threadsafe(news.set)

    # A thread of its own, since the loop's shared pool would run only a few traces at a time.
    thread = ThreadPoolExecutor(1)
    reading = loop.run_in_executor(thread, read)
    reading.add_done_callback(lambda _: news.set())
    thread.shutdown(wait=False)
    try:
        while unread or not reading.done():
            await news.wait()
            news.clear()
            while unread:
                yield unread.popleft()
        reading.result()
    finally:
        is_closed = True
        await asyncio.shield(asyncio.gather(reading, return_exceptions=True))
