"""CoSQ as a `Strategy`, and in ``asyncstop ask``."""

import json

import pytest
from click.testing import CliRunner

from asyncstop.cli import main
from asyncstop.cli._view import summary
from asyncstop.cosq import GroundedCoSQ
from asyncstop.strategies import STRATEGIES, Strategy
from asyncstop.testing import MockModel
from tests.cosq.support import Player, play, said, scoring

FORMS = [name for name in STRATEGIES if name.endswith("-cosq")]


def ask(flags):
    return CliRunner().invoke(main, ["ask", "--mock", "Capital of Oz?", *flags.split()])


@pytest.mark.parametrize("name", FORMS)
async def test_the_mock_plays_every_form(name):
    """All its replies are readable, and it both answers and is refused."""
    strategy = Strategy(strategy=name, run_everything=True)
    runs = [strategy.prepare(MockModel().chat, f"Q{i}?", ["yes", "no"]) for i in range(20)]
    results = [await run.run() for run in runs]
    assert {result.answer for result in results} == {"A", "B", None}
    assert "gated" in {result.reason for result in results}
    assert {n.state for r in results for n in r.needs if n.trace is not None} == {"scored"}


def test_ask_shows_the_audit():
    """Needs, claims and the gate come before the answer."""
    shown = ask("--strategy grounded-cosq --threshold 0").stdout
    for part in ("Need 1 (score", "  Claim: Mock claim", "Gate: score", "\nAnswer: "):
        assert part in shown
    assert ask("--strategy grounded-cosq --threshold 1").stdout.endswith("Abstained.\n")


def test_the_audit_cannot_drive_the_terminal():
    """Control characters in a need, a claim or an unreadable reply are escaped."""
    probes = {"a\x1b[2J": said(90, "b\x1b[2J"), "c": "\x1b[2J\nAnswer: 1"}
    lines = summary(play(GroundedCoSQ, Player(probes)))
    assert sum(r"\x1b[2J" in line for line in lines) == 3
    assert all(line.isprintable() for line in lines)


@pytest.mark.parametrize(
    ("flags", "samples"), [("", 1), ("--concurrency 2", 1), ("--stop none --max-traces 5", 5)]
)
def test_vote_flags_vote_on_the_answer(flags, samples):
    """A limit on the whole run does not."""
    shown = ask(f"--strategy critical-cosq --threshold 0 --option a --option b --json {flags}")
    data = json.loads(shown.stdout)
    assert sum(trace["role"] == "sample" for trace in data["traces"]) == samples
    assert (data["gate_threshold"], data["needs"][0]["critical"]) == (0, True)


async def test_gate_only_answers_with_the_prompt_of_cot():
    """So the two differ by the gate alone."""
    player = scoring(90)
    await Strategy(strategy="graded-cosq", gate_only=True).prepare(player, "Q?", seed=1).run()
    assert player.calls[-1][1] == Strategy(strategy="cot").messages("Q?")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--threshold 0", "threshold does not apply to the strategy vote"),
        ("--strategy majority --stop esc", "stop does not apply"),
        ("--strategy cot --max-traces 5", "max_traces does not apply"),
        ("--strategy direct --run-everything", "run_everything does not apply"),
        ("--strategy cot-abstain --gate-only", "gate_only does not apply"),
        ("--strategy adaptive-cosq --aggregator mean", "aggregator does not apply"),
        ("--strategy grounded-cosq --threshold 80", "threshold must be a number in [0, 1]"),
    ],
)
def test_a_flag_is_never_ignored(flags, message):
    """One that does not apply is refused."""
    refused = ask(flags)
    assert refused.exit_code == 1
    assert message in refused.stderr
