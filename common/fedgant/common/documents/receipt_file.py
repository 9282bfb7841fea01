"""A receipt on disk: receipt.json and, while a long one is growing, its later changes beside it.

Each line of receipt.log has the hash of the receipt.json that it changes, so a log that a crash
has left behind a newer receipt.json is passed over.
"""

from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic_core import to_json

from fedgant.common.documents.receipt import Receipt
from fedgant.common.documents.strict_json import parse_json
from fedgant.common.files import for_owner_alone, sha256, sync, sync_folder, write_atomically
from fedgant.common.limits import MAX_RECEIPT_BYTES

_SHORT_BYTES = 1 << 15
"""Up to this size, writing the whole file costs no more than the wait for the disk."""


class ReceiptWriter:
    """Writes a long receipt whole only once its log is as long, so the cost stays linear."""

    def __init__(self, path: Path, secret: bool = True) -> None:
        self._path, self._log, self._secret = path, path.with_suffix(".log"), secret
        self._saved: dict[str, Any] = {}
        self._digest, self._size, self._logged = "", 0, 0

    def save(self, receipt: Receipt) -> None:
        fields = receipt.model_dump(mode="json")
        if fields == self._saved:
            return
        changes = _changes(self._saved, fields)
        if changes is None or self._size < max(_SHORT_BYTES, self._logged):
            self._write_whole(fields)
        else:
            self._append(b"%s %s\n" % (self._digest.encode(), to_json(changes)))
        self._saved = fields

    def close(self) -> None:
        """Leaves all of it in receipt.json."""
        if self._logged:
            self._write_whole(self._saved)

    def _write_whole(self, fields: dict[str, Any]) -> None:
        content = to_json(fields, indent=2) + b"\n"
        write_atomically(self._path, content, secret=self._secret)
        self._digest, self._size, self._logged = sha256(content), len(content), 0
        self._log.unlink(missing_ok=True)

    def _append(self, line: bytes) -> None:
        # If this fails, the next change must not follow half a line.
        size, self._size = self._size, 0
        with open(self._log, "ab", opener=for_owner_alone if self._secret else None) as file:
            file.write(line)
            file.flush()
            sync(file.fileno())
        if not self._logged:
            sync_folder(self._log.parent)
        self._size, self._logged = size, self._logged + len(line)


def _changes(before: dict[str, Any], after: dict[str, Any]) -> dict[str, Any] | None:
    """For each field, its new value or what is added to it. None if a mapping or list has lost."""
    changes: dict[str, Any] = {}
    for name, value in after.items():
        if value == (old := before.get(name)):
            continue
        if isinstance(old, dict):
            if not (isinstance(value, dict) and old.keys() <= value.keys()):
                return None
            changes[name] = {k: v for k, v in value.items() if k not in old or old[k] != v}
        elif isinstance(old, list):
            if not (isinstance(value, list) and value[: len(old)] == old):
                return None
            changes[name] = value[len(old) :]
        else:
            changes[name] = value
    return changes


def load_receipt(path: Path) -> Receipt:
    """Raises ValueError for a file that is not a receipt."""
    with path.open("rb") as file:
        content = file.read(MAX_RECEIPT_BYTES)
    fields, start = parse_json(content), f"{sha256(content)} ".encode()
    with suppress(FileNotFoundError), path.with_suffix(".log").open("rb") as log:
        # A crash may have cut the last line short.
        for line in log.read(MAX_RECEIPT_BYTES).split(b"\n")[:-1]:
            if line.startswith(start):
                _apply(fields, parse_json(line.removeprefix(start)))
    return Receipt.model_validate(fields)


def _apply(fields: Any, changes: Any) -> None:
    try:
        for name, value in changes.items():
            if isinstance(old := fields.get(name), dict):
                old.update(value)
            elif isinstance(old, list):
                old.extend(value)
            else:
                fields[name] = value
    except (AttributeError, TypeError):
        raise ValueError("its log has a line that is no change") from None
