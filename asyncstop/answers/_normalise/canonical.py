"""Turn an answer as written into a canonical string, and that into the key that is counted.

Only what is known not to matter is dropped, and anything not understood stays in the answer. That
may split one answer's votes, which costs traces. A guess could merge two answers, which could
change the result.
"""

import re
from fractions import Fraction
from typing import Any, NamedTuple

from asyncstop.answers._languages import phrase
from asyncstop.answers._normalise.markup import plain
from asyncstop.answers._normalise.numbers import Writing, write_number
from asyncstop.answers._normalise.options import letter_and_name, read_letter, several_letters
from asyncstop.answers._normalise.quantities import (
    SYMBOL,
    Quantity,
    agree,
    qualifiers,
    read_quantity,
)

_ALREADY = re.compile(r"-?[1-9][0-9]{0,50}|[0A-Z]")
_BEFORE_VALUE = (
    r"(?=[-$€£\d]|\\(?:frac|sqrt|pi)|\((?-i:[A-J])\)|(?-i:[A-J])$|<<option>> ?\(?(?-i:[A-J])\b)"
)
_FILLER = phrase(
    rf"^(?:<<filler>>[,:、]? ?(?=\S)|(?:<<lead_in>>[,:]? ?|~ ?|\\approx ?){{1,3}}{_BEFORE_VALUE})+"
)
_ENDING = phrase(r"(?<=\S),? ?<<ending>>$")
_REASON = phrase(r"(?<=\S),? ?<<because>>(?=.)")
_FEW_WORDS = re.compile(r"(?:,? [^\W\d]+){1,3}")
_DASH = re.compile(r" ?— ?| - (?=[A-Za-z]{2,} )")
_ASIDE = re.compile(r" ?\(((?:[^()]|\([^()]*\))+)\)$")
_RESTATES = phrase(
    r"^(?!<<or>>|\\|sqrt)(?:.*<<rounding>>|[\d .,$]+(?:(?:[-+*/=x]|\\times)[\d .,$]+)+$)"
)
_STRESSED = re.compile(
    r"[^*]* (?:is|are|was) \*\*([^*]+)\*\*\.?|\*\*([^*]+)\*\* (?:is|are|was) [^*]*"
)
_YES_NO = phrase(r"(<<yes_no>>)(?:, ?+|、| - | ?— ?+)(?!<<yes_no>>|<<condition>>|<<or>>|\d)")

_VARIABLE = re.compile(rf"(?<![\\A-Za-z'])(?!of\b|{SYMBOL}\b)[A-Za-z]{{1,2}}(?![A-Za-z])")
_NAME = re.compile(
    r"(?:[A-Za-z]{1,3}|\\[A-Za-z]+(?: [A-Z]{1,3})?)(?:_\w|_\{\w+\})?(?:\((?:\d+|[A-Z])\))?"
)
_NAMED = re.compile(rf"(?![a-z]{{2}} ?=)({_NAME.pattern}) ?= ?(.{{1,200}})")  # xy is a product
_ZEROS = re.compile(r"0\d+|\d+\.(?!0+$|50$)\d*0")  # 18.0 and 2.50 are padded amounts
_SUM_OF_VARIABLES = re.compile(r"[a-z](?: ?\+ ?[a-z])+")
_EQUALS = re.compile(r"=(?![^(){}]{0,100}+[)}])")  # not that of P(X = 3)
_TIMES = re.compile(r"(?<=\d) x (?=\$?\d)")
_SPACE = re.compile(r"(\\[A-Za-z]+ (?=[A-Za-z])|(?<=\d) (?=\d)|(?:\bor|\bto|'m) | (?=or\b|to\b))| ")
_FORMULA_WITH_UNIT = re.compile(
    rf"(?=.*\\(?:sqrt|pi))([^,]+?)(°| (?:{SYMBOL}|[a-z]{{4,}})(?:\^[23])?(?: [a-z]{{2,}})*)"
)

WORD = re.compile(r"(?<![\\A-Za-z{])[^\W\d_]{3}|[^\0-\u036f\W\u0370-\u03ff]")
MATHS = re.compile(r"[\\^_=+*/{}<>]")


