"""From settings to a run that can start: its plan, model and test set, and its charter."""

import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

import torch

from fedgant.common import logs
from fedgant.common.config.data import DEFAULT_SHAPE
from fedgant.common.config.privacy_checks import problem_with_metric
from fedgant.common.config.settings import WITH_SUMMARIES, Settings
from fedgant.common.config.user_code import ModelSource, is_factory
from fedgant.common.data import own, partitions
from fedgant.common.data.builtin import open_builtin
from fedgant.common.data.groups import IF_NOT_PATIENTS, has_groups, mirrors_labels
from fedgant.common.data.images import Images, Source
from fedgant.common.data.own import OwnData
from fedgant.common.data.sites import check_shards, check_sites
from fedgant.common.errors import InputError
from fedgant.common.models.classifier import Classifier
from fedgant.common.plan import ImageSpec, Plan, Sharding
from fedgant.common.privacy.budget import Budget
from fedgant.common.tensors.layout import Layout, UnusableError
from fedgant.common.tensors.state_dicts import Tensors, stream, weights_of
from fedgant.common.text import listed
from fedgant.server.logic.state import Charter
from fedgant.server.logic.terms import render_terms
from fedgant.server.startup.initial_model import (
    build_initial_model,
    find_local_layers,
    freeze_layers,
    has_random_head,
    prepare_for_privacy,
    start_from,
    warn_of_normalisation,
)
from fedgant.server.startup.model_checks import review_own_model
from fedgant.server.startup.starting_weights import StartingWeights, read_starting_weights
from fedgant.server.storage.blobs import DamagedFileError
from fedgant.server.storage.folders import RunFolder

_logger = logs.get_logger(__name__)


@dataclass(frozen=True)
class Preparation:
    """All that a coordinator builds from the settings before a run starts or resumes."""

    plan: Plan
    shard_sizes: tuple[int, ...]
    classifier: Classifier
    frozen: frozenset[str]
    """The tensors that never change."""
    test: Images | None
    data_root: Path | None
    """The --data-root with which a client on this machine finds its shard."""
    is_untrained: bool
    """As in the charter."""
    local: frozenset[str] = frozenset()
    """The tensors that each site trains and keeps."""


def prepare(
    settings: Settings,
    sites: Sequence[OwnData],
    device: torch.device,
    model: ModelSource | None = None,
    test_data: OwnData | None = None,
    *,
    validation: Sequence[OwnData | None] = (),
    whole_groups: bool = True,
) -> Preparation:
    """Loads and checks the data and the model, and makes the plan.

    It writes nothing to the run folder, so that bad input leaves none behind. From Python, `model`
    is the one that the settings name, and `test_data` replaces data.test. `validation` has one
    for each site, or none. `whole_groups` is off only to resume a run that began without it.
    """
    data = settings.data
    if data.task == "multi-label":
        _logger.info(
            "This run is multi-label, and GANT's formula needs one label an image. So the run has "
            + (
                "no auditions and no `gant`, and retraining alone gives the shares."
                if settings.scoring.retrains
                else "no auditions, no scores and no payouts. scoring.method: retraining would "
                "score it."
            )
        )
    train = None
    if data.name == "custom":
        images = _custom_images(settings, [*sites, *([] if test_data is None else [test_data])])
        train = own.open_files(data.locate(data.train), images) if data.train else None
    else:
        train, images = open_builtin(data.name, "train", data.root)
    _check_class_weights(settings, images)
    weights = read_starting_weights(settings.weights, settings.model) if settings.weights else None
    images = _with_preprocessing(images, settings, weights)
    source = settings.model if isinstance(model, str | None) else model
    classifier = build_initial_model(source, images, settings.seed, device)
    is_untrained = settings.scoring.retrains and has_random_head(source, classifier, settings.seed)
    warn_of_normalisation(classifier, weights, settings)
    if weights and start_from(weights, classifier, settings):
        is_untrained = False
    frozen = freeze_layers(classifier, settings)
    if local := find_local_layers(classifier, settings, frozen):
        # With local layers fitted to it, even a random model is worth more than a guess.
        is_untrained = False
    if is_factory(settings.model):
        output = review_own_model(classifier, settings.model)
        images = classifier.images = images.model_copy(update={"output": output})
    if settings.privacy.epsilon:
        frozen = prepare_for_privacy(classifier, settings, frozen)
    if problem := problem_with_metric(settings, len(images.classes)):
        raise InputError(f"{problem}.")
    test = load_test_set(settings, images, test_data)
    own_test = test if data.test or test_data is not None else None
    sharding, shards = None, list[Source]()
    if train and not sites:
        sharding, shards = _shard(train, settings, images, whole_groups)
    if data.limit and not sharding:
        _logger.info(
            "data.limit has no effect here: it cuts a set that is split, and not a client's own."
        )
    plan = Plan(
        run_id=uuid.uuid4().hex[:12],
        seed=settings.seed,
        model=settings.model,
        images=images,
        sharding=sharding,
        rounds=settings.federation.rounds,
        training=settings.training,
        compression=settings.compression,
        audition=settings.audition,
        privacy=settings.privacy,
        **settings.private_tests,
        holdout=settings.evaluation.holdout,
        share_scores=settings.evaluation.share_scores,
        retraining_folds=settings.scoring.folds if settings.scoring.retrains else 0,
        evidence=settings.scoring.evidence,
        samples_per_client=settings.scoring.samples_per_client,
        epsilon=settings.scoring.epsilon if settings.scoring.evidence in WITH_SUMMARIES else None,
    )
    if plan.privacy.epsilon and not Budget.of(plan).leaves_room_to_train:
        raise InputError(
            f"The private summary comes out of privacy.epsilon ({plan.privacy.epsilon:g}), and at "
            f"a scoring.epsilon of {plan.epsilon} it leaves too little for training. Lower "
            "scoring.epsilon, or leave it out."
        )
    check_sites(sites, plan, validation, own_test)
    shard_sizes = check_shards(shards, plan, own_test, data.train or data.name) if shards else ()
    root, _ = _root_and_train(settings)
    return Preparation(plan, shard_sizes, classifier, frozen, test, root, is_untrained, local)


