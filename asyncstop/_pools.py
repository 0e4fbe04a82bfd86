"""The stored form of a trace, and the pool format: a line of JSON for each question's traces.

Recorded runs, recorded traffic, imported logs and finished results all become `RecordedTrace`,
and `RecordedTrace.chunks` turns one back into a stream.
"""

import json
import math
import struct
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any, Literal, Self, TypeVar

import msgspec

from asyncstop.records import as_data
from asyncstop.results import Status, Trace
from asyncstop.rules.confidence import confidences_of
from asyncstop.sources import Chunk, Finish, estimate_tokens

_STEPS = 512
"""Packed confidences are little-endian 16-bit multiples of 1/512, so they range up to 128."""

_T = TypeVar("_T")


class RecordedTrace(msgspec.Struct, frozen=True, omit_defaults=True):
    """One stored trace. A finished one needs an `answer` or a `text`.

    Attributes:
        answer: The extracted answer, or None if there was none.
        tokens: The number of tokens generated. By default, an estimate.
        status: How it ended. A dropped or cancelled trace lacks its later part.
        group: A number shared by those of a question's traces that give the same answer. By default
            the extractor decides.
        correct: Whether its answer is right. By default it is scored against the gold answer.
        confidences: Each token's confidence, as a list or packed (base64 in JSON).
        k: How many logprobs made each of `confidences`.
        probability: The geometric mean of its tokens' probabilities.
        top_logprobs: A row for each token, from which confidences can be computed for any `k`.
        logprobs: Each sampled token's logprob, in place of `probability`.
        finish: The server's finish reason.
        estimated: Whether `tokens` is an estimate.
        pieces: The text of each token. Without them, the text is spread evenly over the tokens.
    """

    answer: Any = msgspec.UNSET
    tokens: int | None = None
    status: Status = Status.FINISHED
    group: int | None = None
    correct: bool | None = None
    prompt_tokens: int = 0
    confidences: bytes | Sequence[float] | None = None
    k: int = 20
    probability: float | None = None
    top_logprobs: Sequence[Sequence[float | None]] | None = None
    logprobs: Sequence[float | None] | None = None
    finish: str | None = None
    text: str | None = None
    estimated: bool = False
    reasoning: str = ""
    pieces: Sequence[str] | None = None
    model: str | None = None

    def __post_init__(self) -> None:
        if self.answer is msgspec.UNSET and self.text is None and self.status is Status.FINISHED:
            raise ValueError("a trace needs a text or an answer")
        if min(self.tokens or 0, self.prompt_tokens) < 0:
            raise ValueError("a count of tokens cannot be negative")

    @classmethod
    def of(cls, trace: Trace, k: int = 20) -> Self:
        """The stored form of `trace`, whose confidences came from the top `k` logprobs."""
        return cls(
            answer=None if trace.key is None else trace.answer,
            tokens=trace.tokens,
            status=trace.status,
            prompt_tokens=trace.prompt_tokens,
            confidences=trace.confidences,
            k=k,
            probability=trace.scores.probability if trace.scores else None,
            logprobs=trace.logprobs,
            finish=trace.finish_reason,
            text=trace.text,
            estimated=trace.tokens_estimated,
            reasoning=trace.reasoning,
            model=trace.model,
        )

    @property
    def length(self) -> int:
        """`tokens`, or else an estimate."""
        if self.tokens is not None:
            return self.tokens
        if per_token := self.top_logprobs or self.logprobs or self.pieces:
            return len(per_token)
        return estimate_tokens(len(self.text or "") + len(self.reasoning)) or 1

    @property
    def outcome(self) -> Status:
        """`status`, corrected by the finish reason."""
        if self.status is not Status.FINISHED or (finish := Finish.of(self.finish)).is_complete:
            return self.status
        return Status.FAILED if finish.is_failure else Status.TRUNCATED

    @property
    def is_partial(self) -> bool:
        """Whether the run that recorded it dropped or cancelled it."""
        return self.status in (Status.DROPPED, Status.CANCELLED)

    def confidences_for(self, k: int) -> Sequence[float] | None:
        """Each token's confidence from its top `k` logprobs; None if that was not recorded."""
        if self.confidences is not None and self.k == k:
            is_packed = isinstance(self.confidences, bytes)
            return unpack(self.confidences) if is_packed else self.confidences  # type: ignore[arg-type]
        return None if self.top_logprobs is None else confidences_of(self.top_logprobs, k)

    def chunks(self, most: int = 1, confidences: Sequence[float] | None = None) -> Iterator[Chunk]:
        """The trace as a stream of up to `most` chunks of about equal length.

        Args:
            confidences: From `confidences_for`. Without them, the chunks have no logprobs.
        """
        size, thought = self.length, len(self.reasoning)
        written = self.reasoning + (self.text or "")
        count = max(min(most, size), 1)
        offsets = None
        if self.pieces and count > 1 and "".join(self.pieces) == written:
            offsets = [0, *accumulate(map(len, self.pieces))]
        rows, logprobs = (self.top_logprobs, self.logprobs) if confidences else (None, None)
        for start, end in pairwise(size * n // count for n in range(count + 1)):
            first, last = _span(len(offsets) - 1 if offsets else len(written), start, end, size)
            if offsets:
                first, last = offsets[first], offsets[last]
            own = _part(logprobs, start, end, size)
            ending: dict[str, Any] = {}
            if end == size and not self.is_partial:
                finish = self.finish
                if self.status is Status.TRUNCATED and Finish.of(finish) is not Finish.LENGTH:
                    finish = Finish.LENGTH
                ending = {"finish_reason": finish, "prompt_tokens": self.prompt_tokens or None}
                own = own or (
                    None if logprobs or not self.probability else [math.log(self.probability)]
                )
            yield Chunk(
                written[max(first, thought) : last],
                _part(rows, start, end, size),
                end - start,
                written[first : min(last, thought)],
                own,
                _part(confidences, start, end, size),
                **ending,
            )


def _span(items: int, start: int, end: int, size: int) -> tuple[int, int]:
    """The range of `items`, spread evenly over `size` tokens, for tokens `start` to `end`."""
    return (items * start // size, items * end // size) if size else (0, items)


def _part(items: Sequence[_T] | None, start: int, end: int, size: int) -> Sequence[_T] | None:
    # Servers occasionally omit a logprob, so there may be fewer items than tokens.
    return None if items is None else items[slice(*_span(len(items), start, end, size))]


class PoolQuestion(msgspec.Struct, frozen=True, kw_only=True):
    """One line of a pool. If it has `options`, its answers and its gold are their letters."""

    version: Literal[1] = 1
    id: str | int
    question: str | None = None
    options: Sequence[str] | msgspec.UnsetType = msgspec.UNSET
    gold: Any = None
    traces: list[RecordedTrace]


def pool_line(
    id: str,
    question: str | None,
    gold: Any,
    traces: Sequence[Trace],
    correct: Sequence[bool | None] | None = None,
    *,
    k: int = 20,
    texts: bool = True,
) -> bytes:
    """One question's line of a pool, with its newline.

    Args:
        correct: Whether each trace is right, if that is known.
        k: How many logprobs made the traces' confidences.
        texts: Whether to keep the replies and their reasoning.
    """
    stored, verdicts = [], correct or [None] * len(traces)
    for trace, group, right in zip(traces, group_numbers(traces), verdicts, strict=True):
        recorded = RecordedTrace.of(trace, k)
        stored.append(
            msgspec.structs.replace(
                recorded,
                answer=as_data(recorded.answer),
                group=group,
                correct=right,
                confidences=None if trace.confidences is None else pack(trace.confidences),
                logprobs=[round(each, 4) for each in trace.logprobs or ()] or None,
                text=trace.text if texts else None,
                reasoning=trace.reasoning if texts else "",
            )
        )
    line = PoolQuestion(id=id, question=question, gold=gold, traces=stored)
    return json_line(msgspec.to_builtins(line))


def group_numbers(traces: Sequence[Trace]) -> list[int | None]:
    """For each trace, a number that it shares with those of the same answer; None for no answer."""
    numbers = {key: n for n, key in enumerate(dict.fromkeys(trace.key for trace in traces))}
    return [None if trace.key is None else numbers[trace.key] for trace in traces]


def json_line(data: Any) -> bytes:
    """`data` as one line of JSON in UTF-8, with its newline."""
    text = json.dumps(data, ensure_ascii=False, separators=(",", ":"))
    # JSON allows these as they are, but Python's `splitlines` and some editors break lines at them.
    for mark in "\x85\u2028\u2029":
        text = text.replace(mark, f"\\u{ord(mark):04x}")
    # A model can send half of a surrogate pair, which UTF-8 cannot hold.
    return text.encode(errors="replace") + b"\n"


def pack(confidences: Sequence[float]) -> bytes:
    """Confidences at two bytes a token."""
    steps = (min(max(round(each * _STEPS), 0), 2**16 - 1) for each in confidences)
    return struct.pack(f"<{len(confidences)}H", *steps)


def unpack(packed: bytes) -> list[float]:
    """The inverse of `pack`, to within 1/1024."""
    return [steps / _STEPS for steps in struct.unpack_from(f"<{len(packed) // 2}H", packed)]
