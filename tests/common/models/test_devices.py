import pytest
import torch

from fedgant.common.errors import InputError
from fedgant.common.models import devices
from fedgant.common.models.devices import check_device, choose_device

# These are torch's own words.
NO_DRIVER = "Found no NVIDIA driver on your system. Please check that you have an NVIDIA GPU"
OLD_DRIVER = "The NVIDIA driver on your system is too old (found version 12040). Please update"
BROKEN_DRIVER = "Unexpected error from cudaGetDeviceCount(). Error 803: system has unsupported"
OLD_CARD = "CUDA error: no kernel image is available for execution on the device\nMore"
BUSY_CARD = "CUDA error: CUDA-capable device(s) is/are busy or unavailable\nMore"


@pytest.fixture
def host(monkeypatch):
    """Makes up a host from its driver's error and each card's. Gives the cards that were tried."""

    def pretend(driver, *cards):
        tried = []

        def fail(error):
            if error:
                raise RuntimeError(error)

        def ones(count, device):
            if device.type == "cuda":
                tried.append(device.index)
                fail(cards[device.index])
            return torch.zeros(count)

        monkeypatch.setattr(torch, "ones", ones)
        monkeypatch.setattr(devices, "using", lambda _: torch.no_grad())
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
        monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
        monkeypatch.setattr(torch.cuda, "init", lambda: fail(driver))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(cards))
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Tesla V100")
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 0))
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90"])
        return tried

    return pretend


def test_clients_spread_over_the_gpus_by_seat_and_touch_no_other(host):
    tried = host(None, None, None)
    check_device("cuda")
    assert [str(choose_device("auto", seat)) for seat in range(3)] == ["cuda:0", "cuda:1", "cuda:0"]
    assert str(choose_device("cuda:0", seat=1)) == "cuda:0"
    assert tried == [0, 1, 0, 0]


def test_auto_is_the_cpu_without_a_gpu(host, logged):
    host(NO_DRIVER)
    assert (choose_device("auto"), logged) == (torch.device("cpu"), [])


@pytest.mark.parametrize(
    ("faults", "cause"),
    [
        ([OLD_DRIVER], "The NVIDIA driver is for CUDA 12.4, and PyTorch"),
        ([BROKEN_DRIVER], "The NVIDIA driver does not start (Unexpected error"),
        ([None, OLD_CARD], "cuda:0 (Tesla V100) has compute capability 7.0, and PyTorch"),
        ([None, BUSY_CARD], "cuda:0 (Tesla V100) fails (CUDA error: CUDA-capable device(s) is"),
    ],
)
def test_a_gpu_that_cannot_be_used_is_named(host, logged, faults, cause):
    host(*faults)
    assert choose_device("auto") == torch.device("cpu")
    (warning,) = logged
    assert f"going on with --device cpu. {cause}" in warning
    with pytest.raises(InputError) as refusal:
        check_device("cuda")
    assert cause in str(refusal.value)


def test_an_old_card_beside_a_good_one_is_passed_over(host, logged):
    host(None, OLD_CARD, None)
    assert [str(choose_device("cuda", seat)) for seat in range(2)] == ["cuda:1", "cuda:1"]
    (warning,) = logged
    assert "going on with --device cuda:1. cuda:0 (Tesla V100) has" in warning


@pytest.mark.parametrize(
    ("faults", "device", "expected"),
    [
        ([NO_DRIVER], "cuda", "needs a CUDA GPU. PyTorch finds none"),
        ([NO_DRIVER], "mps", "needs an Apple GPU"),
        ([None] * 3, "cuda:2", "the last GPU here is cuda:1"),
        ([None] * 3, "gpu", "is unknown"),
    ],
)
def test_a_device_that_is_not_there(host, faults, device, expected):
    host(*faults)
    with pytest.raises(InputError, match=expected):
        choose_device(device)
