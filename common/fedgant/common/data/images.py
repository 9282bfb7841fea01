"""Labelled images, in memory or still on disk."""

import hashlib
import json
import math
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedgant.common import logs
from fedgant.common.data import cache, handover
from fedgant.common.data.conversion_notes import ConversionNotes, Decoded
from fedgant.common.data.labels import loose
from fedgant.common.data.pixels import Pixels, Shape
from fedgant.common.errors import DataError, FedgantError, noted_in

_logger = logs.get_logger(__name__)


Indices = NDArray[np.int64]
Split = Literal["train", "validation", "test"]

CHUNK = 64
"""Images that are worked on at a time."""
_SECONDS_BETWEEN_LINES = 5


class ReadingProgress:
    """Logs how far reading has got, if it is slow."""

    def __init__(self, title: str, total: int | None) -> None:
        self._title, self._total = title, total
        self._last = time.monotonic()

    def reached(self, count: int) -> None:
        if time.monotonic() - self._last > _SECONDS_BETWEEN_LINES:
            of = f" of {self._total:,}" if self._total else ""
            _logger.info(f"Reading {self._title}: {count:,}{of} images")
            self._last = time.monotonic()


@dataclass(frozen=True)
class Images:
    """Decoded images with their labels."""

    x: Tensor
    """uint8: images, channels, height, width. Never write to it: it may be a read-only map."""
    y: Tensor
    """int64 class indices. Multi-label data has 0 or 1 for each image and class."""
    groups: Tensor | None = None
    """An int64 for each image, the same for those of one patient. It says nothing else."""

    @staticmethod
    def of(pixels: Pixels, labels: Indices, groups: Indices | None = None) -> "Images":
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given NumPy array is not writable")
            x = torch.from_numpy(np.ascontiguousarray(pixels))
        return Images(x, torch.tensor(labels), None if groups is None else torch.tensor(groups))

    @staticmethod
    def join(parts: Sequence["Images"]) -> "Images":
        return Images(torch.cat([part.x for part in parts]), torch.cat([part.y for part in parts]))

    def __len__(self) -> int:
        return len(self.y)

    def select(self, which: Tensor) -> "Images":
        return Images(
            self.x[which], self.y[which], None if self.groups is None else self.groups[which]
        )

    def part(self, is_wanted: NDArray[np.bool_]) -> "Images":
        """As `select`, for a part that may be too large for memory, and is then mapped."""
        if is_wanted.all():
            return self
        if not is_wanted.any():
            return self.select(torch.from_numpy(is_wanted))
        rows, pixels = np.flatnonzero(is_wanted), self.x.numpy()
        found = cache.gathered(pixels[row].tobytes() for row in rows).reshape(-1, *pixels.shape[1:])
        groups = None if self.groups is None else self.groups.numpy()[rows]
        return Images.of(found, self.y.numpy()[rows], groups)

    def histogram(self, classes: int) -> list[int]:
        counts = self.y.sum(0) if self.y.ndim == 2 else torch.bincount(self.y, minlength=classes)
        return counts.tolist()

    def fingerprint(self, salt: str) -> str:
        """Hashes the images and labels, with a salt so that data cannot be traced across runs."""
        digest = hashlib.sha256(salt.encode())
        digest.update(self.x.numpy().data)
        digest.update(self.y.numpy().data)
        return digest.hexdigest()


@dataclass(frozen=True)
class Origin:
    """The files that a source reads, as the disk cache knows them."""

    title: str
    name: str
    """The same whenever the same part of the same place is read in the same shape."""
    version: str
    """Changes when the files do."""
    shape: Shape
    file_bytes_per_image: int
    decode: Callable[[Indices], list[tuple[str, Decoded]]]
    """Gives these images, each with its name."""

    def select(self, indices: Indices) -> "Origin":
        name = f"{self.name} {_hash(indices)}"
        return replace(self, name=name, decode=lambda inner: self.decode(indices[inner]))


