"""The bill of cancelled traces, the spend cap, and the settings that keep both honest."""

import asyncio
import contextlib
import itertools
import random

import anyio
import pytest

from asyncstop import Batch, Chunk, Controller, TraceError
from asyncstop.backends import (
    LimitExceeded,
    Limits,
    OpenAICompatible,
    TransientError,
    as_source,
    limited,
)
from asyncstop.backends.mock import MockModel
from asyncstop.sources import IfSupported
from asyncstop.testing import LoopbackServer, Reply, run_virtual
from tests.backends.support import DONE, decode, delta, read, sse, text

PRICES = (1, 8)


class Reasoner:
    """Writes 100 tokens a second and bills them all, but streams only the answer."""

    def __init__(self, shortest, longest):
        self.lengths = shortest, longest
        self.billed = 0.0
        self.dice = random.Random(0)

    async def source(self, request):
        length, began = self.dice.randint(*self.lengths), anyio.current_time()
        try:
            await anyio.sleep(length / 100)
        finally:
            self.billed += 100 * (anyio.current_time() - began)
        answer = 1 if self.dice.random() < 0.85 else 2
        yield Chunk(f"Answer: {answer}", output_tokens=length, finish_reason="stop")


@pytest.mark.parametrize("seed", range(3))
def test_cancelled_traces_are_charged_for_their_hidden_reasoning(seed):
    """The result says how much is an estimate, and agrees with the limits."""
    model, limits = Reasoner(1000, 3000), Limits(prices=PRICES)
    model.dice.seed(seed)
    source = limited(lambda: model.source, limits)()
    result = run_virtual(Controller(source, schedule="eager").run())
    cancelled = sum(trace.tokens for trace in result.traces if trace.status == "cancelled")
    assert result.tokens == pytest.approx(model.billed, rel=0.01)
    assert result.estimated_tokens == cancelled > 0
    assert result.estimated_cost == pytest.approx(8 * cancelled / 1e6)
    assert limits.spent == pytest.approx(result.cost, rel=0.01)


def test_a_run_with_no_finished_trace_goes_by_earlier_runs():
    """A deadline would otherwise make reasoning free."""
    source = limited(lambda: Reasoner(2000, 2000).source, Limits(prices=PRICES))

    async def main():
        await Controller(source()).run()
        return await Controller(source(), deadline=5, stop=None, max_traces=4).run()

    result = run_virtual(main())
    assert result.tokens == result.estimated_tokens == 4 * 500


def cut_short(chat):
    return Controller(chat(), deadline=5, stop=None, max_traces=4).run()


def test_the_cap_holds_although_no_trace_ever_finishes():
    """Silent traces are charged at an assumed rate, and the result marks that as an estimate."""
    model, results = Reasoner(2000, 2000), []
    chat = limited(lambda: model.source, Limits(max_spend=0.1, prices=PRICES))

    async def main():
        for _ in range(50):
            results.append(await cut_short(chat))

    with pytest.raises(LimitExceeded):
        run_virtual(main())
    assert 8 * model.billed / 1e6 == pytest.approx(0.1, rel=0.2)
    assert sum(result.estimated_tokens for result in results) == pytest.approx(model.billed)


def test_a_slow_stream_is_not_taken_for_hidden_reasoning():
    async def source(request):
        while True:
            yield Chunk("a", tokens=1)
            await anyio.sleep(0.3)

    chat = limited(lambda: source, limits := Limits(prices=(0, 1e6)))
    assert run_virtual(cut_short(chat)).tokens == limits.spent == 4 * 17


@pytest.mark.parametrize(("counted", "rate"), [(300, 30), (1, 0), (None, 0)])
def test_the_first_finished_reply_corrects_the_assumed_rate(counted, rate):
    """It shows the real rate, or that the silence was only a wait."""

    async def source(request):
        await anyio.sleep(10)
        yield Chunk("1", output_tokens=counted)

    chat = limited(lambda: source, limits := Limits(prices=(0, 1e6)))

    async def main():
        await cut_short(chat)
        assumed = limits.spent
        await read(chat())
        return assumed, (await cut_short(chat)).tokens

    assert run_virtual(main()) == (4 * 500, 4 * 5 * rate)
    assert limits.spent == pytest.approx(2 * 4 * 5 * rate + (counted or 1))


@pytest.mark.parametrize(("counted", "tokens"), [(300, [90, 300]), (None, [0, 1])])
def test_a_run_corrects_its_own_assumed_tokens(counted, tokens):
    """A trace that broke before any had finished is estimated again, as the limits do."""

    async def source(request):
        await anyio.sleep(10 if request.index else 3)
        if not request.index:
            raise TraceError("The stream broke")
        yield Chunk("1", output_tokens=counted)

    chat = limited(lambda: source, limits := Limits(prices=(0, 1e6)))
    result = run_virtual(Controller(chat(), stop=None, max_traces=2).run())
    assert [trace.tokens for trace in result.traces] == tokens
    assert result.cost == limits.spent == sum(tokens)


