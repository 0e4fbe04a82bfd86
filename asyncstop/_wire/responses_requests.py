"""Translates a request for OpenAI's Responses API into one for a chat completion.

Chat completions have only functions for tools. A custom tool takes free text, so it becomes a
function of one string. A tool in a namespace gets the namespace in front of its name. A tool search
that the client runs is a function already.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta

from asyncstop._wire.api import Json
from asyncstop._wire.conversation import Conversation, as_text, text_part
from asyncstop._wire.serving import (
    CLIENT_TOOLS_ONLY,
    dotted,
    invalid,
    present,
    take_apart,
    unsupported,
)

_RESEND = "conversations are not stored here, so send the entire conversation in input"
_STATEFUL = {
    "previous_response_id": _RESEND,
    "conversation": _RESEND,
    "context_management": _RESEND,
    "background": "responses are not stored here, so wait for the reply or stream it",
    "prompt": "there are no stored prompts here, so send its text in instructions",
}
_RENAMED = {"reasoning.effort": "reasoning_effort", "text.verbosity": "verbosity"}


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
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | Json = ""
    input: str | None = None
    output: str | list[_Part] | Json | None = None
    tools: list[Json] | None = None
    reasoning: Json | None = None
    text: Json | None = None


class _Request(msgspec.Struct):
    """The fields that a chat completion has under another name or in another shape."""

    input: str | list[_Item] = []
    instructions: str | None = None
    max_output_tokens: Annotated[int, Meta(ge=1, le=2**31)] | None = None
    tools: list[Json] | None = None
    tool_choice: str | Json | None = None
    text: Json | None = None
    reasoning: Json | None = None
    stream_options: Any = None
    n: Literal[1] | None = None


def to_chat(body: Json) -> Json:
    """Translate a request, or raise `ApiError`."""
    request, chat = take_apart(body, _Request, _STATEFUL)
    items = request.input
    if isinstance(items, str):
        items = [_Item(role="user", content=items)]
    updates = [item for item in items if item.type == "configuration_update"]
    settings: list[_Request | _Item] = [request, *updates]
    for each in settings:
        options = dotted("reasoning", each.reasoning) | dotted("text", each.text)
        chat |= {_RENAMED.get(name, name): value for name, value in options.items()}
    if form := chat.pop("text.format", None):
        chat["response_format"] = _nested(form, "json_schema")
    if "message.output_text.logprobs" in str(chat.get("include")):
        chat["logprobs"] = True
    limit, choice = request.max_output_tokens, _tool_choice(request.tool_choice)
    messages = _messages(request.instructions, items)
    return chat | _tools(body) | present(messages=messages, max_tokens=limit, tool_choice=choice)


def _messages(instructions: str | None, items: list[_Item]) -> list[Json]:
    conversation = Conversation()
    conversation.say("system", _parts(instructions or None, "instructions"))
    for position, item in enumerate(items):
        _add(item, conversation, f"input[{position}]")
    if messages := conversation.messages():
        return messages
    raise invalid("input may not be empty.", "input")


def _add(item: _Item, conversation: Conversation, param: str) -> None:
    call_id = item.call_id or ""
    match item.type:
        case "message" | None if item.role:
            # Most chat templates have no developer role, and all have the system role.
            role = "system" if item.role == "developer" else item.role
            conversation.say(role, _parts(item.content, param))
        case "message":
            raise invalid("A message needs a role.", param)
        case kind if kind in CALL_TYPES.values():
            arguments = item.arguments if item.input is None else {"input": item.input}
            name = function_name(item.name, item.namespace)
            conversation.call(call_id, name, as_text(arguments))
        case "function_call_output" | "custom_tool_call_output":
            output = as_text(item.output) if isinstance(item.output, dict) else item.output
            conversation.result(call_id, _parts(output, param))
        case "tool_search_output":
            found = ", ".join(tool.function_name for tool in tools_in(item.tools))
            conversation.result(call_id, [text_part(f"Tools found: {found or 'none'}")])
        case "reasoning":
            parts = item.content or item.summary or []
            conversation.think(parts if isinstance(parts, str) else "".join(p.text for p in parts))
        case "additional_tools" | "configuration_update":
            pass  # They change the tools and settings, not the messages.
        case "item_reference" | None:
            advice = 'only recent items are kept, so send items in full, with "store": false'
            raise unsupported("This item_reference", advice, param)
        case kind:
            advice = _RESEND if kind.startswith("compaction") else CLIENT_TOOLS_ONLY
            raise unsupported(f"An item of type {kind!r}", advice, param)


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


def _nested(flat: Any, kind: str) -> Any:
    """Chat completions put an object's fields under the name of its type."""
    if not isinstance(flat, dict) or flat.get("type") != kind:
        return flat
    return {"type": kind, kind: present(**{name: flat[name] for name in flat if name != "type"})}


