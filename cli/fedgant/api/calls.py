"""What all of the API's functions share: the types of their arguments, and how a call behaves."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

import torch
from torch import nn
from torch.utils.data import Dataset

from fedgant.cli.output.terminal import TERMINAL
from fedgant.common import logs
from fedgant.common.data.own import OwnData
from fedgant.common.errors import explained
from fedgant.common.models.devices import restoring_generators

PathLike: TypeAlias = str | os.PathLike[str]
Data: TypeAlias = PathLike | Dataset[Any]
Model: TypeAlias = str | nn.Module | Callable[..., nn.Module]


def own_data(data: Data) -> OwnData:
    return Path(data).expanduser() if isinstance(data, str | os.PathLike) else data


@contextmanager
def as_call() -> Iterator[None]:
    """Prints what a command would, and raises its errors as a command would word them."""
    try:
        with logs.sent_to(TERMINAL):
            yield
    except (OSError, RuntimeError) as error:
        if not (known := explained(error)):
            raise
        raise known from error


@contextmanager
def restoring_torch_state(device: str) -> Iterator[None]:
    """Puts back torch's threads and generators, which a run sets and the caller may rely on."""
    threads = torch.get_num_threads()
    try:
        with restoring_generators(device):
            yield
    finally:
        torch.set_num_threads(threads)
