"""The demo's coloured shapes: how they are drawn, and a pixel rule that reads them back."""

from functools import cache

import numpy as np
from PIL import Image, ImageDraw

COLOURS = {
    "red": (220, 30, 30),
    "green": (30, 160, 50),
    "blue": (30, 70, 220),
    "yellow": (245, 215, 20),
    "purple": (140, 40, 170),
    "black": (20, 20, 20),
}
SHAPES = ("circle", "square", "triangle", "star", "cross")

_LEAST_OVERLAP = 0.75
_TEMPLATE_SIDE = 32


def outline(shape: str) -> np.ndarray:
    """The corners [count, 2] of a shape that is centred on 0 and about 2 across."""
    if shape == "square":
        return 0.85 * np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)])
    if shape == "triangle":
        return np.array([(0, -0.95), (1, 0.85), (-1, 0.85)])
    if shape == "cross":
        arm = np.array([(-0.3, -0.3), (-0.3, -1), (0.3, -1)])
        return np.concatenate([arm @ np.linalg.matrix_power([[0, 1], [-1, 0]], turn) for turn in range(4)])
    radii = np.ones(96) if shape == "circle" else np.tile([1.1, 0.45], 5)
    angles = np.linspace(0, 2 * np.pi, len(radii), endpoint=False)
    return radii[:, None] * np.stack([np.sin(angles), -np.cos(angles)], axis=1)


def draw(
    shape: str, rgb: tuple[int, ...], side: int, radius: float = 0.35, centre: tuple[float, float] = (0.5, 0.5)
) -> Image.Image:
    """`radius` and `centre` are shares of the side."""
    canvas = Image.new("RGB", (2 * side, 2 * side), "white")
    ImageDraw.Draw(canvas).polygon(((outline(shape) * radius + centre) * 2 * side).ravel().tolist(), fill=rgb)
    return canvas.reduce(2)


def read_picture(picture: Image.Image) -> tuple[str, str] | None:
    """The colour nearest to that of the non-white pixels, and the shape that overlaps them best, if any does well."""
    pixels = np.asarray(picture.convert("RGB"), dtype=float)
    mask = _ink(pixels)
    if mask.mean() < 0.03:
        return None
    colour = np.median(pixels[mask], axis=0)
    fitted = _fill_frame(mask)
    overlaps = {shape: (fitted & _template(shape)).sum() / (fitted | _template(shape)).sum() for shape in SHAPES}
    shape = max(overlaps, key=overlaps.__getitem__)
    if overlaps[shape] < _LEAST_OVERLAP:
        return None
    return min(COLOURS, key=lambda name: float(np.linalg.norm(colour - COLOURS[name]))), shape


def shows(picture: Image.Image, caption: str) -> bool:
    reading = read_picture(picture)
    return reading is not None and set(reading) <= set(caption.replace(",", " ").split())


def _ink(pixels: np.ndarray) -> np.ndarray:
    return pixels.min(axis=2) < 150


def _fill_frame(mask: np.ndarray) -> np.ndarray:
    image = Image.fromarray(mask.astype(np.uint8) * 255)
    return np.asarray(image.crop(image.getbbox()).resize((_TEMPLATE_SIDE,) * 2, Image.Resampling.BILINEAR)) > 127


@cache
def _template(shape: str) -> np.ndarray:
    return _fill_frame(_ink(np.asarray(draw(shape, (0, 0, 0), 128))))
