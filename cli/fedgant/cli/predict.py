"""`fedgant predict`."""

import json
import logging
import shlex
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, get_args

import numpy as np
import torch
from pydantic import ValidationError
from safetensors.torch import load_file
from torch import Tensor

from fedgant.cli.output.suggestions import as_argument
from fedgant.cli.output.terminal import say
from fedgant.common import logs
from fedgant.common.config.data import is_image_shape
from fedgant.common.config.user_code import check_model_name, is_factory
from fedgant.common.data.conversion_notes import ConversionNotes
from fedgant.common.data.unlabelled import read_unlabelled
from fedgant.common.documents.report import read_report
from fedgant.common.errors import DataError, InputError
from fedgant.common.models.classifier import Classifier
from fedgant.common.models.devices import choose_device
from fedgant.common.plan import ImageSpec, OutputKind
from fedgant.common.tensors.state_dicts import load_weights
from fedgant.common.text import listed
from fedgant.server.startup.initial_model import rebuild_model
from fedgant.server.storage.folders import ResultsFolder

_PATHS_IN_ADVICE = 10


def show_predictions(
    path: Path, given: Sequence[Path], model: str | None, device: str, top: int, as_json: bool
) -> None:
    """Prints the final model's labels for images.

    The images that can be read are answered first, and the others are then an error.
    """
    classifier = _final_model(ResultsFolder(path), given, model, choose_device(device))
    problems: list[str] = []
    answers = []
    with logs.sent_to(_NoteHandler()):
        for file, logits in _logits(classifier, given, problems):
            answer = _answer(file, logits, classifier, top)
            if as_json:
                answers.append(answer)
            else:
                ranked = (f"{one['label']} {one['probability']:.1%}" for one in answer["top"])
                say(f"{file}: {', '.join(ranked)}".replace("\n", "\N{REPLACEMENT CHARACTER}"))
    if as_json:
        document = {"classes": classifier.images.classes, "predictions": answers}
        print(json.dumps(document | {"problems": problems}))
    if problems:
        raise DataError(problems)


def _final_model(
    folder: ResultsFolder, given: Sequence[Path], model: str | None, device: torch.device
) -> Classifier:
    if not (folder.report.is_file() and folder.model.is_file()):
        raise InputError(
            f"{folder.path} has no {folder.report.name} and {folder.model.name}. Give first the "
            "folder of a finished run, an export or a client's state folder, and then the images."
        )
    report = read_report(folder.report)
    if report.images.output not in get_args(OutputKind):
        raise InputError(f"{folder.report} is damaged, or from a newer fedgant. Try an upgrade.")
    damaged = InputError(f"{folder.report} is damaged: its model or its image format is not valid.")
    try:
        images = ImageSpec(**report.images.model_dump(exclude={"augment"}))
    except ValidationError:
        raise damaged from None
    name = report.settings.get("model")
    is_usable = {len(images.mean), len(images.std)} <= {1, images.shape[0]} and all(images.std)
    if not (
        isinstance(name, str) and images.classes and is_image_shape(images.shape) and is_usable
    ):
        raise damaged
    # A folder from somebody else must not choose what is imported.
    if not model and is_factory(name):
        paths = map(as_argument, given) if len(given) <= _PATHS_IN_ADVICE else ["IMAGE..."]
        line = shlex.join(["fedgant", "predict", as_argument(folder.path), *paths, "--model", name])
        raise InputError(
            f"This run used its own model, {name!r}, and code is imported only when you name it. "
            f"Get the module, check it, and run: {line}"
        )
    try:
        name = check_model_name(model or name)
    except ValueError as error:
        raise InputError(f"Cannot build the model: {error}.") from None
    classifier = rebuild_model(name, images, folder.model, device)
    load_weights(classifier.model, load_file(folder.model))
    return classifier


def _logits(
    classifier: Classifier, given: Sequence[Path], problems: list[str]
) -> Iterator[tuple[str, Tensor]]:
    notes = ConversionNotes()
    for chunk in read_unlabelled(given, classifier.images, problems):
        for name, image in chunk:
            notes.add(name, image)
        x = torch.from_numpy(np.stack([image.pixels for _, image in chunk])).contiguous()
        yield from zip((name for name, _ in chunk), classifier.predict(x), strict=True)
    notes.log(listed(map(str, given), most=2))


class _NoteHandler(logs.LineHandler):
    """Prints to stderr, since the answers on stdout are often read by a program."""

    def emit(self, record: logging.LogRecord) -> None:
        print(self.format(record), file=sys.stderr)


def _answer(file: str, logits: Tensor, classifier: Classifier, top: int) -> dict[str, Any]:
    if not logits.isfinite().all():
        raise InputError(f"The model gives NaN or infinity for {file}, so its weights are damaged.")
    classes, probabilities = (
        classifier.images.classes,
        classifier.task.probabilities(logits[None])[0],
    )
    ranked = [
        {"label": classes[index], "probability": float(probabilities[index])}
        for index in logits.argsort(descending=True, stable=True)[:top].tolist()
    ]
    return {"image": file, **ranked[0], "top": ranked, "logits": logits.tolist()}
