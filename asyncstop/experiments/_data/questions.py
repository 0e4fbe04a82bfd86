"""Questions, from the rows of a file or a data set."""

import ast
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from string import ascii_uppercase
from typing import Any

import msgspec

from asyncstop.experiments._data import names as _columns
from asyncstop.experiments._data.adapters import DATASETS, dataset_rows
from asyncstop.experiments._data.files import Rows, read_rows


@dataclass(frozen=True, slots=True)
class Question:
    """One question of a data set.

    Attributes:
        id: Unique in the data set. A row without one gets its place, from ``"1"``.
        text: The question.
        options: Its choices, if it has any: 2 to 26.
        gold: The right answers, any of which will do; capital letters, if there are options.
    """

    id: str
    text: str
    options: tuple[str, ...] = ()
    gold: tuple[Any, ...] = ()

    def __post_init__(self) -> None:
        for name, kind in (("id", str), ("text", str), ("options", tuple), ("gold", tuple)):
            if not isinstance(value := getattr(self, name), kind):
                raise TypeError(f"{name} must be a {kind.__name__}, not {value!r:.80}")
        if not self.text.strip():
            raise ValueError("the question is empty")
        if re.search("[\ud800-\udfff]", "".join((self.id, self.text, *self.options))):
            raise ValueError("the text has half of a surrogate pair, which no server would take")
        if len(self.options) == 1 or len(self.options) > len(ascii_uppercase):
            raise ValueError(f"there must be 2 to 26 options, not {len(self.options)}")
        if self.options and any(gold not in self.letters for gold in self.gold):
            raise ValueError(f"gold must be among {', '.join(self.letters)}, not {self.gold!r:.80}")

    @property
    def letters(self) -> tuple[str, ...]:
        """The letter of each option."""
        return tuple(ascii_uppercase[: len(self.options)])


def load_questions(source: str | os.PathLike[str]) -> list[Question]:
    """The questions in a JSONL, JSON, CSV or TSV file of up to 1 GiB, or in a named data set.

    Args:
        source: A path, or one of ``truthfulqa``, ``mmlu``, ``mmlu:SUBJECT``, ``nq``, ``gsm8k`` and
            ``math500``, which the `datasets` library fetches.

    Raises:
        ValueError: A row is wrong; the message names its line.
        SetupError: A named data set cannot be fetched.
    """
    path = Path(source)
    named = str(source).partition(":")[0].lower() in DATASETS and not path.is_file()
    if not (named or path.is_file()):
        raise ValueError(f"{source} is not a file, nor one of the data sets {', '.join(DATASETS)}")
    try:
        return _questions(dataset_rows(str(source)) if named else read_rows(path))
    except ValueError as error:
        raise ValueError(f"{source}: {error}") from None


def _questions(rows: Rows) -> list[Question]:
    questions: list[Question] = []
    places: dict[str, str] = {}
    keys: dict[int, tuple[Any, ...]] = {}  # How the file names each question's right options.
    for place, row in rows:
        try:
            question, key = _question(row, str(len(questions) + 1))
            if question.id in places:
                raise ValueError(f"the id {question.id!r} is also on {places[question.id]}")
        except ValueError as error:
            raise ValueError(f"{place}: {error}") from None
        places[question.id] = place
        if key:
            keys[len(questions)] = key
        questions.append(question)
    if not questions:
        raise ValueError("there are no questions in it")
    keyed = [(places[questions[at].id], questions[at], key) for at, key in keys.items()]
    for at, gold in zip(keys, _right_letters(keyed), strict=True):
        questions[at] = replace(questions[at], gold=gold)
    return questions


def _question(row: Any, number: str) -> tuple[Question, tuple[Any, ...]]:
    """A row's question and, where its options' letters are yet to be found, its answer key."""
    if not isinstance(row, Mapping):
        raise ValueError(f"a question must be an object, not {row!r:.80}")
    cells = {_columns.plain(name): cell for name, cell in row.items() if not _blank(cell)}

    def first(names: Iterable[str]) -> Any:
        return next((cells[name] for name in names if name in cells), None)

    text, id = first(_columns.QUESTION), first(_columns.ID)
    if not isinstance(text, str):
        found = "empty or missing" if text is None else "not text"
        raise ValueError(f"the question is {found} (the row has: {', '.join(row):.200})")
    options, right = _options(first(_columns.OPTIONS), cells)
    question = Question(number if id is None else _text(id), text.strip(), options)
    if options and (index := first(_columns.INDEX)) is not None:
        if (at := _from(0)(question, _text(index))) is None:
            raise ValueError(f"the index {index!r} is not from 0 to {len(options) - 1}")
        right = [at]
    if right:
        return replace(question, gold=tuple(ascii_uppercase[at] for at in right)), ()
    column = next((name for name in _columns.GOLD if name in cells), "")
    given = cells.get(column, [])
    if isinstance(given, str):
        given = _listed(given, plural=column in _columns.SEVERAL)
    gold = tuple(_gold(g) for g in (given if isinstance(given, list) else [given]) if not _blank(g))
    return (question, gold) if options else (replace(question, gold=gold), ())


