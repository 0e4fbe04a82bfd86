"""Read the sentence around an answer: where the answer ends, and whether it is asserted."""

import re
from enum import Enum, auto

from asyncstop.answers._languages import UNSPACED, phrase
from asyncstop.answers._normalise.markup import MAX_ANSWER

_STOP = re.compile(r"(?<!\.)(?<!\\right)(?:\.|(?<=[^\W\d]{2})!)[*_\"”]*(?=\s+\S)|[。\uff01]")
_LAST_WORD = re.compile(r"(?:\d )?[^\s(*]{0,30}$")  # with its number, as the K of 5 K is no initial
_ABBREVIATION = phrase(r"<<abbreviation>>|[^\W\d](?:\.[^\W\d])*")
_NEW_SENTENCE = phrase(r"\W*<<sentence_start>>(?:\W*$|[,:']| (?-i:(?![A-Z][a-z])))")
_MONTH_OR_NAME = re.compile(r"[^\W\d]+(?: \d{4}| [A-Z]|,)")

_PAIRS = {
    "(": ")",
    "[": "]",
    "{": "}",
    "「": "」",
    "『": "』",
    "“": "”",
    "«": "»",
    "\uff08": "\uff09",
}
_PAIRS |= {"„": "“", "\u2018": "\u2019"}
_QUOTE = re.compile(r"""(?<![\w\\])["'`$](?=[^\s\d])""")
_THIS_SENTENCE = re.compile(r"(?s:.*)(?:\n|[.!?] |。)")

_PLAIN_VALUE = re.compile(r"[*_ ]*+(-?\d{1,50}|[A-J]|\([A-J]\))[*_]*+\.?[ \r]*+(?:\n(?![-\d])|$)")
_LEAD_IN = re.compile(r"(?:[*_]++(?=\s)|\n> (?=[^\s\])}>])|\s)*+")
_DISPLAY = re.compile(r"\\\[.*?\\\]|\$\$.*?\$\$|```.*?```", re.DOTALL)
_END_TAG = re.compile(r"</(?![biu]>|strong>|em>|su[bp]>)\w+>|<eo[a-z]>|\[/[A-Z]+\]|<\|")
_GOES_ON = phrase(r"(?:[,;+=]| <<and>>| <<or>>)$")
_BULLETED = re.compile(r"[*_ \r]*+\n\s*+((?: *+(?:[-*•]|\d\d?[.)]) .*+\n?)+)")
_OPTIONS = re.compile(r"[*_ \r]*+\n\s*+((?:[*(]*+[A-J][.)] .*+\n?){2,})")
_ITEM = re.compile(
    r"""(?: (?P<bullet>[-*•]|\d\d?[.)])\ (?=\S)
          | (?P<part>\(?(?:[a-h]|i{1,3}|iv)\)\ )
          | (?P<equation>\$?\w{1,3}\ ?=(?!.*[a-z]{3}\ [a-z]{2})[^=]+$)
          | (?P<labelled>[^\W\d]{2,20}:\ \$?-?\d)
          | (?P<figure>-?[\d.]*\d$) )""",
    re.VERBOSE,
)


def answer_at(reply: str, start: int, before: str) -> str | None:
    """Return the sentence, list or displayed formula at ``start``; ``None`` if it is too long.

    Args:
        before: The text that leads up to it, in which a bracket or a quote may have opened.
    """
    if value := _PLAIN_VALUE.match(reply, start):
        return value[1]
    rest = reply[start : start + 2 * MAX_ANSWER]
    if (items := _listed(rest)) is not None:
        text = items
    elif display := _DISPLAY.match(rest := _LEAD_IN.sub("", rest, count=1)):
        text = display[0]
    else:
        line, *below = _END_TAG.split(rest, maxsplit=1)[0].split("\n")
        while below and below[0].strip() and _GOES_ON.search(line.rstrip()[-12:]):
            line = f"{line.rstrip()} {below.pop(0)}"
        text = first_sentence(_inside_wrappers(before, line)).strip()
        if below and (not text.strip("\\]$*") or text.rstrip("*").endswith((":", "\uff1a"))):
            return _announced(text, "\n".join(below))
    return text if len(text) <= MAX_ANSWER else None


def _announced(introduction: str, below: str) -> str | None:
    """Return the answer below a line such as "the following:", unless that line is an option."""
    if re.match(r"\W*[A-J]\b[.):]", introduction):
        return introduction
    return answer_at(f"\n{below.lstrip()[: MAX_ANSWER + 1]}".partition(":\n")[0], 0, "")


def _listed(text: str) -> str | None:
    """Return the list that ``text`` starts with as one line, or ``None`` if there is none."""
    if items := _BULLETED.match(text):  # the dashes are not minus signs
        return ", ".join(line.strip().partition(" ")[2] for line in items[1].strip().split("\n"))
    if options := _OPTIONS.match(text):  # several choices, or the question's options again
        lines = options[1].strip().split("\n")
        return ", ".join(lines) if len(lines) < 4 else ""
    matches = (_ITEM.match(line.strip()) for line in text.lstrip("*_ \r\n").split("\n"))
    if not (first := next(matches)):
        return None
    alike = [first]
    while (item := next(matches, None)) and item.lastgroup == first.lastgroup:
        alike.append(item)
    lines = [item.string[item.end() if item["bullet"] else 0 :].rstrip(",;") for item in alike]
    return ", ".join(lines) if len(set(lines)) > 1 else None


def last_line(reply: str) -> str:
    """Return the last line, or ``""`` if it is too long to be an answer."""
    line = reply[reply.rfind("\n") + 1 :]
    return line.strip() if len(line) <= MAX_ANSWER else ""


