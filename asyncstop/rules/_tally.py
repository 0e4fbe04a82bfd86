"""Ballots and their count: what stop rules and votes are given."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, final

from asyncstop.results import Candidate, Scores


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
    """

    index: int
    key: Hashable
    answer: Any = None
    scores: Scores | None = None
    text: str = field(default="", repr=False)


Weigh = Callable[[Sequence[Ballot]], Mapping[Hashable, float]]


def count(ballots: Sequence[Ballot]) -> Mapping[Hashable, int]:
    """Each key's number of ballots, in order of first vote."""
    return Counter([ballot.key for ballot in ballots])


@dataclass(frozen=True)
class Tally:
    """The vote at one point of a run.

    Attributes:
        slots: One entry for each trace read, in order: its ballot, or None if it cast no vote.
    """

    slots: Sequence[Ballot | None]
    weigh: Weigh = field(default=count, repr=False)

    @cached_property
    def ballots(self) -> list[Ballot]:
        """The votes cast, in order."""
        return [ballot for ballot in self.slots if ballot is not None]

    @cached_property
    def counts(self) -> Mapping[Hashable, int]:
        """Each key's number of votes, in order of first vote."""
        return count(self.ballots)

    @cached_property
    def weights(self) -> Mapping[Hashable, float]:
        """Each key's weight under the run's `vote`, in order of first vote."""
        weights = self.weigh(self.ballots) if self.ballots else {}
        if not all(0 <= weight < math.inf for weight in weights.values()):
            raise ValueError(
                f"a vote's weights must be finite and not negative: {list(weights.values())}"
            )
        return {key: weights.get(key, 0.0) for key in self.counts}

    @property
    def leader(self) -> Hashable:
        """The heaviest key, a tie going to the one voted for first; None with no votes."""
        return max(self.weights, key=self.weights.__getitem__, default=None)

    @property
    def margin(self) -> tuple[int, int, int]:
        """The number of votes for the commonest key, for the next, and for all the others."""
        lead, rival, *others = *sorted(self.counts.values(), reverse=True), 0, 0
        return lead, rival, sum(others)

    def share(self, key: Hashable) -> float:
        """The part of the whole weight that `key` has."""
        total = sum(self.weights.values())
        return self.weights[key] / total if total else 0.0

    def candidates(self, winner: Hashable, most: int | None = None) -> tuple[Candidate, ...]:
        """The tally as a result shows it: `winner`, then the rest by weight."""
        answers = {ballot.key: ballot.answer for ballot in reversed(self.ballots)}
        ranked = sorted(self.counts, key=lambda key: (key != winner, -self.weights[key]))
        return tuple(Candidate(answers[k], self.counts[k], self.weights[k]) for k in ranked[:most])
