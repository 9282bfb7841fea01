"""The client's log of what it sent, against what a real coordinator received."""

import csv
import json
import re
from collections import Counter
from pathlib import Path

import grpc
import pytest

from fedgant.client import sent_log
from fedgant.client.connection import Connection
from fedgant.client.sent_log import ROUTINE, WORDS, SentLog
from fedgant.common.documents.receipt import Receipt
from fedgant.common.errors import InputError
from fedgant.common.files import sha256
from fedgant.common.wire.channel import Destination
from fedgant.proto import coordinator_pb2 as pb
from support.clients import take_part
from support.clinics import CLINIC, write_clinic
from support.datasets import write_npz
from support.impostor import Impostor
from support.wire import coordinator

MODEL = "support.models:linear"
SCORED = CLINIC | {
    "model": MODEL,
    "federation.clients": 1,
    "scoring.evidence": "samples",
    "scoring.method": "retraining",
    "scoring.folds": 1,
    "scoring.gant.steps": 1,
    "evaluation.holdout": 0.25,
    "audition.epochs": 1,
}


def lines_of(folder):
    with Path(folder, "sent.log").open(newline="") as file:
        return list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))


def test_every_call_has_words():
    calls = {method.name for method in pb.DESCRIPTOR.services_by_name["Coordinator"].methods}
    assert calls == WORDS.keys() ^ ROUTINE.keys(), "say what it sends in client/sent_log.py"


def test_all_that_was_sent_is_there_with_the_hashes_of_the_receipt_and_no_secret():
    with coordinator(SCORED) as served:
        where = served.invite("north")
        options = {"model": MODEL, "share_samples": True, "share_models": True, "state": None}
        said = take_part(where, data=write_clinic("north.npz"), **options)
    (folder,) = Path("fedgant-client").glob("*/north-*")
    assert f"listed in {folder / 'sent.log'}" in said
    lines, state = lines_of(folder), served.folder.store.load()
    sent = {line["what"]: line for line in lines}
    receipt = Receipt.model_validate_json((folder / "receipt.json").read_bytes())
    client, (bundle, *_) = state.clients["north"], state.retraining.bundles
    hashes = {
        "Sample IMAGES, with their labels": receipt.evidence_sha256,
        "A model trained on its data alone (the audition)": receipt.diffs_sha256[0],
        "Its changes to the model in round 2": receipt.diffs_sha256[2],
        "A model trained on its data alone, for fold 1": receipt.solos[0][0],
        "How the retrained models of bundle 1 did on its images": bundle.files["north"],
        "How the final model did on its held-out images": state.final_sums()["north"].file,
    }
    for what, digest in hashes.items():
        assert sent[what]["sha256"] == digest
        assert int(sent[what]["bytes"]) == served.folder.blobs.path(digest).stat().st_size
    counts = json.loads(sent["Its count of images in each class"]["fields"])
    assert counts == {"counts": [*client.histogram]}
    assert "epoch_losses" in sent["Its changes to the model in round 1"]["fields"]
    assert {line["to"] for line in lines} == {f"{where.address} (TLS)"}
    assert [lines[0]["what"], lines[1]["what"][:17]] == [ROUTINE["GetPlan"], "A request to join"]
    assert "Word that it is leaving" in sent
    for call in ("NextTask", "PullModel"):
        first, count = (line["what"] for line in lines if line["what"].startswith(ROUTINE[call]))
        assert (first, bool(re.search(r"\(\d+ more times\)", count))) == (ROUTINE[call], True)

    text = (folder / "sent.log").read_text()
    assert client.ticket_hash not in map(sha256, re.findall(rb"\w+", text.encode()))
    assert where.invite.token not in text
    assert client.fingerprint not in text
    assert (folder / "sent.log").stat().st_mode & 0o777 == 0o600


def test_a_refusal_is_logged_before_there_is_a_state_folder_and_the_log_only_grows():
    site, said, log = write_clinic("north.npz"), [], Path("fedgant-client/sent.log")
    with coordinator(SCORED) as served:
        for _ in range(2):
            before = log.read_text() if log.exists() else ""
            with pytest.raises(InputError, match="--share-models"):
                take_part(served.address, said, data=site, state=None)
            assert log.read_text().startswith(before)
    lines = lines_of(log.parent)
    assert [line["what"] for line in lines] == [ROUTINE["GetPlan"], WORDS["RefuseTerms"]] * 2
    assert json.loads(lines[1]["fields"]) == {"setting": "scoring.method"}
    assert lines[1]["to"] == f"{served.address} (unencrypted)"
    assert str(log) in said[-1]


def test_each_attempt_is_logged_before_it_arrives_and_a_diff_is_not_hashed_again(monkeypatch):
    class Flaky(Impostor):
        def PushDiff(self, requests, context):  # noqa: N802
            seen.append([line["what"] for line in lines_of("state") if "changes" in line["what"]])
            if len(seen) == 1:
                context.abort(grpc.StatusCode.UNAVAILABLE, "")
            return super().PushDiff(requests, context)

    seen, parsed, parse = [], Counter(), sent_log._parsed
    monkeypatch.setattr(sent_log, "_parsed", lambda *a: parsed.update(a[:1]) or parse(*a))
    with Flaky().listening() as address:
        take_part(address, data=write_npz("north.npz", bag=8, trouser=8))
    words = "Its changes to the model in round 1"
    assert seen == [[words], [words, f"{words} (again)"]]
    assert parsed == {"PushDiff": 2}


def test_nothing_is_sent_that_cannot_be_logged_and_a_resent_file_is():
    with coordinator() as served:
        where = Destination(served.address)
        run_id = served.folder.store.load().charter.plan.run_id
        connection = Connection(where, 5, SentLog(where, Path("state")))
        own_data = pb.JoinRequest.OwnData(samples=16, fingerprint="a")
        Path("state").write_text("a file")
        with pytest.raises(InputError, match="Cannot write in state"):
            connection.join(run_id, "a", own_data)
        assert not served.status().clients
        Path("state").unlink()
        connection.join(run_id, "a", own_data)
        Path("copy").write_bytes(content := b"x" * 600_000)
        with Path("copy").open("rb") as file:
            connection.resend(sha256(content), file)
        connection.close()
    *_, last = lines_of("state")
    assert last["what"].startswith("Another copy")
    assert (last["bytes"], last["sha256"]) == ("600000", sha256(content))
