"""What is voted on, by the operator's choice and the request's, and the hints that go upstream."""

import json

import pytest

from asyncstop.strategies import Rules, TurnRules
from asyncstop.testing import Reply
from tests.gateway.support import SEED, WEATHER, in_launch_order, stack

CACHE = {"cache_control": {"type": "ephemeral"}}
MARKED = [{"role": "user", "content": [{"type": "text", "text": "Hi"} | CACHE]}]
TICKET = {
    "type": "json_schema",
    "json_schema": {
        "name": "ticket",
        "schema": {
            "type": "object",
            "properties": {"team": {"type": "string"}, "number": {"type": "integer"}},
        },
    },
}

by_either = pytest.mark.parametrize("by_operator", [False, True])


async def vote(reply, by_operator, choices, **fields):
    """The result, when `choices` are the operator's or the request's."""
    rules, own = (TurnRules(**choices), {}) if by_operator else (None, {"asyncstop": choices})
    async with stack(reply, rules=rules) as s:
        return (await s.chat(seed=SEED, **fields, **own)).json["asyncstop"]


@by_either
async def test_bare_labels_are_voted_on_when_asked(by_operator):
    replies = in_launch_order("ham", "spam")
    assert (await vote(replies, by_operator, {"bare": True}))["answer"] == "spam"
    assert not (await vote(replies, by_operator, {}))["voted"]


@by_either
async def test_an_extractor_can_be_named(by_operator):
    assert (await vote("Answer: 1,200", by_operator, {"extract": "number"}))["answer"] == 1200


@by_either
async def test_fields_can_be_ignored(by_operator):
    def reply(got):
        return json.dumps({"team": "billing", "number": got.index})

    result = await vote(reply, by_operator, {"ignore": ["number"]}, response_format=TICKET)
    assert (result["decided"], result["agreement"]) == (True, 1)


@by_either
async def test_a_list_can_be_unordered(by_operator):
    def reply(got):
        return json.dumps({"tags": ["a", "b"][:: 1 if got.index % 2 else -1]})

    form = {"type": "json_object"}
    result = await vote(reply, by_operator, {"unordered": ["tags"]}, response_format=form)
    assert (result["decided"], result["agreement"]) == (True, 1)


async def test_the_operators_choices_apply_only_where_they_fit():
    """A name that matches no field is an error only if the request itself gave it."""
    rules = TurnRules(extract="number", ignore=("search.query",))
    async with stack('{"team": "billing"}', rules=rules) as s:
        result = (await s.chat(response_format=TICKET)).json["asyncstop"]
        refused = await s.chat(tools=[WEATHER], asyncstop={"ignore": ["search.query"]})
    assert result["answer"] == {"team": "billing"}
    assert (refused.status, "search.query" in refused.error["message"]) == (400, True)


@pytest.mark.parametrize(
    "policy",
    [
        {"extract": "math:timeout=1e9"},
        {"extract": "meaning"},
        {"extract": "number", "bare": False},
        {"ignore": ["x"] * 101},
        {"ignore": ["x" * 201]},
    ],
)
async def test_a_request_cannot_choose_a_costly_reading(policy):
    async with stack() as s:
        assert (await s.chat(asyncstop=policy)).error["param"] == "asyncstop"


@by_either
@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("first", ["I think so", Reply("Answer: 4", finish_reason="length")])
async def test_with_abstention_an_unread_first_trace_is_never_the_reply(
    first, streamed, by_operator
):
    policy = {"abstain": "undecided", "max_traces": 6}
    rules, own = (Rules(**policy), {}) if by_operator else (None, {"asyncstop": policy})
    async with stack(first, rules=rules) as s:
        answer = await s.chat(stream=streamed, **own)
    assert '"abstained":true' in answer.text
    assert '"refusal":"Abstained' in answer.text
    assert '"content":"' not in answer.text


@pytest.mark.parametrize("fields", [{"temperature": 0}, {"top_k": 1}, {"n": 2}])
async def test_the_operators_abstention_is_not_skipped_unless_the_client_opts_out(fields):
    async with stack(rules=Rules(abstain="undecided")) as s:
        refused = await s.chat(**fields)
        assert (refused.status, s.upstream.requests) == (400, [])
        assert '"asyncstop": false' in refused.error["message"]
        assert (await s.chat(**fields, asyncstop=False)).json["asyncstop"]["voted"] is False


async def test_a_malformed_schema_is_for_the_upstream_to_judge():
    schema = {"type": "object", "properties": [None]}
    form = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
    async with stack(Reply("Invalid schema", status=400), api="messages") as s:
        assert "Invalid schema" in (await s.chat(response_format=form)).error["message"]


async def test_a_vote_shares_a_long_prompt_among_its_traces():
    """The backend's profile and the reply's limit reach the schedule through the gateway."""
    long = [{"role": "user", "content": "word " * 4000}]
    async with stack('{"team": "billing"}', server={"max_n": 16}) as s:
        answer = await s.chat(messages=long, max_tokens=20, response_format=TICKET)
    result = answer.json["asyncstop"]
    assert result["decided"]
    assert len(s.upstream.requests) < len(result["traces"])
    assert answer.json["usage"]["prompt_tokens"] < 5100 * len(s.upstream.requests)


@pytest.mark.parametrize("temperature", [0, 1])
async def test_prompt_cache_hints_are_passed_on(temperature):
    hints = {"prompt_cache_key": "user-7", "prompt_cache_retention": "24h", "cache_salt": "s"}
    async with stack(server={"caches_from": 1}) as s:
        for _ in range(2):
            answer = await s.chat(messages=MARKED, temperature=temperature, **hints)
    for got in s.upstream.requests:
        assert (hints | {"messages": MARKED}).items() <= got.body.items()
    assert answer.json["asyncstop"]["ignored"] == []
    assert answer.json["usage"]["prompt_tokens_details"]["cached_tokens"] > 0


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("refused", ["cache_control", "prompt_cache_key", "reasoning_effort"])
async def test_a_hint_that_the_upstream_refuses_is_left_out(refused, temperature):
    def reply(got):
        known = refused not in json.dumps(got.body)
        return "Hello!" if known else Reply(f"property '{refused}' is unsupported", status=400)

    hints = {"prompt_cache_key": "k", "reasoning_effort": "low", "messages": MARKED}
    async with stack(reply) as s:
        answer = await s.chat(temperature=temperature, **hints)
    assert (answer.status, answer.json["asyncstop"]["ignored"]) == (200, [refused])
    sent = json.dumps(s.upstream.requests[-1].body)
    assert sum(name in sent for name in ("cache_control", *hints)) == 3


async def test_a_refusal_that_names_nothing_is_tried_without_all_hints():
    def reply(got):
        return Reply("Bad request", status=400) if "verbosity" in got.body else "Hello!"

    async with stack(reply) as s:
        answer = await s.chat(temperature=0, verbosity="low", user="u")
    assert (answer.status, answer.json["asyncstop"]["ignored"]) == (200, ["user", "verbosity"])


async def test_a_refusal_that_is_not_about_a_hint_is_not_retried():
    async with stack(Reply("The context is too long", status=400)) as s:
        assert (await s.chat(messages=MARKED, temperature=0)).status == 400
    assert len(s.upstream.requests) == 1
