"""What a run gives back: frozen records of its traces, its vote and its cost."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from html import escape
from typing import Any, Generic

from typing_extensions import TypeVar

from asyncstop._tool_calls import ToolCall, read_tool_calls

__all__ = [
    "Candidate",
    "FieldResult",
    "Reason",
    "Result",
    "Scores",
    "Snapshot",
    "Status",
    "Trace",
    "Usage",
]

AnswerT = TypeVar("AnswerT", covariant=True, default=Any)
"""What a run's extractor gives."""

LOOP = "loop"
"""The finish reason of a trace that was ended for looping. It counts as truncated."""


class Status(StrEnum):
    """How a trace ended. Each member equals its lower-case name."""

    RUNNING = "running"
    """Not yet ended; seen only in a `Snapshot`."""
    FINISHED = "finished"
    TRUNCATED = "truncated"
    """Reached the token limit, or was stuck in a loop: its `finish_reason` is then ``"loop"``."""
    DROPPED = "dropped"
    """A pruner such as DeepConf dropped it."""
    CANCELLED = "cancelled"
    """The run no longer needed it."""
    FAILED = "failed"


class Reason(StrEnum):
    """Why a run stopped. Each member equals its lower-case name."""

    DECIDED = "decided"
    """The stop rule holds."""
    FUTILE = "futile"
    """More votes would not help: the leaders are about level, or hardly any replies agree."""
    LOST = "lost"
    """The stop rule holds, but more traces cast no vote than voted for the leader."""
    COPIES = "copies"
    """The replies are copies of one another, so their agreement means nothing."""
    SETTLED = "settled"
    """The remaining traces could not change the answer, but the stop rule may not hold."""
    EXHAUSTED = "exhausted"
    """Every trace in the budget was read."""
    HOPELESS = "hopeless"
    """The run would have abstained whatever the remaining traces said."""
    NO_VOTES = "no_votes"
    """No trace cast a vote; `Result.detail` says why."""
    GATED = "gated"
    """CoSQ's scores did not pass its gate."""
    DECLINED = "declined"
    """The model said that it does not know."""
    VETOED = "vetoed"
    """Adaptive CoSQ's check did not find the answer consistent with the accepted claims."""
    DEADLINE = "deadline"
    TOKEN_BUDGET = "token_budget"
    ANSWER_NOW = "answer_now"
    CANCELLED = "cancelled"
    """The ``async with`` block exited before the run ended."""

    @property
    def cuts_short(self) -> bool:
        """Whether this reason ends a run before its vote would have ended."""
        return self in (Reason.DEADLINE, Reason.TOKEN_BUDGET, Reason.ANSWER_NOW, Reason.CANCELLED)


@dataclass(frozen=True, slots=True)
class Scores:
    """A trace's confidence. The first four are DeepConf's; higher is more confident.

    Attributes:
        lowest: The mean token confidence of its least confident window.
        mean: The mean over all its tokens.
        tail: The mean over its last window.
        bottom: The mean of its lowest tenth of windows; needs per-token records.
        probability: The geometric mean of its sampled tokens' probabilities, if they were sent.
    """

    lowest: float
    mean: float
    tail: float
    bottom: float | None = None
    probability: float | None = None


