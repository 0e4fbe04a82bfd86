"""A row's question: from a template, from the usual columns, or from a conversation."""

from collections.abc import Mapping
from typing import Any, TypeAlias

from asyncstop.experiments._data import names
from asyncstop.experiments._data.cells import as_text, unpacked
from asyncstop.experiments._data.layout import fill
from asyncstop.experiments._data.rows import DataRow

Conversation: TypeAlias = tuple[dict[str, Any], ...]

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
