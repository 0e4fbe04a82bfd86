"""Requests in the chat format, as the other two formats must get them; and types as schemas."""

from dataclasses import dataclass

import pydantic
import pytest

from asyncstop import Controller
from asyncstop._wire.messages_client import MessagesDecoder
from asyncstop._wire.reply import Draft
from asyncstop.answers import JSON
from asyncstop.backends import OpenAICompatible, TransientError
from asyncstop.strategies import Strategy
from asyncstop.testing import LoopbackServer, Reply
from tests.backends.support import decode, read, sse, text

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
IMAGE = "data:image/png;base64,AAAA"


def call(id):
    return {"id": id, "type": "function", "function": {"name": "f", "arguments": '{"city":"A"}'}}


MESSAGES = [
    {"role": "system", "content": "Be brief"},
    {
        "role": "user",
        "content": [
            {"type": "text", "text": "Where?"},
            {"type": "image_url", "image_url": {"url": IMAGE}},
        ],
    },
    {"role": "assistant", "content": "Let me see", "tool_calls": [call("1"), call("f:2")]},
    {"role": "tool", "tool_call_id": "1", "content": "Sun"},
    {"role": "tool", "tool_call_id": "f:2", "content": "Rain"},
]
SETTINGS = {
    "tools": [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}],
    "tool_choice": {"type": "function", "function": {"name": "f"}},
    "parallel_tool_calls": False,
    "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}},
    "max_completion_tokens": 99,
    "reasoning_effort": "low",
}


async def sent(api, messages, **settings):
    async with LoopbackServer() as server:
        await read(OpenAICompatible(server.url, model="m", api=api).chat(messages, **settings))
    return server.requests[0].body


async def test_as_responses():
    """What is already in that format passes unchanged."""
    body = await sent("responses", MESSAGES, **SETTINGS)
    picture = {"type": "input_image", "image_url": IMAGE, "detail": "auto"}
    made = {"type": "function_call", "name": "f", "arguments": '{"city":"A"}'}
    assert body == {
        "model": "m",
        "input": [
            {"role": "system", "content": "Be brief"},
            {"role": "user", "content": [{"type": "input_text", "text": "Where?"}, picture]},
            {"type": "message", "role": "assistant", "content": "Let me see"},
            made | {"call_id": "1"},
            made | {"call_id": "f:2"},
            {"type": "function_call_output", "call_id": "1", "output": "Sun"},
            {"type": "function_call_output", "call_id": "f:2", "output": "Rain"},
        ],
        "tools": [{"type": "function", "name": "f", "parameters": SCHEMA, "strict": False}],
        "tool_choice": {"type": "function", "name": "f"},
        "parallel_tool_calls": False,
        "text": {"format": {"type": "json_schema", "name": "a", "schema": SCHEMA}},
        "max_output_tokens": 99,
        "reasoning": {"effort": "low"},
        "stream": True,
    }
    native = dict(body)
    assert await sent("responses", native.pop("input"), **native) == body


async def test_as_messages():
    """What is already in that format passes unchanged."""
    body = await sent("messages", MESSAGES, stop="END", **SETTINGS)
    source = {"type": "base64", "media_type": "image/png", "data": "AAAA"}
    use = {"type": "tool_use", "name": "f", "input": {"city": "A"}}
    contents = [
        [{"type": "text", "text": "Where?"}, {"type": "image", "source": source}],
        [{"type": "text", "text": "Let me see"}, use | {"id": "1"}, use | {"id": "f_2"}],
        [
            {"type": "tool_result", "tool_use_id": "1", "content": "Sun"},
            {"type": "tool_result", "tool_use_id": "f_2", "content": "Rain"},
        ],
    ]
    # The picture makes the prompt long enough to be cached.
    mark = {"cache_control": {"type": "ephemeral"}}
    contents[-1][-1] |= mark
    schema = SCHEMA | {"additionalProperties": False}
    assert body == {
        "model": "m",
        "system": [{"type": "text", "text": "Be brief"} | mark],
        "messages": [
            {"role": role, "content": content}
            for role, content in zip(["user", "assistant", "user"], contents, strict=True)
        ],
        "tools": [{"name": "f", "input_schema": SCHEMA}],
        "tool_choice": {"type": "tool", "name": "f", "disable_parallel_tool_use": True},
        "output_config": {"format": {"type": "json_schema", "schema": schema}, "effort": "low"},
        "max_tokens": 99,
        "stop_sequences": ["END"],
        "stream": True,
    }
    native = dict(body)
    assert await sent("messages", native.pop("messages"), **native) == body


