"""A vote is decided only on real agreement: not among a few survivors, and not among copies."""

import json
import math
from dataclasses import dataclass

import anyio
import pytest

from asyncstop import (
    Abstain,
    AdaptiveConsistency,
    AllTracesFailed,
    Best,
    Cascade,
    Chunk,
    Controller,
    DeepConf,
    Ensemble,
    Mean,
    SetupError,
    Unreachable,
    presets,
    rejudge,
)
from asyncstop.answers import JSON
from asyncstop.rules import CGES, Posterior, Weighted
from asyncstop.sources import DescribedSource, SourceInfo
from asyncstop.testing import Script, Scripted, run_virtual

PROSE = "First we take the number of boxes, and then we multiply it by what each one holds. " * 4


def run(scripts, **arguments):
    source = Scripted(scripts) if isinstance(scripts, list) else scripts
    return run_virtual(Controller(source, **arguments).run())


@pytest.mark.parametrize(
    ("loss", "cause"),
    [
        (Script("I don't know."), "27 unreadable"),
        (Script("Answer: 2", finish_reason="length"), "27 truncated"),
        (Script(error=TimeoutError("too slow")), "27 failed (TimeoutError: too slow)"),
    ],
)
def test_lost_traces_count_against_the_winner(loss, cause):
    """The run stops where it did, with the same leader, but is no decision."""
    scripts = ["Answer: 1", *[loss] * 27, *["Answer: 1"] * 12]
    arguments = {"stop": AdaptiveConsistency(), "concurrency": 1}
    result = run(scripts, **arguments)
    assert (result.answer, result.decided, result.reason) == ("1", False, "lost")
    assert (result.agreement, result.lost, len(result.traces)) == (4 / 31, 27, 31)
    assert cause in result.detail
    assert run(scripts, abstain=True).abstained
    stages = Controller(Scripted(scripts)), Controller(Scripted(["Answer: 3"]))
    assert run_virtual(Cascade(*stages).run()).answer == "3"


def test_dropped_traces_are_not_lost():
    """We chose to leave them out."""
    scripts = [Script("Answer: 2", confidence=1)] * 5 + ["Answer: 1"] * 35
    result = run(scripts, prune=DeepConf(threshold=5))
    assert (result.decided, result.agreement, result.lost) == (True, 1, 0)


def test_detail_gives_the_validation_error_and_names_reasoning():
    """These are the two losses that a user cannot guess."""

    @dataclass
    class Person:
        age: int

    async def source(request):
        replies = [Chunk('{"age": "old"}'), Chunk(reasoning='{"age": 3}')]
        yield replies[request.index] if request.index < 2 else '{"age": 3}'

    detail = run(source, extract=JSON(Person)).detail
    assert "age" in detail
    assert "as reasoning" in detail


@pytest.mark.parametrize("stop", [{}, {"stop": None}, {"stop": AdaptiveConsistency()}])
@pytest.mark.parametrize("text", [PROSE + "Answer: 5", PROSE, "我们先算出箱子的数量，再相乘。" * 9])  # noqa: RUF001
def test_copies_are_not_agreement(stop, text):
    """The run stops at once, and names the likely cause."""
    result = run([text], abstain=True, concurrency=1, **stop)
    assert (result.decided, result.abstained, result.reason) == (False, True, "copies")
    assert "temperature" in result.detail
    assert len(result.traces) <= 4


def test_copied_reasoning_is_found_behind_a_short_reply():
    """And the same reply after different reasoning is real agreement."""

    def thinking(vary):
        async def source(request):
            yield Chunk("Answer: 5", reasoning=PROSE + str(request.index) * vary)

        return run(source)

    assert (thinking(False).reason, thinking(True).reason) == ("copies", "decided")


@pytest.mark.parametrize(
    "text",
    [
        "billing",
        "Six sevens make forty-two, as everybody knows. Answer: 42",
        json.dumps({"summary": PROSE}),
        json.dumps([{"arguments": {"body": PROSE}, "name": "send"}]),
        f"Here it is:\n```python\n'''{PROSE}'''\n```",
        "def add_up(rows):\n" + "    total = total + price if price is not None else total\n" * 9,
        "SELECT name, city FROM people WHERE " + " AND ".join(["age is not null"] * 20),
    ],
)
def test_labels_json_calls_and_code_may_be_identical(text):
    """There is only one right way to write many of them."""
    assert run([text], extract=str).decided


