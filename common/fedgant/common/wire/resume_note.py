"""How much of a file has arrived, kept beside it so that its transfer can resume after a kill."""

import re
from contextlib import suppress
from pathlib import Path

from fedgant.common.files import open_to_overwrite
from fedgant.proto import coordinator_pb2 as pb

_FORM = re.compile(rb"([0-9a-f]{64}) ([0-9]{19})\n")


class ResumeNote:
    """The hash of the file that is arriving at a path, and the count of its bytes that are there.

    The file's size would not tell, since files are written over in place. A note never waits for
    the disk, so after a power cut it may claim too much. The hash of the whole file finds that.
    """

    def __init__(self, file: Path) -> None:
        self._file = file
        self.path = file.with_suffix(".note.partial")

    def read(self) -> pb.Position:
        """It is empty if there is nothing to resume."""
        with suppress(FileNotFoundError):
            found = _FORM.fullmatch(self.path.read_bytes())
            if found and int(found[2]) <= self._file.stat().st_size:
                return pb.Position(sha256=found[1].decode(), offset=int(found[2]))
        return pb.Position()

    def write(self, sha256: str, offset: int) -> None:
        """Flush the file first. Every note has the same length, so a kill leaves no part of one."""
        with open_to_overwrite(self.path) as note:
            note.write(f"{sha256:64.64} {offset:019}\n".encode())

    def drop(self) -> None:
        self.path.unlink(missing_ok=True)
