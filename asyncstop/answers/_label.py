"""The extractors for one of a known set of answers: `Label` and `Choice`."""

import json
import re
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from string import ascii_uppercase
from typing import Any, Literal, TypeVar, get_args, get_origin, overload

from asyncstop.answers._extractor import Parser, Unreadable
from asyncstop.answers._languages import UNSPACED, phrase
from asyncstop.answers._normalise.canonical import canonical, key_of, same, tidy
from asyncstop.answers._normalise.markup import MAX_ANSWER, plain
from asyncstop.answers._normalise.options import read_letter
from asyncstop.answers._reading.cues import Rank
from asyncstop.answers._reading.sentences import (
    DOUBT,
    SENTENCE_END,
    Stance,
    first_sentence,
    last_line,
    stance,
)
from asyncstop.answers._text import FinalAnswer, normalise
from asyncstop.answers.replies import is_refusal, marked, nonempty_reply

T = TypeVar("T")

_MAX_LINES = 40  # examined at each end of a reply, as a verdict comes before its reasons or after
_MAX_PROSE = 5000  # characters; a longer reply must mark its label

_FIELD_NAME = re.compile(r"[^\w\n]*+[^\W\d][\w' *-]{0,40}+[:\uff1a](?:\*\*|__)?")
_FINAL = phrase(r"\W*<<final>>")
_END_OF_OPENING = re.compile(r"[,.!;](?=[*_]*\s)|[\n\uff0c。\uff01]| [-\u2013—(]|—")
_NUMBERED_LIST = re.compile(r"1\. .{,5000}?\n\s{,9}2\. ", re.DOTALL)
_EMPHASIS = re.compile(r"""\*\*|__|[`"“「]""")
_END_OF_EMPHASIS = re.compile(r"""\.?[*_`"”」]""")


class _OneOf(Parser[T]):
    """Finds which of a known set of answers a reply gives.

    It tries, in order: the entire reply, an explicit mark, a line that holds only an answer, "the
    answer is", the reply's first words, and its prose. Each step returns the answer's name, which
    is a label's text or an option's letter, or else ``None``.
    """

    @abstractmethod
    def _exact(self, text: str) -> str | None:
        """Return the answer that exactly matches ``text``."""

    @abstractmethod
    def _mentions(self, text: str) -> Iterator[tuple[str, re.Match[str]]]:
        """Yield each answer that ``text`` mentions, with its match."""

    def _find(self, text: str) -> str | None:
        reply, found = nonempty_reply(text), marked(text)
        if whole := self._on_one_line(reply):
            return whole
        if found and found.is_data:
            return self._in_data(json.loads(found.text))
        if found and found.rank >= Rank.EXPLICIT:
            name = self._in_answer(found.text)
            return name if name or any(self._mentions(found.text)) else self._on_a_line(reply)
        return (
            self._on_a_line(reply)
            or (found and self._in_answer(found.text))
            or self._unmarked(reply)
        )

    def _on_one_line(self, text: str) -> str | None:
        return self._exact(text) if len(text) <= MAX_ANSWER and "\n" not in text else None

    def _in_data(self, data: Any) -> str | None:
        values = data.values() if isinstance(data, dict) else data
        return _only(self._exact(str(v)) for v in values if isinstance(v, str | int | float))

    def _in_answer(self, text: str) -> str | None:
        """Return the answer in ``text``, which the reply has marked as its answer."""
        return self._exact(text) or self._exact(tidy(text)) or self._unmarked(text)

    def _on_a_line(self, reply: str) -> str | None:
        """Return the answer that stands alone on a line, or in a field such as "Topic: billing"."""
        lines = reply.split("\n")
        del lines[_MAX_LINES:-_MAX_LINES]
        found = []
        for line in lines:
            field = _FIELD_NAME.match(line)
            name = self._on_one_line(line[field.end() :] if field else line)
            if name and not (field and DOUBT.search(field[0])):
                found.append((name, field and _FINAL.match(line)))
        return _only([name for name, final in found if final] or [name for name, _ in found])

    def _unmarked(self, text: str) -> str | None:
        """Return the answer that ``text`` opens with, or else the one that it asserts."""
        opening, *rest = _END_OF_OPENING.split(text[:MAX_ANSWER], maxsplit=1)
        following = SENTENCE_END.split("".join(rest).strip(), maxsplit=1)[0]
        if (first := self._exact(opening)) and not _NUMBERED_LIST.match(text):
            listed = self._exact(re.sub(r"^(?:or|and) |(?:,| or | and ).*", "", following))
            return first if listed in (None, first) and not is_refusal(following) else None
        return self._in_prose(text) if len(text) <= _MAX_PROSE else None

    def _in_prose(self, text: str) -> str | None:
        """Return the one asserted answer that is emphasised, or that has no rival in the text."""
        mentions = [(name, match, stance(match)) for name, match in self._mentions(text)]
        asserted = [(name, match) for name, match, said in mentions if said is Stance.ASSERTS]
        if emphasised := [name for name, match in asserted if _is_emphasised(match)]:
            return _only(emphasised)
        if not asserted or is_refusal(text[:MAX_ANSWER]):
            return None
        return _only(name for name, _, said in mentions if said is not Stance.DENIES)


