"""The probabilities and quantiles behind the stop rules and the estimates.

The odds between answers come from a uniform prior on their shares. SciPy has these functions, but
importing it would hold up the event loop for most of a second.
"""

import math
from collections.abc import Iterator
from functools import lru_cache
from itertools import accumulate
from statistics import NormalDist

_EXACT_UP_TO = 128


@lru_cache(maxsize=1 << 16)
def beta_probability(lead: int, rival: int) -> float:
    """The chance that the leader is more likely than its rival; 0 with no votes.

    This is 1 - I(1/2; lead + 1, rival + 1), which for whole numbers is a binomial tail.
    """
    tosses = lead + rival + 1
    if not lead or lead == rival:
        return 0.5 if lead else 0.0
    if tosses <= _EXACT_UP_TO:  # Where the chance can equal a threshold, as 0.75 does at 1-0.
        return 1 - sum(math.comb(tosses, heads) for heads in range(rival + 1)) / (1 << tosses)
    if lead < rival:
        return 1 - beta_probability(rival, lead)
    log_ways = math.lgamma(tosses + 1) - math.lgamma(rival + 1) - math.lgamma(lead + 2)
    term = tail = math.exp(log_ways - tosses * math.log(2))
    for heads in range(rival, 0, -1):
        term *= heads / (tosses - heads + 1)
        if term <= tail * 1e-12:
            break
        tail += term
    return 1 - tail


@lru_cache(maxsize=1 << 14)
def least_lead(rival: int, threshold: float) -> int:
    """The fewest votes with which a leader reaches `threshold` against `rival`."""
    z = NormalDist().inv_cdf(threshold)
    lead = max(1, round(rival + z * math.sqrt(2 * rival + 1) + z * z / 2))  # Within a vote or two.
    while beta_probability(lead, rival) < threshold:
        lead += 1
    while beta_probability(lead - 1, rival) >= threshold:
        lead -= 1
    return lead


def has_evidence(lead: int, rival: int, odds: float) -> bool:
    """Whether a leader's share uniform above 1/2 fits the votes `odds` times better than 1/2."""
    log_beta = math.lgamma(lead + 1) + math.lgamma(rival + 1) - math.lgamma(lead + rival + 2)
    shortfall = math.log(odds) - (lead + rival + 1) * math.log(2) - log_beta
    return shortfall <= 0 and beta_probability(lead, rival) >= max(math.exp(shortfall), 1e-300)


@lru_cache(maxsize=4096)
def chance_largest(lead: int, rivals: tuple[tuple[int, int], ...]) -> float:
    """The chance that the leader is likelier than all `rivals`: (votes, how many have them)."""
    # The shares are proportional to independent gammas, so this is one smooth integral over the
    # leader's gamma, of the chance that every other is below it.
    reach = 8 * math.sqrt(lead + 1) + 8
    low, steps = max(0.0, lead + 1 - reach), 200
    step = (lead + 1 + reach - low) / steps
    points = [low + step * (i + 0.5) for i in range(steps)]
    chances = [step * _gamma_density(lead, x) for x in points]
    for votes, times in rivals:
        if votes + 8 * math.sqrt(votes + 1) + 8 > low:  # Or else it is surely below.
            above = _gamma_tails(votes, points, step)
            chances = [c * (1 - tail) ** times for c, tail in zip(chances, above, strict=True)]
    return sum(chances)


def _gamma_density(votes: int, x: float) -> float:
    return math.exp(votes * math.log(x) - x - math.lgamma(votes + 1))


def _gamma_tails(votes: int, points: list[float], step: float) -> Iterator[float]:
    """The chance that the gamma is above each point, by Simpson's rule down from the last."""
    at = [_gamma_density(votes, x) for x in points]
    pieces = [
        step / 6 * (at[i] + 4 * _gamma_density(votes, points[i] + step / 2) + at[i + 1])
        for i in range(len(points) - 1)
    ]
    return reversed([0.0, *accumulate(reversed(pieces))])


@lru_cache(maxsize=1 << 13)
def student_quantile(confidence: float, freedom: int) -> float:
    """Student's two-sided quantile, by the Cornish-Fisher series: within 1% from 3 degrees on."""
    z = NormalDist().inv_cdf((1 + confidence) / 2)
    terms = [z, (z**3 + z) / 4, (5 * z**5 + 16 * z**3 + 3 * z) / 96]
    terms.append((3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384)
    return sum(term / freedom**power for power, term in enumerate(terms))


@lru_cache(maxsize=1 << 13)
def median_rank(confidence: float, votes: int) -> int:
    """How far in from each end the median's interval begins, counting from 1; 0 if it cannot."""
    level = (1 + confidence) / 2
    rank = max(0, int((votes - NormalDist().inv_cdf(level) * math.sqrt(votes)) / 2) - 1)
    while 2 * rank < votes and beta_probability(votes - rank - 1, rank) >= level:
        rank += 1
    return rank
