"""The server side of OpenAI's Responses API."""

from collections.abc import Callable
from typing import Any

import msgspec

from asyncstop._wire.api import Json
from asyncstop._wire.chat_server import error_body, token_scores
from asyncstop._wire.responses_requests import Tool, declared_tools, to_chat
from asyncstop._wire.serving import ApiError, Block, BlockEncoder, Counts, ServedApi, event
from asyncstop.sources import Chunk, Finish

# The fields of a request that its response repeats, with their defaults.
_ECHOED: Json = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "temperature": None,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "top_p": None,
}
# For each kind of block: its item id's prefix, its events' name, and its text field's name.
_NAMES = {
    "reasoning": ("rs", "reasoning_text", "text"),
    "text": ("msg", "output_text", "text"),
    "refusal": ("msg", "refusal", "refusal"),
    "call": ("fc", "function_call_arguments", "arguments"),
}


class ResponsesEncoder(BlockEncoder):
    """Writes a response. Each block is an output item.

    Args:
        keep: Called with the finished items, unless the request has ``"store": false``.
    """

    def __init__(
        self, body: Json, model: str, keep: Callable[[list[Json]], None] | None = None
    ) -> None:
        super().__init__(body, model)
        self._keep = None if body.get("store") is False else keep
        self._tools = {t.function_name: t for t in declared_tools(body) if t.runs_on_client}
        self._echo = _ECHOED | {name: body[name] for name in _ECHOED if body.get(name) is not None}
        self._sequence = 0

    def finish(self, counts: Counts, extra: Json) -> bytes:
        data = self._begin() + self._close()
        reason = self._cut_short_by()
        response = self._response("incomplete" if reason else "completed") | extra
        response["incomplete_details"] = {"reason": reason} if reason else None
        response["output"] = [self._item(block) for block in self._blocks]
        if self._keep:
            self._keep(response["output"])
        response["usage"] = {
            "input_tokens": counts.prompt,
            "input_tokens_details": {
                "cached_tokens": counts.cache_read,
                "cache_write_tokens": counts.cache_write,
            },
            "output_tokens": counts.output,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": counts.prompt + counts.output,
        }
        if not self.streamed:
            return msgspec.json.encode(response)
        return data + self._event(f"response.{response['status']}", response=response)

    def progress(self, extra: Json, *, asked: bool) -> bytes:
        response = self._response("in_progress")
        return self._begin() + self._event("response.in_progress", response=response, **extra)

    def fail(self, error: ApiError) -> bytes:
        # The format's own fields are at the top, but OpenAI's clients raise only on `error`.
        fields = {"code": error.code, "message": str(error), "param": error.param}
        return self._event("error", **fields, **error_body(error))

    def _cut_short_by(self) -> str | None:
        refused_in_words = any(block.kind == "refusal" for block in self._blocks)
        finish = Finish.of(self._reason)
        if finish.is_complete or refused_in_words:
            return None
        if finish is Finish.LENGTH:
            return "max_output_tokens"
        return "content_filter" if finish.is_declined else self._reason

    def _response(self, status: str) -> Json:
        return self._echo | {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": self._created,
            "model": self._model,
            "status": status,
            "store": False,
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
        }

    def _item(self, block: Block) -> Json:
        cut = block is self._blocks[-1] and self._cut_short_by()
        item = {"id": self._where(block)["item_id"], "status": "incomplete" if cut else "completed"}
        if block.kind == "call":
            return item | {"call_id": block.call_id} | self._tool(block).call(block.text)
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": [_part(block)]}
        return item | {"type": "message", "role": "assistant", "content": [_part(block)]}

    def _tool(self, block: Block) -> Tool:
        """The tool that `block` calls. An unknown name is passed on for the client to reject."""
        return self._tools.get(block.name) or Tool({"type": "function", "name": block.name}, {})

    def _has_deltas(self, block: Block) -> bool:
        """Whether `block` is streamed in deltas. Among tool calls, only a function call is."""
        return block.kind != "call" or self._tool(block).definition["type"] == "function"

    def _where(self, block: Block) -> Json:
        item_id = f"{_NAMES[block.kind][0]}_{self._id}{block.index}"
        where = {"item_id": item_id, "output_index": block.index}
        return where if block.kind == "call" else where | {"content_index": 0}

    def _opening(self) -> bytes:
        response = self._response("in_progress")
        kinds = ("response.created", "response.in_progress")
        return b"".join(self._event(kind, response=response) for kind in kinds)

    def _opened(self, block: Block) -> bytes:
        item = self._item(block) | {"status": "in_progress"}
        if parts := item.get("content"):
            item["content"] = []
        data = self._event("response.output_item.added", output_index=block.index, item=item)
        if parts:
            data += self._event("response.content_part.added", **self._where(block), part=parts[0])
        return data

    def _grown(self, block: Block, text: str, chunk: Chunk) -> bytes:
        if not self._has_deltas(block):
            return b""
        scores = {"logprobs": token_scores(chunk)} if block.kind == "text" else {}
        kind = f"response.{_NAMES[block.kind][1]}.delta"
        return self._event(kind, **self._where(block), delta=text, **scores)

    def _closed(self, block: Block) -> bytes:
        _, kind, field = _NAMES[block.kind]
        where, item = self._where(block), self._item(block)
        by_kind: dict[str, Json] = {"text": {"logprobs": []}, "call": {"name": item.get("name")}}
        whole = {field: block.text} | by_kind.get(block.kind, {})
        data = b""
        if self._has_deltas(block):
            data += self._event(f"response.{kind}.done", **where, **whole)
        if block.kind != "call":
            data += self._event("response.content_part.done", **where, part=item["content"][0])
        return data + self._event("response.output_item.done", output_index=block.index, item=item)

    def _event(self, kind: str, /, **fields: Any) -> bytes:
        self._sequence += 1
        return event({"type": kind, "sequence_number": self._sequence - 1, **fields}, kind)


def _part(block: Block) -> Json:
    _, kind, field = _NAMES[block.kind]
    part: Json = {"type": kind, field: block.text}
    return part | {"annotations": [], "logprobs": []} if block.kind == "text" else part


RESPONSES = ServedApi("responses", to_chat, ResponsesEncoder, error_body)
