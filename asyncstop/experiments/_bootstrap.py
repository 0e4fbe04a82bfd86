"""Percentile intervals from resampling questions."""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[np.float64]


def resampled_sums(values: Array, rng: np.random.Generator, resamples: int = 10_000) -> Array:
    """Sums over the last axis: first of `values` as they are, then of each resample."""
    size = values.shape[-1]
    sums = [values.sum(axis=-1, keepdims=True)]
    batch = max(1, 10**6 // size)  # So that memory does not grow with the number of questions.
    for done in range(0, resamples, batch):
        drawn = rng.integers(size, size=(min(batch, resamples - done), size))
        counts = np.transpose([np.bincount(row, minlength=size) for row in drawn])
        sums.append(np.tensordot(values, counts, 1))
    return np.concatenate(sums, axis=-1)


def interval(draws: Array) -> tuple[float, float, float]:
    """The first of `draws`, and the middle 95% of the others that are not NaN."""
    low, high = np.nanpercentile(draws[1:], [2.5, 97.5])
    return float(draws[0]), float(low), float(high)
