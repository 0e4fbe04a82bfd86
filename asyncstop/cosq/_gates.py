"""The gate: from the needs' scores to a yes or a no.

Scores are fractions, and an aggregate is rounded to a float only once. So their order does not
matter, a tie always passes, and a stored score compares with a threshold as it did in the run.

Every gate is monotone: raising a score never closes it. Judging with `BEST` or `WORST` in place
of each pending probe therefore bounds all outcomes.
"""

import decimal
import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal, NamedTuple, TypeAlias, get_args

from asyncstop import _checks

Aggregator: TypeAlias = Literal["minimum", "mean", "product", "geometric"]
OnEmpty: TypeAlias = Literal["abstain", "answer"]


class Item(NamedTuple):
    """One need, as the gate sees it. `critical` is None where the model did not say."""

    score: Fraction
    critical: bool | None = None


BEST = Item(Fraction(1), critical=True)
WORST = Item(Fraction(0))


class Ruling(NamedTuple):
    """The gate's score, and why it refuses: None if it passes."""

    score: float
    objection: str | None


def _geometric(scores: Sequence[Fraction]) -> decimal.Decimal:
    exact = decimal.Context(prec=60)  # Enough digits for a correctly rounded float.
    product = exact.divide(*math.prod(scores).as_integer_ratio())
    return exact.power(product, exact.divide(1, len(scores)))


_AGGREGATORS: dict[str, Callable[[Sequence[Fraction]], Fraction | decimal.Decimal | int]] = {
    "minimum": min,
    "mean": statistics.mean,
    "product": math.prod,
    "geometric": _geometric,
}


@dataclass(frozen=True, slots=True)
class Gate:
    """Passes if the aggregate reaches `threshold` and the critical needs reach their floors.

    The fields are the arguments of `CoSQ` that say how a gate is run, with the defaults filled in.
    """

    threshold: float
    aggregator: Aggregator
    evidence: float = 0.8
    on_empty: OnEmpty = "abstain"
    critical_mean: float | None = None
    critical_minimum: float | None = None
    max_needs: int = 20
    gate_only: bool = False
    run_everything: bool = False
    plain_replies: bool = False

    def __post_init__(self) -> None:
        for name in ("threshold", "evidence", "critical_mean", "critical_minimum"):
            if (value := getattr(self, name)) is not None:
                _checks.within(name, value, "[0, 1]")
        _checks.one_of("aggregator", self.aggregator, _AGGREGATORS)
        _checks.one_of("on_empty", self.on_empty, get_args(OnEmpty))
        _checks.whole("max_needs", self.max_needs, 1, 100)  # Five times the paper's limit.

    def judge(self, items: Sequence[Item]) -> Ruling:
        """The score of `items`, and any objection.

        An empty list scores 0, or 1 with ``on_empty="answer"``.
        """
        if items:
            score = float(_AGGREGATORS[self.aggregator]([item.score for item in items]))
            objection = f"the {self.aggregator} score is {_below(score, self.threshold)}"
        else:
            score, objection = float(self.on_empty == "answer"), "the list of needs was empty"
        return Ruling(score, objection if score < self.threshold else self._critical(items))

    def _critical(self, items: Sequence[Item]) -> str | None:
        if self.critical_mean is None or self.critical_minimum is None:
            return None
        # A need with no role counts as critical only if that could fail the gate.
        harmful = max(self.critical_mean, self.critical_minimum)
        scores = [
            score
            for score, critical in items
            if critical or (critical is None and float(score) < harmful)
        ]
        if not scores:
            return "no need was called critical"
        for name, floor in (("minimum", self.critical_minimum), ("mean", self.critical_mean)):
            if (score := float(_AGGREGATORS[name](scores))) < floor:
                return f"the {name} critical score is {_below(score, floor)}"
        return None


def _below(score: float, floor: float) -> str:
    return f"{score:.4g}, below {floor:.4g}"
