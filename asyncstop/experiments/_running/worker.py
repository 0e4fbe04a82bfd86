"""Answering a run's questions on one model. A local run has one `Worker`, and a cluster many."""

import math
from array import array
from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Protocol, Self

import anyio
import msgspec

from asyncstop import _checks
from asyncstop.backends import Limits, limited
from asyncstop.backends._flow.cache import Shelf, cached, with_confidences
from asyncstop.backends._flow.retry import close
from asyncstop.driver import Run
from asyncstop.errors import AllTracesFailed, LogprobsError, SetupError
from asyncstop.events import TraceEnded, TraceStarted
from asyncstop.experiments._data.balance import draw
from asyncstop.experiments._data.questions import Question
from asyncstop.experiments._replay.pools import pool_line
from asyncstop.experiments._running import scoring
from asyncstop.experiments._running.config import Config
from asyncstop.experiments._running.record_line import record_line
from asyncstop.experiments._running.store import Key, Outcome, Record
from asyncstop.records import as_data
from asyncstop.results import Reason, Result
from asyncstop.rules import DeepConf
from asyncstop.sources import (
    Chunk,
    DescribedSource,
    Model,
    Source,
    TraceRequest,
    describe,
    wrap_each,
)
from asyncstop.strategies import Strategy

CONCURRENCY = 32
_BAD_REQUEST = (400, 413, 422)


@dataclass(frozen=True, slots=True, kw_only=True)
class Pace:
    """How fast a run may go. It can differ each time that the run is resumed.

    Attributes:
        concurrency: The most streams open at once, over all questions.
        questions: The most questions under way at once. By default, as many as fill the streams.
        requests_per_minute: As for `Limits`.
        tokens_per_minute: Likewise.
        max_spend: Stop once this call has spent so much. Streams that are open add to it.
        prices: The price of a million prompt tokens and of a million output tokens.
    """

    concurrency: int = CONCURRENCY
    questions: int | None = None
    requests_per_minute: float | None = None
    tokens_per_minute: float | None = None
    max_spend: float | None = None
    prices: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        _checks.whole("concurrency", self.concurrency)
        if self.questions is not None:
            _checks.whole("questions", self.questions)
        self.limits()

    def limits(self) -> Limits:
        """New `Limits` that keep to this pace."""
        return Limits(
            concurrency=self.concurrency,
            requests_per_minute=self.requests_per_minute,
            tokens_per_minute=self.tokens_per_minute,
            max_spend=self.max_spend,
            prices=self.prices,
            max_queue=2**31,  # `Worker.room` keeps the queue short.
        )

    @property
    def backlog(self) -> int:
        """How many needed traces to have open or queued, so that no freed stream has to wait."""
        return math.ceil(1.5 * self.concurrency)


@dataclass(frozen=True, slots=True)
class Brief:
    """What progress is counted from."""

    key: Key
    outcome: Outcome
    fresh_tokens: int
    cached_tokens: int
    error: str | None

    @classmethod
    def of(cls, record: Record) -> Self:
        return cls(
            record.key, record.outcome, record.fresh_tokens, record.cached_tokens, record.error
        )


@dataclass(frozen=True, slots=True)
class Answered:
    """A record, ready to be written."""

    brief: Brief
    line: bytes
    pool_line: bytes


class Answerer(Protocol):
    """A `Worker`, here or on another machine."""

    pace: Pace

    async def room(self) -> None:
        """Wait until another question is needed to keep the streams busy."""

    async def answer(self, question: Question, condition: str, repeat: int) -> Answered:
        """Run and score one question under one condition."""

    def streaming(self) -> int:
        """Fresh tokens of the questions under way, as far as this process knows."""


@dataclass(slots=True, eq=False)
class _Notes:
    """What the streams of one question have sent."""

    fresh_tokens: int = 0
    confidences: dict[int, "array[float]"] = field(
        default_factory=lambda: defaultdict(lambda: array("d"))
    )


