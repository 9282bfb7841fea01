import json
from pathlib import Path

import pytest
import torch

from support.commands import LEARNING, fedgant, flags

PRESENT = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}


@pytest.mark.parametrize("device", PRESENT)
def test_a_whole_run_on_a_gpu(device):
    if not PRESENT[device]:
        pytest.skip(f"there is no {device} device")
    settings = flags(LEARNING | {"data.augment": True})
    output = fedgant("run", "--out=run", "--device", device, *settings)
    assert f"The coordinator runs on {device}" in output
    assert f"Training on {device}" in Path("run/clients/1/client.log").read_text()
    report = json.loads(Path("run/report.json").read_text())
    assert report["rounds"][-1]["accuracy"] > 0.4
    assert all(client["gant"] > 0 for client in report["clients"])
