"""From whatever a row gives as an image to a file, and from a file to its pixels."""

import base64
import binascii
import io
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import attrs
import fsspec
import xxhash

from crosstune.config.secrets import without_secrets
from crosstune.data.formats.cells import brief
from crosstune.data.formats.rows import folded
from crosstune.data.samples import Image, PlacedImage
from crosstune.errors import RowError

MAX_PIXELS = 2**27
MAX_BYTES = 2**28
FETCH_SECONDS = 60
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA")
_WEB = ("http://", "https://")
_BYTES_KEYS = ("bytes", "data", "base64")
_PLACE_KEYS = ("image", "image_url", "source", "url", "path", "file_uri", "fileuri")

Source = str | bytes
"""A path or a URL, or else the file itself."""


def source_of(given: Any, folder: str = "") -> Source:
    """For a path, a URL, bytes, a PIL image, or an object that holds one, as providers and `datasets` do."""
    if isinstance(given, Mapping):
        fields = folded(given)
        if content := next((fields[key] for key in _BYTES_KEYS if fields.get(key)), None):
            return _from_base64(content) if isinstance(content, str) else source_of(content)
        if key := next((key for key in _PLACE_KEYS if key in fields), None):
            return source_of(fields[key], folder)
    elif isinstance(given, bytes | bytearray):
        return bytes(given)
    elif hasattr(given, "getexif"):
        return _as_png(given)
    elif isinstance(given, str | os.PathLike) and (place := os.fspath(given).strip()):
        if place.startswith("data:"):
            return _from_base64(place.partition(",")[2])
        place = os.path.expanduser(place.removeprefix("file://"))  # noqa: PTH111 - it may be a URL
        if "://" in place:
            return place
        return (
            f"{folder}/{place}"
            if "://" in folder and place[0] != "/"
            else str(Path(folder, place).absolute())
        )
    raise RowError(f"An image is a path, a URL, bytes or a PIL image, not {brief(given)}.")


def as_text(source: Source) -> str:
    """What `source_of` reads back as the same image."""
    return source if isinstance(source, str) else f"data:image/*;base64,{base64.b64encode(source).decode()}"


def placed_as_json(placed: PlacedImage) -> list[Any]:
    image, start, stop = placed
    return [attrs.asdict(image) | {"source": as_text(image.source)}, start, stop]


def placed_from_json(stored: Sequence[Any]) -> PlacedImage:
    fields, start, stop = stored
    pairs = {name: fields[name] and tuple(fields[name]) for name in ("size", "grid")}
    return PlacedImage(Image(**fields | pairs | {"source": source_of(fields["source"])}), start, stop)


def name_of(source: Source) -> str:
    return (
        f"The image {without_secrets(source[:300])}" if isinstance(source, str) else "An image inside the row"
    )


def is_on_web(source: Source) -> bool:
    return isinstance(source, str) and source.lower().startswith(_WEB)


def is_elsewhere(source: Source, folder: str) -> bool:
    """Whether it is a URL that the row chose, and not a file in the bucket `folder` that the user named."""
    if not isinstance(source, str) or "://" not in source:
        return False
    return is_on_web(source) or not source.startswith(f"{folder}/") or source.count("://") > 1


def read(source: Source) -> bytes:
    if isinstance(source, bytes):
        return source
    try:
        content = _fetch(source) if is_on_web(source) else _read_file(source)
    except FileNotFoundError:
        where = "" if "://" in source else " Paths start at the data file's folder, or at `image_folder`."
        raise RowError(f"{name_of(source)} does not exist.{where}") from None
    except Exception as error:  # Each file system has kinds of its own.
        raise RowError(f"{name_of(source)} can't be read ({type(error).__name__}).") from error
    if len(content) > MAX_BYTES:
        raise RowError(f"{name_of(source)} is over the limit of {MAX_BYTES:,} bytes. Scale it down.")
    return content


def key_of(content: bytes) -> int:
    return -1 - (xxhash.xxh3_64_intdigest(content) >> 1)


def stamp(path: str) -> Any:
    """Something cheap that changes when the file does, or comes to exist."""
    try:
        filesystem, own = _filesystem(path)
        found = filesystem.info(own)
    except (OSError, ValueError, ImportError):
        return None
    return [str(found.get(key)) for key in ("size", "mtime", "created", "ETag", "etag")]


def decode(content: bytes, name: str) -> Any:
    """A PIL image, upright and in RGB, exactly as a processor loads a file."""
    from PIL import Image as Pillow
    from transformers.image_utils import load_image

    with _decoding(name), Pillow.open(io.BytesIO(content)) as image:
        if image.width * image.height > MAX_PIXELS:
            raise Pillow.DecompressionBombError
        return load_image(image)


@contextmanager
def _decoding(name: str) -> Iterator[None]:
    from PIL import Image as Pillow
    from PIL import UnidentifiedImageError

    # We have a limit of our own.
    warnings.filterwarnings("ignore", category=Pillow.DecompressionBombWarning)
    try:
        yield
    except Pillow.DecompressionBombError:
        raise RowError(f"{name} is over the limit of {MAX_PIXELS:,} pixels. Scale it down.") from None
    except UnidentifiedImageError:
        raise RowError(f"{name} is in no format that Pillow reads. Save it as PNG or JPEG.") from None
    except MemoryError:
        raise
    except Exception as error:  # Each decoder has kinds of its own.
        raise RowError(f"{name} is damaged: {error}.") from error


def _filesystem(path: str) -> Any:
    return fsspec.url_to_fs(path) if "://" in path else (fsspec.filesystem("file"), path)


def _read_file(path: str) -> bytes:
    filesystem, own = _filesystem(path)
    with filesystem.open(own, "rb") as file:
        return bytes(file.read(min(filesystem.size(own), MAX_BYTES + 1)))


def _fetch(url: str) -> bytes:
    from urllib.request import urlopen

    with urlopen(url, timeout=FETCH_SECONDS) as response:
        return bytes(response.read(MAX_BYTES + 1))


def _from_base64(text: str) -> bytes:
    try:
        return base64.b64decode(text)
    except (binascii.Error, ValueError) as error:
        raise RowError(f"The image {brief(text)} is not valid base64: {error}.") from None


def _as_png(image: Any) -> bytes:
    """Without loss, and with its rotation applied."""
    from PIL import ImageOps

    with _decoding(name_of(getattr(image, "filename", "") or b"")):
        upright, file = ImageOps.exif_transpose(image), io.BytesIO()
        upright = upright if upright.mode in _PNG_MODES else upright.convert("RGB")
        upright.save(file, "PNG", compress_level=1, icc_profile=None)
    return file.getvalue()
