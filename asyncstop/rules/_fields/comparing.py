"""What a value is counted as, given the fields that are ignored, unordered or normalised."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Any

from asyncstop._values import freeze, kind, members

# Spaces and punctuation, except where they are part of a number, as in -1.5, 3-4 or 6".
_STRAY_MARKS = re.compile(
    r"""[.,-](?!\d)|(?<=[^\W\d])-|(?<!\d)["'`\u2018-\u201f]|[!?;]|(?<!\d)\s|\s(?!\d)"""
)


class Mark(Enum):
    """Keys that stand for no value of the user's."""

    NONE = "None, which is a value like any other"
    MISSING = "the object lacks this field, or the table this row"
    TABLE = "a list whose items have their own tallies"


@dataclass(frozen=True, slots=True)
class Object:
    """The key of an object, whose fields have their own tallies."""

    kind: type


@dataclass(frozen=True)
class Comparison:
    """`PerField`'s ways of comparing. A field is named by its dotted path, with no row numbers."""

    ignore: Collection[str]
    unordered: Collection[str] | bool
    ordered: Collection[str]
    normalise: Mapping[str, Callable[[Any], Any]]

    def fields(self, value: Any, name: str) -> dict[Hashable, Any] | None:
        """The fields of `value` that get a vote, or None if it is not an object."""
        fields = None if name in self.normalise else members(value)
        if fields is None:
            return None
        return {k: v for k, v in fields.items() if join(name, k) not in self.ignore}

    def key(self, value: Any, name: str) -> Hashable:
        """What the whole of `value` is counted as."""
        if (fields := self.fields(value, name)) is not None:
            return kind(value), frozenset(
                (k, self.key(v, join(name, k))) for k, v in fields.items()
            )
        if isinstance(value, list | tuple):
            items = tuple(self.key(item, name) for item in value)
            return frozenset(Counter(items).items()) if self._is_unordered(name) else items
        if value is not None and name in self.normalise:
            value = self.normalise[name](value)
        return Mark.NONE if value is None else freeze(value)

    def shape(self, value: Any, name: str, *, is_row: bool) -> Hashable:
        """What `value` votes for in its own tally: its `key`, unless its parts have tallies."""
        if self.fields(value, name) is not None:
            return Object(kind(value))
        if not isinstance(value, list | tuple) or is_row or name in self.ordered:
            return self.key(value, name)
        if self._is_unordered(name) or (value and all(members(v) is not None for v in value)):
            return Mark.TABLE
        return self.key(value, name)

    def cells(self, value: Any, name: str) -> set[tuple[str, Hashable]]:
        """The plain values in `value`, each with its field's name."""
        fields = self.fields(value, name)
        if not fields:
            return {(name, self.key(value, name))}
        return {cell for k, v in fields.items() for cell in self.cells(v, join(name, k))}

    def unmatched(self, answers: Collection[Any]) -> list[str]:
        """The names that were given, and that none of `answers` has."""
        unordered = () if isinstance(self.unordered, bool) else self.unordered
        named = {*self.ignore, *unordered, *self.ordered, *self.normalise}
        for answer in answers:
            named -= set(_names(answer, "") if named else ())
        return sorted(named)

    def _is_unordered(self, name: str) -> bool:
        return name not in self.ordered and (
            self.unordered is True or name in (self.unordered or ())
        )


def join(name: str, field: object) -> str:
    """The dotted name of a field of `name`, which is empty for the whole answer."""
    return f"{name}.{field}" if name else str(field)


def loosely(value: Any) -> Any:
    """Text without its case, its spacing, or punctuation outside a number."""
    if not isinstance(value, str):
        return value
    return _STRAY_MARKS.sub("", " ".join(unicodedata.normalize("NFC", value).casefold().split()))


def _names(value: Any, name: str) -> Iterator[str]:
    yield name
    for field, member in (members(value) or {}).items():
        yield from _names(member, join(name, field))
    for item in value if isinstance(value, list | tuple) else ():
        yield from _names(item, name)