def _tools(body: Json) -> Json:
    """The chat request's `tools`, with Codex's web search, if present, as a separate field.

    Codex CLI always offers the search beside its own tools, marked by ``external_web_access``, and
    works without it. Any other tool that the provider would run is refused.
    """
    declared = list(declared_tools(body))
    functions: dict[str, Json] = {}
    fields: Json = {}
    for tool in declared:
        if tool.runs_on_client:
            functions[tool.function_name] = tool.as_function()
        elif "external_web_access" in tool.definition and len(declared) > 1:
            fields["tools.web_search"] = True
        else:
            kind = tool.definition.get("type")
            raise unsupported(f"A tool of type {kind!r}", CLIENT_TOOLS_ONLY, "tools")
    return fields | {"tools": list(functions.values())}


def _tool_choice(choice: str | Json | None) -> str | Json | None:
    if not isinstance(choice, dict):
        return choice
    if choice.get("type") == "allowed_tools":
        allowed = [_tool_choice(tool.definition) for tool in tools_in(choice.get("tools"))]
        return {
            "type": "allowed_tools",
            "allowed_tools": present(mode=choice.get("mode"), tools=allowed),
        }
    if (kind := choice.get("type")) not in ("function", "custom"):
        raise unsupported(f"A tool of type {kind!r}", CLIENT_TOOLS_ONLY, "tool_choice")
    name = function_name(choice.get("name"), choice.get("namespace"))
    return {"type": "function", "function": {"name": name}}


CALL_TYPES = {
    "function": "function_call",
    "custom": "custom_tool_call",
    "tool_search": "tool_search_call",
}
"""For each type of tool that a client runs, the type of the item that calls it."""

_TEXT_INPUT = {
    "type": "object",
    "properties": {"input": {"type": "string"}},
    "required": ["input"],
}


class Tool(NamedTuple):
    """A tool's definition as the client gave it, and the namespace that holds it, if any."""

    definition: Json
    namespace: Json

    @property
    def function_name(self) -> str:
        return function_name(self.definition.get("name"), self.namespace.get("name"))

    @property
    def runs_on_client(self) -> bool:
        kind = self.definition.get("type")
        if kind == "tool_search":
            return self.definition.get("execution") == "client"
        return kind in ("function", "custom")

    def as_function(self) -> Json:
        """The tool in the chat format."""
        tool = self.definition
        notes = [self.namespace.get("description"), tool.get("description")]
        match tool.get("format"):
            case {"syntax": syntax, "definition": grammar}:
                notes.append(f"The input must match this {syntax} grammar:\n{grammar}")
        function = present(
            name=self.function_name,
            description="\n\n".join(str(note) for note in notes if note) or None,
            parameters=_TEXT_INPUT if tool["type"] == "custom" else tool.get("parameters"),
            strict=tool.get("strict"),
        )
        return {"type": "function", "function": function}

    def call(self, arguments: str) -> Json:
        """The fields of the output item that calls this tool with these JSON arguments."""
        kind = self.definition["type"]
        call = present(
            type=CALL_TYPES[kind],
            name=self.definition.get("name"),
            namespace=self.namespace.get("name"),
        )
        if kind == "function":
            return call | {"arguments": arguments}
        parsed: Any = {}
        with suppress(ValueError):
            parsed = msgspec.json.decode(arguments, type=dict)
        if kind == "tool_search":
            return call | {"execution": "client", "arguments": parsed}
        # If the model did not use the one parameter, the tool will tell it what is wrong.
        return call | {"input": text if isinstance(text := parsed.get("input"), str) else arguments}


def function_name(name: str | None, namespace: str | None = None) -> str:
    """What the model calls a tool. Only a tool search has no name of its own."""
    name = name or "tool_search"
    return str(name) if namespace in (None, "", "functions") else f"{namespace}__{name}"


def declared_tools(body: Json) -> Iterator[Tool]:
    """A request's tools, including those that items of its conversation added."""
    for holder in (body, *_objects(body.get("input"))):
        yield from tools_in(holder.get("tools"))


def tools_in(definitions: Any) -> Iterator[Tool]:
    """The tools in a list of definitions, with each namespace opened."""
    for tool in _objects(definitions):
        if tool.get("type") == "namespace":
            yield from (Tool(inner, tool) for inner in _objects(tool.get("tools")))
        else:
            yield Tool(tool, {})


def _objects(value: Any) -> list[Json]:
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []
