"""TensorBoard's event file, which grows as the rounds close."""

import importlib.util
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

from fedgant.common import logs
from fedgant.common.files import open_to_overwrite
from fedgant.common.metrics import METRICS
from fedgant.server.logic.events import Event, RoundClosed
from fedgant.server.logic.state import Round, State
from fedgant.server.logic.status import round_status

_logger = logs.get_logger(__name__)


def has_tensorboard() -> bool:
    return importlib.util.find_spec("tensorboard") is not None


def write_events(path: Path, state: State) -> None:
    """Writes all rounds so far in place: a resumed run repeats no point, and a reader reads on."""
    path.parent.mkdir(exist_ok=True)
    with open_to_overwrite(path, secret=False) as file:
        _write(file, state, state.rounds[: state.rounds_done])
        file.truncate()


class TensorBoardWriter:
    """An observer of the ledger that adds each round as it closes. It never fails a run."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._is_on = has_tensorboard()
        self._written = 0

    def observe(self, event: Event, before: State, after: State) -> None:
        if not (self._is_on and isinstance(event, RoundClosed)):
            return
        try:
            if self._written and self._path.exists():
                with self._path.open("ab") as file:
                    _write(file, after, after.rounds[self._written : after.rounds_done])
            else:
                write_events(self._path, after)
            self._written = after.rounds_done
        # Besides the disk, a TensorBoard that does not suit this protobuf can raise anything.
        except Exception as error:
            self._is_on = False
            _logger.warning(
                f"No more TensorBoard events are written: {type(error).__name__}: {error}"
            )


def _write(file: BinaryIO, state: State, rounds: Iterable[Round]) -> None:
    # TensorBoard's higher-level writers would import TensorFlow where it is installed.
    from tensorboard.compat.proto import event_pb2
    from tensorboard.summary.writer.record_writer import RecordWriter

    for round_ in rounds:
        status = round_status(state, round_)
        scalars = {curve.tag: status.value(curve) for metric in METRICS for curve in metric.curves}
        scalars |= {"round/seconds": status.duration, "round/reported": len(status.reported)}
        event = event_pb2.Event(
            step=round_.number, wall_time=round_.opened_at + (round_.duration or 0)
        )
        for tag, value in scalars.items():
            if value is not None:
                event.summary.value.add(tag=tag, simple_value=value)
        RecordWriter(file).write(event.SerializeToString())
