"""The client side of OpenAI's chat completions, and of legacy completions."""

from collections.abc import Sequence
from typing import Any, Literal

import msgspec

from asyncstop._wire.api import Api, Json
from asyncstop._wire.decoder import WireDecoder
from asyncstop._wire.reply import Alternative, PromptDetails, ReplyBuffer, Token, count_piece
from asyncstop.sources import Chunk


class Logprobs(msgspec.Struct, gc=False):
    content: list[Token] | None = None
    reasoning_content: list[Token] | None = None
    token_logprobs: list[float | None] | None = None
    top_logprobs: list[dict[str, float | None] | None] | None = None


class Function(msgspec.Struct, gc=False):
    name: str | None = None
    arguments: str | dict[str, Any] | None = None


class CallFragment(msgspec.Struct, gc=False):
    index: int | None = None
    id: str | None = None
    function: Function | None = None
    extra_content: Any = None


class Part(msgspec.Struct, gc=False):
    """Mistral's reasoning models send their content as a list of these."""

    text: str | None = None
    thinking: "str | list[Part] | None" = None


class Delta(msgspec.Struct, gc=False):
    content: str | list[Part] | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    refusal: str | None = None
    tool_calls: list[CallFragment] | None = None
    reasoning_details: Any = None


class ChatChoice(msgspec.Struct, gc=False):
    index: int | None = 0
    delta: Delta | None = None
    message: Delta | None = None
    text: str | None = None
    logprobs: Logprobs | float | None = None
    top_logprobs: dict[str, float | None] | None = None
    finish_reason: str | None = None


