"""Telling a model that is down from a wrong setting, and from our own load, over real sockets."""

import errno
import socket
import time
from contextlib import asynccontextmanager

import openai
import pytest

from asyncstop import Cascade, Controller, Ensemble, SetupError, Unreachable
from asyncstop.backends import OpenAIClient, OpenAICompatible, TransientError
from asyncstop.testing import LoopbackServer, Reply
from tests.backends.support import read, text


@asynccontextmanager
async def nobody():
    """A port that is ours, and refuses connections."""
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{bound.getsockname()[1]}/v1"


@asynccontextmanager
async def refusing(status, message):
    async with LoopbackServer(Reply(message, status=status)) as server:
        yield server.url


def by_url(url):
    return OpenAICompatible(url, model="cheap", retries=0)


def by_client(url):
    return OpenAIClient(openai.AsyncOpenAI(base_url=url, api_key="none"), model="cheap", retries=0)


def cascade(first, second):
    return Cascade(Controller(first), Controller(second))


def ensemble(first, second):
    return Controller(Ensemble(first, second))


@pytest.mark.parametrize("combine", [cascade, ensemble])
@pytest.mark.parametrize("backend", [by_url, by_client])
@pytest.mark.parametrize(
    ("down", "said"),
    [
        (nobody, "Cannot reach"),
        (lambda: refusing(429, "insufficient_quota"), "insufficient_quota"),
        (lambda: refusing(402, "Insufficient Balance"), "Insufficient Balance"),
        (lambda: refusing(503, "Loading model"), "Loading model"),
        (lambda: refusing(400, "Your credit balance is too low to access the API."), "credit"),
    ],
)
async def test_the_other_model_carries_on(combine, backend, down, said):
    """And the result says why."""
    async with down() as url, backend(url) as cheap, LoopbackServer("Answer: 3") as server:
        other = OpenAICompatible(server.url, model="other")
        result = await combine(cheap.chat("?"), other.chat("?")).run()
    assert (result.answer, result.decided) == ("3", True)
    assert said in result.detail


@pytest.mark.parametrize("combine", [cascade, ensemble])
async def test_a_model_that_goes_down_later(combine):
    """It has answered before, so it is taken to be restarting, and is asked in vain."""
    async with LoopbackServer("Answer: 3") as server:
        async with LoopbackServer("Answer: 3") as leaving:
            cheap = by_url(leaving.url).chat("?")
            await read(cheap)
        result = await combine(cheap, OpenAICompatible(server.url, model="other").chat("?")).run()
    assert (result.answer, result.decided) == ("3", True)
    assert "Cannot reach" in result.detail


@pytest.mark.parametrize("combine", [cascade, ensemble])
@pytest.mark.parametrize("backend", [by_url, by_client])
@pytest.mark.parametrize(("status", "said"), [(401, "key"), (404, "model's name")])
async def test_a_wrong_key_or_model_shows_at_once(combine, backend, status, said):
    """No other model hides it."""
    async with refusing(status, "No") as url, backend(url) as cheap, LoopbackServer() as server:
        with pytest.raises(SetupError, match=said):
            await combine(cheap.chat("?"), OpenAICompatible(server.url, model="m").chat("?")).run()


@pytest.mark.parametrize("backend", [by_url, by_client])
async def test_a_lone_model_that_is_down(backend):
    """The run ends with the address."""
    async with nobody() as url, backend(url) as llm:
        with pytest.raises(Unreachable, match=url):
            await Controller(llm.chat("?")).run()


async def test_our_own_work_does_not_use_up_the_connect_timeout(monkeypatch):
    """Starting ten thousand requests holds up the event loop for longer than it."""
    connect = socket.socket.connect
    monkeypatch.setattr(socket.socket, "connect", lambda s, at: (time.sleep(0.3), connect(s, at)))
    async with LoopbackServer("ok") as server:
        llm = OpenAICompatible(server.url, model="m", connect_timeout=0.2, retries=0)
        assert text(await read(llm.chat("?"))) == "ok"


async def test_running_out_of_sockets_is_not_the_servers_fault(monkeypatch):
    """The error says what to change."""

    def connect(self, address):
        raise OSError(errno.EMFILE, "Too many open files")

    async with LoopbackServer() as server:
        monkeypatch.setattr(socket.socket, "connect", connect)
        with pytest.raises(TransientError, match="ulimit -n"):
            await read(by_url(server.url).chat("?"))