@dataclass(frozen=True, slots=True)
class Trace:
    """One stream, with everything that was received from it.

    Attributes:
        index: Its position in launch order, from 0.
        status: How it ended.
        answer: What `extract` read from it, or None.
        tokens: Its output tokens: the server's count, or else an estimate. See `tokens_estimated`.
        text: The reply, without separately streamed reasoning.
        reasoning: The reasoning, if the server streams it separately.
        prompt_tokens: The size of its prompt; 0 if it was never sent or the size is unknown. Of
            traces that shared a request, the first is charged for the prompt.
        prompt_estimated: Whether the server never gave `prompt_tokens` for this trace.
        voted: Whether its answer is in the tally.
        key: The value under which its answer is counted.
        scores: Its confidence, when a rule asked for logprobs.
        confidences: Each token's confidence, with ``DeepConf(record=True)`` or `DeepConf.track`.
        logprobs: Each sampled token's logprob, under the same conditions.
        cut_at: For a dropped trace, the index of the scored token at which its confidence fell
            below the threshold.
        seed: The sampling seed that it was given.
        model: The model's name, if the source gave one.
        role: What it was for: ``"sample"`` in a vote, ``"judge"``, a stage of CoSQ, or
            ``"probe"`` for a request whose logprobs turned out to be unusable.
        cached: Whether it came from a cache.
        finish_reason: The finish reason as the server gave it.
        error: Why it failed.
        payload: The last payload among its chunks.
        tokens_estimated: Whether the server never counted `tokens`. That is usual for a cancelled
            trace. The estimate includes the hidden reasoning that finished traces suggest.
        cache_read_tokens: How many of `prompt_tokens` the provider read from its prompt cache.
        cache_write_tokens: How many of `prompt_tokens` it wrote to that cache, if that is billed.
        cost: What it cost, if its backend has prices.
    """

    index: int
    status: Status
    answer: Any = None
    tokens: int = 0
    text: str = field(default="", repr=False)
    reasoning: str = field(default="", repr=False)
    prompt_tokens: int = field(default=0, repr=False)
    prompt_estimated: bool = field(default=True, repr=False)
    voted: bool = field(default=False, repr=False)
    key: Hashable = field(default=None, repr=False)
    scores: Scores | None = field(default=None, repr=False)
    confidences: Sequence[float] | None = field(default=None, repr=False)
    cut_at: int | None = field(default=None, repr=False)
    seed: int = field(default=0, repr=False)
    model: str | None = field(default=None, repr=False)
    role: str = field(default="sample", repr=False)
    cached: bool = field(default=False, repr=False)
    finish_reason: str | None = field(default=None, repr=False)
    error: Exception | None = field(default=None, repr=False)
    payload: Any = field(default=None, repr=False)
    tokens_estimated: bool = field(default=False, repr=False)
    cache_read_tokens: int = field(default=0, repr=False)
    cost: float | None = field(default=None, repr=False)
    cache_write_tokens: int = field(default=0, repr=False)
    logprobs: Sequence[float] | None = field(default=None, repr=False)

    @property
    def tool_calls(self) -> tuple[ToolCall, ...]:
        """The tools that the reply calls, sorted. Its `text` holds the same calls as JSON."""
        return read_tool_calls(self.text)


def why_lost(trace: Trace) -> str | None:
    """``failed``, ``truncated``, ``looped`` or ``unreadable``; None if the trace was not lost."""
    if trace.voted or trace.status in (Status.CANCELLED, Status.DROPPED):
        return None
    if trace.status is Status.FINISHED:
        return "unreadable"
    return "looped" if trace.finish_reason == LOOP else str(trace.status)


@dataclass(frozen=True, slots=True)
class Candidate:
    """One row of a tally: an answer in its first wording, its votes, and their total weight."""

    answer: Any
    votes: int
    weight: float


@dataclass(frozen=True, slots=True)
class FieldResult:
    """The vote on one field: its winning value, that value's share, and whether the rule holds."""

    value: Any
    agreement: float
    decided: bool


@dataclass(frozen=True, slots=True)
class Usage:
    """Traces started, their prompt and output tokens, and the prompt tokens that were cached."""

    traces: int
    prompt_tokens: int
    tokens: int
    cache_read_tokens: int = 0


