"""One run's count: it takes the traces in order, says when to stop, and gives the result."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Hashable
from typing import ClassVar, Literal

from asyncstop.results import Reason, Result
from asyncstop.rules._abstain import Abstain
from asyncstop.rules._stops import DiminishingReturns, Strict
from asyncstop.rules._votes import Majority, Vote
from asyncstop.rules.stopping import (
    CONTINUE,
    DECIDE,
    GIVE_UP,
    AtLeast,
    Rule,
    Stop,
    StopRule,
    as_rule,
)
from asyncstop.rules.tally import Ballot, Tally

_REASONS = {CONTINUE: None, GIVE_UP: Reason.FUTILE, DECIDE: Reason.DECIDED}
_NEVER = AtLeast(votes=sys.maxsize)


class Count:
    """Counts complete answers. The one with the most weight wins.

    Attributes:
        tally: The tally of complete answers.
        guide: The rule that the look-ahead asks. It is `stop`, unless that runs on other tallies.
    """

    def __init__(self, tally: Tally, stop: Rule | None) -> None:
        self.tally, self.stop = tally, stop
        self.guide = stop

    @property
    def is_predictable(self) -> bool:
        """Whether the winner is the commonest key, so that it can be known early."""
        return self.tally.weigh is None

    def add(self, ballot: Ballot | None, *, lost: bool = False) -> None:
        """Count the next trace."""
        self.tally.add(ballot, lost=lost)

    def verdict(self) -> Reason | None:
        """Why the vote should stop here, if it should."""
        return self.verdict_on(self.tally)

    def result(self, reason: Reason) -> tuple[Result, Ballot | None]:
        """The result so far, without its traces, and the ballot that represents it."""
        tally = self.tally
        if not tally.ballots:
            return Result(reason=reason, lost=tally.lost), None
        key, decided = self.winner_of(tally, reason)
        if not any(tally.weights.values()):
            detail = "the vote gave no weight to any answer"
            candidates = tally.candidates(key)
            return Result(reason=reason, detail=detail, tally=candidates, lost=tally.lost), None
        result = Result(
            answer=tally.firsts[key].answer,
            decided=decided,
            agreement=tally.agreement(key),
            reason=reason,
            tally=tally.candidates(key),
            lost=tally.lost,
        )
        return result, tally.firsts[key]

    def verdict_on(self, tally: Tally) -> Reason | None:
        """What the stop rule says of `tally`."""
        return _REASONS[self.stop.judge(tally)] if self.stop and tally.ballots else None

    def winner_of(self, tally: Tally, reason: Reason) -> tuple[Hashable, bool]:
        """The key that wins `tally`, and whether that is a decision."""
        if self.stop is None or reason.cuts_short or self.verdict_on(tally) is not Reason.DECIDED:
            return tally.leader, False
        key = self.stop.winner(tally)
        outvoted = tally.counts[key] < tally.totals.lead and self.stop.decides_by_counts(tally)
        return key, tally.counts[key] >= tally.lost and not outvoted


class Method(ABC):
    """A vote whose answer is something other than the heaviest key, with a `Count` of its own.

    It may also have a ``key(answer)``, plain or async, which takes the place of the extractor's.
    """

    reads: ClassVar[Literal["objects", "numbers"] | None] = None
    """The kind of answer that it needs from the extractor, if not strings."""

    @abstractmethod
    def count(self, stop: Rule | None, budget: int) -> Count:
        """A new count under this rule."""

    @property
    def weigh(self) -> Vote:
        """The vote that weighs each of its tallies."""
        return Majority()

    def stop_in_place_of(self, default: Stop) -> Stop | None:
        """The rule to use if the user leaves the default; None to read the whole budget."""
        return default


def rule_for(stop: StopRule, vote: Vote | Method, abstain: Abstain | None) -> Rule:
    """`stop` as a run uses it. The default rule adapts to `vote` and `abstain`, even if joined."""

    def adapted(part: Stop) -> Stop:
        if not isinstance(part, DiminishingReturns):
            return part
        if abstain and abstain.undecided and abstain.strict:
            part = Strict()
        return (vote.stop_in_place_of(part) or _NEVER) if isinstance(vote, Method) else part

    return as_rule(stop, adapted)
