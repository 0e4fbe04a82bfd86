"""One table over several models and data sets, with means and paired intervals.

Every measure is a ratio of two sums over questions. Each data set's questions are resampled once
for all models and conditions, so differences and means of the resampled figures are paired.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from asyncstop import _checks
from asyncstop.experiments._bootstrap import Array, interval, resampled_sums
from asyncstop.experiments._reports.study import MEASURES, Condition, Location, Study
from asyncstop.experiments.tables import Summary, Table, shown

_Key: TypeAlias = tuple[str, str, str]
"""A model, a condition and a data set."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Cell:
    """One measure of a condition, for a model and a data set.

    Attributes:
        model: The model, or ``"Mean of models"``.
        data: The data set. ``"Mean of sets"`` gives each set the same weight, and
            ``"All questions"`` each question.
        low: With `high`, the 95% bootstrap interval of `mean`.
        difference: `mean` minus the baseline's. None for the baseline itself.
        difference_low: With `difference_high`, its 95% interval, paired by question.
    """

    model: str
    condition: str
    data: str
    measure: str
    mean: float
    low: float
    high: float
    difference: float | None = None
    difference_low: float | None = None
    difference_high: float | None = None


def tabulate(
    *runs: Location | Mapping[tuple[str, str], Location],
    measure: str = "accuracy",
    baseline: str | None = None,
    extract: str | None = None,
    questions: Location | None = None,
) -> Summary[Cell]:
    """A table with a row for each model and condition, and a column for each data set.

    A model's conditions are compared on the questions of a set that all of them have. A mean is
    given only if none of its parts is missing.

    Args:
        runs: Run folders or files of samples, which are labelled with their own model and data
            set. To label them yourself, pass a dict from ``(model, data set)`` to a path.
        measure: ``accuracy``, ``answered_accuracy``, ``coverage``, ``wrong_commitment`` or
            ``tokens``, as in `Metrics`.
        baseline: The condition that the others are compared with. By default, the first.
        extract: For samples that are not a run, as for `replay`; likewise `questions`.

    Raises:
        ValueError: A name is wrong, two runs have the same labels, or nothing was measured.
    """
    _checks.one_of("measure", measure, MEASURES)
    given = [pair for run in runs for pair in _with_labels(run)]
    study = Study([path for _, path in given], extract, questions)
    conditions = _by_key(study, {Path(path).resolve(): label for label, path in given if label})
    names = list(dict.fromkeys(name for _, name, _ in conditions))
    baseline = names[0] if baseline is None else baseline
    _checks.one_of("baseline", baseline, names)
    figures = _figures(conditions, measure)
    cells = []
    for (model, name), row in figures.items():
        base = {} if name == baseline else figures[model, baseline]
        for data, draws in row.items():
            if not np.isnan(draws[0]):
                cells.append(_cell((model, name, data), measure, draws, base.get(data)))
    if not cells:
        raise ValueError(f"these runs have no {measure} to show. {' '.join(study.cautions())}")
    columns = list(next(iter(figures.values())))
    return Summary(Cell, cells, [_table(cells, columns, baseline)], study.cautions())


def _with_labels(run: Any) -> list[tuple[tuple[str, str] | None, Location]]:
    if not isinstance(run, Mapping):
        return [(None, run)]
    if wrong := [label for label in run if not isinstance(label, tuple) or len(label) != 2]:
        raise ValueError(f"label each run with (model, data set), not {wrong[0]!r}")
    return list(run.items())


def _by_key(study: Study, labels: Mapping[Path, tuple[str, str]]) -> dict[_Key, Condition]:
    """Each condition under its labels. Samples in a file ``MODEL__SET`` name both."""
    files = {Path(manifest.data) for manifest in study.manifests.values()}
    found: dict[_Key, Condition] = {}
    for condition in study.conditions.values():
        manifest = condition.manifest
        file = Path(manifest.data)
        name = Path(file.name.removesuffix(".gz")).stem
        if len({other.resolve() for other in files if other.name == file.name}) > 1:
            name = f"{file.parent.name}/{name}"
        prefix, _, name = name.rpartition("__")
        own = manifest.model or prefix or "model", name or f"{manifest.questions:,} questions"
        model, data = labels.get(condition.run, own)
        key = model, condition.name, data
        if (other := found.setdefault(key, condition)) is not condition:
            raise ValueError(
                f"{other.label!r} and {condition.label!r} are both {model!r} on {data!r}: label "
                "the runs with --run MODEL SET PATH or, in Python, {(model, set): path}"
            )
    return found


