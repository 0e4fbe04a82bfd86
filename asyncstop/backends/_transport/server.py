"""What a server accepts: known for its provider, or learned from its responses."""

import re
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgspec

from asyncstop._wire.api import Api
from asyncstop._wire.chat_client import CHAT
from asyncstop._wire.messages_client import MESSAGES
from asyncstop._wire.optional import OptionalFields, names_field
from asyncstop.backends._flow.saturation import QueueReport
from asyncstop.backends._transport.requests import SharedPrompt
from asyncstop.errors import AsyncstopError, SetupError
from asyncstop.sources import Profile, is_greedy

CACHES_FROM = 1024
"""The shortest prompt, in tokens, that most providers cache."""

RUNNING = "vllm:num_requests_running|llamacpp:requests_processing|sglang:num_running_reqs"
_WAITING = "vllm:num_requests_waiting|llamacpp:requests_deferred|sglang:num_queue_reqs"
_NUMBER = re.compile(r"(?<![\w.-])\d{1,3}(?![\w-]|\.\d)")
_TOO_MANY = re.compile(r"greater than|too (?:large|many|high)|exceed|at most|maximum|range", re.I)
_SAMPLING = {"temperature": 0.7, "top_k": 40, "top_p": 0.95, "min_p": 0.05}
_LLAMA_BUILD = re.compile(r"b\d+-\w+")
_UUID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")


@dataclass(frozen=True, slots=True)
class Provider:
    """What is known about a kind of server. `UNKNOWN` stands for any unrecognised one.

    Attributes:
        max_n: The most choices that it gives in one request.
        caches_from: As in `Profile`.
        cache_key: Whether it takes a `prompt_cache_key`.
        seed_field: What it calls the seed; None if it takes none.
        limit_field: The one name that it takes for the token limit; None if either will do.
        stream_options: Whether it accepts ``stream_options``.
        bills_in_full: As in `Profile`.
    """

    name: str = ""
    max_n: int = 128
    caches_from: int | None = None
    cache_key: bool = False
    seed_field: str | None = "seed"
    limit_field: str | None = None
    stream_options: bool = True
    bills_in_full: bool = False


UNKNOWN = Provider()
# Each slot has its own cache, so warming one does nothing for the others.
LLAMA_SERVER = Provider("llama-server")
OLLAMA = Provider("Ollama", max_n=1, limit_field="max_tokens")
TRANSFORMERS = Provider("transformers serve", max_n=1)
LITELLM = Provider("LiteLLM")
OPENAI = Provider(
    "OpenAI", caches_from=CACHES_FROM, cache_key=True, limit_field="max_completion_tokens"
)
# Describes Anthropic's OpenAI-compatible API, which unlike its own has no prompt cache.
ANTHROPIC = Provider("Anthropic", max_n=1, seed_field=None)

_BY_DOMAIN = {
    "api.openai.com": OPENAI,
    "openai.azure.com": Provider("Azure", caches_from=CACHES_FROM),
    "api.anthropic.com": ANTHROPIC,
    "generativelanguage.googleapis.com": Provider(
        "Gemini", max_n=1, caches_from=2 * CACHES_FROM, seed_field=None, bills_in_full=True
    ),
    "api.mistral.ai": Provider(
        "Mistral",
        caches_from=CACHES_FROM,
        cache_key=True,
        seed_field="random_seed",
        limit_field="max_tokens",
        stream_options=False,
        bills_in_full=True,
    ),
    "api.groq.com": Provider("Groq", max_n=1, caches_from=CACHES_FROM, bills_in_full=True),
    "api.deepseek.com": Provider(
        "DeepSeek", max_n=1, caches_from=CACHES_FROM, limit_field="max_tokens"
    ),
}


def provider_at(host: str) -> Provider:
    """The provider that owns `host`, if we know it."""
    known = (each for domain, each in _BY_DOMAIN.items() if f".{host}".endswith(f".{domain}"))
    return next(known, UNKNOWN)


def _provider_of(headers: Mapping[str, str], event: Mapping[str, Any]) -> Provider:
    """The server program that sent a response with these headers and this first event."""
    fingerprint = event.get("system_fingerprint")
    if isinstance(event.get("response"), dict):
        event = event["response"]
    if fingerprint == "fp_ollama":
        return OLLAMA
    if "x-litellm-call-id" in headers:
        return LITELLM
    if headers.get("server") == "llama.cpp" or _LLAMA_BUILD.fullmatch(str(fingerprint)):
        return LLAMA_SERVER
    has_bare_id = fingerprint == "" and _UUID.fullmatch(str(event.get("id")))
    return TRANSFORMERS if has_bare_id or str(event.get("model")).endswith("@main") else UNKNOWN


