"""Each input of a payout is altered in turn, by a coordinator that then rewrites all the rest.

`verify` has the whole run folder and every receipt. It refuses the result, or names the input as
taken on trust.
"""

import contextlib
import json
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
from fedgant.server.scoring.gant import test_set
from fedgant.server.scoring.inputs import client_files
from fedgant.server.storage.folders import RunFolder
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
    "audition.epochs": 8,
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
    return max(abs(new - old) for new, old in zip(shares_of(RUN), before, strict=False))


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


@contextlib.contextmanager
def editing_events():
    with editing(RECORD) as record:
        yield record["events"]


def of_kind(events, kind, **fields):
    return [e for e in events if e["kind"] == kind and fields.items() <= e.items()]


def turn_of(events):
    """The opening of round 2, the first diff in it, and the client that it did not pick."""
    opened, diff = of_kind(events, "round-opened")[1], of_kind(events, "diff-accepted", round=2)[0]
    (idle,) = {"shard-1", "shard-2", "shard-3"} - {*opened["picked"]}
    return opened, diff, idle


def insert_after(events, earlier, **event):
    events.insert(events.index(earlier) + 1, event)


def added_to_a_round():
    with editing_events() as events:
        opened, _, idle = turn_of(events)
        opened["picked"].append(idle)


def removed_from_its_rounds():
    with editing_events() as events:
        picking = [e for e in of_kind(events, "round-opened") if "shard-1" in e["picked"]]
        for opened in picking:
            opened["picked"].remove("shard-1")
        picking[0]["picked"].append("shard-1")
        events.remove(of_kind(events, "diff-accepted", name="shard-1")[1])


def needless_stand_in():
    with editing_events() as events:
        *_, idle = turn_of(events)
        last = of_kind(events, "diff-accepted", round=2)[-1]
        insert_after(events, last, kind="stand-ins-picked", picked=[idle], at=0)


def dropped_diff():
    with editing_events() as events:
        events.remove(turn_of(events)[1])


def excluded_diff():
    with editing_events() as events:
        diff = turn_of(events)[1]
        insert_after(events, diff, kind="diff-excluded", name=diff["name"], reason="it is enormous")


def diff_passed_off_as_resent():
    with editing_events() as events:
        _, first, second, *_ = of_kind(events, "diff-accepted", name="shard-1")
        second["diff"] = first["diff"]


def dropped_audition():
    with editing_events() as events:
        events.remove(of_kind(events, "diff-accepted", name="shard-3", round=0)[0])
    with editing(RUN / "report.json") as report:
        del report["files"]["evidence/logits-3.safetensors"]


def number_of_images():
    with editing_events() as events:
        of_kind(events, "client-joined", name="shard-1")[0]["samples"] *= 2


def number_of_images_and_histogram():
    number_of_images()
    with editing_events() as events:
        of_kind(events, "histogram-received", name="shard-1")[0]["counts"][0] += 400


def weighing_of_votes():
    number_of_images_and_histogram()
    with editing(RECORD) as record:
        for scoring in (record["scoring"], record["charter"]["settings"]["scoring"]):
            scoring["weigh_by_count"] = False


def swapped_auditions():
    with editing_events() as events:
        one, other = (of_kind(events, "diff-accepted", name=f"shard-{n}")[0] for n in (1, 3))
        one["diff"], other["diff"] = other["diff"], one["diff"]
    with editing_tensors(LOGITS[0]) as one, editing_tensors(LOGITS[2]) as other:
        one["audition"], other["audition"] = other["audition"], one["audition"]


def budget():
    with editing(RECORD) as record:
        charter = record["charter"]
        charter["terms"] = charter["terms"].replace('"10000"', '"20000"')
        record["scoring"]["budget"] = charter["settings"]["scoring"]["budget"] = "20000"


def setting_left_out_of_the_terms():
    with editing(RECORD) as record:
        terms = json.loads(record["charter"]["terms"])
        del terms["settings"]["scoring"]["weigh_by_count"]
        record["charter"]["terms"] = json.dumps(terms)


def kind_of_output_left_out_of_the_terms():
    with editing(RECORD) as record:
        terms = json.loads(record["charter"]["terms"])
        del terms["images"]["output"]
        record["charter"]["terms"] = json.dumps(terms)
        record["charter"]["plan"]["images"]["output"] = "probabilities"


def batch_size_that_excuses_a_copy():
    with editing(RECORD) as record:
        record["charter"]["plan"]["training"]["batch_size"] = 1000


def seed():
    with editing(RECORD) as record:
        record["charter"]["plan"]["seed"] = 1


def extra_client():
    with editing_events() as events:
        events.append({"kind": "client-joined", "name": "shard-4", "ticket_hash": "", "samples": 9})


def rounds_cut_off():
    with editing_events() as events:
        del events[events.index(of_kind(events, "round-opened")[-1]) :]


def stop_in_hindsight():
    with editing_events() as events:
        events.append({"kind": "run-stopped", "last_round": 4})


