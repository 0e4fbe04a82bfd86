"""The accounts of one run, and the only way that a policy acts.

A trace's life, for every policy:

1. `Ledger.launch` records it and has the port open its stream.
2. The port passes on each chunk (`receive`), and reports when the stream is shut (`closed`).
3. The policy calls `end` with its final status. If the stream is still open, the port closes it,
   and `closed` follows later; chunks that arrive meanwhile are ignored.

`close_all` ends whatever is left when a policy decides.
"""

import inspect
import itertools
import secrets
from collections.abc import Awaitable, Callable, Generator
from typing import Any, Protocol, TypeAlias

from asyncstop._engine.live import LiveTrace
from asyncstop.errors import TraceError
from asyncstop.events import Event, RunEnded, TokensReceived, TraceEnded, TraceStarted
from asyncstop.results import Candidate, Reason, Result, Snapshot, Status, Trace
from asyncstop.sources import FAULTS, TRUNCATED, Chunk, Source, TraceRequest, describe

MAX_TRACE_BYTES = 16 * 2**20
"""The most text and reasoning in one trace: some four million tokens."""

MAX_TRACE_TOKENS = 4 * 2**20
"""The most tokens in one trace, which also stops a stream of tokens with no text."""

_run_orders = itertools.count(1)

Steps: TypeAlias = Generator[Any, Any, None]
"""A procedure that yields what users' callbacks return, and is sent each value once awaited."""


class Port(Protocol):
    """What a ledger needs from the event loop. No method calls back before it returns."""

    def open(self, trace: LiveTrace) -> None:
        """Read the trace's stream into `Ledger.receive`, then call `Ledger.closed`."""

    def wait(self, steps: Steps, value: Awaitable[Any]) -> None:
        """Await `value`, and pass it to `Ledger.resume`."""

    def cancel(self, job: LiveTrace | Steps) -> None:
        """Stop what `open` or `wait` began."""

    def emit(self, event: Event) -> None:
        """Publish an event."""


class Policy(Protocol):
    """Decides what to launch, what to cancel, and the result."""

    def start(self, ledger: "Ledger", decide: Callable[[Result], None]) -> None:
        """Begin. Call `decide` once, with the traces from `Ledger.close_all`, or raise."""

    def interrupt(self, reason: Reason) -> None:
        """Decide now, on what is known."""

    def standing(self) -> tuple[Any, tuple[Candidate, ...]]:
        """The leading answer and the tally so far."""


