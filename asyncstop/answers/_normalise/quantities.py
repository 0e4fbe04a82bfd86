"""Split an answer into its one number and the words around it, and compare those words.

No word is discarded, and no unit is converted. The names of units come from Unicode's CLDR, by way
of Babel. They are loaded only when words follow a box, or equal numbers have different words.
"""

import re
import unicodedata
from collections.abc import Iterator
from fractions import Fraction
from functools import cache, lru_cache
from typing import Any, NamedTuple

from asyncstop.answers._languages import CODES, UNSPACED, phrase, table
from asyncstop.answers._normalise.numbers import Writing, number_at, spelt_number, write_number

_MAX_LENGTH = 200  # with three digits of exponent, this keeps every value cheap to build and print

SYMBOL = (
    r"(?:[pnμumcdhkMGT](?:[mgsLlNJWVAFCTBbΩ]|Hz|Pa|eV|Wh|mol|cal)|Hz|Pa|eV|Wh|mol|cal|mcg|ft|in|yd|mi"
    r"|lbs?|oz|hrs?|yrs?|mins?|secs?|mph|kph|rpm|cc|ha|dB|hp|IU|px|pt|qt|sq|cu|AD|CE|USD|EUR|GBP)"
)
"""The symbols of units that cannot be mistaken for a variable."""

_FIRST_DIGIT = re.compile(r"\\frac|\.?[0-9]")
_SIGN_AND_CURRENCY = re.compile(
    r"(?:^([-+]) ?|(?<= )(-))?((?:\b(?:US|R|[ACS]|HK|NZ|MX))?[$€£¥₹₽₩]"
    r"|\b(?:USD|EUR|GBP|JPY|CNY|INR|CHF|CAD|AUD|Rs\.?))? ?(-?)$"
)
_MONEY_SCALE = re.compile(r" ?(k|K|[mM]|MM|[bB]|T)\b")
_MONEY_SCALES = {"k": 10**3, "m": 10**6, "mm": 10**6, "b": 10**9, "t": 10**12}
_EXPONENT = r"(?:\^\{?-?[1-4]\}?|(?<=m)[23]\b)"
_AFTER = phrase(
    rf"""(?: \ ?(?:[%‰¢€£$¥₽°Ω]|{SYMBOL}(?![A-Za-z])|[gL]\b|[{UNSPACED}\u0430-\u044f])
           | \ (?:[mgshlNJWVKACF]\b|m(?=[23]))  # a symbol that could be a variable if joined on
           | \ [^\W\da-zA-Z]
           | \ ?/\ ?(?:[^\W\d]{{2}}|h\b)  # a rate
           | [ -]\(?[^\W\d]{{3}} | \ [^\W\d]{{1,2}}\ [^\W\d]{{2}} | ,\ (?=[a-z]+\ [a-z])  # words
           | \ \((?:{SYMBOL}|[%$€gm]|in\ ) )
        (?:{_EXPONENT}|\\cdot|[ /.,'()%°$€·-]|[^\W\d_])*+""",
    re.VERBOSE,
)
_NAME = re.compile(r" (?!Grad|Degree|Square|Cubic)[A-Z][a-z]+ [A-Z][a-z]")
_WORDS = re.compile(r"(?:[^\W\d_]|[ ',.-])+ ?[:=]? ?")
_STATES_IT = phrase(r"(?:<<copula>>(?: <<lead_in>>)?|\w\w ?[:=]) ?$")
_IN_A_SENTENCE = re.compile(r"\w ?[ ,] ?[^\W\dA-Z\u0410-\u042f]+ $")
_QUALIFIER = phrase("<<qualifier>>")
_NOT_A_UNIT = phrase(r" \(?(<<not_a_unit>>)")
_SPELT_COUNT = re.compile(r"([A-Za-z]+(?:-[a-z]+)?)( [a-z]{3}[a-z ]*)?")
_MINUS = phrase(r"^<<minus>> ?(?=[\d$€£])")


