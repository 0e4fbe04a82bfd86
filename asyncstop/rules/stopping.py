"""The base of the stop rules, and how they combine.

A run asks a rule one exact question: does it hold on this tally? The other methods let the run
act before slow traces finish. Their defaults are safe for any rule; a rule that overrides them
saves time and tokens, and never changes an answer.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, Protocol, final

from asyncstop import _checks
from asyncstop.rules.prospects import ANYONE, FARTHEST, Column, Prospect, prospects
from asyncstop.rules.tally import Ballot, Tally


class StopRule(Protocol):
    """Says whether to stop. It is asked after each trace, once there is at least one vote."""

    def __call__(self, tally: Tally, /) -> bool: ...


class Stop(ABC):
    """A stop rule. ``a | b`` stops when either holds, and ``a & b`` when both do."""

    @abstractmethod
    def __call__(self, tally: Tally, /) -> bool:
        """Whether the rule holds on `tally`, which has at least one vote."""

    def __or__(self, other: StopRule) -> "Stop":
        return _Either(self, as_stop(other))

    def __and__(self, other: StopRule) -> "Stop":
        return _Both(self, as_stop(other))

    @property
    def needs(self) -> frozenset[str]:
        """The `Scores` that this rule reads."""
        return frozenset()

    @property
    def scorers(self) -> tuple[Callable[[Ballot], Any], ...]:
        """The functions whose `Ballot.marks` this rule reads."""
        return ()

    @property
    def races(self) -> bool:
        """Whether this rule launches every trace at once and counts them as they finish."""
        return False

    @property
    def counts_heads(self) -> bool:
        """Whether all that it says, when it holds, is that the commonest key is well ahead."""
        return False

    def gives_up(self, tally: Tally) -> bool:
        """Whether to stop undecided, although the rule does not hold on `tally`."""
        return False

    def winner(self, tally: Tally) -> Hashable:
        """The key that wins when the rule holds on `tally`."""
        return tally.leader

    def could_pick(self, prospect: Prospect) -> set[Hashable]:
        """Every key that might win by a stop here under a majority vote; empty if none can."""
        return prospect.winners

    def must_hold(self, prospect: Prospect) -> bool:
        """Whether the rule holds here however the pending traces end."""
        return False

    def could_give_up(self, prospect: Prospect) -> set[Hashable]:
        """Every key that might lead if it gave up here; empty if it cannot."""
        return set() if type(self).gives_up is Stop.gives_up else prospect.winners

    def must_stop(self, prospect: Prospect) -> bool:
        """Whether it holds or gives up here however the pending traces end."""
        return self.must_hold(prospect)

    def forecast(self, column: Column, setbacks: int) -> int:
        """A guess at how many traces will be read, if all but `setbacks` of those pending agree.

        It is used only to plan launches. Knowing nothing of the rule, it looks a little ahead.
        """
        read = len(column.tally.slots)
        return read + max(4, read // 2)


class Counting(Stop):
    """A rule that can be foreseen, at least roughly, from the numbers of votes."""

    @abstractmethod
    def roughly(self, lead: int, rival: int, others: int) -> bool:
        """A guess at whether the rule holds on these counts."""

    def forecast(self, column: Column, setbacks: int) -> int:
        def stops(here: Prospect, lead: int, rival: int) -> bool:
            return lead >= rival and self.roughly(lead, rival, here.others)

        return first_stop(column, setbacks, stops)


def first_stop(column: Column, setbacks: int, stops: Callable[[Prospect, int, int], bool]) -> int:
    """Where ``stops(prospect, lead, rival)`` first holds, or the leader is out of reach.

    The first `setbacks` pending traces go to the runner-up, and all later ones to the leader.
    """
    budget = column.tally.budget
    for here in prospects(column):
        against = min(setbacks, here.pending)
        lead, rival = here.lead + here.pending - against, here.rival + against
        if lead - rival > budget - here.read or here.pending >= FARTHEST:
            return here.read
        if stops(here, lead, rival):
            return here.read
    return budget


class Margin(Counting):
    """A rule on counts alone that a vote for the leader never hurts and no other vote helps."""

    counts_heads = True

    @abstractmethod
    def holds(self, lead: int, rival: int, others: int) -> bool:
        """Whether to stop, given the votes for the leader, the runner-up and all the rest."""

    def __call__(self, tally: Tally, /) -> bool:
        return self.holds(*tally.margin)

    def could_pick(self, prospect: Prospect) -> set[Hashable]:
        _, _, leader, lead, rival, others, _, pending, _ = prospect
        if not prospect.safe and self.holds(rival + pending, lead, 0):
            return {ANYONE}
        return {leader} if self.holds(lead + pending, rival, others) else set()

    def must_hold(self, prospect: Prospect) -> bool:
        return prospect.always(self.holds)

    def roughly(self, lead: int, rival: int, others: int) -> bool:
        return self.holds(lead, rival, others)


@final
@dataclass(frozen=True)
class AtLeast(Counting):
    """Holds once this many votes are cast. Join it to another rule with ``&``."""

    votes: int
    counts_heads = True

    def __call__(self, tally: Tally, /) -> bool:
        return self.roughly(*tally.margin)

    def could_pick(self, prospect: Prospect) -> set[Hashable]:
        enough = self.roughly(prospect.lead + prospect.pending, prospect.rival, prospect.others)
        return prospect.winners if enough else set()

    def must_hold(self, prospect: Prospect) -> bool:
        return self.roughly(prospect.lead, prospect.rival, prospect.others)

    def roughly(self, lead: int, rival: int, others: int) -> bool:
        return lead + rival + others >= self.votes


def as_stop(rule: StopRule) -> Stop:
    """`rule` with the methods of a `Stop`."""
    _checks.rule("stop", rule, "AdaptiveConsistency()")
    return rule if isinstance(rule, Stop) else _Plain(rule)


@final
@dataclass(frozen=True)
class _Plain(Stop):
    rule: StopRule

    def __call__(self, tally: Tally, /) -> bool:
        return self.rule(tally)

    @property
    def needs(self) -> frozenset[str]:
        return frozenset(getattr(self.rule, "needs", ()))


@dataclass(frozen=True)
class _Pair(Stop):
    first: Stop
    second: Stop

    @property
    def needs(self) -> frozenset[str]:
        return self.first.needs | self.second.needs

    @property
    def scorers(self) -> tuple[Callable[[Ballot], Any], ...]:
        return self.first.scorers + self.second.scorers

    @property
    def counts_heads(self) -> bool:
        return self.first.counts_heads and self.second.counts_heads

    def could_give_up(self, prospect: Prospect) -> set[Hashable]:
        return self.first.could_give_up(prospect) | self.second.could_give_up(prospect)

    @property
    def races(self) -> bool:
        return self.first.races or self.second.races

    def winner(self, tally: Tally) -> Hashable:
        return (self.first if self.first(tally) else self.second).winner(tally)


@final
class _Either(_Pair):
    def __call__(self, tally: Tally, /) -> bool:
        return self.first(tally) or self.second(tally)

    def gives_up(self, tally: Tally) -> bool:
        return self.first.gives_up(tally) or self.second.gives_up(tally)

    def could_pick(self, prospect: Prospect) -> set[Hashable]:
        return self.first.could_pick(prospect) | self.second.could_pick(prospect)

    def must_hold(self, prospect: Prospect) -> bool:
        return self.first.must_hold(prospect) or self.second.must_hold(prospect)

    def must_stop(self, prospect: Prospect) -> bool:
        return self.first.must_stop(prospect) or self.second.must_stop(prospect)

    def forecast(self, column: Column, setbacks: int) -> int:
        return min(rule.forecast(column, setbacks) for rule in (self.first, self.second))


@final
class _Both(_Pair):
    def __call__(self, tally: Tally, /) -> bool:
        return self.first(tally) and self.second(tally)

    def gives_up(self, tally: Tally) -> bool:
        return all(rule(tally) or rule.gives_up(tally) for rule in (self.first, self.second))

    def could_pick(self, prospect: Prospect) -> set[Hashable]:
        return self.first.could_pick(prospect) if self.second.could_pick(prospect) else set()

    def must_hold(self, prospect: Prospect) -> bool:
        return self.first.must_hold(prospect) and self.second.must_hold(prospect)

    def must_stop(self, prospect: Prospect) -> bool:
        return self.first.must_stop(prospect) and self.second.must_stop(prospect)

    def forecast(self, column: Column, setbacks: int) -> int:
        return max(rule.forecast(column, setbacks) for rule in (self.first, self.second))
