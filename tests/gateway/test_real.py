"""``asyncstop serve`` with clients in other languages, and in front of a real llama-server."""

import asyncio
import json
import subprocess
import urllib.request
from typing import Literal

import openai
import pytest
from pydantic import BaseModel

from asyncstop.testing import LoopbackServer, Reply
from tests.gateway.support import (
    QUESTION,
    UPSTREAM_APIS,
    WEATHER,
    anthropic_client,
    openai_client,
    run_agent,
    samples,
    serve,
)
from tests.servers import llama

pytestmark = pytest.mark.real

NODE_CLIENT = """
import OpenAI from "openai";

const client = new OpenAI({ baseURL: process.argv[2], apiKey: "unused", maxRetries: 0 });
const request = JSON.parse(process.argv[3]);
const whole = await client.chat.completions.create(request);
const streamed = await client.chat.completions.stream(request).finalChatCompletion();
const refused = await client.chat.completions
  .create({ ...request, stream: true, asyncstop: { max_traces: 4000 } })
  .catch((error) => [error.constructor.name, error.param]);
console.log(JSON.stringify({ replies: [whole, streamed], refused }));
"""

CAPITAL = {
    "model": "any",
    "messages": [{"role": "user", "content": "What is the capital of France? Reply in JSON."}],
    "response_format": {
        "type": "json_schema",
        "json_schema": {
            "name": "capital",
            "schema": {
                "type": "object",
                "properties": {"capital": {"enum": ["Lima", "Oslo", "Paris"]}},
                "required": ["capital"],
                "additionalProperties": False,
            },
        },
    },
    "temperature": 0.7,
    "max_tokens": 40,
    "seed": 1,
}


async def output(*command):
    process = await asyncio.create_subprocess_exec(*command, stdout=subprocess.PIPE)
    printed, _ = await process.communicate()
    assert process.returncode == 0
    return printed.decode()


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    """Sends a request with OpenAI's Node client, whole and then streamed."""
    folder = tmp_path_factory.mktemp("node")
    (folder / "client.mjs").write_text(NODE_CLIENT)
    subprocess.run(["npm", "install", "--prefix", folder, "--no-audit", "openai"], check=True)

    async def send(url, request):
        got = json.loads(await output("node", folder / "client.mjs", url, json.dumps(request)))
        assert got["refused"] == ["BadRequestError", "asyncstop"]
        return got["replies"]

    return send


async def curl(url, request):
    flags = ["-sS", "--fail-with-body", "-H", "Content-Type: application/json"]
    return await output("curl", f"{url}/chat/completions", *flags, "-d", json.dumps(request))


@pytest.mark.parametrize("heartbeat", ["20", "0.01"])
async def test_node_and_curl(node, heartbeat):
    """Both read a voted tool call, whole and streamed, with heartbeats before it or without."""
    request = {"model": "any", "messages": QUESTION, "tools": [WEATHER]}
    reply = Reply("One moment.", tool_calls=[("weather", {"city": "Oslo"})], delay=0.02)
    async with (
        LoopbackServer(reply) as upstream,
        serve("--base-url", upstream.url, "--model", "m", "--heartbeat", heartbeat) as (_, url),
    ):
        replies = [*await node(url, request), json.loads(await curl(url, request))]
        events = await curl(url, request | {"stream": True})
    for each in replies:
        [call] = each["choices"][0]["message"]["tool_calls"]
        assert json.loads(call["function"]["arguments"]) == {"city": "Oslo"}
        assert each["asyncstop"]["decided"]
    assert events.startswith(": voting") == (heartbeat == "0.01")
    assert '"finish_reason":"tool_calls"' in events
    assert events.endswith("data: [DONE]\n\n")


async def test_every_client_through_to_llama_server(llama_server, node):
    """Each gets a vote on JSON, and the server's own complaint about a long prompt is a 400."""
    async with (
        serve("--base-url", llama_server, "--model", "m", "--max-traces", "8") as (_, url),
        openai.AsyncOpenAI(base_url=url, api_key="unused", max_retries=0) as client,
    ):
        replies = [
            (await client.chat.completions.create(**CAPITAL)).to_dict(),
            json.loads(await curl(url, CAPITAL | {"asyncstop": {"prune": "deepconf"}})),
            *await node(url, CAPITAL),
        ]
        with pytest.raises(openai.BadRequestError, match="context"):
            await client.chat.completions.create(
                model="any", messages=[{"role": "user", "content": "word " * 3000}], stream=True
            )
    for reply in replies:
        vote = reply["asyncstop"]
        assert json.loads(reply["choices"][0]["message"]["content"]) == vote["answer"]
        assert vote["answer"] == {"capital": "Paris"}
        assert sum(line["votes"] for line in vote["tally"]) >= 3


