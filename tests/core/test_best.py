"""`Best`: the answer with the highest score."""

import math

import anyio
import pytest

from asyncstop import Best, Controller
from asyncstop.testing import Script, Scripted, run_virtual


def best(replies, score, *, good_enough=None, **arguments):
    """The result, and the virtual seconds that it took."""

    async def main():
        source = Scripted([r if isinstance(r, Script) else Script(r, seconds=1) for r in replies])
        vote = Best(score, good_enough=good_enough)
        options = {"max_traces": len(replies), **arguments}
        result = await Controller(source, extract=str, vote=vote, **options).run()
        return result, anyio.current_time()

    return run_virtual(main())


def test_the_highest_score_wins_whatever_its_sign_or_votes():
    """A tie goes to the earliest, and each different answer is scored once."""
    scored = []

    def score(answer):
        scored.append(answer)
        return -len(answer)

    result, _ = best(["ccc", "ccc", "a", "ccc", "b", "ccc"], score)
    assert (result.answer, result.decided, result.agreement) == ("a", False, pytest.approx(1 / 3))
    assert [(line.answer, line.weight) for line in result.tally] == [
        ("a", -1),
        ("b", -1),
        ("ccc", -3),
    ]
    assert sorted(scored) == ["a", "b", "ccc"]


def test_scores_run_at_once_and_are_cancelled_at_the_decision():
    """The second passes first, but the first is waited for, and the third is not."""
    seconds, cancelled = {"slow": 10, "quick": 2, "endless": math.inf}, []

    async def score(answer):
        try:
            await anyio.sleep(seconds[answer])
        except anyio.get_cancelled_exc_class():
            cancelled.append((answer, anyio.current_time()))
            raise
        return 1

    result, took = best(list(seconds), score, good_enough=1)
    assert (result.answer, result.decided, took, cancelled) == ("slow", True, 11, [("endless", 3)])


@pytest.mark.parametrize("failure", [0, None])
def test_failing_candidates_do_not_end_the_search(failure):
    """Nor does their number count against one that passes."""
    replies = [f"try {n}" for n in range(40)]
    result, took = best(replies, lambda a: a == "try 15" or failure, good_enough=1, abstain=True)
    assert (result.answer, result.decided) == ("try 15", True)
    assert took <= 4
    assert len(result.traces) < 30


def test_nothing_good_enough_is_undecided():
    """The best of them is the answer, unless the run abstains."""
    assert best(["a", "bb"], len, good_enough=5)[0].answer == "bb"
    assert best(["a", "bb"], len, good_enough=5, abstain=True)[0].abstained


def test_a_scorer_that_raises_is_the_users_error():
    """Unless an earlier trace was good enough, so that it would never have been asked."""
    with pytest.raises(ValueError, match="invalid literal"):
        best(["0", "oops", "1"], int, good_enough=1)
    assert best([Script("1", seconds=9), "oops"], int, good_enough=1)[0].answer == "1"
    with pytest.raises(TypeError, match="number"):
        best(["a"], str)
