"""Each framework against a real llama-server."""

import importlib
from typing import Literal

import pytest

from asyncstop import DeepConf
from asyncstop.backends import Limits

pytestmark = pytest.mark.real


@pytest.fixture
async def app(framework, llama_server):
    apps = importlib.import_module(f"tests.integrations.{framework}_app")
    app = apps.App(llama_server, max_tokens=24, temperature=0.7)
    yield app
    await app.client.close()


@pytest.fixture
def verdict():
    class Verdict(pytest.importorskip("pydantic").BaseModel):
        label: Literal["yes", "no"]

    return Verdict


async def test_an_agent_votes_on_structured_output(app, verdict):
    """Under limits and with live logprobs, and its usage is the server's own count."""
    limits = Limits(concurrency=2, prices=(1, 1))
    outcome = await app.run(
        schema=verdict, stop=None, max_traces=3, limits=limits, prune=DeepConf.track()
    )
    [result] = app.results
    assert outcome.output.label == result.answer["label"]
    assert all(trace.scores and not trace.prompt_estimated for trace in result.traces)
    assert outcome.usage == (result.prompt_tokens, result.tokens)
    assert limits.spent == pytest.approx(sum(outcome.usage) / 1e6)
