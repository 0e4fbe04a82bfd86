r"""Find the marks in a reply, and choose the one that gives its answer.

A mark is a cue such as "Answer:" (see `cues.py`), a ``\boxed{}``, a tag, ``####`` or ``[[ ]]``. The
last mark of the highest `Rank` wins. Marks in code and quotations are not the reply's own.

Only substring searches and patterns that cannot backtrack see the whole reply. The rest runs on
short slices around a limited number of hits, so the time is linear in the reply's length.
"""

import re
from collections.abc import Iterator
from itertools import islice

from asyncstop.answers._languages import phrase, words
from asyncstop.answers._normalise.canonical import WORD, canonical
from asyncstop.answers._normalise.markup import MAX_ANSWER, closing_brace, plain
from asyncstop.answers._normalise.options import is_letter
from asyncstop.answers._normalise.quantities import is_unit, qualifiers, read_quantity
from asyncstop.answers._reading.cues import (
    CANDIDATE,
    CONCLUDES,
    PLACEHOLDER,
    Mark,
    Rank,
    cues,
    from_the_end,
    is_assessment,
)
from asyncstop.answers._reading.reasoning import Quotations
from asyncstop.answers._reading.sentences import Stance, first_sentence, last_line, stance

_USUAL_ENDING = re.compile(r"Answer: (-?\d{1,50}|[A-J])\.?")
_LAST_LINES = {
    phrase(
        rf"(?-i:({CANDIDATE}[ABab12]\)?))\**(?:'s \w+)? is (?:\w+ ){{0,2}}better"
        rf"(?: than {CANDIDATE}\S+)?[.*]*$"
    ): Rank.VERDICT,
    phrase(r"^\W*\[RESULT\]:? ?(\S{1,20})$|(?<=[.\s])\[RESULT\]:? ?(\S{1,20})$"): Rank.VERDICT,
    phrase(r"(?<!if )<<choosing>> (?:<<option>> )?[*(]*((?-i:[A-J]))[).*]*$"): Rank.PROSE,
    phrase(
        r"^(?-i:A): *(-?\$?\.?\d.*)|^\W*(?:[^\W\d]+,? ){0,2}<<result>>[*_ ]*"
        r"(?:[:\uff1a][*_]*|<<is>>(?= ?[*$]*-?\d)) *(\S{1,30}(?: \S{1,30}){0,2})$"
    ): Rank.WEAK,
    phrase(
        r"(?:^|<<therefore>>,? )(?:option )?[*$]*+((?-i:\(?[A-J]\)?)|-?\d[\d.,/]*+)[*$]*+"
        r" is (?:the|my|our) (?:<<own_answer>> )?(?:answer|option|choice)\.?$"
    ): Rank.WEAK,
}
_COMPARES = re.compile(rf"{CANDIDATE}[Aa1]\b(?s:.{{0,3000}}?){CANDIDATE}[Bb2]\b")
_ATTRIBUTED = phrase(r"<<supposing>>\W*$|<<other_answer>> <<answer>>\W*(?:is\W*)?$")
_PROGRAM = re.compile(r"```(?!text|plain|markdown|md|latex|math|xml)\w+\s")
_ENDS_REPLY = re.compile(r"[^\n]{0,10}")
_NEW_QUESTION = phrase(r"[#*\[【 ]{0,6}<<question>> ?\d{0,3}[*]{0,2} ?[:\uff1a\]】]")
_HEADED_LINE = re.compile(r"\n(?=[^\n:\uff1a\]】]{1,24}+[:\uff1a\]】])")
_MAX_HEADED_LINES = 200
_FINAL = phrase(r"<<final>>[ *_]*$")
_SECOND_THOUGHTS = phrase("<<second_thoughts>>")
_CONDITIONAL = phrase(r"(?:<<supposing>>|\b(?:think|say|guess|believe|conclude))[^.\n]*$")
_OPTION_GIVEN = re.compile(r"[Aa]nswer(?: is:?|:)[* ]++(\([A-J]\))[*:]*+(?:\.|[ $]*+$|\n)")
_HAS_OPTION = re.compile(r"(?:\w+ ){0,3}?[^\w\s]*[A-J]\b")
_REVERSAL = phrase(r"<<second_thoughts>>|\b(?:but|however|instead)\b")


