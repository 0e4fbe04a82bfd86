"""The order in which a question gets its conditions."""

from collections.abc import Collection, Sequence


def running_order(conditions: Sequence[str], apart: Collection[str], turn: int) -> list[str]:
    """The order in which one question gets its conditions.

    The conditions in `apart`, which share no traces, take turns at going first. Otherwise the last
    would always get a less busy server and a warmer prompt cache than the others.
    """
    rotating = [name for name in conditions if name in apart]
    first = turn % max(1, len(rotating))
    return [name for name in conditions if name not in apart] + rotating[first:] + rotating[:first]