class Quantity(NamedTuple):
    """A number and the words around it. ``Tom has $7 left`` has all four parts."""

    value: Fraction
    before: str = ""
    currency: str = ""
    after: str = ""

    def __str__(self) -> str:
        currency = f"{self.currency} " if self.currency[-1:].isalpha() else self.currency
        sign = "-" if self.value < 0 else ""
        return f"{self.before}{sign}{currency}{write_number(abs(self.value))}{self.after}"

    @property
    def unit(self) -> str:
        """Its currency and the words after it, which may start with a unit."""
        return f"{self.currency} {self.after}".strip()

    @property
    def qualifiers(self) -> list[str]:
        """The words, such as "loss" or "at least", that change what the number means."""
        scale_or_month = self.after and _NOT_A_UNIT.match(self.after)
        following = [scale_or_month[1].lower()] if scale_or_month else []
        return qualifiers(self.before) + following + qualifiers(self.after)


def qualifiers(text: str) -> list[str]:
    """Return the words in ``text`` that change what a number beside them means."""
    return [word.lower() for word in _QUALIFIER.findall(text.strip())] if text else []


def read_quantity(text: str, writing: Writing | None = None) -> Quantity | None:
    """Return the quantity in ``text``; ``None`` for a formula, a name or a range."""
    if len(text) > _MAX_LENGTH:
        return None
    if not (digit := _FIRST_DIGIT.search(text)):
        return _in_words(text, writing)
    if digit.start() > 1 and (minus := _MINUS.match(text)):
        return read_quantity(f"-{text[minus.end() :]}", writing)
    head = _SIGN_AND_CURRENCY.search(text, 0, digit.start())
    if not head or not (number := number_at(text, digit.start(), writing)):
        return None
    value, end = number
    currency = (head[3] or "").rstrip(".")
    if currency and (scale := _MONEY_SCALE.match(text, end)):
        value, end = value * _MONEY_SCALES[scale[1].lower()], scale.end()
    if ((head[1] or head[2]) == "-") != bool(head[4]):
        value = -value
    before, after = text[: head.start()], text[end:]
    if head[0].startswith(" "):
        before += " "
    if after and (not _AFTER.fullmatch(after) or _NAME.match(after)):
        return None
    if before and not _introduces(before, described=bool(currency or after)):
        return None
    return Quantity(value, before, currency, after)


def _introduces(before: str, *, described: bool) -> bool:
    """Say whether words lead up to a count, as in "she has 11", and not a name like "Apollo 11"."""
    if not _WORDS.fullmatch(before):
        return False
    return bool((described and _IN_A_SENTENCE.search(before)) or _STATES_IT.search(before))


def _in_words(text: str, writing: Writing | None) -> Quantity | None:
    if len(text) > 60:
        return None
    if (value := spelt_number(text, writing)) is not None:
        return Quantity(value)
    count = _SPELT_COUNT.fullmatch(text)
    if count and count[2] and (value := spelt_number(count[1])) is not None and value > 1:
        return read_quantity(f"{value}{count[2]}")
    return None


_UNIT_TOKEN = phrase(rf"[{UNSPACED}]|[A-Z]*\$|[^\W\d{UNSPACED}]+(?:-?\d)?|[^\w\s.,'()-]", re.NOFLAG)
_PER = phrase("/|<<per>>")
_NEUTRAL = phrase("<<neutral>>|<<per>>|/")
_LONGEST_NAME = 6
_MONEY = frozenset({"dollar", "euro", "sterling", "rupee", "ruble", "won", "yuan", "yen", "real"})


def agree(first: tuple[str, str], second: tuple[str, str]) -> bool:
    """Say whether two descriptions have the same unit, and one's words include the other's.

    Each description is a pair: the words before a number, and its currency and the words after it.
    """
    (unit, words), (other_unit, other_words) = _meaning(*first), _meaning(*second)
    shorter, longer = sorted((words, other_words), key=len)
    if not (unit or words) or not (other_unit or other_words):
        return True
    remaining = iter(longer)
    return unit == other_unit and all(word in remaining for word in shorter)


def unit_named(words: str) -> str | None:
    """Return CLDR's name for the unit that ``words`` start with, such as ``kilometer``."""
    return _unit(_tokens(words))[0] or None


