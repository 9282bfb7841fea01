import pytest
import torch

from fedgant.common.errors import InputError
from fedgant.common.models.devices import choose_device


@pytest.fixture
def gpus(monkeypatch):
    def pretend(count):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: count > 0)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)

    return pretend


def test_clients_spread_over_the_gpus_by_seat(gpus):
    gpus(2)
    assert [str(choose_device("auto", seat)) for seat in range(3)] == ["cuda:0", "cuda:1", "cuda:0"]
    assert str(choose_device("cuda:0", seat=1)) == "cuda:0"


def test_auto_is_the_cpu_without_a_gpu(gpus):
    gpus(0)
    assert choose_device("auto") == torch.device("cpu")


@pytest.mark.parametrize(
    ("count", "device", "expected"),
    [
        (0, "cuda", "needs a CUDA GPU"),
        (0, "mps", "needs an Apple GPU"),
        (2, "cuda:2", "the last GPU here is cuda:1"),
        (2, "gpu", "is unknown"),
    ],
)
def test_a_device_that_is_not_there(gpus, count, device, expected):
    gpus(count)
    with pytest.raises(InputError, match=expected):
        choose_device(device)
