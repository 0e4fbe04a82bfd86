"""Answering a run's questions on one model. A local run has one `Worker`, and a cluster many."""

import json
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from itertools import pairwise
from statistics import fmean
from typing import Any, Protocol, Self

import anyio
import msgspec

from asyncstop._pools import pool_line
from asyncstop.backends import limited
from asyncstop.backends.caching import TraceStore, cached
from asyncstop.errors import AsyncstopError, TraceError
from asyncstop.experiments._data.questions import Question, draw
from asyncstop.experiments._running import scoring
from asyncstop.experiments._running.attempts import Attempts
from asyncstop.experiments._running.config import Pace
from asyncstop.experiments._running.folder import Answered, RecordSummary
from asyncstop.experiments._running.store import VERSION, Outcome, Record, rescored
from asyncstop.experiments._running.workload import Workload, in_conversation
from asyncstop.records import as_data
from asyncstop.results import Result, Trace
from asyncstop.rules import DeepConf
from asyncstop.sources import DescribedSource, Model, Source, describe, wrap_each
from asyncstop.strategies import Strategy


@dataclass(frozen=True, slots=True)
class BatchItem:
    """Any piece of work, in the shape that a `Batch` takes."""

    work: Callable[[], Awaitable[None]]

    async def run(self) -> None:
        await self.work()


class Answerer(Protocol):
    """A `Worker`, here or on another machine.

    Attributes:
        at_once: The most questions to give it at a time; None to let a `Batch` decide.
    """

    at_once: int | None

    async def answer(self, question: Question, condition: str, repeat: int) -> Answered:
        """Run and score one question under one condition."""

    def streaming(self) -> int:
        """Fresh tokens of the questions under way, as far as this process knows."""


class Worker(anyio.AsyncContextManagerMixin):
    """The `Answerer` in this process. ``async with`` opens its backend.

    Attributes:
        model: The user's `model` or else the config's, under the limits.
        cache: Where traces are cached, if anywhere.
    """

    def __init__(self, workload: Workload, pace: Pace, model: Model | None = None) -> None:
        self.at_once = pace.questions
        self.cache: TraceStore | None = None
        self._workload = workload
        endpoint, limits = workload.config.endpoint, pace.limits()
        self._backend = None
        if model is None:
            self._backend = endpoint.open(limits)
            model = self._backend.chat
        # A server's backend has the limits already, and retries within them.
        self.model = model if self._backend and endpoint.base_url else limited(model, limits)
        self._under_way: set[Attempts] = set()
        self._logprobs = {n: _logprobs(s) for n, s in workload.config.conditions.items()}

    @asynccontextmanager
    async def __asynccontextmanager__(self) -> AsyncIterator[Self]:
        async with AsyncExitStack() as stack:
            if self._backend is not None:
                await stack.enter_async_context(self._backend)
            yield self

    def streaming(self) -> int:
        return sum(attempts.streamed for attempts in self._under_way)

    async def answer(self, question: Question, condition: str, repeat: int) -> Answered:
        config = self._workload.config
        strategy = in_conversation(config.conditions[condition], question)
        # The seed does not depend on the condition, so conditions ask for the same traces.
        seed = draw("traces", config.seed, question.id, repeat)
        logprobs = self._logprobs_for(condition)
        attempts = Attempts(self._model_for(condition), logprobs, question.id)
        self._under_way.add(attempts)
        try:
            result, error = await attempts.run(
                lambda model: strategy.prepare(model, question.text, question.options, seed=seed)
            )
        finally:
            self._under_way.remove(attempts)
        fields = {"condition": condition, "repeat": repeat, "seed": seed}
        fields |= {"seconds": attempts.seconds, "shared_cache": self._workload.shared_cache}
        judge = self._model_for(condition)
        extractor = strategy.extractor(question.options, question=question.text, model=judge)
        vote = strategy.arguments().get("vote")
        outcome: Outcome = "failed"
        pooled = b""
        try:
            if error is None:
                if condition == self._workload.recorded:
                    pooled = await _pooled(question, extractor, result, logprobs or DeepConf().k)
                outcome = rescored(
                    await scoring.outcome(extractor, result, question.gold, vote),
                    answered=result.answer is not None,
                    strictly=bool(question.gold) and condition in config.malformed_is_wrong,
                )
        except TraceError as judge_failed:
            error, pooled = judge_failed, b""
        if error is not None:
            result = replace(result, answer=None)
        line = _record_line(
            question, result, attempts, outcome=outcome, error=as_data(error), **fields
        )
        summary = RecordSummary.of(msgspec.json.decode(line, type=Record))
        is_refused = isinstance(error, AsyncstopError) and error.code is not None
        return Answered(summary, line, pooled, is_refused)

    def _logprobs_for(self, condition: str) -> int:
        """Conditions that share traces ask for the logprobs that any of them needs."""
        apart = self._workload.apart
        if self._logprobs[condition] or self.cache is None or condition in apart:
            return self._logprobs[condition]
        return max(k for name, k in self._logprobs.items() if name not in apart)

    def _model_for(self, condition: str) -> Model:
        def own(source: Source) -> Source:
            info = describe(source)
            identity = info.identity and {**info.identity, "condition": condition}
            return DescribedSource(source, replace(info, identity=identity))

        def kept_apart(*args: Any, **settings: Any) -> Source:
            return wrap_each(self.model(*args, **settings), own)

        if self.cache is None:
            return self.model
        return cached(kept_apart if condition in self._workload.apart else self.model, self.cache)


