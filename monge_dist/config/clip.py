"""The identity of a CLIP model."""

from pydantic import BaseModel

DEFAULT_CLIP = "ViT-L-14-quickgelu"


class ClipId(BaseModel, frozen=True):
    """An open_clip architecture and its weights. `hf-hub:` and `local-dir:` names carry their own weights."""

    name: str
    pretrained: str | None = None

    def __str__(self) -> str:
        return f"{self.name} ({self.pretrained})" if self.pretrained else self.name


def names_file(pretrained: str | None) -> bool:
    return bool(set(pretrained or "") & set("/."))  # no tag has either
