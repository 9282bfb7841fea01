"""Training GANT's generator on the clients' evidence.

Every random draw is the CPU's, wherever the networks run.
"""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from fedgant.common.config.data import is_large
from fedgant.common.config.settings import GantSettings, ScoringSettings
from fedgant.common.data.images import Images
from fedgant.common.data.working_images import Shape, to_working
from fedgant.common.errors import FedgantError
from fedgant.common.models.classifier import Classifier
from fedgant.common.models.devices import seed_generators
from fedgant.common.privacy.summary import Summary
from fedgant.common.seeds import derive_seed
from fedgant.server.scoring.gant import losses
from fedgant.server.scoring.gant.drafts import Blends, Crops, SharedSamples
from fedgant.server.scoring.gant.networks import Discriminator, Generator, distort
from fedgant.server.scoring.gant.prototypes import Prototypes
from fedgant.server.scoring.gant.test_set import workload_for
from fedgant.server.scoring.inputs import ClientFiles
from fedgant.server.scoring.measurements import BatchCheck
from fedgant.server.scoring.methods import CURRENT_METHOD, METHODS


@dataclass(frozen=True)
class GantInput:
    """What GANT trains on: the drafts, and the joint model's view of the evidence.

    The tensors have an entry for each shared sample, in order, or for each prototype.
    """

    drafts: SharedSamples | Prototypes
    labels: Tensor
    doubts: Tensor
    is_recognised: Tensor
    """Whether the joint model agrees with the label."""


def gant_input(
    joint: Classifier,
    sent: Sequence[ClientFiles],
    batches: Mapping[str, BatchCheck],
    settings: ScoringSettings,
) -> GantInput:
    shape, evidence = joint.images.shape, [files.evidence for files in sent]

    def view_of(*parts: Images) -> tuple[Tensor, Tensor]:
        logits = torch.cat([joint.predict(part.x) for part in parts]).nan_to_num(0, 0, 0)
        probabilities, labels = joint.task.probabilities(logits), torch.cat([p.y for p in parts])
        return losses.doubt(probabilities), joint.task.is_right(probabilities, labels)

    summaries = [part for part in evidence if isinstance(part, Summary)]
    prototypes = Prototypes(summaries, shape, settings.epsilon) if summaries else None
    sharers = {files.name: files.evidence for files in sent if isinstance(files.evidence, Images)}
    if prototypes and not sharers:
        return GantInput(prototypes, prototypes.classes, *view_of(prototypes.as_images(shape)))
    samples = list(sharers.values())
    # A larger batch, which a claimed count can buy, has no more say than the median one.
    sizes = torch.tensor([len(part) for part in samples])
    # A batch that is short for lack of consent does not lower that median.
    asked = torch.tensor([files.samples_asked for files in sent if files.name in sharers])
    batch_weights = (sizes.maximum(asked).double().quantile(0.5) / sizes).clamp_max(1)
    batch_weights *= torch.tensor(
        [batches[name].credibility if name in batches else 1 for name in sharers]
    )
    weights = batch_weights.repeat_interleave(sizes)
    if prototypes:
        # Mean images bring in their sites' looks, but past half they take the variety away. Among
        # crops they would be blurs, so there they only stand in for a class that has no sample.
        say = 0 if is_large(shape) else min(len(summaries) / len(sharers), 1)
        means, labels = prototypes.as_images(shape), torch.cat([part.y for part in samples])
        theirs = _beside_samples(means, labels, weights, say)
        if len(kept := theirs.nonzero()[:, 0]):
            samples, weights = [*samples, means.select(kept)], torch.cat([weights, theirs[kept]])
    shared = Images.join(samples)
    # Each batch's features are kept from its check.
    doubts, is_recognised = view_of(*samples) if joint.cut else view_of(shared)
    weights = weights * losses.sample_weights(is_recognised, settings.gant)
    return GantInput(_drafts_from(shared, weights, shape), shared.y, doubts, is_recognised)


def _beside_samples(means: Images, labels: Tensor, weights: Tensor, say: float) -> Tensor:
    """The weight of each class's mean image, among samples of these labels and weights.

    It is `say` times that of the class's samples together. Where there are none, it stands alone.
    """
    shared = torch.bincount(labels, weights, int(means.y.max()) + 1)[means.y]
    return torch.where(shared > 0, shared * say, 1)


def _drafts_from(shared: Images, weights: Tensor, shape: Shape) -> SharedSamples:
    if is_large(shape):
        return Crops(shared, weights, workload_for(shape, len(shared.y.unique())).shape)
    return Blends(to_working(shared.x, shape), shared.y, weights)


_DISCRIMINATOR_RATE = 1e-3
_ADAM_BETAS = (0.5, 0.999)
_INSTANCE_NOISE = 0.5
"""Noise on all that the discriminator sees, so that it cannot memorise the few samples."""


