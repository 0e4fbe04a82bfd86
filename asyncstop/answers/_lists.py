"""Read an answer that takes several lines, of which the first alone would be another answer."""

import re

_BULLETED = re.compile(r"[*_ \r]*+\n\s*+((?: *+(?:[-*•]|\d\d?[.)]) .*+\n?)+)")
_OPTIONS = re.compile(r"[*_ \r]*+\n\s*+((?:[*(]*+[A-J][.)] .*+\n?){2,})")
_ITEM = re.compile(
    r"""(?: (?P<bullet>[-*•]|\d\d?[.)])\ (?=\S)
          | (?P<part>\(?(?:[a-h]|i{1,3}|iv)\)\ )
          | (?P<equation>\$?\w{1,3}\ ?=(?!.*[a-z]{3}\ [a-z]{2})[^=]+$)
          | (?P<labelled>[^\W\d]{2,20}:\ \$?-?\d)
          | (?P<figure>-?[\d.]*\d$) )""",
    re.VERBOSE,
)


def listed(text: str) -> str | None:
    """Return on one line the items that ``text`` starts with, or ``None`` if it is no list."""
    if items := _BULLETED.match(text):  # whose dashes are no minus signs
        return ", ".join(line.strip().partition(" ")[2] for line in items[1].strip().split("\n"))
    if options := _OPTIONS.match(text):  # several choices, or the question's options again
        lines = options[1].strip().split("\n")
        return ", ".join(lines) if len(lines) < 4 else ""
    matches = (_ITEM.match(line.strip()) for line in text.lstrip("*_ \r\n").split("\n"))
    if not (first := next(matches)):
        return None
    alike = [first]
    while (item := next(matches, None)) and item.lastgroup == first.lastgroup:
        alike.append(item)
    lines = [item.string[item.end() if item["bullet"] else 0 :].rstrip(",;") for item in alike]
    return ", ".join(lines) if len(set(lines)) > 1 else None
