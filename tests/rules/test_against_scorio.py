"""Our rules give the results of scorio, an independent implementation."""

import math

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from scorio import aggregate as scorio

from asyncstop import rules
from asyncstop.rules import Ballot, Tally
from asyncstop.rules.confidence import SlidingMean

answers = st.lists(st.sampled_from(["A", "A", "A", "B", 0, 1.5, None, "", math.nan]), max_size=30)
thresholds = st.floats(0.01, 0.999)
# Eighths add up exactly, so that ties with the threshold are real ties in both libraries.
eighths = st.integers(0, 160).map(lambda n: n / 8)
rows = st.lists(
    st.sampled_from([1, 2, 4]).flatmap(
        lambda k: st.lists(eighths.map(lambda v: -v), min_size=k, max_size=k)
    ),
    min_size=1,
    max_size=40,
)
scored = st.lists(
    st.tuples(st.sampled_from("ABCD"), st.floats(0.01, 0.99)), min_size=1, max_size=25
)


def tally_of(pairs, vote=rules.Majority()):  # noqa: B008
    return Tally([Ballot(i, key, answer=score) for i, (key, score) in enumerate(pairs)], vote)


def score(ballot):
    return ballot.answer


@given(answers, thresholds)
def test_adaptive_consistency_stop(answers, threshold):
    """The same probability and decision."""
    stop, probability = scorio.adaptive_consistency_stop(
        answers, threshold=threshold, return_prob=True
    )
    ours = rules.adaptive_consistency_stop(answers, threshold=threshold, return_prob=True)
    assert ours[1] == pytest.approx(probability, abs=1e-12)
    assume(abs(probability - threshold) > 1e-12)
    assert rules.adaptive_consistency_stop(answers, threshold=threshold) is ours[0] is stop


@given(answers.map(lambda answers: answers[:3]))
def test_esc_stop(window):
    """Invalid answers are never unanimous."""
    assert rules.esc_stop(window) is scorio.esc_stop(window)


@given(st.lists(st.floats(-50, 50), min_size=1, max_size=20), st.floats(0.001, 1))
def test_deepconf_stop_threshold(scores, keep):
    """To the last bit."""
    expected = scorio.deepconf_stop_threshold(scores, keep=keep)
    assert rules.deepconf_stop_threshold(scores, keep=keep) == expected


@given(rows, eighths, st.integers(1, 50))
def test_deepconf_online_stop(rows, threshold, window):
    """With ragged rows, and windows longer than the trace."""
    expected = scorio.deepconf_online_stop(rows, threshold, window=window)
    assert rules.deepconf_online_stop(rows, threshold, window=window) == expected


@given(rows, st.integers(1, 50))
def test_trace_scores(rows, window):
    """All four of DeepConf's."""
    confidences = list(scorio.token_confidence(rows))
    sliding = SlidingMean(window)
    sliding.extend(confidences)
    ours = sliding.scores(confidences, None)
    modes = {"mean": "mean", "tail": "tail", "lowest": "lowest_group", "bottom": "bottom_group"}
    for name, mode in modes.items():
        expected = scorio.deepconf_confidence(rows, mode=mode, window=window, tail_tokens=window)
        assert getattr(ours, name) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (rules.Majority(), lambda keys, scores: scorio.majority_vote(keys)),
        (rules.Weighted(score), scorio.weighted_majority_vote),
        (rules.Weighted(score, keep=0.1), lambda *both: scorio.filtered_vote(*both, keep=0.1)),
        (rules.Weighted(score, keep=0.6), lambda *both: scorio.filtered_vote(*both, keep=0.6)),
        (
            rules.CISC(score, 0.2),
            lambda *both: scorio.softmax_weighted_vote(*both, temperature=0.2),
        ),
        (rules.Posterior(score), scorio.cges_vote),
    ],
)
@given(pairs=scored)
def test_votes(ours, theirs, pairs):
    """The same winner, or one whose weight ties with it to within rounding."""
    tally = tally_of(pairs, ours)
    winner = theirs(*map(list, zip(*pairs, strict=True)))
    exact = isinstance(ours, rules.Majority)
    assert tally.leader == winner or (
        not exact and tally.weights[winner] == pytest.approx(tally.weights[tally.leader])
    )


@given(scored)
def test_dirichlet_and_cges_stops(pairs):
    """Each switches at scorio's probability."""
    keys, scores = map(list, zip(*pairs, strict=True))
    for rule, (_, probability) in [
        (rules.Dirichlet, scorio.adaptive_consistency_dirichlet_stop(keys, return_prob=True)),
        (lambda t: rules.CGES(t, score), scorio.cges_stop(keys, scores, return_prob=True)),
    ]:
        if 1e-5 < probability < 1 - 1e-5:
            assert rule(probability - 1e-6)(tally_of(pairs))
            assert not rule(probability + 1e-6)(tally_of(pairs))


@pytest.mark.parametrize(
    ("name", "arguments", "options"),
    [
        ("adaptive_consistency_stop", [["A"]], {"threshold": 1}),
        ("adaptive_consistency_stop", [["A"]], {"threshold": 0}),
        ("deepconf_stop_threshold", [[]], {}),
        ("deepconf_stop_threshold", [[1, math.nan]], {}),
        ("deepconf_stop_threshold", [[1]], {"keep": 0}),
        ("deepconf_online_stop", [[], 1], {}),
        ("deepconf_online_stop", [[[-1], []], 1], {}),
        ("deepconf_online_stop", [[[-math.inf]], 1], {}),
        ("deepconf_online_stop", [[[-1]], 1], {"window": 0}),
    ],
)
def test_both_refuse_the_same_arguments(name, arguments, options):
    """With ValueError."""
    for library in (rules, scorio):
        with pytest.raises(ValueError, match=r"\w"):
            getattr(library, name)(*arguments, **options)
