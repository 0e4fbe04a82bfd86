"""Rows from Arrow tables: a Parquet file, or a folder that the `datasets` library saved."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from asyncstop.experiments._data.adapters import library
from asyncstop.experiments._data.rows import MAX_BYTES, TOO_LARGE

_ROWS_AT_ONCE = 1024


def parquet_rows(data: bytes) -> Iterator[tuple[str, Any]]:
    """The rows of a Parquet file."""
    pyarrow, parquet = (library(name, extra="data") for name in ("pyarrow", "pyarrow.parquet"))
    try:
        file = parquet.ParquetFile(pyarrow.BufferReader(data))
        yield from _rows(file.schema_arrow, file.iter_batches(_ROWS_AT_ONCE))
    except (pyarrow.ArrowException, OSError) as error:
        raise ValueError(f"not a whole Parquet file ({error})") from None


def saved_rows(folder: Path, split: str | None) -> Iterator[tuple[str, Any]]:
    """The rows that ``save_to_disk`` put in `folder`, of its only split or the one named."""
    if not any((folder / name).is_file() for name in ("state.json", "dataset_dict.json")):
        raise ValueError("this folder was not written by save_to_disk: name a file in it")
    saved = library("datasets", extra="datasets").load_from_disk(str(folder))
    splits = saved if isinstance(saved, dict) else {split or "": saved}
    if split is None and len(splits) == 1:
        [split] = splits
    if split not in splits:
        raise ValueError(f"pass --split with one of {', '.join(splits)}")
    table = splits[split].data
    return _rows(table.schema, table.to_batches(_ROWS_AT_ONCE))


def _rows(schema: Any, batches: Iterable[Any]) -> Iterator[tuple[str, Any]]:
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
            named = {column: names.get(row.get(column)) for column, names in classes.items()}
            yield f"row {number}", row | named
