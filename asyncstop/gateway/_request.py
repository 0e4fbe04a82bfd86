"""Reading a chat request: what we act on, and the fields that may go upstream."""

from dataclasses import dataclass
from typing import Annotated

import msgspec
from msgspec import Meta

from asyncstop._wire.serving import Json, unsupported, validate
from asyncstop.strategies import TurnRules

_Count = Annotated[int, Meta(ge=1, le=2**31)]
_Share = Annotated[float, Meta(ge=0, le=1)]
_Word = Annotated[str, Meta(pattern=r"^\w{1,64}\Z")]

# Each asks for output that we could not return, so ignoring it would give a wrong reply.
_UNSUPPORTED = {
    "functions": "use tools",
    "function_call": "use tool_choice",
    "audio": "replies are text",
}


class _Settings(msgspec.Struct, omit_defaults=True):
    """All that goes upstream beside the messages. An empty list or object is left out."""

    temperature: Annotated[float, Meta(ge=0, le=100)] | None = None
    top_p: _Share | None = None
    top_k: int | None = None
    min_p: _Share | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[str, int | float] = {}
    max_tokens: _Count | None = None
    max_completion_tokens: _Count | None = None
    stop: list[str] | str = []
    response_format: Json = {}
    tools: list[Json] = []
    tool_choice: _Word | Json | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: _Word | None = None
    verbosity: _Word | None = None
    # Switches such as enable_thinking. Free text here has let clients replace a server's template.
    chat_template_kwargs: dict[_Word, bool | int | _Word] = {}
    thinking: dict[_Word, int | _Word] = {}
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


class _Tools(msgspec.Struct):
    tools: list[_HasFunction] = []


class _Message(msgspec.Struct):
    role: str
    content: str | list[Json] | None = None
    tool_calls: list[_HasFunction] | None = None


class _Policy(TurnRules, frozen=True, kw_only=True):
    progress: bool | None = None


class _StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


class _Own(msgspec.Struct):
    """What the gateway acts on itself."""

    messages: Annotated[list[_Message], Meta(min_length=1)]
    model: str = ""
    stream: bool = False
    stream_options: _StreamOptions | None = None
    n: _Count = 1
    seed: Annotated[int, Meta(ge=-(2**63))] | None = None
    asyncstop: _Policy | bool = True


_KNOWN = {*_Settings.__struct_fields__, *_Own.__struct_fields__}
# Values that change nothing. Some clients always send them, and some backends would refuse them.
_IDLE = {
    "max_tokens": -1,
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "repetition_penalty": 1,
    "response_format": {"type": "text"},
}


@dataclass(frozen=True, slots=True, kw_only=True)
class Chat:
    """A valid request.

    Attributes:
        settings: For the model.
        rules: What it changes in the operator's policy.
        opts_out: Whether it wants no vote.
        progress: Whether it wants to hear how the vote is going; None if it does not say.
        ignored: The first few of its fields that have no effect here.
    """

    model: str
    messages: list[Json]
    settings: Json
    rules: TurnRules
    opts_out: bool
    progress: bool | None
    n: int
    seed: int | None
    stream: bool
    ignored: list[str]


def read_chat(body: Json) -> Chat:
    """A request in the chat format, once it is known to be valid, or raise `ApiError`."""
    fields = {name: value for name, value in body.items() if value not in (None, _IDLE.get(name))}
    for name, advice in _UNSUPPORTED.items():
        if fields.get(name):
            raise unsupported(name, advice)
    own, given = validate(fields, _Own), validate(fields, _Settings)
    for tool in given.tools:
        if tool.get("type") != "function":
            raise unsupported(f"A tool of type {tool.get('type')!r}", "use functions", "tools")
    validate(fields, _Tools)
    policy = own.asyncstop if isinstance(own.asyncstop, _Policy) else _Policy()
    rules = {name: getattr(policy, name) for name in TurnRules.__struct_fields__}
    ignored = [name[:64] for name, value in fields.items() if value and name not in _KNOWN]
    return Chat(
        model=own.model,
        messages=fields["messages"],
        settings=msgspec.to_builtins(given),
        rules=TurnRules(**rules),
        opts_out=own.asyncstop is False,
        progress=policy.progress,
        n=own.n,
        seed=own.seed,
        stream=own.stream,
        ignored=ignored[:32],
    )
