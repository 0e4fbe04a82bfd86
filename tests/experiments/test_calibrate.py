import json
import random
from collections import Counter
from pathlib import Path

import msgspec
import pytest

from asyncstop import ESC, Abstain, AdaptiveConsistency, Controller, Policy
from asyncstop._voting.settings import VoteSettings
from asyncstop.cosq import AbstainingCoT, CriticalCoSQ, GroundedCoSQ
from asyncstop.experiments import (
    Calibration,
    NoThreshold,
    Record,
    calibrate,
    evaluate,
    read_records,
)
from asyncstop.experiments._calibration.agreement import agreement_range
from asyncstop.experiments._running.store import StoredTrace
from asyncstop.records import as_data
from asyncstop.results import Candidate
from asyncstop.strategies import Strategy
from asyncstop.testing import Script, Scripted, run_virtual
from tests.experiments.stored import command, records, store

SAMPLE = Path(__file__).parent / "samples/calibration-v1.json"
OUTCOMES = "+" * 70 + "-" * 20 + "a" * 10
SCORES = [0.9] * 70 + [0.6] * 20 + [0.0] * 10


def stored(folder, strategy, outcomes=OUTCOMES, **fields):
    return store(folder, records("only", outcomes, **fields), {"only": strategy})


@pytest.mark.parametrize(
    ("strategy", "field", "score"),
    [
        (Strategy(abstain="agreement"), "agreement", "agreement"),
        (Strategy(strategy="cot", abstain="confidence"), "confidence", "confidence"),
        (Strategy(strategy="grounded-cosq", threshold=0), "score", "cosq"),
    ],
)
def test_each_score(tmp_path, strategy, field, score):
    """The score that suits the run is chosen, and cut just above the wrong answers."""
    found = calibrate(stored(tmp_path, strategy, **{field: SCORES}), alpha=0.1)
    assert (found.score, found.threshold, found.coverage, found.errors) == (score, 0.601, 0.7, 0)


def settled(answer, ballots):
    """The fields of a plain vote whose traces gave `ballots`, with a dot for a cancelled one."""
    traces = tuple(
        StoredTrace(index=index, status="cancelled")
        if ballot == "."
        else StoredTrace(index=index, status="finished", answer=ballot, voted=True)
        for index, ballot in enumerate(ballots)
    )
    counts = Counter(ballots.replace(".", ""))
    tally = tuple(Candidate(*line, line[1]) for line in counts.most_common())
    return {"traces": traces, "tally": tally, "agreement": counts[answer] / counts.total()}


@pytest.mark.parametrize(
    ("right", "wrong", "threshold"),
    [
        ("1111", "3222222", 0.858),
        (".111111", "3222222", None),  # The right answers might be 4 of 5, if it is lost.
        ("1111", ".222222", None),  # The wrong ones might be 4 of 4.
        (".111111", "333222222222", 0.751),
    ],
)
def test_a_plain_run_is_taken_at_its_worst(tmp_path, right, wrong, threshold):
    """A vote that did not wait for trace 0 is trusted only as far as any outcome of it allows."""
    votes = [settled("1", right)] * 70 + [settled("2", wrong)] * 30
    fields = {name: [vote[name] for vote in votes] for name in votes[0]}
    stored(tmp_path, Strategy(stop="adaptive"), "+" * 70 + "-" * 30, decided=True, **fields)
    if threshold is None:
        with pytest.raises(NoThreshold, match="a run with --abstain agreement"):
            calibrate(tmp_path, alpha=0.1)
    else:
        assert calibrate(tmp_path, alpha=0.1).threshold == threshold


def test_a_run_that_withheld(tmp_path):
    """No threshold below its own is offered, and its other reasons to abstain are kept."""
    strategy = Strategy(abstain="undecided:min_agreement=0.55,min_votes=3")
    found = calibrate(stored(tmp_path, strategy, agreement=SCORES), alpha=0.5)
    assert found.abstain() == Abstain(min_agreement=0.55, min_votes=3)
    assert found.strategy().arguments()["abstain"] == found.abstain()
    assert "withheld answers below 0.55" in command("calibrate", tmp_path, "--alpha", 0.5).stdout


