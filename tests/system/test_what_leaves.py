"""All that leaves a client of a private run has a place in the argument, and passes the noise."""

import functools
import os
import re
import secrets
import shutil
import sys
import uuid
from pathlib import Path

import numpy as np
import pytest
import torch

from fedgant.client.sent_log import FILE_NAME, ROUTINE
from fedgant.common.privacy import gaussian
from fedgant.proto import coordinator_pb2 as pb
from support import REPOSITORY
from support.clients import take_part
from support.datasets import pictures
from support.wire import coordinator

PAGE = REPOSITORY / "docs" / "differential-privacy.md"
WHOLE = {"Task", "Chunk"}
"""A task is the coordinator's own, sent back. A chunk is a piece of the call's file."""


def fields_of(message):
    for field in message.fields:
        inner = field.message_type
        if inner and inner.name not in WHOLE and not inner.GetOptions().map_entry:
            yield from fields_of(inner)
        else:
            yield field.name


def test_every_field_that_a_client_can_send_has_a_place_in_the_argument():
    table = PAGE.read_text().split("## Message by message")[1].split("\n## ")[0]
    placed = {
        (call, field)
        for calls, fields in re.findall(r"^\|([^|]*)\|([^|]*)\|", table, re.MULTILINE)
        for call in re.findall(r"`(\w+)`", calls) or ["any"] * ("Any" in calls)
        for field in re.findall(r"`(\w+)`", fields)
    }
    sent = {
        (method.name, field)
        for method in pb.DESCRIPTOR.services_by_name["Coordinator"].methods
        for field in fields_of(method.input_type)
    }
    assert {(call, field) for call, field in sent - placed if ("any", field) not in placed} == set()
    assert {(call, field) for call, field in placed - sent if call != "any"} == set()


class OnlyNoiseArray(np.ndarray):
    def __array_ufunc__(self, ufunc, method, *inputs, **options):
        if ufunc is np.add:
            return np.asarray(self)
        return getattr(ufunc, method)(*map(np.asarray, inputs), **options).view(OnlyNoiseArray)


class OnlyNoise(torch.Tensor):
    """Noise that swallows whatever it is added to, as if epsilon were 0."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function in (torch.Tensor.add, torch.Tensor.__add__, torch.Tensor.__radd__):
            return next(one for one in args if isinstance(one, cls)).as_subclass(torch.Tensor)
        result = super().__torch_function__(function, types, args, kwargs)
        return result.view(OnlyNoiseArray) if isinstance(result, np.ndarray) else result


def site_of(bag, trouser, patient=None):
    x, y = (
        np.concatenate([pictures("bag", bag), pictures("trouser", trouser)]),
        [0] * bag + [1] * trouser,
    )
    np.savez("site.npz", x=x, y=y, **({"groups": [patient] * len(y)} if patient else {}))
    return Path("site.npz")


def sent_by(counts, changes, swallows=True):
    """Each message's kind, size, hash and fields, all else being fixed. Then the true count."""
    generator, real = torch.Generator().manual_seed(0), gaussian.secret_noise

    def noise(shape):
        drawn = torch.randn(tuple(shape), generator=generator, dtype=torch.float64).abs() + 1
        return drawn.as_subclass(OnlyNoise) if swallows else drawn

    for folder in ("run", "state", os.environ["XDG_STATE_HOME"]):
        shutil.rmtree(folder, ignore_errors=True)
    with pytest.MonkeyPatch.context() as patch:
        for module in [*sys.modules.values()]:
            if vars(module).get("secret_noise") is real:
                patch.setattr(module, "secret_noise", noise)
        patch.setattr(secrets, "token_hex", lambda size: "ab" * size)
        patch.setattr(uuid, "uuid4", functools.partial(uuid.UUID, int=1))
        with coordinator(changes) as served:
            said = take_part(served.address, data=site_of(**counts), share_models=True)
    rows = [line.split("\t")[2:] for line in Path("state", FILE_NAME).read_text().splitlines()[1:]]
    trained_on = int(re.search(r"with (\d+) images", said)[1])
    return [row for row in rows if not row[0].startswith(tuple(ROUTINE.values()))], trained_on


BASE = {
    "privacy.epsilon": 3,
    "data.classes": ["bag", "trouser"],
    "federation.clients": 1,
    "training.epochs": 1,
    "training.lr": 1e-4,
    "training.class_weights": "balanced",
    "evaluation.holdout": 0.3,
    "evaluation.keep": "best",
}
SITES = {"bag": 9, "trouser": 30}, *({"bag": 5, "trouser": 4, "patient": p} for p in ("a", "b"))
"""One of the two patients is held out, so one site has none to train on, and one none to test."""


@pytest.mark.parametrize(
    ("changes", "kinds"),
    [
        ({"scoring.evidence": "private"}, ["summary", "audition", "round 2", "the final model"]),
        (
            {"scoring.method": "retraining", "training.freeze": "backbone"},
            ["in each class", "fold 3", "bundle 3"],
        ),
    ],
)
def test_with_nothing_but_noise_two_unlike_sites_send_the_same_bytes(changes, kinds):
    (one, *others), trained_on = zip(*(sent_by(n, BASE | changes) for n in SITES), strict=True)
    assert others == [one, one]
    assert sorted(trained_on[1:]) == [0, 9]
    assert [kind for kind in kinds if not any(kind in row[0] for row in one)] == []


def test_with_ordinary_noise_they_do_not():
    one, other = (
        sent_by(counts, BASE | {"federation.rounds": 1}, False)[0] for counts in SITES[:2]
    )
    assert one != other
