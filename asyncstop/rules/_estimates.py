"""Votes on numbers, whose answer is an estimate: `Mean` and `Median`."""

import math
from abc import abstractmethod
from bisect import bisect_left, bisect_right, insort
from dataclasses import dataclass
from numbers import Number
from statistics import NormalDist
from typing import SupportsFloat, final

from asyncstop import _checks
from asyncstop.results import Reason, Result
from asyncstop.rules._statistics import median_rank, student_quantile
from asyncstop.rules.counting import Count, Method
from asyncstop.rules.partial import MAX_PENDING, PartialVote, Position
from asyncstop.rules.stopping import CONTINUES, MAY_DECIDE, Rule, Stop, Verdicts
from asyncstop.rules.tally import Ballot, Counts, Tally

_OUTLIER_SHARE = 0.0185
"""`Mean` assumes that at least this share of scores lie at the far end of the scale."""

_MOST_FOR_OUTLIERS = 30
"""Equal numbers never take more samples than this, however small `within` is beside their size."""


class _Numbers(Tally):
    """A tally that also keeps its answers in order, with their running mean and spread.

    Attributes:
        squares: The sum of the squared distances from the mean.
    """

    def __init__(self, budget: int) -> None:
        super().__init__(budget=budget)
        self.values: list[float] = []
        self.mean = self.squares = 0.0

    def add(self, ballot: Ballot | None, *, lost: bool = False) -> None:
        super().add(ballot, lost=lost)
        if ballot is not None:
            value, before = _number(ballot), self.mean
            insort(self.values, value)
            self.mean += (value - before) / len(self.values)
            self.squares += (value - before) * (value - self.mean)

    @property
    def farthest(self) -> float:
        """The distance from the mean to the farthest value."""
        return max(self.mean - self.values[0], self.values[-1] - self.mean) if self.values else 0

    @property
    def to_far_end(self) -> float:
        """The distance from the mean to the far end of a scale from 0 to 1, 10, 100 and so on."""
        if not self.values:
            return 0
        top = max(-self.values[0], self.values[-1])
        scale: float = 10 if top in (0, 1) else 10 ** math.ceil(math.log10(top))
        return max(abs(self.mean), scale - abs(self.mean))


@dataclass(frozen=True)
class _Estimate(Method):
    within: float
    confidence: float = 0.95

    reads = "numbers"

    def __post_init__(self) -> None:
        _checks.within("within", self.within, "(0, inf)")
        _checks.within("confidence", self.confidence, "[0.5, 1)")

    def count(self, stop: Rule | None, budget: int) -> Count:
        return _EstimateCount(self, stop, budget)

    def stop_in_place_of(self, default: Stop) -> Stop:
        return _Known(self)

    @abstractmethod
    def _estimate(self, numbers: _Numbers) -> tuple[float, float, float]:
        """The low end of the interval, the estimate, and the high end."""

    @abstractmethod
    def _could_be_known(self, numbers: _Numbers, votes: int) -> bool:
        """Whether this many votes in all could be enough, in the best case."""

    @abstractmethod
    def _might_be_known(self, numbers: _Numbers, votes: int) -> bool:
        """Whether this many votes will probably do. Only the schedule relies on it."""


@final
@dataclass(frozen=True)
class Mean(_Estimate):
    """Answers with the mean of numbers, such as a judge's scores, once it is known well enough.

    `Result.interval` is Student's interval for the mean that unlimited samples would give, widened
    for rare scores that have not been seen. It is never narrower than if about one score in fifty
    lay at the far end of the scale, so equal scores of 7 out of 10 take 14 samples at
    ``within=0.5``.

    Attributes:
        within: Stop once the interval reaches no farther than this from the estimate.
        confidence: The interval's level.
    """

    def _estimate(self, numbers: _Numbers) -> tuple[float, float, float]:
        votes = len(numbers.values)
        seen = self._student_error(numbers.squares, votes, numbers.farthest)
        error = max(seen, self._outlier_error(numbers.to_far_end, votes))
        return numbers.mean - error, numbers.mean, numbers.mean + error

    def _could_be_known(self, numbers: _Numbers, votes: int) -> bool:
        return self._student_error(numbers.squares, votes, 0) <= self.within

    def _might_be_known(self, numbers: _Numbers, votes: int) -> bool:
        # As if new scores had half the variance of those so far, and were a little more central.
        known = max(len(numbers.values), 1) / votes
        seen = self._student_error(numbers.squares * (1 + 1 / known) / 2, votes, numbers.farthest)
        to_far_end = numbers.to_far_end - 2 * self.within * (1 - known)
        return max(seen, self._outlier_error(to_far_end, votes)) <= self.within

    def _student_error(self, squares: float, votes: int, farthest: float) -> float:
        """Half the interval, with one more score beyond those seen, as scores are often skewed."""
        extra = max(3 * self.within, 1.5 * farthest)
        return student_quantile(self.confidence, votes) * math.sqrt(squares + extra**2) / votes

    def _outlier_error(self, to_far_end: float, votes: int) -> float:
        """Half the interval that rare outliers alone would give."""
        z = NormalDist().inv_cdf((1 + self.confidence) / 2)
        ratio = z * to_far_end / self.within
        samples_needed = math.ceil(min(_OUTLIER_SHARE * ratio * ratio, _MOST_FOR_OUTLIERS))
        return self.within * math.sqrt(samples_needed / votes)


