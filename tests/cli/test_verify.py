"""`fedgant verify`, `export` and `score`, on a run by real clients over a real socket."""

import contextlib
import json
import re
import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from decimal import Decimal
from pathlib import Path

import openpyxl
import pytest
import torch
from safetensors.torch import load_file, save_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from fedgant.cli import verify
from fedgant.cli.report import present_folder
from fedgant.cli.score import score_again
from fedgant.cli.verify import export_folder, verify_folder
from fedgant.client.join import join
from fedgant.client.options import ClientOptions
from fedgant.common.documents.report import read_report
from fedgant.common.errors import FedgantError, InputError
from fedgant.common.files import sha256
from fedgant.common.wire.channel import Destination
from fedgant.server.presentation import files as presentation
from fedgant.server.presentation.page import gallery
from fedgant.server.report import record as records
from fedgant.server.report.tables import contributions_table, rounds_table
from fedgant.server.scoring import methods
from fedgant.server.storage.folders import RunFolder
from support.commands import fedgant, flags
from support.datasets import write_folder
from support.forgery import editing, forge_a_report_to_match, forge_a_run_to_match, report_of
from support.wire import coordinator

MODEL = "support.models:linear"
SETTINGS = {
    "model": MODEL,
    "data.test": "secret-test",
    "audition.epochs": 10,
    "scoring.evidence": "samples",
    "scoring.budget": "1000.01",
    "scoring.gant.steps": 5,
}
RUN, COPY = Path("run"), Path("copy")


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    with contextlib.chdir(folder := tmp_path_factory.mktemp("audited")):
        write_folder("secret-test", 200, bag=20, sneaker=20, trouser=20)
        write_folder("a", bag=40, sneaker=40, trouser=40)
        write_folder("b", 100, bag=40, sneaker=40)
        with coordinator(SETTINGS) as served, ThreadPoolExecutor() as pool:
            shared = {"share_samples": True, "model": MODEL, "device": "cpu"}
            clients = [
                ClientOptions(
                    Destination(served.address), data=Path(n), state=Path(f"{n}-state"), **shared
                )
                for n in "ab"
            ]
            list(pool.map(join, clients))
    return folder


@pytest.fixture(autouse=True)
def _a_copy_to_spoil(original):
    shutil.copytree(original, ".", dirs_exist_ok=True)
    yield
    torch.set_num_threads(1)


def refusal(path=RUN, receipts=(), model=None):
    with pytest.raises(FedgantError) as failure:
        verify_folder(path, list(map(Path, receipts)), model)
    assert failure.value.exit_code == 1
    return str(failure.value)


def test_an_export_verifies_elsewhere_without_the_models_code():
    assert "were not checked against the models" in fedgant("export", RUN, COPY)
    shutil.rmtree(RUN)
    output = fedgant("verify", COPY, "--receipt", "a-state/receipt.json", "--receipt", "b-state")
    assert "The receipt of b agrees. It covers the terms, 3 of its 3 diffs" in output
    assert "not that the coordinator was honest" in output
    assert sum(Decimal(c["payout"]) for c in report_of(COPY)["clients"]) == Decimal("1000.01")


def test_an_export_holds_no_secret_no_image_and_no_clients_model():
    (RUN / "evidence" / "notes.txt").write_text("private")
    export_folder(RUN, COPY)
    files = [path for path in COPY.rglob("*") if path.is_file()]
    assert {path.name for path in files} == {
        *("model.safetensors", "report.json", "rounds.csv", "contributions.csv", "record.json"),
        *("labels.safetensors", "logits-1.safetensors", "logits-2.safetensors"),
        *("report.html", "report.xlsx", "report.sig", "accuracy.png", "loss.png"),
    }
    everything = b"".join(path.read_bytes() for path in files)
    clients = RunFolder(RUN).store.load().clients.values()
    for secret in ["secret-test", *(s for c in clients for s in (c.ticket_hash, c.fingerprint))]:
        assert secret.encode() not in everything
    for path, is_confidential in ((RUN, True), (COPY, False)):
        page = (path / "report.html").read_text()
        assert ("<img" in page) == ("Do not hand it out" in page) == is_confidential
    assert "This copy shows none, because they can look much like" in page
    for file in COPY.glob("evidence/*.safetensors"):
        assert all(tensor.shape[1:] in [(), (3,)] for tensor in load_file(file).values())
    with pytest.raises(InputError, match="already exists"):
        export_folder(RUN, COPY)


