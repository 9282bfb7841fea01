"""TensorBoard's event file, which grows as the rounds end."""

import importlib.util
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import BinaryIO

from fedgant.common import logs
from fedgant.common.files import open_to_overwrite
from fedgant.common.metrics import METRICS, chosen_metric
from fedgant.server.logic.events import EvaluationClosed, Event, RoundClosed
from fedgant.server.logic.state import Round, State
from fedgant.server.logic.status import is_evaluating, round_status

_logger = logs.get_logger(__name__)


def has_tensorboard() -> bool:
    return importlib.util.find_spec("tensorboard") is not None


def write_events(path: Path, state: State) -> None:
    """Writes all rounds so far in place: a resumed run repeats no point, and a reader reads on."""
    path.parent.mkdir(exist_ok=True)
    with open_to_overwrite(path, secret=False) as file:
        _write(file, state, _complete_rounds(state))
        file.truncate()


class TensorBoardWriter:
    """An observer of the ledger that adds each round as it ends. It never fails a run."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._is_on = has_tensorboard()
        self._written = 0

    def observe(self, event: Event, before: State, after: State) -> None:
        if not (self._is_on and isinstance(event, RoundClosed | EvaluationClosed)):
            return
        rounds = _complete_rounds(after)
        try:
            if self._written and self._path.exists():
                with self._path.open("ab") as file:
                    _write(file, after, rounds[self._written :])
            else:
                write_events(self._path, after)
            self._written = len(rounds)
        # Besides the disk, a TensorBoard that does not suit this protobuf can raise anything.
        except Exception as error:
            self._is_on = False
            _logger.warning(
                f"No more TensorBoard events are written: {type(error).__name__}: {error}"
            )


def _complete_rounds(state: State) -> Sequence[Round]:
    """Those that have all their figures, which includes the clients' tests."""
    return state.rounds[: state.rounds_done - is_evaluating(state)]


def _write(file: BinaryIO, state: State, rounds: Iterable[Round]) -> None:
    # TensorBoard's higher-level writers would import TensorFlow where it is installed.
    from tensorboard.compat.proto import event_pb2
    from tensorboard.summary.writer.record_writer import RecordWriter

    chosen = chosen_metric(state.settings.evaluation.metric)
    curves = [*(curve for metric in METRICS for curve in metric.curves), *chosen.curves]
    for round_ in rounds:
        status = round_status(state, round_)
        by_site = map(chosen.at_site, status.held_out_by_site)
        scalars = {curve.tag: status.value(curve) for curve in (*curves, *by_site)}
        scalars |= {"round/seconds": status.duration, "round/reported": len(status.reported)}
        event = event_pb2.Event(
            step=round_.number, wall_time=round_.opened_at + (round_.duration or 0)
        )
        for tag, value in scalars.items():
            if value is not None:
                event.summary.value.add(tag=tag, simple_value=value)
        RecordWriter(file).write(event.SerializeToString())
