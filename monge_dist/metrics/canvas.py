"""Matplotlib without its global state."""

import io

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image


class _Shown(Figure):
    """A notebook shows a bare figure only once pyplot has been used."""

    def _repr_png_(self) -> bytes:
        self.savefig(buffer := io.BytesIO(), format="png")
        return buffer.getvalue()


def new_figure(width: float, height: float) -> Figure:
    return _Shown((width, height), dpi=90, layout="constrained")


def picture_figure(file: io.BytesIO) -> Figure:
    picture = Image.open(file)
    figure = new_figure(picture.width / 90, picture.height / 90)
    figure.figimage(np.asarray(picture))
    return figure


def rendered(figure: Figure) -> Image.Image:
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")
