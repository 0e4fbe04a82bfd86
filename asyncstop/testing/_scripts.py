"""Replies that a test writes in advance, for a `Scripted` source or a `LoopbackServer`."""

import asyncio
import json
import re
from collections.abc import AsyncGenerator, AsyncIterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal, final, get_args

import anyio

from asyncstop.sources import Chunk, TraceRequest

Fault = Literal["disconnect", "silence", "break", "unfinished", "error"]


@final
@dataclass(frozen=True, slots=True)
class Script:
    """One scripted trace: `tokens` tokens over `seconds`, with `text` on the last.

    Attributes:
        seconds: How long it takes; ``math.inf`` for a trace that never ends.
        confidence: Every token's confidence, or each one's, which then sets `tokens`.
        finish_reason: ``"length"`` makes it truncated.
        error: Raised in place of finishing.
    """

    text: str = ""
    tokens: int = 1
    seconds: float = 0.0
    confidence: float | Sequence[float] = 10.0
    finish_reason: str = "stop"
    error: Exception | None = None


@final
class Scripted:
    """A source whose trace `i` plays ``scripts[i]``, starting over when they run out.

    A plain string is a trace that returns that text at once.

    Attributes:
        requests: Every request so far.
        open: The indices of the streams that are open now.
        most_open: The most that have been open at once.
    """

    def __init__(self, scripts: Sequence[Script | str]) -> None:
        if isinstance(scripts, str) or not scripts:
            raise ValueError(f"scripts must be a list of one or more traces, not {scripts!r}")
        self._scripts = [Script(s) if isinstance(s, str) else s for s in scripts]
        self.requests: list[TraceRequest] = []
        self.open: list[int] = []
        self.most_open = 0

    async def __call__(self, request: TraceRequest) -> AsyncIterator[Chunk]:
        script = self._scripts[request.index % len(self._scripts)]
        levels = script.confidence
        if not isinstance(levels, Sequence):
            levels = [levels] * script.tokens
        self.requests.append(request)
        self.open.append(request.index)
        self.most_open = max(self.most_open, len(self.open))
        try:
            for count, level in enumerate(levels, 1):
                await anyio.sleep(script.seconds / len(levels))
                rows = [[-level] * request.top_logprobs] if request.top_logprobs else None
                yield Chunk(script.text if count == len(levels) else "", rows, tokens=1)
            if script.error is not None:
                raise script.error
            yield Chunk(finish_reason=script.finish_reason)
        finally:
            self.open.remove(request.index)


@dataclass(frozen=True, slots=True)
class Reply:
    """What a `LoopbackServer` does with one request.

    Attributes:
        text: The reply, sent as one token for each word, or a list of its tokens.
        reasoning: Likewise, sent first.
        tool_calls: Each call's name and arguments (an object, or JSON text), sent last.
        confidence: The mean negated top logprob of every token, or of each token in turn with
            the last repeated. Logprobs are sent if the request asks; None never sends them.
        finish_reason: By default ``"stop"``, or ``"tool_calls"``.
        delay: Seconds before each token.
        hold: After the tokens, keep the stream open until the client leaves or, if this is an
            event, until it is set.
        status: Anything but 200 sends an error with `text` as its message, or `raw` as its body.
        headers: Added to the response, such as ``{"Retry-After": "1"}``.
        fault: A failure to simulate. Before the headers, ``"disconnect"`` closes the connection and
            ``"silence"`` never responds. After the tokens, ``"break"`` closes the connection,
            ``"unfinished"`` ends with no finish reason, and ``"error"`` sends an error event.
        raw: Bytes to write as they are, piece by piece, in place of the tokens and the ending.
    """

    text: str | Sequence[str] = ""
    _: KW_ONLY
    reasoning: str | Sequence[str] = ""
    tool_calls: Sequence[tuple[str, Mapping[str, Any] | str]] = ()
    confidence: float | Sequence[float] | None = 10.0
    finish_reason: str | None = None
    delay: float = 0.0
    hold: bool | asyncio.Event = False
    status: int = 200
    headers: Mapping[str, str] = field(default_factory=dict)
    fault: Fault | None = None
    raw: Sequence[bytes] | None = None

    def __post_init__(self) -> None:
        if self.fault not in (None, *get_args(Fault)):
            raise ValueError(f"fault must be one of {get_args(Fault)}, not {self.fault!r}")


@dataclass(slots=True, eq=False)
class Received:
    """A request that a `LoopbackServer` got, and what became of it.

    Attributes:
        index: Its position in order of arrival, from 0.
        path: Such as ``"/v1/chat/completions"``.
        body: Its JSON.
        headers: Its headers, in any letter case.
        tokens: The tokens sent so far.
        open: Whether the server is still at work on it.
        abandoned: Whether the client left before the reply was complete.
        choice: 0, except in the copies that a `reply` function gets for a request's later choices.
            Each copy looks like a separate request whose seed is `choice` higher.
    """

    index: int
    path: str
    body: dict[str, Any]
    headers: Mapping[str, str] = field(repr=False)
    tokens: int = 0
    open: bool = True
    abandoned: bool = False
    choice: int = 0

    @property
    def messages(self) -> list[dict[str, Any]]:
        """The request's conversation, whichever API it used."""
        prompt = self.body.get("messages") or self.body.get("input") or self.body.get("prompt")
        return prompt if isinstance(prompt, list) else [{"role": "user", "content": prompt or ""}]

    @property
    def top_logprobs(self) -> int:
        """How many top logprobs it asks for."""
        return int(self.body.get("top_logprobs") or self.body.get("logprobs") or 0)


async def chunks_for(reply: Reply, received: Received) -> AsyncGenerator[Chunk]:
    """The tokens and calls of `reply`, each after its delay."""
    refusal = reply.finish_reason if reply.finish_reason == "refusal" else None
    pieces = [("", piece) for piece in _tokens(reply.reasoning)]
    pieces += [(piece, "") for piece in _tokens(reply.text)]
    levels = [reply.confidence] if isinstance(reply.confidence, int | float) else reply.confidence
    k = received.top_logprobs
    for position, (text, reasoning) in enumerate(pieces):
        await asyncio.sleep(reply.delay)
        rows = None
        if k and levels:  # Evenly spaced, so that the first k have the wanted mean.
            level = levels[min(position, len(levels) - 1)]
            rows = [[-level * (2 * rank + 1) / k for rank in range(k)]]
        yield Chunk(text, rows, 1, reasoning, finish_reason=refusal)
    calls = [
        {
            "id": f"call_{received.index}_{position}"
            + (f"_{received.choice}" if received.choice else ""),
            "type": "function",
            "function": {"name": name, "arguments": a if isinstance(a, str) else json.dumps(a)},
        }
        for position, (name, a) in enumerate(reply.tool_calls)
    ]
    if calls or reply.finish_reason:
        yield Chunk(
            tokens=len(calls),
            payload={"tool_calls": calls},
            finish_reason=reply.finish_reason or "tool_calls",
        )


def _tokens(text: str | Sequence[str]) -> Sequence[str]:
    return re.findall(r"\s*\S+|\s+", text) if isinstance(text, str) else text
