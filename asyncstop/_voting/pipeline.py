"""Takes each trace from its first chunk to a ballot.

A trace is watched by the pruner while it streams, read when it closes, held if DeepConf's threshold
is not known yet, and scored if a rule has a scoring function. It is then *ready*, and goes to the
count, with a ballot or without. An error on the way is stored on the sample and does not end the
run here, since the vote may never need that sample.
"""

import heapq
import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from typing import Any

from asyncstop._engine import Ledger, LiveTrace, Steps
from asyncstop._voting.reading import Reader
from asyncstop._voting.settings import VoteSettings
from asyncstop._voting.warmup import Warmup, warmups_for
from asyncstop.errors import SetupError
from asyncstop.events import ThresholdSet
from asyncstop.policy.options import MAX_TRACES
from asyncstop.results import Status
from asyncstop.rules import Ballot, DeepConf
from asyncstop.rules.confidence import with_confidences
from asyncstop.sources import Chunk, Source, members_of, trace_seed

_TOKENS_PER_PAUSE = 32_000


class Stage(Enum):
    """Where a sample is on its way to the count. It may skip stages, or be sent again."""

    UNSENT = auto()
    STREAMING = auto()
    READING = auto()
    """Its answer and key are being worked out."""
    HELD = auto()
    """It is read, and waits for DeepConf's threshold."""
    SCORING = auto()
    """The rules' scoring functions are running on its ballot."""
    ENDED = auto()
    """It was cancelled, or is ready to be counted with a ballot, an error or neither."""


@dataclass(slots=True, eq=False)
class Sample:
    """One trace of a vote.

    Attributes:
        number: Its position in the vote's launch order. A run may have other traces too.
        watcher: The pruner's function for this trace, once its first chunk has come.
        work: Its reading or scoring steps, which are stopped if it is cancelled.
        ballot: Its vote, once it is ready.
        fault: An error that ends the run, if the vote turns out to need this trace.
    """

    number: int
    trace: LiveTrace
    stage: Stage = Stage.UNSENT
    watcher: Callable[[Chunk], bool] | None = None
    work: Steps | None = None
    ballot: Ballot | None = None
    fault: Exception | None = None

    @property
    def ended(self) -> bool:
        """Whether nothing more will happen to it."""
        return self.stage is Stage.ENDED

    @property
    def is_closing(self) -> bool:
        """Whether its call has closed, but the pipeline has yet to hear of it."""
        call = self.trace.call
        return (call is None or call.closed) and self.stage is Stage.STREAMING

    @property
    def is_lost(self) -> bool:
        """Whether it cast no vote, although it was neither dropped nor cancelled."""
        return self.ballot is None and self.trace.status not in (Status.DROPPED, Status.CANCELLED)


