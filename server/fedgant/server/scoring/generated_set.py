"""The test set: generated images, labelled and filtered by the joint model."""

import math

import torch
from torch import Tensor

from fedgant.common.data.images import Images
from fedgant.common.inference import Classifier
from fedgant.common.seeds import derive_seed
from fedgant.server.scoring.gant import doubt
from fedgant.server.scoring.networks import NOISE_SIZE, Generator, from_working

_IMAGES = 3000
_MIN_IMAGES_PER_CLASS = 50


@torch.no_grad()
def generate_test_set(
    generator: Generator, joint: Classifier, classes: Tensor, keep: float, seed: int
) -> Images:
    """`classes` are those that the generator has seen."""
    random = torch.Generator().manual_seed(derive_seed(seed, "test set"))
    per_class = max(_IMAGES // len(classes), _MIN_IMAGES_PER_CLASS)

    def generate(label: Tensor) -> Tensor:
        noise = torch.randn(per_class, NOISE_SIZE, generator=random).to(joint.device)
        pixels = generator(noise, label.repeat(per_class).to(joint.device))
        return from_working(pixels, joint.images.shape).cpu()

    x = torch.cat([generate(label) for label in classes])
    return label_and_filter(x, joint.predict(x).softmax(1), keep)


def label_and_filter(x: Tensor, probabilities: Tensor, keep: float) -> Images:
    """Filters within each class, since one threshold on Y would empty the hard classes."""
    labels, doubts = probabilities.argmax(1), doubt(probabilities)
    kept = []
    for label in labels.unique():
        members = (labels == label).nonzero()[:, 0]
        count = max(1, math.floor(keep * len(members) + 0.5))
        kept.append(members[doubts[members].argsort(stable=True)[:count]])
    return Images(x, labels).select(torch.cat(kept))