@pytest.mark.parametrize("together", [False, True])
@pytest.mark.parametrize("lengths", [(50, 300), (1500, 2500), (2000, 30_000)])
def test_real_spend_stays_within_a_tenth_of_the_cap(lengths, together):
    """One run at a time or in a batch, for short and very long hidden reasoning."""
    cap = 100 * 8 * sum(lengths) / 2 / 1e6
    model = Reasoner(*lengths)
    chat = limited(lambda: model.source, Limits(max_spend=cap, prices=PRICES))
    runs = Batch(
        (Controller(chat()) for _ in itertools.count()), concurrency=None if together else 1
    )

    async def main():
        async with runs:
            async for _ in runs:
                pass

    with pytest.raises(LimitExceeded):
        run_virtual(main())
    assert 8 * model.billed / 1e6 == pytest.approx(cap, rel=0.1)


def test_the_cap_is_not_spent_on_runs_that_have_no_time_left():
    """A run that waited for most of its deadline sends nothing."""
    chat = limited(lambda: Reasoner(100, 100).source, Limits(max_spend=0.1, prices=PRICES))

    async def ask(number):
        await anyio.sleep(number / 5)
        with contextlib.suppress(LimitExceeded):
            return await Controller(chat(), deadline=3).run()

    async def main():
        return await asyncio.gather(*map(ask, range(150)))

    results = list(filter(None, run_virtual(main())))
    wasted = sum(result.cost for result in results if result.answer is None)
    assert wasted < 0.1 * sum(result.cost for result in results)


def test_a_cap_does_not_read_an_endless_input(monkeypatch):
    """`run` cannot list what is unanswered, so it raises, and keeps the answers."""
    monkeypatch.setattr("asyncstop.batch.MOST_UNANSWERED", 50)
    chat = limited(lambda: Reasoner(100, 100).source, Limits(max_spend=0.02, prices=PRICES))
    runs = Batch(Controller(chat()) for _ in itertools.count())
    with pytest.raises(LimitExceeded):
        run_virtual(runs.run())
    assert runs.results[0].answer == "1"


def test_a_call_that_is_not_streamed_is_charged_in_full():
    """Its server does not see the cancel."""

    async def whole(request):
        await anyio.sleep(1 if request.index < 3 else 9)
        return Chunk("Answer: 1", output_tokens=500)

    result = run_virtual(Controller(as_source(whole), schedule="eager", max_traces=9).run())
    assert result.estimated_tokens == result.tokens - 3 * 500 == 6 * 500


def counted(event, tokens, choice=0):
    usage = {"prompt_tokens": 9, "completion_tokens": tokens, "total_tokens": 9 + tokens}
    return {"choices": [event["choices"][0] | {"index": choice}], "usage": usage}


@pytest.mark.parametrize("n", [1, 2])
async def test_running_counts_make_a_cancelled_trace_exact(n):
    """They are asked for once the server has answered, and rise while reasoning is hidden."""
    events = [counted(delta(), 100 * step + i, i) for step in range(1, 30) for i in range(n)]

    def reply(request):
        asked = request.body["stream_options"].get("continuous_usage_stats")
        return Reply(raw=[sse(*events)] * (request.choice == 0), hold=True) if asked else "ok"

    async with LoopbackServer(reply, max_n=2) as server:
        source = OpenAICompatible(server.url, model="m").chat("word " * 900, max_tokens=9)
        await read(source)
        schedule = "auto" if n > 1 else "frugal"
        async with Controller(source, stop=None, max_traces=n, schedule=schedule) as run:
            await server.until(lambda: sum(t.tokens for t in run.snapshot().traces) >= 2900 * n)
        result = await run.result()
    assert [trace.tokens for trace in result.traces] == [2900, 2901][:n]
    assert (result.estimated_tokens, result.prompt_tokens) == (0, 9)


def test_running_counts_share_out_the_total():
    """Each choice ends with its own count."""
    events = [counted(delta("a"), 90, 0), counted(delta("b"), 10, 1)]
    events += [counted(delta(finish="stop"), count, i) for i, count in enumerate((90, 10))]
    total = {"choices": [], "usage": {"prompt_tokens": 9, "completion_tokens": 100}}
    assert [last.output_tokens for last in decode(sse(*events, total) + DONE, n=2)[-2:]] == [90, 10]


