"""Votes: how ballots become each answer's weight. The heaviest answer wins."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Awaitable, Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Protocol, TypeAlias, final, get_args

from asyncstop import _checks
from asyncstop.errors import LogprobsError
from asyncstop.rules._scales import Additive, Odds, Scale, Softmax
from asyncstop.rules.tally import Ballot

ScoreName: TypeAlias = Literal["lowest", "mean", "tail", "bottom", "probability"]
Score: TypeAlias = ScoreName | Callable[[Ballot], float | Awaitable[float]]
"""One of a trace's `Scores` by name, or a function that scores a ballot, plain or async."""

# A trace whose every token was certain has a probability of exactly 1 once rounded.
_SUREST = 1 - 1e-12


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

    counts_heads: ClassVar[bool] = True  # So a run can tell who wins before all have voted.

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
        return self.scale().holding(ballots).weights()

    @abstractmethod
    def scale(self) -> Scale: ...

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
    """DeepConf's votes: each trace weighs as much as its `score`.

    Attributes:
        score: ``"lowest"``, ``"mean"``, ``"tail"``, ``"bottom"``, or a function of a ballot.
        keep: The share of ballots that count, highest score first, rounded up.
    """

    score: Score = "lowest"
    keep: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        _checks.within("keep", self.keep, "(0, 1]")

    def scale(self) -> Scale:
        return Additive(self._read, self.keep)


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

    def scale(self) -> Scale:
        return Softmax(self._read, self.temperature)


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

    def scale(self) -> Scale:
        return Odds(self._odds)

    def _odds(self, ballot: Ballot) -> float:
        _checks.within("a CGES score", score := self._read(ballot), "(0, 1]")
        chance = min(score, _SUREST)
        return chance / (1 - chance)
