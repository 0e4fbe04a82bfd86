"""What has to agree between two tool calls, or two JSON replies, for them to share a tally."""

import json
from collections import Counter
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from asyncstop._values import freeze, kind, members
from asyncstop._voting.free_text import is_free_text, is_reply, is_search
from asyncstop._voting.schemas import Schema

Path: TypeAlias = tuple[str, ...]
Schemas: TypeAlias = Mapping[str | None, Schema]
"""By the tool's name; None for a JSON reply's."""

_CALLS_START = '[{"arguments":'  # As `canonical_tool_calls` writes them.
_NO_SCHEMA = Schema(None)
_LEFT_OUT = object()


@dataclass(slots=True)
class Parts:
    """A reply, split into what is compared and what is not.

    Attributes:
        key: What is compared.
        left_out: The dotted name and the value of everything else.
        has_substance: Whether `key` holds an action or a value, and not only a reply's shape.
        names: Every name that `ignore` could use for one of its fields.
    """

    key: Hashable = None
    left_out: list[tuple[str, str]] = field(default_factory=list)
    has_substance: bool = False
    names: set[str] = field(default_factory=set)

    @property
    def text(self) -> str:
        """All that is left out."""
        return "\n".join(value for _, value in self.left_out)


class Comparison:
    """Leaves out of a reply its free text and the fields in `ignore`, but none in `exact`.

    Args:
        is_described: Whether `schemas` tell of every field. If not, only the replies can.

    Raises:
        ValueError: A name is no field of the schemas.
    """

    def __init__(
        self,
        schemas: Schemas,
        ignore: Collection[str],
        exact: Collection[str],
        *,
        is_described: bool,
    ) -> None:
        self._schemas = schemas
        self._ignore, self._exact = frozenset(ignore), frozenset(exact)
        self._unknown = [name for name in (*ignore, *exact) if not is_field(name, schemas)]
        if is_described and self._unknown:
            known = [f"{t}.{name}" if t else name for t, s in schemas.items() for name in s.names]
            raise ValueError(
                f"{self._unknown[0]!r} is no field of this turn's tools or output: {_listed(known)}"
            )

    def check_names(self, replies: Collection[Parts]) -> None:
        """Raise ValueError for a name that neither the schemas nor these replies have."""
        seen = {name for reply in replies for name in reply.names}
        if replies and (unknown := [name for name in self._unknown if name not in seen]):
            raise ValueError(
                f"{unknown[0]!r} is no field of any reply: {_listed(sorted(seen))}. If it is "
                "optional, or another tool's, give the definitions in tools= or structured="
            )

    def of_answer(self, answer: Any) -> Parts:
        """The parts of a JSON reply, once decoded."""
        parts = Parts()
        parts.key = self._key(answer, None, (), parts)
        return parts

    def of_calls(self, text: str) -> Parts | None:
        """The parts of a turn's tool calls; None if `text` is something else."""
        if not text.startswith(_CALLS_START):
            return None
        parts = Parts()
        calls: Counter[Hashable] = Counter()
        try:
            for call in json.loads(text):
                own, name = Parts(), str(call["name"])
                key = name, self._key(call["arguments"], name, (), own)
                # Two searches or three is a matter of wording, but two payments or three is not.
                free = [] if own.has_substance else [dotted for dotted, _ in own.left_out]
                calls[key] = 1 if free and is_search(name, free) else calls[key] + 1
                parts.left_out += own.left_out
                parts.names |= own.names
                parts.has_substance |= own.has_substance or not is_reply(name)
        except (ValueError, LookupError, TypeError, RecursionError):
            return None  # Prose that only begins like a call.
        parts.key = frozenset(calls.items())
        return parts

    def _key(
        self, value: Any, tool: str | None, path: Path, parts: Parts, exact: bool = False
    ) -> Hashable:
        schema = self._schemas.get(tool, _NO_SCHEMA)
        dotted = ".".join(path)
        names = {dotted, f"{tool}.{dotted}"} if tool else {dotted}
        parts.names |= names if path else set()
        exact = exact or not names.isdisjoint(self._exact)
        may_be_text = bool(path) and not exact and isinstance(value, str | None)
        if names & self._ignore or (
            may_be_text and is_free_text(value, path[-1], tool) and not schema.restricts(path)
        ):
            parts.left_out.append((dotted, str(value or "")))
            return _LEFT_OUT
        if (fields := members(value)) is not None:
            keys = [
                (name, self._key(member, tool, (*path, str(name)), parts, exact))
                for name, member in sorted(fields.items(), key=lambda item: str(item[0]))
                if tool is None or not schema.is_default((*path, str(name)), member)
            ]
            return kind(value), tuple(pair for pair in keys if pair[1] is not _LEFT_OUT)
        if isinstance(value, list | tuple):
            items = [self._key(item, tool, path, parts, exact) for item in value]
            kept = tuple(item for item in items if item is not _LEFT_OUT)
            if items and not kept:
                return _LEFT_OUT
            parts.has_substance |= not items
            return kept
        parts.has_substance = True
        return isinstance(value, bool), freeze(value)


def is_field(name: str, schemas: Schemas) -> bool:
    """Whether a field may have this dotted name, with or without its tool's in front."""
    return any(
        schema.may_have(path.split("."))
        for tool, schema in schemas.items()
        for path in {name, name.removeprefix(f"{tool}.")}
    )


def _listed(names: Sequence[str]) -> str:
    some = ", ".join(repr(name[:60]) for name in names[:20]) + (", ..." if names[20:] else "")
    return f"the fields are {some}" if names else "there are no fields to compare"
