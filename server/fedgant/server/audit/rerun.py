"""Checks a result by generating its test set again, and running the stored models on it.

Machines round differently, so the numbers cannot be held to be equal. A bound on each number is no
bound on the money either, since many images are near a tie. So what is found here is scored, and
the shares are compared.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from safetensors.torch import load_file
from torch import Tensor

from fedgant.common.models.classifier import Classifier
from fedgant.common.tensors.state_dicts import load_weights
from fedgant.server.audit.verify import Verified, refusing_malformed, require_none
from fedgant.server.scoring.evaluate import head_start, joint_accuracy, logits_of
from fedgant.server.scoring.gant.networks import Generator
from fedgant.server.scoring.gant.test_set import generate, generate_test_set, workload_for
from fedgant.server.scoring.gant.train import gant_input
from fedgant.server.scoring.inputs import ClientFiles, client_files
from fedgant.server.scoring.measurements import ClientLogits, Findings, Logits
from fedgant.server.scoring.methods import METHODS
from fedgant.server.scoring.sample_batches import check_sample_batches
from fedgant.server.storage.folders import RunFolder

_SHARE_TOLERANCE = 0.005
_FIGURE_TOLERANCE = 0.05
"""For the accuracies and the GANT scores, which nobody is paid by."""
_LOGIT_TOLERANCE, _LOGIT_TOLERANCE_IN_16_BITS = 0.02, 0.15
"""As a part of the largest logit. Beyond it, the logits are those of another model."""
_SIZES_EITHER_WAY = 2
_MOST_GENERATED = 30_000


@dataclass(frozen=True)
class Rerun:
    """What running the models again has confirmed."""

    moved: float
    """The most that a share found here differs from the report's."""
    is_regenerated: bool
    """Whether the test set and its labels were confirmed too."""
    unusual_size: int | None = None
    """The images generated of each class, if this version generates another number."""


def rerun(verified: Verified, classifier: Classifier, run: RunFolder) -> Rerun:
    """Raises MismatchError, unless the generator and the models give the report's shares."""
    with refusing_malformed(verified.folder.path):
        return _Rerunner(verified, classifier, run).check()


