"""What the pending traces of a vote can still change.

The reference reads traces in order and stops at some place. Walking the places after the known
prefix, we ask at each what it might do there if the pending traces so far went any way at all.
Each place is judged at its own worst, so the conclusions are safe, if now and then late.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from asyncstop.rules import Abstain, Stop
from asyncstop.rules._prospect import ANYONE, Column, Prospect, prospects


@dataclass(frozen=True, slots=True)
class Outlook:
    """Bounds on how a vote can end.

    Attributes:
        needed: This many traces will be read, whatever happens.
        horizon: No more than this many will be.
        settled: Every outcome gives the same majority winner.
        hopeless: Every outcome abstains.
    """

    needed: int
    horizon: int
    settled: bool = False
    hopeless: bool = False


def look_ahead(
    columns: Sequence[Column],
    prefix: int,
    launched: int,
    stop: Stop | None,
    abstain: Abstain | None,
    *,
    majority: bool,
) -> Outlook:
    """The outlook of a vote whose first `prefix` places are known and did not stop it."""
    budget = len(columns[0])
    # Anything that reads more of the tally than who leads has to wait for the prefix.
    may_settle = bool(stop) and majority and len(columns) == 1 and abstain is None
    winners: set[Hashable] = set()
    needed = budget
    hopeless = abstain is not None
    for here in zip(*(prospects(column, prefix) for column in columns), strict=True):
        first = here[0]
        picks = [stop.could_pick(prospect) if stop else set() for prospect in here]
        may_stop = all(picks)
        winners |= picks[0]
        uncatchable = first.lead + first.pending >= first.rival + budget - first.read
        if may_stop or (may_settle and uncatchable):
            needed = min(needed, first.read)
        last = first.read == budget
        if abstain and (may_stop or (last and not (stop and abstain.undecided))):
            hopeless = hopeless and not all(_may_pass(p, abstain, majority) for p in here)
        if stop and may_stop and all(map(stop.must_hold, here)):
            break
        if last:
            winners |= first.winners
        may_settle_now = may_settle and len(winners) < 2 and ANYONE not in winners
        if first.read >= max(launched, needed) and not may_settle_now and not hopeless:
            return Outlook(needed, budget)
    settled = may_settle and len(winners) == 1 and ANYONE not in winners
    return Outlook(needed, first.read, settled, hopeless)


def _may_pass(prospect: Prospect, abstain: Abstain, majority: bool) -> bool:
    best = prospect.lead + prospect.pending
    votes = best + prospect.rival + prospect.others
    return votes >= abstain.min_votes and (not majority or best / votes >= abstain.min_agreement)
