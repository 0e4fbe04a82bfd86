"""Find the JSON in a reply, and repair mistakes whose meaning is unambiguous.

A truncated value is never completed, and a fragment of a broken value is never returned as the
answer. Libraries that repair JSON do both, and read the ``\\t`` of ``\\times`` as a tab.
"""

import re
from typing import Any, NamedTuple

import msgspec

from asyncstop._tool_calls import MAX_DEPTH, is_too_deep
from asyncstop.answers._reading.reasoning import strip_reasoning

_MAX_TOKENS = 200_000  # limits the search through prose, the only step that is not at C speed

# LaTeX commands that start like one of JSON's escapes.
_COMMANDS = (
    r"(?:t(?:imes|ext(?:bf|it|rm)?|heta|anh?|au|frac|ilde|riangle|herefore|o)"
    r"|n(?:eq|abla|otin|mid|leq|geq)|r(?:ight(?:arrow)?|ho|angle|floor|ceil)"
    r"|b(?:egin|eta|oxed|inom|ar|ig[a-z]*|mod|ullet|oldsymbol|ecause)|f(?:rac|orall|box))(?![a-z])"
)
_LATEX = re.compile(rf"\\(?={_COMMANDS})")
_ESCAPE = re.compile(rf"""(\\(?!{_COMMANDS})(?:["\\/bfnrt]|u[0-9a-fA-F]{{4}}))|\\'|[\\"\0-\x1f]""")

_TEXT = r"""(?:"(?:[^"\\\n]|\\.){0,300}+"?|'[^'\n]{0,300}+'?|“[^”\n]{0,300}+”?)"""
_OPENER = re.compile(
    rf"""\{{(?=\s*+{_TEXT}\s*+(?::|$)) | (?<![\w\\^\])}}"'])
    (?: \{{(?=\s*+(?://|[A-Za-z_]\w*+:|$))
      | \[(?=[\[\s]{{0,100}}+(?:[-\d\]{{\[]|true|false|null|{_TEXT}\s*+(?:[,\]]|$))) )""",
    re.VERBOSE,
)
_TOKEN = re.compile(
    r"""(?:\s++|//[^\n]*+|/\*[^*]*+\*/|(?<=\s)\#\ [^\n]*+)*+
    (?: (?P<quote>["'“]) | (?P<open>[\[{(]) | (?P<close>[\]})])
      | (?P<word>[\w.+-]++) | (?P<other>.) )""",
    re.VERBOSE,
)
# A quote that is followed by anything else is part of the string.
_AFTER_STRING = (
    r"""(?=\s*+(?:$|:|[\]}]\s*+(?:$|[,\]}`<.]|(?<=\s)\S)|//|/\*|["'][\w ]{1,40}+["']\s*+:"""
    r"""|,\s*+(?:$|["'“\[\]{}\d-]|/[/*]|\#\ |\w++\s*+:|(?i:true|false|null|none)\b)))"""
)
_STRING_END = {
    opener: re.compile(rf"(?:[^\\{closer}]++|\\.|{closer}(?!{_AFTER_STRING}))*+{closer}", re.DOTALL)
    for opener, closer in [('"', '"'), ("'", "'"), ("“", "”")]
}
_LITERALS = {"True": "true", "False": "false", "None": "null"}
_STRUCTURE = re.compile(r"""[\[\s]*+(?:\{\s*+(?:["'“]|//|$)|["'])""")
_ENDS_REPLY = re.compile(r"[\s.`*]*+")
_ALONE = re.compile(r"(?:^|\n|```(?:json)?|(?i:answer|json)(?: is)?\W{0,4})[ `*]*$")
_INTRODUCED = re.compile(r"(?::|\b(?:is|are))[ `*]*$")
_FENCED = re.compile(r"```(?:json\b)?\s*+([^`\n]{1,1000}+)\s*+```", re.IGNORECASE)


class Document(NamedTuple):
    """The JSON of a reply.

    Attributes:
        json: Its strict form, or ``None`` if it is cut short or cannot be repaired.
        before: The prose that comes before it.
        after: The prose that follows it, or ``None`` if it never ends.
        earlier: The strict form of each value that came before it.
    """

    json: str | None
    before: str = ""
    after: str | None = ""
    earlier: tuple[str | None, ...] = ()


