"""Stop rules that read the order of the traces."""

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import final

from asyncstop import _checks
from asyncstop._values import is_answer
from asyncstop.rules._prospect import ANYONE, PENDING, Column, Prospect
from asyncstop.rules._stops import Stop
from asyncstop.rules._tally import Tally


def esc_stop(window_answers: Iterable[object]) -> bool:
    """Whether a window is unanimous: not empty, and all the same answer.

    None, the empty string and NaN are not answers.
    """
    answers = list(window_answers)
    return bool(answers) and all(is_answer(a) and a == answers[0] for a in answers)


@final
@dataclass(frozen=True)
class ESC(Stop):
    """Stop at the first unanimous `window` of traces, and return that window's answer.

    Early-Stopping Self-Consistency (Li et al., arXiv 2401.10480). Windows do not overlap, and a
    trace that casts no vote breaks its window.
    """

    window: int = 5

    def __post_init__(self) -> None:
        _checks.whole("window", self.window)

    def __call__(self, tally: Tally, /) -> bool:
        keys = {ballot and ballot.key for ballot in tally.slots[-self.window :]}
        return len(tally.slots) % self.window == 0 and len(keys) == 1 and None not in keys

    def winner(self, tally: Tally) -> Hashable:
        return tally.ballots[-1].key

    def could_pick(self, prospect: Prospect) -> set[Hashable]:
        return self._unanimous(prospect.column, prospect.read)

    def must_hold(self, prospect: Prospect) -> bool:
        window = prospect.column[prospect.read - self.window : prospect.read]
        return bool(self.could_pick(prospect)) and PENDING not in window

    def forecast(self, column: Column, start: int) -> Iterator[float]:
        known = Counter(key for key in column if key is not PENDING)
        total = known.total()
        known.pop(None, 0)
        chance = 1.0
        for read in range(start + 1, len(column) + 1):
            for key in self._unanimous(column, read):
                pending = column[read - self.window : read].count(PENDING)
                votes = max(known.values(), default=1) if key is ANYONE else known[key]
                chance *= 1 - math.prod((votes + n + 1) / (total + n + 2) for n in range(pending))
                total += bool(pending)  # Reading on would mean that one of them dissented.
            yield chance

    def _unanimous(self, column: Column, read: int) -> set[Hashable]:
        """The key that a window ending at `read` might be unanimous for, if there is one."""
        if read % self.window:
            return set()
        keys = set(column[read - self.window : read]) - {PENDING}
        return set() if len(keys) > 1 or None in keys else keys or {ANYONE}


@final
@dataclass(frozen=True)
class FirstToFinish(Stop):
    """Launch every trace at once, and vote among the first `m` readable ones to finish.

    This is fast, but favours short traces, and `Result.finish_order` says so.
    """

    m: int = 3

    def __post_init__(self) -> None:
        _checks.whole("m", self.m)

    def __call__(self, tally: Tally, /) -> bool:
        return len(tally.ballots) >= self.m

    @property
    def races(self) -> bool:
        return True
