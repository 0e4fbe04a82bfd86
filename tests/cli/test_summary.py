"""The lines that end ``asyncstop ask``."""

from dataclasses import replace

import pytest
from click.testing import CliRunner

from asyncstop import Controller, Reason, Result, Status, Trace
from asyncstop.cli import main
from asyncstop.cli._view import summary
from asyncstop.testing import Scripted

WHOLE = Trace(0, Status.FINISHED, answer="5", tokens=100)


def lines(*traces, budget=40):
    return summary(Result(answer="5", reason=Reason.DECIDED, traces=traces), budget)


def test_spending_is_set_against_the_whole_budget():
    """Cancelled traces and judgements are spent, but say nothing of a whole trace's length."""
    cancelled = replace(WHOLE, status=Status.CANCELLED, tokens=90)
    judgement = replace(WHOLE, role="judge", tokens=10)
    assert lines(WHOLE, WHOLE, WHOLE, cancelled, judgement) == [
        "Stopped: decided",
        "Spent: 4 of 40 traces, 1 judgement and 400 output tokens, "
        "about 10% of what all 40 would take",
        "Answer: 5",
    ]
    assert lines(cancelled)[1] == "Spent: 1 of 40 traces and 90 output tokens"
    assert lines(WHOLE, WHOLE, budget=2)[1] == "Spent: 2 of 2 traces and 200 output tokens"
    assert lines(WHOLE, budget=None)[1] == "Spent: 1 trace and 100 output tokens"


def test_a_small_cost_has_no_exponent():
    """It is shown only when the prices are known."""
    assert lines(replace(WHOLE, cost=0.000012345))[2].startswith("Cost: 0.0000123 ")


@pytest.mark.parametrize(
    ("replies", "stopped", "note"),
    [
        (["Answer: 1", "Answer: 2"] * 20, "no clear winner", "more votes would not help"),
        (["Answer: 1", "", ""] * 14, "gave no answer", "lost"),
    ],
)
async def test_an_undecided_vote_says_why(replies, stopped, note):
    """In words, with the result's own detail."""
    _, reason, detail, *_ = summary(await Controller(Scripted(replies)).run(), 40)
    assert reason.startswith("Stopped: undecided")
    assert (stopped in reason, note in detail) == (True, True)


@pytest.mark.parametrize(
    ("flags", "spent"),
    [
        ("", " of 40 traces"),
        ("--max-traces 9", " of 9 traces"),
        ("--preset small-budget", " of 5 traces"),
        ("--strategy cot", "Spent: 1 trace and"),
    ],
)
def test_the_budget_is_the_one_in_force(flags, spent):
    """From a flag, a preset or the default."""
    done = CliRunner().invoke(main, ["ask", "Why?", "--mock", "--seed", "1", *flags.split()])
    assert spent in done.stdout.splitlines()[-2]
