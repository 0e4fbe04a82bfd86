"""Rows from a grid of cells: CSV, TSV or a workbook, with a title above the header or not."""

import csv
import io
import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress
from datetime import datetime, time
from itertools import islice
from typing import Any, TypeAlias

from asyncstop import _checks
from asyncstop.experiments._data import names
from asyncstop.experiments._data.names import Layout
from asyncstop.experiments._data.rows import MAX_BYTES, TOO_LARGE, as_text

_TITLE_LINES = 50
_SEPARATORS = "\x1f,;\t|"  # The first is in no file, so a lone column keeps its commas.

_Lines: TypeAlias = Iterable[tuple[str, Sequence[str]]]
"""Each line's number, in words, and its cells."""

_Rows: TypeAlias = list[tuple[str, dict[str, str]]]


def csv_rows(text: str, layout: Layout) -> _Rows:
    """The rows of a table whose cells are between commas, semicolons, tabs or bars."""
    if layout.columns:
        skipped, separator = 0, _separator_for(len(layout.columns), text)
    else:
        skipped, separator = _find_header(text, layout)
    rows = _under_header(_lines(text, skipped, separator), layout, separator)
    gold_columns = [names.plain(layout.gold)] if layout.gold else names.GOLD
    if separator in ";\t":
        for location, row in rows:
            for heading in row:
                if names.plain(heading) in gold_columns:
                    row[heading] = _with_decimal_point(row[heading], separator, location)
    return rows


def workbook_rows(data: bytes, layout: Layout) -> _Rows:
    """The rows of the sheet that `layout` names, or else of the one sheet that has questions."""
    sheets = _sheets(data)
    if layout.split is not None:
        if layout.split not in sheets:
            raise ValueError(f"there is no sheet {layout.split!r}, only {', '.join(sheets)}")
        sheets = {layout.split: sheets[layout.split]}
    found = {}
    for name, lines in sheets.items():
        ranks = [_header_rank(cells, layout) for _, cells in lines[:_TITLE_LINES]]
        if lines and (layout.columns or any(ranks)):
            found[name] = lines if layout.columns else lines[ranks.index(max(ranks)) :]
    if len(found) > 1:
        raise ValueError(f"the sheets {', '.join(found)} all have questions: pass --split SHEET")
    if not found:
        first = next((", ".join(lines[0][1]) for lines in sheets.values() if lines), "")
        raise _no_header(first, layout)
    return _under_header(found.popitem()[1], layout)


def _under_header(lines: _Lines, layout: Layout, separator: str | None = None) -> _Rows:
    lines = iter(lines)
    location, header = ("--columns", layout.columns) if layout.columns else next(lines)
    read = _read_columns(header, layout)
    if len(set(read)) < len(read):
        raise ValueError(f"{location}: a column is named twice in {', '.join(header)}")
    rows = []
    for location, cells in lines:
        if separator and any(cells[len(header) :]):
            raise ValueError(
                f"{location}: {len(cells)} cells under {len(header)} headings; "
                f"put a cell that holds {separator!r} in double quotes"
            )
        if separator and len(cells) == 1 < len(header) and cells[0]:
            raise ValueError(f"{location}: there is no {separator!r} in {cells[0]!r:.60}")
        if any(cells) and list(cells) != list(header):
            rows.append((location, dict(zip(header, cells, strict=False))))
    return rows


def _read_columns(header: Sequence[str], layout: Layout) -> list[str]:
    """The plain names of those of these columns that would be read."""
    own = {*map(names.plain, names.named_columns(layout)), *names.question_columns(layout)}
    return [name for name in map(names.plain, header) if name in own or names.is_known(name)]


def _header_rank(cells: Sequence[str], layout: Layout) -> int:
    """How many of these cells are known headings; 0 if none names the question."""
    read = set(_read_columns(cells, layout))
    return len(read) if read & names.question_columns(layout) else 0


def _no_header(first: str, layout: Layout) -> ValueError:
    wanted = sorted(names.question_columns(layout)) if layout.prompt else names.QUESTION
    return ValueError(
        f"no header row has a column named one of {', '.join(wanted)}. The first row is "
        f"{first.strip()!r:.200}. If that is the header, say which columns to read, as in "
        "--prompt '{COLUMN}' --gold COLUMN. If there is no header, name the columns, as in "
        "--columns question,A,B,C,D,answer"
    )


