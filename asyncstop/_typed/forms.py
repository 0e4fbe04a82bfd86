"""For each kind of output: how to ask for it, and how to read it."""

import json
import unicodedata
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property, lru_cache
from typing import Any, Literal, get_origin

import msgspec

from asyncstop._values import Comparer
from asyncstop._wire.schemas import response_format
from asyncstop.answers import JSON, Extractor, FinalAnswer, Label, Number

_SCALARS = {int: "a whole number", float: "a number", str: "a short string"}
_KINDS = "int, float, bool, str, a Literal, an Enum, a list of labels, or a class with fields"


@dataclass(frozen=True)
class Form(Extractor[Any]):
    """Reads an answer of the type `output` from a reply in the form that it asks for.

    Servers constrain only objects, so anything else is asked for as ``{"answer": ...}``. A number,
    a label or a string is also read from a reply that gives it in words, as in ``Answer: 5``.

    Attributes:
        output: The answer's type, or a `Label`.
        reason: Whether the object begins with a ``reasoning`` field.
    """

    output: Any
    reason: bool = False
    _json: JSON[Any] = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        answer = self.unwrapped.type
        if self._is_wrapped:
            fields = [*[("reasoning", str)] * self.reason, ("answer", answer)]
            answer = msgspec.defstruct("Reply", fields, forbid_unknown_fields=True)
        object.__setattr__(self, "_json", JSON(answer))

    @property
    def label(self) -> Label[Any] | None:
        """The labels, if the answer is one of a known set."""
        return self.output if isinstance(self.output, Label) else None

    @cached_property
    def has_fields(self) -> bool:
        """Whether the answer is an object."""
        schema = self.unwrapped.schema
        name = schema.get("$ref", "").rpartition("/")[2]
        return "properties" in (schema["$defs"][name] if name else schema)

    @cached_property
    def unwrapped(self) -> JSON[Any]:
        """The extractor for the answer's own JSON, which knows its schema and how to compare it."""
        return JSON(Literal[self.label.texts] if self.label else self.output)

    @property
    def comparer(self) -> Comparer:
        return self.unwrapped.comparer

    @cached_property
    def response_format(self) -> dict[str, Any]:
        """The setting that makes a server keep to the form."""
        return response_format(self._json.type)

    @cached_property
    def instruction(self) -> str:  # type: ignore[override]
        """The request for this form."""
        if self.label:
            listed = ", ".join(json.dumps(text, ensure_ascii=False) for text in self.label.texts)
            wanted = f"one of {listed}"
            if not self.reason:  # Samples then share their prompt with the request for logprobs.
                return f"Reply with exactly {wanted}, without quotes or any other words."
        elif not (wanted := _SCALARS.get(self.output, "")):
            schema = msgspec.json.encode(self.unwrapped.schema).decode()
            wanted = f"JSON that fits this JSON Schema: {schema}"
        if not self._is_wrapped:
            return f"Reply with only {wanted}"
        reasoning = '"reasoning": "<your reasoning, step by step>", ' * self.reason
        return f'Reply with only the JSON object {{{reasoning}"answer": X}}, where X is {wanted}.'

    def __call__(self, text: str) -> Any:
        if (reply := self._json(text)) is None:
            return self._in_words(text)
        if not self._is_wrapped:
            return reply
        return self.label(reply.answer) if self.label else reply.answer

    def why_unread(self, text: str) -> str:
        return (self.label or self._json).why_unread(text)

    def key(self, answer: Any) -> Hashable:
        if self.output is str:
            return " ".join(unicodedata.normalize("NFC", answer).casefold().split()).rstrip(".")
        return answer if self.label else self.unwrapped.key(answer)

    def watch(self) -> Callable[[str], bool] | None:
        return self._json.watch()

    @cached_property
    def _is_wrapped(self) -> bool:
        return self.reason or not self.has_fields

    @cached_property
    def _in_words(self) -> Callable[[str], Any]:
        readers = {int: _whole_number, float: _any_number, str: _short_text}
        return self.label or readers.get(self.output) or (lambda text: None)


def form_of(output: Any, reason: bool) -> Form:
    """The form for the `output` of ``llm.vote``.

    Raises:
        TypeError: `output` is not a supported type.
        ValueError: It lists fewer than two labels, or a blank or repeated one.
    """
    if not isinstance(reason, bool):
        raise TypeError(f"reason must be True or False, not {reason!r}")
    if isinstance(output, Sequence) and not isinstance(output, str | bytes):
        return _cached_form(Label(list(output)), reason, repr(output))
    if not (isinstance(output, type) or get_origin(output)):
        raise TypeError(f"output must be {_KINDS}, not {output!r}")
    is_enum = isinstance(output, type) and issubclass(output, Enum)
    if output is bool or is_enum or get_origin(output) is Literal:
        return _cached_form(Label(output), reason, repr(output))
    try:
        return _cached_form(output, reason, "")
    except TypeError as error:
        raise TypeError(f"output must be {_KINDS}: {error}") from None


@lru_cache(maxsize=256)
def _cached_form(output: Any, reason: bool, written: str) -> Form:
    """`written` keeps apart labels that are equal, such as ``[0, 1]`` and ``[False, True]``."""
    return Form(output, reason)


def _whole_number(text: str) -> int | None:
    return number if isinstance(number := Number()(text), int) else None


def _any_number(text: str) -> float | None:
    number = Number()(text)
    return None if number is None or abs(number) > 1e300 else float(number)


def _short_text(text: str) -> str | None:
    answer = FinalAnswer()(text)
    return None if answer is None or answer.startswith(("{", "[")) else answer
