"""The backend interface: a source takes a `TraceRequest` and streams `Chunk` objects."""

import hashlib
import math
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, IntEnum, StrEnum
from typing import Any, NamedTuple, TypeAlias

import msgspec

from asyncstop._async import current_time
from asyncstop._billing import OutputEstimator
from asyncstop.stats import RunningStats

__all__ = [
    "Chunk",
    "DescribedSource",
    "Ensemble",
    "Finish",
    "Messages",
    "Model",
    "Prices",
    "Profile",
    "Source",
    "SourceInfo",
    "TraceRequest",
    "is_greedy",
]


class Chunk(msgspec.Struct, frozen=True):
    """One piece of a trace. A source may yield a plain ``str`` for ``Chunk(text=...)``.

    Attributes:
        text: The next part of the reply.
        top_logprobs: One row for each token: the logprobs of its likeliest candidates, in any
            order. Null, NaN, infinite and floor values (-9999 and below) are ignored.
        tokens: How many tokens this chunk holds. By default its number of rows or, with none, an
            estimate from its text.
        reasoning: The next part of the model's reasoning, which extractors never see.
        logprobs: The logprob of each sampled token.
        confidences: Each token's confidence, from a recording that did not keep `top_logprobs`.
        prompt_tokens: The size of the prompt, as the server counted it.
        output_tokens: The server's count of all output so far. It replaces our running count.
        finish_reason: Why the reply ended, in any vendor's word. See `Finish`.
        payload: Anything that should stay on the trace, such as a native response. The last
            one is kept.
        cached: Whether this came from a cache, and so cost nothing.
        choice: Which of the request's `n` traces this belongs to, from 0. Every field describes
            that trace, except the prompt counts, which are charged once for the request.
        cache_read_tokens: How many of `prompt_tokens` the provider read from its prompt cache.
        cache_write_tokens: How many of `prompt_tokens` it wrote to that cache, if that is billed.
        long_cache_write_tokens: How many of the written tokens it keeps for an hour, at a higher
            price.
    """

    text: str = ""
    top_logprobs: Sequence[Sequence[float | None]] | None = None
    tokens: int | None = None
    reasoning: str = ""
    logprobs: Sequence[float | None] | None = None
    confidences: Sequence[float] | None = None
    prompt_tokens: int | None = None
    output_tokens: int | None = None
    finish_reason: str | None = None
    payload: Any = None
    cached: bool = False
    choice: int = 0
    cache_read_tokens: int | None = None
    cache_write_tokens: int | None = None
    long_cache_write_tokens: int | None = None

    def count(self) -> int:
        """The number of tokens in this chunk."""
        if self.tokens is not None:
            return self.tokens
        if scored := self.top_logprobs or self.confidences:
            return len(scored)
        size = len(self.text or "") + len(self.reasoning or "")
        # A short piece of a stream is nearly always a single token.
        return min(size, 1) if size <= 16 else estimate_tokens(size)


class Finish(StrEnum):
    """A vendor-neutral finish reason. Only a complete reply votes."""

    STOP = "stop"
    TOOL_CALLS = "tool_calls"
    LENGTH = "length"
    """It reached the token limit, so its trace is truncated. The members below fail the trace."""
    FILTERED = "content_filter"
    REFUSAL = "refusal"
    REPETITION = "repetition"
    """The server ended it because it was repeating itself."""
    ERROR = "error"
    """The server aborted it, or gave an unknown reason."""

    @classmethod
    def of(cls, reason: object) -> "Finish":
        """Classify a finish reason. A source that gives none has stopped normally."""
        # Gemini adds a detail, as in "content_filter: RECITATION".
        word = str(reason or "stop").partition(":")[0].strip().lower()
        return _FINISH_OF.get(word, cls.ERROR)

    @property
    def is_complete(self) -> bool:
        """Whether the model ended the reply itself."""
        return self in (Finish.STOP, Finish.TOOL_CALLS)

    @property
    def is_declined(self) -> bool:
        """Whether the model or a content filter declined to answer."""
        return self in (Finish.FILTERED, Finish.REFUSAL)

    @property
    def is_failure(self) -> bool:
        """Whether the reply is neither complete nor merely cut at the token limit."""
        return not self.is_complete and self is not Finish.LENGTH


