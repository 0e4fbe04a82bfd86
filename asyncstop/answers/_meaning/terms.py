"""Split a sentence into terms: its words, names, numbers and dates, each in one spelling.

The word lists are in lower case, without Latin accents.
"""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import groupby
from typing import Literal, NamedTuple

from asyncstop.answers._languages import UNSPACED, guess_language, words
from asyncstop.answers._normalise.markup import without_accents
from asyncstop.answers._normalise.numbers import (
    SPELT_BY_LIBRARY,
    number_at,
    spelt_number,
    write_number,
)
from asyncstop.answers._normalise.quantities import unit_named


def word_set(text: str) -> frozenset[str]:
    """Return the words of a list that is written with spaces."""
    return frozenset(text.split())


IGNORED_WORDS = word_set("a an the is are was were be been being am do does did it its this that")
"""Words whose presence changes nothing."""

_FUNCTION_WORDS = IGNORED_WORDS | word_set(
    """about actually additionally also although and answer approximately around as at based because
    but by called currently during for from generally had has have he her here hers him his how
    however i in into known me my named of on or our overall roughly she so such than their them
    then there therefore these they those though thus to typically us usually we what when where
    which while who whom whose why with you your according sure certainly
    dr prof professor sir"""
)
"""Grammatical and filler words, which are not part of an answer."""

_ENDS_NEGATION = word_set("and as because but since")

VERDICTS = {
    **dict.fromkeys(word_set("yes yeah yep true correct si sim oui ja да 是 对 はい"), "yes"),
    **dict.fromkeys(word_set("no nope false incorrect nao non nein нет 否 いいえ"), "no"),
}
"""Words that answer a yes-or-no question when they stand alone."""

_QUALIFIERS = word_set(
    """north south east west northern southern eastern western central new upper lower great
    equatorial vice"""
)
"""Before a name, these make it another name: West Virginia is not Virginia."""

_GENERATIONS = {"jr": "jr", "junior": "jr", "jnr": "jr", "sr": "sr", "senior": "sr"}
"""After a name, these make it another name."""

_MONTH_NAMES = (
    "january february march april may june july august september october november december"
)
_MONTHS = {
    spelling: number
    for number, month in enumerate(_MONTH_NAMES.split(), 1)
    for spelling in (month, month[:3])
} | {"sept": 9}
_WEEKDAYS = word_set("monday tuesday wednesday thursday friday saturday sunday")

_TIME_SUFFIXES = {"am": "am", "pm": "pm", "bc": "bc", "bce": "bc", "ad": "ad", "ce": "ad"}

Kind = Literal["mark", "function", "negation", "word", "name", "number", "unit", "year", "date"]


class Term(NamedTuple):
    """One word, number or punctuation mark.

    Attributes:
        text: A word in lower case, a number's value, or a unit's full name.
        kind: Its class. A ``date`` is a month or a weekday; ``function`` is a function word.
        denied: Whether a negation governs it.
    """

    text: str
    kind: Kind
    denied: bool = False

    @property
    def is_content(self) -> bool:
        """Whether it can be part of an answer."""
        return self.kind not in ("mark", "function", "negation")

    @property
    def is_specific(self) -> bool:
        """Whether it is a name, a quantity or a date, which cannot be paraphrased."""
        return self.is_content and self.kind != "word"


FULL_STOP = Term(".", "mark")

_LETTERS = rf"[^\W\d_{UNSPACED}]+"
_TOKEN = re.compile(
    rf"""(?<![\w-])\d{{4}}-\d\d-\d\d\b | (?<=[A-Za-z]-)\d+[a-z]\b
      | (?:(?<![\w)%-])-)? (?:\d+(?:,\d{{3}})*(?!\d) | (?<![\w.])(?=\.\d)) (?:[.:/]\d+)*
        (?:(?:st|nd|rd|th)\b | (?<=0)s\b | \ (?:dozen|hundred|thousand|[a-z]{{1,2}}illion)\b)?
      | ない | ません | 아니 | [{UNSPACED}]
      | (?:[A-Z]\.){{2,}} | [ap]\.m\b | °[CF]\b
      | {_LETTERS}(?:'{_LETTERS})* (?:\+\+ | \# | (?:(?<=\b[A-FO])|(?<=\bAB))[+-](?!\w))?
      | (?<=\ )[-*](?=\ ) | [^\w\s"'*`\#.\-]""",
    re.VERBOSE,
)
_MARKS = frozenset(",;:()[]{}!?-\u2014\u3001\u3002\u2022")
_ROMAN = re.compile(r"(X{0,3})(IX|IV|V?I{0,3})")
_ROMAN_UNITS = ["", "I", "II", "III", "IV", "V", "VI", "VII", "VIII", "IX"]
_MAX_NUMBER = 50  # A longer one is compared as it is written.


