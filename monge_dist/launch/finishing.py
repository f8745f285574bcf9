"""The end of a run, on the main rank: its winner, its map's file and its report."""

from dataclasses import replace
from typing import Any

from monge_dist.config.errors import MongeError
from monge_dist.data.storage import Location
from monge_dist.launch.plan import RunPlan
from monge_dist.maps.saved import SavedMap
from monge_dist.maps.transport_map import TransportMap
from monge_dist.metrics.two_sample import BROKEN_MISMATCH
from monge_dist.nn.closed_forms import kind_of
from monge_dist.solvers.validator import Validator
from monge_dist.training.loop import Trainer
from monge_dist.training.monitor import Monitor

_GOT_WORSE = "training only made the map worse"


def finish(plan: RunPlan, monitor: Monitor, validator: Validator, trainer: Trainer | None) -> None:
    (networks, step), last = (trainer.result(), trainer.step) if trainer else ((None, 0), 0)
    solver = validator.solver
    if networks:
        solver.complete(networks)
    outcome = validator.conclude(networks)  # it may refuse the map
    description, notes = solver.description, [trainer.gave_up] if trainer and trainer.gave_up else []
    if outcome.form:
        description = description.model_copy(
            update={"closed_form": kind_of(outcome.form), "potential": None, "canonical": None, "token_dim": None}
        )
        modules: dict[str, Any] = {"map": outcome.form}
        ending = f"the winner is the closed form “{outcome.diagnosis.winner}”"
    else:
        assert networks
        modules = {name: networks[name] for name in ("map", "potential")[: 1 + bool(description.potential)]}
        ending = f"finished at step {last}" + f", keeping the weights of step {step}" * (step != last)
        if not (step or solver.start):
            raise MongeError(f"{_GOT_WORSE}; train into another --out, with a lower map.lr and potential.lr")
        if not step:
            notes.append(f"{_GOT_WORSE}, so this is {solver.start}. A lower map.lr and potential.lr may do better")
            monitor.say(f"warning: {notes[-1]}.")
    diagnosis = replace(
        outcome.diagnosis, notes=[*(f"{n[0].upper()}{n[1:]}." for n in notes), *outcome.diagnosis.notes]
    )
    weights = {name: module.state_dict() for name, module in (modules | {"columns": outcome.rules}).items() if module}
    saved = SavedMap(description, weights, diagnosis, step, plan.recipe.train.steps)
    Location.of(plan.folder.map_file).write(saved.content())
    if plan.recipe.task == "arrays" and plan.is_kept:
        from monge_dist.apps.arrays.report import with_figures

        transport = TransportMap(saved).to(validator.device)
        report = with_figures(transport, Validator(plan.inputs, validator.device))  # type: ignore[arg-type]
        plan.folder.write((report := report.of_run(plan.folder.path.name, step, diagnosis)).files())
        monitor.say(f"{report}\nreport: {plan.folder.path / 'report.html'}")
    elif not validator.refuses_mismatch and diagnosis.values.get("mismatch", 0) > BROKEN_MISMATCH:
        monitor.say(f"warning: the map is still far from the target (mismatch {diagnosis.values['mismatch']:.2g})")
    monitor.note(state="finished", step=last, seconds_left=0)
    monitor.say(f"{ending}; the map is in {plan.folder.map_file}")
