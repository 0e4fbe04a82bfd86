"""Each kind of failure, as vendors send it, through every entry point."""

import importlib
import itertools
import json
from contextlib import asynccontextmanager
from dataclasses import dataclass

import aiohttp
import openai
import pytest

from asyncstop import AllTracesFailed, AsyncstopError, Batch, Controller, Result, SetupError
from asyncstop.backends import OpenAIClient, OpenAICompatible, as_source
from asyncstop.errors import Scope
from asyncstop.experiments import Config, Pace, Question, evaluate, run
from asyncstop.gateway import Gateway
from asyncstop.strategies import Strategy
from asyncstop.testing import LoopbackServer, Reply
from tests.backends.support import sse

GOOD, WRONG = "Answer: 1", "Answer: 666"
WORDS = "the vendor's own words"
SOON = {"retry-after-ms": "1"}


def error(status, message=WORDS, headers=(), **fields):
    body = json.dumps({"error": {"message": message, **fields}}).encode()
    return Reply(status=status, raw=[body], headers=dict(headers))


def in_stream(**fields):
    return Reply(raw=[sse({"error": {"message": WORDS, **fields}})])


# What each failure should cost: nothing after a retry, one trace, one run, or every run.
FAILURES = {
    "passing": {
        "rate limit": error(429, headers=SOON, code="rate_limit_exceeded"),
        "overloaded": error(529, headers=SOON, type="overloaded_error"),
        "too much in flight": error(402, headers=SOON),
        "told to retry": error(400, headers=SOON | {"x-should-retry": "true"}),
        "hang-up": Reply(fault="disconnect"),
    },
    "sample": {
        "malformed generation": in_stream(type="invalid_request_error", code="tool_use_failed"),
        "malformed generation as a 400": error(400, code="json_validate_failed"),
        "told not to retry": error(504, headers={"x-should-retry": "false"}),
        "broken stream": Reply(WRONG, fault="break"),
        "filtered": Reply(WRONG, finish_reason="content_filter"),
        "recitation": Reply(WRONG, finish_reason="RECITATION"),
        "loop": Reply(WRONG, finish_reason="repetition"),
        "unknown ending": Reply(WRONG, finish_reason="user_stopped"),
        "token limit": Reply(WRONG, finish_reason="MAX_TOKENS"),
    },
    "prompt": {
        "too long": error(400, code="context_length_exceeded"),
        "too long, in a stream": in_stream(code="context_length_exceeded"),
        "bad image": in_stream(code="invalid_image"),
        "moderation": error(403, f"Your input was flagged: {WORDS}"),
        "above the rate limit": error(
            429, f"Request too large: {WORDS}", code="rate_limit_exceeded"
        ),
        "unexplained": error(400),
    },
    "backend": {
        "wrong key": error(401),
        "wrong key as a 400": error(400, f"API key not valid. {WORDS}"),
        "wrong model": error(404),
        "no credit": error(429, type="insufficient_quota", code="credit_balance_exhausted"),
        "no credit as a 402": error(402),
        "no credit, in a stream": in_stream(code="insufficient_quota"),
        "spend limit": error(429, details={"error_code": "enforced_spend_limit_reached"}),
        "usage limit": error(400, f"You have reached your specified API usage limits. {WORDS}"),
        "quota of zero": error(429, f"Quota exceeded, limit: 0, model: m. {WORDS}"),
    },
}


@dataclass
class Case:
    """A server that fails as `scope` says: once, for prompts that say "bad", or always."""

    scope: str
    server: LoopbackServer
    llm: OpenAICompatible
    failure: Reply

    @property
    def answers(self):
        return self.scope in ("passing", "sample")


@asynccontextmanager
async def serving(scope, failure):
    once = [failure]

    def reply(request):
        if scope == "backend" or (scope == "prompt" and "bad" in str(request.messages)):
            return failure
        return once.pop() if once and scope in ("passing", "sample") else GOOD

    async with LoopbackServer(reply) as server, OpenAICompatible(server.url, model="m") as llm:
        yield Case(scope, server, llm, failure)


async def check_vote(case, source):
    vote = Controller(source, stop=None, max_traces=3).run()
    if case.answers:
        result = await vote
        lost = case.scope == "sample"
        assert ([each.answer for each in result.tally], result.lost) == (["1"], lost)
    else:
        with pytest.raises(SetupError) as raised:
            await vote
        assert (raised.value.scope, raised.value.retryable) == (case.scope, False)


async def controller(case, tmp_path):
    await check_vote(case, case.llm.chat("bad"))


async def sdk_client(case, tmp_path):
    client = openai.AsyncOpenAI(base_url=case.server.url, api_key="none")
    async with OpenAIClient(client, model="m") as llm:
        await check_vote(case, llm.chat("bad"))


async def function(case, tmp_path):
    async with openai.AsyncOpenAI(base_url=case.server.url, api_key="none", max_retries=0) as sdk:

        async def ask():
            messages = [{"role": "user", "content": "bad"}]
            return await sdk.chat.completions.create(model="m", messages=messages, stream=True)

        await check_vote(case, as_source(ask, retries=1))


