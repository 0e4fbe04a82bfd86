"""The calls of one CoSQ run: their prompts, and the reading of a list, a probe or a check."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from asyncstop._engine.ledger import Ledger
from asyncstop._engine.live import LiveTrace
from asyncstop.cosq import prompts
from asyncstop.cosq._replies import Reader
from asyncstop.errors import SetupError
from asyncstop.results import Status
from asyncstop.sources import Chunk, Model, Source, TraceRequest, default_temperature, trace_seed


@dataclass(kw_only=True)
class Calls:
    """Asks `model` about one question. Most fields are the arguments of `CoSQ`.

    Attributes:
        templates: The user's own prompts, by stage.
        streaming: How many streams `read` has open.
    """

    model: Model
    question: str
    options: Sequence[str]
    preamble: Sequence[Mapping[str, Any]]
    sampling: Mapping[str, Any]
    templates: Mapping[str, str]
    plain_replies: bool
    concurrency: int | None
    seed: int
    streaming: int = 0
    _sent: int = 0

    def source(self, stage: str, *parts: str, voted: bool = False, **fields: str) -> Source:
        """One call: the user's template with `fields`, or else the question and `parts`."""
        if stage in self.templates:
            prompt = prompts.fill(self.templates[stage], self.question, self.options, fields)
        else:
            prompt = prompts.compose(self.question, self.options, *parts)
        settings = {"temperature": default_temperature(voted=voted), **self.sampling}
        return self.model([*self.preamble, {"role": "user", "content": prompt}], **settings)

    def read(
        self,
        ledger: Ledger,
        stage: str,
        source: Source,
        reader: Reader,
        *,
        close_early: bool,
        on_read: Callable[[Status], None],
        on_chunk: Callable[[], None] = lambda: None,
        on_closed: Callable[[], None] = lambda: None,
    ) -> LiveTrace | None:
        """Stream a reply into `reader`. Returns None if the token budget has no room for it.

        Args:
            close_early: Whether to close the stream as soon as `reader` is complete.
            on_read: Called once, unless the trace is cancelled, with how the reply ended. It
                counts as finished if `reader` is complete.
            on_chunk: Called after each chunk that does not end the reply.
            on_closed: Called last, when the stream has closed.
        """

        def take(trace: LiveTrace, chunk: Chunk) -> None:
            if chunk.reasoning or self.plain_replies:  # Either way, the text holds no reasoning.
                reader.begin_reply()
            reader.feed(chunk.text)
            if close_early and reader.complete and not trace.finish_reason:
                ledger.end(trace, Status.CANCELLED)
                on_read(Status.FINISHED)
            else:
                on_chunk()

        def close(trace: LiveTrace) -> None:
            self.streaming -= 1
            ledger.end(trace, trace.outcome or Status.CANCELLED)
            if isinstance(trace.error, SetupError):
                raise trace.error
            if trace.status is Status.FINISHED:
                reader.finish()
            if trace.status is not Status.CANCELLED:
                on_read(Status.FINISHED if reader.complete else trace.status)
            on_closed()

        # These seeds differ from those of the answers, whose indexes count up from 0.
        request = TraceRequest(self._sent, trace_seed(self.seed, -1 - self._sent))
        trace = ledger.launch(source, request, on_chunk=take, on_closed=close, role=stage)
        if trace:
            self._sent += 1
            self.streaming += 1
        return trace
