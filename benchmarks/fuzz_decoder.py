"""Fuzzes the wire decoder: bad bytes give our own error, never a hang or a wrong vote.

Needs ``pip install atheris``.
Run as ``python -m benchmarks.fuzz_decoder -max_total_time=120``.
"""

import json
import re
import sys
import tempfile
from pathlib import Path


def outcome(pieces):
    """What the decoder makes of `pieces`: its text and finish reason, or None for our error."""
    from asyncstop._wire.chat_client import ChatDecoder
    from asyncstop.errors import AsyncstopError

    decoder, chunks = ChatDecoder(), []
    for piece in pieces:
        chunks += [] if decoder.done else decoder.feed(piece)
    try:
        chunks += decoder.end()
    except AsyncstopError as error:
        str(error).encode()
        return None
    text = "".join(chunk.text for chunk in chunks)
    text.encode()
    reason = chunks[-1].finish_reason
    return None if reason in ("tool_calls", "refusal") else (text, reason)


def reference(stream):
    """The text of a stream by the plainest reading of the standard, with `re` and `json`."""
    stream = stream.lstrip(b" \t\r\n\xef\xbb\xbf")
    blocks = re.sub(rb"\r\n?", b"\n", stream).split(b"\n\n")
    events = [b"\n".join(re.findall(rb"(?m)^data:(.*)", block)).strip() for block in blocks]
    text = ""
    for data in [stream] if stream.startswith(b"{") else filter(None, events):
        try:
            event = json.loads(data.decode(errors="replace"), strict=False)
        except ValueError:
            break
        choices = event.get("choices") or []
        for choice in (each for each in choices if not each.get("index")):
            delta = choice.get("message") if choice.get("delta") is None else choice["delta"]
            content = (delta or {}).get("content")
            if isinstance(content, list):
                content = "".join(part.get("text") or "" for part in content)
            text += content or choice.get("text") or ""
    return text


def check(data):
    step, stream = 1 + data[0] if data else 1, data[1:]
    whole = outcome([stream])
    assert whole == outcome(stream[at : at + step] for at in range(0, len(stream), step))
    assert whole is None or whole[0] == reference(stream)


def main():
    import atheris

    with atheris.instrument_imports(include=["asyncstop._wire"]):
        from tests.backends.test_wire import DIALECTS, STOP, call, sse

    seeds = [stream for stream, *_ in DIALECTS.values()] + [sse(call('{"a":1.0}', "f"), STOP)]
    with tempfile.TemporaryDirectory() as corpus:
        for number, stream in enumerate(seeds):
            Path(corpus, str(number)).write_bytes(b"\x06" + stream)
        atheris.Setup([*sys.argv, "-timeout=5", corpus], check)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
