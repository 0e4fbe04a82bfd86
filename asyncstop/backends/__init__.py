"""Sources of traces: servers, users' own clients and the embedded model."""

from asyncstop._wire.faults import LimitExceeded, TransientError
from asyncstop._wire.tools import canonical_tool_calls
from asyncstop.backends._embedded.backend import Embedded
from asyncstop.backends._flow.cache import Cache
from asyncstop.backends._flow.limits import Limits
from asyncstop.backends._flow.retry import limited
from asyncstop.backends._transport.clients import AnthropicClient, LiteLLM, OpenAIClient
from asyncstop.backends._transport.functions import as_source
from asyncstop.backends._transport.http import OpenAICompatible
from asyncstop.backends._transport.probe import ProbeReport, probe

__all__ = [
    "AnthropicClient",
    "Cache",
    "Embedded",
    "LimitExceeded",
    "Limits",
    "LiteLLM",
    "OpenAIClient",
    "OpenAICompatible",
    "ProbeReport",
    "TransientError",
    "as_source",
    "canonical_tool_calls",
    "limited",
    "probe",
]
