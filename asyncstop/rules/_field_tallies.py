"""The tallies of a vote on objects: one for each field, row and cell, nested as they are.

An object votes for its type in its own tally, and for each field's value in that field's tally. A
table votes for the type "table", for each row being present or missing, and for the row order. A
trace casts no vote inside a field that it lacks, or where its value has another type.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from itertools import product
from math import fsum
from statistics import median_low
from typing import Any, TypeAlias

from asyncstop._values import Comparer, is_free_text, is_text, kind, members
from asyncstop.rules.tally import Ballot, Tally

Cell: TypeAlias = tuple[str, Hashable]
Item: TypeAlias = frozenset[Cell]


class Mark(Enum):
    """Sentinel keys, which no value of the user's can equal."""

    NONE = "None, which is a value like any other"
    MISSING = "the object lacks this field, or the table this row"
    TABLE = "a list whose items have their own tallies"
    USUAL_ORDER = "the rows are in the order that most samples give"
    OTHER_ORDER = "the rows are in any other order"


@dataclass(frozen=True, slots=True)
class Object:
    """The key of an object, whose fields have their own tallies."""

    kind: Hashable


class Field:
    """One field, row or cell, or the whole answer.

    Args:
        like: A tally with the weights and the budget that this field's should have.

    Attributes:
        tally: Its ballots, each with this field's value as its answer.
        order: The vote on the order of its rows, if it is a table whose order counts.
    """

    def __init__(self, comparer: Comparer, like: Tally, *, is_row: bool = False) -> None:
        self.comparer = comparer
        self.tally = Tally((), like.weigh, like.budget)
        self.order: Tally | None = None
        self._is_row = is_row
        self._parts: dict[Hashable, dict[Hashable, Field]] = {}  # By this field's key, then label.
        self._history: list[tuple[bool, list[Hashable]]] = []  # Whether lost, and its labels.
        self._rows: _Rows | None = None
        self._usual_order: dict[Hashable, int] = {}

    def add(self, ballot: Ballot | None, value: Any = Mark.MISSING, *, lost: bool = False) -> None:
        """Count a trace that has `value` here."""
        key, parts = self._split(value) if ballot else (None, {})
        for label in parts:
            if label not in self._parts.setdefault(key, {}):
                self._parts[key][label] = self._new_part(key, label)
        self.tally.add(ballot and ballot.recast(key, value), lost=lost)
        self._history.append((lost, list(parts)))
        for shape, fields in self._parts.items():
            for label, field in fields.items():
                voter = ballot if shape == key else None
                field.add(voter, parts.get(label, Mark.MISSING), lost=lost)
        if self._rows and not self.comparer.is_unordered:
            self._count_order()

    def parts(self, key: Hashable) -> dict[Hashable, "Field"]:
        """The fields or rows under this field if `key` wins. Rows are in the majority's order."""
        parts = self._parts.get(key, {})
        if key is Mark.TABLE and self._rows:
            return {row: parts[row] for row in self._rows.order}
        return parts

    def awaited(self) -> Iterator[Tally]:
        """The tallies that must settle: those of the leading values, except for free text."""
        if not self.is_free_text:
            yield self.tally
        if self.order and self.tally.leader is Mark.TABLE:
            yield self.order
        for part in self._parts.get(self.tally.leader, {}).values():
            yield from part.awaited()

    @property
    def is_free_text(self) -> bool:
        """Whether it is text that hardly ever repeats, so that more votes would not settle it."""
        tally = self.tally
        return is_free_text(tally.margin[0], len(tally.ballots)) and any(
            is_text(ballot.answer) for ballot in tally.firsts.values()
        )

    def usual_size(self, key: Hashable) -> int:
        """How many rows, or fields, the traces that voted for `key` usually have."""
        votes = zip(self.tally.slots, self._history, strict=True)
        return median_low(len(labels) for b, (_, labels) in votes if b and b.key == key)

    def _split(self, value: Any) -> tuple[Hashable, dict[Hashable, Any]]:
        """What `value` votes for here, and its parts by label."""
        if value is Mark.MISSING or value is None:
            return value or Mark.NONE, {}
        if (fields := self.comparer.fields(value)) is not None:
            return Object(kind(value)), fields
        if not self._is_table(value):
            return self.comparer.key(value), {}
        self._rows = self._rows or _Rows(ordered=not self.comparer.is_unordered)
        rows = self._rows.align([_cells(self.comparer, item) for item in value])
        return Mark.TABLE, dict(zip(rows, value, strict=True))

    def _is_table(self, value: Any) -> bool:
        comparer = self.comparer
        if not isinstance(value, list | tuple) or self._is_row:
            return False
        has_objects = bool(value) and all(members(item) is not None for item in value)
        return comparer.is_unordered or (
            has_objects and not comparer.is_in(comparer.options.ordered)
        )

    def _new_part(self, key: Hashable, label: Hashable) -> "Field":
        """A new field or row, counted as missing from the earlier traces."""
        is_row = key is Mark.TABLE
        comparer = self.comparer if is_row else self.comparer.field(label)
        part = Field(comparer, self.tally, is_row=is_row)
        for ballot, (lost, _) in zip(self.tally.slots, self._history, strict=True):
            part.add(ballot if ballot and ballot.key == key else None, lost=lost)
        return part

    def _count_order(self) -> None:
        """Count whether each trace lists the winning rows that it has in their usual order."""
        rows = self.parts(Mark.TABLE).items()
        kept = (row for row, field in rows if field.tally.leader is not Mark.MISSING)
        usual = {row: position for position, row in enumerate(kept)}
        if self.order is None or usual != self._usual_order:
            self.order, self._usual_order = Tally((), self.tally.weigh, self.tally.budget), usual
        for at in range(len(self.order.slots), len(self.tally.slots)):
            ballot, (lost, listed) = self.tally.slots[at], self._history[at]
            positions = [usual[row] for row in listed if row in usual]
            key = Mark.USUAL_ORDER if positions == sorted(positions) else Mark.OTHER_ORDER
            vote = ballot.recast(key, None) if ballot and ballot.key is Mark.TABLE else None
            self.order.add(vote, lost=lost)