def test_repeats_and_copies_are_not_more_evidence(tmp_path):
    """Ten questions are ten samples, however often they were asked."""
    repeated = [row for repeat in range(10) for row in records("a", "+" * 10, repeat=repeat)]
    copied = records("a", "+" * 100, question=[str(place % 10) for place in range(100)])
    for name, rows in (("repeated", repeated), ("copied", copied)):
        with pytest.raises(NoThreshold, match=r"answered 10 of 10 .* takes 26 answers"):
            calibrate(store(tmp_path / name, rows), alpha=0.1)


def test_no_threshold(tmp_path):
    """The command fails, says how near it came, and writes nothing."""
    stored(tmp_path, Strategy(abstain="agreement"), "+++-" * 25, agreement=1.0)
    outcome = command("calibrate", tmp_path, "--alpha", 0.1)
    assert outcome.exit_code == 1
    assert "no threshold qualifies" in outcome.stderr
    assert "of 95 tested answers are wrong" in outcome.stderr
    assert not (tmp_path / "calibration.json").exists()


@pytest.mark.parametrize(
    ("strategy", "options", "fix"),
    [
        (Strategy(deadline=5), {}, "without --deadline"),
        (Strategy(token_budget=500), {}, "without --token-budget"),
        (Strategy(order="finish"), {}, "without --order finish"),
        (Strategy(stop="first"), {}, "--stop first"),
        (Strategy(prune="deepconf"), {"score": "confidence"}, "with --abstain confidence"),
        (Strategy(strategy="cot"), {}, "one sample"),
        (Strategy(strategy="cot-abstain"), {}, "no score"),
        (Strategy(strategy="graded-cosq", gate_only=True), {}, "with --run-everything"),
        (Strategy(), {"score": "cosq"}, "agreement or confidence"),
        (Strategy(), {"alpha": 10}, r"alpha must be a number in \(0, 1\)"),
        (Strategy(), {"condition": "other"}, "one of only"),
    ],
)
def test_runs_that_cannot_support_it(tmp_path, strategy, options, fix):
    """Scores that a later run would not share are refused, with the fix."""
    with pytest.raises(ValueError, match=fix):
        calibrate(stored(tmp_path, strategy), **{"alpha": 0.1} | options)


@pytest.mark.parametrize(
    ("rows", "fix"),
    [
        (records("a", "+" * 99 + "f"), r"99 of the run's 100 .* \(1 failed\)"),
        (records("a", "+" * 60), "same run command"),
        (records("a", "?" * 100, gold=()), "needs gold answers"),
        (records("a", "+") + records("b", "+"), "--condition: a, b"),
    ],
)
def test_unfinished_or_unlabelled(tmp_path, rows, fix):
    """The questions that happened to finish are not taken for a fair sample."""
    with pytest.raises(ValueError, match=fix):
        calibrate(store(tmp_path, rows, questions=100), alpha=0.1)


def test_sample_file():
    """A file of version 1 loads, for its own model and policy however that is spelt."""
    calibration = Calibration.load(SAMPLE, model="small")
    abstain = Abstain(undecided=False, min_agreement=0.858)
    assert calibration.abstain(stop=ESC(5), max_traces=20, concurrency=2) == abstain
    respelt = Strategy(stop="esc:window=5", max_traces=20, schedule="eager", abstain="agreement")
    assert calibration.strategy(respelt).arguments()["abstain"] == abstain
    assert calibration.strategy(calibration.strategy()) == calibration.strategy()


def test_version_2_keeps_the_abstention_that_it_was_fitted_to():
    """Release 0.2 accepted a vote of 3-0."""
    path = SAMPLE.with_name("calibration-v2.json")
    calibration = Calibration.load(path, model="mock")
    for given in (None, Strategy(abstain="undecided")):
        assert calibration.strategy(given).arguments()["abstain"] == calibration.abstain()
    run = Controller(Scripted(["Answer: 1"]), abstain=calibration.abstain(), schedule="frugal")
    result = run_virtual(run.run())
    assert (result.answer, len(result.traces)) == ("1", 3)
    with pytest.raises(ValueError, match="strict=False"):
        calibration.strategy(Strategy(abstain="undecided:strict=true"))


