"""`Mean` and `Median`: when they stop, and how often they are right."""

import random
import statistics

import pytest
from scipy import stats

from asyncstop import Controller, Mean, Median
from asyncstop.rules._statistics import median_rank, student_quantile
from asyncstop.testing import Script, Scripted, run_virtual


def judge(scores, vote, seconds=lambda: 1, **arguments):
    scripts = [Script(f"Answer: {score}", seconds=seconds()) for score in scores]
    return run_virtual(Controller(Scripted(scripts), vote=vote, **arguments).run())


@pytest.mark.parametrize(("vote", "samples"), [(Mean(within=0.5), 19), (Median(within=0.5), 6)])
def test_equal_scores_take_several_samples_and_no_more_are_launched(vote, samples):
    """Two equal scores are not yet certainty."""
    result = judge([8], vote)
    assert (result.answer, result.decided, len(result.traces)) == (8, True, samples)
    assert 7.5 <= result.interval[0] <= 8 <= result.interval[1] <= 8.5


def test_the_answer_is_the_estimate_and_the_winner_the_closest_reply():
    """No judge need have given it."""
    scores = [1, 6, 7, 8, 9, 8]
    mean, median = (judge(scores, vote(within=0.1), max_traces=6) for vote in (Mean, Median))
    assert (mean.answer, mean.winner.index, mean.decided) == (6.5, 1, False)
    assert (median.answer, median.interval, median.reason) == (7.5, (1, 9), "exhausted")
    assert judge(scores, Mean(within=0.1), max_traces=12, abstain=True).abstained


def test_a_finer_tolerance_waits_for_a_rare_neighbouring_rating():
    """Six eights say little about whether the mean is 8 or 7.85."""
    assert len(judge([8], Mean(within=0.1)).traces) >= 20


@pytest.mark.parametrize(("vote", "truth"), [(Mean, statistics.mean), (Median, statistics.median)])
@pytest.mark.parametrize("ratings", [[7, 8, 8, 8, 9], [6, 7, 7, 8, 8, 8, 9], [6, 8, 8]])
def test_the_estimate_is_within_the_distance(vote, truth, ratings):
    """In nine runs of ten, and little is launched that is not read."""
    dice = random.Random(0)
    runs = [judge(dice.choices(ratings, k=40), vote(within=0.5), dice.random) for _ in range(60)]
    assert sum(abs(run.answer - truth(ratings)) <= 0.5 for run in runs) >= 0.9 * len(runs)
    launched = [trace for run in runs for trace in run.traces]
    assert len(launched) <= 1.15 * sum(trace.voted for trace in launched)


@pytest.mark.parametrize("vote", [Mean(within=0.6), Median(within=1)])
def test_timing_never_changes_the_estimate(vote):
    """It is that of reading the scores one at a time."""
    dice = random.Random(1)
    for _ in range(10):
        scores = dice.choices([5, 6, 7, 8, 9, "no idea"], k=40)
        alone = judge(scores, vote, concurrency=1)
        racing = judge(scores, vote, dice.random, schedule="eager")
        assert (racing.answer, racing.interval) == (alone.answer, alone.interval)


def test_the_interval_allows_for_wild_marks_that_were_not_seen():
    """One mark in ten is a 1. A run that has seen none of them is the hard case."""
    dice, held = random.Random(0), []
    for usual in (4, 6, 7, 8):
        for _ in range(25):
            scores = dice.choices([usual - 1, usual, usual + 1, 1], [15, 60, 15, 10], k=40)
            low, high = judge(scores, Mean(within=0.5)).interval
            held.append(low <= 0.9 * usual + 0.1 <= high)
    assert statistics.mean(held) >= 0.85


@pytest.mark.parametrize("number", [0, 1, 0.7, 42, -3, 123456.5])
def test_equal_numbers_of_any_size_are_decided_within_the_budget(number):
    assert judge([number], Mean(within=0.05)).decided


def test_answers_that_are_not_numbers_are_refused():
    """With the way to get numbers."""
    with pytest.raises(TypeError, match=r"Number\(\)"):
        judge([8], Mean(within=1), extract=str)


def test_a_rule_of_ones_own_is_not_overshot():
    """Nothing is known of it, so the schedule looks only a little ahead."""
    scripts = [Script(f"Answer: {n % 3}", seconds=1 + n % 5) for n in range(40)]
    run = Controller(Scripted(scripts), stop=lambda tally: len(tally.ballots) >= 8)
    assert len(run_virtual(run.run()).traces) <= 11


@pytest.mark.parametrize("n", [3, 6, 17, 40, 129, 1000])
def test_the_quantiles_agree_with_scipy(n):
    """Student's for the mean, and the binomial's for the median."""
    assert student_quantile(0.95, n) == pytest.approx(stats.t.ppf(0.975, n), rel=0.01)
    assert median_rank(0.95, n) == sum(stats.binom.cdf(range(n), n, 0.5) <= 0.025)
