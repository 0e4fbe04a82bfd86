"""A report on stored runs: Markdown, one HTML page, figures, JSON and CSV."""

import html
from collections.abc import Iterator, Sequence
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
from markdown_it import MarkdownIt

from asyncstop.experiments._plotting import figure_svg, save_figure
from asyncstop.experiments._reports import figures
from asyncstop.experiments._reports.analysis import Pairs, compare
from asyncstop.experiments._reports.metrics import Metrics, TokenPrices, summarise
from asyncstop.experiments._reports.study import Condition, Location, Study
from asyncstop.experiments._running.store import Record
from asyncstop.experiments.tables import Table, to_markdown, words, write_csv

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_PAGE = """<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{title}</title>
<style>
{style}</style>
</head>
<body>
{body}</body>
</html>
"""
_ANSWER_COLUMNS = (
    *("id", "repeat", "question", "gold", "answer", "outcome", "error"),
    *("agreement", "confidence", "score", "tokens", "prompt_tokens", "seconds"),
)


def report(
    *runs: Location,
    out: Location | None = None,
    prices: TokenPrices | None = None,
    baseline: str | None = None,
    pairs: Pairs = None,
    question: str | None = None,
    condition: str | None = None,
    extract: str | None = None,
    questions: Location | None = None,
) -> Path:
    """Write a report on these runs, in place of any earlier one, and give the path of its page.

    In a notebook, that path displays as the page.

    Args:
        out: Where its files go. By default ``report`` in the first folder, or ``FILE.report``.
        prices: As for `evaluate`.
        baseline: As for `analyze`; likewise `pairs`.
        question: The id of the question whose traces are drawn. By default, the one with most
            to show.
        condition: The condition whose traces are drawn.
        extract: For samples that are not a run, as for `replay`; likewise `questions`.

    Raises:
        ValueError: A folder holds no run, or a name or id is wrong.
        SetupError: matplotlib is not installed.
    """
    study = Study(runs, extract, questions)
    metrics = summarise(study, prices)
    tests = compare(study, baseline, pairs)
    models = ", ".join(dict.fromkeys(m.model or "A model" for m in study.manifests.values()))
    data = (Path(m.data).name or f"{m.questions:,} questions" for m in study.manifests.values())
    title = f"{models} on {', '.join(dict.fromkeys(data))}"
    document = _Document(title)
    document.add(*(f"> {to_markdown(caution)}" for caution in metrics.cautions))
    document.add("## Results", *metrics.tables)
    _add_charts(document, study, metrics)
    if tests.tables:
        document.add("## Paired comparisons", *tests.tables)
    if example := _example(study, question, condition):
        _add_example(document, *example)
    document.add("## Settings", _conditions(study), *_provenance(study))

    first = Path(runs[0])
    target = Path(out or (first / "report" if first.is_dir() else f"{first}.report"))
    target.mkdir(parents=True, exist_ok=True)
    document.save(target)
    for name, summary in (("metrics", metrics), ("comparisons", tests)):
        (target / f"{name}.csv").write_text(summary.as_csv(), encoding="utf-8", newline="")
        (target / f"{name}.json").write_text(summary.as_json(), encoding="utf-8")
    with (target / "answers.csv").open("w", encoding="utf-8", newline="") as file:
        write_csv(file, ["condition", *_ANSWER_COLUMNS], _answers(study))
    return _PagePath(target / "report.html")


class _PagePath(type(Path())):  # type: ignore[misc]  # `Path` takes subclasses from Python 3.12.
    """The path of a report's page, which a notebook displays in a frame."""

    def _repr_html_(self) -> str | None:
        if self.suffix != ".html":  # A path that was derived from it.
            return None
        source = html.escape(self.read_text(encoding="utf-8"))
        return f'<iframe sandbox srcdoc="{source}" width="100%" height="800"></iframe>'


