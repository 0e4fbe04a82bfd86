"""asyncstop as each framework's model."""

import pytest

from asyncstop import Controller, DeepConf, TraceError
from asyncstop.backends import LimitExceeded, Limits
from asyncstop.testing import Reply
from asyncstop.turns import Abstained
from tests.integrations.support import by_index, call

pydantic = pytest.importorskip("pydantic")


class Place(pydantic.BaseModel):
    city: str
    floor: int


@pytest.mark.parametrize("responses", [False, True])
@pytest.mark.parametrize("stream", [False, True])
async def test_only_the_winner_is_seen_and_all_are_counted(serve, stream, responses):
    """The loser is in no stream or history, but its tokens are in the usage."""
    script = by_index("Loser. Answer: 1", "Winner. Answer: 2")
    server, app = await serve(script, responses=responses)
    outcome = await app.run(stream=stream, schedule="frugal")
    assert outcome.output == "Winner. Answer: 2"
    assert outcome.streamed == (outcome.output if stream else "")
    assert "Loser" not in outcome.history
    [result] = app.results
    assert result.decided
    assert outcome.usage == (result.prompt_tokens, sum(r.tokens for r in server.requests))
    assert not any(trace.prompt_estimated for trace in result.traces)


async def test_each_trace_has_its_own_seed(serve):
    """The seeds that reach the server are the traces'."""
    server, app = await serve("Answer: 1")
    await app.run(stop=None, max_traces=5)
    seeds = {request.body["seed"] for request in server.requests}
    assert (len(seeds), seeds) == (5, {trace.seed for trace in app.results[0].traces})


@pytest.mark.parametrize("responses", [False, True])
@pytest.mark.parametrize("stream", [False, True])
async def test_a_tool_runs_once(serve, stream, responses):
    """Calls agree despite prose and spacing, and the closing message costs one trace."""
    spaced = Reply(tool_calls=[("weather", '{ "city" : "Oslo" }')])
    script = by_index(call("Rome"), spaced, call("Oslo", "Let me look. Answer: 3"))
    _, app = await serve(script, responses=responses)
    outcome = await app.run(tools=True, stream=stream, schedule="frugal")
    assert (outcome.output, app.tools.ran) == ("It is sunny.", ["Oslo"])
    calling, closing = app.results
    assert (len(calling.tally), len(closing.traces), closing.winner.voted) == (2, 1, False)
    assert "Rome" not in outcome.history


async def test_structured_output_is_voted_on_at_once(serve):
    """The order of keys does not split the vote, and no trace goes ahead alone."""
    script = by_index(
        '{"city": "Rome", "floor": 1}', '{"city": "Oslo", "floor": 2}', '{"floor":2,"city":"Oslo"}'
    )

    async def reply(received):
        await server.until(lambda: len(server.requests) > 1)
        return script(received)

    server, app = await serve(reply)
    assert (await app.run(schema=Place)).output == Place(city="Oslo", floor=2)
    assert len(app.results[0].tally) <= 2


async def test_small_talk_costs_one_request(serve):
    """It comes back as it is."""
    server, app = await serve("Hello!")
    assert ((await app.run()).output, len(server.requests)) == ("Hello!", 1)


@pytest.mark.parametrize("responses", [False, True])
async def test_truncated_replies_never_vote(serve, responses):
    """However many of them agree."""
    cut = Reply("Answer: 1", finish_reason="length")
    _, app = await serve(by_index("Answer: 12", cut), responses=responses)
    assert (await app.run(stop=None, max_traces=4)).output == "Answer: 12"
    assert [trace.status for trace in app.results[0].traces[1:]] == ["truncated"] * 3


async def test_a_reply_that_loops_is_replaced_and_never_returned(serve):
    looping = Reply(["And so on. " * 100] * 20)
    _, app = await serve(by_index(looping, "Hello!"))
    assert (await app.run()).output == "Hello!"
    _, app = await serve(looping)
    with pytest.raises(Abstained) as caught:
        await app.run()
    assert {trace.finish_reason for trace in caught.value.result.traces} == {"loop"}


@pytest.mark.parametrize(
    "broken",
    [
        Reply("Answer: 1", fault="break"),
        Reply("Answer: 1", fault="unfinished"),
        Reply("Answer: 1", fault="error"),
        Reply("Answer: 1", finish_reason="abort"),
        Reply(tool_calls=[("weather", '{"city": "Ro')]),
        Reply(status=500),
    ],
)
async def test_broken_replies_never_vote(serve, broken):
    """A first trace that fails is replaced, and later ones are left out."""
    _, app = await serve(by_index(broken, "Answer: 12", broken))
    assert (await app.run(tools=True, stop=None, max_traces=4, retries=0)).output == "Answer: 12"
    assert [trace.status == "failed" for trace in app.results[0].traces] == [1, 0, 1, 1]


@pytest.mark.parametrize(("status", "requests"), [(401, 1), (500, 6)])
async def test_errors_are_the_frameworks_own(serve, status, requests):
    """So its fallbacks and its users' handlers still match."""
    server, app = await serve(Reply(status=status, headers={"Retry-After": "0"}))
    with pytest.raises(app.native_error) as caught:
        await app.run(retries=1)
    assert (caught.value.status_code, len(server.requests)) == (status, requests)


