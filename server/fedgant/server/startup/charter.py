"""Creating a run in its folder, or making sure that the one there can go on."""

from collections.abc import Sequence

from fedgant.common.config.settings import Settings
from fedgant.common.errors import InputError
from fedgant.common.tensors.layout import Layout, UnusableError
from fedgant.common.tensors.state_dicts import stream
from fedgant.server.logic.state import Charter
from fedgant.server.logic.terms import state_terms
from fedgant.server.startup.preparation import Preparation
from fedgant.server.storage.folders import RunFolder


def create_or_resume(
    folder: RunFolder, settings: Settings, sites: Sequence[str], preparation: Preparation
) -> None:
    """Creates the run in a claimed folder, or checks that the one there can be resumed."""
    model = preparation.classifier.model.state_dict()
    if not folder.holds_run:
        charter = Charter(
            settings=settings,
            plan=preparation.plan,
            initial_model=folder.blobs.put(stream(model)),
            shard_sizes=preparation.shard_sizes,
            sites=tuple(sites),
            frozen=tuple(sorted(preparation.frozen)),
        )
        folder.store.create(charter.model_copy(update={"terms": state_terms(charter)}))
        return
    charter = folder.store.load().charter
    advice = "Restore it to resume the run, or choose another --out."
    if preparation.plan.model_copy(update={"run_id": charter.plan.run_id}) != charter.plan:
        raise InputError(f"The data has changed since the run in {folder.path} began. {advice}")
    try:
        if charter.frozen is not None and (other := preparation.frozen ^ set(charter.frozen)):
            raise UnusableError(f"{min(other)} was frozen and is not, or the reverse")
        Layout(model).read(folder.blobs.path(charter.initial_model))
    except UnusableError as problem:
        raise InputError(
            f"The model has changed since the run in {folder.path} began: {problem}. {advice}"
        ) from None
