"""From the paths and ids in a table to image files, which may lie in folders beside it."""

import functools
import os
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from fedgant.common import logs
from fedgant.common.data.dicom import is_dicom
from fedgant.common.data.image_files import is_picture
from fedgant.common.data.labels import composed, loose
from fedgant.common.data.picture_names import FOREIGN_SUFFIXES
from fedgant.common.data.splits import Part, part_named, words
from fedgant.common.errors import InputError
from fedgant.common.limits import MAX_FILES_SEARCHED

_logger = logs.get_logger(__name__)

_DEEPEST_PATH = 100
_DEEPEST_SEARCH = 5
_MASKS = {"mask", "masks", "segmentation", "segmentations", "annotations"}
_SYSTEM_FOLDERS = {"__macosx", "@eadir"}


@dataclass(frozen=True, slots=True)
class _Match:
    folder: str
    """Where the cell's own path starts, from the table's folder."""
    rest: str


class FileFinder:
    """Finds a table's images as Windows and macOS would: in any letter case and Unicode form."""

    def __init__(self, table: Path) -> None:
        self._table, self._start = table, table.parent
        self._entries: dict[Path, dict[str, list[str]]] = {}

    def knows(self, cell: str) -> bool:
        if self._matches(cell):
            return True
        # The path of a DICOM file with no suffix may lead anywhere.
        file = self._file_at(cell.replace("\\", "/"))
        return file is not None and is_dicom(file)

    def find(self, cells: Sequence[str], parts: Sequence[Part | None]) -> list[list[Path]]:
        """For each cell, the files that it may stand for. `parts` has the split of each."""
        direct = [self._file_at(cell.replace("\\", "/")) for cell in cells]
        # Where paths start from the table, a missing file is not a like-named one elsewhere.
        if 2 * sum(map(bool, direct)) >= len(cells):
            return [[file] if file else [] for file in direct]
        matches = [self._matches(cell) for cell in cells]
        if any(len({match.folder for match in found}) > 1 for found in matches):
            matches = self._narrowed(matches, parts)
        if folders := {match.folder for found in matches for match in found} - {""}:
            # Each may be named after a patient.
            below = f"{len(folders):,} folders below " if len(folders) > 1 else ""
            place = self._start / os.path.commonpath([*folders])
            _logger.info(f"The images of {self._table} are found in {below}{place}.")
        return [
            [file] if file else [self._start / f"{match.folder}{match.rest}" for match in found]
            for file, found in zip(direct, matches, strict=True)
        ]

    def _narrowed(
        self, matches: list[list[_Match]], parts: Sequence[Part | None]
    ) -> list[list[_Match]]:
        """Chooses among folders that use the same ids, as train/, test/ and masks/ may."""
        folders = {match.folder for found in matches for match in found}
        if pictured := {folder for folder in folders if _MASKS.isdisjoint(words(folder))}:
            folders = pictured
        by_part: dict[Part | None, set[str]] = defaultdict(set)
        for folder in folders:
            if part := part_named(folder):
                by_part[part].add(folder)
        own = by_part.get(part_named(self._table.stem))
        return [
            [match for match in found if match.folder in (own or by_part.get(part) or folders)]
            for found, part in zip(matches, parts, strict=True)
        ]

    def _matches(self, cell: str) -> list[_Match]:
        """The files below the table whose paths end as the cell does, with or without a suffix."""
        *above, name = cell.replace("\\", "/").removeprefix("./").split("/")
        # The paths may start from the folder above, as CheXpert's do.
        if above and _folded(above[0]) == self._own_folder:
            del above[0]
        tail = _folded("".join(f"/{folder}" for folder in above) + "/")
        found = [
            _Match(
                folder[: len(folder) + 1 - len(tail)],
                f"{folder[len(folder) + 1 - len(tail) :]}{file}",
            )
            for folder, file in self._below(name, above[-1] if above else None)
            if _folded(f"/{folder}").endswith(tail)
        ]
        found = [match for match in found if self._is_image(match)]
        if len(found) > 1:
            # 7 is 7.png rather than 007.png, and a camera's raw file often lies beside its JPEG.
            exact = [m for m in found if name in ((file := m.rest.rpartition("/")[2]), _stem(file))]
            found = exact or found
            found = [m for m in found if not m.rest.lower().endswith(FOREIGN_SUFFIXES)] or found
        return found

    def _is_image(self, match: _Match) -> bool:
        return is_picture(match.rest) or is_dicom(self._start / f"{match.folder}{match.rest}")

    def _below(self, name: str, parent: str | None) -> list[tuple[str, str]]:
        found = self._index.get(loose(name), {}) if name else {}
        if parent is not None:
            return found.get(_folded(parent), [])
        return [entry for entries in found.values() for entry in entries]

    @functools.cached_property
    def _own_folder(self) -> str:
        return _folded(self._start.resolve().name)

    @functools.cached_property
    def _index(self) -> dict[str, dict[str, list[tuple[str, str]]]]:
        """The folder and name of each file below the table, by its name or id and its parent."""
        index: dict[str, dict[str, list[tuple[str, str]]]] = defaultdict(dict)
        seen, count = set(), 0
        for place, subfolders, files in os.walk(self._start, followlinks=True):
            below = Path(place).relative_to(self._start).parts
            if (count := count + len(files) + len(subfolders)) > MAX_FILES_SEARCHED:
                raise InputError(
                    f"There are over {MAX_FILES_SEARCHED:,} files to search for the images of "
                    f"{self._table}. Write their paths in it, or move it into their folder."
                )
            # Links could lead back up, or to one folder by two ways.
            if (target := os.path.realpath(place)) in seen:
                subfolders.clear()
                continue
            seen.add(target)
            subfolders[:] = sorted(filter(_is_visible, subfolders)) * (len(below) < _DEEPEST_SEARCH)
            folder, parent = "".join(f"{name}/" for name in below), _folded("".join(below[-1:]))
            for file in sorted(filter(_is_visible, files)):
                for key in {loose(file), loose(_stem(file))}:
                    index[key].setdefault(parent, []).append((folder, file))
        return index

    def _file_at(self, cell: str) -> Path | None:
        # Asking the disk about each of 100,000 ids would take seconds.
        if not ("/" in cell or is_picture(cell) or self._alike(self._start, cell)):
            return None
        with suppress(OSError, ValueError):
            if (path := self._start / cell).is_file():
                return path
        found = self._at(Path(cell))
        return found if found and not found.is_dir() else None

    def _at(self, given: Path) -> Path | None:
        try:
            if (path := self._start / given).exists():
                return path
        except (OSError, ValueError):
            return None
        parent = self._at(given.parent) if given.name and len(given.parts) < _DEEPEST_PATH else None
        names = self._alike(parent, given.name) if parent else []
        return parent / names[0] if parent and len(names) == 1 else None

    def _alike(self, folder: Path, name: str) -> list[str]:
        if folder not in self._entries:
            self._entries[folder] = {}
            with suppress(OSError):
                for entry in folder.iterdir():
                    self._entries[folder].setdefault(_folded(entry.name), []).append(entry.name)
        return self._entries[folder].get(_folded(name), [])


def _stem(name: str) -> str:
    """The name less a picture's suffix. An id may have dots of its own, as a DICOM UID does."""
    return name.rpartition(".")[0] if is_picture(name) else name


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name.lower() not in _SYSTEM_FOLDERS


def _folded(name: str) -> str:
    return composed(name).casefold()
