"""What has to agree between calls or JSON replies, and which of them a turn returns."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from asyncstop.answers import JSON
from asyncstop.backends import OpenAICompatible, canonical_tool_calls
from asyncstop.testing import LoopbackServer, Reply, Script, Scripted, run_virtual
from asyncstop.turns import Abstained, Turn, fields_among, reply_of


def call(tool, **arguments):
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
        ("search", "query", "weather", "best laptops of 2026"),
        ("lookup", "searchQuery", "Oslo Weather", "Rome Weather"),
        ("find", "query_string", "Oslo Weather", "rain"),
        ("find", "searchTerms", "Oslo Weather", "rain"),
        ("web_search", "topic", "Oslo Weather", "rain"),
        ("find", "q", "东京天气", "东京明天的天气预报"),
        ("find", "queries", ["cat food"], ["dog food", "bones"]),
        ("find", "query", "select the best wine from Italy", "update on the war"),
        ("web_search", "what", "rain in Oslo", "oslo forecast"),
        ("file_ticket", "note", "Charged twice", None),
        ("send_email", "subject", "Meeting Tomorrow", "Reminder"),
        ("post", "text", "Running late", "I will be there at 10."),
        ("delegate", "plan", "Read the logs, then retry", None),
        ("send", "body", "Dear Ann,\nThanks.", "Hello Ann!"),
        ("delegate", "brief", "Find out why the build fails", "Look into the broken build"),
        ("delegate", "brief", "请查明构建失败的原因", "看看构建为什么坏了"),
    ],
)
def test_free_text_need_not_agree(tool, field, one, other):
    """But the arguments beside it still must."""
    assert tallies(call(tool, id=1, **{field: one}), call(tool, id=1, **{field: other})) == 1
    assert tallies(call(tool, id=1, **{field: one}), call(tool, id=2, **{field: one})) == 2


@pytest.mark.parametrize(
    ("field", "one", "other"),
    [
        ("amount", 50, 500),
        ("amount", "fifty dollars and no cents", "sixty dollars and no cents"),
        ("confirm", True, 1),
        ("message_id", "abc", "abd"),
        ("query", "ORD-1234", "ORD-1243"),
        ("query", "DELETE FROM orders WHERE id = 5", "DELETE FROM orders WHERE id = 7"),
        ("query", "select name, age from users", "select name from users"),
        ("query", "17 * 23", "17 * 32"),
        ("query", "mutation { delete(id: 5) }", "mutation { delete(id: 7) }"),
        ("query", "MATCH (n:User) DELETE n", "MATCH (n:Order) DELETE n"),
        ("body", '{"amount": 50}', '{"amount": 500}'),
        ("query", "-- tidy up\nDELETE FROM users WHERE id=1", "-- tidy up\nDELETE FROM users"),
        ("query", "TRUNCATE TABLE orders", "TRUNCATE TABLE users"),
        ("query", "with t as (select 1) select * from t", "with t as (select 2) select * from t"),
        ("query", "select price * 2 from t", "select price * 3 from t"),
        ("query", "print(sqrt(2) * 17)", "print(sqrt(3) * 17)"),
        ("content", "max_connections = 10\nlog = on", "max_connections = 99\nlog = on"),
        ("refund", "5 dollars and 50 cents", "6 dollars and 50 cents"),
        ("targets", "ord_01, ord_02, ord_03, ord_04", "ord_01, ord_02, ord_03, ord_05"),
        ("when", "next week on the 5th at noon", "next week on the 6th at noon"),
        ("reply", "yes", "no"),
        ("plan", "basic", "Pro Annual"),
        ("subject", "maths", "physics"),
        ("text", "Ann Lee", "Bo Chan"),
        ("command", "rm -rf build and dist", "rm -rf src and dist"),
        ("city", "New York", "Los Angeles"),
        ("title", "The Great Gatsby", "Pride and Prejudice"),
        ("guest", "Ann Lee", "Mary Jane van Dyke"),
        ("when", "next Friday", "3 March 2027 at 10:00"),
        ("colour", "dark red", "dark blue"),
        ("lines", [{"sku": "a", "note": "x"}], [{"sku": "b", "note": "x"}]),
    ],
)
def test_values_must_agree(field, one, other):
    """Amounts, ids, names, dates and code are never taken for free text."""
    assert tallies(call("act", **{field: one}), call("act", **{field: other})) == 2


def test_what_a_schema_says_counts():
    """A choice is no free text whatever its name, and a default is the same as nothing."""
    reason = {"anyOf": [{"enum": ["broken", "late"]}, {"type": "null"}]}
    tools = [defined("refund", reason=reason, days={"default": 30})]
    assert tallies(call("refund", reason="broken"), call("refund", reason="late"), tools=tools) == 2
    assert tallies(call("refund", days=30), call("refund"), tools=tools) == 1


def test_only_searches_may_differ_in_number():
    """A second payment is another action, whatever its note."""
    cases = [({"query": "cats"}, 1), ({"amount": 5, "note": "rent"}, 2), ({"message": "Hi"}, 2)]
    for arguments, expected in cases:
        once, twice = (canonical_tool_calls([("do", arguments)] * n) for n in (1, 2))
        assert tallies(once, twice) == expected


@pytest.mark.parametrize("always", [False, True])
def test_an_agreed_tool_is_cheap_and_gives_the_most_typical_call(always):
    """The odd one out comes first, and loses."""
    queries = ["pizza", "Oslo weather forecast", *(f"weather in Oslo {n}" for n in range(40))]
    result = turn(*(call("search", query=query) for query in queries), always=always)
    assert (result.decided, len(result.traces) <= 6) == (True, True)
    assert result.answer == result.tally[0].answer == reply_of(result).text
    assert "Oslo" in result.answer
    assert result.detail == "not compared: query"


async def test_a_long_prompt_buys_no_more_than_six_in_one_request():
    """And the names in `ignore` are checked against the source's own tools."""
    async with LoopbackServer(Reply(tool_calls=[("search", {"query": "x"})]), max_n=16) as server:
        tools = [defined("search", query={"type": "string"})]
        llm = OpenAICompatible(server.url, model="m")
        source = llm.chat("word " * 20_000, tools=tools, max_tokens=20)
        result = await Turn(source, tools=True, always=True).run()
    assert (len(result.traces), len(server.requests)) == (6, 1)
    with pytest.raises(ValueError, match=r"'search.qeury' is no field.*'search.query'"):
        Turn(source, tools=True, ignore=["search.qeury"])