def _cells(comparer: Comparer, value: Any) -> Item:
    """The plain values in a row, each with its field's name."""
    if not (fields := comparer.fields(value)):
        return frozenset([(comparer.name, comparer.key(value))])
    return frozenset().union(*(_cells(comparer.field(k), v) for k, v in fields.items()))


_COMMON = 16
"""A value shared by more unmatched rows than this is too common to identify a row."""

_NEARBY = 8
_SKIPS = sorted(product(range(_NEARBY), repeat=2), key=sum)


class _Rows:
    """The rows seen so far, numbered as they first appeared, and the values that each has had.

    Args:
        ordered: Whether the samples are expected to list the rows in the same order.

    Attributes:
        order: The rows, each before those that most samples put after it.
    """

    def __init__(self, *, ordered: bool) -> None:
        self.order: list[int] = []
        self._ordered = ordered
        self._versions: list[Counter[Item]] = []
        self._cells: list[Counter[Cell]] = []
        self._positions: list[dict[int, int]] = []  # For each row, by sample.
        self._samples = 0
        # Each row stands here as its first version, so that repeated rows count once.
        self._rows_with: defaultdict[Cell, set[Item]] = defaultdict(set)

    def align(self, items: Sequence[Item]) -> list[int]:
        """The row of each item: an identical row, or else a similar one, or else a new one."""
        found = self._match_in_order(items) if self._ordered else {}
        self._match_identical(items, found)
        self._match_similar(items, found)
        self._samples += 1
        rows = [self._put(item, at, found.get(at)) for at, item in enumerate(items)]
        self._sort()
        return rows

    def _match_in_order(self, items: Sequence[Item]) -> dict[int, int]:
        """Rows by item position, found by walking both lists and skipping as little as possible.

        This keeps repeated rows in step. `difflib` would take the longest run, however far away.
        """
        usual = [self._versions[row].most_common(1)[0][0] for row in self.order]
        found: dict[int, int] = {}
        at = rank = 0
        while at < len(items) and rank < len(usual):
            for ours, theirs in _SKIPS:
                item, row = at + ours, rank + theirs
                if item < len(items) and row < len(usual) and items[item] == usual[row]:
                    at, rank = item, row
                    found[at] = self.order[rank]
                    break
            at, rank = at + 1, rank + 1
        return found

    def _match_identical(self, items: Sequence[Item], found: dict[int, int]) -> None:
        """Add to `found` the items that a free row has had before, using the oldest such row."""
        taken = set(found.values())
        rows_of: defaultdict[Item, list[int]] = defaultdict(list)
        for row in reversed(range(len(self._versions))):
            for version in self._versions[row]:
                rows_of[version].append(row)
        for at, item in enumerate(items):
            while at not in found and rows_of[item]:
                if (row := rows_of[item].pop()) not in taken:
                    found[at] = row
                    taken.add(row)

    def _match_similar(self, items: Sequence[Item], found: dict[int, int]) -> None:
        """Add the other items to `found`, the most similar pairs first."""
        free = set(self.order).difference(found.values())
        by_cell: defaultdict[Cell, list[int]] = defaultdict(list)
        for row in free:
            for cell in self._cells[row]:
                by_cell[cell].append(row)
        pairs = []
        for at in set(range(len(items))).difference(found):
            rows = {row for c in items[at] if len(by_cell[c]) <= _COMMON for row in by_cell[c]}
            rows |= free.intersection(self.order[max(at - _NEARBY, 0) : at + _NEARBY])
            pairs += [
                (-similarity, abs(self._mean_position(row) - at), at, row)
                for row in rows
                if (similarity := self._similarity(items[at], row))
            ]
        for *_, at, row in sorted(pairs):
            if at not in found and row in free:
                found[at] = row
                free.remove(row)

    def _similarity(self, item: Item, row: int) -> float:
        """Higher for more shared values, rarer ones, and ones that the row has had more often.

        It is 0 unless they share a text that no other row has had, or most of what tells rows
        apart. In doubt they stay apart: a misread row is then outvoted, but a merged one is lost.
        """
        had = self._cells[row]
        rarity = {cell: 1 / (len(self._rows_with[cell]) or 1) for cell in item}
        shared = [cell for cell in item if cell in had]
        named = any(isinstance(cell[1], str) and rarity[cell] == 1 for cell in shared)
        if 2 * fsum(map(rarity.__getitem__, shared)) <= fsum(rarity.values()) and not named:
            return 0.0
        return fsum(had[cell] * (1 + rarity[cell]) for cell in shared)

    def _put(self, item: Item, position: int, row: int | None) -> int:
        if row is None:
            row = len(self._cells)
            self._versions.append(Counter())
            self._cells.append(Counter())
            self._positions.append({})
        self._cells[row].update(item)
        self._versions[row][item] += 1
        for cell in item:
            self._rows_with[cell].add(next(iter(self._versions[row])))
        self._positions[row][self._samples] = position
        return row

    def _sort(self) -> None:
        self.order = order = sorted(range(len(self._cells)), key=self._mean_position)
        # A missing row shifts the positions of the others, so neighbours are compared directly.
        for at in range(1, len(order) if self._ordered else 0):
            while at and self._precedes(order[at], order[at - 1]):
                order[at - 1], order[at] = order[at], order[at - 1]
                at -= 1

    def _mean_position(self, row: int) -> float:
        positions = self._positions[row]
        return sum(positions.values()) / len(positions)

    def _precedes(self, row: int, other: int) -> bool:
        ours, theirs = self._positions[row], self._positions[other]
        both = ours.keys() & theirs.keys()
        return 2 * sum(ours[sample] < theirs[sample] for sample in both) > len(both)
