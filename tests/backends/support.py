"""Building wire events, and reading a source by hand."""

import json
from contextlib import aclosing

from asyncstop._wire.chat_client import ChatDecoder
from asyncstop._wire.responses_client import ResponsesDecoder
from asyncstop.sources import TraceRequest

DONE = b"data: [DONE]\n\n"


def sse(*events):
    return b"".join(b"data: %b\n\n" % json.dumps(e, ensure_ascii=False).encode() for e in events)


def delta(content=None, *, rows=None, finish=None, **fields):
    """A chat completion chunk."""
    choice = {"index": 0, "delta": {"content": content, **fields}, "finish_reason": finish}
    return {"choices": [choice | {"logprobs": rows and {"content": scored(rows)}}]}


def scored(rows):
    return [
        {"token": "t", "logprob": -0.5, "top_logprobs": [{"token": "c", "logprob": v} for v in row]}
        for row in rows
    ]


def decode(*pieces, **options):
    """The chunks of a chat or Responses stream that comes in these pieces."""
    kind = ResponsesDecoder if b'"response.' in b"".join(pieces) else ChatDecoder
    decoder, chunks = kind(**options), []
    for piece in pieces:
        if not decoder.done:
            chunks += decoder.feed(piece)
    return chunks + decoder.end()


async def read(source, *, index=0, seed=1, **fields):
    async with aclosing(source(TraceRequest(index, seed, **fields))) as stream:
        return [chunk async for chunk in stream]


def text(chunks):
    return "".join(getattr(chunk, "text", chunk) for chunk in chunks)


def rows(chunks):
    return [row for chunk in chunks for row in chunk.top_logprobs or ()]
