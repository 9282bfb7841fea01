"""`fedgant serve` and `fedgant run`: from the arguments to a claimed folder with a run in it."""

import asyncio
import gc
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from fedgant.cli.hosting.listeners import ListenOptions, plan_listeners, plan_metrics
from fedgant.cli.output.suggestions import as_argument
from fedgant.cli.workers.backends import open_workers
from fedgant.cli.workers.local_clients import LocalClients
from fedgant.common import logs
from fedgant.common.config.loader import ConfigSource, default_config, load_settings
from fedgant.common.config.settings import Settings
from fedgant.common.config.user_code import ModelSource, model_name
from fedgant.common.data.handover import Handover, keeping_in
from fedgant.common.errors import InputError
from fedgant.common.process import begin_imports, end_imports, keep_freed_memory, share_one_heap
from fedgant.common.text import counted
from fedgant.common.wire.network import Address
from fedgant.server.storage.folders import RunFolder
from fedgant.server.storage.lookup import as_begun, check_folder, choose_folder
from fedgant.server.storage.serve_command import ServeCommand

if TYPE_CHECKING:
    from fedgant.cli.hosting.runner import Runner
    from fedgant.common.data.own import OwnData


@dataclass(frozen=True)
class HostOptions:
    """The arguments that `serve` and `run` share."""

    config: ConfigSource
    assignments: Sequence[str]
    out: Path | None
    runs: Path
    device: str
    model: ModelSource | None = None
    """From Python, as is `test`. They stand in for the settings of those names."""
    test: "OwnData | None" = None
    metrics: str | None = None

    def settings(self, defaults: Mapping[str, object]) -> Settings:
        chosen = [] if self.model is None else [f"model={model_name(self.model)}"]
        is_demo = self.config is None and not defaults
        config = default_config(self.assignments) if is_demo else self.config
        return load_settings(config, [*self.assignments, *chosen], defaults)

    def arguments(self) -> tuple[str, ...]:
        """These options as command-line words, less the choice of folder."""
        words = [as_argument(self.config)] if isinstance(self.config, Path) else []
        words += [word for assignment in self.assignments for word in ("--set", assignment)]
        words += ["--metrics", self.metrics] if self.metrics else []
        return (*words, *([] if self.device == "auto" else ["--device", self.device]))


def coordinator_threads(settings: Settings) -> int:
    """The number of CPU threads for the coordinator.

    It is fixed, like the clients', so that the scores do not depend on the number of cores.
    """
    return max(2, settings.training.threads)


@dataclass(frozen=True)
class Job:
    """A run that is ready to be carried out, for as long as its folder is claimed."""

    folder: Path
    work: Callable[[], Awaitable[None]]

    async def carry_out(self) -> None:
        try:
            await self.work()
        finally:
            # gRPC prints a traceback for any call that is still ending when the event loop closes.
            if ending := asyncio.all_tasks() - {asyncio.current_task()}:
                await asyncio.wait(ending, timeout=2)


def in_foreground(hosted: AbstractContextManager[Job]) -> None:
    """Carries out a job on this thread, in a process that does nothing else."""
    share_one_heap()
    begin_imports()
    keep_freed_memory()
    with hosted as job:
        # Each full collection would go through all of torch's objects, and hold up every call.
        gc.freeze()
        asyncio.run(job.carry_out())


@contextmanager
def serving(
    options: HostOptions,
    listen: ListenOptions,
    keep_serving: bool,
    in_background: Callable[[Address], None] | None = None,
) -> Iterator[Job]:
    settings, listening = options.settings({}), plan_listeners(listen)
    metrics = plan_metrics(options.metrics, listening)
    note = ServeCommand(
        directory=str(Path.cwd()),
        arguments=(*options.arguments(), *(["--keep-serving"] if keep_serving else [])),
        **{key: str(value) for key, value in vars(listen).items() if value},
    )
    _check_out(settings, options, LocalClients(), allow_finished=keep_serving)
    with _hosting(settings, options, note, LocalClients(), keep_serving) as runner:
        work = partial(runner.serve, listening, keep_serving, in_background, metrics)
        yield Job(runner.folder.path, work)


