"""Turning a server's failure into one of our exceptions, with no secret in its message."""

import re
import time
from collections.abc import Callable, Iterable, Mapping
from email.utils import parsedate_to_datetime
from typing import Any

import msgspec

from asyncstop.errors import (
    AsyncstopError,
    Scope,
    SetupError,
    TraceError,
    TransientError,
    code_for,
    status_for,
)

_CONTROLS = re.compile(r"[\s\x00-\x1f\x7f-\x9f]+")
_CREDENTIAL = re.compile("auth|key|token|secret|sig", re.IGNORECASE)
# Catches keys that we were not given, such as one inside a user's own function.
_KEY_SHAPED = re.compile(r"\bsk-[\w-]{12,}|(?<=Bearer )[\w.~+/=-]{12,}")
_BODY_DELAY = re.compile(r"""retry_?Delay\W{1,6}(\d+(?:\.\d+)?)s|retry in (\d+(?:\.\d+)?)s""", re.I)
_NO_SUCH_PATH = re.compile("unexpected endpoint", re.IGNORECASE)
# Matched by class name, because an SDK may use httpx, httpx2 or aiohttp.
_UNREACHABLE = {"ConnectError", "ConnectTimeout", "ClientConnectorError", "UnsupportedProtocol"}
_HINTS = {
    401: "Check the API key.",
    404: "Check the model's name and the base URL, which usually ends in /v1.",
    405: "Check the base URL, which usually ends in /v1.",
}


def quote(text: object, secrets: Iterable[str] = ()) -> str:
    """A server's message as one short printable line, with secrets redacted."""
    line = str(text)
    for secret in secrets:
        # Short placeholder keys such as "x" or "EMPTY" are redacted only as entire words.
        pattern = re.escape(secret) if len(secret) >= 8 else rf"(?<!\w){re.escape(secret)}(?!\w)"
        line = re.sub(pattern, "[hidden]", line) if secret else line
    line = _CONTROLS.sub(" ", _KEY_SHAPED.sub("[hidden]", line)).strip()
    return line if len(line) <= 500 else line[:500] + "…"


def status_error(
    status: int, body: Any, headers: Mapping[str, str] | None = None, secrets: Iterable[str] = ()
) -> AsyncstopError:
    """The exception for an HTTP status and its body: bytes, a string or an object."""
    fields, headers = _fields_of(body), headers or {}
    message = _message_of(fields)
    code = code_for(status, _codes_of(fields), message)
    text = f"The server answered {status}: {quote(message, secrets) or 'no reason given'}"
    wait, should_retry = _retry_after(headers), headers.get("x-should-retry")
    if status == 402 and wait is not None:  # OpenRouter, while too much is in flight.
        return TransientError(text, status=status, retry_after=wait)
    error = TraceError(text, status=status, code=code)
    if code is None and should_retry != "false" and (error.retryable or should_retry == "true"):
        if wait is None and (said := _BODY_DELAY.search(str(body))):  # Gemini.
            wait = float(said[1] or said[2])
        return TransientError(text, status=status, retry_after=wait)
    if code == "invalid_sample" or (code is None and error.retryable):
        error.scope, error.retryable = Scope.SAMPLE, False
        return error
    if status == 400:  # Some vendors report the account's problems as a bad request.
        status = {"insufficient_quota": 402, "invalid_credentials": 401}.get(code or "", status)
    if 300 <= status < 400:
        hint = "Redirects are not followed; use the final address as the base URL."
    else:
        hint = _HINTS.get(status, "")
    code = code or ("insufficient_quota" if status == 402 else None)
    return SetupError(f"{text.rstrip('.')}. {hint}".rstrip(), status=status, code=code)


