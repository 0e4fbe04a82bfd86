"""Stop rules: the public base class, and the wider interface that a run uses.

A `Stop` has one method, `verdict`, which a run calls on the real counts after each trace. To end
without waiting for slow traces, the run also calls it on counts that those traces could produce.
`as_rule` wraps it in a `Rule`, which the few rules that read more than counts subclass directly.
"""

import inspect
from collections.abc import Callable, Hashable
from dataclasses import dataclass, fields, is_dataclass, replace
from enum import IntEnum
from functools import lru_cache
from typing import Any, ClassVar, Protocol, TypeAlias, final

from asyncstop import _checks
from asyncstop.rules.partial import MAX_PENDING, PartialVote, Position
from asyncstop.rules.tally import Ballot, Counts, Tally


class Verdict(IntEnum):
    """What a stop rule says. ``a | b`` takes the higher verdict, and ``a & b`` the lower."""

    CONTINUE = 0
    """Read another trace."""
    GIVE_UP = 1
    """Stop, and return the leading answer as undecided."""
    DECIDE = 2
    """Stop, and return the leading answer as decided."""


CONTINUE, GIVE_UP, DECIDE = Verdict

Verdicts: TypeAlias = frozenset[Verdict]
"""The verdicts that a rule might give."""

CONTINUES, DECIDES = frozenset([CONTINUE]), frozenset([DECIDE])
MAY_DECIDE, ANY_VERDICT = CONTINUES | DECIDES, frozenset(Verdict)
_ONLY: dict[Verdict | None, Verdicts] = {verdict: frozenset([verdict]) for verdict in Verdict}


class StopRule(Protocol):
    """A `Stop`, or any function of a `Tally` that returns true to decide, or a `Verdict`."""

    def __call__(self, tally: Tally, /) -> bool | Verdict: ...


class Stop:
    """The base class of stop rules. Override `verdict`.

    ``a | b`` stops when either rule does, and ``a & b`` when both do.
    """

    def verdict(self, counts: Counts) -> Verdict | None:
        """Whether to continue, decide or give up on `counts`, which have at least one vote.

        It is also called on counts that may never occur, so it must depend on nothing else.

        Returns:
            The verdict, or None if the counts do not tell. The rule is then called with the whole
            `Tally`, for which you override ``__call__``.
        """
        return None

    def __call__(self, tally: Tally, /) -> bool | Verdict:
        """Whether the rule decides on `tally`."""
        verdict = self.verdict(tally.totals)
        if verdict is None:
            raise TypeError(f"{type(self).__name__}.verdict must return a Verdict, not None")
        return verdict is DECIDE

    def __or__(self, other: StopRule) -> "Stop":
        return _Either(self, as_stop(other))

    def __ror__(self, other: StopRule) -> "Stop":
        return _Either(as_stop(other), self)

    def __and__(self, other: StopRule) -> "Stop":
        return _Both(self, as_stop(other))

    def __rand__(self, other: StopRule) -> "Stop":
        return _Both(as_stop(other), self)


class Margin(Stop):
    """A `Stop` that never gives up, and needs only the votes. Override `holds`."""

    def holds(self, lead: int, rival: int, others: int) -> bool:
        """Whether to decide, given the votes for the leader, the runner-up and all the rest."""
        raise NotImplementedError

    def verdict(self, counts: Counts) -> Verdict:
        return DECIDE if self.holds(counts.lead, counts.rival, counts.others) else CONTINUE


