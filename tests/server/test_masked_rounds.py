"""The real coordinator under secure aggregation, with clients that are driven stage by stage."""

import time
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from fedgant.cli.output.suggestions import join_choices, join_line
from fedgant.client.masking.attempt import Attempt
from fedgant.common.config.loader import load_settings
from fedgant.common.errors import InputError
from fedgant.common.masking.fixed_point import Figures, FixedPoint
from fedgant.common.masking.rules import STAGES
from fedgant.proto import coordinator_pb2 as pb
from fedgant.server.audit.history import history_problems
from fedgant.server.logic import events, masking, rounds, waiting
from fedgant.server.logic.attendance import Attendance
from fedgant.server.report.record import read_record
from fedgant.server.stop_requests import request_stop
from support.commands import PATIENCE, eventually
from support.states import new_run
from support.wire import OWN_DATA, coordinator

MASKED = {"privacy.secure_aggregation": True, "model": "support.models:linear"}
DIFF = {"1.weight": torch.ones(3, 784), "1.bias": torch.ones(3)}
POINT = FixedPoint(DIFF, {*DIFF})


class Member:
    """Its diff is `value` throughout, and so is its loss."""

    def __init__(self, served, name, value, samples=16):
        self.client, self.value = served.seat(name, samples), value
        self.basis, self.samples = bytes(32), samples

    def task(self, stage):
        request, task = pb.NextTaskRequest(ticket=self.client.ticket), pb.Task()
        deadline = time.monotonic() + PATIENCE
        while task.masking_stage != stage:
            assert time.monotonic() < deadline, f"the stage {stage} never came"
            assert task.kind != pb.Task.ABANDON, task.reason
            request.known.CopyFrom(task)
            task = self.client.stub.NextTask(request).task
        return task

    def prepare(self, stage):
        """Gives a function that sends the answer, and the answer, which may be changed first."""
        task, stub = self.task(stage), self.client.stub
        where = {"ticket": self.client.ticket, "round": task.round, "stage": stage}
        asked, answer = stub.GetMasking(pb.GetMaskingRequest(**where)), pb.MaskingAnswer()
        if stage == "keys":
            name = self.client.name
            self.attempt = Attempt(
                name=name, round=task.round, model="", basis=self.basis, samples=self.samples
            )
            answer.keys.CopyFrom(self.attempt.keys())
        elif stage == "shares":
            answer.sealed_shares.update(self.attempt.share(asked.roster, 0, None))
        elif stage == "diff":
            diff = {name: tensor * self.value for name, tensor in DIFF.items()}
            weight = self.attempt.roster.weight_of([self.client.name])
            masks = self.attempt.masks(asked.sealed_shares, ""), self.attempt.filler()
            masked = dict(POINT.masked(diff, Figures(self.value), weight, *masks))
            return lambda: self.client.push(task, masked), masked
        elif stage == "signature":
            answer.signature = self.attempt.sign(asked.survivors)
        else:
            answer.unmasking_shares.update(self.attempt.reveal(asked.survivors, asked.signatures))

        def send():
            verdict = stub.SubmitMasking(pb.SubmitMaskingRequest(**where, answer=answer)).verdict
            return pb.Verdict.Outcome.Name(verdict.outcome)

        return send, answer


def seated(served, count):
    return [Member(served, f"c{n}", n) for n in range(count)]


def answer(members, *stages):
    for stage in stages:
        assert {member.prepare(stage)[0]() for member in members} == {"ACCEPTED"}


@pytest.fixture
def expired(monkeypatch):
    """The stages whose deadline has passed."""
    stages = set()

    def deadline_from(state, *arguments):
        is_over = state.open_round and state.open_round.masking.stage in stages
        return 0 if is_over else waiting.deadline_from(state, *arguments)

    for module in (masking, rounds):
        monkeypatch.setattr(module, "deadline_from", deadline_from)
    monkeypatch.setattr("fedgant.server.coordinator._POLL_SECONDS", 0.02)
    return stages


def step_of(served):
    """What round 1 has added to every weight."""
    eventually(lambda: served.folder.store.load().rounds_done, 20)
    state, blobs = served.folder.store.load(), served.folder.blobs
    before, after = (load_file(blobs.path(m)) for m in (state.charter.initial_model, state.model))
    change = torch.cat([(after[name] - before[name]).flatten() for name in DIFF])
    assert change.max() - change.min() < 2e-6
    return pytest.approx(float(change.mean()), abs=2e-6)


