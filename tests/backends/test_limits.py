"""`Limits`, mostly on the virtual clock."""

import asyncio
import random
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest

from asyncstop import Chunk, Controller, Ensemble, TraceError, TraceRequest
from asyncstop.backends import LimitExceeded, Limits, OpenAICompatible, TransientError, limited
from asyncstop.sources import DescribedSource, Prices, Profile, SourceInfo
from asyncstop.testing import LoopbackServer, Reply, Scripted, run_virtual
from benchmarks.many_prompts import Server, busy, by_batch, by_gather, capped
from benchmarks.rate_limit import TRACE_COST, simulate
from tests.backends.support import read


def recorded(limits, *, seconds=1.0, prompt=100, output=10, faults=()):
    """A limited source whose traces take `seconds`, and a list of when each was sent."""
    sent, faults = [], list(faults)

    async def trace(request):
        sent.append((f"{request.run_id}{request.index}", anyio.current_time()))
        if faults:
            raise faults.pop(0)
        await anyio.sleep(seconds)
        yield Chunk("1", tokens=output)

    return limited(lambda: DescribedSource(trace, SourceInfo(prompt_tokens=prompt)), limits)(), sent


async def together(*reads):
    return await asyncio.gather(*reads, return_exceptions=True)


def test_older_runs_go_first():
    """Even past a newer run's traces that have waited longer."""
    source, sent = recorded(Limits(concurrency=1))
    runs = [("c", 3), ("c", 3), ("b", 2), ("a", 1), ("b", 2)]
    run_virtual(together(*(read(source, run_id=name, run_order=age) for name, age in runs)))
    assert [name[0] for name, _ in sent] == list("cabbc")


def test_a_crowd_waits():
    """No queue is too long."""
    source, sent = recorded(Limits(concurrency=5))

    async def main():
        with anyio.move_on_after(1.5):
            await asyncio.gather(*(read(source) for _ in range(10_100)))

    run_virtual(main())
    assert len(sent) == 10


def test_a_run_in_several_waves_keeps_its_place():
    """One newer run fills the gaps between its waves, and the others wait for them both."""
    sent = []

    def chat(name):
        async def trace(request):
            sent.append(name)
            await anyio.sleep(1)
            yield "1"

        return trace

    model = limited(chat, Limits(concurrency=1))
    runs = [Controller(model(name), stop=None, max_traces=3, concurrency=1) for name in "abcdef"]
    run_virtual(by_gather(runs))
    assert "".join(sent) == "abababcdcdcdefefef"


def test_with_no_limit_given_sockets_do_not_run_out(monkeypatch):
    """Half of the files that the process may open are left to the rest of the program."""
    monkeypatch.setattr("os.sysconf", lambda name: 16, raising=False)
    source, sent = recorded(Limits())
    run_virtual(together(*(read(source) for _ in range(10))))
    assert [at for _, at in sent] == [0] * 8 + [1] * 2


@pytest.mark.parametrize("cap", [{}, {"max_spend": 100, "prices": (1, 1)}])
def test_runs_take_turns(cap):
    """A small run does not wait for all of a big one that came first."""
    source, sent = recorded(Limits(concurrency=1, take_turns=True, **cap))
    reads = [read(source, run_id="a", index=i) for i in range(5)]
    run_virtual(together(*reads, *(read(source, run_id="b", index=i) for i in range(2))))
    assert sent == list(zip(["a0", "a1", "b0", "a2", "b1", "a3", "a4"], range(7), strict=True))


def test_needed_before_speculative():
    """A speculative trace gives way until its run, with no notice, finds that it needs it."""
    source, sent = recorded(Limits(concurrency=1))
    guess, promoted = (TraceRequest(i, 0, run_id="a", speculative=True) for i in (1, 2))

    async def drain(request):
        return [chunk async for chunk in source(request)]

    async def promote():
        await anyio.sleep(1.5)
        assert promoted.queued
        promoted.speculative = False

    needed = [read(source, run_id="b", index=i) for i in range(2)]
    outcomes = run_virtual(
        together(read(source, run_id="a"), drain(guess), drain(promoted), *needed, promote())
    )
    assert [name for name, _ in sent] == ["a0", "b0", "a2", "b1", "a1"]
    assert outcomes[-1] is None
    assert not promoted.queued


@pytest.mark.parametrize("limit", [{"requests_per_minute": 120}, {"tokens_per_minute": 120 * 1100}])
def test_rates(limit):
    """No 60 seconds hold more than the limit, even when output is most of the cost."""
    source, sent = recorded(Limits(**limit), output=1000)

    async def main():
        await read(source)
        await together(*(read(source) for _ in range(400)))

    run_virtual(main())
    times = [at for _, at in sent]
    assert 116 <= max(sum(start <= at < start + 60 for at in times) for start in times) <= 120


