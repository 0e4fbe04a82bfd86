"""``asyncstop run``: its flags, and its display of the first prompt, progress and outcomes."""

import asyncio
import functools
import math
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import Any, TypeAlias, get_args

import click
import msgspec
import rich.progress
from rich.console import Console

from asyncstop import experiments
from asyncstop.cli import _options
from asyncstop.cli._options import Flags, calibrated, flag, flag_group
from asyncstop.cli._text import MOCK_WARNING, printable, show
from asyncstop.experiments import Config, Layout, Outcome, Pace, Progress, Question
from asyncstop.experiments.tables import words
from asyncstop.strategies import Endpoint, Strategy

_Fields: TypeAlias = dict[str, Any]

_LINE_SECONDS = 10
_ENDS = 600
"""How many characters are shown from each end of a long message."""


def _template(context: click.Context, option: click.Parameter, text: str | None) -> str | None:
    return text and text.replace(r"\n", "\n")


def _names(context: click.Context, option: click.Parameter, text: str | None) -> list[str] | None:
    if text is None:
        return None
    return [] if text.lower() in ("", "none") else [name.strip() for name in text.split(",")]


_LAYOUT: Flags = {
    "prompt": flag(
        "TEMPLATE", r"The question, made of columns: '{passage}\n\n{question}'.", callback=_template
    ),
    "gold": flag("COLUMN", "The column of right answers."),
    "options": flag("COLUMN,...", "Columns of choices; or none.", callback=_names),
    "id": flag("COLUMN", "The column of ids."),
    "columns": flag("NAME,...", "Column names, for a table with no header row.", callback=_names),
    "split": flag("NAME", "A data set's split, or a workbook's sheet."),
}
_PACE: Flags = {
    "concurrency": "The most streams open at once, over all questions (default 32).",
    "questions": flag(
        None,
        "Questions in progress at once. Default: enough to reach --concurrency.",
        spelling="--questions-at-once",
    ),
    "requests_per_minute": "A rate limit.",
    "tokens_per_minute": "A rate limit, prompts included.",
    "max_spend": "Stop after spending this much; needs --prices.",
    "prices": flag("IN OUT", "Per million tokens.", type=(float, float)),
}
_STRATEGY: Flags = {name: each for name, each in _options.STRATEGY.items() if name not in _PACE}
_CONFIG: Flags = {
    "repeats": "Run each question this many times, with other seeds.",
    "seed": "For the sample, option order and traces (default 0).",
    "option_seed": "For the option order alone (default --seed).",
    "limit": flag("N", "Use only the first N questions."),
    "sample": flag("N", "Use only N questions, drawn at random."),
    "balance": flag(
        None,
        "Put the right option in each position equally often (the default).",
        spelling="--balance/--no-balance",
    ),
    "record": "Store traces and confidences for replay. With no rule given, sample the whole "
    "budget.",
    "share_traces": "Let votes reuse each other's traces. It is cheaper, but their tokens are not "
    "reported.",
}


@click.command()
@click.argument("file")
@click.option("--out", required=True, metavar="DIR", help="The run's folder.")
@click.option(
    "--config", metavar="TOML", help="A file of conditions to compare. Flags override it in each."
)
@click.option("--name", help="What to call the condition. Default: its strategy.")
@click.option(
    "--preview", is_flag=True, help="Show the first prompt and its gold answer, and send nothing."
)
@flag_group("layout", Layout, _LAYOUT)
@flag_group("endpoint", Endpoint, _options.ENDPOINT)
@flag_group("pace", Pace, _PACE, Pace)
@_options.policy_file
@flag_group("strategy", Strategy, _STRATEGY, _options.strategy_fields)
@_options.calibration_option
@flag_group("changes", Config, _CONFIG)
@click.option(
    "--cache",
    metavar="FILE",
    help="The trace cache, which runs may share (default DIR/cache.sqlite).",
)
@click.option("--no-cache", is_flag=True, help="Do not cache traces.")
@click.option("--ray", metavar="ADDRESS", help="Run on a Ray cluster: HOST:PORT or auto.")
@click.option("--ray-workers", type=int, help="Ray worker processes. Default: one for each CPU.")
def run(
    file: str,
    out: str,
    config: str | None,
    name: str | None,
    preview: bool,
    layout: _Fields,
    endpoint: _Fields,
    strategy: _Fields,
    calibration: str | None,
    changes: _Fields,
    cache: str | None,
    no_cache: bool,
    **options: Any,
) -> None:
    """Answer every question in FILE, or resume or extend the run in DIR.

    FILE is JSONL, JSON, CSV, TSV, Parquet or xlsx, gzipped or not; a folder that the datasets
    library saved; or one of truthfulqa, mmlu, nq, gsm8k and math500.
    """
    if cache and no_cache:
        raise ValueError("give --cache or --no-cache, not both")
    changes["data"] = layout
    if config is None:
        settings = _from_flags(name, endpoint, strategy, calibration, changes)
    elif name is None:
        settings = _from_file(config, endpoint, strategy, calibration, changes)
    else:
        raise ValueError("--name is for a condition given by flags; a config names its own")
    if settings.endpoint.mock:
        show(MOCK_WARNING, err=True)
    options["cache"] = cache or not no_cache
    options["on_start"] = functools.partial(_show_first, preview=preview)
    with _progress_display() as update:
        progress = asyncio.run(experiments.run(file, out, settings, on_progress=update, **options))
    _summarise(progress, out)


