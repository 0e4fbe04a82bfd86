"""`Stats`: what votes have cost and changed, compared with one plain call for each."""

import threading
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Self

from asyncstop.results import Result, Status, Trace, html_table, why_lost

__all__ = ["Stats"]


@dataclass(frozen=True, slots=True)
class Stats:
    """Totals over some votes. ``a + b`` adds two, and ``print`` shows a table.

    A vote's first sample stands for the one call that would have been made without voting. If the
    vote cancelled that sample, its answer is unknown, and its tokens and time are counted up to the
    cancellation. The ratios to one call are then a little too high.

    Attributes:
        votes: The votes that ended with a result.
        compared: The votes that gave an answer, and whose first sample ran to its end.
        changed: The `compared` votes whose first sample gave another answer, or none.
        undecided: The votes that ended without a decision.
        abstained: The votes that withheld their answer.
        traces: The traces that were started.
        lost: The traces that were read but cast no vote, by cause: ``failed``, ``truncated``,
            ``looped`` or ``unreadable``.
        tokens: The prompt and output tokens of all traces.
        estimated_tokens: The output tokens that are estimates, because no server counted them.
        one_call_tokens: The prompt and output tokens of the first samples.
        cost: What the traces cost. It is 0 unless the backend has prices.
        one_call_cost: What the first samples cost.
        seconds: The time from the start of each vote to its result.
        one_call_seconds: The time from the start of each vote to the end of its first sample.
    """

    votes: int = 0
    compared: int = 0
    changed: int = 0
    undecided: int = 0
    abstained: int = 0
    traces: int = 0
    lost: Mapping[str, int] = field(default_factory=dict)
    tokens: int = 0
    estimated_tokens: int = 0
    one_call_tokens: int = 0
    cost: float = 0.0
    one_call_cost: float = 0.0
    seconds: float = 0.0
    one_call_seconds: float = 0.0

    @classmethod
    def of(cls, result: Result, seconds: float = 0.0, one_call_seconds: float = 0.0) -> Self:
        """The figures of one run. They are all 0 if it returned a reply without voting."""
        samples = [trace for trace in result.traces if trace.role == "sample"]
        if not samples or (result.winner and not result.winner.voted):
            return cls()
        first = samples[0]
        is_known = first.status not in (Status.CANCELLED, Status.DROPPED)
        # None is an answer too if it won the vote, as it can under `consensus`.
        has_answer = result.answer is not None or bool(result.winner and not result.abstained)
        is_compared = is_known and has_answer
        return cls(
            votes=1,
            compared=int(is_compared),
            changed=int(is_compared and not _gave_the_answer(first, result)),
            undecided=int(not result.decided),
            abstained=int(result.abstained),
            traces=len(result.traces),
            lost=Counter([*filter(None, map(why_lost, samples))][: result.lost]),
            tokens=result.prompt_tokens + result.tokens,
            estimated_tokens=result.estimated_tokens,
            one_call_tokens=first.prompt_tokens + first.tokens,
            cost=result.cost or 0.0,
            one_call_cost=(result.cost and first.cost) or 0.0,
            seconds=seconds,
            one_call_seconds=one_call_seconds,
        )

    def __add__(self, other: "Stats") -> "Stats":
        sums = {name: getattr(self, name) + getattr(other, name) for name in _NUMBERS}
        causes = {**self.lost, **other.lost}
        return Stats(**sums, lost={c: self.lost.get(c, 0) + other.lost.get(c, 0) for c in causes})

    @property
    def changed_share(self) -> float | None:
        """The share of answers that differ from the first sample's; None if none is known."""
        return _ratio(self.changed, self.compared)

    @property
    def bill_ratio(self) -> float | None:
        """The bill as a multiple of one call's: in money if there are prices, or else in tokens."""
        return _ratio(self.cost, self.one_call_cost) or _ratio(self.tokens, self.one_call_tokens)

    @property
    def time_ratio(self) -> float | None:
        """The time as a multiple of one call's."""
        return _ratio(self.seconds, self.one_call_seconds)

    @property
    def summary(self) -> str:
        """One sentence, such as "The vote changed 0.4% of answers for 3.1 times the bill."."""
        if not self.votes:
            return "No vote has ended yet."
        bill = f" for {self.bill_ratio:.1f} times the bill" if self.bill_ratio else ""
        if self.changed_share is None:
            return f"The vote gave no answer that can be compared with one call's{bill}."
        return f"The vote changed {self.changed_share:.1%} of answers{bill}."

    def __str__(self) -> str:
        rows = self._rows()
        width = max(len(name) for name, _ in rows)
        return "\n".join([*(f"{name:{width}}  {value}" for name, value in rows), self.summary])

    def _repr_html_(self) -> str:
        return html_table(self.summary, (), self._rows())

    def _rows(self) -> list[tuple[str, str]]:
        if not (votes := self.votes):
            return [("Votes", "0")]
        causes = ", ".join(f"{count:,} {cause}" for cause, count in sorted(self.lost.items()))
        lost = _share(sum(self.lost.values()), self.traces)

        def per_vote(total: float, one_call: float, form: str) -> str:
            ratio = f" ({total / one_call:.1f} times)" if one_call else ""
            return f"{total / votes:{form}}, against {one_call / votes:{form}} for one call{ratio}"

        rows = [
            ("Votes", f"{votes:,}, of {self.traces / votes:.1f} traces on average"),
            ("Changed the answer", _share(self.changed, self.compared)),
            ("Undecided", _share(self.undecided, votes)),
            ("Abstained", _share(self.abstained, votes)),
            ("Traces lost", f"{lost}: {causes}" if causes else lost),
            ("Tokens a vote", per_vote(self.tokens, self.one_call_tokens, ",.0f")),
        ]
        if self.estimated_tokens:
            rows.append(("Tokens estimated", _share(self.estimated_tokens, self.tokens)))
        if self.cost:
            rows.append(("Cost a vote", per_vote(self.cost, self.one_call_cost, ".3g")))
        if self.seconds:
            rows.append(("Seconds a vote", per_vote(self.seconds, self.one_call_seconds, ".3g")))
        return rows


_NUMBERS = [each.name for each in fields(Stats) if each.name != "lost"]


class RunningStats:
    """A thread-safe running total of `Stats`."""

    def __init__(self) -> None:
        self.total = Stats()
        self._lock = threading.Lock()

    def add(self, stats: Stats) -> None:
        with self._lock:
            self.total += stats


def _gave_the_answer(first: Trace, result: Result) -> bool:
    """Whether `first` voted for the winner, or equals a merged or estimated answer."""
    winner = result.winner
    if winner and first.voted and winner.answer is result.answer:
        return first.key == winner.key
    return first.answer is not None and (first.answer == result.answer) is True


def _ratio(part: float, whole: float) -> float | None:
    return part / whole if whole else None


def _share(part: int, whole: int) -> str:
    return f"{part:,} of {whole:,}" + (f" ({part / whole:.1%})" if whole else "")
