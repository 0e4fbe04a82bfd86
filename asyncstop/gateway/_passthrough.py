"""`PassThrough`: a run with no vote, whose samples go to the client as they arrive."""

import random
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from msgspec.structs import replace

from asyncstop._engine import Ledger, LiveTrace
from asyncstop._wire.reply import Draft
from asyncstop._wire.serving import message_of
from asyncstop.errors import AllTracesFailed, SetupError
from asyncstop.results import Reason, Result, Status
from asyncstop.sources import Chunk, Finish, Source, TraceRequest, describe, trace_seed


class Unvoted(NamedTuple):
    """A request that gets no vote, and its limits.

    Attributes:
        why: Why there is no vote.
        samples: How many to draw.
        copies: How many of the reply's choices each sample fills. One fills them all if they would
            all be the same.
    """

    source: Source
    why: str = ""
    samples: int = 1
    copies: int = 1
    seed: int | None = None
    concurrency: int | None = None
    deadline: float | None = None
    token_budget: int | None = None


class PassThrough:
    """Draws the samples, in one request if the source can. A failure of any ends the run.

    Args:
        write: Takes each chunk, with its `choice` as the client counts them.
        drain: Sends what has been written. Reading of that stream pauses until it returns.
    """

    _ledger: Ledger
    _decide: Callable[[Result], None]

    def __init__(
        self, plan: Unvoted, write: Callable[[Chunk], None], drain: Callable[[], Awaitable[None]]
    ) -> None:
        self._plan, self._write, self._drain = plan, write, drain
        self._seed = random.getrandbits(63) if plan.seed is None else plan.seed
        self._room = plan.concurrency or plan.samples
        self._unsent = list(range(plan.samples))
        self._unfinished = set(self._unsent)
        self._traces: list[LiveTrace] = []
        self._drafted: Counter[int] = Counter()

    def start(self, ledger: Ledger, decide: Callable[[Result], None]) -> None:
        self._ledger, self._decide = ledger, decide
        self._launch()

    def interrupt(self, reason: Reason) -> None:
        for index in self._unfinished:
            self._pass_on(Chunk(finish_reason=Finish.LENGTH), index)
        detail, traces = f"not voted on: {self._plan.why}", self._ledger.close_all()
        self._decide(Result(reason=reason, detail=detail, traces=traces))

    def standing(self) -> tuple[Any, tuple[()]]:
        return None, ()

    def _launch(self) -> None:
        """Send the unsent samples that there is room for. One request takes consecutive ones."""
        ledger, source, unsent = self._ledger, self._plan.source, self._unsent
        profile = describe(source).profile
        while unsent and self._room and ledger.may_send(source):
            most = min(profile.max_n if profile else 1, self._room)
            indices = [i for offset, i in enumerate(unsent[:most]) if i == unsent[0] + offset]
            del unsent[: len(indices)]
            self._room -= len(indices)
            while len(self._traces) <= indices[-1]:
                seed = trace_seed(self._seed, len(self._traces))
                trace = ledger.add(
                    source, seed, on_closed=self._closed, on_chunk=self._received, role="reply"
                )
                self._traces.append(trace)
            traces = [self._traces[index] for index in indices]
            call = ledger.send(TraceRequest(indices[0], traces[0].seed), traces)
            # Someone is waiting for each token, so backends must not treat it as a vote's sample.
            call.request.run_order, call.drain = 0, self._drain

    def _received(self, trace: LiveTrace, chunk: Chunk) -> None:
        """Prose that may precede a tool call comes as drafts, and again in the last chunk."""
        if isinstance(chunk, Draft):
            self._drafted[trace.index] += len(chunk.draft)
            chunk = Chunk(chunk.draft, reasoning=chunk.reasoning)
        elif chunk.finish_reason:
            self._unfinished.discard(trace.index)
            drafted = self._drafted[trace.index]
            if drafted and (message := message_of(chunk)):
                chunk = replace(chunk, payload={**message, "content": None})
            finish = Finish.of(chunk.finish_reason)
            chunk = replace(chunk, text=chunk.text[drafted:], finish_reason=finish)
        self._pass_on(chunk, trace.index)

    def _pass_on(self, chunk: Chunk, index: int) -> None:
        for choice in range(index, index + self._plan.copies):
            self._write(chunk if chunk.choice == choice else replace(chunk, choice=choice))

    def _closed(self, trace: LiveTrace) -> None:
        if self._ledger.over:
            return
        self._room += 1
        if trace.call is None:  # The server answered fewer than the request asked for.
            self._unsent = sorted([*self._unsent, trace.index])
        elif isinstance(trace.error, SetupError):
            raise trace.error
        elif trace.error and not Finish.of(trace.finish_reason).is_declined:
            raise AllTracesFailed.after(1, trace.error)
        else:
            assert trace.outcome
            self._unfinished.discard(trace.index)
            self._ledger.end(trace, trace.outcome)
        if self._unsent:
            self._launch()
        elif all(each.status is not Status.RUNNING for each in self._traces):
            self.interrupt(Reason.NO_VOTES)
