"""The decoder, on every dialect that servers are known to send."""

import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from asyncstop._wire.chat_client import ChatDecoder
from asyncstop._wire.decoder import MAX_EVENT_BYTES
from asyncstop.backends import TransientError, canonical_tool_calls
from asyncstop.errors import SetupError, TraceError
from tests.backends.support import DONE, decode, delta, rows, scored, sse, text

A, B = [-0.1, -2.0], [-3.0, -0.2]
STOP = delta(finish="stop")
USAGE = {"choices": [], "usage": {"prompt_tokens": 7, "completion_tokens": 2}}


def choice(**fields):
    return {"choices": [{"index": 0, **fields}]}


def legacy(piece, row, finish=None):
    top = {f"t{rank}": value for rank, value in enumerate(row)}
    logprobs = {"tokens": [piece], "token_logprobs": [row[0]], "top_logprobs": [top]}
    return choice(text=piece, logprobs=logprobs, finish_reason=finish)


def together(piece, row, finish=None):
    top = {f"t{rank}": value for rank, value in enumerate(row)}
    return choice(delta={"content": piece}, logprobs=-0.1, top_logprobs=top, finish_reason=finish)


# Each says "ab"; the value is the stream, its reasoning and its rows.
DIALECTS = {
    "openai": (
        sse(delta("", role="assistant"), delta("a", rows=[A]), delta("b", rows=[[-9999.0]]))
        + sse(STOP, USAGE)
        + DONE,
        "",
        [A, [-9999.0]],
    ),
    "openai legacy": (sse(legacy("a", A), legacy("b", B, "stop")) + DONE, "", [A, B]),
    "openai responses": (
        b"event: response.created\n"
        + sse(
            {"type": "response.created", "response": {"usage": None, "error": None}},
            {"type": "response.reasoning_summary_text.delta", "delta": "hm"},
            {"type": "response.output_text.delta", "delta": "a", "logprobs": scored([A])},
            {"type": "response.output_text.delta", "delta": "b", "logprobs": [{"token": "b"}]},
            {"type": "response.output_text.done", "text": "ab", "logprobs": scored([A, B])},
            {"type": "response.completed", "response": {"usage": {"input_tokens": 7}}},
        ),
        "hm",
        [A, []],
    ),
    "azure": (
        sse({"choices": [], "prompt_filter_results": [{}]}, delta("a", rows=[A]))
        + sse(choice(content_filter_results={}), delta("b", rows=[B]), STOP, choice())
        + DONE,
        "",
        [A, B],
    ),
    "vllm": (
        b": keep-alive\n\n"
        + sse(delta(reasoning="h", rows=[B]), delta("a", reasoning="m", rows=[A, [None, -1.0]]))
        + sse(delta(rows=[A]), delta("b", rows=[B], finish="stop"))
        + DONE,
        "hm",
        [B, A, [None, -1.0], A, B],
    ),
    "sglang": (
        sse(delta(reasoning_content="hm", rows=[A, B], finish=""), delta("ab", finish=""))
        + sse(delta(rows=[[-0.1, -3.4e38]]), STOP)
        + DONE,
        "hm",
        [A, B, [-0.1, -3.4e38]],
    ),
    "llama-server completions": (
        sse(choice(text="a", logprobs={"content": scored([A])}))
        + sse(choice(text="b", logprobs=None, finish_reason="stop"))
        + DONE,
        "",
        [A],
    ),
    "ollama": (sse(delta("", reasoning="hm"), delta("ab", rows=[A]), STOP) + DONE, "hm", [A]),
    "tgi": (
        b":\n\n" + sse(delta("a", rows=[A]), delta("b", rows=[B], finish="eos_token")),
        "",
        [A, B],
    ),
    "openrouter": (
        b": OPENROUTER PROCESSING\n\n" + sse(delta("ab"), STOP, USAGE | STOP) + DONE,
        "",
        [],
    ),
    "deepseek": (
        sse(choice(delta={"reasoning_content": "hm"}, logprobs={"reasoning_content": scored([A])}))
        + sse(USAGE | delta("ab", rows=[B], finish="stop"))
        + DONE,
        "hm",
        [A, B],
    ),
    "together": (sse(together("a", A), together("b", B, "eos")) + DONE, "", [A, B]),
    "fireworks": (
        sse(choice(delta={"content": "ab"}, logprobs={"content": [scored([A])[0] | {"x": 1}]}))
        + sse(STOP),
        "",
        [A],
    ),
    "groq": (sse(delta("ab"), STOP | {"x_groq": {"usage": USAGE["usage"]}}) + DONE, "", []),
    "gemini": (sse(USAGE | delta("ab", role="assistant", finish="stop")) + DONE, "", []),
    "both reasoning fields": (
        sse(delta(reasoning="hm", reasoning_content="hm"), delta("ab"), STOP),
        "hm",
        [],
    ),
    "empty and multi-line data": (
        b'\xef\xbb\xbfdata:\n\ndata:{"choices":\nid: 1\ndata: [{"delta":{"content":"ab"}}]}\n\n'
        + sse(STOP).rstrip(),
        "",
        [],
    ),
    "not streamed": (
        json.dumps(choice(message={"content": "ab"}, finish_reason="stop"), indent=1).encode(),
        "",
        [],
    ),
}


