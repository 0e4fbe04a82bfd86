"""How often each condition was right, was wrong or abstained, and what it cost."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from statistics import NormalDist, median, quantiles
from typing import TypeAlias

from asyncstop import _checks
from asyncstop.experiments._reports.study import Condition, Location, Observation, Study
from asyncstop.experiments.tables import Columns, Summary, Table, shown, span

TokenPrices: TypeAlias = tuple[float, float]
"""The price of a million prompt tokens and of a million output tokens."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Metrics:
    """One condition's results. Each repeat counts; a figure that was not measured is None.

    Rates are over the `finished` and the `failed` questions, or over those of them that have a
    gold answer. Costs are over the finished ones.

    Attributes:
        finished: Questions with a result: `correct`, `wrong`, `abstained`, `unparseable` or
            `unlabelled`.
        failed: Questions whose last attempt broke. They count as not correct and not answered.
        missing: Questions that have not run yet.
        accuracy: The share that are correct.
        accuracy_low: With `accuracy_high`, its 95% Wilson interval, each question counted once.
        answered_accuracy: The share of answers given that are correct.
        coverage: The share that got an answer.
        wrong_commitment: The share that got a wrong answer.
        reliability: `accuracy` minus `wrong_commitment`.
        aurc: The mean risk along the risk-coverage curve; lower is better.
        lost_traces: How many traces of the finished questions failed even after retries.
        tokens: Output tokens a question; likewise `prompt_tokens` and `traces`. None if the
            condition cancels traces and over a tenth of its questions used another's cached traces,
            which arrive at once and so make it look cheaper.
        estimated_share: The share of `tokens` that are estimates, which no server counted.
        fresh_tokens: All output tokens that came from the model; `cached_tokens` are the rest.
        seconds_median: With `seconds_p95`, the latency of questions that used no cached trace.
            None if more than a tenth did, or for recorded samples, which have no times.
        cost_per_question: At the given prices, as if nothing had been cached.
        cost_fresh: The cost of all tokens that came from the model.
    """

    condition: str
    finished: int
    failed: int
    missing: int
    correct: int
    wrong: int
    abstained: int
    unparseable: int
    unlabelled: int
    accuracy: float | None
    accuracy_low: float | None
    accuracy_high: float | None
    answered_accuracy: float | None
    coverage: float | None
    wrong_commitment: float | None
    abstention_rate: float | None
    unparseable_rate: float | None
    reliability: float | None
    aurc: float | None
    lost_traces: int
    traces: float | None
    tokens: float | None
    estimated_share: float | None
    prompt_tokens: float | None
    fresh_tokens: int
    cached_tokens: int
    seconds_median: float | None
    seconds_p95: float | None
    cost_per_question: float | None
    cost_fresh: float | None


def evaluate(
    *runs: Location,
    prices: TokenPrices | None = None,
    extract: str | None = None,
    questions: Location | None = None,
) -> Summary[Metrics]:
    """The metrics of every condition in these run folders, which may still be running.

    Args:
        prices: The price of a million prompt tokens and of a million output tokens.
        extract: For samples that are not a run, as for `replay`; likewise `questions`.

    Raises:
        ValueError: A folder holds no run, or a damaged one.
    """
    return summarise(Study(runs, extract, questions), prices)


def summarise(study: Study, prices: TokenPrices | None) -> Summary[Metrics]:
    """`evaluate`, for a study that is already read."""
    for price in prices or ():
        _checks.within("a price", price, "[0, inf)")
    found = [_measure(condition, prices) for condition in study.conditions.values()]
    return Summary(Metrics, found, [_quality_table(found), _cost_table(found)], study.cautions())


def _measure(condition: Condition, prices: TokenPrices | None) -> Metrics:
    rows, labelled = condition.finished, condition.labelled
    counts = Counter(row.outcome for row in rows)
    correct, wrong, total = counts["correct"], counts["wrong"], len(rows) + len(condition.failed)
    accuracy = _ratio(correct, len(labelled))
    low, high = _wilson(accuracy, len({row.question for row in labelled}))
    tokens, prompts = sum(r.tokens for r in rows), sum(r.prompt_tokens for r in rows)
    fresh = tokens - sum(row.cached_tokens for row in rows)
    # Those that were resumed from the cache stay in, since they tend to be the long ones.
    costed = len(rows) if condition.fairly_costed else 0
    timed = condition.latencies
    return Metrics(
        condition=condition.label,
        finished=len(rows),
        failed=len(condition.failed),
        missing=condition.missing,
        correct=correct,
        wrong=wrong,
        abstained=counts["abstained"],
        unparseable=counts["unparseable"],
        unlabelled=counts["unlabelled"],
        accuracy=accuracy,
        accuracy_low=low,
        accuracy_high=high,
        answered_accuracy=_ratio(correct, correct + wrong),
        coverage=_ratio(correct + wrong + counts["unlabelled"], total),
        wrong_commitment=_ratio(wrong, len(labelled)),
        abstention_rate=_ratio(counts["abstained"], total),
        unparseable_rate=_ratio(counts["unparseable"], total),
        reliability=_ratio(correct - wrong, len(labelled)),
        aurc=_mean_risk(risk_coverage(labelled)),
        lost_traces=sum(row.lost_traces for row in rows),
        traces=_ratio(sum(row.traces for row in rows), costed),
        tokens=_ratio(tokens, costed),
        estimated_share=_ratio(sum(row.estimated_tokens for row in rows), costed and tokens),
        prompt_tokens=_ratio(prompts, costed) or None,
        fresh_tokens=fresh,
        cached_tokens=tokens - fresh,
        seconds_median=median(timed) if timed else None,
        seconds_p95=_95th_percentile(timed) if timed else None,
        cost_per_question=prices and _ratio(_cost(prices, prompts, tokens), costed),
        cost_fresh=prices and _cost(prices, sum(row.fresh_prompt_tokens for row in rows), fresh),
    )


