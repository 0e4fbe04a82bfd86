"""Ballots and their running count: what stop rules and votes are given."""

import heapq
import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self, TypeAlias, final

from asyncstop.results import Candidate, Scores

DEFAULT_BUDGET = 40


@final
@dataclass(frozen=True, slots=True)
class Ballot:
    """One finished, readable trace that survived pruning.

    Attributes:
        index: The trace's index.
        key: What is counted.
        answer: The answer as `extract` gave it.
        scores: The trace's confidence, if a rule asked for it.
        text: The trace's reply.
        model: The name of the model that cast it, if the source gave one.
        marks: The cached results of the rules' scoring functions, by function.
        tokens: The trace's output tokens, reasoning included.
        reasoning: Its reasoning, where the server streams that apart from the reply.
        question_id: The id of the question that it answers, if the source gave one.
    """

    index: int
    key: Hashable
    answer: Any = None
    scores: Scores | None = None
    text: str = field(default="", repr=False)
    model: str | None = None
    marks: Mapping[int, Any] = field(default_factory=dict, repr=False, compare=False)
    tokens: int = 0
    reasoning: str = field(default="", repr=False)
    question_id: str | None = None

    def recast(self, key: Hashable, answer: Any) -> "Ballot":
        """The same trace's ballot for something else, such as one field of its answer."""
        same = self.scores, self.text, self.model, self.marks, self.tokens, self.reasoning
        return Ballot(self.index, key, answer, *same, self.question_id)

    def mark(self, score: Callable[["Ballot"], Any]) -> Any:
        """``score(self)``, from `marks` if the run has already called it."""
        return self.marks[id(score)] if id(score) in self.marks else score(self)


class Counts(NamedTuple):
    """A vote in numbers: what `Stop.verdict` is given.

    Attributes:
        lead: The votes for the commonest answer.
        rival: The votes for the second commonest.
        others: The votes for all the rest together.
        read: The traces read so far, including those that cast no vote.
        budget: The most traces that the run may read.
    """

    lead: int
    rival: int
    others: int
    read: int
    budget: int

    @property
    def votes(self) -> int:
        """The votes cast."""
        return self.lead + self.rival + self.others


Weigh: TypeAlias = Callable[[Sequence[Ballot]], Mapping[Hashable, float]]


class Accumulator(ABC):
    """A vote's weights, kept up to date as ballots arrive without going over earlier ones."""

    _seen = 0

    def update(self, ballots: Sequence[Ballot]) -> Self:
        """Take in those of `ballots` that are new."""
        while self._seen < len(ballots):
            self._add(ballots[self._seen])
            self._seen += 1
        return self

    @abstractmethod
    def weights(self) -> Mapping[Hashable, float]:
        """Each key's weight. A key that is left out has none."""

    def top(self) -> float:
        """The heaviest key's weight."""
        return max(self.weights().values())

    def top_share(self) -> float:
        """The heaviest key's share of the total weight."""
        weights = self.weights().values()
        return max(weights) / total if (total := sum(weights)) else 0.0

    @abstractmethod
    def _add(self, ballot: Ballot) -> None: ...


class _Recount(Accumulator):
    """The weights of a vote that is a plain function, which is called on all ballots."""

    def __init__(self, vote: Callable[[Sequence[Ballot]], Any]) -> None:
        self._vote = vote
        self._ballots: list[Ballot] = []
        self._weights: Mapping[Hashable, float] | None = None

    def _add(self, ballot: Ballot) -> None:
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
            self._weights = {key: checked_weight(weights[key]) for key in weights if key in keys}
        return self._weights


