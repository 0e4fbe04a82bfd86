"""The extractors whose answer is text: `FinalAnswer`, `Text` and `Regex`."""

import re
from collections import deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from asyncstop.answers._extractor import (
    Extractor,
    Group,
    Parser,
    Unreadable,
    groups_fitting,
    likeliest,
)
from asyncstop.answers._normalise.canonical import (
    canonical,
    fold,
    key_of,
    may_be_versions,
    same,
    tidy,
    value_of,
)
from asyncstop.answers._normalise.markup import plain, without_accents
from asyncstop.answers._reading.reasoning import strip_reasoning
from asyncstop.answers.replies import stated

_ONLY_PUNCTUATION = "the answer is only punctuation"


@dataclass(frozen=True, kw_only=True)
class FinalAnswer(Parser[str]):
    r"""The default extractor: a reply's final answer as a canonical string.

    It reads ``\boxed{}``, ``<answer>`` tags, "Answer:" and "the answer is" in ten languages, ``####
    N``, a JSON reply's ``answer`` field, and an entire tool call. Numbers are exact, so ``1,200.0``
    is ``"1200"`` and ``\frac12`` is ``"0.5"``. A unit stays in the answer: ``7`` may be counted
    with ``7 cm``, but ``7 km`` never is. An option is given as its capital letter. A refusal, or a
    reply that is all reasoning, gives ``None``.

    Attributes:
        bare: Also read a reply of up to eight words that marks no answer. Default true.
    """

    bare: bool = True
    instruction = (
        'End your reply with a line that starts with "Answer:" and gives only the final answer.'
    )

    def __post_init__(self) -> None:
        if not isinstance(self.bare, bool):
            raise TypeError(f"bare must be True or False, not {self.bare!r}")

    def _parse(self, text: str) -> str:
        found = stated(text, bare=self.bare)
        if answer := found.text if found.is_data else canonical(found.text, found.writing):
            return answer
        raise Unreadable(_ONLY_PUNCTUATION)

    def key(self, answer: str) -> Hashable:
        """Return the vote key: case-folded words, or a value with its unit and other words."""
        return key_of(answer)

    def family(self, key: Any) -> Hashable:
        """Return the key without its unit. Keys of different families are never merged."""
        return value_of(key)

    def equal(self, first: Any, candidate: Any) -> bool:
        """Say whether two keys may be the same answer, as those of ``7`` and ``7 cm`` may."""
        return same(first, candidate)

    def assign(self, key: Any, groups: Sequence[Group]) -> Group | None:
        """Return the group with most votes in which every member is `equal` to ``key``.

        The bare numbers ``3.10`` and ``3.1`` are kept apart, since they may be versions.
        """
        fitting = groups_fitting(key, groups, lambda a, b: same(a, b) and not may_be_versions(a, b))
        return likeliest(fitting)


@dataclass(frozen=True)
class Text(Parser[str]):
    """A short text answer, in lower case and without accents, punctuation or a leading article.

    The answer is found as by `FinalAnswer`, but is never read as a number or an option letter.
    """

    instruction = (
        'End your reply with a line that starts with "Answer:" and gives the answer in a few words.'
    )

    def _parse(self, text: str) -> str:
        found = stated(text)
        if answer := found.text if found.is_data else normalise(tidy(found.text)):
            return answer
        raise Unreadable(_ONLY_PUNCTUATION)


_DROPPED = re.compile(r"'|(?<=\b[a-z])\.(?=[a-z]\b)|(?<=\d),(?=\d{3}\b)")
# Signs, decimal points and the like carry meaning, as do the marks in C++ and C#.
_PUNCTUATION = re.compile(r"((?<!\w)[-.](?=\d)|(?<=\d)[./:](?=\d))|[-.,;:!?\"()\[\]{}/_*—]")


def normalise(text: str) -> str:
    """Return text without case, Latin accents, punctuation or a leading article."""
    text = _DROPPED.sub("", without_accents(plain(text).casefold()))
    text = _PUNCTUATION.sub(lambda mark: mark[1] or " ", text)
    return fold(" ".join(text.replace(" & ", " and ").split()))


@dataclass(frozen=True)
class Regex(Extractor[str | tuple[str, ...]]):
    """The last match of a regular expression outside the reasoning.

    The answer is the group named ``answer`` if there is one, or else the one group that matched,
    or else the whole match. Several groups that matched give a tuple. Each is trimmed. The pattern
    runs on the event loop, so it must not backtrack without bound.

    Attributes:
        pattern: The expression, as text or compiled.

    Raises:
        ValueError: If the pattern is empty or does not compile.
    """

    pattern: str | re.Pattern[str]

    def __post_init__(self) -> None:
        if not isinstance(getattr(self.pattern, "pattern", self.pattern), str):
            raise TypeError(f"pattern must be a regular expression for text, not {self.pattern!r}")
        try:
            if not re.compile(self.pattern).pattern:
                raise re.error("it is empty")
        except re.error as error:
            raise ValueError(f"pattern {self.pattern!r} cannot be used: {error}") from None

    @cached_property
    def instruction(self) -> str:  # type: ignore[override]
        """The sentence for the prompt, which quotes the pattern."""
        return (
            "End your reply with the final answer, written to match this regular expression: "
            + re.compile(self.pattern).pattern
        )

    def __call__(self, text: str) -> str | tuple[str, ...] | None:
        """Return the answer in ``text``, or ``None``."""
        matches = re.finditer(self.pattern, strip_reasoning(text))
        if not (last := deque((match for match in matches if match[0]), maxlen=1)):
            return None
        match = last[0]
        groups = [match["answer"]] if "answer" in match.re.groupindex else match.groups()
        parts = tuple(part.strip() for part in groups or [match[0]] if part is not None)
        if not any(parts):
            return None
        return parts if len(parts) > 1 else parts[0]
