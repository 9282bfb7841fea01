import torch
from torch.overrides import TorchFunctionMode

from fedgant.common.data.working_images import from_working, to_working


class LargestFloatTensor(TorchFunctionMode):
    values = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.is_floating_point():
            self.values = max(self.values, result.numel())
        return result


def test_large_images_are_scaled_there_and_back_a_few_at_a_time():
    shape = (1, 128, 128)
    x = torch.arange(256, dtype=torch.uint8).view(-1, 1, 1, 1).expand(-1, *shape)
    with LargestFloatTensor() as largest:
        working = to_working(x, shape)
        back = from_working(working, shape)
    assert working.shape == (256, 1, 32, 32)
    assert back.equal(x)
    assert largest.values <= x.numel() / 4