def test_no_two_agreeing_ends_within_twenty_traces():
    """Undecided, with its own reason."""
    result = run([Script(f"Answer: {n}", seconds=1 + n % 3) for n in range(40)])
    assert (result.decided, result.reason) == (False, "futile")
    assert len(result.traces) <= 20


def test_a_near_tie_ends_undecided():
    """A larger budget asks for more care."""
    scripts = ["Answer: 1", "Answer: 2", "Answer: 1", "Answer: 2", "Answer: 1"]
    result = run(scripts, concurrency=1)
    assert (result.answer, result.decided, result.reason) == ("1", False, "futile")
    assert run(scripts, abstain=True).abstained
    assert len(run(scripts, concurrency=1, max_traces=400).traces) > 2 * len(result.traces)


@pytest.mark.parametrize(
    "spare",
    [Script(error=SetupError("bad request", status=400)), "oops", Script("1", confidence=0)],
)
def test_an_error_on_a_spare_trace_changes_nothing(spare):
    """A 400, the extractor's exception, or unusable logprobs. On a needed trace, each is raised."""
    slow, arguments = Script("1", seconds=5), {"extract": int, "prune": DeepConf()}
    result = run([slow] * 3 + [spare] * 37, **arguments)
    assert (result.answer, result.decided, result.traces[3].status) == (1, True, "failed")
    with pytest.raises(type(result.traces[3].error)):
        run([Script(seconds=math.inf), slow, spare], **arguments)


@pytest.mark.parametrize("vote", [lambda ballots: {}, Weighted(lambda ballot: 0)])
def test_a_vote_that_weighs_nothing_has_no_answer(vote):
    """Not the first one."""
    result = run(["Answer: 1"], vote=vote)
    assert (result.answer, result.decided, result.reason) == (None, False, "no_votes")
    assert "no weight" in result.detail


@pytest.mark.parametrize("vote", [lambda ballots: None, lambda ballots: {0: 1.0}])
def test_a_vote_that_does_not_weigh_keys_is_refused(vote):
    """It forgot to return, or weighed indices."""
    with pytest.raises((TypeError, ValueError), match=r"ballot\.key"):
        run(["Answer: 1"], vote=vote)


def test_a_score_is_computed_once_for_each_ballot_and_may_be_async():
    """Even when the stop rule and the vote share it."""
    scored = []

    async def score(ballot):
        scored.append(ballot.index)
        await anyio.sleep(1)
        return 0.5

    result = run(["Answer: 1", "Answer: 2"], stop=CGES(score=score), vote=Posterior(score))
    assert sorted(scored) == [trace.index for trace in result.traces]


def test_a_slow_equal_is_asked_about_all_groups_at_once():
    """Forty different answers, and a judge that takes a second."""

    async def equal(first, other):
        await anyio.sleep(1)
        return False

    async def main():
        source = Scripted([f"Answer: {n}" for n in range(40)])
        return (await Controller(source, equal=equal).run()).reason, anyio.current_time()

    assert run_virtual(main()) == ("futile", 19)


def test_the_likeliest_group_is_tried_first():
    """Once it leads, an answer that matches it costs one call."""
    calls = []

    async def equal(first, other):
        calls.append((first, other))
        return first[0] == other[0]

    run(["a0", "b1", "b2", "b3"], extract=str, equal=equal, stop=None, max_traces=4)
    assert [first for first, other in calls if other == "b3"] == ["b1"]


def named(model, script):
    return DescribedSource(Scripted([script]), SourceInfo(model=model))


OUTAGES = [Unreachable("nobody there"), SetupError("no quota", status=429), OSError("reset")]


