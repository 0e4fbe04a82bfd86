"""Many-sample LLM reasoning on live streams: drop weak traces, stop early, abstain when unsure."""

from asyncstop import events, presets
from asyncstop._consensus import consensus
from asyncstop._exports import publish
from asyncstop._voting.rejudging import rejudge
from asyncstop._voting.variants import Variants
from asyncstop.answers import Meaning
from asyncstop.batch import Batch
from asyncstop.controller import Cascade, Controller
from asyncstop.errors import (
    AllTracesFailed,
    AsyncstopError,
    LogprobsError,
    SetupError,
    TraceError,
    Unreachable,
)
from asyncstop.policy import Policy
from asyncstop.recorder import Recorder
from asyncstop.results import Reason, Result, Snapshot, Status, Trace
from asyncstop.rules import (
    ESC,
    Abstain,
    AdaptiveConsistency,
    Best,
    DeepConf,
    DiminishingReturns,
    Mean,
    Median,
    PerField,
)
from asyncstop.sources import Chunk, Ensemble, TraceRequest
from asyncstop.stats import Stats
from asyncstop.turns import Abstained

__all__ = [
    "ESC",
    "Abstain",
    "Abstained",
    "AdaptiveConsistency",
    "AllTracesFailed",
    "AsyncstopError",
    "Batch",
    "Best",
    "Cascade",
    "Chunk",
    "Controller",
    "DeepConf",
    "DiminishingReturns",
    "Ensemble",
    "LogprobsError",
    "Mean",
    "Meaning",
    "Median",
    "PerField",
    "Policy",
    "Reason",
    "Recorder",
    "Result",
    "SetupError",
    "Snapshot",
    "Stats",
    "Status",
    "Trace",
    "TraceError",
    "TraceRequest",
    "Unreachable",
    "Variants",
    "consensus",
    "events",
    "presets",
    "rejudge",
]
publish(__name__)
