"""--shareable: drawing the sample batch only from the images that have consent."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from pydantic import TypeAdapter, ValidationError
from torch import Tensor

from fedgant.client.evidence import encode_samples
from fedgant.client.local_data import SiteData
from fedgant.client.options import ClientOptions
from fedgant.client.training.trainer import Trainer
from fedgant.common import logs
from fedgant.common.data.groups import Mask
from fedgant.common.data.images import Images, Source
from fedgant.common.data.sample_batch import choose_batch, spared
from fedgant.common.data.shareable import Matcher
from fedgant.common.files import sha256, write_atomically
from fedgant.common.plan import Plan
from fedgant.common.seeds import derive_seed
from fedgant.common.text import counted

_logger = logs.get_logger(__name__)

_KEPT_BATCH = TypeAdapter(tuple[list[int], str])


@dataclass(frozen=True)
class Shareable:
    """The training images of a site that have consent."""

    is_listed: Mask
    candidates: Tensor
    """The rows of those that the audition can spare."""
    count: int
    """How many the batch has."""

    @classmethod
    def of(
        cls, options: ClientOptions, source: Source, site: SiteData, plan: Plan
    ) -> "Shareable | None":
        """None without --shareable, or if the plan takes no samples."""
        if options.shareable is None or options.data is None:
            return None
        if plan.evidence != "samples":
            _logger.info("No image is sent in this run, so --shareable is not needed.")
            return None
        data = site.images
        matcher = Matcher(
            options.data, source, site.is_trained_on, data, site.held_out, plan.images
        )
        is_listed = matcher.match(options.shareable)
        candidates, asked = spared(data, is_listed), plan.sample_batch_size(len(data))
        count, qualified = min(asked, len(candidates)), int(is_listed.sum())
        _logger.info(
            f"{qualified:,} of this client's {counted(len(data), 'training image')} "
            f"{'is' if qualified == 1 else 'are'} shareable, and its sample batch has {count:,}."
        )
        if count < min(asked, qualified):
            _logger.info(
                "It keeps the rest, since its own model needs them to learn their classes."
            )
        if count < asked:
            _logger.info(
                f"The run asks for {asked:,}. With fewer, the generated test set is less like this "
                "site's images, which can lower its score."
            )
        return cls(is_listed, candidates, count)

    def narrowed(self, plan: Plan) -> Plan:
        """The plan as far as what leaves is concerned."""
        return plan.model_copy(update={"samples_per_client": self.count})

    def choose(self, trainer: Trainer) -> Tensor:
        """The rows of the batch."""
        data, seed = trainer.data.select(self.candidates), derive_seed(trainer.seed, "samples")
        return self.candidates[choose_batch(data, self.count, seed)[0]]

    def covers(self, samples: Images, data: Images) -> bool:
        wanted, pixels = {image.tobytes() for image in samples.x.numpy()}, data.x.numpy()
        return not wanted.difference(
            pixels[row].tobytes() for row in np.flatnonzero(self.is_listed)
        )


def settle_batch(
    trainer: Trainer, shareable: Shareable | None, folder: Path, is_settled: bool
) -> None:
    """Tells the trainer its batch, and whether that may leave.

    Once the coordinator has a batch, which `is_settled` says, the audition must still leave that
    one out, whatever the list has become. So its rows are stored before it is sent.
    """
    file, data = folder / "sample-batch.json", trainer.data
    if not is_settled:
        file.unlink(missing_ok=True)
        if shareable:
            trainer.batch_rows = rows = shareable.choose(trainer)
            kept = _KEPT_BATCH.dump_json((rows.tolist(), _hash(data.select(rows))))
            write_atomically(file, kept, secret=True)
        return
    trainer.batch_rows = _kept_rows(file, data)
    if not shareable:
        return
    samples = trainer.split_for_audition()[0]
    if trainer.batch_rows is None and _hash(samples) != trainer.sent_samples:
        # What was sent is not known, so nothing is sent as a copy of it.
        trainer.batch_rows, trainer.withholds_batch = shareable.choose(trainer), True
    elif not shareable.covers(samples, data):
        trainer.withholds_batch = True
        _logger.warning(
            "Warning: this client's earlier sample batch has images that are no longer shareable. "
            "It will not send them again. If the coordinator has them, it keeps them until its "
            "operator runs `fedgant purge` on the finished run."
        )


def _kept_rows(file: Path, data: Images) -> Tensor | None:
    with suppress(FileNotFoundError, ValidationError, IndexError):
        rows, digest = _KEPT_BATCH.validate_json(file.read_bytes())
        if _hash(data.select(kept := torch.tensor(rows, dtype=torch.int64))) == digest:
            return kept
    return None


def _hash(samples: Images) -> str:
    return sha256(encode_samples(samples))
