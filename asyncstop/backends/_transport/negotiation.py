"""Amending and resending a trace's request until the server accepts it."""

import logging
import re
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Any

import anyio

from asyncstop._wire.api import Json, token_limit
from asyncstop._wire.chat_client import CHAT
from asyncstop._wire.decoder import WireDecoder, token_texts
from asyncstop._wire.messages_client import MESSAGES
from asyncstop._wire.optional import RUNNING_USAGE, names_field
from asyncstop._wire.responses_client import RESPONSES
from asyncstop.backends._transport.requests import HttpCall, Template
from asyncstop.backends._transport.server import LITELLM, OLLAMA, TRANSFORMERS, UNKNOWN, Server
from asyncstop.errors import AsyncstopError, LogprobsError, SetupError
from asyncstop.sources import Chunk, SourceInfo, TraceRequest

log = logging.getLogger("asyncstop.backends")

AFFINITY_HEADERS = ("x-session-id", "x-session-affinity")
"""What vllm-router's consistent hash and Fireworks read, to keep a run on one prefix cache."""

_LIMIT_FIELDS = ("max_tokens", "max_completion_tokens")
_ABOUT_THE_LIMIT = re.compile(r"max_(completion_)?tokens|(output|completion) tokens")
_LOWEST_LIMIT = 256
_LOW_PRIORITY_WAIT = 2.0  # Seconds.
_UNSUPPORTED = re.compile("support|deprecated|not (?:permitted|allowed)|unknown", re.IGNORECASE)
# OpenAI's reasoning models and Claude, on any host.
_MAY_REFUSE_TEMPERATURE = re.compile(r"\b(?:o\d|gpt-(?:[5-9]|\d\d+(?!-turbo)\b)|claude)", re.I)

Send = Callable[[HttpCall, WireDecoder[Any]], AsyncGenerator[Chunk]]