class _Document:
    """A report in Markdown, and as one HTML page that may run no script and load nothing."""

    def __init__(self, title: str) -> None:
        self._title = title
        self._render = MarkdownIt("commonmark", {"html": False}).enable("table").render
        self._markdown: list[str] = []
        self._html: list[str] = []
        self._figures: dict[str, tuple[Figure, str]] = {}
        self.add(f"# {to_markdown(title)}")

    def add(self, *blocks: str | Table) -> None:
        """Add tables or Markdown. Users' text in Markdown must go through `to_markdown`."""
        for block in blocks:
            self._markdown.append(block if isinstance(block, str) else block.as_markdown())
            self._html.append(self._render(self._markdown[-1]))

    def add_figure(self, name: str, figure: "Figure", title: str, note: str) -> None:
        svg = figure_svg(figure)
        figure.set_layout_engine("none")  # Laying it out again would double each format's time.
        self._figures[name] = figure, svg
        caption = f"**{title}.** {to_markdown(note)}"
        self._markdown.append(f"![{title}]({name}.svg)\n\n{caption}")
        inline = f'<svg role="img" aria-label="{title}"' + svg.partition("<svg")[2]
        self._html.append(f"<figure>{inline}{self._render(caption)}</figure>\n")

    def add_details(self, summary: str, text: str) -> None:
        """Add a line that, on the page, opens to show `text`."""
        self._markdown.append(f"- {to_markdown(summary)}")
        summary, text = html.escape(words(summary)), html.escape(words(text))
        self._html.append(f"<details><summary>{summary}</summary><pre>{text}</pre></details>\n")

    def save(self, folder: Path) -> None:
        for name, (figure, svg) in self._figures.items():
            (folder / f"{name}.svg").write_text(svg, encoding="utf-8")
            for suffix in ("pdf", "png"):
                save_figure(figure, folder / f"{name}.{suffix}")
        (folder / "report.md").write_text("\n\n".join(self._markdown) + "\n", encoding="utf-8")
        style = files(__package__).joinpath("report.css").read_text(encoding="utf-8")
        title = html.escape(words(self._title))
        page = _PAGE.format(title=title, style=style, body="".join(self._html))
        (folder / "report.html").write_text(page, encoding="utf-8")


def _add_charts(document: _Document, study: Study, metrics: Sequence[Metrics]) -> None:
    if any(m.accuracy is not None and m.tokens is not None for m in metrics):
        document.add_figure(
            "accuracy-tokens",
            figures.accuracy_tokens(metrics),
            "Accuracy against tokens",
            "Upper left is better. Bars are 95% intervals for each condition alone; the paired "
            "comparisons say whether two differ.",
        )
    if any(m.answered_accuracy is not None for m in metrics):
        document.add_figure(
            "risk-coverage",
            figures.risk_against_coverage(study),
            "Risk against coverage",
            "Lower right is better. A marker is a condition as it ran. Its line shows what "
            "withholding the answers with the lowest agreement, or CoSQ score, would have given.",
        )


def _add_example(document: _Document, label: str, record: Record) -> None:
    outcome = (
        f"Under {label!r} the answer was {words(record.answer) or 'none'} ({record.outcome}). "
        f"Gold: {_gold(record) or 'none'}. It took {record.tokens:,} output tokens."
    )
    asked = f"Question {record.id}: {record.question}"
    document.add("## One question's traces", to_markdown(asked), to_markdown(outcome))
    note = "Each bar is one trace, labelled with its answer."
    if any(trace.curve for trace in record.traces):
        note += (
            f" Curves are the mean confidence of about the last {figures.window_of(record):,} "
            "tokens; a cross marks where one was dropped."
        )
    if len(record.traces) > figures.MOST_TRACES:
        note += f" The first {figures.MOST_TRACES} of {len(record.traces)} traces are shown."
    document.add_figure("timeline", figures.timeline(record), "Timeline", note)
    for number, prompt in enumerate(record.prompts, 1):
        turns = (f"{message.get('role')}: {words(message.get('content'))}" for message in prompt)
        document.add_details(f"Prompt {number}, as sent", "\n\n".join(turns))
    for trace in record.traces[: figures.MOST_TRACES]:
        said = words(trace.error or trace.answer)[:200]
        ending = f"Trace {trace.index} {trace.status} after {trace.tokens:,} tokens"
        text = "\n\n".join(filter(None, [trace.reasoning, trace.text]))
        document.add_details(f"{ending}: {said}" if said else ending, text)


def _example(study: Study, question: str | None, label: str | None) -> tuple[str, Record] | None:
    """The record whose traces are drawn, and its condition's label."""
    if label is not None:
        study.condition(label)
    wanted = (
        (own, record)
        for own, record in study.records()
        if record.traces and question in (None, record.id) and label in (None, own)
    )
    best = max(wanted, key=lambda found: _interest(found[1]), default=None)
    if best is None and question is not None:
        raise ValueError(f"no question with the id {question!r} has traces to show")
    return best


def _interest(record: Record) -> tuple[object, ...]:
    """Ranks records as examples: highest for one that shows most of a policy in the least space."""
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
        cells = {name: getattr(record, name) for name in _ANSWER_COLUMNS}
        unmeasured = {name: None for name in ("seconds", "prompt_tokens") if not cells[name]}
        yield [label, *(cells | unmeasured | {"gold": _gold(record)}).values()]


def _conditions(study: Study) -> Table:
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


def _provenance(study: Study) -> list[Table]:
    """Where each run came from."""
    tables = []
    for path, manifest in study.manifests.items():
        git = manifest.git or {}
        facts = {
            "Started": manifest.created if manifest.versions else None,  # Samples have no date.
            "Extended": ", ".join(each["created"] for each in manifest.extended),
            "Data": manifest.data,
            "Questions": f"{manifest.questions:,}",
            "Repeats": manifest.repeats,
            "Seed": manifest.seed if manifest.versions else None,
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
