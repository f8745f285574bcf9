"""What `shards build` is asked for. A build recipe in `shards/` holds the same keys."""

from typing import Literal, Self

from pydantic import Field, model_validator

from monge_dist.config.specs import FieldNames, Spec


class BuildSpec(Spec):
    inputs: list[str] = []
    test: list[str] = []
    text_emb: str | None = None
    captions: str | None = None
    image_emb: str | None = None
    unpaired: bool = False
    fields: FieldNames = FieldNames()
    clip: str | None = None
    pretrained: str | None = None
    tokens: Literal["encodings", "ids", "none"] | None = None
    pixels: int | None = Field(None, ge=8, le=1024, multiple_of=4)
    grey: bool = False
    held_out: int | None = Field(None, ge=0)
    seed: int = Field(0, ge=0, lt=2**32)

    @model_validator(mode="after")
    def _options_agree(self) -> Self:
        has_text = bool(self.text_emb or self.captions)
        if bool(self.inputs) == bool(self.image_emb) or (self.image_emb and not has_text):
            raise ValueError("give either INPUT, or --image-emb with --text-emb or --captions")
        if self.unpaired and (self.held_out or not has_text):
            raise ValueError(
                "--unpaired needs the texts as --captions or --text-emb, and leaves no pairs for --held-out"
            )
        if self.inputs and self.text_emb and not self.unpaired:
            raise ValueError("--text-emb cannot be paired with INPUT; pass --unpaired")
        if self.test and self.held_out is not None:
            raise ValueError("--test gives the held-out pairs, so leave out --held-out")
        if self.pixels and (has_text or self.clip or self.tokens):
            raise ValueError("--pixels takes images alone, and no CLIP model")
        if self.grey and not self.pixels:
            raise ValueError("--grey needs --pixels")
        return self
