"""Pools: recorded traces, one question a line of JSON, optionally gzipped.

A line needs only ``{"id", "gold", "traces": [{"answer", "tokens"}]}``.
"""

import gzip
import os
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import msgspec
import numpy as np

from asyncstop.records import as_data
from asyncstop.results import Result, Status, Trace

_STEPS = 512
"""Confidences are stored as little-endian 16-bit counts of 1/512, so up to 128."""


class RecordedTrace(msgspec.Struct, frozen=True, omit_defaults=True):
    """One trace of a pool.

    Attributes:
        answer: What was read from it, or None.
        tokens: Its length, or as much of it as was made.
        status: How it ended. A dropped or cancelled trace lacks its later part.
        group: Shared by the question's traces that count as one answer. By default, equal answers.
        correct: Whether its answer is right. By default, whether it equals the gold answer.
        confidences: Each token's confidence, packed; base64 in JSON.
        k: How many logprobs made each of `confidences`, if not 20.
        probability: The geometric mean of its tokens' probabilities.
        top_logprobs: A row for each token, in place of `confidences`.
        logprobs: Each sampled token's logprob, in place of `probability`.
        finish: The server's finish reason; ``"length"`` means truncated.
    """

    answer: Any
    tokens: int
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


class PoolQuestion(msgspec.Struct, frozen=True, kw_only=True):
    """One line of a pool."""

    version: Literal[1] = 1
    id: str | int
    question: str | None = None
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
        )

    traces = [record(*pair) for pair in zip(result.traces, correct, strict=True)]
    line = PoolQuestion(id=id, question=question, gold=gold, traces=traces)
    return msgspec.json.encode(line) + b"\n"


def read_pool(path: str | os.PathLike[str]) -> Iterator[PoolQuestion]:
    """The questions of a pool, one at a time.

    Raises:
        ValueError: A line is not a pool's; the message names it.
    """
    number = 0
    opener = gzip.open if os.fspath(path).lower().endswith(".gz") else open
    try:
        with opener(path, "rt", encoding="utf-8-sig") as lines:
            for number, line in enumerate(lines, 1):  # noqa: B007 (named in the error)
                if line.strip():
                    yield msgspec.json.decode(line, type=PoolQuestion)
    except (msgspec.DecodeError, UnicodeError, EOFError, zlib.error, RecursionError) as error:
        raise ValueError(f"{path}, line {max(number, 1)}, is not a pool's: {error}") from None


def pack(confidences: Sequence[float]) -> bytes:
    """Confidences at two bytes a token."""
    return np.rint(np.multiply(confidences, _STEPS)).clip(0, 2**16 - 1).astype("<u2").tobytes()


def unpack(packed: bytes) -> list[float]:
    """The inverse of `pack`, to within 1/1024."""
    return (np.frombuffer(packed, "<u2") / _STEPS).tolist()  # type: ignore[no-any-return]
