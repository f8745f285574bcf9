"""What a run needs later is checked first. The hub is a server on loopback, and its cache a temporary folder."""

import hashlib
import json
import os
import shutil
import socket
import subprocess
import sys
import threading
import tomllib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest
import torch

from monge_dist import MongeError
from monge_dist.config.clip import ClipId
from monge_dist.config.loading import load_recipe
from monge_dist.config.specs import DecoderSpec
from monge_dist.launch import needs, room
from monge_dist.nn.images import ImagePotential, Inpainter
from monge_dist.pretrained import metric_files
from monge_dist.pretrained.clip_files import clip_weights
from monge_dist.pretrained.decoder_files import DecoderFiles
from tests import tiny_pipelines
from tests.support import ON_CPU, PROGRAM, ROOT, encoded, photo, run_process, tiny, write_tar

COMMIT = "a" * 40


class Hub(BaseHTTPRequestHandler):
    """Serves each folder OWNER/NAME below `server.folder` as a model."""

    def do_GET(self):
        parts = urlsplit(self.path).path.strip("/").split("/")
        is_api = parts[0] == "api"
        name, rest = ("/".join(parts[2:4]), parts[4:]) if is_api else ("/".join(parts[:2]), parts[4:])
        folder = self.server.folder / name
        files = {str(f.relative_to(folder)): f.read_bytes() for f in folder.rglob("*") if name and f.is_file()}
        content = files.get("/".join(rest))
        if is_api and files:
            tree = [{"type": "file", "path": f, "size": len(c), "oid": etag(c)} for f, c in files.items()]
            model = {"id": name, "sha": COMMIT, "siblings": [{"rfilename": file} for file in files]}
            content = json.dumps(tree if rest[:1] == ["tree"] else model).encode()
        self.send_response(404 if content is None else 200)
        headers = {"X-Error-Code": "EntryNotFound"} if content is None else {"ETag": etag(content)}
        for header in (headers | {"X-Repo-Commit": COMMIT, "Content-Length": len(content or b"")}).items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(content if content and self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


def etag(content):
    return hashlib.sha1(content).hexdigest()


@pytest.fixture
def hub(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.url = tmp_path / "hub", f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def empty_cache(monkeypatch, tmp_path):
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))


def photo_tar(folder):
    members = {}
    for number in range(50):
        members |= {f"{number}.jpg": encoded(photo(number)), f"{number}.txt": f"photo {number}".encode()}
    return write_tar(folder / "a.tar", members)


@pytest.fixture
def decoder(tmp_path):
    """Stable unCLIP's files, and shards of its width."""
    from benchmarks.synthetic import write_synthetic_shards

    tiny_pipelines.saved(tiny_pipelines.stable_unclip, folder := tmp_path / "decoder")
    write_synthetic_shards(tmp_path / "shards", rows=100, width=tiny_pipelines.WIDTH, pairs=8)
    settings = tiny(tmp_path / "shards", f"decoder.name={folder}", "decoder.same_clip=true")
    return SimpleNamespace(folder=folder, words=["products", "--out", tmp_path / "run", *settings])


@pytest.mark.usefixtures("empty_cache")
@pytest.mark.parametrize("command", [["train"], ["submit", "--dry-run"]])
def test_a_decoder_with_missing_or_cut_files_is_refused_first(cli, decoder, tmp_path, command):
    weights = decoder.folder / "unet/diffusion_pytorch_model.safetensors"
    weights.write_bytes((whole := weights.read_bytes())[:-9])
    assert f"{weights} is cut short" in cli(*command, *decoder.words, fails=True)
    weights.rename(weights.with_suffix(".fp16.safetensors"))
    assert "unet has no weights" in cli(*command, *decoder.words, fails=True)
    weights.write_bytes(whole)
    shutil.rmtree(decoder.folder / "tokenizer")
    assert "tokenizer is missing" in cli(*command, *decoder.words, fails=True)
    assert "monge-dist download" in cli(*command, *decoder.words, "decoder.name=someone/decoder", fails=True)
    assert not (tmp_path / "run").exists()


@pytest.mark.usefixtures("empty_cache")
def test_only_what_the_jobs_will_load_is_asked_for(cli, decoder):
    shutil.rmtree(decoder.folder / "vae")
    unseen = [*decoder.words, "log.pictures=false"]
    assert "vae is missing" in cli("submit", *unseen, "--dry-run", fails=True)
    assert "#SBATCH" in cli("submit", *unseen, "--dry-run", "--no-evaluate")
    assert "finished" in cli("train", *unseen)
    assert "vae is missing" in cli("evaluate", decoder.words[2], fails=True)


@pytest.mark.usefixtures("empty_cache")
def test_a_metric_without_weights_is_announced_and_refuses_nothing(decoder, tmp_path, capsys):
    def notes(*more, evaluates):
        recipe = load_recipe("products", [*decoder.words[3:], *more])
        needs.check_needs(recipe, needs.RunFolder(tmp_path / "run"), evaluates)
        return capsys.readouterr().err

    capsys.readouterr()
    assert notes(evaluates=False) == notes("evaluate.images=0", evaluates=True) == ""
    for said in (notes(evaluates=True), notes("log.images=8", evaluates=False)):
        assert all(word in said for word in ("frechet_dinov2 may not", "fid and kid may not", "monge-dist download"))


