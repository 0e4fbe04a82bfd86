"""DeepConf's measures (Fu et al., arXiv 2508.15260): token confidence and its sliding mean."""

import math
from array import array
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import final

import msgspec

from asyncstop import _checks
from asyncstop.errors import LogprobsError
from asyncstop.results import Scores
from asyncstop.sources import Chunk

FLOOR = -9000.0
"""Servers write -9999 or -3.4e38 for minus infinity; no real logprob comes near this."""

# Window sums are kept as integers in units of 2**-60. They never drift, so a mean that equals
# the threshold is not below it, however long the trace.
_UNIT = float(2**60)

# Servers occasionally omit a token's logprobs, so raise only if this many tokens lack them...
_UNSCORED_LIMIT = 16
# ...before this many tokens have them.
_ENOUGH_SCORED = 4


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


def confidences_of(rows: Iterable[Sequence[float | None]], k: int) -> list[float]:
    """The confidence of each token whose row of top logprobs is usable."""
    return [found for row in rows if (found := token_confidence(row, k)) is not None]


def with_confidences(chunk: Chunk | str, k: int) -> Chunk:
    """`chunk`, with the confidences that its top `k` logprobs give."""
    if isinstance(chunk, str):
        return Chunk(chunk)
    if not (k and chunk.top_logprobs) or chunk.confidences is not None:
        return chunk
    return msgspec.structs.replace(chunk, confidences=confidences_of(chunk.top_logprobs, k))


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
                position = self.size % window
                units -= int(ring[position] * _UNIT)
                ring[position] = confidence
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


@final
class ConfidenceMeter:
    """Turns logprobs into a sliding confidence, and notes where it falls below `threshold`.

    Args:
        k: How many logprobs make a token's confidence.
        window: The window's length in tokens.
        record: Whether to keep each token's confidence and logprob for the result.
        provisional: Whether `restart` may be called later. Confidences are kept until then.
    """

    def __init__(
        self,
        k: int,
        window: int,
        threshold: float,
        *,
        record: bool = False,
        provisional: bool = False,
    ) -> None:
        self.sliding = SlidingMean(window)
        self.threshold = threshold
        self.cut_at: int | None = None
        self.record = array("d") if record else None
        self.logprobs = array("d") if record else None
        self._kept = array("d") if provisional and not record else self.record
        self._k = k
        self._scored = self._unscored = self._unscored_reasoning = 0
        self._bad_row: Sequence[float | None] | None = None
        self._logprob_sum = 0.0
        self._logprob_count = 0
        self._final: Scores | None = None

    def __call__(self, chunk: Chunk) -> bool:
        """Process a chunk, and return whether the trace should be dropped.

        Raises:
            LogprobsError: The first tokens show that the source gives no usable logprobs.
        """
        confidences = chunk.confidences
        if confidences is None:
            confidences = confidences_of(chunk.top_logprobs or (), self._k)
        if self._scored < _ENOUGH_SCORED:
            self._check_logprobs(chunk, len(confidences))
        for logprob in chunk.logprobs or ():
            if logprob is not None and FLOOR < logprob <= 0:
                self._logprob_sum += logprob
                self._logprob_count += 1
                if self.logprobs is not None:
                    self.logprobs.append(logprob)
        if self._kept is not None:
            self._kept.extend(confidences)
        if self.sliding.size == self._scored and self.cut_at is None:  # Else `catch_up` reads them.
            self.cut_at = self.sliding.extend(confidences, self.threshold)
        self._scored += len(confidences)
        return self.cut_at is not None

    def finish(self) -> None:
        """Note that the stream ran to its end.

        Raises:
            LogprobsError: The stream had tokens, but none had usable logprobs.
        """
        if self._unscored and not self._scored:
            raise self._refusal()

    def restart(self, window: int, threshold: float) -> None:
        """Set a new window and threshold. `catch_up` then rescores the trace from its start."""
        self.threshold = threshold
        if self._kept is not None:
            self.sliding, self._final = SlidingMean(window), None

    def catch_up(self, most: int) -> int:
        """Rescore up to `most` tokens after a `restart`, and return how many were rescored."""
        start = self.sliding.size
        if self._kept is None or self.cut_at is not None or start == self._scored:
            self._kept = self.record
            return 0
        self.cut_at = self.sliding.extend(self._kept[start : start + most], self.threshold)
        self._final = None
        return self.sliding.size - start

    def scores(self, *, complete: bool) -> Scores | None:
        """The trace's scores so far. `Scores.bottom` needs a full pass, so only if `complete`."""
        if self._final is not None or not self.sliding.size:
            return self._final
        count = self._logprob_count
        probability = math.exp(self._logprob_sum / count) if count else None
        scores = self.sliding.scores(self.record if complete else None, probability)
        self._final = scores if complete else None
        return scores

    def _check_logprobs(self, chunk: Chunk, scored: int) -> None:
        answering = scored and chunk.text and not chunk.reasoning
        if answering and self._unscored_reasoning > _ENOUGH_SCORED + self._scored:
            raise self._refusal()
        if not scored and chunk.reasoning:
            self._unscored_reasoning += chunk.count()
        if chunk.top_logprobs and scored < len(chunk.top_logprobs):
            self._bad_row = chunk.top_logprobs[-1]
        self._unscored += max(chunk.count() - scored, 0)
        if self._unscored >= _UNSCORED_LIMIT and self._scored + scored < _ENOUGH_SCORED:
            raise self._refusal()

    def _refusal(self) -> LogprobsError:
        row = self._bad_row
        real = [value for value in row or () if value is not None and value > FLOOR]
        if row is None and self._unscored_reasoning:
            cause = (
                "the reasoning tokens came without logprobs. The server may score only the answer, "
                "or its reasoning parser may discard them"
            )
        elif not row:
            cause = (
                "the source sent no top logprobs. The server or model may not support them in "
                "streams, or a router in between may remove them"
            )
        elif any(value > 0 for value in real):
            cause = "its values are above zero: the server may be set to send raw logits"
        elif len(real) == len(row) and not any(real):
            cause = "its logprobs are all zero: the server may be using speculative decoding"
        else:
            cause = (
                "it gives a single real logprob for each token. The server may ignore "
                "top_logprobs, or report values after top-p or top-k filtering"
            )
        return LogprobsError(f"this run needs each token's top logprobs, but {cause}")


def _bottom(confidences: Sequence[float], window: int) -> float:
    sums = [0.0, *accumulate(confidences)]
    groups = [(end - start) / window for start, end in zip(sums, sums[window:], strict=False)]
    limit = quantile(groups, 0.1)
    lowest = [group for group in groups if group <= limit]
    return sum(lowest) / len(lowest)


def quantile(values: Iterable[float], q: float) -> float:
    """The `q` quantile by linear interpolation, rounded as NumPy's default method rounds it."""
    ordered = sorted(values)
    position, part = divmod(q * (len(ordered) - 1), 1)
    low, high = ordered[int(position)], ordered[min(int(position) + 1, len(ordered) - 1)]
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
