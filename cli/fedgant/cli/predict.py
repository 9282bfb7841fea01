"""`fedgant predict`."""

import json
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, get_args

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

from fedgant.cli.output.suggestions import as_argument
from fedgant.cli.output.terminal import say
from fedgant.common.config.data import is_image_shape
from fedgant.common.config.user_code import check_model_name, is_factory
from fedgant.common.data.folders import pictures_below
from fedgant.common.data.image_files import decode_all
from fedgant.common.data.images import CHUNK
from fedgant.common.documents.report import read_report
from fedgant.common.errors import DataError, InputError, noted_in
from fedgant.common.models.classifier import Classifier
from fedgant.common.models.devices import choose_device
from fedgant.common.plan import ImageSpec, OutputKind
from fedgant.common.tensors.state_dicts import load_weights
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
    for file, logits in _logits(classifier, _files(given, problems), problems):
        answer = _answer(file, logits, classifier, top)
        if as_json:
            answers.append(answer)
        else:
            ranked = (f"{entry['label']} {entry['probability']:.1%}" for entry in answer["top"])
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
    images = ImageSpec(**report.images.model_dump(exclude={"augment"}))
    name = report.settings.get("model")
    is_usable = {len(images.mean), len(images.std)} <= {1, images.shape[0]} and all(images.std)
    if not (
        isinstance(name, str) and images.classes and is_image_shape(images.shape) and is_usable
    ):
        raise InputError(f"{folder.report} is damaged: its model or its image format is not valid.")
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


def _files(given: Sequence[Path], problems: list[str]) -> list[Path]:
    files = []
    for path in given:
        with noted_in(problems):
            if not path.exists():
                raise InputError(f"There is no image or folder {path}.")
            if not (found := pictures_below(path)[0] if path.is_dir() else [path]):
                raise InputError(f"There are no images in {path}.")
            files += found
    return files


def _logits(
    classifier: Classifier, files: Sequence[Path], problems: list[str]
) -> Iterator[tuple[Path, Tensor]]:
    for start in range(0, len(files), CHUNK):
        chunk = files[start : start + CHUNK]
        decoded = list(zip(chunk, decode_all(chunk, classifier.images.shape), strict=True))
        problems += [result for _, result in decoded if isinstance(result, str)]
        if sound := [(file, result) for file, result in decoded if not isinstance(result, str)]:
            x = torch.from_numpy(np.stack([pixels for _, pixels in sound])).contiguous()
            yield from zip((file for file, _ in sound), classifier.predict(x), strict=True)


def _answer(file: Path, logits: Tensor, classifier: Classifier, top: int) -> dict[str, Any]:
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
    return {"image": str(file), **ranked[0], "top": ranked, "logits": logits.tolist()}
