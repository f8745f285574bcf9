"""Score a finished run, and write its report."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from monge_dist.config.errors import MongeError
from monge_dist.config.recipe import Recipe
from monge_dist.config.specs import EngineSpec
from monge_dist.data.manifest import is_shard_set
from monge_dist.data.shard_reader import ShardSet
from monge_dist.launch.folder import RunFolder
from monge_dist.launch.kept_files import run_folder_of
from monge_dist.launch.kinds import KINDS
from monge_dist.launch.launcher import on_ranks
from monge_dist.launch.needs import meet, needs
from monge_dist.launch.reuse import DATA_PLACES, recipe_for_use, stated_network
from monge_dist.training.checkpoints import is_checkpoint

if TYPE_CHECKING:
    from monge_dist.engines.world import World
    from monge_dist.metrics.report import Report

_PATIENCE_SECONDS = 86_400  # the other ranks wait while the first fits the baselines


def evaluate(runs: Sequence[str], overrides: Mapping[str, Any], out: str | None, nproc: int | None = None) -> None:
    """Each of `runs` is a run folder, or a map or a checkpoint of one."""
    if out is not None:
        RunFolder(out).check_is_no_file()
    folders = list(map(run_folder_of, runs))
    subjects = [_Subject(run, f, recipe_for_use(f, overrides), overrides) for run, f in zip(runs, folders, strict=True)]
    if len(tasks := {subject.recipe.task for subject in subjects}) > 1:
        raise MongeError(f"runs of different tasks cannot stand in one table: {', '.join(sorted(tasks))}")
    on_ranks(partial(_evaluate_here, subjects, out), nproc, subjects[0].recipe.engine.device)


@dataclass
class _Subject:
    run: str
    folder: RunFolder
    recipe: Recipe
    overrides: Mapping[str, Any]
    fingerprint: str | None = None  # of the data that it was scored on

    def report(self, world: "World") -> tuple["Report", bool]:
        """Also whether it is the run's own report: of its finished map, on its own data."""
        from monge_dist.launch.map_files import map_file, open_map, read_map
        from monge_dist.metrics.report import Report

        recipe, kind, file = self.recipe, KINDS[self.recipe.task], map_file(self.run)
        name, is_own = self.folder.path.name, not is_checkpoint(file)
        if recipe.task == "arrays" and is_own and not self.overrides.keys() & DATA_PLACES:
            saved = read_map(self.run)  # training ended with this report, and the data may be gone
            return Report("Monge map").of_run(name, saved.step, saved.diagnosis), False
        kinds = {network: stated_network(recipe, network) for network in ("map", "potential")}
        transport = open_map(self.run, kinds).to(world.device)
        saved, inputs = transport.saved, self._open_inputs()
        name += "" if is_own else f", step {saved.step}"
        self.fingerprint = inputs.fingerprint
        is_other = not self.folder.has_data(inputs.fingerprint)
        if is_other and not self.overrides.keys() & DATA_PLACES:
            self.folder.check_same_data(inputs.fingerprint)
        # The report itself says which metrics lack their weights.
        meet(needs(recipe, getattr(inputs, "manifest", None), trains=False, evaluates=True), fetches=True)
        report = kind.report(recipe, inputs, transport, world)
        if is_other:
            report.notes.insert(
                0, "These are not the data that the map was trained on. The baselines are fitted to them."
            )
        diagnosis = None if report.diagnosis else saved.diagnosis
        return report.of_run(name, saved.step, diagnosis), is_own and not is_other and recipe.task != "arrays"

    def _open_inputs(self) -> Any:
        url = self.overrides.get("data.shards")
        if isinstance(url, str) and self.recipe.task == "text_to_image" and is_shard_set(url):
            return ShardSet(url, self.recipe.data)  # type: ignore[attr-defined]  # it may hold nothing but pairs
        return KINDS[self.recipe.task].open_inputs(self.recipe, self.folder)


def _evaluate_here(subjects: list[_Subject], out: str | None) -> bool:
    from monge_dist.engines.world import join_world
    from monge_dist.metrics.report import side_by_side

    recipe = subjects[0].recipe
    with join_world(EngineSpec(device=recipe.engine.device, timeout=_PATIENCE_SECONDS)) as world:
        if not (world.is_main or recipe.task == "text_to_image"):  # whose ranks share the decoding
            return True
        found = [subject.report(world) for subject in subjects]
        if not world.is_main:
            return True
        report = side_by_side([report for report, _ in found]) if subjects[1:] else found[0][0]
        if len({subject.fingerprint for subject in subjects}) > 1:
            report.notes.insert(0, "The runs were scored on different data, and the baselines on the first run's.")
        print(report)
        if out is not None:
            (folder := RunFolder(out)).write_report(report.files())
            print(f"report: {folder.path / 'report.html'}")
        for subject, (own, is_own) in zip(subjects, found, strict=True) if out is None else ():
            if is_own:
                subject.folder.write(own.files())
            if is_own or (recipe.task == "arrays" and not own.figures):
                print(f"report: {subject.folder.path / 'report.html'}")
    return True
