"""A replay's results with their intervals, as a table and a figure, and the cheapest policy."""

import base64
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from asyncstop import _checks
from asyncstop.errors import SetupError
from asyncstop.experiments import _plotting
from asyncstop.experiments._bootstrap import Array, interval, resampled_sums
from asyncstop.experiments._replay.baselines import fixed_size, in_full
from asyncstop.experiments.tables import Table

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_RESAMPLES = 2000
_GREY = "0.55"


class Sums(NamedTuple):
    """What is added up over a policy's runs. `wrong` counts only answers that were given."""

    runs: float
    labelled: float
    answered: float
    abstained: float
    right: float
    wrong: float
    tokens: float
    prompt_tokens: float
    seconds: float
    differ: float


@dataclass(frozen=True, slots=True)
class Estimate:
    """A figure, and its 95% interval from resampling the questions."""

    value: float
    low: float
    high: float

    def __format__(self, spec: str) -> str:
        if not spec:
            return repr(self)
        return f"{self.value:z{spec}} ({self.low:z{spec}} to {self.high:z{spec}})"

    @classmethod
    def of_ratio(cls, top: ArrayLike, bottom: ArrayLike) -> Self:
        """The ratio of two `resampled_totals`. Resamples that divide by 0 are left out."""
        tops, bottoms = np.asarray(top), np.asarray(bottom)
        if not bottoms[0]:
            return cls(0.0, 0.0, 0.0)
        return cls(*interval(tops[bottoms > 0] / bottoms[bottoms > 0]))


def resampled_totals(sums: Array) -> Array:
    """The total over the questions (the first axis), followed by its bootstrap resamples (last)."""
    return resampled_sums(np.moveaxis(sums, 0, -1), np.random.default_rng(0), _RESAMPLES)


@dataclass(frozen=True, slots=True)
class Comparison:
    """How one policy did over all runs. Without gold answers, figures that need them are None.

    `lost` and `saved` compare it with a baseline that votes on the same traces. The baseline is a
    plain vote of the whole budget, unless the replay was made `against` another policy.

    Attributes:
        accuracy: The share of runs with the gold answer. An abstention counts as incorrect.
        tokens: Tokens generated, relative to the whole budget.
        latency: Time taken, relative to launching the whole budget at once and waiting for it.
        differ: How many runs gave another answer than the same rules read one trace at a time.
        lost: The baseline's accuracy minus this one's, in points.
        saved: The baseline's output tokens in a run minus this one's.
        output_tokens: In one run, on average.
        prompt_tokens: Likewise, with a request for each trace; 0 if they were not recorded.
        abstained: How many runs withheld their answer.
        coverage: The share of runs that gave an answer.
        risk: The share of those answers that are wrong.
    """

    policy: str
    runs: int
    accuracy: Estimate | None
    tokens: Estimate
    latency: Estimate
    differ: int
    lost: Estimate | None
    saved: Estimate
    output_tokens: float
    prompt_tokens: float
    abstained: int
    coverage: Estimate
    risk: Estimate | None


@dataclass(frozen=True, slots=True)
class Cheapest:
    """The policy that was chosen on half of the questions, and how it did on the other half.

    Attributes:
        within: Whether its loss on the held-out half is within the limit too.
    """

    policy: str
    within: bool
    chosen_on: Comparison
    held_out: Comparison