@dataclass(frozen=True, slots=True, kw_only=True)
class Result(Generic[AnswerT]):
    """The outcome of a run.

    Attributes:
        answer: The winner as `extract` gave it; None if there is none or it was withheld.
        decided: Whether the stop rule holds on the votes counted, the `lost` traces do not
            outnumber the winner's votes, and the replies are not copies.
        agreement: The winner's share of the traces read, by weight if votes have weights. Lost
            traces count against it; dropped and cancelled ones are left out. For `PerField` it is
            the lowest field's, and for `Mean` and `Median` the share that is near the estimate. It
            is not the chance of being right.
        abstained: Whether the answer was withheld.
        reason: Why the run stopped.
        detail: A description of why there is no answer, or of what is unusual about it.
        tally: Each answer counted, the winner first.
        lost: How many of the traces read cast no vote, because they failed, were truncated,
            declined to answer or could not be read. `detail` says which.
        winner: The first trace that gave the leading answer, even if that was withheld.
        traces: Every trace that was started, in launch order.
        fields: For `PerField`, the vote on each field, by dotted path.
        probabilities: For a label that ``llm.vote`` read from one request, the probability of each
            label. They add up to less than 1 if the model might have said something else.
            `agreement` is then the winner's probability, and two thirds or more is `decided`.
        interval: For `Mean` and `Median`, the range in which the true value probably lies.
        confidence: The mean `Scores.lowest` of the winner's voters, when they were scored.
        threshold: DeepConf's threshold, once known, when there is a single model.
        window: DeepConf's window in tokens, under the same conditions.
        finish_order: Whether votes were counted as they finished, which favours short traces.
    """

    answer: AnswerT | None = None
    decided: bool = False
    agreement: float = 0.0
    abstained: bool = False
    reason: Reason
    detail: str = ""
    tally: tuple[Candidate, ...] = ()
    lost: int = field(default=0, repr=False)
    winner: Trace | None = field(default=None, repr=False)
    traces: tuple[Trace, ...] = field(default=(), repr=False)
    fields: Mapping[str, FieldResult] = field(default_factory=dict, repr=False)
    probabilities: Mapping[Any, float] = field(default_factory=dict, repr=False)
    interval: tuple[float, float] | None = field(default=None, repr=False)
    confidence: float | None = field(default=None, repr=False)
    threshold: float | None = field(default=None, repr=False)
    window: int | None = field(default=None, repr=False)
    finish_order: bool = field(default=False, repr=False)

    @property
    def cut_short(self) -> bool:
        """Whether a deadline, a token budget or the user ended the run before the vote did."""
        return self.reason.cuts_short

    @property
    def tokens(self) -> int:
        """Output tokens of all traces, dropped and cancelled ones included."""
        return sum(trace.tokens for trace in self.traces)

    @property
    def prompt_tokens(self) -> int:
        """Prompt tokens of all traces. See `Trace.prompt_estimated`."""
        return sum(trace.prompt_tokens for trace in self.traces)

    @property
    def cost(self) -> float | None:
        """What all traces cost; None unless every backend that was used has prices."""
        costs = [trace.cost for trace in self.traces if trace.cost is not None]
        return sum(costs) if costs and len(costs) == len(self.traces) else None

    @property
    def estimated_tokens(self) -> int:
        """The part of `tokens` that is our estimate, because the server never counted it."""
        return sum(trace.tokens for trace in self.traces if trace.tokens_estimated)

    @property
    def estimated_cost(self) -> float | None:
        """The part of `cost` that comes from traces whose output or prompt is an estimate."""
        if self.cost is None:
            return None
        return sum(
            trace.cost or 0.0
            for trace in self.traces
            if trace.tokens_estimated or (trace.prompt_estimated and trace.prompt_tokens)
        )

    @property
    def usage(self) -> dict[str | None, Usage]:
        """The tokens used, by model name."""
        by_model: dict[str | None, list[Trace]] = {}
        for trace in self.traces:
            by_model.setdefault(trace.model, []).append(trace)
        return {
            model: Usage(
                len(own),
                sum(trace.prompt_tokens for trace in own),
                sum(trace.tokens for trace in own),
                sum(trace.cache_read_tokens for trace in own),
            )
            for model, own in by_model.items()
        }

    def _repr_html_(self) -> str:
        """The outcome, the tally and the traces, for a notebook."""
        answer = "Abstained" if self.abstained else f"Answer: {self.answer!s:.2000}"
        state = "decided" if self.decided else f"undecided ({self.reason})"
        tally = [(f"{each.answer!s:.200}", each.votes) for each in self.tally]
        traces = [
            (t.index, t.role, t.status, t.tokens, "" if t.answer is None else f"{t.answer!s:.200}")
            for t in self.traces
        ]
        title = f"{answer}; {state}, with {self.agreement:.0%} agreement"
        return (
            f"{html_table(title, ('Answer', 'Votes'), tally, self.detail)}<details>"
            f"<summary>{len(traces):,} traces, {self.tokens:,} output tokens</summary>"
            f"{html_table('', ('Trace', 'Role', 'Status', 'Tokens', 'Answer'), traces)}</details>"
        )


@dataclass(frozen=True, slots=True)
class Snapshot:
    """A run's current state: the leading answer, the tally, and each trace's text so far."""

    leader: Any
    tally: tuple[Candidate, ...]
    traces: tuple[Trace, ...]
    done: bool


def html_table(
    title: str, header: Sequence[str], rows: Iterable[Iterable[object]], note: str = ""
) -> str:
    """A table for a notebook. Nothing in it is ever read as markup or mathematics."""

    def line(tag: str, cells: Iterable[object]) -> str:
        return f"<tr>{''.join(f'<{tag}>{escape(str(cell))}</{tag}>' for cell in cells)}</tr>"

    body = "".join(line("td", row) for row in rows)
    return (
        f'<div class="tex2jax_ignore mathjax_ignore"><p><b>{escape(title)}</b></p>'
        f"<table><thead>{line('th', header)}</thead><tbody>{body}</tbody></table>"
        f"<p><small>{escape(note)}</small></p></div>"
    )
