"""The joint model's accuracy with a few fixed views of each image, and with fresh augmentation.

The clients are the product's trainers, on the task of `frozen.py` at a smaller size. It resumes.
"""

import argparse
import json
import math
from statistics import fmean, stdev

import numpy as np
import torch
from torch.nn import functional

from benchmarks.running import CACHE
from benchmarks.scores.data_sets import open_data_set
from benchmarks.speed.frozen import CLASSES, IMAGES_A_SITE, SITES
from fedgant.client.training.trainer import Trainer
from fedgant.common.config.settings import AuditionSettings, TrainingSettings
from fedgant.common.data.images import Images
from fedgant.common.models.build import build_model
from fedgant.common.models.classifier import Classifier
from fedgant.common.models.layers import freeze, frozen_tensors
from fedgant.common.plan import ImageSpec, Plan
from fedgant.common.tensors.state_dicts import add, load_weights, snapshot, without

_MODEL = "examples.timm_model:build"
_SIDE, _TEST_IMAGES, _ROUNDS = 64, 1000, 10
_VIEWS = (0, 1, 2, 3, 4)
_SPEC = ImageSpec(
    classes=CLASSES,
    shape=(3, _SIDE, _SIDE),
    mean=(0.485, 0.456, 0.406),
    std=(0.229, 0.224, 0.225),
    augment=("crop", "flip"),
)


def _drawn(labels, read, count, seed):
    """Random images of the five classes, enlarged."""
    wanted = [open_data_set("cifar10").spec.classes.index(name) for name in CLASSES]
    places = np.random.RandomState(seed).permutation(np.flatnonzero(np.isin(labels, wanted)))
    images = read(places[:count])
    x = functional.interpolate(images.x.float(), _SIDE, mode="bicubic").clamp(0, 255).round()
    return Images(x.byte(), torch.searchsorted(torch.tensor(wanted), images.y))


def _joint_model(classifier, initial, frozen, data, views, seed):
    training = TrainingSettings(optimizer="adamw", lr=0.01, views=views)
    plan = Plan(
        **{"run_id": "views", "seed": seed, "model": _MODEL, "images": _SPEC, "sharding": None},
        **{"rounds": _ROUNDS, "training": training, "audition": AuditionSettings()},
        **{"evidence": "none", "samples_per_client": 1},
    )
    shares = torch.arange(len(data)).chunk(len(SITES))
    trainers = [
        Trainer(plan, site, classifier, data.select(rows), None, frozen)
        for site, rows in zip(SITES, shares, strict=True)
    ]
    head = dict(without(initial, frozen))
    for number in range(1, _ROUNDS + 1):
        diffs = [dict(trainer.train_round(number, head, int).diff) for trainer in trainers]
        head = add(head, {name: sum(diff[name] for diff in diffs) / len(diffs) for name in head})
    return head


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=8)
    seeds, cifar = range(parser.parse_args().seeds), open_data_set("cifar10")
    model = build_model(_MODEL, _SPEC, 0)
    frozen = frozen_tensors(model, ["backbone"], len(CLASSES))
    freeze(model, frozen)
    classifier, initial = Classifier(model, _SPEC, torch.device("cpu")), snapshot(model)
    classifier.keep_features(frozen, for_training=True)
    test = _drawn(cifar.test.y.numpy(), cifar.test.select, _TEST_IMAGES, 0)
    file = CACHE / "frozen" / "views.json"
    file.parent.mkdir(parents=True, exist_ok=True)
    found = json.loads(file.read_text()) if file.exists() else {}
    for seed in seeds:
        count = len(SITES) * IMAGES_A_SITE
        data = _drawn(cifar.train.labels, lambda rows: cifar.train.select(rows).load(), count, seed)
        for views in _VIEWS:
            if (key := f"seed {seed}, views {views}") not in found:
                head = _joint_model(classifier, initial, frozen, data, views, seed)
                load_weights(model, head, strict=False)
                found[key] = float((classifier.predict(test.x).argmax(1) == test.y).double().mean())
                file.write_text(json.dumps(found))
    fresh = [found[f"seed {seed}, views 0"] for seed in seeds]
    for views in _VIEWS:
        own = [found[f"seed {seed}, views {views}"] for seed in seeds]
        gains = [100 * (a - b) for a, b in zip(own, fresh, strict=True)]
        error = stdev(gains) / math.sqrt(len(gains))
        print(f"training.views {views}: {fmean(own):.1%}, {fmean(gains):+.1f} ± {error:.1f} points")


if __name__ == "__main__":
    main()
