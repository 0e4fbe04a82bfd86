"""`Math`, and the child processes in which math-verify compares its formulas.

A thread would not do: a huge power holds the interpreter lock and cannot be interrupted. The
children are plain subprocesses, because multiprocessing and ``anyio.to_process`` import the user's
main script again. A process takes about a second to start, so all event loops share and reuse them.
Each ends when it has been idle for a while, or when this process exits.
"""

import atexit
import json
import os
import re
import subprocess
import sys
import threading
from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import anyio
from anyio.lowlevel import RunVar

from asyncstop import _checks
from asyncstop.answers._extractor import Group, Parser, groups_fitting, likeliest
from asyncstop.answers._normalise.canonical import descriptions_agree, key_of, value_of
from asyncstop.answers._text import FinalAnswer
from asyncstop.errors import SetupError

_NUMBER = re.compile(r"-?[\d.]+(?:/\d+)?")
_FUNCTION = re.compile(
    r"\\(?:begin|end)\{\w+\}|\\log_\w |\\[A-Za-z]+|\b(?:sqrt|sin|cos|tan|log|exp|and|or)\b"
)
# Text that math-verify would misread as arithmetic, and so wrongly find equal to something else.
_MISREAD = re.compile(
    r"""[^\W\d_]{4} | ^[^\W\d_]{3}$ | ^[A-Z]{2}$  # words, as "east" would equal "seat"
      | \ [^\W\d_]{2,}\b | [^\W\d_]{3}[ .]
      | [^\0-\u03ff] | ["'%°]
      | (?<![A-Za-z_^{])\d[\dA-F]*\)?_  # a number in another base
      | \d:\d\d | ^\d+([-/.])\d+\1\d+$ | ^[\d.]+-[\d.]+$  # a time, a date or a range
      | \d\ \d""",
    re.VERBOSE,
)


@dataclass(frozen=True, kw_only=True)
class Math(Parser[str]):
    r"""A mathematical answer, where equivalent expressions count as the same.

    Answers are `FinalAnswer`'s strings. math-verify then finds that ``\frac{\sqrt{2}}{2}`` equals
    ``\frac{1}{\sqrt{2}}``. Each match is checked to 2,000 digits. Words, dates, ranges and numbers
    in other bases are compared as `FinalAnswer` compares them.

    Formulas are compared in up to four child processes, so that none can stall the event loop. The
    first takes about a second to start.

    Attributes:
        timeout: Seconds allowed for one comparison, not counting start-up or waiting for a free
            process. One that takes longer counts as unequal. Default 5.

    Raises:
        ImportError: If math-verify is not installed.
    """

    timeout: float = 5.0
    instruction = r"Put your final answer in \boxed{}."

    def __post_init__(self) -> None:
        _checks.within("timeout", self.timeout, "(0, inf)")
        if find_spec("math_verify") is None:
            raise ImportError('Math() needs math-verify: pip install ".[math]" in a clone')

    def _parse(self, text: str) -> str:
        return FinalAnswer()._parse(text)

    def key(self, answer: str) -> Hashable:
        """Return the vote key, which is the same as `FinalAnswer`'s."""
        return key_of(answer)

    def family(self, key: Any) -> Hashable:
        """Return one family for all numbers and formulas, and a separate one for each other key."""
        value = value_of(key)
        return "mathematics", None if _is_mathematics(value) else value

    async def equal(self, first: Any, candidate: Any) -> bool:
        """Say whether two keys are equivalent.

        Equal strings, two plain numbers and words are settled at once. Cancelling a comparison
        kills its process.

        Raises:
            SetupError: If math-verify is installed but cannot start.
        """
        first, candidate = (key_of(k) if isinstance(k, str) else k for k in (first, candidate))
        if not descriptions_agree(first, candidate):
            return False
        pair = (value_of(first), value_of(candidate))
        if pair[0] == pair[1]:
            return True
        if all(map(_NUMBER.fullmatch, pair)) or not all(map(_is_mathematics, pair)):
            return False
        if any(value.startswith(r"\{") for value in pair) and any(v[0] in "([" for v in pair):
            return False  # math-verify takes the set {1, 2} for the pair (1, 2).

        # Evaluate each alone first, so that a slow one times out once, not once per comparison.
        return (
            await ask(pair[:1], self.timeout)
            and await ask(pair[1:], self.timeout)
            and await ask(pair, self.timeout)
        )

    async def assign(self, key: Any, groups: Sequence[Group]) -> Group | None:
        """Return the group with most votes that has the value of ``key`` and no other unit."""
        fitting: list[Group] = []
        for group in groups_fitting(key, groups, descriptions_agree):
            if fitting and group.votes < fitting[0].votes:
                break
            if await self.equal(group.members[0], key):
                fitting.append(group)
        return likeliest(fitting)