def risk_coverage(labelled: Sequence[Observation]) -> list[tuple[float, float]]:
    """The coverage and risk at each threshold, highest first. Tied scores enter together."""
    answers = [(r.score or 0.0, r.outcome) for r in labelled if r.answered]
    points = []
    answered = errors = 0
    for _, tied in groupby(sorted(answers, reverse=True), key=lambda answer: answer[0]):
        outcomes = [outcome for _, outcome in tied]
        answered += len(outcomes)
        errors += outcomes.count("wrong")
        points.append((answered / len(labelled), errors / answered))
    return points


def _mean_risk(points: Sequence[tuple[float, float]]) -> float | None:
    if not points:
        return None
    steps = pairwise([(0.0, 0.0), *points])
    return sum((upto - start) * risk for (start, _), (upto, risk) in steps) / points[-1][0]


def _95th_percentile(values: Sequence[float]) -> float:
    return quantiles(values, n=20, method="inclusive")[-1] if len(values) > 1 else values[0]


def _wilson(rate: float | None, questions: int) -> tuple[float, float] | tuple[None, None]:
    # scipy's takes a whole number of successes, and a mean over repeats is not one.
    if rate is None:
        return None, None
    spread = NormalDist().inv_cdf(0.975) ** 2 / questions
    centre = (rate + spread / 2) / (1 + spread)
    half = (spread * rate * (1 - rate) + spread**2 / 4) ** 0.5 / (1 + spread)
    return max(0.0, min(rate, centre - half)), min(1.0, max(rate, centre + half))


def _ratio(part: float, whole: int) -> float | None:
    return part / whole if whole else None


def _cost(prices: TokenPrices, prompt_tokens: int, tokens: int) -> float:
    return (prompt_tokens * prices[0] + tokens * prices[1]) / 1e6


def _quality_table(metrics: Sequence[Metrics]) -> Table:
    """How often each condition was right, was wrong or abstained."""
    columns: Columns[Metrics] = {
        "Condition": lambda m: m.condition,
        "Finished": lambda m: f"{m.finished:,}",
        "Failed": lambda m: f"{m.failed:,}",
        "Accuracy": lambda m: shown(m.accuracy, ".1%"),
        "95% CI": lambda m: span(m.accuracy_low, m.accuracy_high, ".1f", 100),
        "Answered accuracy": lambda m: shown(m.answered_accuracy, ".1%"),
        "Coverage": lambda m: shown(m.coverage, ".1%"),
        "Wrong": lambda m: shown(m.wrong_commitment, ".1%"),
        "Abstained": lambda m: shown(m.abstention_rate, ".1%"),
        "Unparseable": lambda m: shown(m.unparseable_rate, ".1%"),
    }
    note = (
        "Rates are shares of the finished and the failed questions. Answered accuracy is the share "
        "of answers given that are right. Intervals are Wilson's, each question counted once."
    )
    return Table.of("Answers", columns, metrics, note)


def _cost_table(metrics: Sequence[Metrics]) -> Table:
    """What each condition took in tokens, time and money."""
    columns: Columns[Metrics] = {
        "Condition": lambda m: m.condition,
        "Traces": lambda m: shown(m.traces, ".1f"),
        "Output tokens": lambda m: "~" * bool(m.estimated_share) + shown(m.tokens, ",.0f"),
        "Estimated": lambda m: shown(m.estimated_share, ".0%"),
        "Prompt tokens": lambda m: shown(m.prompt_tokens, ",.0f"),
        "Median s": lambda m: shown(m.seconds_median, ".2f"),
        "95th pct. s": lambda m: shown(m.seconds_p95, ".2f"),
        "Total generated": lambda m: f"{m.fresh_tokens:,}",
        "Total cached": lambda m: f"{m.cached_tokens:,}",
        "Cost per 1,000": lambda m: shown(m.cost_per_question, ",.4f", 1000),
    }
    measured = {
        name: cell
        for name, cell in columns.items()
        if name == "Condition" or any(cell(m) != "n/a" for m in metrics)
    }
    note = (
        "Cancelled and dropped traces count too. Fresh and cached are totals of output tokens. "
        "Latency includes waits for a free stream. A figure is left out if it was not "
        "measured, or if the cache distorted it."
    )
    return Table.of("Cost of a question", measured, metrics, note)
