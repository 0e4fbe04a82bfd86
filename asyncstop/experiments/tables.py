"""Tables and text for a terminal, Markdown and CSV. Nothing in a cell is ever markup."""

import csv
import html
import io
import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TextIO

import rich.console
import rich.table

# Control codes, and the marks that reverse the text around them.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_MARKDOWN = re.compile(r"[\\`*_\[\]|~$#@]|:(?=//)|(?<=www)\.")
_FORMULA = re.compile(r"\s*[=+\-@]")
_NUMBER = re.compile(r"-\d+(\.\d+)?")
_NEVER_WRAPS = 2**20


@dataclass(frozen=True)
class Table:
    """Cells that are already formatted. The first `labels` columns are words, the rest figures."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    note: str = ""
    labels: int = 1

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
