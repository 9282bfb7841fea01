"""From a run's bundles, and the sites' reports on them, to what its members are worth."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from safetensors.torch import load_file
from torch import Tensor

from fedgant.common.documents.report import Notice
from fedgant.common.evaluation.fold_reports import FoldReport, max_report_bytes
from fedgant.common.models.classifier import Classifier
from fedgant.common.privacy.noisy_reports import (
    Bands,
    NoisyReport,
    max_noisy_report_bytes,
    report_deviation,
)
from fedgant.common.tensors.bundles import model_in
from fedgant.server.free_riders.copying import copying_of, without_copies
from fedgant.server.logic.members import Member
from fedgant.server.logic.retraining_state import Bundle
from fedgant.server.logic.state import State
from fedgant.server.scoring.evaluate import logits_of
from fedgant.server.scoring.inputs import Show, tracked
from fedgant.server.scoring.retraining.estimate import Tested, value_by_retraining
from fedgant.server.scoring.retraining.noisy_game import hold_unlike_classes
from fedgant.server.scoring.valuation import Valuation
from fedgant.server.scoring.votes import image_weights
from fedgant.server.storage.blobs import Blobs

Reports = Mapping[str, Mapping[int, bytes]]
"""Each client's reports as it sent them, by the bundle's number."""
Generated = dict[int, tuple[float, ...]]
"""For each bundle, its models' balanced accuracies on GANT's test set."""

_AUDIT_IMAGES = 600


def tested_bundles(state: State) -> list[Bundle]:
    return state.retraining.tested if state.retraining else []


def _form(state: State, models: int) -> tuple[int, int, bool, str]:
    images, metric = state.charter.plan.images, state.settings.evaluation.scored_metric
    return models, len(images.classes), images.is_multi_label, metric


def most_report_bytes(state: State, models: int) -> int:
    if (plan := state.charter.plan).fold_models:
        return max_noisy_report_bytes(models, len(plan.images.classes))
    return max_report_bytes(*_form(state, models))


def decode_report(state: State, content: bytes, models: int) -> FoldReport | NoisyReport:
    if (plan := state.charter.plan).fold_models:
        bands = Bands.of(state.balanced_weights)
        return NoisyReport.decode(content, models, bands, report_deviation(plan))
    return FoldReport.decode(content, *_form(state, models))


def stored_reports(state: State, blobs: Blobs) -> Reports:
    reports: dict[str, dict[int, bytes]] = {}
    for bundle in tested_bundles(state):
        for name, file in bundle.files.items():
            reports.setdefault(name, {})[bundle.number] = blobs.checked(file).read_bytes()
    return reports


def values_on_generated(
    state: State, blobs: Blobs, classifier: Classifier, x: Tensor, labels: Tensor, show: Show
) -> Generated:
    """Tests every retrained model on an even part of GANT's set, which is in class order."""
    if not (bundles := tested_bundles(state)):
        return {}
    step = max(len(x) // _AUDIT_IMAGES, 1)
    x, labels = x[::step].clone(), labels[::step]
    start, weights = load_file(blobs.checked(state.charter.initial_model)), image_weights(labels)

    def values(bundle: Bundle) -> Iterator[float]:
        models = load_file(blobs.checked(bundle.file))
        for slot in bundle.slots:
            answers = logits_of(classifier, start | model_in(models, slot), x).argmax(1)
            yield float((answers == labels).double() @ weights)

    return {b.number: tuple(values(b)) for b in tracked(bundles, "Bundles audited", show)}


def value_members(state: State, reports: Reports, generated: Generated) -> Valuation:
    images, metric = state.charter.plan.images, state.settings.evaluation.scored_metric
    members = state.retrained_members()
    copiers = [copying_of(state, member.clients[0]) for member in members]

    def tested(bundle: Bundle) -> Tested:
        models, names = len(bundle.slots), sorted(bundle.files)
        sent = {name: decode_report(state, reports[name][bundle.number], models) for name in names}
        coalitions = without_copies([bundle.coalitions[slot] for slot in bundle.slots], copiers)
        return Tested(bundle.fold, coalitions, sent, generated.get(bundle.number))

    if not (bundles := [tested(bundle) for bundle in tested_bundles(state)]):
        valuation = Valuation(metric, notes=(Notice.of("nothing-retrained"),))
    else:
        seed = state.settings.seed
        is_untrained = state.charter.is_untrained
        bands = Bands.of(state.balanced_weights) if state.charter.plan.fold_models else None
        valuation = value_by_retraining(
            members, bundles, metric, images.classes, seed, is_untrained, bands
        )
        counts = [state.clients[name].histogram for m in members for name in m.clients]
        if bands and len(members) > 1 and hold_unlike_classes([*filter(None, counts)]):
            unsure = [replace(value, interval=(0.0, 1.0)) for value in valuation.values]
            notes = (Notice.of("unlike-classes"), *valuation.notes)
            valuation = replace(valuation, values=unsure, notes=notes)
    is_cut_short = bool(state.retraining and state.retraining.is_cut_short)
    flags = {name: (*_flags(state, name), *valuation.flags.get(name, ())) for name in state.clients}
    notes = (*[Notice.of("retraining-cut-short")] * is_cut_short, *valuation.notes)
    values = [replace(v, member=_with_duplicates(state, v.member)) for v in valuation.values]
    return replace(valuation, values=values, notes=notes, flags=flags)


def _with_duplicates(state: State, member: Member) -> Member:
    others = [name for name, first in state.duplicates().items() if first in member.clients]
    return replace(member, clients=(*member.clients, *others))


def _flags(state: State, name: str) -> Iterator[Notice]:
    client = state.clients[name]
    if client.solo_rejection:
        yield Notice.of("solo-unusable", reason=client.solo_rejection)
    elif not state.has_solos(name):
        yield Notice.of("solo-missed")
    elif client.has_late_solos:
        yield Notice.of("solo-late")
        if client.rounds_before:
            yield Notice.of("joined-late", before=client.rounds_before, rounds=state.total_rounds)