def first_sentence(line: str) -> str:
    """Return a line up to the first punctuation mark that certainly ends a sentence.

    The marks in ``Prof. Smith``, ``3. Oktober`` and ``Yahoo! Mail`` do not. An ambiguous mark does
    not end it either, since cutting there could make two different answers equal.
    """
    for stop in _STOP.finditer(line):
        before = _LAST_WORD.search(line, max(stop.start() - 30, 0), stop.start())
        after = line[stop.end() : stop.end() + 100].lstrip()
        if not stop[0][0].isascii() or _ends_sentence(before[0] if before else "", after):
            return line[: stop.end()]
    return line


def _ends_sentence(word: str, after: str) -> bool:
    if not word[-1:].isalnum():  # a bracket, or the end of a formula or of emphasis
        return True
    if _ABBREVIATION.fullmatch(word):
        return False
    if _NEW_SENTENCE.match(after):
        return True
    following = after.split()
    if len(following) < 4 or sum(each.islower() for each in following[:6]) < 2:
        return len(following) > 2 and word[-1].isdigit() and "=" in after
    if word[-1].isdigit():
        return not (len(word) <= 2 and _MONTH_OR_NAME.match(after))
    return len(word) > 4 or (after[0].isupper() and word.lower() in {word, "yes", "no", "true"})


def _inside_wrappers(before: str, line: str) -> str:
    r"""Return ``line`` up to where a bracket or quote that opened in ``before`` closes.

    So ``(Answer: 12)`` gives ``12``. A bracket that closes at once, as in ``\textbf{Answer:} 12``,
    enclosed only the cue, and is skipped.
    """
    if sentence := _THIS_SENTENCE.match(before):
        before = before[sentence.end() :]
    unclosed = [
        (before.rfind(opener), opener, closer)
        for opener, closer in _PAIRS.items()
        if opener in before and before.count(opener) > before.count(closer)
    ]
    unclosed += [
        (quote.start(), "", quote[0])
        for quote in _QUOTE.finditer(before)
        if quote[0] not in before[quote.end() :]
    ]
    for _, opener, closer in sorted(unclosed, reverse=True):
        if (end := _unmatched(line, opener, closer)) is not None:
            inside = line[:end].removesuffix("\\")
            line = inside if inside.strip(" *_") else line[end + 1 :]
    return line


def _unmatched(line: str, opener: str, closer: str) -> int | None:
    depth = 0
    for at, character in enumerate(line):
        if character == opener:
            depth += 1
        elif character == closer:
            apostrophe = closer in "'\u2019" and line[at + 1 : at + 2].isalpha()
            if not (depth or apostrophe or line[at - 1 : at + 1] == r"\$"):
                return at
            depth = max(depth - 1, 0)
    return None


class Stance(Enum):
    """What a sentence does with an answer that it mentions."""

    ASSERTS = auto()
    DENIES = auto()
    UNCLEAR = auto()


SENTENCE_END = re.compile(r"[.!?;]\s|[\n。]")
DOUBT = phrase(r"<<negation>>|n['\u2019]t\b|<<hedge>>|<<or>>")

_GAP = r"""[\s*_"'`“”「」()\[\]]*+"""
_NEUTRAL = r"(?:<<connecting>>|<<filler>>|<<option>>)"
_UP_TO_IT = rf"(?>{_GAP}(?:<<asserting>>|<<is>>|{_NEUTRAL})){{0,8}}{_GAP}"
_DENIED = phrase(rf"(?:<<negation>>|n['\u2019]t|\bthan){_UP_TO_IT}$")
_INTRODUCED = phrase(
    rf"(?:(?<!\bto )(?:<<asserting>>|<<is>>)|[:\uff1a=→]){_UP_TO_IT}"
    rf"(?:(?:(?<=\ba )|(?<=\ban ))\w+{_GAP})?$"  # an adjective, as in "an urgent billing issue"
)
_OPENS_CLAUSE = phrase(
    r"(?:^\W*|(?:^|>)\s*<\w+>|[,\uff0c—]| - |<<therefore>>)"  # A tag, as in <label>billing</label>.
    rf"(?>{_GAP}{_NEUTRAL}){{0,4}}{_GAP}$"
)
_APPROVED = phrase(
    rf"(?>{_GAP}{_NEUTRAL}){{0,3}}"
    rf"(?:[^\w\n]*(?:</\w+>\s*)?(?:[.,;!。\n]|$|(?<=>)<)|{_GAP}<<approving>>)"
)
_DOUBT_AFTER = phrase(
    r"[*_\"'`”)]*+(?:[?:/]|,? ?<<or>>| (?:<<is>>|does|would) ?(?:<<negation>>|n't|wrong|incorrect))"
    rf"|[*_\"'`”)]*+ (?:isn|doesn)['\u2019]t|[^.!\n]*\?|[{UNSPACED}]{{0,8}}?<<negation>>"
)


def stance(mention: re.Match[str]) -> Stance:
    """Say whether the sentence around a match gives it as the answer.

    There are too many ways to reject an answer to list them: "unrelated to", "apart from", "wrong
    to call it". So a mention is asserted only if known words introduce it, as in "is clearly a
    billing issue", or if it opens a clause that approves of it. Any other wording is unclear.
    """
    text, (start, end) = mention.string, mention.span()
    before = SENTENCE_END.split(text[max(start - 200, 0) : start])[-1]
    lead, after = before[-100:], text[end : end + 200]
    if _DENIED.search(lead):
        return Stance.DENIES
    if DOUBT.search(before) or _DOUBT_AFTER.match(after):
        return Stance.UNCLEAR
    asserts = _INTRODUCED.search(lead) or (_OPENS_CLAUSE.search(lead) and _APPROVED.match(after))
    return Stance.ASSERTS if asserts else Stance.UNCLEAR