class _Rerunner:
    def __init__(self, verified: Verified, classifier: Classifier, run: RunFolder) -> None:
        assert verified.logits
        self._stored, self._record = verified.logits, verified.record
        self._report, self._folder = verified.report, verified.folder
        self._classifier, self._blobs = classifier, run.blobs
        self._sent: Sequence[ClientFiles] = client_files(self._record.state, run.blobs)
        self._x = load_file(self._folder.test_set)["x"]
        weights = (p for p in classifier.model.parameters() if p.is_floating_point())
        self._has_16_bits = any(weight.element_size() < 4 for weight in weights)

    def check(self) -> Rerun:
        path, stored = self._folder.path, self._stored
        joint = logits_of(self._classifier, load_file(self._folder.model), self._x)
        found = Logits(stored.asked, joint, self._auditions(self._x))
        require_none(path, self._false_logits(found))
        moved, problems = self._compare(found)
        advice = (
            "The logits were changed, or these shares depend on how a machine rounds. This scores "
            "the run here: fedgant score RUN_FOLDER --device cpu"
        )
        require_none(
            path, problems and ["The stored models give other figures.", *problems, advice]
        )
        if not METHODS[self._record.method].generates_as_now(self._report.images.shape):
            return Rerun(moved, is_regenerated=False)
        return self._check_test_set(moved)

    def _auditions(self, x: Tensor) -> dict[str, ClientLogits]:
        return {
            files.name: ClientLogits(logits_of(self._classifier, files.audition_model(), x))
            for files in self._sent
        }

    def _false_logits(self, found: Logits) -> Iterator[str]:
        tolerance = _LOGIT_TOLERANCE_IN_16_BITS if self._has_16_bits else _LOGIT_TOLERANCE

        def are_near(logits: Tensor, stored: Tensor | None) -> bool:
            if stored is None or stored.shape != logits.shape:
                return False
            return bool((logits - stored).abs().max() <= tolerance * logits.abs().max() + 1e-4)

        if not are_near(found.joint, self._stored.joint):
            yield "evidence/labels.safetensors: these are not the joint model's logits"
        for files in self._sent:
            own, load = self._stored.clients[files.name], files.last_round_model
            if not are_near(found.clients[files.name].audition, own.audition):
                yield f"The stored logits of {files.name} are not those of its audition model"
            if load and not are_near(logits_of(self._classifier, load(), self._x), own.last_round):
                yield f"The stored logits of {files.name} are not those of its last-round model"

    def _compare(self, found: Logits) -> tuple[float, list[str]]:
        """Scores these logits. Returns the most that a share moves, and what moves too far."""
        moved, problems = 0.0, []
        pairs = zip(self._report.clients, self._record.score(found).clients, strict=True)
        for stated, own in pairs:
            before, after = stated.share or 0, own.share or 0
            moved = max(moved, abs(after - before))
            if abs(after - before) > _SHARE_TOLERANCE:
                problems.append(f"The share of {own.name} is {before:.2%}, and here {after:.2%}")
            before, after = stated.gant_audition or 0, own.gant_audition or 0
            if abs(after - before) > _FIGURE_TOLERANCE:
                problems.append(
                    f"The GANT score of {own.name} is {before:.3f}, and here {after:.3f}"
                )
        return moved, problems

    def _check_test_set(self, moved: float) -> Rerun:
        classifier, record, path = self._classifier, self._record, self._folder.path
        images, seed = classifier.images, record.charter.plan.seed
        initial = load_file(self._blobs.checked(record.charter.initial_model))
        start = head_start(logits_of(classifier, initial, self._x), self._stored.asked)
        batches = check_sample_batches(classifier, self._sent, lambda _: None)
        load_weights(classifier.model, load_file(self._folder.model))
        given = gant_input(classifier, self._sent, batches, record.scoring)
        generator = Generator(given.drafts, images.shape, len(images.classes))
        generator.load_state_dict(load_file(self._folder.generator))
        size = self._unusual_size(generator)
        test = generate_test_set(generator, classifier, record.scoring.gant.keep, seed, size)
        if torch.equal(test.x, self._x):
            if not torch.equal(test.asked, self._stored.asked):
                wrong = "these are not the classes that the generator was asked for"
                require_none(path, [f"evidence/labels.safetensors: {wrong}"])
        else:
            gap, problems = self._compare(Logits(test.asked, test.joint, self._auditions(test.x)))
            # In 16 bits, rounding decides which samples weigh most and which images are kept.
            if problems and self._has_16_bits:
                return Rerun(moved, is_regenerated=False)
            heading = "The stored generator gives another test set than gant/test_set.safetensors."
            require_none(path, problems and [heading, *problems])
            moved = max(moved, gap)
        assert record.findings
        found = Findings(joint_accuracy=joint_accuracy(given), head_start=start, batches=batches)
        require_none(path, _false_findings(record.findings, found))
        return Rerun(moved, is_regenerated=True, unusual_size=size)

    def _unusual_size(self, generator: Generator) -> int | None:
        """Finds how many images of each class were generated, unless it is today's number."""
        shape, classes = self._classifier.images.shape, len(generator.drafts.classes)
        kept, last, keep = len(self._x), self._x[-1], self._record.scoring.gant.keep
        # The filter rounds each class's count, by less than one image.
        slack = len(self._classifier.images.classes)
        if abs(keep * classes * workload_for(shape, classes).per_class - kept) <= slack:
            return None
        likeliest, seed = round(kept / keep / classes), self._record.charter.plan.seed
        # A forged `keep` must not ask for millions of images.
        most = min(likeliest + _SIZES_EITHER_WAY, _MOST_GENERATED // classes)
        for size in range(max(likeliest - _SIZES_EITHER_WAY, 1), most + 1):
            x = generate(generator, workload_for(shape, classes, size), seed)[0].x
            if x.shape[1:] == last.shape and any((one.int() - last).abs().max() <= 1 for one in x):
                return size
        return None


def _false_findings(stated: Findings, found: Findings) -> Iterator[str]:
    """Names the figures behind the warnings that the models do not give."""

    def figures(findings: Findings) -> dict[str, float]:
        named = {"joint_accuracy": findings.joint_accuracy}
        if stated.head_start is not None:
            named["head_start"] = findings.head_start or 0
        for name, batch in findings.batches.items():
            named |= {f"batches.{name}.{key}": value for key, value in batch}
        return named

    before, after = figures(stated), figures(found)
    for key in before | after:
        if key not in before or key not in after:
            yield f"evidence/record.json {'adds' if key in before else 'lacks'} findings.{key}"
        elif not abs(before[key] - after[key]) <= _FIGURE_TOLERANCE:
            yield (
                f"evidence/record.json: findings.{key} is {before[key]:.3f}, and the models give "
                f"{after[key]:.3f}"
            )
