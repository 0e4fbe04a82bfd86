"""What an extractor's ``assign`` is shown."""

from dataclasses import dataclass
from typing import Any


@dataclass(slots=True, eq=False)
class Group:
    """The answers that share one tally so far.

    Attributes:
        members: Each different key in it, in launch order.
        votes: How many traces gave one of them.
    """

    members: list[Any]
    votes: int = 0
