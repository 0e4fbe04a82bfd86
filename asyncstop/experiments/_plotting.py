"""What figures share: their style, and matplotlib without pyplot's global state."""

import io
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from asyncstop import _checks

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# Okabe and Ito's palette, which colour-blind readers can tell apart.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_MARKERS = "osD^v*"

# No dates, so that the same data gives the same file.
_METADATA: dict[str, dict[str, None]] = {
    "svg": {"Date": None, "Creator": None, "Type": None, "Format": None},
    "pdf": {"CreationDate": None},
    "png": {},
}


def new_figure(width: float, height: float) -> "Figure":
    """An empty figure of this size in inches.

    Raises:
        SetupError: matplotlib is not installed.
    """
    library = _checks.installed("matplotlib.figure", extra="plot")
    figure: Figure = library.Figure(figsize=(width, height), layout="constrained")
    return figure


def label_axes(axes: "Axes", x: str, y: str, grid: Any = "both") -> None:
    """Name the axes, and draw a light grid along ``"x"``, ``"y"`` or both."""
    axes.set(xlabel=x, ylabel=y, axisbelow=True)
    axes.tick_params(labelsize=8.5)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis=grid, color="#E6E6E6")


def point_style(index: int) -> dict[str, Any]:
    """The arguments of `Axes.plot` for a hollow marker. The first 42 all differ."""
    own = {"color": _COLOURS[index % len(_COLOURS)], "marker": _MARKERS[index % len(_MARKERS)]}
    return own | {"ms": 7, "mfc": "none", "mew": 1.5, "ls": "", "zorder": 3}


def literal(text: object, limit: int = 60) -> str:
    """A name or a model's answer as one line of a label, never read as mathtext."""
    line = "".join(char if char.isprintable() else " " for char in str(text))
    line = line if len(line) <= limit else f"{line[: limit - 1]}…"
    return line.replace("$", r"\$")


def save_figure(figure: "Figure", path: str | Path) -> None:
    """Write `figure` as SVG, PDF or PNG, whichever the suffix of `path` names.

    Raises:
        ValueError: The suffix is none of those.
    """
    _write(figure, Path(path), Path(path).suffix.lower().removeprefix("."))


def figure_svg(figure: "Figure") -> str:
    """`figure` as an SVG document."""
    _write(figure, buffer := io.BytesIO(), "svg")
    return buffer.getvalue().decode()


def _write(figure: "Figure", target: Path | BinaryIO, kind: str) -> None:
    """Write `figure` to a file or a buffer as `kind`: ``svg``, ``pdf`` or ``png``."""
    from matplotlib import rc_context

    _checks.one_of("a figure's suffix", kind, _METADATA)
    # Journals refuse the default Type 3 fonts; SVG text stays selectable in any script.
    style = rc_context({"pdf.fonttype": 42, "svg.fonttype": "none", "svg.hashsalt": "asyncstop"})
    with style, warnings.catch_warnings():
        # Models answer in any script. An SVG's viewer has the glyphs; other formats show a box.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(target, format=kind, metadata=_METADATA[kind], dpi=200)