@final
@dataclass(frozen=True)
class Median(_Estimate):
    """Like `Mean`, for the median, which a few outliers cannot move.

    `Result.interval` runs between two of the scores, and assumes nothing of how they are spread.
    At a confidence of 0.95 it takes at least six.
    """

    def _estimate(self, numbers: _Numbers) -> tuple[float, float, float]:
        values = numbers.values
        median = (values[len(values) // 2] + values[(len(values) - 1) // 2]) / 2
        if rank := median_rank(self.confidence, len(values)):
            return values[rank - 1], median, values[-rank]
        return -math.inf, median, math.inf

    def _could_be_known(self, numbers: _Numbers, votes: int) -> bool:
        return median_rank(self.confidence, votes) > 0

    def _might_be_known(self, numbers: _Numbers, votes: int) -> bool:
        values = numbers.values
        median = self._estimate(numbers)[1] if values else 0
        below = bisect_left(values, median - self.within)
        above = len(values) - bisect_right(values, median + self.within)
        return median_rank(self.confidence, votes) > max(below, above)


@dataclass(frozen=True)
class _Known(Rule):
    """Stops once the estimate's interval is narrow enough."""

    vote: _Estimate

    def __call__(self, tally: Tally, /) -> bool:
        low, estimate, high = self.vote._estimate(_numbers(tally))
        return max(estimate - low, high - estimate) <= self.vote.within * (1 + 1e-9)

    def possible(self, counts: Counts, here: Position) -> Verdicts:
        known = self.vote._could_be_known(_numbers(here.vote.tally), counts.votes)
        return MAY_DECIDE if known else CONTINUES

    def forecast(self, vote: PartialVote, dissent: int) -> int:
        numbers = _numbers(vote.tally)
        votes, more = len(numbers.values), range(1, MAX_PENDING)
        enough = bisect_left(
            more, True, key=lambda n: self.vote._might_be_known(numbers, votes + n)
        )
        return len(numbers.slots) + enough + 1


class _EstimateCount(Count):
    is_predictable = False

    def __init__(self, vote: _Estimate, stop: Rule | None, budget: int) -> None:
        super().__init__(_Numbers(budget), stop)
        self._vote = vote

    def result(self, reason: Reason) -> tuple[Result, Ballot | None]:
        numbers = _numbers(self.tally)
        if not (values := numbers.values):
            return super().result(reason)
        low, estimate, high = self._vote._estimate(numbers)
        closest = min(numbers.ballots, key=lambda ballot: abs(_number(ballot) - estimate))
        near = sum(abs(value - estimate) <= self._vote.within for value in values)
        stopped = not reason.cuts_short and self.verdict() is Reason.DECIDED
        if stopped and self.stop and self.stop.decides_by_counts(numbers):
            # A few equal scores say little about the estimate.
            stopped = _Known(self._vote)(numbers)
        result = Result(
            answer=float(f"{estimate:.15g}"),  # Without the running mean's rounding.
            decided=stopped and len(values) >= numbers.lost,
            agreement=near / (len(values) + numbers.lost),
            reason=reason,
            tally=numbers.candidates(closest.key),
            lost=numbers.lost,
            interval=(low, high),
        )
        return result, closest


def _numbers(tally: Tally) -> _Numbers:
    assert isinstance(tally, _Numbers)
    return tally


def _number(ballot: Ballot) -> float:
    answer = ballot.answer
    if isinstance(answer, Number) and isinstance(answer, SupportsFloat) and math.isfinite(answer):
        return float(answer)
    raise TypeError(f"Mean and Median need numbers, as from extract=Number(), not {answer!r:.80}")
