"""Replay: its accounts, the pools that it reads, and what it refuses."""

import gzip
import json
from pathlib import Path

import pytest
from click.testing import CliRunner

from asyncstop import Controller, DeepConf, LogprobsError, SetupError
from asyncstop.cli import main
from asyncstop.experiments import replay, sweep
from asyncstop.experiments._replay.pools import pool_line, read_pool, unpack
from asyncstop.rules import LeadBy
from asyncstop.testing import Script, Scripted, run_virtual

SAMPLE = Path(__file__).with_name("samples") / "pool-v1.jsonl"


def write(path, *questions):
    lines = [
        {"id": n, "gold": "1", "traces": [{"answer": a, "tokens": t} for a, t in traces]}
        for n, traces in enumerate(questions)
    ]
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


def record(path, scripts, **arguments):
    result = run_virtual(Controller(Scripted(scripts), max_traces=len(scripts), **arguments).run())
    path.write_bytes(pool_line("q", "?", "1", result, [t.answer == "1" for t in result.traces]))
    return path


def test_costs_are_relative_to_the_whole_budget(tmp_path):
    """Four of 40 equal traces are a tenth of the tokens, in one round or in four."""
    rows = {row.policy: row for row in replay([write(tmp_path / "p", [("1", 100)] * 40)])}
    figures = {name: (row.tokens.value, row.latency.value) for name, row in rows.items()}
    assert figures["all 40 at once"] == (1, 1)
    assert figures["one at a time"] == (0.1, 4)
    assert figures["frugal"] == (0.1, 1)
    assert figures["ESC, window by window"] == (0.125, 1)
    assert {row.accuracy.value for row in rows.values()} == {1}


def test_cancelled_traces_cost_what_they_generated(tmp_path):
    """Racing for the short wrong answers is fast, is charged for the long ones, and differs."""
    pool = write(tmp_path / "p", [("2", 10)] * 4 + [("1", 100)] * 36)
    racing = {"order": "finish", "schedule": "eager"}
    race, fair = replay([pool], {"race": racing, "fair": {}}, baselines=False)
    assert (race.tokens.value, race.latency.value) == (400 / 3640, 0.1)
    assert (race.accuracy.value, race.differ) == (0, 5)
    assert (fair.accuracy.value, fair.differ) == (1, 0)


def test_a_recording_serves_other_thresholds(tmp_path):
    """A trace is charged up to its cut."""
    scripts = [Script("Answer: 1", confidence=[9] * 20), Script("Answer: 2", confidence=[1] * 20)]
    pool = record(tmp_path / "p", scripts, stop=None, prune=DeepConf.track())
    policy = {"stop": None, "prune": DeepConf(threshold=5, window=4)}
    (row,) = replay([pool], {"cut": policy}, baselines=False)
    assert (row.accuracy.value, row.tokens.value) == (1, 24 / 40)


def test_what_was_never_recorded_is_refused(tmp_path):
    """The rest of a dropped trace, confidences, or more traces than there are."""
    scripts = [Script("Answer: 1", confidence=[9] * 8), Script("Answer: 2", confidence=[1] * 8)]
    prune = DeepConf(threshold=5, window=4, record=True)
    pool = record(tmp_path / "p", scripts, stop=None, prune=prune)
    assert replay([pool], {"same": {"stop": None, "prune": prune}}, baselines=False)
    with pytest.raises(SetupError, match="dropped after 4 tokens"):
        replay([pool], {"all": {"stop": None}}, baselines=False)
    with pytest.raises(LogprobsError, match="pool lacks"):
        replay([write(tmp_path / "bare", [("1", 5)] * 9)], {"pruned": {"prune": DeepConf()}})
    with pytest.raises(ValueError, match="from 1 to 2, not 3"):
        replay([pool], max_traces=3)


def test_the_committed_sample_opens():
    """Version 1 of the format."""
    (question,) = read_pool(SAMPLE)
    assert [(trace.answer, trace.status) for trace in question.traces] == [
        ("1", "finished"),
        (None, "truncated"),
        ("2", "finished"),
    ]
    assert unpack(question.traces[0].confidences) == pytest.approx([9.3, 17.25], abs=1e-3)


def test_pools_as_people_save_them(tmp_path):
    """Gzipped, with a BOM, CRLF and empty lines; a bad line or a newer version is named."""
    text = SAMPLE.read_text()
    (saved := tmp_path / "p.jsonl.GZ").write_bytes(gzip.compress(f"\ufeff\r\n{text}\r\n".encode()))
    assert list(read_pool(saved)) == list(read_pool(SAMPLE))
    (bad := tmp_path / "bad").write_text(text + text.replace('"version":1', '"version":2'))
    with pytest.raises(ValueError, match=r"line 2.*version"):
        list(read_pool(bad))


def test_sweep():
    """Over a rule's field or an argument."""
    swept = sweep({"lead": {"stop": LeadBy()}}, "stop.k", [1, 2])
    assert list(swept.values()) == [{"stop": LeadBy(1)}, {"stop": LeadBy(2)}]
    with pytest.raises(ValueError, match="cannot sweep"):
        sweep({"default": {}}, "prune.keep", [0.5])


def test_the_command(tmp_path):
    """It prints a row for each swept value, and saves the plot."""
    pool, plot = write(tmp_path / "p", [("1", 100)] * 10), tmp_path / "plot.svg"
    flags = ["--policy", "stop=lead schedule=frugal", "--sweep", "stop.k=1,2", "--plot", plot]
    done = CliRunner().invoke(main, ["replay", str(pool), "--no-baselines", *map(str, flags)])
    assert done.exit_code == 0, done.output
    first, second = done.output.splitlines()[1:3]
    assert ("k=1" in first, "10.0%" in first, "k=2" in second, "20.0%" in second) == (True,) * 4
    assert "stop.k=2" in plot.read_text()
    done = CliRunner().invoke(main, ["replay", str(pool), "--sweep", "stop=esc,lead"])
    assert "frugal, stop=esc" in done.output


@pytest.mark.real
def test_the_schedules_meet_their_targets_on_aime(data):
    """900 runs on a virtual clock, so the figures are exact."""
    frugal, balanced, eager = replay(sorted(data.glob("pools/*aime*")), baselines=False)
    assert (frugal.runs, frugal.differ, balanced.differ, eager.differ) == (900, 0, 0, 0)
    for row, tokens, latency in [(frugal, 0.333, 2.1), (balanced, 0.47, 0.85), (eager, 0.9, 0.55)]:
        assert row.tokens.value <= tokens
        assert row.latency.value <= latency
