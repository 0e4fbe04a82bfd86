"""Find the parts of a reply that are not its own statements: reasoning, code and quotations."""

import re
from bisect import bisect
from functools import cached_property

_TAGS = ("think", "thinking", "thought", "reasoning", "scratchpad", "seed:think", "mm:think")
REASONING_MARKS = [
    *((f"<{name}>", f"</{name}>") for tag in _TAGS for name in (tag, tag.upper(), tag.title())),
    ("[THINK]", "[/THINK]"),
    ("◁think▷", "◁/think▷"),
    ("<|channel>thought", "<channel|>"),
    ("<|channel|>analysis", "<|channel|>final<|message|>"),
    ("<|begin_of_thought|>", "<|end_of_thought|>"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
]
_CLOSERS = dict(REASONING_MARKS)
_MARK = re.compile("|".join(re.escape(mark) for pair in REASONING_MARKS for mark in pair))
_AS_A_NOUN = re.compile(r"(?<=[a-z] )\S+>(?: [a-z]|[,.] )")
_ANY_TAG = re.compile(r"<[/|A-Za-z]|\[/?THINK|◁")
_TEMPLATE_TOKEN = re.compile(
    r"<\|(?:im_end|end|return|eot_id|(?:begin|end)_of_solution|(?:START|END)_RESPONSE)\|>"
    r"|<end_of_turn>|</s>\s*+$"
    # What follows these is no longer the reply.
    r"|(?:<\|endoftext\|>|(?:<\|im_start\|>|<\|start_header_id\|>|<start_of_turn>)user)(?s:.*)"
)


def strip_reasoning(text: str) -> str:
    """Return a trimmed reply without its ``<think>`` blocks, or other models' equivalents.

    Everything before a closing tag with no opener is reasoning, as a chat template may have put the
    opener in the prompt. So is everything after an opening tag that is never closed. A tag that is
    quoted, in code or used as a word in a sentence is kept.
    """
    if text.startswith("analysis"):  # gpt-oss, from a server that drops its special tokens
        text = text.rpartition("assistantfinal")[2]
    if not _ANY_TAG.search(text):
        return text.strip()
    quotations = Quotations(text)
    kept: list[str] = []
    start, closer = 0, None  # where the current part starts, and what ends it if it is reasoning
    for mark in _MARK.finditer(text):
        at = mark.start()
        if (closer and mark[0] != closer) or quotations.inline(at, start):
            continue
        if not closer and (quotations.code_block(at, start) or _AS_A_NOUN.match(text, at, at + 30)):
            continue
        if mark[0] in _CLOSERS:
            kept.append(text[start:at])
        elif not closer:
            kept.clear()
        start, closer = mark.end(), _CLOSERS.get(mark[0])
    return _TEMPLATE_TOKEN.sub("", "\n".join([*kept, "" if closer else text[start:]])).strip()


_REACH = 300  # characters; a longer quotation within a line is not recognised

_FENCE = re.compile(r"```+")
_INLINE = re.compile(
    r"""`[^`\n]++` | (?<![\w\\])"(?:[^"\\\n]|\\.)*+" | “[^“”\n]++” | 「[^「」\n]++」 | «[^«»\n]++»
      | (?<![^\s(:*])'(?=\S)(?:[^'\n]|(?<=\w)'(?=\w))++'""",
    re.VERBOSE,
)
_QUOTE_MARK = re.compile("[`\"“「«']")
_BLOCK_QUOTE = re.compile(r" {0,3}>[^\n]*")


class Quotations:
    """The code blocks, block quotes, inline code and quoted strings of a text."""

    def __init__(self, text: str) -> None:
        self._text = text

    @cached_property
    def _fences(self) -> list[int]:
        return [fence.start() for fence in _FENCE.finditer(self._text)]

    def around(self, at: int) -> tuple[int, int] | None:
        """Return the start and end of the code or quotation that holds a position, if any."""
        if span := self.code_block(at) or self.inline(at):
            return span
        block = _BLOCK_QUOTE.match(self._text, self._text.rfind("\n", 0, at) + 1)
        return block.span() if block else None

    def code_block(self, at: int, start: int = 0) -> tuple[int, int] | None:
        """Return the closed code block that holds a position, pairing fences from ``start`` on."""
        following = bisect(self._fences, at)
        is_inside = (following - bisect(self._fences, start - 1)) % 2
        if is_inside and following < len(self._fences):
            return self._fences[following - 1], self._fences[following] + 3
        return None

    def inline(self, at: int, start: int = 0) -> tuple[int, int] | None:
        """Return the quotation within a line that holds a position and opens from ``start`` on."""
        start = max(start, at - _REACH)
        start = max(start, self._text.rfind("\n", start, at))
        if _QUOTE_MARK.search(self._text, start, at):
            for quotation in _INLINE.finditer(self._text, start, at + _REACH):
                if quotation.end() > at:
                    return quotation.span() if quotation.start() < at else None
        return None
