"""What a third party can prove from the receipts and reports of a real run."""

import contextlib
import json
import re
import shutil
import sqlite3
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from fedgant.cli.amend import amend_run
from fedgant.cli.report import present_folder
from fedgant.cli.score import score_again
from fedgant.cli.signatures import verify_signatures
from fedgant.cli.verify import export_folder, verify_folder
from fedgant.client.connection import Connection
from fedgant.common.documents.statement import REPORT, Signed
from fedgant.common.errors import FedgantError, InputError
from fedgant.common.files import file_sha256
from fedgant.server.access.signing import Signer, run_fingerprint
from fedgant.server.audit.receipts import read_receipt
from fedgant.server.storage.folders import RunFolder
from support import REPOSITORY
from support.clients import take_part
from support.commands import fedgant
from support.datasets import write_npz
from support.forgery import editing
from support.wire import coordinator

MODEL = "support.models:linear"
SETTINGS = {
    "model": MODEL,
    "audition.epochs": 1,
    "evaluation.holdout": 0.2,
    "scoring.method": "retraining",
    "scoring.evidence": "samples",
    "scoring.folds": 2,
}
RUN, HANDOUT, NORTH, SOUTH = RunFolder(Path("run")), Path("handout"), Path("north"), Path("south")
SENDING = "push_diff", "submit_histogram", "submit_samples", "submit_sums", "submit_retraining"
ODD_NAME = 'süd "x" round=9 %41'


class KilledError(Exception):
    pass


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """North is invited, and dies before it hears that its first diff is taken.

    South comes by an address, and loses each answer once, so it hears of duplicates.
    """
    said = {NORTH: [], SOUTH: []}

    def losing_answers(send):
        def sending(connection, *arguments):
            verdict = send(connection, *arguments)
            if connection.log.path.parent == SOUTH:
                return send(connection, *arguments)
            if "kind=diff client=north round=1 " in verdict.statement:
                raise KilledError
            return verdict

        return sending

    def join(where, state, **options):
        options |= {"share_samples": True, "share_models": True, "model": MODEL, "state": state}
        with contextlib.suppress(KilledError):
            return take_part(where, said[state], data=Path(f"{state}.npz"), **options)
        return join(where, **options)

    with (
        contextlib.chdir(folder := tmp_path_factory.mktemp("signed")),
        pytest.MonkeyPatch.context() as patch,
    ):
        for name in SENDING:
            patch.setattr(Connection, name, losing_answers(getattr(Connection, name)))
        write_npz("north.npz", 0, bag=20, sneaker=20, trouser=20)
        write_npz("south.npz", 20, bag=20, sneaker=20, trouser=20)
        with coordinator(SETTINGS) as served, ThreadPoolExecutor() as pool:
            amend_run(RUN.path, ["federation.round_timeout=3h"])
            north = pool.submit(join, served.invite("north"), NORTH)
            join(served.address, SOUTH, name=ODD_NAME)
            north.result()
        export_folder(RUN.path, HANDOUT)
    return folder, said


@pytest.fixture(autouse=True)
def said(original):
    shutil.copytree(original[0], ".", dirs_exist_ok=True)
    yield original[1]
    torch.set_num_threads(1)


def statements(state):
    return [Signed.read(line) for line in read_receipt(state).signed]


def refusal(receipts=(), reports=(), key=None):
    with pytest.raises(FedgantError) as failure:
        verify_signatures(receipts, reports, key)
    assert failure.value.exit_code == 1
    return str(failure.value)


def signer():
    return Signer.of(RUN, RUN.store.load().charter)


def sign(folder, by):
    (folder / "report.sig").write_text(by.sign(REPORT, file_sha256(folder / "report.json")))


def change_the_record(change, by):
    """Makes a signed result with other events, and receipts from before the result."""
    with editing(file := HANDOUT / "evidence/record.json") as record:
        change(record["events"])
    with editing(HANDOUT / "report.json") as report:
        report["files"]["evidence/record.json"] = file_sha256(file)
    sign(HANDOUT, by)
    for state in (NORTH, SOUTH):
        with editing(state / "receipt.json") as receipt:
            assert " kind=report " in receipt["signed"].pop()


def event_of(events, kind, **fields):
    fields |= {"kind": kind, "name": "north"}
    return [event for event in events if fields.items() <= event.items()][-1]


@pytest.mark.parametrize(("state", "name"), [(NORTH, "north"), (SOUTH, ODD_NAME)])
def test_a_receipt_has_a_signature_for_every_file_that_was_taken(state, name):
    events = [e.model_dump() for e in RUN.store.read()[1] if getattr(e, "name", None) == name]
    stored = {(e.get("diff") or e.get("sums") or e).get("file") for e in events} - {None}
    signed = statements(state)
    assert stored < {one.sha256 for one in signed}
    assert {one.subject.kind for one in signed} == {
        *("terms", "report", "images", "class-counts", "evidence", "audition", "diff", "test"),
        *("audition-test", "final-test", "solo", "bundle-diffs", "bundle-report", "amendment"),
    }
    assert {one.subject.client for one in signed} == {"", name}
    assert {one.key for one in signed} == {run_fingerprint(RUN)}
    assert read_receipt(state).diffs_sha256.keys() == {0, 1, 2}


