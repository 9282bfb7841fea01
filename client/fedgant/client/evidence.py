"""Which of a client's images are shared, and which are left for its audition."""

import torch
from torch import Tensor

from fedgant.common.data.images import Images


def set_aside_samples(data: Images, count: int, seed: int) -> tuple[Images, Tensor]:
    """The sample batch, and the rows of the rest.

    The batch has one of each class first, and then follows the label mix.
    Copies of a shared image are left out of the rest too, unless too little would remain.
    """
    random = torch.Generator().manual_seed(seed)
    shuffled = torch.randperm(len(data), generator=random)
    labels = data.y[shuffled]
    depth = torch.empty(len(data), dtype=torch.float64)
    for label in labels.unique():
        members = labels == label
        size = int(members.sum())
        depth[members] = torch.arange(size, dtype=torch.float64) / size
    order = shuffled[depth.argsort(stable=True)]
    samples, rest, pixels = data.select(order[:count]), order[count:], data.x.numpy()
    shared = {image.tobytes() for image in samples.x.numpy()}
    is_unshared = torch.tensor([pixels[row].tobytes() not in shared for row in rest.tolist()])
    return samples, rest[is_unshared] if 2 * is_unshared.sum() >= len(rest) else rest
