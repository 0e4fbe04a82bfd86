"""Find the cues in a reply: phrases such as "Answer:" or "the answer is", in any language."""

import re
from collections.abc import Iterator
from enum import IntEnum, auto
from functools import cache
from typing import NamedTuple

from asyncstop.answers._languages import phrase, words
from asyncstop.answers._normalise.markup import MAX_ANSWER
from asyncstop.answers._reading.sentences import answer_at

_MAX_HITS = 100
_MAX_LABELLED_WORDS = 12  # a longer sentence after "Answer:" may be the start of the working


class Rank(IntEnum):
    """How clearly a mark gives the reply's own answer, from the weakest to the strongest.

    Attributes:
        UNREADABLE: A cue that introduces no answer, or someone else's.
        UNSURE: Words that may only describe the answer: "The answer is simple. It is ...".
        QUOTED: A mark inside a quotation that ends the reply.
        WEAK: A last line such as "Result: 5", or "the answer is correct".
        PROSE: "The answer is ...".
        EXPLICIT: A box, a tag, or a label such as "Answer:".
        VERDICT: A judge's choice between other answers, such as "Final verdict: A".
        BRACKETED: Such a choice in double brackets, as in ``[[A>B]]``.
    """

    UNREADABLE = auto()
    UNSURE = auto()
    QUOTED = auto()
    WEAK = auto()
    PROSE = auto()
    EXPLICIT = auto()
    VERDICT = auto()
    BRACKETED = auto()


class Mark(NamedTuple):
    """A part of a reply that is marked as an answer, by a box, a tag or a cue.

    Attributes:
        text: The answer as written, or ``""`` if the mark holds nothing readable.
        at: Where in the reply the mark starts.
        language: The language of the cue, or ``None`` for a mark without words, such as a box.
    """

    text: str
    at: int
    rank: Rank
    language: str | None = None


PLACEHOLDER = re.compile(
    r"[\s.…?]*|<[a-z _]+>|\[[a-z _]{4,}\]|(?:your |final )*answer(?: here)?|\$?LETTER|\(X\)"
)
"""Matches a placeholder copied from the instruction, such as ``<answer>``."""

CONCLUDES = phrase(r"(?:^|[\n.!,;])\W*<<therefore>>,? [\w ]{0,16}$|<<final>>[ *_]*$")
"""The words before a cue that draws a conclusion, as in "So the" and "the final"."""

CANDIDATE = r"(?:Assistant|Response|Output) \(?"
"""Matches a judge's name for a candidate answer, up to its letter or number."""

_CHOICE = re.compile(rf"\W*(?:{CANDIDATE}[ABab12]\b|[AB](?: ?[<>=]+ ?[AB])?\W*$|[Tt]ie\b)")
_LABEL = re.compile(r"[*_ \t]*+[:\uff1a]")
_AFTER_NOUN = phrase(
    r"[*_ \t}]*+(?:\([^()\n]{1,40}\)[*_ ]*+)?(?:,? ?<<after_answer>>,?[*_ ]*+){0,2}?"
    r"(?:(?P<label>[:\uff1a=\uff1d】]+|\](?!\()|[-\u2013—→](?= ))"
    r"|(?P<heading>\r?\n|\.?(?<=[ .])(?= ?-?\d+\.?$))"
    r"|<<is>>(?:[*_ \t]*+[:\uff1a])?)"
)
_HEADING = phrase(r"[^\w\n]*(?:(?:the )?(?:<<final>>|correct) ?)?")
_IN_A_SENTENCE = re.compile(r"\w,? (?:the|an?|my|our|this) (?!final)[a-z *]*$")
_SOMEONE_ELSES = phrase(r"(?:<<supposing>>(?: [\w']+){0,3}|<<other_answer>>|</)[ *_]*$")
_OWN = phrase(
    r"(?:^|[^a-z\d\s'\u2019-]|\s[-']|<<own_answer_after>>)[ *_]*(?:<<own_answer>>[ *_]+)*$"
)
_NEW_LABEL = re.compile(r"(?:\b[a-z]+|\d|[^\0-\x7f]) [A-Z]$")
_DENIAL = phrase(r"<<denial>>[*_ ]*")
_DENYING_VERB = re.compile(r"n.t\b|\bn(?:o|on|ão) |\bn['\u2019]|不", re.IGNORECASE)
_ASSESSMENT = phrase(
    r"(?:(?:indeed|also|still|not) )?<<assessment>>(?:$|[,.!。]| (?:and|as|given)\b| ?<<because>>)"
)
_REMARK = phrase(r"(?:(?:indeed|also|still) )?<<remark>>")
_DESCRIPTION = re.compile(r"(?!(?:yes|no|true|false|[a-j])[,.]|option )[a-z][a-z ,'-]+[.!]?")
_OPENING = phrase(r"\W*<<opening>>")
_SUM = re.compile(r"\d ?[-+*/x\u00d7] ?\$?\d.*=|^(?:[A-Za-z']+ ){2,}\$?\d")


def from_the_end(text: str, word: str) -> Iterator[int]:
    """Yield where ``word`` starts, last first, up to a limit that keeps the search linear."""
    at = len(text)
    for _ in range(_MAX_HITS):
        if (at := text.rfind(word, 0, at)) < 0:
            return
        yield at


