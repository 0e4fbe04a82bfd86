"""A row's question, and the check that no part of it is left out."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

from asyncstop.experiments._data import names
from asyncstop.experiments._data.cells import as_text, unpacked
from asyncstop.experiments._data.layout import fill
from asyncstop.experiments._data.questions import Question
from asyncstop.experiments._data.rows import DataRow

Conversation: TypeAlias = tuple[dict[str, Any], ...]

_PART_OF_A_QUESTION = re.compile(
    r"(^|_)(question|problem|prompt|query|input|instruction|context|passage|body|system|premise"
    r"|hypothesis|table|story|article|document|paragraph|sentence|text|image|audio|option|choice)"
    r"s?(_?\d)?$"
)
_ABOUT_THE_ANSWER_OR_THE_ROW = re.compile(
    r"(^|_)(answer|solution|explanation|rationale|reasoning|cot|response|output|target|equation"
    r"|note|comment|feedback|source|url|title|topic|subject|category|type|tag|license|canary"
    r"|original|revision|revised|validator|metadata|id)s?(_|\d|$)"
)
_ONE_OF_A_SERIES = re.compile(r"(.*[^_\d])_?([a-e]|\d)")
# Four words, or as much in a script that has no spaces.
_PROSE = re.compile(r"(?:\b[^\W\d_]{1,30}\b[\W\d_]++){3}[^\W\d_]|[\u0e00-\u0eff\u3040-\u9fff]{8}")
_SAMPLED_CELLS = 100
_OF_A_MESSAGE = ("content", "name", "tool_calls", "tool_call_id")


def read_prompt(row: DataRow, template: str | None) -> tuple[str, Conversation, str | None]:
    """The question's text, the messages before it, and the reply to it if the row has one."""
    if template is not None:
        text = fill(template, lambda column: _text(row, column))
        if text == fill(template, lambda _: ""):
            columns = ", ".join(row.headings.values())
            raise ValueError(f"the prompt's columns are empty or missing (it has: {columns:.200})")
        return text.strip(), (), None
    column = row.first(names.QUESTION)
    question = row.take(column)
    if conversation := _conversation(question):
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


def _conversation(cell: Any) -> Conversation:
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


class LeftOut:
    """Watches the columns that nothing read, for any that looks like a part of the questions."""

    def __init__(self) -> None:
        self._filled: Counter[str] = Counter()
        self._suspect: Counter[str] = Counter()
        self._options: dict[str, None] = {}
        self._read: dict[str, None] = {}

    def add(self, row: DataRow, question: Question, gold: tuple[Any, ...]) -> None:
        """Look at what is still unread in the row that gave `question`."""
        self._read = self._read or {
            row.headings[name]: None
            for name in (*names.CONTEXT, *names.QUESTION)
            if name in row.headings and name not in row.unread
        }
        for name, cell in row.unread.items():
            heading = row.headings[name]
            if self._filled[heading] < _SAMPLED_CELLS:
                self._filled[heading] += 1
                self._suspect[heading] += _is_missed(name, cell, question)
                if not question.options and _holds_options(name, row, gold):
                    self._options[heading] = None

    def refuse(self) -> None:
        """Raise a ValueError that says what to pass, if there is such a column."""
        plain = r"\n\n".join(f"{{{heading}}}" for heading in self._read)
        without = f"To leave such columns out, pass --prompt '{plain}'"
        if self._options:
            raise ValueError(
                f"what looks like options would be left out: {', '.join(self._options)}. To show "
                f"them, pass --options '{','.join(self._options)}'. {without}"
            )
        missed = [h for h, count in self._suspect.items() if 2 * count >= self._filled[h]]
        if missed:
            added = "".join(rf"{{{heading}}}\n\n" for heading in missed)
            raise ValueError(
                f"what looks like part of the question would be left out: {', '.join(missed)}. "
                f"To ask with it, pass a template such as --prompt '{added}{plain}'. {without}"
            )


def _is_missed(name: str, cell: Any, question: Question) -> bool:
    if _ABOUT_THE_ANSWER_OR_THE_ROW.search(name) or name in names.GOLD:
        return False
    if messages := _conversation(cell):
        cell = [message["content"] for message in messages if message["role"] != "assistant"]
    unasked = [text for text in _texts(cell) if text.strip() not in question.text]
    if _PART_OF_A_QUESTION.search(name):
        return bool(unasked)
    return any(_PROSE.search(text[:1000]) for text in unasked)


def _texts(cell: Any) -> Iterator[str]:
    waiting = [cell]
    while waiting:
        value = waiting.pop()
        if isinstance(value, list | dict):
            waiting += value.values() if isinstance(value, dict) else value
        elif isinstance(value, str | bytes):
            yield value if isinstance(value, str) else "(an image or a sound)"


def _holds_options(name: str, row: DataRow, gold: tuple[Any, ...]) -> bool:
    """Whether a column says so, lists the gold among others, or is one of ``sol1``, ``sol2``."""
    cell = row.unread[name]
    if name.endswith(("options", "choices", "candidates", "endings")):
        return True
    if isinstance(cell, list):
        is_aside = _ABOUT_THE_ANSWER_OR_THE_ROW.search(name) or "alias" in name
        return len(cell) > 1 and not is_aside and any(each in cell for each in gold)
    if not (member := _ONE_OF_A_SERIES.fullmatch(name)):
        return False
    series = filter(None, map(_ONE_OF_A_SERIES.fullmatch, row.unread))
    labels = {other[2] for other in series if other[1] == member[1]}
    return any(labels >= set(start) for start in ("ab", "01", "12"))
