"""Turns IPython's MIME bundles into the fields of a result."""

# IPython has next to no annotations.
# mypy: allow-untyped-calls

import base64
import contextlib
import datetime
import math
from collections.abc import Callable
from typing import Any

import numpy
from IPython.core.formatters import BaseFormatter
from matplotlib.figure import Figure
from pandas import NA, DataFrame, NaT  # type: ignore[import-untyped]

from . import charts

CHART = "application/vnd.airlock.chart+json"
DATA = "application/vnd.airlock.data+json"
FIELDS = {
    "text/plain": "text",
    "text/html": "html",
    "text/markdown": "markdown",
    "text/latex": "latex",
    "image/svg+xml": "svg",
    "image/png": "png",
    "image/jpeg": "jpeg",
    "application/pdf": "pdf",
    "application/json": "json",
    "application/javascript": "javascript",
    CHART: "chart",
    DATA: "data",
}
MOST_CELLS = 250_000


class Structured(BaseFormatter):
    """Not by IPython's table of types, which a change of figure formats empties."""

    def __init__(self, kind: type, extract: Callable[[Any], object]) -> None:
        super().__init__()
        self._kind, self._extract = kind, extract

    def __call__(self, obj: object) -> object:
        # An odd figure or frame still has its other forms.
        with contextlib.suppress(Exception):
            return self._extract(obj) if isinstance(obj, self._kind) else None
        return None


def register(display: Any) -> None:
    display.formatters[CHART] = Structured(Figure, charts.of)
    display.formatters[DATA] = Structured(DataFrame, _columns)


def _columns(frame: Any) -> dict[str, Any] | None:
    return (
        {str(name): column.tolist() for name, column in frame.items()} if frame.size <= MOST_CELLS else None
    )


def of(bundle: dict[str, Any]) -> dict[str, Any]:
    fields = {FIELDS[mime]: _plain(value) for mime, value in bundle.items() if mime in FIELDS}
    extra = {mime: _plain(value) for mime, value in bundle.items() if mime not in FIELDS}
    return {**fields, "extra": extra} if extra else fields


def _plain(value: object) -> object:
    """What strict JSON can hold."""
    match value:
        case None | bool() | int() | str():
            return value
        case float():
            return value if math.isfinite(value) else None
        case bytes():
            return base64.b64encode(value).decode()
        case dict():
            return {str(key): _plain(item) for key, item in value.items()}
        case list() | tuple():
            return [_plain(item) for item in value]
        case numpy.floating():
            return _plain(float(value))
        case numpy.ndarray() | numpy.integer() | numpy.bool_():
            return _plain(value.tolist())
        case _ if value is NA or value is NaT:
            return None
        case datetime.date() | datetime.time():
            return value.isoformat()
        case _:
            return str(value)
