"""The arguments of a vote, checked once."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias, get_args

from asyncstop import _checks
from asyncstop._voting.schedule import Schedule
from asyncstop.answers import JSON, FinalAnswer
from asyncstop.rules import (
    Abstain,
    AdaptiveConsistency,
    DeepConf,
    Majority,
    PerField,
    StopRule,
    Vote,
)
from asyncstop.rules._stops import as_stop

Order: TypeAlias = Literal["launch", "finish"]

MAX_TRACES = 4096
"""The largest budget: eight times that of DeepConf's paper."""


@dataclass(frozen=True, kw_only=True)
class VoteSettings:
    """`Controller`'s arguments that shape the vote, with the same meanings and defaults."""

    stop: StopRule | None = field(default_factory=AdaptiveConsistency)
    prune: DeepConf | None = None
    vote: Vote | PerField = field(default_factory=Majority)
    abstain: Abstain | None = None
    extract: Callable[[str], Any] = field(default_factory=FinalAnswer)
    key: Callable[[Any], Any] | None = None
    equal: Callable[[Any, Any], Any] | None = None
    max_traces: int = 40
    concurrency: int | None = None
    schedule: Schedule = "balanced"
    order: Order = "launch"
    seed: int | None = None

    def __post_init__(self) -> None:
        if self.stop is not None:
            as_stop(self.stop)
        for name, kind in (("prune", DeepConf), ("abstain", Abstain)):
            if not isinstance(value := getattr(self, name), kind | None):
                raise TypeError(f"{name} must be {kind.__name__}(...) or None, not {value!r}")
        if isinstance(self.vote, PerField) and (self.key or self.equal):
            raise ValueError("PerField compares fields itself, so it takes no key or equal")
        if isinstance(self.vote, PerField) and self.extract == FinalAnswer():
            object.__setattr__(self, "extract", JSON())  # The default's strings have no fields.
        _checks.rule("vote", self.weigh, "Majority()")
        _checks.function("extract", self.extract)
        for name in ("key", "equal"):
            if getattr(self, name) is not None:
                _checks.function(name, getattr(self, name))
        _checks.whole("max_traces", self.max_traces, 1, MAX_TRACES)
        if self.concurrency is not None:
            _checks.whole("concurrency", self.concurrency)
        _checks.one_of("schedule", self.schedule, get_args(Schedule))
        _checks.one_of("order", self.order, get_args(Order))
        if self.seed is not None:
            _checks.whole("seed", self.seed, -(2**128))

    @property
    def weigh(self) -> Vote:
        """The vote that weighs each tally."""
        return self.vote.vote if isinstance(self.vote, PerField) else self.vote

    @property
    def needs(self) -> frozenset[str]:
        """The scores that the stop rule, the vote and abstention read."""
        parts = (self.stop, self.weigh, self.abstain)
        return frozenset(name for part in parts for name in getattr(part, "needs", ()))