async def test_anthropics_signed_thinking_goes_back_with_its_call():
    """The API refuses the next turn without it."""
    parts = [
        ({"type": "thinking"}, {"thinking": "h"}, {"thinking": "m"}, {"signature": "s"}),
        ({"type": "tool_use", "id": "1", "name": "f", "input": {}}, {"partial_json": "{}"}),
    ]
    events = [
        {"index": index, "delta" if place else "content_block": part}
        for index, block in enumerate(parts)
        for place, part in enumerate(block)
    ]
    decoder = MessagesDecoder(tools=True)
    decoder.feed(sse(*events, {"delta": {"stop_reason": "tool_use"}}))
    body = await sent("messages", [decoder.end()[-1].payload])
    assert body["messages"][0]["content"] == [
        {"type": "thinking", "thinking": "hm", "signature": "s"},
        {"type": "tool_use", "id": "1", "name": "f", "input": {}},
    ]


def test_an_overloaded_anthropic_is_retried():
    """Its error comes as an event, after the message has started."""
    decoder = MessagesDecoder()
    error = {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}
    decoder.feed(sse({"type": "message_start", "message": {"usage": {"input_tokens": 3}}}, error))
    with pytest.raises(TransientError, match="529: Overloaded"):
        decoder.end()


def test_commentary_is_not_the_answer():
    """A response may say things on the way, in a message of their own."""
    events = []
    for phase, words in [("commentary", "Maybe 3."), ("final_answer", "4")]:
        events.append({"type": "response.output_item.added", "item": {"phase": phase}})
        events.append({"type": "response.output_text.delta", "delta": words})
    assert text(decode(sse(*events, {"type": "response.completed"}))) == "4"


@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
async def test_prose_before_a_call_can_be_read_live(api):
    """It is kept out of `text`, which is what is voted on."""
    async with LoopbackServer(Reply("One moment.", tool_calls=[("f", {})])) as server:
        llm = OpenAICompatible(server.url, model="m", api=api)
        *early, last = await read(llm.chat("x", tools=SETTINGS["tools"]))
    assert "".join(chunk.draft for chunk in early if isinstance(chunk, Draft)) == "One moment."
    assert (text(early), last.text) == ("", '[{"arguments":{},"name":"f"}]')


class Line(pydantic.BaseModel):
    default: str = "none"
    quantity: int = pydantic.Field(ge=1)


class Invoice(pydantic.BaseModel):
    first: Line = pydantic.Field(description="The first line")
    rest: list[Line]


@dataclass
class Tree:
    children: "list[Tree]"


async def test_a_pydantic_model_as_the_response_format():
    """It becomes a strict schema, in which a field may be named like a keyword."""
    form = (await sent("chat", "x", response_format=Invoice))["response_format"]["json_schema"]
    schema, line = form["schema"], form["schema"]["$defs"]["Line"]
    assert (form["name"], form["strict"], schema["type"]) == ("Invoice", True, "object")
    assert schema["properties"]["first"] == line | {"description": "The first line"}
    assert (line["required"], line["additionalProperties"]) == (["default", "quantity"], False)
    assert line["properties"]["default"] == {"title": "Default", "type": "string"}
    assert line["properties"]["quantity"]["minimum"] == 1
    # Anthropic refuses limits on values.
    assert "minimum" not in str(await sent("messages", "x", response_format=Invoice))


@pytest.mark.parametrize(
    ("annotation", "kind", "strict"),
    [(Tree, "object", True), (dict[str, int], "object", False), (list[int], "array", False)],
)
async def test_other_types_as_the_response_format(annotation, kind, strict):
    """Strict mode is asked for only where OpenAI allows it."""
    form = (await sent("chat", "x", response_format=annotation))["response_format"]["json_schema"]
    assert (form["schema"]["type"], form["strict"]) == (kind, strict)


async def test_a_strategy_takes_an_extractor():
    """A rule that must be a name says so."""
    async with LoopbackServer('{"children": []}') as server:
        llm = OpenAICompatible(server.url, model="m")
        strategy = Strategy(extract=JSON(Tree), sampling={"response_format": Tree})
        run = strategy.prepare(llm.chat, "?")
        assert isinstance(run, Controller)
        assert (await run.run()).answer == Tree([])
    with pytest.raises(TypeError, match="stop must be a name"):
        Strategy(stop=object()).arguments()