_VENDOR_REASONS = {
    Finish.STOP: "stop stopped stop_sequence stop_word stopped_word stopped_eos eos eos_token eot "
    "end end_turn end_of_text end_of_turn complete completed finish finished eosfound "
    "stopstringfound answered",
    Finish.TOOL_CALLS: "tool_calls tool_call tool_use function_call",
    Finish.LENGTH: "length max_tokens max_output_tokens model_length stop_limit stopped_limit "
    "model_context_window_exceeded maxpredictedtokensreached contextlengthreached loop",
    Finish.FILTERED: "content_filter content_filtered function_call_filter safety image_safety "
    "recitation blocklist prohibited_content spii guardrail_intervened",
    Finish.REFUSAL: "refusal",
    Finish.REPETITION: "repetition",
}
_FINISH_OF = {word: finish for finish, words in _VENDOR_REASONS.items() for word in words.split()}


class _LazyText:
    """A text field of a dataclass that may be given as a function, which is called on reading."""

    def __set__(self, owner: object, value: str | Callable[[], str]) -> None:
        vars(owner)["_text"] = value

    def __get__(self, owner: object, kind: type) -> str:
        value: str | Callable[[], str] = "" if owner is None else vars(owner)["_text"]
        return value() if callable(value) else value


@dataclass(eq=False)
class TraceRequest:
    """A request to a source for one trace, or for several if the source's `Profile` allows.

    Attributes:
        index: The trace's position in launch order, from 0.
        seed: A sampling seed below 2**31, distinct within the run.
        top_logprobs: How many top logprobs to send for each token; 0 when no rule needs them.
        run_id: Shared by the traces of one run, for fair queueing and prefix-cache affinity.
        speculative: True while the vote may still end without this trace. The run clears it once
            the trace is certain to be needed, so a backend with a queue should check it as late as
            possible.
        queued: Whether a backend is holding the request back, between `mark_queued` and
            `mark_sent`. A trace that is cancelled while queued costs nothing.
        n: How many traces are wanted, with consecutive indices and seeds. The source may return
            fewer, but at least one. The run requests the missing ones again if it still needs them.
        run_order: Lower for a run that started earlier, so that a queue can serve it first.
        takes_turns: Asks a queue to serve this run round-robin with others, ignoring `run_order`.
        stopped_by: Describes the rules by which the run may close its traces early; empty if it
            reads them all to the end. Traces that finish under such rules are a biased sample.
        may_wait: Whether a backend may delay this request. It is set on the default schedule's
            speculative requests.
        ends_loops: Whether the run closes a trace that is stuck repeating itself.
        needs_rows: Whether the run needs `Chunk.top_logprobs`, and not just `Chunk.confidences`.
        token_texts: Asks for the text of each token and of its alternatives too. A source that has
            them ends with a payload ``{"logprobs": [...]}``, in the shape of OpenAI's logprobs.
        deadline: When the run will end at the latest, on the event loop's clock.
        sent_at: When it was last sent, on the same clock.
    """

    index: int
    seed: int
    top_logprobs: int = 0
    run_id: str = ""
    speculative: bool = False
    queued: bool = False
    n: int = 1
    run_order: int = 0
    takes_turns: bool = False
    stopped_by: _LazyText = _LazyText()
    may_wait: bool = False
    ends_loops: bool = False
    needs_rows: bool = False
    token_texts: bool = False
    deadline: float = field(default=math.inf, init=False, repr=False)
    sent_at: float | None = field(default=None, init=False, repr=False)

    def __getstate__(self) -> dict[str, Any]:
        """The state to pickle, with `stopped_by` as text."""
        return vars(self) | {"_text": self.stopped_by}

    def mark_queued(self) -> None:
        """Tell the run that this request is waiting, and has cost nothing yet."""
        self.queued = True

    def mark_sent(self) -> None:
        """Tell the run that this request is going to the model now, and is billed from now on."""
        self.queued, self.sent_at = False, current_time()


Source: TypeAlias = Callable[[TraceRequest], AsyncIterator[Chunk | str]]
"""Opens one trace's stream. The trace is finished if no error or finish reason says otherwise."""

