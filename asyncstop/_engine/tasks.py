"""The driver: runs the tasks that read traces. It knows nothing about voting.

Each stream is opened, read and closed in one task, which also feeds the coordinator, so a decision
is made the moment its chunk arrives. No task of ours raises into the task group, and the group is
never cancelled: the user's block runs to its end whatever the run does.
"""

import asyncio
import contextvars
import inspect
import logging
import math
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Protocol, TypeAlias

import anyio
import anyio.abc
import anyio.lowlevel

from asyncstop._async import CLOSE_TIMEOUT, Signal, close, current_time
from asyncstop._engine.ledger import Coordinator, Ledger, Steps
from asyncstop._engine.live import Call, LiveTrace
from asyncstop._engine.load import current_load
from asyncstop.errors import SetupError
from asyncstop.events import Event, RunEnded, TokensReceived, TraceEnded
from asyncstop.results import Reason, Result, Status, Trace
from asyncstop.sources import Chunk
from asyncstop.stats import Stats

logger = logging.getLogger("asyncstop")
logger.addHandler(logging.NullHandler())

MAX_UNREAD_TOKEN_EVENTS = 10_000
_CHUNKS_PER_CHECKPOINT = 32  # A source that never suspends must not starve the other streams.

Receive: TypeAlias = Callable[[Call, Chunk | str], None]


class Observer(Protocol):
    """Wraps each run and trace, as in a tracing span. The callables return the latest record."""

    def run(
        self, name: str, outcome: Callable[[], tuple[Result | None, Stats]]
    ) -> AbstractContextManager[Any]: ...

    def trace(self, record: Callable[[], Trace]) -> AbstractContextManager[Any]: ...


installed_observers: list[Observer] = []
"""Each run uses the observers that were installed when it was created."""


class Job:
    """Cancels one task, so that the task's cleanup can still await.

    anyio's cancellation fires again at every ``await``. That cuts short the ``finally`` block of a
    source written for plain asyncio, and some libraries then leak their connection. So on asyncio a
    job is cancelled natively, once, as ``asyncio.timeout`` would do it. On trio, where code expects
    to shield its cleanup, it is cancelled by scope. Either way it has `CLOSE_TIMEOUT` to stop.
    """

    cancelled = False
    _scope: anyio.CancelScope
    _target: asyncio.Task[Any] | anyio.CancelScope | None = None

    def shield(self) -> anyio.CancelScope:
        """The scope of the whole task. A cancel from outside the run reaches it by `cancel`."""
        self._scope = anyio.CancelScope(shield=True)
        return self._scope

    def cancel(self) -> None:
        """Interrupt the task's `interruptible` block, once."""
        if not self.cancelled:
            self.cancelled = True
            if (target := self._target) is None:
                return
            self.start_grace()
            # A task that cancels itself is not waiting, and sees `cancelled` on its own.
            if not (isinstance(target, asyncio.Task) and target is asyncio.current_task()):
                target.cancel()

    def start_grace(self) -> None:
        """Start the time limit on cleanup."""
        self._scope.deadline = min(self._scope.deadline, current_time() + CLOSE_TIMEOUT)

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """A block that `cancel` ends quietly."""
        try:
            task = self._target = asyncio.current_task()
        except RuntimeError:  # This is trio.
            task = None
        try:
            if task is None:
                with anyio.CancelScope() as self._target:
                    yield
            else:
                yield
        except asyncio.CancelledError as error:
            if not (task and self.cancelled):  # For example, it awaited a task that was cancelled.
                raise RuntimeError("cancelled by something other than the run") from error
            task.uncancel()
        finally:
            self._target = None


