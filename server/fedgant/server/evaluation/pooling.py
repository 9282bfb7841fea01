"""Closing an evaluation: pooling the clients' sums, and comparing with the best round so far."""

from collections.abc import Iterable, Mapping

from fedgant.common import logs
from fedgant.common.evaluation.metrics import value_of
from fedgant.common.evaluation.sums import Sums
from fedgant.common.plan import ImageSpec
from fedgant.server.logic.events import EvaluationClosed, StoredSums
from fedgant.server.logic.state import SiteTests, State, best_round
from fedgant.server.storage.blobs import Blobs, DamagedFileError

_logger = logs.get_logger(__name__)


def close_evaluation(state: State, tests: SiteTests, blobs: Blobs) -> EvaluationClosed:
    """Gives the event with the pooled value.

    A round that a client did not test has other images behind its value, which may be easier. So
    it is compared with the best round on the clients that tested both.
    """
    images, metric = state.charter.plan.images, state.settings.evaluation.metric

    def value(sums: Mapping[str, Sums], names: Iterable[str]) -> float | None:
        merged = pooled({name: sums[name] for name in names})
        return value_of(merged, metric) if merged else None

    sums = read_sums(tests.sums, blobs, images)
    comparable = own = value(sums, sums)
    values = state.held_out_values()
    if not tests.is_final and (number := best_round(values)):
        best = state.rounds[number - 1].tests
        before = read_sums(best.sums if best else {}, blobs, images)
        both = sums.keys() & before.keys()
        now = own if both == sums.keys() else value(sums, both)
        then = value(before, both)
        if now is not None and then is not None:
            comparable = now + (values[number] - then)
    return EvaluationClosed(value=own, comparable=comparable)


def pooled(sums: Mapping[str, Sums]) -> Sums | None:
    return Sums.merge(*(sums[name] for name in sorted(sums))) if sums else None


def read_sums(stored: Mapping[str, StoredSums], blobs: Blobs, images: ImageSpec) -> dict[str, Sums]:
    """Reads each client's sums. Damaged ones are left out, since no client keeps a copy."""
    sums = {}
    for name, entry in stored.items():
        try:
            content = blobs.checked(entry.file).read_bytes()
        except DamagedFileError as damage:
            _logger.warning(
                f"Warning: {damage.path} {damage.problem}, so a test by {name} is lost."
            )
        else:
            sums[name] = Sums.decode(content, len(images.classes), images.is_multi_label)
    return sums
