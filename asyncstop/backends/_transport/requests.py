"""What the traces of one source have in common, and the HTTP request of one attempt."""

import difflib
import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import msgspec

from asyncstop._sampling import IfSupported, SingleTemperature, VoteTemperature
from asyncstop._wire.api import Api, Json, parts_of, token_limit
from asyncstop._wire.schemas import response_format
from asyncstop.sources import SourceInfo, estimate_tokens, is_greedy

_TEXT_FIELDS = ("messages", "prompt", "input", "instructions", "system")
_PROMPT_FIELDS = ("model", *_TEXT_FIELDS, "tools")

# Most servers ignore a field that they do not know, so these mistakes would go unnoticed.
_BELONGS_TO = {
    "Controller(...) or llm.vote(...)": "abstain concurrency deadline extract max_traces policy "
    "prune schedule token_budget vote",
    "the backend's constructor": "api api_key api_key_env base_url limits retries",
    "Limits(...)": "max_spend prices",
}
_SAME_AS = {
    "system_prompt": "system",
    "system_message": "system",
    "system_instruction": "system",
    "max_new_tokens": "max_tokens",
    "temp": "temperature",
}
_COMMON = (
    *("frequency_penalty", "logit_bias", "logprobs", "max_completion_tokens", "max_output_tokens"),
    *("max_tokens", "presence_penalty", "reasoning_effort", "response_format", "stop", "system"),
    *("temperature", "tool_choice", "tools", "top_k", "top_logprobs", "top_p"),
)


class SharedPrompt:
    """The large fields of a request, which are encoded once for all its traces."""

    def __init__(self, fields: Json) -> None:
        self.fields = fields

    @cached_property
    def encoded(self) -> bytes:
        return msgspec.json.encode(self.fields)

    @cached_property
    def cache_key(self) -> str:
        return _cache_key(self.fields)

    @cached_property
    def marked(self) -> "SharedPrompt | None":
        """This prompt with `cache_control` marks; None if the user has already set some."""
        if "messages" not in self.fields or b'"cache_control":' in self.encoded:
            return None
        return SharedPrompt(_with_cache_marks(self.fields))

    @cached_property
    def words(self) -> int:
        """The number of words in its messages, which is a lower bound on its tokens."""
        contents = [message.get("content") for message in self.fields.get("messages", ())]
        parts = [part for each in contents if isinstance(each, list) for part in each]
        texts = contents + [part.get("text") for part in parts]
        return sum(len(text.split()) for text in texts if isinstance(text, str))


@dataclass(frozen=True, slots=True, eq=False)
class Template:
    """A source's request in its API's format, before anything is added for a trace.

    Attributes:
        settings: The user's fields, other than those of `prompt`.
        defaults: Settings that we chose, and so may leave out.
    """

    api: Api
    prompt: SharedPrompt
    settings: Json
    defaults: Json
    headers: Mapping[str, str] = field(repr=False)
    secrets: Sequence[str] = field(repr=False)
    info: SourceInfo


@dataclass(slots=True, eq=False)
class HttpCall:
    """One HTTP request.

    Attributes:
        pause_above: With more streams open than this, its tokens may be read a little late.
        response_headers: Set by the transport, if it sees them.
    """

    path: str
    prompt: SharedPrompt
    settings: Json
    headers: dict[str, str] = field(repr=False)
    pause_above: float = math.inf
    response_headers: Mapping[str, str] = field(default_factory=dict, repr=False)

    def body(self) -> Json:
        return self.prompt.fields | self.settings

    def encoded(self) -> tuple[memoryview, bytes]:
        """The body's JSON in two parts. The first is shared with other traces, and not copied."""
        return memoryview(self.prompt.encoded)[:-1], b"," + msgspec.json.encode(self.settings)[1:]


def check_names(settings: Mapping[str, Any]) -> None:
    """Raise ValueError for a setting that is misspelt, or is an option of something else."""
    for name in settings.keys() - _COMMON:
        for owner, options in _BELONGS_TO.items():
            if name in options.split():
                raise ValueError(f"{name} is an argument of {owner}, not a setting of a request")
        close = difflib.get_close_matches(name.lower(), _COMMON, 1, cutoff=0.88)
        if meant := _SAME_AS.get(name) or next(iter(close), None):
            raise ValueError(
                f"{name} is not a known setting: did you mean {meant}? To send it as it is, "
                "put it in extra_body"
            )


