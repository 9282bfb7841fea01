"""The server optimizer, which turns the global model and an aggregator's step into the next model.

The split is that of Reddi et al., "Adaptive federated optimization" (2021), who treat the step as
a negative gradient.
"""

from collections.abc import Set
from typing import Protocol

from torch import Tensor

from fedgant.common.config.settings import FederationSettings
from fedgant.common.tensors.state_dicts import Tensors


class ServerOptimizer(Protocol):
    """Applies an aggregator's step to the global model."""

    def apply(self, model: Tensors, step: Tensors) -> dict[str, Tensor]:
        """The next model's tensors, in the model's dtypes, for each name in the step.

        A step has no frozen tensors, and has buffers as well as parameters. Its dtypes may be wider
        than the model's. It may be written over, which spares a copy of the model.
        """


class ServerSgd:
    """SGD at a rate of 1, which adds the whole step, as FedAvg does."""

    def apply(self, model: Tensors, step: Tensors) -> dict[str, Tensor]:
        return {name: step[name].add_(model[name]).to(model[name].dtype) for name in step}


def make_server_optimizer(federation: FederationSettings, parameters: Set[str]) -> ServerOptimizer:
    """The run's server optimizer, made once at each start of its coordinator.

    `parameters` names the tensors that are trained. The rest are buffers, such as BatchNorm's
    statistics, which should take their step as it is. So far, every run has the same optimizer.
    """
    return ServerSgd()
