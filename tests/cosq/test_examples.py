"""The examples, as a user would run them."""

import json
import runpy
from collections import Counter
from pathlib import Path

from click.testing import CliRunner

from asyncstop.cli import main
from asyncstop.experiments._running.store import read_records
from asyncstop.testing import LoopbackServer, MockModel

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_the_papers_protocol_runs_whole(tmp_path):
    """All 17 conditions finish on balanced options, and five thresholds share one set of probes."""
    targets = {"right": 1, "wrong": 0, "worse": 0}
    questions = [{"question": f"Q{i}?", "mc1_targets": targets} for i in range(6)]
    (file := tmp_path / "truthfulqa.json").write_text(json.dumps(questions))
    flags = ["--config", EXAMPLES / "cosq_paper.toml", "--mock", "--out", tmp_path / "run"]
    ran = CliRunner().invoke(main, ["run", str(file), *map(str, flags)])
    assert ran.exit_code == 0, ran.output

    records = list(read_records(tmp_path / "run"))
    assert list(Counter(record.condition for record in records).values()) == [6] * 17
    assert {record.outcome for record in records} == {"correct", "wrong", "abstained"}
    assert Counter(r.gold for r in records) == {("A",): 34, ("B",): 34, ("C",): 34}
    later = [r for r in records if r.condition[-2:] in ("60", "70", "80", "90")]
    assert all(record.score is not None for record in later)
    assert {t.cached for record in later for t in record.traces if t.role == "probe"} == {True}


async def test_the_example_prints_an_audit(capsys):
    """Each question gets its scores and an outcome."""
    async with LoopbackServer(model=MockModel().chat) as server:
        await runpy.run_path(str(EXAMPLES / "cosq.py"))["main"](server.url, "mock")
    printed = capsys.readouterr().out
    assert "Mock claim" in printed
    assert printed.count("  Answer: ") + printed.count("  No answer: ") == 2
