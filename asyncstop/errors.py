"""The exceptions that asyncstop raises.

::

    AsyncstopError
    ├── SetupError          no trace can succeed until a setting changes; ends the run at once
    │   ├── Unreachable     nothing answers at the server's address
    │   └── LogprobsError   a rule needs logprobs that the source does not give
    ├── TraceError          one trace failed; the run carries on without it
    └── AllTracesFailed     nothing but failures; the first is the ``__cause__``

A wrong argument is a plain ``ValueError`` or ``TypeError``, raised at construction. A dropped
trace, an unreadable reply and an abstention are results, not errors.
"""


class AsyncstopError(Exception):
    """The base of every asyncstop exception.

    Attributes:
        status: The HTTP status of the server's reply, if that is where the error came from.
    """

    def __init__(self, message: str, *, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class SetupError(AsyncstopError):
    """Every trace would fail the same way: a wrong URL, key, model name or request.

    A source raises this to end the whole run, where any other exception fails one trace.
    """

    @property
    def is_outage(self) -> bool:
        """Whether the settings may be right, and the model is down or out of quota.

        A `Cascade` or an `Ensemble` then carries on with its other models.
        """
        return self.status is not None and (self.status in (402, 429) or self.status >= 500)


class Unreachable(SetupError):
    """Nothing answers at the server's address."""

    is_outage = True


class LogprobsError(SetupError):
    """A rule needs token confidences, and the source's logprobs are missing or placeholders."""


class TraceError(AsyncstopError):
    """One trace failed: its stream broke, timed out, was malformed or passed a size limit."""


class AllTracesFailed(AsyncstopError):
    """Every trace that was read failed. The first failure is the ``__cause__``."""
