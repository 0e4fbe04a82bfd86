"""The plot of a replay: tokens against latency."""

from collections.abc import Sequence
from itertools import cycle
from pathlib import Path

from asyncstop.experiments._plotting import literal, new_figure, save_figure
from asyncstop.experiments._replay.compare import Comparison


def plot_replay(rows: Sequence[Comparison], path: str | Path) -> None:
    """Save a point for each policy, with its intervals, as SVG, PNG or PDF by `path`'s suffix."""
    figure = new_figure(7.6, 4.0)
    axes = figure.add_subplot()
    for row, marker in zip(rows, cycle("osD^vPX")):
        x, y = row.latency, row.tokens
        label = literal(row.policy) + (f" ({row.differ} answers differ)" if row.differ else "")
        (point,) = axes.plot(x.value, y.value, marker, label=label, zorder=3)
        axes.plot([x.low, x.high], [y.value] * 2, color=point.get_color(), linewidth=1)
        axes.plot([x.value] * 2, [y.low, y.high], color=point.get_color(), linewidth=1)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_major_formatter("{x:.0%}")
    axes.set_ylim(bottom=0)
    axes.set_xlabel("Latency, relative to the whole budget at once")
    axes.set_ylabel("Tokens, relative to the whole budget")
    axes.set_title(f"{rows[0].runs} replayed runs; lower left is better", loc="left")
    axes.grid(alpha=0.3)
    axes.legend(fontsize="small")
    save_figure(figure, path)
