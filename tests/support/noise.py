"""The noise of a private client's tests, made repeatable."""

import torch

from fedgant.common.config.settings import Settings
from fedgant.common.privacy import noisy_counts
from support.states import plan_for


def seed_noise(monkeypatch, scale=1.0):
    random = torch.Generator().manual_seed(0)
    monkeypatch.setattr(
        noisy_counts, "secret_noise", lambda shape: scale * torch.randn(*shape, generator=random)
    )


def private_settings(epsilon=3, scoring=(), **sections):
    scoring = {"evidence": "none"} | dict(scoring)
    return Settings(privacy={"epsilon": epsilon}, scoring=scoring, **sections)


def private_plan(*arguments, **sections):
    settings = private_settings(*arguments, **sections)
    folds = settings.scoring.folds * settings.scoring.retrains
    return plan_for(settings, retraining_folds=folds, **settings.private_tests)
