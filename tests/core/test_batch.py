"""`Batch`, on the virtual clock and over real sockets."""

import asyncio
import gc
import itertools
import weakref

import anyio
import pytest

from asyncstop import AllTracesFailed, Batch, Cascade, Controller, LogprobsError, Result, SetupError
from asyncstop.backends import LimitExceeded, Limits, OpenAICompatible, limited
from asyncstop.cosq import GroundedCoSQ
from asyncstop.testing import LoopbackServer, MockModel, Reply, Script, Scripted, run_virtual


def says(text, seconds=1.0, **script):
    return Scripted([Script(f"Answer: {text}", seconds=seconds, **script)])


def fails(error, seconds=0.0):
    return Controller(says("", seconds, error=error))


def test_results_come_in_input_order_with_failures_in_place():
    """One run's broken traces, bad callback or refused prompt leave the others alone."""
    runs = [
        Controller(says(1, seconds=9)),
        fails(OSError("broken")),
        Controller(says(2), extract=lambda text: 1 / 0),
        fails(SetupError("The prompt is too long", status=400)),
        Cascade(Controller(says(3))),
        GroundedCoSQ(MockModel().chat, "What is 17 * 23?"),
    ]
    batch = Batch(runs)
    first, *failures, cascade, cosq = run_virtual(batch.run())
    assert (first.answer, cascade.answer, type(cosq).__name__) == ("1", "3", "CoSQResult")
    assert list(map(type, failures)) == [AllTracesFailed, ZeroDivisionError, SetupError]
    assert (batch.done, batch.failed) == (6, 3)


def test_iterating_gives_each_as_it_ends():
    """With its index in the input."""

    async def main():
        async with Batch(Controller(says(n, seconds=n)) for n in (3, 1, 2)) as batch:
            return [(index, result.answer) async for index, result in batch]

    assert run_virtual(main()) == [(1, "1"), (2, "2"), (0, "3")]


@pytest.mark.parametrize(
    "error", [SetupError("Wrong key", status=401), LogprobsError("No logprobs", status=400)]
)
def test_a_setup_error_stops_everything_at_once(error):
    """Streams close, nothing more is taken, and what had finished can still be read."""
    slow = says(2, seconds=100)
    endless = (Controller(slow) for _ in itertools.count())
    batch = Batch(itertools.chain([Controller(says(1)), fails(error, seconds=2)], endless))

    async def main():
        with pytest.raises(type(error), match=str(error)):
            await batch.run()
        return anyio.current_time()

    assert (run_virtual(main()), slow.open) == (2, [])
    assert {index: result.answer for index, result in batch.results.items()} == {0: "1"}


def test_the_same_refusal_for_every_run_is_a_setup_error():
    """A setting that the server rejects must not be tried on a million prompts."""
    runs = (fails(SetupError("Unknown field", status=400)) for _ in itertools.count())
    with pytest.raises(SetupError, match="Unknown field"):
        run_virtual(Batch(runs).run())


@pytest.mark.parametrize("streams", [2, 16, 400])
def test_runs_start_as_the_limits_have_room(streams):
    """The limit is filled, and few runs are taken before they can be served."""
    limits, source = Limits(concurrency=streams), says(1)
    model, queues = limited(lambda: source, limits), []

    def runs():
        for _ in range(300):
            queues.append(limits.waiting)
            yield Controller(model(), stop=None, max_traces=4)

    async def main():
        await Batch(runs()).run()
        return anyio.current_time()

    assert run_virtual(main()) == 1200 / streams
    assert max(queues) <= streams // 8 + 4


@pytest.mark.parametrize(("concurrency", "expected"), [(None, 32), (5, 5), (100, 100)])
def test_how_many_runs_share_an_unknown_source(concurrency, expected):
    """A source that reports nothing gets a modest number, unless the user says otherwise."""
    source = says(1)
    runs = (Controller(source, max_traces=1) for _ in range(200))
    run_virtual(Batch(runs, concurrency=concurrency).run())
    assert source.most_open == expected


def test_nothing_is_kept_or_run_far_ahead_of_a_slow_reader():
    """So memory stays flat however long the input is."""
    alive = weakref.WeakSet()

    def runs():
        while True:
            alive.add(run := Controller(says(1), max_traces=1))
            yield run

    async def main():
        async with Batch(runs()) as batch:
            for _ in range(300):
                await anext(batch)
                await anyio.sleep(60)
            gc.collect()
            return batch.done, len(alive)

    done, kept = run_virtual(main())
    assert (done <= 332, kept <= 32) == (True, True)