def find_mark(reply: str) -> Mark | None:
    """Return the answer that a reply, without its reasoning, marks as final."""
    last = _best(reply)
    if not last or not last.text or last.rank >= Rank.VERDICT:
        return last
    lines = islice(_HEADED_LINE.finditer(reply, 0, last.at), _MAX_HEADED_LINES)
    questions = (line for line in lines if _NEW_QUESTION.match(reply, line.end()))
    # A model may run on into a question of its own. The first may repeat the one that was asked.
    for question in islice(questions, 2):
        if (first := _best(reply[: question.start()])) and first.text:
            is_final = (_FINAL.search(_before(reply, mark)) for mark in (first, last))
            return last if [*map(bool, is_final)] == [False, True] else first
    return last


def _best(reply: str) -> Mark | None:
    # Most replies end as instructed. Only a verdict outranks that, so other marks need no search.
    if usual := _USUAL_ENDING.fullmatch(reply, reply.rfind("\n") + 1):
        working = reply[: usual.start()].lower()
        if not any(sign in working for sign in ("[[", *words("judgement"))):
            return Mark(usual[1], usual.start(), Rank.EXPLICIT, "en")
    marks = sorted(_own_marks(reply), key=lambda mark: mark.at)
    if not marks:
        return None
    best = max(reversed(marks), key=lambda mark: mark.rank)
    if best.rank >= Rank.VERDICT or not best.text:
        return best
    if best.rank is not Rank.EXPLICIT:
        # A judge may solve the problem itself first, and that answer is not its verdict.
        is_judge = _COMPARES.search(reply, best.at, best.at + 5 * MAX_ANSWER)
        return best._replace(text="") if is_judge else _as_option(reply, best)
    boxed = [mark for mark in marks if mark.rank is Rank.EXPLICIT and not mark.language]
    is_sentence = best.language and best.text.count(" ") > 2
    if boxed and is_sentence and _restates(best.text, boxed[-1].text):
        best = boxed[-1]
    later = [mark for mark in marks if mark.at > best.at and mark.text and mark.rank >= Rank.WEAK]
    if later and _corrects(reply, later[-1], best):
        return later[-1]
    return _as_option(reply, best) if is_sentence or not best.language else best


def _own_marks(reply: str) -> Iterator[Mark]:
    """Yield the marks outside quotations, and those in a quotation that ends the reply."""
    quotations = Quotations(reply)
    for find in (cues, _boxes, _tags, _hashes, _brackets, _on_last_line):
        for mark in find(reply):
            if not (span := quotations.around(mark.at)):
                yield mark
                continue
            start, end = span
            is_program = _PROGRAM.match(reply, start)
            attributed = _ATTRIBUTED.search(reply[max(start - 60, 0) : start])
            if is_program or attributed:
                continue
            if _ENDS_REPLY.fullmatch(reply, end):
                is_verdict = mark.rank >= Rank.VERDICT
                yield mark if is_verdict else mark._replace(rank=min(mark.rank, Rank.QUOTED))
            elif mark.rank >= Rank.VERDICT:  # Prompts show the form of a verdict in quotes.
                yield mark._replace(rank=Rank.EXPLICIT)


def _on_last_line(reply: str) -> Iterator[Mark]:
    ending = last_line(reply[-MAX_ANSWER:])[-160:]
    for pattern, rank in _LAST_LINES.items():
        if found := pattern.search(ending):
            yield Mark(found[found.lastindex or 0], len(reply) - len(found[0]), rank, "en")


