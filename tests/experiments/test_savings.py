"""What the default saves on the committed pool. Nothing here is timed, so the figures are exact.

The limits are a little over today's figures: lower them when the rule or the schedule improves.
"""

from pathlib import Path

import pytest

from asyncstop import ESC, AdaptiveConsistency
from asyncstop.experiments import replay

POOL = Path(__file__).parents[2] / "examples/pool.jsonl.gz"
POLICIES = {
    "default": {},
    "adaptive": {"stop": AdaptiveConsistency()},
    "esc": {"stop": ESC()},
}


@pytest.fixture(scope="module")
def rows():
    return {row.policy: row for row in replay(POOL, POLICIES, repeats=2, baselines=False)}


@pytest.mark.parametrize(
    ("policy", "tokens", "latency"),
    [
        ("default", 0.23, 0.68),
        ("adaptive", 0.42, 0.78),
        ("esc", 0.53, 0.77),
    ],
)
def test_tokens_and_latency(rows, policy, tokens, latency):
    row = rows[policy]
    assert row.tokens.value <= tokens
    assert row.latency.value <= latency
    assert row.differ == 0


def test_the_frugal_schedule():
    """It loses less than a fixed vote that costs as much. A loss takes more runs to measure."""
    policies = {"frugal": {"schedule": "frugal"}, "fixed": {"stop": None, "max_traces": 6}}
    ours, fixed = replay(POOL, policies, repeats=12, baselines=False)
    assert ours.tokens.value <= min(0.155, fixed.tokens.value)
    assert (ours.latency.value <= 1.35, ours.differ) == (True, 0)
    assert ours.lost.value <= 0.3 < fixed.lost.value