@pytest.mark.parametrize("newline", [b"\n", b"\r\n", b"\r"])
@pytest.mark.parametrize("name", DIALECTS)
def test_dialect(name, newline):
    """Each server's stream reads the same whole, byte by byte, and with any line ending."""
    stream, reasoning, expected = DIALECTS[name]
    stream = stream.replace(b"\n", newline)
    for chunks in (decode(stream), decode(*(bytes([byte]) for byte in stream))):
        assert text(chunks) == "ab"
        assert "".join(chunk.reasoning for chunk in chunks) == reasoning
        assert rows(chunks) == expected
        assert [bool(chunk.finish_reason) for chunk in chunks].count(True) == 1


@given(st.lists(st.text() | st.just("\u2028\u0085\r\n"), max_size=6), st.data())
def test_any_text_survives_any_split(pieces, data):
    """Reads may end anywhere, even within a character, and only CR and LF end a line."""
    stream = sse(*(delta(piece, rows=[A]) for piece in pieces), STOP).replace(b"\n", b"\r\n")
    cuts = sorted(data.draw(st.sets(st.integers(1, len(stream) - 1))))
    chunks = decode(*(stream[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)))
    assert text(chunks) == "".join(pieces)
    assert sum(chunk.count() for chunk in chunks) == len(pieces)


def test_one_read_is_one_chunk_of_each_kind():
    """Events merge, but unscored reasoning stays apart from a scored answer."""
    thought, answer = delta(reasoning="x"), delta("y", rows=[A])
    first, second, _ = decode(sse(thought, thought, answer, answer, STOP))
    assert (first.reasoning, first.top_logprobs, first.count()) == ("xx", None, 2)
    assert (second.text, second.top_logprobs, second.logprobs) == ("yy", [A, A], [-0.5, -0.5])


def test_non_finite_logprobs_are_passed_on():
    """NaN and -Infinity, which strict JSON forbids, do not fail a trace."""
    (row,) = rows(decode(sse(delta("a", rows=[[-1, -math.inf, math.nan]]), STOP)))
    assert row[:2] == [-1, -math.inf]
    assert math.isnan(row[2])


def test_usage():
    """The server's counts are passed on, except for zeros that only hold a place."""
    assert (
        decode(sse(STOP, USAGE))[-1].prompt_tokens,
        decode(sse(STOP, USAGE))[-1].output_tokens,
    ) == (7, 2)
    zero = {"usage": {"prompt_tokens": 0, "completion_tokens": 0}}
    assert {chunk.output_tokens for chunk in decode(sse(delta("a") | zero, STOP))} == {None}


@pytest.mark.parametrize(
    ("ending", "message"),
    [
        (b"", "no finish reason"),
        (DONE, "no finish reason"),
        (sse(delta(""), delta(finish="")), "no finish reason"),
        (sse(STOP)[:-20], "bad event"),
        (b"data: {oops}\n\n" + sse(STOP), "bad event"),
        (b"data: " + b'{"error":' * 100_000 + b"\n\n" + sse(STOP), "bad event"),
        (b'data: {"choices":[{"text":"\xff"}]}\n\n' + sse(STOP), "bad event"),
        (b'data: {"choices":[{"text":"\\ud800"}]}\n\n' + sse(STOP), "bad event"),
        (sse({"error": {"message": "boom", "code": 400}}) + DONE, "boom"),
        (sse({"error": "boom"}, STOP), "boom"),
        (sse(STOP, {"error": "boom"}), "boom"),
        (sse({"object": "error", "message": "boom"}, STOP), "boom"),
        (sse(STOP | {"x_groq": {"error": "boom"}}), "boom"),
    ],
    ids=range(13),
)
def test_a_bad_ending_fails_but_keeps_its_output(ending, message):
    """A reply that does not end well raises, after giving up the tokens that it had."""
    decoder = ChatDecoder()
    assert text(decoder.feed(sse(delta("a")) + ending)) == "a"
    with pytest.raises(TraceError, match=message) as raised:
        decoder.end()
    assert not isinstance(raised.value, TransientError)


@pytest.mark.parametrize(
    ("stream", "reason"),
    [
        (sse(delta(finish="length"), STOP), "length"),
        (sse(STOP, choice(finish_reason="content_filter")), "content_filter"),
        (sse(delta(refusal="No."), STOP), "refusal"),
        (sse(STOP, USAGE)[:-9], "stop"),
        (sse({"type": "response.incomplete", "response": {}}), "error"),
    ],
    ids=range(5),
)
def test_finish_reason(stream, reason):
    """Of several finish reasons the worst one stands, and lost usage does no harm."""
    assert decode(stream)[-1].finish_reason == reason


