"""Each input of a payout is altered in turn, by a coordinator that then rewrites all the rest.

`verify` has the whole run folder and every receipt. It refuses the result, or names the input as
taken on trust.
"""

import contextlib
import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from fedgant.cli.score import score_again
from fedgant.cli.verify import verify_folder
from fedgant.common.errors import FedgantError
from fedgant.server.scoring import evaluate
from support.commands import fedgant, flags
from support.forgery import (
    editing,
    editing_tensors,
    forge_a_report_to_match,
    forge_a_run_to_match,
    shares_of,
)

MODEL = "support.models:linear"
SETTINGS = {
    "model": MODEL,
    "data.limit": 1200,
    "data.partition": "iid",
    "federation.clients": 3,
    "federation.per_round": 2,
    "federation.rounds": 5,
    "audition.epochs": 2,
    "scoring.budget": 10_000,
    "scoring.weigh_by_count": True,
    "scoring.gant.steps": 5,
}
RUN, COPY = Path("run"), Path("copy")
RECORD, LABELS = RUN / "evidence/record.json", RUN / "evidence/labels.safetensors"
LOGITS = [RUN / f"evidence/logits-{number}.safetensors" for number in (1, 2, 3)]
TEST_SET = RUN / "gant/test_set.safetensors"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    with contextlib.chdir(folder := tmp_path_factory.mktemp("honest")):
        fedgant("run", f"--out={RUN}", "--device=cpu", *flags(SETTINGS))
    return folder


@pytest.fixture(autouse=True)
def _a_copy_to_forge(original):
    shutil.copytree(original, ".", dirs_exist_ok=True)
    yield
    torch.set_num_threads(1)


def verify(path=RUN):
    verify_folder(path, sorted(file.parent for file in RUN.glob("clients/*/receipt.json")), MODEL)


def refusal(path=RUN):
    with pytest.raises(FedgantError) as failure:
        verify(path)
    assert failure.value.exit_code == 1
    return str(failure.value)


def moved_by(change):
    """Forges the run, and gives the most that a share has moved."""
    before = shares_of(RUN)
    change()
    forge_a_run_to_match(RUN)
    return max(abs(new - old) for new, old in zip(shares_of(RUN), before, strict=True))


def nudge(logits, labels, part):
    """Moves each logit by a part of the largest, towards these labels."""
    signs = 2 * torch.nn.functional.one_hot(labels, logits.shape[1]) - 1
    logits += part * logits.abs().max() * signs


def audition_logits():
    for file, part in zip(LOGITS, [0.0198, -0.0198, -0.0198], strict=True):
        with editing_tensors(file) as logits:
            nudge(logits["audition"], load_file(LABELS)["asked"], part)


def joint_logits():
    with editing_tensors(LABELS) as labels:
        labels["joint"] = load_file(LOGITS[0])["audition"]


def asked_labels():
    with editing_tensors(LABELS) as labels:
        labels["asked"] = load_file(LOGITS[0])["audition"].argmax(1)


def keep_images(rows):
    for file in (TEST_SET, LABELS, *LOGITS):
        with editing_tensors(file) as tensors:
            tensors |= {name: tensor[rows] for name, tensor in tensors.items()}


def asked_labels_in_order():
    asked_labels()
    keep_images(load_file(LABELS)["asked"].argsort(stable=True))


def choice_of_images():
    is_right = load_file(LOGITS[0])["audition"].argmax(1) == load_file(LABELS)["asked"]
    keep_images(is_right.nonzero()[:, 0])


REFUSED = {
    audition_logits: r"stored models give other figures.\n.*The share of shard-1 is",
    joint_logits: "these are not the joint model's logits",
    asked_labels: "not the classes that the generator was asked for",
    asked_labels_in_order: "generator gives another test set",
    choice_of_images: "generator gives another test set",
}


@pytest.mark.parametrize("change", REFUSED)
def test_a_changed_input_that_moves_money_is_refused(change):
    assert moved_by(change) > 0.005
    assert re.search(REFUSED[change], refusal())


def test_the_forger_leaves_no_trace_of_its_own(capsys):
    assert moved_by(lambda: None) == 0
    verify()
    assert "\nVerified. " in capsys.readouterr().out


def test_a_machine_that_rounds_otherwise_is_not_taken_for_a_forger(capsys):
    def round_otherwise():
        random = torch.Generator().manual_seed(0)
        for file, name in [(LABELS, "joint"), *((file, "audition") for file in LOGITS)]:
            with editing_tensors(file) as tensors:
                tensors[name] *= 1 + 1e-3 * torch.randn(tensors[name].shape, generator=random)
        with editing_tensors(TEST_SET) as images:
            images["x"].view(-1)[::10_000] ^= 1

    moved = moved_by(round_otherwise)
    verify()
    assert f"within {100 * moved:.2f} points" in capsys.readouterr().out


def test_scoring_turns_off_a_gpus_coarse_arithmetic_and_then_restores_it(monkeypatch):
    seen, logits_of = set(), evaluate.logits_of

    def watched(*arguments):
        seen.add((torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32))
        return logits_of(*arguments)

    monkeypatch.setattr(evaluate, "logits_of", watched)
    score_again(RUN, [], None, "cpu")
    assert seen == {(False, False)}
    assert torch.backends.cudnn.allow_tf32


def test_a_later_result_is_checked_as_closely_as_the_first():
    shutil.copytree(RUN, "later", ignore=shutil.ignore_patterns("state", "clients"))
    (RUN / "rescored").mkdir()
    later = Path("later").rename(RUN / "rescored/1")
    verify()
    with editing_tensors(later / "evidence/labels.safetensors") as labels:
        labels["asked"] = load_file(LOGITS[0])["audition"].argmax(1).sort().values
    forge_a_report_to_match(later)
    assert re.search("rescored/1 does not verify:\n.*asked for", refusal())


@pytest.mark.parametrize(
    "change",
    [{"joint_accuracy": 0.1}, {"head_start": 0.9}, {"batches": {}}],
    ids=lambda change: next(iter(change)),
)
def test_a_figure_behind_a_warning_is_measured_again(change):
    with editing(RECORD) as record:
        record["findings"] |= change
    forge_a_run_to_match(RUN)
    assert f"findings.{next(iter(change))}" in refusal()