def test_each_client_says_how_it_knows_the_key_and_the_page_names_it(said):
    key = run_fingerprint(RUN)
    assert f"signs with the key {key}, as pinned by the invite." in " ".join(said[NORTH])
    assert any(f"{key}, which is pinned from now on" in line for line in said[SOUTH])
    assert [read_receipt(s).key_from for s in (NORTH, SOUTH)] == ["the invite", "first use"]
    assert not any("Warning: the coordinator" in line for lines in said.values() for line in lines)
    present_folder(NORTH)
    for folder in (RUN.path, HANDOUT, NORTH):
        assert key in (folder / "report.html").read_text().split('id="signatures"')[1]


def test_a_third_party_needs_no_run_folder():
    key = run_fingerprint(RUN)
    shutil.rmtree(RUN.path)
    output = fedgant("verify", "--receipt=north/receipt.json")
    assert "the diffs of north in rounds 1 and 2" in output
    assert "That the key is the coordinator's is taken on trust" in output
    given = ["--receipt=north", "--receipt=south", "--report=handout", "--report=south/report.json"]
    output = fedgant("verify", *given, f"--key={key}")
    taken = len(statements(NORTH)) + len(statements(SOUTH)) - 5
    assert f"The signed result has {taken} acknowledgements on record" in output
    assert "The signatures hold" in output
    assert "on trust" not in output.lower()
    assert "which is no fingerprint" in fedgant("verify", *given, "--key=abc", code=2)


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl is not installed")
def test_the_manuals_recipe_checks_a_statement_with_openssl_alone():
    page = (REPOSITORY / "docs/signatures.md").read_text()
    (recipe,) = re.findall(r"```sh\n(grep .*?)```", page, re.DOTALL)

    def outcome(script):
        return subprocess.run(["sh", "-ec", script], cwd=SOUTH, capture_output=True, text=True)

    output = outcome(recipe).stdout.splitlines()
    assert output[0].endswith(f"round=1 part=0 sha256={read_receipt(SOUTH).diffs_sha256[1]}")
    assert output[1:] == ["Signature Verified Successfully", run_fingerprint(RUN)]
    output = outcome("cp report.sig line\n" + recipe.partition("\n")[2]).stdout
    assert f"{file_sha256(RUN.report)}\nSignature Verified Successfully" in output
    file = SOUTH / "receipt.json"
    file.write_text(file.read_text().replace("round=1 part=0", "round=1 part=1"))
    assert outcome(recipe).returncode


def test_two_signed_reports_prove_cheating():
    with editing(HANDOUT / "report.json") as report:
        report["clients"][0]["share"] = 1
    assert "is not the one that report.sig signs" in refusal(reports=[NORTH, HANDOUT])
    sign(HANDOUT, signer())
    with editing(SOUTH / "receipt.json") as receipt:
        receipt["signed"][-1] = (HANDOUT / "report.sig").read_text()
    key = run_fingerprint(RUN)
    for given in (([], [NORTH, HANDOUT]), ([NORTH], [HANDOUT]), ([NORTH, SOUTH], [])):
        assert re.match(f"Whoever holds the key {key} has CHEATED", found := refusal(*given))
        assert "It has signed 2 different results" in found
    assert refusal([NORTH, SOUTH], key=key).startswith("The coordinator has CHEATED")
    with pytest.raises(FedgantError, match="CHEATED"):
        verify_folder(HANDOUT, [NORTH], None)


def test_two_sets_of_terms_prove_cheating():
    sign(HANDOUT, replace(signer(), terms_sha256="0" * 64))
    assert "It has signed 2 different sets of terms" in refusal([NORTH], [HANDOUT])


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda e: e.remove(event_of(e, "diff-accepted", round=2)), "the diff of north in round 2"),
        (lambda e: event_of(e, "diff-accepted", round=0)["diff"].update(file=""), "the audition"),
        (lambda e: e.remove(event_of(e, "sums-received")), "the test by north of the final model"),
        (lambda e: event_of(e, "bundle-answered").update(file=None), "the report of north on"),
        (lambda e: event_of(e, "client-joined").update(samples=9), "the number of images"),
        (lambda e: event_of(e, "histogram-received").update(counts=[]), "the class counts"),
    ],
)
def test_a_signed_result_that_lacks_what_was_acknowledged_proves_cheating(change, expected):
    change_the_record(change, signer())
    found = refusal([NORTH], [HANDOUT])
    assert "CHEATED" in found
    assert f"It has signed for {expected}" in found
    assert found.count("leaves that out") == 1
    verify_signatures([SOUTH], [HANDOUT], None)