def test_a_prompt_above_the_limit_still_goes():
    """A request that no minute could hold is sent, and those after it wait off the debt."""
    source, sent = recorded(Limits(tokens_per_minute=610), prompt=990)
    run_virtual(together(read(source), read(source)))
    assert [round(at) for _, at in sent] == [0, 100]


def test_a_429_pauses_everyone():
    """Traces of other runs wait out the pause too, behind the one that was refused."""
    limits = Limits(prices=(1e6, 0))
    source, sent = recorded(limits, faults=[TransientError("", status=429, retry_after=30)])

    async def later():
        await anyio.sleep(5)
        await read(source, run_id="b")

    run_virtual(together(read(source, run_id="a"), later()))
    assert sent == [("a0", 0), ("a0", 30), ("b0", 30.01)]
    assert limits.spent == pytest.approx(200)


@pytest.mark.parametrize("idle", [60, 86_400])
def test_the_pause_fades_with_time(idle):
    """A bad half minute leaves no mark once it is a minute in the past."""
    faults = [TransientError("", status=429, retry_after=1.5) for _ in range(20)]
    source, sent = recorded(Limits(), faults=faults)

    async def main():
        for _ in range(5):
            await together(read(source))
        await anyio.sleep(idle)
        await together(*(read(source) for _ in range(400)))

    run_virtual(main())
    assert sent[19][1] > 25
    assert sent[-1][1] - sent[-400][1] < 0.01


@pytest.mark.parametrize("way", [by_batch, by_gather])
@pytest.mark.parametrize("told", [True, False])
def test_a_rate_limited_server_is_kept_busy(way, told):
    """A short run of the benchmark, with the limit given or learnt from 429s."""
    limits = Limits(requests_per_minute=600 if told else None)
    used, lost = busy(150, Server(10, burst=1, contested=0), limits, way)
    assert (used > 0.95, lost) == (True, 0)


@pytest.mark.parametrize("way", [by_batch, by_gather])
@pytest.mark.parametrize(
    "limits", [{}, {"concurrency": 64}, {"concurrency": 64, "take_turns": True}], ids=str
)
def test_a_spend_cap_buys_whole_answers(way, limits):
    """Nearly all of it goes to runs that finish, and it is passed by at most one trace."""
    answers, useful, spent = capped(100, 1.0, way, 1 / 3, **limits)
    assert (20 < answers < 100, useful > 0.9, 1 <= spent < 1.003) == (True, True, True)


def several(limits, *, max_n=8):
    """A limited source that gives `n` traces of two tokens, each repeating the prompt's counts."""

    async def trace(request):
        await anyio.sleep(1)
        for choice in range(request.n):
            yield Chunk("1", choice=choice)
        counts = {"prompt_tokens": 1000, "cache_read_tokens": 600, "cache_write_tokens": 300}
        for choice in range(request.n):
            yield Chunk(choice=choice, output_tokens=2, finish_reason="stop", **counts)

    info = SourceInfo(prompt_tokens=900, profile=Profile(max_n=max_n))
    return limited(lambda: DescribedSource(trace, info), limits)()


@pytest.mark.parametrize(
    ("prices", "bill"),
    [
        ((10, 100), 1000 + 6000 + 3750 + 800),
        ((10, 100, 1), 1000 + 600 + 3750 + 800),
        ([10, 100, 1, 20], 1000 + 600 + 6000 + 800),
        (Prices(10, 100, cache_write=0), 1000 + 6000 + 0 + 800),
    ],
)
def test_the_bill_of_one_request_for_several_traces(prices, bill):
    """The prompt is charged once, and its cached parts at their own prices."""
    source = several(limits := Limits(prices=prices))
    run_virtual(read(source, n=4))
    assert limits.spent == pytest.approx(bill / 1e6)
    assert source.info.profile.prices == Prices(*prices)


def test_a_request_closed_early_is_priced_like_its_siblings():
    """Its own usage never comes, and the full price would overstate a cached prompt tenfold."""
    source = several(limits := Limits(prices=(10, 0, 0, 10)))

    async def main():
        await read(source)
        with anyio.move_on_after(0.5):
            await read(source)

    run_virtual(main())
    assert limits.spent == pytest.approx(2 * 400 * 10 / 1e6)


def test_each_of_several_traces_takes_a_slot():
    """And no request is planned that could never fit."""
    source = several(Limits(concurrency=6))

    async def ends(n):
        await read(source, n=n)
        return anyio.current_time()

    assert run_virtual(together(ends(4), ends(2), ends(1))) == [1, 1, 2]
    assert source.info.profile.max_n == 6


def test_sources_of_one_model_share_a_profile():
    """So that what one run learns serves the next."""
    model = limited(lambda: Scripted(["1"]), Limits(prices=(1, 2)))
    assert model().info.profile is model().info.profile
    assert model().info.profile.prices == Prices(1, 2)


def test_a_long_retry_after_fails_at_once():
    """A quota that is gone for an hour makes a quick error, and holds nobody up."""
    source, sent = recorded(Limits(), faults=[TransientError("", status=429, retry_after=3600)])
    refused, _ = run_virtual(together(read(source), read(source)))
    assert (refused.status, [at for _, at in sent]) == (429, [0, 0])


