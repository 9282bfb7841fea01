"""One Parquet file, read with pyarrow: its small columns whole, and its images in batches."""

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from fedgant.common.data.table_columns import may_be_label_heading
from fedgant.common.errors import FedgantError, InputError

_BATCH_BYTES = 16 << 20
_MOST_IN_A_BATCH = 256
_LONGEST_CELL = 1024
"""A column whose cells are longer on average, as reports are, holds no labels."""
_LFS_POINTER = b"version https://git-lfs"


class ParquetFile:
    """A file of which only the footer has been read."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with self._opened() as file:
            types = {field.name: field.type for field in file.schema_arrow}
            features = _features(file.schema_arrow)
            self.rows: int = file.metadata.num_rows
            self.bytes, self.cells, nulls = Counter[str](), Counter[str](), Counter[str]()
            for group in map(file.metadata.row_group, range(file.num_row_groups)):
                for chunk in map(group.column, range(group.num_columns)):
                    name = chunk.path_in_schema
                    nulls[name] += (chunk.is_stats_set and chunk.statistics.null_count) or 0
                    name = name if name in types else name.partition(".")[0]
                    self.bytes[name] += chunk.total_uncompressed_size
                    self.cells[name] += chunk.num_values
        self.class_names = {
            name: names for name in types if (names := _class_names(features.get(name)))
        }
        with_files = [name for name, kind in types.items() if _holds_files(kind)]
        # `to_parquet` saves only the paths of images that are files on the disk.
        with_paths = [name for name in with_files if nulls[f"{name}.bytes"] == self.rows]
        self.image_columns = [name for name in with_files if name not in with_paths]
        self.lists = [
            name
            for name, kind in types.items()
            if _is_list(kind) and (name in self.class_names or may_be_label_heading(name))
        ]
        self._plain = [
            name
            for name, kind in types.items()
            if _is_plain(kind)
            and self.bytes[name] < (1 << 20) + _LONGEST_CELL * self.rows
            and not name.startswith("__index_level_")
        ]
        self.small_columns = [*self._plain, *self.lists, *with_paths]

    def columns(self) -> dict[str, list[Any]]:
        """The values of the small columns."""
        with self._opened(read_dictionary=self._plain) as file:
            table = file.read(self.small_columns, use_threads=False)
            return {name: _values(table[name]) for name in self.small_columns}

    def images(self, column: str) -> Iterator[bytes]:
        """Each row's image file, which is empty if the row has none."""
        size = min(max(_BATCH_BYTES * self.rows // (self.bytes[column] + 1), 1), _MOST_IN_A_BATCH)
        with self._opened(buffer_size=1 << 20, pre_buffer=False) as file:
            for batch in file.iter_batches(size, columns=[column], use_threads=False):
                for cell in batch[column].to_pylist():
                    yield (cell["bytes"] if isinstance(cell, dict) else cell) or b""

    @contextmanager
    def _opened(self, **options: Any) -> Iterator[Any]:
        try:
            # Given a name, pyarrow would take one such as s3://... for an address.
            with self.path.open("rb") as stream:
                if stream.read(len(_LFS_POINTER)) == _LFS_POINTER:
                    raise InputError(
                        f"{self.path} only stands in for a Parquet file that Git has not fetched. "
                        "Run `git lfs pull` in its folder."
                    )
                yield pq.ParquetFile(stream, **options)
        except FedgantError:
            raise
        # pyarrow raises many kinds of error at a damaged file, and some quote its cells.
        except Exception as error:
            problem = getattr(error, "strerror", None) or "it is damaged, or no Parquet file"
            raise InputError(
                f"Cannot read {self.path}: {problem}. Download or export it again."
            ) from None


def _features(schema: Any) -> dict[str, Any]:
    """What Hugging Face's `datasets` says about each column, if it wrote the file."""
    stated = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    return dict(stated.get("info", {}).get("features") or {})


def _class_names(feature: Any) -> list[str]:
    # A list of labels is {"feature": ...} or, in older files, [...].
    if isinstance(feature, list) and len(feature) == 1:
        feature = feature[0]
    elif isinstance(feature, dict):
        feature = feature.get("feature", feature)
    names = feature.get("names") if isinstance(feature, dict) else None
    return [str(name) for name in names] if isinstance(names, list) else []


def _holds_files(kind: Any) -> bool:
    if pa.types.is_struct(kind) and kind.get_field_index("bytes") >= 0:
        kind = kind.field("bytes").type
    return kind in (pa.binary(), pa.large_binary(), pa.binary_view())


def _is_list(kind: Any) -> bool:
    lists = pa.ListType | pa.LargeListType | pa.FixedSizeListType
    return isinstance(kind, lists) and _is_plain(kind.value_type)


def _is_plain(kind: Any) -> bool:
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    is_number = pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)
    return is_number or kind in (
        pa.string(),
        pa.large_string(),
        pa.string_view(),
        pa.bool_(),
        pa.null(),
    )


def _values(column: Any) -> list[Any]:
    """Equal texts are one object, so that a long column stays small."""
    values = []
    for chunk in column.chunks:
        if pa.types.is_dictionary(chunk.type):
            texts = chunk.dictionary.to_pylist()
            values += [None if at is None else texts[at] for at in chunk.indices.to_pylist()]
        elif pa.types.is_struct(chunk.type):
            values += [(cell or {}).get("path") for cell in chunk.to_pylist()]
        else:
            values += chunk.to_pylist()
    return values
