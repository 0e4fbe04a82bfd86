"""A run folder gains questions, conditions and repeats, and outlives a change of defaults."""

import shutil
from collections import Counter
from pathlib import Path

import pytest
from msgspec.structs import replace

from asyncstop.experiments import Config, Question, evaluate, read_manifest, read_records, run
from asyncstop.experiments._running.store import read_config, read_run
from asyncstop.policy import Policy
from asyncstop.strategies import DEFAULTS, Endpoint, Strategy, resolved
from asyncstop.testing import LoopbackServer
from tests.experiments.serving import lines, number, numbered, right
from tests.experiments.stored import command

SAMPLE = Path(__file__).parent / "samples/half-run-v1"
COT, DIRECT = Strategy(strategy="cot"), Strategy(strategy="direct")
MOCK = Config(endpoint=Endpoint(mock=True), conditions={"cot": COT})


async def test_only_what_is_new_is_paid_for(tmp_path):
    """Even with no cache. A condition that a call does not name stays as it is."""
    async with LoopbackServer(right) as server:
        config = replace(MOCK, endpoint=Endpoint(base_url=server.url, model="m"))
        for count, changes, asked in [
            (2, {}, [0, 1]),
            (3, {}, [2]),
            (3, {"repeats": 2}, [0, 1, 2]),
            (3, {"conditions": {"direct": DIRECT}}, [0, 1, 2]),
            (3, {"conditions": {"cot": COT, "direct": DIRECT}, "repeats": 2}, [0, 1, 2]),
        ]:
            before = len(server.requests)
            await run(numbered(count), tmp_path, replace(config, **changes), cache=False)
            assert sorted(map(number, server.requests[before:])) == asked
    assert [(m.condition, m.correct, m.missing) for m in evaluate(tmp_path)] == [
        ("cot", 6, 0),
        ("direct", 6, 0),
    ]


@pytest.mark.parametrize("way", ["limit", "sample"])
async def test_old_questions_keep_their_option_order(tmp_path, way):
    """A new condition is shown the same order, and the whole is still balanced."""
    questions = [Question(str(n), f"Which {n}?", tuple("wxyz"), ("A",)) for n in range(40)]
    await run(questions, tmp_path, replace(MOCK, **{way: 9}))
    await run(questions, tmp_path, replace(MOCK, conditions={"cot": COT, "direct": DIRECT}))
    shown = {(record.id, record.options, record.gold) for record in read_records(tmp_path)}
    assert Counter(gold for _, _, [gold] in shown) == dict.fromkeys("ABCD", 10)


async def test_the_pool_survives_another_condition(tmp_path):
    """It stays that of the first recorded condition."""
    vote = Strategy(strategy="majority", max_traces=2)
    await run(numbered(2), tmp_path, replace(MOCK, conditions={"a": vote}, record=True))
    await run(numbered(2), tmp_path, MOCK)
    await run(numbered(3), tmp_path, replace(MOCK, conditions={"b": vote, "a": vote}, record=True))
    assert sorted(line["id"] for line in lines(tmp_path / "pool.jsonl")) == ["q0", "q1", "q2"]
    with pytest.raises(ValueError, match="already records 'a'"):
        await run(numbered(3), tmp_path, replace(MOCK, conditions={"b": vote}, record=True))


def test_a_half_finished_run_of_version_1(tmp_path):
    """The same command finishes it as release 0.1.0 did, under the defaults of that release."""
    out = shutil.copytree(SAMPLE / "run", tmp_path / "run")
    arguments = ["run", SAMPLE / "questions.csv", "--mock", "--out", out]
    same = [*arguments, "--config", SAMPLE / "study.toml"]
    assert "(3 were done already)" in command(*same).stdout
    records = {(record.id, record.condition): record for record in read_records(out)}
    ids = ("metal", "gas", "tree", "fish", "sum", "half")
    assert [records[id, "vote"].answer for id in ids] == ["C", "B", "C", "B", "28", "21"]
    assert [records[id, "cosq"].answer for id in ids] == [None] * 4 + ["30", "56"]
    assert records["fish", "vote"].options == ("Oak", "Cod", "Ant")
    assert Counter(record.version for record in records.values()) == {1: 3, 3: 9}

    assert command(*arguments, "--name", "new").exit_code == 0
    assert command(*same, "--repeats", 2).exit_code == 0
    stops = {name: strategy.stop for name, strategy in read_run(out).conditions.items()}
    assert stops == {"vote": "adaptive", "cosq": None, "new": DEFAULTS["stop"]}
    assert read_config(out)["conditions"]["vote"]["schedule"] == "balanced"
    assert read_manifest(out).versions == read_manifest(SAMPLE / "run").versions
    assert "stop was 'adaptive', and is now 'esc'" in command(*same, "--stop", "esc").stderr


def test_a_half_finished_run_of_version_2(tmp_path):
    """Its abstention still accepts 3-0, while that of a new condition needs 5-0."""
    sample = SAMPLE.with_name("half-run-v2")
    out = shutil.copytree(sample / "run", tmp_path / "run")
    arguments = ["run", sample / "questions.csv", "--mock", "--out", out]
    same = [*arguments, "--config", sample / "study.toml"]
    assert "(3 were done already)" in command(*same).stdout
    assert Counter(record.version for record in read_records(out)) == {2: 3, 3: 3}
    assert command(*arguments, "--name", "new", "--abstain", "undecided").exit_code == 0
    assert command(*same, "--repeats", 2).exit_code == 0

    decided = [record for record in read_records(out) if record.version == 3 and record.decided]
    for condition, fewest in (("careful", 3), ("new", 5)):
        assert min(r.tally[0].votes for r in decided if r.condition == condition) == fewest
    assert read_run(out).conditions["careful"].abstain == "undecided:strict=False"


def test_the_named_defaults_are_the_controllers():
    """So that resolving a strategy changes nothing but how it is written."""
    named = resolved(Strategy()).arguments()
    assert named == {name: getattr(Policy(), name) for name in DEFAULTS}


@pytest.mark.parametrize(
    ("strategy", "stop", "schedule"),
    [
        (Strategy(stop="none"), "none", DEFAULTS["schedule"]),
        (Strategy(preset="small-budget"), None, None),
        (Strategy(strategy="majority"), None, DEFAULTS["schedule"]),
        (COT, None, None),
        (Strategy(strategy="grounded-cosq", deadline=5), None, None),
        (Strategy(strategy="grounded-cosq", max_traces=5), DEFAULTS["stop"], DEFAULTS["schedule"]),
    ],
)
def test_resolving_overrides_nothing(strategy, stop, schedule):
    """Not a preset's rule, and it makes no single answer a vote."""
    assert (resolved(strategy).stop, resolved(strategy).schedule) == (stop, schedule)
