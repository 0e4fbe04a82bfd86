"""Votes: how ballots become each answer's weight. The heaviest answer wins."""

import heapq
import math
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, ClassVar, Literal, Protocol, TypeAlias, final, get_args

from asyncstop import _checks
from asyncstop.errors import LogprobsError
from asyncstop.rules.tally import Accumulator, Ballot, checked_weight

ScoreName: TypeAlias = Literal["lowest", "mean", "tail", "bottom", "probability"]
Score: TypeAlias = ScoreName | Callable[[Ballot], float | Awaitable[float]]
"""One of a trace's `Scores` by name, or a function that scores a ballot, plain or async."""

# A trace whose every token was certain has a probability of exactly 1 once rounded.
_MAX_PROBABILITY = 1 - 1e-12


class Vote(Protocol):
    """Gives each key's weight, which is never negative, from one or more ballots.

    If no key gets any weight, the run has no answer. A vote or stop rule that reads
    `Ballot.scores` names them in an attribute ``needs``, such as ``{"mean"}``, so that the run
    asks for logprobs.
    """

    def __call__(self, ballots: Sequence[Ballot], /) -> Mapping[Hashable, float]: ...


@final
@dataclass(frozen=True, slots=True)
class Majority:
    """One trace, one vote."""

    is_unweighted: ClassVar[bool] = True  # So a run can know the winner before all have voted.

    def __call__(self, ballots: Sequence[Ballot], /) -> Mapping[Hashable, float]:
        return Counter([ballot.key for ballot in ballots])


@dataclass(frozen=True)
class Scored(ABC):
    """A vote that reads one score from each ballot."""

    score: Score

    def __post_init__(self) -> None:
        if not callable(self.score):
            _checks.one_of("score", self.score, get_args(ScoreName))

    def __call__(self, ballots: Sequence[Ballot], /) -> Mapping[Hashable, float]:
        return self.accumulator().update(ballots).weights()

    @abstractmethod
    def accumulator(self) -> Accumulator: ...

    @property
    def needs(self) -> frozenset[str]:
        """The scores that the run must measure."""
        return frozenset() if callable(self.score) else frozenset([self.score])

    @property
    def scorers(self) -> tuple[Callable[[Ballot], Any], ...]:
        """The functions that the run must call on each ballot, for `Ballot.marks`."""
        return (self.score,) if callable(self.score) else ()

    def _read(self, ballot: Ballot) -> float:
        score = self.score
        value: float | None = (
            ballot.mark(score) if callable(score) else getattr(ballot.scores, score, None)
        )
        if value is None and callable(score):
            raise TypeError(f"a score must be a number, and {score!r} gave None")
        if value is None:
            raise LogprobsError(
                f"{type(self).__name__} needs each trace's {score!r} score, and the source "
                "did not send the logprobs for it"
            )
        return value


@final
@dataclass(frozen=True)
class Weighted(Scored):
    """DeepConf's votes: each trace's weight is its `score`.

    Attributes:
        score: The confidence of its ``"lowest"`` window, its ``"mean"``, its last window
            (``"tail"``) or its lowest tenth of windows (``"bottom"``); or a function of a ballot.
        keep: The share of ballots that count, highest score first, rounded up.
    """

    score: Score = "lowest"
    keep: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        _checks.within("keep", self.keep, "(0, 1]")

    def accumulator(self) -> Accumulator:
        return _Additive(self._read, self.keep)


@final
@dataclass(frozen=True)
class CISC(Scored):
    """Confidence-informed self-consistency (Taubenfeld et al.): weights are a softmax of `score`.

    Attributes:
        temperature: High values tend to a majority; low ones to the most confident trace.
    """

    score: Score = "probability"
    temperature: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        _checks.within("temperature", self.temperature, "(0, inf]")

    def accumulator(self) -> Accumulator:
        return _Softmax(self._read, self.temperature)


@final
@dataclass(frozen=True)
class Posterior(Scored):
    """The CGES vote: each answer's posterior, taking `score` as a trace's chance of being right.

    Scores must lie in (0, 1), which DeepConf's do not. One more, unseen answer takes a part of
    the probability, so the weights sum to less than 1.
    """

    score: Score = "probability"

    def __post_init__(self) -> None:
        if not callable(self.score):
            _checks.one_of("score", self.score, ["probability"])

    def accumulator(self) -> Accumulator:
        return _Odds(self._odds)

    def _odds(self, ballot: Ballot) -> float:
        _checks.within("a CGES score", score := self._read(ballot), "(0, 1]")
        chance = min(score, _MAX_PROBABILITY)
        return chance / (1 - chance)


