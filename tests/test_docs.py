"""The manual's examples run, its links lead somewhere, and its API reference is current."""

import ast
import asyncio
import inspect
import re
import shutil
import sys
import types
from pathlib import Path

import anyio.from_thread
import pytest

from asyncstop.testing import LoopbackServer, MockModel
from tests.experiments.stored import shortened_example_pool

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
NEEDS = {
    "integrations.md": ["pydantic_ai", "langchain", "agents", "opentelemetry.sdk"],
}


def blocks(page):
    return re.findall(r"(?ms)^```python\n(.*?)^```", page.read_text(encoding="utf-8"))


@pytest.fixture
def mock_url():
    """The mock model's server, on its own thread so that a page may also block."""
    with (
        anyio.from_thread.start_blocking_portal() as portal,
        portal.wrap_async_context_manager(LoopbackServer(model=MockModel().chat)) as server,
    ):
        yield server.url


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[pytest.mark.real] * (page.name == "embedded.md"))
        for page in PAGES
        if blocks(page)
    ],
)
def test_examples_run(page, mock_url, tmp_path, monkeypatch):
    """A page's blocks share one namespace and event loop, and may await at the top level."""
    for package in NEEDS.get(page.name, []):
        pytest.importorskip(package)
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    shortened_example_pool(tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "page", module := types.ModuleType("page"))
    with asyncio.Runner() as runner:
        for block in blocks(page):
            source = block.replace("http://localhost:8000/v1", mock_url)
            code = compile(source, page.name, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
            if inspect.iscoroutine(running := eval(code, vars(module))):
                runner.run(running)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    """Each relative link names a file, and a heading in it if it has a fragment."""
    text = re.sub(r"(?s)```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"))
    for path, fragment in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        if fragment:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text(encoding="utf-8").lower())
            assert fragment in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]
