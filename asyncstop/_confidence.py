"""DeepConf's measures (Fu et al., arXiv 2508.15260): token confidence and its sliding mean."""

import math
from array import array
from collections.abc import Iterable, Sequence
from itertools import accumulate

from asyncstop import _checks
from asyncstop.results import Scores

FLOOR = -9000.0
"""Servers write -9999 or -3.4e38 for minus infinity; no real logprob comes near this."""

# Window sums are kept as integers in units of 2**-60. They never drift, so a mean that equals
# the threshold is not below it, however long the trace.
_UNIT = float(2**60)


def token_confidence(row: Sequence[float | None], k: int) -> float | None:
    """Minus the mean of the `k` highest real logprobs in `row`; None if it is a placeholder.

    A row is a placeholder if it has fewer than two real values, or nothing below zero.
    """
    if 1 < len(row) <= k:
        try:
            total = math.fsum(row)  # type: ignore[arg-type]
        except (TypeError, ValueError, OverflowError):
            total = math.nan
        if FLOOR < total < 0:
            return -total / len(row)
    real = sorted((v for v in row if v is not None and FLOOR < v < math.inf), reverse=True)[:k]
    total = math.fsum(real)
    return -total / len(real) if len(real) > 1 and total < 0 else None


class SlidingMean:
    """The mean confidence of the last `window` tokens, at O(1) a token."""

    __slots__ = ("_lowest", "_ring", "_sum", "_total", "size", "window")

    def __init__(self, window: int) -> None:
        self.window = window
        self.size = 0
        self._ring = array("d")
        self._sum = self._total = 0
        self._lowest: float = math.inf

    def extend(self, confidences: Iterable[float], threshold: float = -math.inf) -> int | None:
        """Add tokens, stopping at the first full window below `threshold`; give its last index."""
        ring, window = self._ring, self.window
        for confidence in confidences:
            units = int(confidence * _UNIT)
            self._total += units
            if self.size < window:
                ring.append(confidence)
            else:
                place = self.size % window
                units -= int(ring[place] * _UNIT)
                ring[place] = confidence
            self._sum += units
            self.size += 1
            if self._sum < self._lowest and self.size >= window:
                self._lowest = self._sum
                if self.tail < threshold:
                    return self.size - 1
        return None

    @property
    def tail(self) -> float:
        """The mean of the latest window, or of all tokens while it is not full."""
        return self._sum / len(self._ring) / _UNIT

    @property
    def lowest(self) -> float:
        """The lowest mean of any full window, or the mean of all tokens if none has filled."""
        return self.tail if self.size < self.window else self._lowest / self.window / _UNIT

    def scores(self, confidences: Sequence[float] | None, probability: float | None) -> Scores:
        """The trace's scores. `confidences`, if it was recorded, gives `Scores.bottom`."""
        bottom = _bottom(confidences[: self.size], len(self._ring)) if confidences else None
        return Scores(self.lowest, self._total / self.size / _UNIT, self.tail, bottom, probability)


def _bottom(confidences: Sequence[float], window: int) -> float:
    sums = [0.0, *accumulate(confidences)]
    groups = [(end - start) / window for start, end in zip(sums, sums[window:], strict=False)]
    limit = quantile(groups, 0.1)
    lowest = [group for group in groups if group <= limit]
    return sum(lowest) / len(lowest)


def quantile(values: Iterable[float], q: float) -> float:
    """The `q` quantile by linear interpolation, rounded as NumPy's default method rounds it."""
    ordered = sorted(values)
    place, part = divmod(q * (len(ordered) - 1), 1)
    low, high = ordered[int(place)], ordered[min(int(place) + 1, len(ordered) - 1)]
    return low + (high - low) * part if part < 0.5 else high - (high - low) * (1 - part)


def deepconf_stop_threshold(warmup_confidences: Iterable[float], *, keep: float = 0.1) -> float:
    """The threshold that keeps the most confident `keep` of the warm-up: its 1 - keep quantile.

    Raises:
        ValueError: `keep` is not in (0, 1], or the scores are missing or not finite.
    """
    _checks.within("keep", keep, "(0, 1]")
    return quantile(_finite("warmup_confidences", warmup_confidences), 1 - keep)


def deepconf_online_stop(
    topk_logprobs: Iterable[Iterable[float]], threshold: float, *, window: int = 2048
) -> int | None:
    """Where DeepConf would cut a finished trace, given a row of top logprobs for each token.

    Returns:
        The index of the last token of the first window whose mean confidence is below
        `threshold`, or None. The window is clamped to the trace's length.

    Raises:
        ValueError: The trace or a row is empty, a logprob is not finite, or `window` is below 1.
    """
    _checks.whole("window", window)
    _checks.within("threshold", threshold, "[-inf, inf]")
    rows = [_finite("each row of topk_logprobs", row) for row in topk_logprobs]
    if not rows:
        raise ValueError("topk_logprobs must hold at least one token")
    confidences = [-math.fsum(row) / len(row) for row in rows]
    return SlidingMean(min(window, len(rows))).extend(confidences, threshold)


def _finite(name: str, values: Iterable[float]) -> list[float]:
    try:
        numbers = [float(value) for value in values]
    except TypeError:
        numbers = []
    if not numbers or not all(map(math.isfinite, numbers)):
        raise ValueError(f"{name} must hold one or more finite numbers, not {values!r}")
    return numbers
