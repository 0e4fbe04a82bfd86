r"""Find the part of a reply that states its answer: a box, a tag, a cue or a ``####`` line.

Only substring searches and patterns that cannot backtrack see the whole reply. The rest runs on
slices of bounded length around a bounded number of hits, so the time is linear in any reply.
"""

import re
from itertools import islice

from asyncstop.answers._beside import with_unit
from asyncstop.answers._canonical import canonical
from asyncstop.answers._cues import (
    PLACEHOLDER,
    Mark,
    from_the_end,
    has_second_thoughts,
    is_verdict,
    last_cue,
    option_before,
)
from asyncstop.answers._languages import Phrase
from asyncstop.answers._markup import plain
from asyncstop.answers._options import is_letter
from asyncstop.answers._quantities import read_quantity
from asyncstop.answers._sentences import MAX_ANSWER, closing_brace, last_line

_BOX = re.compile(r"\\(?:boxed|fbox|framebox)\s{0,8}(?:(\{)|(?<=\s)(-?\d[^\s$]{0,100}))")
_BETWEEN_BOXES = Phrase(
    r"(?:[\s$]|\\[()\[\] ,;]|\\q?quad|\\text\{|\})*+(?:,? ?(?:<<and>>|(?P<or><<or>>))|,)"
    r"(?:[\s$]|\\[()\[\] ,;]|\\q?quad|\})*+(?:\w(?:_\w)? ?= ?)?[$ ]*+"
    r"|[^\n]{0,20}\n\s*+\**(?:part )?\(?(?-i:[b-h]|ii+)\)[^\n]*"  # the next part of the question
)
_OPENING_TAG = Phrase(
    r"[<\[] ?(?:(?:final[-_ ]?)?<<answer>>|final|(?P<result><<result>>))"
    r"(?: \w+=[^<>]{1,40})? ?[>\]]"
    r"|<\|(?:begin_of_box|box_start)\|>"
)
_CLOSING_TAG = re.compile(r"[<\[] ?/ ?(?![biu]>|strong>|em>|su[bp]>)[^\W\d][\w -]*[>\]]|<\|")
_HASHES = re.compile(r"(?<!\S)#### *+(-?[$€£]?\.?\d\S*+(?: [a-z]++)?|[A-J])[ \r]*+(?:\n|$)")
_LAST_LINE = Phrase(
    r"(?-i:A): *(-?\$?\.?\d.*)"
    r"|\W*(?:[^\W\d]+,? ){0,2}<<result>>[*_ ]*"
    r"(?:[:\uff1a][*_]*|<<is>>(?= ?[*$]*-?\d)) *(\S{1,30}(?: \S{1,30}){0,2})"
)
_NEW_QUESTION = Phrase(r"[#*\[【 ]{0,6}<<question>> ?\d{0,3}[*]{0,2} ?[:\uff1a\]】]")
_HEADED_LINE = re.compile(r"\n(?=[^\n:\uff1a\]】]{1,24}+[:\uff1a\]】])")
_CHOICE_AT_END = re.compile(r" [*(]*[A-J][).*]*$")
_CHOSEN = Phrase(r"(?<!if )<<choosing>> (?:<<option>> )?[*(]*((?-i:[A-J]))[).*]*$")
_NAMED_LAST = re.compile(
    r"(?:^|(?:[Ss]o|[Tt]hus|[Hh]ence|[Tt]herefore),? )(?:[Oo]ption )?"
    r"[*$]*+(\(?[A-J]\)?|-?\d[\d.,/]*+)[*$]*+"
    r" is (?:the|my|our) (?:(?:correct|right|best|final) )?(?:answer|option|choice)\.?$"
)
_AS_AN_OPTION = Phrase(
    r"\W{0,12}(?:(?:\w{1,6} )?(?:is|matches|correspond\w{1,3} (?:to|with)) )?"
    r"<<option>> [*(]*((?-i:[A-J]))[).*。]*"
)
_CONCLUDES = Phrase(r"(?:\b(?:so|hence|thus|therefore),? the|<<final>>) $")
_ANOTHER_QUESTION = Phrase(r"\s*+(?!<<second_thoughts>>)[^\n?]{20,}+\?")
_FINAL = Phrase(r"<<final>>[ *_]*$")
_ONLY_WORDS = re.compile(r"(?!yes|true|false)[a-z ]{3,}\.?")
_MAX_HEADED_LINES = 200


def find_mark(reply: str) -> Mark | None:
    """Return the answer that a reply, without its reasoning, marks as final."""
    if chosen := _CHOICE_AT_END.search(reply[-6:]) and _CHOSEN.pattern.search(reply[-60:]):
        return Mark(chosen[1], len(reply) - len(chosen[0]), "sentence")
    mark = _last_mark(reply)
    if mark is None or not mark.text:
        if line := _LAST_LINE.pattern.fullmatch(last_line(reply)):
            return Mark(line[1] or line[2], len(reply) - len(line[0]), "label")
        if named := _NAMED_LAST.search(last_line(reply)):
            return Mark(named[1], len(reply) - len(named[0]), "sentence")
        return mark
    return _before_running_on(reply, mark) or mark


def _before_running_on(reply: str, last: Mark) -> Mark | None:
    """Return the first answer of a model that went on to ask itself another question."""
    lines = islice(_HEADED_LINE.finditer(reply, 0, last.at), _MAX_HEADED_LINES)
    questions = (line for line in lines if _NEW_QUESTION.pattern.match(reply, line.end()))
    for question in islice(questions, 2):  # the first may repeat the question that was asked
        if (first := _last_mark(reply[: question.start()])) and first.text:
            led_up_to_it = _is_final(reply, last) and not _is_final(reply, first)
            return None if led_up_to_it else first
    return None