class Driver:
    """The `Port` of a live run: a task for each stream, and a queue of events."""

    _tasks: anyio.abc.TaskGroup
    _context: contextvars.Context
    _began: float

    def __init__(
        self,
        coordinator: Coordinator,
        deadline: float | None,
        token_budget: int | None,
        token_events: bool,
    ) -> None:
        self.ledger = Ledger(
            coordinator,
            self,
            token_budget=token_budget,
            has_deadline=deadline is not None,
            token_events=token_events,
            clock=current_time,
        )
        self.started = self.error_seen = False
        self.ended = anyio.Event()
        self._seconds, self._deadline = deadline, math.inf
        self._error: Exception | None = None
        self._jobs: dict[object, Job] = {}
        self._events: deque[Event | Callable[[], Event]] = deque()
        self._token_events = self._skipped = 0
        self.changed = Signal()  # Notified of each event, and of the end of the run.
        self.stats = Stats()
        self._first_sample = (math.inf, 0.0)  # Its index, and when it ended.
        self.observers = tuple(installed_observers)

    def start(self, tasks: anyio.abc.TaskGroup) -> None:
        self.started = True
        self._tasks, self._began = tasks, current_time()
        # Traces are launched from each other's tasks, and must not inherit each other's context.
        self._context = contextvars.copy_context()
        if self._seconds is not None:
            self._deadline = self._began + self._seconds
            self._spawn(self._time_out, self._deadline)
        self.step(self.ledger.start)

    def step(self, method: Callable[..., None], *arguments: Any) -> None:
        """Call into the ledger. An error from the coordinator or a user's callback ends the run."""
        if self._error is None:
            try:
                method(*arguments)
            except Exception as error:
                self._fail(error)

    def outcome(self) -> tuple[Result | None, Stats]:
        return self.ledger.result, self.stats

    def raise_error(self) -> None:
        if self._error is not None:
            self.error_seen = True
            raise self._error

    def next_event(self) -> Event | None:
        event = self._events.popleft() if self._events else None
        self._token_events -= isinstance(event, TokensReceived)
        return event() if callable(event) else event

    # The port.

    def open(self, call: Call) -> None:
        call.request.deadline = self._deadline
        self._spawn(self._read_observed if self.observers else self._read, call)

    def wait(self, steps: Steps, value: Awaitable[Any]) -> None:
        self._spawn(self._await, steps, value)

    def cancel(self, job: Call | Steps) -> None:
        self._jobs[job].cancel()

    def pause(self) -> Awaitable[None]:
        return anyio.lowlevel.checkpoint()

    def emit(self, event: Event | Callable[[], Event]) -> None:
        if isinstance(event, TokensReceived):
            if self._token_events == MAX_UNREAD_TOKEN_EVENTS:
                self._skipped += 1
                return
            self._token_events += 1
            if self._skipped:
                event, self._skipped = replace(event, skipped=self._skipped), 0
        elif isinstance(event, RunEnded):
            result = event.result
            traces = len(result.traces)
            logger.info("run %s: %d traces, %d tokens", result.reason, traces, result.tokens)
            self._add_stats(result)
            self._end()
        self._events.append(event)
        self.changed.notify()

    def trace_ended(self, trace: LiveTrace) -> None:
        if trace.role == "sample" and trace.index < self._first_sample[0]:
            self._first_sample = trace.index, current_time() - self._began
        if trace.error is None:
            logger.debug("trace %d %s after %d tokens", trace.index, trace.status, trace.tokens)
        else:
            logger.warning("trace %d failed: %r", trace.index, trace.error)
        self.emit(partial(self._ended_event, trace, trace.voted))

    def _ended_event(self, trace: LiveTrace, voted: bool) -> TraceEnded:
        record = self.ledger.freeze(trace)  # The vote may have counted it since it ended.
        return TraceEnded(record if record.voted == voted else replace(record, voted=voted))

    # The tasks.

    def _spawn(self, work: Callable[..., Awaitable[None]], name: object, *more: Any) -> None:
        job = self._jobs[name] = Job()

        async def run() -> None:
            try:
                await work(job, name, *more)
            finally:
                if self._jobs.get(name) is job:  # Steps that wait again have a new job by now.
                    del self._jobs[name]

        self._context.run(lambda: self._tasks.start_soon(run, name="asyncstop"))

    async def _read(self, job: Job, call: Call, receive: Receive | None = None) -> None:
        error = None
        if not job.cancelled:
            error = await self._stream(job, call, receive or self.ledger.receive)
        self.step(self.ledger.closed, call, error)

    async def _read_observed(self, job: Job, call: Call) -> None:
        """`_read`, observing each trace from its first chunk, since a server may ignore `n`."""
        unobserved, spans = dict(enumerate(call.traces)), ExitStack()

        def observe(choice: int) -> None:
            if trace := unobserved.pop(choice, None):
                for observer in self.observers:
                    spans.enter_context(observer.trace(partial(self._record, trace)))

        def receive(call: Call, chunk: Chunk | str) -> None:
            observe(getattr(chunk, "choice", 0))
            self.ledger.receive(call, chunk)

        with spans:
            observe(0)
            await self._read(job, call, receive)

    def _record(self, trace: LiveTrace) -> Trace:
        """A trace's record when its call ends. If unfinished, it shows as cancelled."""
        record = self.ledger.freeze(trace)
        is_unfinished = record.status is Status.RUNNING
        return replace(record, status=Status.CANCELLED) if is_unfinished else record

    async def _stream(self, job: Job, call: Call, receive: Receive) -> Exception | None:
        """Open, read and close the call's stream, and give the error that broke it, if any."""
        stream = error = None
        with job.shield():
            try:
                with job.interruptible():
                    call.request.mark_sent()
                    stream = call.source(call.request)
                    await self._feed(job, call, stream, receive)
            except Exception as broken:
                error = broken
            if not (inspect.isasyncgen(stream) and stream.ag_frame is None):  # It has not ended.
                job.start_grace()
                await _close_quietly(stream)
        return error

    async def _feed(
        self, job: Job, call: Call, stream: AsyncIterator[Any], receive: Receive
    ) -> None:
        if not hasattr(stream, "__aiter__"):
            raise SetupError(
                f"a source must return an async iterator, not {type(stream).__name__}: "
                "asyncstop.backends.as_source wraps a function that returns a complete reply"
            )
        step = self.step
        count = 0
        async for chunk in stream:
            step(receive, call, chunk)
            if job.cancelled:
                break
            if call.drain:
                await call.drain()
            count += 1
            if count % _CHUNKS_PER_CHECKPOINT == 0:
                await anyio.lowlevel.checkpoint()

    async def _await(self, job: Job, steps: Steps, awaitable: Awaitable[Any]) -> None:
        if job.cancelled:
            await _close_quietly(awaitable)
            return
        try:
            with job.shield(), job.interruptible():
                self.step(self.ledger.resume, steps, await awaitable)
        except Exception as error:
            self.step(self.ledger.resume, steps, None, error)

    async def _time_out(self, job: Job, when: float) -> None:
        if not job.cancelled:
            with job.shield(), job.interruptible():
                await anyio.sleep_until(when)
                self.step(self.ledger.interrupt, Reason.DEADLINE)

    def _add_stats(self, result: Result) -> None:
        """Add the run to the totals of its backends, and of the batch that it is part of."""
        self.stats = Stats.of(result, current_time() - self._began, self._first_sample[1])
        for owner in filter(None, (*self.ledger.profiles(), self._context.get(current_load))):
            owner.stats.add(self.stats)

    def _fail(self, error: Exception) -> None:
        if not self.ended.is_set():
            self._error = error
            self.ledger.abandon()
            self._end()

    def _end(self) -> None:
        self.ended.set()
        for job in self._jobs.values():
            job.cancel()
        self.changed.notify()


async def _close_quietly(stream: object) -> None:
    try:
        await close(stream)
    except Exception:
        logger.warning("a stream raised while it was being closed", exc_info=True)
