"""The commands for clusters."""

import json
from typing import Annotated

from typer import Argument, Option

from monge_dist.cli.options import DryRun, NewRun, RecipeName, Run, Workers


def submit(
    recipe: RecipeName,
    out: NewRun,
    site: Annotated[str, Option(metavar="PROFILE", help="A TOML file, or the name of a shipped profile.")] = "generic",
    nodes: Annotated[int, Option(min=1, metavar="N", help="How many to ask for.")] = 1,
    overrides: Annotated[
        list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Recipe keys, and the profile's as site.KEY.")
    ] = None,
    dry_run: DryRun = False,
    evaluate: Annotated[bool, Option(help="Queue a job that evaluates the finished run.")] = True,
    check: Annotated[bool, Option("--check", help="Queue the one-minute check of the nodes instead.")] = False,
) -> None:
    """Queue a run on Slurm. It saves and requeues when it is pre-empted or out of time."""
    from monge_dist.cluster.inherited import as_in_a_job
    from monge_dist.config.loading import load_recipe, stated_values
    from monge_dist.config.site import load_site, split_site_words

    settings, site_settings = split_site_words(overrides or [])
    resolved, profile = load_recipe(recipe, settings), load_site(site, site_settings)

    with as_in_a_job(profile):
        from monge_dist.launch.folder import RunFolder
        from monge_dist.launch.sizing import sized
        from monge_dist.launch.submit import check_job, check_writable, run_jobs, submit_chain

        folder = RunFolder(out)
        resolved = sized(resolved, stated_values(settings), nodes * profile.gpus_per_node, folder)
        jobs = [check_job(resolved, nodes, folder)] if check else run_jobs(resolved, profile, nodes, folder, evaluate)
        if resolved.checkpoint.url and not dry_run:
            check_writable(resolved.checkpoint.url)
    if dry_run:
        print(jobs[0].script(profile), end="")
    else:
        submit_chain(jobs, profile, None if check else folder)


def status(run: Run, as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False) -> None:
    """Show a run's step, speed, time left, last checkpoint and job state."""
    from monge_dist.launch.folder import RunFolder
    from monge_dist.launch.status import describe, run_status

    found = run_status(RunFolder(run))
    print(json.dumps(found) if as_json else describe(found))


def check(
    shards: Annotated[str | None, Argument(metavar="[SHARDS]", help="A shard set to read from.")] = None,
    nproc: Workers = None,
) -> None:
    """Report each node's devices, the all-reduce bandwidth and the speed of reading shards."""
    from functools import partial

    from monge_dist.launch.check import check
    from monge_dist.launch.launcher import on_ranks

    on_ranks(partial(check, shards), nproc)
