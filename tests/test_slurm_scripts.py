"""Batch scripts and site profiles, with no cluster."""

import json
import os
import shlex
import subprocess
import tomllib

import pytest

from monge_dist.cluster.inherited import as_in_a_job, inherited
from monge_dist.config.build import BuildSpec
from monge_dist.config.errors import MongeError
from monge_dist.config.loading import load_recipe, parse_recipe, public_values
from monge_dist.config.site import load_site
from monge_dist.launch.submit import build_jobs
from tests.support import run_process, tiny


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


def test_values_stay_text(dry_run, on_a_node, tmp_path):
    text = f"a'b\" $(touch {tmp_path}/ran) `x`;"
    words = [f"site.environment.NOTE={text}", f"site.master_address={text}{{node}}-ib", "site.python=program"]
    assert {f"NOTE={text}", f"MASTER_ADDR={text}n1-ib"} <= set(on_a_node("--nodes", 2, *words).stdout.splitlines())
    assert shlex.quote(text) in dry_run(f"site.modules=[{json.dumps(text)}]")
    assert "control character" in dry_run("site.partition=a\ntouch ran", fails=True)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--site", "gpu9"], "did you mean gpu8"),
        (["site.partiton=x"], "did you mean partition"),
        (["site.time=1:30"], "leaves no time"),
        (["--nodes", 64], "less than 64 ranks"),
        (["engine.device=cuda", "site.gpus_per_node=0"], "the site profile asks for none"),
        (["engine.device=cpu"], "add site.gpus_per_node=0"),
        (["site.sbatch.gres=gpu:4"], "asks for 4 GPUs, but gpus_per_node=1"),
        (["site.sbatch.gres=gpu:1", "site.sbatch.gpus=1"], "more than once"),
        (["site.environment.HF_HOME=$NO_SUCH_NAME/hf"], "uses $NO_SUCH_NAME, which is not set here"),
        (["site.container.image=a.sif", "site.container.runtime=docker"], "'apptainer', 'singularity' or 'pyxis'"),
        (["data.shards=nowhere"], "not a shard set"),
    ],
)
def test_mistakes_are_refused_before_the_queue(dry_run, words, message):
    assert message in dry_run(*words, fails=True)


@pytest.mark.parametrize(
    "word",
    [
        "site.container.image=docker://me:hunter2@registry/image",
        "site.container.image=me:hunter2@registry#image",
        "site.sbatch.export=ALL,DB=hunter2",
        "site.cpu_sbatch.comment=https://host/hook?key=hunter2",
        "site.environment.A.B=hunter2",
        "site.environment=hunter2",
        "site.environment.A=['hunter2']",
        "site.environment.A-B=hunter2",
        "site.environment.AWS_THING=a$hunter2",
        "site.setup=export A=hunter2",
        'site.setup=["export A=hunter2("]',
        "checkpoint.url=me:hunter2@host/folder",
    ],
)
def test_a_refusal_does_not_repeat_a_secret(dry_run, word):
    assert "hunter2" not in dry_run(word, fails=True)


def test_harmless_settings_stay_in_the_script(dry_run):
    words = ["site.environment.HF_HOME=/big/hf", 'site.setup=["source $HOME/site.sh"]', "site.sbatch.exclusive=True"]
    script = dry_run("--site", "gpu8", *words, "site.container.image=docker://ubuntu:24.04@sha256:ab12")
    for line in ("export NCCL_DEBUG=WARN", "export HF_HOME=/big/hf", "{ source $HOME/site.sh", "#SBATCH --exclusive"):
        assert f"\n{line}\n" in script
    assert "MONGE_DIST_SITE" not in script


def options_of(script):
    pairs = [line.removeprefix("#SBATCH --").partition("=")[::2] for line in script.splitlines() if "#SBATCH" in line]
    assert len(dict(pairs)) == len(pairs)
    return dict(pairs)


def gpu_options(script):
    return {name: value for name, value in options_of(script).items() if "gpu" in name or name == "gres"}


def build_scripts(*overrides, site="gpu8"):
    jobs = build_jobs(["shards", "build", "in"], BuildSpec(inputs=["in"]), 3, "logs")
    return [job.script(load_site(site, overrides)) for job in jobs]


@pytest.mark.parametrize(
    ("keys", "of_the_run", "of_a_task"),
    [
        ([], {"gpus-per-node": "8"}, {"gpus-per-node": "1"}),
        (["gpu_option=gres", "gpu_type=h100"], {"gres": "gpu:h100:8"}, {"gres": "gpu:h100:1"}),
        (["gpu_option=gpus"], {"gpus": "32"}, {"gpus": "1"}),
        (["gpu_option=none"], {}, {}),
        (["sbatch.gres=gpu:8"], {"gres": "gpu:8"}, {"gres": "gpu:1"}),
        (["sbatch.gpus-per-node=a100:8"], {"gpus-per-node": "a100:8"}, {"gpus-per-node": "a100:1"}),
        (["gpus_per_node=0", "ranks_per_node=8", "sbatch.gres=gpu:8"], {"gres": "gpu:8"}, {"gres": "gpu:1"}),
        (["sbatch.gpus-per-task=h100:1"], *[{"gpus-per-task": "h100:1"}] * 2),
    ],
)
def test_each_job_asks_for_its_gpus_once_and_tells_its_ranks(dry_run, keys, of_the_run, of_a_task):
    run = dry_run("--site", "gpu8", "--nodes", 4, *(f"site.{key}" for key in keys))
    scan, encode, finish = build_scripts(*keys)
    for script, options, gpus in [(run, of_the_run, 8), (encode, of_a_task, 1), (scan, {}, 0), (finish, {}, 0)]:
        assert gpu_options(script) == options
        assert f" MONGE_DIST_GPUS={gpus}\n" in script


