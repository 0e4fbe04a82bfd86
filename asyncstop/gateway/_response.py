"""Writing one response: its output, heartbeats while there is none, or an error.

Headers are delayed for as long as is safe, so that an error can still have its own status. That
status says whose fault it was, and details of the operator's setup or account go only to the log.
"""

import asyncio
import logging
import math
import re
import time
from collections.abc import Collection

import msgspec
from aiohttp import web

from asyncstop._wire.serving import ApiError, Encoder, ServedApi
from asyncstop.errors import AsyncstopError, LimitExceeded, LogprobsError, Scope, SetupError

log = logging.getLogger("asyncstop.gateway")

READER_TIMEOUT = 60.0
"""The seconds that a client may leave its response unread before it is disconnected."""

_NEVER_BLOCKS = 2**15  # A transport takes twice this many bytes before it makes a writer wait.
_NO_RETRY = {"X-Should-Retry": "false"}  # The official clients otherwise send again after any 5xx.
_RETRY_SOON = {"Retry-After": "1"}
_SEE_LOG = "The gateway's log has the details."
_ACCOUNT = re.compile(
    r"account|organi[sz]ation|workspace|project|billing|credit|quota|\bplan\b", re.IGNORECASE
)


class ResponseWriter:
    """The response to one request, with its errors in the shape of `api`.

    Attributes:
        encoder: Writes the reply, once the request has been read.
        heartbeat: The most seconds that the connection may be silent.
        unsent: The bytes that the next `send` begins with.
    """

    def __init__(self, request: web.Request, api: ServedApi, heartbeat: float) -> None:
        self.encoder: Encoder | None = None
        self.heartbeat = heartbeat
        self.unsent = b""
        self._request, self._transport, self._api = request, request.transport, api
        self._begun: web.StreamResponse | None = None
        self._sent_at = time.monotonic()

    @property
    def streamed(self) -> bool:
        return self.encoder is not None and self.encoder.streamed

    @property
    def client_left(self) -> bool:
        return self._transport is None or self._transport.is_closing()

    async def send(self, data: bytes = b"") -> None:
        """Send the next bytes of a 200, and wait while the client is behind."""
        data, self.unsent = self.unsent + data, b""
        if not data or not (transport := self._transport):
            return
        self._sent_at = time.monotonic()
        try:
            if self._begun is None:
                self._begun = web.StreamResponse(headers=self._headers())
                await self._begun.prepare(self._request)
            if transport.get_write_buffer_size() + len(data) < _NEVER_BLOCKS:
                await self._begun.write(data)
            else:
                async with asyncio.timeout(READER_TIMEOUT):
                    await self._begun.write(data)
        except (ConnectionError, TimeoutError):
            transport.abort()  # aiohttp then cancels the request.

    async def keep_alive(self) -> float:
        """Send a heartbeat if one is due, and return the seconds until the next.

        Clients skip it. Without it, a proxy might close the connection as idle.
        """
        if (wait := self._sent_at + self.heartbeat - time.monotonic()) > 0:
            return wait
        await self.send(b": voting\n\n" if self.streamed else b"\n")
        return self.heartbeat

    async def finish(self, data: bytes) -> web.StreamResponse:
        """Send the last bytes of a 200."""
        if self._begun or len(self.unsent) + len(data) >= _NEVER_BLOCKS:
            await self.send(data)
        return self._begun or web.Response(body=self.unsent + data, headers=self._headers())

    async def fail(self, error: ApiError) -> web.StreamResponse:
        """Send an error."""
        body = self._api.error_body(error)
        if self._begun is None:
            return web.json_response(body, status=error.status, headers=error.headers)
        if self.encoder and self.streamed:
            return await self.finish(self.encoder.fail(error))
        # The 200 has gone out. Leaving the body unfinished is what makes a client raise.
        await self.send(msgspec.json.encode(body))
        if self._transport:
            self._transport.close()
        return self._begun

    def _headers(self) -> dict[str, str]:
        return {
            "Content-Type": "text/event-stream" if self.streamed else "application/json",
            "Cache-Control": "no-cache",
            "X-Accel-Buffering": "no",  # Otherwise nginx would buffer the heartbeats.
        }