def load_test_set(
    settings: Settings, images: ImageSpec, given: OwnData | None = None
) -> Images | None:
    data = settings.data
    if settings.training.local_layers:
        if given is not None or data.test:
            _logger.warning(
                "Warning: data.test is not used, since with training.local_layers the coordinator "
                "has no whole model. Test each site's afterwards, with `fedgant evaluate`."
            )
        return None
    if given is None and data.test:
        given = data.locate(data.test)
    if given is not None:
        return own.open_own(given, images, "test").load()
    if data.name != "custom":
        return open_builtin(data.name, "test", data.root)[0].load()
    if settings.scoring.cross_check:
        raise InputError("scoring.cross_check needs real test images. Give them as data.test.")
    return None


def _custom_images(settings: Settings, sites: Sequence[OwnData]) -> ImageSpec:
    data = settings.data
    visible = [*(data.locate(path) for path in (data.train, data.test) if path), *sites]
    if not data.classes and not visible:
        raise InputError(
            "data.classes is needed, since the coordinator has no data to read them from. "
            "Give their names, as in [cat, dog], or a count."
        )
    classes = data.classes or own.infer_classes(visible, data.task)
    return ImageSpec(
        classes=classes, shape=data.shape or DEFAULT_SHAPE, window=data.window, task=data.task
    )


def _check_class_weights(settings: Settings, images: ImageSpec) -> None:
    given = settings.training.class_weights
    if isinstance(given, dict) and (unknown := sorted(given.keys() - set(images.classes))):
        raise InputError(
            f"training.class_weights names {listed(map(repr, unknown))}, and the classes are "
            f"{listed(map(repr, images.classes), most=10)}. Spell each as it is there."
        )


def _with_preprocessing(
    images: ImageSpec, settings: Settings, weights: StartingWeights | None
) -> ImageSpec:
    channels = images.shape[0]
    if weights and weights.mean and weights.std:
        usual = {"mean": weights.mean, "std": weights.std}
        if channels == 1:
            usual = {key: (fmean(values),) for key, values in usual.items()}
        images = images.model_copy(update=usual)
    chosen = settings.data.model_dump(include={"mean", "std", "augment"}, exclude_none=True)
    images = images.model_copy(update=chosen)
    if not {len(images.mean), len(images.std)} <= {1, channels}:
        raise InputError(
            f"data.mean and data.std need one number, or one for each of the {channels} channels."
        )
    return images


def _shard(
    train: Source, settings: Settings, images: ImageSpec, whole_groups: bool
) -> tuple[Sharding, list[Source]]:
    """Keeps groups whole, unless they are too few for that or the run began without."""
    if train.groups is None or not has_groups(train.groups):
        return _split(train, settings, images, whole_groups=False)
    # Held-out figures would be too good if another shard had the same patient.
    if settings.evaluation.holdout:
        return _split(train, settings, images, whole_groups=True)
    by_groups = None
    if not mirrors_labels(train.labels, train.groups):
        with suppress(InputError):
            by_groups = _split(train, settings, images, whole_groups=True)
    if by_groups and whole_groups:
        return by_groups
    by_images = _split(train, settings, images, whole_groups=False)
    _logger.warning(
        "Warning: this run keeps the shards that it began with, which may separate the images of a "
        "group. A new run would keep each group whole."
        if by_groups
        else f"Warning: the groups of {settings.data.train} are too few, or too uneven, to give "
        "each client whole ones, so it is split image by image. A client may be scored on a "
        f"patient that it trained on, and its share may come out too high. {IF_NOT_PATIENTS}"
    )
    return by_images


