"""Bad requests, caps, upstream faults and who may connect."""

import gzip
import io
import json

import openai
import pytest

from asyncstop.backends import Limits, OpenAICompatible
from asyncstop.gateway import Gateway, _body
from asyncstop.strategies import Rules
from asyncstop.testing import MockModel, Reply
from tests.gateway.support import QUESTION, UPSTREAM_KEY, Stack, stack
from tests.servers import free_port

CHAT = "/v1/chat/completions"
JSON = {"Content-Type": "application/json"}


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": []}, "messages"),
        ({"messages": "Hi"}, "messages"),
        ({"messages": [{"content": "Hi"}]}, "messages[0]"),
        ({"temperature": "hot"}, "temperature"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"n": 0}, "n"),
        ({"functions": [{"name": "f"}]}, "functions"),
        ({"tools": [{"type": "custom"}]}, "tools"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template_kwargs[...]"),
        ({"asyncstop": {"base_url": "elsewhere"}}, "asyncstop"),
        ({"asyncstop": {"token_budget": 10**400}}, "asyncstop"),
        ({"asyncstop": {"stop": "never"}}, "asyncstop"),
        ({"asyncstop": {"stop": "asyncstop.rules:ESC"}}, "asyncstop"),
        ({"asyncstop": {"vote": "asyncstop.rules:Majority"}}, "asyncstop"),
        ({"asyncstop": {"prune": "asyncstop.rules:DeepConf"}}, "asyncstop"),
        ({"asyncstop": {"extract": "asyncstop.answers:Number"}}, "asyncstop"),
        ({"asyncstop": {"vote": "none"}}, "asyncstop"),
        ({"asyncstop": {"vote": "fields"}}, None),
    ],
)
async def test_a_bad_request_is_a_400_even_if_streamed(fields, param):
    """It names the field, and nothing goes upstream."""
    async with stack() as s:
        answer = await s.chat(**fields, stream=True)
    assert (answer.status, answer.error["param"]) == (400, param)
    assert not s.upstream.requests


@pytest.mark.parametrize(
    "policy",
    [
        {"max_traces": 11},
        {"preset": "small-budget:11"},
        {"concurrency": 5},
        {"deadline": 61},
        {"token_budget": 1001},
        {"prune": "deepconf:k=21"},
        {"stop": "|".join(["dirichlet"] * 5)},
        {"stop": "esc:" + "9" * 200},
    ],
)
async def test_a_policy_past_the_caps_is_refused(policy):
    """The operator's limits hold, also when a preset would raise one."""
    rules = Rules(max_traces=10, concurrency=4, deadline=60, token_budget=1000)
    async with stack(rules=rules) as s:
        answer = await s.chat(asyncstop=policy)
    assert (answer.status, "at most" in answer.error["message"]) == (400, True)
    assert not s.upstream.requests


@pytest.mark.parametrize("huge", ["9" * 150, "1e308", "1e-320", "inf", "nan", "[[1]]"])
async def test_no_rule_argument_breaks_the_gateway(huge):
    """An extreme value is refused or runs within the budget; it is never our own failure."""
    rules = {
        "stop": ["esc:", "lead:", "first:", "anytime:", "dirichlet:", "consensus:min_votes="],
        "prune": ["deepconf:window=", "deepconf-low:warmup=", "deepconf:threshold=", "track:k="],
        "vote": ["weighted:keep=", "cisc:temperature="],
        "abstain": ["votes:", "confidence:"],
        "preset": ["small-budget:"],
    }
    async with stack(lambda got: f"Answer: {got.index % 3}", rules=Rules(max_traces=6)) as s:
        for name, prefixes in rules.items():
            for prefix in prefixes:
                answer = await s.chat(asyncstop={name: prefix + huge})
                assert answer.status in (200, 400), prefix


@pytest.mark.parametrize(
    ("data", "status"),
    [
        (b"", 400),
        (b"[]", 400),
        (b'{"messages": "\xff"}', 400),
        (b'{"messages": [{"role": "user", "x": %s}]}' % (b"[" * 70 + b"]" * 70), 400),
        (b'{"x": ' + b"[" * 100_000, 400),
        (b'{"x": [%s0]}' % (b"0," * 500_000), 413),
        (b'{"x": [%s0]}' % (b"[]," * 1_000_000), 413),
    ],
    ids=["empty", "list", "not UTF-8", "deep", "very deep", "many values", "many lists"],
)
async def test_a_malformed_or_costly_body_is_refused(data, status):
    """Nesting and the number of values have limits of their own."""
    async with stack() as s:
        answer = await s.send("POST", CHAT, data=io.BytesIO(data), headers=JSON)
    assert (answer.status, answer.error["type"]) == (status, "invalid_request_error")
    assert not s.upstream.requests


