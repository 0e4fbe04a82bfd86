"""What the server side of every wire format shares.

Chat completions is the common form. Each format's `ServedApi` turns its requests into that form,
and its `Encoder` writes a source's chunks as a reply, either event by event or all at the end.
"""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeVar

import msgspec

from asyncstop._wire.api import Json
from asyncstop._wire.conversation import carrying_ids
from asyncstop.sources import Chunk

T = TypeVar("T")
StructT = TypeVar("StructT", bound=msgspec.Struct)
BlockKind = Literal["reasoning", "text", "refusal", "call"]

CLIENT_TOOLS_ONLY = "only tools that the client describes and runs can be voted on"

_MAX_MESSAGE = 1000  # Messages quote the client's own values, which may be of any length.


class ApiError(Exception):
    """An error whose message is safe to show to a client."""

    def __init__(
        self,
        status: int,
        code: str | None,
        message: str,
        *,
        param: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message[:_MAX_MESSAGE])
        self.status, self.code, self.param, self.headers = status, code, param, headers


def invalid(message: str, param: str | None = None) -> ApiError:
    """A 400."""
    return ApiError(400, "invalid_request", message, param=param)


def unsupported(what: str, advice: str, param: str | None = None) -> ApiError:
    """A 400 for a feature that the server does not have."""
    message = f"{what[:100]} is not supported: {advice}."
    return ApiError(400, "unsupported_parameter", message, param=param or what)


def validate(fields: Json, shape: type[T]) -> T:
    """`fields` as a `shape`, or raise a 400 that names the field at fault."""
    try:  # Not strict, as some languages write every number like 100.0.
        return msgspec.convert(fields, shape, strict=False)
    except msgspec.ValidationError as error:
        path = str(error).rpartition("`$.")[2] if "`$." in str(error) else ""
        raise invalid(str(error), path.rstrip("`") or None) from None


def take_apart(
    body: Json, shape: type[StructT], stateful: Mapping[str, str]
) -> tuple[StructT, Json]:
    """Split a request into a `shape` and its other fields. Refuse `stateful` fields with advice."""
    for name, advice in stateful.items():
        if body.get(name):
            raise unsupported(name, advice)
    others = {name: value for name, value in body.items() if name not in shape.__struct_fields__}
    return validate(body, shape), others


def present(**fields: Any) -> Json:
    """The fields that are not None."""
    return {name: value for name, value in fields.items() if value is not None}


def dotted(name: str, options: Json | None) -> Json:
    """The options in a request's field `name`, as fields such as ``reasoning.effort``."""
    return {f"{name}.{option}": value for option, value in (options or {}).items()}


def event(data: Json, name: str | None = None) -> bytes:
    """One server-sent event."""
    line = b"data: " + msgspec.json.encode(data) + b"\n\n"
    return f"event: {name}\n".encode() + line if name else line


class Counts(NamedTuple):
    """The tokens that a reply used. Those read from or written to a cache are part of `prompt`."""

    prompt: int = 0
    output: int = 0
    cache_read: int = 0
    cache_write: int = 0


def message_of(chunk: Chunk) -> Mapping[str, Any] | None:
    """The assistant's message in chat format, if `chunk` ends a reply that calls tools.

    Such a chunk's own text is the calls' canonical form, which is for voting and not for clients.
    """
    payload = chunk.payload
    return payload if isinstance(payload, Mapping) and payload.get("tool_calls") else None


class Encoder(ABC):
    """Writes one reply. Call `add` for each chunk, `end` for each choice, and then `finish`.

    Each returns the bytes to send next. Unless the request asked for a stream, they are empty until
    `finish` returns the complete reply.

    Args:
        body: The request, in the encoder's own format.
        model: The model's name in the reply.
    """

    def __init__(self, body: Json, model: str) -> None:
        self.streamed = bool(body.get("stream"))
        self._model = model
        self._id = uuid.uuid4().hex
        self._created = int(time.time())

    @abstractmethod
    def add(self, chunk: Chunk) -> bytes:
        """The next piece of a choice."""

    def end(self, choice: int, extra: Json | None = None) -> bytes:
        """The end of a choice. The last to end is given the reply's `extra` fields."""
        return b""

    @abstractmethod
    def finish(self, counts: Counts, extra: Json) -> bytes:
        """The end of the reply. `extra` holds top-level fields that the format does not have."""

    @abstractmethod
    def progress(self, extra: Json, *, asked: bool) -> bytes:
        """An event that adds nothing to the reply, but carries `extra`.

        Args:
            asked: Whether the client asked for such events, and so is ready for them.
        """

    @abstractmethod
    def fail(self, error: ApiError) -> bytes:
        """The event that ends a stream with an error."""


@dataclass(slots=True)
class Block:
    """Consecutive output of one kind. A call's `pieces` are its arguments."""

    index: int
    kind: BlockKind
    call_id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockEncoder(Encoder):
    """For formats with one choice, whose reply is blocks that open, grow and close in turn."""

    def __init__(self, body: Json, model: str) -> None:
        super().__init__(body, model)
        self._blocks: list[Block] = []
        self._reason = "stop"
        self._begun = False

    def add(self, chunk: Chunk) -> bytes:
        message = message_of(chunk)
        self._reason = chunk.finish_reason or self._reason
        data = self._begin()
        if chunk.reasoning:
            data += self._write("reasoning", chunk.reasoning, chunk)
        if text := message.get("content") if message else chunk.text:
            data += self._write("refusal" if self._reason == "refusal" else "text", text, chunk)
        if message:
            data += self._write_calls(message, chunk)
        return data

    def _write_calls(self, message: Mapping[str, Any], chunk: Chunk) -> bytes:
        data = b""
        for call, call_id in zip(message["tool_calls"], carrying_ids(message), strict=True):
            data += self._open("call", call_id, call["function"]["name"])
            data += self._write("call", call["function"]["arguments"], chunk)
        return data

    def _write(self, kind: BlockKind, text: str, chunk: Chunk) -> bytes:
        data = b"" if self._blocks and self._blocks[-1].kind == kind else self._open(kind)
        self._blocks[-1].pieces.append(text)
        return data + self._grown(self._blocks[-1], text, chunk) if self.streamed else b""

    def _open(self, kind: BlockKind, call_id: str = "", name: str = "") -> bytes:
        data = self._close()
        self._blocks.append(Block(len(self._blocks), kind, call_id, name))
        return data + self._opened(self._blocks[-1]) if self.streamed else b""

    def _close(self) -> bytes:
        return self._closed(self._blocks[-1]) if self._blocks and self.streamed else b""

    def _begin(self) -> bytes:
        is_first, self._begun = not self._begun, True
        return self._opening() if is_first and self.streamed else b""

    @abstractmethod
    def _opening(self) -> bytes:
        """The events that begin the stream. The methods below give those of one block."""

    @abstractmethod
    def _opened(self, block: Block) -> bytes: ...

    @abstractmethod
    def _grown(self, block: Block, text: str, chunk: Chunk) -> bytes: ...

    @abstractmethod
    def _closed(self, block: Block) -> bytes: ...


class ServedApi(NamedTuple):
    """The server side of one wire format.

    Attributes:
        path: Where it is served, after ``/v1/``.
        to_chat: Translates a request into one for a chat completion, or raises `ApiError`. Fields
            that the format does not define are kept as they are.
        encoder: Writes a reply.
        error_body: The JSON of an error response.
    """

    path: str
    to_chat: Callable[[Json], Json]
    encoder: Callable[[Json, str], Encoder]
    error_body: Callable[[ApiError], Json]
