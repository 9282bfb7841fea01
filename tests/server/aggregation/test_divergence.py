"""Real training at a ruinous rate stops with a reason, and at a feeble one does not."""

import math

import pytest
import torch

from fedgant.common.errors import FedgantError
from fedgant.server.aggregation.divergence import DivergedError, check_health
from support.clients import take_part
from support.datasets import write_folder
from support.states import after, in_round_one, pushed
from support.wire import coordinator

ALONE = {"federation.clients": 1, "federation.rounds": 8, "training.batch_size": 8}
VARIED, CONSTANT = torch.eye(3), torch.ones(3, 3)


@pytest.fixture
def site():
    return write_folder("site", bag=20, sneaker=20, trouser=20)


@pytest.mark.parametrize("test_set", [None, "site"])
def test_a_model_that_stays_finite_but_goes_blind_stops_the_run(site, test_set):
    with coordinator(ALONE | {"training.lr": 1, "data.test": test_set}) as served:
        with pytest.raises(FedgantError, match=r"diverged in round .*same answer for every image"):
            take_part(served.address, data=site)
        assert served.status().phase == "failed"


def test_a_run_that_is_only_slow_goes_on(site):
    with coordinator(ALONE | {"training.lr": 1e-9, "data.test": "site"}) as served:
        take_part(served.address, data=site)
        assert served.status().rounds[-1].accuracy < 0.5


def test_a_negative_variance_is_noticed_without_a_test_set():
    with coordinator(ALONE | {"model": "support.models:with_batch_norm"}) as served:
        a = served.seat("a")
        task = a.await_task("TRAIN", 1)
        a.push(task, a.filled(task, 0) | {"1.running_var": torch.full([4], -2.0)})
        assert "the new model gives NaN" in a.await_task("ABANDON").reason


def round_with(*losses):
    pushes = [pushed(name, 1, losses=(loss,)) for name, loss in zip("abc", losses, strict=True)]
    return after(in_round_one(), *pushes).rounds[0]


def test_an_exploded_loss_counts_only_with_weights_that_have_blown_up():
    with pytest.raises(DivergedError, match=r"the loss is 500, where guessing gives 1\.1"):
        check_health(
            round_with(1, 500, 900),
            VARIED,
            None,
            growth=2,
            guessing=math.log(3),
            logits_before=lambda: CONSTANT,
        )
    with pytest.raises(DivergedError, match="the loss is 700"):
        check_health(
            round_with(1, 1, 1),
            VARIED,
            {"accuracy": 0.3, "loss": 700},
            growth=2,
            guessing=math.log(3),
            logits_before=lambda: CONSTANT,
        )
    check_health(
        round_with(500, 500, 500),
        CONSTANT,
        None,
        growth=1.1,
        guessing=math.log(3),
        logits_before=lambda: CONSTANT,
    )
    # One client's word does not stop a run.
    check_health(
        round_with(1, 1, 1e30),
        VARIED,
        None,
        growth=2,
        guessing=math.log(3),
        logits_before=lambda: CONSTANT,
    )


def test_a_model_that_could_see_must_not_go_blind_even_with_small_weights():
    with pytest.raises(DivergedError, match="the same answer"):
        check_health(
            round_with(1, 1, 1),
            CONSTANT,
            None,
            growth=0.1,
            guessing=math.log(3),
            logits_before=lambda: VARIED,
        )


def test_a_failed_run_keeps_no_spent_diffs():
    with coordinator(ALONE | {"federation.rounds": 4}) as served:
        a = served.seat("a")
        for number in (1, 2):
            task = a.await_task("TRAIN", number)
            a.push(task, a.filled(task, number * 1e-4))
        task = a.await_task("TRAIN", 3)
        assert list(served.folder.path.rglob("*.partial"))
        # It is rejected unread, and so takes no spent file.
        a.push(task, b"", epoch_losses=[])
        a.await_task("ABANDON")
    assert not list(served.folder.path.rglob("*.partial"))
