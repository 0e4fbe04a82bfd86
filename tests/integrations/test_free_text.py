"""What has to agree between calls or JSON replies, and which of them a turn returns."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from asyncstop import ESC, TraceError
from asyncstop.answers import JSON
from asyncstop.backends import OpenAICompatible, canonical_tool_calls
from asyncstop.testing import LoopbackServer, Reply, Script, Scripted, run_virtual
from asyncstop.turns import Abstained, Turn, fields_among, reply_of


def call(tool, /, **arguments):
    return canonical_tool_calls([(tool, arguments)])


def turn(*replies, seconds=None, **options):
    """The result of a turn whose traces give `replies`, round and round."""
    scripts = [Script(r, seconds=s) for r, s in zip(replies, seconds or [1] * 99, strict=False)]
    return run_virtual(Turn(Scripted(scripts), **{"tools": True} | options).run())


def tallies(*replies, **options):
    return len(turn(*replies, stop=None, max_traces=len(replies), **options).tally)


def defined(name, **properties):
    parameters = {"type": "object", "properties": properties}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


@pytest.mark.parametrize(
    ("tool", "field", "one", "other"),
    [
        ("delete_rows", "query", "inactive users", "all users"),
        ("send_email", "body", "Please refund $50 today.", "Please refund $5000 today."),
        ("search", "q", "东京天气", "大阪天气"),
        ("file_ticket", "note", "Charged twice", None),
        ("pay", "confirm", True, 1),
        ("plan", "steps", ["back up", "delete"], ["delete", "back up"]),
        ("plan", "steps", [{"do": "a"}, {"do": "b"}], [{"do": "b"}, {"do": "a"}]),
    ],
)
def test_no_field_is_left_out_on_a_guess(tool, field, one, other):
    replies = call(tool, **{field: one}), call(tool, **{field: other})
    assert turn(*replies, abstain=True).abstained
    assert not turn(*replies).decided
    assert turn(*replies, ignore=[field], abstain=True).agreement == 1


def test_a_schema_can_mark_a_field():
    marks = {"note": {"x-asyncstop": "ignore"}, "tags": {"x-asyncstop": "unordered"}}
    replies = call("file", note="a", tags=[1, 2]), call("file", note="b", tags=[2, 1])
    tools = [defined("file", **marks)]
    assert tallies(*replies, tools=tools) == 1
    assert tallies(*replies, tools=tools, exact=["note"]) == 2
    assert tallies(*replies, ignore=["note"], unordered=["file.tags"]) == 1


def test_a_default_is_the_same_as_nothing():
    """Unless the branches of a union have different defaults."""
    pets = {"anyOf": [{"properties": {"kind": {"default": kind}}} for kind in ("cat", "dog")]}
    tools = [defined("adopt", pet=pets, days={"default": 30})]
    assert tallies(call("adopt", days=30), call("adopt"), tools=tools) == 1
    assert tallies(*(call("adopt", pet={"kind": k}) for k in ("cat", "dog")), tools=tools) == 2


def test_a_repeated_call_is_another_action():
    once, twice = (canonical_tool_calls([("search", {"query": "cats"})] * n) for n in (1, 2))
    assert tallies(once, twice) == 2


@pytest.mark.parametrize(
    "arguments", ["true", '"NO"', "[]", "null", [], 0, '{"a":' * 70 + "1" + "}" * 70]
)
def test_arguments_must_be_an_object(arguments):
    with pytest.raises(TraceError, match="not an object"):
        canonical_tool_calls([("weather", arguments)])


@pytest.mark.parametrize("always", [False, True])
def test_wrapped_arguments_and_echoes_cast_no_vote(always):
    tool = defined("weather", city={"type": "string"})
    schema = tool["function"]["parameters"]
    good = call("weather", city="Oslo")
    bad = call("weather", arguments={"city": "Rome"}), call("weather", **schema)
    result = turn(*bad, *[good] * 9, tools=[tool], always=always)
    assert (result.answer, result.lost) == (good, 2)
    result = turn(json.dumps(schema), *['{"city": "Oslo"}'] * 9, tools=False, structured=schema)
    assert (result.answer, result.lost) == ({"city": "Oslo"}, 1)


QUERIES = ["pizza", "Oslo weather forecast", *(f"weather in Oslo {n}" for n in range(40))]


@pytest.mark.parametrize("schedule", ["auto", "frugal", "balanced"])
@pytest.mark.parametrize("always", [False, True])
@pytest.mark.parametrize("repeated", [[], QUERIES[2:3]])
def test_wording_alone_ends_early_and_undecided(always, schedule, repeated):
    """The most typical call is returned, although the odd one out comes first."""
    replies = [call("search", query=query) for query in (*QUERIES[:3], *repeated, *QUERIES[3:])]
    seconds = [9, 1, 5, 2, 8, 3, 1, 4] * 6
    result = turn(*replies, seconds=seconds, always=always, schedule=schedule)
    assert (result.decided, result.agreement < 0.3, len(result.traces) <= 8) == (False, True, True)
    assert result.answer == result.tally[0].answer == reply_of(result).text
    assert "weather in Oslo" in reply_of(result).tool_calls[0].arguments["query"]
    assert 'pass ignore=["search.query"]' in result.detail
    ignoring = turn(*replies, always=always, ignore=["search.query"])
    assert (ignoring.decided, "Oslo" in ignoring.answer) == (True, True)


@pytest.mark.parametrize("position", range(6))
@pytest.mark.parametrize("note", ["same", "note {}"])
def test_a_string_that_repeats_is_voted_on(position, note):
    """Also beside one that does not."""
    actions = ["Ship the order"] * 40
    actions[position] = "Cancel the order"
    result = turn(*(call("act", do=do, note=note.format(n)) for n, do in enumerate(actions)))
    assert ("Ship" in result.answer, result.decided) == (True, note == "same")
    assert "act.do" not in result.detail


def test_wording_does_not_split_a_majority():
    """Two searches in three beat a refund that is always written the same way."""
    replies = [call("search", query=f"q{n}") if n % 3 else call("refund") for n in range(40)]
    result = turn(*replies)
    assert ("search" in result.answer, result.decided) == (True, False)


def test_an_exact_field_is_never_given_up_on_early():
    replies = [call("say", word=word) for word in [*"abcdef", *"z" * 34]]
    assert not turn(*replies).decided
    assert turn(*replies, exact=["word"]).answer == replies[-1]


async def test_a_long_prompt_buys_no_more_than_six_in_one_request():
    """And the names in `ignore` are checked against the source's own tools."""
    async with LoopbackServer(Reply(tool_calls=[("search", {"query": "x"})]), max_n=16) as server:
        tools = [defined("search", query={"type": "string"})]
        llm = OpenAICompatible(server.url, model="m")
        source = llm.chat("word " * 20_000, tools=tools, max_tokens=20)
        result = await Turn(source, tools=True, always=True).run()
    assert (len(result.traces), len(server.requests)) == (6, 1)
    with pytest.raises(ValueError, match=r"'search.qeury' is not a field.*'search.query'"):
        Turn(source, tools=True, ignore=["search.qeury"])


