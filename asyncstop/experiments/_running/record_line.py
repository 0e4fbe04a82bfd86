"""From a question's result to its line of ``records.jsonl``."""

import json
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from statistics import fmean
from typing import Any

from asyncstop.experiments._data.questions import Question
from asyncstop.experiments._running.attempts import Attempts
from asyncstop.experiments._running.store import VERSION
from asyncstop.records import as_data
from asyncstop.results import Result, Trace

_CURVE_POINTS = 32


def record_line(question: Question, result: Result, attempts: Attempts, **fields: Any) -> bytes:
    """A `Record`, and whatever else `result` has, as a line of JSON.

    Args:
        **fields: Those of `Record` that none of the other arguments gives.
    """
    data = as_data(result)
    traces = data.pop("traces")
    groups = {key: n for n, key in enumerate(dict.fromkeys(t.key for t in result.traces))}
    for stored, trace in zip(traces, result.traces, strict=True):
        start, end = attempts.spans.get(trace.seed, (fields["seconds"],) * 2)
        stored |= {"start": start, "end": end, "prompt": attempts.prompt_of.get(trace.seed)}
        stored["group"] = None if trace.key is None else groups[trace.key]
        if trace.scores and trace.confidences:
            stored["curve"] = _curve(trace.confidences)
    asked = as_data(question)
    record = {"version": VERSION, "id": question.id, "question": asked.pop("text"), **asked}
    record |= {**fields, **data, **fields, **_totals(attempts.paid)}
    record["cost"] = replace(result, traces=tuple(attempts.paid)).cost
    record |= {"prompts": as_data(attempts.prompts), "traces": traces}
    text = json.dumps(record, ensure_ascii=False, separators=(",", ":"))
    # JSON allows these as they are, but Python's `splitlines` and some editors break lines at them.
    for mark in "\x85\u2028\u2029":
        text = text.replace(mark, f"\\u{ord(mark):04x}")
    # A model can send half of a surrogate pair, which no reader of UTF-8 would accept.
    return text.encode(errors="replace") + b"\n"


def _totals(paid: Sequence[Trace]) -> dict[str, int]:
    totals = {"estimated_tokens": sum(t.tokens for t in paid if t.tokens_estimated)}
    for name in ("tokens", "prompt_tokens"):
        every = sum(getattr(trace, name) for trace in paid)
        cached = sum(getattr(trace, name) for trace in paid if trace.cached)
        totals |= {name: every, f"fresh_{name}": every - cached, f"cached_{name}": cached}
    return totals


def _curve(confidences: Sequence[float]) -> list[float]:
    points = min(len(confidences), _CURVE_POINTS)
    edges = [len(confidences) * point // points for point in range(points + 1)]
    return [round(fmean(confidences[start:end]), 2) for start, end in pairwise(edges)]
