"""The look-ahead: what the pending traces of a vote can still change.

The sequential algorithm reads traces in order and ends at some position. For each position after
those that are counted, we ask the stop rule about every count that the pending traces could produce
there. Nothing is assumed about the rule. Extreme counts are tried first, since they usually answer
the question at once. With too many pending traces to try every count, the worst is assumed.
"""

from collections.abc import Callable
from typing import NamedTuple

from asyncstop._voting import copies
from asyncstop.results import Reason
from asyncstop.rules import Abstain
from asyncstop.rules.counting import Count
from asyncstop.rules.partial import MAX_PENDING, PartialVote, Position
from asyncstop.rules.stopping import CONTINUE, CONTINUES, DECIDE, GIVE_UP, Verdicts
from asyncstop.rules.tally import Counts

GIVE_UP_AFTER = 8
"""With a stop rule, the run ends if none of this many first traces is readable or dropped."""

MOST_TO_PROVE = 20
"""The most pending traces for which every outcome is tried. That is up to 1,771 outcomes."""

_MOST_TO_PLAN = 8
"""The same limit for checks that affect only the schedule. Above it, only extremes are tried."""


class Bounds(NamedTuple):
    """Bounds on how a vote can end.

    Attributes:
        needed: The fewest traces that will be read. An estimate, unless the vote has `settled`.
        horizon: The most traces that will be read.
        ending: Why the vote can end now, if it can.
    """

    needed: int
    horizon: int
    ending: Reason | None = None

    @property
    def settled(self) -> bool:
        """Whether every outcome gives the same winner, and none abstains."""
        return self.ending in (Reason.DECIDED, Reason.SETTLED)


