"""The tallies of a vote on objects: one for each field, row and cell, nested as they are.

An object votes for its type in its own tally, and then for each field in that field's. A table
votes for being one, and then each row is present or missing. A trace has no say below a place
where it has something else, or nothing.
"""

from collections.abc import Hashable, Iterator
from statistics import median_low
from typing import Any

from asyncstop.rules._fields.comparing import Comparison, Mark, Object, join
from asyncstop.rules._fields.rows import Rows
from asyncstop.rules.tally import Ballot, Tally


class Field:
    """One field, row or cell, or the whole answer.

    Attributes:
        name: Its dotted path, with no row numbers.
        tally: Its ballots, each with this field's value as its answer.
    """

    def __init__(self, name: str, how: Comparison, like: Tally, *, is_row: bool = False) -> None:
        self.name = name
        self.tally = Tally((), like.weigh, like.budget)
        self._how, self._is_row = how, is_row
        self._parts: dict[Hashable, dict[Hashable, Field]] = {}  # By this field's key, then label.
        self._rows: Rows | None = None
        self._lost: list[bool] = []
        self._sizes: dict[Hashable, list[int]] = {}

    def add(self, ballot: Ballot | None, value: Any = Mark.MISSING, *, lost: bool = False) -> None:
        """Count a trace that has `value` here."""
        key, parts = self._split(value) if ballot else (None, {})
        for label in parts:
            if label not in self._parts.setdefault(key, {}):
                self._parts[key][label] = self._new_part(key, label)
        self.tally.add(ballot and ballot.recast(key, value), lost=lost)
        self._lost.append(lost)
        self._sizes.setdefault(key, []).append(len(parts))
        for shape, fields in self._parts.items():
            for label, field in fields.items():
                voter = ballot if shape == key else None
                field.add(voter, parts.get(label, Mark.MISSING), lost=lost)

    def parts(self, key: Hashable) -> dict[Hashable, "Field"]:
        """The fields or rows that this has if `key` wins it. Rows are in their usual order."""
        parts = self._parts.get(key, {})
        if key is Mark.TABLE and self._rows:
            return {row: parts[row] for row in self._rows.in_order()}
        return parts

    def in_play(self) -> Iterator["Field"]:
        """This, and every part that the leading values have."""
        yield self
        for part in self._parts.get(self.tally.leader, {}).values():
            yield from part.in_play()

    @property
    def is_free_text(self) -> bool:
        """Whether it is text that hardly ever comes out the same, so that voting is no use.

        An address may be misread a few times and still settle, so short text gets more chances.
        """
        ballots, lead = self.tally.ballots, self.tally.margin[0]
        if len(ballots) < 3 or (lead > 1 and 3 * lead >= len(ballots)):
            return False
        return _is_text(value := self.tally.firsts[self.tally.top_two[0]].answer) and (
            len(ballots) >= 6 or len(str(value).split()) >= 8
        )

    def usual_size(self, key: Hashable) -> int:
        """How many rows, or fields, the traces that voted for `key` usually have."""
        return median_low(self._sizes[key])

    def _split(self, value: Any) -> tuple[Hashable, dict[Hashable, Any]]:
        """What `value` votes for here, and its parts by label."""
        if value is Mark.MISSING:
            return value, {}
        key = self._how.shape(value, self.name, is_row=self._is_row)
        if key is not Mark.TABLE:
            return key, (isinstance(key, Object) and self._how.fields(value, self.name)) or {}
        self._rows = self._rows or Rows()
        rows = self._rows.align([self._how.cells(item, self.name) for item in value])
        return key, dict(zip(rows, value, strict=True))

    def _new_part(self, key: Hashable, label: Hashable) -> "Field":
        """A field that no earlier trace has, with their word on it."""
        is_row = key is Mark.TABLE
        name = self.name if is_row else join(self.name, label)
        part = Field(name, self._how, self.tally, is_row=is_row)
        for ballot, lost in zip(self.tally.slots, self._lost, strict=True):
            part.add(ballot if ballot and ballot.key == key else None, lost=lost)
        return part


def _is_text(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and all(isinstance(item, str) for item in value)
    return isinstance(value, str)
