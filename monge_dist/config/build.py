"""What `shards build` is asked for. A build recipe in `shards/` holds the same keys."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from monge_dist.config.specs import FieldNames, Spec

Name = Annotated[str, Field(min_length=1)]  # a shell variable that is not set gives an empty one


class BuildSpec(Spec):
    inputs: list[Name] = []
    test: list[Name] = []
    text_emb: Name | None = None
    captions: Name | None = None
    image_emb: Name | None = None
    unpaired: bool = False
    fields: FieldNames = FieldNames()
    clip: Name | None = None
    pretrained: Name | None = None
    tokens: Literal["encodings", "ids", "none"] | None = None
    pixels: int | None = Field(None, ge=8, le=1024, multiple_of=4)
    grey: bool = False
    held_out: int | None = Field(None, ge=0)
    pairs: int = Field(0, ge=0, lt=2**48)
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
        if self.pairs and (self.unpaired or self.pixels):
            raise ValueError("--pairs needs images with their captions, and goes with neither --unpaired nor --pixels")
        if self.unpaired and self.seed:
            raise ValueError("--unpaired splits nothing, so leave out --seed")
        named = self.fields.model_fields_set
        if self.pixels and (has_text or self.clip or self.pretrained or self.tokens or named - {"image"}):
            raise ValueError("--pixels takes images alone, and no CLIP model, captions or tokens")
        if self.pretrained and (self.clip or "").startswith(("hf-hub:", "local-dir:")):
            raise ValueError("this --clip brings its own weights, so leave out --pretrained")
        read = {"caption"} if self.captions else set()
        read |= set(FieldNames.model_fields) if self.test or not has_text else {"image"} if self.inputs else set()
        if unread := named - read:
            raise ValueError(
                f"--field {min(unread)} names a part of INPUT that these options do not read; leave it out"
            )
        if "tokens" in named and self.tokens in ("ids", "none"):
            raise ValueError(f"--tokens {self.tokens} keeps no stored encodings, so leave out --field tokens")
        if self.grey and not self.pixels:
            raise ValueError("--grey needs --pixels")
        return self