def _is_final(reply: str, mark: Mark) -> bool:
    return bool(_FINAL.pattern.search(reply[max(mark.at - 20, 0) : mark.at]))


def _last_mark(reply: str) -> Mark | None:
    boxes = [box for find in (_last_box, _last_tag, _last_hashes) if (box := find(reply))]
    if not boxes:
        return _without_afterthought(reply, last_cue(reply))
    last, end = max(boxes, key=lambda found: found[1])
    later = last_cue(reply[end:])
    if later and later.text and _overrules(later, last.text):
        return later._replace(at=end + later.at)
    if not last.text or reply[end : end + 1] != "}":
        return last
    before, after = reply[: last.at], reply[end + 1 :]
    if option := _AS_AN_OPTION.pattern.fullmatch(after):
        return last._replace(text=option[1])
    chosen = option_before(reply, last.at, plain(last.text))
    return last._replace(text=chosen or with_unit(last.text, before, after))


def _without_afterthought(reply: str, last: Mark | None) -> Mark | None:
    """Return the 8 of "Answer: 8. The answer is even", where the last cue only describes it."""
    if not last or last.kind != "sentence" or not _ONLY_WORDS.fullmatch(last.text):
        return last
    if _CONCLUDES.pattern.search(reply[max(last.at - 20, 0) : last.at]):
        return last
    earlier = last_cue(reply[: last.at])
    if not earlier or earlier.kind != "label" or not read_quantity(plain(earlier.text)):
        return last
    changed = has_second_thoughts(reply[earlier.at :]) or _overrules(last, earlier.text)
    return last if changed else earlier


def _overrules(later: Mark, boxed: str) -> bool:
    """Say whether a cue after a box gives another answer, and does not just talk about the box."""
    old, new = canonical(boxed), canonical(later.text)
    if not old or not new:
        return bool(new)
    if is_letter(new):
        return True
    if later.kind == "sentence" and (is_letter(old) or is_verdict(later.text)):
        return is_verdict(boxed) and is_verdict(later.text)
    was, now = read_quantity(old), read_quantity(new)
    if now and not now.before:
        rounded = "." in new and later.kind == "sentence" and (not was or "/" in old)
        return not rounded and not (was and was.value == now.value and not now.after)
    if re.search(rf"(?<![\w.]){re.escape(plain(boxed))}(?!\w)", plain(later.text)):
        return later.kind == "label" and len(new.split()) <= 3
    if later.kind == "label":
        return not (now and was and now.value == was.value)
    return len(new.split()) <= 3 and not (was and re.search("[a-z]{3} ", f"{new} "))


def _last_box(reply: str) -> tuple[Mark, int] | None:
    if "box" not in reply:
        return None
    hits = [at for name in (r"\boxed", r"\fbox", r"\framebox") for at in from_the_end(reply, name)]
    found = None
    for at in sorted(hits, reverse=True):
        if not (box := _BOX.match(reply, at)):
            continue
        end = box.end() - 1 if box[2] else closing_brace(reply, box.end())
        if end is None:
            return found or (Mark("", at, "box"), len(reply))
        text = box[2] or reply[box.end() : end].strip()
        if found:  # several boxes in a row are the parts of one answer
            last, after = found
            gap = reply[end + 1 : last.at][:100]
            if not (joint := _BETWEEN_BOXES.pattern.fullmatch(gap)) or text == last.text:
                break
            text += f"{' or' if joint['or'] else ','} {last.text}"
            found = Mark(text if len(text) <= MAX_ANSWER else "", at, "box"), after
        elif not PLACEHOLDER.fullmatch(text):
            cue = last_cue(text) if len(text) > len("Ans: ") else None
            found = Mark(cue.text if cue and cue.text else text, at, "box"), end
    return found


def _last_tag(reply: str) -> tuple[Mark, int] | None:
    hits = [*from_the_end(reply, "<"), *(from_the_end(reply, "[") if "[/" in reply else ())]
    for at in sorted(hits, reverse=True):
        if not (opener := _OPENING_TAG.pattern.match(reply, at, at + 100)):
            continue
        start = opener.end()
        if closer := _CLOSING_TAG.search(reply, start, start + 20 * MAX_ANSWER):
            end = closer.start()
        elif len(reply) < start + 100 and "\n" not in reply[start:].strip():
            end = len(reply)  # a stop sequence may have taken the closing tag
        else:
            continue
        text = reply[start:end].strip()
        if opener["result"] and (len(text) > 60 or len(reply) > end + len(opener[0]) + 1):
            continue
        if not PLACEHOLDER.fullmatch(text):
            inner = _last_box(text)
            if (mark := inner[0] if inner else last_cue(text)) and mark.text:
                return mark._replace(at=at, kind="box"), end
            return Mark(text if len(text) <= MAX_ANSWER else "", at, "box"), end
    return None


def _last_hashes(reply: str) -> tuple[Mark, int] | None:
    found = None
    for at in from_the_end(reply, "####"):
        if not (line := _HASHES.match(reply, at, at + MAX_ANSWER)):
            continue
        below = reply[line.end() : line.end() + MAX_ANSWER]
        if below.strip() and (line[1].endswith(".") or line[1].isalpha()):  # a heading
            continue
        if found and not _ANOTHER_QUESTION.pattern.match(below):
            break
        found = Mark(line[1], at, "box"), found[1] if found else line.end()
    return found
