"""`Number`, and the search for a judge's rating."""

import math
import re
from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache
from typing import Any, NamedTuple

from asyncstop.answers._extractor import Group, Parser, Unreadable, groups_fitting, likeliest
from asyncstop.answers._languages import phrase
from asyncstop.answers._normalise.canonical import canonical, tidy
from asyncstop.answers._normalise.quantities import read_quantity, unit_named
from asyncstop.answers._reading.cues import Mark, Rank
from asyncstop.answers._reading.marks import find_mark
from asyncstop.answers._reading.near_json import find_json
from asyncstop.answers._reading.reasoning import strip_reasoning
from asyncstop.answers._reading.sentences import Stance, stance
from asyncstop.answers.replies import data_in, json_field, stated

# "x - y = 5" gives the number 5. An equation that ends in "= 0" is more likely a curve.
_EQUATION = re.compile(r"(?!.*\bor\b)[^=<>!,;]+=(?!0$)([^=]+)")
_FRACTION = re.compile(r"^\\frac\{(.*?)\}\{(.*?)\}")


class _Figure(NamedTuple):
    """A number as a reply gives it, with the top of its scale or its unit if it has one."""

    value: Fraction
    top: Fraction | None = None
    unit: str = ""


class _Measure(NamedTuple):
    """The key of a number that has words after it, which may name a unit."""

    value: Hashable
    unit: str


@dataclass(frozen=True, kw_only=True)
class Number(Parser[int | float]):
    """A reply's final answer as an ``int`` if it is whole, and otherwise as a ``float``.

    The answer is found as by `FinalAnswer`, and may be a sentence with one number in it. A range, a
    formula, or a qualified number, as in "at least 5" or "$200 loss", gives ``None``. The answer
    has no unit, but a vote counts ``7 cm`` and ``7 km`` apart.

    It also reads a rating: ``Score: 8``, ``[[8]]``, ``[RESULT] 8`` or a JSON ``score``. Among
    several, it takes the overall one.

    Attributes:
        scale: The top of a rating scale. With 10, ``8/10`` and "8 out of 10" are 8, and ``4/5``
            and 11 give ``None``. By default there is none, and ``Answer: 8/10`` is 0.8.
    """

    scale: float | None = None
    instruction = (
        'End your reply with a line that starts with "Answer:" and gives only the final number.'
    )

    def __post_init__(self) -> None:
        scale = self.scale
        if scale is not None and (type(scale) not in (int, float) or not 0 < scale < math.inf):
            raise ValueError(f"scale must be a positive number, not {scale!r}")

    def _parse(self, text: str) -> int | float:
        value, top, _ = _figure_in(text, self.scale)
        if self.scale is not None:
            if top is not None and float(top) != self.scale:
                raise Unreadable(f"the rating is out of {top}, not {self.scale}")
            if value > self.scale:
                raise Unreadable(f"the rating is above the scale of {self.scale}")
        if value.denominator == 1:
            return value.numerator
        if not 1e-300 < abs(value) < 1e300:
            raise Unreadable("the number does not fit a float")
        return float(value)

    def refine_key(self, key: Hashable, text: str) -> Hashable:
        """Add the unit that the reply gave its number, if any."""
        with suppress(Unreadable):
            if unit := _figure_in(text, self.scale).unit:
                return _Measure(key, unit)
        return key

    def family(self, key: Any) -> Hashable:
        """Return the number without its unit."""
        return key.value if isinstance(key, _Measure) else key

    def equal(self, first: Any, candidate: Any) -> bool:
        """Say whether two keys have the same number, and do not name different units."""
        if self.family(first) != self.family(candidate):
            return False
        written = {key.unit for key in (first, candidate) if isinstance(key, _Measure)}
        return len(written) < 2 or len(set(map(unit_named, written)) - {None}) < 2

    def assign(self, key: Any, groups: Sequence[Group]) -> Group | None:
        """Return the group with most votes in which every member is `equal` to ``key``."""
        return likeliest(groups_fitting(key, groups, self.equal))


@lru_cache(maxsize=1)  # `refine_key` asks about the reply that has just been read.
def _figure_in(text: str, scale: float | None) -> _Figure:
    """Return a reply's rating, or else its marked number."""
    try:
        answer = _marked_figure(text, scale)
    except Unreadable:
        if rating := _find_rating(text, scale, anywhere=True):
            return rating
        raise
    return _find_rating(text, scale, anywhere=scale is not None) or answer


def _marked_figure(text: str, scale: float | None) -> _Figure:
    found = stated(text)
    if scale is not None:
        rating = _RATING.match(_FRACTION.sub(r"\1/\2", tidy(found.text)))
        if rating and rating["top"]:
            return _rating(rating)
    answer = canonical(found.text, found.writing) or ""
    equation = _EQUATION.fullmatch(answer)
    quantity = read_quantity(equation[1].strip() if equation else answer)
    if quantity is None or found.is_data:
        raise Unreadable("the answer is not one number")
    if changed := quantity.qualifiers:
        raise Unreadable(f'the word "{changed[0]}" changes what the number means')
    return _Figure(quantity.value, unit=quantity.unit)


_MAX_EXAMINED = 5000  # characters at each end, as a judge rates before its reasons or after them