class ChatUsage(msgspec.Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    total_tokens: int | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    prompt_tokens_details: PromptDetails | None = None
    prompt_cache_hit_tokens: int | None = None
    cache_read_input_tokens: int | None = None
    cache_creation_input_tokens: int | None = None


class Groq(msgspec.Struct, gc=False):
    usage: ChatUsage | None = None
    error: Any = None


class ChatEvent(msgspec.Struct, gc=False):
    choices: list[ChatChoice] | None = None
    usage: ChatUsage | None = None
    error: Any = None
    x_groq: Groq | None = None
    object: str | None = None
    type: str | None = None
    message: Any = None
    code: Any = None


# Nearly every event of a long trace is one token and nothing else. These types accept only
# that, so msgspec makes all the checks that the decoder would otherwise make in Python.


class _PlainToken(msgspec.Struct, gc=False):
    logprob: float | None
    top_logprobs: list[Alternative]


class _PlainLogprobs(msgspec.Struct, gc=False):
    content: tuple[_PlainToken]
    reasoning_content: None = None


class _PlainDelta(msgspec.Struct, gc=False):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    refusal: None = None
    tool_calls: None = None


class _PlainChoice(msgspec.Struct, kw_only=True, gc=False):
    index: Literal[0] = 0
    delta: _PlainDelta
    text: None = None
    finish_reason: None = None


class _ScoredChoice(_PlainChoice, kw_only=True, gc=False):
    logprobs: _PlainLogprobs


class _UnscoredChoice(_PlainChoice, kw_only=True, gc=False):
    logprobs: None = None


class RunningUsage(msgspec.Struct, gc=False):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int


class _PlainEvent(msgspec.Struct, kw_only=True, gc=False):
    usage: RunningUsage | None = None
    error: None = None
    x_groq: None = None


class ScoredEvent(_PlainEvent, kw_only=True, gc=False):
    choices: tuple[_ScoredChoice]


class UnscoredEvent(_PlainEvent, kw_only=True, gc=False):
    choices: tuple[_UnscoredChoice]


_decode_scored = msgspec.json.Decoder(ScoredEvent).decode
_decode_unscored = msgspec.json.Decoder(UnscoredEvent).decode


class ChatDecoder(WireDecoder[ChatEvent]):
    """Decodes chat and legacy completions, in every dialect that servers are known to send."""

    _parser = msgspec.json.Decoder(ChatEvent)

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._last_finished = 0
        self._own_counts: dict[int, int | None] = {}

    def _read(self, event: ChatEvent) -> None:
        if error := event.error or (event.x_groq and event.x_groq.error):
            raise self._server_error(error)
        if not event.choices and "error" in (event.type, event.object):
            raise self._server_error({"message": event.message, "code": event.code})
        for choice in event.choices or ():
            if 0 <= (index := choice.index or 0) < self._n:
                self._read_choice(choice, self._reply(index))
        if usage := event.usage or (event.x_groq and event.x_groq.usage):
            output = self._read_usage(usage)
            if not event.choices:
                self._own_counts[self._last_finished] = usage.completion_tokens
            elif not (choice := event.choices[-1]).finish_reason:
                self._count_choice(choice.index or 0, output)

    def _count_choice(self, index: int, output: int) -> None:
        """Note a running count, which covers only the choice of its own event."""
        if index in self.replies:
            self.replies[index].count(output)

    def _read_choice(self, choice: ChatChoice, reply: ReplyBuffer) -> None:
        delta = choice.delta or choice.message
        text, reasoning, unseen = _read_delta(delta, reply) if delta else ("", "", "")
        _add_output(reply, choice, text or choice.text or "", reasoning, unseen)
        if self._tools and delta and isinstance(delta.reasoning_details, list):
            _keep_details(delta.reasoning_details, reply)
        if choice.finish_reason:
            self._finish(reply, choice.finish_reason)
            self._last_finished = reply.choice
        if delta and self._n == 1 and not self._tools:
            self._fast_path = _scored_tokens if choice.logprobs else _unscored_tokens

    def _read_usage(self, usage: ChatUsage) -> int:
        """Record the server's counts, and return the output count."""
        prompt = usage.prompt_tokens or usage.input_tokens
        output = usage.completion_tokens or usage.output_tokens or 0
        if prompt and usage.total_tokens:  # Only the total has Gemini's thinking tokens.
            output = max(output, usage.total_tokens - prompt)
        details = usage.prompt_tokens_details or PromptDetails()
        reads = (
            details.cached_tokens,
            usage.prompt_cache_hit_tokens,
            usage.cache_read_input_tokens,
        )
        read = max((count for count in reads if count is not None), default=None)
        written = usage.cache_creation_input_tokens or details.cache_write_tokens
        self._count(prompt, output, read, written)
        return output

    def _output_counts(self, replies: list[ReplyBuffer]) -> Sequence[int | None]:
        # llama-server follows each choice with its own usage, where others send one total.
        if len(self._own_counts) > 1:
            return [self._own_counts.get(reply.choice) or None for reply in replies]
        return super()._output_counts(replies)


def _read_delta(delta: Delta, reply: ReplyBuffer) -> tuple[str, str, str]:
    """A delta's text, reasoning, and hidden output (tool calls or a refusal, kept in `reply`)."""
    text, reasoning, unseen = delta.content or "", "", ""
    if isinstance(text, list):
        reasoning = "".join(_text_of(part.thinking) for part in text)
        text = _text_of(text)
    if delta.reasoning_content:
        reasoning, reply.reasoning_field = delta.reasoning_content, "reasoning_content"
    elif delta.reasoning:
        reasoning, reply.reasoning_field = delta.reasoning, "reasoning"
    if delta.refusal:
        reply.refuse(unseen := delta.refusal)
    for call in delta.tool_calls or ():
        name, arguments = (f.name, f.arguments) if (f := call.function) else (None, None)
        unseen += reply.add_call(call.index, call.id, name, arguments, call.extra_content)
        unseen = unseen or (name or "")[:1]  # Count a name as one token.
    return text, reasoning, unseen


def _keep_details(fragments: list[Any], reply: ReplyBuffer) -> None:
    """Join the fragments of OpenRouter's signed reasoning, which must go back with a tool call."""
    reply.hold(len(msgspec.json.encode(fragments)))
    for fragment in (each for each in fragments if isinstance(each, dict)):
        details = reply.send_back.setdefault("reasoning_details", [])
        last = details[-1] if details else {}
        field = {"reasoning.text": "text", "reasoning.summary": "summary"}.get(
            str(last.get("type"))
        )
        if field and all(last.get(name) == fragment.get(name) for name in ("type", "index")):
            joined = f"{last.get(field) or ''}{fragment.get(field) or ''}"
            last |= {name: value for name, value in fragment.items() if value} | {field: joined}
        else:
            details.append(fragment)


def _text_of(parts: str | list[Part] | None) -> str:
    return parts if isinstance(parts, str) else "".join(part.text or "" for part in parts or ())


def _add_output(
    reply: ReplyBuffer, choice: ChatChoice, text: str, reasoning: str, unseen: str
) -> None:
    """Add a choice's output to `reply`, with its logprobs in whichever shape they came."""
    scores = choice.logprobs
    if scores is None:
        reply.add(text, reasoning, unseen)
    elif isinstance(scores, float):  # Together.
        reply.add(text, reasoning, unseen, [list((choice.top_logprobs or {}).values())], [scores])
    elif tokens := (scores.reasoning_content or []) + (scores.content or []):
        reply.add_scored(text, reasoning, unseen, tokens)
    else:  # Legacy completions.
        sampled = scores.token_logprobs or []
        rows = [list((top or {}).values()) for top in scores.top_logprobs or ()]
        reply.add(text, reasoning, unseen, rows or [[] for _ in sampled], sampled)


def _scored_tokens(events: list[bytes]) -> Chunk | None:
    """Fast path: remove the leading events that hold one scored token each, and merge them."""
    text = reasoning = ""
    rows, sampled, usage = [], [], None
    try:
        for data in events:
            event = _decode_scored(data)
            (choice,), usage = event.choices, event.usage
            delta, (token,) = choice.delta, choice.logprobs.content
            text += delta.content or ""
            reasoning += delta.reasoning_content or delta.reasoning or ""
            rows.append([each.logprob for each in token.top_logprobs])
            sampled.append(token.logprob)
    except (ValueError, RecursionError):
        pass  # The general decoder takes the rest, and reports any that are malformed.
    del events[: len(rows)]
    chunk = Chunk(text, rows, len(rows), reasoning, sampled) if rows else None
    return _counted(chunk, usage) if usage else chunk


def _unscored_tokens(events: list[bytes]) -> Chunk | None:
    """Like `_scored_tokens`, for events with no logprobs."""
    text = reasoning = ""
    taken = tokens = 0
    usage = None
    try:
        for data in events:
            event = _decode_unscored(data)
            delta, usage = event.choices[0].delta, event.usage
            said, thought = delta.content or "", delta.reasoning_content or delta.reasoning or ""
            text += said
            reasoning += thought
            tokens += count_piece(len(said) + len(thought))
            taken += 1
    except (ValueError, RecursionError):
        pass
    del events[:taken]
    chunk = Chunk(text, None, tokens, reasoning) if tokens else None
    return _counted(chunk, usage) if usage else chunk


def _counted(chunk: Chunk | None, usage: RunningUsage) -> Chunk | None:
    """`chunk` with the server's running counts, which also rise while reasoning is hidden."""
    output = max(usage.completion_tokens, usage.total_tokens - usage.prompt_tokens)
    if output <= 0:
        return chunk
    return msgspec.structs.replace(chunk or Chunk(tokens=0), output_tokens=output)


def _ask_chat_logprobs(body: Json, k: int) -> Json:
    if type(body.get("logprobs")) is int:  # Together takes a number for chat too.
        return _ask_legacy_logprobs(body, k)
    return {"logprobs": True, "top_logprobs": max(k, body.get("top_logprobs") or 0)}


def _ask_legacy_logprobs(body: Json, k: int) -> Json:
    return {"logprobs": max(k, body.get("logprobs") or 0)}


CHAT = Api(
    "chat/completions",
    prompt_fields=lambda messages: {"messages": messages},
    translate=dict,
    ask_logprobs=_ask_chat_logprobs,
    decoder=ChatDecoder,
    takes_n=True,
)
COMPLETIONS = Api(
    "completions",
    prompt_fields=lambda prompt: {"prompt": prompt},
    translate=dict,
    ask_logprobs=_ask_legacy_logprobs,
    decoder=ChatDecoder,
    takes_n=True,
)
