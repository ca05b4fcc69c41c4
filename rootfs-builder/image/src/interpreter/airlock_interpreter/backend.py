"""A matplotlib back end, in which a figure that is shown becomes a result."""

# IPython has next to no annotations.
# mypy: allow-untyped-calls

from IPython.display import display
from matplotlib import get_backend, pyplot
from matplotlib.backend_bases import FigureManagerBase
from matplotlib.backends.backend_agg import FigureCanvasAgg

NAME = f"module://{__name__}"


class FigureManager(FigureManagerBase):
    def show(self) -> None:
        try:
            display(self.canvas.figure)
        finally:
            pyplot.close(self.canvas.figure)


class FigureCanvas(FigureCanvasAgg):
    manager_class = FigureManager


def show_open_figures() -> None:
    if get_backend() == NAME:
        pyplot.show()
