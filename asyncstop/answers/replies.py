"""Find the part of a reply that states its answer: its JSON, a mark, or all of a short reply.

Other parts of the package use the names in ``__all__``. None of them is public.
"""

import json
import re
from typing import Any, NamedTuple

from asyncstop.answers._extractor import Unreadable
from asyncstop.answers._languages import UNSPACED, phrase
from asyncstop.answers._normalise.markup import MAX_ANSWER, plain
from asyncstop.answers._normalise.numbers import Writing
from asyncstop.answers._reading.cues import Mark, Rank
from asyncstop.answers._reading.marks import find_mark
from asyncstop.answers._reading.near_json import Document, decode, find_json
from asyncstop.answers._reading.reasoning import REASONING_MARKS, strip_reasoning
from asyncstop.answers._reading.sentences import last_line

__all__ = ["REASONING_MARKS", "closing_words", "is_refusal"]

_MAX_BARE_CHARACTERS = 120
_MAX_BARE_WORDS = 8
_DECLINES = "the reply declines to answer"
_NO_MARK = "the reply marks no answer"

_WORD = phrase(rf"[{UNSPACED}]{{1,2}}|[^\W{UNSPACED}]+")
_LETTERS = re.compile(r"[^\W\d_]{2}")
_VALUE_FIRST = re.compile(r"[*$ ]*+(?:\([A-Z]\)|[A-HJ]\b[,.)]|-?\d)")
_EITHER = phrase(r"(?:either )?\W*(?-i:[A-J])\W*<<or>>\W*(?-i:[A-J])\W*")
_REFUSAL = phrase("<<refusal>>")
_NO_BARE_ANSWER = phrase(r"[?:]$|<<no_answer>>|^\W*<<opening>>|^<!?(?:html|doctype)")
_BROKEN_OFF = phrase(
    rf"(?:\w\W+\w+\W+(?-i:(?![A-Z]))|[{UNSPACED}])<<dangling>>$|\w.*(?:[,\uff0c、=(]| [-+*/x])$"
)
_MAY_HAVE_JSON = re.compile(r"""\{\s*+(?:["'“]|[A-Za-z_]\w*+:)|\[\s*+\"""")
_ONLY_WRAPPING = re.compile(
    r"(?:\s++|```(?:json)?|</?\w++>|\[TOOL_CALLS\]|<\|\w++\|>|\.)*+", re.IGNORECASE
)
_ANSWER_FIELD = phrase(r"(?:(?:final|correct) ?)?<<answer>>(?: final\w?)?")
_ERROR_FIELDS = {"error", "type", "code", "status", "message"}
_JSON_HERE = "\ufffc"  # stands in for the JSON while the prose around it is read
_ARGUMENTS = ("arguments", "parameters", "input", "args")


class Statement(NamedTuple):
    """What a reply gives as its answer.

    Attributes:
        text: The answer as it was written.
        writing: The surrounding reply, which settles ambiguous numbers and letters.
        is_data: Whether it is JSON that is compared in full, such as a tool call.
        rank: How clearly it is marked.
    """

    text: str
    writing: Writing
    is_data: bool = False
    rank: Rank = Rank.EXPLICIT


def stated(text: str, *, bare: bool = True) -> Statement:
    """Return the marked answer or, with ``bare``, a short unmarked reply.

    Raises:
        Unreadable: There is none, or it is a refusal or a hedge.
    """
    if (found := marked(text, bare=bare)) is None:
        reply = nonempty_reply(text)
        raise Unreadable(_DECLINES if is_refusal(last_line(reply)) else _NO_MARK)
    if found.is_data:
        return found
    if found.rank is Rank.UNSURE:
        raise Unreadable(_NO_MARK)
    if not _VALUE_FIRST.match(found.text) and is_refusal(found.text):
        raise Unreadable(_DECLINES)
    if len(found.text) > 2 and _EITHER.fullmatch(found.text):
        raise Unreadable("the reply does not choose between two options")
    return found


def marked(text: str, *, bare: bool = False) -> Statement | None:
    """Return what a reply marks as its answer, even if that is a refusal or a weak mark.

    Raises:
        Unreadable: Its mark or its JSON is broken, so the rest should not be searched either.
    """
    reply = strip_reasoning(text)
    document = find_json(text) if _MAY_HAVE_JSON.search(text) else None
    if document:
        around = find_mark(document.before + _JSON_HERE + (document.after or ""))
        around = around if around and around.text and around.rank > Rank.UNSURE else None
        writing = Writing(reply, around and around.language)
        if around and (around.at > len(document.before) or around.rank >= Rank.VERDICT):
            return Statement(around.text, writing, rank=around.rank)
        if (value := data_in(document.json)) is not ...:
            return _from_json(value, document, around, writing, bare=bare)
        if _is_alone(document) or '"answer"' in reply:
            raise Unreadable("the JSON is cut short or malformed")
    mark = find_mark(reply)
    if mark and mark.text:
        return Statement(mark.text, Writing(reply, mark.language), rank=mark.rank)
    if mark and mark.rank > Rank.PROSE:
        raise Unreadable("the marked answer is empty, cut short, denied or too long")
    if bare and not mark and _is_bare(reply):
        # "A:" is the reply to "Q:", more likely than option A.
        return Statement(reply.removeprefix("A: "), Writing(reply))
    return None


