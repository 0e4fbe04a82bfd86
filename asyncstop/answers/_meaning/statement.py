"""Parse what a reply states, and make the comparisons that no judge can overrule."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import combinations, groupby, pairwise

from asyncstop.answers._meaning.terms import (
    FULL_STOP,
    IGNORED_WORDS,
    VERDICTS,
    Term,
    names_in,
    terms_of,
    word_set,
)

_ASKS_FOR = {
    re.compile(r"(?i)(?:^|[.,:\n] ?)\W*(?:who|whom|whose|where)\b"): {"name"},
    re.compile(
        r"(?i)\bwh(?:at|ich)(?:'s| is| was)?(?: the)? "
        r"(?:name|capital|city|town|country|state|river|company|team|author|actor|singer)\b"
    ): {"name"},
    re.compile(r"(?i)(?:^|[.,:\n] ?)\W*when\b(?![^.?]*,)|\bwh(?:at|ich) (?:year|date)"): {
        "year",
        "date",
        "number",
        "unit",
    },
    re.compile(r"(?i)\bhow (?:many|much|long|old|far|tall|high)\b"): {"number", "unit"},
}
_HEADING = re.compile(r"[^:\n]{1,100}: (?=\S)")

_ASIDES = word_set("a an the who which whose where while with not also although though but as")
"""After a comma, these words start an aside."""

_ENDING = re.compile(r"(?<=\w{3})(?:ing|(?<=r)red|able|ed|ally|ly|al|e|y)$")


class Vocabulary:
    """The terms of a text, in every form in which another text might repeat them."""

    def __init__(self, terms: Sequence[Term]) -> None:
        content = [term for term in terms if term.is_content]
        names = [name for name in names_in(terms) if len(name) > 1 or " " in name[0].text]
        self._words = {_singular(term.text) for term in content}
        self._stems = {stem(term.text) for term in content}
        self._compounds = {*map(_compound, pairwise(terms)), *map(_acronym, names)}
        self._initials = {_initial_and_surname(name) for name in names}

    def lacks(self, terms: Sequence[Term]) -> list[Term]:
        """Return the content among `terms` that this text does not have."""
        found: set[Term] = set()
        for pair in pairwise(terms):
            if _compound(pair) in self._words:
                found.update(pair)
        for name in names_in(terms):
            if len(_acronym(name)) > 1 and _acronym(name) in self._words:
                found.update(name)
            elif len(name[0].text) == 1 and _initial_and_surname(name) in self._initials:
                found.add(name[0])
        return [t for t in terms if t.is_content and t not in found and not self._has(t)]

    def _has(self, term: Term) -> bool:
        word = _singular(term.text)
        if word in self._words or word in self._compounds:
            return True
        return term.kind == "word" and stem(word) in self._stems  # Manning is not Mann.


@lru_cache(maxsize=4096)
def stem(word: str) -> str:
    """Return a word without its commonest English endings."""
    return _ENDING.sub("", _singular(word))


def _singular(word: str) -> str:
    if len(word) > 4 and word.endswith("ies"):
        return word[:-3] + "y"
    is_plural = len(word) > 3 and word[-1] == "s" and word[-2] not in "s0"  # not "the 1960s"
    return word[:-1] if is_plural else word


def _compound(pair: tuple[Term, Term]) -> str:
    """Join two words into one, so that Pac-Man matches Pacman."""
    first, second = pair
    is_word = first.text.isalpha() and first.is_content and second.text.isalpha()
    return _singular(first.text + second.text) if is_word else ""


def _acronym(name: Sequence[Term]) -> str:
    return "".join(word[0] for term in name for word in term.text.split())


def _initial_and_surname(name: Sequence[Term]) -> tuple[str, str]:
    return name[0].text[0], name[-1].text


class Question:
    """The parsed question. Words that a reply repeats from it say little about the answer."""

    def __init__(self, text: str) -> None:
        terms = terms_of(text)
        self.text = text
        self.vocabulary = Vocabulary(terms)
        self.is_negative = any(term.kind == "negation" for term in terms)
        self.offers_a_choice = any(term.text == "or" for term in terms)
        self.stems = {stem(term.text) for term in terms}
        self.denied = {stem(term.text) for term in terms if term.denied}
        self.asks_for = {kind for cue in _ASKS_FOR if cue.search(text) for kind in _ASKS_FOR[cue]}

    def new_in(self, terms: Sequence[Term]) -> list[Term]:
        """Return the content among `terms` that the question does not have."""
        new = set(self.vocabulary.lacks(terms))
        # Keep a new number's unit, even if the question has it: "How many days?" "5 days".
        steps = pairwise([FULL_STOP, *terms])
        return [t for before, t in steps if t in new or (t.kind == "unit" and before in new)]


class Passage:
    """Some or all of a statement's terms.

    Attributes:
        new: The content that is not in the question.
        answer: `new`, or all the content if nothing is new, as when choosing from the question.
    """

    def __init__(self, terms: Sequence[Term], question: Question) -> None:
        self.terms = terms
        self.vocabulary = Vocabulary(terms)
        self.new = question.new_in(terms)
        self.answer = self.new or [term for term in terms if term.is_content]

    def beyond(self, other: "Passage") -> list[Term]:
        """Return the terms of `answer` that `other` does not have."""
        absent = _only_in(self, other)
        return [term for term in self.answer if term in absent]


@lru_cache(maxsize=16)  # Every rule calls this on the same few passages.
def _only_in(one: Passage, other: Passage) -> frozenset[Term]:
    """Return the content of `one` that `other` does not have."""
    return frozenset(other.vocabulary.lacks(one.terms))


class Statement:
    """The sentences that state a reply's answer, parsed in the context of the question.

    Attributes:
        sentences: The sentences as written.
        lead: The first sentence that has content which is not in the question.
        whole: The terms of all the sentences.
        main: The lead's terms, up to any aside such as ", who later ...".
        verdicts: Each "yes" or "no" that makes a clause by itself.
        denied: The stems that appear only under a negation.
        asserted: The stems that never appear under a negation.
    """

    def __init__(self, text: str, question: Question) -> None:
        self.text = text
        self.question = question
        self.sentences = _without_heading(text, question).split("\n")
        parsed = {sentence: _terms(sentence, question) for sentence in self.sentences}
        leads = (s for s in parsed if question.new_in(parsed[s]) and not s.endswith(":"))
        self.lead = next(leads, self.sentences[0])
        terms = [term for sentence in parsed.values() for term in (*sentence, FULL_STOP)]
        self.whole = Passage(terms, question)
        self.main = Passage(_before_aside(parsed[self.lead], question), question)
        clauses = [list(run) for _, run in groupby(terms, lambda term: term.kind == "mark")]
        alone = (clause[0].text for clause in clauses if len(clause) == 1)
        self.verdicts = {VERDICTS[word] for word in alone if word in VERDICTS}
        denied = {stem(term.text) for term in terms if term.denied}
        asserted = {stem(term.text) for term in terms if term.is_content and not term.denied}
        self.denied, self.asserted = denied - asserted, asserted - denied

    def overlap(self, other: "Statement") -> int:
        """Return how many terms of its main answer `other` has too."""
        return len(self.main.answer) - len(self.main.beyond(other.whole))

    @property
    def is_negative(self) -> bool:
        """Whether it says no, or its main part has a negation that the question did not supply."""
        if "no" in self.verdicts:
            return True
        if self.verdicts:  # A yes affirms the question, so denying part of it retracts the yes.
            denied = [term for term in self.whole.terms if term.denied]
            if denied and (not self.question.text or denied != self.question.new_in(denied)):
                return True
        negated = any(term.kind == "negation" for term in self.main.terms)
        return negated and not self.question.is_negative


def _without_heading(text: str, question: Question) -> str:
    """Drop a heading that mostly repeats the question, as in "Author of Emma: Jane Austen"."""
    heading = _HEADING.match(text)
    if not heading or question.offers_a_choice:  # There, a heading may be the choice.
        return text
    terms = terms_of(heading[0])
    new = question.new_in(terms)
    repeated = sum(term.is_content for term in terms) - len(new)
    is_fact = any(t.kind == "negation" or (t in new and t.text[-1].isdigit()) for t in terms)
    return text[heading.end() :] if repeated >= 2 and len(new) <= 1 and not is_fact else text


def _terms(sentence: str, question: Question) -> list[Term]:
    """A sentence's terms. Its first word is a name only if it seems to be the answer."""
    if "name" in question.asks_for:
        return terms_of(sentence)
    terms = terms_of(sentence, opens_with_name=False)
    alone = len(question.new_in(_before_aside(terms, question))) <= 1
    return terms_of(sentence) if alone else terms


