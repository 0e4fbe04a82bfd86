"""Plays recorded traces into a ledger on a simulated clock, with no event loop.

It models a server with spare capacity, which takes a request for each trace and streams them all at
one token a second. `replay`, `tune` and `rejudge` all run on it.
"""

import heapq
import itertools
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

from asyncstop._engine.ledger import Coordinator, Ledger, Steps
from asyncstop._engine.live import Call
from asyncstop._engine.loops import LOOP_LENGTH
from asyncstop._pools import RecordedTrace
from asyncstop.errors import TraceError
from asyncstop.results import Reason, Result, Status
from asyncstop.sources import Chunk, DescribedSource, SourceInfo, TraceRequest

_CHUNKS = 64
"""Chunks for a trace that may be cut short, so that the cut is at most one chunk late."""

_Job = Iterator[float]
"""Does one step of work at each `next`, and yields the time of its next step."""


def recorded_source(info: SourceInfo) -> DescribedSource:
    """A placeholder source for a vote that a `Playback` will run. It is never opened."""

    def never_opened(request: TraceRequest) -> AsyncIterator[Chunk]:
        raise AssertionError("recorded traces come from the playback")

    return DescribedSource(never_opened, info)


def _cannot_wait(value: Awaitable[Any]) -> NoReturn:
    raise TypeError(f"an async callback cannot be used here: {value!r}")


class Playback:
    """A `Port` that plays ``traces[i]`` as the run's trace `i`.

    Args:
        confidences: Returns a trace's confidences, given its index and the number of top logprobs.
        on_partial: Called when the run reads to the end of a trace that was dropped or cancelled
            when it was recorded. Unless it raises, the trace ends the same way again.
        resolve: Gives the value of an async callback, which takes no simulated time.
        by_token: Whether to play one token a chunk, as a user's pruner would see them live.

    Attributes:
        current: The index of the trace that closed last, which is the one being read.
    """

    def __init__(
        self,
        traces: Sequence[RecordedTrace],
        *,
        confidences: Callable[[int, int], Sequence[float] | None],
        on_partial: Callable[[RecordedTrace], None] = lambda trace: None,
        resolve: Callable[[Awaitable[Any]], Any] = _cannot_wait,
        by_token: bool = False,
    ) -> None:
        self.current = 0
        self.now: float = 0
        self._traces, self._confidences, self._by_token = traces, confidences, by_token
        self._on_partial, self._resolve = on_partial, resolve
        self._due: list[tuple[float, int, _Job, object]] = []
        self._order = itertools.count()
        self._starts: dict[Call, float] = {}
        self._cancelled: dict[object, float] = {}

    def run(
        self, vote: Coordinator, deadline: float | None = None, token_budget: int | None = None
    ) -> Result:
        """Play to the end. It raises what a live run would."""
        ledger = self._ledger = Ledger(vote, self, token_budget=token_budget)
        if deadline is not None:
            self._push(deadline, _once(partial(ledger.interrupt, Reason.DEADLINE)))
        ledger.start()
        while ledger.result is None:
            time, _, job, owner = heapq.heappop(self._due)
            if owner not in self._cancelled:
                self.now = time
                if (later := next(job, None)) is not None:
                    self._push(later, job, owner)
        return ledger.result

    def generated(self) -> list[float]:
        """The tokens that each launched trace has generated, delivered or not."""
        return [
            min(
                self._traces[call.request.index].length, self._cancelled.get(call, self.now) - start
            )
            for call, start in self._starts.items()
        ]

    def open(self, call: Call) -> None:
        call.request.queued = False
        self._starts[call] = self.now
        live, trace = call.traces[0], self._traces[call.request.index]
        if trace.model:
            live.info = replace(live.info, model=trace.model)
        job = self._stream(call, trace, self.now)
        self._push(next(job), job, call)

    def wait(self, steps: Steps, value: Awaitable[Any]) -> None:
        self._push(self.now, _once(lambda: self._ledger.resume(steps, self._resolve(value))))

    def cancel(self, job: Call | Steps) -> None:
        if isinstance(job, Call) and job not in self._cancelled:
            self._cancelled[job] = self.now
            self._push(self.now, _once(partial(self._close, job)))

    def pause(self) -> None:
        """Do nothing, since there are no other tasks."""

    def emit(self, event: object) -> None:
        """Discard the event."""

    def trace_ended(self, trace: object) -> None:
        """Report nothing."""

    def _push(self, time: float, job: _Job, owner: object = None) -> None:
        heapq.heappush(self._due, (time, next(self._order), job, owner))

    def _stream(self, call: Call, trace: RecordedTrace, time: float) -> _Job:
        ledger, k = self._ledger, call.request.top_logprobs
        confidences = self._confidences(call.request.index, k) if k and trace.length else None
        may_loop = len(trace.text or "") + len(trace.reasoning) >= LOOP_LENGTH
        most = _CHUNKS if k or may_loop or ledger.has_budget else 1
        for chunk in trace.chunks(trace.length if self._by_token else most, confidences):
            yield (time := time + chunk.count())
            ledger.receive(call, chunk)
        if trace.is_partial:
            yield time + 1
            self._on_partial(trace)
            ledger.end(call.traces[0], trace.status)
        elif call not in self._cancelled:
            failed = trace.status is Status.FAILED
            self._close(call, TraceError("it failed when it was recorded") if failed else None)

    def _close(self, call: Call, error: Exception | None = None) -> None:
        self.current = call.request.index
        self._ledger.closed(call, error)


def _once(action: Callable[[], None]) -> _Job:
    action()
    yield from ()
