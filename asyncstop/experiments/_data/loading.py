"""`load_questions`: from the rows of a file or a data set to checked questions."""

import logging
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from asyncstop.experiments._data import names
from asyncstop.experiments._data.files import DATASETS, dataset_rows, read_rows
from asyncstop.experiments._data.left_out import LeftOut
from asyncstop.experiments._data.names import Layout
from asyncstop.experiments._data.options import Options, position_from, read_options, right_letters
from asyncstop.experiments._data.questions import Question
from asyncstop.experiments._data.rows import (
    Conversation,
    DataRow,
    Rows,
    as_text,
    gold_answers,
    messages_in,
)

# The package's logs are silent by default, but this warning must be seen before a run is paid for.
_log = logging.getLogger("asyncstop.experiments.data")
_log.addHandler(logging.lastResort or logging.NullHandler())


def load_questions(
    source: str | os.PathLike[str], layout: Layout | None = None, *, strict: bool = True
) -> list[Question]:
    """The questions in a file of up to 1 GiB, a saved `datasets` folder or a named data set.

    If no question has a gold answer, a warning on standard error lists the columns.

    Args:
        source: The path of a JSONL, JSON, CSV, TSV, Parquet or xlsx file, gzipped or not, or of a
            folder. Or one of ``truthfulqa``, ``mmlu``, ``mmlu:SUBJECT``, ``nq``, ``gsm8k`` and
            ``math500``, which the `datasets` library fetches.
        layout: Which columns to read, where their names do not say.
        strict: Refuse to leave out what looks like part of a question, unless `layout` says to.

    Raises:
        ValueError: A row is wrong, and the message names its line; or a column would be left out.
        SetupError: A named data set cannot be fetched, or a library is not installed.
    """
    path, layout = Path(source), layout or Layout()
    is_saved = path.is_file() or any(path.glob("dataset_*.json"))
    named = str(source).partition(":")[0].lower() in DATASETS and not is_saved
    if not (named or path.exists()):
        raise ValueError(f"{source} is not a file, nor one of the data sets {', '.join(DATASETS)}")
    reader = _Reader(layout, strict)
    try:
        rows = dataset_rows(str(source), layout.split) if named else read_rows(path, layout)
        questions = reader.read(rows)
    except ValueError as error:
        advice = reader.advice() if layout.prompt is None else None
        raise ValueError(f"{source}: {advice or error}") from None
    if not any(question.gold for question in questions):
        _log.warning(
            "%s has no gold answers, so nothing will be scored. Its columns are %.500s; %s.",
            source,
            ", ".join(map(repr, reader.headings.values())),
            reader.advice() or "if one holds them, name it with --gold",
        )
    return questions


class _Reader:
    """Makes a question of each row, and then checks what only the whole data set can show.

    Attributes:
        headings: As in `DataRow`, for every column met so far.
    """

    def __init__(self, layout: Layout, strict: bool) -> None:
        self.headings: dict[str, str] = {}
        self._layout = layout
        self._left_out = LeftOut(layout) if strict else None
        self._questions: dict[str, Question] = {}
        self._locations: dict[str, str] = {}
        self._keys: dict[str, tuple[str, Options, tuple[Any, ...]]] = {}  # For `right_letters`.

    def read(self, rows: Rows) -> list[Question]:
        for location, cells in rows:
            try:
                self._add(location, DataRow(cells))
            except ValueError as error:
                raise ValueError(f"{location}: {error}") from None
        if not self._questions:
            raise ValueError("there are no questions in it")
        for column in names.named_columns(self._layout):
            if self.headings.keys().isdisjoint(map(names.plain, (column, names.root(column)))):
                known = ", ".join(self.headings.values())
                raise ValueError(f"there is no column {column!r}; the columns are {known:.500}")
        if self._left_out:
            self._left_out.refuse()
        for id, letters in zip(self._keys, right_letters(list(self._keys.values())), strict=True):
            self._questions[id] = replace(self._questions[id], gold=letters)
        return list(self._questions.values())

    def advice(self) -> str | None:
        """What to do, if the columns are those of a well-known set that needs special handling."""
        met = self.headings.keys()
        return next((text for columns, text in names.ADVICE.items() if met >= {*columns}), None)

    def _add(self, location: str, row: DataRow) -> None:
        self.headings |= row.headings
        layout = self._layout
        gold_column = _gold_column(row, layout)
        given_id = row.take(layout.id or row.first(names.ID))
        id = str(len(self._questions) + 1) if given_id is None else as_text(given_id)
        text, history, reply = _read_prompt(row, layout.prompt)
        options = read_options(row, layout.options, gold_column)
        question = Question(id, text, options.texts, (), history)
        right = _indexed(row, layout, options) or options.right
        cell = row.take(gold_column) if gold_column else reply
        plural = names.plain(gold_column or "") in names.SEVERAL
        gold = () if right else gold_answers(cell, plural=plural)
        if options.texts and gold:  # Only the whole file tells whether 1 is the first option.
            self._keys[id] = location, options, gold
        else:
            question = replace(question, gold=gold or tuple(question.letters[at] for at in right))
        if id in self._locations:
            raise ValueError(f"the id {id!r} is also on {self._locations[id]}")
        self._questions[id], self._locations[id] = question, location
        if self._left_out:
            self._left_out.add(row, question, gold)