def _is_mathematics(value: str) -> bool:
    items = [] if re.search(r"[(\[]", value) else value.split(",")
    # math-verify reads a list as a set, and works out a remainder without keeping its modulus.
    if len(set(items)) < len(items) or re.search(r"\\[bp]?mod", value):
        return False
    return not _MISREAD.search(_FUNCTION.sub("", value))


_PROCESSES_PER_LOOP = 4
_IDLE_SECONDS = 10.0
_MAX_REMEMBERED = 10_000

_limiter = RunVar[anyio.CapacityLimiter]("asyncstop.answers.math")
_verdicts: dict[tuple[tuple[str, ...], float], bool] = {}
_live: set["_Worker"] = set()
_idle: dict["_Worker", threading.Timer] = {}  # whoever pops a worker, which is atomic, owns it


class _Worker:
    def __init__(self) -> None:
        self.process = subprocess.Popen(
            [sys.executable, "-P", str(Path(__file__).with_name("_math_worker.py"))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, map(str, sys.path)))},
            start_new_session=True,  # Ctrl-C is for the parent, which then ends its children
        )
        self.ready = False
        _live.add(self)

    def ask(self, expressions: tuple[str, ...], seconds: float) -> bool | None:
        """Block until the verdict, or return ``None`` if the process ended at its time limit."""
        stdin, stdout = self.process.stdin, self.process.stdout
        assert stdin
        assert stdout
        if not self.ready and (greeting := stdout.readline().strip()) != b"ready":
            raise SetupError(f"math-verify did not start: {greeting.decode(errors='replace')}")
        self.ready = True
        stdin.write(json.dumps([expressions, seconds]).encode() + b"\n")
        stdin.flush()
        verdict = stdout.readline().strip()
        return verdict == b"True" if verdict else None

    def close(self) -> None:
        _live.discard(self)
        self.process.kill()
        with suppress(OSError), self.process:  # leaving the block closes the pipes
            self.process.wait()


async def ask(expressions: tuple[str, ...], seconds: float) -> bool:
    """Say whether two expressions are equal, or one can be evaluated, within ``seconds``."""
    if (known := _verdicts.get((expressions, seconds))) is not None:
        return known
    if (limiter := _limiter.get(None)) is None:
        _limiter.set(limiter := anyio.CapacityLimiter(_PROCESSES_PER_LOOP))
    async with limiter:
        worker = _take()
        verdict = None
        try:
            verdict = await anyio.to_thread.run_sync(
                worker.ask, expressions, seconds, abandon_on_cancel=True
            )
        finally:
            if verdict is None:
                worker.close()
            else:
                _keep(worker)
    if len(_verdicts) >= _MAX_REMEMBERED:
        _verdicts.clear()
    _verdicts[expressions, seconds] = bool(verdict)
    return bool(verdict)


def _take() -> _Worker:
    while True:
        try:
            worker, timer = _idle.popitem()
        except KeyError:
            return _Worker()
        timer.cancel()
        if worker.process.poll() is None:
            return worker
        worker.close()


def _keep(worker: _Worker) -> None:
    timer = threading.Timer(_IDLE_SECONDS, _retire, [worker])
    timer.daemon = True
    _idle[worker] = timer
    timer.start()


def _retire(worker: _Worker) -> None:
    if _idle.pop(worker, None):
        worker.close()


@atexit.register
def close_all() -> None:
    """End every child process."""
    for worker in list(_live):
        worker.close()


def _disown() -> None:
    _live.clear()
    _idle.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown)