def _blank(cell: Any) -> bool:
    # A cell that is not equal to itself is NaN, which pandas writes for an empty one.
    return cell in (None, []) or cell != cell or (isinstance(cell, str) and not cell.strip())


def _text(cell: Any) -> str:
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell).strip()


def _gold(cell: Any) -> Any:
    """One right answer. GSM8K's is a worked solution that ends in ``#### N``."""
    return cell if isinstance(cell, dict | list) else _text(cell).rpartition("####")[2].strip()


def _listed(cell: str, *, plural: bool) -> list[Any]:
    """The items in a cell. Under a singular heading, ``[1, 2]`` is an interval and not a list."""
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        if re.match(r"\[" if plural else r"\[\s*['\"]", cell):
            items = msgspec.json.decode(cell) if '["' in cell[:2] else ast.literal_eval(cell)
            if isinstance(items, list):
                return items
    return re.split(r"\||\n", cell) if plural else [cell]


def _options(given: Any, cells: Mapping[str, Any]) -> tuple[tuple[str, ...], list[int]]:
    """A row's options, and the places of the right ones if the options themselves say."""
    marks: Sequence[Any] = ()
    if given is None:
        spread = {m[1] or m[2]: cells[m[0]] for m in map(_columns.OPTION.fullmatch, cells) if m}
        labels = sorted(spread, key=lambda label: (len(label), label))
        runs = (ascii_uppercase.lower(), map(str, range(27)), map(str, range(1, 27)))
        if len(labels) > 1 and all(labels != list(run)[: len(labels)] for run in runs):
            raise ValueError(f"an option is empty: it has only {', '.join(labels).upper()}")
        given = [spread[label] for label in labels] if len(labels) > 1 else []
    elif isinstance(given, str):
        given = _listed(given, plural=True)
    elif isinstance(given, Mapping):
        if isinstance(listed := given.get("choices", given.get("text")), list):
            given, marks = listed, given.get("labels", ())  # TruthfulQA and ARC, on the Hub.
        elif sorted(map(str.upper, given)) == list(ascii_uppercase[: len(given)]):
            given = [given[letter] for letter in sorted(given, key=str.upper)]
        else:
            given, marks = list(given), list(given.values())
            if any(mark not in (0, 1, "0", "1") for mark in marks):
                raise ValueError("options must map letters to texts, or texts to 1 (right) or 0")
    if not isinstance(given, list) or any(isinstance(o, dict | list | None) for o in given):
        raise ValueError(f"options must be a list of texts, not {given!r:.80}")
    return tuple(map(_text, given)), [at for at, mark in enumerate(marks) if mark in (1, "1")]


_Reading = Callable[[Question, str], int | None]


def _by_letter(question: Question, key: str) -> int | None:
    letter = key.strip("().").upper()
    return question.letters.index(letter) if letter in question.letters else None


def _by_text(question: Question, key: str) -> int | None:
    for options, wanted in (
        (question.options, key),
        ([option.casefold() for option in question.options], key.casefold()),
    ):
        if wanted in options:
            return options.index(wanted)
    return None


def _by_name(question: Question, key: str) -> int | None:
    found = {_by_letter(question, key), _by_text(question, key)} - {None}
    return found.pop() if len(found) == 1 else None


def _from(first: int) -> _Reading:
    return lambda question, key: {str(first + n): n for n in range(len(question.options))}.get(key)


_READINGS: Mapping[str, _Reading] = {
    "a letter": _by_letter,
    "an option's text": _by_text,
    "a letter or an option's text": _by_name,
    "a place from 0": _from(0),
    "a place from 1": _from(1),
}


def _right_letters(keyed: Sequence[tuple[str, Question, tuple[Any, ...]]]) -> list[tuple[str, ...]]:
    """Each question's gold letters, by the one reading of the keys that fits the whole file."""
    fitting: dict[str, list[tuple[str, ...]]] = {}
    furthest = 0
    for name, reading in _READINGS.items():
        letters = []
        for _, question, keys in keyed:
            found = [at for key in keys if (at := reading(question, str(key))) is not None]
            if len(found) < len(keys):
                break
            letters.append(tuple(ascii_uppercase[at] for at in found))
        furthest = max(furthest, len(letters))
        if len(letters) == len(keyed):
            fitting[name] = letters
    if not fitting:
        place, _, keys = keyed[furthest]
        raise ValueError(f"{place}: the answer {', '.join(map(str, keys))!r:.80} names no option")
    for (place, _, keys), *golds in zip(keyed, *fitting.values(), strict=True):
        if len(set(golds)) > 1:
            raise ValueError(
                f"{place}: the answer {keys[0]!r} could be {' or '.join(fitting)}; "
                "give letters, or places from 0 in a column named gold_index"
            )
    return next(iter(fitting.values()))