def _before_aside(terms: list[Term], question: Question) -> list[Term]:
    new = set(question.new_in(terms))
    answered = False
    for index, (term, following) in enumerate(pairwise(terms)):
        opens = term.kind == "mark" and (term.text in "(;" or following.text in _ASIDES)
        if answered and opens:
            return terms[:index]
        answered = answered or term in new
    return terms


# In the letters of `_shape`: items with commas between them, and "and" or "or" before the last.
_LIST = re.compile(r"(?<![Nw])(?:N{1,8},){0,20}N{1,8},?&N+|(?<![Nw])(?:w,){0,20}w,?&w")
_CAUSE_AND_EFFECT = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"(?:because|since) (?P<cause>.+?),(?P<effect>.+)",
        r"(?P<effect>.+?) (?:because|due to|result\w* (?:of|from)|(?:caused|triggered) by)"
        r" (?P<cause>.+)",
        r"(?P<cause>.+?) (?:cause[sd]?|(?:leads?|led) to|result\w* in|trigger\w*|so)"
        r" (?P<effect>.+)",
    )
]
_LONGEST_CLAUSE = 30  # words
_NEGATING_PREFIXES = ("un", "in", "im", "il", "ir", "non", "dis", "anti", "a")
_OPPOSITES = [
    [word_set(side) for side in opposites.split("|")]
    for opposites in (
        "more least over above exceeds | less fewer most under below",
        "before | after",
        "profit gain surplus | loss deficit",
        "rose rises grew increase increased up | fell falls dropped decrease decreased down",
        "hourly | daily | weekly | monthly | yearly annually",
        "spring | summer | autumn | winter",
    )
]
"""Sets of opposites. Next to a number, words from different sides make different answers."""


