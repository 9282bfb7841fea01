"""`evaluate` and `predict`. Each argument means what the flag of that name does."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import cast

import torch

from fedgant.api.calls import Data, Model, PathLike, as_call, own_data, restoring_torch_state
from fedgant.cli.evaluate import assess
from fedgant.cli.output.evaluation import print_notes, print_warnings
from fedgant.cli.predict import Prediction, PredictOptions, Predictor
from fedgant.common.documents.evaluation import Metrics
from fedgant.common.errors import DataError


def evaluate(
    folder: PathLike,
    data: Data,
    *,
    model: Model | None = None,
    device: str | torch.device = "auto",
) -> Metrics:
    """Tests a finished run's model on labelled images, and prints any warnings and notes."""
    with as_call(), restoring_torch_state(str(device)):
        found = assess(Path(folder).expanduser(), own_data(data), model, str(device))
    print_warnings(found.warnings)
    print_notes(found.notes)
    return found.metrics


def predict(
    folder: PathLike,
    data: Data | Sequence[PathLike],
    *,
    model: Model | None = None,
    device: str | torch.device = "auto",
    threshold: float | None = None,
    sensitivity: float | None = None,
) -> list[Prediction]:
    """Labels images with a finished run's model. Any that cannot be read is an error."""
    # A list of anything but paths is a Dataset.
    are_paths = isinstance(data, list | tuple) and all(
        isinstance(one, str | os.PathLike) for one in data
    )
    images = [own_data(one) for one in cast(Sequence[Data], data if are_paths else [data])]
    options = PredictOptions(
        Path(folder).expanduser(), images, model, str(device), threshold, sensitivity
    )
    with as_call(), restoring_torch_state(str(device)):
        predictions = list(predictor := Predictor(options))
    if predictor.problems:
        raise DataError(predictor.problems)
    return predictions
