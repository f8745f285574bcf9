"""The end of a run, on the main rank: its winner, its map's file and its report."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from torch import Tensor

from monge_dist.apps.arrays.conditions import held_out_conditions
from monge_dist.config.errors import MongeError
from monge_dist.data.storage import Location
from monge_dist.launch.plan import RunPlan
from monge_dist.maps.conditional import restore
from monge_dist.maps.saved import SavedMap
from monge_dist.metrics.two_sample import BROKEN_MISMATCH
from monge_dist.nn.closed_forms import kind_of
from monge_dist.nn.mass import MassNetwork
from monge_dist.solvers.base import Solver
from monge_dist.solvers.conditional import ConditionalSolver, networks_of
from monge_dist.solvers.validator import Outcome, Validator
from monge_dist.training.loop import Trainer
from monge_dist.training.monitor import Monitor

_GOT_WORSE = "training only made the map worse"


def finish(plan: RunPlan, monitor: Monitor, validator: Validator, trainer: Trainer | None) -> None:
    (networks, step), last = (trainer.result(), trainer.step) if trainer else ((None, 0), 0)
    solver = validator.solver
    if networks:
        solver.complete(networks)
    outcome = validator.conclude(networks)  # it may refuse the map
    description, notes = solver.description, list(solver.notes)
    notes += [trainer.gave_up] if trainer and trainer.gave_up else []
    if outcome.form:
        description = description.of_form(kind_of(outcome.form))
        ending = f"the winner is the closed form “{outcome.diagnosis.winner}”"
    else:
        ending = f"finished at step {last}" + f", keeping the weights of step {step}" * (step != last)
        if not (step or solver.start):
            raise MongeError(f"{_GOT_WORSE}; train into another --out, with a lower map.lr and potential.lr")
        if not step:
            notes.append(f"{_GOT_WORSE}, so this is {solver.start}. A lower map.lr and potential.lr may do better")
            monitor.say(f"warning: {notes[-1]}.")
    if not validator.refuses_mismatch and (mismatch := outcome.diagnosis.values.get("mismatch", 0)) > BROKEN_MISMATCH:
        notes.append(f"the map is still far from the target (mismatch {mismatch:.2g})")
        monitor.say(f"warning: {notes[-1]}")
    diagnosis = replace(
        outcome.diagnosis, notes=[*(f"{n[0].upper()}{n[1:]}." for n in notes), *outcome.diagnosis.notes]
    )
    names = ("map", "potential")[: 1 + bool(description.potential)]
    if isinstance(solver, ConditionalSolver):
        forms = (own.form and kind_of(own.form) for own in outcome.parts)
        facts = [
            part.model_copy(update={"closed_form": kind}) for part, kind in zip(description.parts, forms, strict=True)
        ]
        description = description.model_copy(update={"parts": facts})
        parts = enumerate(zip(solver.parts, outcome.parts, strict=True))
        weights = SavedMap.joined_weights(
            [_weights(*own, networks and networks_of(networks, n), names) for n, own in parts]
        )
    else:
        weights = _weights(solver, outcome, networks, names)
    saved = SavedMap(description, weights, diagnosis, step, plan.recipe.train.steps)
    transport = cache(lambda: restore(saved).to(validator.device))
    if (grouping := solver.problem.grouping) and grouping.held_out:
        scores = held_out_conditions(transport(), grouping)
        saved = replace(saved, diagnosis=(diagnosis := replace(diagnosis, conditions=diagnosis.conditions | scores)))
    Location.of(plan.folder.map_file).write(saved.content())
    if plan.recipe.task == "arrays" and plan.is_kept:
        from monge_dist.apps.arrays.report import with_figures

        report = with_figures(transport(), plan.inputs, validator.device)  # type: ignore[arg-type]
        plan.folder.write((report := report.of_run(plan.folder.path.name, step, diagnosis)).files())
        monitor.say(f"{report}\nreport: {plan.folder.path / 'report.html'}")
    monitor.note(state="finished", step=last, seconds_left=0)
    monitor.say(f"{ending}; the map is in {plan.folder.map_file}")


def _weights(solver: Solver, outcome: Outcome, networks: Any, names: Sequence[str]) -> dict[str, dict[str, Tensor]]:
    modules: dict[str, Any] = {"map": outcome.form} if outcome.form else {name: networks[name] for name in names}
    modules |= {"columns": outcome.rules}
    if plan := solver.problem.rebalanced:
        cells = plan.source
        modules["mass"] = MassNetwork.fit(cells.points, cells.shares, plan.plan.mass, solver.problem.cost.on_sphere)
    return {name: module.state_dict() for name, module in modules.items() if module}
