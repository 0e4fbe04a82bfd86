"""Scales keep a vote's weights up to date as ballots arrive, without going over earlier ones."""

import heapq
import math
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from fractions import Fraction
from typing import TYPE_CHECKING, Any, Self, TypeAlias

if TYPE_CHECKING:
    from asyncstop.rules.tally import Ballot

Read: TypeAlias = Callable[["Ballot"], float]


class Scale(ABC):
    """The weights of a growing list of ballots."""

    _held = 0

    def holding(self, ballots: Sequence["Ballot"]) -> Self:
        """This scale, once it has taken in those of `ballots` that are new."""
        while self._held < len(ballots):
            self._add(ballots[self._held])
            self._held += 1
        return self

    @abstractmethod
    def weights(self) -> Mapping[Hashable, float]:
        """Each key's weight. A key that is left out has none."""

    def top(self) -> float:
        """The heaviest key's weight."""
        return max(self.weights().values())

    def top_share(self) -> float:
        """The heaviest key's part of the whole weight."""
        weights = self.weights().values()
        return max(weights) / total if (total := sum(weights)) else 0.0

    @abstractmethod
    def _add(self, ballot: "Ballot") -> None: ...


def scale_for(vote: Any) -> Scale:
    """The vote's own scale or, for a plain function, one that calls it afresh."""
    scale: Scale = vote.scale() if hasattr(vote, "scale") else _Recount(vote)
    return scale


class _Recount(Scale):
    def __init__(self, vote: Callable[[Sequence["Ballot"]], Any]) -> None:
        self._vote = vote
        self._ballots: list[Ballot] = []
        self._weights: Mapping[Hashable, float] | None = None

    def _add(self, ballot: "Ballot") -> None:
        self._ballots.append(ballot)
        self._weights = None

    def weights(self) -> Mapping[Hashable, float]:
        if self._weights is None:
            weights = self._vote(self._ballots[:])
            if not isinstance(weights, Mapping):
                raise TypeError(f"a vote must return each ballot.key's weight, not {weights!r}")
            keys = {ballot.key for ballot in self._ballots}
            if weights and keys.isdisjoint(weights):
                raise ValueError("a vote must give its weights by ballot.key, and used other keys")
            self._weights = {key: _checked(weights[key]) for key in weights if key in keys}
        return self._weights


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


class Additive(Scale):
    """A key weighs the sum of its ballots' scores, among the best `keep` of all ballots."""

    def __init__(self, read: Read, keep: float) -> None:
        self._read, self._keep = read, keep
        self._sums = _Sums()
        # Heaps of the worst that is kept and of the best that is not. Earlier ballots win ties.
        self._kept: list[tuple[float, int, Hashable]] = []
        self._left: list[tuple[float, int, Hashable]] = []

    def _add(self, ballot: "Ballot") -> None:
        weight = _checked(self._read(ballot))
        self._sums.add(ballot.key, weight)
        heapq.heappush(self._kept, (weight, -self._held, ballot.key))
        if self._keep < 1:
            self._move(self._kept, self._left)
            if len(self._kept) < math.ceil(round(self._keep * (self._held + 1), 9)):
                self._move(self._left, self._kept)

    def _move(self, source: list[Any], target: list[Any]) -> None:
        weight, order, key = heapq.heappop(source)
        heapq.heappush(target, (-weight, -order, key))
        self._sums.add(key, -weight)

    def weights(self) -> Mapping[Hashable, float]:
        return {key: float(part) for key, part in self._sums.parts.items()}

    def top_share(self) -> float:
        return self._sums.top_share()


class Softmax(Scale):
    """A key weighs its ballots' part of a softmax over all scores."""

    def __init__(self, read: Read, temperature: float) -> None:
        self._read, self._temperature = read, temperature
        self._scores: list[tuple[Hashable, float]] = []
        self._sums = _Sums()
        self._base = -math.inf

    def _add(self, ballot: "Ballot") -> None:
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


class Odds(Scale):
    """A key weighs its posterior, where `read` gives a ballot's odds of being right.

    With k keys, a wrong ballot picks each other key, or one that is unseen, with chance 1 / k.
    """

    def __init__(self, read: Read) -> None:
        self._read = read
        self._votes: Counter[Hashable] = Counter()
        self._log_odds: defaultdict[Hashable, float] = defaultdict(float)
        # There may be thousands of keys with one vote, so their odds are kept summed.
        self._lone = _Sums()
        self._repeated: list[Hashable] = []

    def _add(self, ballot: "Ballot") -> None:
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


def _checked(weight: float) -> float:
    if not 0 <= weight < math.inf:
        raise ValueError(
            f"a vote's weights must be finite and not negative, not {weight!r}: "
            "Best(score) picks by a score of any sign"
        )
    return float(weight)
