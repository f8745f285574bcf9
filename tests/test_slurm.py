"""Batch scripts, and a real two-node cluster in its own network namespace."""

import json
import os
import shlex
import shutil
import subprocess
import tempfile
import tomllib
from pathlib import Path

import numpy as np
import pytest

from monge_dist.config.loading import load_recipe, parse_recipe, public_values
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
    recipe = ["products", *tiny(shards, "train.steps=150", "evaluate.prior_steps=2", "log.score_every=1000")]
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
    cluster("sbatch", "--partition=high", "--nodes=2", "--output=/dev/null", "--wrap=true")
    wait_until_requeued()
    assert 1 < last_checkpoint(run)["step"] < 150

    wait_for(lambda: state(follower) == "COMPLETED", lambda: logs(run / "slurm"))
    assert "2 cpu ranks" in logs(run / "slurm")
    assert json.loads((run / "report.json").read_text())["step"] == 150
    status = json.loads(cluster(*PROGRAM, "status", run, "--json"))
    assert (status["state"], status["step"], status["jobs"]["train"]["state"]) == ("finished", 150, "COMPLETED")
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


def test_a_job_array_builds_the_shards_and_the_check_job_reads_them(cluster, site, tmp_path):
    for number in range(3):
        for side in ("img_emb", "text_emb"):
            (tmp_path / "laion" / side).mkdir(parents=True, exist_ok=True)
            np.save(tmp_path / f"laion/{side}/{side}_{number}.npy", np.random.default_rng(number).random((50, 8)))
    build = ["shards", "build", tmp_path / "laion", "--out", tmp_path / "shards"]
    cluster(*PROGRAM, *build, f"--site={site}", "--tasks", 2, "--logs", tmp_path / "logs")
    wait_for((tmp_path / "shards/manifest.json").exists, lambda: logs(tmp_path / "logs"))
    assert "150 rows" in run_process(*PROGRAM, "shards", "verify", tmp_path / "shards")

    recipe = ["embeddings", f"data.shards={tmp_path / 'shards'}"]
    cluster(*PROGRAM, "submit", *recipe, "--site", site, "--nodes", 2, "--out", tmp_path / "run", "--check")
    wait_for(lambda: "GB/s" in logs(tmp_path / "run/slurm"), lambda: logs(tmp_path / "run/slurm"))
    assert all(f"node {node}; reads shards at" in logs(tmp_path / "run/slurm") for node in ("n1", "n2"))


@pytest.fixture
def dry_run(cli, shards, tmp_path):
    def run(*words, fails=False):
        return cli("submit", "products", *tiny(shards), "--out", tmp_path / "run", "--dry-run", *words, fails=fails)

    return run


def test_a_dry_run_prints_a_whole_script_and_writes_nothing(dry_run, shards, tmp_path):
    script = dry_run("--site", "gpu8", "--nodes", 4, "site.account=my lab")
    for line in ("--nodes=4", "--ntasks-per-node=8", "--gpus-per-node=8", "--account='my lab'", "--exclusive"):
        assert f"#SBATCH {line}\n" in script
    embedded = tomllib.loads(script.split("END_OF_FILE")[1].partition("\n")[2])
    assert public_values(parse_recipe(embedded)) == public_values(load_recipe("products", tiny(shards)))
    run_process("bash", "-n", input=script)
    assert not (tmp_path / "run").exists()


def test_values_stay_text_and_credentials_stay_out(dry_run, tmp_path):
    text = f"a'b\" $(touch {tmp_path}/ran) `x`;"
    secrets = ["site.environment.AWS_SECRET_ACCESS_KEY=hunter2", "site.environment.https_proxy=http://me:hunter2@proxy"]
    script = dry_run("--nodes", 2, f"site.environment.NOTE={text}", f"site.master_address={text}{{node}}-ib", *secrets)
    assert "hunter2" not in script
    exports = [line for line in script.splitlines() if line.startswith(("export NOTE", "export MASTER_ADDR"))]
    shown = run_process("bash", "-c", "\n".join(["first_node=n1", *exports, 'echo "$NOTE"; echo "$MASTER_ADDR"']))
    assert shown.splitlines() == [text, f"{text}n1-ib"]
    assert shlex.quote(text) in dry_run(f"site.modules=[{json.dumps(text)}]")
    assert "control character" in dry_run("site.partition=a\ntouch ran", fails=True)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--site", "gpu9"], "did you mean gpu8"),
        (["site.partiton=x"], "did you mean partition"),
        (["site.time=1:30"], "leaves no time"),
        (["--nodes", 64], "less than 64 ranks"),
        (["data.shards=nowhere"], "not a shard set"),
    ],
)
def test_mistakes_are_refused_before_the_queue(dry_run, words, message):
    assert message in dry_run(*words, fails=True)
