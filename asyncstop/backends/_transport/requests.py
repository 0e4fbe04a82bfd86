"""What the traces of one source have in common, and the HTTP request of one attempt."""

import difflib
import hashlib
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import msgspec

from asyncstop._wire.api import Api, Json, parts_of, token_limit
from asyncstop._wire.faults import header_secrets
from asyncstop._wire.schemas import response_format
from asyncstop.sources import (
    IfSupported,
    SingleTemperature,
    SourceInfo,
    TraceRequest,
    VoteTemperature,
    estimate_tokens,
    is_greedy,
)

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

# Headers and parameters that identify the caller or the request, and do not select a model.
_NOT_ROUTING = re.compile(
    r".*(?:authorization|api[-_]?key|subscription-key|(?:access|auth|security)[-_]token)"
    r"|key|token|sig|password|helicone-auth|accept.*|content-type|connection|user-agent"
    r"|(?:http-)?referer|x-title|traceparent|tracestate|baggage|idempotency-key"
    r"|x-(?:request-id|correlation-id|session-id|session-affinity|stainless-.*)"
    r"|openai-(?:organization|project)|anthropic-version",
    re.IGNORECASE,
)

_KEY_BYTES = 1024
"""How much of a prompt's start is hashed for its cache key. OpenAI routes by about as much."""

_MARKABLE = ("text", "image", "image_url", "document", "tool_result")


class Template:
    """A source's request in its API's format, before anything is added for a trace.

    Args:
        api: The format.
        fields: The model and the prompt, as fields of a chat-format request.
        given: The keyword arguments of `chat`.
        secrets: The backend's credentials.

    Attributes:
        body: The request in chat format, which is its identity in a cache.
        prompt: Its large fields.
        settings: The user's other fields.
        defaults: Settings that we chose, and so may leave out.
    """

    def __init__(self, api: Api, fields: Json, given: Json, secrets: Sequence[str]) -> None:
        self.api = api
        self.headers = {k.lower(): v for k, v in (given.pop("extra_headers", None) or {}).items()}
        self.secrets = [*secrets, *header_secrets(self.headers)]
        extra = given.pop("extra_body", None) or {}
        _check_names(name for name, value in given.items() if value is not None)
        given |= extra
        body = fields | _cleaned(given)
        try:  # Also a deep copy: the caller may go on to change its messages.
            self.body: Json = msgspec.json.decode(msgspec.json.encode(body))
        except TypeError as error:
            raise TypeError(f"Messages and settings must be JSON data: {error}") from None
        ours = {name for name in given if isinstance(given[name], IfSupported | SingleTemperature)}
        own = api.translate({name: self.body[name] for name in self.body if name not in ours})
        full = api.translate(self.body) if ours else {}
        self.defaults = {name: full[name] for name in full if name not in (*own, *_PROMPT_FIELDS)}
        self.prompt = SharedPrompt({name: own.pop(name) for name in _PROMPT_FIELDS if name in own})
        self.settings = own


class SharedPrompt:
    """The large fields of a request, which are encoded once for all its traces."""

    def __init__(self, fields: Json) -> None:
        self.fields = fields

    @cached_property
    def encoded(self) -> bytes:
        return msgspec.json.encode(self.fields)

    @cached_property
    def cache_key(self) -> str:
        """A `prompt_cache_key`. Prompts that start alike share it, and so reach one machine."""
        start = [self.fields[n] for n in ("instructions", "messages", "input") if n in self.fields]
        return hashlib.blake2b(msgspec.json.encode(start)[:_KEY_BYTES], digest_size=12).hexdigest()

    @cached_property
    def marked(self) -> "SharedPrompt | None":
        """This prompt with Anthropic's `cache_control`; None if the user has already set some.

        A mark after the system part serves other questions with the same system prompt, and one at
        the end serves the other traces of this question.
        """
        if "messages" not in self.fields or b'"cache_control":' in self.encoded:
            return None
        messages = list(self.fields["messages"])
        systems = [at for at, message in enumerate(messages) if message.get("role") == "system"]
        for at in {*systems[-1:], len(messages) - 1} if messages else ():
            messages[at] = messages[at] | {"content": _marked(messages[at].get("content"))}
        system = {"system": _marked(self.fields["system"])} if self.fields.get("system") else {}
        return SharedPrompt(self.fields | {"messages": messages} | system)

    @cached_property
    def words(self) -> int:
        """The number of words in its messages, which is a lower bound on its tokens."""
        contents = [message.get("content") for message in self.fields.get("messages", ())]
        parts = [part for each in contents if isinstance(each, list) for part in each]
        texts = contents + [part.get("text") for part in parts]
        return sum(len(text.split()) for text in texts if isinstance(text, str))


@dataclass(slots=True, eq=False)
class HttpCall:
    """The HTTP request of one attempt at `request`. The transport sets `response_headers`."""

    request: TraceRequest
    path: str
    prompt: SharedPrompt
    settings: Json
    headers: dict[str, str] = field(repr=False)
    response_headers: Mapping[str, str] = field(default_factory=dict, repr=False)

    def body(self) -> Json:
        return self.prompt.fields | self.settings

    def encoded(self) -> tuple[memoryview, bytes]:
        """The body's JSON in two parts. The first is shared with other traces, and not copied."""
        return memoryview(self.prompt.encoded)[:-1], b"," + msgspec.json.encode(self.settings)[1:]


def _check_names(names: Iterable[str]) -> None:
    """Raise ValueError for a setting that is misspelt, or is an option of something else."""
    for name in set(names).difference(_COMMON):
        for owner, options in _BELONGS_TO.items():
            if name in options.split():
                raise ValueError(f"{name} is an argument of {owner}, not a setting of a request")
        close = difflib.get_close_matches(name.lower(), _COMMON, 1, cutoff=0.88)
        if meant := _SAME_AS.get(name) or next(iter(close), None):
            raise ValueError(
                f"{name} is not a known setting: did you mean {meant}? To send it as it is, "
                "put it in extra_body"
            )


def _cleaned(settings: Mapping[str, Any]) -> Json:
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


def route_of(query: Iterable[tuple[str, Any]], headers: Mapping[str, Any]) -> dict[str, str]:
    """The parameters and headers that may select a deployment, for `SourceInfo.identity`.

    Only a hash of each value is kept, since any of them could be a secret.
    """
    values: dict[str, list[str]] = {}
    named = [("query", name, value) for name, value in query]
    named += [("header", name.lower(), value) for name, value in headers.items()]
    for kind, name, value in named:
        if isinstance(value, str | int | float) and not _NOT_ROUTING.fullmatch(name):
            values.setdefault(f"{kind} {name}", []).append(str(value))
    return {name: hashlib.sha256(repr(each).encode()).hexdigest() for name, each in values.items()}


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


def _marked(content: object) -> object:
    parts = parts_of(content)
    if not parts or parts[-1].get("type") not in _MARKABLE:
        return content
    return [*parts[:-1], parts[-1] | {"cache_control": {"type": "ephemeral"}}]
