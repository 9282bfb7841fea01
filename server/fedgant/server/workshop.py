"""The coordinator's tensor work. It blocks, so it is run off the event loop."""

import math
import threading
from collections.abc import Callable

from safetensors.torch import load_file
from torch.nn import functional

from fedgant.common import tensors
from fedgant.common.data.images import Images
from fedgant.common.errors import FedgantError
from fedgant.common.inference import Classifier, accuracy
from fedgant.common.status import Progress
from fedgant.server.aggregation import fedavg, fedavg_weights
from fedgant.server.logic.events import Evaluation, RunScored
from fedgant.server.logic.state import Round, State
from fedgant.server.report.writing import write_model, write_results
from fedgant.server.scoring.dossiers import collect_dossiers
from fedgant.server.scoring.pipeline import score
from fedgant.server.storage.run_folder import RunFolder


class DivergedError(FedgantError):
    pass


class Workshop:
    def __init__(self, folder: RunFolder, classifier: Classifier, test: Images | None) -> None:
        self._folder = folder
        self._blobs = folder.blobs
        self._classifier = classifier
        self._test = test
        named = classifier.model.named_parameters(remove_duplicate=False)
        self._parameters = {name for name, _ in named}
        self._abandoned = threading.Event()
        # All long work passes through the model, so this is where it can be stopped.
        classifier.register_forward_pre_hook(lambda *_: self._stop_if_abandoned())

    def abandon(self) -> None:
        self._abandoned.set()

    def _stop_if_abandoned(self) -> None:
        if self._abandoned.is_set():
            raise FedgantError("The coordinator is stopping.")

    def aggregate(self, state: State, round_: Round) -> tuple[str, Evaluation | None]:
        """Stores the round's new global model, and gives its name and test results."""
        reporters = sorted(round_.diffs)
        samples = {name: client.samples for name, client in state.clients.items()}
        model = fedavg(
            load_file(self._blobs.path(round_.base_model)),
            (load_file(self._blobs.path(round_.diffs[name].file)) for name in reporters),
            fedavg_weights(samples, reporters, state.settings.federation.lambda_),
            self._parameters,
        )
        evaluation = self._evaluate(model, self._test) if self._test else None
        if tensors.first_non_finite(model) or (evaluation and not math.isfinite(evaluation.loss)):
            raise DivergedError(
                f"Training diverged in round {round_.number}: the new model holds or gives NaN or "
                "infinity. Lower training.lr or federation.lambda."
            )
        return self._blobs.put(tensors.encode(model)), evaluation

    def _evaluate(self, model: tensors.Tensors, test: Images) -> Evaluation:
        self._classifier.model.load_state_dict(model)
        logits = self._classifier.predict(test.x)
        loss = float(functional.cross_entropy(logits, test.y))
        return Evaluation(accuracy=accuracy(logits, test.y), loss=loss)

    def conclude(self, state: State, show: Callable[[Progress], None]) -> RunScored:
        """Scores the run and writes its results."""
        # First, so that a failure in scoring still leaves the model to hand.
        write_model(self._folder, state)
        if not state.settings.scoring.enabled:
            write_results(self._folder, state, None)
            return RunScored()
        joint_model = load_file(self._blobs.path(state.model))
        dossiers = collect_dossiers(state, self._blobs)
        settings = state.settings
        scores = score(
            self._classifier, joint_model, dossiers, settings.scoring, settings.seed, show
        )
        write_results(self._folder, state, scores)
        contributions = tuple(client.contribution() for client in scores.clients)
        return RunScored(contributions=contributions, notes=scores.notes)
