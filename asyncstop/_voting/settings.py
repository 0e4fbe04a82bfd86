"""`VoteSettings`: a policy as one vote uses it."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

from asyncstop._voting.lookahead import passes_if_unanimous
from asyncstop.answers import JSON, Extractor, FinalAnswer, Number, as_extractor
from asyncstop.policy import Policy
from asyncstop.rules import Abstain, Ballot, DeepConf, DiminishingReturns, PerField, Vote
from asyncstop.rules.counting import Count, Method, rule_for
from asyncstop.rules.stopping import AtLeast, Rule, as_rule
from asyncstop.rules.tally import tally_for
from asyncstop.sources import Source, describe

_NOT_IN_OLD_KEYS = re.compile(r" at 0x\w+|, strict=\w+(?=\), \d+, ')")
"""What the cache keys of 0.1 and 0.2 lack: memory addresses and `Abstain.strict`."""

_EXTRACTORS: dict[str, Callable[[], Callable[[str], Any]]] = {"objects": JSON, "numbers": Number}


@dataclass(frozen=True, kw_only=True)
class VoteSettings(Policy):
    """A `Policy` with its defaults adapted to its vote, and what a run derives from it."""

    abstain: Abstain | None = None
    extract: Callable[[str], Any] = field(default_factory=FinalAnswer)

    @classmethod
    def of(cls, policy: Policy | None, options: Mapping[str, Any], **defaults: Any) -> Self:
        """The settings for `policy` and the `options` over it. `defaults` fill what they omit."""
        given = Policy.combine(policy, options)
        if given.get("extract") is None:
            given.pop("extract", None)
        return cls(**defaults | given)

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.vote, Method):
            self._adapt_defaults(self.vote)
        if self.abstain and not passes_if_unanimous(self.count(), self.abstain):
            raise ValueError(
                f"with max_traces={self.max_traces}, even a unanimous vote would not pass "
                f"{self.abstain} under {self.stop}"
            )

    def _adapt_defaults(self, method: Method) -> None:
        """Replace the defaults that were made for a majority vote."""
        if hasattr(method, "key") and (self.key or self.equal):
            name = type(method).__name__
            raise ValueError(f"{name} compares answers itself, so it takes no key or equal")
        if method.reads and self.extract == FinalAnswer():
            object.__setattr__(self, "extract", _EXTRACTORS[method.reads]())
        if isinstance(method, PerField) and (comparer := as_extractor(self.extract).comparer):
            object.__setattr__(self, "vote", method.extending(comparer))
        if isinstance(self.stop, DiminishingReturns):
            object.__setattr__(self, "stop", method.stop_in_place_of(self.stop))

    @property
    def weigh(self) -> Vote:
        """The vote that weighs each tally."""
        return self.vote.weigh if isinstance(self.vote, Method) else self.vote

    @cached_property
    def needs(self) -> frozenset[str]:
        """The scores that the stop rule, the vote and abstention read."""
        parts = (self.stop, self.weigh, self.abstain)
        return frozenset(name for part in parts for name in getattr(part, "needs", ()))

    @cached_property
    def stop_rule(self) -> Rule | None:
        """`stop` as a run uses it."""
        return None if self.stop is None else rule_for(self.stop, self.vote, self.abstain)

    @cached_property
    def scorers(self) -> dict[int, Callable[[Ballot], Any]]:
        """The functions that the stop rule and the vote apply to each ballot, by their ids."""
        parts = (self.stop, self.weigh)
        return {id(score): score for part in parts for score in getattr(part, "scorers", ())}

    @property
    def races(self) -> bool:
        """Whether every trace is launched at once."""
        return getattr(self.stop, "races", False)

    @property
    def by_finish(self) -> bool:
        """Whether traces are counted as they finish."""
        return self.races or self.order == "finish"

    @cached_property
    def measure(self) -> DeepConf | None:
        """How confidence is measured, if anything reads it."""
        if isinstance(self.prune, DeepConf):
            measure = self.prune
        elif self.needs or getattr(self.prune, "needs", None):
            measure = DeepConf(threshold=-math.inf, k=getattr(self.prune, "top_logprobs", 20))
        else:
            return None
        return replace(measure, record=True) if "bottom" in self.needs else measure

    @property
    def may_cut(self) -> bool:
        """Whether the vote may close a trace before its end."""
        drops = self.prune is not None and getattr(self.prune, "threshold", None) != -math.inf
        stops = self.stop or self.abstain
        return drops or bool(stops and self.max_traces > 1)

    @cached_property
    def description(self) -> str:
        """The names under which a cache files this vote's traces, one to a line.

        New traces go under the fingerprint. Caches made by 0.1 and 0.2 have them under the second.
        """
        rules = (self.stop, self.prune, self.vote, self.abstain, self.max_traces, self.order)
        readers = (self.extract, self.key, self.equal)
        names = [getattr(each, "__qualname__", type(each).__qualname__) for each in readers]
        return f"{self.fingerprint}\n{_NOT_IN_OLD_KEYS.sub('', repr((rules, names)))}"

    def check_with(self, models: Sequence[Source]) -> None:
        """Refuse a vote among these sources that could never work."""
        if self.max_traces > len(models) and any(describe(model).greedy for model in models):
            raise ValueError(
                "a vote at temperature 0 would count copies of one reply as agreement: "
                "sample at a temperature such as 0.7, or set max_traces=1"
            )
        threshold = self.measure and self.measure.threshold
        fixed = threshold is not None and threshold > -math.inf
        if len(models) > 1 and (fixed or self.needs - {"probability"}):
            raise ValueError(
                "DeepConf scores cannot be compared between models, so an Ensemble takes no fixed "
                "threshold and no rule that reads them: use DeepConf(), which warms up each model"
            )

    def count(self, least_traces: int = 1) -> Count:
        """A new count, whose rule waits for `least_traces` and for the votes that abstain needs."""
        rule = self.stop_rule
        least_votes = self.abstain.min_votes if self.abstain else 1
        if rule and max(least_votes, least_traces) > 1:
            rule = as_rule(rule & AtLeast(least_votes, least_traces))
        if isinstance(self.vote, Method):
            return self.vote.count(rule, self.max_traces)
        return Count(tally_for(self.vote, self.max_traces), rule)

    @property
    def json(self) -> JSON[Any] | None:
        """The extractor, if answers are JSON and the caller gave no way to compare them."""
        is_ours = not (self.key or self.equal or isinstance(self.vote, Method))
        return self.extract if is_ours and isinstance(self.extract, JSON) else None

    @cached_property
    def extractor(self) -> Extractor[Any]:
        """`extract`, comparing answers by the vote's key, or else by `key` and `equal` if given."""
        return as_extractor(self.extract, key=getattr(self.vote, "key", self.key), equal=self.equal)
