"""What each task brings. Its code is imported when it is first called."""

from collections.abc import Callable
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any


@dataclass(frozen=True)
class TaskKind:
    open_inputs: Callable  # (recipe, run folder): its data, checked, with a `fingerprint`
    build_job: Callable  # (recipe, inputs, batch share, device): a `Job`
    apply: Callable  # (map, description, input, out, masks, a check of the files in `out`): what it wrote, in words
    report: Callable | None = None  # (recipe, inputs, map, description, world): a `Report`
    reports_on_all_ranks: bool = False


def _lazy(name: str) -> Callable:
    def call(*arguments: Any) -> Any:
        return resolve_name(f"monge_dist.{name}")(*arguments)

    return call


_TO_TABLES = _lazy("run.apply_tables:apply")

KINDS = {
    "text_to_image": TaskKind(
        _lazy("run.preflight:open_encodings"),
        _lazy("tasks.text_to_image.job:build_job"),
        _TO_TABLES,
        _lazy("run.reports.text_to_image:report"),
        reports_on_all_ranks=True,
    ),
    "arrays": TaskKind(_lazy("run.preflight:open_arrays"), _lazy("tasks.arrays:build_job"), _TO_TABLES),
    "gradient_field": TaskKind(
        _lazy("tasks.gradient_field:open_inputs"),
        _lazy("tasks.gradient_field:build_job"),
        _TO_TABLES,
        _lazy("run.reports.gradient_field:report"),
    ),
    "lighting": TaskKind(
        _lazy("tasks.lighting.job:open_inputs"),
        _lazy("tasks.lighting.job:build_job"),
        _lazy("tasks.lighting.apply:apply"),
        _lazy("tasks.lighting.report:report"),
    ),
    "inpainting": TaskKind(
        _lazy("run.preflight:open_pixels"),
        _lazy("tasks.inpainting.job:build_job"),
        _lazy("tasks.inpainting.apply:apply"),
        _lazy("tasks.inpainting.report:report"),
    ),
    "population": TaskKind(
        _lazy("tasks.population.inputs:open_inputs"),
        _lazy("tasks.population.job:build_job"),
        _lazy("tasks.population.apply:apply"),
        _lazy("tasks.population.report:report"),
    ),
}
