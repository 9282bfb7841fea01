"""FedAvg's step under secure aggregation: the roster's weights, and the sum once it is unmasked."""

from collections.abc import Sequence, Set

from safetensors.torch import load_file
from torch import Tensor

from fedgant.common.errors import FedgantError
from fedgant.common.masking import rules
from fedgant.common.masking.fixed_point import Figures, FixedPoint
from fedgant.common.masking.roster import Roster, read_answer
from fedgant.common.masking.unmasking import cancelling_masks
from fedgant.common.tensors.layout import UnusableError
from fedgant.common.tensors.state_dicts import Tensors, form_of_diff
from fedgant.server.aggregation.aggregators import fedavg_weights
from fedgant.server.logic.masking_state import Masking
from fedgant.server.logic.state import Round, State
from fedgant.server.storage.blobs import Blobs


class UnmaskingError(FedgantError):
    """A client has broken the protocol, so the round has no sum that can be trusted."""


def plain_weights(state: State, names: Sequence[str]) -> dict[str, float]:
    samples = {name: client.samples for name, client in state.clients.items()}
    return dict(zip(names, fedavg_weights(samples, names, state.settings.federation), strict=True))


def roster_weights(state: State, names: Sequence[str], threshold: int) -> dict[str, float]:
    """FedAvg's, but none so high that the clients would refuse it."""
    weights = plain_weights(state, names)
    most = rules.max_weight([*weights.values()], threshold)
    return {name: min(weight, most) for name, weight in weights.items()}


def stored_roster(blobs: Blobs, masking: Masking) -> Roster:
    names, files = sorted(masking.weights), masking.files("keys")
    keys = [read_answer(blobs.checked(files[name])).keys for name in names]
    return Roster.of(keys, [masking.weights[name] for name in names], masking.threshold)


class MaskedSum:
    def __init__(self, blobs: Blobs, model: Tensors, parameters: Set[str]) -> None:
        """`model` has the form of a step, and so has no frozen tensors."""
        self._blobs = blobs
        self._parameters = parameters
        self.fixed_point = FixedPoint(form_of_diff(model), parameters)

    def step(self, state: State, round_: Round) -> tuple[dict[str, Tensor], Figures]:
        blobs, masking, survivors = self._blobs, round_.masking, round_.diffs.keys()
        assert masking
        roster = stored_roster(blobs, masking)
        revealed = {
            name: read_answer(blobs.checked(file)).unmasking_shares
            for name, file in masking.files("unmasking").items()
        }
        uploads = (load_file(blobs.checked(diff.file)) for diff in round_.diffs.values())
        try:
            masks = [*cancelling_masks(roster, masking.files("shares"), survivors, revealed)]
            step, figures = self.fixed_point.mean(uploads, roster.weight_of(survivors), masks)
        except UnusableError as problem:
            raise UnmaskingError(
                f"The sum of round {round_.number} cannot be unmasked, because {problem}. Its "
                "clients will not mask for this round again. Check their versions of fedgant."
            ) from None
        if lambda_ := state.settings.federation.lambda_:
            total = lambda_ * len(survivors)
            for name in (name for name in step if step[name].is_floating_point()):
                # As in `WeightedSum`, a buffer's weights add up to at most 1.
                step[name] *= total if name in self._parameters else min(total, 1)
        return step, figures
