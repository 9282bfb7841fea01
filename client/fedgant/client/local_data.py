"""The images that a client trains on: its own, or a leased shard."""

from pathlib import Path, PurePosixPath

from fedgant.client.options import ClientOptions
from fedgant.client.validation import InvalidResponseError
from fedgant.common.data import own, partitions
from fedgant.common.data.builtin import open_builtin
from fedgant.common.data.images import Images, Source
from fedgant.common.data.site_names import site_name
from fedgant.common.errors import InputError
from fedgant.common.plan import Plan, Sharding
from fedgant.proto import coordinator_pb2 as pb


class SiteData:
    """The images that a client brings itself."""

    def __init__(self, data: own.OwnData, source: Source, plan: Plan) -> None:
        self.images = source.load()
        self.fingerprint = self.images.fingerprint(plan.run_id)
        self._name_hint = site_name(data)

    def offer(self, samples: int) -> pb.JoinRequest.OwnData:
        return pb.JoinRequest.OwnData(
            samples=samples, fingerprint=self.fingerprint, name_hint=self._name_hint
        )

    def load(self, seat: pb.JoinResponse) -> Images:
        return self.images


class LeasedData:
    """The run's data set, from which a client loads the shard that it is leased."""

    def __init__(self, plan: Plan, options: ClientOptions) -> None:
        if not plan.sharding:
            raise InputError(
                "In this run each client brings its own data. Add --data with a folder of class "
                "folders, an .npz or .csv file, or MODULE:FUNCTION for a torch Dataset."
            )
        self._plan, self._sharding = plan, plan.sharding
        source = _open_whole_set(plan, plan.sharding, options.data_root)
        self._pool = partitions.draw_pool(
            source, plan.sharding.data, plan.sharding.limit, plan.seed
        )
        if self._pool.fingerprint() != plan.sharding.fingerprint:
            raise InputError(
                f"This copy of {plan.sharding.train or plan.sharding.data} differs from the "
                "coordinator's. Point --data-root at an identical one."
            )

    def load(self, seat: pb.JoinResponse) -> Images:
        if seat.shard >= self._sharding.shards:
            raise InvalidResponseError("answer", f"there is no shard {seat.shard + 1}")
        classes = len(self._plan.images.classes)
        return partitions.load_shard(
            self._pool, self._sharding, seat.shard, classes, self._plan.seed
        )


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
