"""`run`, `serve` and `join`. Each argument means what the flag of that name does."""

import asyncio
import contextlib
import os
from collections.abc import Mapping, Sequence
from concurrent import futures
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path
from threading import Thread
from typing import Any, TypeAlias

import torch

from fedgant.api.calls import Data, Model, PathLike, as_call, own_data, restoring_torch_state
from fedgant.cli.hosting import jobs
from fedgant.cli.hosting.jobs import Job
from fedgant.cli.hosting.listeners import ListenOptions
from fedgant.cli.report import present_to_client
from fedgant.cli.workers.local_clients import LocalClients, named, paired
from fedgant.client.join import join as join_run
from fedgant.client.options import DEFAULT_WAIT_SECONDS, ClientOptions
from fedgant.client.training.loop import TrainingStep
from fedgant.common.config.loader import as_assignment
from fedgant.common.data.own import OwnData
from fedgant.common.documents.report import Report, read_report
from fedgant.common.errors import FedgantError, InputError
from fedgant.common.names import check_name
from fedgant.common.wire.channel import Destination
from fedgant.common.wire.network import Address
from fedgant.server.storage.folders import ResultsFolder

Config: TypeAlias = PathLike | Mapping[str, Any]


class Background:
    """Runs a coordinator on a thread of its own, since a notebook's thread has an event loop."""

    def __init__(self, hosted: AbstractContextManager[Job]) -> None:
        """Sets the run up on the caller's thread, where it can be interrupted."""
        self._claim, self._runner = ExitStack(), asyncio.Runner(loop_factory=asyncio.new_event_loop)
        self._job = self._claim.enter_context(hosted)
        self.folder = self._job.folder.absolute()
        self.outcome = Future[None]()
        self._loop = self._runner.get_loop()
        self._task = self._loop.create_task(self._job.carry_out())
        Thread(target=self._work, name="coordinator", daemon=True).start()

    def close(self) -> None:
        # The loop is closed once the job has ended.
        with contextlib.suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self._task.cancel)
        self.outcome.exception()

    def _work(self) -> None:
        try:
            with self._claim, self._runner:
                self._loop.run_until_complete(self._task)
        except asyncio.CancelledError:
            self.outcome.set_exception(FedgantError("The coordinator was closed before the end."))
        except BaseException as error:
            self.outcome.set_exception(error)
        else:
            self.outcome.set_result(None)


@dataclass(frozen=True)
class Result:
    """What `run`, `join` and `Coordinator.wait` return: a finished run's folder and report."""

    folder: Path
    """The run folder or, from `join`, the client's state folder."""
    report: Report = field(repr=False)

    @property
    def model_path(self) -> Path:
        """The final state dict, for `safetensors.torch.load_file`."""
        return ResultsFolder(self.folder).model


class Coordinator:
    """A handle on a coordinator that `serve` has started, which works in the background."""

    def __init__(self, background: Background, address: str) -> None:
        self._background = background
        self.address = address
        """HOST:PORT, with the port that was chosen if 0 was asked for."""
        self.folder = background.folder

    def wait(self) -> Result:
        """Waits until the run is over, and returns its result.

        Interrupting this leaves the coordinator running.
        """
        with as_call():
            self._background.outcome.result()
        return _result(self.folder)

    def close(self) -> None:
        """Ends the coordinator now. The same call to `serve` resumes the run."""
        self._background.close()


def run(
    config: Config | None = None,
    overrides: Mapping[str, Any] | None = None,
    *,
    data: Mapping[str, Data] | Sequence[Data] = (),
    validation: Mapping[str, Data] | Sequence[Data] = (),
    test: Data | None = None,
    model: Model | None = None,
    training_step: TrainingStep | None = None,
    out: PathLike | None = None,
    device: str | torch.device = "auto",
) -> Result:
    """Runs a coordinator and its clients here, and returns when the run is over.

    `config` is a file or a dict, and `overrides` changes it by dotted key, as --set does. `data`
    has each client's images, by name or in a list, and `validation` their held-out images. `test`
    and `model` stand in for the settings data.test and model. `training_step(model, images,
    labels)` gives a batch's mean loss.

    An interrupted run is resumed by the same call.
    """
    sites = _sites(data)
    clients = LocalClients(sites, model, training_step, _validation(validation, sites))
    hosted = jobs.running(
        _host_options(config, overrides, test, model, out, str(device)), clients, None, None
    )
    with as_call(), restoring_torch_state(str(device)), closing(Background(hosted)) as background:
        background.outcome.result()
    return _result(background.folder)