def test_what_does_not_verify_is_not_exported():
    (RUN / "model.safetensors").write_bytes(b"")
    with pytest.raises(FedgantError, match="does not verify"):
        export_folder(RUN, COPY)
    assert not COPY.exists()


def test_any_changed_or_missing_file_is_named():
    unchecked = (
        "lock",
        "claim",
        "run.sqlite",
        "report.json",
        "coordinator.log",
        "server.pem",
        "server.lock",
        *("signing-key.pem", "signing-key.lock", "key-fingerprint"),
        "events.out.tfevents.fedgant",
        *(file.name for file in RunFolder(RUN).presentation),
    )
    for file in [path for path in RUN.rglob("*") if path.is_file() and path.name not in unchecked]:
        content, name = file.read_bytes(), file.relative_to(RUN)
        file.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
        assert re.search(f"{name} (has changed|is damaged)", refusal())
        file.unlink()
        assert f"{name} is missing" in refusal()
        file.write_bytes(content)
    verify_folder(RUN, [], None)


def test_verify_prints_the_hash_that_the_page_states(capsys):
    verify_folder(RUN, [], None)
    output, digest = capsys.readouterr().out, sha256((RUN / "report.json").read_bytes())
    assert digest in output
    assert digest in (RUN / "report.html").read_text()
    assert "report.html shows the report's figures.\nreport.xlsx shows" in output
    assert "Verified. " in output


def test_a_doctored_page_does_not_pass():
    page = (file := RUN / "report.html").read_text()
    first, second = re.findall(r"base64,([^\"]+)", page)[:2]
    for old, new in [
        (report_of(RUN)["clients"][0]["payout"], "999.99"),
        ("Do not hand it out", "Hand it out"),
        ("</body>", "<p>Also pay me.</p></body>"),
        ("fedgant edition", ""),
        ('data-class="0"', 'data-class="7"'),
        (first, second),
        (first, "AAAA"),
    ]:
        assert old in page
        file.write_text(page.replace(old, new))
        assert "report.html has changed" in refusal()
    present_folder(RUN)
    assert file.read_text() == page


def test_a_doctored_workbook_does_not_pass():
    book = openpyxl.load_workbook(file := RUN / "report.xlsx")
    book["Scores"]["E2"] = 999
    book.save(file)
    assert "report.xlsx has changed" in refusal()
    file.write_text("no archive")
    assert "report.xlsx has changed" in refusal()


def test_another_editions_page_is_checked_if_it_can_be_and_never_passes_silently(capsys):
    file = RUN / "report.html"
    page = re.sub(r"edition \w+", f"edition {'0' * 16}", file.read_text())
    file.write_text(page)
    verify_folder(RUN, [], None)
    assert "Verified. " in capsys.readouterr().out
    file.write_text(page := page.replace("Who gets what", "The shares"))
    verify_folder(RUN, [], None)
    output = capsys.readouterr().out
    assert "report.html was NOT CHECKED" in output
    assert "fedgant report run\n" in output
    assert "Verified, APART FROM run/report.html." in output
    file.write_text(page.replace(sha256((RUN / "report.json").read_bytes()), "0" * 64))
    assert "report.html has changed" in refusal()


