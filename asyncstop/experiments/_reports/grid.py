"""One table over several models and data sets, with means and paired intervals.

Every measure is a ratio of two sums over questions. Each data set's questions are resampled once
for all models and conditions, so differences and means of the resampled figures are paired.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from asyncstop import _checks
from asyncstop.experiments._bootstrap import Array, interval, resampled_sums
from asyncstop.experiments._reports.study import MEASURES, Condition, Location, Study
from asyncstop.experiments.tables import Summary, Table, shown

MEAN_OF_MODELS, MEAN_OF_SETS, ALL_QUESTIONS = "Mean of models", "Mean of sets", "All questions"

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
    draws = _draws(conditions, measure)
    cells = [
        _cell(
            key,
            measure,
            found,
            None if key[1] == baseline else draws.get((key[0], baseline, key[2])),
        )
        for key, found in draws.items()
        if not np.isnan(found[0])
    ]
    if not cells:
        raise ValueError(f"these runs have no {measure} to show. {' '.join(study.cautions())}")
    return Summary(Cell, cells, [_table(cells, list(draws), baseline)], study.cautions())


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
        manifest = study.manifests[condition.run]
        file = Path(manifest.data)
        name = file.name.removesuffix(".gz").removesuffix(
            Path(file.name.removesuffix(".gz")).suffix
        )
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


def _draws(conditions: Mapping[_Key, Condition], measure: str) -> dict[_Key, Array]:
    """Each cell's figure, followed by its resampled figures. A missing figure is NaN."""
    models, names, sets = (list(dict.fromkeys(axis)) for axis in zip(*conditions, strict=True))
    rng = np.random.default_rng(0)
    sums: dict[_Key, Array] = {}
    for data in sets:
        own = {
            key: _by_question(each, measure) for key, each in conditions.items() if key[2] == data
        }
        sums |= zip(own, resampled_sums(_paired(own), rng), strict=True)
    grid = np.full((len(models), len(names), len(sets), *next(iter(sums.values())).shape), np.nan)
    for (model, name, data), found in sums.items():
        grid[models.index(model), names.index(name), sets.index(data)] = found
    grid[grid[:, :, :, 1, 0] == 0] = np.nan
    with np.errstate(invalid="ignore"):  # A resample may hold no answered question.
        figures = grid[:, :, :, 0] / grid[:, :, :, 1]
        if len(sets) > 1:
            pooled = grid[:, :, :, 0].sum(axis=2) / grid[:, :, :, 1].sum(axis=2)
            means = np.stack([figures.mean(axis=2), pooled], axis=2)
            figures, sets = (
                np.concatenate([figures, means], 2),
                [*sets, MEAN_OF_SETS, ALL_QUESTIONS],
            )
    if len(models) > 1:
        figures = np.concatenate([figures, figures.mean(axis=0, keepdims=True)])
        models.append(MEAN_OF_MODELS)
    return {
        (models[m], names[n], sets[s]): figures[m, n, s]
        for m, n, s in np.ndindex(figures.shape[:3])
    }


def _by_question(condition: Condition, measure: str) -> dict[Any, Array]:
    """Each question's numerator and denominator, as means over its repeats."""
    repeats = defaultdict(list)
    for row in condition.fairly_costed if measure == "tokens" else condition.labelled:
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


def _table(cells: Sequence[Cell], keys: Sequence[_Key], baseline: str) -> Table:
    measure = cells[0].measure
    spec, scale, unit = (",.0f", 1, "a question") if measure == "tokens" else (".1f", 100, "in %")

    def text(cell: Cell) -> str:
        if cell.difference is None:
            return "{} [{}, {}]".format(
                *(shown(v, spec, scale) for v in (cell.mean, cell.low, cell.high))
            )
        paired = cell.difference, cell.difference_low, cell.difference_high
        signed = (shown(value, f"+z{spec}", scale) for value in paired)
        return "{} ({} [{}, {}])".format(shown(cell.mean, spec, scale), *signed)

    texts = {(cell.model, cell.condition, cell.data): text(cell) for cell in cells}
    sets = list(dict.fromkeys(data for _, _, data in keys))
    rows = [
        [model, name, *(texts.get((model, name, data), "n/a") for data in sets)]
        for model, name in dict.fromkeys(key[:2] for key in texts)
    ]
    note = (
        f"In parentheses, the difference from {baseline}, paired by question. In brackets, 95% "
        "bootstrap intervals over each set's questions."
    )
    title = f"{measure.replace('_', ' ').capitalize()} {unit}"
    return Table(title, ["Model", "Condition", *sets], rows, note, labels=2)