class Ledger:
    """Runs `policy` against `port`, counting every token."""

    def __init__(
        self,
        policy: Policy,
        port: Port,
        *,
        token_budget: int | None = None,
        token_events: bool = False,
    ) -> None:
        self.emit = port.emit
        self.result: Result | None = None
        self.has_budget = token_budget is not None
        self._policy = policy
        self._port = port
        self._budget = token_budget
        self._token_events = token_events
        self._run_id = secrets.token_hex(8)
        self._traces: list[LiveTrace] = []
        self._waiting: set[Steps] = set()
        self._prompt_sizes: dict[int, int] = {}  # By the source's id, as a server counted it.
        self._tokens = self._prompt_tokens = self._streaming = 0
        self._refused = False

    # From the driver.

    def start(self) -> None:
        """Start the policy."""
        self._run_order = next(_run_orders)
        self._policy.start(self, self._decide)
        self._check_budget()

    def receive(self, trace: LiveTrace, chunk: Chunk | str) -> None:
        """Take in the next piece of a trace."""
        if isinstance(chunk, str):
            chunk = Chunk(chunk)
        elif not isinstance(chunk, Chunk):
            raise TypeError(f"a source must yield Chunk or str, not {type(chunk).__name__}")
        if trace.status is not Status.RUNNING:
            return
        tokens = chunk.count()
        if chunk.output_tokens is not None:
            tokens = chunk.output_tokens - trace.tokens
        trace.tokens += tokens
        self._tokens += tokens
        if chunk.text:
            trace.text_bytes += chunk.text.encode(errors="surrogatepass")
        if chunk.reasoning:
            trace.reasoning_bytes += chunk.reasoning.encode(errors="surrogatepass")
        if chunk.finish_reason and not trace.finish_reason:
            trace.finish_reason = chunk.finish_reason.lower()
        if chunk.payload is not None:
            trace.payload = chunk.payload
        if chunk.cached:
            trace.cached = True
        if chunk.prompt_tokens is not None and chunk.prompt_tokens != trace.prompt_tokens:
            trace.prompt_tokens = self._prompt_sizes[id(trace.source)] = chunk.prompt_tokens
            self._count_prompts()
        if self._token_events and (tokens > 0 or chunk.text or chunk.reasoning):
            self.emit(TokensReceived(trace.index, chunk.text, chunk.reasoning, max(tokens, 0)))
        size = len(trace.text_bytes) + len(trace.reasoning_bytes)
        if size > MAX_TRACE_BYTES or trace.tokens > MAX_TRACE_TOKENS:
            trace.error = TraceError(
                f"the trace passed the limit of {MAX_TRACE_BYTES:,} bytes or "
                f"{MAX_TRACE_TOKENS:,} tokens"
            )
            self.end(trace, Status.FAILED)
        elif trace.on_chunk is not None:
            trace.on_chunk(trace, chunk)
        if self._budget is not None:
            self._check_budget()

    def closed(self, trace: LiveTrace, error: Exception | None = None) -> None:
        """Note that a trace's stream is shut, with the error that broke it, if any."""
        trace.closed = True
        self._streaming -= 1
        if trace.status is Status.RUNNING:
            if error is None and trace.finish_reason in FAULTS:
                error = TraceError(f"the server ended the reply early: {trace.finish_reason}")
            trace.error = error
            whole = Status.TRUNCATED if trace.finish_reason in TRUNCATED else Status.FINISHED
            trace.outcome = whole if error is None else Status.FAILED
        trace.on_closed(trace)
        self._check_budget()

    def resume(self, steps: Steps, value: Any) -> None:
        """Go on with `steps`, now that what they waited for has come."""
        if steps in self._waiting:
            self._waiting.remove(steps)
            self.perform(steps, value)
            self._check_budget()

    def interrupt(self, reason: Reason) -> None:
        """Have the policy decide now, unless it already has."""
        if self.result is None:
            self._policy.interrupt(reason)

    def snapshot(self) -> Snapshot:
        """The run as it stands."""
        if (result := self.result) is not None:
            return Snapshot(result.answer, result.tally, result.traces, done=True)
        return Snapshot(*self._policy.standing(), self.traces(), done=False)

    # From the policy.

    def launch(
        self,
        source: Source,
        request: TraceRequest,
        *,
        on_closed: Callable[[LiveTrace], None],
        on_chunk: Callable[[LiveTrace, Chunk], None] | None = None,
        role: str = "sample",
    ) -> LiveTrace | None:
        """Start a trace, unless its prompt would use up the token budget.

        After a refusal, the run is interrupted as soon as it has nothing left to wait for.
        """
        spent = self._tokens + self._prompt_tokens
        if self._budget is not None and spent + self._prompt_size(source) >= self._budget:
            self._refused = True
            return None
        request.run_id, request.run_order = self._run_id, self._run_order
        request.queued = True  # Until the port calls the source.
        model = describe(source).model
        trace = LiveTrace(len(self._traces), source, request, role, model, on_chunk, on_closed)
        self._traces.append(trace)
        self._prompt_tokens += self._prompt_size(source)
        self._streaming += 1
        self.emit(TraceStarted(trace.index, model, role))
        self._port.open(trace)
        return trace

    def end(self, trace: LiveTrace, status: Status) -> None:
        """Give a trace its final status, unless it has one, and close its stream."""
        if trace.status is Status.RUNNING:
            trace.status = status
            if not trace.closed:
                self._port.cancel(trace)
            self.emit(TraceEnded(self.freeze(trace)))

    def perform(self, steps: Steps, value: Any = None) -> None:
        """Run `steps` inline for as long as they yield plain values."""
        try:
            while not inspect.isawaitable(value):
                value = steps.send(value)
        except StopIteration:
            return
        self._waiting.add(steps)
        self._port.wait(steps, value)

    def close_all(self) -> tuple[Trace, ...]:
        """Stop all work in progress, and give the records of every trace so far."""
        while self._waiting:
            self._port.cancel(self._waiting.pop())
        for trace in self._traces:
            self.end(trace, trace.outcome or Status.CANCELLED)
        return self.traces()

    def discard_votes(self) -> None:
        """Mark every trace so far as no part of the tally that the result will show."""
        for trace in self._traces:
            trace.voted = False

    def traces(self) -> tuple[Trace, ...]:
        """The records of every trace so far."""
        return tuple(map(self.freeze, self._traces))

    def freeze(self, trace: LiveTrace) -> Trace:
        """The record of one trace."""
        return trace.freeze(0 if trace.request.queued else self._prompt_of(trace))

    def _decide(self, result: Result) -> None:
        self.result = result
        self.emit(RunEnded(result))

    def _prompt_size(self, source: Source) -> int:
        return self._prompt_sizes.get(id(source)) or describe(source).prompt_tokens or 0

    def _prompt_of(self, trace: LiveTrace) -> int:
        known = trace.prompt_tokens
        return self._prompt_size(trace.source) if known is None else known

    def _count_prompts(self) -> None:
        if self._budget is not None:
            self._prompt_tokens = sum(map(self._prompt_of, self._traces))

    def _check_budget(self) -> None:
        if self._budget is not None and (
            self._tokens + self._prompt_tokens > self._budget
            or (self._refused and not self._streaming and not self._waiting)
        ):
            self.interrupt(Reason.TOKEN_BUDGET)
