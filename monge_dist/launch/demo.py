"""The text-to-image pipeline in miniature, on files that ship with the package."""

from pathlib import Path

from monge_dist.apps.text_to_image.pictures import picture_paths, picture_source
from monge_dist.config.recipe import TextToImageRecipe
from monge_dist.core.hardware import default_device
from monge_dist.core.ragged import concatenate
from monge_dist.launch.folder import RunFolder
from monge_dist.launch.map_files import open_map
from monge_dist.launch.preflight import open_encodings
from monge_dist.metrics.shapes import shows


def draw_held_out_captions(folder: RunFolder) -> tuple[list[Path], int]:
    """Decode every held-out caption. Returns the files, and how many show the caption's colour and shape."""
    recipe, transport = folder.read_recipe(), open_map(folder.path).to(device := default_device())
    assert isinstance(recipe, TextToImageRecipe)
    shards = open_encodings(recipe, folder)
    pairs = concatenate(list(shards.part("test").blocks()))
    captions = list(pairs["caption"])  # type: ignore[arg-type]
    pictures = picture_source(recipe.decoder, shards, device)
    mapped = transport.caption_reader(shards).map(transport.drawing(seed=0), [pairs])
    paths = picture_paths(folder.path / "pictures", captions, pictures.label)
    folder.claim("pictures")
    paths[0].parent.mkdir(exist_ok=True)
    right = 0
    for caption, path, picture in zip(captions, paths, pictures(mapped, range(len(paths))), strict=True):
        picture.save(path)
        right += shows(picture, caption)
    return paths, right