def clean_settings(settings: Mapping[str, Any]) -> Json:
    """The user's settings, without those that are None or that we set for each trace."""
    if (seed := settings.get("seed", settings.get("random_seed"))) is not None:
        raise ValueError(f"seed={seed!r} would make every trace the same; use Controller(seed=...)")
    if (n := settings.get("n")) not in (None, 1):
        raise ValueError(
            f"n={n!r}: the vote asks for what it needs; use Controller(max_traces=...)"
        )
    kept = {
        name: value.value if isinstance(value, IfSupported) else value
        for name, value in settings.items()
        if name not in ("n", "stream")
        and value is not None
        and value is not VoteTemperature.DEFAULT
    }
    if not isinstance(kept.get("response_format", {}), Mapping | str):
        kept["response_format"] = response_format(kept["response_format"])
    return kept


def split_fields(api: Api, body: Json, given: Mapping[str, Any]) -> tuple[SharedPrompt, Json, Json]:
    """Split a chat-format body into the `prompt`, `settings` and `defaults` of a `Template`."""
    ours = {name for name in given if isinstance(given[name], IfSupported | SingleTemperature)}
    settings = api.translate({name: value for name, value in body.items() if name not in ours})
    full = api.translate(body) if ours else {}
    defaults = {name: full[name] for name in full if name not in (*settings, *_PROMPT_FIELDS)}
    prompt = SharedPrompt({name: settings.pop(name) for name in _PROMPT_FIELDS if name in settings})
    return prompt, settings, defaults


def describe_request(endpoint: str, body: Mapping[str, Any]) -> SourceInfo:
    """The `SourceInfo` of a request. Neither argument may contain a credential."""
    size = _size([body.get(name) for name in _TEXT_FIELDS])
    size += len(msgspec.json.encode(body["tools"])) if body.get("tools") else 0
    return SourceInfo(
        model=body.get("model"),
        greedy=is_greedy(body),
        prompt_tokens=estimate_tokens(size),
        identity={"endpoint": endpoint, "request": body},
        max_tokens=token_limit(body),
    )


def _size(value: Any) -> int:
    """The characters in a prompt. An inline image counts as a thousand tokens, not by its bytes."""
    if isinstance(value, str):
        return 4000 if value.startswith("data:") and ";base64," in value[:100] else len(value)
    if isinstance(value, Mapping):
        return 4000 if value.get("type") == "base64" else sum(map(_size, value.values()))
    return sum(map(_size, value)) if isinstance(value, list | tuple) else 0


_KEY_BYTES = 1024
"""How much of a prompt's start is hashed. OpenAI routes by about as much."""

_MARKABLE = ("text", "image", "image_url", "document", "tool_result")


def _cache_key(prompt: Json) -> str:
    """A `prompt_cache_key`, shared by prompts that start alike so that they reach one machine."""
    start = [prompt[name] for name in ("instructions", "messages", "input") if name in prompt]
    digest = hashlib.blake2b(msgspec.json.encode(start)[:_KEY_BYTES], digest_size=12)
    return digest.hexdigest()


def _with_cache_marks(prompt: Json) -> Json:
    """`prompt`, with Anthropic's `cache_control` after its system part and at its end.

    The first mark serves other questions with the same system prompt, and the second serves the
    other traces of this one.
    """
    messages = list(prompt["messages"])
    systems = [position for position, each in enumerate(messages) if each.get("role") == "system"]
    for position in {*systems[-1:], len(messages) - 1} if messages else ():
        messages[position] = messages[position] | {
            "content": _marked(messages[position].get("content"))
        }
    system = {"system": _marked(prompt["system"])} if prompt.get("system") else {}
    return prompt | {"messages": messages} | system


def _marked(content: object) -> object:
    parts = parts_of(content)
    if not parts or parts[-1].get("type") not in _MARKABLE:
        return content
    return [*parts[:-1], parts[-1] | {"cache_control": {"type": "ephemeral"}}]
