"""Chunks written out as the replies of OpenAI's three APIs, for the loopback server."""

import uuid
from collections.abc import Mapping
from typing import Any

import msgspec

from asyncstop.sources import TRUNCATED, Chunk

Json = dict[str, Any]


class Encoder:
    """Writes one chat completion: as events (`start`, `add`, `finish`) or, at the end, `whole`."""

    _kinds = ("chat.completion.chunk", "chat.completion")

    def __init__(self, body: Json, prompt_tokens: int) -> None:
        self.index = 0
        self.cached: int | None = None
        self.siblings: list[Encoder] = [self]
        self._body = body
        self._head = {"id": f"mock-{uuid.uuid4().hex}", "model": body.get("model", "mock")}
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._scores: list[Json] = []
        self._calls: list[Json] = []
        self._reason = "stop"
        self._prompt_tokens = prompt_tokens
        self._tokens = 0

    def start(self) -> bytes:
        return self._event({"role": "assistant", "content": ""})

    def add(self, chunk: Chunk) -> bytes:
        payload = chunk.payload if isinstance(chunk.payload, Mapping) else {}
        calls = payload.get("tool_calls") or []
        # The text beside a tool call's payload is our own canonical form of it.
        text = (payload.get("content") or "") if calls else chunk.text
        scores = _scores(chunk)
        self._text.append(text)
        self._reasoning.append(chunk.reasoning)
        self._calls += calls
        if not self._body.get("stream"):
            self._scores += scores
        self._reason = chunk.finish_reason or ("tool_calls" if calls else self._reason)
        self._prompt_tokens = chunk.prompt_tokens or self._prompt_tokens
        self.cached = chunk.cache_read_tokens or self.cached
        self._tokens = chunk.output_tokens or self._tokens + chunk.count()
        return self._delta(text, chunk.reasoning, scores, calls)

    def sibling(self) -> "Encoder":
        other = type(self)(self._body, self._prompt_tokens)
        other._head, other.index, other.cached = self._head, len(self.siblings), self.cached
        self.siblings.append(other)
        return other

    def end(self) -> bytes:
        return self._event({}, reason=self._reason)

    def usage(self, choices: list["Encoder"]) -> bytes:
        if not (self._body.get("stream_options") or {}).get("include_usage"):
            return b""
        return _data(self._envelope(0, []) | {"usage": self._chat_usage(choices)})

    def finish(self) -> bytes:
        return b"data: [DONE]\n\n"

    def whole(self) -> Json:
        choices = [each._whole_choice() for each in self.siblings]
        return self._envelope(1, choices) | {"usage": self._chat_usage(self.siblings)}

    def _chat_usage(self, choices: list["Encoder"]) -> Json:
        tokens = sum(each._tokens for each in choices)
        usage: Json = {"prompt_tokens": self._prompt_tokens, "completion_tokens": tokens}
        usage["total_tokens"] = self._prompt_tokens + tokens
        if self.cached is not None:
            usage["prompt_tokens_details"] = {"cached_tokens": self.cached}
        return usage

    def _whole_choice(self) -> Json:
        message: Json = {"role": "assistant", "content": "".join(self._text)}
        if any(self._reasoning):
            message["reasoning_content"] = "".join(self._reasoning)
        if self._calls:
            message |= {"content": message["content"] or None, "tool_calls": self._calls}
        return self._choice("message", message, self._scores) | {"finish_reason": self._reason}

    def _delta(self, text: str, reasoning: str, scores: list[Json], calls: list[Json]) -> bytes:
        delta = {k: v for k, v in (("content", text), ("reasoning_content", reasoning)) if v}
        data = self._event(delta, scores) if delta or scores else b""
        for index, call in enumerate(calls):
            arguments = call["function"]["arguments"]
            half = len(arguments) // 2
            first = call | {"function": call["function"] | {"arguments": arguments[:half]}}
            for part in (first, {"function": {"arguments": arguments[half:]}}):
                data += self._event({"tool_calls": [{"index": index} | part]})
        return data

    def _event(self, delta: Json, scores: list[Json] | None = None, reason: Any = None) -> bytes:
        choice = self._choice("delta", delta, scores or []) | {"finish_reason": reason}
        return _data(self._envelope(0, [choice]))

    def _choice(self, name: str, message: Json, scores: list[Json]) -> Json:
        logprobs = {"content": scores} if scores else None
        return {"index": self.index, name: message, "logprobs": logprobs}

    def _envelope(self, whole: int, choices: list[Json]) -> Json:
        return self._head | {"object": self._kinds[whole], "created": 1, "choices": choices}

    def _usage(self, prompt: str = "prompt_tokens", output: str = "completion_tokens") -> Json:
        total = self._prompt_tokens + self._tokens
        return {prompt: self._prompt_tokens, output: self._tokens, "total_tokens": total}


