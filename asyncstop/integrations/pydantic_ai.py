"""pydantic-ai: a model that votes, and its models and agents as sources."""

from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing, asynccontextmanager, suppress
from copy import copy
from dataclasses import replace
from datetime import timedelta
from typing import Any, cast

from pydantic_ai import AgentRunResultEvent, RunContext
from pydantic_ai.agent import AbstractAgent
from pydantic_ai.messages import (
    ModelMessage,
    ModelRequest,
    ModelRequestAttempt,
    ModelResponse,
    PartDeltaEvent,
    PartStartEvent,
    TextPart,
    TextPartDelta,
    ThinkingPart,
    ThinkingPartDelta,
    ToolCallPartDelta,
)
from pydantic_ai.models import (
    CompletedStreamedResponse,
    Model,
    ModelRequestParameters,
    StreamedResponse,
    infer_model,
)
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIStreamedResponse
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.settings import ModelSettings
from pydantic_ai.usage import RequestUsage, RunUsage

from asyncstop._wire.serving import Counts
from asyncstop.errors import TraceError
from asyncstop.integrations._shared import (
    Ending,
    PerTrace,
    Request,
    Sender,
    Voter,
    keys_of,
    output_text,
    refuse_shared,
    require_hooks,
    responses_reason,
    scored,
    summary,
    whole_runs,
)
from asyncstop.results import Trace
from asyncstop.sources import Chunk, Source, TraceRequest
from asyncstop.turns import ANY_OBJECT

__all__ = ["VotingModel", "model_source", "run_source"]

# Native tools that the agent runs itself, or that only look up other tools.
_HARMLESS = {"memory", "computer", "tool_search"}


