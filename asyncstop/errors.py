"""The exceptions that asyncstop raises, and the vendors' codes that identify their causes.

::

    AsyncstopError
    ├── SetupError          the prompt or the backend cannot work; ends the run at once
    │   ├── Unreachable     nothing answers at the server's address
    │   ├── LogprobsError   a rule needs logprobs that the source does not give
    │   └── LimitExceeded   one of your own `Limits` refused a request
    ├── TraceError          one trace failed; the run carries on without it
    │   └── TransientError  the same request may succeed later
    └── AllTracesFailed     nothing but failures; the first is the ``__cause__``

Each has a `scope`, and a `retryable` flag that says whether waiting can help. Runs, batches,
studies and the gateway act on those two attributes. A wrong argument is a plain ``ValueError`` or
``TypeError``. A dropped trace, an unreadable reply and an abstention are results, not errors.
"""

import re
from collections.abc import Iterable
from enum import StrEnum
from typing import Literal, NamedTuple, TypeAlias

__all__ = [
    "AllTracesFailed",
    "AsyncstopError",
    "LimitExceeded",
    "LogprobsError",
    "Scope",
    "SetupError",
    "TraceError",
    "TransientError",
    "Unreachable",
]

Code: TypeAlias = Literal[
    "insufficient_quota",
    "invalid_credentials",
    "context_length_exceeded",
    "content_filter",
    "invalid_prompt",
    "invalid_sample",
]


class Scope(StrEnum):
    """What an error applies to."""

    SAMPLE = "sample"
    """This sample only. It costs one trace."""
    PROMPT = "prompt"
    """Every sample of this prompt. Its run fails, and other runs go on."""
    BACKEND = "backend"
    """Every request to this backend. A batch or a study stops, unless the error is retryable."""


