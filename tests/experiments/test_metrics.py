import json

import pytest
from scipy import stats

from asyncstop.experiments import analyze, evaluate, list_runs
from asyncstop.experiments._reports.analysis import holm
from asyncstop.experiments._running.store import StoredTrace
from asyncstop.strategies import Strategy
from tests.experiments.stored import command, records, store


def test_rates(tmp_path):
    """Each rate has its own denominator. Failed questions enter it, and missing ones do not."""
    (m,) = evaluate(store(tmp_path, records("a", "+++++--aau" + "f" * 10), questions=22))
    assert (m.finished, m.failed, m.missing, m.wrong) == (10, 10, 2, 2)
    assert (m.accuracy, m.answered_accuracy, m.coverage) == (0.25, 5 / 7, 0.35)
    assert (m.wrong_commitment, m.abstention_rate, m.unparseable_rate) == (0.1, 0.1, 0.05)
    assert m.reliability == 0.15


def test_repeats_do_not_narrow_the_interval(tmp_path):
    """The interval is Wilson's for the number of questions."""
    rows = [row for repeat in range(3) for row in records("a", "+++++++---", repeat=repeat)]
    (m,) = evaluate(store(tmp_path, rows))
    expected = stats.binomtest(7, 10).proportion_ci(method="wilson")
    assert (m.accuracy_low, m.accuracy_high) == pytest.approx(expected)


def test_questions_without_gold(tmp_path):
    """They count towards coverage and not against accuracy, even when abstained on."""
    (m,) = evaluate(store(tmp_path, records("a", "+-?a", gold=[("1",), ("1",), (), ()])))
    assert (m.accuracy, m.coverage, m.unlabelled) == (0.5, 0.75, 1)


def test_cost_and_latency(tmp_path):
    """Cached tokens count in a condition's price but not in what was paid, and void its latency."""
    usual = {"tokens": 1000, "prompt_tokens": 500, "seconds": [1.0, 3.0]}
    rows = records("fresh", "++", fresh_tokens=1000, fresh_prompt_tokens=500, **usual)
    rows += records("cached", "++", cached_tokens=750, **usual)
    fresh, cached = evaluate(
        store(tmp_path, rows, {"cached": Strategy(strategy="cot")}), prices=(2, 10)
    )
    assert fresh.cost_per_question == cached.cost_per_question == pytest.approx(0.011)
    assert (fresh.cost_fresh, cached.cost_fresh) == pytest.approx((0.022, 0.005))
    assert (fresh.seconds_median, cached.seconds_median, cached.cached_tokens) == (2, None, 1500)
    with pytest.raises(ValueError, match="price"):
        evaluate(tmp_path, prices=(-1, 1))


def test_tied_scores_enter_the_curve_together(tmp_path):
    """Ties are not ranked by whether they were right."""
    (m,) = evaluate(store(tmp_path, records("a", "++--", score=[1.0, 0.5, 0.5, 0.1])))
    assert m.aurc == pytest.approx((0 + 2 * (1 / 3) + 1 / 2) / 4)


def test_paired_tests(tmp_path):
    """Any names are compared, on the questions that both have run, with exact p-values."""
    rows = records("τ=0.9 (ours)", "++++++++-+-", tokens=10)
    rows = records("Their baseline", "--------++--", tokens=list(range(11, 23))) + rows
    accuracy, _, tokens = analyze(store(tmp_path, rows))
    assert (accuracy.condition, accuracy.questions) == ("τ=0.9 (ours)", 11)
    assert (accuracy.only_condition, accuracy.only_baseline) == (8, 1)
    assert accuracy.mcnemar_p == pytest.approx(2 * (1 + 9) / 2**9)
    assert 0 < accuracy.low < accuracy.difference == pytest.approx(7 / 11)
    assert (tokens.difference, tokens.wilcoxon_p) == pytest.approx((-6, 2 / 2**11))
    assert analyze(tmp_path)[0] == accuracy


def test_repeats_are_one_question(tmp_path):
    """Repeating the same outcomes adds no evidence, and a missing repeat is left out of both."""
    once = records("a", "----+") + records("b", "+++++")
    more = [r for k in (1, 2) for r in records("a", "----+", repeat=k)]
    more += records("b", "+++++", repeat=1) + records("b", "++++", repeat=2)
    single, repeated = store(tmp_path / "1", once), store(tmp_path / "3", once + more)
    assert analyze(single)[0] == analyze(repeated)[0]


def test_a_failure_counts_against_its_condition(tmp_path):
    """Failing on the hard questions does not make a condition look better, or cheaper."""
    rows = records("a", "++++", tokens=9) + records("b", "++ff", tokens=[9, 9, 1, 1])
    accuracy, _, tokens = analyze(store(tmp_path, rows))
    assert (accuracy.difference, tokens.difference) == (-0.5, 0)


