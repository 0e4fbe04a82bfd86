"""``asyncstop evaluate``, ``analyze``, ``table``, ``report`` and ``list``. None calls a model."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, Literal, TypeAlias

import click

from asyncstop import experiments
from asyncstop.cli._options import sample_options, stacked
from asyncstop.cli._text import show, show_text
from asyncstop.experiments.tables import Summary, Table

_Pairs: TypeAlias = Sequence[tuple[str, str]]

_folders = stacked(
    click.argument("folders", metavar="DIR...", nargs=-1, required=True), sample_options
)
_formats = stacked(
    click.option("--json", "form", flag_value="json", help="Print every figure as JSON."),
    click.option("--csv", "form", flag_value="csv", help="Print every figure as CSV."),
    click.option("--latex", "form", flag_value="latex", help="Print the tables as LaTeX."),
)
_prices = click.option(
    "--prices", type=(float, float), metavar="IN OUT", help="Prices per million tokens."
)
_baseline = click.option(
    "--baseline", metavar="NAME", help="The condition to compare the others with."
)
_comparing = stacked(
    _baseline,
    click.option(
        "--pair", "pairs", nargs=2, multiple=True, metavar="A B", help="Compare condition A with B."
    ),
    click.option("--all-pairs", is_flag=True, help="Compare every pair of conditions."),
)


@click.command()
@_folders
@_prices
@_formats
def evaluate(folders: tuple[str, ...], form: str | None, **options: Any) -> None:
    """Show each condition's accuracy, coverage and cost."""
    _print(experiments.evaluate(*folders, **options), form)


@click.command()
@_folders
@_comparing
@_formats
def analyze(
    folders: tuple[str, ...], pairs: _Pairs, all_pairs: bool, form: str | None, **options: Any
) -> None:
    """Test whether conditions differ. The baseline is the first, unless you name one."""
    _print(experiments.analyze(*folders, pairs=_read_pairs(pairs, all_pairs), **options), form)


@click.command()
@click.argument("folders", metavar="[DIR]...", nargs=-1)
@click.option(
    "--run", "runs", nargs=3, multiple=True, metavar="MODEL SET DIR", help="A run and its labels."
)
@click.option(
    "--measure",
    default="accuracy",
    help="accuracy (the default), answered_accuracy, coverage, wrong_commitment or tokens.",
)
@_baseline
@sample_options
@_formats
def table(
    folders: tuple[str, ...], runs: Sequence[tuple[str, str, str]], form: str | None, **options: Any
) -> None:
    """Show one table over several models and data sets, with means and paired intervals."""
    labelled = ({(model, data): path} for model, data, path in runs)
    _print(experiments.tabulate(*folders, *labelled, **options), form)


@click.command()
@_folders
@click.option("--out", metavar="DIR", help="Where to write. Default: DIR/report, or FILE.report.")
@_prices
@_comparing
@click.option("--question", metavar="ID", help="The question whose traces are drawn.")
@click.option("--condition", metavar="NAME", help="The condition whose traces are drawn.")
def report(folders: tuple[str, ...], pairs: _Pairs, all_pairs: bool, **options: Any) -> None:
    """Write Markdown, an HTML page, figures, JSON and CSV."""
    page = experiments.report(*folders, pairs=_read_pairs(pairs, all_pairs), **options)
    show(f"Wrote {page}, with report.md, figures, JSON and CSV beside it.")


@click.command("list")
@click.argument("folder", metavar="[DIR]", required=False)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def list_(folder: str | None, as_json: bool) -> None:
    """Show the strategies, rules and data sets, and the runs here. With DIR, only its runs."""
    names = experiments.catalogue() if folder is None else {}
    runs = experiments.list_runs(folder or ".")
    if as_json:
        return click.echo(json.dumps({**names, "runs": list(map(asdict, runs))}))
    shown = [
        Table("Data sets" if flag == "data" else f"--{flag}", (), list(known.items()), labels=2)
        for flag, known in names.items()
    ]
    if runs:
        header = ("Folder", "Started", "Model", "Data", "Conditions", "Finished", "Failed")
        shown.append(Table("Runs", header, list(map(_run_row, runs)), labels=5))
    elif folder is not None:
        return show(f"There are no runs under {folder}.")
    show_text("\n\n".join(each.as_text() for each in shown))
    for problem in filter(None, (run.problem for run in runs)):
        show(problem, err=True)
    return None


def _run_row(run: "experiments.RunSummary") -> list[str]:
    if run.problem:
        return [run.folder, "unreadable", *[""] * 5]
    words = [run.folder, run.created[:16], run.model or "", run.data, str(len(run.conditions))]
    return [*words, f"{run.finished:,} of {run.expected:,}", f"{run.failed:,}"]


def _read_pairs(pairs: _Pairs, all_pairs: bool) -> _Pairs | Literal["all"]:
    if pairs and all_pairs:
        raise click.UsageError("give --pair or --all-pairs, not both")
    return "all" if all_pairs else pairs


def _print(summary: Summary[Any], form: str | None) -> None:
    if form in ("json", "csv"):
        click.echo(summary.as_json() if form == "json" else summary.as_csv(), nl=False)
    else:
        show_text(summary.as_latex() if form else summary.as_text())
    for caution in summary.cautions:
        show(caution, err=True)