def find_json(text: str) -> Document | None:
    """Return all of a reply if it is JSON, or else the last outermost object or array in it."""
    if whole := _as_document(text):  # before stripping, as one of its strings may mention <think>
        return whole
    reply = strip_reasoning(text)
    if document := _as_document(reply) or _last_value(reply):
        return document
    fenced = _FENCED.fullmatch(reply, max(reply.rfind("```", 0, -3), 0))
    return _as_document(fenced[1]) if fenced else None


def decode(json: str) -> Any:
    """Return strict JSON as plain data.

    Raises:
        ValueError: If it is too deep, or has a number that is out of range.
    """
    value = msgspec.json.decode(json)
    if is_too_deep(value):
        raise ValueError(f"the JSON is over {MAX_DEPTH} levels deep")
    return value


def _as_document(text: str) -> Document | None:
    if not _is_json(text):
        return None
    return Document(_ESCAPE.sub(_keep_commands, text) if _LATEX.search(text) else text)


def _keep_commands(match: re.Match[str]) -> str:
    return "\\\\" if match[0] == "\\" else match[0]


def _is_json(text: str) -> bool:
    try:
        msgspec.json.decode(text, type=msgspec.Raw)
    except (ValueError, RecursionError):
        return False
    return True


def _last_value(reply: str) -> Document | None:
    before, _, block = reply.partition("```json")
    if block.endswith("```") and (whole := _as_document(block[:-3])):  # quick, at any length
        return whole._replace(before=before)
    values: list[str | None] = []
    span = 0, 0
    at, allowance = 0, _MAX_TOKENS
    while opener := _OPENER.search(reply, at):
        start = opener.start()
        tokens, end = _tokens(reply, start, allowance)
        allowance -= len(tokens)
        structured = _STRUCTURE.match(reply, start)
        if end is None:
            # A truncated value cancels any earlier draft; a stray bracket does not.
            if structured or allowance <= 0:
                return Document(None, reply[:start], None)
            break
        repaired = "".join(tokens)
        json = repaired if _is_json(repaired) else None
        if structured or (json and (json[0] == "{" or _is_offered(reply, start, end))):
            values.append(json)
            span = start, end
        at = end
    if not values:
        return None
    return Document(values[-1], reply[: span[0]], reply[span[1] :], tuple(values[:-1]))


def _is_offered(reply: str, start: int, end: int) -> bool:
    """Say whether an array of numbers is given as the answer, not as a citation or interval."""
    before = reply[max(start - 30, 0) : start]
    if not _ENDS_REPLY.fullmatch(reply, end):
        return before.rstrip().endswith(("```", "```json"))
    several = "," in reply[start:end]
    return bool(_ALONE.search(before) or (several and _INTRODUCED.search(before)))


def _tokens(text: str, at: int, allowance: int) -> tuple[list[str], int | None]:
    """Return the value at ``at`` as pieces of strict JSON, and its end if it has one."""
    tokens: list[str] = []
    depth = 0
    after_value = False
    while len(tokens) < allowance and (token := _TOKEN.match(text, at)):
        kind, at = token.lastgroup, token.end()
        piece = token[kind or 0]
        if kind == "quote":
            if not (string := _STRING_END[piece].match(text, at)):
                break
            piece, at = f'"{_ESCAPE.sub(_escaped, string[0][:-1])}"', string.end()
        elif kind == "word":
            piece = f'"{piece}"' if text.startswith(":", at) else _LITERALS.get(piece, piece)
        elif kind == "close" and tokens[-1] == ",":
            tokens.pop()
        if after_value and kind in ("quote", "word", "open"):
            tokens.append("," if "\n" in token[0] or text.startswith(":", at) else " ")
        tokens.append(piece)
        after_value = kind in ("quote", "word", "close")
        depth += (kind == "open") - (kind == "close")  # round ones too, so that [0, 1) closes
        if not depth:
            return tokens, at
    return tokens, None


def _escaped(match: re.Match[str]) -> str:
    if match[1]:
        return match[1]
    return "'" if match[0] == "\\'" else msgspec.json.encode(match[0])[1:-1].decode()
