"""Remove the Markdown and LaTeX that change how an answer looks and not what it says."""

import re
import unicodedata

MAX_ANSWER = 1000
"""The longest answer, in characters. A longer one is unreadable, never truncated."""

_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_SYMBOLS = str.maketrans(
    {
        **dict.fromkeys("\u2212\u2013\u2010\u2011", "-"),
        **dict.fromkeys("\u2018\u2019", "'"),
        **dict.fromkeys("\u201c\u201d", '"'),
        **dict.fromkeys("\u200b\ufe0f✅✓✔", ""),
        "\u2044": "/",
        "\u00d7": r"\times ",
        "\u00ba": "°",
        "π": r"\pi ",
        "∞": r"\infty ",
        "≈": r"\approx ",
        "≤": r"\le ",
        "≥": r"\ge ",
        "≠": r"\ne ",
        "±": r"\pm ",
        "。": ".",
        **dict.fromkeys("「」『』«»„", '"'),
    }
)
_SUPERSCRIPT = re.compile("⁻?[⁰¹²³⁴-⁹]+")
_BASE = re.compile("(?<=[0-9])[₀-₉]+")
_VULGAR_FRACTION = re.compile("[¼-¾⅐-⅞]")
_WRAPPER = re.compile(
    r"\\(?:(text(?:bf|it|rm|normal)?|mbox|mathrm)|math(?:bf|it)|boldsymbol|boxed|fbox) ?\{"
)
_ARGUMENT = r"(\{[^{}]*\}|\\[a-z]+|\w)"


def _braced(match: re.Match[str]) -> str:
    command, *arguments = match.groups()
    return command + "".join(f"{{{argument.strip('{} ')}}}" for argument in arguments)


_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"(?<=\S) ?[\U0001f300-\U0001faff]+$", ""),
        (r"^```\w*\s|`|^(?:#+|•|\*) |</?(?:b|i|u|strong|em)>", ""),
        (r"(?<=[\w)])\*\*(?=[\w(])|(?<=\d) \*\* (?=\d)", "^"),  # Python's power, not emphasis
        (r"\*\*+|(?<!\w)__|__(?!\w)", ""),
        (r"\\\\", "\0"),  # a matrix's row break, kept from the next rules
        (r"(?<!\\)\$\$?([^$]*[^$\\ ]|[^$\d]*| [^$]*)\$\$?(?!\d)", r"\1"),
        (r"\\[()\[\]]|\\(?:left|right|displaystyle|[Bb]igg?[lr]?)(?![a-z])|\\! ?", ""),
        (r"\\[,;: ]|\\q?quad|(?<=\S)~", " "),
        (r"\\([$%])", r"\1"),
        (r"(?<=\d)\{,\}(?=(?:\d\d?|\d{4,})\b(?!\{,))", "."),
        (r"\{,\}", ","),
        (r"(?<=\d) ?\\mu ?(?=[gmsLlF]\b)", " μ"),
        (r"(?<=[\d ])(k?) ?\\Omega", r" \1Ω"),
        (r"\^ ?(?:\\circ|\{\\circ\})|\\degree", "°"),
        (r"\\[dtc]frac", r"\\frac"),
        (r"\\frac ?(\d)", r"\\frac{\1}"),
        (r"√ ?(\d+|[a-z])", r"\\sqrt{\1}"),
        (r"\^\{(\w)\}", r"^\1"),
        (r"_\{(\w)\}", r"_\1"),
        ("\0", r"\\\\"),
    ]
]
_BARE_ARGUMENTS = [
    re.compile(rf"(\\sqrt) ?{_ARGUMENT}"),
    re.compile(rf"(\\frac) ?{_ARGUMENT} ?{_ARGUMENT}"),
]
_PLAIN_ALREADY = re.compile(r"[-(]?[A-Za-z0-9]++(?:[ .,/][A-Za-z0-9]++){0,20}+\)?\.?")
_ACCENT = re.compile("(?<=[A-Za-z])[\u0300-\u036f]+")
_ENCLOSED = re.compile(r"""([*_"'])(.+)\1""")


def plain(segment: str) -> str:
    """Return an answer on one line, without emphasis, maths delimiters or a closing full stop."""
    if _PLAIN_ALREADY.fullmatch(segment):
        return segment.rstrip(".")
    text = _SUPERSCRIPT.sub(r"^{\g<0>}", _VULGAR_FRACTION.sub(r" \g<0>", segment))
    text = _BASE.sub(r"_{\g<0>}", text)
    text = unicodedata.normalize("NFKC", text.translate(_SYMBOLS)).translate(_SYMBOLS)
    if len(text) > 2 * MAX_ANSWER:  # one ligature can stand for eighteen characters
        return ""
    text = " ".join(_unwrap(text).split())
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    for pattern in _BARE_ARGUMENTS:
        text = pattern.sub(_braced, text)
    text = _trim(" ".join(text.split()))
    while (enclosed := _ENCLOSED.fullmatch(text)) and enclosed[1] not in enclosed[2]:
        text = _trim(enclosed[2])
    return text


def without_accents(text: str) -> str:
    """Return text without the accents of Latin letters. Other scripts need their marks."""
    return unicodedata.normalize("NFC", _ACCENT.sub("", unicodedata.normalize("NFD", text)))


def closing_brace(text: str, start: int) -> int | None:
    """Return the index of the brace that closes the group whose content begins at ``start``."""
    depth = 1
    for token in _BRACE.finditer(text, start, start + MAX_ANSWER + 1):
        depth += (token[0] == "{") - (token[0] == "}")
        if not depth:
            return token.start()
    return None


def _trim(text: str) -> str:
    text = re.sub(r"^\.{3} ", "", text).lstrip(",: ").rstrip(".,; ")
    return text.rstrip("!") if text.rstrip("!")[-2:].isalpha() else text  # 5! is a factorial


def _unwrap(text: str) -> str:
    while wrapper := _WRAPPER.search(text):
        end = closing_brace(text, wrapper.end())
        head, content = text[: wrapper.start()], text[wrapper.end() : end].lstrip("~")
        # 5\text{m} is a quantity, where 5m may be a product.
        gap = (
            " " if wrapper[1] and head[-1:].isalnum() and content[:1] not in "0123456789,.-" else ""
        )
        text = head + gap + content + ("" if end is None else text[end + 1 :])
    return text
