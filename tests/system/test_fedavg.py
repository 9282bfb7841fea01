"""One round of real clients equals FedAvg done by hand on the same local models."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from fedgant.client.training.trainer import Trainer
from fedgant.common.data.own import open_own
from fedgant.common.models.build import build_model
from fedgant.common.models.classifier import Classifier
from fedgant.common.tensors.state_dicts import snapshot
from support.datasets import write_folder
from support.wire import coordinator

MODEL = "support.models:with_batch_norm"
SITES = {"a": {"bag": 65, "sneaker": 32}, "b": {"trouser": 33}}


def local_model(plan, name, initial):
    classifier = Classifier(build_model(MODEL, plan.images, 0), plan.images, torch.device("cpu"))
    data = open_own(Path(name), plan.images).load()
    Trainer(plan, name, classifier, data, None).train_round(1, initial, lambda: None)
    return snapshot(classifier.model)


@pytest.mark.parametrize(
    ("lambda_", "weights", "buffer_weights"),
    [(None, (97 / 130, 33 / 130), (97 / 130, 33 / 130)), (0.8, (0.8, 0.8), (0.5, 0.5))],
    ids=["by-samples", "lambda"],
)
def test_a_round_equals_fedavg_by_hand(lambda_, weights, buffer_weights, launch):
    changes = {"model": MODEL, "federation.rounds": 1, "federation.lambda": lambda_}
    with coordinator(changes) as served:
        join = ["join", served.address, "--device=cpu", "--model", MODEL, "--data"]
        sites = [write_folder(name, **counts) for name, counts in SITES.items()]
        for client in [launch(*join, site) for site in sites]:
            client.finish()

    charter = served.folder.store.load().charter
    initial_file = served.folder.blobs.path(charter.initial_model)
    a, b = (local_model(charter.plan, name, load_file(initial_file)) for name in SITES)
    initial, result = load_file(initial_file), load_file(served.folder.model)
    # Two epochs of three batches: the 97th image joins the last one.
    assert result.pop("1.num_batches_tracked") == initial.pop("1.num_batches_tracked") + 6
    for name, start in initial.items():
        of_a, of_b = buffer_weights if "running" in name else weights
        expected = start + of_a * (a[name] - start) + of_b * (b[name] - start)
        torch.testing.assert_close(result[name], expected, atol=1e-5, rtol=1e-5)
    assert not torch.allclose(result["1.running_var"], initial["1.running_var"], atol=0.01)