class Server:
    """What a backend knows about its server. Every source of that backend shares it.

    Args:
        name: Its name in logs.
        get: Fetches a path from its root, and returns empty bytes on any failure.

    Attributes:
        sampling: Settings that override its greedy defaults for a vote; None until checked.
        default_limit: The token limit to send, if it has rejected our default as too high.
        takes_priority: Whether it accepts ``priority``, as its metrics show that it is vLLM.
        examined: The APIs on which a response has been checked for the name of its program.
    """

    def __init__(
        self, name: str, provider: Provider, model: str, get: Callable[[str], Awaitable[bytes]]
    ) -> None:
        self.name = name
        self.provider = provider
        self.model = model
        self.limit_field = provider.limit_field
        self.optional = OptionalFields(name)
        self.sampling: dict[str, float] | None = None
        self.default_limit: int | None = None
        self.takes_priority = False
        self._has_metrics: bool | None = None
        self._most_choices = 1
        self._get = get
        self.profiles: dict[Api, Profile] = {}
        self.examined: set[Api] = set()
        self._context: int | None = None

    def profile(self, api: Api) -> Profile:
        """The profile of one of its APIs, since not all of them have `n` or the cache."""
        if api not in self.profiles:
            self.profiles[api] = Profile(
                max_n=self.provider.max_n if api.takes_n else 1,
                caches_from=CACHES_FROM if self.wants_marks(api) else self.provider.caches_from,
                bills_in_full=self.provider.bills_in_full,
            )
        return self.profiles[api]

    def wants_marks(self, api: Api) -> bool:
        """Whether a prompt is cached only if it has Anthropic's `cache_control`."""
        if api is MESSAGES:
            return self.provider not in (LLAMA_SERVER, OLLAMA)
        return api is CHAT and "claude" in self.model.lower() and self.provider is not ANTHROPIC

    def recognise(self, api: Api, headers: Mapping[str, str], first_event: Any) -> None:
        """Identify the server program from the start of a response."""
        if self.provider is not UNKNOWN or api in self.examined:
            return
        self.examined.add(api)
        event = _object(first_event) if isinstance(first_event, bytes) else first_event or {}
        self.provider = provider = _provider_of(headers, event)
        self.limit_field = provider.limit_field or self.limit_field
        self.lower_max_n(provider.max_n)
        if provider in (LLAMA_SERVER, OLLAMA):
            for profile in self.profiles.values():
                profile.caches_from = None

    def saw_prompt_cache(self, api: Api) -> None:
        """Note that the server counts cached tokens, and assume a cache like OpenAI's."""
        if self.provider in (UNKNOWN, LITELLM) and not self.wants_marks(api):
            self.profile(api).caches_from = CACHES_FROM

    def wants_cache_key(self, api: Api) -> bool:
        """Whether a `prompt_cache_key` may steer requests to the machine that has the prompt."""
        learned = self.provider in (UNKNOWN, LITELLM)
        return (self.provider.cache_key or learned) and not self.wants_marks(api)

    def lower_max_n(self, most: int) -> None:
        for profile in self.profiles.values():
            profile.max_n = min(profile.max_n, most)

    def saw_choices(self, count: int, asked: int) -> None:
        """Lower `max_n` if a server sent fewer choices than asked, to the most it has sent."""
        self._most_choices = max(self._most_choices, count)
        if count < asked:
            self.lower_max_n(self._most_choices)

    async def cap_on_n(self, error: AsyncstopError, asked: int) -> int | None:
        """The `n` to try next, if `error` says that `asked` was more than the server allows."""
        if error.code or error.status not in (400, 422) or not names_field(error, "n"):
            return None
        words = str(error).partition(":")[2]
        if "n_cmpl" in words:  # llama-server's error does not give its number of slots.
            slots = _object(await self._get("/props")).get("total_slots")
            if isinstance(slots, int) and 0 < slots < asked:
                return slots
        if stated := [n for n in map(int, _NUMBER.findall(words)) if 0 < n < asked]:
            return max(stated)
        return asked // 2 if _TOO_MANY.search(words) else 1

    async def read_queue(self) -> QueueReport | None:
        """Its running and waiting requests, if it has Prometheus metrics that we know."""
        if self._has_metrics is False or self.provider not in (UNKNOWN, LLAMA_SERVER):
            return None
        page = await self._get("/metrics")
        if (waiting := metric(page, _WAITING)) is None:
            if page and self._has_metrics is None:  # An empty page is a failure, not an answer.
                self._has_metrics = False
            return None
        self._has_metrics, self.takes_priority = True, b"vllm:num_requests_waiting" in page
        return QueueReport(int(metric(page, RUNNING) or 0), int(waiting))

    async def examine_sampling(self) -> None:
        """Find out whether llama-server was started with defaults that make it greedy."""
        if self.provider is LLAMA_SERVER and self.sampling is None:
            settings = _object(await self._get("/props")).get("default_generation_settings")
            own = settings.get("params", {}) if isinstance(settings, dict) else {}
            self.sampling = {k: v for k, v in _SAMPLING.items() if is_greedy({k: own.get(k)})}

    async def check_prompt(self, prompt: SharedPrompt, counted: int | None) -> None:
        """Raise if Ollama has cut `prompt` to fit its context, which it does silently."""
        if self.provider is not OLLAMA or not counted:
            return
        if self._context is None or 0 < self._context <= counted:
            self._context = await self._ollama_context()
        # It cuts one long message at the context's size, and drops whole earlier messages.
        is_short = counted < 0.9 * prompt.words and (self._context or counted >= 256)
        if is_short or counted == self._context:
            raise SetupError(
                f"Ollama cut the prompt to {counted:,} tokens to fit its context. Start it with a "
                "higher OLLAMA_CONTEXT_LENGTH, or raise num_ctx in the model's Modelfile.",
                status=400,
            )

    async def _ollama_context(self) -> int:
        names = self.model.lower(), f"{self.model.lower()}:latest"
        for model in _object(await self._get("/api/ps")).get("models") or ():
            if model.get("name", "").lower() in names:
                return int(model.get("context_length") or 0)
        return 0


def metric(page: bytes, names: str) -> float | None:
    """The sum of a Prometheus metric over its labels, such as engines; None if it is not there."""
    line = rf"\n(?:{names})(?:\{{.*\}})? (\d{{1,18}}(?:\.\d+)?(?:e[+-]?\d\d?)?)"
    values = re.findall(line.encode(), b"\n" + page)
    return sum(map(float, values)) if values else None


def _object(data: bytes) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        return msgspec.json.decode(data, type=dict[str, Any])
    return {}
