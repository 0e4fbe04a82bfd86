"""An object as its fields: where each one is, and what it is counted as."""

from collections.abc import Hashable
from dataclasses import dataclass
from enum import Enum
from typing import Any

Path = tuple[Hashable, ...]
Cells = dict[Path, tuple[Hashable, Any]]
"""An object's fields by path: what each is counted as, and its value."""


class Mark(Enum):
    NONE = "None, which is a value like any other"
    MISSING = "the object lacks this field"
    ORPHAN = "the object lacks this field's parent"


@dataclass(frozen=True, slots=True)
class Object:
    """The key of an object, whose own fields have tallies."""

    kind: type


def dotted(path: Path) -> str:
    """A field's name as users write it."""
    return ".".join(map(str, path))


def is_leaf(key: Hashable) -> bool:
    """Whether a field that `key` won holds a value, and not an object with its own tallies."""
    return not isinstance(key, Object)
