"""`Run`: the interface that every kind of run shares."""

from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from typing import Generic, Self

import anyio
import anyio.lowlevel

from asyncstop import _checks
from asyncstop._async import run_blocking, task_group
from asyncstop._engine.ledger import Coordinator
from asyncstop._engine.tasks import Driver
from asyncstop.events import Event
from asyncstop.policy.options import check_limits
from asyncstop.results import AnswerT, Reason, Result, Snapshot
from asyncstop.stats import Stats

__all__ = ["Run"]


class Run(anyio.AsyncContextManagerMixin, Generic[AnswerT]):
    """One run. ``async with`` starts the work, and on exit closes every stream.

    Iterate over it for events, and await `result`. A run is used once.

    Args:
        deadline: Seconds from entering the block until the run answers with what it has.
        token_budget: Prompt and output tokens after which the run answers with what it has. No
            trace is launched whose prompt would exceed the budget.
        token_events: Whether to publish `TokensReceived` events.
    """

    def __init__(
        self,
        coordinator: Coordinator,
        *,
        deadline: float | None = None,
        token_budget: int | None = None,
        token_events: bool = False,
    ) -> None:
        check_limits(deadline, token_budget)
        self._has_run_options = bool(deadline or token_budget or token_events)
        self._driver = Driver(coordinator, deadline, token_budget, token_events)

    @asynccontextmanager
    async def __asynccontextmanager__(self) -> AsyncIterator[Self]:
        driver = self._driver
        if driver.started:
            raise RuntimeError(f"this {type(self).__name__} has already run: make a new one")
        with ExitStack() as spans:
            for observer in driver.observers:
                spans.enter_context(observer.run(type(self).__name__, driver.outcome))
            raised = None
            async with task_group() as tasks:
                try:
                    driver.start(tasks)
                    yield self
                except BaseException as error:  # Raised below, or the group would cancel its tasks.
                    raised = error
                driver.step(driver.ledger.interrupt, Reason.CANCELLED)
                tasks.cancel_scope.shield = True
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
            await driver.changed.wait()
        return event

    async def result(self) -> Result[AnswerT]:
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
        """The current leader, tally and text of each trace."""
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

    def stats(self) -> Stats:
        """How this run's cost and answer compare with one plain call. All 0 until it ends."""
        return self._driver.stats

    async def run(self) -> Result[AnswerT]:
        """Run to the end in one call, with no events."""
        async with self:
            return await self.result()

    def run_sync(self) -> Result[AnswerT]:
        """Block until the run ends; for scripts and notebooks. Ctrl-C closes every stream.

        The run takes place on another thread, whose event loop is kept for the next call. So use a
        backend that has not been opened with ``async with`` on a loop of your own.
        """
        return run_blocking(self.run)

    def _started(self) -> Driver:
        if not self._driver.started:
            raise RuntimeError("start the run first, with `async with` or `await ....run()`")
        return self._driver