def test_a_signed_report_alone_shows_a_dropped_diff():
    with editing(HANDOUT / "report.json") as report:
        report["rounds"][1]["reported"].remove("north")
    change_the_record(list, signer())
    shutil.rmtree(HANDOUT / "evidence")
    assert "It has signed for the diff of north in round 2," in refusal([NORTH], [HANDOUT])


def test_a_signed_report_that_hides_an_amendment_proves_cheating():
    with editing(HANDOUT / "report.json") as report:
        del report["amendments"]
    change_the_record(list, signer())
    assert "It has signed for amendment 1," in refusal([NORTH], [HANDOUT])


def test_no_edit_of_a_receipt_or_an_export_convicts_an_honest_coordinator(capsys):
    honest = (file := NORTH / "receipt.json").read_text()
    diff = next(one for one in statements(NORTH) if one.subject.kind == "diff")
    for old, new in [
        (diff.sha256, "0" * 64),
        ("kind=diff client=north round=2", "kind=diff client=north round=3"),
        (file_sha256(RUN.report), "0" * 64),
        ('"name": "north"', '"name": "east"'),
    ]:
        assert old in honest
        file.write_text(honest.replace(old, new))
        assert "proves nothing of the signer" in refusal([NORTH], [HANDOUT])

    forger = replace(signer(), key=Ed25519PrivateKey.generate())
    another_run = replace(signer(), run_id="another")
    for by in (forger, another_run):
        lines = [by.sign(diff.subject, "0" * 64), by.sign(REPORT, "0" * 64)]
        file.write_text(json.dumps(json.loads(honest) | {"signed": lines, "run_id": by.run_id}))
        assert refusal([NORTH], [HANDOUT]).startswith("There is no verdict")
        assert "NOT COMPARED" in capsys.readouterr().out

    file.write_text(honest)
    with editing(HANDOUT / "evidence/record.json") as record:
        record["events"].remove(event_of(record["events"], "diff-accepted", round=2))
    verify_signatures([NORTH], [HANDOUT], None)
    assert "No signed record here" in capsys.readouterr().out


def test_a_forger_with_a_key_of_its_own_is_not_taken_for_the_coordinator():
    forger = replace(signer(), key=Ed25519PrivateKey.generate())
    sign(NORTH, forger)
    (SOUTH / "report.sig").write_text(forger.sign(REPORT, "0" * 64))
    assert f"Whoever holds the key {forger.fingerprint}" in refusal(reports=[NORTH, SOUTH])
    found = refusal(reports=[NORTH, SOUTH], key=run_fingerprint(RUN))
    assert f"is not signed by the key {run_fingerprint(RUN)}" in found


def test_a_signed_name_cannot_add_a_line_to_the_verdict():
    sign(HANDOUT, replace(signer(), run_id="x\nThe coordinator has CHEATED"))
    assert "not written as a statement must be" in refusal(reports=[HANDOUT])


def test_an_unsigned_document_is_called_so(capsys):
    for file in ("report.sig", "report.html"):
        (HANDOUT / file).unlink()
    verify_folder(HANDOUT, [], None)
    assert "handout/report.json is UNSIGNED" in capsys.readouterr().out
    with editing(NORTH / "receipt.json") as receipt:
        del receipt["signed"][-1]
    verify_folder(HANDOUT, [NORTH], None)
    assert "APART FROM handout/report.sig" in capsys.readouterr().out
    with editing(NORTH / "receipt.json") as receipt:
        del receipt["signed"], receipt["key"]
    assert refusal([NORTH]).startswith("There is no verdict")
    assert "north/receipt.json is UNSIGNED" in capsys.readouterr().out


def test_no_command_signs_a_second_report():
    signature = RUN.signature.read_bytes()
    score_again(RUN.path, ["scoring.budget=5"], MODEL, "cpu")
    assert list(RUN.path.rglob("report.sig")) == [RUN.signature]
    assert run_fingerprint(RUN) not in (RUN.rescored / "1/report.html").read_text()
    RUN.signature.unlink()
    present_folder(RUN.path)
    assert RUN.signature.read_bytes() == signature
    RUN.signature.unlink()
    with coordinator(SETTINGS):
        assert RUN.signature.read_bytes() == signature


def test_a_store_from_before_the_signed_result_is_refused():
    with contextlib.closing(sqlite3.connect(RUN.store.path)) as store, store:
        scored = "SELECT sequence FROM events WHERE json LIKE '%run-scored%'"
        store.execute(f"DELETE FROM events WHERE sequence >= ({scored})")
    report = RUN.report.read_bytes()
    with pytest.raises(InputError, match="would sign a second result"):
        score_again(RUN.path, [], MODEL, "cpu")
    assert RUN.report.read_bytes() == report


def test_the_private_key_is_in_one_closed_file():
    secret = RUN.signing_key.read_bytes().splitlines()[1]
    files = [path for path in Path().rglob("*") if path.is_file()]
    assert [file for file in files if secret in file.read_bytes()] == [RUN.signing_key]
    assert RUN.signing_key.stat().st_mode & 0o777 == 0o600