def diff_that_was_never_sent():
    """The coordinator credits a round that the client has missed."""
    with editing(RUN / "clients/1/receipt.json") as receipt:
        number = max(receipt["diffs_sha256"])
        del receipt["diffs_sha256"][number]
        receipt["sent"][number] = []


def scored_with(module, name, replacement):
    """Scores the run with one part replaced, and passes that off as the first result."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(module, name, replacement)
        score_again(RUN, [], None, "cpu")
    shutil.copytree(RUN / "rescored/1", RUN, dirs_exist_ok=True)
    shutil.rmtree(RUN / "rescored")


def generator_taught_to_favour(strength):
    """Its images lean towards what tells the first client's audition from the second's."""
    train, run = evaluate.train_generator, RunFolder(RUN)
    models = [files.audition_model() for files in client_files(run.store.load(), run.blobs)]
    first, second = (next(w for w in m.values() if w.dim() == 2) for m in models[:2])

    def taught(joint, *arguments):
        generator = train(joint, *arguments)
        lean = (first - second).view(-1, *joint.images.shape)
        lean = torch.nn.functional.adaptive_avg_pool2d(lean, generator.offsets.shape[2:])
        generator.offsets.data += strength * lean / lean.std()
        return generator

    scored_with(evaluate, "train_generator", taught)


def generator():
    generator_taught_to_favour(1)


def number_of_test_images():
    scored_with(test_set, "_SMALL_IMAGES", 300)


def scoring_left_out():
    with editing(RECORD) as record:
        record["findings"] = None


def other_settings_marked_unofficial():
    with editing(RECORD) as record:
        record["scoring"]["budget"], record["official"] = "20000", False


MOVING_SHARES = {
    generator: r"trained again here, gives other shares.\n.*The share of shard-1 is",
    number_of_test_images: "generator gives another test set",
    scoring_left_out: "has auditions, and lacks the findings",
    audition_logits: r"stored models give other figures.\n.*The share of shard-1 is",
    joint_logits: "these are not the joint model's logits",
    asked_labels: "not the classes that the generator was asked for",
    asked_labels_in_order: "generator gives another test set",
    choice_of_images: "generator gives another test set",
    added_to_a_round: "round 2 differs from the seed's draw in shard-",
    removed_from_its_rounds: "takes a diff from shard-1 that it did not ask for",
    needless_stand_in: "round 2 takes more stand-ins than its quorum needs",
    dropped_diff: "The diff of round 2: what is here differs from the receipt",
    excluded_diff: "round 2 leaves out the diff of shard-., which is not enormous",
    diff_passed_off_as_resent: "The diff of round .: what is here differs from the receipt",
    dropped_audition: "The audition: what is here differs from the receipt of 'shard-3'",
    number_of_images: "class counts of shard-1 do not add up",
    number_of_images_and_histogram: "The number of images: what is here differs from the receipt",
    swapped_auditions: "The audition: what is here differs from the receipt of 'shard-1'",
}
OTHERS = {
    other_settings_marked_unofficial: "marked unofficial, and a run's first result never is",
    budget: "The terms: what is here differs from the receipt",
    weighing_of_votes: "were not kept: settings.scoring.weigh_by_count is true",
    setting_left_out_of_the_terms: "were not kept: settings.scoring.weigh_by_count is false",
    kind_of_output_left_out_of_the_terms: 'were not kept: images.output is "logits"',
    batch_size_that_excuses_a_copy: "plan.training.batch_size is 1000",
    seed: "plan.seed is 1",
    extra_client: "shard-4 joins, and the run's 3 seats are taken",
    rounds_cut_off: "has 4 of 5 rounds",
    stop_in_hindsight: "the run is stopped after round 4, when it is at 5",
    diff_that_was_never_sent: "has a diff that the receipt of 'shard-1' says was never sent",
}


@pytest.mark.parametrize("change", MOVING_SHARES | OTHERS)
def test_a_changed_input_is_refused(change):
    assert moved_by(change) > 0.005 or change in OTHERS
    assert re.search((MOVING_SHARES | OTHERS)[change], refusal())


def stand_in_that_never_came():
    with editing_events() as events:
        opened, _, idle = turn_of(events)
        insert_after(events, opened, kind="stand-ins-picked", picked=[idle], at=0)


def diff_called_noise():
    with editing_events() as events:
        name = turn_of(events)[1]["name"]
        of_kind(events, "round-closed")[1]["inspections"][name]["pattern"] = 0


def diff_called_zero():
    with editing_events() as events:
        turn_of(events)[1]["diff"]["norm"] = 0


def diff_called_enormous():
    with editing_events() as events:
        diff = turn_of(events)[1]
        diff["diff"]["norm"] = 1e9
        insert_after(events, diff, kind="diff-excluded", name=diff["name"], reason="it is enormous")


def diff_called_late():
    with editing_events() as events:
        events.remove(diff := turn_of(events)[1])
    with editing(RUN / "clients" / diff["name"][-1] / "receipt.json") as receipt:
        del receipt["diffs_sha256"]["2"]


NAMED = {
    stand_in_that_never_came: "stand in for round 2, and did not. Its receipt has no such request",
    diff_called_noise: "the diff of shard-. was all zero or faked in 1 round",
    diff_called_zero: "the diff of shard-. was all zero or faked in 1 round",
    diff_called_enormous: "the diff of shard-. was enormous in round 2",
    diff_called_late: "in time in round 2. Its receipt says that it sent one in round 2",
}


def trusted(capsys):
    return re.search(r"TAKEN ON TRUST:\n((  - .*\n)+)", capsys.readouterr().out)[1]


@pytest.mark.parametrize("change", NAMED)
def test_a_changed_input_that_nothing_can_confirm_is_named(change, capsys):
    assert moved_by(change) > 0.005
    verify()
    assert re.search(NAMED[change], trusted(capsys))


def test_a_generator_that_differs_as_rounding_might_is_named_with_the_share_that_it_moves(capsys):
    honest = shares_of(RUN)
    assert moved_by(lambda: generator_taught_to_favour(0.07)) > 0.005
    verify()
    output = capsys.readouterr().out
    pairs = zip(shares_of(RUN), honest, strict=True)
    stated, found = max(pairs, key=lambda pair: abs(pair[0] - pair[1]))
    assert f"is {stated:.2%}, and here {found:.2%}." in output
    assert "Verified, APART FROM run/gant/generator.safetensors." in output


def test_an_unofficial_export_says_so_last_and_is_not_what_a_client_collects(capsys):
    moved_by(other_settings_marked_unofficial)
    shutil.copytree(RUN, COPY, ignore=shutil.ignore_patterns("state", "gant"))
    assert "was sent this report as the run's result, and it is unofficial" in refusal(COPY)
    verify_folder(COPY, [], None)
    assert "Verified as an UNOFFICIAL result" in capsys.readouterr().out.splitlines()[-1]


def test_what_is_taken_on_trust_grows_as_less_is_at_hand(capsys):
    verify()
    joint_model, counts = trusted(capsys).splitlines()
    assert "That the joint model was made from the diffs" in joint_model
    assert "holds as many images as it said" in counts
    with editing(file := RUN / "clients/1/receipt.json") as receipt:
        receipt |= {"diffs_sha256": {}, "sent": {}, "samples": None, "histogram": None}
    verify_folder(RUN, [file], None)
    lines = trusted(capsys)
    assert "The test images, and each model's answers on them" in lines
    assert "receipts were not given: shard-2 and shard-3." in lines
    assert "does not cover: its number of images, audition and diff in rounds" in lines
    verify_folder(RUN, [], None)
    assert "The settings and the budget" in trusted(capsys)


def test_a_receipt_proves_the_rounds_that_asked_for_a_diff():
    *_, idle = turn_of(json.loads(RECORD.read_text())["events"])
    with editing(RUN / "clients" / idle[-1] / "receipt.json") as receipt:
        assert receipt["sent"] == {n: [file] for n, file in receipt["diffs_sha256"].items()}
        receipt["sent"]["2"] = []
    assert f"Round 2 did not pick {idle}, and the receipt of '{idle}' says that it did" in refusal()


def test_a_client_that_changed_its_state_folder_is_not_contradicted():
    shutil.copytree(RUN / "clients/1", RUN / "clients/other")
    diff_that_was_never_sent()
    verify()
    shutil.rmtree(RUN / "clients/other")
    with editing(RUN / "clients/1/receipt.json") as receipt:
        receipt |= {"model_sha256": None, "report_sha256": None}
    verify()


def test_a_receipt_from_before_a_client_changed_its_data_is_left_out_if_the_later_one_is_given():
    shutil.copytree(RUN / "clients/1", RUN / "clients/earlier")
    with editing(RUN / "clients/earlier/receipt.json") as receipt:
        receipt |= {"samples": 9, "diffs_sha256": {0: "0" * 64}, "sent": {0: ["0" * 64]}}
    assert "The number of images: what is here differs" in refusal()
    with editing(RUN / "clients/earlier/receipt.json") as receipt:
        receipt |= {"model_sha256": None, "report_sha256": None}
    verify()
    shutil.rmtree(RUN / "clients/1")
    assert "The audition: what is here differs" in refusal()


def test_a_client_that_the_record_lacks_is_contradicted_only_if_it_sent_something():
    shutil.copytree(RUN / "clients/1", RUN / "clients/late")
    with editing(file := RUN / "clients/late/receipt.json") as receipt:
        receipt |= {"name": "late", "diffs_sha256": {}, "sent": {}, "evidence_sha256": None}
    assert "The record has no client for the receipt of 'late'" in refusal()
    with editing(file) as receipt:
        receipt |= {"histogram": None, "signed": [receipt["signed"][0], receipt["signed"][-1]]}
    verify()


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
    [
        {"joint_accuracy": 0.1},
        {"head_start": 0.9},
        {"batches": {}},
        {"shared": {"images": [99] * 10, "groups": [99] * 10}},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_figure_behind_a_warning_is_measured_again(change):
    with editing(RECORD) as record:
        record["findings"] |= change
    forge_a_run_to_match(RUN)
    assert f"findings.{next(iter(change))}" in refusal()