Messages: TypeAlias = str | Sequence[Mapping[str, Any]]
"""A user's message, or a conversation in OpenAI's chat format."""

Model: TypeAlias = Callable[..., Source]
"""Called as ``model(messages, **settings)``, like ``llm.chat``; the settings go to the server."""


class Prices(NamedTuple):
    """The price of a million tokens of each kind.

    Attributes:
        cache_read: For prompt tokens that the provider had cached. By default the full price,
            since discounts differ and a spend cap must not count too little.
        cache_write: For prompt tokens written to the cache. By default 1.25 times `prompt`.
            A write that lasts an hour costs at least twice `prompt`.
    """

    prompt: float
    output: float
    cache_read: float | None = None
    cache_write: float | None = None

    def cost(
        self, prompt: float, output: float, read: float = 0, written: float = 0, long: float = 0
    ) -> float:
        """The cost of these tokens.

        `read` and `written` are parts of `prompt`, and `long` is the part of `written` that is
        cached for an hour.
        """
        read_price = self.prompt if self.cache_read is None else self.cache_read
        write_price = 1.25 * self.prompt if self.cache_write is None else self.cache_write
        fresh = max(prompt - read - written, 0) * self.prompt
        writes = written * write_price + long * max(2 * self.prompt - write_price, 0)
        return (fresh + read * read_price + writes + output * self.output) / 1e6


@dataclass(slots=True, weakref_slot=True, eq=False)
class Profile:
    """What is known about a backend. Its sources share one, and the default schedule reads it.

    Attributes:
        max_n: The most traces that one request may ask for. The backend lowers it when its
            server refuses or ignores `TraceRequest.n`.
        prices: What its tokens cost, if that is known.
        caches_from: The prompt size from which one request should warm the provider's prompt
            cache before the vote's other requests are sent; None if that would not help.
        saturated: Whether one more stream would only slow the others.
        reply_tokens: The length of its recent replies. Runs keep this up to date.
        dissent_rate: The share of its recent runs whose first traces disagreed, which runs also
            update. It starts high. Dissent counts as rare after 13 unanimous runs, and as common
            again after about ten hard ones.
        bills_in_full: Whether a cancelled trace keeps generating, and is billed in full.
        gives_probabilities: Whether a label's probability can be read from this backend's
            logprobs; None until a reply has shown it.
    """

    max_n: int = 1
    prices: Prices | None = None
    caches_from: int | None = None
    saturated: bool = False
    reply_tokens: float | None = None
    dissent_rate: float = 0.3
    bills_in_full: bool = False
    gives_probabilities: bool | None = None
    stats: RunningStats = field(default_factory=RunningStats, init=False, repr=False)
    output: OutputEstimator = field(default_factory=OutputEstimator, init=False, repr=False)


@dataclass(frozen=True, slots=True)
class SourceInfo:
    """What is known about a source before it runs.

    Attributes:
        model: The model's name, for traces and usage.
        greedy: Whether every trace would be the same, as at temperature 0.
        prompt_tokens: An estimate of the prompt's size, used until the server gives a count.
        identity: JSON data holding everything that shapes a reply apart from the trace's seed:
            endpoint, model, revision, messages and settings. Never a credential.
        max_tokens: The limit on a reply's length, if one was set.
        profile: What is known about the backend behind it.
        question_id: Names the question for your own rules, scores and pruners. Data set runs and
            replay set it.
        variant: For a member of `Variants`, maps its answers to the common ones.
    """

    model: str | None = None
    greedy: bool = False
    prompt_tokens: int | None = None
    identity: Mapping[str, Any] | None = field(default=None, repr=False)
    max_tokens: int | None = None
    profile: Profile | None = field(default=None, repr=False, compare=False)
    question_id: str | None = None
    variant: Callable[[Any], Any] | None = field(default=None, repr=False)


@dataclass(frozen=True, slots=True, eq=False)
class DescribedSource:
    """A source together with what is known about it. Built-in backends return these."""

    open: Source = field(repr=False)
    info: SourceInfo

    def __call__(self, request: TraceRequest) -> AsyncIterator[Chunk | str]:
        return self.open(request)


