"""The ballots of one vote, laid out by counting order, and the result that they give."""

from collections.abc import Hashable, Mapping
from dataclasses import replace

from asyncstop._voting.settings import VoteSettings
from asyncstop.results import FieldResult, Reason, Result
from asyncstop.rules import Ballot, PerField, Stop, Tally
from asyncstop.rules._fields import Cells, Path, dotted, is_leaf
from asyncstop.rules._prospect import PENDING


class Board:
    """One column of votes for each tally: a single one, or one a field under `PerField`.

    Attributes:
        columns: By the field's path, which is empty for a whole answer.
        prefix: How many leading places are no longer pending.
        placed: How many places are no longer pending.
    """

    def __init__(self, settings: VoteSettings) -> None:
        self.columns: dict[Path, list[Hashable]] = {(): [PENDING] * settings.max_traces}
        self.prefix = self.placed = 0
        self._fields = settings.vote if isinstance(settings.vote, PerField) else None
        self._weigh = settings.weigh
        self._slots: list[Ballot | None] = []
        self._cells: dict[int, Cells] = {}
        self._field_slots: dict[Path, dict[int, Ballot]] = {}
        self._first_seen: dict[Path, int] = {}

    def put(self, place: int, ballot: Ballot | None) -> None:
        """Fill a pending place with a ballot, or with no vote."""
        self._slots += [None] * (place + 1 - len(self._slots))
        self._slots[place] = ballot
        for column in self.columns.values():
            column[place] = ballot and ballot.key
        if ballot and self._fields:
            self._split(place, self._fields.cells(ballot.answer))
        self.placed += 1
        whole = self.columns[()]
        while self.prefix < len(whole) and whole[self.prefix] is not PENDING:
            self.prefix += 1

    def whole(self, read: int | None = None) -> Tally:
        """The tally of whole answers in the first `read` places. A pending one casts no vote."""
        return Tally(self._slots[:read], self._weigh)

    def tallies(self, read: int | None = None) -> dict[Path, Tally]:
        """The tally of each column that a ballot in the first `read` places has."""
        whole = self.whole(read)
        if not self._fields:
            return {(): whole} if whole.ballots else {}
        places = range(len(whole.slots))
        return {
            path: Tally([slots.get(place) for place in places], self._weigh)
            for path, slots in self._field_slots.items()
            if self._first_seen[path] in places
        }

    def count(
        self, read: int | None, reason: Reason, stop: Stop | None
    ) -> tuple[Result, Ballot | None]:
        """The result of the first `read` places, less its traces, and the winning ballot."""
        whole, tallies = self.whole(read), self.tallies(read)
        if not tallies:
            return Result(reason=reason), None
        holds = {path: stop is not None and stop(tally) for path, tally in tallies.items()}
        decided = all(holds.values())
        won = {
            path: stop.winner(tally) if stop and decided else tally.leader
            for path, tally in tallies.items()
        }
        if self._fields:
            self._fields.adopt(tallies, won)
            answer, winner, detail = self._fields.merge(whole.ballots, tallies, won)
        else:
            winner = next(ballot for ballot in whole.ballots if ballot.key == won[()])
            answer, detail = winner.answer, ""
        result = Result(
            answer=answer,
            decided=decided,
            agreement=min(tally.share(won[path]) for path, tally in tallies.items()),
            reason=reason,
            detail=detail,
            tally=whole.candidates(winner.key),
            fields=_by_field(tallies, won, holds),
        )
        return result, winner

    def _split(self, place: int, cells: Cells) -> None:
        self._cells[place] = cells
        for path in cells:
            self._first_seen[path] = min(place, self._first_seen.get(path, place))
            if path not in self._field_slots:
                self._field_slots[path] = {}
                self.columns.setdefault(path, list(self.columns[()]))
        for path, slots in self._field_slots.items():
            # A new field also needs a word from each earlier ballot, which lacks it.
            for other in [place] if slots else self._cells:
                key, value = PerField.column(self._cells[other], path)
                ballot = self._slots[other]
                assert ballot is not None
                slots[other] = replace(ballot, key=key, answer=value)
                self.columns[path][other] = key


def _by_field(
    tallies: Mapping[Path, Tally], won: Mapping[Path, Hashable], holds: Mapping[Path, bool]
) -> dict[str, FieldResult]:
    return {
        dotted(path): FieldResult(
            tally.candidates(won[path])[0].answer, tally.share(won[path]), holds[path]
        )
        for path, tally in tallies.items()
        if path and is_leaf(won[path]) and not is_leaf(won[path[:-1]])
    }
