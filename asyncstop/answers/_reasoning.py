"""Remove a model's reasoning, and the tokens of its chat template, from a reply."""

import re
from itertools import takewhile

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
_ANY_TAG = re.compile(r"<[/|A-Za-z]|\[/?THINK|◁")
_TEMPLATE_TOKEN = re.compile(
    r"<\|(?:im_end|end|return|eot_id|(?:begin|end)_of_solution|(?:START|END)_RESPONSE)\|>"
    r"|<end_of_turn>|</s>\s*+$"
    # What follows these is no longer the reply.
    r"|(?:<\|endoftext\|>|(?:<\|im_start\|>|<\|start_header_id\|>|<start_of_turn>)user)(?s:.*)"
)


def strip_reasoning(text: str) -> str:
    """Return a reply without its ``<think>`` blocks, or the like in other models' markers, trimmed.

    Everything before a closing tag with no opener is reasoning, as a chat template may have put the
    opener in the prompt. So is everything after an opening tag that is never closed.
    """
    if text.startswith("analysis"):  # gpt-oss, from a server that drops its special tokens
        text = text.rpartition("assistantfinal")[2]
    if not _ANY_TAG.search(text):
        return text.strip()
    for opener, closer in REASONING_MARKS:
        if opener in text or closer in text:
            *closed, last = text.split(closer)
            blocks = takewhile(lambda block: opener in block, reversed(closed))  # noqa: B023
            text = "\n".join(part.partition(opener)[0] for part in reversed([last, *blocks]))
    return _TEMPLATE_TOKEN.sub("", text).strip()