def _is_emphasised(match: re.Match[str]) -> bool:
    opens = _EMPHASIS.search(match.string, max(match.start() - 2, 0), match.start())
    return bool(opens and _END_OF_EMPHASIS.match(match.string, match.end()))


def _whole_words(texts: Iterable[str]) -> str:
    """Return a pattern for the longest of ``texts`` that is not part of a longer word."""
    escaped = [re.escape(text) for text in sorted(texts, key=len, reverse=True)]
    any_text = "|".join(escaped).replace(r"\ ", "[ _-]") or "(?!)"
    letter = rf"[^\W{UNSPACED}]"
    return rf"(?<!{letter})(?<![-+#.])(?:{any_text})(?!{letter}|[+#]|[-.']{letter})"


def _only(names: Iterable[str | None]) -> str | None:
    distinct = set(names) - {None}
    return distinct.pop() if len(distinct) == 1 else None


_AFTER_VERB = phrase(r"(?:<<is>>|\b(?:as|be|say|it's)):? [*_\"'`]*$")
_ENDS_CLAUSE = re.compile(r"""[*_"'`]*+(?:[.,;!](?!\d)|\s*$|\n| because)""")
_DECORATION = re.compile(r"^[\u2600-\u27bf\U0001f300-\U0001faff\ufe0f ]+(?=\w)")


@dataclass(frozen=True, init=False)
class Label(_OneOf[T]):
    """One of a known set of labels, returned as it was listed.

    Case and Markdown are ignored, and the longest label wins, so ``C++`` is not ``C`` and
    "not supported" is not "supported". It looks for a mark, then a line that holds only a label,
    then the reply's first words, then a sentence that asserts a label. A reply that only mentions
    or denies a label, or names several with no verdict, gives ``None``.

    Args:
        labels: A list of strings or numbers, a ``Literal``, an ``Enum``, or ``bool``. An enum
            member is read by its value or its name. A bool is read as yes, no, true or false.
            On a scale that ends at 10, ``7/10`` is 7.

    Attributes:
        labels: The labels, as a tuple.

    Raises:
        TypeError: If ``labels`` is none of these.
        ValueError: If there are fewer than two labels, or one is blank or repeated.
    """

    labels: tuple[T, ...]

    @overload
    def __init__(self, labels: type[T] | Sequence[T]) -> None: ...
    @overload
    def __init__(self: "Label[Any]", labels: object) -> None: ...
    def __init__(self, labels: Any) -> None:
        object.__setattr__(self, "labels", _listed(labels))
        if len(set(self.texts)) < max(len(self.labels), 2) or not all(map(str.strip, self.texts)):
            raise ValueError(f"labels must be two or more different texts, not {labels!r}")

    @cached_property
    def texts(self) -> tuple[str, ...]:
        """How a prompt should spell each label, in the order of `labels`."""
        return tuple(_spellings(label)[0] for label in self.labels)

    @cached_property
    def instruction(self) -> str:  # type: ignore[override]
        """The sentence for the prompt, which lists the labels."""
        listed = ", ".join(json.dumps(text, ensure_ascii=False) for text in self.texts)
        return f'End your reply with a line that starts with "Answer:" and gives one of {listed}.'

    def _parse(self, text: str) -> T:
        if name := self._find(text):
            return self.labels[self.texts.index(name)]
        if any(self._mentions(nonempty_reply(text)[-_MAX_PROSE:])):
            raise Unreadable("the reply does not settle on one label")
        raise Unreadable("the reply names none of the labels")

    @cached_property
    def _names(self) -> dict[str, str]:
        """The label's text for each spelling, and for each unambiguous case-folded spelling."""
        spelt = {each: ways[0] for ways in map(_spellings, self.labels) for each in ways}
        if all(type(label) is int for label in self.labels):  # A scale, so "7/10" is 7.
            top = max(map(int, self.texts))
            spelt |= {f"{text}/{top}": text for text in self.texts}
        folded: dict[str, set[str]] = {}
        for text, name in spelt.items():
            folded.setdefault(_fold(text), set()).add(name)
        unique = {text: min(names) for text, names in folded.items() if len(names) == 1 and text}
        return unique | spelt | {text: text for text in self.texts}

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        return re.compile(_whole_words(self._names), re.IGNORECASE)

    def _exact(self, text: str) -> str | None:
        if (name := self._names.get(text.strip())) or len(text) > MAX_ANSWER:
            return name
        bare = _DECORATION.sub("", plain(text.strip()))
        forms = (bare, _fold(bare), _fold(re.sub(r"^[(\[]+(.*?)[)\]]+$", r"\1", bare)))
        return next(filter(None, map(self._names.get, forms)), None)

    def _mentions(self, text: str) -> Iterator[tuple[str, re.Match[str]]]:
        for match in self._pattern.finditer(text):
            if (name := self._exact(match[0])) and (not _is_common(match[0]) or _stands_out(match)):
                yield name, match


