"""From the options of `shards build` to units. An option that the input cannot obey is refused."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from monge_dist.config.build import BuildSpec
from monge_dist.config.errors import MongeError
from monge_dist.core.ragged import Rows, row_count
from monge_dist.data.sources.arrays import Side, array_units
from monge_dist.data.sources.discovery import find_units
from monge_dist.data.sources.glimpse import Glimpse
from monge_dist.data.sources.samples import Reading
from monge_dist.data.sources.unit import IMAGE_SIDE, TEXT_SIDE, Tally, Unit, counting

_MOST_UNITS_SEARCHED = 16


def input_units(spec: BuildSpec) -> list[Unit]:
    unwanted = [*TEXT_SIDE, "image"] if spec.pixels else ["tokens"] * (spec.tokens in ("ids", "none"))
    table = spec.captions if spec.inputs and not spec.unpaired else None
    sides = list(filter(None, [spec.captions, spec.text_emb]))
    units = find_units(spec.inputs, Reading.of(spec.fields, TEXT_SIDE if spec.unpaired else unwanted), table, sides)
    reading, empty_rows = Reading.of(spec.fields, unwanted), Tally()
    in_order = bool(spec.text_emb) or not spec.unpaired
    texts = (
        [Side.of_captions(spec.captions, reading.caption, None if in_order else empty_rows)]
        if spec.captions and not table
        else []
    )
    texts += [Side.of_embeddings(spec.text_emb, "text")] if spec.text_emb else []
    images = [Side.of_embeddings(spec.image_emb, "image")] if spec.image_emb else []
    if spec.unpaired:
        first, *others = array_units(texts)
        units = [replace(unit, chunks=partial(_images_alone, unit)) for unit in units]
        units += [*(array_units(images) if images else ()), counting(first, empty_rows), *others]
    elif images:
        units += array_units(texts + images)
    units += [replace(unit, is_test=True) for unit in find_units(spec.test, reading)]
    # Work that was left under other options is not this build's.
    return [replace(unit, identity=f"{unit.identity} {reading} {spec.unpaired}") for unit in units]


def _images_alone(unit: Unit, skipped: Tally) -> Iterator[Rows]:
    for rows in unit.chunks(skipped):
        if rows.keys().isdisjoint(IMAGE_SIDE):
            skipped["no image"] += row_count(rows)
            continue
        skipped["text of INPUT is not used with --unpaired"] += row_count(rows) * ("text" in rows)
        yield {name: column for name, column in rows.items() if name not in TEXT_SIDE}


def glimpse_of(spec: BuildSpec, units: Sequence[Unit]) -> Glimpse:
    training, given = ([unit for unit in units if unit.is_test == is_test] for is_test in (False, True))
    glimpse = Glimpse()
    glimpse.look_at(training)
    glimpse.look_at(training[:0:-1])
    for field in sorted(spec.fields.model_fields_set):
        fields = IMAGE_SIDE if field == "image" else (field,)
        for unit in (*given[:1], *training[:: 1 + len(training) // _MOST_UNITS_SEARCHED]):
            glimpse.look_at([unit] * (not glimpse.has(*fields)))
        if not glimpse.has(*fields):
            raise MongeError(
                f"{field}={getattr(spec.fields, field)} fits nothing at the start of the input; "
                f"--field and data.fields name a file's ending, a JSON key or a column{_causes(glimpse)}"
            )
    glimpse.look_at(given)
    if given and not spec.pixels and not any(_is_paired(rows) for unit in given for rows in unit.chunks(Tally())):
        raise MongeError(
            "--test has no images with captions, and --captions is for INPUT alone; "
            "name a folder that holds its images and their table, as captions.csv, captions.json or the like"
        )
    return glimpse


def _is_paired(rows: Rows) -> bool:
    return not (rows.keys().isdisjoint(TEXT_SIDE) or rows.keys().isdisjoint(IMAGE_SIDE))


def _causes(glimpse: Glimpse) -> str:
    causes = [cause for cause, _ in (+glimpse.skipped).most_common(3)]
    return f" ({'; '.join(cause.partition(';')[0] for cause in causes)})" * bool(causes)
