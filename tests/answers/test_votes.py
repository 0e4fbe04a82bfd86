"""The extractors in a real vote, and on published replies."""

import gzip
import json
import math
from itertools import permutations
from pathlib import Path

import pytest

from asyncstop import Controller, answers
from asyncstop.answers import JSON, FinalAnswer, Math, Number, same_answer
from asyncstop.testing import Script, Scripted, run_virtual

LINES = Path(__file__).with_name("cases.jsonl").read_text(encoding="utf-8").splitlines()
CASES = [json.loads(line) for line in LINES]


async def vote(texts, extract):
    source = Scripted([Script(text) for text in texts])
    return await Controller(source, extract=extract, stop=None, max_traces=len(texts)).run()


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["kind"])
async def test_case(case):
    """Each reply gives the answer wanted, or shares a tally with another or not, as labelled."""
    name = case["extractor"].replace("default", "FinalAnswer()")
    extract = eval(name, vars(answers).copy())
    if "want" in case:
        assert (await vote([case["text"]], extract)).answer == case["want"]
    else:
        result = await vote([case["text"], case.get("same_as") or case["differs_from"]], extract)
        assert ([each.votes for each in result.tally] == [2]) == ("same_as" in case)


@pytest.mark.parametrize("extract", [FinalAnswer(), Math()], ids=repr)
@pytest.mark.parametrize(
    ("replies", "tally"),
    [
        (["7", "7 cm", "7 km", "7 centimetres"], {"7": 3, "7 km": 1}),
        (["7 cm", "7", "7 km", "7"], {"7 cm": 3, "7 km": 1}),
        (["7 km", "7 cm", "7 cm", "7"], {"7 cm": 3, "7 km": 1}),
        (["7 km", "7 cm", "7", "7"], {"7": 2, "7 km": 1, "7 cm": 1}),
        (["A", "A. Lincoln", "A. Einstein"], {"A": 2, "A. Einstein": 1}),
    ],
)
async def test_a_bare_answer_is_no_bridge(extract, replies, tally):
    """It joins the likeliest fuller answer, and never brings two of them together."""
    result = await vote([f"Answer: {reply}" for reply in replies], extract)
    assert {each.answer: each.votes for each in result.tally} == tally


@pytest.mark.parametrize(
    ("replies", "votes"),
    [
        (["7 cm", "7 km"], [1, 1]),
        (["7", "7 cm", "7 km", "7 centimetres"], [3, 1]),
        (["$7 a day", "7 dollars at the market", "She has 7 left", "€7"], [3, 1]),
    ],
)
async def test_number_counts_different_units_apart(replies, votes):
    result = await vote([f"Answer: {reply}" for reply in replies], Number())
    assert [(each.answer, each.votes) for each in result.tally] == [(7, n) for n in votes]


@pytest.mark.parametrize("unit", ["", " cm"])
async def test_a_subclass_of_number_compares_by_its_own_equal(unit):
    class Near(Number):
        def equal(self, first, candidate):
            return abs(first - candidate) < 0.1

    result = await vote([f"Answer: {n}{unit}" for n in (7, 7.01, 7.02, 9, 9)], Near())
    assert [(each.answer, each.votes) for each in result.tally] == [(7, 3), (9, 2)]


@pytest.mark.parametrize(
    ("extract", "replies", "votes"),
    [
        (FinalAnswer(), ["3.10", "3.1", "3.10"], [2, 1]),
        (FinalAnswer(), ["1.1", "1.10", "1.100"], [1, 1, 1]),
        (FinalAnswer(), ["3.10", "$3.10", "3.1 dollars"], [3]),
        (FinalAnswer(), ["0.050", "0.05"], [2]),
        (Number(), ["3.10", "3.1"], [2]),
        (Math(), ["3.10", "3.1"], [2]),
    ],
)
async def test_bare_numbers_that_may_be_versions_stay_apart(extract, replies, votes):
    result = await vote([f"Answer: {reply}" for reply in replies], extract)
    assert [each.votes for each in result.tally] == votes


