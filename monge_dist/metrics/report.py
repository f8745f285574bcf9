"""A run's report, as JSON and as one self-contained page."""

import base64
import io
import json
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any

from jinja2 import Environment, PackageLoader
from PIL import Image

from monge_dist.metrics.attempts import attempt
from monge_dist.metrics.diagnosis import Diagnosis
from monge_dist.metrics.estimates import Estimate, Scores, values_of

_OF_A_CONDITION = (
    "target_rows",
    "transport_cost",
    "mismatch",
    "two_sample_p",
    "estimated_error_percent",
    "mismatch_of_nearest",
)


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


@dataclass
class Report:
    title: str
    scores: dict[str, Scores] = field(default_factory=dict)  # by map
    figures: list[Figure] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    facts: dict[str, Any] = field(default_factory=dict)
    not_computed: dict[str, str] = field(default_factory=dict)  # and why
    details: dict[str, Any] = field(default_factory=dict)  # for the JSON alone
    diagnosis: Mapping[str, float] = field(default_factory=dict)  # of our map, without pairs
    tables: dict[str, list[list[str]]] = field(default_factory=dict)  # by title, for the page alone
    contest: Diagnosis | None = None
    conditions: Mapping[str, Mapping[str, float]] = field(default_factory=dict)  # the values at each

    def attempt(self, what: str) -> AbstractContextManager[None]:
        """For a baseline, a metric or a figure. If it fails, the report says so and goes on without it."""
        return attempt(what, self.not_computed)

    def draw(self, name: str, caption: str, image: Callable[[], Image.Image]) -> None:
        with self.attempt(f"the figure {name}"):
            self.figures.append(Figure(name, caption, image()))

    def of_run(self, name: str, step: int, diagnosis: Diagnosis | None) -> "Report":
        named = replace(self, title=f"{self.title}: {name}", facts={"step": step} | self.facts)
        if not diagnosis:
            return named
        contest = diagnosis if diagnosis.winner else None
        return replace(
            named,
            notes=self.notes + diagnosis.notes,
            diagnosis=diagnosis.values,
            contest=contest,
            conditions=diagnosis.conditions,
        )

    @property
    def shown_diagnosis(self) -> dict[str, float]:
        """`error_bound` is a bound only with exact gaps, so it stays in the JSON alone."""
        return {name: value for name, value in self.diagnosis.items() if name != "error_bound"}

    @property
    def candidates(self) -> list[list[str]]:
        """Their scores on held-out rows, less the winner's."""
        if not (contest := self.contest):
            return []
        keys = ("excess_error_percent", "excess_mismatch")
        rows = [
            [
                f"{name} (winner)" if name == contest.winner else name,
                *(f"{own[k]:+.2g}" if k in own else "" for k in keys),
            ]
            for name, own in contest.candidates.items()
        ]
        return [["candidate", *keys], *rows]

    @property
    def condition_table(self) -> list[list[str]]:
        keys = [key for key in _OF_A_CONDITION if any(key in own for own in self.conditions.values())]
        rows = [
            [name, *(f"{own[key]:.{6 if key == keys[0] else 3}g}" if key in own else "" for key in keys)]
            for name, own in self.conditions.items()
        ]
        return [["condition", *keys], *rows] if rows else []

    @property
    def table(self) -> list[list[str]]:
        """A row for each metric, and a column for each map."""
        metrics = dict.fromkeys(metric for scores in self.scores.values() for metric in scores)
        rows = [[metric, *(str(scores.get(metric, "")) for scores in self.scores.values())] for metric in metrics]
        return [["", *self.scores], *rows] if rows else []

    @property
    def remarks(self) -> list[str]:
        return [*(f"Not computed: {what}, since {why}." for what, why in self.not_computed.items()), *self.notes]

    def files(self) -> dict[str, bytes]:
        content = self.facts | {
            "scores": {name: values_of(scores) for name, scores in self.scores.items()},
            "intervals": {
                name: {
                    metric: [value - margin, value + margin]
                    for metric, (value, margin) in scores.items()
                    if margin is not None
                }
                for name, scores in self.scores.items()
            },
            "not_computed": self.not_computed,
            "diagnosis": self.diagnosis,
            "notes": self.notes,
        }
        content |= {"winner": self.contest.winner, "candidates": self.contest.candidates} if self.contest else {}
        content |= {"conditions": self.conditions} if self.conditions else {}
        pages = Environment(loader=PackageLoader("monge_dist.metrics", "."), autoescape=True)
        pages.filters["base64"] = lambda content: base64.b64encode(content).decode()
        return {
            "report.json": json.dumps(content | self.details, indent=1).encode(),
            **{f"{figure.name}.png": figure.png for figure in self.figures},
            "report.html": pages.get_template("report.html.jinja").render(report=self).encode(),
        }

    def __str__(self) -> str:
        lines = [f"{name:<24} {value:.4g}" for name, value in self.shown_diagnosis.items()]
        return "\n".join(
            [*_aligned(self.table), *_aligned(self.candidates), *_aligned(self.condition_table), *lines, *self.remarks]
        )


def _aligned(table: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]


def side_by_side(reports: list[Report]) -> Report:
    """A column for each run's map, then the first run's baselines."""
    title, names = reports[0].title.partition(": ")[0], [report.title.partition(": ")[2] for report in reports]
    joint = Report(f"{title}: {len(reports)} runs")
    for number, (name, report) in enumerate(zip(names, reports, strict=True), 1):
        name = f"{name} ({number})" if names.count(name) > 1 or name in report.scores else name
        joint.scores[name] = report.scores.get("ours", {}) | {k: Estimate(v) for k, v in report.shown_diagnosis.items()}
        joint.figures += [Figure(f"{f.name}-{number}", f"{name}. {f.caption}", f.image) for f in report.figures]
        joint.notes += [n if all(n in other.remarks for other in reports) else f"{name}: {n}" for n in report.remarks]
        joint.facts |= {f"{name}: {fact}": value for fact, value in report.facts.items()}
    joint.scores |= {name: scores for name, scores in reports[0].scores.items() if name != "ours"}
    joint.notes = list(dict.fromkeys(joint.notes))
    return joint
