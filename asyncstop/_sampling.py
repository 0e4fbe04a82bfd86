"""The temperatures that we choose when the user gives none.

To a model in this process they are ordinary numbers. A backend that calls a server tells them from
the user's own by their type, since some hosted models refuse any temperature.
"""

from enum import Enum, IntEnum


class VoteTemperature(float, Enum):
    """Never sent to a server, which then samples as its model's makers intended."""

    DEFAULT = 0.7


class SingleTemperature(IntEnum):
    """Sent to a server unless it is known, or found, to refuse a temperature."""

    DEFAULT = 0


def default_temperature(*, voted: bool) -> float:
    """The temperature for the samples of a vote, or for a single sample."""
    return VoteTemperature.DEFAULT if voted else SingleTemperature.DEFAULT
