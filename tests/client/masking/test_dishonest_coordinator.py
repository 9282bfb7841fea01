"""The real client against a coordinator that tries to read its diff."""

import json
import math
from pathlib import Path

import pytest
import safetensors.torch
import torch
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from fedgant.client.masking.attempt import UnsafeRequestError
from fedgant.client.masking.peers import line_for, make_site_key
from fedgant.client.validation import InvalidResponseError
from fedgant.common.errors import FedgantError, InputError
from fedgant.common.files import file_sha256, sha256
from fedgant.common.masking.roster import keys_digest
from fedgant.common.masking.rules import STAGES
from fedgant.common.tensors.state_dicts import encode
from fedgant.proto import coordinator_pb2 as pb
from support.clients import take_part
from support.datasets import write_npz
from support.impostor import PLAN, Impostor, sound_model
from support.masking import MaskingImpostor, attempts, roster_of

ABANDON = "", lambda impostor: impostor.task.CopyFrom(pb.Task(kind="ABANDON"))


@pytest.fixture(autouse=True)
def _site():
    write_npz("site.npz", bag=4, trouser=4)


def play(impostor, **options):
    with impostor.listening() as address:
        return take_part(address, data=Path("site.npz"), name="a", **options)


def refusal(impostor, kind=UnsafeRequestError, **options):
    with pytest.raises(kind) as caught:
        play(impostor, **options)
    return str(caught.value)


def kept():
    (file,) = Path("state").glob("masking-*")
    assert file.stat().st_mode & 0o777 == 0o600
    return json.loads(file.read_text().partition("\n")[2])


def roster(count=5, weights=None, threshold=None, change=lambda keys: keys):
    def tell(impostor):
        members = change(impostor.keys)[:count]
        impostor.asked.roster.CopyFrom(roster_of(members, weights, threshold))

    return "shares", tell


def in_place_of(name, basis=None):
    def change(keys):
        other = attempts(name, basis or keys[0].basis)[name].keys()
        return [other if one.name == name else one for one in keys]

    return change


def with_mask_key_of_c(keys):
    keys[1].mask_key = keys[2].mask_key
    return keys


def with_count_of_b(keys):
    keys[1].samples = 1
    return keys


def with_own_count(keys):
    """Without --peers, anybody can sign a client's keys."""
    signer = Ed25519PrivateKey.generate()
    keys[0].samples, keys[0].signing_key = 400, signer.public_key().public_bytes_raw()
    keys[0].signature = signer.sign(keys_digest(keys[0]))
    return keys


def without_shares_of(names):
    return "diff", lambda impostor: [impostor.asked.sealed_shares.pop(name) for name in names]


def told(stage, survivors, signed=None, signers=""):
    def tell(impostor):
        signatures = impostor.signed(signed or survivors, signers)
        impostor.asked = pb.GetMaskingResponse(survivors=[*survivors], signatures=signatures)

    return stage, tell


def reflected(impostor):
    impostor.asked.sealed_shares["b"] = impostor.sealed["a"]["b"]


def from_another_roster(impostor):
    other = impostor.others["b"].model_copy(update={"roster_message": b"", "sealed": {}})
    vars(other).pop("roster")
    boxes = other.share(roster_of(impostor.keys, [2] * 5), 0, None)
    impostor.asked.sealed_shares["b"] = boxes["a"]


def with_another_model(impostor):
    impostor.model = encode(sound_model() | {"0.bias": torch.ones(16)})
    impostor.task.model = sha256(impostor.model)


def in_round(number):
    return "keys", lambda impostor: setattr(impostor.task, "round", number)


def test_an_honest_round_shows_nothing_of_the_diff_and_leaves_no_secret():
    impostor = MaskingImpostor()
    assert "the sum is of a, b, c, d and e" in play(impostor, require_secure_aggregation=True)
    assert impostor.received == [*STAGES]
    assert not impostor.header.epoch_losses
    assert not impostor.header.base_accuracy
    values = torch.cat([t.flatten() for t in impostor.uploads[0].values() if t.itemsize == 4])
    counts = ((values.long() + 2**31) >> 28).bincount()
    assert counts.min() > 0.9 * counts.max()
    assert kept()["attempt"] is None


