"""What a client gets back, mostly through OpenAI's own Python client."""

import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from pydantic import BaseModel

from asyncstop.strategies import Rules
from asyncstop.testing import Reply
from tests.gateway.support import QUESTION, SEED, WEATHER, in_launch_order, stack

ASK = {"model": "whatever", "messages": QUESTION, "seed": SEED}
FRUGAL = Rules(schedule="frugal")


async def test_the_winning_trace_comes_with_the_tally_and_everyones_usage():
    """The reply is the winner's text although the first trace dissented, and all are paid for."""
    replies = in_launch_order("Hmm. Answer: 41", Reply("Six sevens. Answer: 42", reasoning="so"))
    async with stack(replies, rules=FRUGAL) as s, s.openai() as client:
        reply = await client.chat.completions.create(**ASK)
    ChatCompletion.model_validate(reply.to_dict())
    [choice] = reply.choices
    assert (choice.message.content, choice.finish_reason) == ("Six sevens. Answer: 42", "stop")
    assert choice.message.reasoning_content == "so"
    assert reply.model == "real"
    vote = reply.asyncstop
    assert [(line["answer"], line["votes"]) for line in vote["tally"]] == [("42", 4), ("41", 1)]
    assert (vote["voted"], vote["decided"], vote["answer"], vote["winner"]) == (True, True, "42", 1)
    assert len(vote["traces"]) == len(s.upstream.requests) == 5
    assert reply.usage.completion_tokens == sum(got.tokens for got in s.upstream.requests)
    assert reply.usage.prompt_tokens == 5 * vote["traces"][0]["prompt_tokens"] > 0


@pytest.mark.parametrize("include_usage", [True, False])
async def test_a_stream_holds_the_winner_alone(include_usage):
    """No dissenter's text is streamed, and the chunk with no choices comes only on request."""
    replies = in_launch_order("Answer: 41", "Answer: 42")
    async with stack(replies, rules=FRUGAL) as s, s.openai() as client:
        options = {"include_usage": include_usage}
        stream = await client.chat.completions.create(**ASK, stream=True, stream_options=options)
        chunks = [ChatCompletionChunk.model_validate(c.to_dict()) async for c in stream]
    if include_usage:
        assert chunks.pop().usage.completion_tokens == 10
    assert "".join(c.choices[0].delta.content or "" for c in chunks) == "Answer: 42"
    assert chunks[-1].choices[0].finish_reason == "stop"
    assert chunks[-1].asyncstop["answer"] == "42"


@pytest.mark.parametrize("fields", [{}, {"tools": [WEATHER]}])
async def test_small_talk_costs_one_trace(fields):
    """A reply with nothing to vote on is passed on, and marked."""
    async with stack("Hello!") as s:
        body = (await s.chat(**fields)).json
    assert body["choices"][0]["message"]["content"] == "Hello!"
    assert (body["asyncstop"]["voted"], body["asyncstop"]["abstained"]) == (False, False)
    assert len(s.upstream.requests) == 1


@pytest.mark.parametrize("reply", ["Perhaps 7", Reply("Answer: 7", finish_reason="length")])
async def test_an_unmarked_or_truncated_reply_is_withheld_under_abstention(reply):
    """Whoever asks for it never gets a reply that no vote has passed."""
    async with stack(reply) as s:
        body = (await s.chat(asyncstop={"abstain": "votes"})).json
    assert body["asyncstop"]["abstained"]
    assert "7" not in str(body["choices"])


@pytest.mark.parametrize("streamed", [False, True])
async def test_tool_calls_are_voted_on(streamed):
    """The commonest call wins whatever its spacing, and the client's own helpers can read it."""
    calls = ['{"city":"Rome"}', '{"city": "Oslo"}', '{ "city":"Oslo" }']
    replies = in_launch_order(*(Reply("Looking.", tool_calls=[("weather", c)]) for c in calls))
    async with stack(replies) as s, s.openai() as client:
        if streamed:
            # The helper of openai 2.0 takes only strict tools.
            strict = WEATHER | {"function": WEATHER["function"] | {"strict": True}}
            async with client.chat.completions.stream(**ASK, tools=[strict]) as stream:
                reply = await stream.get_final_completion()
        else:
            reply = await client.chat.completions.create(**ASK, tools=[WEATHER])
    [choice] = reply.choices
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", "Looking.")
    assert call.function.name == "weather"
    assert call.function.arguments in calls[1:]


async def test_structured_output_is_voted_on_by_value():
    """Key order makes no difference, and `parse` gives the winner."""

    class Pet(BaseModel):
        name: str
        age: int

    replies = ['{"name":"Rex","age":4}', '{"name":"Rex","age":3}', '{"age": 3, "name": "Rex"}']
    async with stack(in_launch_order(*replies), rules=FRUGAL) as s, s.openai() as client:
        reply = await client.chat.completions.parse(**ASK, response_format=Pet)
    assert reply.choices[0].message.parsed == Pet(name="Rex", age=3)
    assert reply.asyncstop["tally"][0] == {
        "answer": {"name": "Rex", "age": 3},
        "votes": 4,
        "weight": 4,
    }


async def test_an_abstention_is_a_refusal():
    """No trace's text is given as if it were the answer."""
    async with stack(lambda got: f"Answer: {got.index}") as s, s.openai() as client:
        policy = {"asyncstop": {"abstain": "undecided", "max_traces": 6}}
        reply = await client.chat.completions.create(**ASK, extra_body=policy)
    message = reply.choices[0].message
    assert message.content is None
    assert message.refusal.startswith("Abstained")
    assert (reply.asyncstop["abstained"], reply.asyncstop["answer"]) == (True, None)
    assert reply.usage.completion_tokens > 0


