"""Several traces in one request, and the prompt cache."""

import pytest

from asyncstop._wire.chat_client import ChatDecoder
from asyncstop.backends import OpenAICompatible
from asyncstop.errors import SetupError, TraceError
from asyncstop.testing import LoopbackServer, Reply
from tests.backends.support import DONE, decode, delta, read, sse

LONG = "word " * 1000


def texts(chunks):
    found = {}
    for chunk in chunks:
        found[chunk.choice] = found.get(chunk.choice, "") + chunk.text
    return found


def endings(chunks):
    return [chunk for chunk in chunks if chunk.finish_reason]


def sizes(server):
    return [request.body.get("n") for request in server.requests]


def of(index, event):
    return {"choices": [event["choices"][0] | {"index": index}]}


@pytest.mark.parametrize("usage_per_choice", [False, True])
@pytest.mark.parametrize("api", ["chat", "complete"])
async def test_choices_stay_apart(api, usage_per_choice):
    """Each choice has its own text and count, whether usage is one total or one for each."""
    replies = ["a", "b b b", "c c"]
    async with LoopbackServer(replies, max_n=3, usage_per_choice=usage_per_choice) as server:
        source = getattr(OpenAICompatible(server.url, model="m"), api)("Hi", max_tokens=9)
        chunks = await read(source, n=3, top_logprobs=2)
    assert texts(chunks) == dict(enumerate(replies))
    assert [last.output_tokens for last in endings(chunks)] == [1, 3, 2]
    assert len({last.prompt_tokens for last in endings(chunks)}) == 1
    assert (sizes(server), source.info.max_tokens) == ([3], 9)


def test_a_total_is_shared_out_whole():
    """Hidden reasoning is in the total only, and none of it is lost in rounding."""
    stream = sse(*(of(index, delta("a", finish="stop")) for index in range(3)))
    usage = {"choices": [], "usage": {"prompt_tokens": 9, "completion_tokens": 100}}
    counts = [last.output_tokens for last in endings(decode(stream, sse(usage), n=3))]
    assert sorted(counts) == [33, 33, 34]


def test_one_broken_choice_spares_the_others():
    """A choice with no ending, or with a malformed call, fails alone."""
    call = delta(tool_calls=[{"function": {"name": "f", "arguments": "{"}}], finish="tool_calls")
    stream = sse(of(0, delta("a")), of(1, delta("b", finish="stop")), of(2, call)) + DONE
    reasons = [last.finish_reason for last in endings(decode(stream, n=3))]
    assert reasons == ["error", "stop", "error"]


def test_a_choice_that_was_not_asked_for_is_ignored():
    """Its index would belong to another request's trace."""
    decoder = ChatDecoder(n=2)
    assert texts(decoder.feed(sse(of(2, delta("x")), of(-1, delta("x")), delta("a")))) == {0: "a"}


@pytest.mark.parametrize(
    ("max_n", "sent", "learned"),
    [(3, [7, 3, 3], 3), ("refuse", [7, None, None], 1), ("ignore", [7, None], 1)],
)
async def test_one_request_shows_what_a_server_does_with_n(max_n, sent, learned):
    """It still gives replies, and the next request asks for no more than can come."""
    async with LoopbackServer("ok", max_n=max_n) as server:
        llm = OpenAICompatible(server.url, model="m", retries=0)
        for _ in range(2):
            assert list(texts(await read(llm.chat("x"), n=7)).values()) == ["ok"] * learned
    assert (sizes(server), llm.chat("y").info.profile.max_n) == (sent, learned)


@pytest.mark.parametrize(
    ("message", "status", "learned"),
    [
        ("Invalid 'n': integer above maximum value. Expected a value <= 4, but got 9.", 400, 4),
        ("'n' : number must be at most 1", 400, 1),
        ("Invalid n value (currently only n = 1 is supported)", 400, 1),
        ("Unsupported parameter: 'n' is not supported with gpt-5.6.", 400, 1),
        ("Multiple candidates is not enabled for this model", 400, 1),
        ("n_cmpl cannot be greater than the number of slots, please increase -np", 400, 4),
        ("Only one completion choice is allowed", 500, 1),
    ],
)
async def test_refusals_as_servers_word_them(message, status, learned):
    """Each is met once, and costs neither the seed nor the usage."""

    def reply(request):
        return Reply(message, status=status) if request.body.get("n", 1) > learned else "ok"

    async with LoopbackServer(reply, max_n=99) as server:
        source = OpenAICompatible(server.url, model="m", retries=0).chat("x")
        assert len(texts(await read(source, n=9))) == source.info.profile.max_n == learned
    assert len(server.requests) == 2
    assert server.requests[1].body.keys() >= {"seed", "stream_options"}


