"""`fedgant predict`."""

import csv
import io
import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fedgant.cli.final_model import open_final_model
from fedgant.cli.output.suggestions import as_argument
from fedgant.cli.output.terminal import STANDARD_ERROR, say
from fedgant.common import logs
from fedgant.common.config.user_code import ModelSource
from fedgant.common.data.own import OwnData
from fedgant.common.data.unlabelled import read_unlabelled
from fedgant.common.documents.report import Report
from fedgant.common.errors import DataError, InputError
from fedgant.common.evaluation.answers import scores_of
from fedgant.common.evaluation.curves import score_of
from fedgant.common.files import write_atomically
from fedgant.common.models.devices import choose_device
from fedgant.common.text import counted, formula_safe, listed
from fedgant.server.storage.folders import ResultsFolder

_logger = logs.get_logger(__name__)

_PATHS_IN_ADVICE = 10
_STANDARD_OUTPUT = Path("-")


@dataclass(frozen=True)
class Prediction:
    """The final model's answer for one image."""

    image: str
    labels: tuple[str, ...]
    """The classes that it answers, the likeliest first: one or, if multi-label, any number."""
    probabilities: dict[str, float]
    """Of every class, in the run's order."""
    logits: tuple[float, ...]

    @property
    def label(self) -> str:
        """The answer as one word. Several classes are joined by `|`, as in a table of labels."""
        return "|".join(self.labels)


@dataclass(frozen=True)
class PredictOptions:
    """Each is the flag of that name."""

    folder: Path
    images: Sequence[OwnData]
    model: ModelSource | None = None
    device: str = "auto"
    threshold: float | None = None
    sensitivity: float | None = None


class Predictor:
    """Answers the images that can be read. The others are in `problems` afterwards."""

    def __init__(self, options: PredictOptions) -> None:
        if not options.images:
            raise InputError("Name the images to label, as in: fedgant predict DIR photos/")
        paths = [as_argument(path) for path in options.images if isinstance(path, Path)]
        command = ["predict", *(paths if 0 < len(paths) <= _PATHS_IN_ADVICE else ["IMAGE..."])]
        self._classifier, report = open_final_model(
            ResultsFolder(options.folder), options.model, choose_device(options.device), command
        )
        self._images = options.images
        self.classes = report.images.classes
        self.is_multi_label = report.images.is_multi_label
        self.threshold = _threshold(options, report)
        self.problems: list[str] = []

    def __iter__(self) -> Iterator[Prediction]:
        for names, pixels in read_unlabelled(self._images, self._classifier.images, self.problems):
            logits = self._classifier.predict(torch.from_numpy(pixels).contiguous())
            if (broken := ~logits.isfinite().all(1)).any():
                raise InputError(
                    f"The model gives NaN or infinity for {names[int(broken.nonzero()[0])]}, so "
                    "its weights are damaged."
                )
            probabilities = self._classifier.task.probabilities(logits.double()).tolist()
            rows = zip(names, self._given(logits), probabilities, logits.tolist(), strict=True)
            for name, given, chances, row in rows:
                ranked = sorted(given.nonzero().flatten().tolist(), key=lambda index: -row[index])
                labels = tuple(self.classes[index] for index in ranked)
                by_class = dict(zip(self.classes, chances, strict=True))
                yield Prediction(name, labels, by_class, tuple(row))

    def _given(self, logits: Tensor) -> Tensor:
        """For each image and class, whether that class is answered."""
        if self.threshold is None:
            labels = self._classifier.task.labels(logits)
        else:
            is_above = scores_of(logits, self.is_multi_label) >= score_of(self.threshold)
            labels = is_above if self.is_multi_label else is_above[:, 1]
        return labels if self.is_multi_label else labels[:, None] == torch.arange(logits.shape[1])


def _threshold(options: PredictOptions, report: Report) -> float | None:
    threshold, classes = options.threshold, report.images.classes
    has_two = len(classes) == 2 and report.images.task == "single-label"
    if options.sensitivity is not None:
        if threshold is not None:
            raise InputError("Give --threshold or --sensitivity, but not both.")
        if not has_two:
            raise InputError(
                "--sensitivity needs a run with two classes and one label an image. A multi-label "
                "run takes --threshold."
            )
        return _threshold_for(options.sensitivity, report)
    if threshold is not None and not 0 <= threshold <= 1:
        raise InputError(f"--threshold is a probability from 0 to 1, such as 0.2, not {threshold}.")
    if threshold is not None and not has_two and report.images.task == "single-label":
        raise InputError(
            f"--threshold needs two classes or multi-label data, and this run has {len(classes):,} "
            "classes, of which it answers the likeliest."
        )
    return threshold