@pytest.mark.parametrize(
    ("reason", "content", "refusal", "finish"),
    [
        ("length", "No", None, "length"),
        ("content_filter", "No", None, "content_filter"),
        ("refusal", None, "No", "stop"),
    ],
)
@pytest.mark.parametrize("temperature", [0, 1])
async def test_a_reply_cut_short_is_still_a_reply(reason, content, refusal, finish, temperature):
    """The token limit, a filter and the model's refusal reach the client as they would directly."""
    async with stack(Reply("No", finish_reason=reason)) as s:
        [choice] = (await s.chat(temperature=temperature)).json["choices"]
    message = choice["message"]
    assert (message["content"], message["refusal"]) == (content, refusal)
    assert choice["finish_reason"] == finish


@pytest.mark.parametrize(
    "greedy", [{"temperature": 0}, {"temperature": 1e-45}, {"top_k": 1}, {"top_p": 0}]
)
async def test_copies_are_not_agreement(greedy):
    """Greedy settings get one reply and no vote, or a 400 if the request demands a vote."""
    async with stack() as s:
        body = (await s.chat(**greedy)).json
        refused = await s.chat(**greedy, asyncstop={"max_traces": 8})
    [sent] = s.upstream.requests
    assert greedy.items() <= sent.body.items()
    assert body["choices"][0]["message"]["content"].endswith("42")
    assert (body["asyncstop"]["voted"], body["asyncstop"]["agreement"]) == (False, 0)
    assert "copy" in body["asyncstop"]["detail"]
    assert (refused.status, "temperature 0" in refused.error["message"]) == (400, True)


async def test_the_operator_can_make_greedy_requests_vote():
    """`temperature` replaces greedy settings, and only those."""
    async with stack(temperature=0.6, rules=FRUGAL) as s:
        assert (await s.chat(temperature=0, top_k=1)).json["asyncstop"]["decided"]
        await s.chat(temperature=1.2)
    sent = [(got.body["temperature"], "top_k" in got.body) for got in s.upstream.requests]
    assert sent == [(0.6, False)] * 3 + [(1.2, False)] * 3


async def test_a_seed_repeats_the_vote_and_not_the_trace():
    """Traces get distinct seeds, and the same ones next time."""
    async with stack(rules=FRUGAL) as s:
        await s.chat(seed=1)
        await s.chat(seed=1)
    seeds = [got.body["seed"] for got in s.upstream.requests]
    assert len(set(seeds[:3])) == 3
    assert set(seeds[:3]) == set(seeds[3:])


@pytest.mark.parametrize(("temperature", "texts"), [(1, ["a", "b", "c"]), (0, ["a", "a", "a"])])
async def test_n_gives_that_many_samples(temperature, texts):
    """Each choice is a trace, with no vote; at temperature 0 one trace stands for all."""
    async with stack(in_launch_order(*"abc")) as s, s.openai() as client:
        async with client.chat.completions.stream(**ASK, n=3, temperature=temperature) as stream:
            reply = await stream.get_final_completion()
        assert (await s.chat(n=41)).error["param"] == "n"
    assert [choice.message.content for choice in reply.choices] == texts
    assert len(s.upstream.requests) == len(set(texts))


async def test_samples_cut_by_the_token_budget_say_so():
    """There are still `n` choices, and none looks complete."""
    async with stack(Reply("word " * 50, hold=True), rules=Rules(token_budget=15)) as s:
        choices = (await s.chat(n=4)).json["choices"]
    assert [choice["finish_reason"] for choice in choices] == ["length"] * 4


async def test_only_known_fields_go_upstream():
    """A request cannot choose the address, headers or model, and is told what was ignored."""
    async with stack("Hello!") as s:
        stray = {
            "base_url": s.gateway.url,
            "api_key": "mine",
            "extra_headers": {"X-Mine": "1"},
            "extra_body": {"model": "dear"},
            "service_tier": "priority",
            "logprobs": True,
        }
        known = {
            "max_tokens": 9.0,
            "stop": "\n",
            "chat_template_kwargs": {"enable_thinking": False},
        }
        idle = {"presence_penalty": 0, "tools": [], "top_p": None, "store": False}
        headers = {"Authorization": "Bearer clients-own-key", "X-Mine": "1"}
        body = (await s.chat(headers, model="dear", **stray, **known, **idle)).json
    [sent] = s.upstream.requests
    ours = {"seed": sent.body["seed"], "stream": True, "stream_options": {"include_usage": True}}
    assert sent.body == {"model": "real", "messages": QUESTION} | known | ours
    assert "X-Mine" not in sent.headers
    assert "clients-own-key" not in str(dict(sent.headers))
    assert body["asyncstop"]["ignored"] == list(stray)
    assert body["choices"][0]["logprobs"] is None


async def test_a_request_chooses_its_policy_and_shares_one_affinity_header():
    """Its rules replace the operator's one by one, for that request alone."""
    async with stack(rules=Rules(stop="lead:2", schedule="frugal")) as s:
        chosen = (await s.chat(asyncstop={"stop": "esc:3"})).json
        usual = (await s.chat()).json
    assert [len(body["asyncstop"]["traces"]) for body in (chosen, usual)] == [3, 2]
    runs = [got.headers["X-Session-ID"] for got in s.upstream.requests]
    assert runs == [runs[0]] * 3 + [runs[3]] * 2
    assert runs[0] != runs[3]


async def test_models():
    """The one model is listed, and any name finds it."""
    async with stack() as s, s.openai() as client:
        assert [model.id async for model in client.models.list()] == ["real"]
        assert (await client.models.retrieve("org/other")).id == "real"