class Pipeline:
    """The samples of one vote.

    Args:
        seed: The run's seed, from which each sample's seed is derived.
        watch: `Extractor.watch`, if traces may be closed at their answer.
        on_ready: Is called with each sample that is ready to be counted.
        on_change: Is called after anything that might move the vote on.

    Attributes:
        models: The sources, which are sampled in rotation.
        samples: In launch order.
        in_flight: How many are sent and have not ended.
        held_votes: How many leading samples wait for DeepConf's warm-up before they vote.
    """

    def __init__(
        self,
        ledger: Ledger,
        settings: VoteSettings,
        source: Source,
        reader: Reader,
        *,
        seed: int,
        watch: Callable[[], Callable[[str], bool] | None] | None,
        on_ready: Callable[[Sample], None],
        on_change: Callable[[], None],
    ) -> None:
        self.models = members_of(source)
        self.samples: list[Sample] = []
        self.in_flight = 0
        self.on_change, self._on_ready = on_change, on_ready
        self._ledger, self._settings, self._reader, self._watch = ledger, settings, reader, watch
        self._first_seed = trace_seed(seed, 0)
        self._unsent: list[int] = []  # A heap of samples that a request did not answer.
        self._cancelled_from = settings.max_traces
        self._warmups = warmups_for(settings, len(self.models))
        self.held_votes = sum(warmup.size for warmup in self._warmups if warmup.holds_votes)
        # DeepConf's meters come from the warm-up, which can judge a trace again later.
        self._pruner = None if isinstance(settings.prune, DeepConf) else settings.prune

    def first_unsent(self) -> int:
        """The number of the next sample to send."""
        return self._unsent[0] if self._unsent else len(self.samples)

    def take(self, most: int) -> list[Sample]:
        """Up to `most` consecutive samples from `first_unsent` on, to be sent now."""
        first = self.first_unsent()
        taken: list[Sample] = []
        while len(taken) < most and self.first_unsent() == first + len(taken):
            sample = self.samples[heapq.heappop(self._unsent)] if self._unsent else self._add()
            sample.stage = Stage.STREAMING
            taken.append(sample)
        self.in_flight += len(taken)
        return taken

    def cancel_from(self, number: int, most: int = MAX_TRACES) -> bool:
        """Cancel up to `most` samples from `number` on, last first. Return whether more remain."""
        start = max(number, min(self._cancelled_from, len(self.samples)) - most)
        for sample in self.samples[start : self._cancelled_from]:
            if not sample.ended:
                # One whose answer or score is still awaited counts as cancelled, not as unread.
                outcome = (
                    None if sample.stage in (Stage.READING, Stage.SCORING) else sample.trace.outcome
                )
                self._end(sample, outcome or Status.CANCELLED)
        self._cancelled_from = min(self._cancelled_from, start)
        return start > number

    def calibration(self) -> tuple[float | None, int | None]:
        """DeepConf's threshold and window, once they are known, if there is a single model."""
        if len(self._warmups) != 1 or (threshold := self._warmups[0].threshold) is None:
            return None, None
        return threshold if threshold > -math.inf else None, self._warmups[0].window

    def release(self) -> None:
        """Keep every sample that waits for DeepConf's threshold, since the run is cut short."""
        for sample in self.samples:
            if sample.stage is Stage.HELD:
                self._judge(sample, dropped=False)

    def _add(self) -> Sample:
        number = len(self.samples)
        trace = self._ledger.add(
            self.models[number % len(self.models)],
            (self._first_seed + number) % 2**31,
            on_chunk=partial(self._on_chunk, number) if self._warmups or self._pruner else None,
            on_closed=partial(self._on_closed, number),
        )
        trace.watch = self._watch
        self.samples.append(sample := Sample(number, trace))
        if self._warmups:
            trace.meter = self._warmup_of(sample).add(trace)
        return sample

    def _on_chunk(self, number: int, trace: LiveTrace, chunk: Chunk) -> None:
        sample = self.samples[number]
        try:
            if not self._drops(sample, chunk):
                return
        except Exception as fault:
            self._fail(sample, fault)
        else:
            self._judge(sample, dropped=True)
        self.on_change()

    def _drops(self, sample: Sample, chunk: Chunk) -> bool:
        meter, measure = sample.trace.meter, self._settings.measure
        if self._pruner is None:
            return meter is not None and meter(chunk)
        if meter and measure:
            meter(chunk := with_confidences(chunk, measure.k))
        if sample.watcher is None:
            sample.watcher = self._pruner.watch(sample.trace.info)
        return sample.watcher(chunk)

    def _on_closed(self, number: int, trace: LiveTrace) -> None:
        sample = self.samples[number]
        if sample.ended or self._ledger.over:
            pass
        elif trace.call is None:
            sample.stage = Stage.UNSENT
            heapq.heappush(self._unsent, number)
            self.in_flight -= 1
        else:
            sample.stage = Stage.READING
            self._work(sample, self._read(sample))
        if number + 1 == len(self.samples) or not self.samples[number + 1].is_closing:
            self.on_change()  # Once for each call, after its last trace.

    def _read(self, sample: Sample) -> Steps:
        trace = sample.trace
        try:
            # In an ensemble, the other models carry on without one that is down.
            if isinstance(error := trace.error, SetupError) and not (
                error.is_outage and self.models[1:]
            ):
                raise error
            if trace.meter and trace.is_complete:
                trace.meter.finish()
            if trace.outcome is Status.FINISHED:
                yield from self._reader.read(trace)
        except Exception as fault:
            return self._fail(sample, fault)
        if not self._warmups:
            return self._judge(sample, dropped=False)
        sample.stage = Stage.HELD
        warmup = self._warmup_of(sample)
        if (dropped := warmup.drops(trace)) is not None:
            self._judge(sample, dropped=dropped)
        if warmup.ends_with(trace):
            self._ledger.perform(self._calibrate(warmup, trace.info.model), self.on_change)

    def _calibrate(self, warmup: Warmup, model: str | None) -> Steps:
        yield from warmup.calibrate(self._ledger.pause)
        assert warmup.threshold is not None
        self._ledger.emit(ThresholdSet(warmup.threshold, warmup.window, model))
        tokens = 0
        for sample in self.samples[self._warmups.index(warmup) :: len(self._warmups)]:
            if not sample.ended and sample.stage is not Stage.SCORING:
                dropped = bool(warmup.drops(sample.trace))
                if dropped or sample.stage is Stage.HELD:
                    self._judge(sample, dropped=dropped)
                    tokens += sample.trace.tokens
            if tokens > _TOKENS_PER_PAUSE:
                tokens = 0
                yield self._ledger.pause()

    def _judge(self, sample: Sample, *, dropped: bool) -> None:
        trace = sample.trace
        if dropped:
            self._mark_ready(sample, Status.DROPPED)
        elif trace.key is None:
            self._mark_ready(sample, trace.outcome or Status.CANCELLED)
        else:
            sample.stage = Stage.SCORING
            self._work(sample, self._score(sample))

    def _score(self, sample: Sample) -> Steps:
        trace = sample.trace
        scores = None
        if trace.meter and all(warmup.gives_scores for warmup in self._warmups):
            scores = trace.meter.scores(complete=True)
        marks: dict[int, Any] = {}
        ballot = Ballot(
            trace.index,
            trace.key,
            trace.answer,
            scores,
            trace.text,
            trace.info.model,
            marks,
            tokens=trace.tokens,
            reasoning=trace.reasoning_bytes.decode(errors="surrogatepass"),
            question_id=trace.info.question_id,
        )
        try:
            for name, score in self._settings.scorers.items():
                marks[name] = yield score(ballot)
        except Exception as fault:
            return self._fail(sample, fault)
        sample.ballot = ballot
        self._mark_ready(sample, Status.FINISHED)

    def _fail(self, sample: Sample, fault: Exception) -> None:
        sample.fault = sample.trace.error = fault
        self._mark_ready(sample, Status.FAILED)

    def _mark_ready(self, sample: Sample, status: Status) -> None:
        self._end(sample, status)
        self._on_ready(sample)

    def _end(self, sample: Sample, status: Status) -> None:
        self.in_flight -= sample.stage is not Stage.UNSENT
        sample.stage = Stage.ENDED
        if sample.work is not None:
            self._ledger.stop(sample.work)
        self._ledger.end(sample.trace, status)

    def _work(self, sample: Sample, steps: Steps) -> None:
        sample.work = steps
        self._ledger.perform(steps, self.on_change)

    def _warmup_of(self, sample: Sample) -> Warmup:
        return self._warmups[sample.number % len(self._warmups)]
