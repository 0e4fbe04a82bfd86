"""What is particular to LangChain and LangGraph."""

import asyncio

import pytest

from asyncstop import AllTracesFailed, Controller, SetupError
from asyncstop.testing import Reply
from tests.integrations.support import SEED, by_index, call

pytest.importorskip("langchain_openai")

from langchain.agents.middleware import HumanInTheLoopMiddleware, SummarizationMiddleware
from langchain_core.caches import InMemoryCache
from langchain_core.language_models import FakeMessagesListChatModel
from langchain_core.messages import AIMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import MessagesState, StateGraph
from pydantic import BaseModel

from asyncstop.integrations.langchain import VotingModel, model_source, run_source
from tests.integrations.langchain_app import INPUT


@pytest.fixture
def framework():
    return "langchain"


class Place(BaseModel):
    city: str


@pytest.mark.parametrize("include_raw", [False, True])
@pytest.mark.parametrize("method", ["json_schema", "function_calling", "json_mode"])
async def test_with_structured_output_votes(serve, method, include_raw):
    """By whichever method the wrapped model offers."""
    texts = ['{"city": "Rome"}', '{"city": "Oslo"}']
    calls = [Reply(tool_calls=[("Place", text)]) for text in texts]
    _, app = await serve(by_index(*calls if method == "function_calling" else texts))
    chain = app.voting().with_structured_output(Place, method=method, include_raw=include_raw)
    output = await chain.ainvoke("Question")
    assert (output["parsed"] if include_raw else output) == Place(city="Oslo")


async def test_blocking_calls_vote_and_close_their_streams(serve):
    """They can be mixed with async calls on the same model."""
    endless = Reply(["word "] * 5000, delay=0.002)
    server, app = await serve(by_index(*["Answer: 1"] * 4, endless))
    model = app.voting(always=True, schedule="eager", max_traces=5)
    with app.model.root_client:
        first = await asyncio.to_thread(model.invoke, "Question")
        second = await model.ainvoke("Question")
        [third] = await asyncio.to_thread(list, model.stream("Question"))
    assert {first.text, second.text, third.text} == {"Answer: 1"}
    assert first.response_metadata["asyncstop"]["traces"] == 5
    await server.idle(timeout=2)


async def test_a_model_that_cannot_stream_votes():
    """Even one with no async methods."""
    replies = [AIMessage(f"Answer: {n}") for n in (1, 2, 2)]
    model = VotingModel(FakeMessagesListChatModel(responses=replies), max_traces=3, concurrency=1)
    assert (await model.ainvoke("Question")).text == "Answer: 2"


@pytest.mark.parametrize("streams", [True, False])
async def test_the_cache_is_bypassed(serve, streams):
    """Each trace is a request, even with no seed to tell them apart."""
    options = {"cache": InMemoryCache(), "disable_streaming": not streams}
    server, app = await serve("Answer: 1", responses=True, **options)
    await app.model.ainvoke("Question")
    await app.voting(stop=None, max_traces=3).ainvoke("Question")
    assert len(server.requests) == 4


async def test_usage_does_not_set_off_summarisation(serve):
    """The tokens of all traces are not taken for the size of the context."""
    server, app = await serve(by_index(call("Oslo")))
    summarise = SummarizationMiddleware(app.model, trigger=("tokens", 200), keep=("messages", 1))
    model = app.voting(stop=None, max_traces=24)
    state = await app.agent(model, tools=True, middleware=[summarise]).ainvoke(INPUT)
    assert state["messages"][1].usage_metadata["total_tokens"] > 200
    assert (state["messages"][0].text, len(server.requests)) == ("Question", 25)


async def test_hosted_tools_need_consent(serve):
    """Also when they were bound to a model that is used as a source."""
    server, app = await serve("Hello!", responses=True)
    tools = [{"type": "web_search"}]
    with pytest.raises(ValueError, match="web_search"):
        await app.voting().bind_tools(tools).ainvoke("Question")
    with pytest.raises(ValueError, match="web_search"):
        model_source(app.model.bind_tools(tools), "Question")
    assert not server.requests
    model = app.voting(allow_side_effects=True).bind_tools(tools)
    assert (await model.ainvoke("Question")).text == "Hello!"


async def test_whole_runs_stay_out_of_checkpoints_and_outer_streams(serve):
    """A graph around the vote streams only what its node returns."""
    _, app = await serve("Inner. Answer: 1")
    saver = InMemorySaver()
    inner = app.agent(app.model, checkpointer=saver)
    with pytest.raises(ValueError, match="thread_id"):
        run_source(inner, INPUT, config={"configurable": {"thread_id": "1"}})

    async def node(state):
        result = await Controller(run_source(inner, state), seed=SEED).run()
        return {"messages": [AIMessage(result.answer)]}

    outer = StateGraph(MessagesState).add_node(node).set_entry_point("node").compile()
    stream = outer.astream(INPUT, stream_mode="messages", subgraphs=True)
    assert [message.text async for _, (message, _) in stream] == ["1"]
    assert not saver.storage


async def test_cached_whole_runs_are_refused(serve):
    """They would be copies of the first."""
    _, app = await serve("Answer: 1", cache=InMemoryCache())
    with pytest.raises(SetupError, match="cached"):
        await Controller(app.run_source(), concurrency=1).run()


async def test_an_interrupted_run_casts_no_vote(serve):
    """Its tool does not run either."""
    _, app = await serve(call("Oslo", "Answer: 1"))
    approval = HumanInTheLoopMiddleware({"weather": True})
    source = run_source(app.agent(app.model, tools=True, middleware=[approval]), INPUT)
    with pytest.raises(AllTracesFailed, match="interrupted"):
        await Controller(source, max_traces=2).run()
    assert not app.tools.ran


@pytest.mark.parametrize("hook", ["_astream", "_get_ls_params", "_use_responses_api"])
async def test_a_hook_that_has_gone_is_an_error(serve, monkeypatch, hook):
    """At construction, and by name."""
    _, app = await serve("Answer: 1")
    for kind in type(app.model).__mro__:
        if hook in vars(kind):
            monkeypatch.delattr(kind, hook)
    with pytest.raises(SetupError, match=f"has no {hook}"):
        app.voting()


async def test_a_finish_reason_that_langchain_does_not_know_may_be_whole(serve):
    """Together ends a reply with "eos"."""
    _, app = await serve(Reply("Answer: 1", finish_reason="eos"))
    assert (await app.run()).output == "Answer: 1"
