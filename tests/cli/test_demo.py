"""The README's first command, on the real default model."""

import json
import re
import shlex
from pathlib import Path

import pytest
from click.testing import CliRunner

from asyncstop.cli import main


@pytest.mark.real
def test_the_readmes_question_is_answered():
    """The vote gets it right, and stops early."""
    readme = Path(__file__).parents[2].joinpath("README.md").read_text(encoding="utf-8")
    command = shlex.split(re.search(r"bin/asyncstop (ask .*)", readme)[1])
    done = CliRunner().invoke(main, [*command, "--seed", "1", "--json"], catch_exceptions=False)
    result = json.loads(done.stdout)
    assert (result["answer"], result["decided"]) == ("93", True)
    assert len(result["traces"]) <= 20
