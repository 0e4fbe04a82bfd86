"""``asyncstop replay``, ``tune`` and ``calibrate``: choosing a policy from recorded samples."""

import json
import shlex
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, get_args

import click
import msgspec

from asyncstop import experiments
from asyncstop.cli._options import policy_file, rules_options, sample_options, strategy_options
from asyncstop.cli._text import MOCK_WARNING, show, show_text
from asyncstop.experiments import Cheapest, ScoreName
from asyncstop.policy import Schedule, files
from asyncstop.records import as_data
from asyncstop.strategies import Rules, Strategy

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
    help="A policy to compare: a .toml file, or settings such as 'stop=esc schedule=frugal'. "
    "Repeat it for each. The rule flags apply to all. Default: each schedule.",
)
@rules_options
@click.option(
    "--sweep",
    metavar="NAME=A,B,...",
    help="Try each value of an option, as in stop.threshold=0.8,0.9,0.99.",
)
@click.option(
    "--max-loss",
    type=click.FloatRange(0, 100),
    metavar="POINTS",
    help="Find the cheapest policy that loses at most this much accuracy, such as 0.5.",
)
@click.option("--against", metavar="POLICY", help="The baseline, in place of the full vote.")
@sample_options
@click.option("--repeats", default=5, show_default=True, help="Runs for each question.")
@click.option("--seed", default=0, show_default=True, help="Seed for shuffling the traces.")
@click.option(
    "--baselines/--no-baselines",
    default=True,
    help="Also compare fixed-size votes and other stop rules.",
)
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
        schedules = [rules.schedule] if rules.schedule else get_args(Schedule)
        changes = {schedule: {"schedule": schedule} for schedule in schedules}
    for change in changes.values():
        own = change.pop("extract", None)
        options["extract"] = options["extract"] or own
    settings = {name: base | change for name, change in changes.items()}
    if sweep is not None:
        settings = dict(_swept(settings, sweep))
    named = {
        name: msgspec.convert(each, Rules, strict=False).arguments()
        for name, each in settings.items()
    }
    rows = experiments.replay(samples, named, max_traces=rules.max_traces, **options)
    show_text(json.dumps(as_data(list(rows))) if as_json else rows)
    lines = list(rows.notes) if as_json else []
    if max_loss is not None:
        lines += _advice(rows.cheapest(max_loss, named), max_loss, settings, rows.budget)
    if lines:
        show("", *lines, err=as_json)
    if plot is not None:
        experiments.plot_replay(rows, plot)


def _read_policy(policy: str) -> Settings:
    if policy.lower().endswith(".toml"):
        # A policy's seed is for a model, and replay calls none.
        return {name: value for name, value in files.read(policy).items() if name != "seed"}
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


def _advice(
    found: Cheapest | None, max_loss: float, policies: Mapping[str, Settings], budget: int
) -> list[str]:
    if found is None:
        return [f"None of these policies can be shown to lose at most {max_loss:g} points."]
    settings = {"max_traces": budget} | policies[found.policy]
    flags = (word for k, v in settings.items() for word in (f"--{k.replace('_', '-')}", str(v)))
    row = found.held_out
    verdict = "within the limit" if found.within else "OVER the limit, so do not rely on it"
    return [
        f"The cheapest policy within {max_loss:g} points, chosen on half of the questions:",
        f"  {shlex.join(flags)}",
        f"On the other half it used {row.tokens.value:.1%} of the tokens and lost "
        f"{row.lost:.2f} points, which is {verdict}.",
    ]


@click.command()
@click.argument("samples", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@click.option(
    "--max-loss",
    default=0.5,
    show_default=True,
    metavar="POINTS",
    help="The most accuracy to lose, relative to a vote of the whole budget.",
)
@click.option(
    "--max-latency",
    type=float,
    metavar="RATIO",
    help="The latency limit, relative to launching the whole budget at once, such as 0.8.",
)
@click.option(
    "--max-traces", type=int, help="The whole budget. Default: 40, or fewer if fewer were recorded."
)
@sample_options
@click.option("--seed", default=0, show_default=True, help="Chooses the held-out questions.")
@click.option(
    "--out", type=click.Path(dir_okay=False, path_type=Path), help="Write the policy to this file."
)
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
def tune(samples: Sequence[Path], out: Path | None, as_json: bool, **options: Any) -> None:
    """Find the cheapest policy for recorded SAMPLES, with or without gold answers.

    SAMPLES are any that replay reads. It exits with 1 if the policy is over a limit on the
    held-out questions.
    """
    if out is not None and not out.parent.is_dir():
        raise ValueError(f"cannot write {out}: there is no folder {out.parent}")
    if out is not None and out.exists() and any(map(out.samefile, samples)):
        raise ValueError(f"--out {out} would overwrite the samples")
    found = experiments.tune(samples, **options)
    if as_json:
        click.echo(json.dumps(as_data(found) | {"policy": tomllib.loads(found.policy.to_toml())}))
    else:
        show_text(found)
    if out is not None:
        found.policy.save(out)
        show(f"Wrote {out}. Use it with --policy, or Policy.load.", err=as_json)
    if not found.within:
        click.get_current_context().exit(1)


@click.command()
@click.argument("path", type=click.Path(exists=True, path_type=Path))
@click.option("--alpha", type=float, required=True, help="The highest error rate, such as 0.1.")
@click.option(
    "--delta",
    default=0.1,
    show_default=True,
    help="The allowed chance that the error rate exceeds ALPHA.",
)
@click.option(
    "--score",
    type=click.Choice(get_args(ScoreName)),
    help="The score to set a threshold on. Default: inferred from the run's flags.",
)
@click.option("--condition", metavar="NAME", help="Which condition, if the run has several.")
@click.option("--out", metavar="FILE", help="Default: calibration.json in PATH, or beside it.")
@click.option("--model", metavar="NAME", help="For samples: the model that made them.")
@click.option("--questions", metavar="FILE", help="For samples: a data set with the gold answers.")
@policy_file
@strategy_options
def calibrate(path: Path, out: str | Path | None, strategy: Strategy, **options: Any) -> None:
    """Find the lowest abstention threshold that keeps the error rate within ALPHA.

    PATH is a finished run on questions with gold answers, or samples that replay can read. For
    samples, the policy flags say how they were made and how to vote on them. Give the file that
    this writes to ask or run, as --calibration FILE.
    """
    found = experiments.calibrate(
        path, strategy=None if strategy == Strategy() else strategy, **options
    )
    beside = path / "calibration.json" if path.is_dir() else Path(f"{path}.calibration.json")
    found.save(out := out or beside)
    name = "the CoSQ score" if found.score == "cosq" else found.score
    show(
        f"Threshold: answer when {name} is at least {found.threshold:g}.",
        f"With probability {1 - found.delta:g}, at most {100 * found.alpha:g}% will be wrong.",
        f"Coverage: {'at least ' * bool(found.bounded)}{found.coverage:.1%} of {found.questions:,} "
        f"questions; {found.errors:,} of the {found.answered:,} tested answers there are wrong.",
        *found.advice(),
        f"Saved {out}.",
    )
    if found.model == "mock":
        show(MOCK_WARNING, err=True)