def terms_of(sentence: str, *, opens_with_name: bool = True) -> list[Term]:
    """Return a sentence's terms in order.

    Args:
        opens_with_name: Whether a capitalised first word is a name, if there is no other clue.
    """
    tokens = ["", *_TOKEN.findall(_respell(sentence)), ""]
    terms: list[Term] = []
    for before, token, after in zip(tokens, tokens[1:], tokens[2:], strict=False):
        if token.lstrip("-.")[:1].isdecimal():
            terms += _numeral(before, token)
        elif unit := _unit_after(terms, token):
            terms.append(Term(unit, "unit"))
        else:
            is_name = _is_name(before, token, after, opens_with_name=opens_with_name)
            term = _word(before, token, after, is_name=is_name)
            if terms and _completes(terms[-1], term):
                ending = _GENERATIONS.get(term.text, term.text)
                term = term._replace(text=f"{terms.pop().text} {ending}")
            terms.append(term)
    return list(_with_denials(terms))


def names_in(terms: Iterable[Term]) -> list[list[Term]]:
    """Return each run of capitalised words."""
    return [list(run) for named, run in groupby(terms, lambda term: term.kind == "name") if named]


def _numeral(before: str, token: str) -> list[Term]:
    if date := re.fullmatch(r"(\d{4})-(\d\d)-(\d\d)", token):
        return [_month(int(date[2])), Term(str(int(date[3])), "number"), Term(date[1], "year")]
    if re.fullmatch(r"(?:1\d|20)\d\ds?", token):
        return [Term(token, "year")]
    written = re.sub(r"(?<=\d)(?:st|nd|rd|th|:00)$", "", token)
    digits = written.removeprefix("-")
    # Python 3.10 is not Python 3.1, and the 2nd of April is not the 1st of February.
    is_label = "/" in digits or ("." in digits and _is_proper(before))
    number = None if is_label or len(digits) > _MAX_NUMBER else number_at(digits, 0)
    if number and number[1] == len(digits):
        written = write_number(number[0] if digits == written else -number[0])
    return [Term(written, "number")]


def _unit_after(terms: list[Term], token: str) -> str | None:
    """The unit that `token` names after a number, as in "5 km" and "5 working days"."""
    kinds = [term.kind for term in terms[-2:]]
    if kinds[-1:] == ["number"] or kinds[-1:] == ["year"]:
        if era := _TIME_SUFFIXES.get(token.lower().replace(".", "")):
            return era
    elif kinds != ["number", "word"] or len(token) < 4:
        return None
    return None if token.lower() in _FUNCTION_WORDS else unit_named(token)


def _is_name(before: str, token: str, after: str, *, opens_with_name: bool) -> bool:
    if not token[0].isupper():
        return token != token.lower()  # iPhone
    if before not in ("", ":") or after[:1].isupper() or after in ("", "is", "was", "and", "or"):
        return True
    return opens_with_name and after not in ("a", "an", "the")


def _word(before: str, token: str, after: str, *, is_name: bool) -> Term:
    text = token.casefold().replace(".", "").replace("'", "")
    if token in _MARKS:
        return Term(text, "mark")
    if text in words("negation"):
        return Term(text, "negation")
    is_lower_roman = token.islower() and len(token) > 1 and before.isalpha()  # "henry viii"
    numeral = _ROMAN.fullmatch(token.upper() if is_lower_roman else token)
    if numeral and (is_lower_roman or _is_proper(before)):
        return Term(str(10 * len(numeral[1]) + _ROMAN_UNITS.index(numeral[2])), "number")
    if not token.isascii() and (value := spelt_number(token)) is not None:
        return Term(write_number(value), "number")
    if text in _MONTHS and (is_name or len(text) > 3 or (before + after).isdecimal()):
        return _month(_MONTHS[text])
    if text.removesuffix("s") in _WEEKDAYS:
        return Term(text.removesuffix("s"), "date")
    if (token.islower() or before.isdecimal()) and text in _foreign_dates():
        return Term(text, "date")
    # "US" and the "A" of "vitamin A" are names, although "us" and "a" are not.
    if token.isupper() and len(text) <= 2 and token != "I":
        is_article = token == "A" and not before[:1].isalpha() and after[:1].isalpha()
        return Term(text, "function" if is_article else "name")
    if text in _FUNCTION_WORDS:
        return Term(text, "function")
    return Term(text, "name" if is_name else "word")


@cache
def _foreign_dates() -> frozenset[str]:
    """Return the months and weekdays of the other languages that have words for them."""
    from babel.dates import get_day_names, get_month_names  # here, to keep importing quick

    return frozenset(
        _respell(name).casefold().partition("-")[0]
        for code in ("es", "fr", "de", "pt", "it", "ru")
        for names in (get_month_names, get_day_names)
        for context in ("format", "stand-alone")
        for name in names("wide", context, code).values()
    )


