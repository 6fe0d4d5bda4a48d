"""Draws the speed table as a chart, with a panel for TCP and one for one host."""

from pathlib import Path
from typing import Any

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from benchmarks.cases.comparison import figure
from benchmarks.engines import limits
from benchmarks.harness.case import Record
from benchmarks.harness.errors import BenchmarkError
from benchmarks.harness.workloads import BACK_TO_BACK, Workload

_COLORS = {"Towline": "#0b62c4", "Towline with TLS": "#6fb3f2", "NIXL": "#e08a1e", "Mooncake": "#8c8c8c"}
# Each panel's title, and the engines whose best is each bar.
_PANELS = {
    limits.TCP: (
        "Over TCP",
        {
            "Towline": ["towline-tcp"],
            "Towline with TLS": ["towline-tls"],
            "NIXL": ["nixl-tcp"],
            "Mooncake": ["mooncake"],
        },
    ),
    limits.HOST: ("On one host", {"Towline": ["towline-host"], "NIXL": ["nixl-host", "nixl-tuned"]}),
}
_INK = "#1f2328"
_BAR = 0.2
# Text stays text, and ids are stable, so the file is small and changes only with its figures.
_STYLE: Any = {"svg.fonttype": "none", "svg.hashsalt": "towline", "font.size": 9, "text.color": _INK}


def draw(results: Record, path: Path) -> None:
    """In the format that the suffix names. The chart has its own background, so it reads on any page."""
    speed = results.get("speed", {})
    if not speed.get("engines"):
        raise BenchmarkError("a chart takes the part `speed`")
    workloads = [each for each in BACK_TO_BACK if each.key in speed["workloads"]]
    with mpl.rc_context(_STYLE):
        chart = Figure(figsize=(9, 1.1 + 0.8 * len(workloads)), layout="constrained", facecolor="white")
        panels = chart.subplots(1, len(_PANELS), sharey=True, gridspec_kw={"wspace": 0.12})
        for axes, panel in zip(panels, _PANELS, strict=True):
            _draw_panel(axes, panel, speed, workloads)
        marks = [
            *(Patch(color=color, label=name) for name, color in _COLORS.items()),
            Line2D([], [], color=_INK, marker="|", markersize=10, linestyle="", label="The machine's limit"),
        ]
        chart.legend(handles=marks, loc="outside upper center", ncols=len(marks), frameon=False)
        chart.supxlabel("Longer is faster. Each group has its own scale.", fontsize=9)
        chart.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def _draw_panel(axes: Axes, panel: str, speed: Record, workloads: list[Workload]) -> None:
    title, bars = _PANELS[panel]
    for row, workload in enumerate(workloads):
        found = [
            max((figure(speed["engines"], key, workload.key) for key in keys), key=_rate)
            for keys in bars.values()
        ]
        limit = figure(speed["limits"], panel, workload.key)
        scale = max(map(_rate, [*found, limit])) or 1
        top = row - _BAR * len(bars) / 2
        for index, (each, name) in enumerate(zip(found, bars, strict=True)):
            bar = axes.barh(top + (index + 0.5) * _BAR, _rate(each) / scale, _BAR * 0.9, color=_COLORS[name])
            box = {"facecolor": "white", "edgecolor": "none", "pad": 0}
            axes.bar_label(bar, [_label(each, workload)], padding=3, fontsize=8, bbox=box)
        if limit:
            at = _rate(limit) / scale
            axes.vlines(at, top, top + _BAR * len(bars), color=_INK, linewidth=1.2)
            axes.text(1.3, row, f"limit\n{_label(limit, workload)}", fontsize=8, va="center")
    axes.set_title(title, loc="left", fontweight="bold")
    axes.set(xlim=(0, 1.56), ylim=(len(workloads) - 0.5, -0.5), xticks=[])
    axes.set_yticks(range(len(workloads)), [each.label for each in workloads])
    axes.tick_params(length=0)
    axes.set_frame_on(False)


def _rate(found: Record) -> float:
    return float(found.get("gb_per_second", 0))


def _label(found: Record, workload: Workload) -> str:
    return workload.format(_rate(found)) if found else "no figure"
