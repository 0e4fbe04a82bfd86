"""Recovers the finish reason and logprobs that the OpenAI Agents SDK drops.

The SDK turns its chunks into events that have no finish reason, so a truncated reply would look
complete, and vote. Only a private method sees the chunks, so it is replaced on a copy of the
model. If that method is removed or changes, sampling stops with a `SetupError`.
"""

from collections.abc import AsyncGenerator, Mapping
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any

import agents
from agents import Agent, Model, ModelProvider, ModelSettings, RunConfig

from asyncstop._async import close
from asyncstop.errors import TraceError
from asyncstop.integrations._shared import changed_upstream, require_hooks

# By name, since importing the last two would need their packages.
_HOOKS = {
    "OpenAIChatCompletionsModel": "_fetch_response",
    "LitellmModel": "_fetch_response",
    "AnyLLMModel": "_fetch_chat_response",
}


def check_hooks(model: object) -> str | None:
    """The name of the method that opens `model`'s chat stream, if it is of a kind that has one."""
    for kind in type(model).__mro__:
        if hook := _HOOKS.get(kind.__name__):
            require_hooks(model, hook)
            return hook
    return None


class Watcher:
    """Watches the chat streams of one trace, and adds `extras` to their requests."""

    def __init__(self, extras: Mapping[str, Any]) -> None:
        self._extras = extras
        self._stream: Any = None
        self._reason: str | None = None
        self._entries: list[Any] = []
        self._agents: dict[int, tuple[Agent[Any], Agent[Any]]] = {}

    def model(self, model: Any) -> Any:
        """A watched copy of `model`, or `model` itself if it needs no watching."""
        if (hook := check_hooks(model)) is None:
            return model
        watched = copy(model)
        setattr(watched, hook, partial(self._open, model, getattr(model, hook)))
        if hook == "_fetch_response":  # The other kind may use the Responses API instead.
            watched.stream_response = partial(self._checked, model, watched.stream_response)
        return watched

    def agent(self, agent: Agent[Any]) -> Agent[Any]:
        """A copy of `agent` whose model is watched, as are those of the agents it hands off to."""
        if id(agent) not in self._agents:
            watched = agent.clone()
            self._agents[id(agent)] = agent, watched  # Before its handoffs, which may lead back.
            watched.model = self.model(agent.model)
            watched.handoffs = list(map(self._handoff, agent.handoffs))
        return self._agents[id(agent)][1]

    def config(self, config: RunConfig) -> RunConfig:
        """A copy of `config` whose model is watched, as are those that are looked up by name."""
        watched = copy(config)
        watched.model = self.model(config.model)
        watched.model_provider = _WatchedProvider(config.model_provider, self)
        return watched

    def entries(self, event: Any) -> list[Any]:
        """The logprobs that belong with `event`."""
        if not event.type.endswith(".delta"):
            return []
        entries, self._entries = self._entries or getattr(event, "logprobs", None) or [], []
        return [entry.model_dump(warnings=False) for entry in entries]

    def reason(self) -> str | None:
        """Why the last chat reply ended; None if there was none."""
        if self._stream is not None and not self._reason:
            raise TraceError("the stream ended with no finish reason")
        return self._reason

    async def aclose(self) -> None:
        """Close the stream now. A cancelled model leaves that to a background task."""
        await close(self._stream)

    def _handoff(self, handoff: Any) -> Any:
        if isinstance(handoff, Agent):
            return self.agent(handoff)

        async def invoke(*args: Any) -> Agent[Any]:
            return self.agent(await handoff.on_invoke_handoff(*args))

        return replace(handoff, on_invoke_handoff=invoke)

    async def _checked(self, model: Any, stream: Any, *args: Any, **kwargs: Any) -> Any:
        before, events = self._stream, stream(*args, **kwargs)
        try:
            async for event in events:
                if self._stream is before:
                    raise changed_upstream(model, "no longer streams through _fetch_response")
                yield event
        finally:
            await close(events)

    async def _open(self, model: Any, fetch: Any, *args: Any, **kwargs: Any) -> Any:
        def with_extras(argument: Any) -> Any:
            if not isinstance(argument, ModelSettings):
                return argument
            seeded = "seed" in self._extras and isinstance(model, agents.OpenAIChatCompletionsModel)
            counted = "stream_options" in self._extras and argument.include_usage is not False
            seed = {"seed": self._extras["seed"]} if seeded else None
            return argument.resolve(ModelSettings(extra_args=seed, include_usage=counted or None))

        opened = await fetch(
            *map(with_extras, args), **{k: with_extras(v) for k, v in kwargs.items()}
        )
        if not isinstance(opened, tuple):  # It was not asked to stream.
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


class _WatchedProvider(ModelProvider):
    def __init__(self, provider: ModelProvider, watcher: Watcher) -> None:
        self._provider, self._watcher = provider, watcher

    def get_model(self, model_name: str | None) -> Model:
        watched: Model = self._watcher.model(self._provider.get_model(model_name))
        return watched
