"""LangChain and LangGraph: a chat model that votes, and their models and graphs as sources."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Mapping, Sequence
from functools import partial, reduce
from typing import Any, cast
from uuid import UUID

from langchain_core.callbacks import AsyncCallbackHandler
from langchain_core.language_models import BaseChatModel, LanguageModelInput
from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage
from langchain_core.messages.ai import add_usage
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult, LLMResult
from langchain_core.runnables import (
    Runnable,
    RunnableBinding,
    RunnableParallel,
    RunnableSequence,
)
from langchain_core.runnables.config import merge_configs, var_child_runnable_config

from asyncstop._async import run_blocking
from asyncstop._wire.api import token_limit
from asyncstop._wire.serving import Counts
from asyncstop.backends import Limits
from asyncstop.backends.building import RETRIES
from asyncstop.errors import SetupError, TraceError
from asyncstop.integrations._langchain_models import (
    check_hooks,
    chunk_of,
    counts_of,
    ending_of,
    request_for,
)
from asyncstop.integrations._shared import (
    Ending,
    PerTrace,
    Request,
    Sender,
    Voter,
    output_text,
    summary,
    whole_runs,
)
from asyncstop.sources import Chunk, Source, TraceRequest, is_greedy

__all__ = ["VotingModel", "model_source", "run_source"]


class VotingModel(BaseChatModel):
    """A chat model that votes on each turn of `wrapped`, and returns the winning message.

    Callbacks see one call for a turn. The message's `usage_metadata` covers all traces, and the
    vote is summed up in ``response_metadata["asyncstop"]``. A stream is that message in one chunk.
    A blocking call, such as `invoke`, can close a losing stream only at its next chunk.

    Args:
        wrapped: A chat model. Bind tools and structured output to the `VotingModel`.
        **options: `Turn`'s arguments, and these. `limits` and `retries` are as for a backend.
            `on_result` is called with each turn's `Result`. `allow_side_effects` permits
            provider-hosted tools and stored conversations, which every trace then uses.

    Raises:
        Abstained: From a call, if its vote gives no reply.
        ValueError: From a call, if it has side effects, a seed or a temperature of 0.
    """

    wrapped: BaseChatModel
    _voter: Voter

    def __init__(self, wrapped: BaseChatModel, **options: Any) -> None:
        if not isinstance(wrapped, BaseChatModel):
            raise TypeError(f"wrapped must be a chat model, not a {type(wrapped).__name__}")
        check_hooks(wrapped)
        inherited = ("callbacks", "tags", "metadata", "profile", "output_version")
        fields: dict[str, Any] = {name: getattr(wrapped, name) for name in inherited}
        # A cache's key would not tell one vote's options from another's.
        fields |= {"wrapped": wrapped, "cache": False}
        super().__init__(**fields)
        self._voter = Voter(**options)

    @property
    def _llm_type(self) -> str:
        return "asyncstop"

    @property
    def model_name(self) -> str | None:
        """The wrapped model's name."""
        return self.wrapped._get_ls_params().get("ls_model_name")

    def bind_tools(self, tools: Sequence[Any], **kwargs: Any) -> Runnable[Any, AIMessage]:
        """Bind tools as the wrapped model does."""
        return self._in_place_of_model(self.wrapped.bind_tools(tools, **kwargs))

    def with_structured_output(self, *args: Any, **kwargs: Any) -> Runnable[Any, Any]:
        """Ask for structured output as the wrapped model does."""
        return self._in_place_of_model(self.wrapped.with_structured_output(*args, **kwargs))

    def _in_place_of_model(self, chain: Runnable[Any, Any]) -> Runnable[Any, Any]:
        swap = self._in_place_of_model
        if isinstance(chain, BaseChatModel):
            return self.model_copy(update={"wrapped": chain})
        if isinstance(chain, RunnableBinding):
            return chain.model_copy(update={"bound": swap(chain.bound)})
        if isinstance(chain, RunnableSequence):
            return chain.model_copy(update={"first": swap(chain.first)})
        if isinstance(chain, RunnableParallel):
            return RunnableParallel({name: swap(step) for name, step in chain.steps__.items()})
        raise NotImplementedError(f"cannot find the model in a {type(chain).__name__}")

    def _generate(
        self, messages: list[BaseMessage], stop: Any = None, run_manager: Any = None, **kwargs: Any
    ) -> ChatResult:
        request = request_for(self.wrapped, messages, kwargs | {"stop": stop}, blocking=True)
        return run_blocking(partial(self._vote, request))

    async def _agenerate(
        self, messages: list[BaseMessage], stop: Any = None, run_manager: Any = None, **kwargs: Any
    ) -> ChatResult:
        return await self._vote(request_for(self.wrapped, messages, kwargs | {"stop": stop}))

    def _stream(self, *args: Any, **kwargs: Any) -> Iterator[ChatGenerationChunk]:
        yield _as_chunk(self._generate(*args, **kwargs))

    async def _astream(self, *args: Any, **kwargs: Any) -> AsyncIterator[ChatGenerationChunk]:
        yield _as_chunk(await self._agenerate(*args, **kwargs))

    async def _vote(self, request: Request) -> ChatResult:
        reply, result = await self._voter.vote(request)
        reported = [trace.payload.usage_metadata for trace in result.traces if trace.payload]
        usage = reduce(add_usage, reported, add_usage(None, None))
        usage["input_tokens"], usage["output_tokens"] = result.prompt_tokens, result.tokens
        usage["total_tokens"] = result.prompt_tokens + result.tokens
        metadata = reply.payload.response_metadata | {"asyncstop": summary(reply, result)}
        if len(result.traces) > 1 and isinstance(reply.payload.content, str):
            # With it, summarisation would take the usage of all traces for the context's size.
            metadata.pop("model_provider", None)
        update = {"usage_metadata": usage, "response_metadata": metadata}
        return ChatResult(
            generations=[ChatGeneration(message=reply.payload.model_copy(update=update))]
        )


