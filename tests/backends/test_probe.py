"""The probe, against servers with known faults."""

import asyncio
import json

import pytest
from click.testing import CliRunner

from asyncstop.backends import OpenAICompatible, probe
from asyncstop.cli import main
from asyncstop.testing import LoopbackServer, Reply
from tests.backends.support import delta, sse


async def probed(reply, **options):
    async with LoopbackServer(reply, **options) as server:
        report = await probe(OpenAICompatible(server.url, model="m"))
        await server.idle()
    return report


async def test_a_good_server():
    """Everything that a capable server gives is found."""
    report = await probed(lambda r: Reply("a " * 40, reasoning=str(r.body["seed"]), delay=0.005))
    assert (report.streams, report.k, report.scores_reasoning) == (True, 20, True)
    assert (report.distinct, report.parallel, report.close_stops, report.notes) == (8, 8, None, ())


async def test_a_poor_server():
    """One slot, identical replies, a small k and a renamed token limit are each found."""

    def reply(request):
        if "max_tokens" in request.body:
            return Reply("Use max_completion_tokens in place of max_tokens", status=400)
        if request.top_logprobs > 5:
            return Reply("top_logprobs is at most 5", status=400)
        return Reply("a " * 8, delay=0.004)

    report = await probed(reply, slots=1)
    assert (report.k, report.distinct, report.parallel) == (5, 1, 1)
    assert "at most 5" in report.notes[0]


async def test_a_buffering_proxy_with_placeholder_logprobs():
    """A reply that comes late and whole is not a stream, and zeros are not logprobs."""
    events = sse(*[delta("word ", rows=[[0.0, -9999.0]])] * 9, delta(finish="stop"))
    report = await probed(Reply(raw=[events], delay=0.06))
    assert (report.streams, report.k, report.parallel) == (False, 0, None)


@pytest.mark.parametrize("stops", [True, False])
async def test_metrics(stops, monkeypatch):
    """vLLM's counters show whether it went on to the token limit after a close."""
    async with LoopbackServer(Reply("a " * 30, hold=True)) as server:

        async def metrics(self, path):
            made = sum(r.tokens if stops else r.body["max_tokens"] for r in server.requests)
            return (
                f'vllm:num_requests_running{{model_name="m"}} {server.open}.0\n'
                f'vllm:generation_tokens_total{{model_name="m"}} {made}.0\n'
            ).encode()

        monkeypatch.setattr(OpenAICompatible, "_get", metrics)
        assert (await probe(OpenAICompatible(server.url, model="m"))).close_stops is stops


async def test_command():
    """The command prints findings or JSON, and one line for a wrong model."""
    async with LoopbackServer(Reply("a b", confidence=None), model_name="m") as server:

        def run(*more):
            words = ["probe", "--base-url", server.url, "--model", *more]
            return asyncio.to_thread(CliRunner().invoke, main, words)

        assert "voting works, but DeepConf does not" in (await run("m")).output
        assert json.loads((await run("m", "--json")).output)["distinct"] == 1
        wrong = await run("other")
    assert (wrong.exit_code, wrong.output.count("\n")) == (1, 1)
    assert "'other' does not exist" in wrong.output
