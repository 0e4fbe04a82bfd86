"""Buffers one reply while a decoder reads it, in any format."""

import json
from dataclasses import dataclass, field
from typing import Any

import msgspec

from asyncstop._tool_calls import canonical_tool_calls
from asyncstop.errors import TraceError
from asyncstop.sources import Chunk, Finish, estimate_tokens

MAX_HELD_CHARACTERS = 16_000_000
"""Limits buffered text and tool arguments, which the engine's own size limit cannot see."""


class Alternative(msgspec.Struct, gc=False):
    logprob: float | None = None


class Token(msgspec.Struct, gc=False):
    """A sampled token, and the likeliest alternatives to it."""

    logprob: float | None = None
    top_logprobs: list[Alternative] | None = None


class PromptDetails(msgspec.Struct, gc=False):
    """The parts of a prompt's token count that OpenAI's two formats tell apart."""

    cached_tokens: int | None = None
    cache_write_tokens: int | None = None


def count_piece(characters: int) -> int:
    """Estimate the tokens in one event from its length. A short piece is nearly always one."""
    return estimate_tokens(characters) if characters > 16 else 1 if characters else 0


class Draft(Chunk, frozen=True):
    """A chunk of a reply that may yet call a tool. Its `text` is empty.

    Attributes:
        draft: The next part of the prose, for display and not for voting. If no call follows, the
            last chunk repeats all the prose as its `text`.
    """

    draft: str = ""


