"""The text-to-image pipeline in miniature, on files that ship with the package."""

from pathlib import Path

from monge_dist.config.recipe import TextToImageRecipe
from monge_dist.core.ragged import concatenate
from monge_dist.data.shard_reader import ShardSet
from monge_dist.evaluation.shapes import shows
from monge_dist.run.export import ExportedMap
from monge_dist.run.folder import RunFolder
from monge_dist.run.pictures import picture_paths, picture_source
from monge_dist.tasks.text_to_image import map_captions


def draw_held_out_captions(folder: RunFolder) -> tuple[list[Path], int]:
    """Decode every held-out caption. Returns the files, and how many show the caption's colour and shape."""
    recipe, exported = folder.read_recipe(), ExportedMap(folder.path)
    assert isinstance(recipe, TextToImageRecipe)
    pairs = concatenate(list(ShardSet(recipe.data.shards).part("test").blocks()))
    captions = list(pairs["caption"])  # type: ignore[arg-type]
    pictures = picture_source(recipe, exported.description, None)
    paths = picture_paths(folder.path / "pictures", captions, pictures.label)
    paths[0].parent.mkdir(exist_ok=True)
    right = 0
    for caption, path, picture in zip(captions, paths, pictures(map_captions(exported.module, [pairs])), strict=True):
        picture.save(path)
        right += shows(picture, caption)
    return paths, right