def _split(
    train: Source, settings: Settings, images: ImageSpec, whole_groups: bool
) -> tuple[Sharding, list[Source]]:
    data = settings.data
    pool = partitions.draw_pool(train, data.name, data.limit, settings.seed, whole_groups)
    sharding = Sharding(
        data=data.name,
        train=_root_and_train(settings)[1],
        limit=data.limit,
        partition=data.partition,
        shards=settings.federation.clients,
        fingerprint=pool.fingerprint(whole_groups),
        whole_groups=whole_groups,
    )
    shards = partitions.split(pool, sharding, len(images.classes), settings.seed)
    return sharding, [pool.select(shard) for shard in shards]


def _root_and_train(settings: Settings) -> tuple[Path | None, str | None]:
    """Splits the data's place into this machine's part and the part that clients are told."""
    data = settings.data
    if not data.train:
        return Path(data.root).expanduser().absolute() if data.root else None, None
    given = Path(data.train).expanduser()
    if given.is_absolute() or ".." in given.parts:
        found = data.locate(data.train).resolve()
        return found.parent, found.name
    return data.locate(".").absolute(), given.as_posix()


def numbered_as_begun(
    folder: RunFolder, settings: Settings, preparation: Preparation
) -> Settings | None:
    """The settings to prepare with, if a run began without the class names that its data has."""
    begun, found = folder.store.load().charter.plan.images.classes, preparation.plan.images.classes
    if begun == found or begun != tuple(map(str, range(len(found)))):
        return None
    _logger.warning(
        "Warning: this run keeps the numbered classes that it began with, so a label must mean "
        "the same at every site. A new run would go by the class names in the data."
    )
    return settings.model_copy(update={"data": settings.data.model_copy(update={"classes": begun})})


def create_or_resume(
    folder: RunFolder, settings: Settings, sites: Sequence[str], preparation: Preparation
) -> Preparation:
    """Creates the run in a claimed folder, or checks that the one there can be resumed.

    Returns the preparation to go on with.
    """
    model = weights_of(preparation.classifier.model)
    if not folder.holds_run:
        charter = Charter(
            settings=settings,
            plan=preparation.plan,
            initial_model=folder.blobs.put(stream(model)),
            shard_sizes=preparation.shard_sizes,
            sites=tuple(sites),
            frozen=tuple(sorted(preparation.frozen)),
            local=tuple(sorted(preparation.local)),
            is_untrained=preparation.is_untrained,
        )
        folder.store.create(charter.model_copy(update={"terms": render_terms(charter)}))
        return preparation
    charter = folder.store.load().charter
    preparation = _as_begun(preparation, charter.plan.images)
    advice = "Restore it to resume the run, or choose another --out."
    if preparation.plan.model_copy(update={"run_id": charter.plan.run_id}) != charter.plan:
        raise InputError(f"The data has changed since the run in {folder.path} began. {advice}")
    try:
        if charter.frozen is not None and (other := preparation.frozen ^ set(charter.frozen)):
            raise UnusableError(f"{min(other)} was frozen and is not, or the reverse")
        if other := preparation.local ^ set(charter.local):
            raise UnusableError(f"{min(other)} was a local layer and is not, or the reverse")
        Layout(model).read(_initial_model(folder, charter, model))
    except UnusableError as problem:
        raise InputError(
            f"The model has changed since the run in {folder.path} began: {problem}. {advice}"
        ) from None
    return preparation


def _initial_model(folder: RunFolder, charter: Charter, built: Tensors) -> Path:
    """The run's initial model. If its file is damaged, the same settings have built it again."""
    try:
        return folder.blobs.checked(charter.initial_model)
    except DamagedFileError:
        folder.blobs.put(stream(built))
        return folder.blobs.checked(charter.initial_model)


def _as_begun(preparation: Preparation, begun: ImageSpec) -> Preparation:
    """Makes a resumed run use its model as it always has, whatever a new run would do."""
    plan, classifier = preparation.plan, preparation.classifier
    images = plan.images.model_copy(update=begun.model_dump(include={"mean", "std", "output"}))
    if images == plan.images or images != begun:
        return preparation
    _logger.warning(
        f"Warning: this run keeps what it began with: a mean of {list(begun.mean)}, a std of "
        f"{list(begun.std)}, and the model's outputs read as {begun.output}. A new run would "
        "differ."
    )
    return replace(
        preparation,
        plan=plan.model_copy(update={"images": images}),
        classifier=Classifier(classifier.model, images, classifier.device),
    )
