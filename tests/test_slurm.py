"""A real two-node cluster in its own network namespace."""

import json
import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import pytest

from tests.support import ON_CPU, PROGRAM, ROOT, last_checkpoint, run_process, tiny, wait_for

pytestmark = pytest.mark.xdist_group("slurm")

UNSHARE = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]


@pytest.fixture(scope="module")
def cluster():
    """Runs a command on its login node."""
    if not all(map(shutil.which, ["slurmctld", "slurmd", "munged", "ip", "nsenter"])):
        pytest.skip("Slurm is absent: install slurm-wlm, munge and iproute2")
    if os.geteuid() or subprocess.run([*UNSHARE, "true"]).returncode:
        pytest.skip("the Slurm cluster needs root and a network namespace")
    with tempfile.TemporaryDirectory() as folder, open(Path(folder, "output"), "w") as log:
        command = [*UNSHARE, "bash", ROOT / "tests/slurm_cluster.sh", folder]
        daemons = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=log, stderr=log)
        environment = ON_CPU | {"SLURM_CONF": f"{folder}/slurm.conf"}

        def run(*words, check=True):
            entered = ["nsenter", f"--net=/proc/{daemons.pid}/ns/net", *words]
            return run_process(*entered, env=environment, cwd=ROOT, check=check)

        try:
            wait_for(Path(folder, "n2.pid").exists)
            wait_for(lambda: run("sinfo", "-hp", "low", "-o", "%D %t", check=False).strip() == "2 idle")
            yield run
        finally:
            daemons.communicate(timeout=60)


@pytest.fixture
def site(tmp_path):
    file = tmp_path / "site.toml"
    file.write_text('interface = "lo"\nmaster_address = "127.0.0.1"\nmax_requeues = 2\n')
    return file


def logs(folder):
    return "".join(file.read_text() for file in sorted(folder.glob("*.log")))


def test_a_two_node_job_is_warned_and_preempted_and_finishes_as_an_unbroken_one(cluster, site, shards, tmp_path):
    run = tmp_path / "it's 100% a $run"
    recipe = ["products", *tiny(shards, "train.steps=150", "log.score_every=1000")]
    submit = [*PROGRAM, "submit", *recipe, "--site", site, "--nodes", 2, "--out", run]
    cluster(*submit)
    job, follower = json.loads((run / "slurm/jobs.json").read_text()).values()
    assert "cancel it first" in cluster(*submit, check=False)

    def state(number):
        return cluster("squeue", "--states=all", "-hj", number, "-o", "%T").strip()

    def wait_until_requeued():
        wait_for(lambda: state(job) == "PENDING", lambda: logs(run / "slurm"))

    wait_for((run / "slurm/recipe.toml").exists)
    cluster("scancel", "--batch", "--signal=USR1", job)  # the time limit's warning, while the ranks are starting
    wait_until_requeued()
    assert last_checkpoint(run)["step"] == 1

    wait_for(lambda: "resumed from step 1" in logs(run / "slurm"), lambda: logs(run / "slurm"))
    cluster("sbatch", "--partition=high", "--nodes=2", "--exclusive", "--output=/dev/null", "--wrap=true")
    wait_until_requeued()
    assert 1 < last_checkpoint(run)["step"] < 150

    wait_for(lambda: state(follower) == "COMPLETED", lambda: logs(run / "slurm"))
    assert "2 cpu ranks" in logs(run / "slurm")
    assert json.loads((run / "report.json").read_text())["step"] == 150
    status = json.loads(cluster(*PROGRAM, "status", run, "--json"))
    assert (status["state"], status["step"]) == ("finished", 150)
    assert status["jobs"]["train"]["state"] in ("COMPLETED", "PREEMPTED")  # by Slurm's version
    run_process(*PROGRAM, "train", *recipe, "--nproc", 2, "--out", tmp_path / "unbroken", env=ON_CPU)
    assert (run / "map.safetensors").read_bytes() == (tmp_path / "unbroken/map.safetensors").read_bytes()