def cues(reply: str) -> Iterator[Mark]:
    """Yield a mark for each cue, last first. An answer that is later denied gets empty text."""
    folded = reply.replace("İ", "i").lower()  # İ alone would become two characters
    denied = set()
    later = None  # the nearest later cue that has an answer
    for at, noun in _nouns(folded):
        end = at + len(noun)
        cue = _LABEL.match(reply, end) or _AFTER_NOUN.match(reply, end, end + 200)
        if not cue:
            continue
        line = folded[max(at - 80, 0) : at].rpartition("\n")[2]
        form = "label" if cue.re is _LABEL else cue.lastgroup
        if form == "heading" and not _HEADING.fullmatch(line):
            continue
        mark = Mark("", at, Rank.UNREADABLE, words("answer")[noun])
        is_own = _is_own(line, reply[max(at - 20, 0) : at + 1], mark.language)
        text = (is_own and answer_at(reply, cue.end(), line + cue[0])) or ""
        if later and 0 <= later.at - reply.find(text, at) < len(text):
            text = later.text  # "Answer: The answer is 5"
        bare = text.strip("*_$.。 ")
        if noun in words("judgement") and not _is_judgement(noun, form, text, folded):
            continue
        if not form and is_assessment(bare):
            negation = "not " if _DENYING_VERB.search(cue[0]) else ""
            mark = mark._replace(text=negation + text, rank=Rank.WEAK)
        elif not form and (denial := _denied(cue[0], bare)):
            denied.add(denial)
        elif bare in denied:
            mark = mark._replace(rank=Rank.EXPLICIT if form else Rank.PROSE)
        elif noun in words("judgement") and _CHOICE.match(text):
            mark = mark._replace(text=text, rank=Rank.VERDICT)
        elif not PLACEHOLDER.fullmatch(bare):
            rank = (_label_rank if form else _prose_rank)(reply, at, line, text)
            mark = mark._replace(text=text if rank > Rank.UNREADABLE else "", rank=rank)
        later = mark if mark.text else later
        yield mark


def is_assessment(text: str) -> bool:
    """Say whether an answer is a word such as "correct", which may only comment on another."""
    return bool(_ASSESSMENT.match(text.strip("*_$.。 ")))


def _label_rank(reply: str, at: int, line: str, text: str) -> Rank:
    """Rank the text after "Answer:", which may be only the first step of a worked solution."""
    if (start := reply.find(text, at)) < 0:  # the items of a list, or numbered steps
        steps = text.endswith(".") and re.search(r"\n\s*2[.)] ", reply[at : at + MAX_ANSWER])
        return Rank.UNREADABLE if steps else Rank.EXPLICIT
    if rest := reply[start + len(text) : start + len(text) + MAX_ANSWER]:
        calculates = at < len("### **Final ") and _SUM.search(text) and re.search(r"\d", rest)
        if calculates or _OPENING.match(text):
            return Rank.UNREADABLE
        if text.count(" ") >= _MAX_LABELLED_WORDS:
            return Rank.PROSE
    return Rank.PROSE if _IN_A_SENTENCE.search(line) else Rank.EXPLICIT


def _prose_rank(reply: str, at: int, line: str, text: str) -> Rank:
    """Rank the text after "the answer is", which may only describe the answer."""
    if _REMARK.match(text.strip("*_$.。 ")):
        return Rank.UNREADABLE
    if not _DESCRIPTION.fullmatch(text) or CONCLUDES.search(line) or "correct" in line:
        return Rank.PROSE
    return Rank.WEAK if reply.endswith(text) else Rank.UNSURE


def _is_own(line: str, written: str, language: str | None) -> bool:
    """Say whether the words before a cue present it as the reply's own answer.

    Args:
        line: The words before the cue, in lower case.
        written: The end of those words in their original case, with the cue's first letter.
    """
    if not line.strip("*_# "):
        return True
    if _SOMEONE_ELSES.search(line):
        return False
    # In English, only known adjectives pass: "the final answer", but not "the intuitive answer".
    return language != "en" or bool(_OWN.search(line) or _NEW_LABEL.search(written))


def _is_judgement(noun: str, form: str | None, text: str, folded: str) -> bool:
    """Say whether a noun such as "verdict" marks the answer, and is not the reply's subject."""
    if not noun.startswith("final"):
        return bool(form) and folded.count(noun) == 1
    return bool(form) or not text[:1].islower() or f"my {noun}" in folded


def _denied(cue: str, text: str) -> str | None:
    if denial := _DENIAL.match(text):
        return text[denial.end() :].strip("*_$. ") or text
    return text if _DENYING_VERB.search(cue[-12:]) else None


@cache
def _nouns_by_stem(only_ascii: bool) -> dict[str, list[str]]:
    """Group the nouns under the shortest noun that they contain, to search for few of them."""
    stems: dict[str, list[str]] = {}
    for noun in sorted(words("answer"), key=len):
        if noun.isascii() or not only_ascii:
            stems.setdefault(next((stem for stem in stems if stem in noun), noun), []).append(noun)
    return stems


def _nouns(folded: str) -> list[tuple[int, str]]:
    """Return each word for "answer" and its position, last first. The longest overlap wins."""
    hits = {
        at + len(noun): (at, noun)
        for stem, nouns in _nouns_by_stem(folded.isascii()).items()
        if stem in folded
        for noun in nouns
        for at in from_the_end(folded, noun)
        # A whole word. In scripts without spaces no letter is lower case, so every hit counts.
        if not (folded[at - 1 : at].islower() and noun[0].islower())
        and not (folded[at + len(noun) : at + len(noun) + 1].islower() and noun[-1].islower())
    }
    return sorted(hits.values(), reverse=True)[:_MAX_HITS]
