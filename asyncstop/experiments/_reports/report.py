"""A report on stored runs: Markdown, one HTML page, figures and CSV."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import astuple, fields
from pathlib import Path
from typing import Any

from asyncstop.experiments._plotting import save_figure
from asyncstop.experiments._reports import figures, tables
from asyncstop.experiments._reports.analysis import Contrast, Pairs, compare
from asyncstop.experiments._reports.document import (
    Folded,
    Heading,
    Paragraph,
    Part,
    Picture,
    markdown,
    page,
)
from asyncstop.experiments._reports.markup import words, write_csv
from asyncstop.experiments._reports.metrics import Metrics, Prices, measure
from asyncstop.experiments._reports.study import Folder, Study
from asyncstop.experiments._running.store import Record

_ANSWER_COLUMNS = (
    *("id", "repeat", "question", "gold", "answer", "outcome", "error"),
    *("agreement", "confidence", "score", "tokens", "prompt_tokens", "seconds"),
)


def report(
    *folders: Folder,
    out: Folder | None = None,
    prices: Prices | None = None,
    baseline: str | None = None,
    pairs: Pairs = None,
    question: str | None = None,
    condition: str | None = None,
) -> Path:
    """Write a report on these runs, in place of any earlier one, and give the path of its page.

    Args:
        out: Where its files go. By default ``report`` in the first folder.
        prices: As for `evaluate`.
        baseline: As for `analyze`; likewise `pairs`.
        question: The id of the question whose traces are drawn. By default, the one with most
            to show.
        condition: The condition that they are taken from.

    Raises:
        ValueError: A folder holds no run, or a name or id is wrong.
        SetupError: matplotlib is not installed.
    """
    study = Study(folders)
    metrics = [measure(each, prices) for each in study.conditions.values()]
    contrasts = compare(study, baseline, pairs)
    models = ", ".join(dict.fromkeys(m.model or "A model" for m in study.manifests.values()))
    data = (Path(m.data).name or f"{m.questions:,} questions" for m in study.manifests.values())
    title = f"{models} on {', '.join(dict.fromkeys(data))}"
    parts: list[Part] = [
        Heading(title, 1),
        *(Paragraph(caution, caution=True) for caution in tables.cautions(study)),
        Heading("Results"),
        tables.quality(metrics),
        tables.cost(metrics),
        *_charts(study, metrics),
        *[Heading("Paired comparisons")] * bool(contrasts),
        *tables.paired(contrasts),
        *_example(study, question, condition),
        Heading("Settings"),
        tables.conditions(study),
        *tables.provenance(study),
    ]

    target = Path(folders[0], "report") if out is None else Path(out)
    target.mkdir(parents=True, exist_ok=True)
    for picture in (part for part in parts if isinstance(part, Picture)):
        for suffix in ("svg", "pdf"):
            save_figure(picture.figure, target / f"{picture.name}.{suffix}")
    _save(target / "metrics.csv", [f.name for f in fields(Metrics)], map(astuple, metrics))
    _save(target / "comparisons.csv", [f.name for f in fields(Contrast)], map(astuple, contrasts))
    _save(target / "answers.csv", ["condition", *_ANSWER_COLUMNS], _answers(study))
    (target / "report.md").write_text(markdown(parts), encoding="utf-8")
    (target / "report.html").write_text(page(title, parts), encoding="utf-8")
    return target / "report.html"


def _charts(study: Study, metrics: Sequence[Metrics]) -> Iterator[Part]:
    if any(m.accuracy is not None for m in metrics):
        yield Picture(
            "accuracy-tokens",
            figures.accuracy_tokens(metrics),
            "Accuracy against tokens",
            "Upper left is better. Bars are 95% intervals for each condition alone; the paired "
            "comparisons say whether two differ.",
        )
    if any(m.answered_accuracy is not None for m in metrics):
        yield Picture(
            "risk-coverage",
            figures.risk_against_coverage(study),
            "Risk against coverage",
            "Lower right is better. A marker is a condition as it ran. Its line shows what "
            "withholding the answers with the lowest agreement, or CoSQ score, would have given.",
        )


def _example(study: Study, question: str | None, condition: str | None) -> Iterator[Part]:
    if condition is not None:
        study.condition(condition)
    wanted = (
        (label, record)
        for label, record in study.records()
        if record.traces and question in (None, record.id) and condition in (None, label)
    )
    best = max(wanted, key=lambda found: _interest(found[1]), default=None)
    if best is None:
        if question is not None:
            raise ValueError(f"no question with the id {question!r} has traces to show")
        return
    label, record = best
    yield Heading("One question's traces")
    yield Paragraph(f"Question {record.id}: {record.question}")
    yield Paragraph(
        f"Under {label!r} the answer was {words(record.answer) or 'none'} ({record.outcome}). "
        f"Gold: {_gold(record) or 'none'}. It took {record.tokens:,} output tokens."
    )
    note = "Each bar runs from a trace's launch to its end, and is labelled with its answer."
    if any(trace.curve for trace in record.traces):
        note += (
            f" Curves are the mean confidence of about the last {figures.window_of(record):,} "
            "tokens; a cross marks where one was dropped."
        )
    if len(record.traces) > figures.MOST_TRACES:
        note += f" The first {figures.MOST_TRACES} of {len(record.traces)} traces are shown."
    yield Picture("timeline", figures.timeline(record), "Timeline", note)
    for trace in record.traces[: figures.MOST_TRACES]:
        said = words(trace.error or trace.answer)[:200]
        yield Folded(
            f"Trace {trace.index} {trace.status} after {trace.tokens:,} tokens"
            + (said and f": {said}"),
            "\n\n".join(filter(None, [trace.reasoning, trace.text])),
        )


def _interest(record: Record) -> tuple[object, ...]:
    """Highest for a record that shows the most of what a policy does, in the least space."""
    traces = record.traces
    return (
        record.outcome != "failed",
        any(trace.curve for trace in traces),
        not record.cached_tokens,
        len({trace.status for trace in traces}) + (len(record.tally) > 1),
        len(traces) <= 24,
        record.outcome == "correct",
        -abs(len(traces) - 12),
    )


def _gold(record: Record) -> str:
    return " | ".join(map(words, record.gold))


def _answers(study: Study) -> Iterator[list[Any]]:
    for label, record in study.records():
        cells = (_gold(record) if n == "gold" else getattr(record, n) for n in _ANSWER_COLUMNS)
        yield [label, *cells]


def _save(path: Path, header: Sequence[str], rows: Iterable[Iterable[Any]]) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        write_csv(file, header, rows)
