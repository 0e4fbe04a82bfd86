"""`Voting` runs one vote, by joining three parts.

- `Pipeline` takes each trace from its first chunk to a ballot.
- `Decider` counts the ballots in order, as the sequential algorithm would, and works out what the
  pending traces could still change.
- `Scheduler` sends the traces.

After anything happens to a trace, `Voting._advance` counts what it can, ends the vote if the
result is certain, and otherwise cancels and sends traces to fit the new bounds.
"""

import secrets
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from enum import Enum, auto
from functools import partial
from typing import Any, NoReturn

from asyncstop import _checks
from asyncstop._engine import Ledger, Steps
from asyncstop._engine.waiting import ask
from asyncstop._values import key_of
from asyncstop._voting.announcing import Announcer
from asyncstop._voting.conclusion import conclude, failure_of
from asyncstop._voting.deciding import Decider
from asyncstop._voting.grouping import Groups
from asyncstop._voting.lookahead import Bounds
from asyncstop._voting.pipeline import Pipeline
from asyncstop._voting.pruning import warmups_for
from asyncstop._voting.reading import OtherReplies, Reader
from asyncstop._voting.recording import Recording
from asyncstop._voting.samples import Sample
from asyncstop._voting.scheduling import Scheduler
from asyncstop._voting.settings import VoteSettings
from asyncstop._voting.variants import AnswerMap
from asyncstop.results import Candidate, Reason, Result, Status, Trace
from asyncstop.sources import Source, describe, members_of, trace_seed

_WORK_PER_PAUSE = 64
"""How many traces are counted, sent or cancelled before other tasks get a turn."""


class _Phase(Enum):
    NEW = auto()
    VOTING = auto()
    PAUSED = auto()
    DONE = auto()


def reraise(error: Exception) -> NoReturn:
    """The default failure handler of a vote. A cascade passes its own, to try the next stage."""
    raise error


def _answers_are_listed(source: Source) -> bool:
    return all(isinstance(describe(member).variant, AnswerMap) for member in members_of(source))


