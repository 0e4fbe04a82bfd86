"""A request to OpenAI's Responses API, as the same request for a chat completion."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from asyncstop._wire.conversation import Conversation, text_part
from asyncstop._wire.serving import Json, invalid, present, take_apart, unsupported, validate

RESEND = "nothing is stored here, so send the whole conversation in input"

_STATEFUL = {
    "previous_response_id": RESEND,
    "conversation": RESEND,
    "context_management": RESEND,
    "background": "nothing is stored here, so wait for the reply or stream it",
    "prompt": "there are no stored prompts here, so send its text in instructions",
}
_FUNCTIONS_ONLY = "only functions that the client runs can be voted on"


class _Part(msgspec.Struct):
    type: str
    text: str = ""
    refusal: str = ""
    image_url: str | None = None
    detail: str | None = None
    file_id: str | None = None
    file_data: str | None = None
    filename: str | None = None
    prompt_cache_breakpoint: Json | None = None
    cache_control: Json | None = None


class _Item(msgspec.Struct):
    type: str | None = None
    role: Literal["user", "assistant", "system", "developer"] | None = None
    content: str | list[_Part] | None = None
    summary: list[_Part] | None = None
    call_id: str = ""
    name: str | None = None
    arguments: str | Json = ""
    output: str | list[_Part] | Json | None = None


class _Text(msgspec.Struct):
    format: Json | None = None
    verbosity: str | None = None


class _Reasoning(msgspec.Struct):
    effort: str | None = None


class _Request(msgspec.Struct):
    """The fields that a chat completion has under another name or in another shape."""

    input: str | list[_Item] = []
    instructions: str | None = None
    max_output_tokens: Annotated[int, Meta(ge=1, le=2**31)] | None = None
    tools: list[Json] | None = None
    tool_choice: str | Json | None = None
    text: _Text | None = None
    reasoning: _Reasoning | None = None
    stream_options: Any = None
    n: Literal[1] | None = None


def to_chat(body: Json) -> Json:
    """Translate a request, or raise `ApiError`."""
    request, kept = take_apart(body, _Request, _STATEFUL)
    text = request.text or _Text()
    if kept.get("truncation") == "disabled":
        del kept["truncation"]
    return kept | present(
        messages=_messages(request),
        max_tokens=request.max_output_tokens,
        tools=[_function(tool, "tools") for tool in request.tools] if request.tools else None,
        tool_choice=_tool_choice(request.tool_choice),
        response_format=_nested(text.format, "json_schema") if text.format else None,
        verbosity=text.verbosity,
        reasoning_effort=request.reasoning.effort if request.reasoning else None,
    )


def _messages(request: _Request) -> list[Json]:
    conversation = Conversation()
    conversation.say("system", _parts(request.instructions or None, "instructions"))
    items = request.input
    if isinstance(items, str):
        items = [_Item(role="user", content=items)]
    for place, item in enumerate(items):
        param = f"input[{place}]"
        if item.role and item.type in (None, "message"):
            # Most chat templates know no developer, and every server knows the system.
            role = "system" if item.role == "developer" else item.role
            conversation.say(role, _parts(item.content, param))
        elif item.type == "function_call":
            conversation.call(item.call_id, item.name or "", _as_text(item.arguments))
        elif item.type == "function_call_output":
            output = _as_text(item.output) if isinstance(item.output, dict) else item.output
            conversation.result(item.call_id, _parts(output, param))
        elif item.type == "reasoning":
            parts = item.content or item.summary or []
            conversation.think(parts if isinstance(parts, str) else "".join(p.text for p in parts))
        elif item.type in (None, "item_reference", "compaction"):
            raise unsupported(item.type or "item_reference", RESEND, param)
        elif item.type == "message":
            raise invalid("A message needs a role.", param)
        else:
            raise unsupported(f"An item of type {item.type!r}", _FUNCTIONS_ONLY, param)
    if messages := conversation.messages():
        return messages
    raise invalid("input may not be empty.", "input")


def _as_text(value: str | Json) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


def _parts(content: str | list[_Part] | None, param: str) -> list[Json]:
    if isinstance(content, list):
        return [_part(part, param) for part in content]
    return [] if content is None else [text_part(content)]


def _part(part: _Part, param: str) -> Json:
    hints = present(
        prompt_cache_breakpoint=part.prompt_cache_breakpoint, cache_control=part.cache_control
    )
    if part.file_id:
        raise unsupported("file_id", "no files are stored here, so send the data itself", param)
    if part.type in ("input_text", "output_text", "text", "refusal"):
        return text_part(part.text or part.refusal, **hints)
    if part.type == "input_image" and part.image_url:
        image = present(url=part.image_url, detail=part.detail)
        return {"type": "image_url", "image_url": image} | hints
    if part.type == "input_file" and part.file_data:
        file = present(file_data=part.file_data, filename=part.filename)
        return {"type": "file", "file": file} | hints
    raise unsupported(f"This {part.type!r} part", "send text, image_url or file_data", param)


def _nested(flat: Json, kind: str) -> Json:
    """Chat completions put an object's fields under the name of its type."""
    if flat.get("type") != kind:
        return flat
    return {"type": kind, kind: present(**{name: flat[name] for name in flat if name != "type"})}


def _function(tool: Json, param: str) -> Json:
    if tool.get("type") != "function":
        raise unsupported(f"A tool of type {tool.get('type')!r}", _FUNCTIONS_ONLY, param)
    shared = ("type", "name", "description", "parameters", "strict")
    return _nested({name: tool.get(name) for name in shared}, "function")


def _tool_choice(choice: str | Json | None) -> str | Json | None:
    if not isinstance(choice, dict):
        return choice
    if choice.get("type") != "allowed_tools":
        return _function(choice, "tool_choice")
    tools = validate({"tools": choice.get("tools")}, _Request).tools or []
    allowed = choice | {"tools": [_function(tool, "tool_choice") for tool in tools]}
    return _nested(allowed, "allowed_tools")