class Replay(list[Comparison]):
    """A `Comparison` for each policy. It prints as a table, and a notebook adds a figure.

    Attributes:
        budget: How many traces the plain vote has, that tokens and latency are relative to.
        against: The policy that `lost` and `saved` are paired with, if not that vote.
        notes: Sentences on whatever in the samples limits the figures.
    """

    def __init__(
        self,
        policies: Sequence[str],
        sums: Array,
        budget: int,
        against: str | None,
        notes: Sequence[str],
    ) -> None:
        # `sums` has a row for each question: `Sums` for each policy, and last for the plain vote.
        self.budget, self.against, self.notes = budget, against, tuple(notes)
        self._policies, self._sums = policies, sums
        super().__init__(self._compare(sums))

    def __str__(self) -> str:
        table = self.table()
        return "\n".join([table.as_text(), "", table.note])

    def _repr_html_(self) -> str:
        shown = self.table()._repr_html_()
        with suppress(SetupError):  # matplotlib is optional.
            data = base64.b64encode(_plotting.figure_svg(self.figure()).encode()).decode()
            shown += f'<img alt="The table as a figure" src="data:image/svg+xml;base64,{data}">'
        return shown

    def table(self) -> Table:
        """A row for each policy, with the columns that apply."""
        scored, abstains = self[0].accuracy is not None, any(row.abstained for row in self)
        columns = [
            ("Accuracy", "accuracy", ".1%", scored),
            ("Lost", "lost", ".2f", scored),
            ("Tokens", "tokens", ".1%", True),
            ("Output", "output_tokens", ",.0f", True),
            ("Prompts", "prompt_tokens", ",.0f", any(row.prompt_tokens for row in self)),
            ("Saved", "saved", ",.0f", self.against is not None),
            ("Latency", "latency", ".2f", True),
            ("Coverage", "coverage", ".1%", abstains),
            ("Risk", "risk", ".1%", abstains),
            ("Differ", "differ", "d", True),
        ]
        shown = {title: (name, spec) for title, name, spec, applies in columns if applies}
        cells = [
            [row.policy, *(_cell(getattr(row, name), spec) for name, spec in shown.values())]
            for row in self
        ]
        other = repr(self.against) if self.against else f"a plain vote of {self.budget}"
        key = [
            f"Lost: points of accuracy below {other} on the same traces." * scored,
            f"Tokens and latency: relative to all {self.budget} at once, on a server with spare "
            "capacity. Output: mean output tokens per run.",
            "Differ: answers unlike those of the same rules read one trace at a time.",
            "The baselines 'one at a time' and 'as they finish' stop by Adaptive-Consistency."
            * any(row.policy == "one at a time" for row in self),
            *self.notes,
        ]
        title = f"{self[0].runs:,} runs, with 95% intervals over the questions"
        return Table(title, ["Policy", *shown], cells, "\n".join(filter(None, key)))

    def figure(self) -> "Figure":
        """Accuracy and latency against tokens, as a matplotlib figure."""
        return _draw(self)

    def cheapest(self, max_loss: float, among: Collection[str] | None = None) -> Cheapest | None:
        """The policy with the fewest tokens that loses at most `max_loss` points, if any does.

        The best of many policies looks better than it is. So it is chosen on a random half of the
        questions, with a margin of one standard error, and then judged on the other half.

        Args:
            among: The names of the policies to choose from. By default, all.

        Raises:
            ValueError: Fewer than two questions have gold answers.
        """
        _checks.within("max_loss", max_loss, "[0, 100]")
        labelled = self._sums[self._sums[:, -1, Sums._fields.index("labelled")] > 0]
        if len(labelled) < 2:
            raise ValueError("choosing a policy takes at least two questions with gold answers")
        halves = np.array_split(np.random.default_rng(0).permutation(labelled), 2)

        def loss(row: Comparison, errors: float) -> float:
            assert row.lost is not None
            return row.lost.value + errors * (row.lost.high - row.lost.low) / (2 * 1.96)

        passing = [
            (chosen, held_out)
            for chosen, held_out in zip(*map(self._compare, halves), strict=True)
            if loss(chosen, errors=1) <= max_loss and (among is None or chosen.policy in among)
        ]
        if not passing:
            return None
        chosen, held_out = min(passing, key=lambda p: p[0].output_tokens + p[0].prompt_tokens)
        return Cheapest(chosen.policy, loss(held_out, errors=0) <= max_loss, chosen, held_out)

    def _compare(self, sums: Array) -> list[Comparison]:
        *policies, whole = (Sums(*each) for each in resampled_totals(sums))
        other = whole if self.against is None else policies[self._policies.index(self.against)]
        return [
            _comparison(name, ours, whole, other)
            for name, ours in zip(self._policies, policies, strict=True)
        ]


