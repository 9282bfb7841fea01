"""The kinds of run in which processes are killed."""

import signal
import socket
from dataclasses import dataclass

import numpy as np
from torch import nn

from benchmarks.faults.middlebox import Middlebox
from benchmarks.faults.processes import Command
from benchmarks.faults.trial import Trial
from fedgant.common.data.builtin import open_builtin
from fedgant.common.wire.network import Address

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
_WIDE_MODEL = f"{__name__}:wide_model"
_SLOW = {"model": _WIDE_MODEL, "federation.rounds": 3}


def wide_model(num_classes):
    """It takes 6 MB, so it travels in several chunks."""
    return nn.Sequential(
        nn.Flatten(), nn.Linear(784, 2000), nn.ReLU(), nn.Linear(2000, num_classes)
    )


class SlowLinkTrial(Trial):
    """Its clients spend most of their time on transfers, so that is where the kills land."""

    def __init__(self, folder, settings):
        self._entrance = socket.create_server(("127.0.0.1", 0))
        super().__init__(folder, settings, join_flags=[f"--model={_WIDE_MODEL}"])

    def _admit(self, name):
        return super()._admit(name, Address(*self._entrance.getsockname()))

    def play(self, meddle):
        link = Middlebox((self.address.host, self.address.port), bits_per_second=60e6)
        with link.listening(self._entrance):
            return super().play(meddle)

    def verify(self):
        return super().verify(f"--model={_WIDE_MODEL}")


class AmendedTrial(Trial):
    """A run without invites, which cannot end unless its operator steps in.

    One seat stays empty, and client d never finishes a round. So each amendment comes at the same
    point of the run, however long the kills delay it.
    """

    def __init__(self, folder, settings):
        super().__init__(folder, settings, join_flags=["--share-samples"])
        self.rounds += 1
        changes = f"rounds={self.rounds}", "quorum=3", "round_timeout=2h"
        # Each command waits for that many accepted diffs, of the auditions and then of round 1.
        self._to_do = [
            (4, ["amend", "run", "--set=federation.clients=4"]),
            (7, ["amend", "run", *(f"--set=federation.{change}" for change in changes)]),
            (7, ["revoke", "run", "d"]),
        ]

    def _names(self, settings):
        return "abcd"

    def _admit(self, name):
        source, _ = open_builtin("demo", "train", None)
        rows = np.arange(150) + 150 * "abcd".index(name)
        np.savez(self.folder / f"{name}.npz", x=source.read(rows), y=source.labels[rows])
        return [self.address, f"--data={name}.npz", *["--epochs=100000"] * (name == "d")]

    def _keep_going(self):
        if not self.operator:
            if self._to_do and len(self.accepted()) >= self._to_do[0][0]:
                self.operator = Command(self.folder, "operator", self._to_do.pop(0)[1]).start()
        elif (code := self.operator.code) == -signal.SIGKILL:
            self.operator.start()
        elif code is not None:
            self.operator.finish()
            self.operator = None
        return super()._keep_going()


@dataclass(frozen=True)
class Mode:
    changes: dict
    trial: type = Trial
    phases: tuple = ()
    """The only ones in which to kill, if it names any."""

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
    "slow-link": Mode(_SLOW, SlowLinkTrial, ("auditions", "training")),
    "slow-link-masked": Mode(
        _SLOW | _MASKED | {"scoring.evidence": "none"}, SlowLinkTrial, ("training", "diff")
    ),
    "amended": Mode({"federation.clients": 5, "federation.rounds": 2}, AmendedTrial),
}