def test_a_cancelled_job_saves_and_stays_cancelled(cluster, site, shards, tmp_path):
    run, recipe = tmp_path / "run", ["products", *tiny(shards, "train.steps=1000000")]
    cluster(*PROGRAM, "submit", *recipe, "--site", site, "--out", run, "--no-evaluate")
    wait_for((run / "progress.json").exists, lambda: logs(run / "slurm"))
    job = json.loads((run / "slurm/jobs.json").read_text())["train"]
    cluster("scancel", job)
    wait_for(lambda: not cluster("squeue", "-h"), lambda: cluster("squeue"))
    assert last_checkpoint(run)["step"] > 0
    assert f"{job} CANCELLED" in cluster(*PROGRAM, "status", run)


@pytest.fixture
def embeddings(tmp_path):
    for number in range(3):
        for side in ("img_emb", "text_emb"):
            (tmp_path / "laion" / side).mkdir(parents=True, exist_ok=True)
            np.save(tmp_path / f"laion/{side}/{side}_{number}.npy", np.random.default_rng(number).random((50, 8)))
    return tmp_path / "laion"


def test_a_job_array_builds_the_shards_and_the_check_job_reads_them(cluster, site, embeddings, tmp_path):
    build = ["shards", "build", embeddings, "--out", tmp_path / "shards"]
    cluster(*PROGRAM, *build, f"--site={site}", "--tasks", 2, "--logs", tmp_path / "logs")
    wait_for((tmp_path / "shards/manifest.json").exists, lambda: logs(tmp_path / "logs"))
    assert "150 rows" in run_process(*PROGRAM, "shards", "verify", tmp_path / "shards")

    recipe = ["embeddings", f"data.shards={tmp_path / 'shards'}"]
    cluster(*PROGRAM, "submit", *recipe, "--site", site, "--nodes", 2, "--out", tmp_path / "run", "--check")
    wait_for(lambda: "GB/s" in logs(tmp_path / "run/slurm"), lambda: logs(tmp_path / "run/slurm"))
    assert all(f"node {node}; reads shards at" in logs(tmp_path / "run/slurm") for node in ("n1", "n2"))


# It notes what happens to it. A run trains until the file `go` exists, and takes a moment to save.
STAND_IN = """#!/bin/bash
cd "${0%/*}"
name=$3; test "$3" = shards && name=${@: -1}
echo "$name started with $MONGE_DIST_GPUS of ${CUDA_VISIBLE_DEVICES:-none}" >> events
echo "$JOINED" >> variables
[[ $name == train || $name == encode ]] || exit 0
test "$name" = encode || trap 'sleep 1; echo saved >> events; exit 75' TERM
until test -e go; do sleep 0.1; done
test "$name" = encode || echo '{"state": "finished"}' > run/progress.json
exit $(< go)
"""


class Jobs:
    """A chain of jobs whose program is the stand-in."""

    def __init__(self, cluster, site, folder, shards):
        self.cluster, self.site, self.folder, self.shards = cluster, site, folder, shards
        (program := folder / "program").write_text(STAND_IN)
        program.chmod(0o755)
        (folder / "events").touch()
        site.write_text(f'{site.read_text()}python = "{program}"\n')

    def submit(self, *words, within=()):
        recipe = ["products", *tiny(self.shards), "--site", self.site, "--out", self.folder / "run"]
        self.cluster(*within, *PROGRAM, "submit", *recipe, *words)
        return json.loads((self.folder / "run/slurm/jobs.json").read_text())["train"]

    def events(self):
        return (self.folder / "events").read_text()

    def explain(self):
        return self.events() + logs(self.folder / "run/slurm") + self.cluster("squeue", "--states=all")

    def wait_for(self, text, times=1):
        wait_for(lambda: self.events().count(text) >= times, self.explain)

    def preempt(self):
        self.cluster("sbatch", "--partition=high", "--nodes=2", "--exclusive", "--output=/dev/null", "--wrap=true")

    def finish(self, code=0):
        (self.folder / "go.new").write_text(str(code))
        (self.folder / "go.new").rename(self.folder / "go")
        wait_for(lambda: not self.cluster("squeue", "-h"), self.explain)