def _is_proper(token: str) -> bool:
    word = token.lower()
    return token[:1].isupper() and word not in _FUNCTION_WORDS and word not in VERDICTS


def _month(number: int) -> Term:
    return Term(f"month {number}", "date")


def _completes(last: Term, term: Term) -> bool:
    """Whether two words make a name of their own, as West Virginia and Downey Jr do."""
    if last.kind != term.kind or term.kind not in ("name", "word"):
        return False
    return last.text in _QUALIFIERS or (term.kind == "name" and term.text in _GENERATIONS)


def _with_denials(terms: Iterable[Term]) -> Iterator[Term]:
    denied = False
    for term in terms:
        if term.kind == "mark" or term.text in _ENDS_NEGATION:
            denied = False
        yield term._replace(denied=True) if denied and term.is_content else term
        denied = denied or term.kind == "negation"


_TYPOGRAPHY = str.maketrans("\u2018\u2019\u201c\u201d\u2013\u2212\u2010\u2011\u2044", "''\"\"----/")
_STROKED = str.maketrans("øØłŁđĐ", "oOlLdD")  # Unicode does not decompose these.
_TITLE = re.compile(r'"[A-Z][^"]{0,80} [A-Z][^"]{0,80}"')
_NEGATION_IN_TITLE = re.compile(r"n't\b|\b(?:No|Not|Never|Nothing|Nobody|Without)\b")
_REWRITES = [
    (re.compile(pattern, re.IGNORECASE), replacement)
    for pattern, replacement in [
        (r"\b(?:can't|cannot)\b", "can not"),
        (r"\bwon't\b", "will not"),
        (r"(?<=[a-z])n't\b", " not"),
        (r"\bI(?='(?:m|ve|d|ll)\b)", "i"),  # no Roman numeral
        (r"(?<=[\w.])'(?:s|re|ve|m|d|ll)\b", ""),
        (r"&", " and "),
        # Phrases that look like a negation, a number or a date, but are not part of the answer.
        (r"\bnot (?:only|just)\b|\bno\.(?= ?\d)", ""),
        (r"\b(?:no|not|never) (\w+ )?(?:(?:more|later|longer) than|exceed)\b", r"\1at most"),
        (r"\b(?:no|not|never) (\w+ )?(?:less|fewer|earlier) than\b", r"\1at least"),
        (r"\b(first|second|third|fourth|fifth|last) one\b", r"\1"),
        (r"\bone(?= of\b)|(?<=\bthe )one\b|\[\d{1,2}\]", ""),
        (r"\bas of (?:[a-z]+ ){0,8}(?:\d\d?,? )?\d{4}\b", ""),
        (r"\b(?:minus|negative) (?=\d)", "-"),
        (r"\bonce(?= (?:a|an|per|every|daily|weekly|monthly)\b)", "1 time"),
        (r"\btwice\b", "2 times"),
        (r"\ba dozen\b", "12"),
        (r"\b(1\d|20)(\d\d)-(\d\d)\b(?!-)", r"\1\2-\1\3"),  # the season 1979-80
        (r"(?<=\w{4})iz(?=e[ds]?\b|ing\b|ation)", "is"),
        (r"\b(?-i:(?:General|President|Justice|Judge|Captain|Senator) (?=[A-Z]\w+ [A-Z]))", ""),
        (r"\bper ?cent\b", "%"),
        (r"([$€£¥₹]) ?(\d(?:[\d,.]{0,30}\d)?(?: [a-z]{1,2}illion)?)", r"\2 \1"),
    ]
]
# Words for which "1.5 million" and "one second" would become two numbers each.
_NOT_A_NUMBER = re.compile(
    r"((?<=\d )(?:hundred|thousand|[a-z]{1,2}illion)\b"
    r"|(?:(?<=\ba )|(?<=one )|(?<=per )|(?<=\d[ -]))second\b)"
)


def _respell(sentence: str) -> str:
    """Return a sentence with no accents or contractions, and its numbers in digits."""
    from text_to_num import alpha2digit  # here, to keep importing the package quick

    language = guess_language(sentence)
    text = unicodedata.normalize("NFKC", sentence).translate(_TYPOGRAPHY | _STROKED)
    text = _TITLE.sub(lambda title: _NEGATION_IN_TITLE.sub(" ", title[0]), text)
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    parts = _NOT_A_NUMBER.split(text)
    code = language if language in SPELT_BY_LIBRARY else "en"
    parts[::2] = [alpha2digit(part, code, threshold=0) for part in parts[::2]]
    return without_accents("".join(parts))