def _corrects(reply: str, later: Mark, explicit: Mark) -> bool:
    """Say whether "the answer is" after an explicit mark overrides that mark.

    It does if it names the option for a calculated value, follows "Wait" or the like, or concludes
    the working. Anything else is a comment on the marked answer.
    """
    before = _before(reply, later)
    old, new = canonical(explicit.text) or "", canonical(later.text) or ""
    is_option = is_letter(new) and not is_letter(old)
    repeats = not is_option and _restates(later.text, explicit.text)
    if repeats or _CONDITIONAL.search(before):
        return False
    if _SECOND_THOUGHTS.search(reply[explicit.at : later.at][-2 * MAX_ANSWER :]):
        return later.rank > Rank.WEAK or not is_assessment(later.text)
    if later.rank is Rank.WEAK or (is_letter(old) and not is_letter(new)):
        return False
    is_value = is_letter(new) or not WORD.search(new) or read_quantity(new) is not None
    is_words = bool(WORD.search(old)) and not read_quantity(old)
    if not explicit.language:  # A box may hold a step of the working.
        ends_reply = reply.rstrip(".*").endswith(later.text.rstrip(".*"))
        is_last_word = ends_reply and before.endswith(("\nThe ", ". The "))
        concludes = is_option or is_last_word or CONCLUDES.search(before)
    else:  # So may a sentence after an "Answer:" that opens the reply.
        is_first_step = is_words and is_value and old.count(" ") > 1 and explicit.at < len("### **")
        concludes = (is_option and not is_words) or is_first_step or CONCLUDES.search(before)
    return bool(concludes) and (is_value or is_words)


def _restates(later: str, earlier: str) -> bool:
    """Say whether ``later`` repeats an answer in more words, or rounds it."""
    if re.search(rf"(?<![\w.-]){re.escape(plain(earlier))}(?!\w|[.,]\d)", plain(later)):
        return bool(earlier)
    old, new = canonical(earlier) or "", canonical(later) or ""
    was, now = read_quantity(old), read_quantity(new)
    rounds = "." in new and ("/" in old or not was)
    return bool(now and (rounds or (was and was.value == now.value)))


def _as_option(reply: str, mark: Mark) -> Mark:
    """Return the D of "The answer is (D). The answer is 12", where 12 is only the option's text."""
    given = list(_OPTION_GIVEN.finditer(reply, max(mark.at - 2 * MAX_ANSWER, 0), mark.at))
    if not given or _HAS_OPTION.match(plain(mark.text)):
        return mark
    changed = _REVERSAL.search(reply[given[-1].end() : mark.at])
    return mark if changed else mark._replace(text=given[-1][1])


def _before(reply: str, mark: Mark) -> str:
    return reply[max(mark.at - 100, 0) : mark.at]


_BOX = re.compile(r"\\(?:boxed|fbox|framebox)\s{0,8}(?:(\{)|(?<=\s)(-?\d[^\s$]{0,100}))")
_BETWEEN_BOXES = phrase(
    r"(?:[\s$]|\\[()\[\] ,;]|\\q?quad|\\text\{|\})*+(?:,? ?(?:<<and>>|(?P<or><<or>>))|,)"
    r"(?:[\s$]|\\[()\[\] ,;]|\\q?quad|\})*+(?:\w(?:_\w)? ?= ?)?[$ ]*+"
    r"|[^\n]{0,20}\n\s*+\**(?:part )?\(?(?-i:[b-h]|ii+)\)[^\n]*"  # the next part of the question
)
_MARKUP = re.compile(r"(?<!\\)\$|\\[(\[,;! ]|\*\*|</?\w+>")
_SYMBOLS_BEFORE = re.compile(
    r"(?:(?<=[\w)}] )(?:[<>]=?|!=)|(?<=[\w)}])(?:[<>]=?|!=)|[≤≥≠±]|\\(?:[lgn]eq?|[lg]t|pm))? ?"
    r"(?:(?<![\w)}])(?<![\w)}] )[-\u2212] ?|(?<= )[-\u2212](?! ))?(?:\\\$|[€£¥₹])? ?$"
)
_WORDS_BEFORE = phrase(r"(?:(?P<denial><<denial>>|n't)(?: be| equal to)?|<<bound>>) $")
_WORDS_AFTER = re.compile(r"(?!in \w|(?:and|if)\b)[^,;:()]+")  # "in total" has no inches
_OPTION_AFTER = phrase(
    r"\W{0,12}(?:(?:\w{1,6} )?(?:is|matches|correspond\w{1,3} (?:to|with)) )?"
    r"<<option>> [*(]*((?-i:[A-J]))[).*。]*"
)
_BOXED_NUMBER = re.compile(r"[-\d.,/ {}]+|\\d?frac\{\d+\}\{\d+\}")
_LONGEST_UNIT = 4  # words

