"""What `Meaning` reads from a reply, and what it settles with no judge."""

import pickle
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from asyncstop import Ensemble, Meaning
from asyncstop.answers import same_answer
from asyncstop.testing import MockModel, Scripted
from tests.meaning import pairs
from tests.meaning.judges import Judge, first_label, last_label

PIECES = [
    *"{}[]()$*\"'\\/.,:;-\n? 019AIx²½٣\ud800\0İß不", "Answer: ", "\\boxed{", "<think>", "not ",
    "Yes", " and ", "million ", "twenty ", "New ", " Jr", "Actually, ", "I don't know", " but ",
]  # fmt: skip
REPLIES = st.lists(st.sampled_from(PIECES), max_size=12).map("".join)


async def both_ways(judge, question, one, other):
    meaning = Meaning(judge, question=question)
    return {await same_answer(meaning, meaning(a), b) for a, b in [(one, other), (other, one)]}


@pytest.mark.parametrize(("question", "one", "other"), pairs.PLAINLY_SAME)
async def test_plain_cases_need_no_judge(question, one, other):
    judge = Judge(first_label)
    assert await both_ways(judge, question, one, other) == {True}
    assert not judge.messages


@pytest.mark.parametrize(("question", "one", "other"), pairs.NEVER_SAME)
async def test_no_judge_merges_different_facts(question, one, other):
    judge = Judge(last_label)
    assert await both_ways(judge, question, one, other) == {False}
    assert not judge.messages


@pytest.mark.parametrize(("question", "one", "other"), pairs.JUDGED_SAME)
async def test_paraphrases_are_not_ruled_out(question, one, other):
    assert await both_ways(Judge(last_label), question, one, other) == {True}


@pytest.mark.parametrize(("question", "one", "other"), pairs.JUDGED_DIFFERENT)
async def test_other_answers_are_not_waved_through(question, one, other):
    assert await both_ways(Judge(first_label), question, one, other) == {False}


@pytest.mark.parametrize(
    ("reply", "why"),
    [
        ("", "empty"),
        ("<think>Paris", "empty"),
        ("...", "declines"),
        ("I don't know.", "declines"),
        ("It may be Paris.\nAnswer: I don't know", "declines"),
        ("I'm sorry, but I can't answer that. Ask at the front desk.", "declines"),
        ("I don't have live data. However, you can look on the club's site.", "declines"),
        ("The context does not mention the refund period.", "declines"),
        ("and so on " * 3000, "over 20,000 characters"),
    ],
    ids=lambda text: text[:30],
)
def test_replies_that_cast_no_vote(reply, why):
    meaning = Meaning(Judge(last_label))
    assert meaning(reply) is None
    assert why in meaning.why_unread(reply)


def test_the_answer_is_the_reply_as_written():
    reply = "Sure!\n\n**Paris** is the capital.\nAnswer: Paris"
    assert Meaning(Judge(last_label))(f"<think>Lyon?</think>\n{reply}") == reply


@given(REPLIES, REPLIES)
async def test_any_replies_can_be_compared_and_order_does_not_matter(one, other):
    meaning = Meaning(Judge(last_label), question="Who or what, and when?")
    if meaning(one) and meaning(other):
        keys = meaning.key(one), meaning.key(other)
        assert await meaning.equal(*keys) == await meaning.equal(*reversed(keys))
        assert await meaning.equal(keys[0], keys[0])


@pytest.mark.parametrize("judge", [3, MockModel().chat("a source"), Ensemble(Scripted(["a"]))])
def test_a_judge_is_a_model(judge):
    with pytest.raises(TypeError, match=r"llm\.chat"):
        Meaning(judge)


def test_a_question_is_text():
    with pytest.raises(TypeError, match="question must be the text"):
        Meaning(Judge(last_label), question=[{"role": "user", "content": "Why?"}])


async def test_it_pickles():
    meaning = pickle.loads(pickle.dumps(Meaning(Judge(last_label), question="Why?")))
    assert await meaning.equal("it was hot", "because of the heat")


def test_a_missing_extra_is_named_at_once(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ImportError, match=r"\[meaning\]"):
        Meaning()


def test_nothing_heavy_loads_until_a_pair_needs_it():
    pytest.importorskip("transformers")
    code = (
        "import sys, anyio; from asyncstop import Meaning;"
        "print(anyio.run(Meaning().equal, 'It is Paris', 'Paris.'), 'torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "True False\n"
