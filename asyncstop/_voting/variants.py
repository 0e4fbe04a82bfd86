"""`Variants`: one vote over several prompts that ask the same question."""

import random
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import replace
from enum import Enum
from string import ascii_uppercase
from typing import Any, Self, TypeAlias, TypeVar, final

from asyncstop import _checks
from asyncstop.sources import DescribedSource, Ensemble, Source, describe, members_of

T = TypeVar("T")

Variant: TypeAlias = Source | tuple[Source, Mapping[Any, Any] | Callable[[Any], Any]]


@final
class Variants(Ensemble):
    """A source that takes several prompts in turn, and maps each one's answer to a common one.

    Resampling one prompt cannot reveal a bias that the prompt causes: a judge that always says "A"
    is unanimous. With the options in both orders, its votes split. A vote is not decided until
    every variant has cast a vote.

    Args:
        variants: Each is ``(source, mapping)``, or a source whose answers need no mapping. The
            mapping is a dict from what `extract` reads to the common answer, or a plain function.
            Case is ignored if no key matches exactly. An answer with no mapping casts no vote.

    Raises:
        TypeError: A variant is neither a source nor such a pair.
    """

    def __init__(self, *variants: Variant) -> None:
        if not variants:
            raise TypeError("Variants takes one or more (source, mapping) pairs")
        super().__init__(*(member for each in variants for member in _members(each)))

    @classmethod
    def shuffled(
        cls,
        ask: Callable[[dict[str, T]], Source],
        options: Iterable[T],
        *,
        orders: int = 4,
        seed: int | None = None,
    ) -> Self:
        """Variants that list the same options in different orders. The answer is the option.

        The orders are rotations, so no option has the same position twice. A reply may give an
        option's letter or the option itself.

        Args:
            ask: Makes the source for one order, given as ``{"A": first, "B": second, ...}``.
            options: From 2 to 26 labels or candidates.
            orders: The most orders to use. Each costs at least one trace.
            seed: Shuffles the options before they are rotated. By default the first order is yours.

        Raises:
            ValueError: There are too few or too many options, or `orders` is below 2.
        """
        _checks.function("ask", ask)
        _checks.whole("orders", orders, 2)
        if isinstance(options, str):
            raise TypeError(f"options must be a list, not {options!r}")
        listed = list(options)
        _checks.whole("the number of options", len(listed), 2, len(ascii_uppercase))
        if seed is not None:
            random.Random(seed).shuffle(listed)
        letters, orders = ascii_uppercase[: len(listed)], min(orders, len(listed))
        names = {_name(option): option for option in listed}
        if not {name.upper() for name in names}.isdisjoint(letters):
            names = {}  # The reply "A" must then mean the first option shown.
        variants = []
        for turn in range(orders):
            first = turn * len(listed) // orders
            shown = dict(zip(letters, listed[first:] + listed[:first], strict=True))
            variants.append((ask(dict(shown)), names | shown))
        return cls(*variants)


def _members(variant: Variant) -> list[Source]:
    source, mapping = variant if isinstance(variant, tuple) and len(variant) == 2 else (variant, {})
    if not callable(source) or not (callable(mapping) or isinstance(mapping, Mapping)):
        raise TypeError(f"a variant must be a source or (source, mapping), not {variant!r}")
    members = members_of(source)
    if any(describe(member).variant for member in members):
        raise TypeError("Variants cannot be nested: list all the variants in one")
    convert = mapping if callable(mapping) else AnswerMap(mapping) if mapping else _unchanged
    return [DescribedSource(m, replace(describe(m), variant=convert)) for m in members]


class AnswerMap:
    """Maps an answer by exact match, or else by case-insensitive text. Unknown ones give None."""

    def __init__(self, mapping: Mapping[Any, Any]) -> None:
        self._mapping = dict(mapping)
        self._by_text: dict[str, list[Any]] = {}
        for answer, common in mapping.items():
            self._by_text.setdefault(_name(answer).casefold(), []).append(common)

    def __call__(self, answer: Any) -> Any:
        if isinstance(answer, Hashable) and answer in self._mapping:
            return self._mapping[answer]
        matches = self._by_text.get(_name(answer).casefold(), [])
        return matches[0] if len(matches) == 1 else None


def _name(option: object) -> str:
    return str(option.value if isinstance(option, Enum) else option)


def _unchanged(answer: T) -> T:
    return answer
