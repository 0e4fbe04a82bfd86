"""The parts of a request that help where the upstream knows them, and that it can do without.

Clients send these unasked: the Agents SDK sets a reasoning effort, and Anthropic's users mark
their prompts for caching. An upstream that refuses one is asked again without it.
"""

from collections.abc import Iterator, Set
from dataclasses import replace

from asyncstop._wire.serving import Json
from asyncstop.gateway._request import Chat

_SETTINGS = frozenset(
    {
        "cache_control",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
        "reasoning_effort",
        "thinking",
        "verbosity",
    }
)
_MARKS = frozenset({"cache_control", "prompt_cache_breakpoint", "reasoning_content"})
"""These sit on messages, their parts and their calls, and on tools."""

_LISTS = ("content", "tool_calls")


def hints_in(chat: Chat) -> set[str]:
    """The names of the hints that `chat` has."""
    marked = _marked([*chat.messages, *chat.settings.get("tools", ())])
    return set(_SETTINGS.intersection(chat.settings)).union(*(_MARKS & o.keys() for o in marked))


def without(chat: Chat, names: Set[str]) -> Chat:
    """`chat` less these hints, which it then lists as ignored."""
    settings = {name: value for name, value in chat.settings.items() if name not in names}
    if "tools" in settings:
        settings["tools"] = _unmarked(settings["tools"], names)
    messages = _unmarked(chat.messages, names)
    return replace(chat, messages=messages, settings=settings, ignored=chat.ignored + sorted(names))


def _marked(objects: list[Json]) -> Iterator[Json]:
    for each in objects:
        yield each
        for name in _LISTS:
            if isinstance(inner := each.get(name), list):
                yield from (item for item in inner if isinstance(item, dict))


def _unmarked(objects: list[Json], names: Set[str]) -> list[Json]:
    def strip(each: Json) -> Json:
        return {name: value for name, value in each.items() if name not in names}

    stripped = [strip(each) for each in objects]
    for each in stripped:
        for name in _LISTS:
            if isinstance(inner := each.get(name), list):
                each[name] = [strip(item) if isinstance(item, dict) else item for item in inner]
    return stripped