class LookAhead:
    """The look-ahead of one vote. Its bounds only tighten, so it keeps them between calls.

    The attributes say what else could end the vote, or delay its end. The caller updates them.

    Attributes:
        may_be_empty: The first `GIVE_UP_AFTER` traces may all turn out to be lost.
        copies_until: The replies up to this position may all turn out to be copies.
        awaits_members: The vote cannot stop yet, because it awaits a member of the ensemble.
    """

    may_be_empty = awaits_members = False
    copies_until = _goes_on_until = 0
    _last_vote: PartialVote | None = None

    def __init__(self, count: Count, abstain: Abstain | None) -> None:
        self._rule, self._abstain = count.guide, abstain
        self._unweighted = count.is_predictable
        self._needed, self._horizon = 0, count.tally.budget
        # Whether the result can be known early. Most tests of abstention read the final tally.
        is_plain = abstain is None or abstain.asks_only_a_decision
        self.may_settle = self._rule is not None and self._unweighted and is_plain

    def bounds(self, vote: PartialVote, launched: int) -> Bounds:
        """Find the earliest and latest ends of `vote`, and whether it can end now.

        It can if every outcome of the pending traces gives the same winner, or every outcome
        abstains. The traces counted so far must not have ended it.
        """
        if not self.awaits_members:
            self._horizon = self._find_horizon(vote, launched)
        self._needed = self._find_needed(vote)
        if not self.awaits_members and self._has_one_winner(vote.at(self._horizon)):
            decided = not any(map(self._could_be_undecided, vote.ahead(end=self._horizon)))
            if decided or self._abstain is None:
                ending = Reason.DECIDED if decided else Reason.SETTLED
                return Bounds(self.first_end(vote), self._horizon, ending)
        # Later positions are likelier to pass, so they are tried first.
        backwards = map(vote.at, range(self._horizon, vote.counted, -1))
        if self._abstain and not any(map(self._could_pass, backwards)):
            return Bounds(self._needed, self._horizon, Reason.HOPELESS)
        return Bounds(self._needed, self._horizon)

    def first_end(self, vote: PartialVote) -> int:
        """The first position at which the vote could end."""
        ends = (here for here in vote.ahead() if self.could_end(here) or self._may_be_copies(here))
        return next(ends).read

    def could_end(self, here: Position, *, proved: bool = True) -> bool:
        """Whether the stop rule, the budget or a lack of votes might end the vote here."""
        if here.is_last or (self.may_be_empty and here.read == GIVE_UP_AFTER):
            return True
        return self._could(here, lambda _, verdicts: verdicts != CONTINUES, proved=proved)

    def must_end(self, here: Position, *, proved: bool = True) -> bool:
        """Whether every outcome that reaches this position ends the vote."""
        if CONTINUE in self.verdicts(here.counts(), here):  # The usual case, so it is tried first.
            return here.is_last
        return here.is_last or not self._could(
            here, lambda _, said: CONTINUE in said, proved=proved
        )

    def verdicts(self, counts: Counts, here: Position) -> Verdicts:
        """What the stop rule might say of these counts."""
        return self._rule.possible(counts, here) if self._rule and counts.lead else CONTINUES

    def _could(
        self, here: Position, test: Callable[[Counts, Verdicts], bool], *, proved: bool = True
    ) -> bool:
        """Whether some outcome of the pending traces might pass `test`.

        With too many pending traces to try every outcome, it returns `proved`: True is the safe
        answer, and False is a guess that is good enough for the schedule.
        """
        for counts in here.extremes():
            if test(counts, self.verdicts(counts, here)):
                return True
        if here.pending <= 1 or self._rule is None:
            return False  # The extremes cover every case.
        if here.pending > (MOST_TO_PROVE if proved else _MOST_TO_PLAN):
            return proved
        return any(test(counts, self.verdicts(counts, here)) for counts in here.outcomes())

    def _find_horizon(self, vote: PartialVote, launched: int) -> int:
        # Where the vote could go on last time, it still can, up to the first changed trace.
        start = min(self._goes_on_until, vote.same_until(self._last_vote)) + 1
        self._last_vote, self._goes_on_until = vote, start - 1
        for here in vote.ahead(start, self._horizon - 1):
            # Past the launched traces, a horizon is of use only if the winner is certain there.
            if here.pending > MOST_TO_PROVE or (here.read > launched and not here.is_safe):
                break
            if self.must_end(here, proved=False):
                is_cheap = here.pending <= _MOST_TO_PLAN
                # A long proof is worth its time only if the vote can then end at once.
                if is_cheap or (self._has_one_winner(here) and self.must_end(here)):
                    return here.read
                break
            self._goes_on_until = here.read
        return self._horizon

    def _find_needed(self, vote: PartialVote) -> int:
        ends_when_safe = self.may_settle and self._abstain is None
        for here in vote.ahead(self._needed, self._horizon):
            could_be_safe = here.lead + here.pending >= here.rival + vote.budget - here.read
            if self._rule and (here.pending >= MAX_PENDING or (ends_when_safe and could_be_safe)):
                return here.read
            if self.could_end(here, proved=False):
                return here.read
        return self._horizon

    def _has_one_winner(self, last: Position) -> bool:
        """Whether the same answer wins wherever the vote could end, up to `last`."""
        if not (last.is_safe and self.may_settle) or self.may_be_empty:
            return False
        return not any(self._could_lose(here, last) for here in last.vote.ahead(end=last.read))

    def _could_lose(self, here: Position, last: Position) -> bool:
        """Whether the vote might end here with another winner than the leader at `last`."""
        assert self._rule is not None
        leads = here.lead > 0 and here.leader == last.leader
        if self._may_be_copies(here) and not leads:
            return True
        if not (leads and self._rule.picks_leader(here)):
            return self.could_end(here)
        return not here.is_safe and self._could(
            here, lambda counts, verdicts: verdicts != CONTINUES and not here.keeps_lead(counts)
        )

    def _could_be_undecided(self, here: Position) -> bool:
        """Whether the vote might end here with no decision."""
        known_votes = here.lead + here.rival + here.others
        may_be_copies = here.read <= self.copies_until

        def undecided(counts: Counts, verdicts: Verdicts) -> bool:
            if GIVE_UP in verdicts or (here.is_last and CONTINUE in verdicts):
                return True
            lost = here.lost + here.pending - (counts.votes - known_votes)
            return DECIDE in verdicts and (lost > counts.lead or may_be_copies)

        return self._may_be_copies(here) or self._could(here, undecided)

    def _could_pass(self, here: Position) -> bool:
        """Whether the vote might end here with an answer that is not withheld."""
        abstain = self._abstain
        assert abstain is not None
        best = here.lead + here.pending
        votes = best + here.rival + here.others
        if votes < abstain.min_votes:
            return False
        if self._unweighted and best / (votes + here.lost) < abstain.min_agreement:
            return False
        if self._rule and abstain.undecided:
            return self._could(here, lambda _, verdicts: DECIDE in verdicts)
        return self.could_end(here)

    def _may_be_copies(self, here: Position) -> bool:
        return copies.STOP_AFTER <= here.read <= self.copies_until


def passes_if_unanimous(count: Count, abstain: Abstain) -> bool:
    """Whether a vote with this new `count` could give an answer, were every trace to agree."""
    rule, vote = count.guide, PartialVote(count.tally)
    if not (rule and abstain.undecided):
        return abstain.min_votes <= vote.budget
    ahead = vote.ahead(abstain.min_votes)
    return any(DECIDE in rule.possible(here.counts(lead=here.read), here) for here in ahead)
