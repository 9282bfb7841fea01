"""One private run of a federation by each method, and the truth at that run's noise."""

import copy
import tempfile
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from torch import nn

from benchmarks.scores.federations import ROUNDS
from benchmarks.scores.large.backbone import backbone, whole_classifier
from benchmarks.scores.measured.cases import Case
from benchmarks.scores.measured.looks import SIDE
from benchmarks.scores.measured.sites import backbone_sites
from benchmarks.scores.measured.truth import recalls
from benchmarks.scores.private.training import (
    Learner,
    logits_of,
    packed,
    train_coalitions,
    unpacked,
)
from benchmarks.scores.simulation import ESTIMATOR, outcome_of
from benchmarks.scores.truth import shapley
from fedgant.client.options import ClientOptions
from fedgant.client.privacy_record import RunBudget
from fedgant.client.private_tests import PrivateTests
from fedgant.client.training.private import PrivateSgd
from fedgant.common.config.settings import Settings
from fedgant.common.data.folds import Folds
from fedgant.common.models.classifier import Classifier
from fedgant.common.plan import Plan
from fedgant.common.privacy.summary import summarise
from fedgant.common.seeds import derive_seed
from fedgant.common.tensors.bundles import model_in
from fedgant.common.tensors.state_dicts import encode
from fedgant.common.wire.channel import Destination
from fedgant.proto import coordinator_pb2 as pb
from fedgant.server.aggregation.bundles import BundleMaker
from fedgant.server.aggregation.class_weights import balanced_weights
from fedgant.server.logic import events
from fedgant.server.logic.retraining import OpenBundle, due_coalitions
from fedgant.server.logic.state import Charter, State
from fedgant.server.logic.transitions import apply
from fedgant.server.scoring.bundle_reports import stored_reports, value_members
from fedgant.server.scoring.evaluate import evaluate
from fedgant.server.scoring.inputs import ClientFiles
from fedgant.server.scoring.participation import client_histories
from fedgant.server.scoring.score import score_clients
from fedgant.server.storage.folders import RunFolder

EPSILON = 3
SCORING = {
    "votes": {"evidence": "private"},
    "retraining": {"evidence": "none", "method": "retraining"},
    "unscored": {"evidence": "none"},
}


@dataclass(frozen=True)
class PrivateCase(Case):
    """It has one more suite, `large`: that with a faulty site, at three times the size."""

    @property
    def has_backbone(self):
        return True

    @cached_property
    def sites(self):
        suite, scale = ("faulty", 3) if self.suite == "large" else (self.suite, 1)
        random = np.random.RandomState(derive_seed(0, "sites", str(self)))
        return backbone_sites(suite, self.half, self.draw, random, scale)