@dataclass(frozen=True)
class Source:
    """A data set whose pixels are read on demand, so that a client decodes only its own shard."""

    labels: Indices
    read: Callable[[Indices], Pixels]
    origin: Origin | None = None
    pixels: Pixels | None = None
    """All of them, if they have been read already."""
    files: Sequence[Path] = ()
    """One for each image, for a whole folder or CSV file."""
    groups: Indices | None = None
    """As `group_numbers` gives them, if the data says which images belong together."""

    @staticmethod
    def of_origin(
        labels: Indices, origin: Origin, files: Sequence[Path] = (), groups: Indices | None = None
    ) -> "Source":
        def read(indices: Indices) -> Pixels:
            return np.stack([image.pixels for _, image in origin.decode(indices)])

        return Source(labels, read, origin, files=files, groups=groups)

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def is_large(self) -> bool:
        """Whether the pixels belong in the disk cache.

        A few large photos count too, since they are slow to decode again.
        """
        if not (origin := self.origin):
            return False
        return cache.is_large(len(self) * max(math.prod(origin.shape), origin.file_bytes_per_image))

    def select(self, indices: Indices) -> "Source":
        origin = self.origin and self.origin.select(indices)
        groups = None if self.groups is None else self.groups[indices]
        return Source(
            self.labels[indices], lambda inner: self.read(indices[inner]), origin, groups=groups
        )

    def load(self) -> Images:
        """Reads all the images, and logs what that has dropped or spoilt."""
        images, notes = self.load_quietly()
        if self.origin:
            notes.log(self.origin.title)
        return images

    def load_quietly(self) -> tuple[Images, ConversionNotes]:
        """Reads all the images. A large source is mapped from the disk cache."""
        notes = ConversionNotes()
        if not (origin := self.origin):
            pixels = self.read(np.arange(len(self))) if self.pixels is None else self.pixels
            return Images.of(pixels, self.labels, self.groups), notes
        shape, chunks = (len(self), *origin.shape), self._chunks(origin, notes)
        if handover.incoming and (found := handover.incoming.find(origin.name, origin.version)):
            pixels = np.frombuffer(found[0], np.uint8).reshape(shape)
            return Images.of(pixels, self.labels, self.groups), ConversionNotes(
                **json.loads(found[1])
            )
        if self.is_large:
            if cache.is_usable():
                pixels, kept = cache.kept(origin.name, origin.version, shape, chunks, notes.to_json)
                return Images.of(pixels, self.labels, self.groups), ConversionNotes(**kept)
            _logger.info(
                f"{cache.folder()} cannot be written, so {origin.title} is held in memory. Set "
                "XDG_CACHE_HOME to keep it on a disk."
            )
        try:
            pixels = np.empty(shape, np.uint8)
        except MemoryError:
            size = math.prod(shape) / 1e9
            raise FedgantError(
                f"{origin.title} does not fit in memory: it is {size:.1f} GB."
            ) from None
        for number, chunk in enumerate(chunks):
            pixels[number * CHUNK : (number + 1) * CHUNK] = chunk
        if outgoing := handover.outgoing.get():
            outgoing.keep(origin.name, origin.version, pixels, notes.to_json())
        return Images.of(pixels, self.labels, self.groups), notes

    def fingerprint(self, with_groups: bool = False) -> str:
        """Hashes the labels and, if asked, where each group begins. It never hashes their names."""
        if not with_groups or self.groups is None:
            return _hash(self.labels)
        return _hash(np.r_[self.labels.ravel(), np.flatnonzero(np.diff(self.groups))])

    def _chunks(self, origin: Origin, notes: ConversionNotes) -> Iterator[Pixels]:
        """Yields the pixels in chunks. After a broken image it reads on, to report them all."""
        problems: list[str] = []
        progress = ReadingProgress(origin.title, len(self))
        for start in range(0, len(self), CHUNK):
            progress.reached(start)
            try:
                chunk = origin.decode(np.arange(start, min(start + CHUNK, len(self))))
            except DataError as error:
                problems += error.problems
            if not problems:
                for name, image in chunk:
                    notes.add(name, image)
                yield np.stack([image.pixels for _, image in chunk])
        if problems:
            raise DataError(problems)


def group_numbers(names: Sequence[str]) -> Indices | None:
    """Numbers the images' groups by a hash of their names. None if no image has one.

    A name gives the same number in any file, which shows a patient who is in two. An image with a
    blank name is a group of its own, under a negative number.
    """
    if not any(names):
        return None
    # A spreadsheet saves 007 as 7. Joining two groups is harmless, but separating one is not.
    spelt = (loose(name).encode(errors="surrogatepass") for name in names)
    digests = (hashlib.sha256(name).digest() for name in spelt)
    hashed = np.array([int.from_bytes(digest[:7]) for digest in digests], np.int64)
    return np.where([bool(name) for name in names], hashed, -1 - np.arange(len(names)))


def check_sources(
    parts: Sequence[Source], inspect: Callable[[int, Images], None] | None = None
) -> None:
    """Decodes the parts of one set, which fills the disk cache, and names all that is wrong.

    `inspect` is given each part's number and images.
    """
    problems: list[str] = []
    notes = ConversionNotes()
    for number, part in enumerate(parts):
        if part.origin or inspect:
            with noted_in(problems):
                images, its_notes = part.load_quietly()
                notes.merge(its_notes)
                if inspect:
                    inspect(number, images)
    if problems:
        raise DataError(list(dict.fromkeys(problems)))
    if origin := parts[0].origin:
        notes.log(origin.title)


def _hash(numbers: Indices) -> str:
    return hashlib.sha256(numbers.astype("<i8").tobytes()).hexdigest()
