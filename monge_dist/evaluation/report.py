"""A run's report, as JSON and as one self-contained page."""

import base64
import io
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader
from PIL import Image

from monge_dist.data.storage import Location
from monge_dist.evaluation.diagnosis import Diagnosis


@dataclass(frozen=True)
class Figure:
    name: str  # of its PNG file
    caption: str
    image: Image.Image

    @property
    def png(self) -> bytes:
        buffer = io.BytesIO()
        self.image.save(buffer, "PNG")
        return buffer.getvalue()


@dataclass(frozen=True)
class Report:
    title: str
    facts: dict[str, Any]
    scores: Mapping[str, Mapping[str, float]]  # by map, then by metric
    diagnosis: Mapping[str, float] = field(default_factory=dict)  # of our map, without pairs
    notes: list[str] = field(default_factory=list)
    figures: list[Figure] = field(default_factory=list)

    @staticmethod
    def of_diagnosis(run_name: str, step: int, diagnosis: Diagnosis, figures: list[Figure]) -> "Report":
        return Report(f"Monge map: {run_name}", {"step": step}, {}, diagnosis.values, diagnosis.notes, figures)

    @property
    def table(self) -> list[list[str]]:
        metrics = list(dict.fromkeys(metric for scores in self.scores.values() for metric in scores))
        rows = [
            [name, *(f"{scores[metric]:.4g}" if metric in scores else "" for metric in metrics)]
            for name, scores in self.scores.items()
        ]
        return [["map", *metrics], *rows] if rows else []

    def write(self, folder: Path) -> None:
        out = Location.of(folder)
        content = {**self.facts, "scores": self.scores, "diagnosis": self.diagnosis, "notes": self.notes}
        (out / "report.json").write(json.dumps(content, indent=1).encode())
        for figure in self.figures:
            (out / f"{figure.name}.png").write(figure.png)
        pages = Environment(loader=PackageLoader("monge_dist.evaluation", "."), autoescape=True)
        pages.filters["base64"] = lambda content: base64.b64encode(content).decode()
        (out / "report.html").write(pages.get_template("report.html.jinja").render(report=self).encode())

    def __str__(self) -> str:
        widths = [max(map(len, column)) for column in zip(*self.table, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in self.table]
        lines += [f"{name:<24} {value:.4g}" for name, value in self.diagnosis.items()]
        return "\n".join([*lines, *self.notes])