_OPENING_TAG = phrase(
    r"[<\[] ?(?:(?:final[-_ ]?)?<<answer>>|final|(?P<result><<result>>))"
    r"(?: \w+=[^<>]{1,40})? ?[>\]]"
    r"|<\|(?:begin_of_box|box_start)\|>"
)
_CLOSING_TAG = re.compile(r"[<\[] ?/ ?(?![biu]>|strong>|em>|su[bp]>)[^\W\d][\w -]*[>\]]|<\|")
_HASHES = re.compile(r"(?<!\S)#### *+(-?[$€£]?\.?\d\S*+(?: [a-z]++)?|[A-J])[ \r]*+(?:\n|$)")
_ANOTHER_QUESTION = phrase(r"\s*+(?!<<second_thoughts>>)[^\n?]{20,}+\?")
_BRACKETS = re.compile(
    r"""(?<![A-Za-z0-9\])])\[\[[ *]*+
    (?: (?P<verdict>[A-Z](?:\ ?[<>=≫»≈~]{1,3}\ ?[A-Z])?|(?i:tie))[ *]*+\]\]
      | (?P<other>[\w .+-]{1,40}+)\]\](?=[ *"'`.\r]*+(?:\n|$)) )""",
    re.VERBOSE,
)


def _boxes(reply: str) -> Iterator[Mark]:
    """Yield what each box holds. Several boxes in a row are the parts of one answer."""
    if "box" not in reply:
        return
    hits = [at for name in (r"\boxed", r"\fbox", r"\framebox") for at in from_the_end(reply, name)]
    row: tuple[str, int, int] | None = None  # the text, start and end of the latest boxes
    for box in filter(None, (_BOX.match(reply, at) for at in sorted(hits, reverse=True))):
        end = box.end() - 1 if box[2] else closing_brace(reply, box.end())
        text = box[2] or reply[box.end() : end or 0].strip()
        if end is None:
            yield Mark("", box.start(), Rank.EXPLICIT)
        elif not PLACEHOLDER.fullmatch(text):
            joint = row and _BETWEEN_BOXES.fullmatch(reply, end + 1, row[1])
            if row and joint and text != row[0]:
                row = f"{text}{' or' if joint['or'] else ','} {row[0]}", box.start(), row[2]
                continue
            if row:
                yield _in_context(reply, *row)
            row = _innermost(text), box.start(), end + 1
    if row:
        yield _in_context(reply, *row)


def _in_context(reply: str, text: str, start: int, end: int) -> Mark:
    """Return a box's mark, with any sign, bound, negation or unit next to it."""
    if len(text) > MAX_ANSWER:
        return Mark("", start, Rank.EXPLICIT)
    if option := _OPTION_AFTER.fullmatch(reply, end):
        return Mark(option[1], start, Rank.EXPLICIT)
    before = _MARKUP.sub("", reply[max(start - 60, 0) : start].rpartition("\n")[2])
    before = re.sub(r"^\s*- ", "", before)  # a bullet
    symbols = _SYMBOLS_BEFORE.search(before)
    assert symbols  # every part of it is optional
    if sign := symbols[0].strip():
        text = f"{sign}{' ' * sign[-1].isalpha()}{text}"
    if _BOXED_NUMBER.fullmatch(text.removeprefix(sign).strip()):
        text += _unit_after(reply[end : end + 80])
    if not (bound := _WORDS_BEFORE.search(f"{before[: symbols.start()].rstrip()} ")):
        return Mark(text, start, Rank.EXPLICIT)
    if bound["denial"]:
        return Mark(f"not {text}", start, Rank.WEAK)
    return Mark(bound[0] + text, start, Rank.EXPLICIT)