def test_a_client_drops_out_at_each_stage_and_nothing_is_left_behind(expired):
    with coordinator(MASKED | {"federation.clients": 11, "federation.rounds": 1}) as served:
        members, late = seated(served, 11), {}
        for stage in STAGES:
            late[stage], _ = members.pop().prepare(stage)
            answer(members, stage)
            waiting_for = served.status().waiting_for
            assert f"c{len(members)} " in waiting_for
            assert masking.DUTIES[stage] in waiting_for
            expired.add(stage)
            if stage == "diff":
                members[0].task("signature")
                stored = {*Path("run/state/files").iterdir()}
                assert late[stage]().startswith("STALE")
                assert {*Path("run/state/files").iterdir()} == stored
        # c8 was too late with its diff, and those of c7 and c6 count.
        assert step_of(served) == 3.5
        assert {late[stage]() for stage in STAGES if stage != "diff"} == {"STALE"}
        eventually(lambda: served.status().phase == "done", 20)
        (round_,) = served.status().rounds
        assert (len(round_.reported), round_.train_loss) == (8, pytest.approx(3.5))
        eventually(lambda: len([*Path("run/state/files").iterdir()]) == 2, 20)
    everything = b"".join(file.read_bytes() for file in Path("run").rglob("*") if file.is_file())
    shares = members[0].attempt.held.values()
    for secret in [part for both in shares for part in (both[:32], both[32:])]:
        assert secret not in everything
        assert secret.hex().encode() not in everything


def test_below_the_threshold_the_run_fails_and_then_goes_on_with_the_same_masks(expired):
    settings = MASKED | {"federation.clients": 4, "federation.per_round": 3}
    with coordinator(settings) as served:
        members = seated(served, 4)
        picked = eventually(lambda: served.status().rounds)[0].picked
        members = [member for member in members if member.client.name in picked]
        answer(members, "keys", "shares")
        answer(members[:2], "diff")
        expired.add("diff")
        error = eventually(lambda: served.status().error, 20)
        assert "needs 3 clients to send a masked diff, and has 2" in error
        assert served.status().rounds[0].picked == picked, "nobody stands in"
    expired.clear()
    with coordinator(settings) as served:
        for member in members:
            member.client.stub = served.stub
        answer(members[2:], "diff")
        answer(members, "signature", "unmasking")
        assert step_of(served) == sum(member.value for member in members) / 3
        expired.add("keys")
        assert "and its quorum is 3" in eventually(lambda: served.status().error, 20)
    assert request_stop(served.folder, at_once=False).phase == "scoring"


@pytest.mark.parametrize("stage", ["keys", "shares"])
def test_a_round_that_fails_before_any_mask_is_resumed_with_a_new_roster(expired, stage):
    settings = MASKED | {"federation.clients": 3, "federation.rounds": 1}
    with coordinator(settings) as served:
        members = seated(served, 3)
        answer(members, *STAGES[: STAGES.index(stage)])
        answer(members[:2], stage)
        expired.add(stage)
        error = eventually(lambda: served.status().error, 20)
        assert ("again with new keys" in error) == (stage == "shares")
    expired.clear()
    with coordinator(settings) as served:
        for member in members:
            member.client.stub = served.stub
        assert members[0].task("keys").masking_restarts == 1
        answer(members, *STAGES)
        assert step_of(served) == 1
        eventually(lambda: served.status().phase == "done", 20)
    assert not [*history_problems(read_record(served.folder.record))]


def test_a_revoked_seat_does_not_lower_the_quorum():
    state = new_run()
    settings = load_settings(None, defaults=OWN_DATA | MASKED | {"federation.clients": 8})
    state = replace(state, charter=state.charter.model_copy(update={"settings": settings}))
    revoked = {"a", "b", "c"}
    assert Attendance(reserved=revoked, withdrawn=revoked).quorum(state) == 5


def test_keys_with_another_count_than_at_joining_are_rejected():
    with coordinator(MASKED | {"federation.clients": 3}) as served:
        member = seated(served, 3)[0]
        member.samples += 1
        assert member.prepare("keys")[0]() == "REJECTED"


def test_a_stand_in_replaces_a_client_that_trained_from_another_model(expired):
    with coordinator(MASKED | {"federation.clients": 4, "federation.per_round": 3}) as served:
        members = seated(served, 4)
        picked = eventually(lambda: served.status().rounds)[0].picked
        members.sort(key=lambda member: member.client.name not in picked)
        members[0].basis = bytes([1] * 32)
        answer(members, "keys")
        answer(members[1:], *STAGES[1:])
        assert step_of(served) == sum(member.value for member in members[1:]) / 3
        assert "another model or settings" in served.status().rounds[0].rejected[0].reason


@pytest.mark.parametrize(
    ("changes", "samples", "expected"),
    [
        ({}, [10, 20, 30], 80 / 60),
        ({"federation.lambda": 0.5}, [10, 20, 30], 1.5),
        # 1,000 weighs as 50 times 10.
        ({}, [10, 1000, 1000], 1500 / 1010),
    ],
)
def test_the_weights_are_fedavgs_within_the_limit(changes, samples, expected):
    with coordinator(MASKED | {"federation.clients": 3} | changes) as served:
        answer([Member(served, f"c{n}", n, count) for n, count in enumerate(samples)], *STAGES)
        assert step_of(served) == expected
    assert ("it weighs c1 and c2 less" in served.folder.log.read_text()) == (1000 in samples)