@pytest.fixture
def jobs(cluster, site, tmp_path, shards):
    yield Jobs(cluster, site, tmp_path, shards)
    cluster("scancel", "--user=root")


@pytest.mark.parametrize("partition", ["low", "abrupt", "returning"])
def test_a_preempted_job_saves_requeues_and_is_evaluated(jobs, partition):
    secret = ["site.environment.DB=hunter2, it's", "site.environment.JOINED=$SLURM_JOB_PARTITION/$DB"]
    jobs.submit(f"site.partition={partition}", *secret)
    jobs.wait_for("train started")
    jobs.preempt()
    jobs.wait_for("train started", times=2)
    jobs.finish()
    assert [line.split()[0] for line in jobs.events().splitlines()] == ["train", "saved", "train", "evaluate"]
    assert (jobs.folder / "variables").read_text().splitlines() == [f"{partition}/hunter2, it's"] * 3


def test_a_job_that_is_cancelled_in_its_grace_time_stays_cancelled(jobs):
    (jobs.folder / "program").write_text(STAND_IN.replace("sleep 1;", "trap - TERM; echo warned >> events; sleep 55;"))
    job = jobs.submit()
    jobs.wait_for("train started")
    jobs.preempt()
    jobs.wait_for("warned")
    time.sleep(2)  # Slurm's times are in whole seconds
    jobs.cluster("scancel", job)
    jobs.finish()
    assert jobs.events().count("started") == 1


def test_a_job_with_no_grace_time_requeues_without_waiting_for_its_save(jobs):
    (jobs.folder / "program").write_text(STAND_IN.replace("sleep 1;", "until test -e go; do sleep 0.1; done;"))
    job = jobs.submit("site.partition=abrupt", "--no-evaluate")
    jobs.wait_for("train started")
    jobs.preempt()
    wait_for(lambda: "Restarts=1" in jobs.cluster("scontrol", "show", "job", job), jobs.explain)
    assert "saved" not in jobs.events()
    jobs.finish()
    assert jobs.events().count("train started") == 2


def test_evaluation_does_nothing_after_a_failure(jobs):
    job = jobs.submit()
    jobs.finish(code=1)
    assert jobs.events().count("started") == 1
    assert f"job {job} did not succeed" in logs(jobs.folder / "run/slurm")


def test_a_preempted_task_of_a_build_requeues(jobs, embeddings):
    jobs.site.write_text(f"{jobs.site.read_text()}gpus_per_node = 2\n[sbatch]\nexclusive = true\nmem = '2G'\n")
    options = ["--site", jobs.site, "--tasks", 3, "--logs", jobs.folder / "run/slurm", "--out", jobs.folder / "last"]
    jobs.cluster(*PROGRAM, "shards", "build", embeddings, *options)
    jobs.wait_for("encode started with 1", times=3)  # at once, on two nodes
    jobs.preempt()
    jobs.wait_for("encode started with 1", times=6)
    jobs.finish()
    assert jobs.events().splitlines()[-1].endswith("last started with 0 of none")


@pytest.mark.parametrize("option", ["gpus-per-node", "gres", "gpus-per-task", "gpus"])
def test_slurm_takes_each_spelling_of_the_gpu_request(jobs, option):
    jobs.submit(
        "--nodes", 2, "--no-evaluate", "site.gpus_per_node=2", f"site.gpu_option={option}", "site.gpu_type=fake"
    )
    jobs.finish()
    assert jobs.events().splitlines() == ["train started with 2 of 0,1"] * 4


def test_a_job_that_is_submitted_from_inside_another_runs_as_its_own(jobs):
    outer = ["srun", "--mem-per-cpu=100", "--cpu-bind=map_cpu:0", "env", "SBATCH_EXPORT=NONE", "SBATCH_GRES=gpu:9"]
    jobs.submit("--nodes", 2, "site.sbatch.mem=500", within=[*outer, "CUDA_VISIBLE_DEVICES=5"])
    jobs.finish()
    assert jobs.events().splitlines() == [f"{name} started with 0 of none" for name in ("train", "train", "evaluate")]