@pytest.mark.usefixtures("empty_cache")
def test_token_ids_need_their_clip_model(cli, tiny_clip, tmp_path):
    clip = shutil.copytree(tiny_clip.removeprefix("local-dir:"), tmp_path / "clip")
    build = ["shards", "build", photo_tar(tmp_path), "--tokens", "ids", "--out", tmp_path / "shards"]
    assert "`monge-dist download --clip ViT-B-32-quickgelu --pretrained openai`" in cli(
        *build, "--clip", "ViT-B-32", fails=True
    )
    queued = ["--site", "generic", "--logs", tmp_path / "logs"]
    assert "monge-dist download --clip" in cli(*build, "--clip", "ViT-B-32", *queued, fails=True)
    assert not (tmp_path / "shards").exists()
    cli(*build, "--clip", f"local-dir:{clip}")
    (clip / "open_clip_model.safetensors").unlink()
    words = ["products", "--out", tmp_path / "run", *tiny(tmp_path / "shards")]
    assert "cannot use the CLIP model" in cli("submit", *words, "--dry-run", fails=True)
    assert "cannot use the CLIP model" in cli("train", *words, fails=True)
    assert "#SBATCH" in cli("submit", *words, "--dry-run", "map.kind=mlp")


def test_a_cut_torch_file_is_found(tmp_path):
    torch.save({"weight": torch.zeros(100)}, file := tmp_path / "clip.pt")
    (weights := clip_weights(ClipId(name="ViT-B-32", pretrained=str(file)))).check()
    file.write_bytes(file.read_bytes()[:-30])
    with pytest.raises(MongeError, match="cut short"):
        weights.check()


