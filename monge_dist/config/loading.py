"""From a TOML file and `key=value` words to a checked recipe, and back."""

import tomllib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import tomli_w
from pydantic import BaseModel, ValidationError

from monge_dist.config.errors import MongeError, redact, suggestion
from monge_dist.config.paths import read_toml, shipped_folder
from monge_dist.config.recipe import RECIPE_TYPES, Recipe
from monge_dist.config.scaling import LR_EXPONENT, raised_rates

Model = TypeVar("Model", bound=BaseModel)


def find_file(name: str, folder: str) -> Path:
    """A path, or the name of a TOML file in one of the project's folders."""
    path, shipped = Path(name), shipped_folder(folder)
    if path.is_file():
        return path
    if str(path.parent) in (".", folder) and (found := shipped / f"{path.name.removesuffix('.toml')}.toml").is_file():
        return found
    names = sorted(file.stem for file in shipped.glob("*.toml"))
    raise MongeError(f"{name} is no file, and {folder}/ has none of that name; {suggestion(path.stem, names)}")


def load_recipe(name: str, overrides: Sequence[str] = ()) -> Recipe:
    stated = stated_values(overrides)
    recipe = parse_recipe(override(read_toml(find_file(name, "launch")), stated))
    growth = recipe.train.batch / (recipe.train.base_batch or recipe.train.batch)
    return with_values(recipe, raised_rates(recipe, stated, growth**LR_EXPONENT)) if growth > 1 else recipe


def with_values(recipe: Recipe, values: Mapping[str, Any]) -> Recipe:
    return parse_recipe(override(recipe.model_dump(exclude_unset=True), values))


def stated_values(overrides: Sequence[str]) -> dict[str, Any]:
    """By dotted key."""
    return dict(flatten(parse_overrides(overrides)))


def parse_overrides(words: Sequence[str]) -> dict[str, Any]:
    """A value is TOML where it parses as TOML, and text otherwise."""
    values = {}
    for word in words:
        key, equals, text = word.partition("=")
        if not equals:
            raise MongeError(f"expected key=value, not {word!r}")
        try:
            value = tomllib.loads(f"value = {text}")["value"]
        except tomllib.TOMLDecodeError:
            value = text
        values[key.strip()] = value if isinstance(value, int | float | str | list | dict) else text
    return values


def override(tables: dict[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    for key, value in flatten(values):
        *parents, leaf = key.split(".")
        table = tables
        for parent in parents:
            table = table.setdefault(parent, {})
            if not isinstance(table, dict):
                raise MongeError(f"unknown key {key}: {parent} is not a table")
        table[leaf] = value
    return tables


def parse_recipe(tables: dict[str, Any]) -> Recipe:
    task = str(tables.get("task", ""))
    if task not in RECIPE_TYPES:
        raise MongeError(f"the recipe's task is {task or 'not set'}; {suggestion(task, list(RECIPE_TYPES))}")
    return parse(RECIPE_TYPES[task], {"data": {}} | tables)


def parse(model: type[Model], tables: dict[str, Any]) -> Model:
    try:
        return model.model_validate(tables)
    except ValidationError as error:
        raise MongeError("; ".join(_explain(fault, model) for fault in error.errors())) from error


def _explain(fault: Any, model: type[BaseModel]) -> str:
    key = ".".join(map(str, fault["loc"]))
    if fault["type"] == "extra_forbidden":
        key = next(flatten({key: fault["input"]}), (key,))[0]
        return f"unknown key {key}; {suggestion(key, list(keys_of(model)))}"
    if fault["type"] == "missing":
        return f"{key} is not set; add {key}=..."
    message = fault["msg"].removeprefix("Value error, ")
    return f"{key}={fault['input']!r}: {message[0].lower()}{message[1:]}" if key else message


def keys_of(model: type[BaseModel], prefix: str = "") -> dict[str, Any]:
    """The pydantic field of every dotted key."""
    keys: dict[str, Any] = {}
    for name, field in model.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            keys |= keys_of(field.annotation, f"{prefix}{name}.")
        else:
            keys[prefix + name] = field
    return keys


def flatten(tables: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in tables.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def public_values(recipe: Recipe) -> dict[str, Any]:
    """Every key that is set, with no credentials in it."""
    values = flatten(recipe.model_dump(mode="json", exclude_none=True))
    return {key: _without_credentials(value) for key, value in values}


def _without_credentials(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_without_credentials, value))
    return redact(value) if isinstance(value, str) else value


def to_toml(recipe: Recipe) -> str:
    return tomli_w.dumps(override({}, public_values(recipe)))
