"""DeepConf's warm-up and verdicts, for the traces of one model."""

import math

from asyncstop._engine.gauge import Gauge
from asyncstop._engine.live import LiveTrace
from asyncstop.results import Status
from asyncstop.rules import DeepConf, deepconf_stop_threshold


class Pruner:
    """Finds the threshold, and says which traces it drops.

    Every verdict is the one that a reader of one trace at a time would reach. A trace that started
    before the threshold was known keeps its confidences, and is judged once it is.

    Args:
        budget: How many traces this model may get.
        scored: Whether the vote reads scores, which depend on the window.
    """

    def __init__(self, settings: DeepConf, budget: int, *, scored: bool) -> None:
        fixed = settings.threshold is not None
        self.threshold = settings.threshold
        self.window = settings.window_for([])
        self.warmup = 0 if fixed else min(settings.warmup, budget)
        self.holds_warmup = not fixed and (settings.strict or (scored and not settings.window))
        """Whether the warm-up's ballots wait for its end."""
        self.strict = fixed or settings.strict
        self._settings = settings
        self._gauges: dict[LiveTrace, Gauge] = {}
        self._warming: set[LiveTrace] = set()
        self._warmed: list[LiveTrace] = []

    def watch(self, trace: LiveTrace) -> None:
        """Give a newly launched trace its gauge."""
        settings = self._settings
        warming = len(self._gauges) < self.warmup
        if warming:
            self._warming.add(trace)
        trace.gauge = self._gauges[trace] = Gauge(
            settings.k,
            self.window,
            -math.inf if self.threshold is None else self.threshold,
            record=settings.record,
            provisional=self.threshold is None and not (warming and settings.window),
        )

    def is_warmup(self, trace: LiveTrace) -> bool:
        """Whether `trace` is one of those that set the threshold."""
        return trace in self._warming

    def ended(self, trace: LiveTrace) -> bool:
        """Note that `trace` has ended and been read; say whether that set the threshold."""
        if trace not in self._warming:
            return False
        self._warmed.append(trace)
        if len(self._warmed) < self.warmup:
            return False
        whole = [t for t in self._warmed if t.outcome in (Status.FINISHED, Status.TRUNCATED)]
        samples = [gauge for t in whole if (gauge := self._gauges[t]).sliding.size]
        self.window = self._settings.window_for([gauge.sliding.size for gauge in samples])
        for warmed in self._warmed:
            self._gauges[warmed].recalibrate(self.window, -math.inf)
        voters = sum(t.key is not None for t in whole)
        self.threshold = -math.inf
        if samples and (self.strict or 2 * voters >= self.warmup):
            scores = [gauge.sliding.lowest for gauge in samples]
            self.threshold = deepconf_stop_threshold(scores, keep=self._settings.keep)
        for other, gauge in self._gauges.items():
            if other not in self._warming:
                gauge.recalibrate(self.window, self.threshold)
        return True

    def drops(self, trace: LiveTrace) -> bool | None:
        """Whether `trace` is dropped on what it has sent; None if that must wait for warm-up."""
        gauge = self._gauges[trace]
        if self.threshold is None:
            return False if trace in self._warming and not self.holds_warmup else None
        whole = trace.outcome in (Status.FINISHED, Status.TRUNCATED) and gauge.sliding.size
        if gauge.cut_at is None and self.strict and whole and gauge.sliding.lowest < self.threshold:
            gauge.cut_at = gauge.sliding.size - 1
        return gauge.cut_at is not None
