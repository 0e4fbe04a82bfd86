"""The OpenAI Agents SDK: a model that votes, and its models and agents as sources."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any, cast

import agents
from agents import (
    Agent,
    Model,
    ModelResponse,
    ModelSettings,
    ModelTracing,
    RunConfig,
    Runner,
    Usage,
)
from agents.models.fake_id import normalize_response_id
from openai.types.responses import Response, ResponseStreamEvent, ResponseUsage

from asyncstop._wire.serving import Counts
from asyncstop.errors import TraceError
from asyncstop.integrations._agents_watching import Watcher, check_hooks
from asyncstop.integrations._shared import (
    Ending,
    PerTrace,
    Request,
    Sender,
    Voter,
    keys_of,
    output_text,
    refuse_shared,
    responses_reason,
    scored,
    whole_runs,
)
from asyncstop.results import Result
from asyncstop.sources import Chunk, Source, TraceRequest

__all__ = ["VotingModel", "model_source", "run_source"]

# Tools that the runner executes itself, or that only look up other tools.
_HARMLESS = (
    agents.FunctionTool,
    agents.CustomTool,
    agents.ComputerTool,
    agents.ApplyPatchTool,
    agents.LocalShellTool,
    agents.ToolSearchTool,
)
_LOCAL_CALLS = {
    "custom_tool_call",
    "computer_call",
    "apply_patch_call",
    "local_shell_call",
    "shell_call",
}


class VotingModel(Model):
    """A model that votes on each turn of `wrapped`, and returns the winning response.

    A turn counts as one request, with the tokens of all its traces. A stream replays the winner's
    events once the vote is over.

    Args:
        wrapped: A model such as ``OpenAIChatCompletionsModel(...)``.
        **options: `Turn`'s arguments, and these. `limits` and `retries` are as for a backend.
            `on_result` is called with each turn's `Result`. `allow_side_effects` permits
            hosted tools, stored prompts and stored conversations, which every trace then uses.

    Raises:
        Abstained: From a request, if its vote gives no reply.
        ValueError: From a request, if it has side effects, a seed or a temperature of 0.
    """

    def __init__(self, wrapped: Model, **options: Any) -> None:
        if not isinstance(wrapped, Model):
            raise TypeError(f"wrapped must be an agents.Model, not {wrapped!r}")
        check_hooks(wrapped)
        self.wrapped = wrapped
        self._voter = Voter(**options)

    async def get_response(self, *args: Any, **kwargs: Any) -> ModelResponse:
        """Vote, given the arguments of `Model.get_response`."""
        *_, last = await self._vote(_Call(self.wrapped, *args, **kwargs))
        response = last.response
        if last.type != "response.completed":
            raise agents.ModelBehaviorError(
                f"The response is incomplete: {response.incomplete_details}"
            )
        counts = {name: getattr(response.usage, name) for name in ResponseUsage.model_fields}
        return ModelResponse(
            output=response.output,
            usage=Usage(requests=1, **counts),
            response_id=normalize_response_id(response.id),
            request_id=getattr(response, "_request_id", None),
        )

    async def stream_response(
        self, *args: Any, **kwargs: Any
    ) -> AsyncIterator[ResponseStreamEvent]:
        """Vote, given the arguments of `Model.stream_response`."""
        for event in await self._vote(_Call(self.wrapped, *args, **kwargs)):
            yield event

    async def close(self) -> None:
        """Close the wrapped model."""
        await self.wrapped.close()

    def get_retry_advice(self, request: Any) -> Any:
        """The wrapped model's advice."""
        return self.wrapped.get_retry_advice(request)

    async def _vote(self, call: "_Call") -> list[Any]:
        """The winner's events. The last has its response, with the usage of every trace."""
        reply, result = await self._voter.vote(call.request())
        *events, last = call.events[reply.index]
        response = reply.payload.model_copy(update={"usage": _usage(result)})
        return [*events, last.model_copy(update={"response": response})]


