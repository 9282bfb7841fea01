import pytest
import torch
from torch import nn

from fedgant.common.models.spectral_norm import with_fitted_vectors
from fedgant.common.tensors.state_dicts import load_weights, snapshot


@pytest.mark.parametrize(
    "spectral_norm", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm]
)
def test_averaged_vectors_are_fitted_to_the_averaged_weight(spectral_norm):
    model = nn.Sequential(spectral_norm(nn.Linear(2, 2, bias=False)))
    weight = torch.tensor([[4.0, 0], [0, 2]])
    averaged = {n: weight if "orig" in n else torch.tensor([0.1, 0.3]) for n in snapshot(model)}
    fitted = with_fitted_vectors(model.eval(), averaged)
    assert [name for name in fitted if fitted[name] is weight]
    load_weights(model, fitted)
    torch.testing.assert_close(model.eval()(torch.eye(2)), weight / 4)
