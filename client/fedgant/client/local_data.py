"""The images that a client trains on and holds out: its own, or a leased shard."""

from pathlib import Path, PurePosixPath

import numpy as np

from fedgant.client.options import ClientOptions
from fedgant.client.privacy_record import DataSet
from fedgant.client.validation import InvalidResponseError
from fedgant.common.data import holdout, own, partitions
from fedgant.common.data.builtin import open_builtin
from fedgant.common.data.images import Images, Source
from fedgant.common.data.site_names import site_name, title
from fedgant.common.errors import InputError
from fedgant.common.plan import Plan, Sharding
from fedgant.proto import coordinator_pb2 as pb


class SiteData:
    """The images that a client brings itself."""

    def __init__(
        self,
        data: own.OwnData,
        source: Source,
        plan: Plan,
        validation: tuple[own.OwnData, Source] | None = None,
    ) -> None:
        """Loads and splits the images. `validation` takes the place of the plan's holdout."""
        self.images = whole = source.load()
        """Those that it trains on. Nothing but the evaluation sees any other."""
        self.held_out: Images | None = None
        self.is_trained_on = np.ones(len(whole), bool)
        """For each image of the source."""
        if validation:
            self.held_out = validation[1].load()
            titles = title(data), title(validation[0])
            self.is_trained_on = ~holdout.left_out_for_validation(
                whole, self.held_out, plan, *titles
            )
        elif plan.holdout:
            self.is_trained_on = ~holdout.held_out_of_site(whole, plan, title(data))
            self.held_out = whole.part(~self.is_trained_on)
        self.images = whole.part(self.is_trained_on)
        # Rounds could not be compared if a client came back with other held-out images.
        salt = self.held_out.fingerprint(plan.run_id) if self.held_out else plan.run_id
        self.fingerprint = self.images.fingerprint(salt) if self.images else ""
        self.sets = [DataSet.of(data, whole, plan)] if plan.privacy.epsilon else []
        """For the site's record of private runs."""
        if self.sets and validation and self.held_out:
            self.sets.append(DataSet.of(validation[0], self.held_out, plan))
        self._name_hint = site_name(data)

    def offer(self, samples: int, token: str = "") -> pb.JoinRequest.OwnData:
        """A `token` takes the place of the fingerprint."""
        return pb.JoinRequest.OwnData(
            samples=samples, fingerprint=token or self.fingerprint, name_hint=self._name_hint
        )

    def load(self, seat: pb.JoinResponse) -> Images:
        return self.images

    def load_held_out(self, seat: pb.JoinResponse) -> Images | None:
        return self.held_out


class LeasedData:
    """The run's data set, from which a client loads the shard that it is leased."""

    def __init__(self, plan: Plan, options: ClientOptions) -> None:
        if not plan.sharding:
            raise InputError(
                "In this run each client brings its own data. Add --data with a folder of class "
                "folders, a .csv, .npz or .parquet file, or MODULE:FUNCTION for a torch Dataset."
            )
        self._plan, self._sharding = plan, (sharding := plan.sharding)
        self._held_out: dict[int, Images | None] = {}
        source = _open_whole_set(plan, sharding, options.data_root)
        self._pool = partitions.draw_pool(
            source, sharding.data, sharding.limit, plan.seed, sharding.whole_groups
        )
        if self._pool.fingerprint(sharding.whole_groups) != sharding.fingerprint:
            raise InputError(
                f"This copy of {sharding.train or sharding.data} differs from the "
                "coordinator's. Point --data-root at an identical one."
            )
        self._rows = partitions.split(self._pool, sharding, len(plan.images.classes), plan.seed)

    def load(self, seat: pb.JoinResponse) -> Images:
        if seat.shard >= self._sharding.shards:
            raise InvalidResponseError("answer", f"there is no shard {seat.shard + 1}")
        plan, rows = self._plan, self._rows[seat.shard]
        classes = len(plan.images.classes)
        images, self._held_out[seat.shard] = partitions.load_shard(
            self._pool, self._sharding, seat.shard, classes, plan.seed, plan.holdout, rows
        )
        return images

    def load_held_out(self, seat: pb.JoinResponse) -> Images | None:
        if seat.shard not in self._held_out:
            self.load(seat)
        return self._held_out[seat.shard]


def open_validation(data: own.OwnData | None, plan: Plan) -> tuple[own.OwnData, Source] | None:
    return None if data is None else (data, own.open_own(data, plan.images, "validation"))


def _open_whole_set(plan: Plan, sharding: Sharding, root: Path | None) -> Source:
    if sharding.data != "custom":
        source, spec = open_builtin(sharding.data, "train", root)
        if (len(spec.classes), spec.shape) != (len(plan.images.classes), plan.images.shape):
            raise InvalidResponseError(
                "settings", f"their classes or shape are not {sharding.data}'s"
            )
        return source
    train = PurePosixPath(sharding.train or "")
    if train.is_absolute() or ".." in train.parts:
        raise InputError(f"The coordinator names {str(train)!r}, which is outside --data-root.")
    if not root:
        raise InputError(
            f"This run splits {str(train)!r} among its clients. Give the folder that holds your "
            "copy as --data-root, or bring other data with --data."
        )
    return own.open_files(root / train, plan.images)
