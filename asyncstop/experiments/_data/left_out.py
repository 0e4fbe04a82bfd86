"""Refuses a data set if a column that nothing reads looks like part of its questions."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from asyncstop.experiments._data import names
from asyncstop.experiments._data.names import Layout
from asyncstop.experiments._data.questions import Question
from asyncstop.experiments._data.rows import DataRow, messages_in

_PART_OF_A_QUESTION = re.compile(
    r"(^|_)(question|problem|prompt|query|input|instruction|context|passage|body|system|premise"
    r"|hypothesis|table|story|article|document|paragraph|sentence|text|image|audio|option|choice)"
    r"s?(_?\d)?$"
)
_ABOUT_THE_ANSWER_OR_THE_ROW = re.compile(
    r"(^|_)(answer|solution|explanation|rationale|reasoning|cot|response|output|target|equation"
    r"|note|comment|feedback|url|title|topic|subject|category|type|tag|license|canary"
    r"|source(?!_(text|passage|document|sentence))"
    r"|original|revision|revised|validator|n?ev|difficulty|metadata|info|id)s?(_|\d|$)"
)
_ONE_OF_A_SERIES = re.compile(r"(.*[^_\d])_?([a-e]|\d)")
# Four words, or as much in a script that has no spaces.
_PROSE = re.compile(r"(?:\b[^\W\d_]{1,30}\b[\W\d_]++){3}[^\W\d_]|[\u0e00-\u0eff\u3040-\u9fff]{8}")
_SAMPLED_CELLS = 100


class LeftOut:
    """Collects unread columns that look like a prompt or options that the layout does not name."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._read: list[str] = []
        self._filled: Counter[str] = Counter()
        self._suspect: Counter[str] = Counter()
        self._options: dict[str, None] = {}
        self._only_bare_letters = True

    def add(self, row: DataRow, question: Question, gold: tuple[Any, ...]) -> None:
        """Look at what is still unread in the row that gave `question`."""
        usual = (name for name in (*names.CONTEXT, *names.QUESTION) if name in row.headings)
        self._read = self._read or [row.headings[name] for name in usual if name not in row.unread]
        self._only_bare_letters = self._only_bare_letters and _has_bare_letter(question)
        for name, cell in row.unread.items():
            heading = row.headings[name]
            if self._filled[heading] < _SAMPLED_CELLS:
                self._filled[heading] += 1
                self._suspect[heading] += _is_missed(name, cell, question)
                if not question.options and _holds_options(name, row, gold):
                    self._options[heading] = None

    def refuse(self) -> None:
        """Raise a ValueError that says what to pass, if something would be left out."""
        if self._layout.options is None and (self._options or self._only_bare_letters):
            cause = "the gold answers are letters, but no options were found"
            if self._options:
                cause = f"what looks like options would be left out: {', '.join(self._options)}"
            raise ValueError(
                f"{cause}. To show them, pass --options '{','.join(self._options) or 'COLUMN'}'. "
                "To ask without them, pass --options none"
            )
        missed = [h for h, count in self._suspect.items() if 2 * count >= self._filled[h]]
        if self._layout.prompt is None and missed:
            raise ValueError(
                f"what looks like part of the question would be left out: {', '.join(missed)}. "
                f"To ask with it, pass a template such as --prompt {_template(missed + self._read)}"
                f". To ask without it, pass --prompt {_template(self._read)}"
            )


def _template(headings: list[str]) -> str:
    return "'{}'".format(r"\n\n".join(f"{{{heading}}}" for heading in headings))


def _has_bare_letter(question: Question) -> bool:
    """Whether the gold is the letter of an option that the question does not show."""
    is_letter = len(question.gold) == 1 and question.gold[0] in tuple("ABCDEFGHIJ")
    shown = " ".join([question.text, *(str(message["content"]) for message in question.history)])
    return is_letter and not question.options and not re.search("(?i)(?<![a-z])b(?![a-z])", shown)


def _is_missed(name: str, cell: Any, question: Question) -> bool:
    if _ABOUT_THE_ANSWER_OR_THE_ROW.search(name) or name in names.GOLD:
        return False
    if messages := messages_in(cell):
        cell = [message["content"] for message in messages if message["role"] != "assistant"]
    asked = " ".join(question.text.split())
    unasked = [text for text in _texts(cell) if " ".join(text.split()) not in asked]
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
    """Whether a column is named so, lists the gold with others, or is like ``sol1``, ``sol2``."""
    cell = row.unread[name]
    if name.endswith(("options", "choices", "candidates", "endings")):
        return True
    if isinstance(cell, list):
        is_aside = _ABOUT_THE_ANSWER_OR_THE_ROW.search(name) or "alias" in name
        return len(cell) > 1 and not is_aside and any(each in cell for each in gold)
    # Beside a column ctx, the columns ctx_a and ctx_b are its parts.
    if not (member := _ONE_OF_A_SERIES.fullmatch(name)) or member[1] in row.headings:
        return False
    series = filter(None, map(_ONE_OF_A_SERIES.fullmatch, row.unread))
    labels = {other[2] for other in series if other[1] == member[1]}
    return any(labels >= set(start) for start in ("ab", "01", "12"))