def _indexed(row: DataRow, layout: Layout, options: Options) -> tuple[int, ...]:
    """The position of the right option, if a column such as ``gold_index`` gives it."""
    column = row.first(name for name in names.INDEX if names.plain(layout.gold or name) == name)
    if not options.texts or (index := row.take(column)) is None:
        return ()
    if (at := position_from(0)(options, as_text(index))) is None:
        raise ValueError(f"the index {index!r} is not from 0 to {len(options.texts) - 1}")
    return (at,)


def _gold_column(row: DataRow, layout: Layout) -> str | None:
    column = layout.gold or _usual_gold_column(row, layout)
    if column and names.plain(column) in map(names.plain, names.prompt_columns(layout)):
        raise ValueError(
            f"the prompt would show the gold answer, {{{column}}}: name another column with "
            f"--gold, or write {{{{{column}}}}} for the word in braces"
        )
    return column


def _usual_gold_column(row: DataRow, layout: Layout) -> str | None:
    """The gold column, chosen by the headings, so that a blank cell means no gold answer."""
    column = next((name for name in names.GOLD if names.root(name) in row.headings), None)
    key = row.first((*names.INDEX, "correct"))
    has_options = layout.options is not None or row.first(names.OPTIONS)
    if column == "answers" and key and not has_options:
        raise ValueError(
            f"answers could be right answers, or options for {key} to choose from: pass "
            f"--gold answers, or --options answers --gold {key}"
        )
    if column == "answer" and (truth := row.first(names.TRUTH)):
        if column not in row.unread:
            return truth
        if gold_answers(row.unread[column]) != gold_answers(row.unread[truth]):
            raise ValueError(f"answer and {truth} differ: name the right one with --gold")
    return column


def _read_prompt(row: DataRow, template: str | None) -> tuple[str, Conversation, str | None]:
    """The question's text, the messages before it, and the reply to it if the row has one."""
    if template is not None:
        text = names.fill(template, lambda column: _text(row, column))
        if text == names.fill(template, lambda _: ""):
            columns = ", ".join(row.headings.values())
            raise ValueError(f"the prompt's columns are empty or missing (it has: {columns:.200})")
        return text.strip(), (), None
    column = row.first(names.QUESTION)
    question = row.take(column)
    if conversation := messages_in(question):
        return _last_turn(conversation)
    if isinstance(question, dict | list | bytes):
        fields = f"{{{column}.FIELD}}" if isinstance(question, dict) else f"{{{column}}}"
        raise ValueError(
            f"the question is not text, but {question!r:.80}: pass --prompt '{fields}'"
        )
    # An instruction may stand alone, since its input is often empty.
    is_task = "instruction" in row.unread and row.headings.keys() & names.QUESTION <= {"input"}
    if question is None and not is_task:
        hint = "" if row.headings.keys() & names.QUESTION else ": pass --prompt '{COLUMN}'"
        columns = ", ".join(row.headings.values())
        raise ValueError(f"the question is empty or missing (the row has: {columns:.200}){hint}")
    before = [name for name in names.CONTEXT if isinstance(row.unread.get(name), str)]
    parts = [*map(row.take, before), *([] if question is None else [question])]
    return "\n\n".join(map(as_text, parts)), (), None


def _text(row: DataRow, column: str) -> str:
    return "" if (cell := row.take(column)) is None else as_text(cell)


def _last_turn(messages: Conversation) -> tuple[str, Conversation, str | None]:
    reply = None
    if messages[-1]["role"] == "assistant":
        reply, messages = _content(messages[-1]), messages[:-1]
    if not messages or messages[-1]["role"] != "user":
        raise ValueError("the messages must end with the user's, or with the reply to it")
    return _content(messages[-1]), messages[:-1], reply


def _content(message: Mapping[str, Any]) -> str:
    content = message["content"]
    parts = content if isinstance(content, list) else [{"text": content}]
    if not all(isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in parts):
        raise ValueError(f"only text can be asked, not {content!r:.80}")
    return "\n".join(part["text"] for part in parts).strip()