@pytest.mark.parametrize(("code", "kind"), [(503, TransientError), (400, SetupError)])
def test_an_error_as_the_first_event_is_like_its_status(code, kind):
    """An error inside a 200, before any token, is retried or final as its code says."""
    with pytest.raises(kind) as raised:
        decode(sse(delta(role="assistant"), {"error": {"message": "no", "code": code}}))
    assert raised.value.status == code


@pytest.mark.parametrize(
    "piece", [b"x" * 2**20, b"data: " + b"x" * 2**20 + b"\n", b"{" * 2**20], ids=range(3)
)
def test_an_endless_event_is_refused(piece):
    """An endless line, event or document fails at the size limit."""
    with pytest.raises(TraceError, match="32 MiB"):
        decode(*[piece] * (MAX_EVENT_BYTES // 2**20 + 1))


def call(arguments, name=None, index=0, **fields):
    function = {"name": name, "arguments": arguments}
    return delta(tool_calls=[{"index": index, "function": function, **fields}])


def test_endless_tool_arguments_are_refused():
    """Output that is held until the end of the turn has a limit too."""
    with pytest.raises(TraceError, match="16,000,000 characters"):
        decode(*[sse(call("x" * 2**20, "f"))] * 17)


def test_equal_tool_calls_give_equal_text():
    """Prose, ids, spacing and order do not split a vote, and the payload keeps them."""
    end = delta(finish="tool_calls")
    one = sse(delta("Let me look."), call('{"b": 2.0,', "f", id="1"), call("", "g", 1, id="2"))
    one = decode(one, sse(call(' "a": "é"}'), end), tools=True)
    two = sse(call("{}", "g", None, id="8"), call({"a": "é", "b": 2}, "f", None, id="9"), STOP)
    assert text(one) == text(decode(two, tools=True))
    assert text(one) == '[{"arguments":{"a":"é","b":2},"name":"f"},{"arguments":{},"name":"g"}]'
    assert text(one) == canonical_tool_calls([("g", None), ("f", {"b": 2, "a": "é"})])
    assert one[-1].payload["content"] == "Let me look."
    assert one[-1].payload["tool_calls"][0] == {
        "id": "1",
        "type": "function",
        "function": {"name": "f", "arguments": '{"b": 2.0, "a": "é"}'},
    }


def test_a_turn_without_a_call_keeps_its_text():
    """Text that was held in case of a tool call arrives at the end."""
    assert text(decode(sse(delta("a"), delta("b"), STOP), tools=True)) == "ab"


def test_broken_tool_arguments():
    """Arguments that are not JSON fail the trace, unless the token limit explains them."""
    with pytest.raises(TraceError, match="not JSON"):
        decode(sse(call('{"a":', "f"), STOP))
    last = decode(sse(call('{"a":', "f"), delta(finish="length")))[-1]
    assert (last.finish_reason, last.payload) == ("length", None)


@pytest.mark.real
@pytest.mark.parametrize("name", ["chat-top20", "chat-multibyte", "completions"])
def test_captures(data, name):
    """Captured llama-server streams give what a plain reading with `json` does."""
    stream = (data / "wire" / f"llama-{name}.sse").read_bytes()
    events = [json.loads(line[6:]) for line in stream.split(b"\n") if line.startswith(b"data: {")]
    choices = [each for event in events for each in event["choices"]]
    chunks = decode(*(stream[at : at + 97] for at in range(0, len(stream), 97)))
    pieces = [each.get("text") or each.get("delta", {}).get("content") or "" for each in choices]
    tokens = [
        token for each in choices for token in (each.get("logprobs") or {}).get("content", [])
    ]
    assert text(chunks) == "".join(pieces) != ""
    assert rows(chunks) == [[top["logprob"] for top in t["top_logprobs"]] for t in tokens] != []


@pytest.mark.parametrize("place", [0, 1, 2, 20])
@pytest.mark.parametrize("odd", [DONE, sse(delta(reasoning="hm")), sse(delta("x"))])
def test_a_backlog_reads_as_its_events_do_one_by_one(place, odd):
    """Wherever an event comes that the shorter way cannot take."""
    events = [sse(delta(f"{number} ", rows=[[-1.0, -number]])) for number in range(40)]
    events[place:place] = [sse(delta(finish="stop")), odd] if odd == DONE else [odd]
    events.append(sse(delta(finish="stop")))
    whole, apart = decode(b"".join(events)), decode(*events)
    assert (text(whole), rows(whole)) == (text(apart), rows(apart))
    assert sum(chunk.count() for chunk in whole) == sum(chunk.count() for chunk in apart)
