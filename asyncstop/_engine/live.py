"""The mutable record of a trace while it runs."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

from asyncstop._engine.gauge import Gauge
from asyncstop.results import Status, Trace
from asyncstop.sources import Chunk, Source, TraceRequest


@dataclass(slots=True, eq=False)
class LiveTrace:
    """A trace in progress. The ledger fills in what was received, and its policy the rest.

    Attributes:
        status: Running until the policy, or the end of the run, ends it.
        outcome: How its stream ended by itself. A policy may still be judging it.
        closed: Whether the stream has been closed, and so holds no slot.
    """

    index: int
    source: Source
    request: TraceRequest
    role: str
    model: str | None
    on_chunk: Callable[["LiveTrace", Chunk], None] | None
    on_closed: Callable[["LiveTrace"], None]
    status: Status = Status.RUNNING
    outcome: Status | None = None
    closed: bool = False
    # UTF-8 in a bytearray grows in linear time, at a byte a character and not an object a token.
    text_bytes: bytearray = field(default_factory=bytearray)
    reasoning_bytes: bytearray = field(default_factory=bytearray)
    tokens: int = 0
    prompt_tokens: int | None = None
    finish_reason: str | None = None
    payload: Any = None
    cached: bool = False
    error: Exception | None = None
    answer: Any = None
    key: Hashable = None
    voted: bool = False
    gauge: Gauge | None = None

    @property
    def text(self) -> str:
        """The reply so far."""
        return self.text_bytes.decode(errors="surrogatepass")

    def freeze(self, prompt_tokens: int) -> Trace:
        """The public record of this trace as it stands."""
        gauge = self.gauge
        return Trace(
            index=self.index,
            status=self.outcome if self.status is Status.RUNNING and self.outcome else self.status,
            answer=self.answer,
            tokens=self.tokens,
            text=self.text,
            reasoning=self.reasoning_bytes.decode(errors="surrogatepass"),
            prompt_tokens=prompt_tokens,
            prompt_estimated=self.prompt_tokens is None,
            voted=self.voted,
            key=self.key,
            scores=gauge and gauge.scores(ended=self.closed or self.status is not Status.RUNNING),
            confidences=gauge and gauge.record,
            cut_at=gauge and gauge.cut_at,
            seed=self.request.seed,
            model=self.model,
            role=self.role,
            cached=self.cached,
            finish_reason=self.finish_reason,
            error=self.error,
            payload=self.payload,
        )
