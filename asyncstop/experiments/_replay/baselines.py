"""Other libraries' policies, simulated on our controller, and the one-at-a-time reference."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from asyncstop.rules import ESC, Ballot, Majority, Stop, Tally
from asyncstop.rules.prospects import ANYONE, Prospect


def count(ballots: Sequence[Ballot]) -> Mapping[Hashable, float]:
    """A majority vote that the controller does not know to be one."""
    return Majority()(ballots)


@dataclass(frozen=True)
class _WholeWindows(Stop):
    """ESC as its paper runs it: each window is finished before the next is launched."""

    rule: ESC

    def __call__(self, tally: Tally, /) -> bool:
        return self.rule(tally)

    def winner(self, tally: Tally) -> Hashable:
        return self.rule.winner(tally)

    def could_pick(self, prospect: Prospect) -> set[Hashable]:
        return set() if prospect.read % self.rule.window else {ANYONE}


def baselines(budget: int) -> dict[str, dict[str, Any]]:
    """`Controller` arguments by name.

    They vote by `count`, which the controller does not know to be a majority, so that it never
    stops before the rule does.
    """
    at_once = min(32, budget)
    return {
        f"all {budget} at once": {"stop": None},
        "one at a time": {"vote": count, "concurrency": 1},
        "ESC, window by window": {
            "stop": _WholeWindows(ESC()),
            "vote": count,
            "schedule": "frugal",
        },
        f"{at_once} at once, as they finish": {
            "vote": count,
            "order": "finish",
            "schedule": "eager",
            "concurrency": at_once,
        },
    }


def sequential(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The same rules, reading one trace at a time with nothing cut short."""
    timing = {"schedule", "order", "deadline", "token_budget"}
    kept = {name: value for name, value in arguments.items() if name not in timing}
    if isinstance(kept.get("vote", Majority()), Majority):
        kept["vote"] = count
    return kept | {"concurrency": 1}
