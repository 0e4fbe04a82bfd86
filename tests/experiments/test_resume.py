"""Nothing is lost, and nothing is paid for twice."""

import asyncio
import signal
import sqlite3
from collections import Counter
from contextlib import closing
from dataclasses import replace as changed

import pytest
from msgspec.structs import replace

from asyncstop.errors import SetupError
from asyncstop.experiments import Config, Pace, read_records, run
from asyncstop.experiments._running.runner import GIVE_UP_AFTER
from asyncstop.strategies import Endpoint, Strategy
from asyncstop.testing import LoopbackServer, Reply
from tests.experiments import stored
from tests.experiments.serving import command, lines, number, numbered, right, write_numbered

THREE = Strategy(strategy="majority", max_traces=3)
TOO_LONG = Reply("The prompt exceeds the context", status=400)
MOCK = Config(endpoint=Endpoint(mock=True), conditions={"three": THREE})


def on(server, strategy=THREE):
    return Config(endpoint=Endpoint(base_url=server.url, model="m"), conditions={"c": strategy})


def cached_traces(folder):
    with closing(sqlite3.connect(folder / "cache.sqlite")) as cache:
        return cache.execute("SELECT count(*) FROM traces").fetchone()[0]


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT])
async def test_killed_halfway(tmp_path, stop):
    """The same command finishes every question once, and asks for no finished trace again."""
    stalling, asked, out = True, Counter(), tmp_path / "out"

    def reply(request):
        asked[number(request)] += 1
        late = number(request) > 10 or (number(request) == 10 and asked[10] == 3)
        return Reply("Answer: 0", hold=True) if stalling and late else right(request)

    async with LoopbackServer(reply) as server:
        arguments = [write_numbered(tmp_path / "q.jsonl", 20), "--out", out, "--model", "m"]
        arguments += ["--base-url", server.url, "--strategy", "majority", "--max-traces", 3]
        async with command(*arguments) as process:
            await server.until(lambda: len(lines(out / "records.jsonl")) == 10, timeout=60)
            await server.until(lambda: cached_traces(out) == 32)
            with pytest.raises(SetupError, match="in use by another run"):
                await run(numbered(20), out, on(server))
            process.send_signal(stop)
            assert await process.wait() == {signal.SIGKILL: -9, signal.SIGINT: 130}[stop]
        await server.idle()
        stalling, asked = False, Counter()
        assert (await asyncio.to_thread(stored.command, "run", *arguments)).exit_code == 0
    assert asked == {10: 1} | dict.fromkeys(range(11, 20), 3)
    found = sorted((line["answer"], line["outcome"]) for line in lines(out / "records.jsonl"))
    assert found == sorted((str(n), "correct") for n in range(20))


@pytest.mark.parametrize("ending", [b"", b"\n", b"\0" * 50])
async def test_a_torn_last_line(tmp_path, ending):
    """Its question is redone from the cache, and the pool gains no second line for it."""
    config, records = replace(MOCK, record=True), tmp_path / "records.jsonl"
    await run(numbered(4), tmp_path, config)
    before = lines(records)
    records.write_bytes(records.read_bytes()[:-40] + ending)
    assert len(list(read_records(tmp_path))) == 3
    assert (await run(numbered(4), tmp_path, config)).resumed == 3
    after = lines(records)
    assert [(r["id"], r["tally"]) for r in after] == [(r["id"], r["tally"]) for r in before]
    assert after[-1]["fresh_tokens"] == 0
    assert [line["id"] for line in lines(tmp_path / "pool.jsonl")] == [r["id"] for r in after]


async def test_damage_elsewhere_is_named_and_left(tmp_path):
    """No good record after it is cut off."""
    await run(numbered(3), tmp_path, MOCK)
    (records := tmp_path / "records.jsonl").write_bytes(damaged := records.read_bytes()[5:])
    with pytest.raises(ValueError, match="line 1 is damaged"):
        await run(numbered(3), tmp_path, MOCK)
    assert records.read_bytes() == damaged