def canonical(segment: str, writing: Writing | None = None) -> str | None:
    """Return the canonical string for an answer, or ``None`` if nothing is left of it."""
    if _ALREADY.fullmatch(segment):
        return segment
    text = tidy(segment)
    if letter := read_letter(text, writing):
        return letter
    name, value = split_name(text)
    if name and (solved := canonical(value, writing)) and is_value(solved):
        return f"{name} = {solved}"
    if quantity := _quantity(text, writing):
        return text if _has_every_digit(text, quantity) else str(quantity)
    if verdict := _YES_NO.match(text):
        return verdict[1]
    formula, unit = formula_and_unit(_result(text))
    if not any(character.isalnum() for character in formula):
        return formula if formula.strip(".…*_ ") or len(formula) == 1 else None
    if not WORD.search(formula) and (MATHS.search(formula) or re.search(r"[\d,(-]", formula)):
        tight = _SPACE.sub(lambda space: space[1] or "", formula)
        if read_quantity(tight) is None and not re.search(r"[A-Z]\W* \w|\. ", formula):
            formula = tight  # but "352, 556" is two numbers, and "No. 5" is no formula
    return formula + unit


def tidy(segment: str) -> str:
    """Return an answer without its markup, the words that lead into it and the reason given."""
    if (stressed := _STRESSED.fullmatch(segment)) and not re.search(r"\d", segment):
        rest = segment.replace(stressed[1] or stressed[2], "")
        segment = segment if qualifiers(rest) else stressed[1] or stressed[2]
    text = plain(segment)
    if not re.search(r"[^\W\d_]{2}|[^\0-\x7f]|~", text):
        return text
    said = _ENDING.sub("", _without_reason(_FILLER.sub("", text)))
    return text if said == text else plain(said)


def split_name(text: str) -> tuple[str, str]:
    """Split ``x = 3`` into the unknown and its value. Other text has the name ``""``."""
    named = _NAMED.fullmatch(text)
    return (named[1], named[2]) if named else ("", text)


def is_value(text: str) -> bool:
    """Say whether text is a quantity, or a formula with no variable in it."""
    has_more = "=" in text or _VARIABLE.search(text) or WORD.search(formula_and_unit(text)[0])
    return not has_more or ("=" not in text and read_quantity(text) is not None)


def _has_every_digit(text: str, quantity: Quantity) -> bool:
    """Say whether a number's zeros may matter, as in the code 02134 or the version 3.10."""
    return bool(_ZEROS.fullmatch(text)) and Fraction(text) == quantity.value


def _without_reason(text: str) -> str:
    """Drop the reason given for an answer, unless it qualifies a number: "which is a loss"."""
    said, *reason = _REASON.split(text, maxsplit=1)
    if reason and _FEW_WORDS.fullmatch(reason[0]) and qualifiers(reason[0]) and read_quantity(said):
        return text
    return said.removesuffix(" (")


def formula_and_unit(text: str) -> tuple[str, str]:
    r"""Split ``2\sqrt{3} cm`` before its unit. Any other text is returned unsplit."""
    split = _FORMULA_WITH_UNIT.fullmatch(text) if "\\" in text else None
    return (split[1], split[2]) if split and not qualifiers(split[2]) else (text, "")


def _quantity(text: str, writing: Writing | None) -> Quantity | None:
    for said in (_without_remark(text), text):
        said = _result(said)
        if re.fullmatch(r"\([^,()]+\)|\{[^,{}]+\}|\[\[[^,\[\]]+\]\]", said):
            said = said.strip("[]") if said[0] == "[" else said[1:-1]
        if quantity := read_quantity(said, writing):
            return quantity
    return None


def _without_remark(text: str) -> str:
    """Drop a closing remark that restates or explains. A short one, as ``(loss)``, is kept."""
    if aside := _ASIDE.search(text):
        head, remark = text[: aside.start()], aside[1]
        if not aside[0].startswith(" "):
            return text
    elif len(parts := _DASH.split(text, maxsplit=1)) == 2:
        head, remark = parts
    else:
        return text
    explains = len(remark.split()) >= 4 or bool(re.search(r"\d.* [a-z]{3}|\d%", remark))
    if _RESTATES.match(remark) or (explains and not qualifiers(remark)):
        return head
    return f"{head} ({remark})"