@pytest.mark.parametrize("extract", [FinalAnswer(), Math()], ids=repr)
def test_two_units_never_meet_in_any_order(extract):
    """Whatever the order of launch, they stay apart, and the order of arrival changes nothing."""

    def run(replies, seconds):
        scripts = [Script(f"Answer: {r}", seconds=s) for r, s in zip(replies, seconds, strict=True)]
        source = Scripted(scripts)
        return run_virtual(Controller(source, extract=extract, stop=None, max_traces=4).run())

    for replies in set(permutations(["7", "7", "7 cm", "7 km"])):
        results = [run(replies, seconds) for seconds in permutations([1, 2, 3, 4])]
        assert len({result.answer for result in results}) == 1
        for result in results:
            assert len({t.key for t in result.traces if t.answer in ("7 cm", "7 km")}) == 2


@pytest.mark.parametrize(
    ("replies", "votes"),
    [(["$18", "18", "18 dollars"], [3]), (["18 cm", "18 km", "18 km", "18", "18 cm"], [3, 2])],
)
async def test_a_numbers_key_is_that_number_unless_its_units_conflict(replies, votes):
    """Rules of one's own may do arithmetic on keys."""
    result = await vote([f"Answer: {reply}" for reply in replies], Number())
    assert [candidate.votes for candidate in result.tally] == votes
    assert result.traces[0].key == 18
    assert len({trace.key for trace in result.traces}) == len(votes)


@pytest.mark.parametrize("answer", ["42", "B", "Paris", "7 cm"])
def test_votes_settle_ahead_of_a_straggler(answer):
    """Comparing keys does not make a vote wait for its first trace."""
    source = Scripted([Script(seconds=math.inf), *[Script(f"Answer: {answer}", seconds=1)] * 39])
    assert run_virtual(Controller(source).run()).answer == answer


async def test_the_result_says_why_replies_were_unread():
    """The extractor's reason reaches the result."""
    assert "declines" in (await vote(["Je ne sais pas."] * 2, FinalAnswer())).detail
    assert "Expected `int`" in (await vote(['["x"]'] * 2, JSON(list[int]))).detail


@pytest.mark.parametrize(
    ("answer", "gold", "right"),
    [
        ("7 cm", "7", True),
        ("7", "7 cm", True),
        ("7 cm", "7 centimeters", True),
        ("7 km", "7 cm", False),
        ("$200 loss", "$200 profit", False),
        ("A. Einstein", "A. Lincoln", False),
        # Stored runs of version 1 have answers with no unit, and with other spacing.
        ("1200", "$1,200.00", True),
        ("B", "B. Paris", True),
        ("A,C", "A, C", True),
        (r"x\leq3", r"x \le 3", True),
    ],
)
async def test_scoring(answer, gold, right):
    """An answer is right only if it could share a tally with the gold."""
    assert await same_answer(FinalAnswer(), answer, gold) is right


@pytest.mark.real
@pytest.mark.parametrize("name", ["mmlu_pro", "bbh", "lineage", "gaokao", "zeroeval_math"])
async def test_published_replies(data, name):
    """At most 0.5% of a file's replies are misread, and at most 2% are left unread."""
    lines = gzip.decompress((data / "replies" / f"{name}.jsonl.gz").read_bytes()).splitlines()
    rows, read = [json.loads(line) for line in lines], FinalAnswer()
    found = [read(row["text"]) for row in rows]
    wrong = [
        answer is not None and not await same_answer(read, answer, row["stated"])
        for answer, row in zip(found, rows, strict=True)
    ]
    print(
        f"{name}, odd rows, which the rules were not fitted to: {sum(wrong[1::2])} misread and "
        f"{found[1::2].count(None)} unread of {len(rows) // 2}"
    )
    assert sum(wrong) <= 0.005 * len(rows)
    assert found.count(None) <= 0.02 * len(rows)
    if name == "zeroeval_math":
        assert sum(JSON()(row["text"]) is None for row in rows) <= 0.02 * len(rows)
