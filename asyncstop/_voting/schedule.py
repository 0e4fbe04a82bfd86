"""How many traces to have launched, given the vote so far."""

from collections.abc import Sequence
from typing import Literal, TypeAlias

from asyncstop.rules import Stop
from asyncstop.rules._prospect import PENDING, Column

Schedule: TypeAlias = Literal["frugal", "balanced", "eager"]

WORTH_LAUNCHING = 0.55
"""`balanced` launches a trace once the chance that it will be read passes this."""

LOOKAHEAD = 64
"""The most traces that `balanced` has pending on the strength of a forecast."""


def likely_read(
    columns: Sequence[Column], prefix: int, placed: int, needed: int, stop: Stop
) -> int:
    """How many traces `balanced` would have launched, given that `needed` will surely be read."""
    limit = min(len(columns[0]), placed + LOOKAHEAD)
    known = [set(column) - {PENDING} for column in columns]
    if all(len(keys) <= 1 and None not in keys for keys in known):
        # With no dissent there is no cause to widen. These spares let an easy vote settle despite
        # a straggler, or two dissenters.
        return min(limit, 2 * (needed + 1))
    forecasts = zip(*(stop.forecast(column, prefix) for column in columns), strict=True)
    for read, chances in enumerate(forecasts, prefix + 1):
        # The vote goes on while any column is open, and columns tend to split together.
        if read >= limit or max(chances) < WORTH_LAUNCHING:
            return read
    return limit