def test_version_1_with_no_stop_rule(tmp_path):
    """It means Adaptive-Consistency, and is refused for today's default."""
    old = json.loads(SAMPLE.read_text()) | {"policy": {"stop": None, "abstain": "agreement"}}
    (path := tmp_path / "file.json").write_text(json.dumps(old | {"model": "mock"}))
    calibration = Calibration.load(path, model="mock")
    for strategy in (calibration.strategy(), calibration.strategy(Strategy(abstain="agreement"))):
        assert strategy.arguments()["stop"] == AdaptiveConsistency()
        assert strategy.sampling == {"temperature": 0.7}
    assert calibration.abstain(stop=AdaptiveConsistency()).min_agreement == 0.858
    with pytest.raises(ValueError, match="stop was AdaptiveConsistency"):
        calibration.abstain()
    asked = command("ask", "Why?", "--mock", "--seed", 0, "--calibration", path, "--json")
    assert sum(line["votes"] for line in json.loads(asked.stdout)["tally"]) >= 4


@pytest.mark.parametrize("stop", ["auto", "adaptive", "esc:3"])
def test_the_range_holds_the_agreement_of_a_vote_that_waits(stop):
    """Over random answers, lost traces and lengths."""
    dice, bounded = random.Random(0), 0
    rules = Strategy(stop=stop, max_traces=16).arguments()
    for _ in range(60):
        replies = dice.choices(["Answer: 1", "Answer: 2", "Answer: 3", ""], [9, 3, 1, 1], k=16)
        source = Scripted([Script(reply, seconds=dice.random()) for reply in replies])
        plain = run_virtual(Controller(source, **rules).run())
        waited = run_virtual(Controller(source, **rules, abstain=Abstain(undecided=False)).run())
        blanks = {"id": "", "condition": "", "question": "", "outcome": "unlabelled"}
        record = msgspec.convert(as_data(plain) | blanks, Record)
        low, high = agreement_range(record, VoteSettings(**rules))
        assert low <= waited.agreement <= high
        bounded += 0 < low < high
    assert bounded > 5


def test_another_model_or_policy():
    """Each refusal names what differs."""
    with pytest.raises(ValueError, match="model was 'small' and here is 'large'"):
        Calibration.load(SAMPLE, model="large")
    with pytest.raises(ValueError, match="revision was 'abc123' and here is 'def'"):
        Calibration.load(SAMPLE, model="small", revision="def")
    calibration = Calibration.load(SAMPLE, model="small")
    with pytest.raises(ValueError, match=r"max_traces was 20 and here is 40$"):
        calibration.abstain(stop=ESC())
    with pytest.raises(ValueError, match="deadline was None and here is 3"):
        calibration.abstain(stop=ESC(), max_traces=20, deadline=3)
    with pytest.raises(ValueError, match=r"temperature was 0\.7 and here is 1"):
        calibration.strategy(Strategy(stop="esc", max_traces=20, sampling={"temperature": 1}))
    with pytest.raises(ValueError, match="strategy was 'vote'"):
        calibration.gate(GroundedCoSQ)


def test_a_policy_is_checked_as_its_options_are(tmp_path):
    """For a vote, and for the vote on CoSQ's answer."""
    run = stored(tmp_path / "vote", Strategy(abstain="agreement"), agreement=SCORES)
    found, small = calibrate(run, alpha=0.1), Policy(max_traces=8)
    with pytest.raises(ValueError, match="max_traces was 40 and here is 8"):
        found.abstain(policy=small)
    assert found.abstain(policy=small, max_traces=40) == found.abstain()

    voted = Strategy(strategy="grounded-cosq", threshold=0, max_traces=8)
    found = calibrate(stored(tmp_path / "cosq", voted, score=SCORES), alpha=0.1)
    assert found.gate(GroundedCoSQ, voting=small) == 0.601
    with pytest.raises(ValueError, match="here is 'cot-abstain'"):
        found.gate(AbstainingCoT)


def test_cosq_threshold(tmp_path):
    """It is given for the same form and gate alone."""
    strategy = Strategy(strategy="grounded-cosq", threshold=0, aggregator="mean")
    found = calibrate(stored(tmp_path, strategy, score=SCORES), alpha=0.1)
    assert found.gate(GroundedCoSQ, aggregator="mean") == found.strategy().threshold == 0.601
    with pytest.raises(ValueError, match="aggregator was 'mean' and here is 'minimum'"):
        found.gate(GroundedCoSQ)
    with pytest.raises(ValueError, match="here is 'critical-cosq'"):
        found.gate(CriticalCoSQ)
    with pytest.raises(ValueError, match="use gate"):
        found.abstain()