class AsyncstopError(Exception):
    """The base of every asyncstop exception.

    Attributes:
        status: The HTTP status of the server's reply, if that is where the error came from.
        code: The cause, as a vendor-neutral code: ``"insufficient_quota"``,
            ``"invalid_credentials"``, ``"context_length_exceeded"``, ``"content_filter"``,
            ``"invalid_prompt"`` or ``"invalid_sample"``. None if the status is all that is known.
        scope: What the error applies to.
        retryable: Whether the same request may succeed after a wait.
        retry_after: The seconds that the server asked us to wait, if it said.
    """

    scope = Scope.BACKEND
    retryable = False
    retry_after: float | None = None

    def __init__(
        self, message: str, *, status: int | None = None, code: Code | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code or code_for(status, (), str(message))


class SetupError(AsyncstopError):
    """Every trace would fail the same way: a wrong URL, key, model name or request.

    A source raises this to end the whole run, where any other exception fails one trace. Its scope
    is the prompt if the server rejected the request itself, as with a 400, 413 or 422 or a
    moderation 403. Otherwise it is the backend.
    """

    def __init__(
        self, message: str, *, status: int | None = None, code: Code | None = None
    ) -> None:
        super().__init__(message, status=status, code=code)
        if self.code not in ("insufficient_quota", "invalid_credentials") and (
            self.code or status in (400, 413, 422)
        ):
            self.scope = Scope.PROMPT

    @property
    def is_outage(self) -> bool:
        """Whether the model is down or out of quota, as opposed to wrongly configured.

        A `Cascade` or an `Ensemble` then carries on with its other models.
        """
        status = self.status or 0
        is_unavailable = self.code == "insufficient_quota" or status in (402, 429) or status >= 500
        return is_unavailable and self.scope is Scope.BACKEND


class Unreachable(SetupError):
    """Nothing answers at the server's address."""

    is_outage = True


class LogprobsError(SetupError):
    """A rule needs token confidences, and the source's logprobs are missing or placeholders."""

    def __init__(self, message: str, *, status: int | None = None) -> None:
        super().__init__(message, status=status)
        self.scope = Scope.BACKEND


class LimitExceeded(SetupError):
    """One of your own `Limits` refused a trace: `status` is 429 for the queue, 402 for spend."""

    def __init__(self, message: str, *, status: int | None = None) -> None:
        super().__init__(
            message, status=status, code="insufficient_quota" if status == 402 else None
        )
        self.retryable = status == 429


class TraceError(AsyncstopError):
    """One trace failed: its stream broke, timed out, was malformed or passed a size limit.

    It is retryable if its status is 408, 409, 429 or a 5xx other than 501.
    """

    scope = Scope.SAMPLE

    def __init__(
        self, message: str, *, status: int | None = None, code: Code | None = None
    ) -> None:
        super().__init__(message, status=status, code=code)
        self.retryable = status in (408, 409, 429) or ((status or 0) >= 500 and status != 501)
        if status in (402, 429):
            self.scope = Scope.BACKEND


class TransientError(TraceError):
    """A failure that is retried if the trace has no output yet."""

    def __init__(
        self, message: str, *, status: int | None = None, retry_after: float | None = None
    ) -> None:
        super().__init__(message, status=status)
        self.retryable, self.retry_after = True, retry_after


def is_unbilled(error: Exception) -> bool:
    """Whether `error`, raised before any output, means that the request was not billed."""
    return isinstance(error, SetupError | TransientError) or (
        isinstance(error, AsyncstopError) and bool(error.status) and error.code != "invalid_sample"
    )


class AllTracesFailed(AsyncstopError):
    """Every trace that was read failed. The first failure is the ``__cause__``."""

    scope = Scope.PROMPT

    @classmethod
    def after(cls, count: int, cause: Exception | None) -> "AllTracesFailed":
        """The error for `count` failed traces, with the first one's status and retry details."""
        which = f"all {count} traces failed; the first" if count > 1 else "the trace failed"
        failure = cls(f"{which} with {type(cause).__name__}: {cause}")
        failure.__cause__ = cause
        if isinstance(cause, AsyncstopError):
            failure.status, failure.code = cause.status, cause.code
            failure.retryable, failure.retry_after = cause.retryable, cause.retry_after
        return failure


class _Row(NamedTuple):
    """How vendors report one kind of failure.

    Attributes:
        status: The HTTP status to assume when the error arrives inside a stream.
        codes: A regex for the vendors' error codes and types.
        messages: By status, a regex for the messages of vendors that send no code.
    """

    status: int
    codes: str
    messages: dict[int, str]


_TABLE: dict[Code, _Row] = {
    "insufficient_quota": _Row(
        402,
        r"insufficient_quota|credit_balance_exhausted|billing_\w+|exceeded_current_quota_error"
        r"|\w*(spend|usage)_limit_(exceeded|reached)",
        {
            400: r"credit balance is too low|reached your [\w ]*API usage limits",  # Anthropic.
            429: r"insufficient_quota|\blimit: 0\b(?!\.\d)",  # Gemini's quota of zero.
        },
    ),
    "invalid_credentials": _Row(
        401,
        r"invalid_api_key|api_key_invalid|authentication_error|account_deactivated"
        r"|failed_precondition|unsupported_country_region_territory|data_residency_mismatch",
        {
            400: r"API key (not valid|expired)|(Incorrect|Invalid) API key"
            r"|organization (has been disabled|must be verified)"
        },
    ),
    "context_length_exceeded": _Row(
        400,
        r"context_length_exceeded|exceed_context_size_error",
        {
            400: r"context[ _](length|size|window|limit)|(prompt|input|context) is too long"
            r"|maximum model length"
        },
    ),
    "content_filter": _Row(
        400,
        r"content_filter|bio_policy|\w*policy_violation",
        {403: r"moderation|flagged|\bcontent\b|safety|guardrail"},  # OpenRouter.
    ),
    "invalid_prompt": _Row(
        400,
        r"invalid_prompt|request_too_large|string_above_max_length|(\w+_)?image(_\w+)?",
        {429: r"Request too large"},  # OpenAI, for a prompt above the whole limit on tokens.
    ),
    # Groq calls one malformed generation an invalid request.
    "invalid_sample": _Row(400, r"tool_use_failed|json_validate_failed|output_parse_failed", {}),
}

_STATUS_OF_TYPE = {
    "permission_error": 403,
    "not_found_error": 404,
    "model_not_found": 404,
    "rate_limit_error": 429,
    "rate_limit_exceeded": 429,
    "overloaded_error": 529,
    "invalid_request_error": 400,
}


def code_for(status: int | None, vendor_codes: Iterable[str], message: str) -> Code | None:
    """Our code for a vendor's error, found from its codes or else from its message."""
    for said in vendor_codes:
        for code, row in _TABLE.items():
            if re.fullmatch(row.codes, said, re.IGNORECASE):
                return code
    for code, row in _TABLE.items():
        if status in row.messages and re.search(row.messages[status], message, re.IGNORECASE):
            return code
    return None


def status_for(vendor_codes: list[str]) -> int | None:
    """The HTTP status to assume for error codes that arrive inside a 200 response."""
    if code := code_for(None, vendor_codes, ""):
        return _TABLE[code].status
    return next(filter(None, map(_STATUS_OF_TYPE.get, vendor_codes)), None)