def test_other_generic_resources_stay_beside_the_gpus():
    scan, encode, _ = build_scripts("sbatch.gres=disk:100,gpu:h100:8")
    assert (options_of(scan)["gres"], options_of(encode)["gres"]) == ("disk:100", "gpu:h100:1,disk:100")


@pytest.mark.parametrize(
    ("keys", "memory"), [([], "32G"), (["sbatch.mem=400G"], "51200M"), (["task_memory=5G", "sbatch.ntasks=32"], "5G")]
)
def test_the_tasks_of_a_build_share_their_nodes(keys, memory):
    for options in map(options_of, build_scripts(*keys)):
        assert options["mem"] == memory
        assert not {"exclusive", "ntasks"} & options.keys()


def test_jobs_with_no_gpu_can_go_to_another_partition():
    keys = ["partition=gpu", "sbatch.constraint=h100", "cpu_sbatch.partition=cpu", "cpu_sbatch.constraint=false"]
    found = [(options["partition"], options.get("constraint")) for options in map(options_of, build_scripts(*keys))]
    assert found == [("cpu", None), ("gpu", "h100"), ("cpu", None)]


def test_a_job_inherits_the_users_choices_and_nothing_of_another_job():
    kept = dict.fromkeys(["PATH", "SLURM_CONF", "SBATCH_ACCOUNT", "SBATCH_QOS", "NCCL_DEBUG", "HF_TOKEN"], "x")
    leaked = "SBATCH_EXPORT SBATCH_PARTITION SBATCH_GRES SLURM_CPU_BIND SLURM_MEM_PER_CPU SLURM_RESTART_COUNT RANK "
    leaked += "SLURM_JOB_ID SRUN_CPUS_PER_TASK LOCAL_WORLD_SIZE MASTER_PORT TORCHELASTIC_USE_AGENT_STORE TMPDIR "
    leaked += "CUDA_VISIBLE_DEVICES MONGE_DIST_BUILD_TASK MONGE_DIST_RENDEZVOUS NCCL_SOCKET_IFNAME"
    assert inherited(kept | dict.fromkeys(leaked.split(), "x"), options=["partition"]) == kept


def test_the_checks_before_the_queue_see_the_profiles_caches(monkeypatch):
    monkeypatch.setenv("SCRATCH", "/big")
    keys = ["environment.BASE=$SCRATCH/me", "environment.HF_HOME=${BASE}/hf", "environment.HF_TOKEN=a$b"]
    with as_in_a_job(load_site("generic", [*keys, "environment.LOCAL=$ONLY_ON_NODES"])):
        assert (os.environ["HF_HOME"], os.environ["HF_TOKEN"]) == ("/big/me/hf", "a$b")
    assert os.environ.get("HF_HOME") != "/big/me/hf"


@pytest.fixture
def on_a_node(cli, shards, tmp_path, monkeypatch):
    """Submits a run, and runs its first script in what sbatch got, with programs that print their arguments."""
    tools = tmp_path / "bin"
    tools.mkdir()
    show = 'printf "%s\\n" "$@"'
    programs = {
        "apptainer": show,
        "program": "env",
        "sbatch": f"[[ $* == *job.sbatch ]] && env -0 > {tools}/queued; echo 7",
        "scontrol": "echo n1",
        "squeue": "",
        "srun": 'while [[ $1 == -* ]]; do echo "$1"; shift; done; "$@"',
    }
    for name, text in programs.items():
        (tools / name).write_text(f"#!/bin/bash\n{text}\n")
        (tools / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tools}:{os.environ['PATH']}")

    def run(*words, by_hand=False, **variables):
        cli("submit", "products", *tiny(shards), "--out", tmp_path / "run", *words)
        queued = dict(entry.split("=", 1) for entry in (tools / "queued").read_text().split("\0") if entry)
        (tmp_path / "local").mkdir(exist_ok=True)
        variables |= {"TMPDIR": f"{tmp_path}/local", "SLURM_JOB_ID": "7"}
        command, variables = ["bash", tmp_path / "run/job.sbatch"], (os.environ if by_hand else queued) | variables
        return subprocess.run(command, env=variables, capture_output=True, text=True)

    return run


SECRETS = {
    "https_proxy": "user:hunter2$x@proxy:3128",
    "DB_PASS": "hunter2$word$$",
    "GITHUB_PAT": "hunter2",
    "ANYTHING": "'hunter2 \"",
    "NCCL_LICENCE": "hunter2",
    "PYTHONPATH": "/a?hunter2",
}


