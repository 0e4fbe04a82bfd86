"""Find the last "Answer:" or "the answer is" that gives the reply's own answer, in any language."""

import re
from collections.abc import Iterator
from functools import cache
from typing import Literal, NamedTuple

from asyncstop.answers._languages import Phrase, words
from asyncstop.answers._lists import listed
from asyncstop.answers._sentences import MAX_ANSWER, first_sentence, inside_wrappers

_MAX_HITS = 100


class Mark(NamedTuple):
    """An answer that a reply marks as one.

    Attributes:
        text: The answer as written, or ``""`` if the mark holds nothing readable.
        at: Where in the reply the mark starts.
        kind: A box or a tag, a label such as "Answer:", or a sentence such as "the answer is".
        language: That of the cue, if there is one.
    """

    text: str
    at: int
    kind: Literal["box", "label", "sentence"]
    language: str | None = None


PLACEHOLDER = re.compile(
    r"[\s.…?]*|<[a-z _]+>|\[[a-z _]{4,}\]|(?:your |final )*answer(?: here)?|\$?LETTER|\(X\)"
)
"""An echo of the instruction, which is no answer."""

_LABEL = re.compile(r"[*_ \t]*+[:\uff1a]")
_AFTER_NOUN = Phrase(
    r"[*_ \t}]*+(?:\([^()\n]{1,40}\)[*_ ]*+)?(?:,? ?<<after_answer>>,?[*_ ]*+){0,2}?"
    r"(?:(?P<label>[:\uff1a=\uff1d】]+|\](?!\()|[-\u2013—→](?= ))"
    r"|(?P<heading>\r?\n|\.?(?<=[ .])(?= ?-?\d+\.?$))"
    r"|<<is>>(?:[*_ \t]*+[:\uff1a])?)"
)
_HEADING = Phrase(r"(?:^|\n)[^\w\n]*(?:(?:the )?(?:<<final>>|correct) ?)?$")
_NOT_ITS_OWN = Phrase(r"(?:<<supposing>>(?: [\w']+){0,3}|<<other_answer>>|</)[ *_]*$")
_POINTS_BACK = re.compile(r"\b(?:this|that|an?|which|to)(?: possible)? $")
_DENIAL = Phrase(r"<<denial>>[*_ ]*")
_DENYING_VERB = re.compile(r"n.t\b|\bn(?:o|on|ão) |\bn['\u2019]|不", re.IGNORECASE)
_VERDICT = Phrase(
    r"(?:(?:indeed|also|still|not) )?<<verdict>>(?:$|[,.!。]| (?:and|as|given)\b| ?<<because>>)"
)
_REMARK = Phrase(r"(?:(?:indeed|also|still) )?<<remark>>")
_OPENING = Phrase(r"\W*<<opening>>")
_SUM = re.compile(r"\d ?[-+*/x\u00d7] ?\$?\d.*=|^(?:[A-Za-z']+ ){2,}\$?\d")

_PLAIN_VALUE = re.compile(r"[*_ ]*+(-?\d{1,50}|[A-J]|\([A-J]\))[*_]*+\.?[ \r]*+(?:\n(?![-\d])|$)")
_OPTION_GIVEN = re.compile(r"[Aa]nswer(?: is:?|:)[* ]++(\([A-J]\))[*:]*+(?:\.|[ $]*+$|\n)")
_SECOND_THOUGHTS = Phrase("<<second_thoughts>>")
_LEAD_IN = re.compile(r"(?:[*_]++(?=\s)|\n> (?=[^\s\])}>])|\s)*+")
_DISPLAY = re.compile(r"\\\[.*?\\\]|\$\$.*?\$\$|```.*?```", re.DOTALL)
_END_TAG = re.compile(r"</(?![biu]>|strong>|em>|su[bp]>)\w+>|<eo[a-z]>|\[/[A-Z]+\]|<\|")
_GOES_ON = Phrase(r"(?:[,;+=]| <<and>>| <<or>>)$")


def from_the_end(text: str, word: str) -> Iterator[int]:
    """Yield the last places where ``word`` starts, of which only a bounded number matter."""
    at = len(text)
    for _ in range(_MAX_HITS):
        if (at := text.rfind(word, 0, at)) < 0:
            return
        yield at


def lower(text: str) -> str:
    """Return text in lower case, with every character in its place."""
    return text.replace("İ", "i").lower()


def last_cue(reply: str) -> Mark | None:
    """Return what the last cue gives. A later denial cancels it, and a later remark does not."""
    folded = lower(reply)
    found = verdict = None
    denied = set()
    for at, noun in _nouns(folded):
        end = at + len(noun)
        if not (
            cue := _LABEL.match(reply, end) or _AFTER_NOUN.pattern.match(reply, end, end + 200)
        ):
            continue
        before = folded[max(at - 80, 0) : at]
        form = "label" if cue.re is _LABEL else cue.lastgroup
        if form == "heading" and not _HEADING.pattern.search(before):
            continue
        found = Mark("", at, "label" if form else "sentence", words("answer")[noun])
        if _belongs_to_another(before, is_claim=not form and noun.startswith("ans")):
            continue
        text = _answer_at(reply, cue.end(), before + cue[0])
        if text is None or (form and _opens_working(reply, at, text)):
            return verdict or found
        bare = text.strip("*_$.。 ")
        if PLACEHOLDER.fullmatch(bare):
            continue
        if not form and not _PLAIN_VALUE.fullmatch(bare) and _VERDICT.pattern.match(bare):
            negation = "not " if _DENYING_VERB.search(cue[0]) else ""
            verdict = verdict or found._replace(text=negation + text)
        elif not form and (denial := _denied(cue[0], bare)):
            denied.add(denial)
        elif bare in denied:
            return found
        elif form or not _REMARK.pattern.match(bare):
            if verdict and is_verdict(text):
                return verdict
            return found._replace(text=text if form else option_before(reply, at, text) or text)
    return verdict or found


