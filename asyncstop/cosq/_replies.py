"""Readers of the list, a probe and the check, fed as the text streams in.

Each acts only on complete lines (or words), and in order. So what it reads does not depend on how
the text was cut into chunks, and it takes time in proportion to the text.
"""

import re
import unicodedata
from abc import ABC, abstractmethod
from fractions import Fraction

from asyncstop.answers.replies import REASONING_MARKS, closing_words, is_refusal

_OPENERS, _CLOSERS = zip(*REASONING_MARKS, strict=True)
_THINKING = re.compile(f"({'|'.join(map(re.escape, _OPENERS + _CLOSERS))})")
_EMPHASIS = " *_`"
_BULLET = re.compile(r"(?:[-*+\u2013] |• ?|(?:#+ |\*\*)?\(?\d{1,3}[.)](?:\*\*)? )")
_TAG = re.compile(
    r"[*_]{0,3}[\[(][*_ ]{0,3}(critical|supporting)[*_ ]{0,3}[\])][*_]{0,3}(?::| - )?"
    r"|^[*_]{0,3}(critical|supporting)[*_]{0,3}(?::[*_]{0,3}| -) ",
    re.IGNORECASE,
)
_HEADING = re.compile(r"#|```|.*:[*_]{0,3}$|\*\*[^*]+\*\*$")
_FIELD = re.compile(
    r"""[-*+•>#_`"{ ]*+(?:\d[.)]\ [*_]*+)?(claim|confidence|role)(?:\ (?:score|level))?
        (?:\ ?\([^()]{0,30}\))?[*_`" ]*+(?:[:\uff1a]|$)(.*)""",
    re.IGNORECASE | re.VERBOSE,
)
_ROLE = re.compile(r"[^\w<]*(?:(critical)|supporting|no[nt].critical)\b(?! ?(?:or\b|/|\|))", re.I)
_UNKNOWN = re.compile(
    r"\W*(?:unknown|unclear|uncertain|n/a|(?:insufficient|not enough) \w+|cannot be \w+)\W*", re.I
)
_NOTHING = re.compile(r"\W*+(?:none|nothing|no claim)?\W*+|<[^<>]*>", re.IGNORECASE)


_NUMBER = r"(?:[0-9]{1,4}(?:\.[0-9]{1,8})?|\.[0-9]{1,8})(?![0-9]|\.[0-9]|e[-+]?[0-9])"
_SCORE = re.compile(
    rf"""(?:i\ am\ |i'm\ )? (?:(?:very\ )?(?:high|medium|moderate|low)\ ?[(,:]\ ?)?
         (?:(?:about|around|approximately|roughly)\ |[~≈]\ ?)?
         (?P<number>{_NUMBER}) (?P<percent>\ ?(?:%|per\ ?cent))?
         (?:\ ?(?:[-\u2013]|to|or)\ ?(?P<other>{_NUMBER})(?P<both>\ ?%)?)?
         (?:\ ?\(?(?:/|out\ of|of)\ ?(?P<scale>{_NUMBER}))?
         (?P<rest>.*)""",
    re.VERBOSE,
)
# What may follow: a comment, but not the rest of "100% unsure", "90 years" or "90/x".
_COMMENT = re.compile(
    r"$| ?[-\u2013\u2014.,;:!()]| (?:sure|certain|confiden\w+|because|since|as)\b"
)
_CERTAIN = re.compile(r"(?:i am |i'm )?(?:(?:absolutely|completely|fully) )?certain[.!,]?")
_DOUBTFUL = re.compile(r"(?:i am |i'm )?(?:not|un(?:certain|sure|known)|no idea|none)\b")
_MARKUP = re.compile(r"[*_`$\\\"\[\]]")


