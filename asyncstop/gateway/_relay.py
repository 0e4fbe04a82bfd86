"""Replies that are not voted on, passed from the source to the client as they come."""

import asyncio
import random
import uuid
from collections.abc import Awaitable, Callable, Sequence
from contextlib import aclosing

from msgspec.structs import replace

from asyncstop._wire.reply import MAX_HELD_CHARACTERS, Draft
from asyncstop._wire.serving import Counts, Meter, chunks_of, message_of
from asyncstop.errors import AsyncstopError, TraceError
from asyncstop.gateway._errors import too_late
from asyncstop.results import Reason, Result, Status, Trace
from asyncstop.sources import FAULTS, TRUNCATED, Chunk, Source, TraceRequest, describe, trace_seed

DECLINED = ("refusal", "content_filter")
"""To a vote these finish reasons are failures, but to a chat client they end a reply."""

Emit = Callable[[Chunk], Awaitable[None]]


class _BudgetSpent(Exception):
    pass


class Relay:
    """Draws `n` samples, in one request if the source can.

    Args:
        why: Why there is no vote.
        copies: Whether all samples would be the same, so that one can stand for them all.
    """

    def __init__(
        self,
        source: Source,
        why: str,
        *,
        n: int,
        copies: bool,
        seed: int | None,
        concurrency: int | None = None,
        deadline: float | None = None,
        token_budget: int | None = None,
    ) -> None:
        self._source, self._info, self._why = source, describe(source), why
        self._samples, self._copies = (1, n) if copies else (n, 1)
        self._seed = random.getrandbits(63) if seed is None else seed
        self._concurrency = concurrency or n
        self._room = asyncio.Semaphore(self._concurrency)
        self._deadline, self._token_budget = deadline, token_budget
        self._run_id = uuid.uuid4().hex
        self._reason = Reason.NO_VOTES
        self._requests: list[tuple[TraceRequest, Meter]] = []
        self._endings: dict[int, Status] = {}
        self._drafted = [0] * n
        self._characters = [0] * n

    async def run(self, emit: Emit) -> Result:
        """Give each chunk to `emit`, with its `choice` as the client counts them.

        Raises:
            AsyncstopError: A sample failed.
            ApiError: The deadline passed.
        """
        try:
            async with asyncio.timeout(self._deadline), asyncio.TaskGroup() as tasks:
                self._launch(range(self._samples), tasks, emit)
        except TimeoutError:
            raise too_late() from None
        except ExceptionGroup as errors:
            if not isinstance(errors.exceptions[0], _BudgetSpent):
                raise errors.exceptions[0]  # noqa: B904 (it keeps its own cause)
            self._reason = Reason.TOKEN_BUDGET
            for index in sorted(set(range(self._samples)) - self._endings.keys()):
                await self._pass_on(Chunk(finish_reason="length"), index, emit)
        return Result(
            reason=self._reason, detail=f"not voted on: {self._why}", traces=self.traces()
        )

    def counts(self) -> Counts:
        """What the requests that were sent have used."""
        sent = [meter.counts() for request, meter in self._requests if not request.queued]
        return Counts(*map(sum, zip(*sent, strict=True)))

    def traces(self) -> tuple[Trace, ...]:
        """The account of each sample so far. A request's prompt is charged to its first."""
        traces = {}
        for request, meter in self._requests:
            for place, choice in enumerate(sorted(meter.outputs) or [0]):
                index = request.index + choice
                traces[index] = Trace(
                    index,
                    self._endings.get(index, Status.CANCELLED),
                    tokens=meter.outputs[choice],
                    prompt_tokens=0 if place or request.queued else meter.prompt,
                    prompt_estimated=meter.prompt_estimated,
                )
        return tuple(traces[index] for index in sorted(traces))

    def _launch(self, indices: Sequence[int], tasks: asyncio.TaskGroup, emit: Emit) -> None:
        """Ask for these samples. One request takes consecutive ones, as many as it may."""
        most = min(self._info.profile.max_n if self._info.profile else 1, self._concurrency)
        requests: list[TraceRequest] = []
        for index in indices:
            if requests and requests[-1].n < most and requests[-1].index + requests[-1].n == index:
                requests[-1].n += 1
            else:
                requests.append(TraceRequest(index, trace_seed(self._seed, index), 0, self._run_id))
        for request in requests:
            tasks.create_task(self._ask(request, tasks, emit))

    async def _ask(self, request: TraceRequest, tasks: asyncio.TaskGroup, emit: Emit) -> None:
        wanted = range(request.index, request.index + request.n)
        meter = Meter(self._info.prompt_tokens or 0)
        async with self._room:
            self._check_budget(meter.prompt)
            self._requests.append((request, meter))
            try:
                await self._read(request, meter, emit)
            except _BudgetSpent:
                raise
            except Exception as error:
                self._endings[request.index] = Status.FAILED
                if not isinstance(error, AsyncstopError):
                    raise TraceError(f"The source raised {error!r}") from error
                if error.status and not meter.outputs:
                    meter.prompt = 0  # The server refused it.
                raise
        answered = {request.index + choice for choice in meter.outputs} or {request.index}
        for index in answered:
            self._endings.setdefault(index, Status.FINISHED)
        self._launch([index for index in wanted if index not in answered], tasks, emit)

    async def _read(self, request: TraceRequest, meter: Meter, emit: Emit) -> None:
        async with aclosing(chunks_of(self._source, request)) as chunks:
            async for chunk in chunks:
                meter.add(chunk)
                index = request.index + chunk.choice
                if reason := chunk.finish_reason:
                    if reason in FAULTS and reason not in DECLINED:
                        raise TraceError(f"The server ended the reply with {reason!r}")
                    cut = Status.TRUNCATED if reason in TRUNCATED else Status.FINISHED
                    self._endings[index] = Status.FAILED if reason in DECLINED else cut
                await self._pass_on(self._as_shown(chunk, index), index, emit)
                if self._token_budget and not reason:
                    self._check_budget(1)

    def _check_budget(self, more: int) -> None:
        if self._token_budget:
            used = self.counts()
            if used.prompt + used.output + more > self._token_budget:
                raise _BudgetSpent

    def _as_shown(self, chunk: Chunk, index: int) -> Chunk:
        """Prose that a vote would have to wait for is shown at once, and then not again."""
        if isinstance(chunk, Draft):
            self._drafted[index] += len(chunk.draft)
            return Chunk(chunk.draft, reasoning=chunk.reasoning)
        self._characters[index] += len(chunk.text) + len(chunk.reasoning)
        if self._characters[index] > MAX_HELD_CHARACTERS:
            raise TraceError(f"The reply passed {MAX_HELD_CHARACTERS:,} characters")
        if not (drafted := self._drafted[index]) or not chunk.finish_reason:
            return chunk
        if message := message_of(chunk):
            return replace(chunk, payload={**message, "content": None})
        return replace(chunk, text=chunk.text[drafted:])

    async def _pass_on(self, chunk: Chunk, index: int, emit: Emit) -> None:
        for choice in range(index, index + self._copies):
            await emit(chunk if chunk.choice == choice else replace(chunk, choice=choice))