def serve(
    config: Config | None = None,
    overrides: Mapping[str, Any] | None = None,
    *,
    test: Data | None = None,
    model: Model | None = None,
    out: PathLike | None = None,
    device: str | torch.device = "auto",
    listen: str = "127.0.0.1:50051",
    insecure: bool = False,
) -> Coordinator:
    """Starts a coordinator in the background, and returns once clients can join."""
    options, address = (
        _host_options(config, overrides, test, model, out, str(device)),
        Future[Address](),
    )
    hosted = jobs.serving(options, ListenOptions(listen, insecure), False, address.set_result)
    with as_call(), restoring_torch_state(str(device)):
        background = Background(hosted)
        either: list[Future[Any]] = [address, background.outcome]
        futures.wait(either, return_when=futures.FIRST_COMPLETED)
        if not address.done():
            background.outcome.result()
    return Coordinator(background, str(address.result()))


def join(
    target: PathLike,
    *,
    data: Data | None = None,
    validation: Data | None = None,
    name: str | None = None,
    model: Model | None = None,
    training_step: TrainingStep | None = None,
    share_samples: bool = False,
    shareable: Data | None = None,
    share_models: bool = False,
    max_samples: int | None = None,
    max_rounds: int | None = None,
    max_epsilon: float | None = None,
    require_epsilon: float | None = None,
    max_total_epsilon: float | None = None,
    require_secure_aggregation: bool = False,
    peers: PathLike | None = None,
    withhold_scores: bool = False,
    withhold_activity: bool = False,
    data_root: PathLike | None = None,
    device: str | torch.device = "auto",
    state: PathLike | None = None,
    wait: float = DEFAULT_WAIT_SECONDS,
    coordinator_key: str | None = None,
) -> Result:
    """Takes part as one client, and returns with the results. `target` is HOST:PORT or an invite.

    An interrupted client gets its seat back by the same call.
    """
    with as_call(), restoring_torch_state(str(device)):
        options = ClientOptions(
            coordinator=Destination.parse(os.fspath(target)),
            name=name,
            data=None if data is None else own_data(data),
            validation=None if validation is None else own_data(validation),
            data_root=_path(data_root),
            share_samples=share_samples,
            shareable=None if shareable is None else own_data(shareable),
            share_models=share_models,
            max_samples=max_samples,
            max_rounds=max_rounds,
            max_epsilon=max_epsilon,
            require_epsilon=require_epsilon,
            max_total_epsilon=max_total_epsilon,
            require_secure_aggregation=require_secure_aggregation,
            peers=_path(peers),
            withhold_scores=withhold_scores,
            withhold_activity=withhold_activity,
            model=model,
            training_step=training_step,
            device=str(device),
            state=_path(state),
            wait=wait,
            coordinator_key=coordinator_key,
            on_results=present_to_client,
        )
        return _result(join_run(options))


def _host_options(
    config: Config | None,
    overrides: Mapping[str, Any] | None,
    test: Data | None,
    model: Model | None,
    out: PathLike | None,
    device: str,
) -> jobs.HostOptions:
    source = config if isinstance(config, Mapping) else _path(config)
    assignments = [as_assignment(key, value) for key, value in (overrides or {}).items()]
    test_data = None if test is None else own_data(test)
    return jobs.HostOptions(source, assignments, _path(out), Path("runs"), device, model, test_data)


def _sites(data: Mapping[str, Data] | Sequence[Data]) -> dict[str, OwnData]:
    if isinstance(data, str) or not isinstance(data, Mapping | Sequence):
        raise InputError(
            "`data` has the images of each client, as in {'north': first, 'south': second}. To "
            "split one folder among the clients, set data.train."
        )
    if not isinstance(data, Mapping):
        return named(list(map(own_data, data)))
    sites = {str(name): own_data(site) for name, site in data.items()}
    for name in sites:
        check_name(name)
    return sites


def _validation(
    given: Mapping[str, Data] | Sequence[Data], sites: Mapping[str, OwnData]
) -> dict[str, OwnData]:
    if isinstance(given, str) or not isinstance(given, Mapping | Sequence):
        raise InputError("`validation` has each client's held-out images, by name or in a list.")
    if not isinstance(given, Mapping):
        return paired(sites, list(map(own_data, given)))
    if unknown := [name for name in given if str(name) not in sites]:
        raise InputError(f"`validation` names {unknown[0]!r}, which is no client of `data`.")
    return {str(name): own_data(data) for name, data in given.items()}


def _path(path: PathLike | None) -> Path | None:
    return None if path is None else Path(path).expanduser()


def _result(folder: Path) -> Result:
    return Result(folder.absolute(), read_report(folder))
