"""Errors as clients get them: a status that says whose fault it was, and no secret."""

import logging
import math

from aiohttp import web

from asyncstop._wire.serving import ApiError
from asyncstop.backends import LimitExceeded
from asyncstop.errors import AllTracesFailed, AsyncstopError, LogprobsError, SetupError

log = logging.getLogger("asyncstop.gateway")

NO_RETRY = {"X-Should-Retry": "false"}
"""Stops the official clients from sending again, which they otherwise do after any 5xx."""

_RETRY_SOON = {"Retry-After": "1"}


def busy(message: str) -> ApiError:
    """A 429 for a request that the gateway has no room for just now."""
    return ApiError(429, "gateway_busy", message, headers=_RETRY_SOON)


def shutting_down() -> ApiError:
    """A 503, which clients send again, perhaps to another gateway."""
    return ApiError(503, "shutting_down", "The gateway is shutting down.", headers=_RETRY_SOON)


def too_late() -> ApiError:
    """A 504 for a deadline that left nothing to return."""
    message = "The deadline passed before the reply was complete."
    return ApiError(504, "deadline_exceeded", message, headers=NO_RETRY)


def api_error(error: Exception, request: web.Request) -> ApiError:
    """What the client is told about `error`. Anything that is held back is logged."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, web.HTTPException):
        message = (
            f"Cannot {request.method} {request.path[:200]}. This gateway stores nothing, and "
            "serves POST /v1/chat/completions, /v1/responses, /v1/messages and /v1/embeddings, "
            "and GET /v1/models, /health and /metrics."
        )
        allow = {"Allow": error.headers["Allow"]} if "Allow" in error.headers else None
        return ApiError(error.status, "unknown_url", message, headers=allow)
    if isinstance(error, AsyncstopError):
        return _upstream(error)
    log.error("a request failed", exc_info=error)
    return ApiError(500, "internal_error", "The gateway failed. Its log has the cause.")


def _upstream(error: AsyncstopError) -> ApiError:
    # Only the upstream's verdict on the request is passed on, with known secrets already removed.
    # Its other messages can hold its address, the operator's account or a part of the key.
    if isinstance(error, LogprobsError):
        return ApiError(502, "logprobs_unavailable", str(error), headers=NO_RETRY)
    if error.status in (400, 413, 422):
        code = "context_length_exceeded" if "context_length_exceeded" in str(error) else None
        return ApiError(400, code or "upstream_rejected", str(error))
    log.warning("the upstream failed: %s", error)
    hopeless = NO_RETRY if isinstance(error, SetupError) else None
    if isinstance(error, LimitExceeded) and error.status == 402:
        message = "The gateway has reached its spending limit."
        return ApiError(429, "insufficient_quota", message, headers=NO_RETRY)
    if error.status == 429:
        cause = error.__cause__ if isinstance(error, AllTracesFailed) else error
        wait = math.ceil(min(getattr(cause, "retry_after", None) or 1, 3600))
        message = "The upstream server's rate limit or quota was reached."
        return ApiError(429, "upstream_rate_limit", message, headers={"Retry-After": str(wait)})
    what = f"answered {error.status}" if error.status else "gave no usable reply"
    if error.status in (401, 403):
        what = "refused the gateway's own credentials; yours are not at fault"
    message = f"The upstream server {what}. The gateway's log has the details."
    status = error.status if error.status in (503, 504) else 502
    return ApiError(status, "upstream_error", message, headers=hopeless)