def test_after_one_download_a_node_without_network_runs_everything(cli, hub, tiny_clip, tmp_path):
    tiny_pipelines.saved(tiny_pipelines.kandinsky_2_2, hub.folder / "our/decoder")
    tiny_pipelines.saved_dinov2(hub.folder / "our/dinov2")
    shutil.copytree(tiny_clip.removeprefix("local-dir:"), hub.folder / "our/clip")
    cli("shards", "build", photo_tar(tmp_path), "--tokens", "ids", "--out", tmp_path / "shards", "--clip", tiny_clip)
    manifest = tmp_path / "shards/manifest.json"
    manifest.write_text(manifest.read_text().replace(tiny_clip, "hf-hub:our/clip"))
    (inception := tmp_path / "inception.pth").write_bytes(b"the user's own")
    keys = ["decoder.name=our/decoder", "decoder.steps=1", "decoder.size=16", "evaluate.dinov2=our/dinov2"]
    words = ["products", *tiny(tmp_path / "shards", *keys, "log.images=2", f"evaluate.inception={inception}")]
    cache = {"HF_HUB_CACHE": str(tmp_path / "cache"), "HF_HUB_DISABLE_XET": "1", "no_proxy": "127.0.0.1"}
    login = ON_CPU | cache | {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0"}

    refusal = run_process(*PROGRAM, "submit", *words, "--out", tmp_path / "run", "--dry-run", env=login, check=False)
    assert "error: the CLIP model hf-hub:our/clip has not been downloaded" in refusal
    (site := tmp_path / "site.toml").write_text(f"[environment]\nHF_HUB_OFFLINE='1'\nHF_HUB_CACHE='{tmp_path}/nodes'")
    assert run_process(*PROGRAM, "download", *words, "--site", site, env=login).count("ready: ") == 4

    with socket.create_server(("127.0.0.1", 0)) as silent:  # as a firewall that drops what it gets
        node = login | {
            "HF_HUB_CACHE": f"{tmp_path}/nodes",
            "HF_ENDPOINT": f"http://127.0.0.1:{silent.getsockname()[1]}",
        }
        output = run_process(*PROGRAM, "train", *words, "--out", tmp_path / "run", env=node)
        silent.setblocking(False)
        silent.accept()[0].close()
        with pytest.raises(BlockingIOError):  # one request was waited for, and no other
            silent.accept()
    assert "finished" in output
    events = b"".join(file.read_bytes() for file in (tmp_path / "run/tensorboard").iterdir())
    assert all(tag in events for tag in (b"held_out/grid", b"held_out/clip_score", b"held_out/frechet_dinov2"))


@pytest.mark.usefixtures("empty_cache")
def test_inception_goes_to_torchs_cache_if_its_checksum_holds(hub, monkeypatch):
    from torch_fidelity.feature_extractor_inceptionv3 import URL_INCEPTION_V3

    assert metric_files.INCEPTION_URL == URL_INCEPTION_V3
    name = f"weights-{hashlib.sha256(b'right').hexdigest()[:8]}.pth"
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(metric_files, "INCEPTION_URL", f"{hub.url}/our/inception/resolve/main/{name}")
    (hub.folder / "our/inception").mkdir(parents=True)
    (hub.folder / "our/inception" / name).write_bytes(b"wrong")
    with pytest.raises(MongeError, match="cannot download Inception: invalid hash"):
        metric_files.inception_weights(None).download()
    (hub.folder / "our/inception" / name).write_bytes(b"right")
    metric_files.inception_weights(None).download()
    assert os.listdir(f"{torch.hub.get_dir()}/checkpoints") == [name]


@pytest.mark.usefixtures("openai_clip")
def test_download_finds_a_published_clip_model(cli):
    assert cli("download", "--clip", "ViT-B-32") == "ready: the CLIP model ViT-B-32-quickgelu (openai)\n"


@pytest.mark.usefixtures("empty_cache")
def test_download_takes_a_run_folder_and_says_what_it_cannot_get(cli, decoder, tmp_path):
    assert "name a recipe" in cli("download", fails=True)
    assert "not a run folder" in cli("download", tmp_path / "shards", fails=True)
    assert "nothing to download" in cli("download", "gaussians")
    cli("train", *decoder.words, "log.pictures=false")
    faults = cli("download", tmp_path / "run", f"evaluate.inception={tmp_path / 'absent'}", fails=True)
    assert all(fault in faults for fault in ("cannot download DINOv2", "cannot use Inception"))


@pytest.mark.usefixtures("empty_cache")
def test_a_withdrawn_decoder_names_its_copy():
    with pytest.raises(MongeError, match=r"copy at sd2-community/stable-diffusion-2-1-unclip-small$"):
        DecoderFiles.find(DecoderSpec(name="stabilityai/stable-diffusion-2-1-unclip-small"), None, 768)


def test_a_run_without_room_for_its_checkpoints_is_refused(cli, monkeypatch, shards, tmp_path):
    words = ["products", "--out", tmp_path / "run", *tiny(shards, "checkpoint.every=1", "train.steps=5")]
    size = room.checkpoint_bytes(load_recipe("products", words[3:]), (16, 16))
    disk = SimpleNamespace(total=10**12, free=4 * size)
    monkeypatch.setattr(room.shutil, "disk_usage", lambda _: disk)
    assert "lower checkpoint.keep" in cli("submit", *words, "--dry-run", fails=True)
    assert "lower checkpoint.keep" in cli("train", *words, fails=True)
    assert not (tmp_path / "run").exists()
    assert "finished" in cli("train", *words, "checkpoint.keep=1")
    assert "resumed" in cli("train", *words, "train.steps=6")  # what the run has written counts as its room


@pytest.mark.parametrize("name", ["products", "embeddings", "cc3m", "two_way", "saddle"])
def test_the_estimate_is_near_a_real_checkpoints_size(cli, tmp_path, name):
    from benchmarks.synthetic import write_synthetic_shards

    short = ["train.steps=1", "train.batch=16", "map.updates=1", "engine.kind=single", "engine.precision=fp32"]
    if name in ("two_way", "saddle"):
        widths, words = (2, 2), ["gaussians", f"objective={name}", "map.kind=mlp", "map.width=128"]
        words += ["start.kind=gaussian", "optimizer.kind=adamw"]
    else:
        write_synthetic_shards(tmp_path / "shards", rows=100, width=96, pairs=0)
        widths, words = (96, 96), [name, f"data.shards={tmp_path / 'shards'}", "map.width=256", "potential.width=256"]
    cli("train", *words, *short, "--out", tmp_path / "run")
    (saved,) = (tmp_path / "run/checkpoints").iterdir()
    estimate = room.checkpoint_bytes(load_recipe(words[0], [*words[1:], *short]), widths)
    assert estimate == pytest.approx(saved.stat().st_size, rel=0.25)


def test_the_estimate_counts_the_image_networks():
    recipe = load_recipe("celeba_128", ["data.shards=unused"])
    networks = torch.nn.ModuleList([Inpainter(recipe.map, 3), ImagePotential(recipe.potential, 3, 128)])
    weights = sum(parameter.numel() for parameter in networks.parameters())
    assert room.checkpoint_bytes(recipe, (3, 3)) == pytest.approx(20 * weights, rel=0.1)


def test_a_deepspeed_outside_the_declared_range_is_refused(cli, monkeypatch, shards, tmp_path):
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert f"deepspeed{needs.DEEPSPEED_VERSIONS}" in declared
    monkeypatch.setattr(needs, "metadata", SimpleNamespace(version=lambda _: "0.21.0"))
    words = ["train", "products", "--out", tmp_path, *tiny(shards)]
    assert "and 0.21.0 is installed" in cli(*words, "engine.kind=deepspeed", fails=True)
    assert "finished" in cli(*words)


def test_the_checks_of_a_dry_run_import_no_torch(decoder, tmp_path):
    script = "import sys; sys.modules['torch'] = None; from monge_dist.cli.app import main; main()"
    command = [sys.executable, "-c", script, "submit", *map(str, decoder.words), "--dry-run"]
    ended = subprocess.run(command, capture_output=True, text=True, env=ON_CPU | {"HF_HUB_OFFLINE": "1"})
    assert ended.returncode == 0, ended.stderr
