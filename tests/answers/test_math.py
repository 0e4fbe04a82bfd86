"""The maths extractor and its child processes."""

import os
import subprocess
import sys
import threading

import anyio
import pytest

from asyncstop.answers import Math
from asyncstop.answers import _math as pool
from asyncstop.errors import SetupError

pytest.importorskip("math_verify")

TOWER = "9^{9^{9^9}}"


@pytest.fixture(scope="module", autouse=True)
def _no_children_after():
    yield
    pool.close_all()


@pytest.fixture(autouse=True)
def _nothing_remembered():
    pool._verdicts.clear()


async def equal(first, second):
    math = Math()
    return await math.equal(*(math.key(math(rf"\boxed{{{x}}}")) for x in (first, second)))


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (r"\frac{\sqrt2}{2}", r"\frac{1}{\sqrt{2}}", True),
        ("(x+1)^2", "x^2 + 2x + 1", True),
        ("2^{10}", "1,024", True),
        ("0.5x", r"\frac{x}{2}", True),
        ("2^{0.5}", r"\sqrt2", True),
        ("(1.5, 2)", r"(\frac32, 2)", True),
        ("pi/2", r"\frac{\pi}{2}", True),
        ("1, -2", "-2, 1", True),
        ("x > 2", r"(2, \infty)", True),
        ("(1, 2)", "(2, 1)", False),
        ("(1, 2)", "[1, 2]", False),
        ("4t", "4", False),
        ("2x + y = 0", "0", False),
        ("2^{-40}", "0.0000001", False),
        (r"\pi", "3.14", False),
        ("x^^+", "1", False),
        ("2^{-100}", "0", False),
        ("1 + 10^{-30}", "1", False),
        ("e^{-50}", "e^{-60}", False),
        ("10^{-20} x", "10^{-21} x", False),
        ("(1, 2^{-80})", "(1, 2^{-90})", False),
        (r"[0, 10^{-20}]", r"[0, 10^{-22}]", False),
        (r"\frac{\pi}{10^{20}}", r"\frac{3}{10^{20}}", False),
        (r"\sqrt{2}", "1.414213562373095", False),
        ("y = 10^{-20} x", "y = 10^{-21} x", False),
        (r"\sqrt{10^{40} + 1}", "10^{20}", False),
        ("1A_{16}", "1A_{12}", False),
        ("(101)_2", "101", False),
        ("R - r", "r - R", False),
        ("2R", "2r", False),
        (r"2\Delta", r"2\delta", False),
        ("1, 1, 2", "1, 2, 2", False),
        (r"\{1, 2\}", "(1, 2)", False),
        ("f'(x)", "f(x)", False),
        (r"3 \mod 7", "3", False),
        (r"\Delta + 1", r"1 + \Delta", True),
        ("(1, 1, 2)", r"(1, 1, \sqrt4)", True),
        ("4:30", "2:15", False),
        ("5-6", "6-7", False),
        ("2020-01-05", "2020-05-01", False),
        (r"2\sqrt2 \text{ cm}", r"\sqrt8 \text{ km}", False),
        (r"2^{3} \text{ mg}", r"8 \text{ kg}", False),
        (r"50\%", r"\frac{\sqrt4}{4}", False),
        (r"2\sqrt2 \text{ cm}", r"\sqrt8", True),
        ("10^{-18}", r"\frac{1}{10^{18}}", True),
        (r"\sqrt{3 + 2\sqrt2}", r"1 + \sqrt2", True),
        ("y = 2x + 3", "y = 3 + 2x", True),
        ("3 + 4i", "4i + 3", True),
        ("2R + a_1", "a_1 + 2R", True),
        (r"\sin^2 x", r"1 - \cos^2 x", True),
        (r"\binom{5}{2}", "10", True),
        (r"\log_2 8", "3", True),
        (r"(-\infty, 0) \cup (1, \infty)", r"(1, \infty) \cup (-\infty, 0)", True),
        (
            r"\begin{pmatrix} 1/2 \\ 1 \end{pmatrix}",
            r"\begin{pmatrix} 0.5 \\ 1 \end{pmatrix}",
            True,
        ),
    ],
)
async def test_equivalence(first, second, expected):
    """Equivalent expressions are equal and others are not, whichever came first."""
    assert await equal(first, second) is expected
    assert await equal(second, first) is expected


async def test_plain_answers_need_no_process(monkeypatch):
    """Equal strings, numbers and words never take the slow path."""
    monkeypatch.delattr(pool, "ask")
    assert await equal(TOWER, "9^{ 9^{9^{9}} }")
    assert await equal(r"\frac12", "0.5")
    assert not await equal("0.0000001", "0.0000002")
    assert not await equal(r"\text{east}", r"\text{seat}")


async def test_time_limit_is_paid_once(monkeypatch):
    """A hopeless expression is unequal to everything, and is evaluated only once."""
    math = Math(timeout=0.3)
    assert not await math.equal(TOWER, "5")
    monkeypatch.delattr(pool, "_take")
    assert not await math.equal(TOWER, "6")


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_off_the_main_thread_and_cancelled(backend):
    """Other comparisons finish while one is stuck, and cancelling that one kills its process."""
    seen = []

    async def main():
        async with anyio.create_task_group() as group:
            group.start_soon(Math(timeout=600).equal, TOWER, "5")
            await anyio.wait_all_tasks_blocked()
            (stuck,) = pool._live - set(pool._idle)
            seen.append(await equal("2^{3}", "8"))
            seen.append(stuck.process.poll() is None)
            group.cancel_scope.cancel()
        seen.append(stuck.process.poll() is not None)

    thread = threading.Thread(target=anyio.run, args=[main], kwargs={"backend": backend})
    thread.start()
    thread.join()
    assert seen == [True, True, True]


async def test_idle_process_ends(monkeypatch):
    """A process with nothing to do is ended without waiting for the program to exit."""
    assert await equal("2^{4}", "16")
    worker = pool._take()
    monkeypatch.setattr(pool, "_IDLE_SECONDS", 0)
    pool._keep(worker)
    assert await anyio.to_thread.run_sync(worker.process.wait, 30)


def test_script_without_a_main_guard(tmp_path):
    """A plain script runs once, prints no warning and leaves no process."""
    script = tmp_path / "script.py"
    script.write_text(
        "import asyncio\n"
        "from asyncstop.answers import Math\nfrom asyncstop.answers import _math as pool\n"
        "print(asyncio.run(Math().equal('2^3', '8')), *[w.process.pid for w in pool._live])\n"
    )
    done = subprocess.run(
        [sys.executable, "-W", "always", script], capture_output=True, text=True, check=True
    )
    verdict, child = done.stdout.split()
    assert (verdict, done.stderr) == ("True", "")
    with pytest.raises(ProcessLookupError):
        os.kill(int(child), 0)


async def test_broken_installation(monkeypatch, tmp_path):
    """A math-verify that cannot be imported is an error, and not a verdict of unequal."""
    pool.close_all()
    (tmp_path / "math_verify.py").write_text("raise ImportError('wrong antlr version')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(SetupError, match="wrong antlr version"):
        await equal("2^3", "8")


def test_missing_installation(monkeypatch):
    """Without math-verify, construction says what to install."""
    monkeypatch.setitem(sys.modules, "math_verify", None)
    with pytest.raises(ImportError, match=r"pip install .*\[math\]"):
        Math()