def plainly_same(one: Statement, other: Statement) -> bool:
    """Say whether two statements differ only in how much of the question they repeat."""
    shorter, longer = sorted((_wording(one.whole.terms), _wording(other.whole.terms)), key=len)
    if shorter == longer:
        return True
    # The match must be contiguous: "the flood caused by the collapse" is not "...caused the...".
    is_part = f" {' '.join(shorter)} " in f" {' '.join(longer)} "
    new = _wording(one.whole.new)
    return bool(new) and new == _wording(other.whole.new) and is_part


def conflict(one: Statement, other: Statement) -> bool:
    """Say whether two statements differ in a name, a number, a date or a negation.

    A detail that only one of them gives is not a conflict.
    """
    return any(rule(one, other) or rule(other, one) for rule in _RULES)


def adds_an_item(one: Passage, other: Passage, *, of_words: bool = False) -> bool:
    """Say whether `one` has a list in which `other` has some items and lacks others."""
    extra, answer = set(one.beyond(other)), set(one.answer)
    terms = _significant(one.terms)
    for found in _LIST.finditer("".join(map(_shape, terms))):
        if "w" in found[0] and not of_words:
            continue
        listed = terms[found.start() : found.end()]
        items = [listed[slice(*item.span())] for item in re.finditer("[Nw]+", found[0])]
        parts = [answer.intersection(t for t in item if t.kind != "unit") for item in items]
        if {part <= extra for part in parts if part} == {True, False}:
            return True
    return False


def _shape(term: Term) -> str:
    if term.is_content:
        return "N" if term.is_specific else "w"
    return "&" if term.text in ("and", "or") else "," if term.text == "," else " "


def _significant(terms: Sequence[Term]) -> list[Term]:
    return [term for term in terms if term.is_content or term.text not in IGNORED_WORDS]


def _wording(terms: Sequence[Term]) -> list[str]:
    return [term.text for term in _significant(terms) if term.kind != "mark"]


def _kinds_beyond(one: Passage, other: Passage) -> set[str]:
    return {term.kind for term in one.beyond(other) if term.is_specific}


def _main_facts_differ(one: Statement, other: Statement) -> bool:
    """Each has, in its main part, a name, a number or a date that the other's lacks."""
    # If one only picks from the question's own words, search all of the other for its answer.
    ours = one.main if other.whole.new else one.whole
    theirs = other.main if one.whole.new else other.whole
    return bool(_kinds_beyond(ours, theirs) & _kinds_beyond(theirs, ours))


def _choices_differ(one: Statement, other: Statement) -> bool:
    """Each names one of the question's choices that the other never mentions."""
    if not one.question.offers_a_choice:
        return False
    unshared = (_only_in(one.main, other.whole), _only_in(other.main, one.whole))
    lacks = one.question.vocabulary.lacks
    return all(any(t.is_specific and not lacks([t]) for t in terms) for terms in unshared)


def _numbers_differ(one: Statement, other: Statement) -> bool:
    """Each has a number that the other lacks, or the same numbers in a different order."""
    if _kinds_beyond(one.whole, other.whole) & _kinds_beyond(other.whole, one.whole) - {"name"}:
        return True
    ours, theirs = ([t.text for t in s.whole.new if t.kind == "number"] for s in (one, other))
    return ours != theirs and sorted(ours) == sorted(theirs)