def test_backoff():
    """Without Retry-After the waits double, with jitter, until the retries run out."""
    source, sent = recorded(Limits(), faults=[TraceError("down", status=502)] * 9)
    with pytest.raises(TraceError, match="down"):
        run_virtual(read(source))
    assert len(sent) == 4
    for step, longest in enumerate([0.5, 1, 2]):
        assert longest / 2 <= sent[step + 1][1] - sent[step][1] <= longest


def test_the_queue_is_bounded():
    """One trace too many is refused at once."""
    source, sent = recorded(Limits(concurrency=1, max_queue=2))
    *_, refused = run_virtual(together(*(read(source) for _ in range(4))))
    assert (type(refused), refused.status, len(sent)) == (LimitExceeded, 429, 3)


def test_the_spend_cap_ends_runs():
    """Once the cap is reached, waiting traces are refused too."""
    limits = Limits(concurrency=1, max_spend=1.75, prices=(5000, 50_000))
    source, sent = recorded(limits)
    with pytest.raises(LimitExceeded, match=r"max_spend=1\.75"):
        run_virtual(Controller(source).run())
    assert (len(sent), limits.spent, limits.waiting) == (2, pytest.approx(2), 0)


def test_the_spend_cap_spares_a_run_that_needs_no_more():
    """Speculative traces that the cap holds back do not end a run."""
    source, sent = recorded(Limits(concurrency=1, max_spend=2.25, prices=(5000, 50_000)))
    assert run_virtual(Controller(source, schedule="eager").run()).decided
    assert len(sent) == 3


def test_a_trace_that_was_never_sent_costs_nothing():
    """A decision cancels queued traces before they take the freed slot."""
    source, sent = recorded(Limits(concurrency=1))
    result = run_virtual(Controller(source, schedule="eager").run())
    assert (len(result.traces), len(sent), result.prompt_tokens) == (40, 3, 300)


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_no_cancel_strands_a_permit(backend):
    """Traces cancelled at any moment, waiting or running, leave the rest to finish."""
    limits = Limits(concurrency=3, requests_per_minute=10**6)
    source, _ = recorded(limits, seconds=0.002)
    dice, finished = random.Random(0), []

    async def one(patience):
        with anyio.move_on_after(patience):
            await read(source, run_id=str(dice.randrange(5)), speculative=dice.random() < 0.5)
            finished.append(patience)

    async def main():
        with anyio.fail_after(20):
            async with anyio.create_task_group() as tasks:
                for number in range(200):
                    tasks.start_soon(one, dice.uniform(0, 0.05) if number % 5 else None)

    anyio.run(main, backend=backend)
    assert (finished.count(None), limits.in_flight, limits.waiting) == (40, 0, 0)


async def test_threads_share_a_limit():
    """Blocking runs in several threads, each on its own loop, keep to one concurrency."""
    async with LoopbackServer(Reply("Answer: 1", delay=0.002)) as server:
        limits = Limits(concurrency=2)
        source = OpenAICompatible(server.url, model="m", limits=limits).chat("?")
        with ThreadPoolExecutor(4) as threads:
            runs = [Controller(source, stop=None, max_traces=2).run_sync for _ in range(8)]
            results = await asyncio.gather(*(asyncio.wrap_future(threads.submit(r)) for r in runs))
    assert ([result.answer for result in results], server.most_open) == (["1"] * 8, 2)
    assert (limits.in_flight, limits.waiting) == (0, 0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"concurrency": 0}, "concurrency.*0"),
        ({"requests_per_minute": float("nan")}, "requests_per_minute.*nan"),
        ({"max_spend": 5}, "needs prices"),
        ({"prices": 3}, "prices.*3"),
        ({"prices": (1, None)}, "prices.*None"),
        ({"prices": (1, 2, -1)}, "prices.*-1"),
    ],
)
def test_bad_limits(options, message):
    """A wrong limit is named at construction."""
    with pytest.raises(ValueError, match=message):
        Limits(**options)


def test_tickets_under_a_rate_limit():
    """A short run of the benchmark: the limit is used, the cap kept, and no ticket starves."""
    outcome = simulate(6, tokens=9_000_000)
    assert (outcome.used > 0.95, outcome.refused, outcome.unanswered) == (True, 0, 0)
    capped = simulate(5, requests=7500, max_spend=1)
    assert 0.9 < capped.cost <= 1 + capped.most_in_flight * TRACE_COST


def test_an_ensemble_under_limits_keeps_its_members_apart():
    """Or one confidence threshold would span two models."""
    model = limited(lambda: Ensemble(Scripted(["1"]), Scripted(["2"])), Limits(concurrency=1))
    result = run_virtual(Controller(model(), stop=None, max_traces=4).run())
    assert [usage.traces for usage in result.usage.values()] == [2, 2]
