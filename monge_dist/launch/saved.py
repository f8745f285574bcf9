"""The shapes of a run's small files."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

_Step = Annotated[int, Field(ge=0, strict=True)]
_Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]

Jobs = dict[Literal["train", "evaluate"], Annotated[str, Field(pattern=r"^\w+$")]]
"""slurm/jobs.json: the id of each job of the last `submit`."""


class Data(BaseModel, extra="forbid"):
    """data.json"""

    fingerprint: str


class Progress(BaseModel):
    """progress.json"""

    state: str = Field(pattern=r"^[a-z]+$")
    step: _Step
    time: float = Field(ge=0, lt=1e11)
    host: str
    samples_per_second: _Amount | None = None
    seconds_left: _Amount | None = None
    best_step: _Step | None = None


class Owner(BaseModel):
    """run.json, beside checkpoints that are kept outside their run folder."""

    folder: str
    recipe: dict[str, Any]
    fingerprint: str


class _Train(BaseModel):
    steps: _Step
    max_seconds: float | None = None


class _Checkpoint(BaseModel):
    url: str | None = Field(None, pattern=r"^[^\x00]*$")


class Outline(BaseModel):
    """recipe.toml, as far as it can be checked without the slow import of every key."""

    task: str
    train: _Train
    checkpoint: _Checkpoint = _Checkpoint()
    data: dict[str, Any] = {}
    engine: dict[str, Any] = {}
    decoder: dict[str, Any] = {}
    evaluate: dict[str, Any] = {}
