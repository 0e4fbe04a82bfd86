"""The rows of a file, a saved `datasets` folder or a named data set, each with its location."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from asyncstop import _checks
from asyncstop.errors import SetupError
from asyncstop.experiments._data import names, sheets
from asyncstop.experiments._data.names import Layout
from asyncstop.experiments._data.rows import MAX_BYTES, TOO_LARGE, Rows

_ROWS_AT_ONCE = 1024

DATASETS: dict[str, tuple[str, str | None, str]] = {
    "truthfulqa": ("truthfulqa/truthful_qa", "multiple_choice", "validation"),
    "mmlu": ("cais/mmlu", "all", "test"),
    "nq": ("google-research-datasets/nq_open", None, "validation"),
    "gsm8k": ("openai/gsm8k", "main", "test"),
    "math500": ("HuggingFaceH4/MATH-500", None, "test"),
}
"""Each data set's repository on the Hugging Face Hub, its subset and its split."""

_NEXT_VALUE = re.compile(r"[^\s,]")


def read_rows(path: Path, layout: Layout) -> Rows:
    """The rows of the file, or the saved data set, at `path`.

    Raises:
        ValueError: The file is malformed; the message begins with the line.
        SetupError: The library that reads it is not installed.
    """
    if path.is_dir():
        return _saved_rows(path, layout.split)
    name = path.name.lower()
    try:
        with gzip.open(path) if name.endswith(".gz") else path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"not a complete gzip file ({error})") from None
    if len(data) > MAX_BYTES:
        raise ValueError(TOO_LARGE)
    suffix = Path(name.removesuffix(".gz")).suffix
    if suffix in (".xls", ".ods", ".numbers"):
        raise ValueError(f"{suffix} files are not read: save it as .xlsx or CSV UTF-8")
    if suffix in (".xlsx", ".xlsm"):
        return sheets.workbook_rows(data, layout)
    if layout.split is not None:
        raise ValueError("only a workbook or a saved data set has a split to choose")
    if suffix in (".parquet", ".pq"):
        return _parquet_rows(data)
    text = _text(data)
    if suffix in (".json", ".jsonl") or re.match(r"\s*(\{|\[\s*[{\"\]])", text):
        return _json(text, names.question_columns(layout))
    return sheets.csv_rows(text, layout)


def dataset_rows(spec: str, split: str | None = None) -> Rows:
    """The rows of the data set ``NAME`` or ``NAME:SUBSET``, of its usual split by default.

    Raises:
        SetupError: The library is not installed, or cannot fetch it.
    """
    name, _, subset = spec.lower().partition(":")
    repository, usual, usual_split = DATASETS[name]
    datasets = _checks.installed("datasets", extra="datasets")
    try:
        rows = datasets.load_dataset(repository, subset or usual, split=split or usual_split)
    except Exception as error:  # It passes on those of the Hub's client, Arrow and the disk.
        raise SetupError(f"cannot load {repository}: {error!s:.500}") from error
    for number, row in enumerate(rows, 1):
        if name == "mmlu":
            row["gold_index"] = row.pop("answer")
        yield f"row {number}", row


def _text(data: bytes) -> str:
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line}: not UTF-8 text; save it as CSV UTF-8 or JSONL") from None
    return io.StringIO(text, newline=None).read()


def _json(text: str, asked: set[str]) -> Rows:
    """Objects that follow one another, are in an array, or are inside the file's one object."""
    decoder = json.JSONDecoder()
    start = end = depth = 0
    line = 1
    while found := _NEXT_VALUE.search(text, end):
        line += text.count("\n", start, found.start())
        is_first, start = end == 0, found.start()
        if found[0] == "[]"[depth]:
            depth, end = 1 - depth, found.end()
            continue
        try:
            row, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            # An unclosed object is noticed only on the next line, so name where it began too.
            shown = text[start : start + 40]
            raise ValueError(f"line {line}: not valid JSON ({error}): {shown!r}") from None
        alone = is_first and not _NEXT_VALUE.search(text, end)
        if alone and isinstance(row, dict) and (inner := _inner_rows(row, asked)):
            yield from ((f"item {number}", item) for number, item in enumerate(inner, 1))
        else:
            yield f"line {line}", row
    if depth:
        raise ValueError(f"line {line}: the file ends before its array does")


def _inner_rows(whole: dict[str, Any], asked: set[str]) -> list[Any] | None:
    """The rows in an object's only array of objects, or in its columns as pandas saves them."""
    values = list(whole.values())
    if asked.isdisjoint(map(names.plain, whole)):
        arrays = [v for v in values if isinstance(v, list) and v and isinstance(v[0], dict)]
        return arrays[0] if len(arrays) == 1 else None
    if all(isinstance(v, dict) and v.keys() == values[0].keys() for v in values):
        return [{name: column[key] for name, column in whole.items()} for key in values[0]]
    return None


def _parquet_rows(data: bytes) -> Rows:
    """The rows of a Parquet file."""
    pyarrow = _checks.installed("pyarrow", extra="data")
    parquet = _checks.installed("pyarrow.parquet", extra="data")
    try:
        file = parquet.ParquetFile(pyarrow.BufferReader(data))
        yield from _arrow_rows(file.schema_arrow, file.iter_batches(_ROWS_AT_ONCE))
    except (pyarrow.ArrowException, OSError) as error:
        raise ValueError(f"not a complete Parquet file ({error})") from None


def _saved_rows(folder: Path, split: str | None) -> Rows:
    """The rows that ``save_to_disk`` put in `folder`, of its only split or the one named."""
    if not any((folder / name).is_file() for name in ("state.json", "dataset_dict.json")):
        raise ValueError("this folder was not written by save_to_disk: name a file in it")
    saved = _checks.installed("datasets", extra="datasets").load_from_disk(str(folder))
    splits = saved if isinstance(saved, dict) else {split or "": saved}
    if split is None and len(splits) == 1:
        [split] = splits
    if split not in splits:
        raise ValueError(f"pass --split with one of {', '.join(splits)}")
    table = splits[split].data
    return _arrow_rows(table.schema, table.to_batches(_ROWS_AT_ONCE))


def _arrow_rows(schema: Any, batches: Iterable[Any]) -> Rows:
    # The `datasets` library stores a class as its number, and keeps the names in the schema.
    noted = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    classes = {
        column: dict(enumerate(feature["names"]))
        for column, feature in noted.get("info", {}).get("features", {}).items()
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
    }
    number = size = 0
    for batch in batches:
        if (size := size + batch.nbytes) > MAX_BYTES:
            raise ValueError(TOO_LARGE)
        for row in batch.to_pylist():
            number += 1
            named = {column: labels.get(row.get(column)) for column, labels in classes.items()}
            yield f"row {number}", row | named
