"""Where a rule on the two leading counts will probably stop, going by the votes so far."""

import math
from collections import Counter
from collections.abc import Callable
from itertools import chain, islice, repeat

from asyncstop.rules.prospects import FARTHEST, PENDING, Column, NoKey

_WORTH_LAUNCHING = 0.54
"""A trace is launched if its chance of being read is over this."""


def likely_stop(column: Column, holds: Callable[[int, int], bool]) -> int | None:
    """The first place that the vote will probably not pass; None if no known votes differ.

    Pending traces are draws from a Pólya urn that holds every known vote, and one more for the
    leader and one against. Those against go to the runner-up in the proportion seen so far.
    """
    tally, later = column
    known = tally.counts + Counter(entry for entry in later if not isinstance(entry, NoKey))
    if len(known) < 2:
        return None
    (leader, lead), (runner_up, rival) = known.most_common(2)
    to_rival = (rival + 1) / (known.total() - lead + 1)
    ours, theirs = tally.counts[leader], tally.counts[runner_up]
    going = [1.0]  # By the draws that the leader won, the chance of that with no stop on the way.
    entries = islice(chain(later, repeat(PENDING)), tally.budget - len(tally.slots))
    for read, entry in enumerate(entries, len(tally.slots) + 1):
        ours, theirs = ours + (entry == leader), theirs + (entry == runner_up)
        if entry is PENDING:
            urn = known.total() + 1 + len(going)
            wins = [chance * (lead + 1 + won) / urn for won, chance in enumerate(going)]
            going = [a - b + c for a, b, c in zip([*going, 0], [*wins, 0], [0, *wins], strict=True)]
        for won in range(len(going)):
            counts = ours + won, theirs + math.ceil(to_rival * (len(going) - 1 - won))
            if going[won] and holds(max(counts), min(counts)):
                going[won] = 0
        if sum(going) < _WORTH_LAUNCHING or len(going) > FARTHEST:
            return read
    return tally.budget
