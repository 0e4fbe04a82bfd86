"""What the formats' decoders share: bytes or parsed events in, chunks out.

The decoders are fast because msgspec skips every field that a struct does not declare, above all
the `token` and `bytes` of each logprob candidate.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Generic, TypeVar

import msgspec

from asyncstop._wire.faults import in_stream_error, quote
from asyncstop._wire.reply import ReplyBuffer
from asyncstop.errors import AsyncstopError, SetupError, TraceError
from asyncstop.sources import Chunk, Finish

MAX_EVENT_BYTES = 32 * 2**20
"""The largest event. A Responses stream's last one repeats every logprob, at 1.3 KB a token."""

_BACKLOG = 16
"""A first read with more events than this is long enough to try the fast path on."""

EventT = TypeVar("EventT")


class WireDecoder(ABC, Generic[EventT]):
    """Decodes the response to one request. A subclass reads the events of its format.

    Call `feed` (or `feed_event`) until `done` is set or the input runs out, then `end`. A failure
    is raised by `end`, so the output that came before it is still accounted for.

    Args:
        tools: Whether the model may call a tool.
        n: How many choices were asked for.
        secrets: Strings to redact from server messages that an error quotes.

    Attributes:
        done: Whether there is nothing more to read.
        finished: Whether every choice has ended, so that only the usage is still to come.
        replies: The choices that the server has begun, by index.
        prompt_tokens: The server's count, once it has given one. Likewise `output_tokens`,
            `cache_read_tokens`, `cache_write_tokens` and `long_write_tokens`.
        limit: Set it to the request's token limit if the server may not say when a reply hits it.
        first_event: The raw first event, which identifies the server program.
        events: Set it to a list to keep every raw event, which is slower.
    """

    _parser: msgspec.json.Decoder[EventT]

    def __init__(
        self,
        *,
        tools: bool = False,
        n: int = 1,
        secrets: Sequence[str] = (),
    ) -> None:
        self.done = self.finished = False
        self.replies: dict[int, ReplyBuffer] = {}
        self.prompt_tokens: int | None = None
        self.output_tokens: int | None = None
        self.cache_read_tokens: int | None = None
        self.cache_write_tokens: int | None = None
        self.long_write_tokens: int | None = None
        self.limit: int | None = None
        self.first_event: bytes | dict[str, Any] | None = None
        self.events: list[bytes | dict[str, Any]] | None = None
        self._tools = tools
        self._n = n
        self._secrets = secrets
        self._error: AsyncstopError | None = None
        self._splitter: Splitter | None = None
        self._body = bytearray()
        self._ready: list[Chunk] = []
        self._has_new_counts = False
        # A subclass may set this fast path while a single reply's events all have one shape. It
        # removes the leading events that it can decode from the list, and returns them as one
        # chunk.
        self._fast_path: Callable[[list[bytes]], Chunk | None] | None = None

    def feed(self, data: bytes) -> list[Chunk]:
        """Decode the next bytes of the response body."""
        try:
            splitter = self._splitter
            events = splitter.feed(data) if splitter else self._begin(data)
            if not self.replies and len(events) > _BACKLOG:
                self._read_all([events.pop(0), events.pop(0)])  # The role, and a first token.
                self._flush()
            fast_path = None if self.done or self.events is not None else self._fast_path
            if fast_path and (chunk := fast_path(events)):
                self.replies[0].tokens += chunk.tokens or 0
                self.output_tokens = chunk.output_tokens or self.output_tokens
                if not events and not self._ready:
                    return [chunk]
                self._ready.append(chunk)
            self._read_all(events)
            self._flush()
        except (AsyncstopError, ValueError, RecursionError) as error:
            self._fail(error)
        return self._take()

    def feed_event(self, event: dict[str, Any]) -> list[Chunk]:
        """Decode an event, or a complete response, that an SDK has already parsed."""
        self._note(event)
        try:
            self._read(msgspec.convert(event, self._parser.type))
            self._flush()
        except (AsyncstopError, ValueError) as error:
            self._fail(error)
        return self._take()

    def close(self) -> list[Chunk]:
        """Decode what is left once the input has run out. `end` does this if it was not done.

        Raises:
            TraceError: The response was malformed, or held an error.
            SetupError: It was not an API response, or its error is the request's fault.
        """
        chunks = [] if self.done else self._read_the_rest()
        self.done = True
        if self._error:
            raise self._error
        return chunks

    def end(self) -> list[Chunk]:
        """The last chunks: for each choice, its finish reason, its usage and any tool call.

        Raises:
            AsyncstopError: As for `close`, or no choice came to its end.
        """
        chunks = self.close()
        replies = [reply for _, reply in sorted(self.replies.items())] or [self._reply(0)]
        failures = []
        for reply, output_tokens in zip(replies, self._output_counts(replies), strict=True):
            try:
                text, reason, payload = reply.ending()
            except TraceError as error:
                failures.append(error)
                text, reason, payload = "", Finish.ERROR, None
            used = output_tokens or reply.tokens
            if reason.is_complete and payload is None and self.limit and used >= self.limit:
                reason = Finish.LENGTH
            last = Chunk(
                text, tokens=0, finish_reason=reason.value, payload=payload, choice=reply.choice
            )
            chunks.append(self._with_counts(last, output_tokens))
        if len(failures) == len(replies):
            raise failures[0]
        return chunks

    @abstractmethod
    def _read(self, event: EventT) -> None:
        """Pass what one event holds to its reply, and to `_count`."""

    def _read_all(self, events: list[bytes]) -> None:
        for data in map(bytes.strip, events):
            if self.done:
                break
            if data == b"[DONE]":
                self.done = True
            elif data:
                self._note(data)
                self._read(parse(data, self._parser))

    def _note(self, event: bytes | dict[str, Any]) -> None:
        self.first_event = self.first_event or event
        if self.events is not None:
            self.events.append(event)

    def _reply(self, index: int) -> ReplyBuffer:
        if index not in self.replies:
            self.replies[index] = ReplyBuffer(index, self._tools, self._ready)
        return self.replies[index]

    def _finish(self, reply: ReplyBuffer, reason: str) -> None:
        reply.finish(Finish.of(reason))
        self.finished = sum(bool(each.reason) for each in self.replies.values()) == self._n

    def _count(
        self, prompt: int | None, output: int | None, read: int | None, written: int | None
    ) -> None:
        """Note the server's counts. A zero is a placeholder, and must not replace our own count."""
        if prompt and prompt > 0:
            self.prompt_tokens, self._has_new_counts = prompt, True
        if output and output > 0:
            self.output_tokens, self._has_new_counts = output, True
        if read is not None:
            self.cache_read_tokens = max(read, self.cache_read_tokens or 0)
        if written is not None:
            self.cache_write_tokens = max(written, self.cache_write_tokens or 0)

    def _output_counts(self, replies: list[ReplyBuffer]) -> Sequence[int | None]:
        """Each reply's share of the server's count, in proportion to our own counts."""
        if self.output_tokens is None:
            return [None] * len(replies)
        left, weight, shares = self.output_tokens, sum(max(r.tokens, 1) for r in replies), []
        for reply in replies:
            shares.append(round(left * max(reply.tokens, 1) / weight))
            left, weight = left - shares[-1], weight - max(reply.tokens, 1)
        return shares

    def _server_error(self, error: Any) -> AsyncstopError:
        has_output = any(reply.tokens for reply in self.replies.values())
        return in_stream_error(error, has_output=has_output, secrets=self._secrets)

    def _begin(self, data: bytes) -> list[bytes]:
        """Detect whether the body is events or one JSON document, as some servers never stream."""
        if not self._body:
            data = data.lstrip(b" \t\r\n\xef\xbb\xbf")
            if data.startswith(b"<"):
                raise SetupError("The server sent a web page. Check the base URL.")
            if data and not data.startswith(b"{"):
                self._splitter = Splitter()
                return self._splitter.feed(data)
        self._body += data
        check_size(len(self._body))
        return []

    def _read_the_rest(self) -> list[Chunk]:
        if self._body:
            self._splitter = Splitter()
            whole = bytes(self._body).replace(b"\r", b" ").replace(b"\n", b" ")
            return self.feed(b"data:" + whole + b"\n\n")
        if not self._splitter:
            return []
        finished = self.finished
        chunks = self.feed(b"\n\n")
        if finished and isinstance(self._error, _Malformed):
            self._error = None  # Only the usage event was cut off; the reply is complete.
        return chunks

    def _flush(self) -> None:
        for reply in self.replies.values():
            reply.flush()

    def _take(self) -> list[Chunk]:
        chunks = self._ready.copy()
        self._ready.clear()
        if self._has_new_counts and chunks:
            # Pass counts on early: a trace that is cancelled gets no others.
            self._has_new_counts = False
            output = self.output_tokens if self._n == 1 else chunks[-1].output_tokens
            chunks[-1] = self._with_counts(chunks[-1], output)
        return chunks

    def _with_counts(self, chunk: Chunk, output_tokens: int | None) -> Chunk:
        return msgspec.structs.replace(
            chunk,
            prompt_tokens=self.prompt_tokens,
            output_tokens=output_tokens,
            cache_read_tokens=self.cache_read_tokens,
            cache_write_tokens=self.cache_write_tokens,
            long_cache_write_tokens=self.long_write_tokens,
        )

    def _fail(self, error: Exception) -> None:
        self.done = True
        self._body.clear()
        if isinstance(error, AsyncstopError):
            self._error = error
        else:
            self._error = _Malformed(f"The server sent a bad event: {quote(error, self._secrets)}")
        with suppress(TraceError):  # Ignore the size limit: the reply has already failed.
            self._flush()


