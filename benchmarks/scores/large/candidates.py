"""The ways to generate a test set from one federation's evidence."""

import dataclasses
from functools import cached_property, partial

from benchmarks.scores.federations import CLASSES
from benchmarks.scores.large.backbone import features_of, whole_classifier
from benchmarks.scores.large.tasks import open_task
from fedgant.common.config.settings import ScoringSettings
from fedgant.common.data.images import Images
from fedgant.common.data.working_images import to_working
from fedgant.common.privacy.summary import summarise
from fedgant.server.scoring.gant.drafts import Blends, Crops
from fedgant.server.scoring.gant.networks import Generator
from fedgant.server.scoring.gant.test_set import Workload, generate, workload_for
from fedgant.server.scoring.gant.train import gant_input, train_generator
from fedgant.server.scoring.methods import CURRENT_METHOD
from fedgant.server.scoring.sample_batches import check_sample_batches

_UNTRAINED_PER_CLASS = 30


class Candidates:
    def __init__(self, heads):
        self._heads, self._run, self._side = heads, heads.run, heads.side
        self._shape = (3, heads.side, heads.side)
        self._joint = whole_classifier(heads.side)
        self._joint.model.load_state_dict(self._run.load(self._run.state.model))

    def features(self):
        """Of each candidate's images, by the name of its row."""
        return {
            "Blends at 32 pixels, untrained": self._cached("blends-32", self._small_blends),
            "Blends at full size, untrained": self._cached("blends", self._full_blends),
            "Crops at half size, untrained": self._cached("crops-halved", self._halved_crops),
            "`share`": self._cached("four-a-step", self._default),
            "`share`, by method 5": self._cached("default", partial(self._default, 5)),
            "`share`, private, ε = 2": self._cached("private", self._private),
        }

    def _cached(self, name, make_images):
        federation = self._heads.federation
        label = f"{federation.data}-{self._side}/{name}-{federation.draw}"
        return features_of(label, self._side, make_images)

    def _default(self, method=CURRENT_METHOD):
        return self._trained(self._reading, ScoringSettings(), method)

    def _private(self):
        settings, spec = ScoringSettings(evidence="private"), self._joint.images
        summaries = [summarise(self._pixels(d), spec, settings.epsilon) for d in self._heads.data]
        return self._trained(self._read(summaries, {}, settings), settings)

    def _small_blends(self):
        pixels = to_working(self._shared.x, self._shape)
        return self._untrained(Blends(pixels, self._shared.y, self._reading.drafts.odds))

    def _full_blends(self):
        pixels = self._shared.x / 127.5 - 1
        return self._untrained(Blends(pixels, self._shared.y, self._reading.drafts.odds))

    def _halved_crops(self):
        shape = (3, self._side // 2, self._side // 2)
        return self._untrained(Crops(self._shared, self._reading.drafts.odds, shape))

    def _untrained(self, drafts):
        workload = Workload(0, _UNTRAINED_PER_CLASS, _UNTRAINED_PER_CLASS, self._shape)
        return generate(Generator(drafts, self._shape, CLASSES), workload, self._run.plan.seed)[0]

    def _trained(self, reading, settings, method=CURRENT_METHOD):
        seed, steps = self._run.plan.seed, range(settings.gant.steps)
        generator = train_generator(self._joint, reading, settings.gant, seed, steps, method)
        return generate(generator, workload_for(self._shape, len(reading.drafts.classes)), seed)[0]

    @cached_property
    def _batches(self):
        return [self._pixels(submission.evidence) for submission in self._run.submissions]

    @cached_property
    def _shared(self):
        return Images.join(self._batches)

    @cached_property
    def _reading(self):
        checks = check_sample_batches(self._run.classifier, self._run.submissions, lambda _: None)
        return self._read(self._batches, checks, ScoringSettings())

    def _read(self, evidence, checks, settings):
        submissions = [
            dataclasses.replace(submission, evidence=own)
            for submission, own in zip(self._run.submissions, evidence, strict=True)
        ]
        return gant_input(self._joint, submissions, checks, settings)

    def _pixels(self, features):
        train, _ = open_task(self._heads.federation.data, self._side)
        return Images(train.x[self._heads.places_of(features)], features.y)
