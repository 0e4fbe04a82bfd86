"""The rows of a JSONL, JSON, CSV or TSV file of questions, each with its place in the file."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, TypeAlias

from asyncstop.experiments._data import names as _columns

Rows: TypeAlias = Iterable[tuple[str, Any]]
"""Pairs of a place, such as ``"line 7"``, and what was there."""

MAX_BYTES = 2**30
_TITLE_LINES = 50
_SEPARATORS = "\x1f,;\t|"  # The first is in no file, so a lone column keeps its commas.
_GAP = re.compile(r"[\s,]*")


def read_rows(path: Path) -> Rows:
    """The rows of the file at `path`.

    Raises:
        ValueError: The file is malformed; the message begins with the line.
    """
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"the file is larger than the limit of {MAX_BYTES:,} bytes")
    data = path.read_bytes()
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line}: not UTF-8 text; save it as CSV UTF-8 or JSONL") from None
    text = io.StringIO(text, newline=None).read()
    text = re.sub(r"\A```\w*$|^```\n?\Z", "", text, flags=re.MULTILINE)  # Pasted from a chat.
    if path.suffix.lower() in (".json", ".jsonl"):
        return _json(text)
    return _json(text) if re.match(r"\s*(\{|\[\s*[{\"\]])", text) else _table(text)


def _json(text: str) -> Iterator[tuple[str, Any]]:
    """Objects that follow one another, are in an array, or are in one object's only array."""
    decoder = json.JSONDecoder()
    start, line, depth = 0, 1, 0
    while True:
        gap = _GAP.match(text, start)
        assert gap is not None
        line += text.count("\n", start, start := gap.end())
        if start == len(text):
            break
        if text[start] == "[]"[depth]:
            depth, start = 1 - depth, start + 1
            continue
        try:
            row, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            # An unclosed object is noticed only on the next line, so name where it began too.
            raise ValueError(f"line {line}: not valid JSON ({error})") from None
        if not depth and (inner := _wrapped(row)) is not None:
            yield from ((f"item {number}", item) for number, item in enumerate(inner, 1))
        else:
            yield f"line {line}", row
        line += text.count("\n", start, start := end)
    if depth:
        raise ValueError(f"line {line}: the file ends before its array does")


def _wrapped(row: Any) -> list[Any] | None:
    if not isinstance(row, dict) or any(_columns.plain(key) in _columns.QUESTION for key in row):
        return None
    arrays = [v for v in row.values() if isinstance(v, list) and v and isinstance(v[0], dict)]
    return arrays[0] if len(arrays) == 1 else None


def _table(text: str) -> list[tuple[str, Any]]:
    skipped, separator = _find_header(text)
    lines = islice(io.StringIO(text), skipped, None)
    header = _cells(next(lines), separator)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    names = [name for name in map(_columns.plain, header) if _columns.is_known(name)]
    if len(set(names)) < len(names):
        raise ValueError(f"line {skipped + 1}: a column is named twice in {', '.join(header)}")
    rows = []
    line = skipped + 2
    try:
        for raw in reader:
            cells = [cell.strip() for cell in raw]
            if any(cells[len(header) :]):
                raise ValueError(
                    f"line {line}: {len(cells)} cells under {len(header)} headings; "
                    f"put a cell that holds {separator!r} in double quotes"
                )
            if len(cells) == 1 < len(header) and cells[0]:
                raise ValueError(f"line {line}: there is no {separator!r} between its cells")
            if any(cells) and cells != header:
                rows.append((f"line {line}", dict(zip(header, cells, strict=False))))
            line = skipped + 2 + reader.line_num
    except csv.Error as error:
        raise ValueError(f"line {line}: {error}; is a double quote left open?") from None
    if separator == ";":
        _read_decimal_commas(rows)
    return rows


def _find_header(text: str) -> tuple[int, str]:
    """How many lines come before the header, and its separator."""
    known, found = 0, None
    for skipped, line in enumerate(islice(io.StringIO(text), _TITLE_LINES)):
        for separator in _SEPARATORS:
            with suppress(csv.Error):
                names = set(map(_columns.plain, _cells(line, separator)))
                count = sum(map(_columns.is_known, names))
                if count > known and names.intersection(_columns.QUESTION):
                    known, found = count, (skipped, separator)
    if found is None:
        raise ValueError(f"no header row has a column named one of {', '.join(_columns.QUESTION)}")
    return found


def _cells(line: str, separator: str) -> list[str]:
    [cells] = csv.reader([line], delimiter=separator, skipinitialspace=True)
    return [cell.strip() for cell in cells]


def _read_decimal_commas(rows: list[tuple[str, dict[str, str]]]) -> None:
    """Spreadsheets separate with semicolons where the comma is the decimal mark."""
    for place, row in rows:
        for heading, cell in row.items():
            if _columns.plain(heading) not in _columns.GOLD:
                continue
            if re.fullmatch(r"-?\d{1,3}(\s\d{3})+(,\d+)?", cell):
                row[heading] = re.sub(r"\s", "", cell).replace(",", ".")
            if re.fullmatch(r"-?[1-9]\d{0,2}[.,]\d{3}", cell):
                whole, rest = cell[:-4], cell[-3:]
                raise ValueError(
                    f"{place}: {cell} could be a whole number or a decimal; "
                    f"write {whole}{rest} or {whole}.{rest}0"
                )
            if re.fullmatch(
                r"-?(\d+|[1-9]\d{0,2}(\.\d{3})+),\d+|-?[1-9]\d{0,2}(\.\d{3}){2,}", cell
            ):
                row[heading] = cell.replace(".", "").replace(",", ".")
