"""One run of the real `Controller` over recorded traces, at a token a second of virtual time."""

import math
from collections.abc import AsyncIterator, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import anyio

from asyncstop._confidence import token_confidence
from asyncstop._values import freeze
from asyncstop.controller import Controller
from asyncstop.errors import AllTracesFailed, LogprobsError, SetupError, TraceError
from asyncstop.experiments._replay.pools import RecordedTrace, unpack
from asyncstop.results import Status
from asyncstop.sources import Chunk, TraceRequest

_PIECES = 64
"""A trace whose progress matters is played in this many chunks, so a drop is at most one late."""

_HOW_TO_RECORD = "record whole traces with `asyncstop run --record --strategy majority`"


class Tape:
    """A recorded trace, ready to be played any number of times."""

    def __init__(self, trace: RecordedTrace, gold: Any) -> None:
        self.trace = trace
        self.key: Hashable = freeze(trace.answer) if trace.group is None else trace.group
        golds = gold if isinstance(gold, list) else [gold]
        self.correct = trace.correct
        if self.correct is None and gold is not None:
            self.correct = str(trace.answer) in map(str, golds)
        self.confidences = lru_cache(self._confidences)

    def _confidences(self, k: int) -> list[float]:
        trace = self.trace
        if trace.confidences is not None and trace.k == k:
            return unpack(trace.confidences)
        if trace.top_logprobs is None and trace.tokens:
            raise LogprobsError(
                f"this policy needs confidences from the top {k} logprobs, which the pool lacks: "
                f"{_HOW_TO_RECORD}"
            )
        found = (token_confidence(row, k) for row in trace.top_logprobs or ())
        return [confidence for confidence in found if confidence is not None]


@dataclass(frozen=True, slots=True)
class Played:
    """How one run went. `winner` is None if it gave no answer."""

    winner: Tape | None
    tokens: float
    seconds: float


async def play(tapes: Sequence[Tape], arguments: Mapping[str, Any]) -> Played:
    """Run a `Controller` with `arguments`, whose trace `i` is ``tapes[i]``."""
    generated = 0.0

    async def source(request: TraceRequest) -> AsyncIterator[Chunk]:
        nonlocal generated
        tape, start = tapes[request.index], anyio.current_time()
        trace, size = tape.trace, tape.trace.tokens
        confidences = tape.confidences(request.top_logprobs) if request.top_logprobs else None
        watched = confidences is not None or "token_budget" in arguments
        step = max(1, size // _PIECES if watched else size)
        try:
            for sent in range(0, size, step):
                upto = min(size, sent + step)
                await anyio.sleep_until(start + upto)
                # Servers lose the odd logprob, so spread those that there are over the tokens.
                scored = (
                    confidences
                    and confidences[
                        sent * len(confidences) // size : upto * len(confidences) // size
                    ]
                )
                yield Chunk(tokens=upto - sent, confidences=scored)
            if trace.status in (Status.DROPPED, Status.CANCELLED):
                await anyio.sleep(1)
                raise SetupError(
                    f"this policy reads past the end of a trace that was {trace.status} after "
                    f"{size} tokens: {_HOW_TO_RECORD}"
                )
            if trace.status is Status.FAILED:
                raise TraceError("this trace failed when it was recorded")
            yield Chunk(
                str(request.index),
                tokens=0,
                logprobs=[math.log(trace.probability)] if trace.probability else trace.logprobs,
                prompt_tokens=trace.prompt_tokens or None,
                finish_reason="length" if trace.status is Status.TRUNCATED else trace.finish,
            )
        finally:
            # A cancelled trace has cost all that it generated, delivered or not.
            generated += min(size, anyio.current_time() - start)

    def extract(text: str) -> Any:
        tape = tapes[int(text)]
        return tape.trace.answer if tape.trace.group is None else tape.key

    start = anyio.current_time()
    try:
        result = await Controller(source, extract=extract, seed=0, **arguments).run()
        winner = tapes[result.winner.index] if result.winner and not result.abstained else None
    except AllTracesFailed:
        winner = None
    return Played(winner, generated, anyio.current_time() - start)
