"""Answering a run's questions on one model. A local run has one `Worker`, and a cluster many."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass, replace
from itertools import pairwise
from statistics import fmean
from typing import Any, NamedTuple, Protocol

import msgspec

from asyncstop._pools import group_numbers, json_line, pool_line
from asyncstop.backends import limited
from asyncstop.backends.caching import TraceStore, cached
from asyncstop.errors import AsyncstopError, TraceError
from asyncstop.experiments._data.questions import Question, draw
from asyncstop.experiments._running import scoring
from asyncstop.experiments._running.attempts import Attempts
from asyncstop.experiments._running.config import Pace
from asyncstop.experiments._running.store import VERSION, Outcome, Record, abridged
from asyncstop.experiments._running.workload import Workload, in_conversation
from asyncstop.records import as_data
from asyncstop.results import Result, Trace
from asyncstop.rules import DeepConf
from asyncstop.sources import DescribedSource, Model, Source, describe, wrap_each
from asyncstop.strategies import Strategy

_CURVE_POINTS = 32


@dataclass(frozen=True, slots=True)
class BatchItem:
    """Any piece of work, in the shape that a `Batch` takes."""

    work: Callable[[], Awaitable[None]]

    async def run(self) -> None:
        await self.work()


class Answered(NamedTuple):
    """A question's `abridged` record, and the lines to write for it.

    Attributes:
        is_refused: Whether the server named a problem with this prompt, such as its length.
    """

    record: Record
    line: bytes
    pool_line: bytes
    is_refused: bool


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


class Worker:
    """The `Answerer` in this process.

    Attributes:
        backend: To be kept open, by ``async with``, while it answers.
        model: The user's `model` or else the config's, under the limits.
        cache: Where traces are cached, if anywhere.
    """

    def __init__(self, workload: Workload, pace: Pace, model: Model | None = None) -> None:
        self.at_once = pace.questions
        self.cache: TraceStore | None = None
        self.backend: AbstractAsyncContextManager[object] = nullcontext()
        self._workload = workload
        endpoint, limits = workload.config.endpoint, pace.limits()
        if model is None:
            self.backend = backend = endpoint.open(limits)
            model = backend.chat
        # A server's backend has the limits already, and retries within them.
        self.model = model if endpoint.base_url else limited(model, limits)
        self._under_way: set[Attempts] = set()
        self._logprobs = {n: _logprobs(s) for n, s in workload.config.conditions.items()}

    def streaming(self) -> int:
        return sum(attempts.streamed for attempts in self._under_way)

    async def answer(self, question: Question, condition: str, repeat: int) -> Answered:
        config = self._workload.config
        strategy = in_conversation(config.conditions[condition], question)
        # The seed does not depend on the condition, so conditions ask for the same traces.
        seed = draw("traces", config.seed, question.id, repeat)
        model, logprobs = self._model_for(condition), self._logprobs_for(condition)
        attempts = Attempts(model, logprobs, question.id)
        self._under_way.add(attempts)
        try:
            result, error = await attempts.run(
                lambda model: strategy.prepare(model, question.text, question.options, seed=seed)
            )
        finally:
            self._under_way.remove(attempts)
        fields = {"condition": condition, "repeat": repeat, "seed": seed}
        fields |= {"seconds": attempts.seconds, "shared_cache": self._workload.shared_cache}
        extractor = strategy.extractor(question.options, question=question.text, model=model)
        outcome: Outcome = "failed"
        pooled = b""
        try:
            if error is None:
                if condition == config.pool:
                    pooled = await _pooled(question, extractor, result, logprobs or DeepConf().k)
                vote = strategy.arguments().get("vote")
                outcome = await scoring.outcome(extractor, result, question.gold, vote)
        except TraceError as judge_failed:
            error, pooled = judge_failed, b""
        if outcome == "unparseable" and question.gold and condition in config.malformed_is_wrong:
            outcome = "wrong"
        if error is not None:
            result = replace(result, answer=None)
        fields |= {"outcome": outcome, "error": as_data(error)}
        line = _record_line(question, result, attempts, fields)
        is_refused = isinstance(error, AsyncstopError) and error.code is not None
        return Answered(abridged(msgspec.json.decode(line, type=Record)), line, pooled, is_refused)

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


def _record_line(
    question: Question, result: Result, attempts: Attempts, fields: dict[str, Any]
) -> bytes:
    """A `Record`, and whatever else `result` has, as a line of JSON.

    Args:
        fields: Those of `Record` that none of the other arguments gives.
    """
    data, asked = as_data(result), as_data(question)
    traces = data.pop("traces")
    for stored, trace, group in zip(
        traces, result.traces, group_numbers(result.traces), strict=True
    ):
        start, end = attempts.spans.get(trace.seed, (fields["seconds"],) * 2)
        prompt = attempts.prompt_of.get(trace.seed)
        stored |= {"start": start, "end": end, "prompt": prompt, "group": group}
        if trace.scores and trace.confidences:
            stored["curve"] = _curve(trace.confidences)
    record = {"version": VERSION, "id": question.id, "question": asked.pop("text"), **asked}
    record |= fields | data | _totals(attempts.paid)
    record["cost"] = replace(result, traces=tuple(attempts.paid)).cost
    return json_line(record | {"prompts": as_data(attempts.prompts), "traces": traces})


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