@pytest.mark.parametrize("error", OUTAGES)
def test_other_models_carry_on_when_one_is_down(error):
    """And the result says so. With none left, the run fails."""
    down, up = named("down", Script(error=error)), named("up", "Answer: 3")
    for both in (Cascade(Controller(down), Controller(up)), Controller(Ensemble(down, up))):
        result = run_virtual(both.run())
        assert (result.answer, result.decided) == ("3", True)
        assert str(error) in result.detail
    with pytest.raises((SetupError, AllTracesFailed), match=str(error)):
        run(Ensemble(down, down))


@pytest.mark.parametrize("status", [401, 404])
def test_a_wrong_key_or_model_still_shows_at_once(status):
    """No other model hides it."""
    wrong, up = named("wrong", Script(error=SetupError("no", status=status))), named("up", "1")
    for both in (Cascade(Controller(wrong), Controller(up)), Controller(Ensemble(up, wrong))):
        with pytest.raises(SetupError):
            run_virtual(both.run())


def test_models_can_be_weighted():
    """A ballot says which model cast it, also when a run is judged again."""
    both = Ensemble(named("small", "Answer: 1"), named("large", "Answer: 2"))
    vote = Weighted(lambda ballot: {"small": 1, "large": 3}[ballot.model])
    assert run(both, vote=vote, stop=None).answer == "2"
    assert rejudge(run(both, stop=None), vote=vote).answer == "2"


@pytest.mark.parametrize("slow", range(8))
def test_a_straggler_does_not_turn_a_close_vote_into_a_decision(slow):
    answers = "121212121"
    scripts = [Script(f"Answer: {a}", seconds=1 + 99 * (n == slow)) for n, a in enumerate(answers)]
    assert not run(scripts, schedule="eager", max_traces=9).decided


def test_scattered_errors_leave_a_clear_lead_decided():
    assert run([f"Answer: {answer}" for answer in "2341111" + "1" * 33], abstain=True).answer == "1"


def test_the_heaviest_answer_is_not_decided_by_anothers_votes():
    vote = Weighted(lambda ballot: 9 if ballot.index == 0 else 1)
    result = run(["Answer: 2", *["Answer: 1"] * 39], vote=vote)
    assert (result.answer, result.decided, result.reason) == ("2", False, "futile")


def test_every_model_of_an_ensemble_has_a_say():
    members = [*(Scripted(["Answer: 1"]) for _ in range(4)), Scripted(["Answer: 2"])]
    result = run(Ensemble(*members), schedule="frugal")
    assert [(line.answer, line.votes) for line in result.tally] == [("1", 4), ("2", 1)]


def test_the_default_rule_waits_for_the_votes_that_abstention_asks_for():
    result = run(["Answer: 1"], abstain=Abstain(min_votes=6), schedule="frugal")
    assert (result.answer, len(result.traces)) == ("1", 6)


@pytest.mark.parametrize("vote", [Best(float, good_enough=1), Mean(0.5)])
def test_equal_replies_do_not_vouch_for_a_score(vote):
    """A rule that counts heads may end the run, but cannot decide it."""
    assert run(["Answer: 0"], vote=vote, abstain=True, **presets.small_budget()).abstained


def test_a_good_enough_answer_wins_under_any_stop_rule():
    scripts = ["Answer: 0", "Answer: 1", *["Answer: 0"] * 38]
    result = run(scripts, vote=Best(float, good_enough=1), stop=AdaptiveConsistency(), abstain=True)
    assert (result.answer, result.decided) == ("1", True)


@pytest.mark.parametrize(
    "text",
    [
        f"<reasoning>{PROSE}</reasoning><answer>1</answer>",
        f"<analysis>{PROSE}</analysis>\nAnswer: 1",
        f"Steps:\n  - {PROSE}\nAnswer: 1",
        f"[1] {PROSE}\nAnswer: 1",
    ],
)
def test_copies_in_any_dress(text):
    assert run([text]).reason == "copies"


def test_each_model_of_an_ensemble_may_be_repeating_itself():
    members = [Scripted([f"{opening} {PROSE}\nAnswer: 1"]) for opening in ("So.", "Well.")]
    assert run(Ensemble(*members)).reason == "copies"
