"""A run in the terminal: a live table or, when piped, plain lines; then a summary in words."""

from collections.abc import Sequence
from decimal import Decimal
from statistics import fmean

import click
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Column, Table
from rich.text import Text

from asyncstop.cli._text import printable, shortened
from asyncstop.cosq import CoSQResult, Need
from asyncstop.driver import Run
from asyncstop.events import ThresholdSet, TraceEnded
from asyncstop.records import as_data
from asyncstop.results import Candidate, Reason, Result, Snapshot, Status, Trace

_STYLES = {
    Status.RUNNING: "cyan",
    Status.FINISHED: "green",
    Status.TRUNCATED: "yellow",
    Status.DROPPED: "magenta",
    Status.CANCELLED: "dim",
    Status.FAILED: "red",
}
_REASONS = {
    Reason.DECIDED: "decided",
    Reason.FUTILE: "undecided, with no clear winner",
    Reason.LOST: "undecided, because too many traces gave no answer",
    Reason.COPIES: "undecided, because the replies are not independent",
    Reason.SETTLED: "undecided, but the remaining traces could not change the answer",
    Reason.EXHAUSTED: "every trace in the budget was read",
    Reason.HOPELESS: "abstaining was certain",
    Reason.NO_VOTES: "no answer could be read",
    Reason.GATED: "the gate did not pass",
    Reason.DECLINED: "the model declined",
    Reason.VETOED: "the check vetoed the answer",
    Reason.DEADLINE: "cut short by the deadline",
    Reason.TOKEN_BUDGET: "cut short by the token budget",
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
    footer = [_tally_line(snapshot.tally), f"So far: {_spending(snapshot.traces, budget)}"]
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


def summary(result: Result, budget: int | None = None) -> list[str]:
    """The lines that end a run, the answer last. `budget` is a vote's `max_traces`."""
    lines = _audit(result) if isinstance(result, CoSQResult) else []
    if result.probabilities:
        budget = None  # One reply was read, in place of a vote.
        shares = (f"{shortened(as_data(c.answer))} {c.weight:.1%}" for c in result.tally)
        lines.append(f"Probabilities: {', '.join(shares) or 'none on any label'}")
    elif result.tally:
        lines.append(_tally_line(result.tally))
    order = ", counted in finish order" if result.finish_order else ""
    lines.append(f"Stopped: {_REASONS.get(result.reason, result.reason)}{order}")
    if result.detail:
        lines.append(f"Note: {printable(result.detail)}")
    lines.append(f"Spent: {_spending(result.traces, budget)}{_saving(result, budget)}")
    if result.cost is not None:
        lines.append(f"Cost: {_amount(result.cost)} at the prices given, prompts included")
    if result.answer is None:
        return [*lines, "Abstained." if result.abstained else "No answer."]
    return [*lines, f"Answer: {printable(result.answer)}"]


def _spending(traces: Sequence[Trace], budget: int | None) -> str:
    """The traces started, out of `budget` if there is one, and their output tokens."""
    judgements = sum(trace.role == "judge" for trace in traces)
    started = len(traces) - judgements
    parts = [f"{started} of {_count(budget, 'trace')}" if budget else _count(started, "trace")]
    if judgements:
        parts.append(_count(judgements, "judgement"))
    return f"{', '.join(parts)} and {_count(sum(t.tokens for t in traces), 'output token')}"


def _saving(result: Result, budget: int | None) -> str:
    """What the whole budget would have taken, estimated from the complete traces."""
    samples = [trace for trace in result.traces if trace.role == "sample"]
    whole = [t.tokens for t in samples if t.status in (Status.FINISHED, Status.TRUNCATED)]
    if not (budget and any(whole)) or len(whole) >= budget:
        return ""
    if (full := fmean(whole) * budget) <= result.tokens:  # The cancelled ones were the long ones.
        return ""
    return f", about {result.tokens / full:.0%} of what all {budget} would take"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _amount(cost: float) -> str:
    """Three significant digits, with no exponent. The currency is that of the prices."""
    return f"{Decimal(f'{cost:.3g}'):f}"


def _audit(result: CoSQResult) -> list[str]:
    lines = [line for pair in enumerate(result.needs, 1) for line in _need(*pair)]
    if result.score is not None:
        lines.append(f"Gate: score {result.score:.4g}, threshold {result.gate_threshold:.4g}")
    return lines


def _need(number: int, need: Need) -> list[str]:
    state = f"score {need.score:g}" if need.state == "scored" else need.state
    role = None if need.critical is None else "critical" if need.critical else "supporting"
    notes = ", ".join(filter(None, [state, role, "accepted" if need.accepted else None]))
    lines = [f"Need {number} ({notes}): {shortened(need.text)}"]
    if need.state == "unreadable":
        return [*lines, f"  Reply: {shortened(need.reply)}"]
    return [*lines, f"  Claim: {shortened(need.claim)}"] if need.claim else lines


def _tally_line(tally: Sequence[Candidate]) -> str:
    """Each answer with its votes."""
    return "Tally: " + (
        ", ".join(f"{shortened(c.answer)} ({c.votes})" for c in tally) or "no votes"
    )
