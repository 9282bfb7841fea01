"""The kinds of run in which processes are killed."""

from dataclasses import dataclass

from benchmarks.faults.trial import Trial

_SMALL = {
    "data.limit": 600,
    "data.partition": "volume",
    "federation.clients": 3,
    "federation.rounds": 4,
    "audition.epochs": 5,
    "scoring.gant.steps": 10,
}
_HELD_OUT = {"evaluation.holdout": 0.25, "evaluation.keep": "best"}
_RETRAINING = {"scoring.method": "retraining", "scoring.evidence": "none", "scoring.folds": 2}
_MASKED = {"privacy.secure_aggregation": "true"}
_PRIVATE = {"privacy.epsilon": 8, "audition.epochs": 2, "training.epochs": 1}


@dataclass(frozen=True)
class Mode:
    changes: dict
    trial: type = Trial

    @property
    def settings(self):
        return _SMALL | self.changes

    def set_up(self, folder):
        return self.trial(folder, self.settings)


MODES = {
    "plain": Mode({}),
    "sampled": Mode({"federation.per_round": 2, "seed": 1}),
    "median": Mode({"federation.aggregator": "median", "data.augment": "true", "seed": 2}),
    "held-out": Mode(_HELD_OUT | {"training.class_weights": "balanced"}),
    "retraining": Mode(_RETRAINING),
    "scaffold": Mode({"training.scaffold": "true", "federation.server_optimizer": "yogi"}),
    "sparse": Mode({"compression.diffs": "sparse", "compression.model": "sparse"}),
    "local-layers": Mode(_HELD_OUT | _RETRAINING | {"training.local_layers": "0"}),
    "masked": Mode(_MASKED | {"evaluation.holdout": 0.25, "training.freeze": "0"}),
    "masked-sampled": Mode(
        _MASKED | {"federation.clients": 5, "federation.per_round": 4, "compression.model": "8-bit"}
    ),
    "private": Mode(_PRIVATE | _MASKED | _HELD_OUT | {"scoring.evidence": "private"}),
    "private-retraining": Mode(_PRIVATE | _RETRAINING),
}