def test_another_editions_page_must_have_the_reports_figures_and_warnings():
    page = re.sub(r"edition \w+", f"edition {'0' * 16}", (file := RUN / "report.html").read_text())
    a, b = report_of(RUN)["clients"]
    for old, new in [
        (a["payout"], "999.99"),
        (a["payout"], b["payout"]),
        (a["payout"], "nothing"),
        ("<bdi>a</bdi>", "<bdi>b</bdi>"),
        (f"<td>{a['gant']:.3f}", "<td>0.123"),
        ("1,000.01", "2,000.01"),
        ("</main>", "<p>Pay a 999.99 instead.</p></main>"),
        ("</style>", '.payout::before { content: "9" }</style>'),
        ("</main>", "<script>pay()</script></main>"),
        ("</main>", "<![nonsense 123</main>"),
    ]:
        assert old in page
        file.write_text(page.replace(old, new))
        assert "report.html has changed" in refusal(), new


def test_another_editions_workbook_must_have_the_reports_figures_and_warnings(capsys):
    book = openpyxl.load_workbook(file := RUN / "report.xlsx")
    book.properties.description = f"fedgant edition {'0' * 16}"
    book["Scores"]["A1"] = "Site"
    book.save(file)
    verify_folder(RUN, [], None)
    assert "Verified, APART FROM run/report.xlsx." in capsys.readouterr().out
    for sheet, place, value in [
        ("Scores", "E2", 999),
        ("Scores", "E2", None),
        ("Scores", "A2", "b"),
        ("Scores", "N2", "All is 100% well."),
        ("Rounds", "B2", 0.123),
        ("About", "C1", "=E2"),
    ]:
        cell = book[sheet][place]
        before, cell.value = cell.value, value
        book.save(file)
        assert "report.xlsx has changed" in refusal(), value
        cell.value = before


def test_images_that_give_nothing_away_are_exported(monkeypatch, capsys):
    monkeypatch.setattr(gallery, "are_confidential", lambda _: False)
    export_folder(RUN, COPY)
    verify_folder(COPY, [], None)
    assert (COPY / "report.html").read_text().count("<img") == 3
    assert "Its generated images were not checked" in capsys.readouterr().out


def test_the_coordinator_wrote_each_round_for_tensorboard():
    events = EventAccumulator(str(RUN / "tensorboard")).Reload()
    for tag, field in [("accuracy/test", "accuracy"), ("loss/train", "train_loss")]:
        assert [(point.step, point.value) for point in events.Scalars(tag)] == [
            (row["round"], pytest.approx(row[field])) for row in report_of(RUN)["rounds"]
        ]


def test_any_changed_figure_is_named():
    with editing(RUN / "report.json") as report:
        report["clients"][1] |= {"share": report["clients"][1]["share"] + 1e-6, "payout": "999.00"}
        report["rounds"][0]["accuracy"] = 0.123
        report["notes"].append("All is well.")
        del report["clients"][0]["gant"]
        report["files"]["extra"] = "hash"
    found = refusal()
    for text in [
        "clients[b].share is",
        'clients[b].payout is "999.00", and the evidence gives',
        "rounds[1].accuracy is 0.123",
        '"clients[a].gant" is missing',
        "notes is",
        '"files.extra" has been added',
    ]:
        assert f"report.json: {text}" in found


@pytest.fixture
def flagged():
    """An export whose report has a note, and flags that say that both hold the same images."""
    score_again(RUN, ["scoring.budget=5"], None, "cpu")
    export_folder(RUN / "rescored" / "1", COPY)
    with editing(COPY / "evidence" / "record.json") as record:
        for event in record["events"]:
            event |= {"fingerprint": "a"} if "fingerprint" in event else {}
    forge_a_report_to_match(COPY)
    report = report_of(COPY)
    assert report["note_codes"][0] == {"code": "unofficial", "parameters": {}}
    flag = {"code": "same-images", "parameters": {"others": ["b"]}}
    assert report["clients"][0]["flag_codes"][0] == flag
    return report


