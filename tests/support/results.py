"""The two files that using a finished run's model takes."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file

from fedgant.common.models.build import build_model
from fedgant.common.models.classifier import Classifier
from fedgant.common.plan import ImageSpec
from fedgant.common.tensors.state_dicts import snapshot

CLASSES = ("bag", "[red]\x1b[2J", "trouser")


def write_results(model="cnn", shape=(1, 28, 28), classes=CLASSES, **preprocessing):
    """Into the working directory."""
    images = ImageSpec(classes=classes, shape=shape, **preprocessing)
    built = build_model(model, images, seed=5)
    save_file(snapshot(built), "model.safetensors")
    report = {"run_id": "a", "fedgant_version": "1", "model_sha256": "", "rounds": []}
    report |= {"clients": [], "settings": {"model": model}, "images": images.model_dump()}
    Path("report.json").write_text(json.dumps(report))
    return Classifier(built, images, torch.device("cpu"))


def add_to_report(**fields):
    report = Path("report.json")
    report.write_text(json.dumps(json.loads(report.read_text()) | fields))
