"""The example notebook, and the entry points inside a running event loop."""

from pathlib import Path

import pytest

from asyncstop import Batch, Controller, experiments
from asyncstop.cosq import GroundedCoSQ
from asyncstop.testing import MockModel, Scripted, run_virtual
from tests.experiments.stored import shortened_example_pool

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_the_notebook_runs(tmp_path):
    """In a real kernel, from the samples to tables, a figure and a live result."""
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    shortened_example_pool(tmp_path)
    notebook = nbformat.read(EXAMPLES / "own_rule.ipynb", as_version=4)
    nbclient.execute(notebook, cwd=tmp_path)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    metrics, replay, result = (output.data["text/html"] for output in outputs if "data" in output)
    assert "<td>one sample</td>" in metrics
    assert "<td>ahead by 5</td>" in replay
    assert "<img" in replay
    assert "<th>Votes</th>" in result
    assert (tmp_path / "ahead-by.pdf").read_bytes().startswith(b"%PDF")


async def test_blocking_entry_points_work_in_a_running_loop(tmp_path):
    """As they must in a notebook, whose cells run in one."""

    def vote(_=None):
        return Controller(Scripted(["Answer: 1"] * 40))

    assert vote().run_sync().answer == run_virtual(vote().run()).answer == "1"
    assert [result.answer for result in Batch(map(vote, "ab")).run_sync()] == ["1", "1"]
    assert GroundedCoSQ(MockModel().chat, "Why?", threshold=0).run_sync().answer is not None
    line = '{"id": %d, "gold": "1", "traces": ["Answer: 1", "Answer: 1", "Answer: 2"]}\n'
    (pool := tmp_path / "pool.jsonl").write_text("".join(line % n for n in range(4)))
    assert experiments.replay(pool, baselines=False, repeats=1)[0].accuracy.value == 1
    assert experiments.evaluate(pool)[1].accuracy == experiments.tabulate(pool)[1].mean == 1
    assert experiments.analyze(pool)[0].difference == pytest.approx(1 / 3)


def test_a_result_shows_as_tables():
    """What the model wrote stays text."""
    html = run_virtual(
        Controller(Scripted(["Answer: <i>x</i>y"] * 40), extract=str).run()
    )._repr_html_()
    assert "<td>Answer: &lt;i&gt;x&lt;/i&gt;y</td>" in html
    assert "<i>" not in html
    audit = GroundedCoSQ(MockModel().chat, "Why?", threshold=0).run_sync()
    assert f"<td>{audit.needs[0].text}</td>" in audit._repr_html_()
