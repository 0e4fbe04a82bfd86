"""The client side of Anthropic's Messages API: requests, then decoding."""

import json
import re
from typing import Any

import msgspec

from asyncstop._wire.api import LIMIT_NAMES, Api, Json, parts_of, token_limit
from asyncstop._wire.decoder import WireDecoder
from asyncstop._wire.reply import ReplyBuffer
from asyncstop._wire.schemas import for_anthropic
from asyncstop.errors import LogprobsError

DEFAULT_LIMIT = 32_000
"""The API requires a limit. A low one would favour short traces; current models allow this."""

_CHOICES = {"auto": "auto", "none": "none", "required": "any"}
_DATA_URL = re.compile(r"data:([^;,]+)[^,]*;base64,")
_WANTS_JSON = "Reply with one JSON object and nothing else."
# These steer OpenAI's routing and storage, and change nothing in a reply.
_HINTS = ("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "store")


def split_system(messages: list[Json]) -> Json:
    """The `messages` and `system` fields of a conversation in the chat format."""
    turns, system = [], []
    for message in messages:
        if message.get("role") in ("system", "developer"):
            system += parts_of(message.get("content"))
        else:
            turns.append(message)
    return {"messages": turns} | ({"system": system} if system else {})


def translate(request: Json) -> Json:
    """`request`, with any messages, tools and settings of the chat format in this API's form."""
    body = {name: value for name, value in request.items() if name not in (*LIMIT_NAMES, *_HINTS)}
    body["max_tokens"] = token_limit(request) or DEFAULT_LIMIT
    body["messages"] = _turns(body["messages"])
    if stop := body.pop("stop", None):
        body["stop_sequences"] = [stop] if isinstance(stop, str) else stop
    if user := body.pop("user", None):
        body["metadata"] = {"user_id": user} | body.get("metadata", {})
    _translate_tools(body)
    _translate_output(body)
    return body


def _translate_tools(body: Json) -> None:
    choice, parallel = body.pop("tool_choice", None), body.pop("parallel_tool_calls", None)
    if not body.get("tools"):
        return
    body["tools"] = [_tool(tool) for tool in body["tools"]]
    if isinstance(choice, str):
        choice = {"type": _CHOICES.get(choice, choice)}
    elif choice and "function" in choice:
        choice = {"type": "tool", "name": choice["function"].get("name")}
    if parallel is False and choice != {"type": "none"}:
        choice = (choice or {"type": "auto"}) | {"disable_parallel_tool_use": True}
    if choice:
        body["tool_choice"] = choice


def _tool(tool: Json) -> Json:
    if "function" not in tool:
        return tool
    fields = tool | tool["function"]
    kept = ("name", "description", "strict", "cache_control")
    schema = {"type": "object"} | (fields.get("parameters") or {})
    return {name: fields[name] for name in kept if fields.get(name)} | {"input_schema": schema}


def _translate_output(body: Json) -> None:
    config: Json = {}
    match body.pop("response_format", None):
        case {"type": "json_schema", "json_schema": {"schema": schema}}:
            config["format"] = {"type": "json_schema", "schema": for_anthropic(schema)}
        case {"type": "json_object" | "json_schema"}:  # This API has no JSON mode without a schema.
            body["system"] = parts_of(body.get("system")) + parts_of(_WANTS_JSON)
    if (effort := body.pop("reasoning_effort", None)) and effort != "none":
        config["effort"] = "low" if effort == "minimal" else effort
    if config:
        body["output_config"] = config | body.get("output_config", {})


def _turns(messages: list[Json]) -> list[Json]:
    """Convert chat messages. Consecutive tool results are merged into one user message."""
    turns: list[Json] = []
    for before, message in zip([{}, *messages], messages, strict=False):
        if message.get("role") != "tool":
            turns.append({"role": message.get("role"), "content": _content(message)})
        elif before.get("role") == "tool":
            turns[-1]["content"].append(_tool_result(message))
        else:
            turns.append({"role": "user", "content": [_tool_result(message)]})
    return turns


def _content(message: Json) -> str | list[Json]:
    content = message.get("content") or message.get("refusal") or ""
    thoughts, calls = message.get("thinking_blocks") or [], message.get("tool_calls") or []
    if isinstance(content, str) and not thoughts and not calls:
        return content
    return [*thoughts, *map(_block, parts_of(content)), *map(_tool_use, calls)]


def _block(part: Json) -> Json:
    mark = {"cache_control": part["cache_control"]} if "cache_control" in part else {}
    match part:
        case {"type": "image_url", "image_url": {"url": str(url)}}:
            return {"type": "image", "source": _source(url)} | mark
        case {"type": "file", "file": {"file_data": str(url)}}:
            return {"type": "document", "source": _source(url)} | mark
        case {"type": "refusal", "refusal": text}:
            return {"type": "text", "text": text}
    return part


def _source(url: str) -> Json:
    if inline := _DATA_URL.match(url):
        return {"type": "base64", "media_type": inline[1], "data": url[inline.end() :]}
    return {"type": "url", "url": url}


def _tool_use(call: Json) -> Json:
    function = call.get("function", {})
    name, arguments = function.get("name"), function.get("arguments") or {}
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except ValueError:
        raise ValueError(f"An earlier call to {name!r} has arguments that are not JSON") from None
    return {"type": "tool_use", "id": _id(call.get("id")), "name": name, "input": arguments}


def _tool_result(message: Json) -> Json:
    result = {"type": "tool_result", "tool_use_id": _id(message.get("tool_call_id"))}
    marks = {name: message[name] for name in ("is_error", "cache_control") if message.get(name)}
    return result | {"content": _content(message)} | marks


def _id(given: Any) -> str:
    """Replace characters that other providers allow in ids and this API refuses."""
    return re.sub(r"[^\w-]", "_", str(given), flags=re.ASCII)


class _CacheWrites(msgspec.Struct, gc=False):
    ephemeral_1h_input_tokens: int | None = None


class _Usage(msgspec.Struct, gc=False):
    input_tokens: int | None = None
    output_tokens: int | None = None
    cache_read_input_tokens: int | None = None
    cache_creation_input_tokens: int | None = None
    cache_creation: _CacheWrites | None = None


class _Block(msgspec.Struct, gc=False):
    """A content block, or a delta to one or to the message."""

    type: str | None = None
    text: str | None = None
    thinking: str | None = None
    signature: str | None = None
    data: Any = None
    id: str | None = None
    name: str | None = None
    input: Any = None
    partial_json: str | None = None
    stop_reason: str | None = None


class _Start(msgspec.Struct, gc=False):
    usage: _Usage | None = None


class _MessagesEvent(msgspec.Struct, gc=False):
    """An event or, with the type ``"message"``, a complete reply."""

    type: str | None = None
    index: int | None = None
    content_block: _Block | None = None
    delta: _Block | None = None
    message: _Start | str | None = None
    usage: _Usage | None = None
    error: Any = None
    content: list[_Block] | None = None
    stop_reason: str | None = None


class MessagesDecoder(WireDecoder[_MessagesEvent]):
    """Decodes a message, streamed or not."""

    _parser = msgspec.json.Decoder(_MessagesEvent)
    _block_type: str | None = None
    _uncached_tokens = 0

    def _read(self, event: _MessagesEvent) -> None:
        if event.error or event.type == "error":
            raise self._server_error(event.error)
        reply = self._reply(0)
        if event.content_block and event.type != "content_block_stop":  # The SDK repeats it there.
            self._open(reply, event.index, event.content_block)
        elif event.delta:
            self._extend(reply, event.index, event.delta)
        for index, block in enumerate(event.content or ()):
            self._open(reply, index, block)
        if isinstance(event.message, _Start) and event.message.usage:
            self._read_usage(event.message.usage, None)  # Its output count is a placeholder.
        elif event.usage:
            self._read_usage(event.usage, event.usage.output_tokens)
        if reason := event.stop_reason or (event.delta and event.delta.stop_reason):
            self._finish(reply, reason)
        self.done = event.type in ("message_stop", "message")

    def _open(self, reply: ReplyBuffer, index: int | None, block: _Block) -> None:
        self._block_type = block.type
        if block.type == "tool_use":
            reply.add(unseen=reply.add_call(index, block.id, block.name, block.input or None))
        elif block.type == "redacted_thinking" and self._tools:
            _thoughts(reply).append({"type": block.type, "data": block.data})
            reply.hold(len(str(block.data)))
        elif block.type == "thinking" and self._tools:
            _thoughts(reply).append({"type": block.type, "thinking": "", "signature": ""})
            reply.hold(64)
        self._extend(reply, index, block)

    def _extend(self, reply: ReplyBuffer, index: int | None, delta: _Block) -> None:
        reply.add(delta.text or "", delta.thinking or "", delta.partial_json or "")
        if self._block_type == "tool_use" and delta.partial_json:
            reply.add_call(index, None, None, delta.partial_json)
        elif self._block_type == "thinking" and self._tools:
            thought = _thoughts(reply)[-1]
            thought["thinking"] += delta.thinking or ""
            thought["signature"] = delta.signature or thought["signature"]

    def _read_usage(self, usage: _Usage, output: int | None) -> None:
        self._count(None, output, usage.cache_read_input_tokens, usage.cache_creation_input_tokens)
        if usage.cache_creation:
            self.long_write_tokens = usage.cache_creation.ephemeral_1h_input_tokens
        # Here, unlike in OpenAI's formats, the input count leaves out the cached tokens.
        self._uncached_tokens = usage.input_tokens or self._uncached_tokens
        cached = (self.cache_read_tokens or 0) + (self.cache_write_tokens or 0)
        self._count(self._uncached_tokens + cached, None, None, None)


def _thoughts(reply: ReplyBuffer) -> list[Json]:
    """The signed thinking blocks, which must be sent back unchanged with a tool call."""
    thoughts: list[Json] = reply.send_back.setdefault("thinking_blocks", [])
    return thoughts


def _ask_logprobs(body: Json, k: int) -> Json:
    raise LogprobsError("Anthropic's API gives no logprobs, so it can vote but not prune")


MESSAGES = Api(
    "messages",
    prompt_fields=split_system,
    translate=translate,
    ask_logprobs=_ask_logprobs,
    decoder=MessagesDecoder,
)
