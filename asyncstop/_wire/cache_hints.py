"""Telling a provider which part of a prompt to cache, in the two ways that providers want."""

import hashlib

import msgspec

from asyncstop._wire.api import Json, parts_of

_KEY_BYTES = 1024
"""OpenAI itself routes by about this much of a prompt's start."""

_MARKABLE = ("text", "image", "image_url", "document", "tool_result")


def cache_key(prompt: Json) -> str:
    """A `prompt_cache_key`, shared by prompts that start alike so that they reach one machine."""
    start = [prompt[name] for name in ("instructions", "messages", "input") if name in prompt]
    digest = hashlib.blake2b(msgspec.json.encode(start)[:_KEY_BYTES], digest_size=12)
    return digest.hexdigest()


def with_cache_marks(prompt: Json) -> Json:
    """`prompt`, with Anthropic's `cache_control` after its system part and at its end.

    The first mark serves other questions with the same system prompt, and the second serves the
    other traces of this one.
    """
    messages = list(prompt["messages"])
    systems = [place for place, each in enumerate(messages) if each.get("role") == "system"]
    for place in {*systems[-1:], len(messages) - 1} if messages else ():
        messages[place] = messages[place] | {"content": _marked(messages[place].get("content"))}
    system = {"system": _marked(prompt["system"])} if prompt.get("system") else {}
    return prompt | {"messages": messages} | system


def _marked(content: object) -> object:
    parts = parts_of(content)
    if not parts or parts[-1].get("type") not in _MARKABLE:
        return content
    return [*parts[:-1], parts[-1] | {"cache_control": {"type": "ephemeral"}}]
