"""No command loads a heavy package that it does not use."""

import subprocess
import sys

import pytest

HEAVY = {
    *("aiohttp", "datasets", "matplotlib", "numpy", "openai", "pandas", "prometheus_client"),
    *("pyarrow", "pydantic", "ray", "rich", "scipy", "sympy", "torch", "transformers"),
}
PROGRAM = """
import sys
from asyncstop.cli import main
main(standalone_mode=False)
print(*sys.modules)
"""


@pytest.mark.parametrize(
    ("command", "used"),
    [
        ("--help", set()),
        ("ask --mock Why?", {"rich"}),
        ("probe --help", {"aiohttp"}),
        ("run --help", {"numpy", "rich"}),
        ("replay --help", {"numpy", "rich"}),
        ("list", {"rich"}),
        ("evaluate --help", {"rich"}),
        ("serve --help", {"aiohttp", "prometheus_client"}),
    ],
)
def test_a_command_loads_only_what_it_uses(command, used, tmp_path):
    """In a fresh interpreter."""
    output = subprocess.check_output(
        [sys.executable, "-c", PROGRAM, *command.split()], text=True, cwd=tmp_path
    )
    loaded = set(output.splitlines()[-1].split())
    assert "click" in loaded
    assert loaded & HEAVY <= used
