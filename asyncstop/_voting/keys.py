"""The keys that the library makes itself, for replies that it knows how to compare."""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

from asyncstop._values import Comparer

_SHORTEST_PHRASE = 16
"""A shorter string in a plain vote's JSON is never free text: it may be the answer itself."""


@dataclass(frozen=True, slots=True)
class Exact:
    """A key that agrees only with itself, and that no key of the user's can equal."""

    value: Hashable


@dataclass(frozen=True)
class ObjectKey(Exact):
    """The key of a reply's tool calls or JSON. It keeps the values, for partial comparison.

    Attributes:
        objects: The arguments of each call, or the JSON, with its comparer.
        in_turn: Whether it is a turn's key. Any string in a turn may be free text.
    """

    objects: Sequence[tuple[Comparer, Any]] = field(compare=False, repr=False)
    in_turn: bool = field(compare=False, repr=False)

    @classmethod
    def of(cls, *objects: tuple[Comparer, Any], in_turn: bool = True) -> Self:
        """The key of these values."""
        return cls(_key(objects, ()), objects, in_turn)

    def without(self, names: Collection[str]) -> Hashable:
        """The key that it would have if these fields were ignored."""
        return _key(self.objects, names) if names else self.value

    @cached_property
    def shape(self) -> Hashable:
        """The key that it would have if all its `texts` were ignored."""
        return self.without(self.texts)

    @cached_property
    def texts(self) -> dict[str, tuple[str, ...]]:
        """The strings in each field that may be free text. An `exact` field never is."""
        found: defaultdict[str, list[str]] = defaultdict(list)
        for comparer, value in self.objects:
            for each, part in comparer.parts(value):
                if each.name and not each.is_exact and isinstance(part, str | None):
                    found[each.full_name] += [] if part is None else [part]
        return {
            name: tuple(sorted(strings))
            for name, strings in found.items()
            if self.in_turn or any(len(text) >= _SHORTEST_PHRASE for text in strings)
        }


def json_key(comparer: Comparer, answer: Any) -> Hashable:
    """The key of a plain vote's JSON answer: an `ObjectKey` if it may hold free text."""
    key = ObjectKey.of((comparer, answer), in_turn=False)
    return key if key.texts else comparer.key(answer)


def _key(objects: Sequence[tuple[Comparer, Any]], without: Collection[str]) -> Hashable:
    """Parallel calls have no order, but a call that is made twice counts twice."""
    keys = Counter((comparer.tool, comparer.key(value, without)) for comparer, value in objects)
    return frozenset(keys.items())