def busy(message: str) -> ApiError:
    """A 429 for a request that the gateway has no room for just now."""
    return ApiError(429, "gateway_busy", message, headers=_RETRY_SOON)


def shutting_down() -> ApiError:
    """A 503, which clients send again, perhaps to another gateway."""
    return ApiError(503, "shutting_down", "The gateway is shutting down.", headers=_RETRY_SOON)


def too_late() -> ApiError:
    """A 504 for a deadline that left nothing to return."""
    message = "The deadline passed before the reply was complete."
    return ApiError(504, "deadline_exceeded", message, headers=_NO_RETRY)


def api_error(error: Exception, request: web.Request) -> ApiError:
    """What the client is told about `error`. Anything that is held back is logged."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, web.HTTPException):
        message = (
            f"Cannot {request.method} {request.path[:200]}. This gateway stores nothing to fetch, "
            "and serves POST /v1/chat/completions, /v1/responses, /v1/messages and /v1/embeddings, "
            "and GET /v1/models, /health and /metrics."
        )
        allow = {"Allow": error.headers["Allow"]} if "Allow" in error.headers else None
        return ApiError(error.status, "unknown_url", message, headers=allow)
    if isinstance(error, AsyncstopError):
        return upstream_error(error)
    log.error("a request failed", exc_info=error)
    return ApiError(500, "internal_error", "The gateway failed. Its log has the cause.")


def upstream_error(error: AsyncstopError, named: Collection[str] = ()) -> ApiError:
    """What the client is told about an upstream's error that has `named` fields of its request."""
    if isinstance(error, SetupError) and error.scope is Scope.PROMPT:
        return _rejection(error, sorted(named))
    log.warning("the upstream failed: %s", error)
    if isinstance(error, LogprobsError):
        # With a status, its message quotes the upstream.
        message = f"The upstream server refused logprobs. {_SEE_LOG}" if error.status else error
        return ApiError(502, "logprobs_unavailable", str(message), headers=_NO_RETRY)
    if error.code == "insufficient_quota":
        whose = "its spending limit" if isinstance(error, LimitExceeded) else "its upstream's quota"
        return ApiError(429, error.code, f"The gateway has reached {whose}.", headers=_NO_RETRY)
    if error.status in (402, 429):
        wait = {"Retry-After": str(math.ceil(min(error.retry_after or 1, 3600)))}
        message = "The upstream server's rate limit was reached."
        return ApiError(429, "upstream_rate_limit", message, headers=wait)
    what = f"answered {error.status}" if error.status else "gave no usable reply"
    if error.status in (401, 403):
        what = "refused the gateway's own credentials; yours are not at fault"
    message = f"The upstream server {what}. {_SEE_LOG}"
    status = error.status if error.status in (503, 504) else 502
    is_permanent = error.scope is Scope.BACKEND and not error.retryable
    return ApiError(status, "upstream_error", message, headers=_NO_RETRY if is_permanent else None)


def _rejection(error: SetupError, named: list[str]) -> ApiError:
    """A 400, which quotes the upstream unless that may describe the operator's account.

    Vendors name the account in a 403, 413 or 429 about a prompt. Nearly every 400 is the client's
    to fix, so it needs the message, and only its words can show that it is about the account.
    """
    code = error.code or "upstream_rejected"
    if error.status in (400, 422, None) and not _ACCOUNT.search(str(error)):
        return ApiError(400, code, str(error))
    log.warning("the upstream rejected a request: %s", error)
    naming = f", naming {', '.join(named)}" if named else ""
    message = f"The upstream server rejected the request{naming}. {_SEE_LOG}"
    return ApiError(400, code, message, param=named[0] if len(named) == 1 else None)
