"""Read the value of one number, in digits or in words, and write it in one exact form."""

import re
import unicodedata
from decimal import Context, Decimal
from fractions import Fraction
from functools import cache, cached_property

from asyncstop.answers._languages import (
    CODES,
    UNSPACED,
    entries,
    guess_language,
    language,
    phrase,
    table,
)

_DECIMAL = r"(?:(?:[1-9]\d{0,2}(?:,\d{3})+|\d+)(?:\.\d+)?|\.\d+)"
_NUMBER = re.compile(
    rf"""(?:(?P<whole>\d++)\ ?)?\\frac\{{(?P<top>-?{_DECIMAL})\}}\{{(?P<bottom>-?{_DECIMAL})\}}
      | (?:(?P<whole2>\d++)\ (?:and\ )?)?(?P<top2>{_DECIMAL})\ ?/\ ?(?P<bottom2>-?{_DECIMAL})
      | (?P<lead>\d*)\.(?P<fixed>\d*)\\overline\{{(?P<cycle>\d+)\}}
      | (?P<digits>[1-9]\d{{0,2}}(?:[ ']\d{{3}})+(?!\d)(?:[.,]\d+)? | \d*(?:[.,]\d+)+ | \d+)
        (?: [eE](?P<power>[-+]?\d{{1,3}})
          | \ ?(?:\\times|\\cdot|[x*])\ ?10\^
            (?P<open>[{{(])?(?P<power2>[-+]?\d{{1,3}})(?(open)[}})])
        )?""",
    re.VERBOSE | re.ASCII,
)
# The second form of grouping is India's, as in 1,50,000.
_WITH_POINT = re.compile(rf"{_DECIMAL}|[1-9]\d?(?:,\d\d)+,\d{{3}}(?:\.\d+)?")
_WITH_COMMA = re.compile(r"(?:[1-9]\d{0,2}(?:\.\d{3})+|\d+)(?:,\d+)?")
_MEASURED = re.compile(r" ?(?:[%€°]|[^\W\d]{2})| [mgsl]\b")
_SCALE_WORD = phrase(rf" ?(?:[{UNSPACED}]|[^\W\d]+(?:\.(?= ))?)")
_NOT_SCALE = phrase(r" ?<<not_scale>>")
_NEXT_PART = re.compile(r" ?(零?)(\d{1,4})(?![\d.,/])")
_HAN_NUMBER = re.compile("(?:[一二两三四五六七八九]|十|零$)[零一二两三四五六七八九十百千万亿]*")
_HAN_DIGIT = re.compile("[一二两三四五六七八九]")
SPELT_BY_LIBRARY = ("en", "es", "fr", "de", "pt", "it")

_MAX_EXAMINED = 3000
_DECIMAL_COMMA = re.compile(r"(?<![\d.,(\[{])\d+,\d\d?(?![\d)\]}]|,\d)")
_DECIMAL_POINT = re.compile(r"(?<![\d.,])(?:\d+\.\d\d?(?!\d|\.\d)|0\.\d)")
_EUROS = re.compile(r"\d ?€")
_OPTIONS = phrase(
    r"(?-i:\([A-J]\)|(?:^|\n)\W{0,4}[A-J][.):].*\n)|(?!answer|réponse|antwort)<<option>>\W{0,3}(?-i:[A-J])\b"
)


class Writing:
    """A reply's language and conventions, worked out only when its answer is ambiguous.

    Args:
        cue_language: The language of the words that marked the answer, if any did.
    """

    def __init__(self, reply: str, cue_language: str | None = None) -> None:
        self._text = reply[-_MAX_EXAMINED:]
        self._cue_language = cue_language

    @cached_property
    def language(self) -> str:
        """The reply's language. An English cue is weak evidence: the instruction asks for it."""
        if self._cue_language in (None, "en"):
            return guess_language(self._text) or "en"
        return self._cue_language

    @property
    def has_decimal_comma(self) -> bool:
        """Whether ``3,5`` is three and a half, and ``1,250`` is one and a quarter."""
        if not language(self.language).get("decimal_comma"):
            return False
        return len(_DECIMAL_COMMA.findall(self._text)) >= len(_DECIMAL_POINT.findall(self._text))

    def groups_digits_by_point(self, number: str) -> bool:
        """Say whether the point in ``number``, such as ``1.250``, separates thousands."""
        if self.has_decimal_comma and language(self.language).get("point_groups_digits"):
            return True
        euros = _EUROS.search(self._text) and not _DECIMAL_POINT.search(self._text)
        return number.endswith("0") and bool(self.has_decimal_comma or euros)

    @property
    def mentions_options(self) -> bool:
        """Whether the reply shows that its question has lettered options."""
        return bool(_OPTIONS.search(self._text))


def number_at(text: str, start: int, writing: Writing | None = None) -> tuple[Fraction, int] | None:
    """Return the unsigned number at ``start``, with its scale words, and where it ends.

    Without ``writing``, a comma separates thousands and a point marks decimals.
    """
    if not (match := _NUMBER.match(text, start)):
        return None
    if match["digits"]:
        value = _digits(match, writing)
        if value is not None and (power := match["power"] or match["power2"]):
            value *= Fraction(10) ** int(power)
    else:
        value = _fraction(match)
    return None if value is None else _scaled(value, text, match.end(), writing)


