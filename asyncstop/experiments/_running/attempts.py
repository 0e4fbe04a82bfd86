"""One question under one condition, tried again when a transient error costs it traces.

A trace that breaks cannot be removed from the vote that was reading it. So the entire vote is run
again, and the traces that did finish are replayed from memory. Only the broken ones are sent again.
"""

from array import array
from collections.abc import AsyncGenerator, Callable
from dataclasses import replace
from functools import partial
from typing import Any

import anyio
import msgspec

from asyncstop._async import close
from asyncstop._pools import RecordedTrace
from asyncstop.driver import Run
from asyncstop.errors import AllTracesFailed, AsyncstopError, Scope, SetupError
from asyncstop.events import TraceEnded, TraceStarted
from asyncstop.results import Reason, Result, Status, Trace
from asyncstop.rules.confidence import with_confidences
from asyncstop.sources import (
    Chunk,
    DescribedSource,
    Finish,
    Messages,
    Model,
    Source,
    TraceRequest,
    as_messages,
    describe,
    wrap_each,
)

MOST_ATTEMPTS = 4

_BILLED = (
    *("tokens", "tokens_estimated", "cached", "cost"),
    *("prompt_tokens", "prompt_estimated", "cache_read_tokens", "cache_write_tokens"),
)


class Attempts:
    """Every attempt at one question under one condition. Traces are told apart by their seeds.

    Args:
        logprobs: How many top logprobs to request if no rule asks for any.

    Attributes:
        prompts: Each conversation that the model was given.
        prompt_of: The index in `prompts` of each trace's prompt, by seed.
        spans: When each trace started and ended, in seconds from the first attempt's start.
        paid: The traces of all attempts, with each reused trace counted once.
        streamed: Roughly how many tokens have come from the model so far.
    """

    def __init__(self, model: Model, logprobs: int, question_id: str) -> None:
        self.prompts: list[list[dict[str, Any]]] = []
        self.prompt_of: dict[int, int] = {}
        self.spans: dict[int, tuple[float, float]] = {}
        self.paid: list[Trace] = []
        self.streamed = 0
        self._model = model
        self._logprobs, self._question_id = logprobs, question_id
        self._began = anyio.current_time()
        self._confidences: dict[int, array[float]] = {}
        self._finished: dict[tuple[int, int], Trace] = {}
        self._reused: dict[int, Trace] = {}

    @property
    def seconds(self) -> float:
        """The time since the first attempt began."""
        return round(anyio.current_time() - self._began, 4)

    async def run(self, prepare: Callable[[Model], Run]) -> tuple[Result, Exception | None]:
        """The last attempt's result and, if that cannot be scored, the reason.

        Raises:
            SetupError: No question can work.
        """
        for _ in range(MOST_ATTEMPTS):
            self._reused = {}
            result, error = await self._attempt(prepare(self._source))
            result = replace(result, traces=tuple(map(self._settle, result.traces)))
            # If timing affects the result, traces replayed instantly would change the answer.
            is_timed = result.cut_short or result.finish_order
            if is_timed or not any(map(_is_worth_retrying, result.traces)):
                break
        return result, error or _outage(result)

    async def _attempt(self, run: Run) -> tuple[Result, Exception | None]:
        started: dict[int, float] = {}
        try:
            async with run:
                async for event in run:
                    if isinstance(event, TraceStarted):
                        started[event.index] = self.seconds
                    elif isinstance(event, TraceEnded) and event.trace.seed not in self._reused:
                        self.spans[event.trace.seed] = started[event.trace.index], self.seconds
                return await run.result(), None
        except (AllTracesFailed, SetupError) as error:
            # A prompt that is too long or is filtered must not hold up the other questions.
            if error.scope is Scope.BACKEND:
                raise
            return Result(reason=Reason.NO_VOTES, traces=run.snapshot().traces), error

    def _settle(self, trace: Trace) -> Trace:
        """Record a trace as paid for, and return it with its confidences and its original cost."""
        trace = replace(trace, confidences=self._confidences.get(trace.seed))
        if original := self._reused.get(trace.seed):
            return replace(trace, **{name: getattr(original, name) for name in _BILLED})
        self.paid.append(trace)
        if trace.status in (Status.FINISHED, Status.TRUNCATED) and trace.seed in self.prompt_of:
            self._finished[self.prompt_of[trace.seed], trace.seed] = trace
        return trace

    def _source(self, messages: Messages, **settings: Any) -> Source:
        def watched(source: Source) -> Source:
            info = replace(describe(source), question_id=self._question_id)
            return DescribedSource(partial(self._trace, source, prompt), info)

        prompt = as_messages(messages, settings.get("system"))
        return wrap_each(self._model(messages, **settings), watched)

    async def _trace(
        self, source: Source, prompt: list[dict[str, Any]], request: TraceRequest
    ) -> AsyncGenerator[Chunk]:
        if prompt not in self.prompts:
            self.prompts.append(prompt)
        number = self.prompts.index(prompt)
        seeds = [(request.seed + choice) % 2**31 for choice in range(request.n)]
        self.prompt_of |= dict.fromkeys(seeds, number)
        known = [trace for seed in seeds if (trace := self._finished.get((number, seed)))]
        for trace in known:
            self._reused[trace.seed] = trace
            yield _as_chunk(trace, seeds.index(trace.seed))
        if known:
            return  # The run asks anew for the others, if it needs them.
        for seed in seeds:
            self._confidences.pop(seed, None)
        k = request.top_logprobs = request.top_logprobs or self._logprobs
        stream = source(request)
        try:
            async for piece in stream:
                chunk = with_confidences(piece, k)
                if chunk.confidences:
                    own = self._confidences.setdefault(seeds[chunk.choice], array("d"))
                    own.extend(chunk.confidences)
                if not chunk.cached:
                    self.streamed += chunk.count()
                yield chunk
        finally:
            await close(stream)


def _as_chunk(trace: Trace, choice: int) -> Chunk:
    """A finished trace as one chunk."""
    [chunk] = RecordedTrace.of(trace).chunks(1, trace.confidences)
    finish = trace.finish_reason or "stop"
    return msgspec.structs.replace(
        chunk, finish_reason=finish, payload=trace.payload, choice=choice
    )


def _is_worth_retrying(trace: Trace) -> bool:
    """Whether `trace` failed in a way that a retry might fix."""
    error, finish = trace.error, Finish.of(trace.finish_reason)
    is_final = isinstance(error, AsyncstopError) and (error.status or error.code)
    if is_final or finish.is_declined or finish is Finish.REPETITION:
        return isinstance(error, AsyncstopError) and error.retryable
    return trace.status is Status.FAILED


def _outage(result: Result) -> Exception | None:
    """The error if most traces never got any output, which means that the server is down."""
    ended = [trace for trace in result.traces if trace.status is not Status.CANCELLED]
    unserved = [
        trace.error
        for trace in ended
        if _is_worth_retrying(trace) and not (trace.text or trace.reasoning)
    ]
    return unserved[0] if 2 * len(unserved) > len(ended) else None
