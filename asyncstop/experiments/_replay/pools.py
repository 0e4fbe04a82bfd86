"""The pool format: recorded traces, one question a line of JSON."""

import struct
from collections.abc import Sequence
from typing import Any, Literal

import msgspec

from asyncstop.records import as_data
from asyncstop.results import Result, Status, Trace

_STEPS = 512
"""Confidences are stored as little-endian 16-bit counts of 1/512, so up to 128."""


class RecordedTrace(msgspec.Struct, frozen=True, omit_defaults=True):
    """One trace of a pool. It needs an `answer` or a `text`.

    Attributes:
        answer: What was read from it, or None if nothing could be.
        tokens: Its length, or as much of it as was made. By default, an estimate from its text.
        status: How it ended. A dropped or cancelled trace lacks its later part.
        group: Shared by the question's traces that count as one answer. By default the extractor
            decides.
        correct: Whether its answer is right. By default it is scored against the gold answer.
        confidences: Each token's confidence, packed; base64 in JSON.
        k: How many logprobs made each of `confidences`, if not 20.
        probability: The geometric mean of its tokens' probabilities.
        top_logprobs: A row for each token, in place of `confidences`.
        logprobs: Each sampled token's logprob, in place of `probability`.
        finish: The server's finish reason; ``"length"`` means truncated.
        estimated: Whether `tokens` is a guess.
    """

    answer: Any = msgspec.UNSET
    tokens: int | None = None
    status: Status = Status.FINISHED
    group: int | None = None
    correct: bool | None = None
    prompt_tokens: int = 0
    confidences: bytes | None = None
    k: int = 20
    probability: float | None = None
    top_logprobs: list[list[float | None]] | None = None
    logprobs: list[float | None] | None = None
    finish: str | None = None
    text: str | None = None
    estimated: bool = False

    def __post_init__(self) -> None:
        if self.answer is msgspec.UNSET and self.text is None and self.status is Status.FINISHED:
            raise ValueError("a trace needs a text or an answer")
        if min(self.tokens or 0, self.prompt_tokens) < 0:
            raise ValueError("a count of tokens cannot be negative")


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
    question: str,
    gold: Any,
    result: Result,
    correct: Sequence[bool | None],
    *,
    k: int = 20,
) -> bytes:
    """The line, with its newline, that records `result`. `correct` has an entry for each trace."""
    groups = {key: n for n, key in enumerate(dict.fromkeys(t.key for t in result.traces))}

    def record(trace: Trace, right: bool | None) -> RecordedTrace:
        return RecordedTrace(
            answer=None if trace.key is None else as_data(trace.answer),
            tokens=trace.tokens,
            status=trace.status,
            group=None if trace.key is None else groups[trace.key],
            correct=right,
            prompt_tokens=trace.prompt_tokens,
            confidences=None if trace.confidences is None else pack(trace.confidences),
            k=k,
            probability=trace.scores.probability if trace.scores else None,
            estimated=trace.tokens_estimated,
        )

    pairs = zip(result.traces, correct, strict=True)
    traces = [record(trace, right) for trace, right in pairs if trace.role != "judge"]
    line = PoolQuestion(id=id, question=question, gold=gold, traces=traces)
    return msgspec.json.encode(line) + b"\n"


def pack(confidences: Sequence[float]) -> bytes:
    """Confidences at two bytes a token."""
    steps = (min(max(round(each * _STEPS), 0), 2**16 - 1) for each in confidences)
    return struct.pack(f"<{len(confidences)}H", *steps)


def unpack(packed: bytes) -> list[float]:
    """The inverse of `pack`, to within 1/1024."""
    return [steps / _STEPS for steps in struct.unpack_from(f"<{len(packed) // 2}H", packed)]
