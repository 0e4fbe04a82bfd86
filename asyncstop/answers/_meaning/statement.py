"""What a reply states, laid out for comparing with another."""

import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import groupby, pairwise

from asyncstop.answers._meaning import lexicon
from asyncstop.answers._meaning.terms import FULL_STOP, Term, terms_of
from asyncstop.answers._meaning.vocabulary import Vocabulary, stem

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


class Question:
    """The question, whose own words tell us little when a reply repeats them."""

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
        # A new number brings its unit, so that "How many days?" cannot hide days from weeks.
        steps = pairwise([FULL_STOP, *terms])
        return [t for before, t in steps if t in new or (t.kind == "unit" and before in new)]


class Passage:
    """Some or all of a statement's terms.

    Attributes:
        new: The content that is not in the question.
        answer: That or, if there is none, as when choosing from the question, all the content.
    """

    def __init__(self, terms: Sequence[Term], question: Question) -> None:
        self.terms = terms
        self.vocabulary = Vocabulary(terms)
        self.new = question.new_in(terms)
        self.answer = self.new or [term for term in terms if term.is_content]

    def beyond(self, other: "Passage") -> list[Term]:
        """Return the terms of `answer` that `other` does not have."""
        absent = only_in(self, other)
        return [term for term in self.answer if term in absent]


@lru_cache(maxsize=16)  # Every rule asks this of the same few passages.
def only_in(one: Passage, other: Passage) -> frozenset[Term]:
    """Return the content of `one` that `other` does not have."""
    return frozenset(other.vocabulary.lacks(one.terms))


class Statement:
    """The sentences that `stated_part` gave, read against the question.

    Attributes:
        sentences: As written.
        lead: The first of them that says something new.
        whole: All their terms.
        main: The lead's terms, up to any aside such as ", who later ...".
        verdicts: Each "yes" or "no" that makes a clause by itself.
        denied: The stems that it only denies.
        asserted: Those that it never denies.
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
        self.verdicts = {lexicon.VERDICTS[word] for word in alone if word in lexicon.VERDICTS}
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
        if self.verdicts:  # A yes affirms the question, so denying any of that takes it back.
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
    """Every sentence opens with a capital. That marks a name if the word seems to be the answer."""
    if "name" in question.asks_for:
        return terms_of(sentence)
    terms = terms_of(sentence, opens_with_name=False)
    alone = len(question.new_in(_before_aside(terms, question))) <= 1
    return terms_of(sentence) if alone else terms


def _before_aside(terms: list[Term], question: Question) -> list[Term]:
    new = set(question.new_in(terms))
    answered = False
    for place, (term, following) in enumerate(pairwise(terms)):
        opens = term.kind == "mark" and (term.text in "(;" or following.text in lexicon.ASIDES)
        if answered and opens:
            return terms[:place]
        answered = answered or term in new
    return terms