class Ensemble:
    """A source whose traces take turns among `members`, so that several models share one vote.

    Each member has its own DeepConf warm-up and threshold. One with no model name is called
    ``"member 0"``, and so on.
    """

    def __init__(self, *members: Source) -> None:
        if not members or not all(map(callable, members)):
            raise TypeError(f"Ensemble takes one or more sources, not {members!r}")
        self.members: tuple[Source, ...] = tuple(
            member
            if (info := describe(member)).model
            else DescribedSource(member, replace(info, model=f"member {position}"))
            for position, member in enumerate(m for each in members for m in members_of(each))
        )

    def __call__(self, request: TraceRequest) -> AsyncIterator[Chunk | str]:
        return self.members[request.index % len(self.members)](request)


def members_of(source: Source) -> tuple[Source, ...]:
    """The members of an `Ensemble`, or `source` alone."""
    return source.members if isinstance(source, Ensemble) else (source,)


def wrap_each(source: Source, wrap: Callable[[Source], Source]) -> Source:
    """``wrap(source)``, or for an `Ensemble`, a new `Ensemble` with each member wrapped."""
    return Ensemble(*map(wrap, source.members)) if isinstance(source, Ensemble) else wrap(source)


def trace_seed(seed: int, index: int) -> int:
    """The seed of one trace. Runs with nearby seeds almost never share a trace seed."""
    base = hashlib.blake2b(str(seed).encode(), digest_size=4).digest()
    return (int.from_bytes(base) + index) % 2**31


_UNDESCRIBED = SourceInfo()


def describe(source: Source) -> SourceInfo:
    """What is known about `source`: nothing, unless it is a `DescribedSource`."""
    return source.info if isinstance(source, DescribedSource) else _UNDESCRIBED


@dataclass(frozen=True, slots=True)
class IfSupported:
    """A setting that an HTTP backend leaves out if its server refuses it."""

    value: Any


class VoteTemperature(float, Enum):
    """The default temperature for a vote.

    An in-process model treats it as a number. An HTTP backend knows it by its type and never sends
    it, since some hosted models refuse any temperature.
    """

    DEFAULT = 0.7


class SingleTemperature(IntEnum):
    """The default for one sample. It is sent unless the server refuses a temperature."""

    DEFAULT = 0


def default_temperature(*, voted: bool) -> float:
    """The temperature for the samples of a vote, or for a single sample."""
    return VoteTemperature.DEFAULT if voted else SingleTemperature.DEFAULT


NEARLY_ZERO = 0.01
"""A temperature or `top_p` up to this value makes sampling effectively greedy."""


def is_greedy(settings: Mapping[str, Any]) -> bool:
    """Whether these sampling settings would make every trace a copy of the first."""
    given = {name: value for name, value in settings.items() if isinstance(value, int | float)}
    return (
        min(given.get("temperature", 1), given.get("top_p", 1)) <= NEARLY_ZERO
        or given.get("top_k") == 1
        or given.get("min_p", 0) >= 1
        or given.get("do_sample") is False
    )


def as_messages(messages: Messages, system: Any = None) -> list[dict[str, Any]]:
    """`messages` as a new list in OpenAI's chat format, after any `system` prompt."""
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    if not messages or not all(isinstance(message, Mapping) for message in messages):
        raise ValueError(f"messages must be a string or a list of dicts, not {messages!r}")
    conversation = [dict(message) for message in messages]
    if not isinstance(system, str | list | None):
        raise TypeError(f"system must be a string or a list of text parts, not {system!r}")
    if system and conversation[0].get("role") == "system":  # Some chat templates allow only one.
        own = conversation.pop(0).get("content") or ""
        if isinstance(system, str) and isinstance(own, str):
            system = f"{system}\n\n{own}"
        else:
            system = [*parts_of(system), *parts_of(own)]
    return [{"role": "system", "content": system}, *conversation] if system else conversation


def parts_of(content: Any) -> list[Any]:
    """A chat message's content as a list of parts."""
    if isinstance(content, str):
        return [{"type": "text", "text": content}] if content else []
    return list(content or ())


def estimate_tokens(characters: int) -> int:
    """The rough number of tokens in text of this length."""
    return -(-characters // 4)
