"""Awaitables for `Steps`: an extra trace, such as a judge's, or several callbacks at once."""

import inspect
from collections.abc import Generator, Sequence
from typing import Any

import anyio
import anyio.lowlevel

from asyncstop._engine.ledger import Ledger
from asyncstop.results import Status, Trace
from asyncstop.sources import Source, TraceRequest, trace_seed

Latch = anyio.Event
"""Lets some steps wait for others. Once set, it stays set."""


async def ask_judge(ledger: Ledger, seed: int, source: Source) -> Trace:
    """Run one trace of `source` for the run with this `seed`. A failure is in the trace."""
    closed = anyio.Event()
    await anyio.lowlevel.checkpoint()
    request = TraceRequest(0, trace_seed(seed, -(2**20)))  # Far from every sample's seed.
    trace = None
    if not ledger.over:
        trace = ledger.launch(source, request, on_closed=lambda _: closed.set(), role="judge")
    if trace is None:
        ledger.note_refused_steps()
        return Trace(-1, Status.CANCELLED, role="judge")
    try:
        await closed.wait()
    finally:
        ledger.end(trace, trace.outcome or Status.CANCELLED)
    return ledger.freeze(trace)


class FirstTrue:
    """Awaits several checks at once, and gives the position of the first that holds, or None.

    The result, or the error, is the one that awaiting them in turn would give.
    """

    def __init__(self, checks: Sequence[Any]) -> None:
        self._checks = checks
        self._verdicts: dict[int, bool | Exception] = {}
        self._first = 0  # The first check that is not known to be false.

    def __await__(self) -> Generator[Any, None, int | None]:
        return self._gather().__await__()

    async def aclose(self) -> None:
        """Close the checks that were never awaited."""
        for check in filter(inspect.iscoroutine, self._checks):
            check.close()

    async def _gather(self) -> int | None:
        try:
            async with anyio.create_task_group() as tasks:
                for position in range(len(self._checks)):
                    tasks.start_soon(self._check, position, tasks.cancel_scope)
        finally:
            await self.aclose()
        if isinstance(verdict := self._verdicts.get(self._first), Exception):
            raise verdict
        return self._first if verdict else None

    async def _check(self, position: int, everyone: anyio.CancelScope) -> None:
        check = self._checks[position]
        try:
            self._verdicts[position] = bool(await check if inspect.isawaitable(check) else check)
        except Exception as error:
            self._verdicts[position] = error
        while self._verdicts.get(self._first) is False:
            self._first += 1
        if self._first in self._verdicts:
            everyone.cancel()
