"""CPU for a vote of five through each framework, the gateway and `Batch`, beside five plain calls.

Run as ``python -m benchmarks.interfaces``, with some interfaces' or cases' names to time only
those. The plain calls are streamed, all at once, through the same framework or gateway, or through
the openai SDK for `Batch`. The server has its own process, and each figure is the median of its
rounds. Every vote adds to the stats and is checked for loops, as by default.
"""

import asyncio
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from contextlib import AsyncExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

import agents
import openai
from langchain_openai import ChatOpenAI
from pydantic import BaseModel, create_model
from pydantic_ai import Agent, NativeOutput, Tool
from pydantic_ai.messages import ModelRequest, ModelResponse, TextPart
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from asyncstop import Batch, Controller, Policy
from asyncstop.backends import OpenAICompatible
from asyncstop.integrations import agents as for_agents
from asyncstop.integrations import langchain as for_langchain
from asyncstop.integrations import pydantic_ai as for_pydantic_ai
from asyncstop.testing import LoopbackServer, Reply
from benchmarks.gateway import cpu_seconds, post
from benchmarks.gateway import gateway as serve

TRACES, ROUNDS, PROMPTS = 5, 9, 10
VOTE = {"stop": "none", "max_traces": TRACES, "schedule": "eager"}
PARAMETERS = {"type": "object", "properties": {f"field{n}": {"type": "string"} for n in range(8)}}


class Row(BaseModel):
    item: str
    price: int


class Table(BaseModel):
    rows: list[Row]


def label(count):
    return create_model("Route", team=Literal[tuple(f"team{n}" for n in range(count))])


@dataclass
class Case:
    """What to ask the server for, its type, earlier messages of 100 words, and tools on offer."""

    prompt: str
    output: type[BaseModel] | None = None
    history: int = 0
    tools: int = 0

    @property
    def messages(self):
        roles = ["user", "assistant"] * (self.history // 2)
        earlier = [{"role": role, "content": "word " * 100} for role in roles]
        return [*earlier, {"role": "user", "content": self.prompt}]

    @property
    def definitions(self):
        return [
            {"name": f"tool{n}", "description": "Does a thing.", "parameters": PARAMETERS}
            for n in range(self.tools)
        ]

    @property
    def functions(self):
        return [{"type": "function", "function": each} for each in self.definitions]

    @property
    def settings(self):
        """The fields of a chat request, beside its messages."""
        settings = {"tools": self.functions} if self.tools else {}
        if self.output:
            schema = {"name": "output", "schema": self.output.model_json_schema()}
            settings["response_format"] = {"type": "json_schema", "json_schema": schema}
        return settings


CASES = {
    "small": Case("words 10"),
    "long-prompt": Case("words 10", history=200, tools=20),
    "long-reply": Case("words 500"),
    "10-rows": Case("rows 10", Table),
    "100-rows": Case("rows 100", Table),
    "20-labels": Case("label 1", label(20)),
    "200-labels": Case("label 1", label(200)),
    "loop-150": Case("loop 150"),
    "loop-1500": Case("loop 1500"),
}


def reply_to(received):
    """With ``loop``, one request in five repeats itself, for that many tokens of 80 characters."""
    kind, size = received.messages[-1]["content"].split()[:2]
    if kind == "rows":
        return json.dumps({"rows": [{"item": f"i{n}", "price": n} for n in range(int(size))]})
    if kind == "label":
        return json.dumps({"team": f"team{size}"})
    if kind == "loop" and received.index % TRACES == 1:
        return Reply(["And so on. " * 7 + "Hm "] * int(size), delay=0.001)
    words = int(size) if kind == "words" else 10
    return "".join(f"{n} " for n in range(words - 2)) + "\nAnswer: 42"


@contextmanager
def policy_file():
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "policy.toml")
        path.write_text("".join(f"{name} = {json.dumps(value)}\n" for name, value in VOTE.items()))
        yield path


async def drain(stream):
    async for _ in stream:
        pass


async def at_once(call):
    await asyncio.gather(*(call() for _ in range(TRACES)))


def pydantic_ai(client, case, policy):
    model = OpenAIChatModel("m", provider=OpenAIProvider(openai_client=client))
    tools = [
        Tool.from_schema(print, each["name"], each["description"], PARAMETERS)
        for each in case.definitions
    ]
    history = [
        ModelRequest.user_text_prompt(each["content"])
        if each["role"] == "user"
        else ModelResponse([TextPart(each["content"])])
        for each in case.messages[:-1]
    ]
    plain, voting = (
        Agent(each, tools=tools, output_type=NativeOutput(case.output) if case.output else str)
        for each in (model, for_pydantic_ai.VotingModel(model, always=True, policy=policy))
    )

    async def one():
        async with plain.run_stream_events(case.prompt, message_history=history) as events:
            await drain(events)

    return lambda: at_once(one), lambda: voting.run(case.prompt, message_history=history)