def test_estimates_are_marked(tmp_path):
    """Also in version 1, where a cancelled trace's count was an estimate with no flag."""
    cut = (StoredTrace(index=0, status="cancelled", tokens=30),)
    rows = records("exact", "+", tokens=100) + records("new", "+", tokens=100, estimated_tokens=20)
    store(tmp_path, rows + records("old", "+", tokens=100, version=1, traces=cut))
    assert [metrics.estimated_share for metrics in evaluate(tmp_path)] == [0, 0.2, 0.3]
    assert command("evaluate", tmp_path).stdout.count("~100") == 2
    assert command("analyze", tmp_path).stdout.count("~+0") == 2


def test_abstention_is_set_against_chance(tmp_path):
    """The baseline's risk is given on all questions and on those that were answered."""
    _, wrong, _ = analyze(store(tmp_path, records("cot", "++--") + records("cosq", "++-a")))
    assert (wrong.baseline_risk, wrong.baseline_risk_where_answered) == (0.5, 1 / 3)


def test_holm(tmp_path):
    """P-values are corrected step-down, over the pairs that were asked for."""
    assert holm([0.04, 0.01, 0.03, 0.9]) == pytest.approx([0.09, 0.04, 0.09, 0.9])
    store(tmp_path, records("a", "-" * 8) + records("b", "+" * 8) + records("c", "-" * 8))
    every, one = analyze(tmp_path, pairs="all")[0], analyze(tmp_path, pairs=[("b", "a")])[0]
    assert (every.mcnemar_holm, one.mcnemar_holm) == pytest.approx((3 / 128, 1 / 128))


def test_runs_pair_by_question(tmp_path):
    """Folders are compared, but row numbers of different data sets are not taken for a match."""
    first, second = (store(tmp_path / name, records("vote", "++-")) for name in "xy")
    other = store(tmp_path / "z", records("vote", "++-", question="Something else?"))
    assert analyze(first, second, baseline="y/vote")[0].condition == "x/vote"
    with pytest.raises(ValueError, match="nothing to compare"):
        analyze(first, other)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--baseline", "c"], "no condition 'c'; the conditions are 'a', 'b'"),
        (["--pair", "a", "a"], "two different conditions"),
        (["--baseline", "a", "--all-pairs"], "not both"),
        (["nowhere"], "not a run folder"),
    ],
)
def test_bad_arguments(tmp_path, flags, message):
    """A wrong name or folder is refused in words."""
    outcome = command("analyze", store(tmp_path, records("a", "+") + records("b", "-")), *flags)
    assert outcome.exit_code == 1
    assert message in outcome.stderr


def test_evaluate_command(tmp_path):
    """Failures are shown apart from the figures, and no control code reaches the terminal."""
    store(tmp_path, records("a\x1b]0;x\x07", "+-ff", error="HTTP 500\x1b]0;y\x07"))
    outcome = command("evaluate", tmp_path)
    assert "25.0%" in outcome.stdout
    assert "2 failed" in outcome.stderr
    assert "HTTP 500" in outcome.stderr
    assert not {"\x1b", "\x07"} & set(outcome.output)
    assert json.loads(command("evaluate", tmp_path, "--json").stdout)[0]["failed"] == 2
    assert command("evaluate", tmp_path, "--csv").stdout.startswith("condition,finished,failed")


def test_a_control_that_did_not_reason(tmp_path):
    """A chain of thought as short as a direct answer is pointed out."""
    strategies = {name: Strategy(strategy=name) for name in ("cot", "direct")}
    for tokens, warned in ((11, True), (50, False)):
        rows = records("cot", "+", tokens=tokens) + records("direct", "+", tokens=10)
        outcome = command("evaluate", store(tmp_path, rows, strategies))
        assert ("no reasoning" in outcome.stderr) is warned


def test_list(tmp_path, monkeypatch):
    """Names and runs are listed, and one damaged run does not hide the others."""
    store(tmp_path / "runs" / "good", records("a", "++f"), questions=5)
    (store(tmp_path / "bad", records("a", "+")) / "manifest.json").write_text("{}")
    bad, good = list_runs(tmp_path)
    assert "damaged" in bad.problem
    assert (good.finished, good.failed, good.expected) == (2, 1, 5)
    monkeypatch.chdir(tmp_path)
    listed = command("list").stdout
    assert all(word in listed for word in ("grounded-cosq", "window=5", "gsm8k", "2 of 5"))
    assert "gsm8k" not in command("list", "runs").stdout
