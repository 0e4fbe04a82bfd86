"""Stop rules that read the order of the traces."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import final

from asyncstop import _checks
from asyncstop._values import is_answer
from asyncstop.rules.prospects import ANYONE, DROPPED, LOST, PENDING, Column, Prospect
from asyncstop.rules.stopping import Stop
from asyncstop.rules.tally import Tally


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
        window = self._window(prospect.column, prospect.read)
        return bool(self.could_pick(prospect)) and PENDING not in window

    def forecast(self, column: Column, setbacks: int) -> int:
        start, budget = len(column.tally.slots), column.tally.budget
        # Two dissenters spoil one window. After more, a unanimous one soon becomes unlikely.
        spoilt = max(setbacks - 1, 0) ** 2
        for read in range(start - start % self.window + self.window, budget, self.window):
            if self._unanimous(column, read):
                if not spoilt or PENDING not in self._window(column, read):
                    return read
                spoilt -= 1
        return budget

    def _unanimous(self, column: Column, read: int) -> set[Hashable]:
        """The key that a window ending at `read` might be unanimous for, if there is one."""
        if read % self.window:
            return set()
        keys = set(self._window(column, read)) - {PENDING}
        return set() if len(keys) > 1 or keys & {LOST, DROPPED} else keys or {ANYONE}

    def _window(self, column: Column, read: int) -> list[Hashable]:
        return column.between(max(read - self.window, 0), read)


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
