"""``llm.vote``: asking for a type, and reading it."""

import json
from dataclasses import dataclass
from enum import Enum
from typing import Literal

import pydantic
import pytest
from typing_extensions import TypedDict

from asyncstop import Mean, Policy
from asyncstop.backends import OpenAICompatible
from asyncstop.testing import LoopbackServer, MockModel, Reply


class Team(Enum):
    BILLING = "billing"
    ACCOUNT = "account"


@dataclass
class Point:
    x: int
    y: int


class PointDict(TypedDict):
    x: int
    y: int


class PointModel(pydantic.BaseModel):
    x: int
    y: int


async def vote(reply, output, prompt="Well?", **options):
    async with LoopbackServer(reply) as server, OpenAICompatible(server.url, model="m") as llm:
        return await llm.vote(prompt, output, one_request=False, **options).run(), server.requests


KINDS = [
    (int, 391, 391),
    (float, 2, 2.0),
    (bool, "no", False),
    (str, "São Paulo", "São Paulo"),
    (Literal["billing", "account"], "account", "account"),
    (Literal[1, 2], "2", 2),
    (Team, "account", Team.ACCOUNT),
    (["C", "C++"], "C++", "C++"),
    (list[int], [3, 1], [3, 1]),
    (Point, {"x": 1, "y": 2}, Point(1, 2)),
    (PointDict, {"x": 1, "y": 2}, {"x": 1, "y": 2}),
    (PointModel, {"x": 1, "y": 2}, PointModel(x=1, y=2)),
]


@pytest.mark.parametrize("reason", [False, True])
@pytest.mark.parametrize(("output", "written", "expected"), KINDS)
async def test_each_kind_of_output(output, written, expected, reason):
    reply = written if isinstance(written, dict) else {"answer": written}
    if reason:
        reply = {"reasoning": "Because.", "answer": written}
    result, requests = await vote(json.dumps(reply), output, reason=reason)
    assert (result.answer, type(result.answer), result.decided) == (expected, type(expected), True)
    schema = requests[0].body["response_format"]["json_schema"]["schema"]
    assert list(schema["properties"]) == list(reply)


@pytest.mark.parametrize("output", [kind[0] for kind in KINDS])
async def test_the_mock_model_keeps_to_any_form(output):
    result = await MockModel().vote("Well?", output, seed=1).run()
    assert result.answer is not None
    assert result.lost == 0


@pytest.mark.parametrize(
    ("output", "reply", "expected"),
    [
        (int, "391", 391),
        (int, "17 * 23 is 340 + 51.\nAnswer: 391", 391),
        (int, '```json\n{"answer": 0}\n```', 0),
        (int, '{"answer": 3.5}', None),
        (int, '{"answer": true}', None),
        (int, "It is either 3 or 4.", None),
        (float, "Answer: 1/4", 0.25),
        (bool, '{"answer": true}', True),
        (str, "Answer: Paris", "Paris"),
        (str, '{"city": "Paris", "country": "France"}', None),
        (["billing", "account"], '{"answer": "sales"}', None),
        (Point, '{"x": 1}', None),
    ],
)
async def test_a_reply_votes_only_if_it_has_the_type(output, reply, expected):
    result, _ = await vote(reply, output, max_traces=1)
    assert result.answer == expected


async def test_a_server_that_refuses_the_constraint_gets_only_the_instruction():
    def reply(request):
        refusal = Reply("response_format is not supported", status=400)
        return refusal if "response_format" in request.body else '{"answer": 7}'

    result, requests = await vote(reply, int)
    assert (result.answer, result.lost) == (7, 0)
    assert "a whole number" in requests[-1].body["messages"][-1]["content"]


async def test_objects_are_voted_on_field_by_field():
    slips = [{"x": 9, "y": 2}, {"x": 1, "y": 8}, {"x": 7, "y": 2}, {"x": 1, "y": 6}]
    result, _ = await vote([json.dumps(slip) for slip in slips], Point, max_traces=4, stop=None)
    assert result.answer == Point(1, 2)


async def test_strings_agree_whatever_their_case():
    replies = ['{"answer": "Paris"}', '{"answer": "paris."}', '{"answer": " PARIS"}']
    result, _ = await vote(replies, str, schedule="frugal")
    assert [candidate.votes for candidate in result.tally] == [3]


async def test_the_conversation_and_the_settings_reach_the_server():
    picture = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}
    prompt = [{"role": "user", "content": [picture]}]
    options = {"system": "Count.", "max_tokens": 9, "sampling": {"stop": ["\n\n"]}}
    _, requests = await vote("3", int, prompt, policy=Policy(max_traces=1), **options)
    (body,) = [request.body for request in requests]
    assert (body["max_tokens"], body["stop"], body["messages"][0]["content"]) == (
        9,
        ["\n\n"],
        "Count.",
    )
    assert [part["type"] for part in body["messages"][1]["content"]] == ["image_url", "text"]
    assert prompt == [{"role": "user", "content": [picture]}]


@pytest.mark.parametrize(
    ("output", "options", "named"),
    [
        ("int", {}, "'int'"),
        (None, {}, "None"),
        (object, {}, "object"),
        (["only"], {}, "only"),
        (int, {"max_trace": 5}, "max_trace"),
        (int, {"max_traces": 0}, "0"),
        (int, {"reason": "yes"}, "'yes'"),
        (int, {"extract": str.strip}, "strip"),
        (int, {"temperature": 0}, "temperature 0"),
        (["a", "b"], {"vote": Mean(1)}, "needs numbers"),
    ],
)
def test_bad_arguments_fail_at_the_call(output, options, named):
    with pytest.raises((TypeError, ValueError), match=named):
        MockModel().vote("Well?", output, **options)


@pytest.mark.parametrize(("output", "reply"), [(int, {"answer": 3}), (Point, {"x": 1, "y": 2})])
async def test_a_padded_reply_is_closed_and_votes(output, reply):
    result, _ = await vote(Reply([json.dumps(reply), *["\n"] * 40], hold=True), output)
    assert (result.decided, result.winner.finish_reason) == (True, "answered")


async def test_a_field_that_the_schema_marks_as_ignored_need_not_agree():
    class Verdict(pydantic.BaseModel):
        score: int
        why: str = pydantic.Field(json_schema_extra={"x-asyncstop": "ignore"})

    result, _ = await vote(lambda request: f'{{"score": 4, "why": "{request.index}"}}', Verdict)
    assert (result.answer.score, result.decided, list(result.fields)) == (4, True, ["score"])


@pytest.mark.parametrize("output", [Team, bool, range(1, 6), int, str])
async def test_a_request_that_is_constrained_to_json_also_asks_for_json(output):
    """Otherwise a small model on vLLM may fill the object with blanks up to its token limit."""
    _, requests = await vote('{"answer": 1}', output, max_traces=2, stop=None)
    assert all("response_format" in each.body for each in requests)
    assert all('{"answer": X}' in each.body["messages"][-1]["content"] for each in requests)


async def test_numbers_in_words_with_different_units_stay_apart():
    result, _ = await vote(["Answer: 7 cm", "Answer: 7 km"], int, max_traces=2, stop=None)
    assert [candidate.votes for candidate in result.tally] == [1, 1]