_FIGURE = r"[0-9]{1,6}(?:[.,][0-9]{1,6})?"
_VALUE = (
    rf"(?P<value>-?{_FIGURE})(?![\d.,]?\d)[*\]]*+"
    rf"(?: ?分? ?\(?(?:/|<<out_of>>) ?(?P<top>{_FIGURE})(?![\d.,]?\d))?+"
    r"(?![*\]]* ?(?:[-\u2013+x\u00d7*/=] ?\d|(?:<<or>>|to) \d|%|:\d)|[a-z])"
)
_RATING = phrase(rf"[*\[$ ]*+{_VALUE}")
_LABELLED = phrase(
    r"(?:<<rating>>|overall(?=[*_ ]*+[-:][*_ ]*+[\d.,]++(?! (?!out )[a-z])))[*_ ]*+"
    r"(?:[(\[][^()\[\]\n]{1,30}[)\]][*_ ]*+|out of \d+ ?)?"
    rf"(?P<joint>[:\uff1a=>]|-(?= )|\n|(?:<<is>>|of)[ :]*+(?:an? )?)?[\s*_\[$]*+{_VALUE}"
)
_BRACKETED = phrase(rf"(?:\[\[ ?|\[RESULT\]:? ?\(?){_VALUE}(?!, ?\d)")
_SPOKEN = phrase(
    rf"<<rates>>(?: [^\W\d]+){{0,5}}?:? [*\[]*+{_VALUE}"
    r"(?(top)|(?= ?(?:[.,;!\n]|$|stars?|points?|on a|for|分)))"
)
_ALONE = phrase(rf"(?m:^)[*# ]*+{_VALUE}(?(top)|(?!))")
_FIRST_LINE = phrase(rf"\A[*# ]*+{_VALUE}\r?\n(?!\d)")
_LAST_LINE = phrase(rf"(?<=\n\n)[*# ]*+{_VALUE}\.?\Z")
_OUT_OF = phrase(rf"(?<![\w.,/-]){_VALUE}(?(top)|(?!))")
_HEADS_LINE = phrase(r"(?:^|[\n.!。])[^\w\n]*(?:(?:my|the) )?(?:<<final>> ?){0,2}$")
_OVERALL = phrase(r"<<final>>(?: \w+)?[ *_:,]*$")
_NOT_ITS_OWN = phrase(
    r"(?:<<supposing>>|\bnot\b|n't|\b(?:maximum|perfect|full|confidence)\b)[^.,\n]{0,30}$"
)
_GOES_ON = re.compile(r"[^\n}]{1,100}\}\S{0,4}(?: [^\W\d]+){2}")
_FIELD = phrase(r"(?:<<final>> ?)?<<rating>>|<<final>>")


def _find_rating(text: str, scale: float | None, *, anywhere: bool) -> _Figure | None:
    """Return a reply's overall rating, unless a marked answer follows it.

    Args:
        scale: The top of the requested scale. Any "N out of" that number is a rating.
        anywhere: Also read a rating in the middle of a sentence. If the reply has another number as
            its answer, such a rating may be only a step, as in "her score is 80".
    """
    if "{" in text and (document := find_json(text)) and document.json:
        field = json_field(data_in(document.json), _FIELD)
        if field is not ... or not (document.before.strip("`json \n") or document.after):
            match = _RATING.match(str(field)[:100])
            return _rating(match) if match and anywhere else None
    reply = strip_reasoning(text)
    if len(reply) > 2 * _MAX_EXAMINED:
        reply = f"{reply[:_MAX_EXAMINED].rpartition(' ')[0]}\n{reply[-_MAX_EXAMINED:]}"
    mark = find_mark(reply)
    after = mark.at if mark and _may_be_the_rating(mark, reply, is_judge=scale is not None) else 0
    if chosen := _headline(reply, after):
        return _rating(chosen)
    return _in_prose(reply[after:], scale) if anywhere else None


def _may_be_the_rating(mark: Mark, reply: str, *, is_judge: bool) -> bool:
    """Say whether a marked answer is a number, and not one that a judge quotes in a sentence."""
    quoted = is_judge and not mark.language and _GOES_ON.match(reply, mark.at)
    return mark.rank >= Rank.EXPLICIT and bool(re.search(r"\d", mark.text)) and not quoted


def _headline(reply: str, start: int) -> re.Match[str] | None:
    """Return the last rating that stands out: in double brackets, or labelled on its own line."""
    bracketed = [m for m in _BRACKETED.finditer(reply, start) if stance(m) is not Stance.DENIES]
    if bracketed:
        return bracketed[-1]
    labelled = [
        match
        for match in _LABELLED.finditer(reply, start)
        if (match["joint"] or "")[:1] in tuple(":\uff1a=>-\n")
        and _HEADS_LINE.search(_before(match))
    ]
    return (_overall(labelled) or labelled)[-1] if labelled else None


def _in_prose(reply: str, scale: float | None) -> _Figure | None:
    """Return the overall rating, or the only one; None if ratings differ by criterion."""
    for pattern in (_LABELLED, _SPOKEN, _ALONE, _FIRST_LINE, _LAST_LINE, _OUT_OF):
        found = [
            match
            for match in pattern.finditer(reply)
            if not _NOT_ITS_OWN.search(_before(match))
            and (pattern is not _OUT_OF or (scale and _rating(match).top == scale))
        ]
        if overall := _overall(found):
            return _rating(overall[-1])
        if len({_rating(match).value for match in found}) == 1:
            return _rating(found[-1])
    return None


def _overall(ratings: list[re.Match[str]]) -> list[re.Match[str]]:
    return [
        match
        for match in ratings
        if match[0].lower().startswith("overall") or _OVERALL.search(_before(match))
    ]


def _before(match: re.Match[str]) -> str:
    return match.string[max(match.start() - 60, 0) : match.start()]


def _rating(match: re.Match[str]) -> _Figure:
    value, top = (
        match[name] and Fraction(match[name].replace(",", ".")) for name in ("value", "top")
    )
    return _Figure(Fraction(value), top or None)