@pytest.mark.parametrize("flags", [["--no-cache"], []], ids=["records", "cache"])
async def test_a_full_disk(tmp_path, flags):
    """A write that the system cuts short stops the run with a message, and it later resumes."""
    resource = pytest.importorskip("resource")
    arguments = [write_numbered(tmp_path / "q.jsonl", 40), "--out", out := tmp_path / "out"]
    arguments += ["--mock", "--strategy", "majority", "--max-traces", 3, *flags]

    def fill():
        resource.setrlimit(resource.RLIMIT_FSIZE, (40_000, 40_000))

    async with command(*arguments, preexec_fn=fill) as process:
        output, _ = await process.communicate()
    assert process.returncode == 1
    assert output.splitlines()[-1].startswith(b"Error: cannot")
    await run(numbered(40), out, replace(MOCK, conditions={"majority": THREE}))
    assert sorted(line["id"] for line in lines(out / "records.jsonl")) == sorted(
        question.id for question in numbered(40)
    )


async def test_nothing_but_failures_stops_the_run(tmp_path):
    """But questions that always fail do not keep a resumed run from the rest."""

    def reply(request):
        return TOO_LONG if number(request) < GIVE_UP_AFTER else right(request)

    async with LoopbackServer(reply) as server:
        config, questions = on(server, Strategy(strategy="cot")), numbered(GIVE_UP_AFTER + 5)
        with pytest.raises(SetupError, match=r"in a row failed.*context"):
            await run(questions, tmp_path, config, pace=Pace(questions=1))
        assert len(server.requests) == GIVE_UP_AFTER
        assert (await run(questions, tmp_path, config, pace=Pace(questions=1))).done == 5


async def test_a_changed_run_is_refused(tmp_path):
    """The message names the difference, and the folder is untouched. The pace may change."""
    first, second = questions = numbered(2)
    await run(questions, tmp_path, MOCK)
    before = {path: path.read_bytes() for path in tmp_path.glob("*.json*")}
    more, hot = replace(THREE, max_traces=4), replace(THREE, sampling={"temperature": 1})
    for other, config, message in [
        (questions, replace(MOCK, seed=1), "seed was 0, and is now 1"),
        (questions, replace(MOCK, conditions={"three": more}), "three.max_traces was 3, and is"),
        (questions, replace(MOCK, conditions={"three": hot}), "sampling.temperature was 0.7"),
        (questions, replace(MOCK, record=True), "'three' was not recorded from the start"),
        ([first], MOCK, "1 of its questions would be left out, such as 'q1'"),
        ([first, changed(second, text="Other?")], MOCK, "the text of question 'q1' was"),
        ([first, changed(second, gold=("9",))], MOCK, "the gold of question 'q1' was"),
    ]:
        with pytest.raises(ValueError, match=message):
            await run(other, tmp_path, config)
    assert (await run(questions, tmp_path, MOCK, pace=Pace(concurrency=1))).resumed == 2
    assert {path: path.read_bytes() for path in before} == before


async def test_another_route_is_another_server(tmp_path):
    """A URL's query may choose the deployment, though it is never stored."""
    async with LoopbackServer(right) as server:
        blue, green = (Endpoint(base_url=f"{server.url}?pool={n}", model="m") for n in "bg")
        await run(numbered(1), tmp_path, replace(on(server), endpoint=blue))
        with pytest.raises(ValueError, match="query"):
            await run(numbered(2), tmp_path, replace(on(server), endpoint=green))


async def test_a_mistyped_model_can_be_put_right(tmp_path):
    """A folder in which nothing has finished takes a new config."""
    async with LoopbackServer(right, model_name="m") as server:
        wrong = replace(on(server), endpoint=Endpoint(base_url=server.url, model="n"))
        with pytest.raises(SetupError, match="404"):
            await run(numbered(2), tmp_path, wrong)
        assert (await run(numbered(2), tmp_path, on(server))).done == 2


@pytest.mark.parametrize("name", ["config.json", "manifest.json", "records.jsonl"])
async def test_somebody_elses_files_are_not_overwritten(tmp_path, name):
    """As when the working folder is given for the run's."""
    (tmp_path / name).write_text("{}")
    with pytest.raises(ValueError, match=name):
        await run(numbered(1), tmp_path, MOCK)
    assert (tmp_path / name).read_text() == "{}"


async def test_cancelling_closes_every_stream(tmp_path):
    """And the folder is free again at once."""
    async with LoopbackServer([*[Reply("An", hold=True)] * 4, "Answer: 0"]) as server:
        task = asyncio.create_task(run(numbered(9), tmp_path, on(server), pace=Pace(concurrency=4)))
        await server.until(lambda: server.open == 4)
        task.cancel()
        await asyncio.wait([task])
        await server.idle()
        assert task.cancelled()
        assert [request.abandoned for request in server.requests] == [True] * 4
        assert (await run(numbered(9), tmp_path, on(server))).done == 9