def test_another_editions_page_must_have_the_reports_flags(flagged):
    present_folder(COPY)
    page = re.sub(r"edition \w+", f"edition {'0' * 16}", (file := COPY / "report.html").read_text())
    file.write_text(page)
    verify_folder(COPY, [], None)
    file.write_text(page.replace(flagged["clients"][0]["flags"][0], "All is well."))
    assert "report.html has changed" in refusal(COPY)


@pytest.mark.parametrize("has_codes", [True, False])
def test_a_warning_in_words_that_no_release_has_used_is_refused(flagged, has_codes):
    if not has_codes:
        claim_to_be_older(COPY)
        verify_folder(COPY, [], None)
    with editing(COPY / "report.json") as report:
        report["notes"][0] = "All is well."
        report["clients"][0]["flags"][0] = report["clients"][0]["flags"][0].replace(" ", " not ")
    found = refusal(COPY)
    assert 'notes[0] is "All is well.", and the evidence gives "This result is unofficial' in found
    assert re.search(r'clients\[a\]\.flags\[0\] is "\w+ not ', found)


def claim_to_be_older(path):
    """Makes a result as method 4 wrote it, and gives the checks that its report then lacks."""
    with editing(path / "evidence" / "record.json") as record:
        added, record["method"] = record.pop("added_fields"), 4
        terms = json.loads(record["charter"]["terms"])
        del terms["settings"]["scoring"]["method"]
        del terms["settings"]["training"]["scaffold"]
        record["charter"]["terms"] = json.dumps(terms)
    forge_a_report_to_match(path)
    with editing(path / "report.json") as report:
        checks = report["free_rider_checks"]
        for heading, _, name in (field.rpartition(".") for field in added):
            parts = report.get(heading, []) if heading else report
            for part in parts if isinstance(parts, list) else [parts]:
                del part[name]
    folder, report = RunFolder(path), read_report(path)
    folder.rounds_table.write_bytes(rounds_table(report, {*added}).encode())
    folder.contributions_table.write_bytes(contributions_table(report, {*added}).encode())
    return checks


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"method": 4}, "is of method 4, and claims fields that came later"),
        ({"added_fields": []}, "is of method 8, and claims to be older than clients.flag_codes"),
        ({"findings": {"joint_accuracy": 1}}, "is of method 8, and lacks findings.head_start"),
        ({"findings": {"joint_accuracy": 1}}, "is of method 8, and lacks findings.shared"),
        ({"method": 5}, "is of method 5, and claims fields that came later"),
        ({"method": 6}, "is of method 6, and claims the field value_metric, which came later"),
        ({"method": 7}, "scoring method 7 is older than the run's terms"),
        ({"method": 6, "added_fields": []}, "scoring method 6 is older than the run's terms"),
        ({"method": 3, "added_fields": []}, "scoring method 3 is older than the run's terms"),
    ],
)
def test_a_record_cannot_claim_an_age_that_it_cannot_have(change, expected):
    with editing(RUN / "evidence" / "record.json") as record:
        record |= change
    forge_a_report_to_match(RUN)
    assert expected in refusal()


def test_the_first_report_is_the_one_that_the_store_has_recorded():
    with editing(RUN / "report.json"):
        pass  # It keeps every figure, and loses its indentation.
    assert "report.json has changed: its hash is not the one in state/run.sqlite" in refusal()
    with contextlib.closing(sqlite3.connect(RUN / "state" / "run.sqlite")) as database, database:
        database.execute("DELETE FROM events WHERE json LIKE '%run-scored%'")
    assert "state/run.sqlite has no record of this result" in refusal()


