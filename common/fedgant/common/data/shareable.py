"""Which of a site's images --shareable names: by their content, file names or patients.

Sharing an image without consent is far worse than missing one that has it. So an entry that could
mean several files means none, and a list that could be read in two ways is refused.
"""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import TypeVar

import numpy as np

from fedgant.common import logs
from fedgant.common.config.user_code import is_factory_path
from fedgant.common.data.groups import Mask
from fedgant.common.data.image_files import is_picture
from fedgant.common.data.images import Images, Source, group_numbers
from fedgant.common.data.labels import composed, loose
from fedgant.common.data.own import OwnData
from fedgant.common.data.pixels import Pixels
from fedgant.common.data.shareable_lists import Entries, is_list, read_entries
from fedgant.common.data.site_names import title
from fedgant.common.data.unlabelled import read_unlabelled
from fedgant.common.errors import DataError, InputError
from fedgant.common.files import file_sha256
from fedgant.common.plan import ImageSpec
from fedgant.common.text import counted, listed

_logger = logs.get_logger(__name__)

Key = TypeVar("Key")
Rows = Sequence[int] | None
"""Of the site's source. None if an entry matches nothing."""


def require_shareable(given: OwnData) -> None:
    if isinstance(given, Path) and not (is_factory_path(given) or given.exists()):
        raise InputError(
            f"There is nothing at {given.absolute()}. Give --shareable a folder of the images that "
            "may be shared, or a text or CSV file with their file names or patient ids."
        )