class ReplyBuffer:
    """Joins the consecutive events of one choice into chunks.

    Args:
        choice: Which of the request's choices this is.
        tools: Whether the model may call a tool. Its text is then held until the end, because
            prose that turns out to precede a call must stay out of the vote.
        ready: The list to which chunks are added.

    Attributes:
        reason: Why the reply ended, once the server has said.
        tokens: Our own count of its output, or the server's running count.
        send_back: Fields besides the tool calls that the next turn's assistant message must have.
        reasoning_field: The field of that message in which the server wants its reasoning.
    """

    def __init__(self, choice: int, tools: bool, ready: list[Chunk]) -> None:
        self.choice = choice
        self.reason: Finish | None = None
        self.tokens = 0
        self.send_back: dict[str, Any] = {}
        self.reasoning_field: str | None = None
        self._ready = ready
        self._tools = tools
        self._prose: list[str] = []
        self._thoughts: list[str] = []
        self._refusal = ""
        self._calls: list[_Call] = []
        self._latest_call: dict[int | None, _Call] = {}  # By the index that the server gave it.
        self._held_size = 0
        # The chunk being gathered.
        self._size = 0
        self._running_count: int | None = None
        self._text = self._reasoning = ""
        self._rows: list[list[float | None]] = []
        self._sampled: list[float | None] = []

    def add_scored(self, text: str, reasoning: str, unseen: str, tokens: list[Token]) -> None:
        """Like `add`, with the logprobs in the shape that OpenAI's formats share."""
        rows = [[each.logprob for each in token.top_logprobs or ()] for token in tokens]
        self.add(text, reasoning, unseen, rows, [token.logprob for token in tokens])

    def add(
        self,
        text: str = "",
        reasoning: str = "",
        unseen: str = "",
        rows: list[list[float | None]] | None = None,
        sampled: list[float | None] | None = None,
    ) -> None:
        """Gather one event's output. `unseen` is output that counts but is not passed on."""
        tokens = len(rows) if rows else count_piece(len(text) + len(reasoning) + len(unseen))
        if not tokens:
            return
        # Never merge scored with unscored output, or reasoning with answer: the run must be able to
        # detect a server that scores only one of the two.
        if self._size and (bool(rows), not reasoning) != (bool(self._rows), not self._reasoning):
            self.flush()
        self._text += text
        self._reasoning += reasoning
        if rows:
            self._rows += rows
            self._sampled += sampled or ()
        self._size += tokens
        self.tokens += tokens

    def add_call(
        self, index: int | None, id: str | None, name: str | None, arguments: Any, extra: Any = None
    ) -> str:
        """Add a fragment of a tool call, and give its arguments as text."""
        if not isinstance(arguments, str):
            arguments = "" if arguments is None else msgspec.json.encode(arguments).decode()
        self.hold(len(arguments) + 64 * bool(name))
        call = self._latest_call.get(index)
        if call is None or call.is_ended_by(id, name, arguments):
            call = self._latest_call[index] = _Call(name or (call.name if call else ""))
            self._calls.append(call)
        call.id, call.name, call.extra = call.id or id, call.name or name or "", extra or call.extra
        if arguments:
            call.arguments.append(arguments)
        return str(arguments)

    def count(self, tokens: int) -> None:
        """Record the server's running count, so that a cancelled reply's count is exact."""
        if tokens > 0:
            self._running_count = self.tokens = tokens

    def refuse(self, text: str) -> None:
        """Add to the model's refusal, which is buffered so that it is not read as an answer."""
        self.hold(len(text))
        self._refusal += text

    def finish(self, reason: Finish) -> None:
        """Record a finish reason. If there are several, one that means incomplete wins."""
        if not self.reason or not reason.is_complete:
            self.reason = reason

    def hold(self, size: int) -> None:
        """Count characters that are kept until the end of the turn."""
        self._held_size += size
        if self._held_size > MAX_HELD_CHARACTERS:
            raise TraceError(f"The reply passed {MAX_HELD_CHARACTERS:,} characters")

    def flush(self) -> None:
        """Make a chunk of what has been gathered."""
        counted, self._running_count = self._running_count, None
        if not (self._size or counted):
            return
        text, reasoning = self._text, self._reasoning
        output = self._rows or None, self._size, reasoning, self._sampled or None
        self._size, self._text, self._reasoning, self._rows, self._sampled = 0, "", "", [], []
        if not self._tools:
            self._ready.append(Chunk(text, *output, output_tokens=counted, choice=self.choice))
            return
        draft = Draft("", *output, output_tokens=counted, choice=self.choice, draft=text)
        self._ready.append(draft)
        self._prose.append(text)
        self._thoughts.append(reasoning)
        self.hold(len(text) + len(reasoning))

    def ending(self) -> tuple[str, Finish, dict[str, Any] | None]:
        """The last chunk's text, finish reason and payload.

        Raises:
            TraceError: The reply is incomplete, or has a malformed tool call.
        """
        if not self.reason:
            raise TraceError("The stream ended with no finish reason, so the reply is incomplete")
        prose = "".join(self._prose)
        if self._refusal:
            return prose + self._refusal, Finish.REFUSAL, None
        if not self._calls or not self.reason.is_complete:
            return prose, self.reason, None
        if not all(call.name for call in self._calls):
            raise TraceError("A tool call has no name")
        text = canonical_tool_calls((call.name, "".join(call.arguments)) for call in self._calls)
        calls = [call.as_chat(position) for position, call in enumerate(self._calls)]
        message = {"role": "assistant", "content": prose or None, "tool_calls": calls}
        if self.reasoning_field and any(self._thoughts):
            message[self.reasoning_field] = "".join(self._thoughts)
        return text, Finish.TOOL_CALLS, message | self.send_back


@dataclass(slots=True)
class _Call:
    """A tool call, from its fragments so far."""

    name: str
    id: str | None = None
    arguments: list[str] = field(default_factory=list)
    extra: Any = None

    def is_ended_by(self, id: str | None, name: str | None, arguments: str) -> bool:
        """Whether this fragment starts another call.

        Some servers give every call the same index, or none, and some of those send no ids either.
        """
        if name and ((id and self.id not in (None, id)) or self.name not in ("", name)):
            return True
        is_closed = self.arguments and self.arguments[-1].rstrip().endswith("}")
        if not is_closed or not arguments.lstrip().startswith("{"):
            return False
        try:
            json.loads("".join(self.arguments))
        except (ValueError, RecursionError):
            return False
        return True

    def as_chat(self, position: int) -> dict[str, Any]:
        function = {"name": self.name, "arguments": "".join(self.arguments) or "{}"}
        call = {"id": self.id or f"call_{position}", "type": "function", "function": function}
        return call | ({"extra_content": self.extra} if self.extra else {})