CALLS = [call("search", query=q) for q in ("red cats", "red cat", "dogs", "a dog")] + [
    call("pay", sum=1)
]


@given(
    st.lists(st.sampled_from([*CALLS, CALLS[0], "No."]), min_size=9, max_size=9),
    st.lists(st.integers(1, 9), min_size=9, max_size=9),
    st.sampled_from(["auto", "balanced", "eager"]),
)
def test_timing_never_changes_the_call(replies, seconds, schedule):
    """Down to its wording, it is the one that reading one trace at a time gives."""
    options = {"always": True, "max_traces": 9}
    expected = turn(*replies, concurrency=1, schedule="frugal", **options)
    assert turn(*replies, seconds=seconds, schedule=schedule, **options).answer == expected.answer


def test_identical_calls_do_not_wait_for_a_straggler():
    """Its wording could not be the most typical."""
    result = turn(*[CALLS[0]] * 9, seconds=[1, 1000] + [1] * 7, always=True)
    assert result.traces[1].status == "cancelled"


def test_ignore_and_exact_take_a_field_with_or_without_its_tool():
    """With the tool's name, it applies to that tool alone."""
    calls = [call("search", query="cats", limit=n) for n in (5, 10)]
    assert [tallies(*calls, ignore=names) for names in ([], ["limit"], ["search.limit"])] == [
        2,
        1,
        1,
    ]
    tools = [defined("search", query={}, limit={}), defined("fetch", limit={})]
    assert tallies(*calls, tools=tools, ignore=["fetch.limit"]) == 2
    assert tallies(*CALLS[:2], exact=["search.query"]) == 2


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
    with pytest.raises(ValueError, match=r"'qeury' is no field of any reply.*'query'"):
        turn(reply, ignore=["qeury"], **options)
    with pytest.raises(ValueError, match="no fields to compare"):
        turn("Answer: 1", tools=False, ignore=["query"])


@pytest.mark.parametrize("options", [{"structured": True}, {"extract": JSON()}])
def test_json_replies_keep_their_phrases_and_lose_their_explanations(options):
    """A phrase in a reply may be the answer itself."""

    def reply(finding, why):
        return json.dumps({"finding": finding, "reasoning": why})

    one, other = "an infection of the throat", "an infection of the lungs"
    assert tallies(reply(one, "It hurts."), reply(one, "It is red."), tools=False, **options) == 1
    assert tallies(reply(one, "It hurts."), reply(other, "It hurts."), tools=False, **options) == 2
    entities = [json.dumps({"text": text, "type": "drug"}) for text in ("folic acid", "aspirin")]
    assert tallies(*entities, tools=False, **options) == 2


def test_replies_of_nothing_but_free_text_are_cheap_but_never_decided():
    """Nothing in them was compared, so they have not agreed."""
    replies = [json.dumps({"summary": f"Take {n}"}) for n in range(40)]
    result = turn(*replies, tools=False, structured=True)
    assert (result.decided, result.agreement, len(result.traces) <= 6) == (False, 0, True)
    assert reply_of(result).text in replies
    with pytest.raises(Abstained):
        reply_of(turn(*replies, tools=False, structured=True, abstain=True))
