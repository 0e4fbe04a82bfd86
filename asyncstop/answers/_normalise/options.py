"""Read the option letters of an answer to a multiple-choice question."""

import re

from asyncstop.answers._languages import phrase
from asyncstop.answers._normalise.numbers import Writing

_NAMED = phrase(r"<<option>>:? ?(?=[(\[]?(?-i:[A-Z])(?![A-Za-z])|[(\[]?[a-j][)\]]?$)")
_MARKED = re.compile(
    r"""(?: [(\[{【]{1,2}([A-Za-z])[)\]}】]{1,2}$ | \$([A-J])$ | ([A-Ja-j])\)(?:$|\ )
          | [(\[]([A-Z])[)\]](?![-+*/=^(]|\ [-+*/=^]\ ?(?:[a-z]\b|\())
          | \(([a-j])\),?\ (?![-+*/=^]) | <([A-J])>$
          | ([A-J])(?:$|:(?![\\/])\ ?|\ -\ (?=\w\w)|\ ?\((?=[^)]{3})
                     |\ is\ (?:the\ )?(?:correct|right|best)\b
                     |[,;]\ (?=[a-z]{2})|\ (?:as|which)\ |\ (?=["“])|[、,](?=[^\0-\x7f]{2})) )""",
    re.VERBOSE,
)
_WITH_STOP = re.compile(r"([A-J])(?:\. |\.(?=[^\0-\x7f])|, (?=[A-Z][a-z]|\d[^,]*$))(?![A-Z]\.)(.+)")
_NAME = re.compile(
    r"(?:[a-z]{3,}|(?:(?:v[ao]n|d[aeiu]|l[ae]|and|&|[^\W\da-z][\w.'-]*+) ?){1,4})(?:$|,|\()"
)
_NAME_IN_A_CLAUSE = re.compile(
    r"[A-Z][a-z]{3,} (?:was|wrote|won|[a-z]+ed) |[a-z]+(?:us|is|ae|ans|um) "
)
_COMMON_NOUN = re.compile(r"[A-Za-z]{4,}(?:ment|logy|[ts]ion|ism|ity|ness|ive|ical|ous)s?\b")
_ANOTHER = phrase(r"(?:^\W*|(?:[,;/&]|<<and>>|<<or>>)(?: \w+)? )(?-i:\(?([A-Ja-j])\)|([A-J])[.:] )")
_JOINED = phrase(
    r"\W*(?:<<and>>|<<or>>|then)(?: \w+)? ?\(?(?-i:[A-J])\b|\W*is (?:not|incorrect|wrong)\b"
)
_SEPARATOR = phrase(r"<<option>>|(?-i:(?![A-Z]))<<and>>|\bboth\b|[,;&()、 ]")


def is_letter(answer: str) -> bool:
    """Say whether a canonical answer is one option's letter."""
    return len(answer) == 1 and "A" <= answer <= "Z"


def read_letter(text: str, writing: Writing | None = None) -> str | None:
    """Return the one option that an answer chooses, as in ``(B), June``.

    ``A. Lincoln`` may be a name, so it is an option only in a reply that mentions options.
    """
    if named := _NAMED.match(text):
        text = text[named.end() :]
        if re.fullmatch(r"[A-Za-z]", text) or re.match(r"[A-Z][.,] (?![A-Z]\b)", text):
            return text[0].upper()
    if marked := _MARKED.match(text):
        letter, rest = marked[marked.lastindex or 0], text[marked.end() :]
    elif stopped := _WITH_STOP.match(text):
        letter, rest = stopped.groups()
        if _may_be_a_name(rest) and not (writing and writing.mentions_options):
            return None
    else:
        return None
    if rest and (_JOINED.match(rest) or _goes_on_to_a_later_letter(letter, rest)):
        return None
    return letter.upper()


def letter_and_name(answer: str) -> tuple[str, str] | None:
    """Split an answer such as ``B. Paris``, which is an option or else a name with an initial."""
    stopped = _WITH_STOP.match(answer)
    if stopped and not _goes_on_to_a_later_letter(stopped[1], stopped[2]):
        return stopped[1], stopped[2]
    return None


def several_letters(answer: str) -> str | None:
    """Return the options of ``C and A`` in order, as ``AC``. A ranking keeps its own order."""
    if not re.search(r"[A-J]\b.*\b[A-J]|[A-J][^\0-\x7f][A-J]|^[A-J]+$", answer) or len(answer) > 80:
        return None
    letters = _SEPARATOR.sub("", answer)
    if not re.fullmatch("[A-J]{2,}", letters) or len(set(letters)) < len(letters):
        return None
    ordered = "".join(sorted(letters))
    if letters == ordered:
        return letters
    ranks_all = len(letters) > 2 and "ABCDEFGHIJ".startswith(ordered)
    listed = re.search(r"[^A-J,;() ]", answer) or ("," in answer and not ranks_all)
    return ordered if listed and not re.fullmatch(r"\([^()]+\)", answer) else None


def _may_be_a_name(text: str) -> bool:
    name = _NAME.match(text) or _NAME_IN_A_CLAUSE.match(text)
    return bool(name and not _COMMON_NOUN.search(name[0]))


def _goes_on_to_a_later_letter(letter: str, rest: str) -> bool:
    """Say whether ``rest`` has a further option. An earlier one is fine: "(D) (A) and (B)"."""
    following = "ii" if letter == "i" else chr(ord(letter) + 1)
    if (letter.islower() and f"{following})" in rest) or rest.split()[1:2] == [f"({following})"]:
        return True
    return any(
        (other[1] or other[2]) > letter or not other.start()
        for other in _ANOTHER.finditer(rest)
        if (other[1] or other[2]).isupper() == letter.isupper()
    )
