"""Probing a server's capabilities with a few short requests."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import anyio

from asyncstop._async import close
from asyncstop.backends._transport.http import OpenAICompatible
from asyncstop.backends._transport.server import RUNNING, metric
from asyncstop.errors import AsyncstopError, LogprobsError
from asyncstop.sources import Chunk, TraceRequest

_STORY = "Make up a long and surprising story about any animal you like."
_STREAMS = 8
_TOKENS = 24
_GENERATED = "vllm:generation_tokens_total|sglang:generation_tokens_total|llamacpp:n_decode_total"


@dataclass(frozen=True, slots=True)
class ProbeReport:
    """What a probe found out about a server. None means that it could not tell.

    Attributes:
        streams: Whether tokens came as they were made, and not all at once.
        k: How many usable top logprobs a token has, up to 20; 0 if there are none.
        scores_reasoning: Whether reasoning tokens have logprobs; None if there was no reasoning.
        samples: How many requests were sent at once.
        distinct: How many different texts those requests gave.
        parallel: The most requests that were generating at the same moment.
        close_stops: Whether the server's metrics show it stopping when a stream is closed.
        notes: The server's reasons for anything that it refused.
    """

    streams: bool | None
    k: int
    scores_reasoning: bool | None
    samples: int
    distinct: int
    parallel: int | None
    close_stops: bool | None
    notes: tuple[str, ...] = ()


@dataclass(slots=True)
class _Sample:
    chunks: list[Chunk] = field(default_factory=list)
    times: list[float] = field(default_factory=list)
    sent: float = field(default_factory=time.monotonic)


async def probe(llm: OpenAICompatible, **settings: Any) -> ProbeReport:
    """Probe a server with about ten requests, each closed after some 24 tokens.

    Args:
        llm: The server.
        **settings: As for `llm.chat`.

    Raises:
        AsyncstopError: Even a plain request fails.
    """
    notes: list[str] = []
    async with llm:
        # The limit bounds the cost on a server that keeps going after a close.
        settings = {"max_tokens": 2 * _TOKENS} | settings
        await _sample(llm, settings, 0, tokens=1)
        k, scores_reasoning = await _logprobs(llm, settings, notes)
        outcomes = await asyncio.gather(
            *(_sample(llm, settings, seed) for seed in range(_STREAMS)), return_exceptions=True
        )
        samples = [each for each in outcomes if isinstance(each, _Sample)]
        if failures := [each for each in outcomes if isinstance(each, BaseException)]:
            if not samples:
                raise failures[0]
            notes.append(f"{len(failures)} of {_STREAMS} requests at once failed. {failures[0]}")
        close_stops = await _close_stops(llm, settings)
    texts = ["".join(c.reasoning + c.text for c in sample.chunks) for sample in samples]
    shortest = min(map(len, texts))
    spans = [(each.times[0], each.times[-1]) for each in samples if len(each.times) > 1]
    # A reply that is very short or very quick comes in one read, streamed or not.
    was_slow = shortest > 16 and all(each.times[0] - each.sent > 0.05 for each in samples)
    return ProbeReport(
        streams=bool(spans) if spans or was_slow else None,
        k=k,
        scores_reasoning=scores_reasoning,
        samples=len(samples),
        distinct=len({text[:shortest] for text in texts}),
        parallel=_most_at_once(spans),
        close_stops=close_stops,
        notes=tuple(notes),
    )


async def _sample(
    llm: OpenAICompatible, settings: dict[str, Any], seed: int, *, k: int = 0, tokens: int = _TOKENS
) -> _Sample:
    stream = llm.chat(_STORY, **settings)(TraceRequest(seed, seed + 1, k))
    sample, seen = _Sample(), 0
    try:
        async for chunk in stream:
            if isinstance(chunk, Chunk) and chunk.count():
                sample.chunks.append(chunk)
                sample.times.append(time.monotonic())
                if (seen := seen + chunk.count()) >= tokens:
                    break
    finally:
        await close(stream)
    return sample


async def _logprobs(
    llm: OpenAICompatible, settings: dict[str, Any], notes: list[str]
) -> tuple[int, bool | None]:
    for k in (20, 10, 5, 2):
        try:
            chunks = (await _sample(llm, settings, 0, k=k, tokens=8)).chunks
        except AsyncstopError as error:
            notes[:] = notes or [str(error).partition(" A rule asked")[0]]
            if isinstance(error, LogprobsError):
                continue
            break
        rows = [row for chunk in chunks for row in chunk.top_logprobs or ()]
        sizes = sorted(_usable(row) for row in rows)
        usable = min(k, sizes[len(sizes) // 2]) if sizes else 0
        if rows and usable < 2:
            notes.append("The logprobs are placeholders: zeros, floors or a single entry.")
        scored = [bool(chunk.top_logprobs) for chunk in chunks if chunk.reasoning]
        return (usable if usable > 1 else 0), (any(scored) if scored else None)
    return 0, None


def _usable(row: Sequence[float | None]) -> int:
    values = [value for value in row if value is not None and -9999 < value <= 0]
    return len(values) if any(values) else 0


def _most_at_once(spans: list[tuple[float, float]]) -> int | None:
    middles = [(first + last) / 2 for first, last in spans]
    return max((sum(a <= at <= b for a, b in spans) for at in middles), default=None)


async def _close_stops(llm: OpenAICompatible, settings: dict[str, Any]) -> bool | None:
    """Close a long reply early, and see whether the server's own counters stop."""
    if not await _becomes_idle(llm):
        return None  # No metrics, or other traffic that would hide ours.
    before = await _counters(llm)
    # With `ignore_eos`, which these servers all take, only our close can end the reply early.
    endless = settings | {"max_tokens": 400, "ignore_eos": True}
    try:
        await _sample(llm, endless, 0, tokens=4)
    except AsyncstopError:
        return None
    is_idle, after = await _becomes_idle(llm), await _counters(llm)
    return is_idle and after[1] - before[1] < 300 if before and after else None


async def _becomes_idle(llm: OpenAICompatible) -> bool:
    last = None
    for _ in range(12):
        if (counters := await _counters(llm)) is None:
            return False
        if counters == last and not counters[0]:
            return True
        last = counters
        await anyio.sleep(0.2)
    return False


async def _counters(llm: OpenAICompatible) -> tuple[float, float] | None:
    """The requests now running and the tokens generated so far, from the server's metrics."""
    page = await llm._get("/metrics")
    running = metric(page, RUNNING)
    return None if running is None else (running, metric(page, _GENERATED) or 0)
