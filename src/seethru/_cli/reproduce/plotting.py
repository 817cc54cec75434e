"""Figures and their data tables, drawn without pyplot and its global state."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure

from seethru._core.arrays import Array
from seethru._io.writing import write_csv

TableRow = Mapping[str, float | str]
_PANEL_INCHES = 2.3
_DOTS_PER_INCH = 110
_EMBEDDED_DOTS_PER_INCH = 200  # of the images inside a vector figure
_TRUETYPE_FONTS = 42  # many publishers reject the default, Type 3

MAX_PSNR_DB = 70.0
"""The cap on a plane image's PSNR. An exact result has infinite PSNR, which can be neither averaged nor plotted."""

CIIR_LABEL = "Plain CIIR"
DEFAULT_METHOD_LABEL = "seethru's default, no gallery"
ALL_COMPONENTS_LABEL = "Recursive PCA, all components"
UNOCCLUDED_LABEL = "No tree"
METHOD_COLORS = {
    UNOCCLUDED_LABEL: "#000000",
    CIIR_LABEL: "#D55E00",
    DEFAULT_METHOD_LABEL: "#009E73",
    ALL_COMPONENTS_LABEL: "#0072B2",
    "250 components": "#56B4E9",
    "144 components": "#CC79A7",
}
"""Each method's color in every figure, from the palette of Okabe and Ito, which suits color-blind readers."""


@dataclass(frozen=True)
class MeanPsnr:
    """The mean of several PSNRs, each limited to `MAX_PSNR_DB`. It is a lower bound unless `capped_count` is zero."""

    value_db: float
    capped_count: int

    def format_value(self, decimal_count: int) -> str:
        """Return the value with its unit, marked if it is a lower bound."""
        return f"{'at least ' if self.capped_count else ''}{self.value_db:.{decimal_count}f} dB"


def average_psnrs(psnrs_db: Sequence[float]) -> MeanPsnr:
    """Cap and average `psnrs_db`, which may be infinite."""
    return MeanPsnr(float(np.minimum(psnrs_db, MAX_PSNR_DB).mean()), sum(psnr > MAX_PSNR_DB for psnr in psnrs_db))


@dataclass(frozen=True)
class FigureWriter:
    """Writes `<paper>-<name>` as PNG, SVG and PDF, and its data as CSV.

    Attributes:
        output_directory: Where the files are written.
        paper: The prefix of their names.
        note: The footer of every figure, which names its source images.
    """

    output_directory: Path
    paper: str
    note: str

    @contextmanager
    def open_figure(self, name: str, title: str, size: tuple[float, float]) -> Iterator[Figure]:
        """Yield an empty figure of `size` (width, height) inches, and save it when the block ends."""
        figure = Figure(figsize=size, layout="constrained")
        figure.suptitle(title, fontweight="bold")
        figure.supxlabel(self.note, fontsize="small", color="0.35")
        yield figure
        figure.savefig(self.output_directory / f"{self.paper}-{name}.png", dpi=_DOTS_PER_INCH)
        figure.set_layout_engine("none")  # the other formats reuse the layout
        with rc_context({"pdf.fonttype": _TRUETYPE_FONTS}):
            for suffix in ("svg", "pdf"):
                figure.savefig(self.output_directory / f"{self.paper}-{name}.{suffix}", dpi=_EMBEDDED_DOTS_PER_INCH)

    def write_table(self, name: str, rows: Sequence[TableRow]) -> None:
        """Write the data of the figure `name` as CSV."""
        write_csv(self.output_directory / f"{self.paper}-{name}.csv", rows)

    def plot_image_grid(
        self, name: str, title: str, rows: Mapping[str, Sequence[tuple[str, Array]]], inches: float = _PANEL_INCHES
    ) -> None:
        """Plot a grid of images.

        Args:
            name: The figure's file name, without prefix or suffix.
            title: Its heading.
            rows: For each row label, its captions and (H, W[, 3]) images in [0, 1].
            inches: The side of one panel.
        """
        column_count = max(map(len, rows.values()))
        with self.open_figure(name, title, (column_count * inches + 0.4, len(rows) * (inches + 0.2) + 0.7)) as figure:
            grid = figure.add_gridspec(len(rows), column_count)
            for row, (label, panels) in enumerate(rows.items()):
                for column, (caption, image) in enumerate(panels):
                    axes = figure.add_subplot(grid[row, column], xticks=[], yticks=[], ylabel="" if column else label)
                    axes.imshow(image.clip(0, 1), cmap="gray", vmin=0, vmax=1)
                    axes.set_title(caption, fontsize="medium")

    def plot_psnr_curves(
        self,
        name: str,
        title: str,
        x_label: str,
        rows: Mapping[float, Mapping[str, MeanPsnr]],
        reference_points: Mapping[str, tuple[float, float]],
    ) -> None:
        """Plot PSNR curves with their capped points marked, and write their table.

        Args:
            name: The figure's file name, without prefix or suffix.
            title: Its heading.
            x_label: The label of the x axis.
            rows: For each x, the result of each method, by its key in `METHOD_COLORS`.
            reference_points: At most two (x, y) points to mark, by label.
        """
        table: list[TableRow] = [
            {x_label: x}
            | {method: mean.value_db for method, mean in row.items()}
            | {f"{method}: trials capped at {MAX_PSNR_DB:g} dB": mean.capped_count for method, mean in row.items()}
            for x, row in rows.items()
        ]
        self.write_table(name, table)
        with self.open_figure(name, title, (8.5, 4.8)) as figure:
            axes = figure.add_subplot(xlabel=x_label, ylabel="PSNR (dB)")
            for method in next(iter(rows.values())):
                values_db = [row[method].value_db for row in rows.values()]
                axes.plot(list(rows), values_db, ".-", color=METHOD_COLORS[method], label=method)
            capped = [(x, mean.value_db) for x, row in rows.items() for mean in row.values() if mean.capped_count]
            if capped:
                axes.axhline(MAX_PSNR_DB, color="0.4", linestyle=":", label=f"Cap on each trial, {MAX_PSNR_DB:g} dB")
                label = "Lower bound: a trial was capped"
                axes.plot(*np.transpose(capped), "^", color="0.2", fillstyle="none", markersize=10, label=label)
            for (label, point), marker in zip(reference_points.items(), "s*", strict=False):
                axes.plot(*point, marker, color="black", markersize=9, label=label)
            axes.grid(alpha=0.3)
            axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