def _threshold_for(sensitivity: float, report: Report) -> float:
    """The highest of the report's thresholds that was chosen for at least this sensitivity."""
    wanted = sensitivity / 100 if sensitivity > 1 else sensitivity
    tested = (report.evaluation.pooled, report.evaluation.test) if report.evaluation else ()
    metrics = next((one for one in tested if one and one.thresholds), None)
    if metrics is None:
        raise InputError(
            "This run's report has no thresholds, which need the scores of tested images of both "
            "classes. Get some with `fedgant evaluate DIR --data PATH`, and then use --threshold."
        )
    if not (enough := [one for one in metrics.thresholds if 0 < wanted <= one.wanted]):
        offered = listed(f"{one.wanted:g}" for one in metrics.thresholds)
        raise InputError(
            f"The report has no threshold for a sensitivity of {sensitivity:g}. It has them for "
            f"{offered}."
        )
    chosen = min(enough, key=lambda one: one.wanted)
    _logger.info(
        f"Answering {report.images.classes[1]!r} from a probability of {chosen.threshold}, the "
        f"report's threshold for {chosen.wanted:.0%}. On the {counted(metrics.images, 'image')} "
        f"that it was chosen on, it had a sensitivity of {chosen.sensitivity:.1%} and a "
        f"specificity of {chosen.specificity:.1%}."
    )
    return chosen.threshold


def show_predictions(
    options: PredictOptions, top: int = 1, as_json: bool = False, table: Path | None = None
) -> None:
    """Prints the final model's labels for images, or writes them to `table`.

    The images that can be read are answered first, and the others are then an error.
    """
    if table:
        _check_table(table, options.images, as_json)
    with logs.sent_to(STANDARD_ERROR):
        predictor = Predictor(options)
        predictions: Iterable[Prediction] = list(predictor) if as_json else predictor
        if table:
            _write_table(table, predictions, predictor)
        if as_json:
            document = {
                "classes": predictor.classes,
                "threshold": predictor.threshold,
                "predictions": [_as_json(one, top, predictor) for one in predictions],
                "problems": predictor.problems,
            }
            print(json.dumps(document))
        elif not table:
            for prediction in predictions:
                say(_as_line(prediction, top, predictor).replace("\n", "\N{REPLACEMENT CHARACTER}"))
    if predictor.problems:
        raise DataError(predictor.problems)


def _ranked(prediction: Prediction) -> list[str]:
    pairs = zip(prediction.probabilities, prediction.logits, strict=True)
    return [name for name, _ in sorted(pairs, key=lambda pair: -pair[1])]


def _as_line(prediction: Prediction, top: int, predictor: Predictor) -> str:
    def shown(names: Iterable[str]) -> str:
        return ", ".join(f"{name} {prediction.probabilities[name]:.1%}" for name in names)

    others = [name for name in _ranked(prediction) if name not in prediction.labels]
    others = others[: max(top - len(prediction.labels), 0)]
    if not predictor.is_multi_label:
        return f"{prediction.image}: {shown([*prediction.labels, *others])}"
    rejected = f" (not {shown(others)})" if others else ""
    return f"{prediction.image}: {shown(prediction.labels) or 'no class'}{rejected}"


def _as_json(prediction: Prediction, top: int, predictor: Predictor) -> dict[str, Any]:
    def entry(name: str) -> dict[str, Any]:
        return {"label": name, "probability": prediction.probabilities[name]}

    return {
        "image": prediction.image,
        **({} if predictor.is_multi_label else entry(prediction.label)),
        "labels": prediction.labels,
        "top": [entry(name) for name in _ranked(prediction)[:top]],
        "probabilities": list(prediction.probabilities.values()),
        "logits": prediction.logits,
    }


def _check_table(table: Path, images: Sequence[OwnData], as_json: bool) -> None:
    if table == _STANDARD_OUTPUT:
        if as_json:
            raise InputError("--json and `--csv -` cannot both be printed. Give --csv a file.")
    elif not table.parent.is_dir():
        raise InputError(f"Cannot write {table}, since there is no folder {table.parent}.")
    elif table.is_dir() or table.suffix.lower() != ".csv":
        # That also saves the first image of `--csv photos/*.png`.
        raise InputError(
            f"--csv takes the file to write, such as answers.csv, or - to print it, not {table}."
        )
    elif any(isinstance(path, Path) and path.resolve() == table.resolve() for path in images):
        raise InputError(f"{table} lists the images, and would be lost. Give --csv another name.")


def _write_table(table: Path, predictions: Iterable[Prediction], predictor: Predictor) -> None:
    """With no answer at all it writes nothing, so that a mistyped path costs no earlier table."""
    rest = iter(predictions)
    if not (first := next(rest, None)):
        return
    lines = _table_lines(chain([first], rest), predictor)
    if table == _STANDARD_OUTPUT:
        sys.stdout.buffer.writelines(lines)
    else:
        write_atomically(table, lines)
        _logger.info(f"Wrote {table}")


def _table_lines(predictions: Iterable[Prediction], predictor: Predictor) -> Iterator[bytes]:
    def line(cells: Iterable[object]) -> bytes:
        text = io.StringIO()
        csv.writer(text).writerow(cells)
        return text.getvalue().encode(errors="replace")

    answer = ["label"] if predictor.is_multi_label else ["label", "probability"]
    yield line(["image", *answer, *(f"probability_{name}" for name in predictor.classes)])
    for one in predictions:
        chance = [] if predictor.is_multi_label else [one.probabilities[one.label]]
        texts = map(formula_safe, (one.image, one.label))
        yield line([*texts, *chance, *one.probabilities.values()])
