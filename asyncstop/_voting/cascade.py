"""The cascade policy: one stage after another, until one of them answers."""

from collections.abc import Callable, Sequence
from typing import Any

from asyncstop._engine.ledger import Ledger, Policy
from asyncstop.events import Escalated
from asyncstop.results import Candidate, Reason, Result


class Cascading:
    """Starts the next of `stages` whenever one ends, in its own time, with no answer."""

    _ledger: Ledger
    _decide: Callable[[Result], None]

    def __init__(self, stages: Sequence[Policy]) -> None:
        self._stages = stages
        self._stage = 0

    def start(self, ledger: Ledger, decide: Callable[[Result], None]) -> None:
        self._ledger, self._decide = ledger, decide
        self._stages[0].start(ledger, self._on_result)

    def interrupt(self, reason: Reason) -> None:
        self._stages[self._stage].interrupt(reason)

    def standing(self) -> tuple[Any, tuple[Candidate, ...]]:
        return self._stages[self._stage].standing()

    def _on_result(self, result: Result) -> None:
        if result.answer is not None or result.cut_short or self._stage + 1 == len(self._stages):
            self._decide(result)
        else:
            self._stage += 1
            self._ledger.discard_votes()
            self._ledger.emit(Escalated(self._stage, result))
            self._stages[self._stage].start(self._ledger, self._on_result)