def _listed(labels: Any) -> tuple[Any, ...]:
    if labels is bool:
        return True, False
    if isinstance(labels, type) and issubclass(labels, Enum):
        return tuple(labels)
    values = get_args(labels) if get_origin(labels) is Literal else labels
    if _is_list_of(values, str | int | float | Enum):
        return tuple(values)
    raise TypeError(
        f"labels must be a list of strings or numbers, a Literal, an Enum or bool, not {labels!r}"
    )


def _is_list_of(values: object, kind: Any) -> bool:
    if not isinstance(values, Sequence) or isinstance(values, str | bytes):
        return False
    return all(isinstance(value, kind) for value in values)


def _spellings(label: object) -> list[str]:
    """Return the ways to write a label, with the one for prompts first."""
    if isinstance(label, Enum):
        value = label.value
        return [value, label.name] if isinstance(value, str) else [label.name, str(value)]
    if isinstance(label, bool):
        return ["yes", "true"] if label else ["no", "false"]
    return [str(label)]


def _fold(text: str) -> str:
    return re.sub(r"(?<=[^\W\d])[_-](?=\w)", " ", plain(text).casefold())


def _is_common(spelling: str) -> bool:
    """Say whether a spelling also turns up in ordinary prose, as "no", "a" and "2" do."""
    return bool(re.fullmatch(r"(?i)[a-z]{1,2}|yes|true|false|none|other|[\W\d]+", spelling))


def _stands_out(match: re.Match[str]) -> bool:
    """Say whether a mention is emphasised, or completes a clause such as "the grade is A"."""
    before = match.string[max(match.start() - 30, 0) : match.start()]
    if before.endswith("**") and match.string.startswith("**", match.end()):
        return True
    return bool(_AFTER_VERB.search(before) and _ENDS_CLAUSE.match(match.string, match.end()))


_LONE_LETTER = re.compile(r"(?:(?:option|choice|letter) )?[(\[]?([a-z])[)\]]?", re.IGNORECASE)
_LEADING = re.compile(
    r"(?:(?i:option|choice) )?(?:\(?([A-Za-z])\)[.:,]?|\[([A-Z])\]|([A-Z])(?:[.:,]| -|(?= \()))"
    r"(?: |$)"
)
_NAMED = r"(?-i:\(([A-Z])\)|\b(?i:option|choice) ([A-Z])\b|\b([A-Z])(?= is (?:correct|right|best)))"
_CHOOSES = re.compile(r"\b[A-Z]\)? is (?:the )?(?:correct|right|best)\b")
_LISTED = re.compile(r"(?:^|(?:,|/|&|\band|\bor) )\(?([A-Z])(?:\)|$|,| (?:and|or)\b)")
_OPTION_LINE = re.compile(r"\n[-*( ]{0,6}[A-Z][.):]")


_FORMS: list[Callable[[str], Any]] = [
    plain,
    normalise,
    lambda text: normalise(first_sentence(text)),
    lambda text: key_of(canonical(text) or ""),
]
"""Ways to compare a reply with an option's text, from the strictest to the loosest."""


