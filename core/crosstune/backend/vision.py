"""What an engine gets in order to see images: their pixels, what is frozen, and a place to keep features."""

import tempfile
import threading
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import IO, Any

import attrs
import numpy as np
from numpy.typing import NDArray

from crosstune.data.images.processor import ImageProcessor
from crosstune.data.samples import Image

Pixels = dict[str, NDArray[Any]]

WORKERS, DECODED_AHEAD = 4, 8
RING_SHARE = 4
"""One part in this many of the room for features goes to the latest ones, once the rest is full."""


@attrs.define(eq=False)
class KeptFeatures:
    """The features of a frozen tower and projector, in a temporary file of a bounded size.

    Epochs go round in a cycle, in which evicting the oldest would never give a hit. So the first to come
    stay, and later ones pass through a ring, which serves an image's other uses in the same step.
    """

    capacity: int
    _file: IO[bytes] | None = None
    _end: int = 0
    _staying: dict[int, tuple[int, tuple[int, ...]]] = attrs.Factory(dict)
    _passing: dict[int, tuple[int, tuple[int, ...]]] = attrs.Factory(dict)
    _ring_start: int | None = None
    _awaited: set[int] = attrs.Factory(set)

    def __contains__(self, image: Image) -> bool:
        return image.key in self._staying or image.key in self._passing

    def awaits(self, image: Image) -> bool:
        """Whether `get` missed it and `put` is yet to come, which means that it is in the tower now."""
        return image.key in self._awaited

    def get(self, image: Image) -> NDArray[np.float32] | None:
        if not (entry := self._staying.get(image.key) or self._passing.get(image.key)):
            self._awaited.add(image.key)
            return None
        assert self._file is not None
        offset, shape = entry
        self._file.seek(offset)
        self._file.readinto((features := np.empty(shape, np.float32)).data)  # type: ignore[attr-defined]
        return features

    def put(self, image: Image, features: NDArray[Any]) -> None:
        self._write(image, np.ascontiguousarray(features, np.float32))
        self._awaited.discard(image.key)

    def _write(self, image: Image, features: NDArray[np.float32]) -> None:
        size, ring = features.nbytes, self.capacity // RING_SHARE
        if size > ring:
            return
        if self._ring_start is None and self._end + size > self.capacity - ring:
            self._ring_start = self._end
        if self._ring_start is not None and self._end + size > self.capacity:
            self._end = self._ring_start
        start, self._end = self._end, self._end + size
        self._passing = {key: at for key, at in self._passing.items() if not start <= at[0] < self._end}
        try:
            self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115 - it lives as long as this does
            self._file.seek(start)
            self._file.write(features.data)
            self._file.flush()
        except OSError:  # The disk is full. Computing them again gives the same.
            self.capacity = 0
            return
        (self._staying if self._ring_start is None else self._passing)[image.key] = start, features.shape


@attrs.define(kw_only=True, eq=False)
class Vision:
    processor: ImageProcessor
    freeze_tower: bool
    freeze_projector: bool
    kept: KeptFeatures
    """It may be used only while both are frozen."""
    _queue: dict[int, Image | Future[Pixels]] = attrs.Factory(dict)
    _lock: threading.Lock = attrs.Factory(threading.Lock)
    _workers: ThreadPoolExecutor = attrs.Factory(lambda: ThreadPoolExecutor(WORKERS, "crosstune-images"))

    @property
    def frozen(self) -> bool:
        return self.freeze_tower and self.freeze_projector

    def pixels(self, image: Image) -> Pixels:
        """What the model's processor gives for this one image, under its names and with its batch axes."""
        with self._lock:
            found = None
            while image.key in self._queue:  # Any that were expected before it have been passed over.
                found = self._queue.pop(next(iter(self._queue)))
            self._start_next()
        return found.result() if isinstance(found, Future) else self.processor.pixels([image])

    def expect(self, images: Iterable[Image]) -> None:
        """Their pixels will be asked for in this order, so workers may decode a few ahead."""
        with self._lock:
            for image in images:
                # In this order, since another thread may be moving it from the one to the other.
                if not (self.kept.awaits(image) or image in self.kept):
                    self._queue.setdefault(image.key, image)
            self._start_next()

    def for_probe(self) -> tuple["Vision", Image, list[int]]:
        """One that makes few tokens of an image, an image for it, and the ids that stand for that one."""
        processor = self.processor.smaller()
        small = attrs.evolve(self.for_frozen_model(), processor=processor, kept=KeptFeatures(2**30))
        return small, *processor.made_up_image()

    def for_frozen_model(self) -> "Vision":
        """For another model that reads the same pixels."""
        return Vision(
            processor=self.processor, freeze_tower=True, freeze_projector=True, kept=KeptFeatures(0)
        )

    def _start_next(self) -> None:
        for key, each in list(islice(self._queue.items(), DECODED_AHEAD)):
            if isinstance(each, Image):
                self._queue[key] = self._workers.submit(self.processor.pixels, [each])
