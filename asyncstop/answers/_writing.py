"""What the rest of a reply shows about how to read its answer."""

import re
from functools import cached_property

from asyncstop.answers._languages import Phrase, guess_language, language

_LOOKED_AT = 3000
_DECIMAL_COMMA = re.compile(r"(?<![\d.,(\[{])\d+,\d\d?(?![\d)\]}]|,\d)")
_DECIMAL_POINT = re.compile(r"(?<![\d.,])(?:\d+\.\d\d?(?!\d|\.\d)|0\.\d)")
_EUROS = re.compile(r"\d ?€")
_OPTIONS = Phrase(
    r"(?-i:\([A-J]\)|(?:^|\n)\W{0,4}[A-J][.):].*\n)|(?!answer|réponse|antwort)<<option>>\W{0,3}(?-i:[A-J])\b"
)


class Writing:
    """The end of a reply, examined only when its answer can be read in two ways.

    Args:
        cue_language: The language of the words that marked the answer, if any did.
    """

    def __init__(self, reply: str, cue_language: str | None = None) -> None:
        self._text = reply[-_LOOKED_AT:]
        self._cue_language = cue_language

    @cached_property
    def language(self) -> str:
        """The reply's language. An English cue says little, since the instruction asks for it."""
        if self._cue_language in (None, "en"):
            return guess_language(self._text) or "en"
        return self._cue_language

    @property
    def has_decimal_comma(self) -> bool:
        """Whether ``3,5`` is three and a half, and ``1,250`` is one and a quarter."""
        if not language(self.language).get("decimal_comma"):
            return False
        return len(_DECIMAL_COMMA.findall(self._text)) >= len(_DECIMAL_POINT.findall(self._text))

    def groups_digits_by_point(self, number: str) -> bool:
        """Say whether ``number``, such as ``1.250``, is in the thousands."""
        if self.has_decimal_comma and language(self.language).get("point_groups_digits"):
            return True
        euros = _EUROS.search(self._text) and not _DECIMAL_POINT.search(self._text)
        return number.endswith("0") and bool(self.has_decimal_comma or euros)

    @property
    def speaks_of_options(self) -> bool:
        """Whether the reply shows that its question has lettered options."""
        return bool(_OPTIONS.pattern.search(self._text))