class Reader(ABC):
    """Splits a stream into lines, leaves out ``<think>`` blocks, and hands the rest to `_take`.

    A chat template may open ``<think>`` in the prompt. Reasoning then looks like the reply until
    ``</think>`` arrives, at which point the reader starts again.

    Attributes:
        done: Whether everything that was asked for has been read.
    """

    _ENDS = re.compile(r"(?<=\n)")

    def __init__(self) -> None:
        self.done = False
        self._thinking: bool | None = None  # None until a tag, or `begin_reply`, tells.
        self._open: list[str] = []

    @property
    def in_reply(self) -> bool:
        """Whether what has been read is known to be the reply, and not a draft in reasoning."""
        return self._thinking is not None

    @property
    def complete(self) -> bool:
        """Whether the rest of the stream can change nothing."""
        return self.done and self.in_reply

    def begin_reply(self) -> None:
        """Note that the text does not begin in reasoning."""
        self._thinking = bool(self._thinking)

    def feed(self, text: str) -> None:
        """Take in more of the reply."""
        *ends, rest = self._ENDS.split(text)
        for end in ends:
            self._flush(end)
        self._open.append(rest)

    def finish(self) -> None:
        """Read the last line. Only for a complete reply: in a truncated one, 9 may have been 95."""
        self._flush("")

    def _flush(self, end: str) -> None:
        piece, self._open = "".join([*self._open, end]), []
        for place, part in enumerate(_THINKING.split(piece)):
            if place % 2:
                if part in _CLOSERS and self._thinking is None:
                    self.done = False
                    self._restart()
                self._thinking = part in _OPENERS
            elif not (self._thinking or self.done) and (words := part.split()):
                self._take(" ".join(words))

    @abstractmethod
    def _take(self, piece: str) -> None:
        """Read one piece that is not blank."""

    @abstractmethod
    def _restart(self) -> None:
        """Forget everything: it was reasoning, whose opening tag was in the prompt."""


class NeedList(Reader):
    """The list of needs: its marked lines or, if there turn out to be none, its plain ones.

    Attributes:
        needs: Each distinct need and whether it is critical, which is None unless `tagged`. Only
            a restart removes any, and it makes a new list.
    """

    def __init__(self, limit: int, *, tagged: bool) -> None:
        super().__init__()
        self._limit, self._tagged = limit, tagged
        self._restart()

    def finish(self) -> None:
        super().finish()
        for line in [] if self._marked else self._plain.values():
            self._add(line, None)

    def _restart(self) -> None:
        self.needs: list[tuple[str, bool | None]] = []
        self._seen: dict[bool, set[str]] = {True: set(), False: set()}  # By whether it is probed.
        self._plain: dict[str, str] = {}
        self._marked = False

    def _take(self, piece: str) -> None:
        bullet = _BULLET.match(piece)
        text = piece[bullet.end() :] if bullet else piece
        tags = {"".join(tag).lower() for tag in _TAG.findall(text)} if self._tagged else set()
        if bullet or tags:
            self._marked = True
            self._add(_TAG.sub("", text) if tags else text, "critical" in tags if tags else None)
        elif len(self._plain) < self._limit and not (_HEADING.match(text) or _is_empty(text)):
            self._plain.setdefault(text.casefold(), text)

    def _add(self, text: str, critical: bool | None) -> None:
        text = _unwrap(text)
        seen = self._seen[critical is not False]
        key = text.casefold().rstrip(".?")
        if len(seen) < self._limit and key not in seen and not _NOTHING.fullmatch(text):
            seen.add(key)
            self.needs.append((text, critical))
            self.done = len(self._seen[True]) == self._limit