def in_stream_error(error: Any, *, has_output: bool, secrets: Iterable[str]) -> AsyncstopError:
    """The exception for an error inside a 200. Before any output, it is treated as its status."""
    fields = _fields_of(error)
    message, codes = quote(_message_of(fields), secrets), _codes_of(fields)
    if has_output:
        code = code_for(None, codes, message)
        return TraceError(f"The server failed in mid-stream: {message}", code=code)
    if _NO_SUCH_PATH.search(message):  # LM Studio.
        return SetupError(f"The server answered: {message.rstrip('.')}. {_HINTS[405]}", status=404)
    for status in (
        *map(fields.get, ("code", "status_code", "http_status_code")),
        status_for(codes),
    ):
        if isinstance(status, int) and 400 <= status < 600:
            return status_error(status, error, None, secrets)
    return TransientError(f"The server failed before the first token: {message}")


def sdk_error(
    error: Exception,
    secrets: Iterable[str] = (),
    *,
    unreachable: Callable[[str], AsyncstopError] = TransientError,
    has_output: bool = False,
) -> AsyncstopError | None:
    """Our exception for one from a vendor's SDK or a framework; None if it is not about a request.

    Args:
        unreachable: Makes the exception for a server that cannot be connected to, from the reason.
        has_output: Whether the reply had begun.
    """
    causes: list[BaseException] = [error]
    while (cause := causes[-1].__cause__ or causes[-1].__context__) and cause not in causes:
        causes.append(cause)
    # The SDKs of OpenAI, Anthropic and Groq each have classes of the same names.
    names = {kind.__name__ for cause in causes for kind in type(cause).__mro__}
    status = getattr(error, "status_code", None)
    if isinstance(error, AsyncstopError):
        return None
    if "APIError" in names and names & _UNREACHABLE:
        return unreachable(quote(causes[-1], secrets) or "no connection")
    if isinstance(status, int) and status >= 300:
        headers = getattr(getattr(error, "response", error), "headers", None)
        return status_error(status, getattr(error, "body", None) or error, headers, secrets)
    if "APITimeoutError" in names:
        return TraceError("The server did not answer within the client's timeout")
    # The second case is a connection that the client kept from an event loop that has ended.
    if "APIConnectionError" in names or str(causes[-1]) == "Event loop is closed":
        return TransientError("The server hung up", retry_after=0)
    for cause in causes if "APIError" in names else ():
        if isinstance(body := getattr(cause, "body", None), dict):  # An error event in a stream.
            return in_stream_error(body, has_output=has_output, secrets=secrets)
    return None


def header_secrets(headers: Mapping[str, Any]) -> list[str]:
    """The credentials among these headers or options."""
    return [
        value.split()[-1]
        for name, value in headers.items()
        if isinstance(value, str) and value.strip() and _CREDENTIAL.search(name)
    ]


def _fields_of(body: Any) -> dict[str, Any]:
    """An error body as one object, however the vendor has wrapped it."""
    if isinstance(body, bytes):
        try:
            body = msgspec.json.decode(body)
        except (ValueError, RecursionError):
            body = body.decode(errors="replace")
    if isinstance(body, list) and len(body) == 1:  # Gemini.
        body = body[0]
    if isinstance(body, dict):
        body = body.get("error") or body
    if isinstance(body, Exception):  # An SDK's, which may have the body's fields as attributes.
        return {name: getattr(body, name, None) for name in ("code", "type")} | {"message": body}
    return body if isinstance(body, dict) else {"message": body}


def _message_of(fields: dict[str, Any]) -> str:
    if (message := fields.get("message")) is None:
        return str(fields)
    details = [fields.get("param"), fields.get("code")]
    if isinstance(metadata := fields.get("metadata"), dict):  # OpenRouter quotes its provider.
        details.append(metadata.get("raw"))
    detail = ", ".join(each for each in details if isinstance(each, str))
    return f"{message} ({detail})" if detail else str(message)


def _codes_of(fields: dict[str, Any]) -> list[str]:
    """The vendor's codes for the error, the most specific first."""
    details = fields.get("details")
    specific = details.get("error_code") if isinstance(details, dict) else None
    words = (specific, *map(fields.get, ("code", "type", "status")))
    return [word[:100] for word in words if isinstance(word, str)]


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
