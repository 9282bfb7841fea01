"""Closing an evaluation: pooling the clients' sums, and comparing with the best round so far."""

from collections.abc import Iterable, Mapping

from fedgant.common import logs
from fedgant.common.plan import Plan
from fedgant.common.privacy.site_tests import SiteTest, decode_test, merged, value_of
from fedgant.server.logic.events import EvaluationClosed, StoredSums
from fedgant.server.logic.state import SiteTests, State, best_round
from fedgant.server.storage.blobs import Blobs, DamagedFileError

_logger = logs.get_logger(__name__)


def close_evaluation(state: State, tests: SiteTests, blobs: Blobs) -> EvaluationClosed:
    """Gives the event with the pooled value.

    A round that a client did not test has other images behind its value, which may be easier. So
    it is compared with the best round on the clients that tested both.
    """
    plan, metric = state.charter.plan, state.settings.evaluation.metric

    def value(sums: Mapping[str, SiteTest], names: Iterable[str]) -> float | None:
        together = pooled({name: sums[name] for name in names})
        return value_of(together, metric) if together else None

    sums = read_sums(tests.sums, blobs, plan)
    comparable = own = value(sums, sums)
    values = state.held_out_values()
    if not tests.is_final and (number := best_round(values)):
        best = state.rounds[number - 1].tests
        before = read_sums(best.sums if best else {}, blobs, plan)
        both = sums.keys() & before.keys()
        now = own if both == sums.keys() else value(sums, both)
        then = value(before, both)
        if now is not None and then is not None:
            comparable = now + (values[number] - then)
    return EvaluationClosed(value=own, comparable=comparable)


def pooled(sums: Mapping[str, SiteTest]) -> SiteTest | None:
    return merged([sums[name] for name in sorted(sums)]) if sums else None


def read_sums(stored: Mapping[str, StoredSums], blobs: Blobs, plan: Plan) -> dict[str, SiteTest]:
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
            sums[name] = decode_test(content, plan)
    return sums