def _unit_after(text: str) -> str:
    """Return the unit or scale that ``text`` starts with, or words such as "or more"."""
    line = first_sentence(text.partition("\n")[0].lstrip("$"))
    said = _WORDS_AFTER.match(plain(line)) if line.strip(". ") else None
    following = said[0].split() if said else []
    for length in range(min(len(following), _LONGEST_UNIT), 0, -1):
        unit = " ".join(following[:length])
        one = read_quantity(f"1 {unit}")
        if one and (is_unit(one.after) if one.after else one.value != 1):
            return f" {unit}" if unit[0].isalpha() and unit.isascii() else unit
    is_short = len(following) == 1 or (len(following) == 2 and following[0] in ("or", "at"))
    return f" {' '.join(following)}" if is_short and qualifiers(" ".join(following)) else ""


def _innermost(text: str) -> str:
    """Strip a cue inside a box or tag, so that "The answer is 5" becomes "5"."""
    return next((cue.text for cue in cues(text) if cue.text), text)


def _tags(reply: str) -> Iterator[Mark]:
    """Yield what each tag such as ``<answer>`` holds."""
    hits = [*from_the_end(reply, "<"), *(from_the_end(reply, "[") if "[/" in reply else ())]
    limit = len(reply)
    for at in sorted(hits, reverse=True):
        if not (opener := _OPENING_TAG.match(reply, at, at + 100)):
            continue
        start, end, limit = opener.end(), limit, at
        if closer := _CLOSING_TAG.search(reply, start, min(end, start + 20 * MAX_ANSWER)):
            end = closer.start()
        elif len(reply) >= start + 100 or "\n" in reply[start:].strip():
            continue  # A short tail is allowed, as a stop sequence may have taken the closing tag.
        text = reply[start:end].strip()
        if opener["result"] and (len(text) > 60 or len(reply) > end + len(opener[0]) + 1):
            continue
        if not PLACEHOLDER.fullmatch(text):
            text = _innermost(text)
            yield Mark(text if len(text) <= MAX_ANSWER else "", at, Rank.EXPLICIT)


def _hashes(reply: str) -> Iterator[Mark]:
    """Yield the ``#### 18`` of GSM8K: the last one before the model asks itself a new question."""
    found = None
    for at in from_the_end(reply, "####"):
        if not (line := _HASHES.match(reply, at, at + MAX_ANSWER)):
            continue
        below = reply[line.end() : line.end() + MAX_ANSWER]
        if below.strip() and (line[1].endswith(".") or line[1].isalpha()):  # a heading
            continue
        if found and not _ANOTHER_QUESTION.match(below):
            break
        found = Mark(line[1], found.at if found else at, Rank.EXPLICIT)
    if found:
        yield found


def _brackets(reply: str) -> Iterator[Mark]:
    """Yield each verdict in double brackets, such as ``[[A]]``, ``[[A>B]]`` or ``[[7]]``.

    One that the reply denies holds no answer. Nor does one that differs from an earlier verdict
    and is not clearly asserted: it may be a correction, or only a mention.
    """
    earlier: set[str] = set()
    matches = (_BRACKETS.match(reply, at) for at in sorted(from_the_end(reply, "[[")))
    for found in filter(None, matches):
        if (said := stance(found)) is Stance.DENIES:
            yield Mark("", found.start(), Rank.EXPLICIT)
        elif found["other"]:
            yield Mark(found["other"], found.start(), Rank.EXPLICIT)
        else:
            verdict = re.sub("[≫»]", ">>", found["verdict"].replace(" ", ""))
            earlier.add(verdict)
            is_clear = said is Stance.ASSERTS or len(earlier) == 1
            yield Mark(verdict if is_clear else "", found.start(), Rank.BRACKETED)
