"""The client side of the Responses API: requests and decoding."""

from typing import Any

import msgspec

from asyncstop._wire.api import LIMIT_NAMES, Api, Json, parts_of, token_limit
from asyncstop._wire.decoder import WireDecoder
from asyncstop._wire.reply import PromptDetails, ReplyBuffer, Token
from asyncstop.sources import Finish


def translate(request: Json) -> Json:
    """`request`, with any messages, tools and settings of the chat format in this API's form."""
    if request.get("conversation") or request.get("background"):
        raise ValueError("Traces cannot share a stored conversation, or run in the background")
    body = {name: value for name, value in request.items() if name not in LIMIT_NAMES}
    body["input"] = [item for message in body["input"] for item in _items(message)]
    if limit := token_limit(request):
        body["max_output_tokens"] = limit
    if "tools" in body:
        # `strict` defaults to false in the chat format, but to true in this API.
        body["tools"] = [_flattened(tool, "function", strict=False) for tool in body["tools"]]
    if isinstance(body.get("tool_choice"), dict):
        body["tool_choice"] = _flattened(body["tool_choice"], "function")
    if form := body.pop("response_format", None):
        body["text"] = {"format": _flattened(form, "json_schema")} | body.get("text", {})
    if verbosity := body.pop("verbosity", None):
        body["text"] = {"verbosity": verbosity} | body.get("text", {})
    if effort := body.pop("reasoning_effort", None):
        body["reasoning"] = {"effort": effort} | body.get("reasoning", {})
    return body


def _flattened(value: Json, kind: str, **defaults: Any) -> Json:
    """Move up the fields that the chat format nests under the name of the object's type."""
    return {"type": kind, **defaults, **value[kind]} if kind in value else value


def _items(message: Json) -> list[Json]:
    role, content = message.get("role"), message.get("content")
    if "type" in message or not role:
        return [message]
    if isinstance(content, list):
        content = [_part(part, role) for part in parts_of(content)]
    if role == "tool":
        call_id = message.get("tool_call_id")
        return [{"type": "function_call_output", "call_id": call_id, "output": content or ""}]
    calls = [
        {"type": "function_call", "call_id": call.get("id"), **call.get("function", {})}
        for call in message.get("tool_calls") or ()
    ]
    said = {"role": role, "content": content or message.get("refusal") or ""}
    if role == "assistant":
        said["type"] = "message"  # The format makes it optional, but llama-server does not.
    if "phase" in message:
        said["phase"] = message["phase"]
    return [said, *calls] if said["content"] or not calls else calls


def _part(part: Json, role: str) -> Json:
    match part:
        case {"type": "text", "text": text}:
            return {"type": "output_text" if role == "assistant" else "input_text", "text": text}
        case {"type": "image_url", "image_url": {"url": url} as image}:
            return {"type": "input_image", "image_url": url, "detail": image.get("detail", "auto")}
        case {"type": "file", "file": dict(file)}:
            return {"type": "input_file", **file}
    return part


def _ask_logprobs(body: Json, k: int) -> Json:
    include = sorted({*body.get("include", ()), "message.output_text.logprobs"})
    return {"top_logprobs": max(k, body.get("top_logprobs") or 0), "include": include}


class _Usage(msgspec.Struct, gc=False):
    input_tokens: int | None = None
    output_tokens: int | None = None
    input_tokens_details: PromptDetails | None = None


class _Incomplete(msgspec.Struct, gc=False):
    reason: str | None = None


class _Item(msgspec.Struct, gc=False):
    type: str | None = None
    phase: str | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: Any = None


class _Content(msgspec.Struct, gc=False):
    text: str | None = None
    refusal: str | None = None
    logprobs: list[Token] | None = None


class _CompleteItem(_Item, gc=False):
    content: list[_Content] | None = None
    summary: list[_Content] | None = None


class _Response(msgspec.Struct, gc=False):
    status: str | None = None
    usage: _Usage | None = None
    error: Any = None
    incomplete_details: _Incomplete | None = None
    max_output_tokens: int | None = None


class _ResponsesEvent(_Response, gc=False):
    """An event or, with `output`, a complete response."""

    type: str | None = None
    message: Any = None
    code: Any = None
    delta: Any = None
    logprobs: list[Token] | None = None
    item: _Item | None = None
    response: _Response | None = None
    output: list[_CompleteItem] | None = None


class ResponsesDecoder(WireDecoder[_ResponsesEvent]):
    """Decodes a response, streamed or not."""

    _parser = msgspec.json.Decoder(_ResponsesEvent)
    _in_commentary = False
    """Whether the current message is interim commentary rather than the answer."""

    def _read(self, event: _ResponsesEvent) -> None:
        if event.error or event.type == "error":
            raise self._server_error(event.error or {"message": event.message, "code": event.code})
        reply = self._reply(0)
        kind = (event.type or "").removeprefix("response.")
        if kind.endswith(".delta") and isinstance(event.delta, str):
            self._add(reply, kind.removesuffix(".delta"), event.delta, event.logprobs or [])
        elif kind == "output_item.added" and event.item:
            self._in_commentary = event.item.phase == "commentary"
        elif kind == "output_item.done" and event.item:
            self._add_call(reply, event.item)
        elif kind in ("completed", "incomplete", "failed"):
            self._end(reply, kind, event.response or _Response())
        elif event.output is not None:
            for item in event.output:
                self._add_complete(reply, item)
            self._end(reply, event.status, event)

    def _add(self, reply: ReplyBuffer, kind: str, text: str, scores: list[Token]) -> None:
        if kind.startswith("reasoning") or (kind == "output_text" and self._in_commentary):
            reply.add_scored("", text, "", scores)
        elif kind == "output_text":
            reply.add_scored(text, "", "", scores)
        elif kind == "refusal":
            reply.refuse(text)
            reply.add(unseen=text)
        elif kind == "function_call_arguments":
            reply.add(unseen=text)

    def _add_call(self, reply: ReplyBuffer, item: _Item) -> None:
        if item.type == "function_call":
            reply.add_call(None, item.call_id, item.name, item.arguments or "{}")

    def _add_complete(self, reply: ReplyBuffer, item: _CompleteItem) -> None:
        self._in_commentary = item.phase == "commentary"
        kind = "output_text" if item.type == "message" else item.type or ""
        for part in item.content or item.summary or ():
            text = part.refusal or part.text or ""
            self._add(reply, "refusal" if part.refusal else kind, text, part.logprobs or [])
        self._add_call(reply, item)

    def _end(self, reply: ReplyBuffer, status: str | None, response: _Response) -> None:
        self.done = True
        if status == "failed":
            raise self._server_error(response.error)
        if usage := response.usage:
            cached = usage.input_tokens_details or PromptDetails()
            counts = (usage.input_tokens, usage.output_tokens)
            self._count(*counts, cached.cached_tokens, cached.cache_write_tokens)
        # Most servers call a reply "completed" even when its limit cut it short.
        self.limit = response.max_output_tokens
        if status == "completed" and response.status != "incomplete":
            self._finish(reply, "stop")
        else:
            reason = Finish.of((response.incomplete_details or _Incomplete()).reason)
            self._finish(reply, Finish.ERROR if reason.is_complete else reason)


RESPONSES = Api(
    "responses",
    prompt_fields=lambda messages: {"input": messages},
    translate=translate,
    ask_logprobs=_ask_logprobs,
    decoder=ResponsesDecoder,
)
