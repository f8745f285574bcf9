"""The records in a JSON file of captions: COCO's, Karpathy's, pandas', a list, or a mapping from file names."""

from collections.abc import Iterator
from typing import Any

from monge_dist.data.sources.caption_text import FILE_COLUMNS, caption_columns, find_column, is_photo_name, is_url

Record = dict[str, Any]


def records_in(document: Any, chosen: str | None, needs_names: bool) -> Iterator[Record]:
    """`chosen` is the caption's key, if the user gave one."""
    if not isinstance(document, dict):
        return map(as_record, document if isinstance(document, list) else [])
    lists = {key: items for key, items in document.items() if _is_list_of_records(items)}
    if "images" in lists and "annotations" in lists:
        return _joined_by_id(lists["images"], lists["annotations"])
    if isinstance(columns := document.get("columns"), list) and isinstance(rows := document.get("data"), list):
        return (dict(zip(map(str, columns), _as_list(row), strict=False)) for row in rows)
    if any(map(is_photo_name, document)):
        return _by_name(document)
    if captioned := [items for items in lists.values() if caption_columns(list(items[0]), chosen)]:
        return (as_record(item) for items in captioned for item in items)
    if keys := caption_columns(list(document), chosen):
        return _by_column(document, document[keys[0]])
    if needs_names or all(isinstance(value, dict) for value in document.values()):
        return _by_name(document)
    return iter([document])


def as_record(item: Any) -> Record:
    if isinstance(item, dict):
        return item
    cells = _as_list(item)
    names = [cell for cell in cells if isinstance(cell, str) and (is_photo_name(cell) or is_url(cell))]
    return {"caption": [cell for cell in cells if cell not in names[:1]]} | ({"image": names[0]} if names else {})


def _as_list(value: Any) -> list:
    return value if isinstance(value, list) else [value]


def _is_list_of_records(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _joined_by_id(images: list, notes: list) -> Iterator[Record]:
    key = find_column(images[0], FILE_COLUMNS) or ""
    names = {str(image.get("id")): image.get(key) for image in map(as_record, images)}
    for note in map(as_record, notes):
        yield {"file_name": names.get(str(note.get("image_id")))} | note


def _by_name(document: Record) -> Iterator[Record]:
    for name, value in document.items():
        yield {"file_name": name} | (value if isinstance(value, dict) else {"caption": value})


def _by_column(document: Record, captions: Any) -> Iterator[Record]:
    """Whole columns as lists or by row label, or else one record."""
    if isinstance(captions, dict):
        columns = {name: column for name, column in document.items() if isinstance(column, dict)}
        return ({name: column.get(label) for name, column in columns.items()} for label in captions)
    if isinstance(captions, list) and not isinstance(document.get(find_column(document, FILE_COLUMNS) or ""), str):
        lists = {name: c for name, c in document.items() if isinstance(c, list) and len(c) == len(captions)}
        return (dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True))
    return iter([document])
