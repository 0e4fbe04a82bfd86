"""The columns of each table that the commands print and the report shows."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec

from asyncstop.experiments._reports.metrics import Metrics
from asyncstop.experiments._reports.study import Condition, Study
from asyncstop.experiments.tables import Table, words

if TYPE_CHECKING:
    from asyncstop.experiments._reports.analysis import Contrast

_T = TypeVar("_T")
_Columns = dict[str, Callable[[_T], str]]

_NOTHING = "n/a"
_FEWEST_DISCORDANT = 6
"""With fewer questions that differ, no split of them gives an exact p-value under 0.05."""


def quality(metrics: Sequence[Metrics]) -> Table:
    """How often each condition was right, wrong or silent."""
    columns: _Columns[Metrics] = {
        "Condition": lambda m: m.condition,
        "Finished": lambda m: f"{m.finished:,}",
        "Failed": lambda m: f"{m.failed:,}",
        "Accuracy": lambda m: _show(m.accuracy, ".1%"),
        "95% CI": lambda m: _span(m.accuracy_low, m.accuracy_high, ".1f", 100),
        "Answered accuracy": lambda m: _show(m.answered_accuracy, ".1%"),
        "Coverage": lambda m: _show(m.coverage, ".1%"),
        "Wrong": lambda m: _show(m.wrong_commitment, ".1%"),
        "Abstained": lambda m: _show(m.abstention_rate, ".1%"),
        "Unparseable": lambda m: _show(m.unparseable_rate, ".1%"),
    }
    note = (
        "Rates are shares of the finished and the failed questions. Answered accuracy is the share "
        "of answers given that are right. Intervals are Wilson's, each question counted once."
    )
    return _table("Answers", columns, metrics, note)


def cost(metrics: Sequence[Metrics]) -> Table:
    """What each condition took in tokens, time and money."""
    columns: _Columns[Metrics] = {
        "Condition": lambda m: m.condition,
        "Traces": lambda m: _show(m.traces, ".1f"),
        "Output tokens": lambda m: "~" * bool(m.estimated_share) + _show(m.tokens, ",.0f"),
        "Estimated": lambda m: _show(m.estimated_share, ".0%"),
        "Prompt tokens": lambda m: _show(m.prompt_tokens, ",.0f"),
        "Median s": lambda m: _show(m.seconds_median, ".2f"),
        "95th pct. s": lambda m: _show(m.seconds_p95, ".2f"),
        "Fresh, in all": lambda m: f"{m.fresh_tokens:,}",
        "Cached, in all": lambda m: f"{m.cached_tokens:,}",
    }
    if any(m.cost_fresh is not None for m in metrics):
        columns["Price of 1,000"] = lambda m: _show(m.cost_per_question, ",.4f", 1000)
    note = (
        "Cancelled and dropped traces count too. Fresh and cached are totals of output tokens. "
        "Latency includes waits for a free stream. A figure is n/a where the cache shrank it."
    )
    return _table("Cost of a question", columns, metrics, note)


def paired(contrasts: Sequence["Contrast"]) -> list[Table]:
    """A table for each measure. Wrong commitment is left out where it only mirrors accuracy."""
    accuracy, wrong, tokens = (
        [c for c in contrasts if c.measure == name]
        for name in ("accuracy", "wrong_commitment", "tokens")
    )
    if all(abs(a.difference + w.difference) < 1e-9 for a, w in zip(accuracy, wrong, strict=True)):
        wrong = []
    pair: _Columns[Contrast] = {
        "Condition": lambda c: c.condition,
        "Baseline": lambda c: c.baseline,
        "Questions": lambda c: f"{c.questions:,}",
    }
    wilcoxon: _Columns[Contrast] = {"Wilcoxon p": lambda c: _p(c.wilcoxon_holm)}
    rates = pair | {
        "Difference": lambda c: _show(c.difference, "+.1f", 100),
        "95% CI": lambda c: _span(c.low, c.high, "+.1f", 100),
        "More / fewer": lambda c: f"{c.only_condition} / {c.only_baseline}",
        "McNemar p": lambda c: _p(c.mcnemar_holm),
        **wilcoxon,
    }
    risks = rates | {
        "Baseline risk": lambda c: _show(c.baseline_risk, ".1%"),
        "where answered": lambda c: _show(c.baseline_risk_where_answered, ".1%"),
    }
    counts = pair | {
        "Difference": lambda c: f"{'~' * c.estimated}{c.difference:+,.0f}",
        "95% CI": lambda c: _span(c.low, c.high, "+,.0f"),
        "Ratio": lambda c: f"{c.mean / c.baseline_mean:.2f}" if c.baseline_mean else _NOTHING,
        **wilcoxon,
    }
    on_rates = (
        "The condition less its baseline, with an uncorrected bootstrap interval. More / fewer "
        "counts the questions that only the condition, and only the baseline, got right."
    )
    if any((c.only_condition or 0) + (c.only_baseline or 0) < _FEWEST_DISCORDANT for c in accuracy):
        on_rates += f" With under {_FEWEST_DISCORDANT} of them, McNemar's p cannot reach 0.05."
    on_risks = (
        "The last columns are the baseline's error among its answers: on all questions, as random "
        "abstention would leave it, and on those that the condition answered."
    )
    tables = [
        _table("Accuracy in points, with Holm-corrected p", rates, accuracy, on_rates, 2),
        _table("Wrong answers in points, with Holm-corrected p", risks, wrong, on_risks, 2),
        _table("Output tokens a question, with Holm-corrected p", counts, tokens, "", 2),
    ]
    return [table for table in tables if table.rows]


def conditions(study: Study) -> Table:
    """What each condition set."""

    def described(condition: Condition) -> str:
        settings: dict[str, Any] = {"strategy": condition.strategy.strategy}
        settings |= msgspec.to_builtins(condition.strategy)
        settings |= settings.pop("sampling", {})
        if preamble := settings.get("preamble"):
            settings["preamble"] = f"{len(preamble)} messages"
        return ", ".join(
            f"{name}={words(value) or repr(value)}" for name, value in settings.items()
        )

    rows = [(label, described(condition)) for label, condition in study.conditions.items()]
    return Table("Conditions", ("Condition", "Settings"), rows, labels=2)


def provenance(study: Study) -> list[Table]:
    """Where each run came from."""
    tables = []
    for path, manifest in study.manifests.items():
        git = manifest.git or {}
        facts = {
            "Started": manifest.created,
            "Extended": ", ".join(each["created"] for each in manifest.extended),
            "Data": manifest.data,
            "Questions": f"{manifest.questions:,}",
            "Repeats": manifest.repeats,
            "Seed": manifest.seed,
            "Model": manifest.model,
            "Revision": manifest.revision,
            "Endpoint": manifest.endpoint,
            "Versions": ", ".join(map(" ".join, manifest.versions.items())),
            "Git commit": f"{git.get('commit', '')}{', with changes' if git.get('dirty') else ''}",
            **{f"SHA-256 of {name}": digest for name, digest in manifest.hashes.items()},
        }
        rows = [(name, str(fact)) for name, fact in facts.items() if fact not in (None, "")]
        tables.append(Table(f"Run {path.name}", ("Setting", "Value"), rows, labels=2))
    return tables


def _table(
    title: str, columns: _Columns[_T], items: Sequence[_T], note: str, labels: int = 1
) -> Table:
    rows = [[cell(item) for cell in columns.values()] for item in items]
    return Table(title, list(columns), rows, note, labels)


def _show(value: float | None, spec: str, scale: float = 1) -> str:
    return _NOTHING if value is None else format(value * scale, spec)


def _span(low: float | None, high: float | None, spec: str, scale: float = 1) -> str:
    return _NOTHING if low is None else f"{_show(low, spec, scale)} to {_show(high, spec, scale)}"


def _p(value: float | None) -> str:
    return "<0.001" if value is not None and value < 0.001 else _show(value, ".3f")
