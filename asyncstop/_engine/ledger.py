"""The `Ledger`: records a run's traces and tokens, and carries out a coordinator's actions.

A trace's life cycle:

1. `Ledger.add` records it, and `Ledger.send` has the port open a call for one or more traces.
2. The port passes on each chunk (`receive`), and reports when the stream has closed (`closed`).
   A trace that the call did not finish is marked unsent, and the coordinator may send it again.
3. The coordinator calls `end` with its final status. Once every trace of a call has ended, the port
   closes the stream, and `closed` follows later; chunks that arrive meanwhile are ignored.

`close_all` ends the remaining traces when a coordinator decides.
"""

import inspect
import itertools
import secrets
from collections.abc import Awaitable, Callable, Generator
from typing import Any, Protocol, TypeAlias

from asyncstop._engine.bill import Outputs, Prompts
from asyncstop._engine.live import ANSWERED, Call, LiveTrace
from asyncstop.events import Event, RunEnded, TokensReceived, TraceStarted
from asyncstop.results import LOOP, Candidate, Reason, Result, Snapshot, Status, Trace
from asyncstop.sources import Chunk, Profile, Source, TraceRequest, describe

Steps: TypeAlias = Generator[Any, Any, Any]
"""A coroutine written as a generator. It yields callback results, and is sent them awaited."""

_run_orders = itertools.count(1)


class Port(Protocol):
    """What a ledger needs from the event loop. No method calls back before it returns."""

    def open(self, call: Call) -> None:
        """Read the call's stream into `Ledger.receive`, then call `Ledger.closed`."""

    def wait(self, steps: Steps, value: Awaitable[Any]) -> None:
        """Await `value`, and pass it, or its error, to `Ledger.resume`."""

    def cancel(self, job: Call | Steps) -> None:
        """Stop what `open` or `wait` began."""

    def pause(self) -> Awaitable[None] | None:
        """An awaitable that long `Steps` yield to let other tasks run; None if not needed."""

    def emit(self, event: Event | Callable[[], Event]) -> None:
        """Publish an event. A costly one is passed as a function, called only if it is read."""

    def trace_ended(self, trace: LiveTrace) -> None:
        """Report that `trace` has its final status."""


class Coordinator(Protocol):
    """Decides what to launch, what to cancel, and the result."""

    def start(self, ledger: "Ledger", decide: Callable[[Result], None]) -> None:
        """Begin. Call `decide` once, with the traces from `Ledger.close_all`, or raise."""

    def interrupt(self, reason: Reason) -> None:
        """Decide now, with the votes so far."""

    def standing(self) -> tuple[Any, tuple[Candidate, ...]]:
        """The leading answer and the tally so far."""