def spelt_number(words: str, writing: Writing | None = None) -> Fraction | None:
    """Return the value of a number that is written in words, such as ``twenty-one``."""
    if _HAN_NUMBER.fullmatch(words):
        if re.search(f"{_HAN_DIGIT.pattern}{{2}}", words):  # a year, or "three or four"
            return None
        digits = _HAN_DIGIT.sub(lambda digit: f"{_han_digit(digit[0])}", words)
        digits = re.sub(r"(?<!\d)十", "1十", "0" if words == "零" else digits)
        number = number_at(digits, 0)
        return number[0] if number and number[1] == len(digits) else None
    words = words.lower()
    if not words.isascii() and words in (numerals := entries(language("ru")["numerals"])):
        return Fraction(numerals.index(words))
    if len(words) < 3 or words in _scales("en"):
        return None
    from text_to_num import text2num

    # Only the reply's own language, or the English "once" would be the Spanish eleven.
    for code in SPELT_BY_LIBRARY:
        try:
            value = text2num(words, code)
        except ValueError:
            continue
        if code == "en" or (writing and writing.language == code):
            return Fraction(value)
    return None


def write_number(value: Fraction) -> str:
    """Return an integer or a decimal if one is exact, and otherwise ``p/q`` in lowest terms."""
    places = value.denominator.bit_length()
    if value.denominator == 1 or 10**places % value.denominator:
        return str(value)
    exact = Context(prec=value.numerator.bit_length() + places + 1)
    return f"{exact.divide(Decimal(value.numerator), Decimal(value.denominator)):f}"


def _han_digit(character: str) -> int:
    return 2 if character == "两" else int(unicodedata.numeric(character))


def _digits(match: re.Match[str], writing: Writing | None) -> Fraction | None:
    written = match["digits"]
    digits = written.replace(" ", "").replace("'", "")
    if digits.isdigit():
        return Fraction(int(digits))
    by_point, by_comma = _WITH_POINT.fullmatch(digits), _WITH_COMMA.fullmatch(digits)
    if by_point and by_comma:  # 1.250 or 1,250
        if digits != written:
            use_comma = "," in digits
        elif not writing or match.string[: match.start()].endswith(("$", "£")):
            use_comma = match.string[: match.start()].endswith("R$") and bool(writing)
        elif "." in digits:
            use_comma = writing.groups_digits_by_point(digits)
        else:
            use_comma = writing.has_decimal_comma
    elif by_comma:  # 3,5 may be two numbers, unless the language or a unit says otherwise
        plainly = (
            digits != written or re.match(r"0,\d{3}", digits) or ("." in digits and "," in digits)
        )
        measured = _MEASURED.match(match.string, match.end())
        if not (use_comma := bool(plainly or measured or (writing and writing.has_decimal_comma))):
            return None
    elif not by_point:
        return None
    else:
        use_comma = False
    return _decimal(digits.replace(".", "").replace(",", ".") if use_comma else digits)


def _fraction(match: re.Match[str]) -> Fraction | None:
    if cycle := match["cycle"]:
        repeating = Fraction(int(cycle), (10 ** len(cycle) - 1) * 10 ** len(match["fixed"]))
        return Fraction(f"0{match['lead']}.{match['fixed']}0") + repeating
    if not (bottom := _decimal(match["bottom"] or match["bottom2"])):
        return None
    part = _decimal(match["top"] or match["top2"]) / bottom
    if whole := match["whole"] or match["whole2"]:
        return int(whole) + part if 0 < part < 1 else None  # otherwise it may be a product
    return part


def _decimal(digits: str) -> Fraction:
    return Fraction(digits.replace(",", ""))


@cache
def _scales(first: str) -> dict[str, int]:
    """Return every language's scale words. Where they differ, as on "billion", ``first`` wins."""
    tables = [table("scales", code) for code in (*reversed(CODES), first)]
    return {word: int(Decimal(size)) for each in tables for word, size in each.items()}


def _scaled(
    value: Fraction, text: str, end: int, writing: Writing | None
) -> tuple[Fraction, int] | None:
    """Apply the scale words after a number, as in ``5 mil millones`` or ``1億2000万``."""
    parts = [(value, 1)]  # each with the largest scale word in it
    while (word := _SCALE_WORD.match(text, end)) and not _NOT_SCALE.match(text, end):
        name = word[0].strip(" .").lower()
        if name not in _scales("en"):
            break
        scale = _scales(writing.language if writing else "en")[name]
        smaller = Fraction(0)
        while parts and parts[-1][1] <= scale:
            smaller += parts.pop()[0]
        if not smaller and value:
            smaller = parts.pop()[0]
        parts.append((smaller * scale, scale))
        end = word.end()
        if (following := _NEXT_PART.match(text, end)) and int(following[2]) < scale:
            last = not _SCALE_WORD.match(text, following.end())
            if last and len(following[2]) == 1 and scale > 10 and not following[1]:
                return None  # 3万5 is said for 35,000
            parts.append((Fraction(following[2]), 1))
            end = following.end()
    return sum((part for part, _ in parts), Fraction(0)), end