def test_cosq_is_calibrated_for_its_own_prompts(tmp_path):
    """Another probe gives other scores, and so does reading a reply as free of reasoning."""
    own = {"probe": "{question} {need} Reply with Claim: and Confidence:"}
    strategy = Strategy(strategy="grounded-cosq", threshold=0, prompts=own)
    found = calibrate(stored(tmp_path, strategy, score=SCORES), alpha=0.1)
    assert found.gate(GroundedCoSQ, prompts=own, run_everything=True) == 0.601
    with pytest.raises(ValueError, match=r"prompts was .* and here is None"):
        found.strategy(Strategy(strategy="grounded-cosq", threshold=0))
    with pytest.raises(ValueError, match="plain_replies was False and here is True"):
        found.gate(GroundedCoSQ, prompts=own, plain_replies=True)
    older = msgspec.structs.replace(found, version=2)
    assert older.gate(GroundedCoSQ, prompts=own, plain_replies=True) == 0.601
    assert older.strategy(msgspec.structs.replace(strategy, plain_replies=True)).plain_replies


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 99}, "format version 99"),
        ({"threshold": 7}, "threshold"),
        ({"x": 1}, "damaged"),
    ],
)
def test_bad_file(tmp_path, change, message):
    """A newer or damaged file is refused."""
    (path := tmp_path / "file.json").write_text(json.dumps(json.loads(SAMPLE.read_text()) | change))
    with pytest.raises(ValueError, match=message):
        Calibration.load(path, model="small")


def test_headers_are_no_part_of_a_policy(tmp_path):
    """The marks that stand for stored secrets are never sent, and real ones are never compared."""
    hidden = Strategy(abstain="agreement", sampling={"extra_headers": {"X-Key": "[hidden]"}})
    found = calibrate(stored(tmp_path, hidden, agreement=SCORES), alpha=0.1)
    assert found.strategy().sampling == {}
    sampling = {"extra_headers": {"X-Key": "secret"}}
    assert found.strategy(Strategy(sampling=sampling)).sampling == sampling


@pytest.mark.parametrize(
    "flags",
    [
        ["--strategy", "majority", "--max-traces", 8, "--temperature", 1],
        ["--max-traces", 2, "--abstain", "confidence"],
        ["--strategy", "grounded-cosq", "--threshold", 0],
        ["--strategy", "graded-cosq", "--threshold", 0, "--max-traces", 2],
    ],
)
def test_run_calibrate_and_use(tmp_path, flags):
    """On the mock, a run's calibration makes later runs withhold just what lies below it."""
    questions, file = tmp_path / "questions.jsonl", tmp_path / "calibration.json"

    def run(out, golds, *more):
        rows = ({"question": f"Number {n}?", "answer": gold} for n, gold in enumerate(golds))
        questions.write_text("\n".join(map(json.dumps, rows)))
        assert command("run", questions, "--out", tmp_path / out, "--mock", *more).exit_code == 0
        return sorted(read_records(tmp_path / out), key=lambda record: int(record.id))

    # The mock knows nothing, so call its surer answers right.
    first = run("first", ["0"] * 30, *flags)
    scores = [r.score or r.confidence or r.agreement if r.answer else 0 for r in first]
    middle = sorted(scores)[12]
    golds = [r.answer if s >= middle else "-1" for r, s in zip(first, scores, strict=True)]
    labelled = [
        msgspec.structs.replace(r, gold=(gold,), outcome="correct" if r.answer == gold else "wrong")
        if r.answer
        else r
        for r, gold in zip(first, golds, strict=True)
    ]
    (tmp_path / "first/records.jsonl").write_bytes(msgspec.json.Encoder().encode_lines(labelled))
    assert command("calibrate", tmp_path / "first", "--alpha", 0.4, "--out", file).exit_code == 0

    calibration = Calibration.load(file, model="mock")
    later = run("later", golds, "--calibration", file)
    assert calibration.coverage <= evaluate(tmp_path / "later")[0].coverage < 1
    assert all(b.answer in (None, a.answer) for a, b in zip(first, later, strict=True))
    withheld = next(record for record in later if record.abstained)
    ask = ("ask", withheld.question, "--mock", "--seed", withheld.seed, "--calibration", file)
    assert json.loads(command(*ask, "--json", *flags).stdout)["abstained"]
    assert "another policy" in command(*ask, "--strategy", "vote").stderr
    other = ("--base-url", "http://localhost:1/v1", "--model", "other", "--calibration", file)
    assert "another model" in command("ask", "Why?", *other).stderr
