"""Fixtures for outside data and real servers, and the settings of the property tests."""

import gc
import os
import signal
import ssl
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.servers import llama

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# At its default of 700, the garbage collector takes a sixth of the suite's time.
gc.set_threshold(20_000)

# A shell's background job ignores Ctrl-C, and so would every command that the tests start.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_configure(config):
    """Only the quick pass, which leaves out the `real` tests, may skip for a missing package."""
    import_or_skip = pytest.importorskip

    def import_or_fail(*args, **options):
        try:
            return import_or_skip(*args, **options)
        except pytest.skip.Exception as skipped:
            raise ImportError(f"the full pass needs `pip install -e .[dev]`: {skipped}") from None

    if config.option.markexpr != "not real":
        pytest.importorskip = import_or_fail


@pytest.fixture(autouse=True)
def _no_real_key(monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)


@pytest.fixture(autouse=True)
def _no_certificates(request, monkeypatch):
    """Each SDK client would take 50 ms to load them, and quick tests only use plain HTTP."""
    if not request.node.get_closest_marker("real"):
        monkeypatch.setattr(ssl.SSLContext, "load_verify_locations", lambda *_, **__: None)


@pytest.fixture(scope="session")
def data():
    """The folder of recorded pools, labelled replies, question files and wire captures."""
    return Path(os.environ["ASYNCSTOP_DATA"])


@pytest.fixture(scope="session")
def llama_server():
    """The base URL of a real llama-server with eight slots and metrics."""
    with llama() as url:
        yield url
