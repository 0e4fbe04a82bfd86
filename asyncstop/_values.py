"""Answers as values: which ones can be voted for, their fields, and their hashable forms."""

import dataclasses
from collections.abc import Hashable, Mapping, Sequence, Set
from typing import Any, cast

import msgspec

_PLAIN = frozenset({str, int, float, bool, list, type(None)})


def is_answer(value: object) -> bool:
    """Whether `value` can be voted for: anything but None, the empty string and NaN."""
    if isinstance(value, str):
        return value != ""
    return value is not None and (not isinstance(value, Hashable) or value == value)


def members(value: Any) -> Mapping[Any, Any] | None:
    """The fields of a mapping, dataclass, msgspec struct or pydantic model; otherwise None."""
    if type(value) in _PLAIN or isinstance(value, type):
        return None
    if isinstance(value, Mapping):
        return value
    if dataclasses.is_dataclass(value):
        return {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if f.init}
    if isinstance(value, msgspec.Struct):
        return msgspec.structs.asdict(value)
    return dict(value) if hasattr(value, "model_validate") else None


def kind(value: Any) -> type:
    """The type of an object with `members`. Objects of different kinds are different answers."""
    return dict if isinstance(value, Mapping) else type(value)


def freeze(value: Any) -> Hashable:
    """A hashable stand-in for `value`, so that equal lists, dicts and models count as equal."""
    try:
        hash(value)
    except TypeError:
        if (fields := members(value)) is not None:
            declared = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
            compared = fields.keys() - {each.name for each in declared if not each.compare}
            return kind(value), frozenset((name, freeze(fields[name])) for name in compared)
        if isinstance(value, Set):
            return frozenset(value)
        if isinstance(value, Sequence):
            return tuple(map(freeze, value))
        name = type(value).__name__
        raise TypeError(f"cannot count answers of type {name}: give a hashable `key`") from None
    return cast(Hashable, value)
