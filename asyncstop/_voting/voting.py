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
from functools import partial
from typing import Any

from asyncstop import _checks
from asyncstop._engine import Ledger, Steps
from asyncstop._engine.waiting import ask_judge
from asyncstop._values import key_of
from asyncstop._voting.conclusion import conclude, failure_of
from asyncstop._voting.deciding import Decider
from asyncstop._voting.pipeline import Pipeline, Sample
from asyncstop._voting.reading import Groups, OtherReplies, Reader
from asyncstop._voting.scheduling import Scheduler
from asyncstop._voting.settings import VoteSettings
from asyncstop._voting.variants import AnswerMap
from asyncstop.events import VoteCast
from asyncstop.results import Candidate, Reason, Result, Status, Trace
from asyncstop.rules import Ballot, Tally
from asyncstop.sources import Source, describe, members_of

_WORK_PER_PAUSE = 64
"""How many traces are counted, sent or cancelled before other tasks get a turn."""


class Voting:
    """Samples `source` until the vote is settled.

    Args:
        others: Replies that vote although they are not answers.

    Attributes:
        on_failure: Is given an error that ends the vote, in place of its being raised. A cascade
            sets it, to try the next stage.
    """

    on_failure: Callable[[Exception], None] | None = None
    _speculation_cap: int | None = None
    _decider_type = Decider
    _closes_early = True

    def __init__(
        self, source: Source, settings: VoteSettings, others: OtherReplies | None = None
    ) -> None:
        _checks.function("source", source)
        settings.check_with(models := members_of(source))
        is_listed = all(isinstance(describe(model).variant, AnswerMap) for model in models)
        if is_listed and not (settings.key or settings.equal or hasattr(settings.vote, "key")):
            settings = replace(settings, key=key_of)  # The extractor would merge "Cat" with "cat".
        self.source, self.settings = source, settings
        self._others = others or OtherReplies()
        self._has_started = self._is_active = self._is_recording = self._is_saving = False
        self._grouping: Sample | None = None
        self._ending: tuple[Reason, int] | None = None

    def start(self, ledger: Ledger, decide: Callable[[Result], None]) -> None:
        """Build the vote's parts and send its first requests."""
        self._ledger, self._decide, settings = ledger, decide, self.settings
        seed = secrets.randbits(63) if settings.seed is None else settings.seed
        self._extractor = settings.extractor.bind(partial(ask_judge, ledger, seed))
        self._reader = Reader(self._extractor, self._others)
        self._groups = Groups(self._extractor, self._reader)
        self._announcer = _Announcer(ledger, settings, self._groups)
        self._pipeline = pipeline = Pipeline(
            ledger,
            settings,
            self.source,
            self._reader,
            seed=seed,
            watch=self._extractor.watch if self._closes_early else None,
            on_ready=self._on_ready,
            on_change=self._advance,
        )
        self._decider = decider = self._decider_type(settings, self._groups, pipeline)
        self._scheduler = Scheduler(ledger, settings, pipeline, decider, self._speculation_cap)
        if settings.record and not ledger.has_budget:
            self._is_recording = settings.record.chooses()
        self._has_started = True
        self._resume()

    def interrupt(self, reason: Reason) -> None:
        if self._is_recording:  # The traces that have ended may be enough to decide.
            self._is_recording = False
            self._advance()
            self._ledger.interrupt(reason)
            return
        if self._ending is None:
            self._pipeline.release()
        self._finish(*self._ending or (reason, len(self._decider.positions)))

    def standing(self) -> tuple[Any, tuple[Candidate, ...]]:
        if not self._has_started:
            return None, ()
        result, _ = self._decider.recount().result(Reason.CANCELLED)
        return result.answer, result.tally

    def _on_ready(self, sample: Sample) -> None:
        self._decider.receive(sample)
        self._scheduler.learn_length(sample.trace)
        if sample.ballot and self._groups.expect(sample.ballot.key):
            self._announcer.announce(sample.ballot)

    def _advance(self) -> None:
        while self._is_active and self._step():
            if not self._ledger.perform(self._pause(), self._resume):
                self._is_active = False

    def _pause(self) -> Steps:
        yield self._ledger.pause()

    def _resume(self) -> None:
        self._is_active = True
        self._advance()

    def _step(self) -> bool:
        """Count, cancel and send up to `_WORK_PER_PAUSE` traces. Return whether work remains."""
        if self._ending:
            return self._cancel_and_finish(*self._ending)
        if self._is_recording and self._waits_for_recording():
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
        bounds = self._scheduler.plan()
        # With no reply yet, a hopeless vote may have to raise instead.
        if bounds.ending and (bounds.settled or self._decider.has_a_reply):
            return self._cancel_and_finish(bounds.ending, bounds.horizon)
        if fault := self._decider.fault_before(bounds.needed):
            self._close()
            self._fail(fault)
            return False
        in_order = not self.settings.by_finish
        if in_order and self._pipeline.cancel_from(self._scheduler.horizon, _WORK_PER_PAUSE):
            return True
        return self._scheduler.send_planned(_WORK_PER_PAUSE)

    def _waits_for_recording(self) -> bool:
        """Send or save a recorded vote's whole budget, and return whether the count must wait."""
        samples = self._pipeline.samples
        if self._is_saving:
            pass
        elif any(sample.fault for sample in samples):
            self._is_recording = False
        elif len(samples) == self.settings.max_traces and all(sample.ended for sample in samples):
            self._is_saving = True
            self._ledger.perform(self._save(samples), self._advance)
        else:
            self._scheduler.send_all()
        return self._is_recording

    def _save(self, samples: list[Sample]) -> Steps:
        """Group all the samples' answers and pass them to the `Recorder`, unless none voted."""
        assert self.settings.record is not None
        # Separate groups, so that comparing the later answers cannot affect the vote.
        groups, traces = Groups(self._extractor, self._reader), []
        try:
            for sample in samples:
                if (key := sample.ballot and sample.ballot.key) is not None:
                    groups.expect(key)
                    yield from groups.group(key)
                    groups.count(key)
                traces.append(replace(self._ledger.freeze(sample.trace), key=groups.name(key)))
        except Exception:  # The vote raises it, if it needs that comparison.
            traces.clear()
        if any(trace.key is not None for trace in traces):
            yield self.settings.record.save(samples[0].trace.info, traces)
        self._is_recording = False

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
        return self._deliver(conclude(result, own, self.settings, self._extractor))

    def _group_without_waiting(self, sample: Sample | None) -> None:
        """Group a key as the vote ends. If its comparison is async, it stays in its own group."""
        if sample and sample.ballot and not self._groups.knows(sample.ballot.key):
            with suppress(Exception):  # The sequential algorithm may never reach this key.
                steps = self._groups.group(sample.ballot.key)
                if not self._ledger.perform(steps, self._advance):
                    self._ledger.stop(steps)

    def _deliver(self, result: Result) -> None:
        self._decide(result)

    def _fail(self, error: Exception) -> None:
        if self.on_failure is None:
            raise error
        self.on_failure(error)

    def _close(self) -> tuple[Trace, ...]:
        self._is_active = False
        self._pipeline.cancel_from(0)
        return self._ledger.close_all()


class _Announcer:
    """Publishes `VoteCast` events. Their tallies are computed only if there is a listener."""

    def __init__(self, ledger: Ledger, settings: VoteSettings, groups: Groups) -> None:
        self._ledger, self._settings, self._groups = ledger, settings, groups
        self._announced: set[int] = set()
        self._ballots: list[Ballot] = []
        self._tally: Tally | None = None
        self._renamed = 0

    def announce(self, ballot: Ballot) -> None:
        """Publish the event for `ballot`, unless that has been done."""
        if ballot.index not in self._announced:
            self._announced.add(ballot.index)
            self._ledger.emit(partial(self._event, ballot))

    def _event(self, ballot: Ballot) -> VoteCast:
        self._ballots.append(ballot)
        # An earlier key may have been given its group's name since.
        if self._tally is None or self._renamed != self._groups.renamed:
            self._tally, self._renamed = self._settings.count().tally, self._groups.renamed
        tally = self._tally
        for each in self._ballots[len(tally.slots) :]:
            tally.add(each.recast(self._groups.name(each.key), each.answer))
        return VoteCast(ballot.index, ballot.answer, tally.candidates(tally.leader, 10))
