"""Grids of pictures."""

import textwrap
from collections.abc import Mapping, Sequence

from PIL import Image, ImageDraw, ImageFont, ImageOps

_GAP, _CAPTION_WIDTH, _HEADER = 6, 210, 26


def picture_grid(
    captions: Sequence[str],
    columns: Mapping[str, Sequence[Image.Image]],
    label: str,
    cell: tuple[int, int] = (112, 112),
) -> Image.Image:
    """One row for each caption, and one column for each source of pictures."""
    (width, height), margin = cell, _CAPTION_WIDTH if label or any(captions) else _GAP
    size = margin + (width + _GAP) * len(columns), _HEADER + (height + _GAP) * len(captions)
    grid = Image.new("RGB", size, "#eeeeee")
    pen, font = ImageDraw.Draw(grid), ImageFont.load_default(13)
    pen.text((_GAP, _HEADER / 2), label, "#555555", font, anchor="lm")
    for row, caption in enumerate(captions):
        lines = textwrap.fill(caption, 28, max_lines=6)
        pen.multiline_text((_GAP, _HEADER + (height + _GAP) * row + height / 2), lines, "black", font, anchor="lm")
    for column, (title, pictures) in enumerate(columns.items()):
        left = margin + (width + _GAP) * column
        pen.text((left + width / 2, _HEADER / 2), title.replace("_", " "), "black", font, anchor="mm")
        for row, picture in enumerate(pictures):
            grid.paste(
                ImageOps.pad(picture.convert("RGB"), cell, color="white"), (left, _HEADER + (height + _GAP) * row)
            )
    return grid
