"""``asyncstop replay``."""

import json
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import click
import msgspec

from asyncstop import experiments
from asyncstop.cli._options import rules_options
from asyncstop.cli._text import printable
from asyncstop.experiments import Cheapest, Comparison, Estimate, Replay
from asyncstop.experiments.tables import Table
from asyncstop.records import as_data
from asyncstop.strategies import Rules

Settings = dict[str, Any]
"""The rule flags of one policy, by their names in `Rules`."""

_CANDIDATES = [
    *(f"stop={stop}" for stop in ("auto", "esc:3", "esc:5", "lead:2", "lead:3", "lead:5")),
    *(f"stop=adaptive:{threshold}" for threshold in (0.8, 0.9, 0.95, 0.99)),
    *("stop=none max_traces=1", "stop=none"),
]
"""What ``--max-loss`` chooses from by default. They are all played as ``frugal``."""


@click.command()
@click.argument("samples", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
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
@click.option(
    "--max-loss",
    type=click.FloatRange(0, 100),
    metavar="POINTS",
    help="Find the cheapest policy that loses at most this much accuracy, such as 0.5.",
)
@click.option("--against", metavar="POLICY", help="Pair the others with it, not the full vote.")
@click.option("--extract", metavar="NAME", help="How answers are read. Default: as run does.")
@click.option("--questions", metavar="FILE", help="A data set that has the gold answers, by id.")
@click.option("--repeats", default=5, show_default=True, help="Runs for each question.")
@click.option("--seed", default=0, show_default=True, help="Chooses the traces of each run.")
@click.option("--baselines/--no-baselines", default=True, help="Add fixed votes and other rules.")
@click.option("--plot", type=click.Path(path_type=Path), help="Save a plot: .svg, .png or .pdf.")
@click.option("--json", "as_json", is_flag=True, help="Print the rows as JSON.")
def replay(
    samples: Sequence[Path],
    policies: Sequence[str],
    rules: Rules,
    sweep: str | None,
    max_loss: float | None,
    plot: Path | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Compare policies on recorded SAMPLES, with no model call.

    SAMPLES are pools, runs made with --record, or logs of lm-eval, Inspect or vLLM's batch runner.
    """
    base = msgspec.to_builtins(rules)
    if policies:
        changes = {policy: _read_policy(policy) for policy in policies}
    elif max_loss is not None and sweep is None:
        changes = {policy: _read_policy(policy) for policy in _CANDIDATES}
        base = {"schedule": "frugal"} | base
    else:
        schedules = [rules.schedule] if rules.schedule else ["frugal", "balanced", "eager"]
        changes = {schedule: {"schedule": schedule} for schedule in schedules}
    settings = {name: base | change for name, change in changes.items()}
    if sweep is not None:
        settings = dict(_swept(settings, sweep))
    named = {
        name: msgspec.convert(each, Rules, strict=False).arguments()
        for name, each in settings.items()
    }
    rows = experiments.replay(samples, named, max_traces=rules.max_traces, **options)
    click.echo(json.dumps(as_data(list(rows))) if as_json else _table(rows))
    lines = list(rows.notes)
    if max_loss is not None:
        lines += _advice(rows.cheapest(max_loss, named), max_loss, settings, rows.budget)
    if lines:
        click.echo("\n".join(map(printable, ["", *lines])), err=as_json)
    if plot is not None:
        experiments.plot_replay(rows, plot)


def _read_policy(policy: str) -> Settings:
    pairs = [setting.partition("=") for setting in policy.split()]
    if not all(value for _, _, value in pairs):
        raise ValueError(f"--policy takes settings like 'stop=esc schedule=frugal', not {policy!r}")
    return {name.replace("-", "_"): value for name, _, value in pairs}


def _swept(policies: Mapping[str, Settings], sweep: str) -> Iterator[tuple[str, Settings]]:
    """Each policy at each value of a flag, or of an argument of the rule that the flag names."""
    parameter, _, values = sweep.partition("=")
    flag, _, argument = (parameter := parameter.replace("-", "_")).partition(".")
    if not (flag in Rules.__struct_fields__ and values):
        raise ValueError(f"--sweep takes a form like stop.threshold=0.8,0.9, not {sweep!r}")
    for name, settings in policies.items():
        is_adaptive = parameter == "stop.threshold" and "preset" not in settings
        rule = settings.get(flag, "adaptive" if is_adaptive else None)
        if argument and rule is None:
            raise ValueError(f"cannot sweep {parameter}: name the rule with --{flag}")
        for value in values.split(","):
            setting = f"{rule}{',' if ':' in str(rule) else ':'}{argument}={value}"
            yield f"{name}, {parameter}={value}", settings | {flag: setting if argument else value}


def _table(rows: Replay) -> str:
    other = repr(rows.against) if rows.against else f"a plain vote of {rows.budget}"
    accuracy = {
        "Accuracy": lambda row: _interval(row.accuracy, ".1%"),
        "Lost": lambda row: _interval(row.lost, ".2f"),
    }
    abstention = {
        "Coverage": lambda row: _interval(row.coverage, ".1%"),
        "Risk": lambda row: _interval(row.risk, ".1%"),
    }
    columns: dict[str, Callable[[Comparison], str]] = {
        **(accuracy if rows[0].accuracy else {}),
        "Tokens": lambda row: _interval(row.tokens, ".1%"),
        "A run": lambda row: f"{row.output_tokens:,.0f}",
        "Prompts": lambda row: f"{row.prompt_tokens:,.0f}",
        "Saved": lambda row: _interval(row.saved, ",.0f"),
        "Latency": lambda row: _interval(row.latency, ".2f"),
        **(abstention if any(row.abstained for row in rows) else {}),
        "Differ": lambda row: str(row.differ),
    }
    if not any(row.prompt_tokens for row in rows):
        del columns["Prompts"]
    if not rows.against:
        del columns["Saved"]
    cells = [[row.policy, *(cell(row) for cell in columns.values())] for row in rows]
    title = f"{rows[0].runs:,} runs, with 95% intervals over the questions"
    key = [
        f"Lost: points of accuracy below {other} on the same traces." * bool(rows[0].lost),
        f"Tokens and latency: relative to all {rows.budget} at once, on a server with spare "
        "capacity. A run: its output tokens.",
        "Differ: answers unlike those of the same rules read one trace at a time.",
        "The baselines 'one at a time' and 'as they finish' stop by Adaptive-Consistency."
        * any(row.policy == "one at a time" for row in rows),
    ]
    table = Table(title, ["Policy", *columns], cells).as_text()
    return "\n".join([table, "", *map(printable, filter(None, key))])


def _interval(figure: Estimate | None, form: str) -> str:
    if figure is None:
        return "-"
    return f"{figure.value:z{form}} ({figure.low:z{form}} to {figure.high:z{form}})"


def _advice(
    found: Cheapest | None, max_loss: float, policies: Mapping[str, Settings], budget: int
) -> list[str]:
    if found is None:
        return [f"None of these policies can be shown to lose at most {max_loss:g} points."]
    settings = {"max_traces": budget} | policies[found.policy]
    flags = (word for k, v in settings.items() for word in (f"--{k.replace('_', '-')}", str(v)))
    row: Comparison = found.held_out
    verdict = "within the limit" if found.within else "OVER the limit, so do not rely on it"
    return [
        f"The cheapest policy within {max_loss:g} points, chosen on half of the questions:",
        f"  {shlex.join(flags)}",
        f"On the other half it used {row.tokens.value:.1%} of the tokens and lost "
        f"{_interval(row.lost, '.2f')} points, which is {verdict}.",
    ]