def test_a_key_that_comes_twice_is_refused_wherever_it_is():
    def twice(content, key):
        return content.replace(b'"%s":' % key, b'"%s":0,"%s":' % (key, key), 1)

    def rehash(file):
        with editing(RUN / "report.json") as report:
            report["files"][file.relative_to(RUN).as_posix()] = sha256(file.read_bytes())

    (file := Path("a-state/receipt.json")).write_bytes(twice(file.read_bytes(), b"histogram"))
    with pytest.raises(InputError, match='it has the key "histogram" twice'):
        verify_folder(RUN, [file], None)
    with contextlib.closing(sqlite3.connect(RUN / "state" / "run.sqlite")) as database, database:
        database.execute(
            """UPDATE events SET json = replace(json, '"picked"', ?)""", ['"picked":[],"picked"']
        )
    assert 'it has the key "picked" twice' in refusal()
    content = (file := RUN / "evidence" / "labels.safetensors").read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    header = twice(content[8:end], b"asked")
    file.write_bytes(len(header).to_bytes(8, "little") + header + content[end:])
    rehash(file)
    assert 'labels.safetensors is ambiguous: it has the key "asked" twice' in refusal()
    (file := RUN / "evidence" / "record.json").write_bytes(twice(file.read_bytes(), b"official"))
    rehash(file)
    assert 'record.json is ambiguous: it has the key "official" twice' in refusal()
    (file := RUN / "report.json").write_bytes(twice(file.read_bytes(), b"payout"))
    assert 'report.json is ambiguous: it has the key "payout" twice' in refusal()
    with pytest.raises(InputError, match='it has the key "payout" twice'):
        read_report(RUN)


def test_a_damaged_stored_file_stops_each_command_and_is_named():
    run = RunFolder(RUN)
    file = run.blobs.path(run.store.load().clients["a"].audition.file)
    file.write_bytes(file.read_bytes()[:-4096] + bytes(4096))
    for command in (
        lambda: verify_folder(RUN, [], MODEL),
        lambda: export_folder(RUN, COPY),
        lambda: score_again(RUN, [], None, "cpu"),
    ):
        with pytest.raises(FedgantError, match=f"{file.name} is damaged"):
            command()
    assert not COPY.exists()
    assert not run.rescorings()


def test_the_record_cannot_excuse_a_report_from_settings_or_from_part_of_a_check():
    export_folder(RUN, COPY)
    with editing(COPY / "evidence" / "record.json") as record:
        del record["charter"]["settings"]["training"]
    forge_a_report_to_match(COPY)
    assert 'report.json lacks "training.lr", a setting' in refusal(COPY)
    with editing(file := RUN / "evidence" / "record.json") as record:
        record["added_fields"].remove("free_rider_checks.skipped")
    with editing(RUN / "report.json") as report:
        report["files"]["evidence/record.json"] = sha256(file.read_bytes())
        for check in report["free_rider_checks"]:
            del check["skipped"]
    assert "is not as fedgant writes it" in refusal()


def test_a_report_that_claims_to_be_older_cannot_hide_the_free_rider_checks(capsys):
    export_folder(RUN, COPY)
    assert "does not say which free-rider checks" not in capsys.readouterr().out
    checks = claim_to_be_older(COPY)
    present_folder(COPY)
    verify_folder(COPY, [], None)
    output = capsys.readouterr().out
    assert "does not say which free-rider checks" in output
    counts = re.findall(r"\n  .*Checked in (\d+) of", output)
    assert list(map(int, counts)) == [check["checked"] for check in checks] != []


def test_a_new_estimator_is_for_results_of_a_new_method_alone(monkeypatch):
    def equal(utility, players, seed):
        return utility((1 << players) - 1).expand(players, -1) / players

    newer = replace(methods.METHODS[methods.CURRENT_METHOD], estimator=equal)
    monkeypatch.setitem(methods.METHODS, 99, newer)
    for module in (methods, records):
        monkeypatch.setattr(module, "CURRENT_METHOD", 99)
    score_again(RUN, [], None, "cpu")
    later = report_of(RUN / "rescored/1")
    assert (later["official"], later["clients"][0]["share"]) == (False, pytest.approx(0.5))
    assert report_of(RUN)["clients"][0]["share"] > 0.6
    verify_folder(RUN, [], None)