class Worker(anyio.AsyncContextManagerMixin):
    """The `Answerer` in this process. ``async with`` opens its backend.

    Attributes:
        model: The user's `model` or else the config's, under the limits.
    """

    def __init__(self, config: Config, pace: Pace, model: Model | None = None) -> None:
        self.pace = pace
        self.shelf: Shelf | None = None
        self._config = config
        limits = pace.limits()
        self._backend = None
        if model is None:
            self._backend = config.endpoint.open(limits)
            model = self._backend.chat
        # A server's backend has the limits already, and retries within them.
        self.model = model if self._backend and config.endpoint.base_url else limited(model, limits)
        self._requests: set[TraceRequest] = set()
        self._notes: set[_Notes] = set()
        self._changed: anyio.Event | None = None

    @asynccontextmanager
    async def __asynccontextmanager__(self) -> AsyncIterator[Self]:
        async with AsyncExitStack() as stack:
            if self._backend is not None:
                await stack.enter_async_context(self._backend)
            yield self

    async def room(self) -> None:
        # What the last question needs is not known until its streams open, so wait for a change.
        while True:
            if self._changed is not None:
                await self._changed.wait()
            self._changed = anyio.Event()
            if sum(not request.speculative for request in self._requests) < self.pace.backlog:
                return

    def streaming(self) -> int:
        return sum(notes.fresh_tokens for notes in self._notes)

    async def answer(self, question: Question, condition: str, repeat: int) -> Answered:
        strategy, notes = self._config.conditions[condition], _Notes()
        # Not from the condition, so that conditions ask for the same traces.
        seed = draw("traces", self._config.seed, question.id, repeat)
        self._notes.add(notes)
        try:
            model = partial(self._source, notes)
            run = strategy.prepare(model, question.text, question.options, seed=seed)
            began = anyio.current_time()
            result, error, spans = await _timed(run)
            seconds = round(anyio.current_time() - began, 4)
        finally:
            self._notes.remove(notes)
            self._note_change()
        traces = (replace(t, confidences=notes.confidences.get(t.seed)) for t in result.traces)
        result = replace(result, traces=tuple(traces))
        extractor = strategy.extractor(question.options)
        if error is None:
            outcome = await scoring.outcome(extractor, result, question.gold)
        else:
            outcome, result = "failed", replace(result, answer=None)
        line = record_line(
            question,
            result,
            spans,
            condition=condition,
            repeat=repeat,
            outcome=outcome,
            error=as_data(error),
            seed=seed,
            seconds=seconds,
        )
        pooled = b""
        if error is None and condition == self._config.recorded:
            right = [
                await scoring.is_right(extractor, t.answer, question.gold) for t in result.traces
            ]
            gold = question.gold[0] if question.gold else None
            k = _logprobs(strategy) or self._shared_logprobs or DeepConf().k
            pooled = pool_line(question.id, question.text, gold, result, right, k=k)
        return Answered(Brief.of(msgspec.json.decode(line, type=Record)), line, pooled)

    @cached_property
    def _shared_logprobs(self) -> int:
        """Logprobs to ask for where no rule does, so that a condition that prunes can reuse it."""
        return max(map(_logprobs, self._config.conditions.values())) if self.shelf else 0

    def _source(self, notes: _Notes, *args: Any, **settings: Any) -> Source:
        model = self.model if self.shelf is None else cached(self.model, self.shelf)
        return wrap_each(
            model(*args, **settings),
            lambda source: DescribedSource(partial(self._trace, source, notes), describe(source)),
        )

    async def _trace(
        self, source: Source, notes: _Notes, request: TraceRequest
    ) -> AsyncGenerator[Chunk]:
        k = request.top_logprobs = request.top_logprobs or self._shared_logprobs
        stream = source(request)
        self._requests.add(request)
        self._note_change()
        try:
            async for piece in stream:
                chunk = with_confidences(piece, k)
                if chunk.confidences:
                    notes.confidences[request.seed].extend(chunk.confidences)
                if not chunk.cached:
                    notes.fresh_tokens += chunk.count()
                yield chunk
        finally:
            self._requests.remove(request)
            self._note_change()
            await close(stream)

    def _note_change(self) -> None:
        if self._changed is not None:
            self._changed.set()


async def _timed(run: Run) -> tuple[Result, Exception | None, dict[int, list[float]]]:
    """The result, what makes it a failure if anything does, and each trace's start and end."""
    spans: dict[int, list[float]] = {}
    began = anyio.current_time()
    try:
        async with run:
            async for event in run:
                if isinstance(event, TraceStarted):
                    spans[event.index] = [anyio.current_time() - began]
                elif isinstance(event, TraceEnded):
                    spans[event.trace.index].append(anyio.current_time() - began)
            result = await run.result()
        return result, next((t.error for t in result.traces if t.error), None), spans
    except (AllTracesFailed, SetupError) as error:
        # A prompt that is too long or is filtered must not hold up the other questions for ever.
        own_fault = error.status in _BAD_REQUEST and not isinstance(error, LogprobsError)
        if isinstance(error, SetupError) and not own_fault:
            raise
        return Result(reason=Reason.NO_VOTES, traces=run.snapshot().traces), error, spans


def _logprobs(strategy: Strategy) -> int:
    """How many top logprobs the strategy's rules ask for."""
    rules = strategy.arguments()
    if prune := rules.get("prune"):
        return int(prune.k)
    return DeepConf().k if any(getattr(rule, "needs", ()) for rule in rules.values()) else 0