ATTACKS = {
    "a roster of two": (1, roster(2), "a sum needs 3 clients, and it lists 2"),
    "a low threshold": (1, roster(4, threshold=2), "its threshold is 2"),
    "no weight for the others": (1, roster(3, [1, 0, 0]), "not all of its weights are positive"),
    "a weight of NaN": (1, roster(3, [1, 1, math.nan]), "not all of its weights are positive"),
    "a sum of two in effect": (1, roster(3, [1, 1, 0.01]), "so unequal"),
    "heavy clients that drop out": (1, roster(5, [1, 1, 1, 1e-3, 1e-3]), "so unequal"),
    "more weight than images": (1, roster(3, [50, 1, 1]), "their numbers of images"),
    "a changed count": (1, roster(change=with_count_of_b), "'b' are not properly signed"),
    "another count for itself": (1, roster(change=with_own_count), "another number of images"),
    "new keys after its diff": (3, "keys", "after this client has masked"),
    "a client twice": (1, roster(change=lambda keys: keys[:2] * 2), "each client once"),
    "other keys for itself": (1, roster(change=in_place_of("a")), "lacks this client's keys"),
    "a changed key": (1, roster(change=with_mask_key_of_c), "'b' are not properly signed"),
    "another model for b": (1, roster(change=in_place_of("b", bytes(32))), "another model"),
    "a second roster": (2, roster(4), "the second for this round"),
    "a diff before the roster": (1, "diff", "before there is a roster"),
    "masks with one other": (2, without_shares_of("cde"), "that makes 2 clients"),
    "its own shares sent back": (2, ("diff", reflected), "those of 'b' are not for this roster"),
    "a split roster": (2, ("diff", from_another_roster), "those of 'b' are not for this roster"),
    "a second upload": (3, without_shares_of("e"), "already masked with others"),
    "survivors before its diff": (2, "signature", "before this client has masked"),
    "two survivors": (3, told("signature", "ab"), "that makes 2 clients"),
    "a survivor twice": (3, told("signature", "abb"), "named twice"),
    "an unknown survivor": (3, told("signature", "abz"), "has no place there"),
    "itself as dropped": (3, told("signature", "bcd"), "leaves this client out"),
    "a second list to sign": (4, told("signature", "abc"), "the second for this round"),
    "shares for another list": (4, told("unmasking", "abcd", signers="bcd"), "the second"),
    "too few signatures": (4, told("unmasking", "abcde", signers="bc"), "that makes 2 clients"),
    "a split list": (4, told("unmasking", "abcde", "bcd", "bcd"), "not all of this list"),
    "the other kind of share": (5, told("unmasking", "abcd", signers="bcd"), "back to round 1"),
    "the round again": (5, "keys", "back to round 1"),
}


@pytest.mark.parametrize("attack", ATTACKS)
def test_the_client_refuses(attack):
    honest, step, expected = ATTACKS[attack]
    impostor = MaskingImpostor([*STAGES[:honest], step])
    assert expected in refusal(impostor)
    assert impostor.received == [*STAGES[:honest], "refused"]


@pytest.mark.parametrize("attack", ["a second roster", "a second upload", "a second list to sign"])
def test_a_restart_repeats_its_answer_and_gives_no_second_one(attack):
    honest, step, expected = ATTACKS[attack]
    impostor = MaskingImpostor([*STAGES[:honest], ABANDON])
    first = pb.Task(kind="TRAIN", round=1, model=impostor.task.model)
    refusal(impostor, FedgantError)
    impostor.start_again(first, [STAGES[honest - 1], step])
    assert expected in refusal(impostor)
    assert impostor.received[honest:] == [STAGES[honest - 1], "refused"]
    if impostor.received[honest] == "diff":
        torch.testing.assert_close(*impostor.uploads, rtol=0, atol=0)
    else:
        assert impostor.answers[-2] == impostor.answers[-3]


def test_after_a_restart_it_masks_no_other_diff_with_the_same_masks():
    impostor = MaskingImpostor([*STAGES[:3], ABANDON])
    first = pb.Task(kind="TRAIN", round=1, model=impostor.task.model)
    refusal(impostor, FedgantError)
    Path("state/unsent-diff").unlink()
    impostor.start_again(first, ["diff", ABANDON])
    refusal(impostor, FedgantError, epochs=1)
    impostor.start_again(first, [("diff", with_another_model)])
    assert "a second diff of round 1" in refusal(impostor)
    assert impostor.received[3:] == ["lost", "refused"]


def test_it_gives_one_kind_of_share_for_each_client():
    steps = [*STAGES[:3], told("signature", "abcd"), told("unmasking", "abcd", signers="bcd")]
    play(impostor := MaskingImpostor(steps))
    given = impostor.answers[-1].unmasking_shares
    for name, is_survivor in ("d", True), ("e", False):
        other = impostor.others[name]
        both = other._cipher("a", name, "a").decrypt(
            (box := other.sealed["a"])[:12], box[12:], None
        )
        assert given[name] == (both[32:] if is_survivor else both[:32])


