"""Telling free text, which is never worded the same twice, from values that have to agree.

When in doubt a string has to agree: that costs a few traces, whereas overlooking a difference
would pass off two actions as one. A field's name counts by its last word, so ``search_query`` is
a query and ``message_id`` is an id.
"""

import math
import re
from collections import Counter
from collections.abc import Sequence


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_TEXT_NAMES = _words(
    "analysis body comment description detail explanation feedback instruction justification "
    "keyword memo message msg note prompt q querie query question rationale reason reasoning "
    "remark search summary thinking thought why"
)
# Each of these is as often a value: a plan may be "pro", and an entity's text "Marie Curie".
_TEXT_OR_VALUE_NAMES = _words("content context plan reply subject text")
_QUERY_NAMES = _words("input phrase term text topic")  # In a tool that searches.
_SUFFIXES = _words("content html input phrase str string term text")  # As in `query_string`.
_PHRASE_NAMES = _words(
    "caption content context goal input objective phrase request subject task term text title topic"
)
_VALUE_NAMES = _words(
    "account action address amount answer arrival budget category cc city class cmd code command "
    "cost country currency date day deadline departure destination dir directory dosage dose email "
    "end expression file filename folder from id item key label location method name number order "
    "origin path pattern payee phone price product quantity recipient regex result script sku "
    "source sql start status time to total type unit uri url user value verdict when"
)
_RUNS = re.compile(r"sql|python|repl(?!y|ace)|calc|exec|shell|bash", re.IGNORECASE)
_SEARCHES = re.compile(r"search|retriev|google|browse", re.IGNORECASE)
_SENDS = re.compile(r"send|mail|message|draft|ticket|issue|notif|reply", re.IGNORECASE)

_WORDS_OF_A_NAME = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
# Chinese, Japanese and Thai have no spaces, and about two characters to a word.
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]{{1,2}}|[^\s{_UNSPACED}]+")
_IDENTIFIER = re.compile(r"(?=\S*[\d@/\\])[!-~]+")
_SQL = re.compile(
    r"(?:--[^\n]*\n|\s)*(?:(?:SELECT|WITH|INSERT|UPDATE|DELETE|CREATE|ALTER|DROP|MERGE)\s.*\b"
    r"(?:FROM|INTO|SET|TABLE|INDEX|VIEW)\b"
    r"|(?i:(?:insert\s+into|delete\s+from|(?:drop|truncate)\s+table|with\s+\w+\s+as)\s"
    r"|select\s[^\n]*[*=(][^\n]*\sfrom\s"
    r"|select\s+(?:distinct\s+)?[\w.*()]+(?:\s+as\s+\w+)?(?:,|\s+from\s)|update\s+\S+\s+set\s))",
    re.DOTALL,
)
# JSON, GraphQL, Cypher, or a sum with no letter in it.
_CODE = re.compile(
    r'\[?\s*\{\s*["\w]|(?:query|mutation)\b[^{.]*\{|(?:MATCH|CREATE|MERGE) *\(|[\W\d]*\d\W*\Z'
)
_PROGRAM = re.compile(r"\w\((?!s\))|^[\w.]+ ?= ?\S|^import \w", re.MULTILINE)
_LOOKED_AT = 400  # Characters, which are plenty to tell by.

_PHRASE, _SENTENCE, _PARAGRAPH = 2, 4, 12


def is_free_text(value: str | None, field: str, tool: str | None) -> bool:
    """Whether `value` is free text in this field of a call to `tool`, or else of a JSON reply."""
    names = _names(field)
    start = (value or "")[:_LOOKED_AT].strip()
    if names & _VALUE_NAMES or _IDENTIFIER.fullmatch(start):
        return False
    if _SQL.match(start) or _CODE.match(start):
        return False
    searches = _SEARCHES.search(tool or "")
    if not searches and (_PROGRAM.search(start) or (_RUNS.search(tool or "") and "query" in names)):
        return False
    if names & _TEXT_NAMES or (searches and names & _QUERY_NAMES):
        return True
    if "subject" in names and _SENDS.search(tool or ""):
        return True
    words = _WORD.findall(start)
    if names & _TEXT_OR_VALUE_NAMES and not 0 < len(words) < _SENTENCE:
        return True
    if is_reply(tool):  # Any phrase here may be the very answer.
        return len(words) >= _PARAGRAPH
    if start[:1].isdigit():  # An amount or a date, as in "5 mg twice a day".
        return False
    least = _PHRASE if searches or names & _PHRASE_NAMES else _SENTENCE
    # A proper name, a date or a sum has few plain words.
    plain = sum(
        word[0].isalpha() and not (word[0].isupper() or _IDENTIFIER.fullmatch(word))
        for word in words
    )
    return len(words) >= least and 2 * plain >= len(words)


def _names(field: str) -> set[str]:
    """The word of a field's name that says what it holds, and its singular."""
    *_, before, last = "", "", *map(str.lower, _WORDS_OF_A_NAME.findall(field))
    name = before if before in _TEXT_NAMES and last.removesuffix("s") in _SUFFIXES else last
    return {name, name.removesuffix("s")}


def is_search(tool: str, fields: Sequence[str]) -> bool:
    """Whether a call with this free text only looks something up, so that a repeat does no harm."""
    return bool(_SEARCHES.search(tool)) or all(_names(f) & {"q", "querie", "query"} for f in fields)


def is_reply(tool: str | None) -> bool:
    """Whether this is the model's answer and no action. Frameworks deliver some through a tool."""
    return tool is None or tool.startswith("final_")


def most_typical(texts: Sequence[str]) -> int:
    """The place of the text that is most like the others; the first of equals."""
    counts = Counter(texts)
    [(commonest, copies)] = counts.most_common(1)
    if 2 * copies > len(texts):
        return texts.index(commonest)
    # Sequences of three characters match across word forms, and need no spaces.
    grams = {text: _trigrams(text) for text in counts}
    centre: Counter[str] = Counter()
    for text, own in grams.items():
        centre.update(dict.fromkeys(own, counts[text] / math.sqrt(len(own))))
    likeness = {
        text: round(math.fsum(centre[gram] for gram in own) / math.sqrt(len(own)), 9)
        for text, own in grams.items()
    }
    return texts.index(max(likeness, key=likeness.__getitem__))


def _trigrams(text: str) -> set[str]:
    padded = f"  {text.casefold()} "
    return {padded[start : start + 3] for start in range(len(padded) - 2)}
