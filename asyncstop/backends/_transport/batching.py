"""Reading a long stream a few tokens at a time, while the process has many."""

import asyncio
from time import monotonic

import aiohttp

BUSY = 48
"""With no more streams open than this, as in one vote, each token is read as it comes."""

PAUSE = 0.1
_AFTER = 1.0
_BACKLOG = 2**15


class Batching:
    """Pauses between the reads of one stream, since waking for a token costs more than the token.

    The end of the response cuts a pause short, so a finished reply is never late. Only a drop can
    be, by `PAUSE` seconds at most, and never in a trace's first second.
    """

    def __init__(self, content: aiohttp.StreamReader) -> None:
        self._content = content
        self._loop = asyncio.get_running_loop()
        self._begins_at = 0.0
        self._pause: asyncio.Future[None] | None = None
        content.on_eof(self._end_pause)

    def is_due(self, size: int) -> bool:
        """Whether to pause after a read of `size` bytes. A large one means that we are behind."""
        now = monotonic()
        self._begins_at = self._begins_at or now + _AFTER
        return now > self._begins_at and size < _BACKLOG and not self._content.is_eof()

    async def pause(self) -> None:
        self._pause = self._loop.create_future()
        timer = self._loop.call_later(PAUSE, self._end_pause)
        try:
            await self._pause
        finally:
            timer.cancel()

    def _end_pause(self) -> None:
        if self._pause and not self._pause.done():
            self._pause.set_result(None)