class _Malformed(TraceError):
    pass


def parse(data: bytes, parser: msgspec.json.Decoder[EventT]) -> EventT:
    """Read one event's JSON. Raises ValueError or RecursionError if it is malformed."""
    try:
        return parser.decode(data)
    except msgspec.DecodeError:
        # Servers written in Python send NaN and -Infinity, which strict JSON forbids.
        event: EventT = msgspec.convert(json.loads(data.decode()), parser.type)
        msgspec.json.encode(event)  # Refuses lone surrogates, which nothing could print or store.
        return event


class Splitter:
    """Splits a byte stream into the data of its events, across any read boundaries.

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
            is_complete = not self._line and self._data is None and end + 1 < size
            if is_complete and data[end + 1] == 10 and data[start : start + 5] == b"data:":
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


_ANY_EVENT = msgspec.json.Decoder(dict[str, Any])


def token_texts(events: list[bytes | dict[str, Any]]) -> dict[str, Any]:
    """The payload for `TraceRequest.token_texts`, from a reply's chat or Responses events.

    It holds the text of each token and of its alternatives, which the decoders skip for speed.
    """
    tokens: list[dict[str, Any]] = []
    for each in events:
        event = parse(each, _ANY_EVENT) if isinstance(each, bytes) else each
        if event.get("type") == "response.output_text.delta":
            tokens += event.get("logprobs") or ()
        for choice in event.get("choices") or ():
            if isinstance(logprobs := choice.get("logprobs"), dict):
                tokens += logprobs.get("content") or ()
    return {"logprobs": tokens}
