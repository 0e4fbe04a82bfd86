"""The base class of network backends, which turns requests into sources."""

from abc import abstractmethod
from collections.abc import AsyncGenerator, Mapping, Sequence
from dataclasses import replace
from typing import Any
from urllib.parse import urlsplit

from asyncstop._typed import VotingMethods
from asyncstop._wire.api import Api, Json
from asyncstop._wire.chat_client import CHAT, COMPLETIONS
from asyncstop._wire.decoder import WireDecoder
from asyncstop._wire.responses_client import RESPONSES
from asyncstop.backends._flow.limits import Limits
from asyncstop.backends._flow.retry import check_options, govern
from asyncstop.backends._transport.negotiation import Negotiation
from asyncstop.backends._transport.requests import HttpCall, Template, describe_request, route_of
from asyncstop.backends._transport.server import Server, provider_at
from asyncstop.errors import AsyncstopError, TransientError, Unreachable
from asyncstop.sources import Chunk, DescribedSource, Messages, Profile, TraceRequest, as_messages

USAGE_TIMEOUT = 1.0
"""The seconds to wait for usage once a reply has finished."""

EOF_TIMEOUT = 0.05
"""The seconds to wait after that for the end of the body, which makes a connection reusable."""


class Backend(VotingMethods):
    """Builds requests, and leaves sending one and reading its bytes to a subclass.

    Attributes:
        model: The model's name.
        limits: The limits that all of this backend's traces share.
    """

    _chat_api: Api = CHAT
    _route: Mapping[str, str] = {}
    """Headers and parameters that select the deployment for every request. See `route_of`."""
    _secrets: Sequence[str] = ()
    """The credentials that must never be quoted."""

    def __init__(self, endpoint: str, model: str, limits: Limits | None, retries: int) -> None:
        if not isinstance(model, str) or not model:
            raise ValueError(f"model must be a model's name, not {model!r}")
        check_options(limits, retries)
        self.model = model
        self.limits = limits or Limits()
        self._endpoint = endpoint
        self._retries = retries
        self._has_answered = False
        provider = provider_at(urlsplit(endpoint).hostname or "")
        self._server = Server(repr(self), provider, model, self._get)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._endpoint!r}, model={self.model!r})"

    def chat(self, messages: Messages, **settings: Any) -> DescribedSource:
        """A source of replies to a conversation, with a seed for each trace.

        Args:
            messages: A user's message, or a conversation in OpenAI's chat format.
            **settings: Fields of the request, such as `temperature`, `max_tokens` or `tools`; any
                that is None is left out. `response_format` may be a pydantic model, or any other
                type that `JSON` takes. `system` is a system prompt to put before the messages.
                `max_tokens` is renamed if the server wants `max_completion_tokens`. `extra_body`
                adds fields and `extra_headers` headers.

        Raises:
            ValueError: A setting is misspelt, or is not a setting of a request. That includes
                `seed` and `n`, which the controller chooses.
            TypeError: A setting is not JSON data.
        """
        return self._converse(self._chat_api, messages, settings)

    @abstractmethod
    def _stream(self, call: HttpCall, decoder: WireDecoder[Any]) -> AsyncGenerator[Chunk]:
        """Send one request, feed its response to `decoder` and yield what comes out."""

    def _profiles(self) -> list[Profile]:
        return list(self._server.profiles.values())

    async def _get(self, path: str) -> bytes:
        """Fetch a path from the server's root, such as ``/metrics``; empty if that fails."""
        return b""

    def _unreachable(self, reason: str) -> AsyncstopError:
        """The error for a failed connection. It is transient if the server has ever answered."""
        message = f"Cannot reach {self._endpoint}: {reason.rstrip('.')}."
        if self._has_answered:
            return TransientError(message)
        return Unreachable(f"{message} Check the base URL, and that the server is running.")

    def _converse(self, api: Api, messages: Messages, settings: Json) -> DescribedSource:
        system = settings.pop("system", None)
        if system is None and api is not RESPONSES:  # That API's name for the system prompt.
            system = settings.pop("instructions", None)
        return self._source(api, as_messages(messages, system), settings)

    def _source(self, api: Api, prompt: Any, settings: Json) -> DescribedSource:
        fields = {"model": self.model} | api.prompt_fields(prompt)
        template = Template(api, fields, settings, self._secrets)
        info = describe_request(f"{self._endpoint}/{api.path}", template.body)
        route = {**self._route, **route_of((), template.headers)}
        identity = {**(info.identity or {}), **({"route": route} if route else {})}
        info = replace(info, identity=identity, profile=self._server.profile(api))

        def trace(request: TraceRequest) -> AsyncGenerator[Chunk]:
            return Negotiation(self._server, template, info, request).stream(self._stream)

        source = DescribedSource(trace, info)
        return govern(source, self.limits, self._retries, self._server.read_queue)


class OpenAIBackend(Backend):
    """A backend that also has OpenAI's two other APIs."""

    def complete(self, prompt: str, *, max_tokens: int, **settings: Any) -> DescribedSource:
        """Like `chat`, for legacy completions, where servers would otherwise stop at 16 tokens."""
        if settings.get("system") is not None:
            raise ValueError("a completion has no system prompt: put the text in prompt")
        return self._source(COMPLETIONS, prompt, {"max_tokens": max_tokens, **settings})

    def responses(self, input: Messages, **settings: Any) -> DescribedSource:
        """Like `chat`, for the Responses API, which takes no seed.

        Messages, tools and settings may be in the chat format or in this API's own.
        """
        return self._converse(RESPONSES, input, settings)
