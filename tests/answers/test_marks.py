"""Which of several marks gives a reply's answer. The replies are model-written."""

import pytest

from asyncstop import Controller
from asyncstop.answers import JSON, FinalAnswer, Math, Number, same_answer, strip_reasoning
from asyncstop.testing import Scripted

read = FinalAnswer()

JUDGES_WORKING = [
    "I will solve it first. The correct answer is C: the pyramids.\n\nOnly one of them says so.",
    "**Assistant A's Answer:**\n- Final answer: \\(\\boxed{12}\\)\n\n**Assistant B:**\nAnswer: 15",
    'Assistant A ends with "Answer: DDDDD". Assistant B returns {"answer": 4}.',
    "My answer:\n```python\nanswer = xs[[0]]\n```\nAssistant B's answer is slower.",
    "Answer: 7\n\nQuestion: which of them is right?\nBoth wrote <answer>7</answer>.",
]


@pytest.mark.parametrize("working", JUDGES_WORKING)
@pytest.mark.parametrize(
    ("ending", "verdict"),
    [
        ("[[A]]", "A"),
        ("Final verdict: [[C]] for a tie.", "C"),
        ('Therefore, the verdict is "[[B]]".', "B"),
        ("My final verdict is that Assistant B is significantly better: [[B>>A]]", "B>>A"),
        ('"My final verdict is tie: [[A=B]]".', "A=B"),
        ("### Verdict\n**[[A > B]]**\n\nIt alone reaches \\boxed{12}.", "A>B"),
        ("Therefore, Output (b) is better.", "Output (b)"),
        ("Feedback: the first is right. [RESULT] A", "A"),
    ],
)
def test_a_judges_verdict_outranks_the_answers_that_it_compares(working, ending, verdict):
    assert read(f"{working}\n\n{ending}") == verdict


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        ("Answer: 47\n\nMost people halve it and say that the answer is 24.", "47"),
        ("\\boxed{47}. If it doubled weekly instead, the answer is 24.", "47"),
        ("<answer>47</answer> The naive answer is 24.", "47"),
        ("Answer: 47\nHere is how I reached the answer: 48 - 1", "47"),
        ("Short answer: no.\nLong answer: it depends on the cache.", "no"),
        ("Answer: 24\n\nWait, that halves the days. The answer is 47.", "47"),
        ("Answer: 47\n\nWait, let me check. Yes, the answer is correct.", "47"),
        ("Final Answer: The answer is (E).", "E"),
        ("Answer: We use Ohm's law.\nV = IR = 12.\nThe answer is 12.", "12"),
        ("Step 1 answer: 5\nStep 2 answer: 8\nThe answer is 13.", "13"),
        ("The radius is \\boxed{5}, which we double.\nThe answer is 10.", "10"),
        ("[[B]]\nIn short, Assistant B is better.", "B"),
        ("Winner: Response B\n\nAnswer: 5 is what both should have written.", "Response B"),
        ("The answer is (C). Solution 1 is acidic, and Solution 2 is basic.", "C"),
        ("Result - \\boxed{3}", "3"),
        ("The correct answer is B. The first chose it.\nFinal verdict: A", "A"),
        ("So, the final decision is Response 2.", "Response 2"),
        ("The verdict was upheld, and the final decision is binding.\nThe answer is (B).", "B"),
        ("(A) Verdict: wrong\n(B) Verdict: right\nThe answer is (B).", "B"),
        ("The matrix is [[1, 2]] and x[[1]] is 1.\nAnswer: 3", "3"),
        ("The answer is 47.\n```python\nanswer = 24\n```", "47"),
        ('The answer is 47. The pupil wrote "Answer: 24".', "47"),
        ("The answer is 47.\nThe pupil had this:\n> Answer: 24", "47"),
        ("As asked:\n```\nAnswer: 47\n```", "47"),
        ("Adding them up:\n\n> **Answer: 47**", "47"),
        (r"It is \boxed{47}, not \boxed{24}.", "47"),
        ("error", "error"),
        ("Unknown", "Unknown"),
        ("N/A", "N/A"),
        ("Answer: 02134", "02134"),
        ("Answer: 3.10", "3.10"),
        ("Answer: 18.00", "18"),
        ('```json\n{"label": "spam"}\n```\nAnything else?', '{"label":"spam"}'),
    ],
)
def test_the_replys_own_answer(reply, answer):
    assert read(reply) == answer


