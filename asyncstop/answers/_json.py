"""The extractor for JSON and typed models."""

import builtins
import re
from collections.abc import Callable, Collection, Hashable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any, TypeVar, cast, overload

import msgspec

from asyncstop._schemas import Schema
from asyncstop._values import Comparer, FieldOptions, field_names
from asyncstop.answers._extractor import Parser, Unreadable
from asyncstop.answers._reading.near_json import decode, find_json
from asyncstop.answers._reading.reasoning import strip_reasoning

_BLANKS = 32
_PADDING = re.compile(rf"[\]}}](?=\s{{{_BLANKS}}})")

T = TypeVar("T")


@dataclass(frozen=True, init=False)
class JSON(Parser[T]):
    """The JSON in a reply: all of it, or else the last object or array in its prose.

    It repairs unescaped LaTeX and line breaks, single quotes, unquoted keys, Python's constants,
    comments and stray commas. JSON that is cut short or of the wrong type gives ``None``. So do
    ``[2]`` in a sentence, a copy of the schema, and an object wrapped in another. The limits are 64
    levels, and 200,000 tokens for JSON that needs repair or lies in prose.

    If a reply starts with a valid value of ``type`` followed by 32 whitespace characters, the run
    closes its stream, since constrained models often pad their output up to the token limit.

    Two answers count as the same if all their fields are equal, and their lists are in the same
    order. Fields are named by dotted path, such as ``"lines.note"``. In place of `ignore` or
    `unordered`, a field's schema may have ``"x-asyncstop": "ignore"`` or ``"unordered"``.

    If a string of 16 or more characters is new in every sample, the vote goes by the other fields,
    if there are any. It then ends undecided, and `Result.detail` gives the `ignore` that would
    settle it.

    Attributes:
        type: What to decode to: a dataclass, ``TypedDict``, msgspec ``Struct``, pydantic model or
            an annotation such as ``list[int]``. By default, plain dicts and lists.
        ignore: Fields that need not agree, such as an explanation.
        unordered: Lists whose order does not matter, or True for all of them.

    Raises:
        TypeError: If JSON cannot be decoded to ``type``.
        ValueError: If ``type`` has no field of a name in `ignore` or `unordered`.
    """

    type: Any = None
    ignore: tuple[str, ...] = field(default=(), kw_only=True)
    unordered: tuple[str, ...] | bool = field(default=(), kw_only=True)

    @overload
    def __init__(
        self,
        type: builtins.type[T],
        *,
        ignore: Collection[str] = (),
        unordered: Collection[str] | bool = (),
    ) -> None: ...
    @overload
    def __init__(
        self: "JSON[Any]",
        type: object = None,
        *,
        ignore: Collection[str] = (),
        unordered: Collection[str] | bool = (),
    ) -> None: ...
    def __init__(
        self,
        type: Any = None,
        *,
        ignore: Collection[str] = (),
        unordered: Collection[str] | bool = (),
    ) -> None:
        if not isinstance(unordered, bool):
            unordered = field_names("unordered", unordered)
        vars(self).update(type=type, ignore=field_names("ignore", ignore), unordered=unordered)
        try:
            comparer = self.comparer
        except (TypeError, NameError) as error:
            raise TypeError(f"cannot decode JSON to type={type!r}: {error}") from None
        for name in comparer.options.names if comparer.schema else ():
            if not comparer.schema.may_have(name.split(".")):
                raise ValueError(f"{name!r} is not a field of {type!r}")

    @cached_property
    def instruction(self) -> str:  # type: ignore[override]
        """The sentence for the prompt, which gives the JSON Schema of ``type``."""
        request = "End your reply with the final answer as JSON"
        if self.type is None:
            return f"{request}."
        schema = msgspec.json.encode(self.schema).decode()
        return f"{request} that fits this JSON Schema: {schema}"

    @property
    def schema(self) -> dict[str, Any]:
        """The JSON Schema of ``type``, as a new dict. Without a type it is empty."""
        return {} if self.type is None else _schema(self.type)

    def why_unread(self, text: str) -> str:
        """Say why ``text`` gives no answer, with the validation error if there is one."""
        return super().why_unread(text) or "the JSON is null or empty"

    def key(self, answer: Any) -> Hashable:
        """Return the vote key for an answer: all its fields, except the ignored ones."""
        return self.comparer.key(answer)

    def watch(self) -> Callable[[str], bool] | None:
        """Return a function that finds where a valid value of ``type`` is followed by padding."""
        return None if self.type is None else _PaddingWatcher(self._before_padding).feed

    @cached_property
    def comparer(self) -> Comparer:
        """How its answers are compared. `PerField` and `Turn` add their own options to it."""
        # Decoded models are compared by their attributes' names, not by their aliases.
        schema = Schema(self.type and _schema(self.type, by_alias=False))
        return Comparer(FieldOptions(ignore=self.ignore, unordered=self.unordered), schema)

    @cached_property
    def _aliased(self) -> Schema:
        return Schema(self.schema or None)

    def _parse(self, text: str) -> T:
        if self.type is not None and (answer := self._before_padding(text)) is not None:
            return cast(T, answer)
        if (document := find_json(text)) is None:
            raise Unreadable("the reply has no JSON")
        if document.json is None:
            problem = "cut short" if document.after is None else "malformed"
            raise Unreadable(f"the JSON is {problem}")
        try:
            return cast(T, self._validate(document.json))
        except ValueError as error:
            raise Unreadable(" ".join(str(error).split())[:300]) from None

    def _before_padding(self, text: str) -> Any:
        """Return the valid answer that is all of ``text`` up to its first padding, or ``None``."""
        padding = _PADDING.search(text)
        document = padding and find_json(strip_reasoning(text[: padding.end()]))
        if document and document.json and not (document.before or document.after):
            with suppress(ValueError):
                return self._validate(document.json)
        return None

    def _validate(self, json: str) -> Any:
        value = decode(json)
        if self.type is None:
            return value
        # pydantic may accept a field under its alias or under its name.
        problem = self._aliased.misplaced_fields(value)
        if problem and self.comparer.schema.misplaced_fields(value):
            raise ValueError(problem)
        return msgspec.json.decode(json, type=self.type, strict=False, dec_hook=_pydantic)


