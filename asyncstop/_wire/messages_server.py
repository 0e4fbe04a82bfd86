"""The server side of Anthropic's Messages API: reading a request, then writing its reply."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from asyncstop._wire.api import Json
from asyncstop._wire.conversation import Conversation, as_text, text_part
from asyncstop._wire.serving import (
    CLIENT_TOOLS_ONLY,
    ApiError,
    Block,
    BlockEncoder,
    Counts,
    ServedApi,
    dotted,
    event,
    invalid,
    present,
    take_apart,
    unsupported,
    validate,
)
from asyncstop.sources import Chunk, Finish

_STATEFUL = {"container": "no code runs here", "mcp_servers": CLIENT_TOOLS_ONLY}
_TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
_NO_EDITS = {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}  # From Claude Code.


class _Source(msgspec.Struct):
    type: str
    media_type: str = ""
    data: str = ""
    url: str = ""


class _Block(msgspec.Struct):
    type: str
    text: str = ""
    thinking: str = ""
    source: _Source | str | None = None
    title: str | None = None
    context: str | None = None
    citations: Json | list[Json] | None = None
    tool_name: str = ""
    id: str = ""
    name: str = ""
    input: Json = {}
    tool_use_id: str = ""
    content: "str | list[_Block] | Json | None" = None
    is_error: bool | None = None
    cache_control: Json | None = None


class _Message(msgspec.Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[_Block]
    output_config: Json | None = None


class _Tool(msgspec.Struct):
    name: str = ""
    type: str | None = None
    description: str | None = None
    input_schema: Json | None = None
    input_examples: list[Json] | None = None
    strict: bool | None = None
    cache_control: Json | None = None


class _ToolChoice(msgspec.Struct):
    type: Literal["auto", "any", "none", "tool"]
    name: str = ""
    disable_parallel_tool_use: bool = False


class _Format(msgspec.Struct):
    type: Literal["json_schema"]
    schema: Json


class _Request(msgspec.Struct):
    """The fields that a chat completion has under another name or in another shape."""

    messages: Annotated[list[_Message], Meta(min_length=1)]
    system: str | list[_Block] | None = None
    stop_sequences: list[str] | None = None
    tools: list[_Tool] | None = None
    tool_choice: _ToolChoice | None = None
    output_config: Json | None = None
    output_format: Json | None = None
    stream_options: Any = None
    n: Literal[1] | None = None


def to_chat(body: Json) -> Json:
    """Translate a request, or raise `ApiError`."""
    request, chat = take_apart(body, _Request, _STATEFUL)
    if chat.get("context_management") == _NO_EDITS:
        del chat["context_management"]
    chat |= dotted("output_config", request.output_config)
    for message in request.messages:
        chat |= dotted("output_config", message.output_config)
    chat |= present(
        messages=_messages(request),
        stop=request.stop_sequences,
        tools=[_function(tool) for tool in request.tools] if request.tools else None,
        reasoning_effort=chat.pop("output_config.effort", None),
    )
    if form := chat.pop("output_config.format", None) or request.output_format:
        schema = {"name": "output", "schema": validate(form, _Format).schema}
        chat["response_format"] = {"type": "json_schema", "json_schema": schema}
    if choice := request.tool_choice:
        named = {"type": "function", "function": {"name": choice.name}}
        chat["tool_choice"] = _TOOL_CHOICES.get(choice.type, named)
        if choice.disable_parallel_tool_use:
            chat["parallel_tool_calls"] = False
    return chat


def _messages(request: _Request) -> list[Json]:
    conversation = Conversation()
    conversation.say("system", _parts(request.system or None, "system"))
    for position, message in enumerate(request.messages):
        param = f"messages[{position}]"
        for block in _blocks(message.content, param):
            hints = present(cache_control=block.cache_control)
            if block.type == "tool_use":
                conversation.call(block.id, block.name, as_text(block.input), **hints)
            elif block.type == "tool_result":
                # A chat completion has no flag for a failure, so the model is told in words.
                parts = [text_part("Error:")] if block.is_error else []
                parts += _parts(block.content or "", param)
                parts[-1] |= hints
                conversation.result(block.tool_use_id, parts)
            elif block.type in ("thinking", "redacted_thinking"):
                conversation.think(block.thinking)
            else:
                conversation.say(message.role, _block_parts(block, param))
    return conversation.messages()


def _blocks(content: str | list[_Block] | Json | None, param: str) -> list[_Block]:
    if isinstance(content, dict):
        raise invalid("content must be a string or a list of blocks.", param)
    return [_Block("text", content)] if isinstance(content, str) else content or []


def _parts(content: str | list[_Block] | Json | None, param: str) -> list[Json]:
    return [part for block in _blocks(content, param) for part in _block_parts(block, param)]


def _block_parts(block: _Block, param: str) -> list[Json]:
    if isinstance(block.citations, dict) and block.citations.get("enabled"):
        raise unsupported("citations", "ask for quotations in the prompt", param)
    return [*_parts(block.context or None, param), _part(block, param)]


def _part(block: _Block, param: str) -> Json:
    hints = present(cache_control=block.cache_control)
    if block.type == "text":
        return text_part(block.text, **hints)
    if block.type == "tool_reference":  # Deferred tools are sent like any other.
        return text_part(f"Tool found: {block.tool_name}", **hints)
    if block.type not in ("image", "document") or not isinstance(block.source, _Source):
        advice = "send text, images, documents, and the client's own tool calls and results"
        raise unsupported(f"A block of type {block.type!r}", advice, param)
    source = block.source
    url = f"data:{source.media_type};base64,{source.data}" if source.data else source.url
    if block.type == "image" and source.type in ("base64", "url"):
        return {"type": "image_url", "image_url": {"url": url}} | hints
    if source.type == "base64":
        file = {"file_data": url, "filename": block.title or "document.pdf"}
        return {"type": "file", "file": file} | hints
    if source.type == "text":
        return text_part(f"{block.title}\n{source.data}" if block.title else source.data, **hints)
    advice = "nothing is stored or fetched here, so send the data itself"
    raise unsupported(f"A {block.type} source of type {source.type!r}", advice, param)


def _function(tool: _Tool) -> Json:
    if tool.type not in (None, "custom"):
        raise unsupported(f"A tool of type {tool.type!r}", CLIENT_TOOLS_ONLY, "tools")
    examples = [f"Example input: {as_text(each)}" for each in tool.input_examples or ()]
    function = present(
        name=tool.name,
        description="\n".join(filter(None, [tool.description, *examples])) or None,
        parameters=tool.input_schema,
        strict=tool.strict,
    )
    return present(type="function", function=function, cache_control=tool.cache_control)


_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}
_STOP_REASONS: dict[str, str] = {
    Finish.STOP: "end_turn",
    Finish.TOOL_CALLS: "tool_use",
    Finish.LENGTH: "max_tokens",
    Finish.FILTERED: "refusal",
}
_SIGNATURE = "unsigned"  # Some clients drop a thinking block that has none.
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "refusal": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


def error_body(error: ApiError) -> Json:
    """An error in Anthropic's shape, with the same `code` and `param` as in OpenAI's."""
    usual = "api_error" if error.status >= 500 else "invalid_request_error"
    fields = {"type": _ERROR_TYPES.get(error.status, usual), "message": str(error)}
    return {"type": "error", "error": fields | {"code": error.code, "param": error.param}}


class MessagesEncoder(BlockEncoder):
    """Writes a message.

    A client that did not ask for thinking expects the answer in its first block, so it is sent no
    reasoning. The exception is a tool call that was not forced: that client already checks each
    block's type, and some providers need the reasoning sent back with the call's result.
    """

    def __init__(self, body: Json, model: str) -> None:
        super().__init__(body, model)
        self._shows_reasoning = _type(body.get("thinking")) not in (None, "disabled")
        self._call_is_forced = _type(body.get("tool_choice")) in ("any", "tool")
        self._hidden_reasoning: list[str] = []

    def add(self, chunk: Chunk) -> bytes:
        if chunk.reasoning and not self._shows_reasoning:
            self._hidden_reasoning.append(chunk.reasoning)
            chunk = msgspec.structs.replace(chunk, reasoning="")
        return super().add(chunk)

    def finish(self, counts: Counts, extra: Json) -> bytes:
        called = any(block.kind == "call" for block in self._blocks)
        reason = "tool_use" if called else _STOP_REASONS.get(self._reason, self._reason)
        stop, usage = {"stop_reason": reason, "stop_sequence": None}, _usage(counts)
        if self.streamed:
            data = self._begin() + self._close()
            data += _event("message_delta", delta=stop, usage=usage, **extra)
            return data + _event("message_stop")
        content = [_content(block) for block in self._blocks]
        return msgspec.json.encode(self._message(content, usage) | stop | extra)

    def progress(self, extra: Json, *, asked: bool) -> bytes:
        """A ping by default, since some clients take any `message_delta` for the reply's end."""
        if asked:
            stop, usage = {"stop_reason": None, "stop_sequence": None}, {"output_tokens": 0}
            return self._begin() + _event("message_delta", delta=stop, usage=usage, **extra)
        return self._begin() + _event("ping", **extra)

    def fail(self, error: ApiError) -> bytes:
        return event(error_body(error), "error")

    def _write_calls(self, message: Mapping[str, Any], chunk: Chunk) -> bytes:
        data = b""
        if self._hidden_reasoning and not self._call_is_forced:
            data = self._write("reasoning", "".join(self._hidden_reasoning), chunk)
        return data + super()._write_calls(message, chunk)

    def _message(self, content: list[Json], usage: Json) -> Json:
        head = {"id": f"msg_{self._id}", "type": "message", "role": "assistant"}
        stop = {"stop_reason": None, "stop_sequence": None}
        return head | {"model": self._model, "content": content, "usage": usage} | stop

    def _opening(self) -> bytes:
        return _event("message_start", message=self._message([], _usage(Counts())))

    def _opened(self, block: Block) -> bytes:
        return _event("content_block_start", index=block.index, content_block=_content(block))

    def _grown(self, block: Block, text: str, chunk: Chunk) -> bytes:
        kind, field = _DELTAS[block.kind]
        return _event("content_block_delta", index=block.index, delta={"type": kind, field: text})

    def _closed(self, block: Block) -> bytes:
        data = b""
        if block.kind == "reasoning":
            delta = {"type": "signature_delta", "signature": _SIGNATURE}
            data = _event("content_block_delta", index=block.index, delta=delta)
        return data + _event("content_block_stop", index=block.index)


def _content(block: Block) -> Json:
    if block.kind == "call":
        arguments = msgspec.json.decode(block.text.strip() or "{}")
        return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": _SIGNATURE}
    return {"type": "text", "text": block.text}


def _usage(counts: Counts) -> Json:
    return {
        "input_tokens": max(0, counts.prompt - counts.cache_read - counts.cache_write),
        "cache_read_input_tokens": counts.cache_read,
        "cache_creation_input_tokens": counts.cache_write,
        "output_tokens": counts.output,
    }


def _type(setting: Any) -> Any:
    return setting.get("type") if isinstance(setting, dict) else None


def _event(kind: str, /, **fields: Any) -> bytes:
    return event({"type": kind, **fields}, kind)


MESSAGES = ServedApi("messages", to_chat, MessagesEncoder, error_body)
