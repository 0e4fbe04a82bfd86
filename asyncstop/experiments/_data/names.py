"""Which columns to read: those that a `Layout` names, or else those with the usual names.

The usual names cover common data sets only. In each list, an earlier name is preferred.
"""

import re
from collections.abc import Callable
from functools import lru_cache

import msgspec

QUESTION = ("question", "problem", "prompt", "query", "input", "question_text", "messages")
CONTEXT = ("instruction", "context", "passage", "body")
"""These go before the question, in this order."""

ID = ("id", "question_id", "unique_id", "qid", "uid")
OPTIONS = ("options", "choices", "mc1_targets")
INDEX = ("gold_index", "answer_index", "correct_index")
SEVERAL = ("answers", "gold_answers", "golds")
GOLD = (
    *("gold", "gold_answer", "correct_answer", "final_answer", "answer", "answer_key"),
    *SEVERAL,
    *("expected", "expected_answer", "ground_truth", "target", "correct", "label", "solution"),
    *("output", "ideal", "answer_number", "answers_spans.spans", "reward_model.ground_truth"),
)
TRUTH = ("ground_truth", "expected", "expected_answer", "answer_number")
"""Beside one of these, ``answer`` may hold a model's reply or a worked solution."""

OPTION = re.compile(r"(?:option|choice)_?([a-z]|\d\d?)|([a-j])")
"""A column that holds one option, such as ``B`` or ``Option 2``."""

DISTRACTOR = re.compile(r"(?:(?:incorrect|wrong)_answer|distractor)_?\d")
"""A column that holds one wrong option, where the gold column holds the right one."""

_BY_TESTS = (
    "its answers are programs, which are scored by running tests and not by comparing text. "
    "In Python, use Controller with vote=Best(run_tests), as in examples/best_code.py"
)
ADVICE = {
    ("test", "entry_point"): f"this looks like HumanEval: {_BY_TESTS}",
    ("code", "test_list"): f"this looks like MBPP: {_BY_TESTS}",
    ("ctx", "endings"): "this looks like HellaSwag, which is scored as multiple choice: pass "
    "--prompt '{ctx}' --options endings --gold label",
}
"""What to tell the user of a well-known set that the usual names cannot read, by its columns."""

_NAMES = frozenset((*QUESTION, *CONTEXT, *ID, *OPTIONS, *INDEX, *GOLD))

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


@lru_cache(maxsize=4096)
def plain(heading: str) -> str:
    """`heading` in the form used here: ``Answer Key`` and ``answerKey`` are ``answer_key``."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", heading[:100].strip(" \t\xa0\ufeff#:*"))
    return re.sub(r"[\s_-]+", "_", spaced.lower())


def is_known(column: str) -> bool:
    """Whether a column of this `plain` name is read without being asked for."""
    return column in _NAMES or bool(OPTION.fullmatch(column) or DISTRACTOR.fullmatch(column))


def prompt_columns(layout: Layout) -> list[str]:
    """The columns in the layout's prompt, as they are written there."""
    return [name for _, name in _FIELD.findall(layout.prompt or "") if name]


def named_columns(layout: Layout) -> list[str]:
    """Every column that the layout says the data set has."""
    others = [*(layout.options or ()), layout.gold, layout.id]
    return [*prompt_columns(layout), *filter(None, others)]


def question_columns(layout: Layout) -> set[str]:
    """The plain names of which a header, or an object that is one question, has at least one."""
    own = {plain(part) for name in prompt_columns(layout) for part in (name, root(name))}
    return own or {*QUESTION, "instruction"}


def root(column: str) -> str:
    """The column that ``a.b`` is a part of."""
    return column.partition(".")[0]


def fill(template: str, text_of: Callable[[str], str]) -> str:
    """`template` with each column's text. What the cells hold is never read as a template."""
    return _FIELD.sub(lambda m: text_of(m[2]) if m[2] else f"{{{m[1]}}}", template)
