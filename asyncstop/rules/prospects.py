"""What is known of a vote while some of its traces are still pending."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from enum import Enum
from itertools import chain, repeat
from typing import NamedTuple

from asyncstop.rules.tally import Tally, promote


class NoKey(Enum):
    """What stands in a `Column` where no key does."""

    PENDING = "a trace that is running, or was never launched"
    LOST = "a trace that failed, was truncated or could not be read"
    DROPPED = "a trace that we dropped or cancelled"
    ANYONE = "an answer that cannot be named yet"


PENDING, LOST, DROPPED, ANYONE = NoKey

FARTHEST = 64
"""No plan is made for what comes after this many pending traces."""


class Column(NamedTuple):
    """Every place of a vote, in counting order.

    Attributes:
        tally: The count of the leading places, which are all known.
        later: For each place after those, its key or a `NoKey`. Past its end, all are pending.
    """

    tally: Tally
    later: Sequence[Hashable] = ()

    def between(self, start: int, end: int) -> list[Hashable]:
        """The entries of these places."""
        slots = self.tally.slots
        known = [ballot.key if ballot else LOST for ballot in slots[start:end]]
        known += self.later[max(start - len(slots), 0) : max(end - len(slots), 0)]
        return known + [PENDING] * (end - start - len(known))


class Prospect(NamedTuple):
    """The count over the first `read` places of `column`.

    `lead`, `rival` and `others` are the known votes for the `leader`, the runner-up and the rest.
    `wins_ties` says that the leader's first vote is before any that could draw level with it.
    """

    column: Column
    read: int
    leader: Hashable
    lead: int
    rival: int
    others: int
    lost: int
    pending: int
    wins_ties: bool

    @property
    def is_last(self) -> bool:
        """Whether the budget ends here."""
        return self.read == self.column.tally.budget

    @property
    def safe(self) -> bool:
        """Whether the leader wins this count however the pending traces end."""
        return self.lead + self.wins_ties > self.rival + self.pending

    @property
    def winners(self) -> set[Hashable]:
        """Who could win a majority vote taken here."""
        return {self.leader if self.safe else ANYONE}

    def always(self, holds: Callable[[int, int, int], bool]) -> bool:
        """Whether ``holds(lead, rival, others)`` even if every pending trace dissents."""
        return self.safe and all(
            holds(self.lead, self.rival + self.pending - strays, self.others + strays)
            for strays in range(self.pending + 1)
        )


def prospects(column: Column) -> Iterator[Prospect]:
    """The prospect after each place that the column's tally has not counted."""
    tally, later = column
    start = len(tally.slots)
    ranks: dict[Hashable, tuple[int, int]] = {}

    def rank(key: Hashable) -> tuple[int, int]:
        return ranks.get(key) or tally.rank(key)

    top_two, others, lost, pending = tally.top_two, tally.margin[2], tally.lost, 0
    (lead, first), (rival, second) = rank(top_two[0]), rank(top_two[1])
    wins_ties = first > max(second, -start)
    for read, entry in zip(
        range(start + 1, tally.budget + 1), chain(later, repeat(PENDING)), strict=False
    ):
        if entry is PENDING:
            pending += 1
        elif isinstance(entry, NoKey):
            lost += entry is LOST
        else:
            before, order = rank(entry)
            ranks[entry] = before + 1, order if before else 1 - read
            votes = lead + rival + others + 1
            top_two = promote(entry, top_two, rank)
            (lead, first), (rival, second) = rank(top_two[0]), rank(top_two[1])
            others, wins_ties = votes - lead - rival, first > max(second, -start)
        yield Prospect(column, read, top_two[0], lead, rival, others, lost, pending, wins_ties)
