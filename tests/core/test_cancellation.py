"""Promise 2, on asyncio, uvloop and trio: however the block ends, nothing outlives it."""

import asyncio
import contextvars
import functools
import math

import anyio
import pytest

from asyncstop import Chunk, Controller, DeepConf, Reason
from asyncstop._async import CLOSE_TIMEOUT
from asyncstop._engine.tasks import MAX_UNREAD_TOKEN_EVENTS
from asyncstop.events import RunEnded, TokensReceived, TraceEnded, TraceStarted
from asyncstop.testing import Script, Scripted, run_virtual

FOREVER = Script(seconds=math.inf)


async def eagerly(test):
    asyncio.get_running_loop().set_task_factory(getattr(asyncio, "eager_task_factory", None))
    await test()


@pytest.fixture(params=["asyncio", "eager", "uvloop", "trio"])
def loop(request):
    """Run a test function on this event loop, and check that it leaves no task."""

    def run(test):
        async def checked():
            before = len(anyio.get_running_tasks())
            await test()
            assert len(anyio.get_running_tasks()) == before

        if request.param == "trio":
            anyio.run(checked, backend="trio")
        elif request.param == "uvloop":
            pytest.importorskip("uvloop").run(checked())
        else:
            anyio.run(functools.partial(eagerly, checked) if request.param == "eager" else checked)

    return run


class SlowToClose:
    """A source whose streams never end, and whose cleanup awaits, as closing a socket does."""

    def __init__(self, *, shielded=False):
        self.open = 0
        self.shielded = shielded
        self.closing = anyio.Event()
        self.may_close = anyio.Event()

    async def __call__(self, request):
        self.open += 1
        try:
            yield "thinking"
            await anyio.sleep_forever()
        finally:
            with anyio.CancelScope(shield=self.shielded):
                self.closing.set()
                await self.may_close.wait()
                self.open -= 1


def test_a_decision_closes_the_rest_but_not_the_users_block(loop):
    """The block runs on after the decision, with the stragglers already closed."""

    async def test():
        source = Scripted(["Answer: 1"] * 4 + [FOREVER] * 36)
        async with Controller(source) as run:
            result = await run.result()
            await anyio.wait_all_tasks_blocked()
            seen_open = list(source.open)
        assert seen_open == []
        assert result.answer == "1"
        assert {trace.status for trace in result.traces[4:]} == {"cancelled"}

    loop(test)


def test_a_drop_closes_that_stream_alone(loop):
    """Its siblings stay open."""

    async def test():
        source = Scripted([FOREVER, Script(confidence=[9, 1, 1, 9]), FOREVER])
        prune = DeepConf(threshold=4, window=2)
        async with Controller(source, stop=None, max_traces=3, prune=prune):
            await anyio.wait_all_tasks_blocked()
            assert sorted(source.open) == [0, 2]
        assert source.open == []

    loop(test)


def test_an_outer_cancel_lets_cleanup_finish(loop):
    """A scope's cancel fires at every await, yet a source's cleanup runs to its end."""

    async def test():
        # Code for trio shields its own cleanup; code for asyncio expects not to need to.
        source = SlowToClose(shielded=anyio.get_cancelled_exc_class() is not asyncio.CancelledError)

        async def release():
            await source.closing.wait()
            await anyio.wait_all_tasks_blocked()
            source.may_close.set()

        async with anyio.create_task_group() as helpers:
            helpers.start_soon(release)
            with anyio.CancelScope() as scope:
                async with Controller(source) as run:
                    await anyio.wait_all_tasks_blocked()
                    assert source.open
                    scope.cancel()
                    await run.result()
            assert scope.cancelled_caught
            assert source.open == 0
        assert (await run.result()).reason is Reason.CANCELLED

    loop(test)


@pytest.mark.parametrize("again", [False, True])
async def test_native_cancel_waits_for_cleanup(again):
    """`Task.cancel`, even twice, neither cuts cleanup short nor gets lost."""
    source = SlowToClose()
    task = asyncio.create_task(Controller(source).run())
    await anyio.wait_all_tasks_blocked()
    task.cancel()
    await source.closing.wait()
    if again:
        task.cancel()
    await anyio.wait_all_tasks_blocked()
    assert not task.done()
    source.may_close.set()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert source.open == 0


def test_asyncio_timeout_comes_out_as_a_timeout():
    """And the streams are closed by then."""
    source = Scripted([FOREVER])

    async def main():
        async with asyncio.timeout(5):
            await Controller(source).run()

    with pytest.raises(TimeoutError):
        run_virtual(main())
    assert source.requests
    assert source.open == []


