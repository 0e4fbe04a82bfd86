"""The server side of chat completions. Requests need no translation."""

from dataclasses import dataclass, field
from typing import Any

import msgspec

from asyncstop._wire.api import Json
from asyncstop._wire.serving import ApiError, Counts, Encoder, ServedApi, event, message_of
from asyncstop.sources import Chunk

DONE = b"data: [DONE]\n\n"

_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


def error_body(error: ApiError) -> Json:
    """An error in OpenAI's shape."""
    usual = "server_error" if error.status >= 500 else "invalid_request_error"
    kind = _ERROR_TYPES.get(error.status, usual)
    return {
        "error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}
    }


def token_scores(chunk: Chunk) -> list[Json]:
    """A chunk's logprobs in OpenAI's shape. Chunks do not say what the other candidates were."""
    rows = chunk.top_logprobs or ()
    token = (chunk.text or chunk.reasoning) if len(rows) == 1 else ""
    return [
        {
            "token": token,
            "bytes": list(token.encode()),
            "logprob": chunk.logprobs[position] if chunk.logprobs else next(iter(row), None),
            "top_logprobs": [
                {"token": f"t{rank}", "bytes": [116], "logprob": value}
                for rank, value in enumerate(row)
            ],
        }
        for position, row in enumerate(rows)
    ]


@dataclass(slots=True)
class _Choice:
    """The state of one choice. Its pieces and scores are kept only if it is not streamed.

    Attributes:
        around_text: What comes before and after the text, in an event that holds nothing else.
    """

    around_text: list[bytes]
    pieces: dict[str, list[Any]] = field(default_factory=dict)
    scores: list[Json] = field(default_factory=list)
    reason: str = "stop"
    refused_in_words: bool = False

    @property
    def finish_reason(self) -> str:
        if self.reason == "refusal":  # The format has no such reason.
            return "stop" if self.refused_in_words else "content_filter"
        return self.reason

    def keep(self, delta: Json, scores: list[Json]) -> None:
        self.scores += scores
        for name, piece in delta.items():
            self.pieces.setdefault(name, []).append(piece)

    def message(self) -> Json:
        message: Json = {"role": "assistant", "content": "", "refusal": None}
        for name, pieces in self.pieces.items():
            message[name] = "".join(pieces) if isinstance(pieces[0], str) else pieces[-1]
        if message["refusal"] or "tool_calls" in message:
            message["content"] = message["content"] or None
        return message