class _Sums:
    """Weights added up by key. The sums are exact, so equal parts tie in whatever order."""

    def __init__(self) -> None:
        self.parts: defaultdict[Hashable, Fraction] = defaultdict(Fraction)
        self.total = self.top = Fraction()

    def add(self, key: Hashable, weight: float) -> None:
        before, change = self.parts[key], Fraction(weight)
        self.parts[key] = before + change
        self.total += change
        shrunk = weight < 0 and before == self.top
        self.top = max(self.parts.values()) if shrunk else max(self.top, self.parts[key])

    def top_share(self) -> float:
        return float(self.top / self.total) if self.total else 0.0


class _Additive(Accumulator):
    """A key's weight is the sum of its ballots' scores, among the best `keep` of all ballots."""

    def __init__(self, read: Callable[[Ballot], float], keep: float) -> None:
        self._read, self._keep = read, keep
        self._sums = _Sums()
        # Heaps of the worst that is kept and of the best that is not. Earlier ballots win ties.
        self._kept: list[tuple[float, int, Hashable]] = []
        self._left: list[tuple[float, int, Hashable]] = []

    def _add(self, ballot: Ballot) -> None:
        weight = checked_weight(self._read(ballot))
        self._sums.add(ballot.key, weight)
        heapq.heappush(self._kept, (weight, -self._seen, ballot.key))
        if self._keep < 1:
            self._move(self._kept, self._left)
            if len(self._kept) < math.ceil(round(self._keep * (self._seen + 1), 9)):
                self._move(self._left, self._kept)

    def _move(self, source: list[Any], target: list[Any]) -> None:
        weight, order, key = heapq.heappop(source)
        heapq.heappush(target, (-weight, -order, key))
        self._sums.add(key, -weight)

    def weights(self) -> Mapping[Hashable, float]:
        return {key: float(part) for key, part in self._sums.parts.items()}

    def top_share(self) -> float:
        return self._sums.top_share()


class _Softmax(Accumulator):
    """A key's weight is its ballots' part of a softmax over all scores."""

    def __init__(self, read: Callable[[Ballot], float], temperature: float) -> None:
        self._read, self._temperature = read, temperature
        self._scores: list[tuple[Hashable, float]] = []
        self._sums = _Sums()
        self._base = -math.inf

    def _add(self, ballot: Ballot) -> None:
        score, temperature = self._read(ballot), self._temperature
        self._scores.append((ballot.key, score))
        if rebase := not score - self._base < 100 * temperature:  # Well before an overflow.
            self._base, self._sums = score, _Sums()
        for key, each in self._scores if rebase else self._scores[-1:]:
            self._sums.add(key, math.exp((each - self._base) / temperature))

    def weights(self) -> Mapping[Hashable, float]:
        return {key: float(part / self._sums.total) for key, part in self._sums.parts.items()}

    def top_share(self) -> float:
        return self._sums.top_share()


class _Odds(Accumulator):
    """A key's weight is its posterior, where `read` gives a ballot's odds of being right.

    With k keys, a wrong ballot picks each other key, or one that is unseen, with chance 1 / k.
    """

    def __init__(self, read: Callable[[Ballot], float]) -> None:
        self._read = read
        self._votes: Counter[Hashable] = Counter()
        self._log_odds: defaultdict[Hashable, float] = defaultdict(float)
        # There may be thousands of keys with one vote, so their odds are kept summed.
        self._lone = _Sums()
        self._repeated: list[Hashable] = []

    def _add(self, ballot: Ballot) -> None:
        key, odds = ballot.key, self._read(ballot)
        self._votes[key] += 1
        self._log_odds[key] += math.log(odds)
        if self._votes[key] == 1:
            self._lone.add(key, odds)
        elif self._votes[key] == 2:
            self._lone.add(key, -float(self._lone.parts[key]))
            self._repeated.append(key)

    def weights(self) -> Mapping[Hashable, float]:
        *posteriors, _ = _softmax([*map(self._logit, self._votes), 0.0])
        return dict(zip(self._votes, posteriors, strict=True))

    def top(self) -> float:
        lone = math.log(self._lone.total * len(self._votes)) if self._lone.total else -math.inf
        *repeated, all_lone, _ = _softmax([*map(self._logit, self._repeated), lone, 0.0])
        return max([*repeated, all_lone * self._lone.top_share()])

    def _logit(self, key: Hashable) -> float:
        return self._log_odds[key] + self._votes[key] * math.log(len(self._votes))


def _softmax(logits: Sequence[float]) -> list[float]:
    top = max(logits)
    powers = [math.exp(logit - top) for logit in logits]
    total = math.fsum(powers)
    return [power / total for power in powers]
