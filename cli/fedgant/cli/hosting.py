"""`fedgant serve` and `fedgant run`: from the arguments to a claimed folder with a run in it."""

import asyncio
import gc
from collections.abc import Awaitable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from fedgant.cli.listening import ListenOptions, plan_listening
from fedgant.cli.suggestions import as_argument
from fedgant.cli.terminal import say
from fedgant.common.allocator import share_one_heap
from fedgant.common.config.loading import default_config, load_settings
from fedgant.common.config.settings import Settings
from fedgant.common.errors import InputError
from fedgant.common.wording import counted
from fedgant.server.storage.finding import check_folder, choose_folder
from fedgant.server.storage.run_folder import RunFolder
from fedgant.server.storage.serving_note import ServingNote

if TYPE_CHECKING:
    from fedgant.cli.conducting import Conductor


@dataclass(frozen=True)
class HostOptions:
    config: Path | None
    assignments: Sequence[str]
    out: Path | None
    runs: Path
    device: str

    def arguments(self) -> tuple[str, ...]:
        """As they would be typed again, less the choice of folder."""
        words = [as_argument(self.config)] if self.config else []
        words += [word for assignment in self.assignments for word in ("--set", assignment)]
        return (*words, *([] if self.device == "auto" else ["--device", self.device]))


def coordinator_threads(settings: Settings) -> int:
    """Fixed, like the clients' threads, so that the scores do not depend on the number of cores."""
    return max(2, settings.training.threads)


def serve_clients(options: HostOptions, listen: ListenOptions, keep_serving: bool) -> None:
    config = options.config or default_config(options.assignments)
    settings = load_settings(config, options.assignments)
    listening = plan_listening(listen)
    note = ServingNote(
        directory=str(Path.cwd()),
        arguments=(*options.arguments(), *(["--keep-serving"] if keep_serving else [])),
        **{key: str(value) for key, value in vars(listen).items() if value},
    )
    _check_out(settings, options, (), allow_finished=keep_serving)
    with _hosting(settings, options, note, allow_finished=keep_serving) as conductor:
        asyncio.run(_to_the_last_call(conductor.serve(listening, keep_serving)))


def run_with_workers(
    options: HostOptions, sites: Sequence[Path], count: int | None, ray: str | None
) -> None:
    defaults = {"data.name": "custom", "federation.clients": len(sites)} if sites else {}
    config = options.config or (None if sites else default_config(options.assignments))
    settings = load_settings(config, options.assignments, defaults)
    if sites and len(sites) != settings.federation.clients:
        raise InputError(
            f"federation.clients is {settings.federation.clients}, but --data gives "
            f"{counted(len(sites), 'client')}. Add --set federation.clients={len(sites)}."
        )
    if not sites and settings.data.name == "custom" and not settings.data.train:
        raise InputError(
            "The clients have no data. Give --data PATH once for each, or set data.train to one "
            "folder to split among them."
        )
    note = ServingNote(directory=str(Path.cwd()), arguments=(), listen=None)
    _check_out(settings, options, sites, allow_finished=False)
    from fedgant.cli.staffing import hired

    with (
        hired(settings, count, ray, options.device) as workers,
        _hosting(settings, options, note, sites) as conductor,
    ):
        asyncio.run(_to_the_last_call(conductor.run_with_clients(sites, options.device, workers)))


async def _to_the_last_call(job: Awaitable[None]) -> None:
    """gRPC prints a traceback for any call that is still ending when the event loop closes."""
    try:
        await job
    finally:
        if ending := asyncio.all_tasks() - {asyncio.current_task()}:
            await asyncio.wait(ending, timeout=2)


def _check_out(
    settings: Settings, options: HostOptions, sites: Sequence[Path], allow_finished: bool
) -> None:
    """Before torch is loaded, so that a mistake is reported at once."""
    if options.out:
        check_folder(RunFolder(options.out), settings, _absolute(sites), allow_finished)


def _absolute(sites: Sequence[Path]) -> list[str]:
    return [str(site.absolute()) for site in sites]


@contextmanager
def _hosting(
    settings: Settings,
    options: HostOptions,
    note: ServingNote,
    sites: Sequence[Path] = (),
    allow_finished: bool = False,
) -> Iterator["Conductor"]:
    import torch

    from fedgant.cli.conducting import Conductor
    from fedgant.common.devices import choose_device
    from fedgant.server.chartering import charter_run
    from fedgant.server.preparation import prepare

    out, device, site_paths = options.out, options.device, _absolute(sites)
    share_one_heap()
    torch.set_num_threads(coordinator_threads(settings))
    preparation = prepare(settings, sites, choose_device(device), say)
    # Each full collection would go through all of torch's objects, and hold up every call.
    gc.freeze()
    folder = RunFolder(out) if out else choose_folder(options.runs, settings, site_paths, say)
    with folder.claimed():
        # Again, now that no other coordinator can change the answer.
        check_folder(folder, settings, site_paths, allow_finished)
        if not note.listen and folder.roster.guests():
            raise InputError(
                f"The run in {folder.path} has invites, which `fedgant run` does not take. Use "
                "`fedgant serve`, or choose another --out."
            )
        resumed = folder.holds_run
        charter_run(folder, settings, site_paths, preparation)
        note.write(folder.serving)
        yield Conductor(folder, preparation, resumed)
