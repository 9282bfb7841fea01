"""The real client against a coordinator that signs wrongly, with another key, or not at all."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from fedgant.common.documents.statement import REPORT, TERMS, Signed, Subject
from fedgant.common.errors import FedgantError
from fedgant.common.files import sha256
from fedgant.proto import coordinator_pb2 as pb
from fedgant.server.access.signing import Signer
from fedgant.server.audit.receipts import read_receipt
from support.clients import take_part
from support.datasets import write_folder
from support.impostor import PLAN, Impostor
from support.wire import coordinator

# Fixed keys, since a fingerprint is part of a test's name, on which xdist's workers must agree.
KEYS = [Ed25519PrivateKey.from_private_bytes(bytes([seed]) * 32) for seed in (1, 2)]
SIGNER, OTHER = (Signer(key, PLAN.run_id, sha256(b"")) for key in KEYS)
DIFF, STATE = Subject("diff", "a", 1), Path("state")


class Signing(Impostor):
    def __init__(self, signer=SIGNER, on_diff=None, on_report=None, outcome="ACCEPTED"):
        super().__init__()
        self.signer, self.outcome, self.taken = signer, outcome, []
        self.on_diff = on_diff or (lambda digest: signer.sign(DIFF, digest))
        self.on_report = on_report or (lambda digest: [signer.sign(REPORT, digest)])

    def GetPlan(self, request, context):  # noqa: N802
        response = super().GetPlan(request, context)
        response.statement = self.signer.sign(TERMS, self.signer.terms_sha256)
        return response

    def PushDiff(self, requests, context):  # noqa: N802
        line = self.on_diff(sha256(part.chunk.data for part in requests))
        self.taken.append(line)
        super().PushDiff(requests, context)
        return pb.PushDiffResponse(verdict={"outcome": self.outcome, "statement": line})

    def PullStatements(self, request, context):  # noqa: N802
        report = self.on_report(sha256(self.report)) if self.received else []
        yield pb.PullStatementsResponse(statements=[*self.taken, *report])


@pytest.fixture(autouse=True)
def _site():
    write_folder("site", bag=9, trouser=9)


def joined(impostor, **options):
    with impostor.listening() as address:
        return take_part(address, data=Path("site"), **options)


def refusal(impostor, **options):
    with pytest.raises(FedgantError) as caught:
        joined(impostor, **options)
    return str(caught.value)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"on_diff": lambda _: ""}, "has not signed it"),
        ({"on_diff": lambda _: "", "outcome": "DUPLICATE"}, "has not signed it"),
        ({"on_diff": lambda d: SIGNER.sign(DIFF, d).replace(d, "0" * 64)}, "does not match"),
        ({"on_diff": lambda d: OTHER.sign(DIFF, d)}, f"the key {OTHER.fingerprint} has signed"),
        ({"on_diff": lambda _: SIGNER.sign(DIFF, "0" * 64)}, "signed for something else"),
        ({"on_diff": lambda d: SIGNER.sign(replace(DIFF, round=2), d)}, "for something else"),
        ({"on_diff": lambda d: replace(SIGNER, run_id="x").sign(DIFF, d)}, "for another run"),
        ({"on_report": lambda _: []}, "no proof of the report: the coordinator has not signed"),
        ({"on_report": lambda _: [SIGNER.sign(REPORT, "0" * 64)]}, "another than it has sent"),
        ({"signer": replace(SIGNER, terms_sha256="0" * 64)}, "no proof of the terms"),
    ],
)
def test_a_missing_or_wrong_signature_stops_the_client(changes, expected):
    assert expected in refusal(Signing(**changes))
    assert not (STATE / "report.json").exists()


def test_a_coordinator_that_is_replaced_by_an_older_one_stops_the_client(monkeypatch):
    monkeypatch.setattr(Signing, "PullStatements", Impostor.PullStatements)
    assert "it has ceased to sign" in refusal(Signing())


def test_a_duplicate_of_another_file_is_not_noted_as_this_clients_diff():
    said = joined(Signing(on_diff=lambda _: SIGNER.sign(DIFF, "0" * 64), outcome="DUPLICATE"))
    assert "already has another file as the diff of a in round 1" in said
    assert read_receipt(STATE).diffs_sha256 == {}


@pytest.mark.parametrize("damage", [("round=1", "round=2"), ("MCow", "MCox")])
def test_a_damaged_statement_is_replaced_by_the_coordinators(damage):
    joined(impostor := Signing())
    whole = (file := STATE / "receipt.json").read_text()
    file.write_text(whole.replace(*damage))
    assert "was damaged, and is taken out" in joined(impostor)
    assert sorted(read_receipt(STATE).signed) == sorted(json.loads(whole)["signed"])


def test_the_first_key_is_pinned_and_only_the_command_line_changes_it():
    assert "pinned from now on" in joined(Signing())
    assert "The coordinator signs nothing, and the receipt in state pins" in refusal(Impostor())
    assert f"pins {SIGNER.fingerprint}" in refusal(second := Signing(OTHER))
    assert not second.received
    assert "--coordinator-key pins" in refusal(Signing(), coordinator_key=OTHER.fingerprint)
    said = joined(Signing(OTHER), coordinator_key=OTHER.fingerprint)
    assert "the coordinator has signed for the diff of a in round 1" in said
    keys = {Signed.read(line).key for line in read_receipt(STATE).signed}
    assert keys == {SIGNER.fingerprint, OTHER.fingerprint}
    assert "as when this client first joined" in joined(Signing(OTHER))


def test_a_coordinator_that_signs_nothing_leaves_a_receipt_that_says_so():
    assert "this client's receipt is unsigned" in joined(Impostor())
    assert '"key": null' in (STATE / "receipt.json").read_text()


def test_an_invite_pins_the_key_before_a_seat_is_taken():
    with coordinator() as served:
        invited = served.invite("north")
        other = invited.invite.model_copy(update={"key": OTHER.fingerprint})
        with pytest.raises(FedgantError, match=f"the invite pins {OTHER.fingerprint}"):
            take_part(replace(invited, invite=other), data=Path("site"))
        assert not served.status().clients
