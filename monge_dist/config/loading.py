"""From a TOML file and `key=value` words to a checked recipe, and back."""

import re
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import tomli_w
from pydantic import BaseModel, ValidationError

from monge_dist.config.choices import as_listed
from monge_dist.config.errors import MongeError, public_urls, suggestion
from monge_dist.config.paths import read_toml, shipped_folder
from monge_dist.config.recipe import RECIPE_TYPES, Recipe
from monge_dist.config.scaling import LR_EXPONENT, raised_rates
from monge_dist.config.trust import asked

Model = TypeVar("Model", bound=BaseModel)
_UP_TO_A_VARIABLE = re.compile(r"^.*?(environment\.|$)", re.IGNORECASE)


def find_file(name: str, folder: str) -> Path:
    """A path, or the name of a TOML file in one of the project's folders."""
    path, shipped = Path(name), shipped_folder(folder)
    if path.is_file():
        return path
    names = sorted(file.stem for file in shipped.glob("*.toml"))
    stem = as_listed(path.name.lower().removesuffix(".toml"), names)
    if str(path.parent) in (".", folder) and stem in names:
        return shipped / f"{stem}.toml"
    raise MongeError(f"{name} is no file, and {folder}/ has none of that name; {suggestion(path.stem, names)}")


def load_recipe(name: str, overrides: Sequence[str] = ()) -> Recipe:
    stated = stated_values(overrides)
    recipe = parse_recipe(asked(override(read_toml(find_file(name, "launch")), stated)))
    growth = recipe.train.batch / (recipe.train.base_batch or recipe.train.batch)
    return with_values(recipe, raised_rates(recipe, stated, growth**LR_EXPONENT)) if growth > 1 else recipe


def with_values(recipe: Recipe, values: Mapping[str, Any]) -> Recipe:
    return parse_recipe(override(recipe.model_dump(exclude_unset=True), values))


def stated_values(overrides: Sequence[str]) -> dict[str, Any]:
    """By dotted key."""
    return dict(flatten(parse_overrides(overrides)))


def parse_overrides(words: Sequence[str]) -> dict[str, Any]:
    """A value is TOML where it parses as TOML, and text otherwise. Keys are lower case, but for a variable's name."""
    values = {}
    for word in words:
        key, equals, text = word.partition("=")
        if not (equals and key.strip()):
            raise MongeError(f"expected key=value, with no space round the sign, not {word!r}")
        if not _is_unicode(word):
            raise MongeError(f"{key!r} has bytes that are not UTF-8")
        values[_UP_TO_A_VARIABLE.sub(lambda found: found[0].lower(), key.strip())] = _value_of(text)
    return values


def _is_unicode(word: str) -> bool:
    return word.encode(errors="replace").decode() == word


def _value_of(text: str) -> Any:
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except (ValueError, RecursionError):
        return text
    if type(value) in (int, float) and str(value) != text:
        # A key that takes text gets what was typed: 1.10 and 1e5 may be a version and a password.
        return type("Number", (type(value),), {"__str__": lambda _: text})(value)
    return value if isinstance(value, int | float | str | list | dict) else text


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
    task = as_listed(str(tables.get("task", "")), RECIPE_TYPES)
    if task not in RECIPE_TYPES:
        raise MongeError(f"the recipe's task is {task or 'not set'}; {suggestion(task, list(RECIPE_TYPES))}")
    return parse(RECIPE_TYPES[task], {"data": {}} | tables)


def parse(model: type[Model], tables: dict[str, Any], shows_values: bool = True) -> Model:
    try:
        return model.model_validate(tables)
    except ValidationError as error:
        keys = keys_of(model)
        by_key = dict(_explain(fault, keys, shows_values) for fault in reversed(error.errors()))
        raise MongeError("; ".join(reversed(by_key.values()))) from None


def _explain(fault: Any, keys: dict[str, Any], shows_values: bool) -> tuple[str, str]:
    """The key, and its fault."""
    key, value = ".".join(map(str, fault["loc"])).removesuffix(".[key]"), fault["input"]
    if fault["type"] == "extra_forbidden":
        key = next(flatten({key: value}), (key,))[0]
        if key.startswith("site."):
            return key, f"{key} is a key of a site profile, which only `submit` and `download` take"
        return key, f"unknown key {key}; {suggestion(key, list(keys))}"
    # Past a key, pydantic names each member of its union. A table of free keys has no union but in its values.
    key = re.sub(r"\.(function-|constrained-|literal\[|list\[|(bool|str)$).*", "", key)
    if fault["type"] == "missing" and not isinstance(fault["loc"][-1], int):
        return key, f"{key} is not set; add {key}=..."
    if fault["type"] == "model_type":
        inner = next(name for name in [*keys, f"{key}.KEY"] if name.startswith(f"{key}."))
        return key, f"{key} is a table; set its keys, as in {inner}=..."
    message = fault["msg"].removeprefix("Value error, ")
    if fault["type"] in ("list_type", "tuple_type"):
        message = f"it takes a list, as in '{key}=[..., ...]'"
    elif fault["type"] == "string_pattern_mismatch":
        examples = keys[key].examples if key in keys else None
        message = f"spell it like {' or '.join(examples)}" if examples else "it is not a valid name"
    shown = f"{key}={value!r}" if shows_values and not isinstance(value, dict) else key
    return key, f"{shown}: {message[0].lower()}{message[1:]}" if key else message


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
    return public_urls(value) if isinstance(value, str) else value


def to_toml(recipe: Recipe) -> str:
    return tomli_w.dumps(override({"task": recipe.task}, public_values(recipe)))
