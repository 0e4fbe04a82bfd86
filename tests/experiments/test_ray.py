"""Runs on a real Ray cluster, on this machine."""

import asyncio
import os
import signal
import subprocess
import sys

import pytest

from asyncstop.experiments import Config, Pace, read_records, run
from asyncstop.strategies import Endpoint, Strategy
from asyncstop.testing import LoopbackServer, Reply
from tests.experiments.serving import command, lines, number, numbered, right, write_numbered

# The cluster lives in a process of its own, and prints its workers' process ids when asked.
CLUSTER = """
import sys, ray
context = ray.init(address="local", num_cpus=2, _node_ip_address="127.0.0.1",
                   include_dashboard=False, object_store_memory=2**27, logging_level="ERROR")
print(context.address_info["gcs_address"], flush=True)
for _ in sys.stdin:
    actors = ray._private.state.actors().values()
    workers = (a for a in actors if a["State"] == "ALIVE" and "Worker" in a["ActorClassName"])
    print(*(worker["Pid"] for worker in workers), flush=True)
ray.shutdown()
"""


@pytest.fixture(scope="module")
def cluster():
    """The cluster's address, and a function that lists our workers on it."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # Loopback only, on Linux too.
        with subprocess.Popen([sys.executable, "-c", CLUSTER], **pipes) as head:

            def workers():
                print(file=head.stdin, flush=True)
                return [int(pid) for pid in head.stdout.readline().split()]

            address = head.stdout.readline().strip()
            assert address, "Ray did not start"
            yield address, workers


@pytest.mark.real
async def test_a_worker_is_killed_halfway(cluster, tmp_path):
    """The run finishes by itself, under the one limit, and asks for nothing finished again."""
    address, workers = cluster
    stalling, out = True, tmp_path / "out"
    release = asyncio.Event()

    def reply(request):
        return Reply(right(request), hold=stalling and number(request) >= 20 and release)

    async with LoopbackServer(reply) as server:
        arguments = [write_numbered(tmp_path / "q.jsonl", 40), "--out", out, "--ray", address]
        arguments += ["--base-url", server.url, "--model", "m", "--concurrency", 6]
        async with command(*arguments, "--strategy", "majority", "--max-traces", 3) as process:

            def stalled():
                return sum(r.open and number(r) >= 20 for r in server.requests) == 6

            await server.until(stalled, timeout=120)
            finished = {int(line["answer"]) for line in lines(out / "records.jsonl")}
            before = len(server.requests)
            victim, _ = workers()
            os.kill(victim, signal.SIGKILL)
            await server.until(lambda: sum(r.abandoned for r in server.requests) == 3)
            stalling = False
            release.set()
            output, _ = await process.communicate()
            assert process.returncode == 0, output
    assert len(finished) >= 15
    assert not finished & {number(request) for request in server.requests[before:]}
    assert server.most_open == 6
    assert sorted(int(line["answer"]) for line in lines(out / "records.jsonl")) == list(range(40))
    assert workers() == []


@pytest.mark.real
async def test_same_records_and_same_resume(cluster, tmp_path):
    """A cluster finishes a local run, from its cache, with the records that it would have had."""
    config = Config(
        endpoint=Endpoint(mock=True),
        conditions={"majority": Strategy(strategy="majority", max_traces=6)},
    )
    await run(numbered(12), tmp_path, config)
    local = {record.id: record for record in read_records(tmp_path)}
    records = tmp_path / "records.jsonl"
    records.write_text("".join(records.read_text().splitlines(keepends=True)[:4]))
    arguments = [write_numbered(tmp_path / "q.jsonl", 12), "--out", tmp_path, "--ray", cluster[0]]
    async with command(
        *arguments, "--mock", "--strategy", "majority", "--max-traces", 6
    ) as process:
        output, _ = await process.communicate()
    assert process.returncode == 0, output
    remote = list(read_records(tmp_path))[4:]
    assert [record.fresh_tokens for record in remote] == [0] * 8
    for record in remote:
        twin = local[record.id]
        assert (record.seed, record.tally, record.outcome) == (twin.seed, twin.tally, twin.outcome)
        assert [trace.text for trace in record.traces] == [trace.text for trace in twin.traces]


@pytest.mark.real
async def test_a_workers_error_is_shown_plainly(cluster, tmp_path):
    """A wrong model name ends the run with the message that a local run gives."""
    async with LoopbackServer(model_name="m") as server:
        arguments = [write_numbered(tmp_path / "q.jsonl", 4), "--out", tmp_path / "out"]
        arguments += ["--base-url", server.url, "--model", "n", "--ray", cluster[0]]
        async with command(*arguments) as process:
            output, _ = await process.communicate()
    assert output.splitlines()[-1].startswith(b"Error: The server answered 404"), output
    assert b"Traceback" not in output


def test_shares_add_up():
    """No worker gets nothing, and together they keep to the limits."""
    pytest.importorskip("ray")
    from asyncstop.experiments._running.ray import _shares

    shares = _shares(Pace(concurrency=8, requests_per_minute=60), 3)
    assert [(s.concurrency, s.requests_per_minute) for s in shares] == [(2, 20), (3, 20), (3, 20)]
    assert [share.concurrency for share in _shares(Pace(concurrency=2), 16)] == [1, 1]