def test_secrets_reach_the_ranks_and_are_in_no_script_or_log(dry_run, on_a_node, tmp_path):
    setup = ["set -x", "export FROM_SETUP=hunter2", 'test "$ANYTHING" && set -x']
    words = [
        f"site.environment.{name}={value}" for name, value in (SECRETS | {"JOINED": "$FROM_SETUP/hunter2"}).items()
    ]
    words += [f"site.setup={json.dumps(setup)}", "site.python=program"]
    result = on_a_node(*words)
    expected = SECRETS | {"FROM_SETUP": "hunter2", "JOINED": "hunter2/hunter2"}
    assert {f"{name}={value}" for name, value in expected.items()} <= set(result.stdout.splitlines())
    assert "MONGE_DIST_SITE" not in result.stdout
    assert "hunter2" not in result.stderr + dry_run(*words)
    assert not any(b"hunter2" in file.read_bytes() for file in (tmp_path / "run").rglob("*") if file.is_file())


def test_a_containers_options_are_withheld_too(on_a_node, tmp_path):
    result = on_a_node("site.container.image=a.sif", 'site.container.options=["--env", "DB=hunter2 $NAME"]', NAME="x")
    assert "--env\nDB=hunter2 x\na.sif\n" in result.stdout
    assert "hunter2" not in (tmp_path / "run/job.sbatch").read_text()


def test_a_script_that_is_queued_by_hand_asks_for_what_it_lacks(on_a_node):
    words = ["site.environment.DB=hunter2", "site.python=program"]
    assert "export DB, or use monge-dist submit" in on_a_node(*words, by_hand=True).stderr
    assert "DB=mine" in on_a_node(*words, by_hand=True, DB="mine").stdout.splitlines()


def test_a_profile_that_exports_nothing_still_passes_its_own_variables(dry_run):
    options = options_of(dry_run("site.sbatch.export=NONE", "site.environment.DB=hunter2"))
    assert options["export"] == "MONGE_DIST_SITE_VARIABLE_DB,DB"


def test_setup_lines_run_first_and_variables_are_read_on_the_node(on_a_node):
    values = ["A=$FROM_SETUP/${DISK}x", "B=$$5 and $(date) `id` $1", "GOOGLE_APPLICATION_CREDENTIALS=$HOME/key.json"]
    setup = 'site.setup=["set -eu # strict", "FROM_SETUP=$(echo made)"]'
    words = [setup, "site.python=$NAME", *(f"site.environment.{value}" for value in values)]
    result = on_a_node(*words, DISK="a b;", NAME="program", HOME="/h")
    assert result.returncode == 0, result.stderr
    expected = {"A=made/a b;x", "B=$5 and $(date) `id` $1", "GOOGLE_APPLICATION_CREDENTIALS=/h/key.json"}
    assert expected <= set(result.stdout.splitlines())


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("site.environment.A=$MISSING/a", "environment.A uses a variable that is not set"),
        ("site.environment.PYTHONPATH=$MISSING/a", "MISSING: the site profile uses it, and it is not set"),
        ("site.container.image=$MISSING/a.sif", "MISSING: the site profile uses it, and it is not set"),
        ('site.setup=["true", "false"]', "line 2 of the site profile's setup failed"),
    ],
)
def test_a_faulty_profile_ends_the_job_before_the_ranks_start(on_a_node, word, message):
    result = on_a_node(word, "site.python=program")
    assert (result.returncode != 0, result.stdout) == (True, "")
    assert message in result.stderr


@pytest.mark.parametrize("runtime", ["apptainer", "pyxis"])
def test_a_container_sees_the_run_the_data_and_the_stop_file(on_a_node, shards, tmp_path, runtime):
    keys = [f"runtime={runtime}", "image=$IMAGES/my image", 'mounts=["/a", "/b:/c:ro"]', 'options=["--more"]']
    result = on_a_node("site.python=program", *(f"site.container.{key}" for key in keys), IMAGES="/images")
    words = result.stdout.splitlines()
    if runtime == "pyxis":
        assert "--container-image=/images/my image" in words
        mounts = next(word for word in words if word.startswith("--container-mounts=")).partition("=")[2]
    else:
        assert words[words.index("exec") + 1] == "--nv"
        assert words[words.index("--more") :][1:5] == ["/images/my image", "program", "-m", "monge_dist"]
        mounts = words[words.index("--bind") + 1]
    assert "--more" in words
    needed = [f"{folder}:{folder}" for folder in (tmp_path / "local", tmp_path, shards, os.getcwd(), "/a")]
    assert sorted(mounts.split(",")) == sorted([*needed, "/b:/c:ro"])


def test_a_path_that_no_container_can_mount_is_refused(tmp_path):
    (folder := tmp_path / "a,b").mkdir()
    job = build_jobs(["shards", "build", str(folder)], BuildSpec(inputs=[str(folder)]), 1, tmp_path)[0]
    with pytest.raises(MongeError, match="cannot mount"):
        job.script(load_site("generic", ["container.image=a.sif"]))
