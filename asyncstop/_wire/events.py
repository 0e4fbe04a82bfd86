"""Server-sent events: cutting bytes into them, and the fields that we read from each.

msgspec skips every field that is not declared here without building it. That, above all for the
`token` and `bytes` of each candidate, is where the decoder's speed comes from.
"""

import json
from typing import Any, Literal

import msgspec

from asyncstop.errors import TraceError
from asyncstop.sources import Chunk

MAX_EVENT_BYTES = 32 * 2**20
"""The last event of a Responses stream repeats every logprob, at about 1.3 KB a token."""


class Candidate(msgspec.Struct, gc=False):
    logprob: float | None = None


class Token(msgspec.Struct, gc=False):
    logprob: float | None = None
    top_logprobs: list[Candidate] | None = None


class Logprobs(msgspec.Struct, gc=False):
    content: list[Token] | None = None
    reasoning_content: list[Token] | None = None
    token_logprobs: list[float | None] | None = None
    top_logprobs: list[dict[str, float | None] | None] | None = None


class Function(msgspec.Struct, gc=False):
    name: str | None = None
    arguments: str | dict[str, Any] | None = None


class ToolCall(msgspec.Struct, gc=False):
    index: int | None = None
    id: str | None = None
    function: Function | None = None
    extra_content: Any = None


class Delta(msgspec.Struct, gc=False):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    refusal: str | None = None
    tool_calls: list[ToolCall] | None = None


class Choice(msgspec.Struct, gc=False):
    index: int | None = 0
    delta: Delta | None = None
    message: Delta | None = None
    text: str | None = None
    logprobs: Logprobs | float | None = None
    top_logprobs: dict[str, float | None] | None = None
    finish_reason: str | None = None


class Usage(msgspec.Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None


class Incomplete(msgspec.Struct, gc=False):
    reason: str | None = None


class Response(msgspec.Struct, gc=False):
    usage: Usage | None = None
    error: Any = None
    incomplete_details: Incomplete | None = None


class Item(msgspec.Struct, gc=False):
    type: str = ""
    call_id: str | None = None
    name: str | None = None
    arguments: Any = None


class Groq(msgspec.Struct, gc=False):
    usage: Usage | None = None
    error: Any = None


class Event(msgspec.Struct, gc=False):
    """An event of any of the three APIs: completions have `choices`, Responses a `type`."""

    choices: list[Choice] | None = None
    usage: Usage | None = None
    error: Any = None
    x_groq: Groq | None = None
    object: str | None = None
    type: str | None = None
    message: Any = None
    code: Any = None
    delta: Any = None
    logprobs: list[Token] | None = None
    item: Item | None = None
    response: Response | None = None


# Nearly every event of a long trace is one scored token and nothing else. These types accept only
# that, so msgspec makes all the checks that `Decoder` would otherwise make in Python.


class _PlainToken(msgspec.Struct, gc=False):
    logprob: float | None
    top_logprobs: list[Candidate]


class _PlainLogprobs(msgspec.Struct, gc=False):
    content: tuple[_PlainToken]
    reasoning_content: None = None


class _PlainDelta(msgspec.Struct, gc=False):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    refusal: None = None
    tool_calls: None = None


class _PlainChoice(msgspec.Struct, gc=False):
    delta: _PlainDelta
    logprobs: _PlainLogprobs
    index: Literal[0] = 0
    text: None = None
    finish_reason: None = None


class _PlainEvent(msgspec.Struct, gc=False):
    choices: tuple[_PlainChoice]
    usage: None = None
    error: None = None
    x_groq: None = None


_decode = msgspec.json.Decoder(Event).decode
_decode_plain = msgspec.json.Decoder(_PlainEvent).decode


def plain_tokens(events: list[bytes]) -> Chunk | None:
    """The leading events that are each one scored token and nothing else, as one chunk."""
    text = reasoning = ""
    rows, sampled = [], []
    try:
        for data in events:
            (choice,) = _decode_plain(data).choices
            delta, (token,) = choice.delta, choice.logprobs.content
            text += delta.content or ""
            reasoning += delta.reasoning or delta.reasoning_content or ""
            rows.append([candidate.logprob for candidate in token.top_logprobs])
            sampled.append(token.logprob)
    except (ValueError, RecursionError):
        pass  # The rest go the general way, which also reports any that are malformed.
    return Chunk(text, rows, len(rows), reasoning, sampled) if rows else None


def parse(data: bytes) -> Event:
    """Read one event's JSON. Raises ValueError or RecursionError if it is malformed."""
    try:
        return _decode(data)
    except msgspec.DecodeError:
        # Servers written in Python send NaN and -Infinity, which strict JSON forbids.
        event = msgspec.convert(json.loads(data.decode()), Event)
        msgspec.json.encode(event)  # Refuses lone surrogates, which nothing could print or store.
        return event


class Splitter:
    """Cuts a byte stream into the data of its events, wherever the reads happen to end.

    Only CR and LF end a line: `str.splitlines` would also cut a JSON string at U+2028.
    """

    def __init__(self) -> None:
        self._line = bytearray()
        self._data: bytearray | None = None
        self._after_cr = False

    def feed(self, data: bytes) -> list[bytes]:
        """The events that `data` completes. Raises TraceError past `MAX_EVENT_BYTES`."""
        if self._after_cr or 13 in data:
            rest = data.removeprefix(b"\n") if self._after_cr else data
            self._after_cr = data.endswith(b"\r")
            data = rest.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        events = []
        start, size = 0, len(data)
        while (end := data.find(10, start)) >= 0:
            is_whole = not self._line and self._data is None and end + 1 < size
            if is_whole and data[end + 1] == 10 and data[start : start + 5] == b"data:":
                events.append(data[start + 5 : end])
                if (start := end + 2) == size:
                    return events
                continue
            line, start = bytes(self._line) + data[start:end], end + 1
            self._line.clear()
            if line.startswith(b"data:"):
                self._data = self._data or bytearray()
                self._data += line[5:] + b"\n"
            elif not line and self._data is not None:
                events.append(bytes(self._data))
                self._data = None
        if start < size or self._data:
            self._line += data[start:]
            check_size(len(self._line) + len(self._data or b""))
        return events


def check_size(size: int) -> None:
    if size > MAX_EVENT_BYTES:
        raise TraceError(f"The server sent an event of over {MAX_EVENT_BYTES >> 20} MiB")
