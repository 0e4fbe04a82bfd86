"""What is particular to the OpenAI Agents SDK."""

import pytest

from asyncstop import AllTracesFailed, Controller, SetupError
from asyncstop.testing import Reply
from tests.integrations.support import by_index, call

pytest.importorskip("agents")

from agents import (
    Agent,
    ModelBehaviorError,
    OpenAIProvider,
    RunConfig,
    Runner,
    SQLiteSession,
    WebSearchTool,
    function_tool,
    handoff,
)

from asyncstop.integrations.agents import run_source


@pytest.fixture
def framework():
    return "agents"


async def test_a_handoff_is_voted_on(serve):
    """It is a tool call like any other."""
    handoffs = [Reply(tool_calls=[(f"transfer_to_{name}", {})]) for name in ("sales", "billing")]
    _, app = await serve(by_index(*handoffs))
    desks = [Agent(name=name, model=app.model) for name in ("sales", "billing")]
    result = await Runner.run(Agent(name="triage", model=app.voting(), handoffs=desks), "Question")
    assert result.last_agent.name == "billing"


async def test_a_session_keeps_only_the_winner(serve):
    """Whole runs may not share one."""
    _, app = await serve(by_index("Answer: 1", "Answer: 2"))
    session = SQLiteSession("test")
    await Runner.run(app.agent(app.voting()), "Question", session=session)
    _, reply = await session.get_items()
    session.close()
    assert reply["content"][0]["text"] == "Answer: 2"
    with pytest.raises(ValueError, match="share session"):
        app.run_source(session=session)


async def test_hosted_tools_and_conversations_need_consent(serve):
    """Each trace would search the web, or write to the conversation."""
    server, app = await serve("Hello!", responses=True)
    agent = Agent(name="test", model=app.voting(), tools=[WebSearchTool()])
    with pytest.raises(ValueError, match="web_search"):
        await Runner.run(agent, "Question")
    with pytest.raises(ValueError, match="conversation_id"):
        await Runner.run(agent.clone(tools=[]), "Question", conversation_id="c")
    assert not server.requests
    result = await Runner.run(agent.clone(model=app.voting(allow_side_effects=True)), "Question")
    assert result.final_output == "Hello!"


@pytest.mark.parametrize("stream", [False, True])
async def test_an_incomplete_response_raises_as_without_a_vote(serve, stream):
    """And costs one request."""
    server, app = await serve(Reply("Hel", finish_reason="length"), responses=True)
    with pytest.raises(ModelBehaviorError, match="incomplete"):
        await app.run(stream=stream)
    assert len(server.requests) == 1


async def test_a_run_that_needs_approval_casts_no_vote(serve):
    """Its tool does not run either."""
    _, app = await serve(call("Oslo", "Answer: 1"))
    tool = function_tool(app.tools.make(), needs_approval=True)
    source = run_source(Agent(name="test", model=app.model, tools=[tool]), "Question")
    with pytest.raises(AllTracesFailed, match="approval"):
        await Controller(source, max_traces=2).run()
    assert not app.tools.ran


@pytest.mark.parametrize("route", ["agent", "handoff", "config", "name"])
async def test_a_truncated_run_casts_no_vote_whichever_model_ends_it(serve, route):
    """After a handoff, or with a model that the run's config gives."""
    transfer = Reply(tool_calls=[("transfer_to_desk", {})])
    cut = Reply("Answer: 1", finish_reason="length")
    _, app = await serve(lambda got: transfer if got.body.get("tools") else cut)
    desk, config = Agent(name="desk", model=app.model), None
    first = Agent(
        name="triage", model=app.model, handoffs=[desk if route == "agent" else handoff(desk)]
    )
    if route == "config":
        first, config = Agent(name="any"), RunConfig(model=app.model)
    elif route == "name":
        provider = OpenAIProvider(openai_client=app.client, use_responses=False)
        first, config = Agent(name="any", model="mock"), RunConfig(model_provider=provider)
    result = await Controller(run_source(first, "?", run_config=config), max_traces=2).run()
    assert [trace.status for trace in result.traces] == ["truncated"] * 2


async def test_a_hook_that_has_gone_or_is_no_longer_called_is_an_error(serve, monkeypatch):
    """Without it, a truncated reply would vote."""
    _, app = await serve(Reply("Answer: 1", finish_reason="length"))
    kind, stream = type(app.model), type(app.model).stream_response
    monkeypatch.setattr(kind, "stream_response", lambda _, *a, **k: stream(app.model, *a, **k))
    with pytest.raises(SetupError, match="no longer streams through _fetch_response"):
        await app.run()
    monkeypatch.delattr(kind, "_fetch_response")
    with pytest.raises(SetupError, match="has no _fetch_response"):
        app.voting()