class Tally:
    """The vote so far. A run adds to its tally, so copy whatever you want to keep.

    Args:
        slots: The traces to start with.
        weigh: The run's vote. By default each ballot weighs 1.
        budget: The most traces that the run may read.

    Attributes:
        slots: One entry for each trace read, in order: its ballot, or None if it cast no vote.
        ballots: The votes cast, in order.
        counts: Each key's number of votes, in order of first vote.
        firsts: Each key's first ballot.
        sizes: How many keys have each number of votes.
        top_two: The two commonest keys, or None. A tie goes to the one voted for first.
        lost: How many traces cast no vote, other than those that were dropped or cancelled.
    """

    def __init__(
        self,
        slots: Iterable[Ballot | None] = (),
        weigh: Weigh | None = None,
        budget: int = DEFAULT_BUDGET,
    ) -> None:
        self.weigh, self.budget = weigh, budget
        self.slots: list[Ballot | None] = []
        self.ballots: list[Ballot] = []
        self.counts: Counter[Hashable] = Counter()
        self.firsts: dict[Hashable, Ballot] = {}
        self.sizes: Counter[int] = Counter()
        self.top_two: tuple[Hashable, Hashable] = None, None
        self.lost = 0
        self._first_positions: dict[Hashable, int] = {}
        self._accumulators: dict[int, Accumulator] = {}
        for ballot in slots:
            self.add(ballot)

    def __repr__(self) -> str:
        return f"<Tally of {len(self.slots)} traces: {dict(self.counts.most_common(5))}>"

    def add(self, ballot: Ballot | None, *, lost: bool = False) -> None:
        """Count the next trace."""
        self.slots.append(ballot)
        self.lost += lost
        if ballot is None:
            return
        key = ballot.key
        self.ballots.append(ballot)
        if votes := self.counts[key]:
            self.sizes[votes] -= 1
            if not self.sizes[votes]:
                del self.sizes[votes]
        else:
            self.firsts[key], self._first_positions[key] = ballot, len(self.slots) - 1
        self.counts[key] = votes + 1
        self.sizes[votes + 1] += 1
        leader, runner_up = self.top_two
        if key != leader and (rank := self.rank(key)) >= self.rank(runner_up):
            self.top_two = (key, leader) if rank > self.rank(leader) else (leader, key)

    def rank(self, key: Hashable) -> tuple[int, int]:
        """Higher for more votes, and then for an earlier first vote."""
        return self.counts[key], -self._first_positions.get(key, len(self.slots))

    @property
    def margin(self) -> tuple[int, int, int]:
        """The number of votes for the commonest key, for the next, and for all the others."""
        lead, rival = self.counts[self.top_two[0]], self.counts[self.top_two[1]]
        return lead, rival, len(self.ballots) - lead - rival

    @property
    def totals(self) -> Counts:
        """`margin`, with the traces read and the budget."""
        return Counts(*self.margin, len(self.slots), self.budget)

    @property
    def weights(self) -> Mapping[Hashable, float]:
        """Each key's weight under the run's `vote`, in order of first vote."""
        return self.counts if self.weigh is None else self.weights_by(self.weigh)

    def weights_by(self, vote: Weigh) -> Mapping[Hashable, float]:
        """Each key's weight under `vote`, in order of first vote."""
        weights = self._accumulator(vote).weights() if self.ballots else {}
        return {key: weights.get(key, 0.0) for key in self.counts}

    def top_weight_by(self, vote: Weigh) -> float:
        """The heaviest key's weight under `vote`."""
        return self._accumulator(vote).top() if self.ballots else 0.0

    @property
    def leader(self) -> Hashable:
        """The heaviest key, a tie going to the one voted for first; None with no votes."""
        return self.top_two[0] if self.weigh is None else heaviest(self.weights)

    @property
    def top_share(self) -> float:
        """The leader's share of the total weight."""
        if self.weigh is None or not self.ballots:
            return self.share(self.leader)
        return self._accumulator(self.weigh).top_share()

    def share(self, key: Hashable) -> float:
        """The share of the total weight that `key` has."""
        weights = self.weights
        total = len(self.ballots) if self.weigh is None else sum(weights.values())
        return weights[key] / total if total else 0.0

    def agreement(self, key: Hashable) -> float:
        """Its `share`, where each lost trace is a vote of average weight against it."""
        votes = len(self.ballots)
        if self.weigh is None:
            return self.counts[key] / (votes + self.lost)
        return self.share(key) * (votes / (votes + self.lost))

    def candidates(self, winner: Hashable, most: int | None = None) -> tuple[Candidate, ...]:
        """The tally as a result shows it: `winner`, then the rest by weight."""
        weights = self.weights
        ranked = heapq.nlargest(most or len(weights), weights, key=weights.__getitem__)
        keys = [winner, *(key for key in ranked if key != winner)][:most]
        return tuple(Candidate(self.firsts[k].answer, self.counts[k], weights[k]) for k in keys)

    def _accumulator(self, vote: Weigh) -> Accumulator:
        if id(vote) not in self._accumulators:
            own = getattr(vote, "accumulator", None)
            self._accumulators[id(vote)] = own() if own else _Recount(vote)
        return self._accumulators[id(vote)].update(self.ballots)


def tally_for(vote: Weigh, budget: int) -> Tally:
    """An empty tally. Under an unweighted vote, it keeps no weights."""
    return Tally((), None if getattr(vote, "is_unweighted", False) else vote, budget)


def heaviest(weights: Mapping[Hashable, float]) -> Hashable:
    """The first key with the most weight; None if there is none."""
    return max(weights, key=weights.__getitem__, default=None)


def checked_weight(weight: float) -> float:
    """`weight` as a float, if it is a valid weight."""
    if not 0 <= weight < math.inf:
        raise ValueError(
            f"a vote's weights must be finite and not negative, not {weight!r}: "
            "Best(score) picks by a score of any sign"
        )
    return float(weight)