@contextmanager
def running(
    options: HostOptions,
    clients: LocalClients,
    count: int | None,
    ray: str | None,
    dashboard: str | None = None,
) -> Iterator[Job]:
    """`dashboard` is the address of a page that shows the run."""
    sites = len(clients.sites)
    settings = options.settings(
        {"data.name": "custom", "federation.clients": sites} if sites else {}
    )
    if sites and sites != settings.federation.clients:
        raise InputError(
            f"federation.clients is {settings.federation.clients}, but --data gives "
            f"{counted(sites, 'client')}. Add --set federation.clients={sites}."
        )
    if not sites and settings.data.name == "custom" and not settings.data.train:
        raise InputError(
            "The clients have no data. Give --data PATH once for each, or set data.train to one "
            "folder to split among them."
        )
    clients.check_scoring(settings)
    metrics = plan_metrics(options.metrics)
    note = ServeCommand(directory=str(Path.cwd()), arguments=(), listen=None)
    _check_out(settings, options, clients, allow_finished=False)
    # With Ray, `cuda` is about the workers' nodes, and this one may have no GPU.
    own = replace(options, device="auto") if ray and options.device.lower() == "cuda" else options
    with (
        open_workers(settings, clients, count, ray, options.device) as workers,
        _hosting(
            settings, own, note, clients, allow_finished=False, handover=workers.handover
        ) as runner,
    ):
        work = partial(
            runner.run_with_clients, clients, options.device, workers, dashboard, metrics
        )
        yield Job(runner.folder.path, work)


def _check_out(
    settings: Settings, options: HostOptions, clients: LocalClients, allow_finished: bool
) -> None:
    """Checks the --out folder before torch is loaded, so that a mistake is reported at once."""
    if options.out:
        check_folder(RunFolder(options.out), settings, clients.identities, allow_finished)


def _resumes_without_groups(settings: Settings, options: HostOptions, sites: Sequence[str]) -> bool:
    """Whether the run to be resumed has split its data image by image, as it then must again."""
    if not settings.data.train:
        return False
    # What it passes over is logged when the folder is chosen for good.
    with logs.sent_to():
        out = options.out
        folder = RunFolder(out) if out else choose_folder(options.runs, settings, sites)
    sharding = folder.store.load().charter.plan.sharding if folder.holds_run else None
    return sharding is not None and not sharding.whole_groups


@contextmanager
def _hosting(
    settings: Settings,
    options: HostOptions,
    note: ServeCommand,
    clients: LocalClients,
    allow_finished: bool,
    handover: Handover | None = None,
) -> Iterator["Runner"]:
    import torch

    from fedgant.cli.hosting.runner import Runner
    from fedgant.common.models.devices import choose_device
    from fedgant.server.startup.preparation import create_or_resume, numbered_as_begun, prepare

    end_imports()
    out, device, site_paths = options.out, choose_device(options.device), clients.identities
    torch.set_num_threads(coordinator_threads(settings))
    prepare_for = partial(
        prepare,
        sites=[*clients.sites.values()],
        device=device,
        model=options.model,
        test_data=options.test,
        validation=[*map(clients.validation.get, clients.sites)] if clients.validation else (),
        whole_groups=not _resumes_without_groups(settings, options, site_paths),
    )
    with keeping_in(handover):
        preparation = prepare_for(settings)
    folder = RunFolder(out) if out else choose_folder(options.runs, settings, site_paths)
    with folder.claimed():
        # Again, now that no other coordinator can change the answer.
        earlier = check_folder(folder, settings, site_paths, allow_finished)
        if not note.listen and folder.invite_list.invitees():
            raise InputError(
                f"The run in {folder.path} has invites, which `fedgant run` does not take. Use "
                "`fedgant serve`, or choose another --out."
            )
        resumed = folder.holds_run
        if earlier and (begun := as_begun(earlier, settings)) != settings:
            # The config has amended values, and the plan and the shards follow from the first.
            with logs.sent_to():
                preparation = prepare_for(settings := begun)
        if resumed and (numbered := numbered_as_begun(folder, settings, preparation)):
            preparation = prepare_for(numbered)
        preparation = create_or_resume(folder, settings, site_paths, preparation)
        note.write(folder.serving)
        yield Runner(folder, preparation, resumed)