@pytest.mark.parametrize(
    "reply",
    [
        "The ball costs 5 cents. The intuitive answer is 10 cents.",
        "The answer is surprising. The ball costs 5 cents.",
        "Run this:\n```python\nanswer = 6 * 7\n```",
        'After two pages of working, the pupil wrote "Answer: 24".',
        "The correct answer is C. Assistant A chose it, and Assistant B did not.",
        "I have given you both options, and the final decision is yours.",
    ],
)
def test_no_guess_at_an_unmarked_answer(reply):
    assert read(reply) is None


@pytest.mark.parametrize("extract", [read, Math()], ids=repr)
@pytest.mark.parametrize(
    "replies",
    [
        [r"$\boxed{5}$", r"$-\boxed{5}$", r"x > \boxed{5}", r"$x \le \boxed{5}$", r"x<-\boxed{5}"],
        [r"\boxed{5}", r"at least \boxed{5}", r"no more than $\boxed{5}$", r"It is not \boxed{5}."],
        [r"\boxed{5}", r"\boxed{5} or more", r"a loss of \$\boxed{5}", r"It fell by \boxed{5}."],
        ["Answer: x = 3", "Answer: y = 3", r"\boxed{x_1 = 3}", r"Answer: \theta = 3"],
        [r"Answer: a = 2\sqrt3", r"Answer: b = 2\sqrt3"],
        ["[[A>B]]", "[[A>>B]]", "[[B>A]]", "[[A=B]]", "[[A]]", "[[B]]"],
    ],
    ids=lambda replies: replies[1],
)
async def test_different_values_never_share_a_tally(extract, replies):
    run = Controller(Scripted(replies), extract=extract, stop=None, max_traces=len(replies))
    assert [each.votes for each in (await run.run()).tally] == [1] * len(replies)


@pytest.mark.parametrize(
    ("reply", "gold"),
    [
        ("Answer: x = 3", "3"),
        ("Answer: x = 3", "3 cm"),
        ("Answer: 025", "25"),
        ("Answer: 3.10", "3.1"),
        (r"10 - 5 = \boxed{5}", "5"),
        ("Both ways give:\n- \\boxed{5}", "5"),
        (r"x -> \boxed{5}", "5"),
    ],
)
async def test_the_same_value_still_matches(reply, gold):
    assert await same_answer(read, read(reply), gold)


def test_number_reads_the_value_alone():
    assert [Number()(f"Answer: {text}") for text in ("x = 3", "3.10", "007")] == [3, 3.1, 7]
    assert Number()(r"So it is $-\boxed{5}$") == -5
    assert Number(scale=10)("It skips 3 steps.\n\n**2**") == 2


@pytest.mark.parametrize(
    "reply",
    [
        "It opens with `<think>` and closes with `</think>`.",
        "Models use a <think> tag for this.",
        'Split on "</think>" first.',
        "```xml\n<think>\nabc\n</think>\n```",
    ],
)
def test_a_think_tag_that_is_only_mentioned_stays(reply):
    assert strip_reasoning(reply) == strip_reasoning(f"<think>Hm.</think>{reply}") == reply


def test_a_think_tag_in_a_json_string_stays():
    assert JSON()('<think>a</think>\n{"text": "end with </think>"}') == {
        "text": "end with </think>"
    }


async def test_no_votes_shows_the_line_that_fixes_it():
    chatty = "That is a hard one, and I would lean towards the second of the two."
    result = await Controller(Scripted([chatty])).run()
    assert read.instruction in result.detail


@pytest.mark.parametrize("sign", [">>", "≫", "»"])
def test_a_strong_preference_outranks_a_quoted_box_however_it_is_written(sign):
    assert FinalAnswer()(rf"B concludes \boxed{{3}}. My verdict is [[A{sign}B]]") == "A>>B"


@pytest.mark.parametrize(
    ("later", "verdict"),
    [
        ("I did not choose [[B>A]].", "A>B"),
        ("It isn't [[B>A]], as B slips twice.", "A>B"),
        ("I prefer that rather than [[B>A]].", "A>B"),
        ("I rejected [[B>A]].", None),
        ("[[B>A]] would overstate it.", None),
        ("If B had shown its working, I would choose [[B>A]].", None),
        ("On reflection, my final verdict is [[B>A]].", "B>A"),
        ("Correction:\n[[B>A]]", "B>A"),
    ],
)
def test_a_later_verdict_counts_only_if_it_is_asserted(later, verdict):
    assert read(f"My verdict is [[A>B]]. {later}") == verdict


def test_a_denied_verdict_or_rating_casts_no_vote():
    assert read(r"Both reach \boxed{3}, so I did not choose [[B>A]].") is None
    assert Number()("Rating: [[7]]. It is sound, but I would not give [[9]]") == 7