@pytest.mark.parametrize(
    ("federation", "expected"),
    [
        ({"quorum": 4}, "must be from 4 to 5"),
        ({"clients": 10}, "a sum needs 6 clients, and it lists 5"),
        ({"clients": 10, "quorum": 3}, "a sum needs 6 clients"),
        ({"clients": 20, "per_round": 7}, "must be from 4 to 5"),
        ({"clients": None}, "how many clients a sum needs"),
    ],
)
def test_it_holds_the_coordinator_to_the_quorum_of_its_terms(federation, expected):
    assert expected in refusal(MaskingImpostor(federation=federation), FedgantError)


def test_until_it_has_masked_it_takes_a_new_roster_with_new_secrets():
    impostor = MaskingImpostor(["keys", "keys", "shares", *STAGES])
    play(impostor)
    assert impostor.received[3:] == [*STAGES]
    first, repeated, _, new = (answer.keys for answer in impostor.answers[:4])
    assert first == repeated
    for secret in ("sealing_key", "mask_key", "seed_hash"):
        assert getattr(first, secret) != getattr(new, secret)


def test_after_new_keys_it_does_nothing_for_the_old_roster():
    impostor = MaskingImpostor(["keys", "shares", "keys", ABANDON])
    first, old = pb.Task(kind="TRAIN", round=1, model=impostor.task.model), []
    impostor.steps[1] = "keys", lambda it: old.extend(it.keys)
    refusal(impostor, FedgantError)
    impostor.start_again(first, [roster(change=lambda _: old)])
    assert "lacks this client's keys" in refusal(impostor)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda impostor: impostor.plan.update(privacy={}), "now gives it no masks"),
        (lambda impostor: impostor.plan.update(seed=99), "now gives it other settings"),
        (lambda impostor: impostor.seat.update(frozen=["0.weight"]), "other settings"),
    ],
)
def test_it_rejoins_a_masked_run_only_under_the_same_plan(change, expected):
    impostor = MaskingImpostor(["keys", ABANDON])
    first = pb.Task(kind="TRAIN", round=1, model=impostor.task.model)
    refusal(impostor, FedgantError)
    change(impostor)
    impostor.start_again(first, [""])
    assert expected in refusal(impostor, FedgantError)
    assert impostor.received == ["keys"]


def test_it_masks_its_diff_in_no_other_form_even_if_the_plan_is_not_pinned():
    impostor = MaskingImpostor([*STAGES[:3], ABANDON])
    first = pb.Task(kind="TRAIN", round=1, model=impostor.task.model)
    refusal(impostor, FedgantError)
    next(Path("state").glob("masked-plan-*")).unlink()
    impostor.seat["frozen"] = ["0.bias", "0.weight"]
    impostor.start_again(first, ["diff", ABANDON])
    refusal(impostor, FedgantError)
    assert impostor.received[3:] == ["lost"]


def test_a_client_that_needs_no_summary_still_signs_only_its_noisy_count():
    def impostor():
        made = MaskingImpostor(["keys", ABANDON], {"evidence": "private", "epsilon": 1})
        made.seat["evidence_settled"] = True
        return made

    assert "signs the noisy count" in refusal(impostor(), InputError, share_models=True)
    late, stated = impostor(), []

    def join(request, context):
        stated.append(request.own_data.samples)
        return pb.JoinResponse(**({} if request.only_if_seated else late.seat))

    late.Join = join
    refusal(late, FedgantError, share_models=True, state=Path("late"))
    assert stated == [0, late.keys[0].samples]


def test_a_plain_run_pins_no_plan():
    play(Impostor())
    assert not [*Path("state").glob("masked-plan-*")]


def test_it_refuses_local_layers():
    training = json.loads(PLAN.to_wire())["training"] | {"local_layers": ["0"]}
    impostor = MaskingImpostor(plan={"training": training})
    assert "privacy.secure_aggregation" in refusal(impostor, InvalidResponseError)


def test_it_keeps_its_diff_until_it_has_signed_the_survivors():
    impostor = MaskingImpostor([*STAGES[:3], ABANDON])
    first = pb.Task(kind="TRAIN", round=1, model=impostor.task.model)
    refusal(impostor, FedgantError)
    impostor.start_again(first, ["diff", "signature", ABANDON])
    # Training again would give another diff, as it may on a GPU.
    refusal(impostor, FedgantError, epochs=1)
    assert impostor.received[3:] == ["diff", "signature"]
    torch.testing.assert_close(*impostor.uploads, rtol=0, atol=0)
    assert not Path("state/unsent.json").exists()