async def test_a_cache_write_for_an_hour_costs_double():
    """Anthropic says how many of the written tokens are kept that long."""
    writes = {"ephemeral_5m_input_tokens": 400_000, "ephemeral_1h_input_tokens": 600_000}
    usage = {"input_tokens": 0, "cache_creation_input_tokens": 10**6, "cache_creation": writes}
    message = {"type": "message", "content": [{"type": "text", "text": "1"}], "usage": usage}
    limits = Limits(prices=(1, 0))
    async with LoopbackServer(Reply(raw=[sse(message | {"stop_reason": "end_turn"})])) as server:
        llm = OpenAICompatible(server.url, model="m", api="messages", limits=limits)
        result = await Controller(llm.chat("?"), max_traces=1).run()
    assert result.cost == limits.spent == pytest.approx(0.4 * 1.25 + 0.6 * 2)


@pytest.mark.parametrize("failing", [[10], [10, 11, 12], [10, 30]])
@pytest.mark.parametrize("said", ["Bad Request", "The provider gave no choices for this seed"])
async def test_a_passing_error_turns_nothing_off(failing, said):
    """51 label votes still share their requests, and still ask for usage."""
    blip = Reply(said, status=400)
    async with (
        LoopbackServer(lambda r: blip if r.index in failing else "billing", max_n=16) as server,
        OpenAICompatible(server.url, model="m") as llm,
    ):
        for number in range(51):
            await Controller(llm.chat(f"{number}" + " word" * 300, max_tokens=5)).run()
    assert len(server.requests) <= 75
    assert server.requests[-1].body.keys() >= {"n", "seed", "stream_options"}


@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
async def test_an_optional_format_is_dropped_if_it_is_refused(api):
    """In whichever field the API has it."""
    schema = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"type": "object"}}}

    def reply(request):
        return Reply("Bad Request", status=400) if "json_schema" in str(request.body) else "ok"

    async with LoopbackServer(reply) as server:
        llm = OpenAICompatible(server.url, model="m", api=api)
        source = llm.chat("?", response_format=IfSupported(schema))
        assert [text(await read(source)) for _ in range(2)] == ["ok"] * 2
        server.requests.clear()
        await read(source)
    assert len(server.requests) == 1


async def test_our_own_token_limit_is_lowered_to_fit():
    """Anthropic's format needs one, and vLLM refuses one that its context cannot hold."""

    def reply(request):
        if (limit := request.body["max_tokens"]) > 2048:
            return Reply(
                f"max_tokens={limit} cannot be greater than max_model_len=2048", status=400
            )
        said = f"The maximum context length is 2048 tokens. You requested {limit} output tokens."
        return Reply(said, status=400) if limit > 2000 else "ok"

    async with LoopbackServer(reply) as server:
        llm = OpenAICompatible(server.url, model="m", api="messages")
        assert [text(await read(llm.chat("?"))) for _ in range(2)] == ["ok"] * 2
        with pytest.raises(Exception, match="max_tokens=9000"):
            await read(llm.chat("?", max_tokens=9000))
    assert [r.body["max_tokens"] for r in server.requests] == [32000, 2048, 1024, 2048, 1024, 9000]


@pytest.mark.parametrize("status", [429, 500, 503])
def test_a_prompt_that_keeps_failing_stalls_no_other(status):
    """Even if the server does not say that the prompt is the cause."""

    def model(number):
        async def source(request):
            await anyio.sleep(0.01)
            if number == 5:
                raise TransientError("No", status=status, retry_after=2)
            await anyio.sleep(1)
            yield "Answer: 1"

        return source

    async def main():
        chat = limited(model, Limits())
        async with Batch(Controller(chat(number)) for number in range(100)) as runs:
            return [anyio.current_time() async for number, _ in runs if number != 5]

    assert max(run_virtual(main())) < 12


@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
async def test_a_system_prompt_reaches_the_model(api):
    """As the first message, whatever the format."""
    seen = []

    def model(messages, **settings):
        seen.append((messages, settings))
        return MockModel().chat(messages)

    async with LoopbackServer(model=model) as server:
        await read(OpenAICompatible(server.url, model="m", api=api).chat("Hi", system="Be brief."))
    [((first, second), settings)] = seen
    assert (first["role"], "Be brief." in str(first), second["role"]) == ("system", True, "user")
    assert "system" not in settings


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("max_traces", "Controller"),
        ("base_url", "constructor"),
        ("temprature", "mean temperature"),
        ("max_token", "mean max_tokens"),
        ("system_prompt", "mean system"),
    ],
)
def test_a_misplaced_setting_is_refused(name, advice):
    """A server would ignore it. `extra_body` sends anything, and unusual settings still pass."""
    llm = OpenAICompatible("http://127.0.0.1:1/v1", model="m")
    with pytest.raises(ValueError, match=advice):
        llm.chat("?", **{name: 1})
    llm.chat("?", extra_body={name: 1}, min_tokens=1, top_a=1, prompt_logprobs=1, min_p=0.1)
