"""What a data set may call its columns. In each list, an earlier name is preferred."""

import re

QUESTION = ("question", "problem", "prompt", "query", "input", "question_text")
ID = ("id", "question_id", "unique_id", "qid", "uid")
OPTIONS = ("options", "choices", "mc1_targets")
INDEX = ("gold_index", "answer_index", "correct_index")
SEVERAL = ("answers", "gold_answers", "golds")
GOLD = (
    *("gold", "gold_answer", "correct_answer", "final_answer", "answer", "answer_key"),
    *SEVERAL,
    *("expected", "expected_answer", "ground_truth", "target", "correct", "label", "solution"),
)
OPTION = re.compile(r"(?:option|choice)_?([a-z]|\d\d?)|([a-j])")
"""A column that holds one option, such as ``B`` or ``Option 2``."""

_NAMES = frozenset((*QUESTION, *ID, *OPTIONS, *INDEX, *GOLD))


def plain(heading: str) -> str:
    """`heading` in the form used here: ``Answer Key`` and ``answerKey`` are ``answer_key``."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", heading[:100].strip(" \t\xa0\ufeff#:*"))
    return re.sub(r"[\s_-]+", "_", spaced.lower())


def is_known(column: str) -> bool:
    """Whether a column of this `plain` name is read."""
    return column in _NAMES or bool(OPTION.fullmatch(column))