def is_unit(words: str) -> bool:
    """Say whether ``words`` are the name of a unit, and no more."""
    unit, rest = _unit(_tokens(words))
    return bool(unit) and not rest


@lru_cache(maxsize=1024)
def _meaning(before: str, after: str) -> tuple[str, tuple[str, ...]]:
    unit, rest = _unit(_tokens(after))
    words = [*_tokens(before), *rest]
    kept = [w for w in words if w == "A" or not _NEUTRAL.fullmatch(w)]  # as in "plan A"
    return unit, tuple(map(_stem, kept))


def _tokens(text: str) -> list[str]:
    text = re.sub(r"[\^{}·]|\\cdot", lambda mark: "" if mark[0] in "^{}" else " ", text)
    return _UNIT_TOKEN.findall(unicodedata.normalize("NFKC", text))


def _stem(word: str) -> str:
    """Return a word without its case and plural ending. A symbol such as mW keeps both."""
    if len(word) <= 3 and not qualifiers(word) and not word.istitle():
        return word
    return word if len(word) <= 2 and not qualifiers(word) else _folded(word).removesuffix("s")


def _folded(word: str) -> str:
    return word.lower() if word.istitle() or word.isupper() else word


def _unit(tokens: list[str]) -> tuple[str, list[str]]:
    """Return the unit at the start, such as ``milligram-per-kilogram``, and the words after it."""
    parts: list[str] = []
    while tokens:
        divides = bool(parts and _PER.fullmatch(tokens[0]))
        name, length = _name_at(tokens[divides:])
        if divides and parts[-1] in _MONEY:  # "$7" is often said for "$7 a day"
            return parts[-1], [name or "", *tokens[1 + length :]] if name else tokens
        if name is None and divides and tokens[0] in ("/", "per") and tokens[1:]:
            name, length = _stem(tokens[1]), 1
        if name is None or (parts and not divides and tokens[0] == "in"):
            break
        if divides or name not in parts[-1:]:  # "$7 dollars"
            parts += ["per", name] if divides else [name]
        tokens = tokens[divides + length :]
    return "-".join(parts), tokens


def _name_at(tokens: list[str]) -> tuple[str | None, int]:
    latin = all(ord(token[0]) < 0x400 or not token[0].isalpha() for token in tokens[:1])
    for code in CODES[:6] if latin else CODES[6:]:
        names = _names(code)
        for length in range(min(len(tokens), _LONGEST_NAME), 0, -1):
            written = " ".join(tokens[:length])
            if name := names.get(written) or (len(written) > 3 and names.get(written.lower())):
                return name, length
    return None, 0


@cache
def _names(code: str) -> dict[str, str]:
    """Return the unit that each name means in a language, leaving out those that mean two."""
    meanings: dict[str, set[str]] = {}
    for unit, name in _cldr_names(code):
        tokens = " ".join(_tokens(name))
        if len(tokens) > 2 or code == "en" or not tokens.isascii():
            meanings.setdefault(tokens, set()).add(unit)
    names = {name: units.pop() for name, units in meanings.items() if len(units) == 1}
    if code == "en":
        names |= {name.replace("meter", "metre"): unit for name, unit in names.items()}
        names |= {name.replace("liter", "litre"): unit for name, unit in names.items()}
    return names | {" ".join(_tokens(name)): unit for name, unit in table("units", code).items()}


def _cldr_names(code: str) -> Iterator[tuple[str, str]]:
    """Yield each unit with a name for it: a word in lower case, or a symbol in its own case."""
    from babel.localedata import load  # here, as few votes need it

    for name, lengths in load(code)["unit_patterns"].items():
        unit = "degree" if name == "temperature-generic" else name.partition("-")[2]
        for length in ("long", "short"):
            for plural, pattern in _own(_own(lengths).get(length)).items():
                if plural != "per" and pattern.startswith("{0}"):
                    yield unit, pattern[3:].lower() if length == "long" else pattern[3:]


def _own(entry: Any) -> dict[str, Any]:
    """Return the direct contents of an entry in Babel's data, ignoring any alias."""
    entry = entry[1] if isinstance(entry, tuple) else entry
    return entry if isinstance(entry, dict) else {}