def model_source(
    model: Model,
    input: str | Sequence[Any],
    *,
    instructions: str | None = None,
    settings: ModelSettings | None = None,
    tools: Sequence[agents.Tool] = (),
    output_schema: agents.AgentOutputSchemaBase | None = None,
    **options: Any,
) -> Source:
    """A source of single responses. Each trace's payload is its `Response`.

    It takes `limits`, `retries` and `allow_side_effects`, as `VotingModel` does.

    Raises:
        ValueError: As a request to `VotingModel` does.
    """
    items = input if isinstance(input, str) else list(input)
    call = _Call(model, instructions, items, settings or ModelSettings(), [*tools], output_schema)
    return Sender(**options).source(call.request())


def run_source(
    agent: Agent[Any], input: Any, *, per_trace: PerTrace | None = None, **options: Any
) -> Source:
    """A source of whole runs. **Every trace runs the agent's tools**, and may stop in one.

    A trace's text is its run's final output, as JSON if that is no string. Its payload is the
    `RunResultStreaming`. A run that stops for approval fails its trace.

    Args:
        agent: The agent to start with.
        input: A string, or a list of input items.
        per_trace: Gives further `options` for one trace, such as its own `context` or `session`.
        **options: Arguments of `Runner.run`.

    Raises:
        ValueError: The runs would share a session, a stored conversation or a seed.
    """
    refuse_shared(options, "session", "conversation_id")

    async def sample(
        trace: TraceRequest, extras: Mapping[str, Any]
    ) -> AsyncGenerator[Chunk | Ending]:
        watcher = Watcher(extras)
        own = {**options, **(per_trace(trace) if per_trace else {})}
        own["run_config"] = watcher.config(own.get("run_config") or RunConfig())
        run = Runner.run_streamed(watcher.agent(agent), input, **own)
        usage = run.context_wrapper.usage
        events = cast(AsyncGenerator[Any], run.stream_events())
        try:
            async for event in events:
                tokens = _chunk_of(getattr(event, "data", event), []).count()
                yield Chunk(tokens=tokens, prompt_tokens=usage.input_tokens or None)
        finally:
            if not run.is_complete:
                run.cancel()  # Closing its events alone would wait for the run to finish.
            await events.aclose()
            if run.run_loop_task:
                await asyncio.wait([run.run_loop_task])
            await watcher.aclose()
        if run.interruptions:
            raise TraceError("the run stopped for approval")
        made = run.raw_responses[-1].usage.output_tokens
        limit = run.last_agent.model_settings.resolve(overrides).max_tokens
        yield Ending(
            payload=run,
            text=output_text(run.final_output),
            reasons=[watcher.reason() or responses_reason("completed", made, limit)],
            counts=_counts_of(usage),
        )

    overrides = getattr(options.get("run_config"), "model_settings", None)
    settings = vars(agent.model_settings.resolve(overrides))
    name, keys = _name_of(agent.model), keys_of(agent.model)
    return whole_runs(
        Request(sample=sample, model=name, settings=settings, prompt=input, secrets=keys)
    )