class Ledger:
    """Runs `coordinator` against `port`, counting every token.

    Attributes:
        over: Whether the run has its result, or has failed.
    """

    def __init__(
        self,
        coordinator: Coordinator,
        port: Port,
        *,
        token_budget: int | None = None,
        has_deadline: bool = False,
        token_events: bool = False,
        clock: Callable[[], float] = lambda: 0.0,
    ) -> None:
        self.emit, self.pause = port.emit, port.pause
        self.result: Result | None = None
        self.over = False
        self.has_budget = token_budget is not None
        self.may_cut = self.has_budget or has_deadline
        self.prompts = Prompts()
        self._outputs = Outputs(clock)
        self._coordinator = coordinator
        self._port = port
        self._budget = token_budget
        self._token_events = token_events
        self._run_id = secrets.token_hex(8)
        self._run_order = 0
        self._traces: list[LiveTrace] = []
        self._waiting: dict[Steps, Callable[[], None]] = {}
        self._tokens = self._open_calls = 0
        self._refused = self._steps_refused = False

    # From the port.

    def start(self) -> None:
        """Start the coordinator."""
        self._run_order = next(_run_orders)
        self._coordinator.start(self, self._decide)
        self._check_budget()

    def receive(self, call: Call, chunk: Chunk | str) -> None:
        """Take in the next piece of a call's stream."""
        if not isinstance(chunk, Chunk):
            if not isinstance(chunk, str):
                raise TypeError(f"a source must yield Chunk or str, not {type(chunk).__name__}")
            chunk = Chunk(chunk)
        if chunk.prompt_tokens is not None:
            self.prompts.correct(call, chunk, chunk.prompt_tokens)
        trace = call.traces[chunk.choice]
        if trace.status is not Status.RUNNING:
            return
        tokens = trace.take(chunk)
        self._tokens += tokens
        if self._token_events and (tokens > 0 or chunk.text or chunk.reasoning):
            self.emit(TokensReceived(trace.index, chunk.text, chunk.reasoning, max(tokens, 0)))
        if trace.error is not None:
            self.end(trace, Status.FAILED)
        elif trace.on_chunk is not None:
            trace.on_chunk(trace, chunk)
        if trace.finish_reason is not None and not call.closed:
            self._cancel_if_unneeded(call)
        if self._budget is not None:
            self._check_budget()

    def closed(self, call: Call, error: Exception | None = None) -> None:
        """Note that a call's stream has closed, with the error that broke it, if any."""
        call.closed = True
        self._open_calls -= 1
        asked = call.traces
        if error is not None:  # An error fails one trace. The other unfinished ones are sent again.
            broken = [t for t in asked if t.status is Status.RUNNING and not t.finish_reason]
            for trace in broken[1:]:
                trace.start_over()
        call.traces = [trace for trace in asked if trace.answered] or asked[:1]
        for trace in asked:
            if trace not in call.traces:
                trace.call = None
            elif trace.status is Status.RUNNING:
                # A complete reply still counts if the stream breaks later.
                trace.close(None if asked[1:] and trace.finish_reason else error)
                self._tokens += self._outputs.learn(trace)
                self._tokens += self._outputs.settle(trace)
        for trace in asked:
            trace.on_closed(trace)
        self._check_budget()

    def resume(self, steps: Steps, value: Any, error: Exception | None = None) -> None:
        """Resume `steps` with the `value` that they awaited, or throw `error` into them."""
        if self._steps_refused:
            self.interrupt(Reason.TOKEN_BUDGET)
        if then := self._waiting.pop(steps, None):
            if self._run(steps, then, steps.throw if error else steps.send, error or value):
                then()
            self._check_budget()

    def interrupt(self, reason: Reason) -> None:
        """Have the coordinator decide now, unless it already has."""
        if not self.over:
            self._coordinator.interrupt(reason)

    def abandon(self) -> None:
        """End the run with no result."""
        self.over = True
        self.close_all()

    def profiles(self) -> set[Profile]:
        """The profiles of the backends that gave samples."""
        return {t.info.profile for t in self._traces if t.info.profile and t.role == "sample"}

    def snapshot(self) -> Snapshot:
        """The run's current state."""
        if (result := self.result) is not None:
            return Snapshot(result.answer, result.tally, result.traces, done=True)
        return Snapshot(*self._coordinator.standing(), self.traces(), done=False)

    # From the coordinator.

    def may_send(self, source: Source) -> bool:
        """Whether the token budget has room for another prompt.

        After a refusal, the run is interrupted as soon as it has nothing left to wait for.
        """
        if self._budget is None:
            return True
        if self._tokens + self.prompts.total + self.prompts.size(source) < self._budget:
            return True
        self._refused = True
        return False

    def note_refused_steps(self) -> None:
        """Note that the budget refused a trace that some steps need. They will not be resumed."""
        self._steps_refused = True

    def add(
        self,
        source: Source,
        seed: int,
        *,
        on_closed: Callable[[LiveTrace], None],
        on_chunk: Callable[[LiveTrace, Chunk], None] | None = None,
        role: str = "sample",
    ) -> LiveTrace:
        """Record a trace that is about to be sent."""
        info = describe(source)
        trace = LiveTrace(len(self._traces), source, info, seed, role, on_closed, on_chunk)
        self._traces.append(trace)
        self.emit(TraceStarted(trace.index, info.model, role))
        return trace

    def send(self, request: TraceRequest, traces: list[LiveTrace]) -> Call:
        """Ask for `traces`, which have one source and consecutive seeds, in one call."""
        request.n, request.run_id, request.run_order = len(traces), self._run_id, self._run_order
        request.mark_queued()  # Until the port calls the source.
        call = Call(traces[0].source, request, traces)
        for trace in traces:
            trace.call = call
        self.prompts.add(call)
        self._open_calls += 1
        self._port.open(call)
        return call

    def launch(self, source: Source, request: TraceRequest, **handling: Any) -> LiveTrace | None:
        """`add` and `send` one trace; return None if the token budget has no room for it."""
        if not self.may_send(source):
            return None
        trace = self.add(source, request.seed, **handling)
        self.send(request, [trace])
        return trace

    def end(self, trace: LiveTrace, status: Status) -> None:
        """Give a trace its final status, unless it has one, and close an unneeded stream."""
        if trace.status is Status.RUNNING:
            trace.status = status
            if trace.outcome is None:
                self._tokens += self._outputs.settle(trace)
            if trace.call and not trace.call.closed:
                self._cancel_if_unneeded(trace.call)
            self._port.trace_ended(trace)

    def perform(self, steps: Steps, then: Callable[[], None]) -> bool:
        """Run `steps`, and return True if they ended without waiting. Else call `then` later."""
        return self._run(steps, then, steps.send, None)

    def stop(self, steps: Steps) -> None:
        """Cancel `steps`, if they are waiting."""
        if self._waiting.pop(steps, None):
            self._port.cancel(steps)
            steps.close()

    def close_all(self) -> tuple[Trace, ...]:
        """Stop all work in progress, and give the records of every trace so far."""
        for steps in list(self._waiting):
            self.stop(steps)
        for trace in self._traces:
            self.end(trace, trace.outcome or Status.CANCELLED)
        return self.traces()

    def discard_votes(self) -> None:
        """Mark every trace so far as excluded from the final tally."""
        for trace in self._traces:
            trace.voted = False

    def traces(self) -> tuple[Trace, ...]:
        """The records of every trace so far."""
        return tuple(map(self.freeze, self._traces))

    def freeze(self, trace: LiveTrace) -> Trace:
        """The record of one trace."""
        return trace.freeze(self.prompts.charged_to(trace))

    def _cancel_if_unneeded(self, call: Call) -> None:
        """Close a stream with no running trace, or only ones that loop or have their answer."""
        running = [trace for trace in call.traces if trace.status is Status.RUNNING]
        reasons = {trace.finish_reason for trace in running if trace.answered}
        if not running or (reasons & {LOOP, ANSWERED} and None not in reasons):
            self._port.cancel(call)

    def _run(
        self, steps: Steps, then: Callable[[], None], go_on: Callable[[Any], Any], given: Any
    ) -> bool:
        try:
            value = go_on(given)
            while not inspect.isawaitable(value):
                value = steps.send(value)
        except StopIteration:
            return True
        self._waiting[steps] = then
        self._port.wait(steps, value)
        return False

    def _decide(self, result: Result) -> None:
        self.result, self.over = result, True
        self.emit(RunEnded(result))

    def _check_budget(self) -> None:
        if self._budget is not None and (
            self._tokens + self.prompts.total > self._budget
            or (self._refused and not self._open_calls and not self._waiting)
        ):
            self.interrupt(Reason.TOKEN_BUDGET)
