"""DeepConf's warm-up, which sets the threshold for one model's later traces."""

import math
from collections.abc import Callable
from typing import Any

from asyncstop._engine import LiveTrace, Steps
from asyncstop._voting.settings import VoteSettings
from asyncstop.rules import DeepConf, deepconf_stop_threshold
from asyncstop.rules.confidence import ConfidenceMeter

_TOKENS_PER_PAUSE = 16_000


class Warmup:
    """Finds the threshold, and says which traces it drops.

    A trace that started before the threshold was known keeps its confidences and is judged later,
    so the same traces are dropped as if they had been read one at a time.

    Args:
        budget: How many traces this model may get.
        scored: Whether the vote reads scores.

    Attributes:
        size: How many traces set the threshold; 0 if it is fixed.
        holds_votes: Whether the votes of those traces wait until it is set.
        gives_scores: Whether ballots have scores. Scores depend on the window, so a vote that is
            cast before the window is known has none.
    """

    def __init__(self, settings: DeepConf, budget: int, *, scored: bool) -> None:
        fixed = settings.threshold is not None
        self.threshold = settings.threshold
        self.window = settings.window_for([])
        self.size = 0 if fixed else min(settings.warmup, budget)
        self.holds_votes = not fixed and (settings.strict or (scored and not settings.window))
        self.gives_scores = fixed or self.holds_votes or settings.window is not None
        self._strict = fixed or settings.strict
        self._settings = settings
        self._meters: dict[LiveTrace, ConfidenceMeter] = {}
        self._warming: set[LiveTrace] = set()
        self._warmed: list[LiveTrace] = []

    def add(self, trace: LiveTrace) -> ConfidenceMeter:
        """Start measuring a new trace."""
        settings = self._settings
        warming = len(self._meters) < self.size
        if warming:
            self._warming.add(trace)
        meter = self._meters[trace] = ConfidenceMeter(
            settings.k,
            self.window,
            -math.inf if self.threshold is None else self.threshold,
            record=settings.record,
            provisional=self.threshold is None and not (warming and settings.window),
        )
        return meter

    def ends_with(self, trace: LiveTrace) -> bool:
        """Note that `trace` has ended and been read, and say whether to `calibrate` now."""
        if trace in self._warming:
            self._warmed.append(trace)
        return trace in self._warming and len(self._warmed) == self.size

    def calibrate(self, pause: Callable[[], Any]) -> Steps:
        """Set the window and the threshold, and measure every trace so far against them."""
        complete = [trace for trace in self._warmed if trace.is_complete]
        meters = [meter for trace in complete if (meter := self._meters[trace]).sliding.size]
        window = self._settings.window_for([meter.sliding.size for meter in meters])
        yield from self._measure(self._warmed, window, -math.inf, pause)
        threshold = -math.inf
        voters = sum(trace.key is not None for trace in complete)
        if meters and (self._strict or 2 * voters >= self.size):
            scores = [meter.sliding.lowest for meter in meters]
            threshold = deepconf_stop_threshold(scores, keep=self._settings.keep)
        done = self.size
        while later := list(self._meters)[done:]:  # More may be launched during a pause.
            yield from self._measure(later, window, threshold, pause)
            done += len(later)
        self.window, self.threshold = window, threshold

    def drops(self, trace: LiveTrace) -> bool | None:
        """Whether `trace` is dropped on what it has sent; None if that must wait for warm-up."""
        meter, warming = self._meters[trace], trace in self._warming
        if warming and (trace.key is None or not self.holds_votes):
            return False
        if self.threshold is None:
            return None
        judged_at_end = self._strict and trace.is_complete and meter.sliding.size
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


def warmups_for(settings: VoteSettings, models: int) -> list[Warmup]:
    """One for each model of an ensemble, or none if confidence is not measured."""
    if settings.measure is None:
        return []
    scored = bool(settings.needs) or not getattr(settings.weigh, "is_unweighted", False)
    budgets = [len(range(turn, settings.max_traces, models)) for turn in range(models)]
    return [Warmup(settings.measure, budget, scored=scored) for budget in budgets]
