"""Made-up answers of a model, for the tests of evaluation."""

import torch

from fedgant.common.evaluation.sums import Sums


def made_up(images, classes, *, present=None, is_multi_label=False, seed=0):
    """Logits, labels and groups of three images. Only the first `present` classes occur."""
    generator, present = torch.Generator().manual_seed(seed), present or classes
    if is_multi_label:
        labels = (torch.rand(images, classes, generator=generator) < 0.2).long()
        labels[:, present:] = 0
        signal = 2 * labels - 1.5
    else:
        labels = (torch.rand(images, generator=generator) ** 2 * present).long()
        signal = 1.5 * torch.nn.functional.one_hot(labels, classes)
    logits = signal + torch.randn(images, classes, generator=generator)
    return logits, labels, torch.arange(images) // 3


def by_site(logits, labels, groups, sites=4):
    """Each site's sums, as the coordinator reads them."""
    parts = [groups % sites == site for site in range(sites)]
    sent = [Sums.of(logits[part], labels[part], groups[part]).encode() for part in parts]
    return [Sums.decode(content, logits.shape[1], labels.ndim == 2) for content in sent]


def pooled(logits, labels, groups):
    return Sums.merge(*by_site(logits, labels, groups))
