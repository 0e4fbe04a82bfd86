r"""Read the unit or scale that a reply leaves outside its box, as in ``\boxed{500} mg``."""

import re

from asyncstop.answers._markup import plain
from asyncstop.answers._quantities import qualifiers, read_quantity
from asyncstop.answers._sentences import first_sentence
from asyncstop.answers._units import is_unit

_LOOKED_AT = 80
_LONGEST_UNIT = 4  # words
_NUMBER = re.compile(r"[-\d.,/ {}]+|\\d?frac\{\d+\}\{\d+\}")
_CURRENCY = re.compile(r"(\\\$|[€£¥₹]) ?$")
_WORDS = re.compile(r"(?!in \w|(?:and|or|if)\b)[^,;:()]+")  # "in total" has no inches


def with_unit(boxed: str, before: str, after: str) -> str:
    """Return a boxed number with its currency and unit, from the text on either side of the box.

    A box holds the whole answer, so the sentence around it counts only where it is known to matter.
    """
    if not _NUMBER.fullmatch(boxed):
        return boxed
    currency = _CURRENCY.search(before[-3:])
    line = first_sentence(after[:_LOOKED_AT].partition("\n")[0].lstrip("$"))
    said = _WORDS.match(plain(line)) if line.strip(". ") else None
    unit = _unit_in(said[0].split()) if said else ""
    gap = " " if unit[:1].isalpha() and unit.isascii() else ""
    return f"{currency[1] if currency else ''}{boxed}{gap}{unit}"


def _unit_in(words: list[str]) -> str:
    """Return the unit or scale that ``words`` start with, or a lone word such as "loss"."""
    for length in range(min(len(words), _LONGEST_UNIT), 0, -1):
        text = " ".join(words[:length])
        one = read_quantity(f"1 {text}")
        if one and (is_unit(one.after) if one.after else one.value != 1):
            return text
    return words[0] if len(words) == 1 and qualifiers(words[0]) else ""
