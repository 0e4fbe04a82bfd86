"""What a server's failure means: give up on the run, fail one trace, or try again."""

import re
import time
from collections.abc import Iterable, Mapping
from email.utils import parsedate_to_datetime
from typing import Any

import msgspec

from asyncstop.errors import AsyncstopError, SetupError, TraceError

_CONTROLS = re.compile(r"[\s\x00-\x1f\x7f-\x9f]+")
_CREDENTIAL = re.compile("auth|key|token|secret|sig", re.IGNORECASE)
# For a key that we were never told, such as one inside a user's own function.
_KEY_SHAPED = re.compile(r"\bsk-[\w-]{12,}|(?<=Bearer )[\w.~+/=-]{12,}")
_BODY_DELAY = re.compile(r"""retry_?Delay\W{1,6}(\d+(?:\.\d+)?)s|retry in (\d+(?:\.\d+)?)s""", re.I)
_NO_CREDIT = re.compile("credit balance is too low")  # Anthropic, where others send a 402 or 429.
_NO_SUCH_PATH = re.compile("unexpected endpoint", re.IGNORECASE)
# The status that Anthropic would have sent for an error that comes inside a stream.
_STATUS_OF_TYPE = {"invalid_request_error": 400, "rate_limit_error": 429, "overloaded_error": 529}
_HINTS = {
    401: "Check the API key.",
    404: "Check the model's name and the base URL, which usually ends in /v1.",
    405: "Check the base URL, which usually ends in /v1.",
}


class TransientError(TraceError):
    """A failure that is retried if the trace has no output yet.

    Attributes:
        retry_after: The seconds that the server asked us to wait, if it said.
    """

    def __init__(
        self, message: str, *, status: int | None = None, retry_after: float | None = None
    ) -> None:
        super().__init__(message, status=status)
        self.retry_after = retry_after


class LimitExceeded(SetupError):
    """One of our own `Limits` refused a trace: `status` is 429 for the queue, 402 for spend."""


def quote(text: object, secrets: Iterable[str] = ()) -> str:
    """A server's words as one short printable line, with no secret in it."""
    line = str(text)
    for secret in secrets:
        # Placeholder keys such as "x" or "EMPTY" would otherwise eat into ordinary words.
        whole = re.escape(secret) if len(secret) >= 8 else rf"(?<!\w){re.escape(secret)}(?!\w)"
        line = re.sub(whole, "[hidden]", line) if secret else line
    line = _CONTROLS.sub(" ", _KEY_SHAPED.sub("[hidden]", line)).strip()
    return line if len(line) <= 500 else line[:500] + "…"


def explain(error: Any) -> str:
    """The message in an error body, whether that is bytes, a string or an object."""
    if isinstance(error, bytes):
        try:
            error = msgspec.json.decode(error)
        except (ValueError, RecursionError):
            return error.decode(errors="replace")  # type: ignore[no-any-return]
    if isinstance(error, list) and len(error) == 1:  # Gemini.
        error = error[0]
    if isinstance(error, dict):
        error = error.get("error") or error
    if not isinstance(error, dict) or not error.get("message"):
        return str(error)
    details = [error[key] for key in ("param", "code") if isinstance(error.get(key), str)]
    return f"{error['message']} ({', '.join(details)})" if details else str(error["message"])


def status_error(
    status: int, body: Any, headers: Mapping[str, str] | None = None, secrets: Iterable[str] = ()
) -> AsyncstopError:
    """The exception for an HTTP status and its body: bytes, a string or an object."""
    message = quote(explain(body), secrets)
    text = f"The server answered {status}: {message or 'no reason given'}"
    if is_transient(status) and "insufficient_quota" not in message:
        wait = _retry_after(headers or {})
        if wait is None and (said := _BODY_DELAY.search(str(body))):  # Gemini.
            wait = float(said[1] or said[2])
        return TransientError(text, status=status, retry_after=wait)
    if status == 400 and _NO_CREDIT.search(message):
        return SetupError(text, status=402)
    if 300 <= status < 400:
        hint = "Redirects are not followed; use the final address as the base URL."
    else:
        hint = _HINTS.get(status, "")
    return SetupError(f"{text.rstrip('.')}. {hint}".rstrip(), status=status)


def in_stream_error(error: Any, *, has_output: bool, secrets: Iterable[str]) -> AsyncstopError:
    """The exception for an error inside a 200. Before any output, it is treated as its status."""
    message = quote(explain(error), secrets)
    if has_output:
        return TraceError(f"The server failed in mid-stream: {message}")
    if _NO_SUCH_PATH.search(message):  # LM Studio.
        return SetupError(f"The server answered: {message.rstrip('.')}. {_HINTS[405]}", status=404)
    fields = error if isinstance(error, dict) else {}
    kind = _STATUS_OF_TYPE.get(str(fields.get("type")))
    for status in (fields.get("code"), fields.get("http_status_code"), kind):
        if isinstance(status, int) and 400 <= status < 600:
            return status_error(status, error, None, secrets)
    return TransientError(f"The server failed before the first token: {message}")


def sdk_error(error: Exception, secrets: Iterable[str] = ()) -> AsyncstopError | None:
    """Our exception for an SDK's, if that carries an HTTP error status."""
    status = getattr(error, "status_code", None)
    if not isinstance(status, int) or status < 300:
        return None
    headers = getattr(getattr(error, "response", error), "headers", None)
    return status_error(status, getattr(error, "body", None) or error, headers, secrets)


def header_secrets(headers: Mapping[str, Any]) -> list[str]:
    """The credentials among these headers or options."""
    return [
        value.split()[-1]
        for name, value in headers.items()
        if isinstance(value, str) and value.strip() and _CREDENTIAL.search(name)
    ]


def is_transient(status: int | None) -> bool:
    """Whether the same request may well succeed later."""
    return status is not None and (status in (408, 409, 429) or (status >= 500 and status != 501))


def _retry_after(headers: Mapping[str, str]) -> float | None:
    try:
        if milliseconds := headers.get("retry-after-ms"):
            seconds = float(milliseconds) / 1000
        elif ":" in (value := headers.get("retry-after", "")):
            seconds = max(0.0, parsedate_to_datetime(value).timestamp() - time.time())
        else:
            seconds = float(value)
    except (ValueError, OverflowError):
        return None
    return seconds if seconds >= 0 else None