def _as_chunk(result: ChatResult) -> ChatGenerationChunk:
    fields = {name: value for name, value in result.generations[0].message if name != "type"}
    return ChatGenerationChunk(message=AIMessageChunk(**fields, chunk_position="last"))


def model_source(
    model: Runnable[Any, Any],
    input: LanguageModelInput,
    *,
    allow_side_effects: bool = False,
    limits: Limits | None = None,
    retries: int = RETRIES,
    **kwargs: Any,
) -> Source:
    """A source of single replies. Each trace's payload is its `AIMessage`.

    Args:
        model: A chat model, or what its `bind` or `bind_tools` gave. No callback is called.
        input: Anything that its `invoke` takes.
        allow_side_effects: As for `VotingModel`; so are `limits` and `retries`.
        **kwargs: Passed to the model.

    Raises:
        ValueError: As a call to `VotingModel` does.
    """
    while isinstance(model, RunnableBinding):
        kwargs = {**model.kwargs, **kwargs}
        model = model.bound
    if not isinstance(model, BaseChatModel):
        raise TypeError(f"model must be a chat model, not a {type(model).__name__}")
    check_hooks(model)
    request = request_for(model, model._convert_input(input).to_messages(), kwargs)
    sender = Sender(allow_side_effects=allow_side_effects, limits=limits, retries=retries)
    return sender.source(request)