def test_a_spend_cap_keeps_what_it_bought():
    """`run` marks the rest, and iterating raises once the last answer has been read."""

    def runs(count):
        model = limited(lambda: says(1), Limits(max_spend=10, prices=(0, 1e6)))
        return (Controller(model(), stop=None, max_traces=2) for _ in count)

    outcomes = run_virtual(Batch(runs(range(50))).run())
    assert list(map(type, outcomes)) == [Result] * 5 + [LimitExceeded] * 45
    seen = []

    async def main():
        async with Batch(runs(itertools.count())) as batch:
            async for _, outcome in batch:
                seen.append(type(outcome))

    with pytest.raises(LimitExceeded, match="max_spend=10"):
        run_virtual(main())
    assert seen.count(Result) == 5


def test_runs_may_arrive_over_time():
    """An async iterable that is waiting does not hold back the results so far."""

    async def runs():
        for number in range(2):
            yield Controller(says(number))
            await anyio.sleep(10)

    async def main():
        async with Batch(runs()) as batch:
            return [(result.answer, anyio.current_time()) async for _, result in batch]

    assert run_virtual(main()) == [("0", 1), ("1", 11)]


def test_an_error_from_the_iterable_lets_started_runs_finish():
    """They have been paid for."""
    batch = Batch([Controller(says(1)), "What is 2 + 2?"])
    with pytest.raises(TypeError, match="takes runs such as Controller"):
        run_virtual(batch.run())
    assert batch.results[0].answer == "1"


@pytest.mark.parametrize("leave", ["break", "raise", "cancel", "scope"])
async def test_nothing_outlives_the_block(leave):
    """However the block is left, the server sees every stream close."""
    async with LoopbackServer(Reply("Let me think", hold=True)) as server:
        llm = OpenAICompatible(server.url, model="m", limits=Limits(concurrency=6))
        full, scope = asyncio.Event(), anyio.CancelScope()

        async def main():
            with scope:
                async with Batch(Controller(llm.chat("?")) for _ in itertools.count()):
                    await server.until(lambda: len(server.requests) == 6)
                    full.set()
                    if leave == "raise":
                        raise KeyError
                    if leave != "break":
                        await anyio.sleep_forever()

        task = asyncio.create_task(main())
        await full.wait()
        {"cancel": task.cancel, "scope": scope.cancel}.get(leave, lambda: None)()
        [outcome] = await asyncio.gather(task, return_exceptions=True)
        assert (llm.limits.in_flight, llm.limits.waiting) == (0, 0)
        await server.idle()
    expected = {"raise": KeyError, "cancel": asyncio.CancelledError}.get(leave, type(None))
    assert type(outcome) is expected
    assert [request.abandoned for request in server.requests] == [True] * 6


def test_blocking_with_a_progress_bar(capsys):
    """The bar shows the count and the spend, on standard error."""
    model = limited(lambda: says(1, seconds=0), Limits(prices=(0, 1e6)))
    batch = Batch([Controller(model(), max_traces=1) for _ in range(3)], progress=True)
    assert [result.answer for result in batch.run_sync()] == ["1"] * 3
    out, err = capsys.readouterr()
    assert (out, batch.spent) == ("", 3)
    assert "3/3 0 failed, 3.0000 spent" in err
    with pytest.raises(RuntimeError, match="already run"):
        batch.run_sync()


def test_on_trio():
    """Under limits, too."""
    model = limited(lambda: says(1, seconds=0), Limits(concurrency=2))
    results = anyio.run(Batch(Controller(model()) for _ in range(20)).run, backend="trio")
    assert [result.answer for result in results] == ["1"] * 20


def test_a_prompt_that_moderation_flags_fails_only_its_own_run():
    flagged = Script(error=SetupError("Your input was flagged by moderation", status=403))
    runs = [Controller(Scripted([each])) for each in ("Answer: 1", flagged, "Answer: 2")]
    first, second, third = run_virtual(Batch(runs).run())
    assert (first.answer, second.status, third.answer) == ("1", 403, "2")