class VotingModel(WrapperModel):
    """A model that votes on each turn of `wrapped`, and returns the winning response.

    The other traces are its `failed_attempts`, so a run's usage and limits cover them all. The
    vote is summed up in ``response.metadata["asyncstop"]``. A stream starts once the vote is over.

    Args:
        wrapped: A model that can stream, or its name.
        **options: `Turn`'s arguments, and these. `limits` and `retries` are as for a backend.
            `on_result` is called with each turn's `Result`. `allow_side_effects` permits
            provider-hosted tools and stored conversations, which every trace then uses.

    Raises:
        Abstained: From a request, if its vote gives no reply.
        ValueError: From a request, if it has side effects, a seed or a temperature of 0.
    """

    def __init__(self, wrapped: Model | str, **options: Any) -> None:
        super().__init__(wrapped)
        self._voter = Voter(**options)

    async def request(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> ModelResponse:
        return await self._vote(
            _request(self.wrapped, messages, model_settings, model_request_parameters)
        )

    @asynccontextmanager
    async def request_stream(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
        run_context: RunContext[Any] | None = None,
    ) -> AsyncGenerator[StreamedResponse]:
        response = await self._vote(
            _request(self.wrapped, messages, model_settings, model_request_parameters, run_context)
        )
        if run_context is not None and (others := response.failed_attempts):
            # The usage that `run_stream` reports would otherwise omit the failed attempts.
            for attempt in others:
                run_context.usage.incr(attempt.usage or RequestUsage())
            response.failed_attempts = [replace(attempt, usage=None) for attempt in others]
        yield CompletedStreamedResponse(
            response, model_request_parameters=model_request_parameters, replay_events=True
        )

    async def _vote(self, request: Request) -> ModelResponse:
        reply, result = await self._voter.vote(request)
        response: ModelResponse = reply.payload
        # Not added to its own usage, from which compaction reads the size of the context.
        others = [
            _attempt(trace, response) for trace in result.traces if trace.index != reply.index
        ]
        return replace(
            response,
            usage=_usage(reply),
            failed_attempts=[*(response.failed_attempts or ()), *others] or None,
            metadata=(response.metadata or {}) | {"asyncstop": summary(reply, result)},
        )


def model_source(
    model: Model | str,
    messages: str | Sequence[ModelMessage],
    *,
    settings: ModelSettings | None = None,
    parameters: ModelRequestParameters | None = None,
    **options: Any,
) -> Source:
    """A source of single responses. Each trace's payload is its `ModelResponse`.

    It takes `limits`, `retries` and `allow_side_effects`, as `VotingModel` does.

    Raises:
        ValueError: As a request to `VotingModel` does.
    """
    history = [ModelRequest.user_text_prompt(messages)] if isinstance(messages, str) else messages
    request = _request(
        infer_model(model), list(history), settings, parameters or ModelRequestParameters()
    )
    return Sender(**options).source(request)


def run_source(
    agent: AbstractAgent[Any, Any],
    prompt: Any = None,
    *,
    per_trace: PerTrace | None = None,
    **options: Any,
) -> Source:
    """A source of whole runs. **Every trace runs the agent's tools**, and may stop in one.

    A trace's text is its run's output, as JSON if that is no string. Its payload is the
    `AgentRunResult`.

    Args:
        agent: The agent to run.
        prompt: The user's prompt.
        per_trace: Gives further `options` for one trace, such as its own `deps`.
        **options: Arguments of `Agent.run`.

    Raises:
        ValueError: The runs would share `usage`, a stored conversation or a seed.
    """
    refuse_shared(options, "usage", "conversation")

    async def sample(
        trace: TraceRequest, extras: Mapping[str, Any]
    ) -> AsyncGenerator[Chunk | Ending]:
        own = {"usage": RunUsage(), **options, **(per_trace(trace) if per_trace else {})}
        if "seed" in extras and not callable(given := own.get("model_settings") or {}):
            own["model_settings"] = {**given, "seed": trace.seed}
        usage = own["usage"]
        async with agent.run_stream_events(prompt, **own) as events:
            async for event in events:
                if isinstance(event, AgentRunResultEvent):
                    result = event.result
                else:
                    yield Chunk(
                        tokens=_chunk(event).count(), prompt_tokens=usage.input_tokens or None
                    )
        is_chat = type(own.get("model") or agent.model) is OpenAIChatModel
        yield Ending(
            payload=result,
            text=output_text(result.output),
            reasons=_reasons(result.response, settings, is_chat=is_chat),
            counts=_counts(usage),
        )

    model = options.get("model") or agent.model
    settings: dict[str, Any] = {}
    for layer in (
        getattr(model, "settings", None),
        getattr(agent, "model_settings", None),
        options.get("model_settings"),
    ):
        settings |= layer if isinstance(layer, dict) else {}
    name = model if isinstance(model, str) else getattr(model, "model_name", None)
    return whole_runs(
        Request(sample=sample, model=name, settings=settings, prompt=prompt, secrets=keys_of(model))
    )


def _request(
    model: Model,
    messages: list[ModelMessage],
    settings: ModelSettings | None,
    parameters: ModelRequestParameters,
    context: RunContext[Any] | None = None,
) -> Request:
    async def sample(
        trace: TraceRequest, extras: Mapping[str, Any]
    ) -> AsyncGenerator[Chunk | Ending]:
        own: dict[str, Any] = {**(settings or {})}
        if "seed" in extras:
            own["seed"] = trace.seed
        if trace.top_logprobs:
            own |= {"openai_logprobs": True, "openai_top_logprobs": trace.top_logprobs}
        opening = model.request_stream(messages, cast(ModelSettings, own), parameters, context)
        async with opening as stream, aclosing(cast(Any, aiter(stream))) as events:
            is_chat = isinstance(stream, OpenAIStreamedResponse)
            # The public API has the logprobs only at the end, too late to drop a trace.
            if is_chat and trace.top_logprobs:
                require_hooks(stream, "_logprobs")
            entries, seen = getattr(stream, "_logprobs", []), 0
            async for event in events:
                fresh, seen = entries[seen:], len(entries)
                yield _chunk(event, fresh)
        response = stream.get()
        yield Ending(
            payload=response,
            calls=[(call.tool_name, call.args) for call in response.tool_calls],
            reasons=_reasons(response, merged, is_chat=is_chat),
            counts=_counts(response.usage),
        )

    merged: dict[str, Any] = {**(model.settings or {}), **(settings or {})}
    is_json = parameters.output_mode in ("native", "prompted", "auto")
    output = parameters.output_object
    return Request(
        sample=sample,
        model=model.model_name,
        settings=merged,
        secrets=keys_of(model),
        prompt=[getattr(part, "content", None) for message in messages for part in message.parts],
        effects=[tool.kind for tool in parameters.native_tools if tool.kind not in _HARMLESS],
        tools=[
            {
                "name": tool.name,
                "description": tool.description,
                "parameters": tool.parameters_json_schema,
            }
            for tool in (*parameters.function_tools, *parameters.output_tools)
        ]
        + [{"type": tool.kind} for tool in parameters.native_tools],
        structured=is_json and (output.json_schema if output else ANY_OBJECT),
        always=not parameters.allow_text_output or _is_forced(merged.get("tool_choice")),
    )


def _is_forced(tool_choice: Any) -> bool:
    return tool_choice == "required" or (isinstance(tool_choice, list) and bool(tool_choice))


def _chunk(event: Any, entries: Sequence[Any] = ()) -> Chunk:
    match event:
        case (
            PartStartEvent(part=TextPart(content=text))
            | PartDeltaEvent(delta=TextPartDelta(content_delta=text))
        ):
            return scored(entries, text)
        case (
            PartStartEvent(part=ThinkingPart(content=thought))
            | PartDeltaEvent(delta=ThinkingPartDelta(content_delta=thought))
        ):
            return scored(entries, reasoning=thought or "")
        case PartDeltaEvent(delta=ToolCallPartDelta(args_delta=arguments)):
            return scored(entries, arguments=str(arguments or ""))
    return scored(entries)


def _reasons(response: ModelResponse, settings: Mapping[str, Any], *, is_chat: bool) -> list[Any]:
    said = (response.provider_details or {}).get("finish_reason")
    # `OpenAIChatModel` reports "stop" for a stream that just ends.
    if is_chat and not said and response.finish_reason == "stop":
        raise TraceError("the stream ended with no finish reason")
    said = responses_reason(said, response.usage.output_tokens, settings.get("max_tokens"))
    paused = "length" if response.state == "suspended" else None
    return [paused, response.finish_reason, said]


def _counts(usage: RequestUsage | RunUsage) -> Counts:
    return Counts(
        usage.input_tokens, usage.output_tokens, usage.cache_read_tokens, usage.cache_write_tokens
    )


def _usage(trace: Trace) -> RequestUsage:
    if trace.payload is not None and not trace.prompt_estimated:
        return cast(RequestUsage, trace.payload.usage)
    return RequestUsage(input_tokens=trace.prompt_tokens, output_tokens=trace.tokens)


def _attempt(trace: Trace, winner: ModelResponse) -> ModelRequestAttempt:
    response: ModelResponse = trace.payload or winner
    usage = copy(_usage(trace))
    if usage.cost is None:
        with suppress(LookupError, ValueError):  # No price is known for this model.
            usage.cost = replace(response, usage=usage).cost().total_price
    return ModelRequestAttempt(
        model_name=response.model_name or "",
        provider_name=response.provider_name,
        outcome="rejected" if trace.error is None else "error",
        error=f"{type(trace.error).__name__}: {trace.error}" if trace.error else None,
        timestamp=response.request_timestamp or response.timestamp,
        duration=(trace.payload and response.duration) or timedelta(),
        usage=usage,
        kind="retry",
    )
