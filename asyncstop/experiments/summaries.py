"""What ``evaluate`` and ``analyze`` print: the figures, their tables, and what to bear in mind."""

import io
import json
from collections.abc import Sequence
from dataclasses import asdict, astuple, dataclass, fields
from typing import TYPE_CHECKING, Any

from asyncstop.experiments._reports import columns
from asyncstop.experiments._reports.cautions import cautions
from asyncstop.experiments._reports.metrics import Metrics, TokenPrices, measure
from asyncstop.experiments._reports.study import Study
from asyncstop.experiments.tables import Table, write_csv

if TYPE_CHECKING:
    from asyncstop.experiments._reports.analysis import Pairs

__all__ = ["Study", "Summary", "comparison", "evaluation"]


@dataclass(frozen=True, slots=True)
class Summary:
    """Some `figures`, each a dataclass of one `kind`, in every form that they are given in."""

    kind: type
    figures: Sequence[Any]
    tables: Sequence[Table]
    cautions: Sequence[str]

    def as_json(self) -> str:
        """An array, with an object for each of the figures."""
        return json.dumps(list(map(asdict, self.figures)), indent=2) + "\n"

    def as_csv(self) -> str:
        """A header, and a row for each of the figures."""
        header = [field.name for field in fields(self.kind)]
        write_csv(text := io.StringIO(), header, map(astuple, self.figures))
        return text.getvalue()


def evaluation(study: Study, prices: TokenPrices | None) -> Summary:
    """Each condition's metrics."""
    found = [measure(condition, prices) for condition in study.conditions.values()]
    return Summary(Metrics, found, [columns.quality(found), columns.cost(found)], cautions(study))


def comparison(study: Study, baseline: str | None, pairs: "Pairs", *, needed: bool) -> Summary:
    """The paired tests. If they are `needed`, having none to make is a ValueError."""
    from asyncstop.experiments._reports import analysis  # It loads scipy.

    found = analysis.compare(study, baseline, pairs, needed=needed)
    return Summary(analysis.Contrast, found, columns.paired(found), cautions(study))
