"""From the clients' evidence to the generator's drafts, with the joint model's view of it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fedgant.common.config.settings import ScoringSettings
from fedgant.common.data.images import Images
from fedgant.common.inference import Classifier
from fedgant.common.summary import Summary
from fedgant.common.working_images import Shape, from_working, to_working
from fedgant.server.scoring import gant
from fedgant.server.scoring.blends import Blends
from fedgant.server.scoring.crops import Crops
from fedgant.server.scoring.examination import BatchCheck
from fedgant.server.scoring.prototypes import Prototypes
from fedgant.server.scoring.shared_samples import SharedSamples
from fedgant.server.scoring.submissions import Submission
from fedgant.server.scoring.workload import is_large, workload_for


@dataclass(frozen=True)
class Reading:
    """The tensors have an entry for each shared sample, in order, or for each prototype."""

    drafts: SharedSamples | Prototypes
    labels: Tensor
    doubts: Tensor
    is_recognised: Tensor
    """Whether the joint model agrees with the label."""


def read_evidence(
    joint: Classifier,
    submissions: Sequence[Submission],
    batches: Mapping[str, BatchCheck],
    settings: ScoringSettings,
) -> Reading:
    shape, evidence = joint.images.shape, [submission.evidence for submission in submissions]

    def view_of(images: Images) -> tuple[Tensor, Tensor]:
        probabilities = joint.predict(images.x).nan_to_num(0, 0, 0).softmax(1)
        return gant.doubt(probabilities), probabilities.argmax(1) == images.y

    if summaries := [part for part in evidence if isinstance(part, Summary)]:
        prototypes = Prototypes(summaries, shape, settings.epsilon)
        labels = prototypes.classes
        x = from_working(prototypes.draw(labels, torch.Generator()).clamp(-1, 1), shape)
        return Reading(prototypes, labels, *view_of(Images(x, labels)))
    shared = Images.join([part for part in evidence if isinstance(part, Images)])
    doubts, is_recognised = view_of(shared)
    # A larger batch, which a claimed count can buy, has no more say than the median one.
    sizes = torch.tensor([len(part) for part in evidence if isinstance(part, Images)])
    batch_weights = (sizes.double().quantile(0.5) / sizes).clamp_max(1)
    batch_weights *= torch.tensor(
        [batches[s.name].credibility if s.name in batches else 1 for s in submissions]
    )
    weights = batch_weights.repeat_interleave(sizes) * gant.sample_weights(
        is_recognised, settings.gant
    )
    return Reading(_drafts_from(shared, weights, shape), shared.y, doubts, is_recognised)


def _drafts_from(shared: Images, weights: Tensor, shape: Shape) -> SharedSamples:
    if is_large(shape):
        return Crops(shared, weights, workload_for(shape, len(shared.y.unique())).shape)
    return Blends(to_working(shared.x, shape), shared.y, weights)
