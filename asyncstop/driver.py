"""The driver: the one place that owns traces' tasks. It runs any policy, and knows no votes.

Each stream is opened, read and closed in one task, which also feeds the policy, so a decision is
made the moment its chunk arrives. No task of ours raises into the task group, and the group is
never cancelled: the user's block runs to its end whatever the run does.
"""

import contextvars
import inspect
import logging
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractContextManager, ExitStack, asynccontextmanager
from dataclasses import replace
from typing import Any, Protocol, Self

import anyio
import anyio.abc
import anyio.from_thread
import anyio.lowlevel

from asyncstop import _checks
from asyncstop._engine.jobs import Job
from asyncstop._engine.ledger import Ledger, Policy, Steps
from asyncstop._engine.live import LiveTrace
from asyncstop.errors import SetupError
from asyncstop.events import Event, RunEnded, TokensReceived, TraceEnded
from asyncstop.results import Reason, Result, Snapshot, Status, Trace

__all__ = ["Run"]

logger = logging.getLogger("asyncstop")
logger.addHandler(logging.NullHandler())

MAX_UNREAD_TOKEN_EVENTS = 10_000
_CHUNKS_PER_CHECKPOINT = 32  # A source that never suspends must not starve its siblings.


class Observer(Protocol):
    """Surrounds every run and trace, as tracing spans do. Each callable gives the latest record."""

    def run(
        self, name: str, result: Callable[[], Result | None]
    ) -> AbstractContextManager[Any]: ...

    def trace(self, record: Callable[[], Trace]) -> AbstractContextManager[Any]: ...


observers: list[Observer] = []


class Run(anyio.AsyncContextManagerMixin):
    """One run of a policy. ``async with`` starts the work, and on exit closes every stream.

    Iterate over it for events, and await `result`. A run is used once.

    Args:
        deadline: Seconds from entering the block until the run answers with what it has.
        token_budget: Prompt and output tokens after which it does so. No trace is launched whose
            prompt would pass the budget.
        token_events: Whether to publish `TokensReceived` events.
    """

    def __init__(
        self,
        policy: Policy,
        *,
        deadline: float | None = None,
        token_budget: int | None = None,
        token_events: bool = False,
    ) -> None:
        if deadline is not None:
            _checks.within("deadline", deadline, "(0, inf]")
        if token_budget is not None:
            _checks.whole("token_budget", token_budget)
        self._has_run_options = bool(deadline or token_budget or token_events)
        self._driver = _Driver(policy, deadline, token_budget, token_events)

    @asynccontextmanager
    async def __asynccontextmanager__(self) -> AsyncIterator[Self]:
        driver = self._driver
        if driver.started:
            raise RuntimeError(f"this {type(self).__name__} has already run: make a new one")
        with ExitStack() as spans:
            for observer in observers:
                spans.enter_context(observer.run(type(self).__name__, lambda: driver.ledger.result))
            raised = None
            try:
                async with anyio.create_task_group() as tasks:
                    try:
                        driver.start(tasks)
                        yield self
                    except BaseException as error:  # The group would wrap it, so it goes round.
                        raised = error
                    driver.step(driver.ledger.interrupt, Reason.CANCELLED)
                    tasks.cancel_scope.shield = True
            except BaseExceptionGroup as group:  # Only the likes of KeyboardInterrupt get here.
                raised = group.exceptions[0]
            if raised is not None:
                raise raised
            if not driver.error_seen:
                driver.raise_error()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        driver = self._started()
        await anyio.lowlevel.checkpoint()
        while (event := driver.next_event()) is None:
            if driver.ended.is_set():
                driver.raise_error()
                raise StopAsyncIteration
            await driver.changed()
        return event

    async def result(self) -> Result:
        """Wait for the result. Cancelling the wait does not stop the run.

        Raises:
            SetupError: No trace can work: a wrong URL, key or model, or unusable logprobs.
            AllTracesFailed: Every trace failed.
            Exception: Whatever one of your callbacks raised.
        """
        driver = self._started()
        await driver.ended.wait()
        driver.raise_error()
        assert driver.ledger.result is not None
        return driver.ledger.result

    def answer_now(self) -> None:
        """End the run with the votes so far. Call it on the run's own event loop."""
        driver = self._started()
        driver.step(driver.ledger.interrupt, Reason.ANSWER_NOW)

    def snapshot(self) -> Snapshot:
        """The leader, the tally and each trace's text, as they stand."""
        return self._driver.ledger.snapshot()

    async def snapshots(self, every: float = 0.1) -> AsyncIterator[Snapshot]:
        """Yield a `snapshot` now, then each time `every` seconds pass, and when the run ends.

        Raises:
            Exception: What `result` raises.
        """
        _checks.within("every", every, "(0, inf]")
        while not (snapshot := self.snapshot()).done:
            yield snapshot
            with anyio.move_on_after(every):
                await self.result()
        yield snapshot

    async def run(self) -> Result:
        """Run to the end in one call, with no events."""
        async with self:
            return await self.result()

    def run_sync(self) -> Result:
        """Block until the run ends; for scripts and notebooks. Ctrl-C closes every stream.

        The run gets a thread and an event loop of its own, so use a backend that has not been
        opened with ``async with`` on another loop.
        """
        with anyio.from_thread.start_blocking_portal() as portal:
            return portal.call(self.run)

    def _started(self) -> "_Driver":
        if not self._driver.started:
            raise RuntimeError("start the run first, with `async with` or `await ....run()`")
        return self._driver