async def test_leaving_frees_llama_servers_slots(llama_server):
    """The server stops decoding long before its replies would have ended."""

    async def until_processing(count):
        def read():
            with urllib.request.urlopen(llama_server.removesuffix("/v1") + "/metrics") as response:
                return samples(response.read().decode())["llamacpp:requests_processing",]

        while await asyncio.to_thread(read) != count:  # noqa: ASYNC110 (another process)
            await asyncio.sleep(0.02)

    endless = {"logit_bias": {"0": -100, "2": -100}, "max_tokens": 900}  # SmolLM2's end tokens.
    async with (
        serve("--base-url", llama_server, "--model", "m") as (_, url),
        openai.AsyncOpenAI(base_url=url, api_key="unused", max_retries=0) as client,
    ):
        create = client.chat.completions.create
        asking = asyncio.create_task(create(model="any", messages=QUESTION, n=6, **endless))
        await asyncio.wait_for(until_processing(6), 30)
        asking.cancel()
        await asyncio.wait_for(until_processing(0), 5)


# SmolLM2's own template has no tools. From this one llama-server learns how calls are written, and
# the model, which was never taught to call, learns it from the worked examples.
TOOL_TEMPLATE = """\
{%- if tools %}<|im_start|>system
Tools: {{ tools | tojson }}<|im_end|>
{% endif %}
{%- for message in messages %}<|im_start|>{{ message.role }}
{{ message.content or "" }}
{%- for call in message.tool_calls or [] %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>
{%- endfor %}<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""


def worked_examples(*cities):
    """Earlier turns, as Anthropic's messages, in which the weather tool was called."""
    for city in cities:
        call = {"type": "tool_use", "id": city, "name": "weather", "input": {"city": city}}
        result = {"type": "tool_result", "tool_use_id": city, "content": "Dry"}
        yield {"role": "user", "content": f"Weather in {city}?"}
        yield {"role": "assistant", "content": [call]}
        yield {"role": "user", "content": [result]}
        yield {"role": "assistant", "content": "Dry."}


@pytest.mark.parametrize("api", UPSTREAM_APIS)
async def test_a_tool_call_is_voted_on_over_each_of_llama_servers_apis(llama_with_tools, api):
    tool = {"name": "weather", "input_schema": WEATHER["function"]["parameters"]}
    question = {"role": "user", "content": "Weather in Oslo?"}
    request = {"model": "any", "max_tokens": 40, "tools": [tool], "tool_choice": {"type": "any"}}
    request["messages"] = [*worked_examples("Lima", "Rome", "Paris"), question]
    flags = ("--base-url", llama_with_tools, "--model", "m", "--api", api, "--max-traces", "8")
    async with (
        serve(*flags, "--schedule", "frugal") as (_, url),
        anthropic_client(url) as client,
        client.messages.stream(**request, extra_body={"temperature": 0.3}) as stream,
    ):
        [end] = [event async for event in stream if event.type == "message_delta"]
        [call] = (await stream.get_final_message()).content
    assert (call.name, call.input) == ("weather", {"city": "Oslo"})
    assert end.asyncstop["decided"]


@pytest.fixture(scope="module")
def llama_with_tools():
    with llama("--jinja", "--chat-template", TOOL_TEMPLATE, slots=1) as url:
        yield url


@pytest.mark.parametrize("streamed", [False, True])
async def test_the_agents_sdk_through_to_llama_server(llama_server, streamed):
    agents = pytest.importorskip("agents")

    class Country(BaseModel):
        capital: Literal["Lima", "Oslo", "Paris"]

    agent = agents.Agent("Geographer", output_type=Country)
    async with (
        serve("--base-url", llama_server, "--model", "m", "--max-traces", "8") as (_, url),
        openai_client(url) as client,
    ):
        question = CAPITAL["messages"][0]["content"]
        result = await run_agent(client, agent, question, streamed=streamed)
    assert result.final_output == Country(capital="Paris")