class Voting:
    """Samples `source` until the vote is settled.

    Args:
        others: Replies that vote although they are not answers.
    """

    _speculation_cap: int | None = None
    _decider_type = Decider
    _closes_early = True

    def __init__(
        self, source: Source, settings: VoteSettings, others: OtherReplies | None = None
    ) -> None:
        _checks.function("source", source)
        settings.check_with(members_of(source))
        if _answers_are_listed(source) and not (
            settings.key or settings.equal or hasattr(settings.vote, "key")
        ):
            settings = replace(settings, key=key_of)  # The extractor would merge "Cat" with "cat".
        self.source, self.settings = source, settings
        self._others = others or OtherReplies()
        self._phase = _Phase.NEW
        self._grouping: Sample | None = None
        self._recording: Recording | None = None
        self._ending: tuple[Reason, int] | None = None

    def start(
        self,
        ledger: Ledger,
        decide: Callable[[Result], None],
        fail: Callable[[Exception], None] = reraise,
    ) -> None:
        """Build the vote's parts and send its first requests. It ends in `decide` or `fail`."""
        settings, models = self.settings, members_of(self.source)
        seed = secrets.randbits(63) if settings.seed is None else settings.seed
        self._ledger, self._decide, self._fail = ledger, decide, fail
        judge_seed = trace_seed(seed, -(2**20))  # Far from every sample's seed.
        self._extractor = settings.extractor.bind(partial(ask, ledger, judge_seed))
        reader = Reader(self._extractor, self._others, closes_early=self._closes_early)
        warmups = warmups_for(settings, len(models))
        self._groups = Groups(self._extractor, reader.values)
        self._announcer = Announcer(ledger, settings, self._groups)
        warmup = sum(each.size for each in warmups if each.holds_votes)
        self._decider = self._decider_type(settings, self._groups, warmup, self.source)
        self._pipeline = Pipeline(
            ledger,
            settings,
            models,
            reader,
            warmups,
            on_ready=self._on_ready,
            on_change=self._advance,
        )
        self._scheduler = Scheduler(
            ledger,
            settings,
            models,
            self._pipeline,
            self._decider,
            seed=seed,
            speculation_cap=self._speculation_cap,
            on_change=self._advance,
        )
        if settings.record and not ledger.has_budget and settings.record.chooses():
            groups = Groups(self._extractor, reader.values)
            self._recording = Recording(
                ledger, settings, self._pipeline, self._scheduler, groups, self._advance
            )
        self._phase = _Phase.VOTING
        self._advance()

    def interrupt(self, reason: Reason) -> None:
        if self._recording:  # The traces that have ended may be enough to decide.
            self._recording = None
            self._advance()
            self._ledger.interrupt(reason)
            return
        if self._ending is None:
            self._pipeline.release()
        self._finish(*self._ending or (reason, len(self._decider.positions)))

    def standing(self) -> tuple[Any, tuple[Candidate, ...]]:
        if self._phase is _Phase.NEW:
            return None, ()
        result, _ = self._decider.recount().result(Reason.CANCELLED)
        return result.answer, result.tally

    def _on_ready(self, sample: Sample) -> None:
        self._decider.receive(sample)
        self._scheduler.learn(sample.trace)
        if sample.ballot and self._groups.expect(sample.ballot.key):
            self._announcer.announce(sample.ballot)

    def _advance(self) -> None:
        while self._phase is _Phase.VOTING and self._step():
            if not self._ledger.perform(self._pause(), self._resume):
                self._phase = _Phase.PAUSED

    def _pause(self) -> Steps:
        yield self._ledger.pause()

    def _resume(self) -> None:
        self._phase = _Phase.VOTING
        self._advance()

    def _step(self) -> bool:
        """Count, cancel and send up to `_WORK_PER_PAUSE` traces. Return whether work remains."""
        if self._ending:
            return self._cancel_and_finish(*self._ending)
        if self._recording and self._recording.holds_vote():
            return False
        for _ in range(_WORK_PER_PAUSE):
            if not self._is_countable(self._decider.next_sample()):
                return self._act_on_bounds()
            if reason := self._decider.count_next():
                return self._cancel_and_finish(reason, self._decider.counted)
        return True

    def _is_countable(self, sample: Sample | None) -> bool:
        """Whether `sample` can be counted. Starts grouping its key, if that must come first."""
        if sample is None or sample.ballot is None:
            return sample is not None
        if not self._groups.knows(sample.ballot.key) and self._grouping is not sample:
            self._grouping = sample
            self._ledger.perform(self._group(sample), self._advance)
        if known := self._groups.knows(sample.ballot.key):
            self._announcer.announce(sample.ballot)
        return known

    def _group(self, sample: Sample) -> Steps:
        try:
            yield from self._groups.group(sample.trace.key)
        except Exception as fault:
            self._decider.fail_next(sample, fault)

    def _act_on_bounds(self) -> bool:
        bounds, targets = self._scheduler.plan()
        # With no reply yet, a hopeless vote may have to raise instead.
        hopeless = bounds.ending is Reason.HOPELESS and self._decider.has_a_reply
        if bounds.ending and (hopeless or self._is_settled(bounds)):
            return self._cancel_and_finish(bounds.ending, bounds.horizon)
        if fault := self._decider.fault_before(bounds.needed):
            self._close()
            self._fail(fault)
            return False
        in_order = not self.settings.by_finish
        if in_order and self._pipeline.cancel_from(targets.horizon, _WORK_PER_PAUSE):
            return True
        self._scheduler.mark_needed(targets)
        return all(self._scheduler.send_next(targets) for _ in range(_WORK_PER_PAUSE))

    def _is_settled(self, bounds: Bounds) -> bool:
        return bounds.settled

    def _cancel_and_finish(self, reason: Reason, read: int) -> bool:
        """Cancel a batch of traces, and `_finish` if none is left. Return whether more remain."""
        self._ending = reason, read
        if self._pipeline.cancel_from(0, _WORK_PER_PAUSE):
            return True
        self._finish(reason, read)
        return False

    def _finish(self, reason: Reason, read: int) -> None:
        """End the vote on the first `read` positions, of which some may still be pending."""
        decider = self._decider
        while decider.counted < read:
            self._group_without_waiting(decider.at(decider.counted))
            decider.add_next()
        self._scheduler.learn_dissent()
        result, winner = decider.result(reason)
        samples = [sample for sample in decider.positions[:read] if sample]
        for sample in samples:
            if sample.ballot:
                self._announcer.announce(sample.ballot)
                sample.trace.voted, sample.trace.key = True, self._groups.name(sample.ballot.key)
        traces = self._close()
        own = [t for s in samples if (t := traces[s.trace.index]).status is not Status.CANCELLED]
        if not reason.cuts_short and (failure := failure_of(own)):
            return self._fail(failure)
        threshold, window = self._pipeline.calibration()
        result = replace(
            result,
            winner=winner and traces[winner.index],
            traces=traces,
            threshold=threshold,
            window=window,
            finish_order=self.settings.by_finish,
        )
        return self._decide(conclude(result, own, self.settings, self._extractor))

    def _group_without_waiting(self, sample: Sample | None) -> None:
        """Group a key as the vote ends. If its comparison is async, it stays in its own group."""
        if sample and sample.ballot and not self._groups.knows(sample.ballot.key):
            with suppress(Exception):  # The sequential algorithm may never reach this key.
                if not self._ledger.perform(
                    steps := self._groups.group(sample.ballot.key), self._advance
                ):
                    self._ledger.stop(steps)

    def _close(self) -> tuple[Trace, ...]:
        self._phase = _Phase.DONE
        self._pipeline.cancel_from(0)
        return self._ledger.close_all()