class _Adversary:
    """The discriminator, and the shared samples that it tells generated images from."""

    def __init__(
        self,
        samples: SharedSamples,
        doubts: Tensor,
        discriminator: Discriminator,
        settings: GantSettings,
    ) -> None:
        self._samples, self._doubts, self._settings = samples, doubts, settings
        self._discriminator = discriminator
        parameters = discriminator.parameters()
        self._optimizer = torch.optim.Adam(parameters, _DISCRIMINATOR_RATE, _ADAM_BETAS, fused=True)

    def play(self, fake: Tensor, y_fake: Tensor, labels: Tensor, random: torch.Generator) -> Tensor:
        """Trains the discriminator for one step, and returns the generator's loss."""

        def noisy(pixels: Tensor) -> Tensor:
            return pixels + _INSTANCE_NOISE * torch.randn(pixels.shape, generator=random).to(device)

        settings, picked, device = self._settings, self._samples.pick(labels, random), fake.device
        real = distort(self._samples.pixels[picked].to(device), SharedSamples.DISTORTION, random)
        y_real, labels = self._doubts[picked].to(device), labels.to(device)
        if fake.shape != real.shape:
            fake = functional.interpolate(fake, real.shape[2:], mode="area")
        noisy_fake = noisy(fake)
        both = torch.cat([noisy(real), noisy_fake.detach()])
        d_real, d_fake = self._discriminator(both, labels.repeat(2)).chunk(2)
        self._optimizer.zero_grad()
        losses.discriminator_loss(d_real, y_real, d_fake, y_fake, settings).backward()
        self._optimizer.step()
        loss = losses.generator_loss(self._discriminator(noisy_fake, labels), y_fake, settings)
        return loss + settings.coverage * losses.coverage_loss(real, fake, labels)


def train_generator(
    joint: Classifier,
    given: GantInput,
    settings: GantSettings,
    seed: int,
    steps: Iterable[int],
    method: int = CURRENT_METHOD,
) -> Generator:
    """Trains GANT's generator.

    It takes one step for each item of `steps`, through which a caller can follow the progress.
    """
    drafts, shape, classes = given.drafts, joint.images.shape, len(joint.images.classes)
    random = torch.Generator().manual_seed(derive_seed(seed, "gant training"))
    seed_generators(derive_seed(seed, "gant networks"), joint.device)
    # On MPS, older releases of torch have no gradient for `distort`.
    device = torch.device("cpu") if joint.device.type == "mps" else joint.device
    generator, adversary = Generator(drafts, shape, classes).to(device), None
    if isinstance(drafts, SharedSamples):
        discriminator = Discriminator(shape, classes).to(device)
        adversary = _Adversary(drafts, given.doubts, discriminator, settings)
    held = drafts.classes.to(device)
    optimizer = torch.optim.Adam(
        generator.parameters(), drafts.LEARNING_RATE, _ADAM_BETAS, fused=True
    )
    batch_size = workload_for(shape, len(held)).training_batch
    if isinstance(drafts, Crops):
        batch_size = METHODS[method].crops_a_step
    for _ in steps:
        # Classes are drawn equally often, however little of one is held.
        labels = drafts.classes[torch.randint(len(drafts.classes), [batch_size], generator=random)]
        fake = generator(drafts.draw(labels, random), labels, random)
        y_fake, pull = joint_feedback(joint, fake, labels.to(device), settings)
        loss = drafts.STEERING * (pull * fake).sum() / batch_size
        loss += drafts.ANCHOR * generator.offsets.index_select(0, held).square().mean()
        if adversary:
            loss += adversary.play(fake, y_fake, labels, random)
        optimizer.zero_grad()
        loss.backward(inputs=list(generator.parameters()))
        optimizer.step()
    if not generator.offsets.isfinite().all():
        raise FedgantError(
            "GANT diverged. Nothing is lost: score the run with a lower scoring.gant.coverage."
        )
    return generator


def joint_feedback(
    joint: Classifier, fake: Tensor, labels: Tensor, settings: GantSettings
) -> tuple[Tensor, Tensor]:
    """The joint model's doubt about each image, and the gradient of the steering loss.

    A few images at a time, since a large model's activations would not fit for a whole batch.
    """
    joint.eval()
    # cuDNN refuses a backward pass through a recurrent layer in evaluation mode.
    is_recurrent = any(isinstance(layer, torch.nn.RNNBase) for layer in joint.modules())
    doubts, gradients = [], []
    for part, asked in zip(
        fake.split(joint.batch_size), labels.split(joint.batch_size), strict=True
    ):
        pixels = part.detach().requires_grad_()
        scaled = functional.interpolate(pixels, joint.images.shape[1:], mode="bilinear")
        with torch.backends.cudnn.flags(enabled=False) if is_recurrent else nullcontext():
            logits = joint((scaled + 1) * 127.5).to(fake.device)
        doubts.append(losses.doubt(joint.task.probabilities(logits.nan_to_num(0, 0, 0))))
        # A backbone that runs under no_grad passes nothing back, and so does not steer.
        if settings.beta and logits.requires_grad:
            losses.steering_losses(logits, asked, settings).sum().backward(inputs=[pixels])
        gradients.append(torch.zeros_like(pixels) if pixels.grad is None else pixels.grad)
    return torch.cat(doubts), torch.cat(gradients).nan_to_num(0, 0, 0)