class Run:
    """The clients have joined and sent their noisy counts."""

    def __init__(self, case, method, repeat=0, **changes):
        self.case, self._scratch = case, tempfile.TemporaryDirectory()
        self.settings = settings = Settings(
            seed=case.seed,
            federation={"clients": len(case.sites), "rounds": ROUNDS},
            training={"class_weights": "balanced" if case.is_rare else None},
            privacy={"epsilon": EPSILON},
            scoring=SCORING[method] | changes.pop("scoring", {}),
            **changes,
        )
        scoring, self.blobs = settings.scoring, RunFolder(Path(self._scratch.name)).blobs
        self.plan = Plan(
            **settings.model_dump(include={"seed", "model", "training", "audition", "privacy"}),
            **settings.private_tests,
            run_id="benchmark",
            images=case.spec,
            sharding=None,
            rounds=ROUNDS,
            evidence=scoring.evidence,
            samples_per_client=scoring.samples_per_client,
            epsilon=scoring.epsilon if scoring.has_auditions else None,
            retraining_folds=scoring.folds * scoring.retrains,
        )
        self.start = packed(case.start(case.seed))
        self.random = torch.Generator().manual_seed(derive_seed(case.seed, "noise", repeat))
        self.budgets, self.summaries = [self._new_budget() for _ in case.sites], []
        self._join()

    def _new_budget(self):
        options = ClientOptions(Destination.parse("127.0.0.1:1"))  # It is never dialled.
        return RunBudget.of_shard(
            self.plan, options, Path(tempfile.mkdtemp(dir=self._scratch.name)), 0
        )

    def _join(self):
        case, plan = self.case, self.plan
        self.blobs.path("0").parent.mkdir(exist_ok=True, parents=True)
        initial = self.blobs.put(encode(unpacked(self.start)))
        charter = Charter(
            settings=self.settings, plan=plan, initial_model=initial, is_untrained=True
        )
        self.state = State.initial(charter)
        for name, site, budget in zip(case.names, case.sites, self.budgets, strict=True):
            if plan.epsilon:
                self.summaries.append(summary := summarise(site.pixels, self._spec, plan.epsilon))
                samples, counts = summary.samples, summary.histogram(plan.epsilon)
            else:
                samples = budget.count(site.data)
                counts = budget.class_counts(site.data) if plan.needs_class_counts else ()
            self._record(events.ClientJoined(name=name, ticket_hash=name, samples=samples))
            self._record(events.HistogramReceived(name=name, counts=counts))
        if plan.needs_class_counts:
            self._record(events.ClassWeightsSet(weights=balanced_weights(self.state), at=0))
        self.learners = [
            Learner(site.data, PrivateSgd(plan, client.samples), self.state.training_weights)
            for site, client in zip(case.sites, self.state.clients.values(), strict=True)
        ]

    @property
    def _spec(self):
        return whole_classifier(SIDE).images.model_copy(update={"classes": self.case.spec.classes})

    def _record(self, event):
        self.state = apply(self.state, event)

    def worths(self, coalitions, seed):
        """The balanced accuracy of each after the run's rounds, in the members' own looks."""
        sites, random = self.case.sites, torch.Generator().manual_seed(seed)
        start = packed(self.case.start(seed))
        heads = train_coalitions(self.learners, start, coalitions, ROUNDS, random)

        def on(test):
            answers = [logits_of(some, test).max(2).indices for some in heads.split(64)]
            return recalls(torch.cat(answers), test.y)

        by_look = {look: on(test) for look, test in {s.look: s.fresh for s in sites}.items()}
        held = np.array([np.bincount(s.true_labels, minlength=len(start)) for s in sites])
        by_site = np.array([by_look[site.look] for site in sites])
        return np.einsum("smc,sc->m", by_site, held / held.sum(0).clip(1)) / len(start)

    def truth(self, repeat):
        """Each site's exact Shapley value, and then the joint model's worth."""
        seed = derive_seed(repeat, "truth", str(self.case))
        worths = self.worths(range(1, 1 << len(self.learners)), seed)
        return [*shapley([1 / len(self.start), *worths]), worths[-1]]

    def _scores(self, histories, logits=None, findings=None, retrained=None):
        given = self.settings.scoring, self.case.spec.classes, self.case.seed, ESTIMATOR
        scores = score_clients(histories, logits, findings, *given, retrained)
        flags = [flag.code for client in scores.clients for flag in client.flag_codes]
        notes = [note.code for note in scores.notes]
        return outcome_of(scores) | {"flags": flags, "notes": notes}

    def by_retraining(self, repeats):
        """The outcome for each of so many draws of the reports' noise, on the same solo models."""
        case, count = self.case, self.plan.retraining_folds
        folds = [Folds.of_run(site.data, None, self.plan) for site in case.sites]
        for name, learner, own in zip(case.names, self.learners, folds, strict=True):
            for fold in range(count):
                head, rows = self.start[None], own.training_rows(fold)
                for _ in learner.private.solo_rounds:
                    epochs = self.plan.training.epochs
                    head = learner.trained(head, epochs, self.random, rows, 1 - 1 / count)
                file = self.blobs.put(encode(unpacked(head[0] - self.start)))
                self._record(events.SoloReceived(name=name, fold=fold, file=file))
        self._record(events.RetrainingOpened(is_cheap=True, at=0))
        opened = self.state
        for _ in range(repeats):
            self.state, tests = opened, [PrivateTests(self.plan, self._new_budget()) for _ in folds]
            for fold in range(count):
                while due := due_coalitions(self.state, fold, {*case.names}):
                    self._test(OpenBundle(fold, due, tuple(case.names)), folds, tests)
            valuation = value_members(self.state, stored_reports(self.state, self.blobs), {})
            yield self._scores(client_histories(self.state), retrained=valuation)

    def _test(self, step, folds, tests):
        case = self.case
        maker = BundleMaker(self.blobs, case.classifier(0).model, set())
        self._record(opened := maker.open(self.state, step))
        models, slots = load_file(self.blobs.path(opened.file)), range(len(opened.coalitions))
        heads = torch.stack([packed(model_in(models, slot)) for slot in slots])
        weights = self.state.balanced_weights
        task = pb.Task(model=opened.file, fold=step.fold, slots=slots, class_weights=weights)
        for name, site, own, test in zip(case.names, case.sites, folds, tests, strict=True):
            images = site.data.select(own.test_rows(step.fold)[0])
            file = self.blobs.put(test.report(task, images.y, partial(logits_of, heads, images)))
            self._record(events.BundleAnswered(name=name, file=file))
        self._record(events.BundleClosed())

    def auditions(self):
        return [
            learner.trained(self.start[None], learner.private.audition_epochs, self.random)[0]
            for learner in self.learners
        ]

    def evaluation(self):
        """GANT needs pixels, so the heads go back on the backbone."""
        model = nn.Sequential(backbone(), copy.deepcopy(self.case.classifier(0).model[1]))
        whole, frozen = Classifier(model, self._spec, torch.device("cpu")), model.state_dict()
        everyone = [(1 << len(self.learners)) - 1]
        (joint,) = train_coalitions(self.learners, self.start, everyone, ROUNDS, self.random)

        def with_backbone(head):
            return frozen | unpacked(head)

        sent = [
            ClientFiles(name, summary, partial(with_backbone, head), None)
            for name, summary, head in zip(
                self.case.names, self.summaries, self.auditions(), strict=True
            )
        ]
        models, scoring = map(with_backbone, (self.start, joint)), self.settings.scoring
        return evaluate(whole, *models, sent, scoring, self.case.seed, None, lambda _: None)

    def by_votes(self, logits, findings):
        histories = [
            replace(history, flags=(), histogram=self.state.clients[history.name].histogram)
            for history in client_histories(self.state)
        ]
        return self._scores(histories, logits, findings)