@pytest.mark.parametrize("steps", range(12))
async def test_cancel_at_every_await(steps):
    """Wherever in a short run the cancel lands, no stream or task is left."""
    source = Scripted([Script("Answer: 1", tokens=2), FOREVER])
    task = asyncio.create_task(Controller(source).run())
    for _ in range(steps):
        await asyncio.sleep(0)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert source.open == []
    assert asyncio.all_tasks() == {asyncio.current_task()}


def test_cleanup_that_hangs_is_given_up_on():
    """The block ends after the grace period."""

    async def main():
        async with Controller(SlowToClose()):
            await anyio.sleep(1)
        return anyio.current_time()

    assert run_virtual(main()) == pytest.approx(1 + CLOSE_TIMEOUT)


def test_an_error_in_the_block_comes_out_as_itself(loop):
    """It is not wrapped in a group, and keeps its cause."""

    async def test():
        source = Scripted([FOREVER])
        error, cause = ValueError("mine"), KeyError("why")

        async def main():
            async with Controller(source):
                await anyio.wait_all_tasks_blocked()
                raise error from cause

        with pytest.raises(ValueError, match="mine") as caught:
            await main()
        assert (caught.value, caught.value.__cause__, source.open) == (error, cause, [])

    loop(test)


@pytest.mark.parametrize("waits", ["result", "events", "nothing"])
@pytest.mark.parametrize("is_async", [False, True])
def test_an_error_in_a_callback_comes_out_as_itself(loop, waits, is_async):
    """It is raised once, from whichever of the result, the events or the exit comes first."""

    def extract(text):
        raise LookupError("my bug")

    async def extract_later(text):
        await anyio.lowlevel.checkpoint()
        extract(text)

    async def test():
        source = Scripted(["x", FOREVER])

        async def main():
            async with Controller(source, extract=extract_later if is_async else extract) as run:
                if waits == "result":
                    await run.result()
                elif waits == "events":
                    [event async for event in run]
                await anyio.wait_all_tasks_blocked()

        with pytest.raises(LookupError, match="my bug"):
            await main()
        assert source.open == []

    loop(test)


def test_breaking_out_of_the_events_leaves_nothing(loop):
    """The events are a plain iterator, with no scope of their own to unwind."""

    async def test():
        source = Scripted([FOREVER])
        async with Controller(source) as run:
            async for event in run:
                assert event == TraceStarted(0, None, "sample")
                break
        assert source.open == []

    loop(test)


def test_a_stream_that_never_suspends_lets_others_run(loop):
    """An endless cached stream neither starves its siblings nor ignores the decision."""

    async def source(request):
        while request.index == 4:
            yield Chunk(tokens=1)
        await anyio.lowlevel.checkpoint()
        yield "Answer: 1"

    async def test():
        result = await Controller(source).run()
        assert result.traces[4].status == "cancelled"
        assert result.traces[4].tokens < 100

    loop(test)


async def test_a_slow_listener_loses_only_token_events():
    """The run ends while nobody reads, and the gap is counted on the next token event."""
    caught_up = anyio.Event()

    async def source(request):
        for number in range(MAX_UNREAD_TOKEN_EVENTS + 5):
            yield f"{number} "
        await caught_up.wait()
        yield "\nAnswer: 1"

    async with Controller(source, max_traces=1, token_events=True) as run:
        await anyio.wait_all_tasks_blocked()
        events = [await anext(run), await anext(run)]
        caught_up.set()
        await run.result()
        events += [event async for event in run]
    tokens = [event for event in events if isinstance(event, TokensReceived)]
    assert (len(tokens), tokens[-1].skipped) == (MAX_UNREAD_TOKEN_EVENTS + 1, 5)
    assert any(isinstance(event, TraceEnded) for event in events)
    assert isinstance(events[-1], RunEnded)


async def test_the_result_is_frozen_at_the_decision():
    """A source that swallows its cancel and finishes late changes nothing."""

    async def source(request):
        if request.index >= 4:
            with pytest.raises(asyncio.CancelledError):
                await anyio.sleep_forever()
        await anyio.lowlevel.checkpoint()
        yield f"Answer: {request.index // 4}"

    async with Controller(source) as run:
        result = await run.result()
    assert run.snapshot().traces == result.traces
    assert [(candidate.answer, candidate.votes) for candidate in result.tally] == [("0", 3)]


async def test_each_stream_stays_in_one_task_and_context():
    """Sources may hide cancel scopes, and never see a sibling's context variables."""
    mark = contextvars.ContextVar("mark", default=None)
    seen = []

    async def source(request):
        task, inherited = asyncio.current_task(), mark.get()
        mark.set(request.index)
        try:
            with anyio.fail_after(60):
                yield Chunk("x", [[-1, -1]])
        finally:
            seen.append((asyncio.current_task() is task, inherited))

    prune = DeepConf(threshold=5, window=1)
    await Controller(source, prune=prune, stop=None, max_traces=3, concurrency=1).run()
    assert seen == [(True, None)] * 3
