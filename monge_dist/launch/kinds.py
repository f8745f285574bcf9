"""What each task brings. Its code is imported when it is first called."""

from collections.abc import Callable
from dataclasses import dataclass
from pkgutil import resolve_name


@dataclass(frozen=True)
class TaskKind:
    open_inputs: Callable  # (recipe, run folder): its data, checked, with a `fingerprint`
    assemble: Callable  # (recipe, inputs): a solver and a validator
    apply: Callable  # (map, input, out, masks, a check of the files in `out`): what it wrote, in words
    report: Callable  # (recipe, inputs, map, world): a `Report`


def _kind(app: str, open_inputs: str, apply: str | None = None) -> TaskKind:
    def lazy(name: str) -> Callable:
        return lambda *arguments: resolve_name(f"monge_dist.{name}")(*arguments)

    names = f"apps.{app}.training:assemble", f"apps.{apply or app}.apply:apply", f"apps.{app}.report:report"
    return TaskKind(*map(lazy, (open_inputs, *names)))


KINDS = {
    "text_to_image": _kind("text_to_image", "launch.preflight:open_encodings", apply="arrays"),
    "arrays": _kind("arrays", "launch.preflight:open_arrays"),
    "gradient_field": _kind("gradient_field", "apps.gradient_field.training:open_inputs", apply="arrays"),
    "lighting": _kind("lighting", "apps.lighting.inputs:LightingProblem"),
    "inpainting": _kind("inpainting", "launch.preflight:open_pixels"),
    "population": _kind("population", "apps.population.inputs:open_inputs"),
}
