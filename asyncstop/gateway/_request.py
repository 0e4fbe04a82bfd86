"""Reading a chat request. Each field is acted on, sent upstream, listed as ignored, or refused."""

from collections.abc import Set
from typing import Annotated, Any, Self

import msgspec
from msgspec import Meta
from msgspec.structs import asdict, replace

from asyncstop._wire.api import Json
from asyncstop._wire.serving import invalid, unsupported, validate
from asyncstop.strategies import TurnRules

_Count = Annotated[int, Meta(ge=1, le=2**31)]
_Share = Annotated[float, Meta(ge=0, le=1)]
_Word = Annotated[str, Meta(pattern=r"^\w{1,64}\Z")]

_UNSUPPORTED = {
    "functions": "use tools",
    "function_call": "use tool_choice",
    "audio": "replies are text",
    "logprobs": "replies carry none",
    "top_logprobs": "replies carry none",
}
"""Fields that ask for output which the gateway cannot return, each with advice."""

_DEFAULTS: dict[str, list[Any]] = {
    "max_tokens": [-1],
    "frequency_penalty": [0],
    "presence_penalty": [0],
    "repetition_penalty": [1],
    "response_format": [{"type": "text"}],
    "logprobs": [False],
    "top_logprobs": [0],
    "modalities": [["text"]],
    "service_tier": ["auto", "default", "standard_only"],
    "store": [False],
    "truncation": ["disabled"],
}
"""Values that change nothing. Some clients always send them, and some servers would refuse them."""

_IGNORED = {
    *("store", "metadata", "client_metadata", "include", "truncation", "max_tool_calls"),
    *("reasoning.summary", "reasoning.context", "tools.web_search"),
}
"""Fields about a provider's storage, summaries and own tools, none of which the gateway has."""

_HINTS = {
    *("cache_control", "prompt_cache_breakpoint", "prompt_cache_key", "prompt_cache_options"),
    *("prompt_cache_retention", "reasoning_content", "reasoning_effort", "thinking", "verbosity"),
    *("prediction", "safety_identifier", "user"),
}
"""Fields that a request can do without, and that clients often send unasked.

They are on the request, its tools, its messages, or a message's parts and calls.
"""

_NESTED = ("content", "tool_calls")


class _Settings(msgspec.Struct, omit_defaults=True):
    """What goes upstream beside the messages.

    It is a fixed list, because some servers take fields that choose another model, address, chat
    template or token limit.
    """

    temperature: Annotated[float, Meta(ge=0, le=100)] | None = None
    top_p: _Share | None = None
    top_k: int | None = None
    min_p: _Share | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    repetition_penalty: float | None = None
    repeat_penalty: float | None = None
    logit_bias: dict[str, int | float] = {}
    max_tokens: _Count | None = None
    max_completion_tokens: _Count | None = None
    stop: list[str] | str = []
    stop_token_ids: list[int] = []
    response_format: Json = {}
    tools: list[Json] = []
    tool_choice: _Word | Json | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: _Word | None = None
    verbosity: _Word | None = None
    # Switches such as enable_thinking. Free text here has let clients replace a server's template.
    chat_template_kwargs: dict[_Word, bool | int | _Word] = {}
    enable_thinking: bool | None = None
    thinking: dict[_Word, int | _Word | Json] = {}
    reasoning: dict[_Word, bool | int | _Word] = {}
    prediction: Json = {}
    user: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    prompt_cache_retention: str | None = None
    prompt_cache_options: Json = {}
    cache_control: Json = {}
    cache_salt: str | None = None


class _Function(msgspec.Struct):
    name: str
    parameters: Json | None = None


class _HasFunction(msgspec.Struct):
    function: _Function


class _Message(msgspec.Struct):
    role: str
    content: str | list[Json] | None = None
    tool_calls: list[_HasFunction] | None = None


class _Shapes(msgspec.Struct):
    """What the gateway relies on inside the messages and tools, which go upstream as they are."""

    messages: list[_Message]
    tools: list[_HasFunction] = []


class _Policy(TurnRules, frozen=True, kw_only=True):
    progress: bool | None = None


class _StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


class _Own(msgspec.Struct):
    """What the gateway acts on itself."""

    messages: Annotated[list[Json], Meta(min_length=1)]
    model: str = ""
    stream: bool = False
    stream_options: _StreamOptions | None = None
    n: _Count = 1
    seed: Annotated[int, Meta(ge=-(2**63))] | None = None
    asyncstop: _Policy | bool = True


_KNOWN = {*_Settings.__struct_fields__, *_Own.__struct_fields__, *_IGNORED}


class Chat(_Own, kw_only=True):
    """A valid request.

    Attributes:
        settings: For the model.
        ignored: The names of its fields that have no effect here.
        unknown: Its other fields, which go upstream only if the operator allows them.
    """

    settings: Json
    ignored: list[str]
    unknown: Json

    @property
    def rules(self) -> _Policy:
        """What it changes in the operator's policy, and whether it wants progress events."""
        return self.asyncstop if isinstance(self.asyncstop, _Policy) else _Policy()

    def hints(self) -> set[str]:
        """The names of its fields that may be left out if the upstream refuses them."""
        outer = [self.settings, *self.messages, *self.settings.get("tools", ())]
        inner = [
            item for each in self.messages for name in _NESTED for item in _objects(each.get(name))
        ]
        return {name for each in outer + inner for name in _HINTS & each.keys()}

    def without(self, hints: Set[str]) -> Self:
        """This request without these hints, which it then lists as ignored."""

        def strip(each: Json, nested: tuple[str, ...] = ()) -> Json:
            kept = {name: value for name, value in each.items() if name not in hints}
            lists = {name: _objects(kept.get(name)) for name in nested}
            return kept | {name: list(map(strip, items)) for name, items in lists.items() if items}

        messages = [strip(message, _NESTED) for message in self.messages]
        settings, ignored = strip(self.settings, ("tools",)), self.ignored + sorted(hints)
        return replace(self, messages=messages, settings=settings, ignored=ignored)


def read_chat(body: Json) -> Chat:
    """A request in the chat format, once it is known to be valid, or raise `ApiError`."""
    fields = {
        name: value
        for name, value in body.items()
        if value not in (None, [], {}) and value not in _DEFAULTS.get(name, ())
    }
    for name in _UNSUPPORTED.keys() & fields.keys():
        raise unsupported(name, _UNSUPPORTED[name])
    if "tools" not in fields:
        fields.pop("parallel_tool_calls", None)
        if fields.pop("tool_choice", "none") not in ("none", "auto"):
            raise invalid("tool_choice requires a call, but there are no tools.", "tool_choice")
    fields["messages"] = body.get("messages")
    own, given = validate(fields, _Own), validate(fields, _Settings)
    for tool in given.tools:
        if tool.get("type") != "function":
            raise unsupported(f"A tool of type {tool.get('type')!r}", "use functions", "tools")
    validate(fields, _Shapes)
    return Chat(
        **asdict(own),
        settings=msgspec.to_builtins(given),
        ignored=[name for name in fields if name in _IGNORED],
        unknown={name: value for name, value in fields.items() if name not in _KNOWN},
    )


def _objects(value: Any) -> list[Json]:
    return value if isinstance(value, list) else []