def run_source(
    graph: Any,
    input: Any,
    *,
    output: Callable[[Any], Any] | None = None,
    per_trace: PerTrace | None = None,
    **options: Any,
) -> Source:
    """A source of whole runs. **Every trace runs the graph's tools**, and may stop in one.

    A trace's payload is its final state. The runs leave no checkpoints, and one that is
    interrupted fails its trace. They raise `SetupError` if no model call was a fresh sample.

    Args:
        graph: A compiled graph, such as `create_agent` gives.
        input: Its input.
        output: Picks what to vote on from the final state, which becomes the trace's text, as JSON
            if it is no string. By default `structured_response`, or the last message's text.
        per_trace: Gives further `options` for one trace, such as its own `context`.
        **options: Arguments of the graph's `astream`.

    Raises:
        ValueError: The config names a thread.
    """
    if "thread_id" in (options.get("config") or {}).get("configurable", {}):
        raise ValueError("the runs cannot share a thread_id: pass its messages in the input")
    graph = graph.copy({"checkpointer": False, "cache": None})

    async def sample(
        trace: TraceRequest, extras: Mapping[str, Any]
    ) -> AsyncGenerator[Chunk | Ending]:
        # In this trace's own task. It keeps the run out of the streams of any graph around it.
        var_child_runnable_config.set(None)
        own = {**options, **(per_trace(trace) if per_trace else {})}
        calls = _Calls()
        own["config"] = merge_configs(own.get("config"), {"callbacks": [calls]})
        own |= {"stream_mode": ["messages", "updates", "values"], "subgraphs": True}
        events = graph.astream(input, **own)
        try:
            async for namespace, mode, data in events:
                if mode == "messages":
                    if isinstance(data[0], AIMessage):
                        yield Chunk(tokens=chunk_of(data[0]).count())
                elif mode == "updates":
                    if "__interrupt__" in data:
                        raise TraceError("the run was interrupted")
                elif not namespace:
                    state = data
        finally:
            calls.closing = True
            await events.aclose()
        yield calls.ending(state, output_text((output or _final_output)(state)))

    return whole_runs(Request(sample=sample, prompt=input))


def _final_output(state: Any) -> Any:
    if isinstance(state, Mapping):
        if state.get("structured_response") is not None:
            return state["structured_response"]
        if state.get("messages"):
            return str(state["messages"][-1].text)
    return state


class _Calls(AsyncCallbackHandler):
    """Watches a graph's model calls, whose settings cannot be reached from outside."""

    run_inline = True

    def __init__(self) -> None:
        self.closing = False
        self._reader = asyncio.current_task()
        self._repeatable: set[UUID] = set()
        self._replies: list[AIMessage] = []
        self._sampled = False
        self._token_limits: dict[UUID, int | None] = {}
        self._last_limit: int | None = None

    async def on_chat_model_start(self, *args: Any, run_id: UUID, **kwargs: Any) -> None:
        settings = kwargs.get("invocation_params") or {}
        self._token_limits[run_id] = token_limit(settings)
        if is_greedy(settings) or settings.get("seed") is not None:
            self._repeatable.add(run_id)

    async def on_llm_new_token(self, *args: Any, **kwargs: Any) -> None:
        # LangGraph cancels a node once, and before Python 3.12 the `wait_for` in ChatOpenAI
        # swallows a cancel that comes with a chunk. The graph would wait for the whole reply.
        left = self.closing or (self._reader and self._reader.cancelling())
        if left and (node := asyncio.current_task()):
            node.cancel()

    async def on_llm_end(self, response: LLMResult, *, run_id: UUID, **kwargs: Any) -> None:
        if isinstance(reply := getattr(response.generations[0][0], "message", None), AIMessage):
            self._replies.append(reply)
            self._last_limit = self._token_limits.get(run_id)
            cached = cast(Any, reply.usage_metadata or {}).get("total_cost") == 0
            self._sampled |= not cached and run_id not in self._repeatable

    def ending(self, state: Any, text: str) -> Ending:
        if not self._replies:
            return Ending(payload=state, text=text)
        if not self._sampled:
            raise SetupError(
                "every model call in the graph was cached, seeded or at temperature 0, so a vote "
                "would count copies of one run as agreement"
            )
        counts = [counts_of(reply) for reply in self._replies]
        is_counted = all(each.prompt for each in counts)
        return Ending(
            payload=state,
            text=text,
            reasons=ending_of(self._replies[-1], self._last_limit),
            counts=Counts(*map(sum, zip(*counts, strict=True))) if is_counted else Counts(),
        )
