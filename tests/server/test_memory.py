"""What the coordinator holds grows with neither the clients nor the rounds."""

import gc
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from support.wire import coordinator

MODEL_BYTES = 16 << 20

PEAKS = """
import json, re, sys, torch
from pathlib import Path
from safetensors.torch import load_file
from fedgant.server.aggregation.aggregators import fedavg, trimmed_mean
from fedgant.server.aggregation.server_optimizer import ServerSgd

torch.set_num_threads(1)
model = {"w": load_file("diff")["w"].clone()}
rules = {
    "mean": lambda files: fedavg(model, map(load_file, files), [0.1] * len(files), {"w"}),
    "median": lambda files: trimmed_mean(model, files, (len(files) - 1) // 2),
}

def peak(rule, count):
    Path("/proc/self/clear_refs").write_text("5")
    ServerSgd().apply(model, rule([Path("diff")] * count))
    return int(re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1]) << 10

print(json.dumps({name: [peak(rule, 3), peak(rule, 20)] for name, rule in rules.items()}))
"""


@pytest.mark.skipif(not Path("/proc/self/clear_refs").exists(), reason="needs Linux")
def test_aggregating_more_diffs_takes_no_more_memory():
    save_file({"w": torch.rand(MODEL_BYTES // 4)}, "diff")
    peaks = json.loads(subprocess.check_output([sys.executable, "-c", PEAKS]))
    for few, many in peaks.values():
        # Holding them all would add 17 models.
        assert many - few < 4 * MODEL_BYTES


def test_more_rounds_leave_no_more_tensors_or_files():
    def held(folder):
        gc.collect()
        tensors = sum(
            t.nbytes for t in gc.get_objects() if type(t) is torch.Tensor and not t.is_meta
        )
        return tensors, len(list(folder.path.rglob("*.safetensors")))

    with coordinator({"federation.clients": 1, "federation.rounds": 20}) as served:
        a, seen = served.seat("a"), []
        diff = a.filled(a.await_task("TRAIN", 1), 0.0001)
        for number in range(1, 16):
            task = a.await_task("TRAIN", number)
            if number in (3, 15):
                seen.append(held(served.folder))
            a.push(task, diff)
    assert seen[1][0] <= seen[0][0]
    assert seen[1][1] == seen[0][1] == 2
