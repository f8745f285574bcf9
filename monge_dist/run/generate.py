"""From captions to pictures."""

from collections.abc import Sequence
from pathlib import Path

from monge_dist.config.errors import MongeError
from monge_dist.config.recipe import TextToImageRecipe
from monge_dist.core.hardware import default_device
from monge_dist.networks.clip import ClipEncoder
from monge_dist.run.export import ExportedMap
from monge_dist.run.folder import RunFolder
from monge_dist.run.pictures import picture_paths, picture_source
from monge_dist.tasks.text_to_image import map_captions, text_fields


def generate(folder: RunFolder, captions: Sequence[str], out: Path, decoder: str | None, seed: int) -> list[Path]:
    """Pictures that are already in `out` stay: the new ones are numbered after them."""
    recipe, exported = folder.read_recipe(), ExportedMap(folder.path)
    if not isinstance(recipe, TextToImageRecipe) or exported.description.clip is None:
        raise MongeError(
            f"{folder.path} does not name a CLIP model to encode captions with; "
            "build its shards with --clip, or use `apply` on stored embeddings"
        )
    if not all(caption.strip() for caption in captions):
        raise MongeError("a caption is empty")
    pictures = picture_source(recipe, exported.description, decoder)
    encoded = ClipEncoder(exported.description.clip).encode_captions(captions)
    rows = {field: encoded[field] for field in text_fields(exported.description)}
    embeddings = map_captions(exported.module.to(default_device()), [rows])

    out.mkdir(parents=True, exist_ok=True)
    taken = [int(number) for file in out.glob("*-*.png") if (number := file.name.partition("-")[0]).isdecimal()]
    paths = picture_paths(out, captions, pictures.label, first=max(taken, default=-1) + 1)
    for path, picture in zip(paths, pictures(embeddings, seed), strict=True):
        picture.save(path)
    return paths
