"""Who may use the gateway: holders of its key or, with no key, programs on this machine."""

import hashlib
import hmac
import ipaddress

from aiohttp import web

from asyncstop._wire.serving import ApiError

KEY_VARIABLE = "ASYNCSTOP_API_KEY"


class Access:
    """Checks each request to a gateway that listens on `host`.

    Raises:
        ValueError: Other machines could reach `host`, and there is no key.
    """

    def __init__(self, host: str, key: str | None) -> None:
        key = (key or "").strip()
        if not key and not _is_loopback(host):
            raise ValueError(
                f"other machines could reach {host!r}, so the gateway needs a key: "
                f"set {KEY_VARIABLE}, or listen on 127.0.0.1"
            )
        self._digest = _digest(key) if key else None

    def check(self, request: web.Request) -> None:
        """Raise `ApiError` unless `request` may go on."""
        if self._digest is None:
            _refuse_web_pages(request)
        elif request.path != "/health":
            scheme, _, offered = request.headers.get("Authorization", "").partition(" ")
            keys = (offered if scheme.lower() == "bearer" else "", request.headers.get("X-Api-Key"))
            if not any(hmac.compare_digest(_digest(key or ""), self._digest) for key in keys):
                message = (
                    "Missing or incorrect API key. Send it as 'Authorization: Bearer KEY' or "
                    "'X-Api-Key: KEY'."
                )
                challenge = {"WWW-Authenticate": "Bearer"}
                raise ApiError(401, "invalid_api_key", message, headers=challenge)


def _refuse_web_pages(request: web.Request) -> None:
    """Any page in the user's browser can send to loopback, and so spend the upstream key.

    The browser then names the page in Origin. A page that has pointed its own domain at 127.0.0.1
    is no longer cross-origin, but its domain is in Host.
    """
    host = request.headers.get("Host", "localhost")
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    if "Origin" in request.headers or not _is_loopback(name):
        message = (
            "With no key, the gateway refuses web pages (an Origin header) and any Host but "
            f"localhost or a loopback address. Set {KEY_VARIABLE} to lift this."
        )
        raise ApiError(403, "not_local", message)


def _is_loopback(host: str) -> bool:
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _digest(key: str) -> bytes:
    """Digests are all one length, so comparing them does not give away the key's."""
    return hashlib.sha256(key.strip().encode(errors="surrogateescape")).digest()
