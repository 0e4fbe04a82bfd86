"""Building a trace's request, whatever carries it."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from functools import partial
from typing import Any

import msgspec

from asyncstop._wire.api import Api, Json, token_limit
from asyncstop._wire.chat.client import CHAT, COMPLETIONS
from asyncstop._wire.decoder import Decoder
from asyncstop._wire.faults import TransientError, header_secrets
from asyncstop._wire.optional import OptionalFields
from asyncstop._wire.responses.client import RESPONSES
from asyncstop.backends._flow.limits import Limits
from asyncstop.backends._flow.retry import check_options, govern
from asyncstop.errors import AsyncstopError, LogprobsError, SetupError
from asyncstop.sources import (
    Chunk,
    DescribedSource,
    Messages,
    SourceInfo,
    TraceRequest,
    as_messages,
    estimate_tokens,
)

AFFINITY_HEADERS = ("x-session-id", "x-session-affinity")
"""What vllm-router's consistent hash and Fireworks read, to keep a run on one prefix cache."""

USAGE_TIMEOUT = 1.0
"""The seconds to wait for usage once a reply has finished."""

EOF_TIMEOUT = 0.05
"""The seconds to wait after that for the end of the body, which makes a connection reusable."""


class Backend(ABC):
    """Builds requests, and leaves sending one and reading its bytes to a subclass.

    Attributes:
        model: The model's name.
        limits: The limits that all of this backend's traces share.
    """

    def __init__(self, endpoint: str, model: str, limits: Limits | None, retries: int) -> None:
        if not isinstance(model, str) or not model:
            raise ValueError(f"model must be a model's name, not {model!r}")
        check_options(limits, retries)
        self.model = model
        self.limits = limits or Limits()
        self._endpoint = endpoint
        self._retries = retries
        self._optional = OptionalFields(repr(self))
        self._has_answered = False

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._endpoint!r}, model={self.model!r})"

    def chat(self, messages: Messages, **settings: Any) -> DescribedSource:
        """A source of chat completions, with one request and one seed for each trace.

        Args:
            messages: A user's message, or a conversation.
            **settings: Fields of the request, such as `temperature`, `max_tokens` or `tools`; any
                that is None is left out. `extra_body` adds fields and `extra_headers` headers.

        Raises:
            ValueError: `seed` or `n` is set; those are the controller's to choose.
            TypeError: A setting is not JSON data.
        """
        return self._source(CHAT, {"messages": as_messages(messages)}, settings)

    @abstractmethod
    def _stream(
        self, path: str, body: dict[str, Any], headers: dict[str, str], decoder: Decoder[Any]
    ) -> AsyncGenerator[Chunk]:
        """Send one request, feed its reply to `decoder` and yield what comes out."""

    @abstractmethod
    def _secrets(self) -> Sequence[str]:
        """The credentials that must never be quoted."""

    def _unreachable(self, reason: str) -> AsyncstopError:
        """A server that has never answered is a wrong address; one that has may be restarting."""
        message = f"Cannot reach {self._endpoint}: {reason.rstrip('.')}."
        if self._has_answered:
            return TransientError(message)
        return SetupError(f"{message} Check the base URL, and that the server is running.")

    def _source(self, api: Api, fields: Json, settings: Json) -> DescribedSource:
        headers = {k.lower(): v for k, v in (settings.pop("extra_headers", None) or {}).items()}
        extra = settings.pop("extra_body", None) or {}
        body = {"model": self.model} | fields | clean_settings(settings | extra)
        try:  # Also a deep copy: the caller may go on to change its messages.
            body = msgspec.json.decode(msgspec.json.encode(body))
        except TypeError as error:
            raise TypeError(f"Messages and settings must be JSON data: {error}") from None
        info = describe_request(f"{self._endpoint}/{api.path}", body)
        source = DescribedSource(partial(self._trace, api, api.translate(body), headers), info)
        return govern(source, self.limits, self._retries)

    async def _trace(
        self, api: Api, body: Json, headers: dict[str, str], request: TraceRequest
    ) -> AsyncGenerator[Chunk]:
        """One trace, sent again without any optional field of ours that the server rejects."""
        secrets = [*self._secrets(), *header_secrets(headers)]
        if request.run_id:
            headers = dict.fromkeys(AFFINITY_HEADERS, request.run_id) | headers
        required = body | {"stream": True}
        if request.top_logprobs:
            required |= api.ask_logprobs(body, request.top_logprobs)
        ours = {"seed": request.seed, "stream_options": {"include_usage": True}}
        offer = self._optional.offer(ours.keys() - body if api.takes_n else (), required)
        limit = token_limit(body) if api is RESPONSES else None
        while True:
            optional = {name: ours[name] for name in ours if name in offer.names}
            decoder = api.decoder(tools=bool(body.get("tools")), limit=limit, secrets=secrets)
            try:
                async with aclosing(
                    self._stream(api.path, required | optional, headers, decoder)
                ) as stream:
                    async for chunk in stream:
                        offer.accepted()
                        yield chunk
                return
            except SetupError as error:
                if request.top_logprobs and "logprob" in str(error).lower().replace(" ", ""):
                    raise LogprobsError(
                        f"{error} A rule asked for top_logprobs={request.top_logprobs}. Lower k "
                        "in DeepConf(k=...) to what `asyncstop probe` reports, or do not prune.",
                        status=error.status,
                    ) from None
                if not offer.withdraw(error):
                    raise


