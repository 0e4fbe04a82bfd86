"""Whether one text has the terms of another, allowing for endings, initials and abbreviations."""

import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise

from asyncstop.answers._meaning.terms import Term, names_in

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
    """Pac-Man as Pacman."""
    first, second = pair
    is_word = first.text.isalpha() and first.is_content and second.text.isalpha()
    return _singular(first.text + second.text) if is_word else ""


def _acronym(name: Sequence[Term]) -> str:
    return "".join(word[0] for term in name for word in term.text.split())


def _initial_and_surname(name: Sequence[Term]) -> tuple[str, str]:
    return name[0].text[0], name[-1].text
