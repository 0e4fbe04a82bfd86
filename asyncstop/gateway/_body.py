"""Reading a request's JSON, within limits on its size, its upload time and shared memory."""

import asyncio
import gc
import sys
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import msgspec
from aiohttp import web

from asyncstop._wire.api import Json
from asyncstop._wire.serving import ApiError, invalid
from asyncstop.gateway._response import busy

MAX_DEPTH = 64
MAX_VALUES = 500_000
"""The most JSON values in a body. Each costs far more memory once decoded than as bytes."""

UPLOAD_TIMEOUT = 60.0
"""The seconds that a body may take to arrive."""

_CONNECTION = 2**15
"""The memory charged to every request apart from its body, in bytes."""

_COPIES = 3
"""A prompt is held as it was decoded, as the backend's own copy, and as the bytes to send."""

_ITEM_OVERHEAD = 1024
"""The bytes that a kept item's Python objects take beyond its JSON."""


@dataclass(slots=True, eq=False)
class Claim:
    """One request's share of a `Memory`.

    Attributes:
        evict: Aborts its upload; None once the upload is complete.
    """

    size: int = 0
    evict: Callable[[], None] | None = None
    began: float = field(default_factory=time.monotonic)

    def byte_seconds(self) -> float:
        """The bytes held times the seconds spent uploading; 0 once the upload is complete."""
        return self.size * (time.monotonic() - self.began) if self.evict else 0.0


class Memory:
    """The bytes that requests' bodies may take, in all.

    A request may take half of what the others leave, so large ones never shut out small ones. An
    upload is charged for the bytes received, not for its Content-Length, and it is aborted if a
    quicker one needs its memory. So stalled uploads cannot block others.
    """

    def __init__(self, limit: int) -> None:
        self.used = 0
        self._limit = limit
        self._claims: set[Claim] = set()
        self._uncollected = 0

    @contextmanager
    def claim(self) -> Iterator[Claim]:
        """A claim that is released when the block ends."""
        self._claims.add(claim := Claim())
        try:
            yield claim
        finally:
            self._claims.remove(claim)
            self._release(claim)

    def resize(self, claim: Claim, size: int) -> None:
        """Make `claim` this large, or raise `ApiError`."""
        if 2 * size > self._limit:
            message = f"The request would take {size:,} bytes, over half of the gateway's memory."
            raise ApiError(413, "request_too_large", message)
        if (short := self.used - claim.size + 2 * size - self._limit) > 0:
            self._make_room(short, claim)
        self.used += size - claim.size
        claim.size = size

    def _make_room(self, short: int, claim: Claim) -> None:
        own = claim.byte_seconds()
        slower = [other for other in self._claims - {claim} if other.byte_seconds() > own]
        if sum(other.size for other in slower) < short:
            raise _out_of_memory()
        for other in sorted(slower, key=Claim.byte_seconds, reverse=True):
            if short > 0 and other.evict:
                other.evict()
                short -= other.size
                self._release(other)

    def _release(self, claim: Claim) -> None:
        self.used -= claim.size
        self._uncollected += max(0, claim.size - _CONNECTION)
        claim.size, claim.evict = 0, None
        # Runs and errors keep their prompts in reference cycles, and Python's collector counts
        # objects, not bytes. So it is run by hand, once the request's tasks have ended.
        if self._uncollected > self._limit / 8:
            self._uncollected = 0
            asyncio.get_running_loop().call_later(0.01, gc.collect)


