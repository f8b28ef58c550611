"""Draws each comparison as a panel of bars."""

import statistics
from pathlib import Path
from typing import Any

from machinery.figures import Panel

OURS, PEER, LIMIT, INK = "#2563eb", "#8b95a5", "#d5d9e0", "#1f2937"


def _colour(name: str) -> str:
    return OURS if name.startswith("ReplayHub") else LIMIT if "TCP" in name else PEER


def _panel(axes: Any, panel: Panel) -> None:
    medians = {name: statistics.median(values) for name, values in panel.rounds.items()}
    # Bare TCP can be so far ahead that the others would be slivers, so its bar may be cut short.
    others = max(max(values) for name, values in panel.rounds.items() if "TCP" not in name)
    edge = min(max(map(max, panel.rounds.values())), 2 * others)
    for row, (name, values) in enumerate(panel.rounds.items()):
        median, end = medians[name], min(max(values), edge)
        axes.barh(row, min(median, edge), height=0.7, color=_colour(name))
        if median <= edge:
            axes.plot([min(values), end], [row, row], color=INK, linewidth=0.8)
        label = f"{median:,.0f}" + (" (bar cut short)" if median > edge else "")
        axes.text(end + edge * 0.015, row, label, va="center_baseline")
    axes.set_yticks(range(len(medians)), list(medians))
    axes.set(xlim=(0, edge * 1.33), ylim=(len(medians) - 0.5, -0.5), xticks=[])
    corner = {"xy": (0.01, 1), "xycoords": ("figure fraction", "axes fraction")}
    axes.annotate(panel.title, **corner, xytext=(0, 5), textcoords="offset points", weight="bold")
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def draw(panels: list[Panel], *paths: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    # Text stays text, which keeps the file small.
    with matplotlib.rc_context({"svg.fonttype": "none", "font.size": 9, "text.color": INK}):
        heights = [len(panel.rounds) for panel in panels]
        figure = Figure((8, 0.21 * sum(heights) + 0.4 * len(panels) + 0.3), layout="constrained")
        grid = figure.subplots(len(panels), squeeze=False, height_ratios=heights)
        for axes, panel in zip(grid[:, 0], panels, strict=True):
            _panel(axes, panel)
        figure.supxlabel("Bars are medians. Lines span the rounds.", fontsize=8)
        for path in paths:
            figure.savefig(path, dpi=110, facecolor="white", metadata={"Date": None})
