"""The mutable records of a running trace and of its call."""

from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

from asyncstop._engine.loops import LOOP_LENGTH, LoopFinder
from asyncstop.errors import TraceError
from asyncstop.results import LOOP, Status, Trace
from asyncstop.rules.confidence import ConfidenceMeter
from asyncstop.sources import Chunk, Finish, Source, SourceInfo, TraceRequest

ANSWERED = "answered"
"""The finish reason of a trace that was closed because no more text could change its answer."""

MAX_TRACE_BYTES = 16 * 2**20
"""The most text and reasoning in one trace: some four million tokens."""

MAX_TRACE_TOKENS = 4 * 2**20
"""The most tokens in one trace, which also stops a stream of tokens with no text."""


@dataclass(slots=True, eq=False)
class Call:
    """One request to a source, and its stream. It carries `TraceRequest.n` traces.

    Attributes:
        traces: Indexed by `Chunk.choice`. Once the stream is closed, only those that got output.
        prompt_tokens: The server's count, once it has given one.
        drain: Awaited after each chunk, before the next is read. A coordinator sets it so that a
            slow reader of the output slows the stream, instead of filling a buffer.
    """

    source: Source
    request: TraceRequest
    traces: list["LiveTrace"]
    closed: bool = False
    prompt_tokens: int | None = None
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    long_write_tokens: int = 0
    drain: Callable[[], Awaitable[None]] | None = None