def option_before(reply: str, at: int, text: str) -> str | None:
    """Return the option in "The answer is (D). The answer is 12", of which 12 is only the text."""
    if re.match(r"(?:\w+ ){0,3}?[^\w\s]*[A-J]\b", text):
        return None
    given = list(_OPTION_GIVEN.finditer(reply, max(at - 2 * MAX_ANSWER, 0), at))
    return given[-1][1] if given and not has_second_thoughts(reply[given[-1].end() : at]) else None


def has_second_thoughts(text: str) -> bool:
    """Say whether ``text`` may take back what came before it."""
    return bool(_SECOND_THOUGHTS.pattern.search(text))


def is_verdict(text: str) -> bool:
    """Say whether an answer is a word such as "correct", which may only remark on another."""
    return bool(_VERDICT.pattern.match(text.strip("*_$. ")))


@cache
def _nouns_by_stem(only_ascii: bool) -> dict[str, list[str]]:
    """Group the nouns under the shortest noun that they contain, to search for few of them."""
    stems: dict[str, list[str]] = {}
    for noun in sorted(words("answer"), key=len):
        if noun.isascii() or not only_ascii:
            stems.setdefault(next((stem for stem in stems if stem in noun), noun), []).append(noun)
    return stems


def _nouns(folded: str) -> list[tuple[int, str]]:
    """Return where each word for "answer" starts, the last first and the longest of any overlap."""
    hits = {
        at + len(noun): (at, noun)
        for stem, nouns in _nouns_by_stem(folded.isascii()).items()
        if stem in folded
        for noun in nouns
        for at in from_the_end(folded, noun)
        if not (_in_word(folded[at - 1 : at]) and _in_word(noun[0]))
        and not (_in_word(folded[at + len(noun) : at + len(noun) + 1]) and _in_word(noun[-1]))
    }
    return sorted(hits.values(), reverse=True)[:_MAX_HITS]


def _in_word(character: str) -> bool:
    return character.islower()  # false in the scripts that have no spaces, and no case


def _belongs_to_another(before: str, *, is_claim: bool) -> bool:
    line = before[before.rfind("\n") + 1 :]
    if not line.strip("*_# "):
        return False
    return bool(_NOT_ITS_OWN.pattern.search(line) or (is_claim and _POINTS_BACK.search(line)))


def _denied(cue: str, text: str) -> str | None:
    if denial := _DENIAL.pattern.match(text):
        return text[denial.end() :].strip("*_$. ") or text
    return text if _DENYING_VERB.search(cue[-12:]) else None


def _opens_working(reply: str, label: int, text: str) -> bool:
    """Say whether an "Answer:" label heads a worked solution, whose first step is no answer."""
    at = reply.find(text, label)
    if at < 0:  # the items of a list, which are steps if they are numbered sentences
        return text.endswith(".") and bool(re.search(r"\n\s*2[.)] ", reply[label:][:MAX_ANSWER]))
    rest = reply[at + len(text) : at + len(text) + MAX_ANSWER]
    if not rest or len(text) < len("Step 1"):
        return False
    if _OPENING.pattern.match(text):
        return True
    return label < len("### **Final ") and bool(_SUM.search(text) and re.search(r"\d", rest))


def _answer_at(reply: str, start: int, before: str) -> str | None:
    """Return the sentence, list or displayed formula at ``start``; ``None`` if it is too long."""
    if value := _PLAIN_VALUE.match(reply, start):
        return value[1]
    rest = reply[start : start + 2 * MAX_ANSWER]
    if (items := listed(rest)) is not None:
        text = items
    elif display := _DISPLAY.match(rest := _LEAD_IN.sub("", rest, count=1)):
        text = display[0]
    else:
        line, *below = _END_TAG.split(rest, maxsplit=1)[0].split("\n")
        while below and below[0].strip() and _GOES_ON.pattern.search(line.rstrip()[-12:]):
            line = f"{line.rstrip()} {below.pop(0)}"
        text = first_sentence(inside_wrappers(before, line)).strip()
        if below and (not text.strip("\\]$*") or text.rstrip("*").endswith((":", "\uff1a"))):
            return _announced(text, "\n".join(below))
    return text if len(text) <= MAX_ANSWER else None


def _announced(introduction: str, below: str) -> str | None:
    """Return the answer under a line such as "the following:", or an option that has a colon."""
    if re.match(r"\W*[A-J]\b[.):]", introduction):
        return introduction
    return _answer_at(f"\n{below.lstrip()[: MAX_ANSWER + 1]}".partition(":\n")[0], 0, "")
