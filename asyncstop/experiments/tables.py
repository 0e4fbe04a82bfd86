"""Tables for a terminal, Markdown, LaTeX, HTML and CSV. Nothing in a cell is ever markup."""

import csv
import html
import io
import json
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, astuple, dataclass, fields
from importlib import import_module
from typing import TYPE_CHECKING, Any, Self, TextIO, TypeAlias, TypeVar

import rich.console
import rich.table

from asyncstop.results import html_table

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

_T = TypeVar("_T")
_Item = TypeVar("_Item", bound="DataclassInstance")

Columns: TypeAlias = dict[str, Callable[[_T], str]]
"""Each heading, and the function that gives an item's cell under it."""

# Control codes, and the marks that reverse the text around them.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_MARKDOWN = re.compile(r"[\\`*_\[\]|~$#@]|:(?=//)|(?<=www)\.")
_FORMULA = re.compile(r"\s*[=+\-@]")
_NUMBER = re.compile(r"-\d+(\.\d+)?")
_NEVER_WRAPS = 2**20
_LATEX = str.maketrans(
    {char: f"\\{char}" for char in "&%$#_{}"}
    | {char: f"{{{char}}}" for char in "[*"}  # After a line break, these would be its arguments.
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
)


@dataclass(frozen=True)
class Table:
    """Cells that are already formatted. The first `labels` columns are words, the rest figures."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    note: str = ""
    labels: int = 1

    @classmethod
    def of(
        cls, title: str, columns: Columns[_T], items: Iterable[_T], note: str = "", labels: int = 1
    ) -> Self:
        """A row for each of `items`, from a function for each column."""
        rows = [[cell(item) for cell in columns.values()] for item in items]
        return cls(title, list(columns), rows, note, labels)

    def as_text(self) -> str:
        """Aligned columns, one line for each row, so that other programs can filter them."""
        table = rich.table.Table(box=None, show_header=bool(self.header), padding=(0, 0, 0, 2))
        for column, heading in enumerate(self.header):
            table.add_column(one_line(heading), justify="left" if column < self.labels else "right")
        for row in self.rows:
            table.add_row(*map(one_line, row))
        text = io.StringIO()
        plain: dict[str, Any] = {"color_system": None, "markup": False, "emoji": False}
        console = rich.console.Console(file=text, width=_NEVER_WRAPS, force_jupyter=False, **plain)
        console.print(table)
        return "\n".join([self.title, *map(str.rstrip, text.getvalue().splitlines())])

    def as_markdown(self) -> str:
        """A pipe table under its title."""
        rule = ["---" if column < self.labels else "--:" for column in range(len(self.header))]
        header, *rows = (map(to_markdown, row) for row in (self.header, *self.rows))
        body = "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *rows))
        return f"**{to_markdown(self.title)}.** {to_markdown(self.note)}".rstrip() + f"\n\n{body}"

    def as_latex(self) -> str:
        """A ``table`` environment, which needs the booktabs package."""
        header, *rows = (
            " & ".join(map(_to_latex, row)) + r" \\" for row in (self.header, *self.rows)
        )
        alignment = "l" * self.labels + "r" * (len(self.header) - self.labels)
        caption = _to_latex(f"{self.title}. {self.note}")
        lines = [
            *(r"\begin{table}", r"\centering", rf"\caption{{{caption}}}"),
            *(rf"\begin{{tabular}}{{{alignment}}}", r"\toprule", header, r"\midrule", *rows),
            *(r"\bottomrule", r"\end{tabular}", r"\end{table}"),
        ]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        return html_table(self.title, self.header, self.rows, self.note)


class Summary(list[_Item]):
    """A list of dataclasses that also prints, and shows in a notebook, as tables.

    Attributes:
        cautions: What to know before trusting the figures.
    """

    def __init__(
        self, kind: type, items: Iterable[_Item], tables: Sequence[Table], cautions: Sequence[str]
    ) -> None:
        super().__init__(items)
        self._columns = [field.name for field in fields(kind)]
        self.tables, self.cautions = tables, cautions

    def as_text(self) -> str:
        """The tables, in aligned columns."""
        return "\n\n".join(table.as_text() for table in self.tables)

    def as_latex(self) -> str:
        """The tables, for a document that uses the booktabs package."""
        return "\n\n".join(table.as_latex() for table in self.tables)

    def as_json(self) -> str:
        """An array with every field of each item."""
        return json.dumps([asdict(item) for item in self], indent=2) + "\n"

    def as_csv(self) -> str:
        """A header, and a row with every field of each item."""
        write_csv(text := io.StringIO(), self._columns, map(astuple, self))
        return text.getvalue()

    def to_pandas(self) -> Any:
        """The rows of `as_csv` as a DataFrame. It needs pandas."""
        return import_module("pandas").DataFrame(map(astuple, self), columns=self._columns)

    def __str__(self) -> str:
        return "\n".join([self.as_text(), *map(one_line, self.cautions)])

    def _repr_html_(self) -> str:
        cautions = (
            f'<p class="tex2jax_ignore mathjax_ignore">{html.escape(each)}</p>'
            for each in self.cautions
        )
        return "".join([*(table._repr_html_() for table in self.tables), *cautions])


def shown(value: float | None, spec: str, scale: float = 1) -> str:
    """`value` times `scale` in the format `spec`, or ``n/a``."""
    return "n/a" if value is None else format(value * scale, spec)


def span(low: float | None, high: float | None, spec: str, scale: float = 1) -> str:
    """An interval, formatted as by `shown`."""
    return "n/a" if low is None else f"{shown(low, spec, scale)} to {shown(high, spec, scale)}"


def words(value: Any) -> str:
    """An answer or other JSON value as text; None is empty."""
    if value is None or isinstance(value, str):
        return _UNSAFE.sub("\ufffd", (value or "").replace("\r\n", "\n"))
    return words(json.dumps(value, ensure_ascii=False))


def one_line(text: str) -> str:
    """`text` with each run of white space as one space."""
    return " ".join(words(text).split())


def to_markdown(text: str) -> str:
    """`text` for a table cell, or for the middle of a line."""
    return _MARKDOWN.sub(r"\\\g<0>", html.escape(one_line(text), quote=False))


def _to_latex(text: str) -> str:
    return one_line(text).translate(_LATEX)


def write_csv(file: TextIO, header: Sequence[str], rows: Iterable[Iterable[Any]]) -> None:
    """Write rows of JSON values. Text that a spreadsheet would run gets a leading apostrophe."""
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(header)
    writer.writerows(map(_cell, row) for row in rows)


def _cell(value: Any) -> object:
    if isinstance(value, int | float):
        return value
    text = words(value)
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text
