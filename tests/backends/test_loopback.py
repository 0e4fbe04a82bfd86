"""The loopback server, as judged by the openai SDK's own types."""

import openai
import pytest

from asyncstop.sources import TraceRequest
from asyncstop.testing import LoopbackServer, MockModel, Reply


async def test_the_sdk_accepts_every_shape():
    """Each API, streamed or not, passes the SDK's strict validation and says the same."""
    reply = Reply("a b", reasoning="hm", tool_calls=[("f", {"x": 1})], confidence=[3, 4])
    async with (
        LoopbackServer(reply) as server,
        openai.AsyncOpenAI(
            base_url=server.url, api_key="k", _strict_response_validation=True
        ) as sdk,
    ):
        ask = {"model": "m", "messages": [], "logprobs": True, "top_logprobs": 1}
        async with sdk.chat.completions.stream(**ask) as stream:
            streamed = await stream.get_final_completion()
        for completion in (streamed, await sdk.chat.completions.create(**ask)):
            (choice,) = completion.choices
            assert (choice.message.content, choice.finish_reason) == ("a b", "tool_calls")
            assert choice.message.tool_calls[0].function.arguments == '{"x": 1}'
            assert [token.logprob for token in choice.logprobs.content] == [-3, -4, -4]
        async with sdk.responses.stream(model="m", input="?") as stream:
            streamed = await stream.get_final_response()
        for response in (streamed, await sdk.responses.create(model="m", input="?")):
            assert (response.output_text, response.output[-1].name) == ("a b", "f")
        assert [model.id async for model in sdk.models.list()] == ["mock"]


async def test_a_bug_in_the_reply_function_is_not_hidden():
    """The client gets a 500, and the test gets the exception."""

    async def ask():
        async with (
            LoopbackServer(lambda request: request.body["missing"]) as server,
            openai.AsyncOpenAI(base_url=server.url, api_key="k", max_retries=0) as sdk,
        ):
            with pytest.raises(openai.InternalServerError):
                await sdk.responses.create(model="m", input="?")

    with pytest.raises(KeyError, match="missing"):
        await ask()


async def ask(server, **fields):
    async with openai.AsyncOpenAI(base_url=server.url, api_key="x", max_retries=0) as client:
        reply = await client.chat.completions.create(
            model="m", messages=[{"role": "user", "content": "Which?"}], **fields
        )
        return [chunk async for chunk in reply] if fields.get("stream") else reply


async def test_each_choice_takes_its_own_reply():
    async with LoopbackServer(["a", "b b", "c", "d"], max_n=3) as server:
        reply = await ask(server, n=3)
        assert [choice.message.content for choice in reply.choices] == ["a", "b b", "c"]
        assert reply.usage.completion_tokens == 4
        with pytest.raises(openai.BadRequestError, match="at most 3"):
            await ask(server, n=4)
        assert (await ask(server)).choices[0].message.content == "d"


async def test_n_can_be_refused_or_ignored():
    async with LoopbackServer(max_n="refuse") as server:
        with pytest.raises(openai.BadRequestError, match="'n'"):
            await ask(server, n=1)
    async with LoopbackServer() as server:
        assert len((await ask(server, n=3)).choices) == 1


@pytest.mark.parametrize(("per_choice", "counts"), [(False, [4]), (True, [2, 2])])
async def test_choices_are_interleaved_in_a_stream(per_choice, counts):
    def reply(received):
        return f"seed {received.body['seed']}"

    async with LoopbackServer(reply, max_n=2, usage_per_choice=per_choice) as server:
        chunks = await ask(server, n=2, seed=7, stream=True, stream_options={"include_usage": True})
    said = [
        (c.index, c.delta.content) for chunk in chunks for c in chunk.choices if c.delta.content
    ]
    assert said == [(0, "seed"), (1, "seed"), (0, " 7"), (1, " 8")]
    assert [chunk.usage.completion_tokens for chunk in chunks if chunk.usage] == counts


@pytest.mark.parametrize(("smallest", "hits"), [(5, True), (500, False)])
async def test_a_long_prompt_is_cached_once_it_has_been_answered(smallest, hits):
    async with LoopbackServer(caches_from=smallest) as server:
        first, second = (await ask(server)).usage, (await ask(server)).usage
    assert first.prompt_tokens_details.cached_tokens == 0
    assert second.prompt_tokens_details.cached_tokens == second.prompt_tokens * hits


async def test_the_mock_gives_each_choice_the_reply_of_its_own_seed():
    source = MockModel(max_n=2, caches_from=1).chat("Which?")
    both = [chunk async for chunk in source(TraceRequest(0, 7, n=3))]
    lone = [chunk async for chunk in source(TraceRequest(1, 8))]
    assert {chunk.choice for chunk in both} == {0, 1}
    assert [chunk.text for chunk in both if chunk.choice] == [chunk.text for chunk in lone]
    assert (both[-1].cache_read_tokens, lone[-1].cache_read_tokens) == (0, lone[-1].prompt_tokens)
