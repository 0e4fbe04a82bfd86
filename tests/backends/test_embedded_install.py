"""What `Embedded` does where torch is not installed."""

import sys

import pytest

from asyncstop.backends._embedded.backend import Embedded
from asyncstop.errors import SetupError


def test_missing_torch_says_what_to_install(monkeypatch):
    """The error gives the install command and the alternative, a server."""
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(SetupError, match=r'needs torch.*pip install "\.\[embedded\]".*server'):
        Embedded()
