"""The report's figures."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from asyncstop.experiments._plotting import label_axes, literal, new_figure, point_style
from asyncstop.experiments._reports.metrics import Metrics, risk_coverage
from asyncstop.experiments._reports.study import Study
from asyncstop.experiments._running.store import Record, StoredTrace
from asyncstop.experiments.tables import words

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MOST_TRACES = 64
"""The most traces that a timeline shows."""

_WIDTH = 7.6
_OUTCOME_COLOURS = {
    "voted for the winner": "#0072B2",
    "voted for another": "#CC79A7",
    "finished": "#56B4E9",
    "truncated": "#E69F00",
    "dropped": "#D55E00",
    "cancelled": "#BBBBBB",
    "failed": "#000000",
}


def accuracy_tokens(metrics: Sequence[Metrics]) -> "Figure":
    """A point for each condition, with its interval."""
    figure, axes = _chart(len(metrics), "Output tokens a question", "Accuracy")
    entries, tokens = {}, []
    for index, m in enumerate(metrics):
        if m.accuracy is not None and m.tokens is not None:
            style = point_style(index)
            axes.vlines(m.tokens, m.accuracy_low or 0, m.accuracy_high or 0, style["color"], lw=1)
            (entries[m.condition],) = axes.plot(m.tokens, m.accuracy, **style)
            tokens.append(m.tokens)
    if max(tokens) > 20 * min(tokens) > 0:
        axes.set_xscale("log")
        axes.set_xticks([d * 10**power for power in range(9) for d in (1, 3)])
        axes.set_xlim(min(tokens) / 1.3, max(tokens) * 1.3)
    else:
        axes.set_xlim(0, 1.08 * max(*tokens, 1))
    axes.xaxis.set_major_formatter("{x:,.10g}")
    _legend(figure, entries)
    return figure


def risk_against_coverage(study: Study) -> "Figure":
    """A point for each condition, and the curve that raising a threshold would move it along."""
    figure, axes = _chart(len(study.conditions), "Coverage", "Risk: error among answers given")
    entries = {}
    for index, condition in enumerate(study.conditions.values()):
        if points := risk_coverage(condition.labelled):
            style = point_style(index)
            axes.plot(*zip(*points, strict=True), ".-", color=style["color"], lw=1.2, ms=3)
            (entries[condition.label],) = axes.plot(*points[-1], **style)
    axes.set_xlim(0, 1.03)
    axes.set_ylim(-0.02 * axes.get_ylim()[1], max(axes.get_ylim()[1], 0.05))
    axes.xaxis.set_major_formatter("{x:.0%}")
    _legend(figure, entries)
    return figure


def timeline(record: Record) -> "Figure":
    """Each trace of one question as a bar, beside the confidence of those that were scored."""
    traces = record.traces[:MOST_TRACES]
    scored = [trace for trace in traces if trace.curve]
    figure = new_figure(_WIDTH, max(3.2, 1.1 + 0.15 * len(traces)))
    entries = _draw_bars(figure.add_subplot(1, 2 if scored else 1, 1), traces, record)
    if scored:
        entries |= _draw_confidence(figure.add_subplot(1, 2, 2), scored, record)
    shown = [name for name in (*_OUTCOME_COLOURS, "threshold") if name in entries]
    _legend(figure, {name: entries[name] for name in shown}, "outside upper center", 5)
    return figure


def window_of(record: Record) -> int:
    """The tokens that a curve is averaged over: the run's window, if any trace fills it."""
    longest = max(trace.tokens for trace in record.traces)
    return record.window if record.window and record.window < longest else max(1, longest // 8)


def _draw_bars(axes: "Axes", traces: Sequence[StoredTrace], record: Record) -> dict[str, Any]:
    """Draw the traces over time, or by their tokens if they were not timed. Gives the legend."""
    entries = {}
    timed = any(trace.end for trace in traces)
    ends = [trace.end if timed else trace.tokens for trace in traces]
    beside: dict[str, Any] = {"textcoords": "offset points", "va": "center", "clip_on": True}
    for trace, end in zip(traces, ends, strict=True):
        outcome = _outcome(trace, record)
        colour = _OUTCOME_COLOURS[outcome]
        entries[outcome] = axes.barh(trace.index, end - trace.start, 0.7, trace.start, color=colour)
        said = literal(words(trace.answer), 14)
        axes.annotate(said, (end, trace.index), (3, 0), size=8, **beside)
    names = [f"{t.index}" if t.role == "sample" else f"{t.role} {t.index}" for t in traces]
    axes.set_yticks([trace.index for trace in traces], names)
    axes.set(xlim=(0, 1.2 * max(ends) or 1), ylim=(len(traces) - 0.4, -0.6))
    label_axes(axes, "Seconds" if timed else "Output tokens", "Trace", grid="x")
    return entries


def _draw_confidence(axes: "Axes", traces: Sequence[StoredTrace], record: Record) -> dict[str, Any]:
    """Draw each trace's sliding mean, as nearly as its stored spans allow. Gives the legend."""
    window, entries = window_of(record), {}
    for trace in traces:
        step = max(trace.tokens, 1) / len(trace.curve)
        spans = min(len(trace.curve), max(1, round(window / step)))
        levels = np.convolve(trace.curve, np.ones(spans) / spans, "valid")
        positions = step * np.arange(spans, len(trace.curve) + 1)
        colour = _OUTCOME_COLOURS[_outcome(trace, record)]
        axes.plot(positions, levels, color=colour, lw=1, alpha=0.85)
        if trace.cut_at is not None:
            level = np.interp(trace.cut_at + 1, positions, levels)
            axes.plot(trace.cut_at + 1, level, "X", color=colour, mec="white", ms=8, zorder=3)
    if record.threshold is not None:
        entries["threshold"] = axes.axhline(record.threshold, color="black", ls="--", lw=1)
    axes.set_xlim(left=0)
    label_axes(axes, "Token", "Confidence")
    return entries


def _outcome(trace: StoredTrace, record: Record) -> str:
    if not trace.voted or not record.tally:
        return trace.status
    return "voted for the winner" if trace.answer == record.tally[0].answer else "voted for another"


def _chart(conditions: int, x: str, y: str) -> tuple["Figure", "Axes"]:
    figure = new_figure(_WIDTH, max(3.4, 0.4 + 0.21 * conditions))
    axes = figure.add_subplot()
    axes.yaxis.set_major_formatter(lambda value, _: f"{round(value * 100, 6) + 0:g}%")
    label_axes(axes, x, y)
    return figure, axes


def _legend(
    figure: "Figure", entries: dict[str, Any], where: Any = "outside right upper", columns: int = 1
) -> None:
    # matplotlib hides a label that starts with an underscore.
    labels = [f" {literal(name, 36)}" for name in entries]
    style: dict[str, Any] = {"frameon": False, "fontsize": 8.5, "handletextpad": 0.3}
    figure.legend(entries.values(), labels, loc=where, ncols=columns, **style)