def _comparison(name: str, ours: Sums, whole: Sums, other: Sums) -> Comparison:
    total = Sums(*np.array(ours)[:, 0].tolist())
    scored = ours.right + ours.wrong
    lost = Estimate.of_ratio(100 * (other.right - ours.right), ours.labelled)
    return Comparison(
        policy=name,
        runs=int(total.runs),
        accuracy=Estimate.of_ratio(ours.right, ours.labelled) if total.labelled else None,
        tokens=Estimate.of_ratio(ours.tokens, whole.tokens),
        latency=Estimate.of_ratio(ours.seconds, whole.seconds),
        differ=int(total.differ),
        lost=lost if total.labelled else None,
        saved=Estimate.of_ratio(other.tokens - ours.tokens, ours.runs),
        output_tokens=total.tokens / total.runs,
        prompt_tokens=total.prompt_tokens / total.runs,
        abstained=int(total.abstained),
        coverage=Estimate.of_ratio(ours.answered, ours.runs),
        risk=Estimate.of_ratio(ours.wrong, scored) if total.right + total.wrong else None,
    )


def _cell(figure: Estimate | float | None, spec: str) -> str:
    return "-" if figure is None else format(figure, spec)


def plot_replay(rows: Sequence[Comparison], path: str | Path) -> None:
    """Save a point for each policy, with its intervals, as SVG, PNG or PDF by `path`'s suffix."""
    _plotting.save_figure(_draw(rows), path)


def _draw(rows: Sequence[Comparison]) -> "Figure":
    """Accuracy, if there are gold answers, and latency, each against tokens."""
    accuracies = [_paired_accuracy(r.accuracy, r.lost) for r in rows if r.accuracy and r.lost]
    figure = _plotting.new_figure(9.6 if accuracies else 6.4, 3.8 + 0.12 * len(rows))
    *left, timing = figure.subplots(1, 2 if accuracies else 1, squeeze=False)[0]
    if accuracies and rows[0].lost:
        _panel(left[0], rows, accuracies, "Accuracy, %")
        other = accuracies[0].value + rows[0].lost.value
        lost = left[0].secondary_yaxis("right", (lambda y: other - y, lambda y: other - y))
        lost.set_ylabel("Points lost")
    latencies = [row.latency for row in rows]
    _panel(timing, rows, latencies, "Latency, relative to the whole budget at once")
    timing.set_yscale("log", base=2)
    timing.yaxis.set_major_formatter("{x:g}")
    figure.suptitle(f"{rows[0].runs:,} replayed runs, with 95% intervals", x=0.01, ha="left")
    legend = timing.get_legend_handles_labels()
    figure.legend(*legend, loc="outside lower center", ncols=1 + len(left), frameon=False)
    return figure


def _paired_accuracy(accuracy: Estimate, lost: Estimate) -> Estimate:
    """The accuracy in percent, with the paired interval of the points lost."""
    other = 100 * accuracy.value + lost.value
    return Estimate(other - lost.value, other - lost.high, other - lost.low)


def _panel(axes: Any, rows: Sequence[Comparison], heights: Sequence[Estimate], title: str) -> None:
    """A marker with error bars for each policy. A grey line joins the fixed votes."""
    fixed: list[tuple[float, float]] = []
    for index, (row, y) in enumerate(zip(rows, heights, strict=True)):
        x, style = row.tokens, _plotting.point_style(index - len(fixed))
        if size := fixed_size(row.policy):
            style = {"marker": ".", "color": _GREY}
            fixed.append((x.value, y.value))
            axes.annotate(size, fixed[-1], (4, -10), textcoords="offset points", color=_GREY)
        else:
            differ = f" ({row.differ:,} answers differ)" if row.differ else ""
            style["label"] = _plotting.literal(in_full(row.policy)) + differ
        axes.plot(x.value, y.value, **style)
        for bar in (([x.low, x.high], [y.value] * 2), ([x.value] * 2, [y.low, y.high])):
            axes.plot(*bar, color=style["color"], linewidth=1, alpha=0.6)
    if fixed:
        axes.plot(*zip(*sorted(fixed), strict=True), color=_GREY, linewidth=1, label="fixed votes")
    _plotting.label_axes(axes, "Tokens, relative to the whole budget", title)
    axes.set_xlim(left=0)
    axes.xaxis.set_major_formatter("{x:.0%}")
