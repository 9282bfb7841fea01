"""`fedgant check`: what a client would do with a config, a model and data, short of joining."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch.nn.functional import one_hot

from fedgant.cli.check.advice import advice_on
from fedgant.cli.check.counts import Split, show_pooled, show_site
from fedgant.cli.check.disclosure import show_what_leaves
from fedgant.cli.check.privacy_page import write_privacy_page
from fedgant.cli.check.rehearsal import rehearse
from fedgant.cli.check.retraining import show_cost, show_folds
from fedgant.cli.check.settings import settings_here
from fedgant.cli.check.site import Site, open_site
from fedgant.cli.check.trial import describe_training, try_training
from fedgant.cli.output.terminal import TerminalHandler, say
from fedgant.cli.workers.local_clients import named, paired
from fedgant.client.options import ClientOptions
from fedgant.common import logs
from fedgant.common.config.settings import Settings
from fedgant.common.data import own
from fedgant.common.data.images import Images
from fedgant.common.data.shareable import require_shareable
from fedgant.common.errors import InputError
from fedgant.common.models.devices import choose_device
from fedgant.common.names import check_name, shard_name
from fedgant.common.plan import ImageSpec, Plan
from fedgant.common.text import counted, dimensions, listed
from fedgant.common.wire.channel import Destination
from fedgant.server.aggregation.class_weights import weights_from
from fedgant.server.aggregation.divergence import probe_images
from fedgant.server.startup.cost import warning_of_few_steps
from fedgant.server.startup.preparation import Preparation, prepare

_NOISE_BATCHES = 4
_TYPICAL_IMAGES = 1000
"""The size of the site that a time is given for, when there is no data."""


@dataclass(frozen=True)
class CheckOptions:
    config: Path | None
    assignments: Sequence[str]
    sites: Sequence[Path]
    model: str | None
    device: str
    name: str | None
    save_samples: Path | None
    validation: Sequence[Path] = ()
    shareable: Sequence[Path] = ()
    privacy_page: Path | None = None


def run_check(options: CheckOptions) -> None:
    # The data is opened twice, and would give its notes twice.
    terminal = TerminalHandler()
    terminal.addFilter(said := _FirstTime())
    with logs.sent_to(terminal):
        left_out = _check(options)
    unchecked = f" Not checked: {listed(left_out)}." if left_out else ""
    warnings = counted(said.warnings, "warning")
    outcome = f"has ended with {warnings} to read above" if said.warnings else "has passed"
    say(f"The check {outcome}, and nothing was sent.{unchecked}", "bold")


class _FirstTime(logging.Filter):
    """Lets each line through once, and counts the warnings."""

    def __init__(self) -> None:
        self._seen: set[str] = set()
        self.warnings = 0

    def filter(self, record: logging.LogRecord) -> bool:
        is_new = record.getMessage() not in self._seen
        self._seen.add(record.getMessage())
        self.warnings += is_new and record.levelno >= logging.WARNING
        return is_new


def _check(options: CheckOptions) -> list[str]:
    """Returns the settings that could not be checked on this machine."""
    _check_flags(options)
    device = choose_device(options.device)
    assignments = [*options.assignments, *([f"model={options.model}"] if options.model else [])]
    settings, left_out = settings_here(options.config, assignments, len(options.sites))
    for key, reason in left_out.items():
        say(f"Going on without {key}, which only the coordinator needs. {reason}", "yellow")
    torch.set_num_threads(settings.training.threads)
    preparation = prepare(settings, options.sites, device, validation=options.validation)
    _show_run(settings, preparation, bool(options.sites))
    if sites := list(_sites(options, preparation)):
        has_test = preparation.test is not None or "data.test" in left_out
        has_test &= not preparation.local
        _try_sites(sites, preparation, settings, has_test, options.save_samples)
    else:
        say()
        _try_noise(preparation, settings)
        say("No data was tried. Add --data PATH to try a site's.")
    write_privacy_page(options.privacy_page, settings, preparation.plan, sites, options.config)
    return list(left_out)


def _try_noise(preparation: Preparation, settings: Settings) -> None:
    plan, noise = preparation.plan, _noise(preparation.plan.images)
    rehearse(preparation, noise, settings.scoring, plan.given_class_weights)
    if plan.retraining_folds:
        images = noise.select(torch.arange(_NOISE_BATCHES * plan.training.batch_size) % len(noise))
        pace = try_training(preparation, images, plan.given_class_weights)
        show_cost(preparation, settings, pace, _TYPICAL_IMAGES)


def _try_sites(
    sites: Sequence[Site],
    preparation: Preparation,
    settings: Settings,
    has_test: bool,
    save_to: Path | None,
) -> None:
    plan = preparation.plan
    splits = [Split.of(site, plan) for site in sites]
    pooled = sum(splits[1:], splits[0])
    weights = _class_weights(pooled, plan)
    for number, (site, split) in enumerate(zip(sites, splits, strict=True), 1):
        say()
        show_site(site, split, plan)
        if plan.retraining_folds:
            show_folds(site, plan)
        say()
        rehearse(preparation, site.images, settings.scoring, weights)
        pace = try_training(preparation, site.images, weights)
        say(describe_training(preparation, site, pace, settings.max_audition_epochs))
        if few := warning_of_few_steps(settings, [len(site.auditioned)]):
            say(few, "yellow")
        if plan.retraining_folds:
            show_cost(preparation, settings, pace, len(site.images))
        say()
        target = save_to / str(number) if save_to and len(sites) > 1 else save_to
        show_what_leaves(site, preparation, settings.evaluation.metric, target)
    say()
    if len(sites) > 1:
        show_pooled(pooled, len(sites), plan.images)
        say()
    for advice in advice_on(pooled, len(sites), plan.images, settings, has_test):
        say(f"Advice: {advice}", "yellow")


def _check_flags(options: CheckOptions) -> None:
    paired(named(options.sites), options.validation)
    for data in (*options.sites, *options.validation):
        own.require_data(data)
    if options.shareable and len(options.shareable) != len(options.sites):
        raise InputError("Give one --shareable for each --data, in the same order.")
    for given in options.shareable:
        require_shareable(given)
    if options.name is not None:
        check_name(options.name)
        if len(options.sites) > 1:
            raise InputError("--name is one client's. Give one --data, or leave --name out.")
    page = options.privacy_page
    if page and (page.suffix.lower() not in (".html", ".htm") or not page.parent.is_dir()):
        raise InputError(f"--privacy-page is {page}. Give a .html file, in a folder that exists.")
    target = options.save_samples
    if target and target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise InputError(f"{target} is in use. Give --save-samples a new or empty folder.")


def _show_run(settings: Settings, preparation: Preparation, has_sites: bool) -> None:
    images, model = preparation.plan.images, preparation.classifier.model
    parameters = counted(sum(weight.numel() for weight in model.parameters()), "parameter")
    say(
        f"The config is valid: {counted(settings.federation.clients, 'client')}, "
        f"{counted(settings.federation.rounds, 'round')}, {len(images.classes):,} classes."
    )
    say(
        f"The model {settings.model} has {parameters}, and takes {dimensions(images.shape)} images."
    )
    if preparation.test:
        say(f"The coordinator's test data has {counted(len(preparation.test), 'image')}.")
    if has_sites and settings.data.name == "custom" and not settings.data.classes:
        say("data.classes is not set, so these are the classes seen here. A run's may differ.")


def _sites(options: CheckOptions, preparation: Preparation) -> Iterator[Site]:
    """Yields the sites to try, named as `run` and `join` name them.

    Of a split set, only one shard is tried.
    """
    # It is never dialled.
    client = ClientOptions(Destination.parse("127.0.0.1:50051"), data_root=preparation.data_root)
    validation = paired(sites := named(options.sites), options.validation)
    shareable = dict(zip(sites, options.shareable, strict=False))
    for name, path in sites.items():
        own_options = replace(
            client, data=path, validation=validation.get(name), shareable=shareable.get(name)
        )
        yield open_site(options.name or name, own_options, preparation)
    if sharding := preparation.plan.sharding:
        shards = [shard_name(shard) for shard in range(sharding.shards)]
        shard = shards.index(options.name) if options.name in shards else 0
        yield open_site(options.name or shards[shard], client, preparation, shard)


def _noise(spec: ImageSpec) -> Images:
    x = probe_images(spec)
    y = torch.arange(len(x)) % len(spec.classes)
    return Images(x, one_hot(y, len(spec.classes)) if spec.is_multi_label else y)


def _class_weights(pooled: Split, plan: Plan) -> tuple[float, ...]:
    """The weights that a run of the sites seen here would train with."""
    if not plan.balances_classes:
        return plan.given_class_weights
    *counts, images = pooled.training.images.tolist()
    weights = weights_from(counts, images, plan.images)
    heaviest = sorted(zip(weights, plan.images.classes, strict=True), reverse=True)
    shown = listed(f"{weight:.3g} for {name}" for weight, name in heaviest)
    say(f"By the images seen here, the class weights are {shown}. A run goes by all its clients'.")
    return weights