def _from_flags(
    name: str | None, endpoint: _Fields, fields: _Fields, calibration: str | None, changes: _Fields
) -> Config:
    """The config of one condition."""
    is_ruled = fields.keys() & {"preset", "stop", "abstain"}
    if changes.get("record") and fields.get("strategy", "vote") == "vote" and not is_ruled:
        fields = fields | {"strategy": "majority"}
    model, strategy = Endpoint(**endpoint), msgspec.convert(fields, Strategy)
    if calibration is not None:
        strategy = calibrated(calibration, model, strategy)
    conditions = {name or strategy.strategy: strategy}
    return msgspec.convert(changes | {"endpoint": model, "conditions": conditions}, Config)


def _from_file(
    path: str, endpoint: _Fields, fields: _Fields, calibration: str | None, changes: _Fields
) -> Config:
    """The config in a file. Each flag changes one field, except that --mock replaces the model."""
    model: Endpoint | _Fields = endpoint
    if endpoint.get("mock"):
        model = Endpoint(**endpoint)
    elif endpoint.keys() & {"base_url", "model"}:
        model = endpoint | {"mock": False}
    config = experiments.load_config(path, every=fields, endpoint=model, **changes)
    if calibration is None:
        return config
    named = config.conditions.items()
    conditions = {name: calibrated(calibration, config.endpoint, each) for name, each in named}
    return msgspec.structs.replace(config, conditions=conditions)


def _show_first(question: Question, messages: list[dict[str, Any]], *, preview: bool) -> None:
    """Show how the data set was read. A `preview` shows all of it, and ends the command."""
    lines = [f"The first prompt, of question {question.id}:"]
    for message in messages:
        text = words(message.get("content"))
        if not preview and (hidden := len(text) - 2 * _ENDS) > _ENDS:
            text = f"{text[:_ENDS]} [{hidden:,} characters more] {text[-_ENDS:]}"
        lines += (f"  {line}" for line in f"{message.get('role')}: {text}".split("\n"))
    gold = " | ".join(map(words, question.gold))
    lines.append(f"Gold: {gold or 'none, so it will not be scored; --gold names its column'}")
    show(*lines, err=not preview)
    if preview:
        click.get_current_context().exit()


@contextmanager
def _progress_display() -> Iterator[Callable[[Progress], None]]:
    """A function that shows progress: as a bar or, where that is not a terminal, as lines."""
    console = Console(stderr=True)
    columns = (rich.progress.BarColumn(bar_width=20), "{task.description}")
    began = printed = math.nan
    bar = rich.progress.Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    )
    with ExitStack() as stack:
        task = bar.add_task("", total=None)

        def update(progress: Progress) -> None:
            nonlocal began, printed
            now = time.monotonic()
            if math.isnan(began):
                began = printed = now
                stack.enter_context(bar)  # Only now, so that it leaves the first prompt alone.
            line = _status(progress, now - began)
            tried = progress.done + progress.failed
            bar.update(task, description=line, total=progress.total, completed=tried)
            if not console.is_terminal and now - printed >= _LINE_SECONDS:
                printed = now
                click.echo(line, err=True)

        yield update


def _status(progress: Progress, seconds: float | None = None) -> str:
    parts = [
        f"{progress.done:,}/{progress.total:,} done",
        f"{progress.fresh_tokens:,} fresh and {progress.cached_tokens:,} cached tokens",
    ]
    if progress.failed:
        parts.insert(1, f"{progress.failed:,} failed")
    tried = progress.done + progress.failed
    if seconds is not None and tried > progress.resumed:
        left = seconds * (progress.total - tried) / (tried - progress.resumed)
        parts.append(f"{timedelta(seconds=round(left))} left")
    return ", ".join(parts)


def _summarise(progress: Progress, out: str) -> None:
    """Print each condition's outcomes. Failures end the command with status 1."""
    for name, counts in progress.outcomes.items():
        found = [
            f"{counts[outcome]:,} {outcome}" for outcome in get_args(Outcome) if counts[outcome]
        ]
        show(f"{name}: {', '.join(found)}")
    resumed = f" ({progress.resumed:,} were done already)" if progress.resumed else ""
    show(f"{_status(progress)}{resumed}. The records are in {out}.")
    if progress.failed:
        raise click.ClickException(
            f"{progress.failed:,} failed and count as not correct; the same command tries them "
            f"again. The last failed with {printable(progress.error)}"
        )