def _find_header(text: str, layout: Layout) -> tuple[int, str]:
    """How many lines come before the header, and its separator."""
    best, found = 0, None
    for skipped, line in enumerate(islice(io.StringIO(text), _TITLE_LINES)):
        for separator in _SEPARATORS:
            with suppress(csv.Error):
                [cells] = csv.reader([line], delimiter=separator, skipinitialspace=True)
                if (rank := _header_rank(cells, layout)) > best:
                    best, found = rank, (skipped, separator)
    if found is None:
        raise _no_header(text.lstrip().partition("\n")[0], layout)
    return found


def _separator_for(count: int, text: str) -> str:
    for separator in _SEPARATORS:
        with suppress(ValueError):
            lines = (cells for _, cells in _lines(text, 0, separator) if any(cells))
            if all(len(cells) == count for cells in islice(lines, 3)):
                return separator
    raise ValueError(f"--columns has {count} names, but the first rows have another cell count")


def _lines(text: str, skipped: int, separator: str) -> Iterator[tuple[str, list[str]]]:
    lines = islice(io.StringIO(text), skipped, None)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    line = skipped + 1
    try:
        for cells in reader:
            yield f"line {line}", [cell.strip() for cell in cells]
            line = skipped + 1 + reader.line_num
    except csv.Error as error:
        raise ValueError(f"line {line}: {error}; is a double quote left open?") from None


def _with_decimal_point(cell: str, separator: str, location: str) -> str:
    """Semicolons imply a decimal comma. Tabs do not: spreadsheets of every language write them."""
    if separator == "\t":
        if re.fullmatch(r"-?\d+,\d\d?", cell):
            ways = f"{cell.replace(',', '.')} or {cell.replace(',', ', ')}"
            raise ValueError(f"{location}: {cell} could be a decimal or a list; write {ways}")
    elif re.fullmatch(r"-?[1-9]\d{0,2}[.,]\d{3}", cell):
        ways = f"{cell[:-4]}{cell[-3:]} or {cell[:-4]}.{cell[-3:]}0"
        raise ValueError(f"{location}: {cell} could be a whole number or a decimal; write {ways}")
    elif re.fullmatch(r"-?(\d+,\d+|[1-9]\d{0,2}([.\s]\d{3})+(,\d+)?)", cell):
        return re.sub(r"[.\s]", "", cell).replace(",", ".")
    return cell


def _sheets(data: bytes) -> dict[str, list[tuple[str, list[str]]]]:
    """The rows that are not empty in each sheet of a workbook."""
    openpyxl = _checks.installed("openpyxl", extra="data")
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_BYTES:
                raise ValueError(TOO_LARGE)
            # openpyxl's quick way of reading does not see merged cells.
            pages = (name for name in archive.namelist() if name.startswith("xl/worksheets/"))
            plain = not any(b"<mergeCell " in archive.read(name) for name in pages)
        with warnings.catch_warnings(action="ignore"):  # Of styles and the like, which it drops.
            book = openpyxl.load_workbook(io.BytesIO(data), read_only=plain, data_only=True)
            with closing(book):
                return {sheet.title: list(_sheet_lines(sheet)) for sheet in book.worksheets}
    except (zipfile.BadZipFile, KeyError, SyntaxError) as error:
        raise ValueError(f"not an xlsx workbook ({error})") from None


def _sheet_lines(sheet: Any) -> Iterator[tuple[str, list[str]]]:
    if sheet.parent.read_only:
        sheet.reset_dimensions()  # Some programs write a wrong size, which would cut rows off.
    else:
        _fill_merged_cells(sheet)
    for number, row in enumerate(sheet.iter_rows(), 1):
        if errors := [cell.value for cell in row if cell.data_type == "e"]:
            raise ValueError(f"row {number} of {sheet.title}: a formula gives {errors[0]}")
        if any(cells := [_shown(cell) for cell in row]):
            yield f"row {number}", cells


def _fill_merged_cells(sheet: Any) -> None:
    """A cell that is merged down several rows, as a shared passage is, belongs to each."""
    for span in list(sheet.merged_cells.ranges):
        if span.min_col == span.max_col:
            sheet.unmerge_cells(span.coord)
            top = sheet.cell(span.min_row, span.min_col)
            for row in range(span.min_row + 1, span.max_row + 1):
                sheet.cell(row, span.min_col, top.value).number_format = top.number_format


def _shown(cell: Any) -> str:
    """A workbook's cell as its author sees it, but not rounded."""
    value = cell.value
    if isinstance(value, datetime) and value.time() == time():
        return value.date().isoformat()
    if isinstance(value, int | float) and not isinstance(value, bool):
        if "%" in cell.number_format:
            return f"{value * 100:.15g}%"
        value = float(f"{value:.15g}")  # A spreadsheet shows 0.1 + 0.2 as 0.3.
    return "" if value is None else as_text(value)
