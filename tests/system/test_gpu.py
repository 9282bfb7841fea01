"""These run wherever a GPU is present."""

import json
from pathlib import Path

import pytest
import torch

from fedgant import api
from fedgant.client.training import loop
from fedgant.common.config.settings import GantSettings, TrainingSettings
from fedgant.common.data.builtin import open_builtin
from fedgant.common.models.build import build_model
from fedgant.common.models.classifier import Classifier
from fedgant.server.scoring.gant.drafts import Blends
from fedgant.server.scoring.gant.test_set import generate_test_set
from fedgant.server.scoring.gant.train import GantInput, train_generator
from support.commands import LEARNING, QUICK, fedgant, flags
from support.models import linear

PRESENT = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
needs_cuda = pytest.mark.skipif(not PRESENT["cuda"], reason="there is no cuda device")


def demo_on(device, model="cnn"):
    source, spec = open_builtin("demo", "train", None)
    spec = spec.model_copy(update={"augment": True})
    classifier = Classifier(build_model(model, spec, 0), spec, torch.device(device))
    return classifier, source.load().select(torch.arange(256))


@pytest.mark.parametrize("device", PRESENT)
def test_a_whole_run_on_a_gpu(device):
    if not PRESENT[device]:
        pytest.skip(f"there is no {device} device")
    settings = flags(LEARNING | {"data.augment": True, "compression.diffs": "8-bit"})
    output = fedgant("run", "--out=run", "--device", device, *settings)
    assert f"The coordinator runs on {device}" in output
    assert f"Training on {device}" in Path("run/clients/1/client.log").read_text()
    report = json.loads(Path("run/report.json").read_text())
    assert report["rounds"][-1]["accuracy"] > 0.4
    assert all(client["gant"] > 0 for client in report["clients"])


@needs_cuda
@pytest.mark.parametrize("fits", [True, False])
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("model", ["cnn", "resnet18"])
def test_no_step_waits_for_the_gpu(model, precision, fits, monkeypatch):
    monkeypatch.setattr(loop, "has_room", lambda *_: fits)
    # The first step sets things up, and the epoch's loss is read after the last.
    modes = iter(["default", *["error"] * 6, "default"])

    def before_step():
        torch.cuda.set_sync_debug_mode(next(modes))

    settings = TrainingSettings(epochs=1, lr=0.001, precision=precision)
    try:
        (loss,) = loop.train(*demo_on("cuda", model), settings, 0, before_step, True)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert list(modes) == []
    assert 0 < loss < 5


@needs_cuda
def test_training_gives_about_the_cpus_losses():
    on_gpu, on_cpu = (
        list(loop.train(*demo_on(device), TrainingSettings(), 0, int, True))
        for device in ("cuda", "cpu")
    )
    assert on_gpu == pytest.approx(on_cpu, abs=0.02)


@needs_cuda
@pytest.mark.parametrize("model", ["cnn", "support.models:Recurrent"])
def test_gant_trains_on_the_gpu_and_its_images_come_back(model):
    joint, data = demo_on("cuda", model)
    ones = torch.ones(len(data))
    reading = GantInput(Blends(data.x / 127.5 - 1, data.y, ones), data.y, ones / 2, ones.bool())
    generator = train_generator(joint, reading, GantSettings(), 0, range(3))
    assert generator.offsets.is_cuda
    assert generator.offsets.any()
    test = generate_test_set(generator, joint, 1, 0)
    assert (len(test.x), test.x.is_cpu, test.joint.is_cpu) == (3000, True, True)


@needs_cuda
@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_the_api_leaves_the_callers_gpu_generator_as_it_was(device):
    torch.cuda.manual_seed(7)
    before = torch.cuda.get_rng_state()
    api.run(overrides=QUICK, model=lambda: linear(10), device=device)
    assert torch.equal(torch.cuda.get_rng_state(), before)
