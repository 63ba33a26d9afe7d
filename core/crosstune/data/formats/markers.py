"""Pairs a row's images with the places that are marked for them.

A normalised message has a `MARKER` in its `content` for each entry of its `images`. An entry that is None is
still to be filled, from the row's column.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from crosstune.data.formats.cells import is_blank, read_nested
from crosstune.errors import RowError

MARKER = "<image>"
IMAGE_COLUMNS = ("images", "image", "image_path", "image_url")


def listed(cell: Any) -> list[Any]:
    """The images in a column or a key, which holds one, a list, or a list as JSON."""
    if is_blank(cell):
        return []
    if isinstance(cell, str) and cell.lstrip().startswith("[") and cell.rstrip().endswith("]"):
        cell = read_nested(cell, "The list of images")
    return list(cell) if isinstance(cell, list | tuple) else [cell]


def column_images(row: Mapping[str, Any]) -> list[Any] | None:
    """None if the row has no column for them."""
    if not any(name in row for name in IMAGE_COLUMNS):
        return None
    found = {name: images for name in IMAGE_COLUMNS if name in row and (images := listed(row[name]))}
    if len(found) > 1:
        raise RowError(f"The row has images in both {' and '.join(found)}. Name one in `ignore_keys`.")
    return next(iter(found.values()), [])


def marked(text: str, count: int) -> str:
    """`text` with a marker for each of so many images. If it has none, they come first."""
    if (markers := text.count(MARKER)) not in (0, count):
        raise mismatch(markers, count)
    return text if markers else MARKER * count + text


def filled(messages: Sequence[Mapping[str, Any]], images: Sequence[Any] | None) -> list[Mapping[str, Any]]:
    """The messages with the row's `images` in their places. With no place marked, they come first."""
    result = [dict(message) for message in messages]
    for message in () if images is None else result:
        if message["role"] != "assistant" and "images" not in message and MARKER in message["content"]:
            message["images"] = [None] * message["content"].count(MARKER)
    entries, images = [each for message in result for each in message.get("images", ())], images or []
    places = sum(each is None for each in entries)
    request = next((message for message in result if message["role"] == "user"), None)
    if images and request and not entries:
        request["content"], request["images"] = marked(request["content"], len(images)), [None] * len(images)
    elif len(images) != places and (places or len(images) != len(entries)):  # A column may repeat the parts.
        raise mismatch(places or len(entries), len(images), images)
    waiting = iter(images)
    for message in (message for message in result if "images" in message):
        message["images"] = [next(waiting) if each is None else each for each in message["images"]]
    return list(result)


def mismatch(markers: int, count: int, images: Sequence[Any] = ()) -> RowError:
    names = ", ".join(each for each in images[:3] if isinstance(each, str) and len(each) < 300)
    return RowError(
        f"The row has {count} image{'' if count == 1 else 's'}{f' ({names})' if names else ''} and marks "
        f'{markers} place{"" if markers == 1 else "s"}. Mark each with `{MARKER}` or {{"type": "image"}}.'
    )