class ChatEncoder(Encoder):
    """Writes a chat completion of any number of choices."""

    _objects = ("chat.completion", "chat.completion.chunk")

    def __init__(self, body: Json, model: str) -> None:
        super().__init__(body, model)
        self._include_usage = (body.get("stream_options") or {}).get("include_usage")
        self._head: Json = {"id": f"chatcmpl-{self._id}", "object": self._objects[self.streamed]}
        self._head |= {"created": self._created, "model": model}
        self._choices: dict[int, _Choice] = {}

    def add(self, chunk: Chunk) -> bytes:
        index = chunk.choice
        data = b"" if index in self._choices else self._open(index)
        choice = self._choices[index]
        has_more = chunk.reasoning or chunk.top_logprobs or chunk.finish_reason or chunk.payload
        if self.streamed and chunk.text and not has_more:  # Nearly every chunk, so it is quick.
            return data + msgspec.json.encode(chunk.text).join(choice.around_text)
        delta: Json = {"content": chunk.text} if chunk.text else {}
        if chunk.payload and (message := message_of(chunk)):
            delta = {name: said for name, said in message.items() if said and name != "role"}
            delta.pop("reasoning_content", None)  # Earlier chunks have already carried it.
            choice.reason = "tool_calls"
        if chunk.finish_reason:
            choice.reason = chunk.finish_reason
            if choice.reason == "refusal" and "content" in delta:
                delta["refusal"], choice.refused_in_words = delta.pop("content"), True
        if chunk.reasoning:
            delta["reasoning_content"] = chunk.reasoning
        scores = token_scores(chunk) if chunk.top_logprobs else []
        if not self.streamed:
            choice.keep(delta, scores)
            return b""
        calls = delta.pop("tool_calls", ())
        if delta or scores:
            data += self._event(index, delta, scores)
        for position, call in enumerate(calls):
            # As OpenAI does, name the call in one event and give its arguments in the next.
            named = call | {"index": position, "function": call["function"] | {"arguments": ""}}
            rest = {"index": position, "function": {"arguments": call["function"]["arguments"]}}
            data += b"".join(self._event(index, {"tool_calls": [c]}, []) for c in (named, rest))
        return data

    def end(self, choice: int, extra: Json | None = None) -> bytes:
        """End a choice. `extra` goes here, not on the usage event, which some clients skip."""
        data = b"" if choice in self._choices else self._open(choice)
        if self.streamed:
            last = self._entry(choice, "delta", {}, [], self._choices[choice].finish_reason)
            data += event(self._head | {"choices": [last]} | (extra or {}))
        return data

    def usage(self, counts: Counts) -> bytes:
        """The event with the usage, if the request asked for it."""
        wanted = self.streamed and self._include_usage
        return event(self._head | {"choices": [], "usage": _usage(counts)}) if wanted else b""

    def finish(self, counts: Counts, extra: Json) -> bytes:
        if self.streamed:
            return self.usage(counts) + DONE
        choices = [
            self._entry(index, "message", choice.message(), choice.scores, choice.finish_reason)
            for index, choice in sorted(self._choices.items())
        ]
        whole = self._head | {"choices": choices, "usage": _usage(counts)}
        return msgspec.json.encode(whole | extra)

    def progress(self, extra: Json, *, asked: bool) -> bytes:
        data = b"" if self._choices else self._open(0)
        return data + event(self._head | {"choices": [self._entry(0, "delta", {}, [])]} | extra)

    def fail(self, error: ApiError) -> bytes:
        return event(error_body(error))

    def _open(self, index: int) -> bytes:
        self._choices[index] = _Choice(self._event(index, {"content": "?"}, []).rsplit(b'"?"', 1))
        return self._event(index, {"role": "assistant"}, []) if self.streamed else b""

    def _event(self, index: int, delta: Json, scores: list[Json]) -> bytes:
        return event(self._head | {"choices": [self._entry(index, "delta", delta, scores)]})

    def _entry(
        self, index: int, name: str, message: Json, scores: list[Json], reason: str | None = None
    ) -> Json:
        logprobs = {"content": scores} if scores else None
        return {"index": index, name: message, "logprobs": logprobs, "finish_reason": reason}


class CompletionsEncoder(ChatEncoder):
    """Writes a legacy completion, which differs only in the shape of a choice."""

    _objects = ("text_completion", "text_completion")

    def _entry(
        self, index: int, name: str, message: Json, scores: list[Json], reason: str | None = None
    ) -> Json:
        logprobs = {
            "tokens": [score["token"] for score in scores],
            "token_logprobs": [score["logprob"] for score in scores],
            "top_logprobs": [
                {top["token"]: top["logprob"] for top in score["top_logprobs"]} for score in scores
            ],
        }
        entry = {"index": index, "text": message.get("content") or "", "finish_reason": reason}
        return entry | {"logprobs": logprobs if scores else None}


def _usage(counts: Counts) -> Json:
    return {
        "prompt_tokens": counts.prompt,
        "completion_tokens": counts.output,
        "total_tokens": counts.prompt + counts.output,
        "prompt_tokens_details": {
            "cached_tokens": counts.cache_read,
            "cache_write_tokens": counts.cache_write,
        },
    }


def _prompt_to_chat(body: Json) -> Json:
    rest = {name: value for name, value in body.items() if name != "prompt"}
    return rest | {"messages": [{"role": "user", "content": body.get("prompt") or ""}]}


CHAT = ServedApi("chat/completions", dict, ChatEncoder, error_body)
COMPLETIONS = ServedApi("completions", _prompt_to_chat, CompletionsEncoder, error_body)
