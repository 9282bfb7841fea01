"""The test set: how many images are generated, and how the joint model labels and filters them."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from fedgant.common.config.data import is_large
from fedgant.common.data.images import Images
from fedgant.common.data.working_images import Shape, from_working
from fedgant.common.learning_task import SINGLE_LABEL
from fedgant.common.models.classifier import Classifier
from fedgant.common.seeds import derive_seed
from fedgant.server.scoring.gant.drafts import SharedSamples
from fedgant.server.scoring.gant.losses import doubt
from fedgant.server.scoring.gant.networks import Generator

_SMALL_IMAGES, _LARGE_IMAGES = 3000, 300
"""How many are generated in all, unless that would leave each class too few."""
_TEST_SET_BYTES = 512 << 20


@dataclass(frozen=True)
class Workload:
    """How many images GANT trains on and generates at a time, and in what shape."""

    training_batch: int
    per_class: int
    drawn_at_once: int
    shape: Shape
    """Of the test set. It is the run's, unless that would take too much memory."""


def workload_for(shape: Shape, classes: int) -> Workload:
    """Chooses the workload for images of this shape. `classes` counts those with evidence."""
    if not is_large(shape):
        per_class = max(_SMALL_IMAGES // classes, 30)
        return Workload(64, per_class, drawn_at_once=per_class, shape=shape)
    per_class = max(_LARGE_IMAGES // classes, 15)
    scale = min(math.sqrt(_TEST_SET_BYTES / (classes * per_class * math.prod(shape))), 1)
    height, width = (math.ceil(scale * side) for side in shape[1:])
    return Workload(8, per_class, drawn_at_once=8, shape=(shape[0], height, width))


@dataclass(frozen=True)
class GeneratedSet:
    """The generated test set, after the filter."""

    x: Tensor
    asked: Tensor
    """The class that the generator was asked for."""
    joint: Tensor
    """The joint model's logits."""
    is_near_copy: Tensor


def generate_test_set(
    generator: Generator, joint: Classifier, keep: float, seed: int
) -> GeneratedSet:
    workload = workload_for(joint.images.shape, len(generator.drafts.classes))
    images, is_near_copy = generate(generator, workload, seed)
    logits = joint.predict(images.x).nan_to_num(0, 0, 0)
    kept = least_doubted(joint.task.probabilities(logits), keep)
    x = joint.select(images.x, kept)
    return GeneratedSet(x, images.y[kept], logits[kept], is_near_copy[kept])


@torch.no_grad()
def generate(generator: Generator, workload: Workload, seed: int) -> tuple[Images, Tensor]:
    """The images, labelled as they were asked for, and which of them are near-copies."""
    random = torch.Generator().manual_seed(derive_seed(seed, "test set"))
    drafts = generator.drafts
    asked = drafts.classes.repeat_interleave(workload.per_class)
    x = torch.empty(len(asked), *workload.shape, dtype=torch.uint8)
    is_near_copy = torch.zeros(len(asked), dtype=torch.bool)
    for of_one_class in torch.arange(len(asked)).split(workload.per_class):
        for places in of_one_class.split(workload.drawn_at_once):
            labels = asked[places]
            drafted = drafts.draw(labels, random)
            x[places] = from_working(generator(drafted, labels, random), workload.shape).cpu()
            if isinstance(drafts, SharedSamples):
                # A distorted copy is still a copy, so it is the draft that is measured.
                is_near_copy[places] = drafts.near_copies(drafted, int(labels[0]))
    return Images(x, asked), is_near_copy


def least_doubted(probabilities: Tensor, keep: float) -> Tensor:
    """Selects the part `keep` of the images that the joint model doubts least.

    It filters within each class, since one threshold on Y would empty the hard classes.
    """
    labels, doubts = SINGLE_LABEL.labels(probabilities), doubt(probabilities)
    kept = []
    for label in labels.unique():
        members = (labels == label).nonzero()[:, 0]
        count = max(1, math.floor(keep * len(members) + 0.5))
        kept.append(members[doubts[members].argsort(stable=True)[:count]])
    return torch.cat(kept).sort().values
