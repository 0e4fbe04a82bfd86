"""``asyncstop replay``."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
import msgspec
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from asyncstop.cli._options import rules_options
from asyncstop.cli._text import printable
from asyncstop.experiments._replay import compare as _replay
from asyncstop.experiments._replay.compare import Comparison, Estimate
from asyncstop.experiments._replay.figure import plot_replay
from asyncstop.records import as_data
from asyncstop.strategies import Rules, _names


@click.command()
@click.argument("pools", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@click.option(
    "--policy",
    "policies",
    multiple=True,
    metavar="'FLAG=VALUE ...'",
    help="A policy to compare, such as 'stop=esc schedule=frugal'; repeat for each. "
    "The rule flags apply to all of them. Default: the three schedules.",
)
@rules_options
@click.option("--sweep", metavar="NAME=A,B,...", help="Such as stop.threshold=0.8,0.9,0.99.")
@click.option("--repeats", default=5, show_default=True, help="Runs for each question.")
@click.option("--seed", default=0, show_default=True, help="Chooses the traces of each run.")
@click.option("--baselines/--no-baselines", default=True, help="Add other libraries' policies.")
@click.option("--plot", type=click.Path(path_type=Path), help="Save a plot: .svg, .png or .pdf.")
@click.option("--json", "as_json", is_flag=True, help="Print the rows as JSON.")
def replay(
    pools: Sequence[Path],
    policies: Sequence[str],
    rules: Rules,
    sweep: str | None,
    plot: Path | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Compare policies on recorded POOLS, on a virtual clock."""
    schedules = [rules.schedule] if rules.schedule else ["frugal", "balanced", "eager"]
    changes = {policy: _read_policy(policy) for policy in policies}
    changes = changes or {schedule: {"schedule": schedule} for schedule in schedules}
    parameter, _, values = (sweep or "").partition("=")
    argument, dot, _ = (parameter := parameter.replace("-", "_")).partition(".")
    if sweep is not None and not (argument in Rules.__struct_fields__ and values):
        raise ValueError(f"--sweep takes a form like stop.threshold=0.8,0.9, not {sweep!r}")
    if sweep and not dot:
        changes = {
            f"{name}, {argument}={value}": change | {argument: value}
            for name, change in changes.items()
            for value in values.split(",")
        }
    base = msgspec.to_builtins(rules)
    named: dict[str, _replay.Arguments] = {
        name: msgspec.convert(base | change, Rules, strict=False).arguments()
        for name, change in changes.items()
    }
    if dot:
        named = _replay.sweep(named, parameter, list(map(_names.value, values.split(","))))
    rows = _replay.replay(pools, named, **options)
    if as_json:
        click.echo(json.dumps(as_data(rows)))
    else:
        console = Console()
        console.width = console.width if console.is_terminal else 160
        console.print(_table(rows))
    if plot is not None:
        plot_replay(rows, plot)


def _read_policy(policy: str) -> dict[str, str]:
    pairs = [setting.partition("=") for setting in policy.split()]
    if not all(value for _, _, value in pairs):
        raise ValueError(f"--policy takes settings like 'stop=esc schedule=frugal', not {policy!r}")
    return {name.replace("-", "_"): value for name, _, value in pairs}


def _table(rows: Sequence[Comparison]) -> Table:
    def cell(figure: Estimate | None, form: str) -> str:
        if figure is None:
            return "-"
        return f"{figure.value:{form}} ({figure.low:{form}} to {figure.high:{form}})"

    table = Table(
        "Policy",
        *(Column(name, justify="right") for name in ("Accuracy", "Tokens", "Latency", "Differ")),
        box=None,
        caption=f"{rows[0].runs} runs, with 95% intervals. Tokens and latency are relative to "
        "launching the whole budget at once, on a server with spare capacity. Differ: answers "
        "unlike those of the same rules read one trace at a time.",
        caption_justify="left",
    )
    for row in rows:
        figures = cell(row.accuracy, ".1%"), cell(row.tokens, ".1%"), cell(row.latency, ".2f")
        table.add_row(Text(printable(row.policy)), *figures, str(row.differ))
    return table
