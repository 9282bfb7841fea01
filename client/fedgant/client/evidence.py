"""What a client sends for scoring: a sample batch of its images, or a private summary."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import safetensors.torch
from torch import Tensor

from fedgant.client.state_folder import default_run_path
from fedgant.common.data.groups import groups_by_class
from fedgant.common.data.images import Images
from fedgant.common.data.sample_batch import apart_from, by_label_mix, choose_batch
from fedgant.common.errors import InputError
from fedgant.common.files import exclusive, sha256, write_atomically
from fedgant.common.plan import Plan
from fedgant.common.privacy.summary import Summary, summarise
from fedgant.common.tensors.state_dicts import encode


def set_aside_samples(
    data: Images, count: int, seed: int, sent: str | None = None
) -> tuple[Images, Tensor]:
    """The sample batch, and the rows to audition on.

    `sent` is the hash of a batch that the coordinator has. Earlier releases went by the label mix
    alone, and a client that has sent such a batch keeps to it.
    """
    if sent and count:
        batch, rest = by_label_mix(data, seed).split([count, len(data) - count])
        if sha256(encode_samples(data.select(batch))) == sent:
            return data.select(batch), apart_from(batch, rest, data)
    batch, rest = choose_batch(data, count, seed)
    return data.select(batch), rest


def class_groups(samples: Images, classes: int) -> list[int]:
    """How many groups each class of a sample batch comes from. It is empty without groups."""
    return [] if samples.groups is None else groups_by_class(samples, classes)


def encode_samples(samples: Images) -> bytes:
    return encode({"x": samples.x, "y": samples.y})


class KeptSummary:
    """A client's private summary, drawn once and kept on disk so that epsilon is spent once."""

    def __init__(
        self,
        plan: Plan,
        data: Images,
        state: Path | None,
        recorded: Callable[[], bytes] | None = None,
        states: Path | None = None,
    ) -> None:
        """In a private run, the record keeps it with all other answers, and `recorded` gives it."""
        self._plan, self._data, self._recorded = plan, data, recorded
        # The noisy count is needed to join, so the place cannot depend on the client's name.
        folder = state or default_run_path(plan.run_id, states)
        own = "" if recorded else data.fingerprint(plan.run_id)[:16]
        self.path = folder / f"summary-{own}.safetensors"
        self._hash_file = self.path.with_suffix(".sha256")

    def draw_once(self) -> Summary:
        if not self._recorded:
            self._draw_unless_kept()
        return Summary(**safetensors.torch.load(self.read()))

    def _draw_unless_kept(self) -> None:
        assert self._plan.epsilon
        with exclusive(self.path.with_suffix(".lock"), self.path.parent, "client", "--state"):
            if not self.path.exists():
                content = encode(vars(summarise(self._data, self._plan.images, self._plan.epsilon)))
                write_atomically(self._hash_file, sha256(content).encode(), secret=True)
                write_atomically(self.path, content, secret=True)

    def read(self) -> bytes:
        """The content of the file. It raises InputError if that is not as it was drawn."""
        if self._recorded:
            return self._recorded()
        content = self.path.read_bytes()
        with suppress(safetensors.SafetensorError):
            safetensors.torch.load(content)
            # Earlier releases kept no hash.
            if (
                not self._hash_file.exists()
                or self._hash_file.read_bytes() == sha256(content).encode()
            ):
                return content
        raise InputError(
            f"{self.path} is damaged. Restore it: a new summary would spend epsilon again."
        )
