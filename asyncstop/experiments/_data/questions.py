"""`Question`, and seeded samples and option orders that depend on ids, not on a file's order."""

import hashlib
import json
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from string import ascii_uppercase
from typing import Any

_TOO_MANY_TO_BE_CHANCE = 5
_REFERS_TO_OTHERS = re.compile(r"(?i:\bof the (?:above|below)\b)|\b[A-E] (?:and|or|nor|&) [A-E]\b")


@dataclass(frozen=True, slots=True)
class Question:
    """One question of a data set.

    Attributes:
        id: Unique in the data set. A row without one gets its number, from ``"1"``.
        text: The question.
        options: Its choices, if it has any: 2 to 26.
        gold: The right answers, any of which will do; capital letters, if there are options.
        history: The messages that come before it, if it ends a conversation.
    """

    id: str
    text: str
    options: tuple[str, ...] = ()
    gold: tuple[Any, ...] = ()
    history: tuple[dict[str, Any], ...] = field(default=(), hash=False)

    def __post_init__(self) -> None:
        kinds = {"id": str, "text": str, "options": tuple, "gold": tuple, "history": tuple}
        for name, kind in kinds.items():
            if not isinstance(value := getattr(self, name), kind):
                raise TypeError(f"{name} must be a {kind.__name__}, not {value!r:.80}")
        if not self.text.strip():
            raise ValueError("the question is empty")
        if re.search("[\ud800-\udfff]", "".join((self.id, self.text, *self.options))):
            raise ValueError("the text has half of a surrogate pair, which no server would take")
        if len(self.options) == 1 or len(self.options) > len(ascii_uppercase):
            raise ValueError(f"there must be 2 to 26 options, not {len(self.options)}")
        if self.options and any(gold not in self.letters for gold in self.gold):
            raise ValueError(f"gold must be among {', '.join(self.letters)}, not {self.gold!r:.80}")

    @property
    def letters(self) -> tuple[str, ...]:
        """The letter of each option."""
        return tuple(ascii_uppercase[: len(self.options)])


def draw(*parts: object) -> int:
    """A number below 2**48, which any JSON reader keeps exact, that depends only on `parts`."""
    return int.from_bytes(hashlib.sha256(json.dumps(parts).encode()).digest()[:6])


def sample(questions: Sequence[Question], size: int, seed: int) -> list[Question]:
    """`size` of `questions`, in their order. A larger sample holds every smaller one."""
    chosen = set(sorted((q.id for q in questions), key=lambda id: draw("sample", seed, id))[:size])
    return [question for question in questions if question.id in chosen]


def balance(
    questions: Sequence[Question], seed: int, shown: Mapping[str, Question] | None = None
) -> list[Question]:
    """`questions`, with the right option in each position equally often for each option count.

    A question keeps its order if it has no gold, or if an option such as "all of the above" or
    "both A and B" refers to the others.

    Args:
        shown: Questions as they have been asked already, by id. They keep that order, and the
            others even out the positions as far as they can.
    """
    balanced = list(questions)
    groups: dict[int, list[int]] = defaultdict(list)
    for at, question in enumerate(questions):
        options = question.options
        if options and question.gold and not any(map(_REFERS_TO_OTHERS.search, options)):
            groups[len(options)].append(at)
    for count, group in groups.items():
        group.sort(key=lambda at: draw("rank", seed, questions[at].id))
        usual = {at: rank % count for rank, at in enumerate(group, draw("offset", seed, count))}
        vacant = Counter(usual.values())
        for at in group:
            old = (shown or {}).get(questions[at].id)
            if old is not None and _contents(old) == _contents(questions[at]):
                balanced[at] = replace(questions[at], options=old.options, gold=old.gold)
                vacant[old.letters.index(old.gold[0])] -= 1
                del usual[at]
        for at, position in usual.items():
            if vacant[position] <= 0:
                [(position, _)] = vacant.most_common(1)
            vacant[position] -= 1
            balanced[at] = _with_gold_at(questions[at], position, seed)
    return balanced


def _contents(question: Question) -> tuple[list[str], list[str]]:
    """A question's options and its right ones, whatever their order."""
    texts = dict(zip(question.letters, question.options, strict=True))
    return sorted(question.options), [texts.get(str(gold), "") for gold in question.gold]


def _with_gold_at(question: Question, position: int, seed: int) -> Question:
    letters = question.letters
    others = (letter for letter in letters if letter != question.gold[0])
    order = sorted(others, key=lambda letter: draw("option", seed, question.id, letter))
    order.insert(position, question.gold[0])
    return replace(
        question,
        options=tuple(question.options[letters.index(letter)] for letter in order),
        gold=tuple(letters[order.index(gold)] for gold in question.gold),
    )


def refuse_fixed_gold(questions: Sequence[Question]) -> None:
    """Raise ValueError if five or more questions have options, and one letter is always right."""
    golds = [question.gold[0] for question in questions if question.options and question.gold]
    if len(golds) >= _TOO_MANY_TO_BE_CHANCE and len(set(golds)) == 1:
        raise ValueError(
            f"the right option is {golds[0]} in all {len(golds)} questions, so a model that "
            "favours it would score well: balance the options, as is the default"
        )
