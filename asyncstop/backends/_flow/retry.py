"""Sending a trace within its limits, and again after a passing fault."""

import logging
import random
from collections.abc import AsyncGenerator
from functools import partial
from typing import Any

import anyio

from asyncstop._checks import whole
from asyncstop._engine.load import Load, current_load
from asyncstop._wire.faults import TransientError, is_transient
from asyncstop.backends._flow.limits import Limits
from asyncstop.errors import AsyncstopError, SetupError, TraceError
from asyncstop.sources import (
    Chunk,
    DescribedSource,
    Model,
    Source,
    TraceRequest,
    describe,
    wrap_each,
)

log = logging.getLogger("asyncstop.backends")

RETRIES = 3
MAX_RETRY_AFTER = 120.0
CLOSE_TIMEOUT = 5.0


def limited(model: Model, limits: Limits, *, retries: int = RETRIES) -> Model:
    """Put any model under `limits`, with the retries that the network backends have.

    A trace is retried, with the same index and seed, if before any output it raises
    `TransientError`, or a `TraceError` whose status is 408, 409, 429 or 5xx.
    """
    check_options(limits, retries)

    def call(*args: Any, **settings: Any) -> Source:
        return wrap_each(model(*args, **settings), lambda source: govern(source, limits, retries))

    return call


def check_options(limits: Limits | None, retries: int) -> None:
    if limits is not None and not isinstance(limits, Limits):
        raise TypeError(f"limits must be a Limits, not {limits!r}")
    whole("retries", retries, 0)


def govern(source: Source, limits: Limits, retries: int) -> DescribedSource:
    info = describe(source)
    return DescribedSource(partial(_trace, source, limits, retries, info.prompt_tokens or 0), info)


async def _trace(
    source: Source, limits: Limits, retries: int, prompt: int, request: TraceRequest
) -> AsyncGenerator[Chunk | str]:
    metered = limits._metered
    failures = 0.0
    served = limits._served
    load = current_load.get(None) or Load()
    wait = 0.0
    while True:
        needed = not request.speculative
        load.waiting += needed
        try:
            if wait:
                await anyio.sleep(wait)
            permit = await limits._admit(request, prompt, retry=failures > 0)
        finally:
            load.waiting -= needed
            load.changed()
        load.limited += limits._bounded
        request.queued = started = refused = False
        stream = None
        try:
            stream = source(request)
            async for chunk in stream:
                if not started:
                    started = True
                    limits._served += 1
                if metered:
                    permit.count(chunk)
                yield chunk
            return
        except AsyncstopError as error:
            refused = not started and (error.status is not None or isinstance(error, SetupError))
            if started or not _is_worth_retrying(error):
                raise
            wait = getattr(error, "retry_after", None)
            if wait is None or (wait == 0 and failures >= 1):
                wait = min(8.0, 0.5 * 2**failures) * random.uniform(0.5, 1)
            if wait > MAX_RETRY_AFTER:
                raise
            if error.status == 429:
                limits._pause(wait)
            # A server that is serving others is busy, not broken, and earns more patience.
            busy = error.status in (429, 503) and limits._served > served
            served = limits._served
            failures += 0.125 if busy else 1
            if failures > retries:
                raise
            log.info("Retrying trace %d in %.1f s. %s", request.index, wait, error)
            if error.status == 429:
                wait = 0  # It waits out the pause at the front of the queue.
        finally:
            try:
                await close(stream)
            finally:
                permit.release(refused=refused)
                load.limited -= limits._bounded
                load.unhindered += started and not limits._bounded
                load.spent += permit._cost
        request.queued = True


def _is_worth_retrying(error: AsyncstopError) -> bool:
    return isinstance(error, TransientError) or (
        isinstance(error, TraceError) and is_transient(error.status)
    )


async def close(stream: object) -> None:
    """Close a stream by whichever of the usual names it has, even under a cancelled scope."""
    if method := getattr(stream, "aclose", None) or getattr(stream, "close", None):
        if isinstance(stream, AsyncGenerator):
            # No scope here: one that the generator holds open must be left before ours is.
            await stream.aclose()
            return
        with anyio.move_on_after(CLOSE_TIMEOUT, shield=True):
            if hasattr(closing := method(), "__await__"):
                await closing