class Matcher:
    """Finds the images of one site that a --shareable stands for."""

    def __init__(
        self,
        data: OwnData,
        source: Source,
        is_trained_on: Mask,
        trained_on: Images,
        held_out: Images | None,
        spec: ImageSpec,
    ) -> None:
        self._data, self._source, self._spec = data, source, spec
        self._is_trained_on, self._trained_on, self._held_out = is_trained_on, trained_on, held_out
        self._ambiguous: dict[str, None] = {}
        self._sha256_of = cache(file_sha256)

    def match(self, given: OwnData) -> Mask:
        """For each training image, whether it may be shared. It raises if none may."""
        if isinstance(given, Path) and is_list(given):
            found = dict(self._by_list(given, read_entries(given, self._spec.classes)))
        else:
            found = dict(self._by_content([given]))
        is_listed = np.zeros(len(self._source), bool)
        is_listed[[row for rows in found.values() for row in rows or ()]] = True
        unmatched = [name for name, rows in found.items() if rows is None]
        data, where = title(self._data), f"--shareable {title(given)}"
        if self._ambiguous:
            _logger.warning(
                f"Warning: in {where}, {listed(self._ambiguous)} could mean several files of "
                f"{data}, so none of those is shared. Add each one's folder, as in cat/001.png."
            )
        if missing := [name for name in unmatched if name not in self._ambiguous]:
            _logger.warning(
                f"Warning: {counted(len(missing), 'entry', 'entries')} of {where} "
                f"{'matches' if len(missing) == 1 else 'match'} no image of {data}: "
                f"{listed(missing)}."
            )
        if not is_listed[self._is_trained_on].any():
            raise InputError(f"{where} names no training image of {data}. {self._advice(found)}")
        return is_listed[self._is_trained_on]

    def _advice(self, found: dict[str, Rows]) -> str:
        if any(rows is not None for rows in found.values()):
            return "All that it names are held out, and those are never sent. Add others."
        ways = ["unchanged copies of the images"]
        ways += ["a list of their file names"] if self._source.files else []
        ways += ["a list of patient ids"] if self._source.groups is not None else []
        lacks = "has no file names" if not self._source.files else "has no patient ids"
        return f"Give {' or '.join(ways)}.{f' The data {lacks}.' if len(ways) < 3 else ''}"

    def _by_content(self, given: Sequence[OwnData]) -> Iterator[tuple[str, Rows]]:
        problems: list[str] = []
        # The notes on how they convert have been given for the data itself.
        with logs.sent_to():
            found = [
                (name, self._by_pixels.get(_hash(image)))
                for names, pixels in read_unlabelled(given, self._spec, problems)
                for name, image in zip(names, pixels, strict=True)
            ]
        if problems:
            raise DataError(problems)
        for name, rows in found:
            yield name, self._by_bytes(Path(name)) if rows is None else rows

    def _by_bytes(self, file: Path) -> Rows:
        """A 16-bit image is scaled with the rest of its set, so its copy may decode otherwise."""
        if not file.is_file():
            return None
        files, digest = self._source.files, file_sha256(file)
        rows = self._by_size.get(file.stat().st_size, ())
        return [row for row in rows if self._sha256_of(files[row]) == digest] or None

    def _by_list(self, path: Path, entries: Entries) -> Iterator[tuple[str, Rows]]:
        """Entries are named by their lines, since an id may identify a patient."""
        beside = {}
        for number, text in entries.by_line.items():
            line, file = f"line {number}", path.parent / text.replace("\\", "/")
            if entries.kind != "patients" and is_picture(text) and _is_file(file):
                beside[line] = file
                continue
            files = self._files_named(text) if entries.kind != "patients" else []
            patient = self._of_patient(text) if entries.kind != "files" else []
            if files and patient and files != patient:
                raise InputError(
                    f"In {path}, {line} is both a file's name and a patient's id. Say which the "
                    "list holds, with a first line of `file` or `patient_id`."
                )
            if len({self._source.files[row] for row in files}) > 1 and not patient:
                self._ambiguous[line] = None
                files = []
            yield line, files or patient or None
        own = {line: self._by_place.get(file.resolve()) for line, file in beside.items()}
        copies = dict(self._by_content([beside[line] for line, rows in own.items() if not rows]))
        yield from ((line, own[line] or copies[str(file)]) for line, file in beside.items())

    def _of_patient(self, text: str) -> list[int]:
        number = group_numbers([text])
        return [] if number is None else self._by_group.get(int(number[0]), [])

    def _files_named(self, text: str) -> list[int]:
        """The entry may begin anywhere in a file's path, or above the data on another machine."""
        *folders, name = _parts(text) or [""]
        found = []
        for row in self._by_name.get(loose(name), ()):
            own = _parts(str(self._source.files[row].absolute()))[:-1]
            below = own[len(self._above) :] if own[: len(self._above)] == self._above else own
            if _ends_with(own, folders) or _ends_with(folders, below):
                found.append(row)
        return found

    @cached_property
    def _above(self) -> list[str]:
        """The parts of the path above the folder that holds the data."""
        assert isinstance(self._data, Path)
        folder = self._data if self._data.is_dir() else self._data.parent
        return _parts(str(folder.absolute()))[:-1]

    @cached_property
    def _by_pixels(self) -> dict[bytes, list[int]]:
        held_out = self._held_out.x.numpy() if self._held_out else ()
        found: dict[bytes, list[int]] = {_hash(image): [] for image in held_out}
        rows = np.flatnonzero(self._is_trained_on).tolist()
        for row, image in zip(rows, self._trained_on.x.numpy(), strict=True):
            found.setdefault(_hash(image), []).append(row)
        return found

    @cached_property
    def _by_name(self) -> dict[str, list[int]]:
        files = enumerate(self._source.files)
        return _rows_by((name, row) for row, f in files for name in {loose(f.name), loose(f.stem)})

    @cached_property
    def _by_place(self) -> dict[Path, list[int]]:
        return _rows_by((file.resolve(), row) for row, file in enumerate(self._source.files))

    @cached_property
    def _by_size(self) -> dict[int, list[int]]:
        return _rows_by((file.stat().st_size, row) for row, file in enumerate(self._source.files))

    @cached_property
    def _by_group(self) -> dict[int, list[int]]:
        groups = [] if self._source.groups is None else self._source.groups.tolist()
        return _rows_by((group, row) for row, group in enumerate(groups))


def _rows_by(pairs: Iterable[tuple[Key, int]]) -> dict[Key, list[int]]:
    found = defaultdict(list)
    for key, row in pairs:
        found[key].append(row)
    return dict(found)


def _hash(image: Pixels) -> bytes:
    return hashlib.sha256(image.tobytes()).digest()


def _parts(path: str) -> list[str]:
    parts = composed(path.casefold()).replace("\\", "/").split("/")
    return [part for part in parts if part not in ("", ".")]


def _ends_with(parts: list[str], end: list[str]) -> bool:
    return not end or parts[-len(end) :] == end


def _is_file(path: Path) -> bool:
    try:
        return path.is_file()
    except OSError:
        return False
