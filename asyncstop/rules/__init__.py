"""Stop rules, votes, pruning and abstention. No I/O.

The four plain functions have the same names as those of the scorio library.
"""

from asyncstop._exports import publish
from asyncstop.rules._abstain import Abstain
from asyncstop.rules._best import Best
from asyncstop.rules._estimates import Mean, Median
from asyncstop.rules._per_field import PerField
from asyncstop.rules._stops import (
    CGES,
    ESC,
    AdaptiveConsistency,
    AnytimeValid,
    Consensus,
    DiminishingReturns,
    Dirichlet,
    Entropy,
    FirstToFinish,
    LeadBy,
    LeaderShare,
    adaptive_consistency_stop,
    esc_stop,
)
from asyncstop.rules._votes import CISC, Majority, Posterior, Vote, Weighted
from asyncstop.rules.confidence import deepconf_online_stop, deepconf_stop_threshold
from asyncstop.rules.pruning import DeepConf, Pruner
from asyncstop.rules.stopping import Margin, Stop, StopRule, Verdict
from asyncstop.rules.tally import Ballot, Counts, Tally

__all__ = [
    "CGES",
    "CISC",
    "ESC",
    "Abstain",
    "AdaptiveConsistency",
    "AnytimeValid",
    "Ballot",
    "Best",
    "Consensus",
    "Counts",
    "DeepConf",
    "DiminishingReturns",
    "Dirichlet",
    "Entropy",
    "FirstToFinish",
    "LeadBy",
    "LeaderShare",
    "Majority",
    "Margin",
    "Mean",
    "Median",
    "PerField",
    "Posterior",
    "Pruner",
    "Stop",
    "StopRule",
    "Tally",
    "Verdict",
    "Vote",
    "Weighted",
    "adaptive_consistency_stop",
    "deepconf_online_stop",
    "deepconf_stop_threshold",
    "esc_stop",
]
publish(__name__)
