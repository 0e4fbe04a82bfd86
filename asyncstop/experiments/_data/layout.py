"""`Layout`: what the user says about a data set's columns."""

import re
from collections.abc import Callable

import msgspec

from asyncstop.experiments._data import names

# Braces around anything but a name, as in \boxed{} or a JSON example, are left as they are.
_FIELD = re.compile(r"\{\{([\w .-]+)\}\}|\{([\w .-]*\w[\w .-]*)\}")


class Layout(
    msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True
):
    """How to read a data set. What is left unset is found by the usual names of columns.

    Names ignore case and spacing, and ``a.b`` is the field ``b`` of the column ``a``.

    Attributes:
        prompt: The question, with ``{column}`` for each column that it holds. ``{{word}}`` stands
            for a word in braces.
        gold: The column of right answers.
        options: One column that lists the choices, or a column for each. Empty means none.
        id: The column of ids.
        columns: The headings of a table that has no header row.
        split: Which split of a saved data set, or which sheet of a workbook.
    """

    prompt: str | None = None
    gold: str | None = None
    options: tuple[str, ...] | None = None
    id: str | None = None
    columns: tuple[str, ...] = ()
    split: str | None = None

    def __post_init__(self) -> None:
        if self.prompt is not None and not prompt_columns(self):
            raise ValueError(f"prompt must name a column, as {{question}} does: {self.prompt!r}")
        for name in ("options", "columns"):
            if isinstance(value := getattr(self, name), str):
                raise TypeError(f"{name} must be a tuple of names, not {value!r}")


def prompt_columns(layout: Layout) -> list[str]:
    """The columns in the layout's prompt, as they are written there."""
    return [name for _, name in _FIELD.findall(layout.prompt or "") if name]


def named_columns(layout: Layout) -> list[str]:
    """Every column that the layout says the data set has."""
    others = [*(layout.options or ()), layout.gold, layout.id]
    return [*prompt_columns(layout), *filter(None, others)]


def question_columns(layout: Layout) -> set[str]:
    """The plain names of which a header, or an object that is one question, has at least one."""
    own = {names.plain(part) for name in prompt_columns(layout) for part in (name, root(name))}
    return own or {*names.QUESTION, "instruction"}


def root(column: str) -> str:
    """The column that ``a.b`` is a part of."""
    return column.partition(".")[0]


def fill(template: str, text_of: Callable[[str], str]) -> str:
    """`template` with each column's text. What the cells hold is never read as a template."""
    return _FIELD.sub(lambda m: text_of(m[2]) if m[2] else f"{{{m[1]}}}", template)
