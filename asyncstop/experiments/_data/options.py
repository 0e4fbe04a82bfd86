"""A row's options, and which of them its answer key names."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from string import ascii_uppercase
from typing import Any

from asyncstop.experiments._data import names
from asyncstop.experiments._data.rows import DataRow, as_text, unpacked

_LETTERED = re.compile(r"\(?([A-Z])[).:]\s*(\S.*)", re.DOTALL)


@dataclass(frozen=True, slots=True)
class Options:
    """The choices of one row.

    Attributes:
        labels: What the row itself calls each, if anything.
        right: The positions of the right ones, where the row marks them and needs no answer key.
    """

    texts: tuple[str, ...] = ()
    labels: tuple[str, ...] = ()
    right: tuple[int, ...] = ()


def read_options(row: DataRow, columns: Sequence[str] | None, gold: str | None) -> Options:
    """The options in these `columns`, or else under the usual names. `gold` is the key's column."""
    if columns is not None:
        return _listed(row.take(columns[0])) if len(columns) == 1 else _spread(row, columns, gold)
    if column := row.first(names.OPTIONS):
        return _listed(row.take(column))
    if gold and (wrong := sorted(filter(names.DISTRACTOR.fullmatch, row.unread))):
        return _spread(row, [gold, *wrong], gold)
    found = {m[1] or m[2]: m[0] for m in map(names.OPTION.fullmatch, row.unread) if m}
    labels = sorted(found, key=lambda label: (len(label), label))
    if len(labels) < 2:
        return Options()
    runs = (ascii_uppercase.lower(), map(str, range(27)), map(str, range(1, 27)))
    if all(labels != list(run)[: len(labels)] for run in runs):
        raise ValueError(f"an option is empty: it has only {', '.join(labels).upper()}")
    return _spread(row, [found[label] for label in labels], gold)


def _spread(row: DataRow, columns: Sequence[str], gold: str | None) -> Options:
    """Options that have a column each. If the gold's column is among them, it is the right one."""
    cells = [row.take(column) for column in columns]
    while cells and cells[-1] is None:
        cells.pop()
    if None in cells:
        raise ValueError(f"an option is empty: {columns[cells.index(None)]}")
    labels = tuple(map(names.plain, columns[: len(cells)]))
    right = [at for at, label in enumerate(labels) if gold and label == names.plain(gold)]
    return Options(_texts(cells), labels, tuple(right))


def _listed(cell: Any) -> Options:
    """Options that share one cell."""
    given = unpacked([] if cell is None else cell, plural=True)
    if isinstance(given, list) and given and all(isinstance(o, Mapping) for o in given):
        given = {field: [option.get(field) for option in given] for field in given[0]}
    if not isinstance(given, Mapping):
        return Options(_texts(given))
    if isinstance(texts := given.get("choices", given.get("text")), list):
        # ARC labels its options, and TruthfulQA marks the right ones.
        labels = tuple(map(as_text, given.get("label") or ()))
        return Options(_texts(texts), labels, _marked(given.get("labels") or ()))
    given = {key: item for key, item in given.items() if item is not None}  # Arrow pads objects.
    if sorted(map(str.upper, given)) == list(ascii_uppercase[: len(given)]):
        return Options(_texts([given[letter] for letter in sorted(given, key=str.upper)]))
    if any(mark not in (0, 1, "0", "1") for mark in given.values()):
        raise ValueError("options must map letters to texts, or texts to 1 (right) or 0")
    return Options(_texts(list(given)), right=_marked(list(given.values())))


def _texts(cells: Any) -> tuple[str, ...]:
    if not isinstance(cells, list) or any(isinstance(o, dict | list | None) for o in cells):
        raise ValueError(f"options must be a list of texts, not {cells!r:.80}")
    texts = tuple(map(as_text, cells))
    # Letters of their own, as in "(A) 21", would contradict ours once the options are reordered.
    lettered = [match for text in texts if (match := _LETTERED.fullmatch(text))]
    if "".join(match[1] for match in lettered) == ascii_uppercase[: len(texts)]:
        return tuple(match[2] for match in lettered)
    return texts


def unlettered(text: str) -> str:
    """An option without a letter of its own."""
    return match[2] if (match := _LETTERED.fullmatch(text)) else text


def _marked(marks: Sequence[Any]) -> tuple[int, ...]:
    return tuple(at for at, mark in enumerate(marks) if mark in (1, "1"))


_Reading = Callable[[Options, str], int | None]


def _by_label(options: Options, key: str) -> int | None:
    """By the row's own label, or else by letter."""
    wanted = names.plain(key.strip("()."))
    for labels in (options.labels, tuple(ascii_uppercase[: len(options.texts)])):
        if wanted in (plain := list(map(names.plain, labels))):
            return plain.index(wanted)
    return None


def _by_text(options: Options, key: str) -> int | None:
    if key not in options.texts:
        key = unlettered(key)
    for texts, wanted in (
        (options.texts, key),
        ([text.casefold() for text in options.texts], key.casefold()),
    ):
        if wanted in texts:
            return texts.index(wanted)
    return None


def _by_either(options: Options, key: str) -> int | None:
    found = {_by_label(options, key), _by_text(options, key)} - {None}
    return found.pop() if len(found) == 1 else None


def position_from(first: int) -> _Reading:
    """Reads a key as a position, counted from `first`."""
    return lambda options, key: {str(first + n): n for n in range(len(options.texts))}.get(key)


_READINGS: Mapping[str, _Reading] = {
    "a letter": _by_label,
    "an option's text": _by_text,
    "a letter or an option's text": _by_either,
    "a position from 0": position_from(0),
    "a position from 1": position_from(1),
}


def right_letters(keyed: Sequence[tuple[str, Options, tuple[Any, ...]]]) -> list[tuple[str, ...]]:
    """Each question's gold letters, by the one reading of the keys that fits the whole file.

    Args:
        keyed: Each question's line, its options and its keys.
    """
    fitting: dict[str, list[tuple[str, ...]]] = {}
    furthest = 0
    for name, reading in _READINGS.items():
        letters = []
        for _, options, keys in keyed:
            found = [at for key in keys if (at := reading(options, str(key))) is not None]
            if len(found) < len(keys):
                break
            letters.append(tuple(ascii_uppercase[at] for at in found))
        furthest = max(furthest, len(letters))
        if len(letters) == len(keyed):
            fitting[name] = letters
    if not fitting:
        location, _, keys = keyed[furthest]
        raise ValueError(
            f"{location}: the answer {', '.join(map(str, keys))!r:.80} names no option"
        )
    for (location, _, keys), *golds in zip(keyed, *fitting.values(), strict=True):
        if len(set(golds)) > 1:
            raise ValueError(
                f"{location}: the answer {keys[0]!r} could be {' or '.join(fitting)}; "
                "give letters, or positions from 0 in a column named gold_index"
            )
    return next(iter(fitting.values()))