async def batch(case, tmp_path):
    numbers = itertools.count() if case.scope == "backend" else range(3)
    runs = Batch(Controller(case.llm.chat("bad" if n == 1 else "fine")) for n in numbers)
    if case.scope == "backend":
        with pytest.raises(SetupError):
            await runs.run()
        assert next(numbers) <= 33
    else:
        kinds = [Result, Result if case.answers else SetupError, Result]
        assert list(map(type, await runs.run())) == kinds


async def study(case, tmp_path):
    questions = [Question(str(n), "bad" if n == 1 else "fine", gold=("1",)) for n in range(4)]
    config = Config(conditions={"vote": Strategy(max_traces=5)})
    running = run(questions, tmp_path, config, model=case.llm.chat, cache=False)
    if case.scope == "backend":
        with pytest.raises(SetupError):
            await running
    else:
        await running
        [metrics] = evaluate(tmp_path)
        assert (metrics.finished, metrics.failed) == ((4, 0) if case.answers else (3, 1))


async def gateway(case, tmp_path):
    body = {"messages": [{"role": "user", "content": "bad"}]}
    async with (
        Gateway(case.llm.chat, name="m") as served,
        aiohttp.ClientSession() as http,
        http.post(f"{served.url}/chat/completions", json=body) as response,
    ):
        text = await response.text()
    if case.answers:
        [choice] = json.loads(text)["choices"]
        # A first reply with nothing to vote on is passed on, and says that it was cut.
        assert (choice["message"]["content"], choice["finish_reason"]) in [
            (GOOD, "stop"),
            (WRONG, "length"),
        ]
    elif case.scope == "prompt":
        may_name_the_account = case.failure.status in (403, 429)
        assert (response.status, WORDS in text) == (400, not may_name_the_account)
    else:  # The operator's problem, which a client must neither read nor retry.
        assert (response.status in (429, 502), WORDS in text) == (True, False)
        assert response.headers["X-Should-Retry"] == "false"


def framework(name, package):
    async def entry(case, tmp_path):
        pytest.importorskip(package)
        app = importlib.import_module(f"tests.integrations.{name}_app").App(case.server.url)
        async with app.client:
            await check_vote(case, app.model_source("bad"))

    entry.__name__ = name
    return entry


ENTRY_POINTS = [
    *(controller, sdk_client, function, batch, study, gateway),
    framework("pydantic_ai", "pydantic_ai"),
    framework("langchain", "langchain_openai"),
    framework("agents", "agents"),
]


@pytest.mark.parametrize("enter", ENTRY_POINTS, ids=lambda each: each.__name__)
@pytest.mark.parametrize(
    ("scope", "failure"),
    [
        pytest.param(scope, failure, id=name)
        for scope, named in FAILURES.items()
        for name, failure in named.items()
    ],
)
async def test_every_entry_point_acts_on_the_scope(scope, failure, enter, tmp_path, monkeypatch):
    """And leaves no request open."""
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    monkeypatch.setenv("LANGSMITH_TRACING_V2", "false")
    monkeypatch.setattr("asyncstop.backends._flow.retry.FIRST_BACKOFF", 0.001)
    async with serving(scope, failure) as case:
        await enter(case, tmp_path)
        await case.server.idle()


async def test_a_batch_keeps_what_it_finished_before_the_credit_ran_out():
    """Nothing is retried, and the rest of the input is never read."""
    numbers = itertools.count()

    def reply(request):
        is_paid = int(request.messages[0]["content"]) < 5
        return GOOD if is_paid else FAILURES["backend"]["no credit"]

    async with LoopbackServer(reply) as server, OpenAICompatible(server.url, model="m") as llm:
        runs = Batch((Controller(llm.chat(str(n))) for n in numbers), concurrency=1)
        with pytest.raises(SetupError) as raised:
            await runs.run()
    assert (raised.value.code, sorted(runs.results)) == ("insufficient_quota", [0, 1, 2, 3, 4])
    assert next(numbers) == 6


@pytest.mark.parametrize("name", ["too long", "moderation"])
async def test_many_bad_prompts_in_a_row_stop_nothing(name, tmp_path):
    """The server named the cause, so they are not taken for a wrong setting."""
    prompts = ["bad"] * 25 + ["fine"]
    async with serving("prompt", FAILURES["prompt"][name]) as case:
        results = await Batch(Controller(case.llm.chat(each)) for each in prompts).run()
        questions = [Question(str(n), each, gold=("1",)) for n, each in enumerate(prompts)]
        progress = await run(questions, tmp_path, model=case.llm.chat, pace=Pace(questions=1))
    assert (results[-1].answer, progress.failed, progress.done) == ("1", 25, 1)


async def test_a_run_of_bad_samples_fails_only_its_prompt():
    """Its error says that waiting cannot help."""
    async with LoopbackServer(FAILURES["sample"]["malformed generation"]) as server:
        with pytest.raises(AllTracesFailed) as raised:
            await Controller(OpenAICompatible(server.url, model="m").chat("?")).run()
    failure: AsyncstopError = raised.value
    assert (failure.scope, failure.code, failure.retryable) == (
        Scope.PROMPT,
        "invalid_sample",
        False,
    )
