"""From captions to pictures."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from monge_dist.apps.text_to_image.pictures import DecodedPictures, NearestPictures, Pictures, picture_paths
from monge_dist.config.errors import MongeError
from monge_dist.config.paths import local_path
from monge_dist.config.recipe import TextToImageRecipe
from monge_dist.core.hardware import default_device
from monge_dist.launch.folder import RunFolder
from monge_dist.launch.map_files import open_map
from monge_dist.launch.preflight import open_encodings
from monge_dist.launch.reuse import recipe_for_use, stated_network
from monge_dist.pretrained.clip_files import require_clip


def generate(folder: RunFolder, captions: Sequence[str], out: Path, overrides: Mapping[str, Any]) -> list[Path]:
    """Pictures that are already in `out` stay: the new ones are numbered after them."""
    if (out := Path(local_path(out))).is_file():
        raise MongeError(f"{out} is a file; --out must name a folder")
    recipe, device = recipe_for_use(folder, overrides), default_device()
    transport = open_map(folder.path, {"map": stated_network(recipe)}).to(device)
    if not isinstance(recipe, TextToImageRecipe):
        raise MongeError(f"{folder.path} is a run of the task {recipe.task}, which reads no captions; use `apply`")
    if transport.description.clip is None:
        raise MongeError(
            f"{folder.path} does not name a CLIP model to encode captions with; "
            "use `apply` on stored embeddings, or build shards with --clip and train a new run on them"
        )
    if not (captions and all(caption.strip() for caption in captions)):
        raise MongeError("a caption is empty or missing")
    require_clip(transport.description.clip)
    spec, about = recipe.decoder, transport.description
    pictures: Pictures = (
        DecodedPictures(spec, about.clip, about.target_dim, device)
        if spec.name
        else NearestPictures(open_encodings(recipe, folder))
    )
    if spec.variety != 1 and not transport.epsilon:
        raise MongeError(f"{folder.path} is deterministic, so it has no variety to set; see the recipe `prior`")
    samples = spec.samples if spec.name or transport.epsilon else 1
    repeated = [caption for caption in captions for _ in range(samples)]
    embeddings = transport.sample(list(captions), samples, spec.seed, spec.variety).flatten(0, 1)

    out.mkdir(parents=True, exist_ok=True)
    taken = [int(number) for file in out.glob("*-*.png") if (number := file.name.partition("-")[0]).isdecimal()]
    paths = picture_paths(out, repeated, pictures.label, first=max(taken, default=-1) + 1)
    for path, picture in zip(paths, pictures(embeddings, range(spec.seed, spec.seed + len(paths))), strict=True):
        with path.open("xb") as file:  # another command may have taken the number meanwhile
            picture.save(file, "PNG")
    return paths
