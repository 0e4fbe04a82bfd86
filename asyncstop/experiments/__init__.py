"""Data set runs, and what can be learnt from them offline.

Each name is imported when it is first used, so that a run never loads scipy or matplotlib.
"""

from typing import TYPE_CHECKING

from asyncstop._exports import import_on_use

if TYPE_CHECKING:
    from asyncstop.experiments._calibration.calibrate import NoThreshold as NoThreshold
    from asyncstop.experiments._calibration.calibrate import calibrate as calibrate
    from asyncstop.experiments._calibration.calibration import Calibration as Calibration
    from asyncstop.experiments._calibration.calibration import ScoreName as ScoreName
    from asyncstop.experiments._data.loading import load_questions as load_questions
    from asyncstop.experiments._data.names import Layout as Layout
    from asyncstop.experiments._data.questions import Question as Question
    from asyncstop.experiments._replay.compare import replay as replay
    from asyncstop.experiments._replay.compare import sweep as sweep
    from asyncstop.experiments._replay.summary import Cheapest as Cheapest
    from asyncstop.experiments._replay.summary import Comparison as Comparison
    from asyncstop.experiments._replay.summary import Estimate as Estimate
    from asyncstop.experiments._replay.summary import Replay as Replay
    from asyncstop.experiments._replay.summary import plot_replay as plot_replay
    from asyncstop.experiments._replay.tuning import Tuning as Tuning
    from asyncstop.experiments._replay.tuning import tune as tune
    from asyncstop.experiments._reports.analysis import Contrast as Contrast
    from asyncstop.experiments._reports.analysis import analyze as analyze
    from asyncstop.experiments._reports.grid import Cell as Cell
    from asyncstop.experiments._reports.grid import tabulate as tabulate
    from asyncstop.experiments._reports.listing import RunSummary as RunSummary
    from asyncstop.experiments._reports.listing import catalogue as catalogue
    from asyncstop.experiments._reports.listing import list_runs as list_runs
    from asyncstop.experiments._reports.metrics import Metrics as Metrics
    from asyncstop.experiments._reports.metrics import evaluate as evaluate
    from asyncstop.experiments._reports.report import report as report
    from asyncstop.experiments._running.config import Config as Config
    from asyncstop.experiments._running.config import Pace as Pace
    from asyncstop.experiments._running.config import load_config as load_config
    from asyncstop.experiments._running.runner import Progress as Progress
    from asyncstop.experiments._running.runner import run as run
    from asyncstop.experiments._running.store import Manifest as Manifest
    from asyncstop.experiments._running.store import Outcome as Outcome
    from asyncstop.experiments._running.store import Record as Record
    from asyncstop.experiments._running.store import read_manifest as read_manifest
    from asyncstop.experiments._running.store import read_records as read_records
    from asyncstop.experiments.tables import Summary as Summary

_MODULES = {
    "Calibration": "_calibration.calibration",
    "Cell": "_reports.grid",
    "Cheapest": "_replay.summary",
    "Comparison": "_replay.summary",
    "Config": "_running.config",
    "Contrast": "_reports.analysis",
    "Layout": "_data.names",
    "Estimate": "_replay.summary",
    "Manifest": "_running.store",
    "Metrics": "_reports.metrics",
    "NoThreshold": "_calibration.calibrate",
    "Pace": "_running.config",
    "Progress": "_running.runner",
    "Question": "_data.questions",
    "Record": "_running.store",
    "Outcome": "_running.store",
    "RunSummary": "_reports.listing",
    "Replay": "_replay.summary",
    "ScoreName": "_calibration.calibration",
    "Summary": "tables",
    "Tuning": "_replay.tuning",
    "analyze": "_reports.analysis",
    "calibrate": "_calibration.calibrate",
    "catalogue": "_reports.listing",
    "evaluate": "_reports.metrics",
    "list_runs": "_reports.listing",
    "load_config": "_running.config",
    "load_questions": "_data.loading",
    "plot_replay": "_replay.summary",
    "read_manifest": "_running.store",
    "read_records": "_running.store",
    "replay": "_replay.compare",
    "report": "_reports.report",
    "run": "_running.runner",
    "sweep": "_replay.compare",
    "tabulate": "_reports.grid",
    "tune": "_replay.tuning",
}
__all__ = list(_MODULES)
__getattr__ = import_on_use(__name__, _MODULES)


def __dir__() -> list[str]:
    return __all__