@dataclass(slots=True, eq=False)
class LiveTrace:
    """A trace in progress. The ledger fills in what was received, and the coordinator the rest.

    Attributes:
        watch: Makes a function that is fed the text and returns True once the answer is complete.
            The trace then gets the finish reason `ANSWERED`.
        call: The call that carries it; None until it is sent, or if that call gave it no output.
        status: Running until the coordinator, or the end of the run, ends it.
        received: Our own count of its output tokens, regardless of the server's.
        is_counted: Whether `tokens` is the server's count of all the output received.
        earlier_tokens: The part of `tokens` that came from earlier calls which broke.
        outcome: How its stream ended by itself. The coordinator may not have set `status` yet.
    """

    index: int
    source: Source
    info: SourceInfo
    seed: int
    role: str
    on_closed: Callable[["LiveTrace"], None]
    on_chunk: Callable[["LiveTrace", Chunk], None] | None = None
    watch: Callable[[], Callable[[str], bool] | None] | None = None
    call: Call | None = None
    status: Status = Status.RUNNING
    outcome: Status | None = None
    answered: bool = False
    # A UTF-8 bytearray grows in linear time, and needs no object for each token.
    text_bytes: bytearray = field(default_factory=bytearray)
    reasoning_bytes: bytearray = field(default_factory=bytearray)
    tokens: int = 0
    tokens_estimated: bool = False
    received: int = 0
    is_counted: bool = False
    earlier_tokens: int = 0
    finish_reason: str | None = None
    payload: Any = None
    cached: bool = False
    error: Exception | None = None
    answer: Any = None
    key: Hashable = None
    voted: bool = False
    meter: ConfidenceMeter | None = None
    _watcher: Callable[[str], bool] | None = None
    _check_at: int = LOOP_LENGTH
    _loop_finders: dict[int, tuple[LoopFinder, int]] = field(default_factory=dict)

    @property
    def text(self) -> str:
        """The reply so far."""
        return self.text_bytes.decode(errors="surrogatepass")

    @property
    def is_complete(self) -> bool:
        """Whether the model finished the reply or reached the token limit."""
        return self.outcome is Status.FINISHED or self.outcome is Status.TRUNCATED

    def take(self, chunk: Chunk) -> int:
        """Add a chunk, and give the number of tokens that it adds.

        If the trace then exceeds the size limit, `error` is set.
        """
        if not self.answered:
            self.answered, self._watcher = True, self.watch and self.watch()
        self.received += (tokens := chunk.count())
        if chunk.output_tokens is not None:
            tokens = self.earlier_tokens + chunk.output_tokens - self.tokens
            self.tokens_estimated, self.is_counted = False, True
        elif tokens:
            self.is_counted = False
            self.tokens_estimated |= not (chunk.top_logprobs or chunk.confidences)
        self.tokens += tokens
        if chunk.text:
            self.text_bytes += chunk.text.encode(errors="surrogatepass")
            if self._watcher and not self.finish_reason and self._watcher(chunk.text):
                self.finish_reason = ANSWERED
        if chunk.reasoning:
            self.reasoning_bytes += chunk.reasoning.encode(errors="surrogatepass")
        if chunk.finish_reason and not self.finish_reason:
            self.finish_reason = chunk.finish_reason.lower()
        if chunk.payload is not None:
            self.payload = chunk.payload
        if chunk.cached:
            self.cached = True
        size = len(self.text_bytes) + len(self.reasoning_bytes)
        if size >= self._check_at or self.tokens > MAX_TRACE_TOKENS:
            self._check(size)
        return tokens

    def _check(self, size: int) -> None:
        """Check for a loop and apply the size limit. This runs once in hundreds of chunks."""
        self._check_at = MAX_TRACE_BYTES + 1
        ends_loops = self.call and self.call.request.ends_loops
        if size > MAX_TRACE_BYTES or self.tokens > MAX_TRACE_TOKENS:
            limits = f"{MAX_TRACE_BYTES:,} bytes or {MAX_TRACE_TOKENS:,} tokens"
            self.error = TraceError(f"the trace passed the limit of {limits}")
        elif ends_loops and self.finish_reason not in (LOOP, ANSWERED):
            for part, written in enumerate((self.reasoning_bytes, self.text_bytes)):
                finder, seen = self._loop_finders.get(part) or (LoopFinder(), 0)
                if finder.feed(written[seen:].decode(errors="surrogatepass")):
                    self.finish_reason = LOOP
                self._loop_finders[part] = finder, len(written)
                # A character takes at least a byte, so the next check is never late.
                self._check_at = min(self._check_at, size + finder.due)

    def start_over(self) -> None:
        """Discard a broken reply but keep its cost. Do nothing if its confidence was measured."""
        if self.meter is None:
            self.answered, self.payload, self.earlier_tokens = False, None, self.tokens
            self.text_bytes, self.reasoning_bytes = bytearray(), bytearray()
            self._check_at, self._loop_finders = LOOP_LENGTH, {}

    def close(self, error: Exception | None) -> None:
        """Set the `outcome`, now that the stream has ended or `error` has broken it."""
        finish = Finish.of(self.finish_reason)
        if error is None and finish.is_failure:
            error = TraceError(f"the server ended the reply early: {self.finish_reason}")
        self.error = error
        complete = Status.TRUNCATED if finish is Finish.LENGTH else Status.FINISHED
        self.outcome = complete if error is None else Status.FAILED

    def freeze(self, prompt: int) -> Trace:
        """The current public record of this trace, charged for `prompt` tokens."""
        call, meter = self.call, self.meter
        status = self.outcome if self.status is Status.RUNNING and self.outcome else self.status
        read = written = long = 0
        if call and prompt:
            read, written = call.cache_read_tokens, call.cache_write_tokens
            long = call.long_write_tokens
        cost = None
        if prices := self.info.profile and self.info.profile.prices:
            cost = 0.0 if self.cached else prices.cost(prompt, self.tokens, read, written, long)
        return Trace(
            index=self.index,
            status=status,
            answer=self.answer,
            tokens=self.tokens,
            text=self.text,
            reasoning=self.reasoning_bytes.decode(errors="surrogatepass"),
            prompt_tokens=prompt,
            prompt_estimated=call is None or call.prompt_tokens is None,
            voted=self.voted,
            key=self.key,
            scores=meter and meter.scores(complete=self.is_complete),
            confidences=meter and meter.record,
            logprobs=meter and meter.logprobs,
            cut_at=meter and meter.cut_at,
            seed=self.seed,
            model=self.info.model,
            role=self.role,
            cached=self.cached,
            finish_reason=self.finish_reason,
            error=self.error,
            payload=self.payload,
            tokens_estimated=self.tokens_estimated,
            cache_read_tokens=read,
            cache_write_tokens=written,
            cost=cost,
        )