def _result(text: str) -> str:
    """Return the right side of ``3 + 4 = 7`` or ``a + b = 7``. A curve's equation is kept."""
    exact, _, rounded = (side.strip() for side in text.partition(r"\approx"))
    if rounded:
        text = rounded if _NAME.fullmatch(exact) else exact
    *steps, last = (side.strip() for side in _EQUALS.split(_TIMES.sub("*", text)))
    if (
        not steps
        or not last
        or any(
            re.search(r"[<>!]$|[,;]|\b(?:or|and)\b", s)
            for s in [re.sub(r"(?<=\d),(?=\d{3})", "", step) for step in steps]
        )
    ):
        return text
    first, is_number = steps[0], read_quantity(last) is not None
    if re.search(r"\\[lgn]eq?(?![a-z])|[<>]", first) or (WORD.search(first) and qualifiers(first)):
        return text
    if _NAME.fullmatch(first) or (is_number and _asks_for_a_value(first, last, len(steps))):
        steps = steps[1:]
    elif not re.search(r"\d", first):  # "profit = 200" says what the number is
        return text if len(steps) == 1 or not is_number else f"{first} = {last}"
    if any(_VARIABLE.search(step) for step in steps):
        return text
    return last if is_number or not _VARIABLE.search(last) else text


def _asks_for_a_value(left: str, value: str, steps: int) -> bool:
    """Say whether the left side is the quantity asked for, as ``m + n`` usually is."""
    if WORD.search(left):
        return False
    if steps > 1:
        return True
    coordinates = re.search(r"(?<![\\a-w])[xyz](?!_)", left)
    return value != "0" and bool(not coordinates or _SUM_OF_VARIABLES.fullmatch(left))


_INTEGER = re.compile(r"-?[1-9][0-9]*")
_VERSION = re.compile(r"(?:0|[1-9][0-9]*)\.(?!50+$)[1-9][0-9]?0")
_ARTICLE = re.compile(r"^(?:the|an?) (?=\w\w)(?!and\b|or\b)")
_ARITHMETIC = re.compile(r"[\d(-]")
_JSON = ('{"', "[{", '["')
_CASED_SYMBOL = re.compile(r"(?![Nn][Oo]|[Jj]a|[Ss]i|O[Kk])[A-Za-z]{2}|[K-Zk-z]")


class Described(NamedTuple):
    """The key of an answer that has words around its value, such as a unit."""

    value: str
    before: str
    after: str
    unknown: str = ""  # the x of "x = 3"
    digits: str = ""  # all of a bare number that may be a version, such as 3.10


def key_of(answer: str) -> str | Described:
    """Return the vote key for a canonical answer."""
    answer = str(answer)  # a recording may hold a number
    if _INTEGER.fullmatch(answer) or answer.startswith(_JSON):
        return answer
    if len(answer) == 1 and answer.isascii():
        return fold(answer)
    name, solved = split_name(answer)
    if name and is_value(solved):
        key = key_of(solved)
        described = key if isinstance(key, Described) else Described(key, "", "")
        return described._replace(unknown=name, digits="")
    if _VERSION.fullmatch(answer):
        return Described(answer.rstrip("0"), "", "", digits=answer)
    if quantity := read_quantity(answer):
        value = " ".join([write_number(quantity.value), *quantity.qualifiers])
        before, unit = quantity.before, quantity.unit
        return Described(value, before, unit) if before or unit else value
    if letters := several_letters(answer):
        return letters
    if named := letter_and_name(answer):
        return Described(named[0].lower(), named[1].casefold(), "")
    formula, unit = formula_and_unit(answer)
    return Described(formula, "", unit) if unit else fold(answer)


def fold(answer: str) -> str:
    """Return words without their case or a leading article. Variables and symbols keep theirs."""
    formula = MATHS.search(answer) or _ARITHMETIC.search(answer)
    if _CASED_SYMBOL.fullmatch(answer) or (formula and not WORD.search(answer)):
        # R and r are different variables, and Co is not CO.
        return re.sub(r"(\\[lgn]e)q(?![a-z])", r"\1", answer)
    return _ARTICLE.sub("", answer.casefold())


def value_of(key: str | Described) -> str:
    """Return a key without the words around its value."""
    return key.value if isinstance(key, Described) else key


def descriptions_agree(first: Any, second: Any) -> bool:
    """Say whether the words around two keys' values, such as their units, are compatible."""
    if not (isinstance(first, Described) and isinstance(second, Described)):
        return True
    if first.unknown and second.unknown and first.unknown != second.unknown:
        return False
    words = (first.before, first.after), (second.before, second.after)
    return words[0] == words[1] or (not first.value.isalpha() and agree(*words))


def same(first: Any, second: Any) -> bool:
    """Say whether two keys may be counted together."""
    return value_of(first) == value_of(second) and descriptions_agree(first, second)


def may_be_versions(first: Any, second: Any) -> bool:
    """Say whether two keys of one value are bare numbers with different zeros, as 3.10 and 3.1."""
    written = {key.digits if isinstance(key, Described) else key for key in (first, second)}
    return len(written) > 1 and "" not in written
