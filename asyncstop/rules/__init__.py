"""Stop rules, votes, pruning and abstention, and the plain functions behind them. No I/O."""

from asyncstop._confidence import deepconf_online_stop, deepconf_stop_threshold
from asyncstop.rules._abstain import Abstain
from asyncstop.rules._counts import (
    AdaptiveConsistency,
    AnytimeValid,
    Dirichlet,
    Entropy,
    LeadBy,
    LeaderShare,
    adaptive_consistency_stop,
)
from asyncstop.rules._deepconf import DeepConf
from asyncstop.rules._fields import PerField
from asyncstop.rules._order import ESC, FirstToFinish, esc_stop
from asyncstop.rules._stops import Margin, Stop, StopRule
from asyncstop.rules._tally import Ballot, Tally
from asyncstop.rules._votes import CISC, Majority, Vote, Weighted
from asyncstop.rules._weights import CGES, Consensus, Posterior

__all__ = [
    "CGES",
    "CISC",
    "ESC",
    "Abstain",
    "AdaptiveConsistency",
    "AnytimeValid",
    "Ballot",
    "Consensus",
    "DeepConf",
    "Dirichlet",
    "Entropy",
    "FirstToFinish",
    "LeadBy",
    "LeaderShare",
    "Majority",
    "Margin",
    "PerField",
    "Posterior",
    "Stop",
    "StopRule",
    "Tally",
    "Vote",
    "Weighted",
    "adaptive_consistency_stop",
    "deepconf_online_stop",
    "deepconf_stop_threshold",
    "esc_stop",
]
