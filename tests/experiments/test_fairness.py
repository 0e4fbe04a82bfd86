"""A condition's tokens do not depend on the conditions beside it."""

import random

import anyio
import pytest
from msgspec.structs import replace

from asyncstop.experiments import Config, Pace, analyze, evaluate, read_records, run
from asyncstop.sources import Chunk, DescribedSource, SourceInfo
from asyncstop.strategies import Strategy
from asyncstop.testing import run_virtual
from tests.experiments.serving import numbered
from tests.experiments.stored import command

SCHEDULES = {
    name: Strategy(stop="adaptive", schedule=name, max_traces=12)
    for name in ("frugal", "balanced", "eager")
}
MAJORITY = Strategy(strategy="majority", max_traces=12)
STUDY = Config(conditions={"majority": MAJORITY, **SCHEDULES, "twin": SCHEDULES["eager"]})


@pytest.fixture(autouse=True)
def _no_threads(monkeypatch):
    """The virtual clock would run on while the cache writes in a thread."""

    async def inline(function, *arguments, **options):
        return function(*arguments)

    monkeypatch.setattr("anyio.to_thread.run_sync", inline)


def model(messages, **settings):
    async def source(request):
        for _ in range(random.Random(request.seed).randint(2, 12)):
            await anyio.sleep(1 + request.index / 1000)
            yield Chunk("so ", tokens=1)
        yield Chunk("\nAnswer: 1", tokens=0)

    return DescribedSource(source, SourceInfo(identity={"messages": messages}))


def tokens(folder, config, **options):
    run_virtual(run(numbered(6), folder, config, model=model, pace=Pace(questions=1), **options))
    return {metrics.condition: metrics.tokens for metrics in evaluate(folder)}


def test_the_cache_changes_no_conditions_tokens(tmp_path):
    """Under the defaults they are those of a run with no cache."""
    found = tokens(tmp_path / "cached", STUDY)
    assert found == tokens(tmp_path / "live", STUDY, cache=False)
    assert found["frugal"] < found["balanced"] <= found["eager"] == found["twin"]


def test_shared_traces_give_no_comparison_of_tokens(tmp_path):
    """Accuracy is still compared, and the reader is told why the rest is not."""
    found = tokens(tmp_path, replace(STUDY, share_traces=True))
    assert [name for name, count in found.items() if count is not None] == ["majority"]
    assert {contrast.measure for contrast in analyze(tmp_path)} == {"accuracy", "wrong_commitment"}
    assert "In 'eager', tokens are not shown" in command("evaluate", tmp_path).stderr


def test_conditions_that_cancel_nothing_still_share(tmp_path):
    """And those that do take turns at going first."""
    conditions = {"majority": MAJORITY, "few": replace(MAJORITY, max_traces=3), **SCHEDULES}
    tokens(tmp_path, Config(conditions=conditions))
    records = list(read_records(tmp_path))
    assert {record.condition for record in records if record.cached_tokens} == {"few"}
    assert [record.condition for record in records[2::5]] == [*SCHEDULES] * 2


def test_resuming_is_not_sharing(tmp_path):
    """A condition's own cached traces leave its tokens shown, and those of another run do not."""
    config = Config(conditions=SCHEDULES)
    tokens(own := tmp_path / "own", config)
    kept = (own / "records.jsonl").read_text().splitlines(keepends=True)[:9]
    (own / "records.jsonl").write_text("".join(kept))
    assert all(tokens(own, config).values())
    assert {c.questions for c in analyze(own) if c.measure == "tokens"} == {3}
    assert not any(tokens(tmp_path / "other", config, cache=own / "cache.sqlite").values())


def test_cancelled_traces_cost_no_more_than_finished_ones(tmp_path):
    """Their tokens are estimated from long pieces of text, and the record says that they are."""

    async def wordy(request):
        for _ in range(10):
            await anyio.sleep(1 + request.index / 100)
            yield "incomprehensibilities notwithstanding "
        yield Chunk(f"{request.index}\nAnswer: 1", output_tokens=24)

    config = Config(conditions={"majority": MAJORITY, "eager": SCHEDULES["eager"]})
    run_virtual(run(numbered(1), tmp_path, config, model=lambda *_, **__: wordy, cache=False))
    majority, eager = evaluate(tmp_path)
    assert (majority.tokens, majority.estimated_share) == (12 * 24, 0)
    assert 0.85 * majority.tokens < eager.tokens < majority.tokens
    assert 0.6 < eager.estimated_share < 0.7