def test_it_masks_no_second_diff_of_the_same_model():
    def encoded_anew(impostor):
        impostor.model = safetensors.torch.save(sound_model(), {"another": "hash"})
        impostor.task.model, impostor.task.round = sha256(impostor.model), 2

    impostor = MaskingImpostor([*STAGES[:3], ("keys", encoded_anew)])
    assert "the very same model in round 1" in play(impostor)
    assert impostor.received[3:] == ["same-model"]


def test_its_keys_vouch_for_the_frozen_tensors_the_settings_and_the_round():
    def basis(number, change=lambda _: None, step="keys", **plan):
        impostor = MaskingImpostor([step, ABANDON], plan)
        change(impostor)
        refusal(impostor, FedgantError, state=Path(f"state-{number}"))
        return impostor.keys[0].basis

    slow = json.loads(PLAN.to_wire())["training"] | {"lr": 1e-30}
    bases = [
        basis(0),
        basis(1, with_another_model),
        basis(2, lambda impostor: impostor.seat.update(frozen=["0.weight"])),
        basis(3, step=in_round(2)),
        basis(4, training=slow),
        basis(5, run_id="other"),
        basis(6, lambda impostor: setattr(impostor, "terms", f"{impostor.terms} ")),
    ]
    assert len({*bases}) == len(bases)
    assert basis(7) == bases[0]


def test_it_sends_no_plain_diff():
    assert "a diff without masks" in refusal(MaskingImpostor([""]), FedgantError)


@pytest.mark.parametrize("file", ["unsent-diff", "masked-diff"])
def test_it_sends_a_copy_only_of_the_masked_diff(file):
    def want_the_diff(impostor):
        impostor.wanted, impostor.task.kind = file_sha256(Path("state", file)), "WAIT"

    class Greedy(MaskingImpostor):
        def ResendFile(self, requests, context):  # noqa: N802
            response = super().ResendFile(requests, context)
            self._advance()
            return response

    play(impostor := Greedy([*STAGES[:3], ("", want_the_diff)]))
    assert bool(impostor.resent) == (file == "masked-diff")


def test_an_audition_needs_consent_and_cannot_follow_a_round():
    plan, audition = {"evidence": "samples"}, pb.Task(kind="AUDITION")
    impostor = MaskingImpostor(plan=plan)
    assert "Add --share-models" in refusal(impostor, InputError, share_samples=True)
    assert not impostor.received
    impostor = MaskingImpostor(["keys", ("", lambda it: it.task.CopyFrom(audition))], plan)
    assert "unmasked audition" in refusal(impostor, share_samples=True, share_models=True)


def test_a_client_that_diverges_or_has_lost_its_keys_sits_the_round_out():
    wild = json.loads(PLAN.to_wire())["training"] | {"lr": 1e9}
    impostor = MaskingImpostor(["keys"], {"training": wild})
    assert "sits it out, because" in play(impostor)
    assert impostor.received == ["range"]
    play(impostor := MaskingImpostor(["signature"]), state=Path("other"))
    assert impostor.received == ["lost"]


def test_a_damaged_record_stops_the_client():
    refusal(MaskingImpostor(["keys", ABANDON]), FedgantError)
    (file,) = Path("state").glob("masking-*")
    file.write_text(file.read_text().replace('"last_round":1', '"last_round":0'))
    assert "cannot tell what it has masked" in refusal(MaskingImpostor(), InputError)


def test_with_peers_it_masks_only_with_the_listed():
    keys, peers = {name: make_site_key(name) for name in "abcde"}, Path("peers")
    peers.write_text("\n".join(line_for(name, keys[name]) for name in "abcd"))
    assert "--peers rules that out" in refusal(Impostor(), InputError, peers=peers)
    assert "'e', which the --peers" in refusal(MaskingImpostor(site_keys=keys), peers=peers)
    peers.write_text("\n".join(line_for(name, keys[name]) for name in keys))
    between = MaskingImpostor(site_keys=keys | {"c": None})
    assert "'c' has another key" in refusal(between, peers=peers, state=Path("second"))
    play(impostor := MaskingImpostor(site_keys=keys), peers=peers, state=Path("third"))
    assert impostor.received == [*STAGES]


def test_a_client_that_requires_masks_refuses_a_plain_run():
    message = refusal(Impostor(), InputError, require_secure_aggregation=True)
    assert "privacy.secure_aggregation: true" in message
