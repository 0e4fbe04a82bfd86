"""The default stop rule: go on only while another vote is worth its cost."""

import math
from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import final

from asyncstop.rules.prospects import ANYONE, Column, Prospect
from asyncstop.rules.stopping import Stop, first_stop
from asyncstop.rules.tally import DEFAULT_BUDGET, Tally

# At the default budget. A larger one stretches `_SPAN` in proportion, and the others by its root.
_MARGIN = 3
"""The lead that ends a vote at its start."""
_SPAN = 45
"""The lead that is asked for shrinks along a line, which would reach 0 after this many traces."""
_PATIENCE = 20
"""A vote in which no two replies agree ends after this many traces."""

_MOST_TRIED = 4
"""With more pending traces than this, we assume the worst instead of trying each way."""


@dataclass(frozen=True, eq=False)
class _Votes:
    """The votes for the leader, the runner-up and all the rest, after `read` traces."""

    lead: int
    rival: int
    others: int
    read: int
    budget: int

    @cached_property
    def are_enough(self) -> bool:
        """Whether more would hardly change the chance that the leader is right."""
        scale = max(1.0, self.budget / DEFAULT_BUDGET)
        span = _SPAN * scale
        left = span - self.read - self.others / 2
        return (self.lead - self.rival) * span >= _MARGIN * math.sqrt(scale) * left

    @cached_property
    def are_clear(self) -> bool:
        """Whether the lead passes the standard deviation that this many votes would give a tie."""
        margin = self.lead - self.rival
        return margin > 0 and margin**2 > self.lead + self.rival + self.others

    @cached_property
    def decide(self) -> bool:
        return self.are_clear and (self.read == self.budget or self.are_enough)

    @cached_property
    def never_agree(self) -> bool:
        patience = _PATIENCE * math.sqrt(max(1.0, self.budget / DEFAULT_BUDGET))
        return self.lead <= 1 and self.read >= patience


_votes = lru_cache(maxsize=1 << 13)(_Votes)
"""Planning asks about the same few counts again and again."""


@final
@dataclass(frozen=True)
class DiminishingReturns(Stop):
    """Stop once more votes would hardly change the chance that the leader is right.

    It asks for a lead of 3 at first, and for less as the vote goes on, since two answers that stay
    close are about equally likely to be right. A lead that is clear, such as 3-0, 4-1 or 5-2, is a
    decision. One that is not, such as 9-7, ends the vote undecided with the reason ``futile``, and
    so do 20 traces of which no two agree. A `max_traces` above 40 makes it more careful: a
    unanimous vote takes 5 traces at 100, and 11 at 512.
    """

    counts_heads = True

    def __call__(self, tally: Tally, /) -> bool:
        return _votes(*tally.margin, len(tally.slots), tally.budget).decide

    def gives_up(self, tally: Tally) -> bool:
        votes = _votes(*tally.margin, len(tally.slots), tally.budget)
        return votes.are_enough or votes.never_agree

    # For both `are_enough` and `are_clear`, a pending trace does most good as a vote for the
    # leader, and most harm as one for the runner-up.

    def could_pick(self, prospect: Prospect) -> set[Hashable]:
        if not prospect.safe and _overtaken(prospect).decide:
            return {ANYONE}
        return {prospect.leader} if _after(prospect, won=prospect.pending).decide else set()

    def could_give_up(self, prospect: Prospect) -> set[Hashable]:
        pending = prospect.pending
        if _never_agree(prospect):
            return prospect.winners
        if not prospect.safe and (overtaken := _overtaken(prospect)).are_enough:
            return {ANYONE} if _may_be_unclear(overtaken, pending) else set()
        unclear = _may_be_unclear(_after(prospect, won=pending), pending)
        return {prospect.leader} if unclear else set()

    def must_hold(self, prospect: Prospect) -> bool:
        return prospect.safe and _after(prospect, lost=prospect.pending).decide

    def must_stop(self, prospect: Prospect) -> bool:
        if not prospect.safe:
            return False
        worst = _after(prospect, lost=prospect.pending)
        return worst.are_enough or (worst.never_agree and not prospect.pending)

    def forecast(self, column: Column, setbacks: int) -> int:
        def stops(here: Prospect, lead: int, rival: int) -> bool:
            hoped = _votes(lead, rival, here.others, here.read, column.tally.budget)
            return (lead >= rival and hoped.are_enough) or _never_agree(here)

        return first_stop(column, setbacks, stops)


def _after(prospect: Prospect, *, won: int = 0, lost: int = 0) -> _Votes:
    """The votes if the leader `won` some of the pending ones, and `lost` some to the runner-up."""
    lead, rival = prospect.lead + won, prospect.rival + lost
    return _votes(lead, rival, prospect.others, prospect.read, prospect.column.tally.budget)


def _never_agree(prospect: Prospect) -> bool:
    return prospect.read >= _PATIENCE and _after(prospect).never_agree


def _overtaken(prospect: Prospect) -> _Votes:
    """The votes if all the pending ones went to the runner-up."""
    lead, rival = prospect.rival + prospect.pending, prospect.lead
    return _votes(lead, rival, prospect.others, prospect.read, prospect.column.tally.budget)


@lru_cache(maxsize=1 << 12)
def _may_be_unclear(best: _Votes, pending: int) -> bool:
    """Whether votes could be enough and not clear, given the `best` that `pending` ones can do."""
    if not best.are_enough or pending > _MOST_TRIED:
        return best.are_enough
    for missed in range(pending + 1):
        for against in range(missed + 1):
            rival = best.rival + against
            # Third answers make a lead less clear and the end nearer, so all the rest give one.
            others = best.others + (missed - against if rival else 0)
            votes = _votes(best.lead - missed, rival, others, best.read, best.budget)
            if votes.are_enough and not votes.are_clear:
                return True
    return False
