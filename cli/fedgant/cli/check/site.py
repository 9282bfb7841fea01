"""One site as `fedgant check` tries it: its data, split as its client would split it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fedgant.client.consent import choose_evidence
from fedgant.client.local_data import LeasedData, SiteData, open_validation
from fedgant.client.options import ClientOptions
from fedgant.client.privacy_record import describe_total, new_entry, runs_on
from fedgant.client.shareable_batch import Shareable
from fedgant.client.training.trainer import Trainer
from fedgant.common.data import own
from fedgant.common.data.images import Images, Indices
from fedgant.common.errors import InputError
from fedgant.proto import coordinator_pb2 as pb
from fedgant.server.startup.preparation import Preparation


@dataclass(frozen=True)
class Site:
    """One client's data and options."""

    name: str
    options: ClientOptions
    images: Images
    """Those that it trains on."""
    held_out: Images | None
    places: Indices
    """Where each training image is in the site's data, or in its shard's training images."""
    files: Sequence[Path]
    """By place, if the images come from files."""
    samples: Images | None
    auditioned: Tensor
    """The rows of the training images that the audition takes."""
    spent: str | None = None
    """In words, what its data would have spent after this private run."""


def open_site(name: str, options: ClientOptions, preparation: Preparation, shard: int = 0) -> Site:
    """Loads the site's own data or, if it has none, this shard."""
    # Where each client chooses, it is tried with the most that it could send.
    most = choose_evidence(preparation.plan, replace(options, share_samples=True))
    plan, files, places = preparation.plan.narrowed(most), list[Path](), None
    data: SiteData | LeasedData
    shareable = spent = None
    if options.data is None:
        data = LeasedData(plan, options)
    else:
        source = own.open_site(options.data, plan.images)
        data = SiteData(options.data, source, plan, open_validation(options.validation, plan))
        files, places = [*source.files], np.flatnonzero(data.is_trained_on)
        shareable = Shareable.of(options, source, data, plan)
        if plan.privacy.epsilon:
            entry = new_entry(plan, options, data.sets)
            spent = describe_total([*runs_on(entry).values(), entry])
    seat = pb.JoinResponse(shard=shard)
    images, samples = data.load(seat), None
    if not images:
        raise InputError(f"{name} would train on no image. Give it more patients, or --validation.")
    rows = torch.arange(len(images))
    if plan.evidence == "samples":
        trainer = Trainer(plan, name, preparation.classifier, images, None)
        trainer.batch_rows = shareable.choose(trainer) if shareable else None
        samples, rows = trainer.split_for_audition()
    places = np.arange(len(images)) if places is None else places
    return Site(
        name, options, images, data.load_held_out(seat), places, files, samples, rows, spent
    )
