"""Finds which item of one sample's list is which row of a table, whatever their order."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence, Set
from math import fsum
from statistics import fmean
from typing import TypeAlias

Cell: TypeAlias = tuple[str, Hashable]

_COMMON = 16
"""A value that more rows than this have had says too little to look rows up by."""

_NEARBY = 8


class Rows:
    """The rows seen so far, numbered as they first appeared, and the values that each has had."""

    def __init__(self) -> None:
        self._cells: list[Counter[Cell]] = []
        self._positions: list[dict[int, int]] = []  # For each row, by sample.
        self._samples = 0
        self._holders: defaultdict[Cell, list[int]] = defaultdict(list)

    def align(self, items: Sequence[Set[Cell]]) -> list[int]:
        """The row of each item. The likest pairs go first, and an item like no row starts one."""
        pairs = [
            (-likeness, abs(self._last_position(row) - position), position, row)
            for position, cells in enumerate(items)
            for row in self._candidates(cells, position)
            if (likeness := self._likeness(cells, row))
        ]
        found: dict[int, int] = {}
        taken: set[int] = set()
        for *_, position, row in sorted(pairs):
            if position not in found and row not in taken:
                found[position] = row
                taken.add(row)
        self._samples += 1
        return [self._put(cells, at, found.get(at)) for at, cells in enumerate(items)]

    def in_order(self) -> list[int]:
        """The rows, each before those that most samples put after it."""
        order = sorted(
            range(len(self._cells)), key=lambda row: fmean(self._positions[row].values())
        )
        # Rows that some samples lack shift the positions of others, so neighbours are checked.
        for place in range(1, len(order)):
            while place and self._precedes(order[place], order[place - 1]):
                order[place - 1], order[place] = order[place], order[place - 1]
                place -= 1
        return order

    def _precedes(self, row: int, other: int) -> bool:
        ours, theirs = self._positions[row], self._positions[other]
        both = ours.keys() & theirs.keys()
        return 2 * sum(ours[sample] < theirs[sample] for sample in both) > len(both)

    def _last_position(self, row: int) -> int:
        return next(reversed(self._positions[row].values()))

    def _candidates(self, cells: Set[Cell], position: int) -> set[int]:
        holders = [self._holders.get(cell, []) for cell in cells]
        rows = {row for each in holders if len(each) <= _COMMON for row in each}
        if not any(0 < len(each) <= 2 for each in holders):
            rows.update(
                range(max(position - _NEARBY, 0), min(position + _NEARBY, len(self._cells)))
            )
        return rows

    def _likeness(self, cells: Set[Cell], row: int) -> float:
        """Higher for more shared values, rarer ones, and ones that the row has had more often.

        It is 0 unless they share a text that no other row has had, or most of what tells rows
        apart. In doubt they stay apart: a misread row is then outvoted, but a merged one is lost.
        """
        had = self._cells[row]
        rarity = {cell: 1 / len(self._holders.get(cell, [row])) for cell in cells}
        shared = [cell for cell in cells if cell in had]
        named = any(isinstance(key, str) and self._holders[f, key] == [row] for f, key in shared)
        if 2 * fsum(map(rarity.__getitem__, shared)) <= fsum(rarity.values()) and not named:
            return 0.0
        return fsum(had[cell] * (1 + rarity[cell]) for cell in shared)

    def _put(self, cells: Set[Cell], position: int, row: int | None) -> int:
        if row is None:
            row = len(self._cells)
            self._cells.append(Counter())
            self._positions.append({})
        for cell in cells:
            if cell not in self._cells[row]:
                self._holders[cell].append(row)
        self._cells[row].update(cells)
        self._positions[row][self._samples] = position
        return row