async def _pooled(
    question: Question, extractor: Callable[[str], Any], result: Result, k: int
) -> bytes:
    """The question's line of the run's pool: its samples, each scored."""
    gold = question.gold
    samples = [trace for trace in result.traces if trace.role != "judge"]
    right = [await scoring.is_right(extractor, trace.answer, gold) for trace in samples]
    return pool_line(question.id, question.text, next(iter(gold), None), samples, right, k=k)


def _logprobs(strategy: Strategy) -> int:
    """How many top logprobs the strategy's rules ask for."""
    rules = strategy.arguments()
    if any(getattr(rule, "needs", ()) for rule in rules.values()):
        return int(getattr(rules.get("prune"), "top_logprobs", DeepConf().k))
    return 0


_CURVE_POINTS = 32


def _record_line(question: Question, result: Result, attempts: Attempts, **fields: Any) -> bytes:
    """A `Record`, and whatever else `result` has, as a line of JSON.

    Args:
        **fields: Those of `Record` that none of the other arguments gives.
    """
    data = as_data(result)
    traces = data.pop("traces")
    groups = {key: n for n, key in enumerate(dict.fromkeys(t.key for t in result.traces))}
    for stored, trace in zip(traces, result.traces, strict=True):
        start, end = attempts.spans.get(trace.seed, (fields["seconds"],) * 2)
        stored |= {"start": start, "end": end, "prompt": attempts.prompt_of.get(trace.seed)}
        stored["group"] = None if trace.key is None else groups[trace.key]
        if trace.scores and trace.confidences:
            stored["curve"] = _curve(trace.confidences)
    asked = as_data(question)
    record = {"version": VERSION, "id": question.id, "question": asked.pop("text"), **asked}
    record |= {**fields, **data, **fields, **_totals(attempts.paid)}
    record["cost"] = replace(result, traces=tuple(attempts.paid)).cost
    record |= {"prompts": as_data(attempts.prompts), "traces": traces}
    text = json.dumps(record, ensure_ascii=False, separators=(",", ":"))
    # JSON allows these as they are, but Python's `splitlines` and some editors break lines at them.
    for mark in "\x85\u2028\u2029":
        text = text.replace(mark, f"\\u{ord(mark):04x}")
    # A model can send half of a surrogate pair, which no reader of UTF-8 would accept.
    return text.encode(errors="replace") + b"\n"


def _totals(paid: Sequence[Trace]) -> dict[str, int]:
    totals = {"estimated_tokens": sum(t.tokens for t in paid if t.tokens_estimated)}
    for name in ("tokens", "prompt_tokens"):
        every = sum(getattr(trace, name) for trace in paid)
        cached = sum(getattr(trace, name) for trace in paid if trace.cached)
        totals |= {name: every, f"fresh_{name}": every - cached, f"cached_{name}": cached}
    return totals


def _curve(confidences: Sequence[float]) -> list[float]:
    points = min(len(confidences), _CURVE_POINTS)
    edges = [len(confidences) * point // points for point in range(points + 1)]
    return [round(fmean(confidences[start:end]), 2) for start, end in pairwise(edges)]
