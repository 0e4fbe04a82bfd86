"""``asyncstop run``."""

import asyncio
import functools
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, get_args

import click
import msgspec
import rich.progress
from rich.console import Console

from asyncstop import experiments
from asyncstop.cli._calibrated import calibrated, calibration_option
from asyncstop.cli._options import Command, endpoint_options, strategy_options
from asyncstop.cli._text import printable
from asyncstop.experiments import Config, Pace, Progress
from asyncstop.experiments._running.store import Outcome
from asyncstop.strategies import Endpoint, Strategy

_LINE_SECONDS = 10
_CONFIG = ("repeats", "seed", "limit", "sample", "balance", "record")
_PACE = ("questions", "requests_per_minute", "tokens_per_minute", "max_spend", "prices")


def _concurrency_apart(command: Command) -> Command:
    """Here ``--concurrency`` limits the whole run, so it must not reach the strategy."""

    @functools.wraps(command)
    def apart(concurrency: int | None, **values: Any) -> None:
        command(**values, concurrency=None, streams=concurrency)

    return apart


@click.command()
@click.argument("file")
@click.option("--out", required=True, metavar="DIR", help="The run's folder.")
@click.option("--config", metavar="TOML", help="Several conditions. Flags override it in each.")
@endpoint_options
@_concurrency_apart
@strategy_options
@calibration_option
@click.option("--repeats", type=int, help="Run each question this many times, with other seeds.")
@click.option("--seed", type=int, help="For the sample, option order and traces (default 0).")
@click.option("--limit", type=int, metavar="N", help="Use only the first N questions.")
@click.option("--sample", type=int, metavar="N", help="Use only N questions, drawn at random.")
@click.option(
    "--balance/--no-balance",
    default=None,
    help="Put the right option in each position equally often (the default).",
)
@click.option(
    "--record",
    is_flag=True,
    default=None,
    help="Store traces and confidences for replay. With no rule given, sample the whole budget.",
)
@click.option("--cache", metavar="FILE", help="Share this cache (default DIR/cache.sqlite).")
@click.option("--no-cache", is_flag=True, help="Make every condition pay for its own traces.")
@click.option(
    "--questions-at-once",
    "questions",
    type=int,
    help="Default: enough to fill --concurrency, which is 32 over all questions.",
)
@click.option("--requests-per-minute", type=float, help="A rate limit.")
@click.option("--tokens-per-minute", type=float, help="A rate limit, prompts included.")
@click.option("--max-spend", type=float, help="Stop after spending this much; needs --prices.")
@click.option("--prices", type=(float, float), metavar="IN OUT", help="Per million tokens.")
@click.option("--ray", metavar="ADDRESS", help="Run on a Ray cluster: HOST:PORT or auto.")
@click.option("--ray-workers", type=int, help="Default: one for each of the cluster's CPUs.")
def run(
    file: str,
    out: str,
    config: str | None,
    endpoint: Endpoint,
    strategy: Strategy,
    calibration: str | None,
    cache: str | None,
    no_cache: bool,
    ray: str | None,
    ray_workers: int | None,
    **flags: Any,
) -> None:
    """Answer every question in FILE, or resume the run in DIR.

    FILE is JSONL, JSON, CSV or TSV, or one of truthfulqa, mmlu, nq, gsm8k and math500.
    """
    if cache and no_cache:
        raise ValueError("give --cache or --no-cache, not both")
    given = {name: value for name, value in flags.items() if value is not None}
    limits = {name: given[name] for name in _PACE if name in given}
    if "streams" in given:
        limits["concurrency"] = given["streams"]
    settings = _config(config, endpoint, strategy, {n: given[n] for n in _CONFIG if n in given})
    if calibration is not None:
        conditions = {}
        for name, each in settings.conditions.items():
            each = calibrated(calibration, settings.endpoint, each)
            conditions[name if config else each.strategy] = each
        settings = msgspec.structs.replace(settings, conditions=conditions)
    if settings.endpoint.mock:
        click.echo("MOCK MODEL: these answers are made up.", err=True)
    with _display() as show:
        progress = asyncio.run(
            experiments.run(
                file,
                out,
                settings,
                pace=Pace(**limits),
                cache=cache or not no_cache,
                ray=ray,
                ray_workers=ray_workers,
                on_progress=show,
            )
        )
    _summarise(progress, out)


def _config(path: str | None, endpoint: Endpoint, strategy: Strategy, given: Any) -> Config:
    if path is not None:
        if endpoint.mock:
            given["endpoint"] = endpoint
        elif fields := msgspec.to_builtins(endpoint):  # So that --model alone keeps the server.
            given["endpoint"] = fields | {"mock": False}
        return experiments.load_config(path, every=msgspec.to_builtins(strategy), **given)
    name = strategy.strategy
    ruled = strategy.preset or strategy.stop or strategy.abstain
    if given.get("record") and name == "vote" and not ruled:
        name, strategy = "majority", msgspec.structs.replace(strategy, strategy="majority")
    return Config(endpoint=endpoint, conditions={name: strategy}, **given)


@contextmanager
def _display() -> Iterator[Callable[[Progress], None]]:
    """A function that shows progress: as a bar or, where that is not a terminal, as lines."""
    console = Console(stderr=True)
    columns = (rich.progress.BarColumn(bar_width=20), "{task.description}")
    began = printed = math.nan
    with rich.progress.Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("Starting ...", total=None)

        def show(progress: Progress) -> None:
            nonlocal began, printed
            now = time.monotonic()
            if math.isnan(began):
                began = printed = now
            line = _status(progress, now - began)
            tried = progress.done + progress.failed
            bar.update(task, description=line, total=progress.total, completed=tried)
            if not console.is_terminal and now - printed >= _LINE_SECONDS:
                printed = now
                click.echo(line, err=True)

        yield show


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
    for name, counts in progress.outcomes.items():
        found = [
            f"{counts[outcome]:,} {outcome}" for outcome in get_args(Outcome) if counts[outcome]
        ]
        click.echo(f"{printable(name)}: {', '.join(found)}")
    resumed = f" ({progress.resumed:,} were done already)" if progress.resumed else ""
    click.echo(f"{_status(progress)}{resumed}. The records are in {printable(out)}.")
    if progress.failed:
        raise click.ClickException(
            f"{progress.failed:,} failed, and are not scored; the same command tries them again. "
            f"The last failed with {printable(progress.error)}"
        )