async def test_a_key_that_the_server_echoes_is_not_kept(serve, caplog):
    """A failed trace's error goes to the log, and for pydantic-ai into the history."""

    def echo(received):
        return Reply(f"Failed for {received.headers['Authorization'].split()[1]}", status=500)

    _, app = await serve(lambda received: "Hello!" if received.index else echo(received))
    app.client.api_key = "a-very-secret-one"
    outcome = await app.run(retries=0)
    assert "Failed for" in caplog.text
    assert "very-secret" not in caplog.text + outcome.history


async def test_streams_that_never_finish_are_an_error(serve):
    """Their text is not returned as if it were whole."""
    _, app = await serve(Reply("Hello", fault="unfinished"))
    with pytest.raises(TraceError, match="no finish reason"):
        await app.run()


async def test_a_server_that_rejects_seeds_still_works(serve):
    """The request is sent again without one."""
    server, app = await serve(
        lambda got: Reply("Unknown field: seed", status=400) if "seed" in got.body else "Answer: 1"
    )
    assert (await app.run()).output == "Answer: 1"
    assert sum("seed" in request.body for request in server.requests) == 1


async def test_limits_and_retries_are_the_backends(serve):
    """A 429 costs no trace, the concurrency holds, and the spend is the server's count."""
    busy = Reply(status=429, headers={"Retry-After": "0"})
    server, app = await serve(lambda got: busy if got.index == 0 else "Answer: 1")
    limits = Limits(concurrency=2, prices=(0, 1e6))
    assert (await app.run(limits=limits, stop=None, max_traces=6)).output == "Answer: 1"
    assert [trace.status for trace in app.results[0].traces] == ["finished"] * 6
    assert (len(server.requests), server.most_open <= 2) == (7, True)
    assert limits.spent == app.results[0].cost == sum(r.tokens for r in server.requests)
    with pytest.raises(LimitExceeded):
        await app.run(limits=Limits(max_spend=1, prices=(0, 1e6)))


@pytest.mark.parametrize("options", [{}, {"always": True}, {"ignore": ["search.query"]}])
async def test_free_text_arguments_stay_cheap(serve, options):
    """No two queries are alike, and the tool runs once, with one that is like the others."""
    queries = ["cheap flights", *(f"weather in Oslo on day {n}" for n in range(40))]
    server, app = await serve(
        by_index(*(Reply(tool_calls=[("search", {"query": q})]) for q in queries))
    )
    app.tools.make = app.tools.make_search
    await app.run(tools=True, **options)
    assert (app.tools.ran, len(app.results[0].traces) <= 6) == ([queries[1]], True)
    assert (app.results[0].decided, len(server.requests) <= 12) == ("ignore" in options, True)


@pytest.mark.parametrize(
    ("turn", "known"), [({"tools": True}, "weather.city"), ({"schema": Place}, "floor")]
)
async def test_a_name_that_matches_no_field_is_an_error(serve, turn, known):
    """Before anything is sent, and with the names that would do."""
    server, app = await serve("Hello!")
    with pytest.raises(ValueError, match=f"'weather.town' is not a field.*{known}"):
        await app.run(ignore=["weather.town"], **turn)
    assert not server.requests
    assert (await app.run(ignore=["weather.town"])).output == "Hello!"


@pytest.mark.parametrize("kind", ["model_source", "run_source"])
async def test_a_response_that_is_called_complete_at_its_limit_never_votes(serve, kind):
    """Most servers say nothing else of a Responses reply that they cut."""
    _, app = await serve("Answer: 1", responses=True, max_tokens=2)
    result = await Controller(getattr(app, kind)(), stop=None, max_traces=2).run()
    assert [trace.status for trace in result.traces] == ["truncated"] * 2


@pytest.mark.parametrize("stream", [False, True])
async def test_an_abstention_raises_and_runs_no_tool(serve, stream):
    """The error carries the tally."""
    _, app = await serve(by_index(*[call("Rome"), call("Oslo")] * 4))
    with pytest.raises(Abstained) as caught:
        await app.run(tools=True, stream=stream, abstain=True, max_traces=8)
    assert (caught.value.result.abstained, app.tools.ran) == (True, [])


async def test_a_weak_trace_is_dropped_live(serve):
    """Its socket closes while the server is still holding the stream."""
    weak = Reply("I am not at all sure of this", confidence=1.0, hold=True)
    server, app = await serve(by_index(weak, "Answer: 2"))
    assert (await app.run(prune=DeepConf(threshold=5.0, window=2))).output == "Answer: 2"
    assert app.results[0].traces[0].status == "dropped"
    await server.idle(timeout=2)
    assert server.requests[0].abandoned


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"temperature": 0}, "temperature 0"),
        ({"extra_body": {"seed": 1}}, "seed=1"),
        ({"extra_body": {"n": 2}}, "n=2"),
        ({"extra_body": {"conversation": "c1"}}, "allow_side_effects"),
    ],
)
async def test_traces_that_would_not_be_independent_are_refused(serve, settings, message):
    """Nothing is sent."""
    server, app = await serve("Answer: 1", **settings)
    with pytest.raises(ValueError, match=message):
        await app.run()
    assert not server.requests


async def test_bad_options_are_refused_at_construction(serve):
    """Not at the first request."""
    _, app = await serve("")
    with pytest.raises(ValueError, match="max_traces"):
        app.voting(max_traces=0)
    with pytest.raises(TypeError, match="max_trace"):
        app.voting(max_trace=3)
