"""Paired tests between conditions. The question is the unit, however often it was repeated."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any, Literal, TypeAlias

import numpy as np
from scipy import stats

from asyncstop.experiments._bootstrap import interval, resampled_sums
from asyncstop.experiments._reports.study import MEASURES, Condition, Location, Observation, Study
from asyncstop.experiments.tables import Columns, Summary, Table, shown, span

Pairs: TypeAlias = Sequence[tuple[str, str]] | Literal["all"] | None

_TESTED = ("accuracy", "wrong_commitment", "tokens")
_ByRepeat: TypeAlias = dict[tuple[tuple[str, int], int], Observation]

_FEWEST_DISCORDANT = 6
"""With fewer questions that differ, no split of them gives an exact p-value under 0.05."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Contrast:
    """One measure of `condition` against `baseline`, on the questions that both have run.

    A question that failed counts as not correct. Tokens are compared where both finished, and not
    at all if `Metrics.tokens` is None for either.

    Attributes:
        measure: ``"accuracy"``, ``"wrong_commitment"`` or ``"tokens"``.
        questions: How many were paired. Each is its mean over the repeats that both have.
        difference: `mean` minus `baseline_mean`.
        low: With `high`, its 95% percentile interval from 10,000 resamples of the questions.
        wilcoxon_p: Of the two-sided signed-rank test on the questions' differences.
        only_condition: Questions where the outcome held in most of the condition's repeats and
            not of the baseline's; `only_baseline` is the reverse. None for tokens.
        mcnemar_p: Of the exact two-sided test on those two counts.
        wilcoxon_holm: With `mcnemar_holm`, the p-value corrected over this measure's pairs.
        baseline_risk: For wrong commitment, the baseline's error among its answers, which
            abstaining at random would leave as it is.
        baseline_risk_where_answered: The same, on only the questions that `condition` answered.
        estimated: For tokens, whether some on either side are estimates.
    """

    measure: str
    condition: str
    baseline: str
    questions: int
    mean: float
    baseline_mean: float
    difference: float
    low: float
    high: float
    wilcoxon_p: float
    wilcoxon_holm: float = 1.0
    only_condition: int | None = None
    only_baseline: int | None = None
    mcnemar_p: float | None = None
    mcnemar_holm: float | None = None
    baseline_risk: float | None = None
    baseline_risk_where_answered: float | None = None
    estimated: bool = False


def analyze(
    *runs: Location,
    baseline: str | None = None,
    pairs: Pairs = None,
    extract: str | None = None,
    questions: Location | None = None,
) -> Summary[Contrast]:
    """Compare conditions in accuracy, wrong commitment and tokens. The results are repeatable.

    Args:
        runs: Run folders. With several, a condition is called ``folder/name``.
        baseline: What every other condition is compared with. By default, the first.
        pairs: In place of that, each ``(condition, baseline)`` to compare, or ``"all"``.
        extract: For samples that are not a run, as for `replay`; likewise `questions`.

    Raises:
        ValueError: A name is wrong, or no two conditions share a finished question.
    """
    if contrasts := compare(Study(runs, extract, questions), baseline, pairs):
        return contrasts
    raise ValueError(
        "there is nothing to compare: that takes two conditions, in one run folder or in several, "
        "that have finished the same questions"
    )


def compare(study: Study, baseline: str | None, pairs: Pairs) -> Summary[Contrast]:
    """`analyze`, for a study that is already read. It may find nothing to compare."""
    chosen = [(study.condition(a), study.condition(b)) for a, b in _pairs(study, baseline, pairs)]
    contrasts = []
    for measure in _TESTED:
        family = [contrast for pair in chosen if (contrast := _contrast(measure, *pair))]
        wilcoxon = holm([contrast.wilcoxon_p for contrast in family])
        mcnemar = iter(holm([c.mcnemar_p for c in family if c.mcnemar_p is not None]))
        for contrast, corrected in zip(family, wilcoxon, strict=True):
            contrasts.append(
                replace(contrast, wilcoxon_holm=corrected, mcnemar_holm=next(mcnemar, None))
            )
    return Summary(Contrast, contrasts, _tables(contrasts), study.cautions())


def holm(p_values: Sequence[float]) -> list[float]:
    """Holm's adjusted p-values, in the order given."""
    adjusted, highest = list(p_values), 0.0
    for rank, index in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        highest = adjusted[index] = min(1.0, max(highest, (len(p_values) - rank) * p_values[index]))
    return adjusted


def _pairs(study: Study, baseline: str | None, pairs: Pairs) -> list[tuple[str, str]]:
    if pairs and baseline is not None:
        raise ValueError("give a baseline or pairs, not both")
    if pairs == "all":
        return [(later, earlier) for earlier, later in combinations(study.conditions, 2)]
    if isinstance(pairs, str) or any(len(set(pair)) != 2 for pair in pairs or ()):
        raise ValueError(f"each pair must name two different conditions, unlike {pairs!r}")
    if pairs:
        return list(dict.fromkeys((ours, theirs) for ours, theirs in pairs))
    first = next(iter(study.conditions)) if baseline is None else study.condition(baseline).label
    return [(label, first) for label in study.conditions if label != first]