@dataclass
class _Call:
    """A model, the arguments of one call to it, and each complete trace's events."""

    model: Model
    system_instructions: str | None
    input: str | list[Any]
    model_settings: ModelSettings
    tools: list[agents.Tool]
    output_schema: agents.AgentOutputSchemaBase | None
    handoffs: list[Any] = field(default_factory=list)
    tracing: ModelTracing = ModelTracing.DISABLED
    previous_response_id: str | None = None
    conversation_id: str | None = None
    prompt: Any = None
    events: dict[int, list[Any]] = field(default_factory=dict, init=False)

    def request(self) -> Request:
        effects = [
            tool.name
            for tool in self.tools
            if not isinstance(tool, _HARMLESS) and not getattr(tool, "executor", None)
        ]
        effects += [name for name in ("conversation_id", "prompt") if getattr(self, name)]
        tools, output = list(map(_definition, (*self.tools, *self.handoffs))), self.output_schema
        return Request(
            sample=self._sample,
            model=_name_of(self.model),
            settings=vars(self.model_settings),
            prompt=[self.system_instructions, self.input],
            effects=effects,
            secrets=keys_of(self.model),
            tools=tools,
            structured=output is not None and not output.is_plain_text() and output.json_schema(),
            always=bool(tools) and self.model_settings.tool_choice not in (None, "auto", "none"),
        )

    async def _sample(
        self, trace: TraceRequest, extras: Mapping[str, Any]
    ) -> AsyncGenerator[Chunk | Ending]:
        watcher = Watcher(extras)
        stream = watcher.model(self.model).stream_response(
            self.system_instructions,
            self.input,
            self.model_settings.resolve(ModelSettings(top_logprobs=trace.top_logprobs or None)),
            self.tools,
            self.output_schema,
            self.handoffs,
            self.tracing,
            previous_response_id=self.previous_response_id,
            conversation_id=self.conversation_id,
            prompt=self.prompt,
        )
        events = []
        async with aclosing(watcher), aclosing(stream):
            async for event in stream:
                events.append(event)
                yield _chunk_of(event, watcher.entries(event))
                if event.type == "response.incomplete":
                    break  # The SDK would raise next, and a truncated trace is not a failed one.
        if not events or events[-1].type not in ("response.completed", "response.incomplete"):
            raise TraceError("the stream ended with no response")
        self.events[trace.index] = events
        response: Response = events[-1].response
        response.output = response.output or [
            event.item for event in events if event.type == "response.output_item.done"
        ]
        counts, details = _counts_of(response.usage), response.incomplete_details
        status = responses_reason(response.status, counts.output, self.model_settings.max_tokens)
        yield Ending(
            payload=response,
            calls=[call for item in response.output if (call := _tool_call(item))],
            reasons=[details and details.reason, watcher.reason() or status],
            counts=counts,
        )


def _counts_of(usage: Any) -> Counts:
    """What the server counted, from a response's usage or a run's."""
    if usage is None:
        return Counts()
    cache = usage.input_tokens_details
    read, written = (getattr(cache, name, 0) for name in ("cached_tokens", "cache_write_tokens"))
    return Counts(usage.input_tokens, usage.output_tokens, read or 0, written or 0)


def _definition(tool: Any) -> dict[str, Any]:
    if isinstance(tool, agents.Handoff):
        return {"name": tool.tool_name, "parameters": tool.input_json_schema}
    return {
        "name": getattr(tool, "qualified_name", tool.name),
        "description": getattr(tool, "description", ""),
        "parameters": getattr(tool, "params_json_schema", None),
    }


def _chunk_of(event: Any, entries: Sequence[Any]) -> Chunk:
    if event.type == "response.output_text.delta":
        return scored(entries, event.delta)
    if not event.type.endswith(".delta"):
        return Chunk()
    if "reasoning" in event.type:
        return scored(entries, reasoning=event.delta)
    return scored(entries, arguments=str(getattr(event, "delta", "")))


def _tool_call(item: Any) -> tuple[str, Any] | None:
    if item.type == "function_call":
        return ".".join(filter(None, (item.namespace, item.name))), item.arguments
    if item.type in _LOCAL_CALLS:
        return item.type, item.model_dump(mode="json", exclude={"id", "call_id", "status"})
    return None


def _name_of(model: Any) -> str | None:
    name = getattr(model, "model", model)
    return name if isinstance(name, str) else None


def _usage(result: Result) -> ResponseUsage:
    total = Usage()
    for trace in result.traces:
        if usage := trace.payload and trace.payload.usage:
            total.add(
                Usage(
                    input_tokens_details=usage.input_tokens_details,
                    output_tokens_details=usage.output_tokens_details,
                )
            )
    return ResponseUsage(
        input_tokens=result.prompt_tokens,
        output_tokens=result.tokens,
        total_tokens=result.prompt_tokens + result.tokens,
        input_tokens_details=total.input_tokens_details,
        output_tokens_details=total.output_tokens_details,
    )
