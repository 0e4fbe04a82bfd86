"""`Batch`: any number of runs, started as their backends have room."""

import itertools
import operator
from collections import Counter, deque
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator
from contextlib import asynccontextmanager
from typing import Generic, Protocol, Self, TypeVar, final

import anyio
import anyio.lowlevel

from asyncstop import _checks
from asyncstop._async import Signal, run_blocking, task_group
from asyncstop._engine.load import Load, current_load
from asyncstop.errors import LimitExceeded, Scope, SetupError
from asyncstop.stats import Stats

__all__ = ["Batch"]

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

AT_FIRST = 32
"""How many runs may be under way while nothing is known about their backend."""

WITHOUT_LIMITS = 512
"""The most runs under way on a backend that has no limits and keeps up."""

MOST_UNANSWERED = 10_000
"""The most items read from a generator after a spend cap, to count the unstarted runs."""

SAME_REFUSALS = 8
"""If this many initial runs are rejected with the same message, a setting must be wrong."""


class Runnable(Protocol[T_co]):
    """A `Controller`, a `Cascade`, a CoSQ run, or your own object whose `run` awaits them."""

    async def run(self) -> T_co:
        """Run to the end."""


@final
class Batch(anyio.AsyncContextManagerMixin, Generic[T]):
    """Works through many runs, starting each when its backend has room for it.

    `run` gives every result in input order. Under ``async with``, iterating gives ``(index,
    result)`` as each run ends, and results are not kept. Either way, a failed run has its exception
    in place of a result, and every stream is closed on exit. A batch is used once.

    An error whose scope is the backend, such as a wrong key or no credit, stops every run at once
    and is raised. One whose scope is the prompt, such as a prompt that is too long, fails only its
    own run. At a spend cap the runs under way may finish, and no more start.

    Args:
        runs: Runs that have not started. They are taken one at a time, so this may be a long
            generator, plain or async.
        concurrency: The most runs under way at once. By default, enough to fill the backend's
            `Limits`; without any, 32 at first and up to 512 while the server keeps up.
        progress: Whether to show a progress bar, with the spend, on standard error, and `stats` at
            the end.
        total: How many runs there are, for the bar, if `runs` has no length.

    Attributes:
        done: How many runs have ended.
        failed: How many of those runs raised an exception.
        results: What `run` has collected so far, by index. It is still there if `run` raises.
    """

    def __init__(
        self,
        runs: Iterable[Runnable[T]] | AsyncIterable[Runnable[T]],
        *,
        concurrency: int | None = None,
        progress: bool = False,
        total: int | None = None,
    ) -> None:
        if not isinstance(runs, Iterable | AsyncIterable):
            raise TypeError(f"runs must be an iterable of runs, such as a list, not {runs!r}")
        if concurrency is not None:
            _checks.whole("concurrency", concurrency)
        if total is not None:
            _checks.whole("total", total, 0)
        self.done = self.failed = 0
        self.results: dict[int, T | Exception] = {}
        self._total = total or operator.length_hint(runs) or None
        self._runs = iter(runs) if isinstance(runs, Iterable) else aiter(runs)
        self._concurrency = concurrency
        self._progress = progress
        self._room, self._news = Signal(), Signal()
        self._load = Load(self._room.notify)
        self._unread: deque[tuple[int, T | Exception]] = deque()
        self._first_refusals: Counter[str] = Counter()
        self._taken = 0
        self._entered = self._ended = False
        self._error: Exception | None = None

    @property
    def spent(self) -> float:
        """The cost of this batch's requests so far, on backends whose `Limits` have prices."""
        return self._load.spent

    def stats(self) -> Stats:
        """How this batch's costs and answers so far compare with one plain call per vote."""
        return self._load.stats.total

    @asynccontextmanager
    async def __asynccontextmanager__(self) -> AsyncIterator[Self]:
        if self._entered:
            raise RuntimeError("this Batch has already run: make a new one")
        self._entered = True
        raised = None
        async with task_group() as tasks:
            tasks.start_soon(self._work_through)
            if self._progress:
                tasks.start_soon(self._show_progress)
            try:
                yield self
            except BaseException as error:  # Raised unchanged below, not through the task group.
                raised = error
            tasks.cancel_scope.cancel()
        if raised is not None:
            raise raised

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> tuple[int, T | Exception]:
        if not self._entered:
            raise RuntimeError("start the batch first, with `async with`")
        await anyio.lowlevel.checkpoint_if_cancelled()
        while not self._unread:
            if self._ended:
                raise self._error or StopAsyncIteration
            await self._news.wait()
        self._room.notify()
        return self._unread.popleft()

    async def run(self) -> list[T | Exception]:
        """Run the batch, and give each run's result or exception, in input order.

        At a spend cap, each unanswered run has `LimitExceeded` in place of a result. If an input
        of unknown length is async or has 10,000 runs left, that error is raised instead, and
        `results` has the answers so far.

        Raises:
            SetupError: No run can work: a wrong URL, key, model or setting.
            Exception: Whatever iterating over `runs` raised.
        """
        try:
            async with self:
                async for index, outcome in self:
                    self.results[index] = outcome
        except SetupError as error:
            if not _is_spend_cap(error) or (left := self._count_the_rest()) is None:
                raise
            self.results |= dict.fromkeys(range(self._taken, self._taken + left), error)
        return [self.results[index] for index in range(len(self.results))]

    def run_sync(self) -> list[T | Exception]:
        """Block until `run` ends; for scripts and notebooks. Ctrl-C closes every stream."""
        return run_blocking(self.run)

    def _count_the_rest(self) -> int | None:
        """How many runs were never started; None if the input may have no end."""
        if self._total is not None:
            return max(self._total - self._taken, 0)
        if not isinstance(self._runs, Iterator):
            return None
        left = sum(1 for _ in itertools.islice(self._runs, MOST_UNANSWERED))
        return left if left < MOST_UNANSWERED else None

    async def _work_through(self) -> None:
        current_load.set(self._load)
        try:
            # A group of its own, since cancelling the outer one would skip the user's block.
            async with anyio.create_task_group() as self._tasks:
                try:
                    await self._start_each()
                except Exception as error:  # From the iterable. Runs under way may finish.
                    self._error = self._error or error
        finally:
            self._ended = True
            self._news.notify()

    async def _take(self) -> Runnable[T] | None:
        runs = self._runs
        try:
            run = next(runs) if isinstance(runs, Iterator) else await anext(runs)
        except (StopIteration, StopAsyncIteration):
            return None
        if not callable(getattr(run, "run", None)):
            raise TypeError(f"a Batch takes runs such as Controller(source), not {run!r:.80}")
        return run

    async def _start_each(self) -> None:
        while self._error is None and (run := await self._take()) is not None:
            self._tasks.start_soon(self._finish, self._taken, run)
            self._taken += 1
            # Yield three times: the run starts, its traces start, and they are counted in the load.
            for _ in range(3):
                await anyio.lowlevel.checkpoint()
            while self._error is None and not self._has_room():
                await self._room.wait()

    def _has_room(self) -> bool:
        load = self._load
        most = self._concurrency or load.limited + min(AT_FIRST + load.unhindered, WITHOUT_LIMITS)
        # Unread results count towards the limit, so a slow reader slows the batch.
        held = self._taken - self.done + len(self._unread)
        # Keep a short queue, so that a freed slot goes to a needed request, not a speculative one.
        return held < most and load.waiting <= load.limited // 8

    async def _finish(self, index: int, run: Runnable[T]) -> None:
        outcome: T | Exception
        try:
            outcome = await run.run()
        except Exception as error:
            if _is_spend_cap(error):
                self._error = self._error or error
            elif isinstance(error, SetupError) and self._concerns_every_run(index, error):
                self._error = error
                self._tasks.cancel_scope.cancel()
                return
            outcome = error
            self.failed += 1
        self.done += 1
        self._unread.append((index, outcome))
        self._news.notify()
        self._room.notify()

    def _concerns_every_run(self, index: int, error: SetupError) -> bool:
        if error.scope is Scope.BACKEND:
            return not error.retryable
        if index < SAME_REFUSALS and error.code is None:
            self._first_refusals[str(error)] += 1
        return SAME_REFUSALS in self._first_refusals.values()

    async def _show_progress(self) -> None:
        from rich import console, progress  # Slow to import, and seldom wanted.

        with progress.Progress(
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TextColumn("{task.description}"),
            progress.TimeElapsedColumn(),
            progress.TimeRemainingColumn(),
            console=console.Console(stderr=True),
            auto_refresh=False,
            redirect_stdout=False,  # It would send what the user prints to standard error.
        ) as bar:
            task = bar.add_task("", total=self._total)

            def draw() -> None:
                spend = f", {self.spent:,.4f} spent" if self.spent else ""
                text = f"{self.failed} failed{spend}"
                bar.update(task, completed=self.done, description=text, refresh=True)

            try:
                while True:
                    draw()
                    await anyio.sleep(0.25)
            finally:
                draw()
                bar.stop()
                if (stats := self.stats()).votes:
                    bar.console.out(stats, highlight=False)


def _is_spend_cap(error: Exception) -> bool:
    return isinstance(error, LimitExceeded) and not error.retryable