class Negotiation:
    """Makes each attempt at one `TraceRequest`, and records what it reveals in the `Server`."""

    def __init__(
        self, server: Server, template: Template, info: SourceInfo, request: TraceRequest
    ) -> None:
        self._server, self._template, self._info, self._request = server, template, info, request
        self._api = api = template.api
        self._profile = server.profile(api)
        self._required = template.settings | {"stream": True}
        if request.top_logprobs:
            self._required |= api.ask_logprobs(template.settings, request.top_logprobs)
        self._offer = server.optional.offer([*self._required, *template.prompt.fields])
        self._n = min(request.n, self._profile.max_n)
        self._is_sample = request.run_order > 0 and not info.greedy
        self._limit_field: str | None = None
        self._capped_n = False
        self._limit_is_ours = api is MESSAGES and info.max_tokens is None
        if self._limit_is_ours and server.default_limit:
            self._required["max_tokens"] = server.default_limit
        self._sent: Json = {}
        self._patience = _LOW_PRIORITY_WAIT

    async def stream(self, send: Send) -> AsyncGenerator[Chunk]:
        """The chunks of the first attempt that the server accepts."""
        while True:
            call, decoder = self._attempt()
            first = None
            try:
                async with aclosing(send(call, decoder)) as stream:
                    if "priority" in self._sent and "priority" not in self._required:
                        # A queued request's priority cannot be raised, so one that the run comes to
                        # need could wait for ever behind other clients. Send it again instead.
                        with anyio.move_on_after(self._patience) as waiting:
                            first = await anext(stream, None)
                        self._patience *= 2
                        if waiting.cancelled_caught:
                            continue
                    else:
                        first = await anext(stream, None)
                    rest = decoder.close() if first is None else []
                    if await self._must_resend(call, decoder):
                        continue
                    self._accepted()
                    if first is not None:
                        yield first
                    async for chunk in stream:
                        yield chunk
                break
            except AsyncstopError as error:
                if first is not None:
                    raise
                await self._amend(error)
        for chunk in rest + decoder.close():
            yield chunk
        await self._ended(decoder)
        if decoder.events:
            yield Chunk(tokens=0, payload=token_texts(decoder.events))
        for chunk in decoder.end():
            yield chunk

    def _attempt(self) -> tuple[HttpCall, WireDecoder[Any]]:
        """The next request to send, and the decoder for its response."""
        template, run_id = self._template, self._request.run_id
        self._sent = self._settings()
        settings, prompt = dict(self._sent), template.prompt
        if "cache_control" not in self._required and settings.pop("cache_control", None):
            prompt = prompt.marked or prompt
        headers = dict.fromkeys(AFFINITY_HEADERS if run_id else (), run_id)
        decoder = self._api.decoder(
            tools=bool(prompt.fields.get("tools")), n=settings.get("n", 1), secrets=template.secrets
        )
        decoder.events = [] if self._request.token_texts else None
        headers |= template.headers
        return HttpCall(self._request, self._api.path, prompt, settings, headers), decoder

    async def _must_resend(self, call: HttpCall, decoder: WireDecoder[Any]) -> bool:
        """Whether to resend, because the response's start shows that this server needs more."""
        if decoder.first_event is None:
            return False
        server = self._server
        was_ollama = server.provider is OLLAMA
        server.recognise(self._api, call.response_headers, decoder.first_event)
        if server.provider is OLLAMA and not was_ollama and "top_k" in self._sent:
            log.warning("%s ignores top_k; set it in the model's Modelfile", server.name)
        if self._is_sample:
            await server.examine_sampling()
        if server.provider not in (OLLAMA, TRANSFORMERS) and not server.sampling:
            return False
        missing = self._settings().keys() - self._sent.keys()
        return bool(missing & {"max_tokens", "generation_config", *(server.sampling or ())})

    def _accepted(self) -> None:
        """Note that the server accepted the last attempt, so that later traces start from it."""
        self._offer.accepted()
        self._server.limit_field = self._limit_field or self._server.limit_field
        if "n" in self._server.optional.refused:
            self._server.lower_max_n(1)
        elif self._capped_n:
            self._server.saw_choices(self._n, self._request.n)

    async def _amend(self, error: AsyncstopError) -> None:
        """Change the next attempt to avoid `error`, or raise if nothing can be changed."""
        is_about_logprobs = "logprob" in str(error).lower().replace(" ", "")
        if error.status in (400, 403, 422) and is_about_logprobs and self._request.top_logprobs:
            raise LogprobsError(
                f"{error} A rule asked for top_logprobs={self._request.top_logprobs}. Drop prune "
                "(--prune), or lower k in DeepConf(k=...) to what `asyncstop probe` reports.",
                status=error.status,
            ) from None
        if self._rename_limit(error) or self._lower_default_limit(error):
            return
        if "n" in self._sent and (cap := await self._server.cap_on_n(error, self._n)):
            self._n, self._capped_n = cap, True
        elif not self._offer.withdraw(error):
            raise self._with_advice(error) from None

    async def _ended(self, decoder: WireDecoder[Any]) -> None:
        """Learn from a response that has been read to its end, before its last chunks are made."""
        server, api = self._server, self._api
        replies = decoder.replies.values()
        if replies and all(each.reason for each in replies):
            server.saw_choices(len(replies), self._sent.get("n", 1))
        if decoder.cache_read_tokens is not None:
            server.saw_prompt_cache(api)
        # Most Responses servers, and LiteLLM's Messages API, report a truncated reply as complete.
        if api is RESPONSES or (server.provider is LITELLM and not api.takes_n):
            decoder.limit = token_limit(self._sent) or decoder.limit
        await server.check_prompt(self._template.prompt, decoder.prompt_tokens)

    def _settings(self) -> Json:
        extras = self._offer.keep(self._extras())
        if extras.pop(RUNNING_USAGE, None) and "stream_options" in extras:
            extras["stream_options"] |= {RUNNING_USAGE: True}
        settings = extras | self._required
        name = self._limit_field or self._server.limit_field
        if name and self._api is CHAT and (limit := token_limit(settings)):
            settings = {k: v for k, v in settings.items() if k not in _LIMIT_FIELDS} | {name: limit}
        return settings

    def _extras(self) -> Json:
        """The optional fields that we add to the request."""
        server, api, info = self._server, self._api, self._info
        provider = server.provider
        extras = dict(self._template.defaults)
        if _MAY_REFUSE_TEMPERATURE.search(server.model):
            extras.pop("temperature", None)
        if api.takes_n:
            extras |= {provider.seed_field: self._request.seed} if provider.seed_field else {}
            extras |= {"stream_options": {"include_usage": True}} if provider.stream_options else {}
            may_be_vllm = provider is UNKNOWN and api in server.examined  # Or SGLang.
            if may_be_vllm and "stream_options" not in self._required:
                extras[RUNNING_USAGE] = True
            extras |= {"n": self._n} if self._n > 1 else {}
        if server.takes_priority and self._request.speculative and self._n == 1:
            extras["priority"] = 1  # vLLM serves lower numbers first, and the default is 0.
        if provider is TRANSFORMERS and not info.greedy:  # It is greedy at any temperature.
            extras["generation_config"] = '{"do_sample": true}'
        if self._is_sample:
            extras |= server.sampling or {}
        if (info.prompt_tokens or 0) >= (self._profile.caches_from or float("inf")):
            if server.wants_cache_key(api) and "prompt" not in self._template.prompt.fields:
                extras["prompt_cache_key"] = self._template.prompt.cache_key
            elif server.wants_marks(api) and not info.greedy:  # A write costs more than a miss.
                extras["cache_control"] = True
        return {name: value for name, value in extras.items() if name not in self._required}

    def _rename_limit(self, error: AsyncstopError) -> bool:
        """Swap ``max_tokens`` and ``max_completion_tokens``, if the server refused the one sent."""
        sent = [name for name in _LIMIT_FIELDS if name in self._sent]
        if not sent or self._limit_field or self._api is not CHAT:
            return False
        if error.status in (400, 422) and names_field(error, "max_completion_tokens"):
            self._limit_field = _LIMIT_FIELDS[1 - _LIMIT_FIELDS.index(sent[-1])]
        return self._limit_field is not None

    def _lower_default_limit(self, error: AsyncstopError) -> bool:
        """Lower the token limit that we chose for Anthropic's format, if the model refused it."""
        is_refused = error.status == 400 and _ABOUT_THE_LIMIT.search(str(error))
        if not (self._limit_is_ours and is_refused):
            return False
        limit = self._required["max_tokens"]
        numbers = map(int, re.findall(r"\d{3,9}", str(error).partition(":")[2]))
        stated = [number for number in numbers if _LOWEST_LIMIT <= number < limit]
        if stated and error.code is None:
            self._required["max_tokens"] = self._server.default_limit = max(stated)
        else:  # The limit is too high for this prompt only, so do not remember it.
            self._required["max_tokens"] = limit // 2
        return bool(self._required["max_tokens"] >= _LOWEST_LIMIT)

    def _with_advice(self, error: AsyncstopError) -> AsyncstopError:
        if error.status in (400, 422) and _UNSUPPORTED.search(str(error)):
            for name in ("temperature", "top_p", "top_k"):
                if name in self._required and names_field(error, name):
                    advice = f"Leave {name} out to use the model's default."
                    return SetupError(f"{error} {advice}", status=error.status)
        return error
