"""`fedgant check`: what a client would do with a config, a model and data, short of joining."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from fedgant.cli.check.disclosure import Site, show_what_leaves
from fedgant.cli.check.rehearsal import rehearse
from fedgant.cli.check.settings import settings_here
from fedgant.cli.check.trial import try_training
from fedgant.cli.output.terminal import TerminalHandler, say
from fedgant.cli.workers.local_clients import named
from fedgant.client.local_data import LeasedData
from fedgant.client.options import ClientOptions
from fedgant.common import logs
from fedgant.common.config.settings import Settings
from fedgant.common.data import own
from fedgant.common.data.images import Images
from fedgant.common.errors import InputError
from fedgant.common.models.devices import choose_device
from fedgant.common.names import check_name, shard_name
from fedgant.common.plan import ImageSpec
from fedgant.common.text import counted, dimensions, listed
from fedgant.common.wire.channel import Destination
from fedgant.proto import coordinator_pb2 as pb
from fedgant.server.aggregation.divergence import probe_images
from fedgant.server.startup.preparation import Preparation, prepare

_MOST_CLASS_ROWS = 100


@dataclass(frozen=True)
class CheckOptions:
    config: Path | None
    assignments: Sequence[str]
    sites: Sequence[Path]
    model: str | None
    device: str
    name: str | None
    save_samples: Path | None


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
    preparation = prepare(settings, options.sites, device)
    _show_run(settings, preparation, bool(options.sites))
    names: list[str] = []
    for site in _sites(options, preparation):
        say()
        _show_counts(site, preparation.plan.images.classes)
        say()
        rehearse(preparation, site.images, settings.scoring)
        say(try_training(preparation, site.images))
        say()
        target = options.save_samples
        if target and len(options.sites) > 1:
            target /= str(len(names) + 1)
        show_what_leaves(site, preparation, target)
        names.append(site.name)
    say()
    if not names:
        rehearse(preparation, _noise(preparation.plan.images), settings.scoring)
        say("No data was tried. Add --data PATH to try a site's.")
    return list(left_out)


def _check_flags(options: CheckOptions) -> None:
    for site in options.sites:
        own.require_data(site)
    if options.name is not None:
        check_name(options.name)
        if len(options.sites) > 1:
            raise InputError("--name is one client's. Give one --data, or leave --name out.")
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
    plan = preparation.plan
    # It is never dialled.
    client = ClientOptions(Destination.parse("127.0.0.1:50051"), data_root=preparation.data_root)
    for default_name, path in zip(named(options.sites), options.sites, strict=True):
        source = own.open_site(path, plan.images)
        yield Site(
            options.name or default_name,
            source.load(),
            source.files,
            replace(client, data=path),
        )
    if sharding := plan.sharding:
        shards = [shard_name(shard) for shard in range(sharding.shards)]
        shard = shards.index(options.name) if options.name in shards else 0
        images = LeasedData(plan, client).load(pb.JoinResponse(shard=shard))
        yield Site(options.name or shards[shard], images, (), client)


def _noise(spec: ImageSpec) -> Images:
    x = probe_images(spec)
    return Images(x, torch.arange(len(x)) % len(spec.classes))


def _show_counts(site: Site, classes: Sequence[str]) -> None:
    counts = dict(zip(classes, site.images.histogram(len(classes)), strict=True))
    held = {name: count for name, count in counts.items() if count}
    say(f"{site.name}: {counted(len(site.images), 'image')}, all readable", "bold")
    for name, count in list(held.items())[:_MOST_CLASS_ROWS]:
        say(f"{count:>9,}  {name}")
    if len(held) > _MOST_CLASS_ROWS:
        say(f"and {counted(len(held) - _MOST_CLASS_ROWS, 'more class', 'more classes')}")
    if missing := [name for name in classes if name not in held]:
        say(f"It has no images of {listed(missing, most=20)}, which is allowed.")
