"""The package as users install and import it."""

import ast
import dataclasses
import importlib
import inspect
import json
import os
import pickle
import subprocess
import sys
import tomllib
import typing
from pathlib import Path

import anyio.to_thread
import pytest

from asyncstop.testing import LoopbackServer

ROOT = Path(__file__).parent.parent
PACKAGES = [
    "answers",
    "backends",
    "cosq",
    "experiments",
    "gateway",
    "rules",
    "strategies",
    "testing",
    "turns",
]


def call(*command, **options):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)


def test_import_is_light():
    """Nothing heavy loads until it is used."""
    loaded = call(sys.executable, "-c", "import asyncstop, sys; print(*sys.modules)", check=True)
    heavy = {"aiohttp", "numpy", "openai", "pydantic", "rich", "scipy", "torch", "transformers"}
    assert not heavy & set(loaded.stdout.split())


def imports_of(file):
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (prefix + alias.name for alias in node.names)


def test_private_names_stay_in_their_package():
    """A module, or a name, that starts with an underscore is for the package that holds it."""
    trespasses = [
        f"{file.relative_to(ROOT)}: {name}"
        for file in (ROOT / "asyncstop").rglob("*.py")
        for name in imports_of(file)
        if name.startswith("asyncstop.") and "._" in name
        if not file.is_relative_to(ROOT.joinpath(*name.rpartition("._")[0].split(".")))
    ]
    assert trespasses == []


@pytest.mark.parametrize("package", ["", *PACKAGES])
def test_public_names_show_a_public_module(package):
    """They can be found there again, as pickle needs, and their annotations still resolve."""
    module = importlib.import_module(f"asyncstop.{package}".rstrip("."))
    for name in module.__all__:
        if inspect.isclass(value := getattr(module, name)) or inspect.isfunction(value):
            assert "._" not in value.__module__, name
            assert pickle.loads(pickle.dumps(value)) is value
            if dataclasses.is_dataclass(value) or hasattr(value, "__struct_fields__"):
                typing.get_type_hints(value)


TYPED = """
from dataclasses import dataclass
from typing import Literal, assert_type

from asyncstop import Batch, Controller, Result
from asyncstop.answers import JSON
from asyncstop.backends import OpenAICompatible
from asyncstop.sources import Source

@dataclass
class Invoice:
    total: float

async def main(source: Source, llm: OpenAICompatible) -> None:
    assert_type((await llm.vote("?", int, max_traces=5).run()).answer, int | None)
    assert_type(llm.vote("?", Invoice, reason=True), Controller[Invoice])
    assert_type(llm.vote("?", Literal["a", "b"]), Controller[Literal["a", "b"]])
    assert_type(llm.vote("?", ["a", "b"]), Controller[str])
    assert_type(llm.vote("?", range(1, 6)), Controller[int])
    run = Controller(source, extract=JSON(Invoice))
    assert_type((await run.run()).answer, Invoice | None)
    assert_type(await Batch([run]).run(), list[Result[Invoice] | Exception])
"""


@pytest.mark.real
def test_a_type_checker_knows_the_answers_type(tmp_path):
    (program := tmp_path / "program.py").write_text(TYPED)
    checked = call(sys.executable, "-m", "mypy", "--follow-imports=silent", program, cwd=ROOT)
    assert checked.stdout.startswith("Success"), checked.stdout + checked.stderr


@pytest.mark.parametrize(("marks", "outcome"), [("not real", "1 skipped"), ("", "1 failed")])
def test_a_missing_package_is_skipped_only_in_the_quick_pass(marks, outcome, tmp_path):
    """The full pass cannot go green by leaving tests out."""
    test = tmp_path / "test_optional.py"
    test.write_text("import pytest\ndef test(): pytest.importorskip('no_such_package')")
    options = ["-c", os.devnull, "--disable-plugin-autoload", "-p", "tests.conftest", "-m", marks]
    options += ["-p", "no:cacheprovider", "--rootdir", tmp_path]
    done = call(sys.executable, "-m", "pytest", *options, test, cwd=ROOT)
    assert outcome in done.stdout


@pytest.mark.real
@pytest.mark.parametrize("way", ["wheel", "git"])
async def test_install_into_an_empty_environment(way, tmp_path, monkeypatch):
    """Without torch, ask works against a server, and otherwise says what to install."""
    monkeypatch.delenv("PYTHONPATH", raising=False)
    call(sys.executable, "-m", "venv", tmp_path / "env", check=True)
    pip, asyncstop = tmp_path / "env/bin/pip", tmp_path / "env/bin/asyncstop"
    if way == "wheel":
        call(pip, "wheel", "--no-deps", "-w", tmp_path, ROOT, check=True)
    (package,) = tmp_path.glob("*.whl") if way == "wheel" else [f"git+{ROOT.as_uri()}"]
    call(pip, "install", "--no-compile", package, check=True)
    assert list(tmp_path.glob("env/lib/*/site-packages/asyncstop/py.typed"))

    async with LoopbackServer("Answer: 42") as server:
        command = [asyncstop, "ask", "6 * 7?", "--base-url", server.url, "--model", "m", "--json"]
        served = await anyio.to_thread.run_sync(lambda: call(*command, cwd=tmp_path))
    result = json.loads(served.stdout)
    assert (result["answer"], result["decided"]) == ("42", True)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    assert project["version"] in call(asyncstop, "--version", cwd=tmp_path).stdout
    alone = call(asyncstop, "ask", "6 * 7?", cwd=tmp_path)
    assert (alone.returncode, '".[embedded]"' in alone.stderr) == (1, True)