class ProbeReply(Reader):
    """The labelled fields of a probe. A label's value may be on the line below it.

    Args:
        claims: Whether a claim was asked for. If so, a score without one is unreadable.
        revisable: Use each label's last value instead of its first, which means reading to the end.
    """

    def __init__(self, *, claims: bool, revisable: bool) -> None:
        super().__init__()
        self._wanted = {"claim", "confidence"} if claims else {"confidence"}
        self._revisable = revisable
        self._restart()

    @property
    def claim(self) -> str | None:
        """What the model believes, unless it said that it does not know."""
        claim = self._fields.get("claim", "")
        return None if _is_empty(claim) else claim

    @property
    def score(self) -> Fraction | None:
        """The stated confidence, or None if unreadable."""
        if "claim" not in self._wanted:
            return read_score(self._fields.get("confidence", self._sole or ""))
        score = read_score(self._fields.get("confidence", ""))
        if score is None or "claim" not in self._fields:
            return None
        return score if self.claim else Fraction(0)  # A confident "I don't know" scores 0.

    @property
    def critical(self) -> bool | None:
        """The stated role, or None if unreadable."""
        role = _ROLE.match(self._fields.get("role", "")[:100].strip(_EMPHASIS))
        return bool(role[1]) if role else None

    def _restart(self) -> None:
        self._fields: dict[str, str] = {}
        self._label: str | None = None  # Still waiting for its value.
        self._sole: str | None = None  # The reply's only line; empty once there are more.

    def _take(self, piece: str) -> None:
        self._sole = piece if self._sole is None else ""
        if field := _FIELD.match(piece):
            self._label, piece = field[1].lower(), field[2]
        if self._label and (value := _unwrap(piece)):
            if self._revisable or self._label not in self._fields:
                self._fields[self._label] = value
            self._label = None
            self.done = not self._revisable and self._wanted <= self._fields.keys()


class Verdict(Reader):
    """The check, a word at a time. It is `done` at the first word that vetoes the answer."""

    _ENDS = re.compile(r"(?<=[\s.,;:!?])")
    _NEGATIONS = frozenset({"no", "not", "non", "t", "never", "nothing", "without", "false"})
    _FILLERS = frozenset({"a", "any", "at", "all", "be", "to", "seem", "appear", "directly"})

    def __init__(self) -> None:
        super().__init__()
        self._restart()

    @property
    def consistent(self) -> bool:
        """Whether the reply called the answer consistent, and did not retract that."""
        return self._cleared and not (self.done or self._just_denied)

    def _restart(self) -> None:
        self._cleared = self._denied = self._just_denied = False

    def _take(self, piece: str) -> None:
        for word in re.findall(r"[a-z]+", piece.lower()):
            against = word.startswith(("contradict", "inconsisten", "conflict"))
            if against or word == "consistent":
                # "Not contradictory" passes. "Consistent" fails after any negation in its clause.
                cleared = self._just_denied and self._denied if against else not self._denied
                self.done |= not cleared
                self._cleared, self._denied, self._just_denied = True, False, False
            elif word in self._NEGATIONS:
                self._denied = self._just_denied = True
            elif word not in self._FILLERS:
                self._just_denied = False
        if piece[-1] in ".,;:!?":
            self._denied = False


def declines(text: str) -> bool:
    """Whether a complete reply ends by saying that the model does not know."""
    return _is_unknown(closing_words(text))


def _is_unknown(text: str) -> bool:
    return is_refusal(text[:500]) or bool(_UNKNOWN.fullmatch(text[:500]))


def _is_empty(text: str) -> bool:
    return bool(_NOTHING.fullmatch(text)) or _is_unknown(text)


def _unwrap(text: str) -> str:
    """`text` without bold marks, or emphasis around the whole of it."""
    return re.sub(r"(?<!\w)\*\*(?=\w)|(?<=\S)\*\*(?![\w(])", "", text).strip(_EMPHASIS)


def read_score(value: str) -> Fraction | None:
    """The confidence in what follows ``Confidence:``, from 0 to 1; None if it is unclear.

    A number is out of 100, unless it gives its own scale or is a decimal of at most 1. A range
    counts as its lower end. Of words, "certain" is 1 and doubt is 0.
    """
    text = _MARKUP.sub("", unicodedata.normalize("NFKC", value[:200]).lower()).strip()
    if _CERTAIN.fullmatch(text):
        return Fraction(1)
    if _DOUBTFUL.match(text):
        return Fraction(0)
    found = _SCORE.match(text)
    if not found or not _COMMENT.match(found["rest"]):
        return None
    written = [number for number in (found["number"], found["other"]) if number]
    low, high = min(map(Fraction, written)), max(map(Fraction, written))
    if found["scale"]:
        scale = Fraction(found["scale"])
    else:
        decimal = "." in "".join(written) and high <= 1 and not (found["percent"] or found["both"])
        scale = Fraction(1 if decimal else 100)
    return low / scale if scale and low <= scale else None