@pytest.mark.parametrize(
    "reply",
    [
        Reply("Too many tokens in messages", status=400),
        Reply("Bad request", status=400),
        Reply("a b", fault="break"),
    ],
)
async def test_another_fault_teaches_nothing(reply):
    """One prompt's trouble must not make every later prompt pay for its tokens many times."""
    async with LoopbackServer(reply, max_n=9) as server:
        source = OpenAICompatible(server.url, model="m").chat("x")
        with pytest.raises((SetupError, TraceError)):
            await read(source, n=4)
    assert source.info.profile.max_n > 4


async def test_only_the_apis_with_n_offer_it():
    """A run would otherwise wait for one reply before it asked for the rest."""
    llm = OpenAICompatible("http://127.0.0.1:1/v1", model="m")
    assert llm.chat("a").info.profile is llm.chat("b").info.profile
    assert llm.responses("a").info.profile.max_n == 1 < llm.chat("a").info.profile.max_n


@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
async def test_cached_tokens_are_read(api):
    """In every format they are a part of the prompt's count."""
    async with LoopbackServer(caches_from=1024) as server:
        source = OpenAICompatible(server.url, model="m", api=api).chat(LONG)
        first, second = [(await read(source))[-1] for _ in range(2)]
    assert not first.cache_read_tokens
    assert 1024 <= second.cache_read_tokens <= second.prompt_tokens < 1400
    assert source.info.profile.caches_from == 1024


@pytest.mark.parametrize(
    ("usage", "expected"),
    [
        ({"prompt_tokens_details": {"cached_tokens": 64, "cache_write_tokens": 30}}, (64, 30)),
        ({"prompt_cache_hit_tokens": 64, "prompt_cache_miss_tokens": 36}, (64, None)),
        ({"cache_read_input_tokens": 64, "cache_creation_input_tokens": 30}, (64, 30)),
        ({"prompt_tokens_details": None}, (None, None)),
    ],
)
def test_cached_tokens_by_every_name(usage, expected):
    """OpenAI's, DeepSeek's and LiteLLM's."""
    last = decode(sse(delta("a", finish="stop") | {"usage": {"prompt_tokens": 100} | usage}))[-1]
    assert (last.cache_read_tokens, last.cache_write_tokens) == expected


async def test_an_unknown_server_gets_a_key_only_once_it_shows_a_cache():
    """Prompts that start alike share the key, the user's own wins, and a refusal is survived."""

    def reply(request):
        refuse = request.body.get("user") and "prompt_cache_key" in request.body
        return Reply("Unknown field prompt_cache_key", status=400) if refuse else "ok"

    async with LoopbackServer(reply, caches_from=1024) as server:
        llm = OpenAICompatible(server.url, model="m")
        for prompt in (LONG, LONG + "a", LONG + "b", "c" + LONG, "short"):
            await read(llm.chat(prompt))
        await read(llm.chat(LONG, prompt_cache_key="mine"))
        await read(llm.chat(LONG, user="picky"))
    first, a, b, c, short, own, _, resent = (
        r.body.get("prompt_cache_key") for r in server.requests
    )
    assert (first, short, own, resent) == (None, None, "mine", None)
    assert None is not a == b != c


async def test_llama_server_is_not_warmed():
    """It counts cached tokens, but each of its slots has a cache of its own."""
    async with LoopbackServer(
        Reply("ok", headers={"Server": "llama.cpp"}), caches_from=1
    ) as server:
        source = OpenAICompatible(server.url, model="m").chat(LONG)
        assert [(await read(source))[-1] for _ in range(2)][1].cache_read_tokens
    assert source.info.profile.caches_from is None
    assert "prompt_cache_key" not in server.requests[1].body


@pytest.mark.parametrize(("api", "model"), [("messages", "m"), ("chat", "anthropic/claude-x")])
async def test_anthropic_gets_cache_marks(api, model):
    """After the system prompt and at the end, unless they could not pay or the user has some."""
    mark = {"cache_control": {"type": "ephemeral"}}
    long = [{"role": "system", "content": LONG}, {"role": "user", "content": "Hi"}]
    own = [{"role": "user", "content": [{"type": "text", "text": LONG} | mark]}, long[1]]
    async with LoopbackServer() as server:
        llm = OpenAICompatible(server.url, model=model, api=api)
        sources = [llm.chat(long), llm.chat("Hi"), llm.chat(long, temperature=0), llm.chat(own)]
        for source in sources:
            await read(source)
    assert [str(r.body).count("cache_control") for r in server.requests] == [2, 0, 0, 1]
    assert server.requests[0].body["messages"][-1]["content"] == [
        {"type": "text", "text": "Hi"} | mark
    ]
    assert "cache_control" not in str(sources[0].info.identity)