def _qualifiers_differ(one: Statement, other: Statement) -> bool:
    """They qualify a number differently: "before 1990" and "after 1990", or loss and profit."""
    if not any(term.kind in ("number", "year") for term in one.main.answer):
        return False
    ours, theirs = ({term.text for term in s.main.terms} for s in (one, other))
    for sides in _OPPOSITES:
        mine, yours = ({side for side in sides if side & words} for words in (ours, theirs))
        if mine and yours and mine.isdisjoint(yours):
            return True
    return False


def _says_the_opposite(one: Statement, other: Statement) -> bool:
    """Yes and no, "is" and "is not", or "safe" and "unsafe"."""
    if one.verdicts and other.verdicts and one.verdicts != other.verdicts:
        return True
    if one.is_negative != other.is_negative:
        return True
    # "He did not win Paris" only repeats "What did he not win?", unless the other says "win" too.
    repeats = one.denied & one.question.denied - other.asserted
    clash = one.denied & other.asserted
    # "You cannot move the desk" and "The desk cannot be moved" deny one thing, in another order.
    reordered = one.denied & other.denied and clash <= one.question.stems
    if clash and not repeats and not (reordered and other.denied.isdisjoint(one.asserted)):
        return True
    ours = {term.text for term in _only_in(one.whole, other.whole)}
    theirs = [term.text for term in other.whole.terms if term.is_content and len(term.text) > 3]
    return any(prefix + word in ours for word in theirs for prefix in _NEGATING_PREFIXES)


def _substitutes_a_name(one: Statement, other: Statement) -> bool:
    """Each has a different name between the same two words."""
    return not set(_surroundings(one, other)).isdisjoint(_surroundings(other, one))


def _surroundings(one: Statement, other: Statement) -> Iterator[tuple[str, str]]:
    absent = _only_in(one.whole, other.whole)
    terms = [FULL_STOP, *one.whole.terms]
    for before, term, after in zip(terms, terms[1:], terms[2:], strict=False):
        if term in absent and term.is_specific:
            yield before.text, after.text


def _exchanges_roles(one: Statement, other: Statement) -> bool:
    """Two phrases swap positions around a third, as in "debt causes low growth" reversed."""
    ours, theirs = _wording(one.main.terms), _wording(other.main.terms)
    if ours == theirs or sorted(ours) != sorted(theirs):
        return False
    moved = [index for index, word in enumerate(ours) if word != theirs[index]]
    ours, theirs = (words[moved[0] : moved[-1] + 1] for words in (ours, theirs))
    return any(
        ours[end:] + ours[start:end] + ours[:start] == theirs
        and {"and", "or"}.isdisjoint(ours[start:end])
        for start, end in combinations(range(1, min(len(ours), _LONGEST_CLAUSE)), 2)
    )


def _reverses_a_cause(one: Statement, other: Statement) -> bool:
    """The cause of each is the effect of the other, which NLI models take for a paraphrase."""
    (cause, effect), (other_cause, other_effect) = _cause_and_effect(one), _cause_and_effect(other)
    return bool(cause & other_effect and effect & other_cause)


def _cause_and_effect(statement: Statement) -> tuple[set[str], set[str]]:
    """Return the stems that only the cause has, and those that only the effect has."""
    for pattern in _CAUSE_AND_EFFECT:
        if parts := pattern.match(statement.lead[:500]):
            cause, effect = (
                {stem(term.text) for term in terms_of(parts[side]) if term.is_content}
                for side in ("cause", "effect")
            )
            return cause - effect, effect - cause
    return set(), set()


def _adds_a_middle_name(one: Statement, other: Statement) -> bool:
    """One adds a middle name: John Quincy Adams is not John Adams."""
    answer = set(one.main.answer)
    lengths = {(n[0].text, n[-1].text): len(n) for n in names_in(other.main.terms) if len(n) > 1}
    return any(
        len(name) > lengths.get((name[0].text, name[-1].text), len(name))
        for name in names_in(one.main.terms)
        if name[-1] in answer
    )


def _adds_to_a_list(one: Statement, other: Statement) -> bool:
    """One adds an item, as "Paris or Lyon" does to "Paris"."""
    return adds_an_item(one.main, other.whole)


_RULES = (
    _main_facts_differ,
    _choices_differ,
    _numbers_differ,
    _qualifiers_differ,
    _says_the_opposite,
    _substitutes_a_name,
    _exchanges_roles,
    _reverses_a_cause,
    _adds_a_middle_name,
    _adds_to_a_list,
)