def _figures(
    conditions: Mapping[_Key, Condition], measure: str
) -> dict[tuple[str, str], dict[str, Array]]:
    """By row and column, each cell's figure followed by its resamples. A missing one is NaN."""
    models, names, sets = (list(dict.fromkeys(axis)) for axis in zip(*conditions, strict=True))
    rng = np.random.default_rng(0)
    sums: dict[_Key, Array] = {}  # Of the numerator, and of the denominator.
    for data in sets:
        own = {key: _by_question(c, measure) for key, c in conditions.items() if key[2] == data}
        sums |= zip(own, resampled_sums(_paired(own), rng), strict=True)
    missing = np.full_like(next(iter(sums.values())), np.nan)
    sums = {key: both for key, both in sums.items() if both[1, 0]}

    rows = {}
    for model, name in product(models, names):
        parts = {data: sums.get((model, name, data), missing) for data in sets}
        with np.errstate(invalid="ignore"):  # A resample may hold no answered question.
            row = rows[model, name] = {data: np.divide(*both) for data, both in parts.items()}
            if len(sets) > 1:
                row["Mean of sets"] = np.mean(list(row.values()), axis=0)
                row["All questions"] = np.divide(*np.sum(list(parts.values()), axis=0))
    for name in names if len(models) > 1 else ():
        rows["Mean of models", name] = {
            column: np.mean([rows[model, name][column] for model in models], axis=0)
            for column in rows[models[0], name]
        }
    return rows


def _by_question(condition: Condition, measure: str) -> dict[Any, Array]:
    """Each question's numerator and denominator, as means over its repeats."""
    repeats = defaultdict(list)
    for row in condition.measured(measure):
        repeats[row.question].append(MEASURES[measure](row))
    return {question: np.mean(values, axis=0) for question, values in repeats.items()}


def _paired(cells: Mapping[_Key, Mapping[Any, Array]]) -> Array:
    """One set's values by cell, part and question; 0 unless all the model's conditions have it."""
    questions = list(dict.fromkeys(question for each in cells.values() for question in each))
    values = np.zeros((len(cells), 2, max(len(questions), 1)))
    for row, (key, own) in enumerate(cells.items()):
        others = [each for other, each in cells.items() if other[0] == key[0] and each]
        for column, question in enumerate(questions):
            if question in own and all(question in each for each in others):
                values[row, :, column] = own[question]
    return values


def _cell(key: _Key, measure: str, draws: Array, baseline: Array | None) -> Cell:
    figures = dict(zip(("mean", "low", "high"), interval(draws), strict=True))
    if baseline is not None and not np.isnan(baseline[0]):
        names = "difference", "difference_low", "difference_high"
        figures |= zip(names, interval(draws - baseline), strict=True)
    return Cell(model=key[0], condition=key[1], data=key[2], measure=measure, **figures)


def _table(cells: Sequence[Cell], columns: Sequence[str], baseline: str) -> Table:
    measure = cells[0].measure
    spec, scale, unit = (",.0f", 1, "a question") if measure == "tokens" else (".1f", 100, "in %")

    def text(cell: Cell) -> str:
        mean = shown(cell.mean, spec, scale)
        if cell.difference is None:
            return f"{mean} [{shown(cell.low, spec, scale)}, {shown(cell.high, spec, scale)}]"
        paired = cell.difference, cell.difference_low, cell.difference_high
        difference, low, high = (shown(value, f"+z{spec}", scale) for value in paired)
        return f"{mean} ({difference} [{low}, {high}])"

    texts = {(cell.model, cell.condition, cell.data): text(cell) for cell in cells}
    rows = [
        [model, name, *(texts.get((model, name, data), "n/a") for data in columns)]
        for model, name in dict.fromkeys(key[:2] for key in texts)
    ]
    note = (
        f"In parentheses, the difference from {baseline}, paired by question. In brackets, 95% "
        "bootstrap intervals over each set's questions."
    )
    title = f"{measure.replace('_', ' ').capitalize()} {unit}"
    return Table(title, ["Model", "Condition", *columns], rows, note, labels=2)