class _Driver:
    """The ledger's port: tasks for its streams, and a queue for its events."""

    _tasks: anyio.abc.TaskGroup
    _context: contextvars.Context

    def __init__(
        self, policy: Policy, deadline: float | None, token_budget: int | None, token_events: bool
    ) -> None:
        self.ledger = Ledger(policy, self, token_budget=token_budget, token_events=token_events)
        self.started = self.error_seen = False
        self.ended = anyio.Event()
        self._deadline = deadline
        self._error: Exception | None = None
        self._jobs: dict[object, Job] = {}
        self._events: deque[Event] = deque()
        self._token_events = self._skipped = 0
        self._changed: anyio.Event | None = None

    def start(self, tasks: anyio.abc.TaskGroup) -> None:
        self.started = True
        self._tasks = tasks
        # Traces are launched from each other's tasks, and must not inherit each other's context.
        self._context = contextvars.copy_context()
        if self._deadline is not None:
            self._spawn(self._time_out, anyio.current_time() + self._deadline)
        self.step(self.ledger.start)

    def step(self, method: Callable[..., None], *arguments: Any) -> None:
        """Call into the ledger. An error from the policy or a user's callback ends the run."""
        if self._error is None:
            try:
                method(*arguments)
            except Exception as error:
                self._fail(error)

    def raise_error(self) -> None:
        if self._error is not None:
            self.error_seen = True
            raise self._error

    async def changed(self) -> None:
        """Wait for an event, or the end of the run."""
        self._changed = self._changed or anyio.Event()
        await self._changed.wait()

    def next_event(self) -> Event | None:
        event = self._events.popleft() if self._events else None
        self._token_events -= isinstance(event, TokensReceived)
        return event

    # The port.

    def open(self, trace: LiveTrace) -> None:
        self._spawn(self._read, trace)

    def wait(self, steps: Steps, value: Awaitable[Any]) -> None:
        self._spawn(self._await, steps, value)

    def cancel(self, job: LiveTrace | Steps) -> None:
        self._jobs[job].cancel()

    def emit(self, event: Event) -> None:
        if isinstance(event, TokensReceived):
            if self._token_events == MAX_UNREAD_TOKEN_EVENTS:
                self._skipped += 1
                return
            self._token_events += 1
            if self._skipped:
                event, self._skipped = replace(event, skipped=self._skipped), 0
        elif isinstance(event, TraceEnded):
            trace = event.trace
            if trace.error is None:
                logger.debug("trace %d %s after %d tokens", trace.index, trace.status, trace.tokens)
            else:
                logger.warning("trace %d failed: %r", trace.index, trace.error)
        elif isinstance(event, RunEnded):
            result = event.result
            traces = len(result.traces)
            logger.info("run %s: %d traces, %d tokens", result.reason, traces, result.tokens)
            self._end()
        self._events.append(event)
        self._wake()

    # The tasks.

    def _spawn(self, work: Callable[..., Awaitable[None]], name: object, *more: Any) -> None:
        job = self._jobs[name] = Job()

        async def run() -> None:
            try:
                await work(job, name, *more)
            finally:
                if self._jobs.get(name) is job:  # Steps that wait again have a new job by now.
                    del self._jobs[name]

        self._context.run(self._tasks.start_soon, run)

    async def _read(self, job: Job, trace: LiveTrace) -> None:
        with ExitStack() as spans:
            for observer in observers:
                spans.enter_context(observer.trace(lambda: self.ledger.freeze(trace)))
            stream = error = None
            with job.scope:
                try:
                    if not job.cancelled:
                        with job.interruptible():
                            trace.request.queued = False
                            stream = trace.source(trace.request)
                            await self._feed(trace, stream)
                except Exception as broken:
                    error = broken
                job.start_grace()
                await _close(stream)
            if isinstance(error, SetupError) and trace.status is Status.RUNNING:
                trace.error, trace.outcome = error, Status.FAILED
                self._fail(error)
            self.step(self.ledger.closed, trace, error)

    async def _feed(self, trace: LiveTrace, stream: AsyncIterator[Any]) -> None:
        if not hasattr(stream, "__aiter__"):
            raise SetupError(
                f"a source must return an async iterator, not {type(stream).__name__}: "
                "asyncstop.backends.as_source wraps a function that returns a whole reply"
            )
        step, receive = self.step, self.ledger.receive
        count = 0
        async for chunk in stream:
            step(receive, trace, chunk)
            if trace.status is not Status.RUNNING:
                break
            count += 1
            if count % _CHUNKS_PER_CHECKPOINT == 0:
                await anyio.lowlevel.checkpoint()

    async def _await(self, job: Job, steps: Steps, awaitable: Awaitable[Any]) -> None:
        if job.cancelled:
            await _close(awaitable)
            return
        try:
            with job.scope, job.interruptible():
                self.step(self.ledger.resume, steps, await awaitable)
        except Exception as error:
            self._fail(error)

    async def _time_out(self, job: Job, when: float) -> None:
        if not job.cancelled:
            with job.scope, job.interruptible():
                await anyio.sleep_until(when)
                self.step(self.ledger.interrupt, Reason.DEADLINE)

    def _fail(self, error: Exception) -> None:
        if not self.ended.is_set():
            self._error = error
            self.ledger.close_all()
            self._end()

    def _end(self) -> None:
        self.ended.set()
        for job in self._jobs.values():
            job.cancel()
        self._wake()

    def _wake(self) -> None:
        if self._changed is not None:
            self._changed.set()
            self._changed = None


async def _close(stream: object) -> None:
    """Close a stream, or a coroutine that will never be awaited."""
    try:
        if inspect.iscoroutine(stream):
            stream.close()
        elif hasattr(stream, "aclose"):
            await stream.aclose()
    except Exception:
        logger.warning("a stream raised while it was being closed", exc_info=True)