def test_a_warning_cannot_be_dropped_or_given_another_code_or_figure(flagged):
    with editing(COPY / "report.json") as report:
        del report["notes"][0]
        report["note_codes"][0]["code"] = "weak-auditions"
        report["clients"][0]["flag_codes"][0]["parameters"]["others"] = 99
        report["clients"][1]["flags"] = []
        del report["clients"][1]["flag_codes"]
        report["free_rider_checks"][3]["checked"] += 1
    found = refusal(COPY)
    for text in [
        "notes is",
        'note_codes[0].code is "weak-auditions"',
        "clients[a].flag_codes[0].parameters.others is 99",
        "clients[b].flags is []",
        '"clients[b].flag_codes" is missing',
        "free_rider_checks[3].checked is",
    ]:
        assert f"report.json: {text}" in found


@pytest.mark.parametrize("change", [{"method": 99}, {"added_fields": ["clients.unheard_of"]}])
def test_a_newer_result_asks_for_an_upgrade_and_is_not_called_forged(change):
    with editing(file := RUN / "evidence" / "record.json") as record:
        record |= change
    with editing(RUN / "report.json") as report:
        report["files"]["evidence/record.json"] = sha256(file.read_bytes())
    assert "from a newer fedgant. Try an upgrade" in refusal()


@pytest.mark.parametrize("content", ["", "[]", '{"files": {}}', "[" * 100_000])
def test_a_ruined_report_gets_a_message(content):
    (RUN / "report.json").write_text(content)
    assert "report.json" in refusal()


def test_ruined_evidence_with_a_matching_hash_gets_a_message():
    save_file({"audition": torch.zeros(2)}, file := RUN / "evidence" / "logits-1.safetensors")
    with editing(RUN / "report.json") as report:
        report["files"]["evidence/logits-1.safetensors"] = sha256(file.read_bytes())
    assert "evidence/ is not as fedgant writes it" in refusal()


def test_forged_logits_are_caught_by_the_models_and_by_a_receipt():
    logits = load_file(file := RUN / "evidence" / "logits-2.safetensors")
    save_file(logits | {"audition": logits["audition"].flip(1)}, file)
    forge_a_report_to_match(RUN)
    assert "does not hold the scores and notes of report.json" in refusal()
    forge_a_run_to_match(RUN)
    assert "logits of b are not those of its audition model" in refusal(model=MODEL)
    assert "report.json: what is here differs from the receipt of 'b'" in refusal(RUN, ["b-state"])


def test_a_forged_record_is_caught_by_the_store_and_by_a_receipt():
    export_folder(RUN, COPY)
    for path in (RUN, COPY):
        with editing(path / "evidence" / "record.json") as record:
            diffs = [e for e in record["events"] if e["kind"] == "diff-accepted"]
            next(e for e in diffs if (e["name"], e["round"]) == ("a", 2))["diff"]["file"] = "other"
        forge_a_report_to_match(path)
    assert "state/run.sqlite has changed" in refusal(RUN)
    assert "The diff of round 2: what is here differs" in refusal(COPY, ["a-state"])


def test_other_settings_cannot_pass_as_official():
    export_folder(RUN, COPY)
    with editing(COPY / "evidence" / "record.json") as record:
        record["scoring"]["budget"] = "5.00"
    forge_a_report_to_match(COPY)
    assert "marked official, but its scoring settings are not the run's" in refusal(COPY)
    with editing(COPY / "evidence" / "record.json") as record:
        record["charter"]["settings"]["scoring"]["budget"] = "5.00"
    forge_a_report_to_match(COPY)
    assert 'were not kept: settings.scoring.budget is "1000.01"' in refusal(COPY)


def test_the_class_names_cannot_be_swapped():
    COPY.mkdir()
    export_folder(RUN, COPY)
    with editing(COPY / "evidence" / "record.json") as record:
        record["charter"]["plan"]["images"]["classes"].reverse()
    forge_a_report_to_match(COPY)
    assert 'were not kept: images.classes[0] is "bag"' in refusal(COPY)


