"""Votes whose answer is not the commonest reply, in data set runs and in replays."""

import json
from dataclasses import dataclass

import pytest

from asyncstop import Mean, PerField
from asyncstop.experiments import Config, Pace, Question, read_records, replay, run
from asyncstop.experiments._running.store import read_run
from asyncstop.strategies import Endpoint, Strategy
from asyncstop.testing import LoopbackServer
from tests.experiments.serving import numbered
from tests.experiments.stored import command

SCORES = ["Score: 7", "Score: 8"] * 4
ORDERS = [
    json.dumps({"item": item, "count": count, "note": f"Note {n}."})
    for n, (item, count) in enumerate([("Tea", 2), ("tea", 3), ("Jam", 2)])
]
GOLDS = {"item": "TEA", "count": 2}, {"item": "tea", "count": 3}


async def outcomes(folder, replies, golds, **settings):
    questions = [Question(str(n), f"Which {n}?", gold=(gold,)) for n, gold in enumerate(golds)]
    async with LoopbackServer(lambda request: replies[request.index % len(replies)]) as server:
        config = Config(
            endpoint=Endpoint(base_url=server.url, model="m"),
            conditions={"it": Strategy(strategy="majority", max_traces=len(replies), **settings)},
            record=True,
        )
        await run(questions, folder, config, pace=Pace(questions=1))
    return [record.outcome for record in sorted(read_records(folder), key=lambda r: r.id)]


@pytest.mark.parametrize("vote", ["mean:0.5", "median:0.5"])
async def test_an_estimate_is_right_within_its_own_distance(tmp_path, vote):
    """It reads numbers unasked, even where the golds have LaTeX."""
    golds = ["7", "8.0", r"\frac{15}{2}", "8.1", "high"]
    found = await outcomes(tmp_path, SCORES, golds, vote=vote, prune="none")
    assert found == ["correct"] * 3 + ["wrong"] * 2
    assert "only the final number" in Strategy(vote=vote).messages("Why?")[0]["content"]


async def test_fields_are_scored_as_they_are_voted_on(tmp_path):
    """No sample is right, and the answer that they make up is."""
    vote = "fields:note,normalise=item"
    replies = [ORDERS[0].replace("2", "5"), *ORDERS[1:], ORDERS[2].replace("Jam", "Ham")]
    found = await outcomes(tmp_path, replies, GOLDS, vote=vote, prune="none")
    assert found == ["correct", "wrong"]


@dataclass
class Order:
    item: str
    count: int


@pytest.mark.parametrize("reason", [False, True])
async def test_an_object_output_is_voted_on_by_field(tmp_path, reason):
    """As `ask` and ``llm.vote`` do it. No sample is right, and a plain vote would give one."""
    samples = [{"item": i, "count": n} for i, n in [("Tea", 5), ("Tea", 3), ("Jam", 2), ("Ham", 2)]]
    replies = [json.dumps({"reasoning": "So.", "answer": s} if reason else s) for s in samples]
    golds = {"item": "Tea", "count": 2}, {"item": "Tea", "count": 3}
    typed = {"output": f"{__name__}:Order", "reason": reason, "prune": "none"}
    assert await outcomes(tmp_path, replies, golds, **typed) == ["correct", "wrong"]
    assert read_run(tmp_path).conditions["it"].vote == "fields"


async def test_a_stored_object_output_keeps_its_vote(tmp_path):
    """A run that began under another default resumes under that one."""
    strategy = Strategy(output=f"{__name__}:Order", max_traces=3)
    config = Config(endpoint=Endpoint(mock=True), conditions={"it": strategy})
    await run(numbered(1), tmp_path, config)
    stored = tmp_path / "config.json"
    stored.write_text(stored.read_text().replace('"vote": "fields"', '"vote": "majority"'))
    assert (await run(numbered(2), tmp_path, config)).done == 2
    assert read_run(tmp_path).conditions["it"].vote == "majority"


async def test_a_typed_run_stores_the_sampling_that_it_was_given(tmp_path):
    """Not that of its request for logprobs, nor the schema, so a calibration can use it again."""
    strategy = Strategy(output="a,b", sampling={"top_p": 0.9})
    await run(
        numbered(1), tmp_path, Config(endpoint=Endpoint(mock=True), conditions={"it": strategy})
    )
    assert read_run(tmp_path).conditions["it"].sampling == {"temperature": 0.7, "top_p": 0.9}


def pool(path, traces, golds):
    path.write_text("\n".join(json.dumps({"gold": gold, "traces": traces}) for gold in golds))
    return path


@pytest.mark.parametrize(
    "traces", [SCORES, [{"answer": score[-1], "group": int(score[-1])} for score in SCORES]]
)
def test_a_replay_scores_the_estimate(tmp_path, traces):
    """Whether the samples are text, or were recorded under another vote."""
    path = pool(tmp_path / "p", traces, ["7.4", "7.6", "7", "9"])
    flags = ["--vote", "mean:0.2", "--stop", "none", "--no-baselines", "--json"]
    rows = json.loads(command("replay", path, *flags).stdout)
    assert [row["accuracy"]["value"] for row in rows] == [0.5] * 4


def test_a_replay_scores_the_fields(tmp_path):
    path = pool(tmp_path / "p", ORDERS, GOLDS)
    policy = {"vote": PerField(ignore=["note"], normalise=["item"])}
    assert replay(path, {"it": policy}, baselines=False)[0].accuracy.value == 0.5


def test_no_policy_chooses_the_extractor_for_another(tmp_path):
    path, policies = pool(tmp_path / "p", SCORES, ["7.5"]), {"a": {}, "b": {"vote": Mean(0.2)}}
    with pytest.raises(ValueError, match="choose with --extract"):
        replay(path, policies)
    *_, commonest, mean = replay(path, policies, extract="number")
    assert (commonest.accuracy.value, mean.accuracy.value) == (0, 1)
