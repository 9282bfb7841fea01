"""What the coordinator signs, call by call, and what becomes of a run whose key is lost."""

from pathlib import Path

import pytest

from fedgant.cli.amend import amend_run
from fedgant.cli.verify import verify_folder
from fedgant.common.documents.statement import Signed, Subject, sha256_of_figures
from fedgant.common.errors import InputError
from fedgant.common.files import sha256
from fedgant.common.tensors.state_dicts import encode
from fedgant.proto import coordinator_pb2 as pb
from fedgant.proto.coordinator_pb2_grpc import CoordinatorStub
from fedgant.server.access.signing import run_fingerprint
from fedgant.server.audit.proof import examine
from fedgant.server.stop_requests import request_stop
from fedgant.server.storage.folders import RunFolder
from support.wire import coordinator


def pushed(client, task, diff):
    verdict = client.stub.PushDiff(iter(client._parts(task, diff, list, {}))).verdict
    signed = verdict.statement and Signed.read(verdict.statement).sha256
    return pb.Verdict.Outcome.Name(verdict.outcome), signed


def statements_for(client):
    parts = client.stub.PullStatements(pb.PullStatementsRequest(ticket=client.ticket))
    return [Signed.read(line) for part in parts for line in part.statements]


def test_a_duplicate_signs_what_stands_even_after_a_restart_and_a_refusal_signs_nothing():
    with coordinator() as served:
        a, b = served.seat("a"), served.seat("b")
        task = a.await_task("TRAIN", 1)
        first, second = a.filled(task, 0.1), a.filled(task, 0.2)
        assert pushed(a, task, first) == ("ACCEPTED", sha256(encode(first)))
        assert pushed(b, pb.Task(round=2, model=task.model), second) == ("STALE", "")
    with coordinator() as served:
        a, b = served.seat("a"), served.seat("b")
        assert pushed(a, task, second) == ("DUPLICATE", sha256(encode(first)))
        assert pushed(b, task, b"no diff") == ("REJECTED", "")
        assert [(one.subject, one.sha256) for one in statements_for(b)] == [
            (Subject("images", "b"), sha256(b"16"))
        ]


def test_beginning_again_an_enormous_diff_and_a_dropped_round_are_no_cheating():
    changes = {"federation.clients": 3, "federation.rounds": 5, "federation.max_norm_ratio": 10}
    with coordinator(changes) as served:
        stub = CoordinatorStub(served.dial(served.invite("a")))
        a = served.seat("b")
        a.stub, a.ticket = stub, "a"
        for samples in (20, 16):
            data = {"samples": samples, "fingerprint": str(samples)}
            stub.Join(pb.JoinRequest(run_id=a.run_id, ticket="a", own_data=data))
        b, c = served.seat("b"), served.seat("c")
        task = a.await_task("TRAIN", 1)
        for client, size in ((a, 1000), (b, 0.001), (c, 0.001)):
            assert client.push(task, client.filled(task, size)) == "ACCEPTED"
        task = a.await_task("TRAIN", 2)
        assert a.push(task, a.filled(task, 0.001)) == "ACCEPTED"
        request_stop(served.folder, at_once=True)
        a.await_task("COLLECT")
        signed = statements_for(a)
    (found,) = examine(signed, [served.folder])
    assert (found.proofs, len(found.found)) == ([], 4)
    assert {(str(s.subject), why) for s, why in found.set_aside.items()} == {
        ("the number of images of a", "the client began again"),
        ("the diff of a in round 1", "it was enormous"),
        ("the diff of a in round 2", "the run was stopped before that round closed"),
    }
    assert next(iter(found.set_aside)).sha256 == sha256_of_figures([20])
    served.folder.record.unlink()
    assert examine(signed, [served.folder])[0].proofs == []


@pytest.mark.parametrize("sends_again", [False, True])
def test_an_enormous_diff_that_has_failed_its_round_is_no_cheating_after_a_resume(sends_again):
    changes = {"clients": 3, "quorum": 3, "rounds": 1, "max_norm_ratio": 10, "round_timeout": 600}
    changes = {f"federation.{key}": value for key, value in changes.items()}
    with coordinator(changes) as served:
        a, b, c = map(served.seat, "abc")
        task = a.await_task("TRAIN", 1)
        for client, size in ((a, 1000), (b, 0.001), (c, 0.001)):
            assert client.push(task, client.filled(task, size)) == "ACCEPTED"
        a.await_task("ABANDON")
        signed = statements_for(a)
    if not sends_again:
        amend_run(served.folder.path, ["federation.quorum=2", "federation.round_timeout=0.1"])
    with coordinator(changes) as served:
        if sends_again:
            a = served.seat("a")
            assert a.push(task, a.filled(task, 0.001)) == "ACCEPTED"
        (b := served.seat("b")).await_task("COLLECT")
        signed += statements_for(a if sends_again else b)
    (found,) = examine(signed, [served.folder])
    assert found.proofs == []
    why = "a later one took its place" if sends_again else "it was enormous"
    assert [*found.set_aside.values()] == [why]
    served.folder.record.unlink()
    assert examine(signed, [served.folder])[0].proofs == []


def test_a_diff_that_comes_after_the_result_leaves_the_folder_sound():
    changes = {"federation.quorum": 1, "federation.rounds": 1}
    with coordinator(changes) as served:
        a, slow = served.seat("a"), served.seat("slow")
        task = a.await_task("TRAIN", 1)
        assert a.push(task, diff := a.filled(task, 0.001)) == "ACCEPTED"
        amend_run(served.folder.path, ["federation.round_timeout=0.1"])
        a.await_task("COLLECT")
        assert slow.push(task, diff).startswith("STALE")
    verify_folder(served.folder.path, [], None)


def test_the_key_is_made_once_wherever_a_kill_comes():
    key = run_fingerprint(folder := RunFolder(Path("run")))
    folder.key_fingerprint.unlink()
    assert run_fingerprint(folder) == key
    assert folder.key_fingerprint.read_text() == f"{key}\n"


@pytest.mark.parametrize(
    ("spoil", "expected"),
    [
        (Path.unlink, "is missing"),
        (lambda file: file.write_bytes(file.read_bytes()[:60]), "is damaged"),
        (lambda file: RunFolder(Path("other")).signing_key.replace(file), "does not have the"),
    ],
)
def test_a_lost_key_is_never_replaced_unasked(spoil, expected):
    key = run_fingerprint(folder := RunFolder(Path("run")))
    run_fingerprint(RunFolder(Path("other")))
    spoil(folder.signing_key)
    with pytest.raises(InputError, match=f"signing-key.pem {expected}.*Nothing else is lost"):
        run_fingerprint(folder)
    folder.signing_key.unlink(missing_ok=True)
    folder.key_fingerprint.unlink()
    assert run_fingerprint(folder) != key
