"""The count of a vote on objects, with a tally for each field."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from asyncstop.results import FieldResult, Reason, Result
from asyncstop.rules._fields.cells import Cells, Path, dotted, is_leaf
from asyncstop.rules.counting import Count
from asyncstop.rules.prospects import Column
from asyncstop.rules.stopping import Stop
from asyncstop.rules.tally import Ballot, Tally

if TYPE_CHECKING:
    from asyncstop.rules._fields.vote import PerField


class FieldCount(Count):
    """Stops once the stop rule has a verdict on every field, and merges the winning values."""

    def __init__(self, vote: "PerField", stop: Stop | None, budget: int) -> None:
        super().__init__(vote.vote, stop, budget)
        self.is_predictable = False
        self._vote = vote
        self._read: list[tuple[Ballot | None, Cells, bool]] = []
        self._tallies: dict[Path, Tally] = {}

    def add(self, ballot: Ballot | None, *, lost: bool = False) -> None:
        super().add(ballot, lost=lost)
        cells = self._vote.cells(ballot.answer) if ballot else {}
        self._read.append((ballot, cells, lost))
        for path in cells:
            if path not in self._tallies:
                self._tallies[path] = Tally((), self.tally.weigh, self.tally.budget)
        for path, tally in self._tallies.items():
            # A new field also needs a word from each earlier trace, which lacks it.
            for each, its_cells, was_lost in self._read[len(tally.slots) :]:
                key, value = self._vote.column(its_cells, path)
                tally.add(each and replace(each, key=key, answer=value), lost=was_lost)

    def verdict(self) -> Reason | None:
        verdicts = set(map(self._verdict_on, self._tallies.values()))
        if None in verdicts or not verdicts:
            return None
        return Reason.FUTILE if Reason.FUTILE in verdicts else Reason.DECIDED

    def columns(self, later: Sequence[Hashable]) -> list[Column]:
        return [Column(tally) for tally in self._tallies.values() or [self.tally]]

    def result(self, reason: Reason) -> tuple[Result, Ballot | None]:
        tallies = self._tallies
        if not any(self.tally.weights.values()):
            return super().result(reason)
        winners = {path: self._winner_of(tally, reason) for path, tally in tallies.items()}
        won = {path: key for path, (key, _) in winners.items()}
        self._vote.adopt(tallies, won)
        answer, closest, detail = self._vote.merge(self.tally.ballots, tallies, won)
        votes = {
            path: FieldResult(
                tally.firsts[won[path]].answer, tally.agreement(won[path]), winners[path][1]
            )
            for path, tally in tallies.items()
        }
        result = Result(
            answer=answer,
            decided=all(vote.decided for vote in votes.values()),
            agreement=min(vote.agreement for vote in votes.values()),
            reason=reason,
            detail=detail,
            tally=self.tally.candidates(closest.key),
            lost=self.tally.lost,
            fields={
                dotted(path): vote
                for path, vote in votes.items()
                if path and is_leaf(won[path]) and not is_leaf(won[path[:-1]])
            },
        )
        return result, closest
