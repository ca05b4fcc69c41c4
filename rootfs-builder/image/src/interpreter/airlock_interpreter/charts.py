"""Reads the data back out of a matplotlib figure."""

# matplotlib's dates have no annotations.
# mypy: allow-untyped-calls

import re
from typing import Any

import numpy
from matplotlib import dates
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.category import StrCategoryLocator
from matplotlib.collections import PathCollection
from matplotlib.container import BarContainer
from matplotlib.figure import Figure
from matplotlib.patches import Wedge
from matplotlib.ticker import FixedLocator
from pandas import Period  # type: ignore[import-untyped]

Chart = dict[str, Any]

MOST_POINTS = 250_000


def of(figure: Figure) -> Chart | None:
    charts = [_chart(axes) for axes in figure.axes if axes.get_label() != "<colorbar>"]
    title = figure.get_suptitle() or None
    if len(charts) > 1:
        return {"type": "superchart", "title": title, "elements": charts}
    return {**charts[0], "title": charts[0]["title"] or title} if charts else None


def _chart(axes: Axes) -> Chart:
    chart = _pie(axes) or _bars(axes) or _points(axes) or {"type": "unknown", "elements": []}
    return {"title": axes.get_title() or None, **chart}


def _name(label: object, fallback: str) -> str:
    """matplotlib starts the labels that it makes up with an underscore."""
    return str(label) if label and not str(label).startswith("_") else fallback


def _labels(x: Axis, y: Axis) -> Chart:
    chart: Chart = {}
    for name, axis in [("x", x), ("y", y)]:
        label = axis.label.get_text()
        unit = re.search(r"[(\[]([^()\[\]]+)[)\]]\s*$", label)
        chart |= {f"{name}_label": label or None, f"{name}_unit": unit and unit[1]}
    return chart


def _pie(axes: Axes) -> Chart | None:
    wedges = [patch for patch in axes.patches if isinstance(patch, Wedge)]
    elements = [{"label": w.get_label(), "angle": abs(w.theta2 - w.theta1), "radius": w.r} for w in wedges]
    return {"type": "pie", "elements": elements} if elements else None


def _bars(axes: Axes) -> Chart | None:
    groups = [group for group in axes.containers if isinstance(group, BarContainer)]
    if not groups:
        return None
    # The SDKs take x for the categories and y for the values, however the bars lie.
    lying = groups[0].orientation == "horizontal"
    across, along = (axes.yaxis, axes.xaxis) if lying else (axes.xaxis, axes.yaxis)
    ticks = [
        (at, label.get_text())
        for at, label in zip(across.get_ticklocs(), across.get_ticklabels(), strict=False)
    ]
    are_named = isinstance(across.get_major_locator(), (FixedLocator, StrCategoryLocator))

    def label(middle: float) -> str:
        if are_named and ticks:
            return min(ticks, key=lambda tick: abs(tick[0] - middle))[1]
        return _values(across, [middle])[0] if _scale(across) == "datetime" else f"{middle:g}"

    elements = [
        {
            "label": label(bar.get_center()[int(lying)]),
            "group": _name(group.get_label(), f"Group {number}"),
            "value": bar.get_width() if lying else bar.get_height(),
        }
        for number, group in enumerate(groups)
        for bar in group
    ]
    return {"type": "bar", **_labels(across, along), "elements": elements}


def _points(axes: Axes) -> Chart | None:
    # Others, such as axhline's, are not in the data's coordinates.
    lines = [line for line in axes.lines if line.get_transform() == axes.transData]
    clouds = [cloud for cloud in axes.collections if isinstance(cloud, PathCollection)]
    series = [(line.get_label(), numpy.asarray(line.get_xydata())) for line in lines]
    series += [(cloud.get_label(), numpy.asarray(cloud.get_offsets())) for cloud in clouds]
    if not 0 < sum(len(points) for _, points in series) <= MOST_POINTS:
        return None
    is_line = not clouds and any(line.get_linestyle() != "None" for line in lines)
    chart = {"type": "line" if is_line else "scatter", **_labels(axes.xaxis, axes.yaxis)}
    for name, axis in [("x", axes.xaxis), ("y", axes.yaxis)]:
        chart[f"{name}_scale"] = _scale(axis)
        chart[f"{name}_ticks"] = _values(axis, axis.get_ticklocs())
        chart[f"{name}_tick_labels"] = [label.get_text() for label in axis.get_ticklabels()]
    chart["elements"] = [
        {
            "label": _name(label, f"{'Line' if is_line else 'Group'} {number}"),
            "points": list(
                zip(_values(axes.xaxis, points[:, 0]), _values(axes.yaxis, points[:, 1]), strict=True)
            ),
        }
        for number, (label, points) in enumerate(series)
    ]
    return chart


def _frequency(axis: Axis) -> object:
    """pandas plots evenly spaced dates as counts of this."""
    return getattr(axis.get_major_locator(), "freq", None)


def _scale(axis: Axis) -> str:
    locator = axis.get_major_locator()
    if isinstance(locator, dates.DateLocator) or _frequency(axis):
        return "datetime"
    return "categorical" if isinstance(locator, StrCategoryLocator) else axis.get_scale()


def _values(axis: Axis, numbers: Any) -> list[Any]:
    """What the user plotted: matplotlib keeps dates and categories as numbers."""
    match _scale(axis):
        case "datetime" if frequency := _frequency(axis):
            return [Period(ordinal=int(n), freq=frequency).start_time.isoformat() for n in numbers]
        case "datetime":
            return [dates.num2date(n).isoformat() if numpy.isfinite(n) else None for n in numbers]
        case "categorical":
            return axis.get_major_formatter().format_ticks(list(numbers))
        case _:
            return [float(number) for number in numbers]
