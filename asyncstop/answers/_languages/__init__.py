"""What the extractors know of each language: one TOML file a language, read on first use.

``en.toml`` says what each field is for. A field is a list of entries with commas between them.
Each entry is a regular expression that is matched in any letter case and, in a language that puts
spaces between its words, only as whole words. To add a language, add its file and its code below.
"""

import re
from functools import cache, cached_property
from pathlib import Path
from typing import Any, cast

CODES = ("en", "es", "fr", "de", "pt", "it", "ru", "zh", "ja", "ko")

UNSPACED = "\u3040-\u30ff\u4e00-\u9fff\uac00-\ud7af"
"""The characters of Chinese, Japanese and Korean, where no space marks the end of a word."""


@cache
def language(code: str) -> dict[str, Any]:
    """Return the content of one language's file."""
    import tomllib  # here, to keep it out of the time that importing the package takes

    return tomllib.loads(Path(__file__).with_name(f"{code}.toml").read_text(encoding="utf-8"))


def entries(listed: str) -> list[str]:
    """Return the entries of a field. A comma with no space after it is part of an entry."""
    return [entry for entry in re.split(r",\s+|,$", listed.strip()) if entry]


@cache
def words(field: str) -> dict[str, str]:
    """Return a field's entries in all languages, each with the first language that has it."""
    found: dict[str, str] = {}
    for code in CODES:
        for entry in entries(language(code).get(field, "")):
            found.setdefault(entry, code)
    return found


@cache
def table(field: str, code: str) -> dict[str, str]:
    """Return a mapping from each word in one of a language's tables to its row's key."""
    rows = language(code).get(field, {})
    return {word: heading for heading, listed in rows.items() for word in entries(listed)}


def _any_of(field: str) -> str:
    spaced, unspaced = ["(?!)"], ["(?!)"]
    for entry, code in words(field).items():
        (unspaced if language(code).get("unspaced") else spaced).append(entry)
    whole, anywhere = ("|".join(sorted(each, key=len, reverse=True)) for each in (spaced, unspaced))
    return rf"(?:(?<![^\W\d_])(?:{whole})(?![^\W\d_])|{anywhere})"


def phrase(template: str, flags: int = re.IGNORECASE) -> re.Pattern[str]:
    """Return a pattern in which ``<<field>>`` stands for any entry of that field, in any language.

    It is compiled when first used, which keeps importing the package quick.
    """
    return cast(re.Pattern[str], _LazyPattern(template, flags))


class _LazyPattern:
    def __init__(self, template: str, flags: int) -> None:
        self._template, self._flags = template, flags

    def __getattr__(self, name: str) -> Any:
        vars(self)[name] = method = getattr(self._compiled, name)
        return method

    @cached_property
    def _compiled(self) -> re.Pattern[str]:
        source = re.sub(r"<<(\w+)>>", lambda field: _any_of(field[1]), self._template)
        return re.compile(source, self._flags)


def guess_language(text: str) -> str | None:
    """Return the language with the most common words in ``text``; ``None`` if it is unclear."""
    tokens = set(re.findall(r"[^\W\d_]+", text.lower()))
    tokens |= set(text) - set("abcdefghijklmnopqrstuvwxyz")
    counts = {code: len(tokens.intersection(entries(language(code)["common"]))) for code in CODES}
    first, second, *_ = sorted(counts, key=counts.__getitem__, reverse=True)
    return first if counts[first] > max(counts[second], 1) else None
