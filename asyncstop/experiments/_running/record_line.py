"""From a question's result to its line of ``records.jsonl``."""

import json
from collections.abc import Mapping, Sequence
from itertools import pairwise
from statistics import fmean
from typing import Any

from asyncstop.experiments._data.questions import Question
from asyncstop.experiments._running.store import VERSION
from asyncstop.records import as_data
from asyncstop.results import Result

_CURVE_POINTS = 32


def record_line(
    question: Question, result: Result, spans: Mapping[int, Sequence[float]], **fields: Any
) -> bytes:
    """A `Record`, and whatever else `result` has, as a line of JSON.

    Args:
        spans: When each trace started and ended, by index.
        **fields: Those of `Record` that neither the question nor the result gives.
    """
    data = as_data(result)
    traces = data.pop("traces")
    for stored, trace in zip(traces, result.traces, strict=True):
        start, end = (*spans.get(trace.index, ()), fields["seconds"], fields["seconds"])[:2]
        stored |= {"start": round(start, 4), "end": round(end, 4)}
        if trace.scores and trace.confidences:
            stored["curve"] = _curve(trace.confidences)
    for name in ("tokens", "prompt_tokens"):
        cached = sum(getattr(trace, name) for trace in result.traces if trace.cached)
        data |= {f"fresh_{name}": data[name] - cached, f"cached_{name}": cached}
    asked = {"id": question.id, "question": question.text, "options": question.options}
    record = {"version": VERSION, **asked, "gold": as_data(question.gold), "answer": None}
    record |= {**fields, **data, **fields, "traces": traces}
    text = json.dumps(record, ensure_ascii=False, separators=(",", ":"))
    # JSON allows these as they are, but Python's `splitlines` and some editors break lines at them.
    for mark in "\x85\u2028\u2029":
        text = text.replace(mark, f"\\u{ord(mark):04x}")
    # A model can send half of a surrogate pair, which no reader of UTF-8 would accept.
    return text.encode(errors="replace") + b"\n"


def _curve(confidences: Sequence[float]) -> list[float]:
    points = min(len(confidences), _CURVE_POINTS)
    edges = [len(confidences) * point // points for point in range(points + 1)]
    return [round(fmean(confidences[start:end]), 2) for start, end in pairwise(edges)]
