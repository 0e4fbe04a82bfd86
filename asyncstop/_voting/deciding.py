"""Counts the samples of a vote in order, as the sequential algorithm would.

A sample's *position* is its index in launch order or, under ``order="finish"``, in finish order.
"""

from collections.abc import Hashable
from dataclasses import replace

from asyncstop._voting import copies
from asyncstop._voting.lookahead import GIVE_UP_AFTER, Bounds, LookAhead
from asyncstop._voting.pipeline import Pipeline, Sample
from asyncstop._voting.reading import Groups
from asyncstop._voting.settings import VoteSettings
from asyncstop.results import Reason, Result, Status
from asyncstop.rules import Ballot
from asyncstop.rules.counting import Count
from asyncstop.rules.partial import DROPPED, LOST, PENDING, PartialVote
from asyncstop.sources import describe


class Decider:
    """The count of one vote, and the ready samples that wait for earlier ones to be counted.

    No rule stops until a trace from each member of an ensemble has been counted. With `Variants`,
    each member must also have cast a vote.

    Attributes:
        positions: The sample in each position; None for one that is pending.
        received: How many samples have a position.
        first_fault: The first position whose sample has a fault, or else the budget.
        has_early_answer: Whether any of the first `GIVE_UP_AFTER` samples was readable or dropped.
            Always true with no stop rule, since such a vote never gives up.
    """

    def __init__(self, settings: VoteSettings, groups: Groups, pipeline: Pipeline) -> None:
        self._settings, self._groups, self._warmup = settings, groups, pipeline.held_votes
        self._members = len(pipeline.models)
        self._must_vote = any(describe(member).variant for member in pipeline.models)
        one_round = 0 if settings.races or self._members == 1 else self._members
        one_round = min(one_round, settings.max_traces)
        self._awaited_members = set(range(self._members if self._must_vote else one_round))
        filtered = self._warmup if settings.measure and settings.measure.strict else 1
        self.count = self._new_count(least_traces=max(one_round, filtered, 1))
        self.copies = copies.Copies()
        self.positions: list[Sample | None] = []
        self.received = 0
        self.first_fault = settings.max_traces
        self.has_early_answer = settings.stop is None
        self._look_ahead = LookAhead(self.count, settings.abstain)
        self._looks_ahead = bool(settings.stop or settings.abstain) and not settings.races
        self._early_losses = 0

    @property
    def counted(self) -> int:
        """How many leading positions are in the count."""
        return len(self.count.tally.slots)

    @property
    def has_only_early_losses(self) -> bool:
        """Whether some of the first samples have ended, and none was readable or dropped."""
        return self._early_losses > 0 and not self.has_early_answer

    @property
    def has_a_reply(self) -> bool:
        """Whether any of the first samples has ended without an error."""
        return any(sample and not sample.trace.error for sample in self.positions[:GIVE_UP_AFTER])

    @property
    def is_warming_up(self) -> bool:
        """Whether the count has yet to pass DeepConf's warm-up."""
        return self.counted < self._warmup

    def receive(self, sample: Sample) -> None:
        """Store a ready sample at its position, until all earlier ones have been counted."""
        by_finish, trace = self._settings.by_finish, sample.trace
        position = self.received if by_finish else sample.number
        self.positions += [None] * (position + 1 - len(self.positions))
        self.positions[position] = sample
        self.received += 1
        if sample.fault is not None:
            self.first_fault = min(self.first_fault, position)
        elif sample.ballot or trace.answer is not None or trace.status is Status.DROPPED:
            self.has_early_answer |= by_finish or sample.number < GIVE_UP_AFTER
        else:
            self._early_losses += sample.number < GIVE_UP_AFTER

    def at(self, position: int) -> Sample | None:
        """The sample at this position; None while that is pending."""
        return self.positions[position] if position < len(self.positions) else None

    def next_sample(self) -> Sample | None:
        """The sample to count next, if it has ended and has no fault."""
        return self.at(self.counted) if self.counted < self.first_fault else None

    def fail_next(self, sample: Sample, fault: Exception) -> None:
        """Record that grouping the key of `next_sample` raised `fault`."""
        sample.fault, self.first_fault = fault, self.counted

    def fault_before(self, needed: int) -> Exception | None:
        """The error that ends the run, if one of the first `needed` samples has one."""
        sample = self.at(self.first_fault) if self.first_fault < needed else None
        return sample.fault if sample else None

    def count_next(self) -> Reason | None:
        """Count one more position, and say why the vote stops there, if it does."""
        self.add_next()
        if self.copies.count == copies.STOP_AFTER:
            return Reason.COPIES
        if self._early_losses == GIVE_UP_AFTER <= self.counted and not self.has_early_answer:
            return Reason.NO_VOTES
        if not self._awaited_members and (verdict := self.count.verdict()):
            return verdict
        return Reason.EXHAUSTED if self.counted == self._settings.max_traces else None

    def add_next(self) -> None:
        """Count one more position, even if it is pending."""
        sample = self.at(self.counted)
        self._add(self.count, sample)
        if sample is None:
            return
        self.copies = self.copies.after(sample.trace)
        if sample.ballot or not self._must_vote:
            self._awaited_members.discard(sample.number % self._members)
        if sample.ballot:
            self._groups.count(sample.ballot.key)

    def result(self, reason: Reason) -> tuple[Result, Ballot | None]:
        """The result of the count, without its traces, and the ballot that represents it."""
        result, winner = self.count.result(reason)
        if (self.copies.count or 0) > 1:
            reason = reason if reason.cuts_short else Reason.COPIES
            result = replace(result, reason=reason, decided=False, detail=copies.CAUSE)
        elif self._must_vote and self._awaited_members and winner:
            silent = ", ".join(map(str, sorted(self._awaited_members)))
            result = replace(result, decided=False, detail=f"no vote came from variant {silent}")
        elif reason is Reason.SETTLED or (reason is Reason.DECIDED and not result.decided):
            result = replace(result, reason=self._why_undecided(reason), decided=False)
        return result, winner

    def recount(self) -> Count:
        """A new count of every sample received so far."""
        count = self._new_count(least_traces=1)
        for sample in self.positions:
            self._add(count, sample)
        return count

    def partial_vote(self) -> PartialVote:
        """What is known of each position. Nothing from a fault on will ever be counted."""
        if not self._looks_ahead:
            return PartialVote(self.count.tally)
        uncertain = self._groups.uncertain()
        later = self.positions[self.counted : self.first_fault]
        return PartialVote(self.count.tally, [self._entry(sample, uncertain) for sample in later])

    def known_keys(self, first: int) -> list[Hashable]:
        """The key, or a `NoKey`, at each of the `first` positions that is not pending."""
        return [self._entry(sample, set()) for sample in self.positions[:first] if sample]

    def bounds(self, vote: PartialVote, launched: int) -> Bounds:
        """How early and how late the vote can end, and whether its result is already certain."""
        budget = self._settings.max_traces
        if self.is_warming_up:
            return Bounds(self._warmup, budget)
        if not self._looks_ahead:
            return Bounds(budget, budget)
        look_ahead = self._look_ahead
        look_ahead.may_be_empty = not self.has_early_answer
        look_ahead.copies_until = self._copies_until()
        look_ahead.awaits_members = bool(self._awaited_members)
        bounds = look_ahead.bounds(vote, launched)
        if self.first_fault < bounds.needed:  # Raise only if the sample is surely needed.
            return bounds._replace(needed=look_ahead.first_end(vote))
        return bounds

    def _new_count(self, least_traces: int) -> Count:
        return self._settings.count(least_traces)

    def _why_undecided(self, reason: Reason) -> Reason:
        tally, verdict = self.count.tally, self.count.verdict()
        if verdict is Reason.DECIDED and tally.lost > tally.counts[tally.leader]:
            return Reason.LOST
        return Reason.FUTILE if reason is Reason.DECIDED or verdict is Reason.FUTILE else reason

    def _add(self, count: Count, sample: Sample | None) -> None:
        ballot = sample.ballot if sample else None
        if ballot and (name := self._groups.name(ballot.key)) is not ballot.key:
            ballot = ballot.recast(name, ballot.answer)
        count.add(ballot, lost=sample is not None and sample.is_lost)

    def _entry(self, sample: Sample | None, uncertain: set[Hashable]) -> Hashable:
        if sample is None:
            return PENDING
        if sample.ballot is None:
            return LOST if sample.is_lost else DROPPED
        return PENDING if sample.ballot.key in uncertain else self._groups.name(sample.ballot.key)

    def _copies_until(self) -> int:
        """The most traces that could be read with no two of them known to differ."""
        so_far = self.copies
        for position in range(self.counted, len(self.positions)):
            if so_far.count is None:
                return position - 1
            if sample := self.positions[position]:
                so_far = so_far.after(sample.trace)
        return len(self.positions) - 1 if so_far.count is None else self._settings.max_traces
