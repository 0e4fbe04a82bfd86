"""Gathering the items or blocks of other formats into chat messages."""

import base64
from collections.abc import Mapping
from typing import Any

import msgspec

from asyncstop._wire.api import Json

_CARRIES = "--carries-"
_PLAIN_MESSAGE = {"role", "content", "tool_calls", "reasoning_content", "reasoning", "refusal"}
_PLAIN_CALL = {"id", "type", "function", "index"}


def carrying_ids(message: Mapping[str, Any]) -> list[str]:
    """An id for each of the message's tool calls, with the provider's own fields encoded in it.

    Some providers sign a call, as Gemini does, and refuse a conversation that comes back without
    the signature. Other formats have no field for the signature, but every client returns the id.
    """
    of_message = {name: message[name] for name in message.keys() - _PLAIN_MESSAGE}
    ids = []
    for call in message["tool_calls"]:
        of_call = {name: call[name] for name in call.keys() - _PLAIN_CALL}
        packed = base64.urlsafe_b64encode(msgspec.json.encode([of_message, of_call])).decode()
        ids.append(call["id"] + (_CARRIES + packed.rstrip("=") if of_message or of_call else ""))
        of_message = {}
    return ids


def _unpack(call_id: str) -> tuple[str, Json, Json]:
    """Split an id from `carrying_ids` into the provider's id, message fields and call fields."""
    own, _, packed = call_id.partition(_CARRIES)
    try:
        data = base64.urlsafe_b64decode(packed + "==")
        return own, *msgspec.json.decode(data, type=tuple[dict[str, str | list[Json]], Json])
    except (ValueError, RecursionError):
        return call_id, {}, {}


def text_part(text: str, **hints: Any) -> Json:
    """A text part, with those of its prompt-cache hints that are set."""
    return {"type": "text", "text": text} | {name: hint for name, hint in hints.items() if hint}


def as_text(value: str | Json) -> str:
    """`value`, or its JSON if it is an object."""
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


def as_content(parts: list[Json]) -> str | list[Json]:
    """`parts` as one string if they are plain text, which every server and template takes."""
    if all(part.keys() == {"type", "text"} and isinstance(part["text"], str) for part in parts):
        return "\n".join(part["text"] for part in parts)
    return parts


class Conversation:
    """Builds chat messages. One turn's reasoning, text and calls become one message."""

    def __init__(self) -> None:
        self._messages: list[Json] = []
        self._attachments: list[Json] = []

    def say(self, role: str, parts: list[Json]) -> None:
        """Add content. Many chat templates need roles to alternate, so repeats are joined.

        Some also refuse a system message that is not first, so a later one is sent as a user's.
        """
        if role == "system" and self._messages and self._messages[-1]["role"] != "system":
            role = "user"
        if parts:
            self._turn(role)["content"] += parts

    def think(self, reasoning: str) -> None:
        if reasoning:
            self._turn("assistant").setdefault("reasoning_content", []).append(reasoning)

    def call(self, call_id: str, name: str, arguments: str, **hints: Any) -> None:
        call_id, of_message, of_call = _unpack(call_id)
        function = {"name": name, "arguments": arguments}
        call = {"id": call_id, "type": "function", "function": function}
        turn = self._turn("assistant")
        turn |= {name: of_message[name] for name in of_message.keys() - _PLAIN_MESSAGE}
        turn.setdefault("tool_calls", []).append(of_call | hints | call)

    def result(self, call_id: str, parts: list[Json]) -> None:
        """Add a tool's result. Chat allows only text there, so other parts go in a user message."""
        texts = [part for part in parts if part["type"] == "text"]
        self._attachments += [part for part in parts if part["type"] != "text"]
        call_id, _, _ = _unpack(call_id)
        self._messages.append({"role": "tool", "tool_call_id": call_id, "content": texts})

    def messages(self) -> list[Json]:
        """The whole conversation. Call it once."""
        self._attach()
        for message in self._messages:
            if "reasoning_content" in message:
                message["reasoning_content"] = "".join(message["reasoning_content"])
            message["content"] = as_content(message["content"])
            if "tool_calls" in message:
                message["content"] = message["content"] or None
        return self._messages

    def _turn(self, role: str) -> Json:
        self._attach()
        if not self._messages or self._messages[-1]["role"] != role:
            self._messages.append({"role": role, "content": []})
        return self._messages[-1]

    def _attach(self) -> None:
        if self._attachments:
            self._messages.append({"role": "user", "content": self._attachments})
            self._attachments = []
