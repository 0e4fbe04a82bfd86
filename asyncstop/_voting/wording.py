"""Keeps a turn cheap when its samples differ only in the wording of some string.

Samples that agree on everything but their strings have the same *shape*. Within a shape, a string
field that seldom repeats is left out of the count, so that the vote on the other fields can end.
Such a vote is never decided, because the samples did differ. A string that repeats is voted on.

Other votes do not do this: there, such a string may be the answer to a hard question.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace

from asyncstop._values import FREE_TEXT_SAMPLES, ignore_hint, is_free_text, key_of
from asyncstop._voting.deciding import Decider
from asyncstop._voting.lookahead import Bounds, LookAhead
from asyncstop._voting.pipeline import Pipeline, Sample
from asyncstop._voting.reading import Groups, ObjectKey
from asyncstop._voting.settings import VoteSettings
from asyncstop.results import Reason, Result
from asyncstop.rules.counting import Count, Method
from asyncstop.rules.partial import PartialVote
from asyncstop.rules.stopping import Rule
from asyncstop.rules.tally import Ballot, Tally


class _Shape:
    """The samples of one shape, and how often each of their strings has occurred."""

    def __init__(self) -> None:
        self._samples = 0
        self._most: Counter[str] = Counter()  # For each field, the count of its commonest strings.
        self._present: Counter[str] = Counter()
        self._counts: defaultdict[str, Counter[tuple[str, ...]]] = defaultdict(Counter)

    def add(self, key: ObjectKey) -> None:
        self._samples += 1
        for name, strings in key.texts.items():
            if strings:
                self._counts[name][strings] += 1
                self._most[name] = max(self._most[name], self._counts[name][strings])
                self._present[name] += 1

    def varying(self) -> list[str]:
        """The fields that are free text, or may yet prove to be."""
        counts = {name: self._commonest(name) for name in self._most}
        total = self._samples
        return [name for name, n in counts.items() if n < total and _may_be_free_text(n, total)]

    def is_certain(self) -> bool:
        """Whether there are enough samples to call all the `varying` fields free text."""
        return all(is_free_text(self._commonest(name), self._samples) for name in self.varying())

    def matches(self, key: ObjectKey) -> int:
        """How often the strings of `key` have occurred, in all."""
        return sum(self._counts[name][each] for name, each in key.texts.items() if each)

    def _commonest(self, name: str) -> int:
        return max(self._most[name], self._samples - self._present[name])


class _WordingCount(Count):
    """A count whose `tally` merges the samples that differ only in free text.

    Its result tallies the samples as they are. The answer is the winning group's most typical.
    """

    def __init__(self, tally: Tally, stop: Rule | None) -> None:
        super().__init__(tally, stop)
        self._exact = Tally((), tally.weigh, tally.budget)
        self._lost: list[bool] = []
        self._shapes: defaultdict[Hashable, _Shape] = defaultdict(_Shape)
        self._varying: dict[Hashable, list[str]] = {}

    def add(self, ballot: Ballot | None, *, lost: bool = False) -> None:
        self._exact.add(ballot, lost=lost)
        self._lost.append(lost)
        if ballot and isinstance(key := ballot.key, ObjectKey):
            shape = self._shapes[key.shape]
            shape.add(key)
            if (varying := shape.varying()) != self._varying.get(key.shape, []):
                self._varying[key.shape] = varying
                self.tally = Tally((), self.tally.weigh, self.tally.budget)
        for at in range(len(self.tally.slots), len(self._lost)):
            self.tally.add(self._merged(self._exact.slots[at]), lost=self._lost[at])

    def verdict(self) -> Reason | None:
        reason = super().verdict()
        if reason and len(keys := {b.key for b in self._voters(self.tally.leader)}) > 1:
            key = keys.pop()
            assert isinstance(key, ObjectKey)
            return Reason.FUTILE if self._shapes[key.shape].is_certain() else None
        return reason

    def result(self, reason: Reason) -> tuple[Result, Ballot | None]:
        result, winner = super().result(reason)
        if winner is None:
            return result, None
        voters = self._voters(winner.key)
        winner = voters[0]
        if isinstance(key := winner.key, ObjectKey):
            winner = _most_typical(voters, self._shapes[key.shape])
            if any(ballot.key != key for ballot in voters):
                hint = ignore_hint(self._varying[key.shape])
                result = replace(result, decided=False, detail=hint)
        first, *others = self._exact.candidates(winner.key)
        tally = (replace(first, answer=winner.answer), *others)
        agreement = self._exact.agreement(winner.key)
        return replace(result, answer=winner.answer, tally=tally, agreement=agreement), winner

    def _merged(self, ballot: Ballot | None) -> Ballot | None:
        if not (ballot and isinstance(key := ballot.key, ObjectKey)):
            return ballot
        names = self._varying.get(key.shape)
        return ballot.recast((key.shape, key.without(names)), ballot.answer) if names else ballot

    def _voters(self, group: Hashable) -> list[Ballot]:
        pairs = zip(self._exact.ballots, self.tally.ballots, strict=True)
        return [ballot for ballot, merged in pairs if merged.key == group]


class WordingDecider(Decider):
    """Merges samples, and looks ahead only as far as is safe when later ones may change that."""

    def __init__(self, settings: VoteSettings, groups: Groups, pipeline: Pipeline) -> None:
        super().__init__(settings, groups, pipeline)
        self._first_keys: dict[Hashable, ObjectKey] = {}  # By shape.
        self._may_merge = False  # Whether two different replies have the same shape.

    def receive(self, sample: Sample) -> None:
        super().receive(sample)
        if sample.ballot and isinstance(key := sample.ballot.key, ObjectKey):
            self._may_merge |= self._first_keys.setdefault(key.shape, key) != key

    def partial_vote(self) -> PartialVote:
        return PartialVote(self.count.tally) if self._may_merge else super().partial_vote()

    def bounds(self, vote: PartialVote, launched: int) -> Bounds:
        # Its earlier bounds may not hold now.
        self._look_ahead = LookAhead(self.count, self._settings.abstain)
        bounds, budget = super().bounds(vote, launched), self.count.tally.budget
        if self._may_merge:
            needed = min(max(bounds.needed, FREE_TEXT_SAMPLES), budget)
            # Neither bound is certain, and an error is raised only once the count reaches it.
            return Bounds(min(needed, max(self.first_fault, self.counted + 1)), budget)
        if bounds.ending and (not bounds.settled or self._is_wording_settled(bounds)):
            return bounds
        return Bounds(bounds.needed, budget)

    def _new_count(self, least_traces: int) -> Count:
        count = super()._new_count(least_traces)
        is_method = isinstance(self._settings.vote, Method)
        return count if is_method else _WordingCount(count.tally, count.stop)

    def _is_wording_settled(self, bounds: Bounds) -> bool:
        """Whether one wording has most of the leader's votes wherever the count might stop.

        Ignored fields may differ among those votes, and pending samples may add more wordings.
        """
        samples = [self.at(position) for position in range(bounds.horizon)]
        ballots = [each.ballot for each in samples if each and each.ballot]
        [(leader, votes)] = Counter(ballot.key for ballot in ballots).most_common(1)
        if not isinstance(leader, ObjectKey):
            return True
        if _may_be_free_text(votes, len(samples)):
            return False
        [(usual, _)] = Counter(key_of(b.answer) for b in ballots if b.key == leader).most_common(1)
        margin = 0
        for read, sample in enumerate(samples, 1):
            if sample is None:
                margin -= 1
            elif sample.ballot and sample.ballot.key == leader:
                margin += 1 if key_of(sample.ballot.answer) == usual else -1
            if margin <= 0 and read >= bounds.needed:
                return False
        return True


def _may_be_free_text(commonest: int, samples: int) -> bool:
    """Whether a field is free text, or would be if the first few samples all brought new values."""
    return is_free_text(commonest, max(samples, FREE_TEXT_SAMPLES + 1))


def _most_typical(ballots: Sequence[Ballot], shape: _Shape) -> Ballot:
    """The first ballot with the commonest strings, and then with the most typical wording."""
    if len({str(ballot.answer) for ballot in ballots}) == 1:  # Keys of large objects are slow.
        return ballots[0]
    firsts: dict[Hashable, str] = {}
    texts = [firsts.setdefault(key_of(ballot.answer), str(ballot.answer)) for ballot in ballots]
    copies = Counter(texts)
    similarity = _similarities(copies) if len(copies) > 1 else {texts[0]: 0.0}

    def rank(at: int) -> tuple[int, bool, float]:
        key, text = ballots[at].key, texts[at]
        assert isinstance(key, ObjectKey)
        return shape.matches(key), 2 * copies[text] > len(texts), similarity[text]

    return ballots[max(range(len(ballots)), key=rank)]


def _similarities(copies: Counter[str]) -> dict[str, float]:
    """Each text's summed cosine similarity to all of them, by trigrams, which need no spaces."""
    trigrams = {text: _trigrams(text.casefold()) for text in copies}
    centre: Counter[str] = Counter()
    for text, own in trigrams.items():
        centre.update(dict.fromkeys(own, copies[text] / math.sqrt(len(own))))
    return {
        text: round(math.fsum(centre[gram] for gram in own) / math.sqrt(len(own)), 9)
        for text, own in trigrams.items()
    }


def _trigrams(text: str) -> set[str]:
    return {text[start : start + 3] for start in range(max(len(text) - 2, 1))}