class OpenAIBackend(Backend):
    """A backend that also has OpenAI's two other APIs."""

    def complete(self, prompt: str, *, max_tokens: int, **settings: Any) -> DescribedSource:
        """Like `chat`, for legacy completions, where servers would otherwise stop at 16 tokens."""
        return self._source(COMPLETIONS, {"prompt": prompt, "max_tokens": max_tokens}, settings)

    def responses(self, input: Messages, **settings: Any) -> DescribedSource:
        """Like `chat`, for the Responses API, which takes no seed."""
        if settings.get("conversation") or settings.get("background"):
            raise ValueError("Traces cannot share a stored conversation, or run in the background")
        return self._source(RESPONSES, {"input": as_messages(input)}, settings)


def clean_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The user's settings, less those that are None or that we set for each trace."""
    if (seed := settings.get("seed")) is not None:
        raise ValueError(f"seed={seed!r} would make every trace the same; use Controller(seed=...)")
    if settings.get("api_key") is not None:
        raise ValueError("api_key is an argument of the backend, not a setting of a request")
    if (n := settings.get("n")) not in (None, 1):
        raise ValueError(f"n={n!r}: each trace is its own request; use Controller(max_traces=...)")
    return {k: v for k, v in settings.items() if v is not None and k not in ("n", "stream")}


def describe_request(endpoint: str, body: Mapping[str, Any]) -> SourceInfo:
    """What is known about the traces of a request, which must hold no credential."""
    prompt = [body.get(name) for name in ("messages", "prompt", "input", "instructions", "system")]
    size = _size(prompt) + (len(msgspec.json.encode(body["tools"])) if body.get("tools") else 0)
    return SourceInfo(
        model=body.get("model"),
        greedy=body.get("temperature") == 0 or body.get("top_k") == 1 or body.get("top_p") == 0,
        prompt_tokens=estimate_tokens(size),
        identity={"endpoint": endpoint, "request": body},
    )


def _size(value: Any) -> int:
    """The characters in a prompt. An inline image counts as a thousand tokens, not by its bytes."""
    if isinstance(value, str):
        return 4000 if value.startswith("data:") and ";base64," in value[:100] else len(value)
    if isinstance(value, Mapping):
        return 4000 if value.get("type") == "base64" else sum(map(_size, value.values()))
    return sum(map(_size, value)) if isinstance(value, list | tuple) else 0
