"""Sampling a model of the OpenAI Agents SDK."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from copy import copy
from dataclasses import dataclass, field
from typing import Any

import agents
from agents import Model, ModelSettings, ModelTracing
from openai.types.responses import Response

from asyncstop.backends.closing import close
from asyncstop.errors import TraceError
from asyncstop.integrations._shared import (
    Ending,
    Request,
    scored,
)
from asyncstop.sources import Chunk, TraceRequest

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


@dataclass
class Call:
    """A model, the arguments of one call to it, and each whole trace's events."""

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
        tools = bool(self.tools or self.handoffs)
        return Request(
            sample=self._sample,
            model=name_of(self.model),
            settings=vars(self.model_settings),
            prompt=[self.system_instructions, self.input],
            effects=effects,
            tools=tools,
            structured=bool(self.output_schema and not self.output_schema.is_plain_text()),
            always=tools and self.model_settings.tool_choice not in (None, "auto", "none"),
        )

    async def _sample(self, trace: TraceRequest, extras: bool) -> AsyncGenerator[Chunk | Ending]:
        tap = Tap(self.model, trace, extras)
        stream = tap.model.stream_response(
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
        async with aclosing(tap), aclosing(stream):
            async for event in stream:
                events.append(event)
                yield chunk_of(event, tap.entries(event))
                if event.type == "response.incomplete":
                    break  # The SDK would raise next, and a truncated trace is not a failed one.
        if not events or events[-1].type not in ("response.completed", "response.incomplete"):
            raise TraceError("the stream ended with no response")
        self.events[trace.index] = events
        response: Response = events[-1].response
        response.output = response.output or [
            event.item for event in events if event.type == "response.output_item.done"
        ]
        usage, details = response.usage, response.incomplete_details
        yield Ending(
            payload=response,
            calls=[call for item in response.output if (call := _call(item))],
            reasons=[tap.reason(), details and details.reason, response.status],
            usage=(usage.input_tokens, usage.output_tokens) if usage else (0, 0),
        )


class Tap:
    """Seeds a Chat Completions model, and watches the chunks that it turns into events.

    The events have no finish reason, so a truncated reply would look whole, and vote.

    Attributes:
        model: A copy of the model to call, or the model itself if it is of another kind.
    """

    def __init__(self, model: Any, trace: TraceRequest, extras: bool) -> None:
        self.model = model
        self._stream: Any = None
        self._reason: str | None = None
        self._entries: list[Any] = []
        self._seed = trace.seed if isinstance(model, agents.OpenAIChatCompletionsModel) else None
        self._extras = extras
        if hasattr(model, "_fetch_response") and not isinstance(model, agents.OpenAIResponsesModel):
            self._fetch = model._fetch_response
            self.model = copy(model)
            self.model._fetch_response = self._open

    async def _open(self, system: Any, input: Any, settings: Any, *args: Any, **kwargs: Any) -> Any:
        if self._extras:
            seed = None if self._seed is None else {"seed": self._seed}
            ours = ModelSettings(extra_args=seed, include_usage=settings.include_usage is not False)
            settings = settings.resolve(ours)
        opened = await self._fetch(system, input, settings, *args, **kwargs)
        if not isinstance(opened, tuple):
            return opened
        response, self._stream = opened
        self._reason, self._chunks = None, self._watch()
        return response, self._chunks

    async def _watch(self) -> AsyncGenerator[Any]:
        try:
            async for chunk in self._stream:
                for choice in chunk.choices or ():
                    self._reason = self._reason or choice.finish_reason
                    self._entries += getattr(getattr(choice, "logprobs", None), "content", ()) or ()
                yield chunk
        finally:
            await close(self._stream)

    def entries(self, event: Any) -> list[Any]:
        """The logprobs that belong with `event`."""
        if not event.type.endswith(".delta"):
            return []
        entries, self._entries = self._entries or getattr(event, "logprobs", None) or [], []
        return [entry.model_dump(warnings=False) for entry in entries]

    def reason(self) -> str | None:
        """Why the last reply ended."""
        if self._stream is not None and not self._reason:
            raise TraceError("the stream ended with no finish reason")
        return self._reason

    async def aclose(self) -> None:
        """Close the stream now. A cancelled model leaves that to a background task."""
        await close(self._stream)


def chunk_of(event: Any, entries: Sequence[Any]) -> Chunk:
    if event.type == "response.output_text.delta":
        return scored(entries, event.delta)
    if not event.type.endswith(".delta"):
        return Chunk()
    if "reasoning" in event.type:
        return scored(entries, reasoning=event.delta)
    return scored(entries, arguments=str(getattr(event, "delta", "")))


def _call(item: Any) -> tuple[str, Any] | None:
    if item.type == "function_call":
        return ".".join(filter(None, (item.namespace, item.name))), item.arguments
    if item.type in _LOCAL_CALLS:
        return item.type, item.model_dump(mode="json", exclude={"id", "call_id", "status"})
    return None


def name_of(model: Any) -> str | None:
    name = getattr(model, "model", model)
    return name if isinstance(name, str) else None