class Rule(Stop):
    """A stop rule as a run uses it. Every default follows from `verdict`."""

    def judge(self, tally: Tally) -> Verdict:
        """The verdict on the traces read so far."""
        if (verdict := self.verdict(tally.totals)) is not None:
            return verdict
        said = self(tally)
        return said if isinstance(said, Verdict) else DECIDE if said else CONTINUE

    def winner(self, tally: Tally) -> Hashable:
        """The key that wins when the rule decides on `tally`."""
        return tally.leader

    def decides_by_counts(self, tally: Tally) -> bool:
        """Whether its decision on `tally` means only that the commonest key has a clear lead."""
        return self.verdict(tally.totals) is DECIDE

    def possible(self, counts: Counts, here: Position) -> Verdicts:
        """The verdicts that it might give, if the vote has these `counts` at `here`."""
        try:
            return _ONLY.get(self.verdict(counts), ANY_VERDICT)
        except Exception:  # Raised by `judge` instead, if the vote really gets these counts.
            return ANY_VERDICT

    def picks_leader(self, here: Position) -> bool:
        """Whether a decision at `here` picks the current leader, if that answer stays ahead."""
        return True

    def forecast(self, vote: PartialVote, dissent: int) -> int:
        """A guess at how many traces will be read, for the schedule.

        The first `dissent` pending traces go to the runner-up, and later ones to the leader.
        """
        guess = vote.counted + max(4, vote.counted // 2)  # Used where the counts do not tell.
        for here in vote.ahead():
            if not here.lead + here.pending:
                continue
            against = min(dissent, here.pending)
            margin = here.lead - here.rival + here.pending - 2 * against
            if margin > vote.budget - here.read or here.pending >= MAX_PENDING:
                return here.read
            verdicts = self.possible(here.counts(here.pending - against, against), here)
            is_likely = here.read >= guess if CONTINUE in verdicts else margin >= 0
            if verdicts != CONTINUES and is_likely:
                return here.read
            # While no two answers agree, the pending ones may not either.
            if here.lead == here.rival == 1 and CONTINUE not in self.possible(here.counts(), here):
                return here.read
        return vote.budget


def as_stop(rule: StopRule) -> Stop:
    """`rule` as a `Stop`, which can be joined to others."""
    _checks.rule("stop", rule, "AdaptiveConsistency(), or your own subclass of Stop")
    if not isinstance(rule, Stop):
        return _Plain(rule)
    kind = type(rule)
    is_empty = kind.verdict is Stop.verdict and kind.__call__ is Stop.__call__
    if is_empty or inspect.iscoroutinefunction(kind.verdict):
        raise TypeError(f"{kind.__name__} must define verdict(self, counts), and not as async")
    return rule


def as_rule(rule: StopRule, swap: Callable[[Stop], Stop] = lambda part: part) -> Rule:
    """`rule` as a run uses it, with ``swap(part)`` in place of each rule that it joins."""
    if isinstance(rule, _Pair):
        return replace(rule, first=as_rule(rule.first, swap), second=as_rule(rule.second, swap))
    stop = swap(as_stop(rule))
    if isinstance(stop, Rule):
        return stop
    return _shared(stop) if _is_constant(stop) else _Wrapped(stop)


@lru_cache(maxsize=16)
def _shared(stop: Stop) -> Rule:
    """One wrapper for all runs with an equal rule, so that they share its cached verdicts."""
    return _Wrapped(stop)


def _is_constant(stop: Stop) -> bool:
    """Whether it is a frozen dataclass of numbers and strings, which no one can change."""
    declared = vars(type(stop)).get("__dataclass_params__")
    if not (declared and declared.frozen and is_dataclass(stop)):
        return False
    return all(isinstance(getattr(stop, f.name), int | float | str | None) for f in fields(stop))


@final
@dataclass(frozen=True)
class _Plain(Stop):
    """A function of the tally."""

    rule: StopRule

    @property
    def needs(self) -> frozenset[str]:
        return frozenset(getattr(self.rule, "needs", ()))

    def __call__(self, tally: Tally, /) -> bool | Verdict:
        return self.rule(tally)


@final
class _Wrapped(Rule):
    """A `Stop` whose verdicts are checked and cached. It may pick its own ``winner(tally)``."""

    def __init__(self, stop: Stop) -> None:
        self._stop = stop
        self.verdict = lru_cache(1 << 13)(self._checked_verdict)  # type: ignore[method-assign]
        self._winner: Callable[[Tally], Hashable] | None = getattr(stop, "winner", None)

    def __call__(self, tally: Tally, /) -> bool | Verdict:
        return self._stop(tally)

    def winner(self, tally: Tally) -> Hashable:
        return self._winner(tally) if self._winner else tally.leader

    def picks_leader(self, here: Position) -> bool:
        return self._winner is None

    def _checked_verdict(self, counts: Counts) -> Verdict | None:
        verdict = self._stop.verdict(counts)
        if verdict is None or isinstance(verdict, Verdict):
            return verdict
        name = type(self._stop).__name__
        raise TypeError(f"{name}.verdict must return a Verdict, not {verdict!r}")


@dataclass(frozen=True)
class _Pair(Rule):
    """Two rules. Each gives its own verdict, and the pair takes the higher or the lower."""

    first: Stop
    second: Stop

    _takes_higher: ClassVar[bool]

    @property
    def _rules(self) -> list[Rule]:
        return [part if isinstance(part, Rule) else as_rule(part) for part in self._parts]

    @property
    def _parts(self) -> tuple[Stop, Stop]:
        return self.first, self.second

    @property
    def needs(self) -> frozenset[str]:
        return frozenset(name for rule in self._parts for name in getattr(rule, "needs", ()))

    @property
    def scorers(self) -> tuple[Callable[[Ballot], Any], ...]:
        return tuple(score for rule in self._parts for score in getattr(rule, "scorers", ()))

    @property
    def races(self) -> bool:
        return any(getattr(rule, "races", False) for rule in self._parts)

    def __call__(self, tally: Tally, /) -> bool:
        return self.judge(tally) is DECIDE

    def judge(self, tally: Tally) -> Verdict:
        return (max if self._takes_higher else min)(rule.judge(tally) for rule in self._rules)

    def winner(self, tally: Tally) -> Hashable:
        return self._deciding(tally)[0].winner(tally)

    def decides_by_counts(self, tally: Tally) -> bool:
        return all(rule.decides_by_counts(tally) for rule in self._deciding(tally))

    def possible(self, counts: Counts, here: Position) -> Verdicts:
        first, second = (rule.possible(counts, here) for rule in self._rules)
        join = max if self._takes_higher else min
        return frozenset(join(one, other) for one in first for other in second)

    def picks_leader(self, here: Position) -> bool:
        return all(rule.picks_leader(here) for rule in self._rules)

    def forecast(self, vote: PartialVote, dissent: int) -> int:
        soonest_or_latest = min if self._takes_higher else max
        return soonest_or_latest(rule.forecast(vote, dissent) for rule in self._rules)

    def _deciding(self, tally: Tally) -> list[Rule]:
        return [rule for rule in self._rules if rule.judge(tally) is DECIDE]


@final
class _Either(_Pair):
    _takes_higher = True


@final
class _Both(_Pair):
    _takes_higher = False


@final
@dataclass(frozen=True)
class AtLeast(Rule):
    """Joined to a rule with ``&``, keeps it from stopping on fewer `votes` or `traces`."""

    votes: int = 1
    traces: int = 1

    def verdict(self, counts: Counts) -> Verdict:
        return DECIDE if counts.votes >= self.votes and counts.read >= self.traces else CONTINUE
