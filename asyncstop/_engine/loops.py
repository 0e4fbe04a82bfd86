"""Finds a model that is stuck writing the same passage again and again.

A loop is `LOOP_LENGTH` characters that repeat one passage exactly, at least three times. Data may
repeat like that and still come to an end, so code blocks, arrays, and lines that are not prose,
such as code, YAML or the rows of a table, get `DATA_LENGTH`.

The text is examined at positions that depend only on the text itself, so the result does not
depend on how it was split into chunks. Ordinary text is examined once every 3,200 characters.
"""

import re

LOOP_LENGTH = 9_600
DATA_LENGTH = 100_000

_LONGEST_PASSAGE = LOOP_LENGTH // 3
_STEP = 300
"""Characters between checks once the text has begun to repeat."""

_VALUES = re.compile(
    r"(?:[-+\d.,:;&\\\s()\[\]{}]|(?<=\d)e|true|false|null|none|nan)*", re.IGNORECASE
)
# A sentence, a label such as "Answer:", a sum, or LaTeX.
_PROSE_LINE = re.compile(
    r"[.?!\u2026\u3002\uff1f\uff01\u061f\u0964][*)]*$|^[*#\s]*[A-Z][\w ]{0,40}:|^[\d(][^=]*=|^[$\\]"
)
# A line that is indented, an item, a comment or a row, or has a lower-case key, may end like prose.
_DATA_LINE = re.compile(r"^(?:\s\s|- |[a-z_][\w-]*: )|# |// |[\t|]|\S[,;]\S|[;{]$")


class LoopFinder:
    """Detects a loop in one stream of text.

    Attributes:
        due: How many more characters must come before `feed` could find a loop.
    """

    def __init__(self) -> None:
        self.due = LOOP_LENGTH
        self._recent = ""
        self._unchecked: list[str] = []
        self._fences = self._open_brackets = self._repeated = 0

    def feed(self, text: str) -> bool:
        """Take the next part of the text, and say whether it has looped."""
        start = 0
        while len(text) - start >= self.due:
            new = "".join([*self._unchecked, text[start : start + self.due]])
            self._unchecked.clear()
            start += self.due
            if self._check(new):
                return True
        self._unchecked.append(text[start:])
        self.due -= len(text) - start
        return False

    def _check(self, new: str) -> bool:
        if "`" in new:
            self._fences += (self._recent[-2:] + new).count("```")
        if "[" in new or "]" in new:
            self._open_brackets = max(self._open_brackets + new.count("[") - new.count("]"), 0)
        recent = self._recent = (self._recent + new)[-LOOP_LENGTH:]
        # In a loop, the middle third of `recent` recurs one passage later.
        middle = recent[_LONGEST_PASSAGE:-_LONGEST_PASSAGE]
        period = recent.find(middle, _LONGEST_PASSAGE + 1) - _LONGEST_PASSAGE
        self.due = _STEP if period > 0 else _LONGEST_PASSAGE
        if period <= 0 or recent[period:] != recent[:-period]:
            self._repeated = 0
            return False
        self.due = _LONGEST_PASSAGE
        self._repeated += len(new) if self._repeated else LOOP_LENGTH
        return self._repeated >= DATA_LENGTH or not self._is_data(recent[-period:])

    def _is_data(self, passage: str) -> bool:
        """Whether the repeated `passage` is code, rows of a table or items of an array."""
        if self._fences % 2 or "</tr>" in passage * 2:
            return True
        if self._open_brackets and "," in passage and _only_values(passage):
            return True
        lines = list(filter(None, map(str.rstrip, (passage * 2).split("\n")[1:-1])))
        return bool(lines) and not any(map(_is_prose, lines))


def _is_prose(line: str) -> bool:
    return bool(_PROSE_LINE.search(line)) and not _DATA_LINE.search(line)


def _only_values(passage: str) -> bool:
    """Whether `passage` holds only numbers, constants and quoted strings between commas."""
    before, _, after = passage.partition(",")
    parts = f",{after}{before}".split('"' if '"' in passage else "'")
    # That comma may itself be inside a quoted string.
    unquoted = "".join(parts[::2]), "".join(parts[1::2])
    return any("," in text and _VALUES.fullmatch(text) for text in unquoted)