@pytest.mark.parametrize(
    ("clients", "stage", "expected"),
    [
        (4, "unmasking", None),
        (3, "unmasking", "the shares from c0, c1 and c2 do not give the secret of c1"),
        (3, "diff", "the masks do not cancel"),
    ],
)
def test_a_wrong_share_or_mask_never_gives_a_wrong_model(clients, stage, expected):
    with coordinator(MASKED | {"federation.clients": clients}) as served:
        members = seated(served, clients)
        answer(members, *STAGES[: STAGES.index(stage)])
        send, content = members[0].prepare(stage)
        if stage == "diff":
            content["/figures"] += 1 << 40
        else:
            content.unmasking_shares["c1"] = bytes(32)
        assert send() == "ACCEPTED"
        answer(members[1:], stage)
        answer(members, *STAGES[STAGES.index(stage) + 1 :])
        if expected:
            assert expected in eventually(lambda: served.status().error, 20)
        else:
            assert step_of(served) == 1.5


def test_an_unsound_answer_costs_only_its_own_client():
    spoil = {
        "keys": lambda content: setattr(content.keys, "mask_key", bytes(32)),
        "shares": lambda content: content.sealed_shares.pop("c0"),
        "diff": lambda content: content.update(DIFF),
        "signature": lambda content: setattr(content, "signature", bytes(64)),
        "unmasking": lambda content: content.unmasking_shares.update(c0=b"short"),
    }
    with coordinator(MASKED | {"federation.clients": 11}) as served:
        members = seated(served, 11)
        for stage in STAGES:
            send, content = members.pop().prepare(stage)
            spoil[stage](content)
            assert send().startswith("REJECTED")
            answer(members, stage)
        assert step_of(served) == 3.5
        assert [one.name for one in served.status().rounds[0].rejected] == ["c10", "c8", "c9"]


def test_a_record_with_a_smaller_sum_or_a_late_stand_in_does_not_verify():
    with coordinator(
        MASKED | {"federation.clients": 4, "federation.per_round": 3, "federation.rounds": 1}
    ) as served:
        members = seated(served, 4)
        picked = eventually(lambda: served.status().rounds)[0].picked
        answer([member for member in members if member.client.name in picked], *STAGES)
        eventually(lambda: served.status().phase == "done", 20)
    record = read_record(served.folder.record)
    assert not [*history_problems(record)]
    place = [event.kind for event in record.events].index("diff-accepted")
    before, after = record.events[:place], record.events[place:]
    stand_in = events.StandInsPicked(picked=[*{"c0", "c1", "c2", "c3"} - {*picked}], at=0)
    for forged, expected in (after[1:], "fewer than 3 diffs"), ((stand_in, *after), "is fixed"):
        (problem,) = history_problems(record.model_copy(update={"events": (*before, *forged)}))
        assert expected in problem


@pytest.mark.parametrize(
    ("changes", "needs_consent"),
    [
        ({}, False),
        ({"scoring.evidence": "private"}, True),
        ({"scoring.evidence": "private", "privacy.epsilon": 3}, False),
    ],
)
def test_the_printed_command_asks_for_masks_and_for_no_needless_consent(changes, needs_consent):
    given = OWN_DATA | MASKED | {"federation.clients": 3}
    settings = load_settings(None, defaults=given | changes)
    assert "--require-secure-aggregation" in (line := join_line("HOST:1", settings))
    assert (
        ("--share-models" in line) == ("--share-models" in join_choices(settings)) == needs_consent
    )


def test_a_plain_diff_is_not_taken():
    with coordinator(MASKED | {"federation.clients": 3}) as served:
        members = seated(served, 3)
        assert members[0].client.push(members[0].task("keys"), DIFF).startswith("STALE")
        answer(members, *STAGES)
        assert step_of(served) == 1


@pytest.mark.parametrize(
    ("federation", "key"),
    [
        ({"clients": 2}, "clients"),
        ({"clients": 5, "per_round": 2}, "per_round"),
        ({"clients": 101}, "per_round"),
        ({"clients": 3, "quorum": 2}, "quorum"),
        ({"clients": 8, "quorum": 4}, "quorum"),
    ],
)
def test_too_few_or_too_many_clients_are_refused_before_the_start(federation, key):
    given = OWN_DATA | MASKED | {f"federation.{name}": n for name, n in federation.items()}
    with pytest.raises(InputError, match=f"federation.{key}: with privacy.secure_aggregation"):
        load_settings(None, defaults=given)