@dataclass(frozen=True)
class Choice(_OneOf[str]):
    """The capital letter of the option that a reply chooses.

    It reads a letter, or an option's text if the texts are given. Two letters, a letter out of
    range, or a letter followed by another option's text gives ``None``. For questions with several
    right options, use `FinalAnswer`.

    Attributes:
        options: How many options there are (2 to 26), or their texts in the order A, B, C...
    """

    options: int | Sequence[str]

    def __post_init__(self) -> None:
        options = self.options
        if not isinstance(options, int):
            if not _is_list_of(options, str):
                raise TypeError(f"options must be a count or a list of texts, not {options!r}")
            object.__setattr__(self, "options", tuple(options))
        if not 2 <= (options if isinstance(options, int) else len(options)) <= 26:
            raise ValueError(f"there must be 2 to 26 options, not {options!r}")

    @cached_property
    def instruction(self) -> str:  # type: ignore[override]
        """The sentence for the prompt, which gives the range of letters."""
        return (
            'End your reply with a line that starts with "Answer:" and gives only the letter of '
            f"your choice, from A to {max(self._texts)}."
        )

    def _parse(self, text: str) -> str:
        # In a one-line reply, "A: 26" means option A, not GSM8K's prefix for the answer 26.
        is_lettered = text.startswith("A:") and text == last_line(text)
        letter = self._in_answer(text) if is_lettered else self._find(text)
        if letter and letter in self._texts:
            return letter
        raise Unreadable(f"the answer is not one of the options A to {max(self._texts)}")

    def why_unread(self, text: str) -> str:
        """Say why ``text`` gives no letter."""
        return FinalAnswer().why_unread(text) or super().why_unread(text)

    @cached_property
    def _texts(self) -> dict[str, str]:
        """Each option's text by its letter. It is empty if only a count was given."""
        texts = [""] * self.options if isinstance(self.options, int) else self.options
        return {ascii_uppercase[index]: text[:MAX_ANSWER] for index, text in enumerate(texts)}

    @cached_property
    def _forms(self) -> list[dict[str, Any]]:
        """The texts that are not empty, in each of `_FORMS`."""
        return [{k: form(text) for k, text in self._texts.items() if text} for form in _FORMS]

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        texts = filter(None, self._forms[0].values())
        return re.compile(f"{_NAMED}|{_whole_words(texts)}", re.IGNORECASE)

    def _exact(self, text: str) -> str | None:
        alone = _LONE_LETTER.fullmatch(text := plain(text))
        return alone[1].upper() if alone else self._written_out(text)

    def _on_one_line(self, text: str) -> str | None:
        """Match only a letter, since a reply may list every option's text on its own line."""
        return self._exact(text) if len(text) < 20 and _LONE_LETTER.fullmatch(plain(text)) else None

    def _in_answer(self, text: str) -> str | None:
        """Also match a letter followed by text, unless that text names another option."""
        leading = _LEADING.match(plain(text))
        if not leading or plain(text) in self._forms[0].values():  # as with "C. S. Lewis"
            return super()._in_answer(text)
        letter, rest = leading[leading.lastindex or 0].upper(), leading.string[leading.end() :]
        written = self._written_out(rest)
        others = {written} if written else set(_LISTED.findall(f", {rest}"))
        return None if (others - {letter}) & self._texts.keys() else letter

    def _unmarked(self, text: str) -> str | None:
        """Read the first line, unless the reply lists the options in turn, or else the last."""
        head, _, rest = text.partition("\n")
        if len(head) <= MAX_ANSWER and not _OPTION_LINE.search(f"\n{rest}"):
            if _LEADING.match(plain(head)):
                return self._in_answer(head)
            if not rest and (letter := self._written_out(head) or read_letter(tidy(head))):
                return letter
        line = plain(last_line(text))
        return self._in_prose(line) if not rest or _CHOOSES.search(line) else None

    def _mentions(self, text: str) -> Iterator[tuple[str, re.Match[str]]]:
        for match in self._pattern.finditer(text):
            if letter := match[match.lastindex] if match.lastindex else self._written_out(match[0]):
                yield letter, match

    def _written_out(self, text: str) -> str | None:
        """Return the letter of the one option whose text matches ``text``."""
        for form, options in zip(_FORMS, self._forms, strict=True):
            if options and (wanted := form(text)):
                letters = [letter for letter, option in options.items() if same(option, wanted)]
                if len(letters) == 1:
                    return letters[0]
        return None