def test_another_runs_receipt_does_not_pass():
    with editing("a-state/receipt.json") as receipt:
        receipt["run_id"] = "other"
    assert "is for run 'other'" in refusal(RUN, ["a-state"])


def test_scoring_again_keeps_the_first_result_and_marks_other_settings_unofficial():
    before = (RUN / "report.json").read_bytes()
    score_again(RUN, ["scoring.cross_check=true"], None, "cpu")
    score_again(RUN, ["scoring.gant.keep=0.5"], None, "cpu")
    assert (RUN / "report.json").read_bytes() == before
    first, same, other = map(report_of, [RUN, RUN / "rescored/1", RUN / "rescored/2"])
    assert (first["official"], same["official"], other["official"]) == (True, True, False)
    assert other["notes"][0].startswith("This result is unofficial")
    for old, new in zip(first["clients"], same["clients"], strict=True):
        assert new["share"] == pytest.approx(old["share"], abs=0.005)
        assert (old["share_on_test_data"], new["share_on_test_data"] > 0) == (None, True)
    verify_folder(RUN, [], MODEL)
    (RUN / "rescored/2/rounds.csv").write_text("")
    assert "rescored/2 does not verify" in refusal()


@pytest.mark.parametrize(("method", "official"), [(3, False), (5, False), (6, False), (7, True)])
def test_an_older_run_on_large_images_was_agreed_under_another_method(
    monkeypatch, method, official
):
    monkeypatch.setattr(methods, "is_large", lambda _: True)
    with editing(RUN / "evidence" / "record.json") as record:
        record["method"] = method
    # A run may begin under one release and be scored under the next, so its charter is no guide.
    with contextlib.closing(sqlite3.connect(RUN / "state/run.sqlite")) as store, store:
        store.execute("UPDATE charter SET crc = NULL, json = json_remove(json, '$.frozen')")
    score_again(RUN, [], None, "cpu")
    assert report_of(RUN / "rescored/1")["official"] == official


@pytest.mark.parametrize(
    ("assignments", "expected"),
    [
        (["seed=1"], "seed shaped the run itself"),
        (["scoring.evidence=private"], "scoring.evidence shaped the run itself"),
        (["data.test=a"], "Add --set scoring.cross_check=true"),
        (["scoring.gant.keep=2"], "scoring.gant.keep"),
        (["scoring.cross_check=true", "data.test="], "needs real test images"),
    ],
)
def test_settings_that_cannot_be_scored_by(assignments, expected):
    with pytest.raises(InputError, match=expected):
        score_again(RUN, assignments, None, "cpu")
    assert not (RUN / "rescored").exists()


def test_a_failure_in_scoring_loses_nothing(monkeypatch, logged):
    failing = {"model": "support.models:fails_on_generated_images", "data.shape": [1, 28, 28]}
    run = ["run", "--out=failed", "--data=a", "--device=cpu", *flags(SETTINGS | failing)]
    output = fedgant(*run, code=1)
    assert "Scoring failed (ValueError: no such layer). Nothing is lost" in output
    assert Path("failed/model.safetensors").exists()
    # Nor does a failure in drawing the result.
    monkeypatch.setattr(presentation, "render_page", lambda *_, **__: 1 / 0)
    score_again(Path("failed"), [], MODEL, "cpu")
    assert "Cannot draw the result in failed (ZeroDivisionError" in logged[-1]
    assert report_of("failed")["official"]
    assert RunFolder(Path("failed")).store.load().phase == "done"
    verify_folder(Path("failed"), [], MODEL)


def test_the_models_are_run_on_as_many_threads_as_the_coordinator_had(monkeypatch):
    """The last bits of the generator depend on that number."""
    threads, real = [], verify.rerun

    def rerun(*arguments):
        threads.append(torch.get_num_threads())
        return real(*arguments)

    monkeypatch.setattr(verify, "rerun", rerun)
    torch.set_num_threads(1)
    verify_folder(RUN, [], MODEL)
    assert threads == [2]
