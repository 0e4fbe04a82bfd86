"""The client side of OpenAI's chat completions, and of legacy completions."""

from collections.abc import Sequence
from typing import Any, Literal

import msgspec

from asyncstop._wire.api import Api, Json
from asyncstop._wire.decoder import WireDecoder
from asyncstop._wire.reply import Alternative, PromptDetails, ReplyBuffer, Token, count_piece
from asyncstop.sources import Chunk

_DETAIL_TEXT = {"reasoning.text": "text", "reasoning.summary": "summary"}


class _Logprobs(msgspec.Struct, gc=False):
    content: list[Token] | None = None
    reasoning_content: list[Token] | None = None
    token_logprobs: list[float | None] | None = None
    top_logprobs: list[dict[str, float | None] | None] | None = None


class _Function(msgspec.Struct, gc=False):
    name: str | None = None
    arguments: str | dict[str, Any] | None = None


class _CallFragment(msgspec.Struct, gc=False):
    index: int | None = None
    id: str | None = None
    function: _Function | None = None
    extra_content: Any = None


class _Part(msgspec.Struct, gc=False):
    """Mistral's reasoning models send their content as a list of these."""

    text: str | None = None
    thinking: "str | list[_Part] | None" = None


class _Delta(msgspec.Struct, gc=False):
    content: str | list[_Part] | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    refusal: str | None = None
    tool_calls: list[_CallFragment] | None = None
    reasoning_details: Any = None


class _Choice(msgspec.Struct, gc=False):
    index: int | None = 0
    delta: _Delta | None = None
    message: _Delta | None = None
    text: str | None = None
    logprobs: _Logprobs | float | None = None
    top_logprobs: dict[str, float | None] | None = None
    finish_reason: str | None = None


class _Usage(msgspec.Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    total_tokens: int | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    prompt_tokens_details: PromptDetails | None = None
    prompt_cache_hit_tokens: int | None = None
    cache_read_input_tokens: int | None = None
    cache_creation_input_tokens: int | None = None


class _Groq(msgspec.Struct, gc=False):
    usage: _Usage | None = None
    error: Any = None


class _ChatEvent(msgspec.Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None
    x_groq: _Groq | None = None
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


class _PlainChoice(msgspec.Struct, gc=False):
    delta: _PlainDelta
    logprobs: _PlainLogprobs | None = None
    index: Literal[0] = 0
    text: None = None
    finish_reason: None = None


class _RunningUsage(msgspec.Struct, gc=False):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int


class _PlainEvent(msgspec.Struct, gc=False):
    choices: tuple[_PlainChoice]
    usage: _RunningUsage | None = None
    error: None = None
    x_groq: None = None


_decode_plain = msgspec.json.Decoder(_PlainEvent).decode


class ChatDecoder(WireDecoder[_ChatEvent]):
    """Decodes chat and legacy completions, in every dialect that servers are known to send."""

    _parser = msgspec.json.Decoder(_ChatEvent)

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._last_finished = 0
        self._own_counts: dict[int, int | None] = {}

    def _read(self, event: _ChatEvent) -> None:
        if error := event.error or (event.x_groq and event.x_groq.error):
            raise self._server_error(error)
        if not event.choices and "error" in (event.type, event.object):
            raise self._server_error({"message": event.message, "code": event.code})
        for choice in event.choices or ():
            if 0 <= (index := choice.index or 0) < self._n:
                self._read_choice(choice, self._reply(index))
        if usage := event.usage or (event.x_groq and event.x_groq.usage):
            output = self._read_usage(usage)
            last = event.choices[-1] if event.choices else None
            if last is None:
                self._own_counts[self._last_finished] = usage.completion_tokens
            elif not last.finish_reason and (reply := self.replies.get(last.index or 0)):
                reply.count(output)  # A running count covers only the choice of its own event.

    def _read_choice(self, choice: _Choice, reply: ReplyBuffer) -> None:
        delta = choice.delta or choice.message
        text, reasoning, unseen = _read_delta(delta, reply) if delta else ("", "", "")
        _add_output(reply, choice, text or choice.text or "", reasoning, unseen)
        if self._tools and delta and isinstance(delta.reasoning_details, list):
            _keep_details(delta.reasoning_details, reply)
        if choice.finish_reason:
            self._finish(reply, choice.finish_reason)
            self._last_finished = reply.choice
        if delta and self._n == 1 and not self._tools:
            self._fast_path = _plain_tokens

    def _read_usage(self, usage: _Usage) -> int:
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


def _read_delta(delta: _Delta, reply: ReplyBuffer) -> tuple[str, str, str]:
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
        field = _DETAIL_TEXT.get(str(last.get("type")))
        if field and all(last.get(name) == fragment.get(name) for name in ("type", "index")):
            joined = f"{last.get(field) or ''}{fragment.get(field) or ''}"
            last |= {name: value for name, value in fragment.items() if value} | {field: joined}
        else:
            details.append(fragment)


def _text_of(parts: str | list[_Part] | None) -> str:
    return parts if isinstance(parts, str) else "".join(part.text or "" for part in parts or ())


def _add_output(
    reply: ReplyBuffer, choice: _Choice, text: str, reasoning: str, unseen: str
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


def _plain_tokens(events: list[bytes]) -> Chunk | None:
    """Fast path: remove the leading events that hold one token each, and merge them."""
    text = reasoning = ""
    rows: list[list[float | None]] = []
    sampled, usage = [], None
    taken = unscored = 0
    try:
        for data in events:
            event = _decode_plain(data)
            (choice,) = event.choices
            delta, scores = choice.delta, choice.logprobs
            said, thought = delta.content or "", delta.reasoning_content or delta.reasoning or ""
            if scores and not unscored:
                (token,) = scores.content
                rows.append([each.logprob for each in token.top_logprobs])
                sampled.append(token.logprob)
            elif not scores and not rows:
                unscored += count_piece(len(said) + len(thought))
            else:
                break  # A chunk's tokens are all scored, or none is.
            text += said
            reasoning += thought
            taken, usage = taken + 1, event.usage
    except (ValueError, RecursionError):
        pass  # The general decoder takes the rest, and reports any that are malformed.
    del events[:taken]
    tokens, counted = len(rows) or unscored, None
    if usage:  # The server's running counts, which also rise while reasoning is hidden.
        counted = max(usage.completion_tokens, usage.total_tokens - usage.prompt_tokens, 0) or None
    if not tokens and not counted:
        return None
    return Chunk(text, rows or None, tokens, reasoning, sampled or None, output_tokens=counted)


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