class _PaddingWatcher:
    """Buffers a streamed reply up to its first padding, and then parses it once."""

    def __init__(self, read: Callable[[str], Any]) -> None:
        self._read = read
        self._pieces: list[str] | None = []
        self._tail = ""

    def feed(self, text: str) -> bool:
        if self._pieces is None:
            return False
        self._pieces.append(text)
        self._tail = self._tail[-_BLANKS:] + text
        if not _PADDING.search(self._tail):
            return False
        reply, self._pieces = "".join(self._pieces), None
        return self._read(reply) is not None


def _pydantic(model: Any, value: Any) -> Any:
    return model.model_validate_json(msgspec.json.encode(value))


@lru_cache(maxsize=128)
def _pydantic_schema(model: Any, by_alias: bool) -> bytes:
    """Cached, because building a schema costs more CPU than an entire vote."""
    return msgspec.json.encode(model.model_json_schema(by_alias=by_alias))


def _schema(annotation: Any, *, by_alias: bool = True) -> dict[str, Any]:
    definitions: dict[str, Any] = {}

    def describe(model: Any) -> dict[str, Any]:
        if not isinstance(model, type) or not hasattr(model, "model_json_schema"):
            raise NotImplementedError
        schema = msgspec.json.decode(_pydantic_schema(model, by_alias), type=dict)
        definitions.update(schema.pop("$defs", {}))
        return schema

    schema = msgspec.json.schema(annotation, schema_hook=describe)
    if definitions:
        schema["$defs"] = schema.get("$defs", {}) | definitions
    return msgspec.json.decode(msgspec.json.encode(schema), type=dict)
