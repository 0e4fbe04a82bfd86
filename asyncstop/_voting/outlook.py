"""What the pending traces of a vote can still change.

The reference reads traces in order and ends at some place. Walking the places after those that are
counted, we ask at each what it might do there if the pending traces so far went any way at all.
Each place is judged at its own worst, so the conclusions are safe, if now and then late.
"""

from collections.abc import Hashable
from dataclasses import dataclass

from asyncstop._voting.copies import STOP_AFTER
from asyncstop.rules import Abstain, Stop
from asyncstop.rules.prospects import ANYONE, FARTHEST, Column, Prospect, prospects

GIVE_UP_AFTER = 8
"""With a stop rule, the run ends if none of this many first traces is readable or dropped."""


@dataclass(frozen=True, slots=True)
class Outlook:
    """Bounds on how a vote can end.

    Attributes:
        needed: This many traces will be read, whatever happens.
        horizon: No more than this many will be.
        settled: Every outcome gives the same winner, and withholds it in none.
        hopeless: Every outcome abstains.
        effort: How many places were looked at to tell.
    """

    needed: int
    horizon: int
    settled: bool = False
    hopeless: bool = False
    effort: int = 0


@dataclass(frozen=True, slots=True)
class Endings:
    """The ways in which a vote can end.

    Attributes:
        predictable: Whether the winner is the commonest key.
        may_be_empty: Whether the first `GIVE_UP_AFTER` traces may all turn out to be lost.
        copies_until: The replies up to this place may all turn out to be copies.
    """

    stop: Stop | None
    abstain: Abstain | None
    predictable: bool
    may_be_empty: bool = False
    copies_until: int = 0

    @property
    def may_settle(self) -> bool:
        """Whether the result can be known early. Most tests of abstention read the whole tally."""
        plain = self.abstain is None or self.abstain.asks_only_a_decision
        return self.stop is not None and self.predictable and plain

    def could_end(self, prospect: Prospect) -> bool:
        """Whether the stop rule, the budget or a lack of votes might end the vote here."""
        if prospect.is_last or (self.may_be_empty and prospect.read == GIVE_UP_AFTER):
            return True
        stop = self.stop
        return stop is not None and bool(stop.could_pick(prospect) or stop.could_give_up(prospect))

    def must_end(self, prospect: Prospect) -> bool:
        """Whether they will, if the vote gets here."""
        return prospect.is_last or (self.stop is not None and self.stop.must_stop(prospect))

    def outcomes(self, prospect: Prospect) -> set[Hashable]:
        """Who might win if the vote `could_end` here. ANYONE also stands for no answer."""
        assert self.stop is not None
        undecided = self.stop.could_give_up(prospect)
        if prospect.is_last and not self.stop.must_hold(prospect):
            undecided = prospect.winners
        if self.may_be_empty and prospect.read >= GIVE_UP_AFTER:
            return {ANYONE}
        if self.abstain and (undecided or self._may_be_spoilt(prospect)):
            return {ANYONE}
        return self.stop.could_pick(prospect) | undecided

    def outcomes_of_copies(self, prospect: Prospect) -> set[Hashable]:
        """Who might win if the vote ended here on finding copies."""
        if not STOP_AFTER <= prospect.read <= self.copies_until:
            return set()
        return {prospect.leader if prospect.lead and not self.abstain else ANYONE}

    def could_pass(self, prospect: Prospect) -> bool:
        """Whether an answer might be given, if the vote `could_end` here."""
        stop, abstain = self.stop, self.abstain
        assert abstain is not None
        if stop and abstain.undecided and not stop.could_pick(prospect):
            return False
        best = prospect.lead + prospect.pending
        votes = best + prospect.rival + prospect.others
        if votes < abstain.min_votes:
            return False
        return not self.predictable or best / (votes + prospect.lost) >= abstain.min_agreement

    def is_uncatchable(self, prospect: Prospect) -> bool:
        """Whether the leader might be too far ahead here for the rest of the budget to matter."""
        left = prospect.column.tally.budget - prospect.read
        ahead = prospect.lead + prospect.pending >= prospect.rival + left
        return ahead and self.may_settle and self.abstain is None

    def _may_be_spoilt(self, prospect: Prospect) -> bool:
        """Whether the rule might hold here on copies, or with more traces lost than won."""
        assert self.stop is not None
        most_won = min(
            prospect.pending, (prospect.lost + prospect.pending - prospect.lead - 1) // 2
        )
        outnumbered = most_won >= 0 and self.stop.could_pick(prospect._replace(pending=most_won))
        return bool(outnumbered) or prospect.read <= self.copies_until


def look_ahead(column: Column, endings: Endings, launched: int) -> Outlook:
    """The outlook of a vote that has `launched` traces, and has not ended on those counted."""
    start, budget = len(column.tally.slots), column.tally.budget
    needed = budget
    winners: set[Hashable] = set() if endings.may_settle else {ANYONE}
    hopeless = endings.abstain is not None
    ahead = prospects(column)
    for here in ahead:
        ends = endings.could_end(here)
        if ends or here.pending >= FARTHEST or endings.is_uncatchable(here):
            needed = min(needed, here.read)
        if _is_one(winners):
            winners |= endings.outcomes_of_copies(here)
            winners |= endings.outcomes(here) if ends else set()
        hopeless = hopeless and not (ends and endings.could_pass(here))
        if ends and endings.must_end(here):
            return Outlook(needed, here.read, _is_one(winners), hopeless, here.read - start)
        if here.read >= needed and not (hopeless or _is_one(winners)):
            break
    # All that is left to learn is whether some of the launched traces will never be read.
    while here.read < launched and here.pending < FARTHEST:
        if endings.must_end(here := next(ahead)):
            return Outlook(needed, here.read, effort=here.read - start)
    return Outlook(needed, budget, effort=here.read - start)


def _is_one(winners: set[Hashable]) -> bool:
    return len(winners) < 2 and ANYONE not in winners