class CompletionsEncoder(Encoder):
    _kinds = ("text_completion", "text_completion")

    def _choice(self, name: str, message: Json, scores: list[Json]) -> Json:
        logprobs = {
            "tokens": [score["token"] for score in scores],
            "token_logprobs": [score["logprob"] for score in scores],
            "top_logprobs": [
                {top["token"]: top["logprob"] for top in score["top_logprobs"]} for score in scores
            ],
        }
        text = message.get("content") or ""
        return {"index": self.index, "text": text, "logprobs": logprobs if scores else None}


class ResponsesEncoder(Encoder):
    def __init__(self, body: Json, prompt_tokens: int) -> None:
        super().__init__(body, prompt_tokens)
        self._sequence = 0
        self._order: list[str] = []

    def start(self) -> bytes:
        response = self.whole() | {"status": "in_progress", "usage": None}
        return self._typed("created", response=response)

    def end(self) -> bytes:
        return b""

    def usage(self, choices: list[Encoder]) -> bytes:
        return b""

    def finish(self) -> bytes:
        response, data = self.whole(), b""
        for index, item in enumerate(response["output"]):
            where = {"item_id": item["id"], "output_index": index}
            if item["type"] == "message":
                part = item["content"][0]
                data += self._typed(
                    "output_text.done", **where, content_index=0, text=part["text"], logprobs=[]
                )
                data += self._typed("content_part.done", **where, content_index=0, part=part)
            elif item["type"] == "function_call":
                arguments = item["arguments"]
                empty = item | {"arguments": ""}
                data += self._typed("output_item.added", output_index=index, item=empty)
                data += self._typed("function_call_arguments.delta", **where, delta=arguments)
                data += self._typed("function_call_arguments.done", **where, arguments=arguments)
            data += self._typed("output_item.done", output_index=index, item=item)
        return data + self._typed(response["status"], response=response)

    def whole(self) -> Json:
        output = [self._item(kind) for kind in self._order]
        for call in self._calls:
            names = {"type": "function_call", "id": f"fc_{call['id']}", "call_id": call["id"]}
            output.append(names | call["function"] | {"status": "completed"})
        complete = self._reason in ("stop", "tool_calls")
        reason = "max_output_tokens" if self._reason in TRUNCATED else self._reason
        details = {
            "input_tokens_details": {"cached_tokens": self.cached or 0, "cache_write_tokens": 0},
            "output_tokens_details": {"reasoning_tokens": 0},
        }
        return self._head | {
            "object": "response",
            "created_at": 1,
            "status": "completed" if complete else "incomplete",
            "incomplete_details": None if complete else {"reason": reason},
            "output": output,
            "parallel_tool_calls": True,
            "tool_choice": "auto",
            "tools": [],
            "usage": self._usage("input_tokens", "output_tokens") | details,
        }

    def _item(self, kind: str) -> Json:
        item: Json = {"type": kind, "id": f"{kind}_{self._head['id']}", "status": "completed"}
        if kind == "reasoning":
            part: Json = {"type": "reasoning_text", "text": "".join(self._reasoning)}
            return item | {"summary": [], "content": [part]}
        part = {"type": "output_text", "text": "".join(self._text), "annotations": []}
        return item | {"role": "assistant", "content": [part | {"logprobs": self._scores}]}

    def _delta(self, text: str, reasoning: str, scores: list[Json], calls: list[Json]) -> bytes:
        data = b""
        for kind, delta in (("reasoning", reasoning), ("message", text)):
            if not delta:
                continue
            if is_new := kind not in self._order:
                self._order.append(kind)
            index = self._order.index(kind)
            where = {"item_id": f"{kind}_{self._head['id']}", "output_index": index}
            where["content_index"] = 0
            if is_new:
                item = self._item(kind)
                part = item["content"][0] | {"text": ""}
                item |= {"content": [], "status": "in_progress"}
                data += self._typed("output_item.added", output_index=index, item=item)
                data += self._typed("content_part.added", **where, part=part)
            if kind == "reasoning":
                data += self._typed("reasoning_text.delta", **where, delta=delta)
            else:
                data += self._typed("output_text.delta", **where, delta=delta, logprobs=scores)
        return data

    def _typed(self, kind: str, **fields: Any) -> bytes:
        self._sequence += 1
        event = {"type": f"response.{kind}", "sequence_number": self._sequence - 1, **fields}
        return f"event: response.{kind}\n".encode() + _data(event)


def _scores(chunk: Chunk) -> list[Json]:
    rows = chunk.top_logprobs or ()
    token = (chunk.text or chunk.reasoning) if len(rows) == 1 else ""
    return [
        {
            "token": token,
            "bytes": list(token.encode()),
            "logprob": chunk.logprobs[place] if chunk.logprobs else next(iter(row), None),
            "top_logprobs": [
                {"token": f"t{rank}", "bytes": [116], "logprob": value}
                for rank, value in enumerate(row)
            ],
        }
        for place, row in enumerate(rows)
    ]


def _data(event: Json) -> bytes:
    return b"data: " + msgspec.json.encode(event) + b"\n\n"


ENCODERS = {
    "chat/completions": Encoder,
    "completions": CompletionsEncoder,
    "responses": ResponsesEncoder,
}
