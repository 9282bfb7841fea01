"""TensorBoard's event file, which grows as the rounds close."""

import importlib.util
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

from fedgant.common.files import open_to_overwrite
from fedgant.common.text import Say
from fedgant.server.logic.state import Round, State
from fedgant.server.logic.status import round_status

_FIELDS = {
    "accuracy/test": "accuracy",
    "accuracy/clients": "client_accuracy",
    "loss/test": "loss",
    "loss/train": "train_loss",
    "round/seconds": "duration",
}


def has_tensorboard() -> bool:
    return importlib.util.find_spec("tensorboard") is not None


def write_events(path: Path, state: State) -> None:
    """Writes all rounds so far in place: a resumed run repeats no point, and a reader reads on."""
    path.parent.mkdir(exist_ok=True)
    with open_to_overwrite(path) as file:
        _write(file, state, state.rounds[: state.rounds_done])
        file.truncate()


class LiveEvents:
    """Does nothing without TensorBoard, and never fails a run."""

    def __init__(self, path: Path, log: Say) -> None:
        self._path = path
        self._log = log
        self._is_on = has_tensorboard()
        self._written = 0

    def catch_up(self, state: State) -> None:
        if not self._is_on:
            return
        try:
            if self._written and self._path.exists():
                with self._path.open("ab") as file:
                    _write(file, state, state.rounds[self._written : state.rounds_done])
            else:
                write_events(self._path, state)
            self._written = state.rounds_done
        # Besides the disk, a TensorBoard that does not suit this protobuf can raise anything.
        except Exception as error:
            self._is_on = False
            self._log(f"No more TensorBoard events are written: {type(error).__name__}: {error}")


def _write(file: BinaryIO, state: State, rounds: Iterable[Round]) -> None:
    # TensorBoard's higher-level writers would import TensorFlow where it is installed.
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    for round_ in rounds:
        status = round_status(state, round_)
        scalars = {tag: getattr(status, field) for tag, field in _FIELDS.items()}
        event = Event(step=round_.number, wall_time=round_.opened_at + (round_.duration or 0))
        for tag, value in (scalars | {"round/reported": len(status.reported)}).items():
            if value is not None:
                event.summary.value.add(tag=tag, simple_value=value)
        RecordWriter(file).write(event.SerializeToString())
