"""Several models, the config file, embeddings and spend."""

import asyncio
import re
from pathlib import Path

import openai
import pytest
from click.testing import CliRunner

from asyncstop.backends import Limits
from asyncstop.cli import main
from asyncstop.gateway import Gateway, ServedModel
from asyncstop.gateway.config import load_config
from asyncstop.strategies import Rules
from asyncstop.testing import LoopbackServer, MockModel, Reply
from tests.gateway.support import QUESTION, openai_client, serve, stack

CONFIG = """
[defaults]
schedule = "frugal"

[models.labeller]
base_url = "{first}"
model = "small"
api_key_env = "FIRST_KEY"
bare = true
stop = "lead:2"

[models.chat]
base_url = "{second}"
api = "messages"
max_traces = 1
max_requests = 1

[models.dear]
base_url = "{first}"
api_key_env = "FIRST_KEY"
max_spend = 1e-9
prices = [1, 2]
"""


async def test_each_model_has_its_own_upstream_policy_and_limits(tmp_path, monkeypatch):
    monkeypatch.setenv("FIRST_KEY", "first-secret")
    monkeypatch.setenv("OPENAI_API_KEY", "only-for-openai")
    release, path = asyncio.Event(), tmp_path / "gateway.toml"
    async with (
        LoopbackServer("spam", api_key="first-secret") as first,
        LoopbackServer(Reply("Answer: 42", hold=release), model_name="chat") as second,
    ):
        path.write_text(CONFIG.format(first=first.url, second=second.url), encoding="utf-8-sig")
        async with serve("--config", str(path)) as (_, url), openai_client(url) as client:

            def ask(model):
                return client.chat.completions.create(model=model, messages=QUESTION)

            assert [m.id async for m in client.models.list()] == ["labeller", "chat", "dear"]
            held = asyncio.ensure_future(ask("chat"))
            await second.until(lambda: second.open)
            with pytest.raises(openai.RateLimitError, match="limit of 1"):
                await ask("chat")
            await ask("dear")
            with pytest.raises(openai.RateLimitError, match="spending limit"):
                await ask("dear")
            label = await ask("labeller")
            with pytest.raises(openai.NotFoundError, match="labeller, chat, dear"):
                await ask("other")
            await client.embeddings.create(model="labeller", input="a", encoding_format="float")
            release.set()
            assert (await held).choices[0].message.content == "Answer: 42"
    assert (label.model, label.asyncstop["tally"][0]["votes"]) == ("labeller", 2)
    assert {got.body["model"] for got in first.requests[1:]} == {"small"}
    [sent] = second.requests
    assert sent.path == "/v1/messages"
    assert not any(key in str(dict(sent.headers)) for key in ("first-secret", "only-for-openai"))


async def test_the_manuals_config_serves_each_of_its_models(tmp_path, monkeypatch):
    pytest.importorskip("math_verify")
    monkeypatch.setenv("ANTHROPIC_API_KEY", "secret")
    page = Path(__file__).parents[2] / "docs/gateway.md"
    [config] = re.findall(r"(?s)```toml\n(.*?)```", page.read_text(encoding="utf-8"))
    async with LoopbackServer() as upstream:
        (path := tmp_path / "gateway.toml").write_text(re.sub(r"http\S+/v1", upstream.url, config))
        async with serve("--config", str(path)) as (_, url), openai_client(url) as client:
            create = client.chat.completions.create
            names = ["solver", "router", "claude-haiku-4-5"]
            replies = [await create(model=name, messages=QUESTION) for name in [*names, "other"]]
    assert [reply.model for reply in replies] == [*names, "solver"]
    assert all(reply.asyncstop["decided"] for reply in replies)


async def test_the_fallback_serves_other_names():
    models = {name: ServedModel(MockModel().chat, Rules(max_traces=1)) for name in "ab"}
    async with Gateway(models, name="b") as gateway, openai_client(gateway.url) as client:
        create = client.chat.completions.create
        assert [(await create(model=m, messages=QUESTION)).model for m in "abc"] == list("abb")


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("", "models"),
        ("[models]", "no .models.NAME. table"),
        ("[models.a]\nmock = true\nmax_trace = 3", "model 'a': .*max_trace"),
        ("[models.a]\nmock = true\nstop = 'never'", "model 'a': stop must be"),
        ("[models.a]\nmock = true\nmax_traces = 0", "model 'a': max_traces"),
        ("[models.a]\nmock = true\nmax_spend = 5", "model 'a': .*prices"),
        ("[models.a]\nmock = true\napi_key = 'hush'", "model 'a': .*api_key_env"),
        ("[models.gpt-4.1]\nmock = true", 'models."gpt-4.1"'),
        ("fallback = 'b'\n[models.a]\nmock = true", "fallback"),
        ("[models.a\n", "line 1"),
    ],
)
def test_a_wrong_config_names_the_cause(tmp_path, text, complaint):
    (path := tmp_path / "gateway.toml").write_text(text)
    with pytest.raises(ValueError, match=f"gateway.toml: .*{complaint}") as raised:
        load_config(path)
    assert "hush" not in str(raised.value)


def test_a_config_takes_a_policy_file_and_caps(tmp_path):
    (tmp_path / "policy.toml").write_text('stop = "esc:3"\nmax_traces = 9')
    own = 'mock = true\nmax_traces = 7\nmax_tokens = 50\npass_fields = ["mirostat"]'
    path = tmp_path / "gateway.toml"
    path.write_text(f'[defaults]\npolicy = "policy.toml"\n[models.a]\n{own}')
    served = load_config(path)[0]["a"].served
    assert (served.rules.stop, served.rules.max_traces) == ("esc:3", 7)
    assert (served.max_tokens, served.pass_fields) == (50, ("mirostat",))


def test_a_models_flag_is_not_silently_lost_beside_a_config(tmp_path):
    (path := tmp_path / "gateway.toml").write_text("[models.a]\nmock = true")
    result = CliRunner().invoke(main, ["serve", "--config", str(path), "--max-spend", "0"])
    assert (result.exit_code, "max_spend" in result.output) == (2, True)


async def test_embeddings_are_passed_through_under_the_clients_name_and_paid_for():
    limits = Limits(max_spend=1e-9, prices=(1, 1))
    async with stack(limits=limits, server={"model_name": "embedder"}) as s, s.openai() as client:
        ask = {"model": "embedder", "input": ["a" * 40, "bb"], "encoding_format": "float"}
        reply = await client.embeddings.create(**ask, dimensions=2)
        with pytest.raises(openai.RateLimitError, match="spending limit"):
            await client.embeddings.create(**ask)
    assert [each.embedding for each in reply.data] == [[0, 40], [1, 2]]
    assert [got.body for got in s.upstream.requests] == [ask | {"dimensions": 2}]
    assert limits.spent == pytest.approx(reply.usage.prompt_tokens / 1e6)


async def test_embeddings_fail_as_other_requests_do():
    async with stack(Reply("Too long", status=400)) as s, s.openai() as client:
        with pytest.raises(openai.BadRequestError, match="Too long"):
            await client.embeddings.create(model="real", input="a")
    async with Gateway(MockModel().chat, name="m") as gateway, openai_client(gateway.url) as client:
        with pytest.raises(openai.NotFoundError, match="embeddings"):
            await client.embeddings.create(model="m", input="a")
