"""A vote with traces still pending, and the counts that it could have at each position.

A trace's *position* is its index in counting order.
"""

import operator
from collections.abc import Hashable, Iterator, Sequence
from enum import Enum
from functools import partial
from itertools import takewhile

import msgspec

from asyncstop.rules.tally import Counts, Tally


class NoKey(Enum):
    """What a position holds if it has no vote."""

    PENDING = "a trace that is running, or was never launched"
    LOST = "a trace that failed, was truncated or could not be read"
    DROPPED = "a trace that was pruned or cancelled"


PENDING, LOST, DROPPED = NoKey

MAX_PENDING = 64
"""The look-ahead and the schedule stop after this many pending traces."""

_counts = partial(tuple.__new__, Counts)
"""`Counts._make` at twice the speed, since the look-ahead makes thousands."""


class Position(msgspec.Struct):
    """What is known of the first `read` traces of `vote`, of which some are `pending`.

    `lead`, `rival` and `others` are the known votes for the `leader`, the runner-up and the rest.
    `wins_ties` says that the leader's first vote is earlier than that of any possible runner-up.
    """

    vote: "PartialVote"
    read: int
    pending: int
    leader: Hashable
    lead: int
    rival: int
    others: int
    lost: int
    wins_ties: bool

    @property
    def is_last(self) -> bool:
        """Whether the budget ends here."""
        return self.read == self.vote.budget

    @property
    def is_safe(self) -> bool:
        """Whether the leader still leads here however the pending traces end."""
        return self.lead + self.wins_ties > self.rival + self.pending

    def counts(self, lead: int = 0, rival: int = 0, others: int = 0) -> Counts:
        """The counts here if the pending traces add these votes. The two leaders may swap."""
        lead, rival, others = self.lead + lead, self.rival + rival, self.others + others
        while others and not (lead and rival):  # Then one of them is in the top two.
            lead, rival, others = lead or rival, 1, others - 1
        if lead < rival:
            lead, rival = rival, lead
        return _counts((lead, rival, others, self.read, self.vote.budget))

    def extremes(self) -> Iterator[Counts]:
        """The counts if all pending traces agree, all oppose, all scatter or are all lost."""
        if self.pending:
            yield self.counts(lead=self.pending)
            yield self.counts(rival=self.pending)
            yield self.counts(others=self.pending)
        yield self.counts()

    def outcomes(self) -> Iterator[Counts]:
        """Every `Counts` that is possible here, and a few that are not.

        New votes never lower the top count, the second count or the sum of the rest, whichever
        answers they go to. So it is enough to share them among those three in every way.
        """
        lead, rival, others, pending = self.lead, self.rival, self.others, self.pending
        for first in range(lead, lead + pending + 1):
            left = pending - (first - lead)
            for second in range(rival, min(rival + left, first) + 1):
                most = left - (second - rival) if second else 0
                for rest in range(others, others + most + 1):
                    yield _counts((first, second, rest, self.read, self.vote.budget))

    def keeps_lead(self, counts: Counts) -> bool:
        """Whether `leader` is surely the commonest answer, if these turn out to be the counts."""
        only_caught_up = counts.lead == self.lead and counts.others == self.others
        return counts.rival < self.lead or (only_caught_up and self.wins_ties)


class PartialVote:
    """The traces of a vote in counting order, with gaps where they are pending.

    Attributes:
        tally: The count of the leading traces, which have no gap.
        later: For each position after those, its key or a `NoKey`. Past its end, all are pending.
    """

    def __init__(self, tally: Tally, later: Sequence[Hashable] = ()) -> None:
        self.tally, self.later = tally, later
        self.counted, self.budget = len(tally.slots), tally.budget
        self._known = self._known_positions()

    def between(self, start: int, end: int) -> list[Hashable]:
        """The entries from index `start` up to `end`."""
        known = [ballot.key if ballot else LOST for ballot in self.tally.slots[start:end]]
        known += self.later[max(start - self.counted, 0) : max(end - self.counted, 0)]
        return known + [PENDING] * (end - start - len(known))

    def same_until(self, earlier: "PartialVote | None") -> int:
        """How many leading traces are surely as they were in an `earlier` state of the vote."""
        if earlier is None or earlier.counted != self.counted:
            return 0
        return self.counted + sum(takewhile(bool, map(operator.is_, self.later, earlier.later)))

    def at(self, read: int) -> Position:
        """The position after `read` traces, which is no less than `counted`."""
        if (unknown := read - self.counted - len(self.later)) <= 0:
            return Position(self, read, *self._known[read - self.counted])
        here = Position(self, read, *self._known[-1])
        here.pending += unknown
        return here

    def ahead(self, start: int = 0, end: int | None = None) -> Iterator[Position]:
        """The positions that are not counted yet, from `start` to `end` or the budget."""
        end = self.budget if end is None else end
        return map(self.at, range(max(start, self.counted + 1), end + 1))

    def _known_positions(self) -> list[tuple[int, Hashable, int, int, int, int, bool]]:
        """The fields of the counted position, and of one more for each entry of `later`."""
        tally, start = self.tally, self.counted
        ranks: dict[Hashable, tuple[int, int]] = {}  # As `Tally.rank`, with the later votes.
        leader, (first, second) = tally.top_two[0], map(tally.rank, tally.top_two)
        votes, lost, pending = len(tally.ballots), tally.lost, 0
        positions = []
        for read, entry in enumerate([DROPPED, *self.later], start):
            if entry is PENDING:
                pending += 1
            elif entry is LOST:
                lost += 1
            elif entry is not DROPPED:
                votes += 1
                before, order = ranks.get(entry) or tally.rank(entry)
                rank = ranks[entry] = before + 1, order if before else 1 - read
                if entry == leader:
                    first = rank
                elif rank > first:
                    leader, first, second = entry, rank, first
                elif rank > second:
                    second = rank
            lead, rival = first[0], second[0]
            wins_ties = first[1] > second[1] and first[1] > -start
            positions.append((pending, leader, lead, rival, votes - lead - rival, lost, wins_ties))
        return positions
