"""Ask for a function until one passes its unit tests.

python examples/best_code.py http://localhost:8000/v1 MODEL

THIS RUNS CODE THAT A MODEL WROTE, on Linux or macOS. Each candidate gets a process of its own, an
empty folder, no environment variables, and limits on time and on the size of a file. That contains
accidents such as an endless loop. It is not a sandbox: the code can read and write your files and
use the network. If anyone else can influence the prompt, run this in a container or a virtual
machine that holds nothing you need.
"""

import asyncio
import json
import os
import signal
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from asyncstop import Best, Controller
from asyncstop.answers import Regex
from asyncstop.backends import OpenAICompatible

TASK = """\
Write a Python function `solve(text)` that gives the length of the longest run of one character in
`text`. Put it in a ```python block."""
TESTS = [([""], 0), (["abc"], 1), (["aabbbc"], 3), (["abccc"], 3), (["aAa"], 1)]
SECONDS = 5

# The candidate never sees the expected values, so it cannot pass by exiting early or by copying.
HARNESS = """\
import json, resource, runpy, sys
resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))
solve = runpy.run_path("candidate.py")["solve"]
with open("results", "w", buffering=1) as results:
    for arguments in json.loads(sys.argv[1]):
        try:
            print(json.dumps(solve(*arguments)), file=results)
        except Exception:
            print("raised", file=results)
"""


async def run_tests(code):
    """The share of the tests that `code` passes."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
        folder = Path(name)
        (folder / "candidate.py").write_text(code, encoding="utf-8")
        (folder / "results").touch()
        await run_python(folder, "-c", HARNESS, json.dumps([given for given, _ in TESTS]))
        lines = (folder / "results").read_text(encoding="utf-8", errors="replace").splitlines()
    passed = sum(line == json.dumps(want) for line, (_, want) in zip(lines, TESTS, strict=False))
    return passed / len(TESTS)


async def run_python(folder, *arguments):
    quiet = dict.fromkeys(("stdin", "stdout", "stderr"), asyncio.subprocess.DEVNULL)
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-I", *arguments, cwd=folder, env={}, start_new_session=True, **quiet
    )
    try:
        with suppress(TimeoutError):
            await asyncio.wait_for(process.wait(), SECONDS)
    finally:  # Also when another candidate has won, and this call is cancelled.
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        await process.wait()


async def main(base_url, model):
    async with OpenAICompatible(base_url, model=model) as llm:
        result = await Controller(
            llm.chat(TASK),
            extract=Regex(r"(?s)```python\s(.*?)```"),
            vote=Best(run_tests, good_enough=1.0),
        ).run()
    print(result.answer or result.detail)
    print("It passes every test." if result.decided else "No candidate passed every test.")


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
