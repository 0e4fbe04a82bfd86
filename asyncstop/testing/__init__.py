"""Tools for testing your own code: scripted sources, a mock model, a clock and a server."""

from typing import TYPE_CHECKING

from asyncstop._exports import import_on_use, publish
from asyncstop.backends.mock import MockModel
from asyncstop.testing._clock import run_virtual
from asyncstop.testing._scripts import Received, Reply, Script, Scripted

if TYPE_CHECKING:
    from asyncstop.testing._server import LoopbackServer
else:
    __getattr__ = import_on_use(__name__, {"LoopbackServer": "_server"})  # It loads aiohttp.

__all__ = ["LoopbackServer", "MockModel", "Received", "Reply", "Script", "Scripted", "run_virtual"]
publish(__name__)
