"""The extractor for a known set of labels."""

import pickle
import re
from enum import Enum, IntEnum
from typing import Literal

import pytest

from asyncstop import Controller
from asyncstop.answers import Label
from asyncstop.testing import Scripted

TOPIC = Label(["billing", "delivery", "account"])


class Route(Enum):
    SALES = "sales_team"
    TECH_SUPPORT = "tech"


class Level(IntEnum):
    LOW = 1
    HIGH = 2


@pytest.mark.parametrize(
    "reply",
    [
        "billing", "Billing.", "**BILLING**", '"billing"', "`billing`", "[[billing]]", "✅ Billing",
        "Answer: billing", r"\boxed{\text{Billing}}", "<answer>billing</answer>", "Ans: billing",
        '{"why": "a charge on the account", "topic": "billing"}', '{"answer": "Billing"}',
        "Category: Billing\nReason: a double charge on the account.",
        "The account was charged for a delivery.\n\n**Topic:** billing",
        "The account was charged for a delivery.\n\nBilling",
        "First guess: account\nFinal label: billing",
        "Billing - the account was charged twice.", "Billing. The account was charged twice.",
        "This is a billing issue.", "It is billing, not delivery.",
        "The account was charged twice, so I'd file it under **billing**.",
        "Answer: This belongs to billing.", "The answer is billing.",
        "Answer: billing\n\nThe obvious answer is account.",
        "<think>account?</think>billing",
    ],
)  # fmt: skip
def test_reads_the_label(reply):
    assert TOPIC(reply) == "billing"


@pytest.mark.parametrize(
    "reply",
    [
        "", "refunds", "Answer: refunds", "It is not billing.", "This isn't about billing.",
        "This could be billing or delivery.", "Billing, delivery or account", "Billing or delivery",
        "Answer: billing, delivery", "Answer: not billing", "I can't tell whether this is billing.",
        "Is this about billing?", "It concerns the account and a delivery.", "non-billing",
        "Primary: billing\nSecondary: account", "- billing\n- delivery\n- account",
        "Billing is not the right queue.", "It might be **billing**.", "<think>billing",
        "It is neither billing, delivery, nor account.", "The accountant called.",
        "Answer: refunds\n\nIt is close to billing.", "Billing: no",
        '{"first": "billing", "second": "account"}',
    ],
)  # fmt: skip
def test_no_vote_without_one_clear_label(reply):
    assert TOPIC(reply) is None
    assert TOPIC.why_unread(reply)


@pytest.mark.parametrize(
    "labels",
    [
        ["C", "C++", "C#"], ["consistent", "inconsistent"], ["supported", "not supported"],
        ["AAA", "AA", "A", "A+", "A-"], ["refund", "partial refund"], ["yes", "no", "unknown"],
        ["error", "N/A", "unsure"], [1, 10, -1, 1.5], ["相关", "不相关"], ["a", "A"],
        ["A>B", "A>>B", "A=B"], ["3.1", "3.10"], ["spam", "not_spam"],
    ],
    ids=str,
)  # fmt: skip
@pytest.mark.parametrize(
    "frame", ["{}", "Answer: {}", "Some working.\nLabel: **{}**", "Having read it, I say it is {}."]
)
def test_similar_labels_stay_apart(labels, frame):
    assert [Label(labels)(frame.format(label)) for label in labels] == labels


@pytest.mark.parametrize(
    ("labels", "reply", "label"),
    [
        (bool, "Yes, because 91 = 7 * 13.", True),
        (bool, "No, it is true only for even numbers.", False),
        (bool, "The statement is false.", False),
        (bool, "true", True),
        (bool, "No idea, sorry.", None),
        (bool, "There is no doubt about it.", None),
        (bool, "Yes and no.", None),
        (["yes", "I don't know"], "Answer: I don't know.", "I don't know"),
        (Route, "Sales team", Route.SALES),
        (Route, "Answer: tech support", Route.TECH_SUPPORT),
        (Level, "high", Level.HIGH),
        (Literal[1, 2, 3], "It has 2 slips.\nRating: 3", 3),
        (Literal[1, 2, 3], "It has 2 slips.", None),
        (Literal["A", "B"], "A good case can be made for each.", None),
        (["A", "B"], "The correct answer is B. Only the first chose it.\nVerdict: [[A]]", "A"),
        (["right", "wrong"], "Answer: 42 is what the pupil wrote.\nGrade: wrong", "wrong"),
    ],
)
def test_label_is_returned_as_listed(labels, reply, label):
    assert Label(labels)(reply) == label


def test_labels_and_their_texts():
    assert (Label(bool).labels, Label(bool).texts) == ((True, False), ("yes", "no"))
    assert (Label(Route).texts, Label(Level).texts) == (("sales_team", "tech"), ("LOW", "HIGH"))
    assert '"billing", "delivery", "account"' in TOPIC.instruction
    assert pickle.loads(pickle.dumps(TOPIC)) == eval(repr(TOPIC)) == TOPIC


@pytest.mark.parametrize("labels", ["ab", [], ["a"], ["a", "a"], ["a", " "], ["a", None], int])
def test_bad_labels_are_named(labels):
    with pytest.raises((TypeError, ValueError), match=re.escape(repr(labels))):
        Label(labels)


async def test_false_wins_a_vote():
    result = await Controller(Scripted(["No.", "False", "no, never"]), extract=Label(bool)).run()
    assert (result.answer, result.decided) == (False, True)


@pytest.mark.parametrize(
    ("reply", "expected"),
    [("7/10", 7), ("Score: 10/10", 10), ("3/5", None), ("1. Poor", 1), ("1. Tone\n2. Style", None)],
)
def test_a_mark_on_a_scale(reply, expected):
    assert Label(range(1, 11))(reply) == expected


@pytest.mark.parametrize("label", ["billing", "**billing**"])
@pytest.mark.parametrize(
    "frame",
    [
        "This is unrelated to {}.", "Answer: unrelated to {}", "It is quite distinct from {}.",
        "That rules out {}.", "It has little to do with {}.", "The topic lies outside {}.",
        "It would be wrong to call this {}.", "It is too vague to be {}.", "{} is irrelevant here.",
        "People often mistake this for {}.", "It was wrongly sent to {}.",
        "Esto es ajeno a {}.", "这与{}无关。", "That rules out <b>{}</b>.",
        "<b>{}</b> is irrelevant.",
    ],
)  # fmt: skip
def test_a_label_that_is_only_mentioned_casts_no_vote(frame, label):
    assert TOPIC(frame.format(label)) is None


@pytest.mark.parametrize(
    "reply",
    [
        "This ticket is related to billing.", "It should go to the billing team.",
        "I would categorize this customer's message as a billing issue.",
        "It appears to be an urgent billing problem.", "Billing is the best fit here.",
        "It's not about delivery. It's about billing.", "Es un problema de billing.",
        "It concerns billing rather than delivery.", "这属于billing问题。",
        "<label>billing</label>", "<why>Charged twice.</why>\n<category> billing </category>",
        "<why>charged twice</why><topic>billing</topic><urgency>high</urgency>",
    ],
)  # fmt: skip
def test_a_label_that_a_sentence_asserts(reply):
    assert TOPIC(reply) == "billing"