def chat_models(client, case, policy):
    plain = ChatOpenAI(model="m", base_url=str(client.base_url), api_key="-")
    models = plain, for_langchain.VotingModel(plain, always=True, policy=policy)
    if case.output:
        return [model.with_structured_output(case.output) for model in models]
    return [model.bind_tools(case.functions) if case.tools else model for model in models]


def langchain(client, case, policy):
    (plain, voting), messages = chat_models(client, case, policy), case.messages
    return lambda: at_once(lambda: drain(plain.astream(messages))), lambda: voting.ainvoke(messages)


def langchain_blocking(client, case, policy):
    (plain, voting), messages = chat_models(client, case, policy), case.messages
    return (
        lambda: at_once(lambda: asyncio.to_thread(list, plain.stream(messages))),
        lambda: asyncio.to_thread(voting.invoke, messages),
    )


def openai_agents(client, case, policy):
    model = agents.OpenAIChatCompletionsModel("m", client)
    tools = [
        agents.FunctionTool(each["name"], each["description"], dict(PARAMETERS), print)
        for each in case.definitions
    ]
    plain = agents.Agent(name="a", model=model, tools=tools, output_type=case.output)
    voting = plain.clone(model=for_agents.VotingModel(model, always=True, policy=policy))
    messages = case.messages
    return (
        lambda: at_once(lambda: drain(agents.Runner.run_streamed(plain, messages).stream_events())),
        lambda: agents.Runner.run(voting, messages),
    )


def batch(client, case, policy):
    llm = OpenAICompatible(str(client.base_url), model="m")
    messages, settings = case.messages, case.settings

    async def one():
        create = client.chat.completions.create
        await drain(await create(model="m", messages=messages, stream=True, **settings))

    async def by_hand():
        await asyncio.gather(*(at_once(one) for _ in range(PROMPTS)))

    def vote():
        if case.output:
            return llm.vote(messages, case.output, policy=policy)
        return Controller(llm.chat(messages, **settings), policy=policy)

    async def voted():
        async with llm:
            assert all(
                result.answer for result in await Batch(vote() for _ in range(PROMPTS)).run()
            )

    return by_hand, voted


def gateway(http, url, case):
    body = {"messages": case.messages, "stream": True} | case.settings
    return (
        lambda: at_once(lambda: post(http, url, body | {"asyncstop": False})),
        lambda: post(http, url, body),
    )


async def compare(name, ways, clock=time.process_time, votes=1):
    async def milliseconds(work):
        began = clock()
        await work()
        return (clock() - began) * 1000 / votes

    _, *rounds = [[await milliseconds(way) for way in ways] for _ in range(ROUNDS + 1)]
    plain, ours = map(statistics.median, zip(*rounds, strict=True))
    print(f"{name:32}{ours:7.1f} ms a vote, {plain:7.1f} for plain calls: {ours / plain:.2f} times")


async def main(url, names):
    agents.set_tracing_disabled(True)
    os.environ |= {"LANGSMITH_TRACING_V2": "false", "PYDANTIC_AI_NO_BANNER": "1"}
    cases = {name: CASES[name] for name in [name for name in names if name in CASES] or CASES}
    every = [pydantic_ai, langchain, langchain_blocking, openai_agents, batch, gateway]
    async with AsyncExitStack() as stack:
        client = await stack.enter_async_context(openai.AsyncOpenAI(base_url=url, api_key="-"))
        path = stack.enter_context(policy_file())
        for interface in [each for each in every if each.__name__ in names] or every:
            if interface is gateway:
                serving = serve(url, flags=["--policy", str(path)])
                http, own_url, process = await stack.enter_async_context(serving)
            for title, case in cases.items():
                name = f"{interface.__name__:20}{title}"
                if interface is gateway:
                    await compare(name, gateway(http, own_url, case), partial(cpu_seconds, process))
                else:
                    ways = interface(client, case, Policy.load(path))
                    await compare(name, ways, votes=PROMPTS if interface is batch else 1)


def _serve(pipe):
    async def forever():
        async with LoopbackServer(reply_to) as server:
            pipe.send(server.url)
            await asyncio.Event().wait()

    asyncio.run(forever())


@contextmanager
def server_url():
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.Process(target=_serve, args=(theirs,))
    process.start()
    try:
        yield ours.recv()
    finally:
        process.kill()
        process.join()


if __name__ == "__main__":
    with server_url() as base_url:
        asyncio.run(main(base_url, sys.argv[1:]))