async def test_a_large_body_is_a_413_however_it_is_sent():
    """The limit holds with a length, in chunks, and after decompression."""
    body = json.dumps({"messages": [{"role": "user", "content": "x" * 2000}]}).encode()

    async def pieces():
        yield body

    async with stack(max_body=1000) as s:
        zipped = JSON | {"Content-Encoding": "gzip"}
        for data, headers in ((body, JSON), (pieces(), JSON), (gzip.compress(body), zipped)):
            answer = await s.send("POST", CHAT, data=data, headers=headers)
            assert (answer.status, answer.error["code"]) == (413, "request_too_large")
        assert (await s.chat()).status == 200


async def test_a_stalled_upload_gives_up_its_place(monkeypatch):
    """A body that never ends gets a 408."""
    monkeypatch.setattr(_body, "UPLOAD_TIMEOUT", 0.05)
    async with stack(max_requests=1) as s:
        answer = await s.send("POST", CHAT, data=b"{", headers=JSON | {"Content-Length": "9"})
        assert answer.status == 408


async def test_unknown_paths_and_methods_have_the_same_shape():
    """They say what is served, and add no label of their own to the metrics."""
    async with stack() as s:
        missing, wrong = await s.send("POST", "/v1/images"), await s.send("GET", CHAT)
        metrics = await s.metrics()
    assert (missing.status, wrong.status, wrong.headers["Allow"]) == (404, 405, "POST")
    assert CHAT in missing.error["message"]
    assert wrong.error["code"] == "unknown_url"
    counted = {key[1:] for key in metrics if key[0] == "asyncstop_requests_total"}
    assert counted == {("unknown", "404"), ("unknown", "405")}


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [(400, 400), (422, 400), (401, 502), (403, 502), (404, 502), (500, 502), (503, 503)],
)
@pytest.mark.parametrize("fields", [{"stream": True}, {"n": 2}])
async def test_an_upstream_error_has_the_right_status_and_no_secret(theirs, ours, fields, caplog):
    """Only a verdict on the request is the client's fault, and only that is quoted."""
    async with stack(Reply(f"Too many tokens for key {UPSTREAM_KEY}", status=theirs)) as s:
        answer = await s.chat(**fields)
    assert answer.status == ours
    assert ("Too many tokens" in answer.error["message"]) == (ours == 400)
    assert UPSTREAM_KEY not in answer.text + caplog.text
    assert ours == 400 or "Too many tokens" in caplog.text


@pytest.mark.parametrize("fields", [{}, {"temperature": 0}])
@pytest.mark.parametrize(
    ("theirs", "words", "ours"),
    [
        (400, "API key not valid. Please pass a valid API key.", 502),
        (400, "Your credit balance is too low to access the API.", 429),
        (429, "Request too large for m in organization org-1 on tokens per min.", 400),
        (400, "The account acme-7 is under review.", 400),
        (429, "Request too large for acme-7.", 400),
        (403, "Tenant acme-7 was flagged for abuse.", 400),
        (413, "Too large for acme-7, on the free tier.", 400),
    ],
)
async def test_the_operators_account_is_never_quoted(theirs, words, ours, fields, caplog):
    async with stack(Reply(words, status=theirs)) as s:
        answer = await s.chat(**fields)
    assert answer.status == ours
    assert words[:16] in caplog.text
    assert words[:16] not in answer.text


async def test_a_rejection_that_is_not_quoted_names_the_clients_field():
    async with stack(Reply("The account acme-7 may not set top_k.", status=400)) as s:
        answer = await s.chat(top_k=5, top_p=0.9)
    assert (answer.status, answer.error["param"]) == (400, "top_k")
    assert "acme-7" not in answer.text


async def test_a_prompt_that_is_too_long_is_quoted():
    """Agents read the message, to learn how far to shorten it."""
    words = "prompt is too long: 9000 tokens > 8192 maximum"
    async with stack(Reply(words, status=400)) as s:
        answer = await s.chat()
    assert (answer.status, answer.error["code"]) == (400, "context_length_exceeded")
    assert words in answer.error["message"]


async def test_a_flagged_prompt_is_the_clients_fault():
    async with stack(Reply("Your input was flagged by moderation.", status=403)) as s:
        answer = await s.chat()
    assert (answer.status, answer.error["code"]) == (400, "content_filter")


async def test_an_upstream_rate_limit_is_passed_on():
    """The client is told how long to wait."""
    async with stack(Reply(status=429, headers={"Retry-After": "7"})) as s:
        answer = await s.chat(asyncstop={"max_traces": 1})
    assert (answer.status, answer.headers["Retry-After"]) == (429, "7")


