"""The test set: generated images, labelled and filtered by the joint model."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from fedgant.common.inference import Classifier
from fedgant.common.seeds import derive_seed
from fedgant.common.working_images import from_working
from fedgant.server.scoring.blends import Blends
from fedgant.server.scoring.gant import doubt
from fedgant.server.scoring.near_copies import are_near_copies
from fedgant.server.scoring.networks import Generator

_IMAGES = 3000
_MIN_IMAGES_PER_CLASS = 30


@dataclass(frozen=True)
class GeneratedSet:
    x: Tensor
    asked: Tensor
    """The class that the generator was asked for."""
    joint: Tensor
    """The joint model's logits."""
    is_near_copy: Tensor


@torch.no_grad()
def generate_test_set(
    generator: Generator, joint: Classifier, keep: float, seed: int
) -> GeneratedSet:
    random = torch.Generator().manual_seed(derive_seed(seed, "test set"))
    drafts = generator.drafts
    per_class = max(_IMAGES // len(drafts.classes), _MIN_IMAGES_PER_CLASS)
    asked = drafts.classes.repeat_interleave(per_class)
    x = torch.empty(len(asked), *joint.images.shape, dtype=torch.uint8)
    is_near_copy = torch.zeros(len(asked), dtype=torch.bool)
    for places in torch.arange(len(asked)).split(per_class):
        labels = asked[places]
        drafted = drafts.draw(labels, random)
        pixels = generator(drafted, labels, random)
        x[places] = from_working(pixels, joint.images.shape).cpu()
        if isinstance(drafts, Blends):
            # A distorted copy is still a copy, so it is the draft that is measured.
            samples = drafts.pixels[drafts.labels == labels[0]]
            is_near_copy[places] = are_near_copies(drafted.clamp(-1, 1), samples)
    logits = joint.predict(x).nan_to_num(0, 0, 0)
    kept = least_doubted(logits.softmax(1), keep)
    return GeneratedSet(x[kept], asked[kept], logits[kept], is_near_copy[kept])


def least_doubted(probabilities: Tensor, keep: float) -> Tensor:
    """Filters within each class, since one threshold on Y would empty the hard classes."""
    labels, doubts = probabilities.argmax(1), doubt(probabilities)
    kept = []
    for label in labels.unique():
        members = (labels == label).nonzero()[:, 0]
        count = max(1, math.floor(keep * len(members) + 0.5))
        kept.append(members[doubts[members].argsort(stable=True)[:count]])
    return torch.cat(kept).sort().values