class RecentItems:
    """The latest `limit` bytes of the Responses API's output, for requests that refer to it by id.

    Vercel's AI SDK sends an ``item_reference`` in place of each earlier reply, unless it is told
    not to. Item ids are random, so only a client that received an item can refer to it.
    """

    def __init__(self, limit: int) -> None:
        self._free = limit
        self._items: OrderedDict[str, tuple[Json, int]] = OrderedDict()

    def keep(self, items: list[Json]) -> None:
        for item in items:
            size = _ITEM_OVERHEAD + len(msgspec.json.encode(item))
            self._items[item["id"]] = (item, size)
            self._free -= size
        while self._free < 0:
            _, (_, size) = self._items.popitem(last=False)
            self._free += size

    def resolve(self, body: Json) -> None:
        """Replace each reference in a request's `input` by its item, if that is still here."""
        entries = body.get("input")
        for position, entry in enumerate(entries if isinstance(entries, list) else ()):
            match entry:
                case {"id": str(item_id), **rest} if item_id in self._items:
                    if not rest or rest.get("type") == "item_reference":
                        self._items.move_to_end(item_id)
                        body["input"][position], _ = self._items[item_id]


async def read_json(request: web.Request, memory: Memory, claim: Claim, items: RecentItems) -> Json:
    """The request's body with the `items` that it refers to, or raise `ApiError`.

    `claim` is grown to cover serving it.
    """
    # A web page can post the types of HTML forms without the browser asking us first.
    if request.content_type != "application/json":
        raise ApiError(415, "unsupported_media_type", "Send 'Content-Type: application/json'.")
    body = _decode(await _receive(request, memory, claim))
    items.resolve(body)
    memory.resize(claim, _CONNECTION + _COPIES * _decoded_size(body))
    return body


async def _receive(request: web.Request, memory: Memory, claim: Claim) -> bytes:
    pieces: list[bytes] = []
    size, limit = 0, request.client_max_size

    def evict() -> None:
        pieces.clear()  # At once, since its memory has been given to another.
        if not timeout.expired():
            timeout.reschedule(0)

    claim.evict = evict
    try:
        async with asyncio.timeout(UPLOAD_TIMEOUT) as timeout:
            while claim.evict is not None:
                if max(request.content_length or 0, size) > limit:
                    raise ApiError(413, "request_too_large", f"The body is over {limit:,} bytes.")
                memory.resize(claim, _CONNECTION + _COPIES * size)
                if request.content.at_eof():
                    return b"".join(pieces)
                pieces.append(await request.content.readany())
                size += len(pieces[-1])
    except web.RequestPayloadError:
        raise invalid("The body does not match its Content-Encoding or its length.") from None
    except TimeoutError:
        if claim.evict is not None:
            message = f"The body took over {UPLOAD_TIMEOUT:g} seconds to arrive."
            raise ApiError(408, "request_timeout", message) from None
    finally:
        claim.evict = None
        pieces.clear()  # An error's traceback would keep them.
    raise _out_of_memory()


def _decode(data: bytes) -> Json:
    # Brackets inside strings count too, hence the slack: this only keeps decoding itself quick.
    if data.count(b"[") + data.count(b"{") > 2 * MAX_VALUES:
        raise _too_many_values()
    try:
        return msgspec.json.decode(data, type=dict[str, Any])
    except RecursionError:
        raise _too_deep() from None
    except ValueError as error:
        raise invalid(f"The body is not a JSON object: {error}") from None


def _decoded_size(body: Json) -> int:
    """The bytes that `body` takes. It raises `ApiError` past the limits of depth and of values."""
    level: list[Any] = [body]
    values = size = 0
    for _ in range(MAX_DEPTH):
        if (values := values + sum(map(len, level))) > MAX_VALUES:
            raise _too_many_values()
        items = [item for each in level for item in (each.values() if type(each) is dict else each)]
        keys = [key for each in level if type(each) is dict for key in each]
        size += sum(map(sys.getsizeof, items)) + sum(map(len, keys))
        level = [item for item in items if type(item) in (dict, list)]
        if not level:
            return size
    raise _too_deep()


def _too_many_values() -> ApiError:
    return ApiError(413, "request_too_large", f"The body has over {MAX_VALUES:,} JSON values.")


def _too_deep() -> ApiError:
    return invalid(f"The body is nested over {MAX_DEPTH} levels deep.")


def _out_of_memory() -> ApiError:
    return busy("The gateway has no memory to spare for this request.")