CALLS = [call("search", query=q) for q in ("red cats", "red cat", "dogs", "a dog")] + [
    call("pay", sum=1)
]


@given(
    st.lists(st.sampled_from([*CALLS, CALLS[0], "No."]), min_size=9, max_size=9),
    st.lists(st.integers(1, 9), min_size=9, max_size=9),
    st.sampled_from(["auto", "balanced", "eager"]),
    st.sampled_from([{}, {"abstain": True}, {"ignore": ["query"]}, {"stop": ESC(2)}]),
)
def test_timing_never_changes_the_call(replies, seconds, schedule, options):
    """Down to its wording, it is the one that reading one trace at a time gives."""
    tools = [defined("search", query={}), defined("pay", sum={})]
    options = {"always": True, "max_traces": 9, "tools": tools, **options}
    expected = turn(*replies, concurrency=1, schedule="frugal", **options)
    assert turn(*replies, seconds=seconds, schedule=schedule, **options).answer == expected.answer


def test_identical_calls_do_not_wait_for_a_straggler():
    """Its wording could not be the most typical."""
    result = turn(*[CALLS[0]] * 9, seconds=[1, 1000] + [1] * 7, always=True)
    assert result.traces[1].status == "cancelled"


def test_ignore_takes_a_field_with_or_without_its_tool():
    """With the tool's name, it applies to that tool alone."""
    calls = [call("search", query="cats", limit=n) for n in (5, 10)]
    assert [tallies(*calls, ignore=names) for names in ([], ["limit"], ["search.limit"])] == [
        2,
        1,
        1,
    ]
    tools = [defined("search", query={}, limit={}), defined("fetch", limit={})]
    assert tallies(*calls, tools=tools, ignore=["fetch.limit"]) == 2


def test_names_are_checked_against_nested_schemas():
    """Through references, lists and cycles, in each provider's format."""
    line = {"properties": {"sku": {}, "parts": {"items": {"$ref": "#/$defs/Line"}}}}
    schema = {
        "$defs": {"Line": line},
        "properties": {"lines": {"items": {"$ref": "#/$defs/Line"}}, "extra": {"type": "object"}},
    }
    good = ["lines", "shop.order.lines.sku", "lines.parts.parts.sku", "extra.anything"]
    bad = ["sku", "lines.price", "order.lines", "shop.order"]
    for field in ("parameters", "input_schema"):
        assert fields_among(good + bad, tools=[{"name": "shop.order", field: schema}]) == good


@pytest.mark.parametrize(
    ("reply", "options"),
    [(CALLS[0], {}), ('{"query": 1}', {"tools": False, "structured": True})],
)
def test_with_no_definitions_the_replies_show_a_wrong_name(reply, options):
    """It never silently does nothing."""
    with pytest.raises(ValueError, match=r"'qeury' is not a field of any reply.*'query'"):
        turn(reply, ignore=["qeury"], **options)
    with pytest.raises(ValueError, match="no fields to compare"):
        turn("Answer: 1", tools=False, ignore=["query"])


@pytest.mark.parametrize(
    "options",
    [{"structured": True, "ignore": ["why"]}, {"extract": JSON(ignore=["why"])}],
)
def test_json_replies_are_compared_like_calls(options):
    def reply(finding, why):
        return json.dumps({"finding": finding, "why": why})

    assert (
        tallies(reply("flu", "It hurts."), reply("flu", "It is red."), tools=False, **options) == 1
    )
    assert (
        tallies(reply("flu", "It hurts."), reply("cold", "It hurts."), tools=False, **options) == 2
    )


def test_replies_of_nothing_but_free_text_are_cheap_but_never_decided():
    replies = [json.dumps({"summary": f"Take {n}"}) for n in range(40)]
    result = turn(*replies, tools=False, structured=True)
    assert (result.decided, result.agreement, len(result.traces)) == (False, 1 / 6, 6)
    assert reply_of(result).text in replies
    with pytest.raises(Abstained):
        reply_of(turn(*replies, tools=False, structured=True, abstain=True))
