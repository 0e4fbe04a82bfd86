"""The memory that bodies share, and uploads that never end."""

import asyncio
import json
from contextlib import AsyncExitStack, asynccontextmanager

from asyncstop.testing import Reply
from tests.gateway.support import stack

MIB = 2**20


def prompt(size):
    return [{"role": "user", "content": "x" * size}]


@asynccontextmanager
async def stalled_upload(s, sent):
    """Announce a large body, and send only `sent` bytes of it. Gives the connection's reader."""
    port = int(s.gateway.url.split(":")[2].removesuffix("/v1"))
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    head = "POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\n"
    head += f"Content-Type: application/json\r\nContent-Length: {15 * MIB}\r\n\r\n"
    writer.write(head.encode() + b" " * sent)
    try:
        await writer.drain()
        yield reader
    finally:
        writer.transport.abort()


async def until_holding(s, least):
    async with asyncio.timeout(20):
        while (await s.metrics())["asyncstop_body_bytes",] < least:
            pass


async def test_stalled_uploads_take_no_places():
    async with stack("Hello!", max_requests=1) as s, AsyncExitStack() as uploads:
        for _ in range(5):
            await uploads.enter_async_context(stalled_upload(s, 1))
        await until_holding(s, 5 * 2**15)
        assert (await s.metrics())["asyncstop_body_bytes",] < MIB
        assert (await s.chat()).status == 200


async def test_a_stalled_upload_gives_its_memory_to_a_real_request():
    async with stack("Hello!", max_memory=8 * MIB) as s, stalled_upload(s, MIB) as stalled:
        await until_holding(s, 3 * MIB)
        assert (await s.chat(messages=prompt(MIB))).status == 200
        assert b" 429 " in await stalled.readline()
        assert (await s.metrics())["asyncstop_body_bytes",] == 0


async def test_large_requests_are_shed_while_small_ones_still_get_in():
    release = asyncio.Event()

    def reply(got):
        return Reply("Hello!", hold=len(json.dumps(got.body)) > MIB and release)

    async with stack(reply, max_memory=8 * MIB) as s:
        held = asyncio.ensure_future(s.chat(messages=prompt(MIB)))
        await s.upstream.until(lambda: s.upstream.open)
        refused = await s.chat(messages=prompt(MIB))
        assert (refused.status, refused.error["code"]) == (429, "gateway_busy")
        assert "Retry-After" in refused.headers
        assert (await s.chat()).status == 200
        release.set()
        assert [(await held).status, (await s.chat(messages=prompt(MIB))).status] == [200, 200]


async def test_a_request_that_could_never_fit_is_not_told_to_retry():
    """One wide character makes Python store the whole text at four bytes a character."""
    async with stack("Hello!", max_memory=8 * MIB) as s:
        wide = [{"role": "user", "content": "x" * MIB + "\N{GRINNING FACE}"}]
        assert (await s.chat(messages=wide)).status == 413
