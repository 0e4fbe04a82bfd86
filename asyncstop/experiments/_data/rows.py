"""One row of a data set, and the values in it: text, lists saved as text, and gold answers."""

import ast
import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, TypeAlias

from asyncstop.experiments._data import names

Rows: TypeAlias = Iterable[tuple[str, Any]]
"""Pairs of a location, such as ``"line 7"``, and the row there."""

Conversation: TypeAlias = tuple[dict[str, Any], ...]

MAX_BYTES = 2**30
TOO_LARGE = f"it holds more than the limit of {MAX_BYTES:,} bytes"

_OF_A_MESSAGE = ("content", "name", "tool_calls", "tool_call_id")
_QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\"""")
_ITEM = re.compile(rf"{_QUOTED.pattern}|[-\d][\d.e+-]*+")
_SAVED_OBJECT = re.compile(r"\[?\{\s*['\"]\w+['\"]\s*:")


class DataRow:
    """A row's cells, and which of them have been read.

    Attributes:
        headings: Each column's heading as the file has it, by its plain name.
        unread: The cells that are not blank and that nothing has taken, by plain name.
    """

    def __init__(self, cells: Any) -> None:
        if not isinstance(cells, Mapping):
            raise ValueError(f"a question must be an object, not {cells!r:.80}")
        self.headings = {names.plain(heading): heading for heading in cells}
        self._cells = {names.plain(h): cell for h, cell in cells.items() if not is_blank(cell)}
        self.unread = dict(self._cells)

    def first(self, columns: Iterable[str]) -> str | None:
        """The first of these plain names that has a cell which is still unread."""
        return next((column for column in columns if column in self.unread), None)

    def take(self, column: str | None) -> Any:
        """The cell under a heading, or at a path such as ``a.b``; None if it is blank."""
        if column is None:
            return None
        name, path = names.plain(column), []
        if name not in self.headings:
            name, *path = map(names.plain, column.split("."))
        self.unread.pop(name, None)
        cell = self._cells.get(name)
        for field in path:
            cell = _field(unpacked(cell), field)
        return None if is_blank(cell) else cell


def _field(value: Any, name: str) -> Any:
    if isinstance(value, list):
        return [_field(item, name) for item in value]
    if not isinstance(value, Mapping):
        return None
    fields = {names.plain(key): item for key, item in value.items()}
    if name not in fields:
        raise ValueError(f"there is no field {name!r} among {', '.join(value):.200}")
    return fields[name]


def is_blank(cell: Any) -> bool:
    """Whether a cell holds nothing. pandas writes NaN, which is not equal to itself."""
    return cell in (None, [], {}) or cell != cell or (isinstance(cell, str) and not cell.strip())


def as_text(cell: Any) -> str:
    """A cell as a person would write it, with each item of a list on its own line."""
    if isinstance(cell, list):
        return "\n".join(map(as_text, cell))
    if isinstance(cell, dict):
        return json.dumps(cell, ensure_ascii=False, default=_refuse)
    if isinstance(cell, bytes):
        _refuse(cell)
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell).strip()


def _refuse(value: Any) -> None:
    raise ValueError(f"only text can be asked, not {type(value).__name__}")


def unpacked(cell: Any, *, plural: bool = False) -> Any:
    """The list or object that was saved as text in `cell`, or else `cell`.

    Args:
        plural: Whether the column is known to hold lists. If not, ``[1, 2]`` is an interval.

    Raises:
        ValueError: Saving it as text lost its structure.
    """
    if not isinstance(cell, str):
        return cell
    text = cell.strip()
    if _SAVED_OBJECT.match(text):
        return _saved_object(text)
    if re.fullmatch(r"(?s)\[.*\]" if plural else r"(?s)\[\s*(['\"].*)?\]", text):
        with suppress(ValueError, RecursionError):
            return json.loads(text)
        # Python writes commas between the items. NumPy, and so `Dataset.to_csv`, writes none.
        between = _ITEM.sub("", text[1:-1]).replace(",", "").strip()
        if between == "...":
            raise ValueError("NumPy cut this list short when it was saved: save Parquet or JSONL")
        with suppress(ValueError, SyntaxError):
            if not between:
                return list(map(_literal, _ITEM.findall(text)))
    return re.split(r"\||\n", text) if plural else cell


def _literal(item: str) -> Any:
    return item[1:-1] if item[0] in "'\"" and "\\" not in item else ast.literal_eval(item)


def _saved_object(text: str) -> Any:
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(text)
    if "array(" in text:
        raise ValueError("a cell holds NumPy arrays that were saved as text: save Parquet or JSONL")
    return text


def messages_in(cell: Any) -> Conversation:
    """The messages in a cell, or none if it holds something else."""
    listed = unpacked(cell) if isinstance(cell, str) and cell.startswith("[{") else cell
    if not isinstance(listed, list) or not all(
        isinstance(m, Mapping) and "role" in m for m in listed
    ):
        return ()
    # Servers refuse a field that they do not know, and Arrow gives every message every field.
    return tuple(
        {"role": as_text(message["role"]).lower(), "content": ""}
        | {field: message[field] for field in _OF_A_MESSAGE if message.get(field) is not None}
        for message in listed
    )


def gold_answers(cell: Any, *, plural: bool = False) -> tuple[Any, ...]:
    """The right answers in a cell, any of which will do. Each is text, or JSON data."""
    given = unpacked(cell, plural=plural)
    found: list[Any] = []
    for each in given if isinstance(given, list) else [given]:
        for gold in _wordings(each):
            if not is_blank(gold):
                # GSM8K's is a worked solution that ends in "#### N".
                is_data = isinstance(gold, dict | list)
                found.append(gold if is_data else as_text(gold).rpartition("####")[2].strip())
    return tuple(found)


def _wordings(gold: Any) -> list[Any]:
    """The texts in an answer of TriviaQA's, SQuAD's or DROP's shape, or else the object."""
    fields = {names.plain(k): v for k, v in gold.items()} if isinstance(gold, Mapping) else {}
    if "value" in fields and isinstance(fields.get("aliases"), list):
        texts = [fields["value"], *fields["aliases"]]
    elif {"text", "answer_start"} <= fields.keys():
        texts = fields["text"] if isinstance(fields["text"], list) else [fields["text"]]
    elif {"number", "date", "spans"} <= fields.keys() and isinstance(fields["date"], Mapping):
        date = [fields["date"].get(part) for part in ("day", "month", "year")]
        spans = ", ".join(map(as_text, fields["spans"] or ()))  # One answer with several parts.
        number = "" if is_blank(fields["number"]) else fields["number"]
        texts = [number, spans, " ".join(map(as_text, filter(None, date)))]
    else:
        return [gold]
    return [text for text in dict.fromkeys(map(as_text, texts)) if text != "<unk>"]
