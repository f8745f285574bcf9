"""Grids of pictures."""

import textwrap
from collections.abc import Mapping, Sequence

from PIL import Image, ImageDraw, ImageFont, ImageOps

_CELL, _GAP, _CAPTION_WIDTH, _HEADER = 112, 6, 210, 26


def picture_grid(captions: Sequence[str], columns: Mapping[str, Sequence[Image.Image]], label: str) -> Image.Image:
    """One row for each caption, and one column for each source of pictures."""
    pitch = _CELL + _GAP
    grid = Image.new("RGB", (_CAPTION_WIDTH + pitch * len(columns), _HEADER + pitch * len(captions)), "#eeeeee")
    pen, font = ImageDraw.Draw(grid), ImageFont.load_default(13)
    pen.text((_GAP, _HEADER / 2), label, "#555555", font, anchor="lm")
    for row, caption in enumerate(captions):
        lines = textwrap.fill(caption, 28, max_lines=6)
        pen.multiline_text((_GAP, _HEADER + pitch * row + _CELL / 2), lines, "black", font, anchor="lm")
    for column, (title, pictures) in enumerate(columns.items()):
        left = _CAPTION_WIDTH + pitch * column
        pen.text((left + _CELL / 2, _HEADER / 2), title, "black", font, anchor="mm")
        for row, picture in enumerate(pictures):
            grid.paste(ImageOps.pad(picture, (_CELL, _CELL), color="white"), (left, _HEADER + pitch * row))
    return grid