def nonempty_reply(text: str) -> str:
    """Return a reply without its reasoning, or raise `Unreadable` if nothing is left."""
    if not (reply := strip_reasoning(text)):
        raise Unreadable("the reply is all reasoning" if text.strip() else "the reply is empty")
    return reply


def final_segment(text: str) -> str | None:
    r"""Return the answer that a reply marks as final, as it was written, or ``None``.

    The marks are ``\boxed{}``, ``<answer>`` tags, "Answer:" or "the answer is" in ten languages,
    ``#### N``, and the ``answer`` field of JSON. Reasoning is ignored. A last box that is never
    closed, or an answer over 1,000 characters, gives ``None``. A marked refusal is returned like
    any other text.
    """
    try:
        found = marked(text)
    except Unreadable:
        return None
    return found.text if found and found.rank > Rank.UNSURE else None


def closing_words(text: str) -> str:
    """Return the answer that a reply marks, or else its last line."""
    return final_segment(text) or last_line(strip_reasoning(text))


def is_refusal(segment: str) -> bool:
    """Say whether a short text declines to answer."""
    return bool(_LETTERS.search(segment) and _REFUSAL.search(plain(segment)))


def data_in(document: str | None) -> Any:
    """Return strict JSON as plain data, or ``...`` if there is none that can be used."""
    try:
        return decode(document) if document else ...
    except ValueError:
        return ...


def json_field(value: Any, names: re.Pattern[str]) -> Any:
    """Return the top-level field of an object that has one of ``names``, or else ``...``."""
    if isinstance(value, dict):
        named = [name for name in value if names.fullmatch(name.replace("_", " "))]
        if named:
            return value[max(named, key=len)]  # final_answer, before answer
    return ...


def _from_json(
    value: Any, document: Document, mark: Mark | None, writing: Writing, *, bare: bool
) -> Statement | None:
    """Return what a reply's JSON states. ``mark`` is a mark in the prose before it."""
    if _is_call(value):  # with the earlier calls, as in several <tool_call> blocks
        earlier = filter(_is_call, map(data_in, document.earlier))
        return Statement(_written(*earlier, value), writing, is_data=True)
    if (field := json_field(value, _ANSWER_FIELD)) is not ...:
        return _from_field(field, writing)
    alone = _is_alone(document)
    if alone and isinstance(value, dict) and value.get("error") and value.keys() <= _ERROR_FIELDS:
        raise Unreadable("the reply is an error message")
    if mark and plain(mark.text) != _JSON_HERE:
        return Statement(mark.text.replace(_JSON_HERE, _written(value)), writing, rank=mark.rank)
    fenced = document.before.rstrip().lower().endswith("```json") and not document.earlier
    is_answer = mark or (bare and (alone or fenced))
    return Statement(_written(value), writing, is_data=True) if is_answer else None


def _is_alone(document: Document) -> bool:
    return bool(_ONLY_WRAPPING.fullmatch(document.before + (document.after or "")))


def _from_field(field: Any, writing: Writing) -> Statement:
    if isinstance(field, dict | list):
        return Statement(_written(field), writing, is_data=True)
    text = field.strip() if isinstance(field, str) else json.dumps(field)
    if field is None or not 0 < len(text) <= MAX_ANSWER:
        raise Unreadable("the answer field is empty or too long")
    mark = find_mark(text)
    return Statement(mark.text if mark and mark.text else text, writing)


def _is_call(value: Any) -> bool:
    if isinstance(value, list):
        return bool(value) and all(map(_is_call, value))
    if not isinstance(value, dict):
        return False
    named = any(name in value for name in ("name", "tool", "function"))
    return (named and any(name in value for name in _ARGUMENTS)) or _is_call(
        value.get("function") or value.get("tool_calls")
    )


def _written(*values: Any) -> str:
    data = values if len(values) > 1 else values[0]
    return json.dumps(data, sort_keys=True, separators=(",", ":"), ensure_ascii=False)


def _is_bare(reply: str) -> bool:
    if not 0 < len(reply) <= _MAX_BARE_CHARACTERS or r"\boxed" in reply:
        return False
    if reply.isalnum() and (len(reply) == 1 or reply.isdigit()):
        return True
    if "\n" in reply and not reply.startswith((r"\[", "$$", "```")):
        return False
    text = plain(reply)
    if len(_WORD.findall(text)) > _MAX_BARE_WORDS or _NO_BARE_ANSWER.search(text):
        return False
    return not _BROKEN_OFF.search(reply.rstrip(".…") if reply.endswith(("...", "…")) else reply)
