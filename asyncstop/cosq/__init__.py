"""Chain-of-Self-Questioning: list what must be known, score each need, then answer or abstain.

The method is from Ali Şenol, "When Should Large Language Models Abstain? Chain-of-Self-Questioning
for Selective Risk Control" (2026). The prompts, the parsing and the early decisions are our own.
"""

from asyncstop._exports import publish
from asyncstop.cosq._forms import (
    AbstainingCoT,
    AdaptiveCoSQ,
    BinaryCoSQ,
    CoSQ,
    CriticalCoSQ,
    GradedCoSQ,
    GroundedCoSQ,
)
from asyncstop.cosq._gates import Aggregator, OnEmpty
from asyncstop.cosq._records import CoSQResult, GateDecided, Need, NeedListed, NeedScored

__all__ = [
    "AbstainingCoT",
    "AdaptiveCoSQ",
    "Aggregator",
    "BinaryCoSQ",
    "CoSQ",
    "CoSQResult",
    "CriticalCoSQ",
    "GateDecided",
    "GradedCoSQ",
    "GroundedCoSQ",
    "Need",
    "NeedListed",
    "NeedScored",
    "OnEmpty",
]
publish(__name__)
