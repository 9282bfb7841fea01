"""DP-SGD, after Abadi et al., "Deep learning with differential privacy" (2016).

Nothing here is drawn from the run's seed, and no choice rests on an exact figure of the data.
"""

import secrets
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from fedgant.client.training.augmentation import Augmenter
from fedgant.client.training.optimizer import Optimizer
from fedgant.client.training.views import Views
from fedgant.common.config.privacy import private_audition_epochs, private_solo_rounds
from fedgant.common.config.settings import TrainingSettings
from fedgant.common.data.images import Images
from fedgant.common.documents.spending import Spending
from fedgant.common.limits import MAX_EPOCHS
from fedgant.common.models.classifier import Classifier
from fedgant.common.models.devices import has_room, seed_generators
from fedgant.common.plan import Plan
from fedgant.common.privacy.budget import Budget
from fedgant.common.privacy.gaussian import secret_noise, secret_uniform
from fedgant.common.privacy.gradients import ClippedGradients


class PrivateSgd:
    """All of one client's private training in a run: how many steps it takes, and how noisy."""

    def __init__(
        self, plan: Plan, samples: int, epochs: int | None = None, holds_out: bool = False
    ) -> None:
        """`samples` is the count that the client has made known, and never its exact one."""
        self._plan, self.samples = plan, samples
        self._batch_size = min(plan.training.batch_size, samples)
        self._steps = round(samples / self._batch_size)
        """In an epoch."""
        self.audition_epochs = 0
        if plan.evidence != "none":
            asked = plan.audition.epochs
            auto = private_audition_epochs(plan.rounds, plan.training.epochs)
            self.audition_epochs = min(auto if asked == "auto" else asked, MAX_EPOCHS)
        # An image trains the solo model of every fold but its own.
        solos = max(plan.retraining_folds - 1, 1) if plan.retraining_folds else 0
        self.solo_rounds = private_solo_rounds(plan.rounds, plan.retraining_folds)
        rounds = plan.rounds + solos * len(self.solo_rounds)
        steps = self._steps * (rounds * (epochs or plan.training.epochs) + self.audition_epochs)
        self.spending: Spending = Budget.of(plan).spend(
            self._batch_size / samples, steps, holds_out
        )

    def train(
        self,
        classifier: Classifier,
        data: Images,
        settings: TrainingSettings,
        before_step: Callable[[], None],
        rows: Tensor,
        class_weights: Sequence[float] = (),
        views: Views | None = None,
        is_without_a_fold: bool = False,
    ) -> Iterator[float]:
        """Gives each epoch's mean loss, which is exact and must stay at the site."""
        device, max_norm = classifier.device, self._plan.privacy.max_grad_norm
        is_mixed = settings.precision == "bfloat16"
        gradients = ClippedGradients(classifier, max_norm, class_weights, bool(views), is_mixed)
        optimizer = Optimizer(gradients.parameters, settings, fused=False)
        deviation = self.spending.noise_multiplier * gradients.bound
        folds = self._plan.retraining_folds
        expected = self._batch_size * (1 - 1 / folds if is_without_a_fold and folds > 1 else 1)
        augmenter, random = Augmenter(classifier.images), torch.Generator()
        x, y = views.features if views else data.x, data.y.to(device)
        x = x.to(device if has_room(device, x.nbytes) else "cpu")

        for _ in range(settings.epochs):
            classifier.train()
            total, seen = torch.zeros((), device=device), 0
            for _ in range(self._steps):
                # With a seed that is known, one more image would change the draws of all others.
                seed_generators(secrets.randbits(63), device)
                random.manual_seed(secrets.randbits(63))
                batch = rows[secret_uniform([len(rows)]) < self.spending.sample_rate]
                sums = [torch.zeros(p.shape, device=device) for p in gradients.parameters]
                before_step()
                for part in batch.split(gradients.at_once) if len(batch) else ():
                    inputs = x[(views.pick(part, random) if views else part).to(x.device)].to(
                        device
                    )
                    if not views:
                        draws = augmenter.draw(len(part), random, device)
                        inputs = augmenter.apply(inputs, draws, slice(None))
                    total += gradients.add_to(sums, inputs, y[part.to(device)])
                    before_step()
                for parameter, clipped in zip(gradients.parameters, sums, strict=True):
                    noise = (deviation * secret_noise(clipped.shape)).float().to(device)
                    parameter.grad = ((clipped + noise) / expected).to(parameter.dtype)
                optimizer.step()
                seen += len(batch)
            optimizer.zero_grad()
            yield float(total.nan_to_num()) / max(seen, 1)
