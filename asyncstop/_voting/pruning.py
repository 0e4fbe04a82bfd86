"""DeepConf's warm-up and verdicts, for the traces of one model."""

import math
from collections.abc import Callable
from typing import Any

from asyncstop._engine import LiveTrace, Steps
from asyncstop._engine.meter import ConfidenceMeter
from asyncstop._voting.settings import VoteSettings
from asyncstop.rules import DeepConf, deepconf_stop_threshold

_TOKENS_PER_PAUSE = 16_000


class Pruner:
    """Finds the threshold, and says which traces it drops.

    Every verdict is the one that a reader of one trace at a time would reach. A trace that started
    before the threshold was known keeps its confidences, and is judged once it is.

    Args:
        budget: How many traces this model may get.
        scored: Whether the vote reads scores, which depend on the window.

    Attributes:
        holds_warmup: Whether the warm-up's ballots wait for its end.
    """

    def __init__(self, settings: DeepConf, budget: int, *, scored: bool) -> None:
        fixed = settings.threshold is not None
        self.threshold = settings.threshold
        self.window = settings.window_for([])
        self.warmup = 0 if fixed else min(settings.warmup, budget)
        self.holds_warmup = not fixed and (settings.strict or (scored and not settings.window))
        self._strict = fixed or settings.strict
        self._settings = settings
        self._meters: dict[LiveTrace, ConfidenceMeter] = {}
        self._warming: set[LiveTrace] = set()
        self._warmed: list[LiveTrace] = []

    def watch(self, trace: LiveTrace) -> None:
        """Give a newly launched trace its meter."""
        settings = self._settings
        warming = len(self._meters) < self.warmup
        if warming:
            self._warming.add(trace)
        trace.meter = self._meters[trace] = ConfidenceMeter(
            settings.k,
            self.window,
            -math.inf if self.threshold is None else self.threshold,
            record=settings.record,
            provisional=self.threshold is None and not (warming and settings.window),
        )

    def ends_warmup(self, trace: LiveTrace) -> bool:
        """Note that `trace` has ended and been read, and say whether to `calibrate` now."""
        if trace in self._warming:
            self._warmed.append(trace)
        return trace in self._warming and len(self._warmed) == self.warmup

    def calibrate(self, pause: Callable[[], Any]) -> Steps:
        """Set the window and the threshold, and measure every trace so far against them."""
        whole = [trace for trace in self._warmed if trace.is_whole]
        samples = [meter for trace in whole if (meter := self._meters[trace]).sliding.size]
        window = self._settings.window_for([meter.sliding.size for meter in samples])
        yield from self._measure(self._warmed, window, -math.inf, pause)
        threshold = -math.inf
        voters = sum(trace.key is not None for trace in whole)
        if samples and (self._strict or 2 * voters >= self.warmup):
            scores = [meter.sliding.lowest for meter in samples]
            threshold = deepconf_stop_threshold(scores, keep=self._settings.keep)
        done = self.warmup
        while later := list(self._meters)[done:]:  # More may be launched during a pause.
            yield from self._measure(later, window, threshold, pause)
            done += len(later)
        self.window, self.threshold = window, threshold

    def drops(self, trace: LiveTrace) -> bool | None:
        """Whether `trace` is dropped on what it has sent; None if that must wait for warm-up."""
        meter, warming = self._meters[trace], trace in self._warming
        if warming and (trace.key is None or not self.holds_warmup):
            return False
        if self.threshold is None:
            return None
        judged_at_end = self._strict and trace.is_whole and meter.sliding.size
        if meter.cut_at is None and judged_at_end and meter.sliding.lowest < self.threshold:
            meter.cut_at = meter.sliding.size - 1
        return meter.cut_at is not None

    def _measure(
        self, traces: list[LiveTrace], window: int, threshold: float, pause: Callable[[], Any]
    ) -> Steps:
        tokens = 0
        for trace in traces:
            meter = self._meters[trace]
            meter.restart(window, threshold)
            while done := meter.catch_up(_TOKENS_PER_PAUSE):
                if (tokens := tokens + done) >= _TOKENS_PER_PAUSE:
                    tokens = 0
                    yield pause()


def pruners_for(settings: VoteSettings, models: int) -> list[Pruner]:
    """One for each model of an ensemble, or none if confidence is not measured."""
    if settings.measure is None:
        return []
    scored = bool(settings.needs) or not getattr(settings.weigh, "counts_heads", False)
    budgets = [len(range(turn, settings.max_traces, models)) for turn in range(models)]
    return [Pruner(settings.measure, budget, scored=scored) for budget in budgets]
