"""One run's count: it takes the traces in order, says when to stop, and gives the result.

A vote whose answer is not simply the heaviest key has a ``count(stop, budget)`` method that gives
its own subclass, as `PerField` does.
"""

from collections.abc import Hashable, Sequence
from typing import Any

from asyncstop.results import Reason, Result
from asyncstop.rules.prospects import Column
from asyncstop.rules.stopping import Stop
from asyncstop.rules.tally import Ballot, Tally, Weigh


class Count:
    """Counts whole answers.

    Attributes:
        tally: The tally of whole answers.
        is_predictable: Whether the winner is the commonest key, so that it can be known early.
    """

    def __init__(self, weigh: Weigh, stop: Stop | None, budget: int) -> None:
        self.stop = stop
        self.is_predictable: bool = getattr(weigh, "counts_heads", False)
        self.tally = Tally((), None if self.is_predictable else weigh, budget)

    def add(self, ballot: Ballot | None, *, lost: bool = False) -> None:
        """Count the next trace."""
        self.tally.add(ballot, lost=lost)

    def verdict(self) -> Reason | None:
        """Why the vote should stop here, if it should."""
        return self._verdict_on(self.tally)

    def columns(self, later: Sequence[Hashable]) -> list[Column]:
        """What to look ahead on, given what is known of the places after those counted."""
        return [Column(self.tally, later)]

    def result(self, reason: Reason) -> tuple[Result, Ballot | None]:
        """The result so far, less its traces, and the ballot that stands for it."""
        tally = self.tally
        if not tally.ballots:
            return Result(reason=reason, lost=tally.lost), None
        key, decided = self._winner_of(tally, reason)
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

    def _verdict_on(self, tally: Tally) -> Reason | None:
        if self.stop is None or not tally.ballots:
            return None
        if self.stop(tally):
            return Reason.DECIDED
        return Reason.FUTILE if self.stop.gives_up(tally) else None

    def _winner_of(self, tally: Tally, reason: Reason) -> tuple[Hashable, bool]:
        """The key that wins `tally`, and whether that is a decision."""
        if self.stop is None or reason.cuts_short or not self.stop(tally):
            return tally.leader, False
        key = self.stop.winner(tally)
        return key, tally.counts[key] >= tally.lost


def count_for(vote: Any, stop: Stop | None, budget: int) -> Count:
    """A new count for `vote`."""
    count: Count = vote.count(stop, budget) if hasattr(vote, "count") else Count(vote, stop, budget)
    return count