def _contrast(measure: str, condition: Condition, baseline: Condition) -> Contrast | None:
    ours, theirs = (
        {(r.question, r.repeat): r for r in side.measured(measure)}
        for side in (condition, baseline)
    )
    ours, theirs = _repeated(ours, theirs), _repeated(theirs, ours)
    shared = sorted(ours.keys() & theirs.keys())
    if not shared:
        return None
    repeats = defaultdict(list)
    for key in shared:
        repeats[key[0]].append([MEASURES[measure](side[key])[0] for side in (ours, theirs)])
    mine, base = np.array([np.mean(values, axis=0) for values in repeats.values()]).T
    differences = np.round(mine - base, 12)  # So that 1 - 2/3 ties with 1/3.
    changed = differences[differences != 0]
    sums = resampled_sums(differences, np.random.default_rng(0))
    difference, low, high = interval(sums / len(differences))
    own: dict[str, Any] = {}  # The fields that only some measures have.
    if measure == "tokens":
        own["estimated"] = any(side[k].estimated_tokens for side in (ours, theirs) for k in shared)
    else:
        gained = own["only_condition"] = int(np.sum((mine > 0.5) & (base <= 0.5)))
        lost = own["only_baseline"] = int(np.sum((mine <= 0.5) & (base > 0.5)))
        differ = gained + lost
        own["mcnemar_p"] = float(stats.binomtest(gained, differ).pvalue) if differ else 1.0
    if measure == "wrong_commitment":
        own["baseline_risk"] = _risk(theirs[k] for k in shared)
        own["baseline_risk_where_answered"] = _risk(theirs[k] for k in shared if ours[k].answered)
    return Contrast(
        measure=measure,
        condition=condition.label,
        baseline=baseline.label,
        questions=len(differences),
        mean=float(mine.mean()),
        baseline_mean=float(base.mean()),
        difference=difference,
        low=low,
        high=high,
        wilcoxon_p=float(stats.wilcoxon(changed).pvalue) if len(changed) > 1 else 1.0,
        **own,
    )


def _repeated(side: _ByRepeat, other: _ByRepeat) -> _ByRepeat:
    """Pairs a condition that ran each question once with each of the other's repeats."""
    if any(repeat for _, repeat in side):
        return side
    return {(asked, repeat): side[asked, 0] for asked, repeat in other if (asked, 0) in side}


def _risk(rows: Iterable[Observation]) -> float | None:
    answers = [row.outcome for row in rows if row.answered]
    return answers.count("wrong") / len(answers) if answers else None


def _tables(contrasts: Sequence[Contrast]) -> list[Table]:
    """A table for each measure. Wrong commitment is left out where it only mirrors accuracy."""
    accuracy, wrong, tokens = ([c for c in contrasts if c.measure == name] for name in _TESTED)
    if all(abs(a.difference + w.difference) < 1e-9 for a, w in zip(accuracy, wrong, strict=True)):
        wrong = []
    pair: Columns[Contrast] = {
        "Condition": lambda c: c.condition,
        "Baseline": lambda c: c.baseline,
        "Questions": lambda c: f"{c.questions:,}",
    }
    wilcoxon: Columns[Contrast] = {"Wilcoxon p": lambda c: _p(c.wilcoxon_holm)}
    rates = pair | {
        "Difference": lambda c: shown(c.difference, "+.1f", 100),
        "95% CI": lambda c: span(c.low, c.high, "+.1f", 100),
        "More / fewer": lambda c: f"{c.only_condition} / {c.only_baseline}",
        "McNemar p": lambda c: _p(c.mcnemar_holm),
        **wilcoxon,
    }
    risks = rates | {
        "Baseline risk": lambda c: shown(c.baseline_risk, ".1%"),
        "where answered": lambda c: shown(c.baseline_risk_where_answered, ".1%"),
    }
    counts = pair | {
        "Difference": lambda c: f"{'~' * c.estimated}{c.difference:+,.0f}",
        "95% CI": lambda c: span(c.low, c.high, "+,.0f"),
        "Ratio": lambda c: f"{c.mean / c.baseline_mean:.2f}" if c.baseline_mean else "n/a",
        **wilcoxon,
    }
    on_rates = (
        "Condition minus baseline, with an uncorrected bootstrap interval. More / fewer "
        "counts the questions that only the condition, and only the baseline, got right."
    )
    if any((c.only_condition or 0) + (c.only_baseline or 0) < _FEWEST_DISCORDANT for c in accuracy):
        on_rates += f" With under {_FEWEST_DISCORDANT} of them, McNemar's p cannot reach 0.05."
    on_risks = (
        "The last columns are the baseline's error among its answers: on all questions, as random "
        "abstention would leave it, and on those that the condition answered."
    )
    tables = [
        Table.of("Accuracy in points, with Holm-corrected p", rates, accuracy, on_rates, 2),
        Table.of("Wrong answers in points, with Holm-corrected p", risks, wrong, on_risks, 2),
        Table.of("Output tokens a question, with Holm-corrected p", counts, tokens, "", 2),
    ]
    return [table for table in tables if table.rows]


def _p(value: float | None) -> str:
    return "<0.001" if value is not None and value < 0.001 else shown(value, ".3f")
