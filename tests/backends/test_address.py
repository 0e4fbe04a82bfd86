"""Which key goes to which server, and what tells two deployments apart."""

import json

import openai
import pytest
from yarl import URL

from asyncstop.backends import OpenAIClient, OpenAICompatible
from asyncstop.backends._transport.http import key_for
from asyncstop.errors import SetupError
from asyncstop.strategies import Endpoint
from asyncstop.testing import LoopbackServer
from tests.backends.support import read, text

KEY = "secret-0123456789"
HOST = "https://host/v1"


@pytest.mark.parametrize(
    ("url", "is_sent"),
    [
        ("https://api.openai.com/v1", True),
        ("https://eu.api.openai.com/v1", True),
        ("https://Proxy.example:443/other", True),
        ("http://api.openai.com/v1", False),
        ("http://proxy.example/v1", False),
        ("https://proxy.example:8443/v1", False),
        ("https://api.openai.com.example/v1", False),
        ("https://notapi.openai.com/v1", False),
        ("https://example.com/api.openai.com", False),
        ("http://localhost:8000/v1", False),
    ],
)
def test_where_the_openai_key_goes(url, is_sent, monkeypatch):
    """To OpenAI, and to the server that the environment pairs it with."""
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("OPENAI_BASE_URL", "https://proxy.example/v1")
    assert key_for(URL(url), None, None) == (KEY if is_sent else "")


async def test_a_401_says_how_to_give_a_key(monkeypatch):
    """And each of the ways that it names works."""
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    async with LoopbackServer("ok", api_key=KEY) as server:
        with pytest.raises(SetupError, match=r"api_key=.*--api-key-env.*OPENAI_BASE_URL"):
            await read(OpenAICompatible(server.url, model="m").chat("x"))
        assert KEY not in str(dict(server.requests[0].headers))
        named = Endpoint(base_url=server.url, model="m", api_key_env="OPENAI_API_KEY")
        assert text(await read(named.open().chat("x"))) == "ok"
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        assert text(await read(OpenAICompatible(server.url, model="m").chat("x"))) == "ok"


def test_a_variable_that_is_not_set():
    """It is named at once, unless it looks like a key given by mistake."""
    with pytest.raises(ValueError, match="NO_SUCH_KEY is not set"):
        OpenAICompatible(HOST, model="m", api_key_env="NO_SUCH_KEY")
    with pytest.raises(ValueError, match="environment variable") as raised:
        OpenAICompatible(HOST, model="m", api_key_env=KEY)
    assert KEY not in str(raised.value)


def identity(url=HOST, extra_headers=None, **options):
    source = OpenAICompatible(url, model="m", **options).chat("x", extra_headers=extra_headers)
    return json.dumps(source.info.identity)


def test_the_identity_of_a_plain_request_is_what_stored_caches_hold():
    """Credentials and tracing headers make no difference to it."""
    request = {"model": "m", "messages": [{"role": "user", "content": "x"}]}
    assert {
        identity(),
        identity(api_key=KEY),
        identity(f"{HOST}?key={KEY}"),
        identity(headers={"api-key": KEY, "User-Agent": "app"}),
        identity(extra_headers={"X-Request-ID": "7", "traceparent": "00"}),
    } == {json.dumps({"endpoint": f"{HOST}/chat/completions", "request": request})}


def test_routing_changes_the_identity_without_showing_in_it():
    """A header with an innocent name may hold a secret, and one named like a key may route."""
    found = [
        identity(),
        identity(f"{HOST}?deployment={KEY}"),
        identity(f"{HOST}?deployment=b"),
        identity(headers={"X-Deployment": KEY}),
        identity(headers={"X-Routing-Key": "a"}),
        identity(extra_headers={"X-Routing-Key": "b"}),
    ]
    assert len(set(found)) == len(found)
    assert KEY not in str(found)
    assert identity(extra_headers={"x-deployment": KEY}) == found[3]


async def test_a_clients_routing_counts_too():
    """The SDK's own headers do not."""

    async def of(**options):
        client = openai.AsyncOpenAI(base_url=HOST, api_key=KEY, **options)
        async with OpenAIClient(client, model="m") as llm:
            return json.dumps(llm.chat("x").info.identity)

    assert await of() == identity()
    assert await of(default_query={"d": "a"}) == identity(f"{HOST}?d=a")
    assert await of(default_headers={"X-D": "a"}) == identity(headers={"x-d": "a"})
