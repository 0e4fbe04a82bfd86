"""A run in the terminal: a live table, or plain lines when piped."""

from collections.abc import Sequence

import click
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Column, Table
from rich.text import Text

from asyncstop.cli._summary import spending, summary, tally_line
from asyncstop.cli._text import printable, shortened
from asyncstop.driver import Run
from asyncstop.events import ThresholdSet, TraceEnded
from asyncstop.results import Snapshot, Status, Trace

_STYLES = {
    Status.RUNNING: "cyan",
    Status.FINISHED: "green",
    Status.TRUNCATED: "yellow",
    Status.DROPPED: "magenta",
    Status.CANCELLED: "dim",
    Status.FAILED: "red",
}


async def show_live(run: Run, console: Console, budget: int | None = None) -> None:
    """Redraw a row for each trace until the run ends, then print them all and the result."""
    with Live(console=console, auto_refresh=False, transient=True) as live:
        async for snapshot in run.snapshots():
            live.update(render(snapshot, budget, rows=console.height - 5), refresh=True)
    result = await run.result()
    console.print(_table(result.traces))
    *details, answer = summary(result, budget)
    console.print(*map(Text, details), Text(answer, "bold"), sep="\n")


async def show_lines(run: Run, budget: int | None = None) -> None:
    """Print a line as each trace ends, then the result."""
    async for event in run:
        if isinstance(event, TraceEnded):
            index, status, tokens, confidence, answer = _cells(event.trace)
            line = f"trace {index} {status} after {tokens} tokens"
            click.echo(
                line + (confidence and f", confidence {confidence}") + (answer and f": {answer}")
            )
        elif isinstance(event, ThresholdSet):
            click.echo(f"threshold {event.threshold:.2f} over {event.window} tokens")
    click.echo("\n".join(summary(await run.result(), budget)))


def render(snapshot: Snapshot, budget: int | None, *, rows: int) -> RenderableType:
    """The table and tally of a run in progress. Running traces come first if not all fit."""
    shown = sorted(snapshot.traces, key=lambda t: (t.status is not Status.RUNNING, -t.index))
    traces = sorted(shown[: max(rows, 1)], key=lambda trace: trace.index)
    footer = [tally_line(snapshot.tally), f"So far: {spending(snapshot.traces, budget)}"]
    return Group(_table(traces), *(Text(line, no_wrap=True) for line in footer))


def _table(traces: Sequence[Trace]) -> Table:
    scored = any(trace.scores for trace in traces)
    table = Table(
        Column("trace", justify="right", no_wrap=True),
        Column("state", width=9),
        Column("tokens", justify="right"),
        Column("confidence" if scored else "", justify="right"),
        Column("answer", max_width=16, min_width=6, no_wrap=True),
        Column("text", ratio=1, no_wrap=True, style="dim"),
        box=None,
        expand=True,
    )
    for trace in traces:
        index, status, *rest = _cells(trace)
        tail = printable(" ".join((trace.text or trace.reasoning)[-200:].split())[-48:])
        table.add_row(Text(index), Text(status, _STYLES[trace.status]), *map(Text, [*rest, tail]))
    return table


def _cells(trace: Trace) -> tuple[str, str, str, str, str]:
    said = trace.error or trace.answer
    return (
        str(trace.index) if trace.role == "sample" else f"{trace.index} ({trace.role})",
        trace.status,
        str(trace.tokens),
        f"{trace.scores.lowest:.2f}" if trace.scores else "",
        "" if said is None else shortened(said),
    )
