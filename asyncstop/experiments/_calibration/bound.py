"""The lowest threshold whose error rate is provably small.

This is Learn then Test (Angelopoulos et al., arXiv 2110.01052). Each threshold has the null
hypothesis that the error among answers at or above it exceeds alpha. However many answers lie
there, their errors are binomial, which gives an exact p-value.

The correction for trying every threshold is the fallback procedure (Wiens, 2003). It tests
thresholds from high to low. Delta is divided among some *start* thresholds. A test that passes adds
its level to the next test's; one that fails discards it. So no share of delta gets past the first
bad threshold below its start, and the chance of passing any bad one is at most delta, whether or
not the error falls as the score rises.

Starts have to be fixed before the tested answers are seen, so they are the scores of a few *pilot*
answers, which are not tested. That puts most of delta at the top when scores are tied there, and
spreads it out when they are not, on any scale.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy


@dataclass(frozen=True, slots=True)
class Bound:
    """A threshold, and the evidence at it.

    Attributes:
        threshold: Answers that score at least this are given.
        answered: How many of the tested answers do.
        errors: How many of those are wrong.
        level: The part of delta that this threshold was tested at.
        passed: Whether the guarantee holds for it.
    """

    threshold: float
    answered: int
    errors: int
    level: float
    passed: bool


def pilot_size(answers: int) -> int:
    """How many of this many answers go to choosing the starts: a twentieth, from 4 to 20."""
    return min(20, max(4, answers // 20))


def fewest_answers(alpha: float, delta: float) -> int:
    """The number of answers, pilots included, below which a run with no errors cannot pass."""
    needed = tested = math.ceil(math.log(delta) / math.log1p(-alpha))
    while needed - pilot_size(needed) < tested:
        needed += 1
    return needed


def choose_threshold(
    scores: Sequence[float],
    wrong: Sequence[bool],
    *,
    alpha: float,
    delta: float,
    floor: float = 0.0,
) -> Bound | None:
    """The passing threshold with most coverage, or else the one that came nearest to passing.

    Args:
        scores: One for each answer, from independent questions in an order that does not depend on
            their results. An uncertain score may be given as too high for a wrong answer, and too
            low for a right one.
        wrong: Whether each answer was wrong.
        alpha: The most error allowed among answers given.
        delta: The chance that the guarantee is false.
        floor: The lowest threshold to try, which no score is below.

    Returns:
        None if there were too few answers to test any threshold.
    """
    pilots = pilot_size(len(scores))
    if len(scores) <= pilots:
        return None
    starts = Counter(scores[:pilots])
    tested, faulty = np.sort(scores[pilots:]), np.sort(np.compress(wrong[pilots:], scores[pilots:]))

    # Each of these stands for every threshold down to the next, since all give the same test.
    steps = np.unique(scores)[::-1]
    answered = len(tested) - np.searchsorted(tested, steps)
    errors = len(faulty) - np.searchsorted(faulty, steps)
    p_values = np.asarray(scipy.stats.binom.cdf(errors, answered, alpha))

    tests: list[tuple[float, Bound]] = []
    shares = 0
    for index, step in enumerate(steps.tolist()):
        if shares := shares + starts[step]:
            level = delta * shares / pilots
            passed = bool(p_values[index] <= level)
            lowest = _just_above(steps[index + 1], step) if index + 1 < len(steps) else floor
            bound = Bound(lowest, int(answered[index]), int(errors[index]), level, passed)
            tests.append((p_values[index] / level, bound))
            shares *= passed
    passing = [bound for _, bound in tests if bound.passed]
    return passing[-1] if passing else min(tests, key=lambda test: test[0])[1]


def _just_above(below: float, step: float) -> float:
    """A short number above `below` and no higher than `step`."""
    return min(step, (math.floor(round(below * 1000, 6)) + 1) / 1000)
