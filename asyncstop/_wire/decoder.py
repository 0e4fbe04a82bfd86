"""The one decoder under every transport: bytes or parsed events in, chunks out, and no I/O."""

from collections.abc import Sequence
from typing import Any

import msgspec

from asyncstop._wire.events import (
    Choice,
    Event,
    Splitter,
    Token,
    check_size,
    parse,
    plain_tokens,
)
from asyncstop._wire.faults import TransientError, explain, quote, status_error
from asyncstop._wire.tools import ToolCalls
from asyncstop.errors import AsyncstopError, SetupError, TraceError
from asyncstop.sources import FAULTS, TRUNCATED, Chunk, estimate_tokens

MAX_HELD_CHARACTERS = 16_000_000
"""Text and tool arguments that wait here for the end of a turn escape the controller's limit."""


class Decoder:
    """Decodes one reply from the chat completions, legacy completions or Responses API.

    Call `feed` (or `feed_event`) until `done` is set or the input runs out, then `end`. A failure
    is raised by `end`, so the output that came before it is still accounted for.

    Args:
        tools: Whether the model may call a tool. Its text is then held until the end, because
            prose that turns out to precede a call must stay out of the vote.
        secrets: What to remove from any words of the server's that an error quotes.

    Attributes:
        done: Whether there is nothing more to read.
        finish_reason: Why the reply ended, once the server has said.
    """

    def __init__(self, *, tools: bool = False, secrets: Sequence[str] = ()) -> None:
        self.done = False
        self.finish_reason: str | None = None
        self._secrets = secrets
        self._error: AsyncstopError | None = None
        self._splitter: Splitter | None = None
        self._body = bytearray()
        self._calls = ToolCalls()
        self._held: list[str] | None = [] if tools else None
        self._held_size = 0
        self._refused = False
        self._has_output = False
        self._expect_plain = not tools
        self._prompt_tokens: int | None = None
        self._output_tokens: int | None = None
        # The chunk being gathered: consecutive events of one read and of the same kind.
        self._kind = -1
        self._text = ""
        self._reasoning = ""
        self._rows: list[list[float | None]] = []
        self._sampled: list[float | None] = []
        self._tokens = 0
        self._chunks: list[Chunk] = []

    def feed(self, data: bytes) -> list[Chunk]:
        """Decode the next bytes of the response body."""
        try:
            splitter = self._splitter
            events = splitter.feed(data) if splitter else self._begin(data)
            if self._expect_plain and (chunk := plain_tokens(events)):
                self._has_output = True
                if chunk.tokens == len(events):
                    return [chunk]
                self._chunks.append(chunk)
                del events[: chunk.tokens]
            for payload in map(bytes.strip, events):
                if payload == b"[DONE]":
                    self.done = True
                elif payload:
                    self._read(parse(payload))
                if self.done:
                    break
        except (AsyncstopError, ValueError, RecursionError) as error:
            self._fail(error)
        return self._take()

    def feed_event(self, event: dict[str, Any]) -> list[Chunk]:
        """Decode an event that an SDK has already parsed."""
        try:
            self._read(msgspec.convert(event, Event))
        except (AsyncstopError, ValueError) as error:
            self._fail(error)
        return self._take()

    def end(self) -> list[Chunk]:
        """The last chunks, with the finish reason, the usage and any tool call.

        Raises:
            TraceError: The reply was malformed, held an error or had no finish reason.
            SetupError: It was no API reply at all, or its error is the request's fault.
        """
        chunks = []
        if self._body:
            self._splitter = Splitter()
            whole = bytes(self._body).replace(b"\r", b" ").replace(b"\n", b" ")
            chunks = self.feed(b"data:" + whole + b"\n\n")
        elif self._splitter and not self.done:
            finished = self.finish_reason is not None
            chunks = self.feed(b"\n\n")
            if finished and isinstance(self._error, _Malformed):
                self._error = None  # Cut within the usage, with the reply itself complete.
        if self._error:
            raise self._error
        if not self.finish_reason:
            raise TraceError("The stream ended with no finish reason, so the reply is incomplete")
        reason = "refusal" if self._refused else self.finish_reason
        text, payload = "".join(self._held or ()), None
        if self._calls and reason not in TRUNCATED and reason not in FAULTS:
            text, payload = self._calls.finish(text)
        last = Chunk(
            text,
            tokens=0,
            prompt_tokens=self._prompt_tokens,
            output_tokens=self._output_tokens,
            finish_reason=reason,
            payload=payload,
        )
        return [*chunks, last]

    def _begin(self, data: bytes) -> list[bytes]:
        """Tell events from one JSON document, which is how some servers answer `stream: true`."""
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

    def _read(self, event: Event) -> None:
        if event.error:
            raise self._server_error(event.error)
        if event.choices:
            for choice in event.choices:
                if not choice.index:
                    self._read_choice(choice)
        elif event.type == "error" or event.object == "error":
            raise self._server_error({"message": event.message, "code": event.code})
        elif event.type:
            self._read_responses(event, event.type)
        if event.x_groq:
            if event.x_groq.error:
                raise self._server_error(event.x_groq.error)
            event.usage = event.usage or event.x_groq.usage
        if usage := event.usage:
            # A count of zero is a placeholder, and would wipe out our own.
            if (prompt := usage.prompt_tokens or usage.input_tokens or 0) > 0:
                self._prompt_tokens = prompt
            if (output := usage.completion_tokens or usage.output_tokens or 0) > 0:
                self._output_tokens, self._expect_plain = output, False

    def _read_choice(self, choice: Choice) -> None:
        text, reasoning, unseen = choice.text or "", "", ""
        if delta := choice.delta or choice.message:
            text = delta.content or text
            reasoning = delta.reasoning or delta.reasoning_content or ""
            if delta.refusal:
                self._refused, text = True, text + delta.refusal
            for call in delta.tool_calls or ():
                name = call.function.name if call.function else None
                arguments = self._arguments(call.function.arguments if call.function else None)
                self._calls.add(call.index, call.id, name, arguments, call.extra_content)
                unseen += arguments or " "
                self._hold(len(arguments) + 64 * bool(name))
        scores = choice.logprobs
        if scores is None:
            self._add(text, reasoning, unseen, [], [])
        elif isinstance(scores, float):
            row = list((choice.top_logprobs or {}).values())
            self._add(text, reasoning, unseen, [row], [scores])
        elif scores.reasoning_content:
            self._add_tokens(
                text, reasoning, unseen, scores.reasoning_content + (scores.content or [])
            )
        elif scores.content:
            self._add_tokens(text, reasoning, unseen, scores.content)
        else:
            sampled = scores.token_logprobs or []
            rows = [list((top or {}).values()) for top in scores.top_logprobs or ()]
            self._add(text, reasoning, unseen, rows or [[] for _ in sampled], sampled)
        reason = choice.finish_reason
        if reason and (not self.finish_reason or reason in FAULTS or reason in TRUNCATED):
            self.finish_reason = reason

    def _read_responses(self, event: Event, kind: str) -> None:
        delta = event.delta if isinstance(event.delta, str) else ""
        if kind == "response.output_text.delta":
            self._add_tokens(delta, "", "", event.logprobs or [])
        elif kind in ("response.reasoning_text.delta", "response.reasoning_summary_text.delta"):
            self._add("", delta, "", [], [])
        elif kind == "response.function_call_arguments.delta":
            self._add("", "", delta, [], [])
        elif kind == "response.refusal.delta":
            self._refused = True
            self._add(delta, "", "", [], [])
        elif kind == "response.output_item.done":
            if (item := event.item) and item.type == "function_call":
                arguments = self._arguments(item.arguments)
                self._hold(len(arguments) + 64)
                self._calls.add(None, item.call_id, item.name, arguments)
        elif kind == "response.failed":
            raise self._server_error(event.response and event.response.error)
        elif kind in ("response.completed", "response.incomplete"):
            self.done = True
            self.finish_reason = "tool_calls" if self._calls else "stop"
            event.usage = event.response.usage if event.response else None
            if kind == "response.incomplete":
                details = event.response.incomplete_details if event.response else None
                reason = details.reason if details else None
                self.finish_reason = (
                    "length" if reason in TRUNCATED else reason if reason in FAULTS else "error"
                )

    @staticmethod
    def _arguments(arguments: Any) -> str:
        if arguments is None or isinstance(arguments, str):
            return arguments or ""
        return msgspec.json.encode(arguments).decode()

    def _add_tokens(self, text: str, reasoning: str, unseen: str, tokens: list[Token]) -> None:
        rows, sampled = [], []
        for token in tokens:
            rows.append([candidate.logprob for candidate in token.top_logprobs or ()])
            sampled.append(token.logprob)
        self._add(text, reasoning, unseen, rows, sampled)

    def _add(
        self,
        text: str,
        reasoning: str,
        unseen: str,
        rows: list[list[float | None]],
        sampled: list[float | None],
    ) -> None:
        """Gather one event's output. `unseen` is output that counts but is not passed on."""
        tokens = len(rows)
        if not tokens:
            size = len(text) + len(reasoning) + len(unseen)
            if not size:
                return
            tokens = 1 if size <= 16 else estimate_tokens(size)
        if text and self._held is not None:
            self._held.append(text)
            self._hold(len(text))
            text = ""
        # Never merge scored with unscored, or reasoning with answer: the controller has to see
        # a server that scores only one of the two.
        kind = (2 if rows else 0) + (1 if reasoning else 0)
        if self._tokens and kind != self._kind:
            self._flush()
        if self._tokens:
            self._text += text
            self._reasoning += reasoning
            self._rows += rows
            self._sampled += sampled
            self._tokens += tokens
        else:
            self._kind, self._text, self._reasoning = kind, text, reasoning
            self._rows, self._sampled, self._tokens = rows, sampled, tokens
        if self._output_tokens:
            self._output_tokens += tokens

    def _hold(self, size: int) -> None:
        self._held_size += size
        if self._held_size > MAX_HELD_CHARACTERS:
            raise TraceError(f"The reply passed {MAX_HELD_CHARACTERS:,} characters")

    def _flush(self) -> None:
        self._chunks.append(
            Chunk(
                self._text,
                self._rows or None,
                self._tokens,
                self._reasoning,
                self._sampled or None,
                None,
                self._prompt_tokens,
                self._output_tokens,
            )
        )
        self._tokens = 0
        self._has_output = True
        self._expect_plain = bool(self._rows) and self._held is None and not self._output_tokens

    def _take(self) -> list[Chunk]:
        if self._tokens:
            self._flush()
        chunks, self._chunks = self._chunks, []
        return chunks

    def _server_error(self, error: Any) -> AsyncstopError:
        message = quote(explain(error), self._secrets)
        if self._has_output or self._tokens:
            return TraceError(f"The server failed in mid-stream: {message}")
        fields = error if isinstance(error, dict) else {}
        for status in (fields.get("code"), fields.get("http_status_code")):
            if isinstance(status, int) and 400 <= status < 600:
                return status_error(status, message)
        return TransientError(f"The server failed before the first token: {message}")

    def _fail(self, error: Exception) -> None:
        self.done = True
        self._body.clear()
        if isinstance(error, AsyncstopError):
            self._error = error
        else:
            self._error = _Malformed(f"The server sent a bad event: {quote(error, self._secrets)}")


class _Malformed(TraceError):
    pass