async def test_the_operators_spending_limit_is_a_spent_quota():
    """Clients are told not to retry."""
    async with stack("Hello!", limits=Limits(max_spend=1e-9, prices=(1, 1))) as s:
        first, second = await s.chat(), await s.chat()
    assert (first.status, second.status, second.error["code"]) == (200, 429, "insufficient_quota")
    assert second.headers["X-Should-Retry"] == "false"


async def test_an_unreachable_upstream_is_not_named():
    """Neither its address nor the credentials in its URL reach the client."""
    port = free_port()
    llm = OpenAICompatible(f"http://me:hunter22@127.0.0.1:{port}/v1?key=swordfish", model="m")
    async with stack() as s, Gateway(llm.chat, name="m") as gateway:
        answer = await Stack(s.upstream, gateway, s.http).chat()
    assert (answer.status, answer.error["code"]) == (502, "upstream_error")
    assert not any(word in answer.text for word in ("hunter22", "swordfish", str(port)))


async def test_a_bug_is_a_500_that_quotes_nothing(caplog):
    """The cause goes to the log."""

    def model(messages, **settings):
        raise KeyError("private")

    async with stack() as s, Gateway(model, name="m") as gateway:
        answer = await Stack(s.upstream, gateway, s.http).chat()
    assert (answer.status, "private" in answer.text, "private" in caplog.text) == (500, False, True)


async def test_missing_logprobs_are_the_fault_of_whoever_chose_to_prune():
    """That is a 400 for a request's own policy, and a 502 for the operator's."""
    async with stack(Reply("Answer: 1", confidence=None), rules=Rules(prune="deepconf")) as s:
        answers = [await s.chat(asyncstop={"prune": "deepconf-low"}), await s.chat()]
    assert [answer.status for answer in answers] == [400, 502]
    assert {answer.error["code"] for answer in answers} == {"logprobs_unavailable"}


@pytest.mark.parametrize("temperature", [0, 1])
async def test_a_deadline_with_nothing_to_show_is_a_504(temperature):
    """Half a trace is not returned as a reply."""
    async with stack(Reply("Let me", hold=True), rules=Rules(deadline=0.05)) as s:
        answer = await s.chat(temperature=temperature)
    assert (answer.status, answer.error["code"]) == (504, "deadline_exceeded")


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        (JSON | {"Origin": "https://page.example"}, 403),
        (JSON | {"Origin": "null"}, 403),
        (JSON | {"Host": "page.example:8100"}, 403),
        (JSON | {"Host": "127.0.0.1.page.example"}, 403),
        ({"Content-Type": "text/plain"}, 415),
        ({"Content-Type": "application/json; charset=utf-8", "Host": "LocalHost:1"}, 200),
        (JSON | {"Host": "[::1]:8100"}, 200),
    ],
)
async def test_with_no_key_a_web_page_cannot_spend_the_upstreams(headers, status):
    """What a browser must send is refused, and no CORS header invites it."""
    async with stack("Hello!") as s:
        answer = await s.send("POST", CHAT, json={"messages": QUESTION}, headers=headers)
    assert (answer.status, len(s.upstream.requests)) == (status, status == 200)
    assert "Access-Control-Allow-Origin" not in answer.headers


async def test_a_key_from_the_environment_guards_all_but_health(monkeypatch):
    """With it, any Host is served, as behind a proxy."""
    monkeypatch.setenv("ASYNCSTOP_API_KEY", "open-sesame\n")
    async with stack("Hello!") as s:
        for wrong in ("", "Bearer ", "Bearer open", "Basic open-sesame", "Bearer sésame"):
            assert (await s.chat({"Authorization": wrong})).error["code"] == "invalid_api_key"
        async with s.openai("wrong") as client:
            with pytest.raises(openai.AuthenticationError):
                await client.models.list()
        assert [(await s.send("GET", p)).status for p in ("/metrics", "/health")] == [401, 200]
        assert not s.upstream.requests
        headers = {"Authorization": "bearer open-sesame", "Host": "votes.example"}
        assert (await s.chat(headers)).status == 200


@pytest.mark.parametrize("host", ["0.0.0.0", "::", ""])
@pytest.mark.parametrize("key", [None, " "])
def test_any_address_but_loopback_needs_a_key(host, key):
    """The refusal comes at construction, before anything listens."""
    with pytest.raises(ValueError, match="ASYNCSTOP_API_KEY"):
        Gateway(MockModel().chat, name="mock", host=host, api_key=key)


@pytest.mark.parametrize(
    "options",
    [
        {"rules": Rules(max_traces=0)},
        {"rules": Rules(vote="fields")},
        {"temperature": 0},
        {"max_tokens": 0},
    ],
)
def test_settings_that_no_request_could_use_are_refused_at_once(options):
    """The operator hears of them, not each client."""
    with pytest.raises(ValueError, match=r"max_t|PerField|temperature"):
        Gateway(MockModel().chat, name="mock", **options)
