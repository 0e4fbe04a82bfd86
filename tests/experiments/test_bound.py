import random

import msgspec
import numpy as np
import pytest

from asyncstop import ESC, Abstain, AdaptiveConsistency, Controller, DeepConf
from asyncstop._voting.settings import VoteSettings
from asyncstop.experiments import Record
from asyncstop.experiments._calibration.agreement import agreement_range
from asyncstop.experiments._calibration.bound import choose_threshold, fewest_answers
from asyncstop.records import as_data
from asyncstop.rules import AnytimeValid, Entropy, LeadBy, LeaderShare
from asyncstop.testing import Script, Scripted, run_virtual

LEVELS = np.linspace(0, 1, 200)
ERROR_AT = {
    "just too high everywhere": np.full(200, 0.201),
    "rising towards the bottom": 0.5 - 0.4 * LEVELS,
    "worst at the top": np.where(LEVELS > 0.9, 0.6, 0.157),
    "all at certain scores": (np.arange(200) % 5 == 4) * 1.0 + (np.arange(200) == 198),
}


@pytest.mark.parametrize("shape", ERROR_AT)
def test_guarantee(shape):
    """Where the true risk hovers about alpha, it is exceeded in no more than delta of samples."""
    rng, error, exceeded = np.random.default_rng(0), ERROR_AT[shape], 0
    for _ in range(500):
        drawn = rng.integers(200, size=200)
        wrong = rng.random(200) < error[drawn]
        bound = choose_threshold(LEVELS[drawn], wrong, alpha=0.2, delta=0.1)
        exceeded += bound.passed and error[bound.threshold <= LEVELS].mean() > 0.2
    assert exceeded <= 50


def test_ties_at_the_top_cost_no_correction():
    """With the pilots tied at the top, lower thresholds are tested at the whole of delta."""
    scores = [1.0] * 34 + [0.8] * 8 + [0.5] * 10
    wrong = [False] * 41 + [True] * 11
    bound = choose_threshold(scores, wrong, alpha=0.1, delta=0.1)
    assert (bound.passed, bound.answered, bound.errors, bound.level) == (True, 38, 1, 0.1)
    assert bound.threshold == 0.501


def test_few_at_the_top():
    """Distinct scores, too few of them at the top to pass alone, still give a low threshold."""
    scores = np.random.default_rng(0).uniform(10, 20, 400)
    bound = choose_threshold(scores, scores < 13, alpha=0.1, delta=0.1)
    assert bound.passed
    assert bound.threshold < 13


@pytest.mark.parametrize("alpha", [0.3, 0.1, 0.01])
def test_fewest_answers(alpha):
    """That many faultless answers pass, down to the floor, and one fewer does not."""
    fewest = fewest_answers(alpha, 0.1)
    enough, short = (
        choose_threshold([1.0] * count, [False] * count, alpha=alpha, delta=0.1, floor=0.3)
        for count in (fewest, fewest - 1)
    )
    assert (enough.passed, enough.threshold, short.passed) == (True, 0.3, False)


@pytest.mark.parametrize(
    "rules",
    [
        {"stop": AdaptiveConsistency()},
        {"stop": AdaptiveConsistency(0.8), "prune": DeepConf(warmup=4, keep=0.6)},
        {"stop": ESC(3)},
        {"stop": LeadBy(2)},
        {"stop": LeaderShare(0.7)},
        {"stop": AnytimeValid(0.5)},
        {"stop": Entropy() | LeadBy(4)},
        {"stop": LeadBy(3), "key": lambda answer: answer in "ab"},
    ],
    ids=range(8),
)
def test_agreement_range(rules):
    """A vote that settled early has a range that holds the agreement of one that waited."""
    dice, rules = random.Random(0), {"extract": str, "max_traces": 12, **rules}

    async def compare():
        answers = dice.choices(["a", "b", "c", "d", ""], [dice.uniform(2, 12), 2, 1, 1, 1], k=12)
        source = Scripted([Script(a, 1, dice.random(), dice.uniform(5, 9)) for a in answers])
        plain = await Controller(source, schedule="eager", **rules).run()
        waited = await Controller(source, abstain=Abstain(undecided=False), **rules).run()
        blanks = {"id": "", "condition": "", "question": "", "outcome": "correct"}
        record = msgspec.convert(as_data(plain) | blanks, Record)
        low, high = agreement_range(record, VoteSettings(**rules))
        assert low <= waited.agreement <= high, answers
        return plain.agreement != waited.agreement

    async def differing():
        return sum([await compare() for _ in range(40)])

    assert run_virtual(differing()) > 0
