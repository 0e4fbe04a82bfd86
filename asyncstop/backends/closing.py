"""Closing a stream, whichever library it came from."""

from collections.abc import AsyncGenerator

import anyio

CLOSE_TIMEOUT = 5.0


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
