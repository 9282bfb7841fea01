"""A client's consent to scoring by retraining, and what it is told about that."""

from pathlib import Path

import pytest

from fedgant.cli.output.suggestions import join_choices, join_line
from fedgant.client.consent import check_retraining
from fedgant.client.disclosure import Disclosure
from fedgant.client.options import ClientOptions
from fedgant.common.config.loader import load_settings
from fedgant.common.errors import InputError
from fedgant.common.plan import Sharding
from fedgant.common.wire.channel import Destination
from support.clients import take_part
from support.datasets import write_folder
from support.impostor import PLAN
from support.wire import coordinator

RETRAINING = {"scoring.method": "retraining"}
NOWHERE = Destination.parse("127.0.0.1:1")


@pytest.mark.parametrize(
    ("changes", "options", "fix", "setting"),
    [
        ({}, {"share_samples": True}, "Add --share-models", "scoring.method"),
        (
            {"evaluation.metric": "auroc"},
            {"share_models": True, "withhold_scores": True},
            "Leave out --withhold-scores",
            "evaluation.metric",
        ),
        ({"scoring.folds": 1}, {"share_models": True}, "Add --validation", "scoring.folds"),
    ],
)
def test_a_client_that_cannot_be_retrained_refuses_before_it_joins(changes, options, fix, setting):
    with coordinator(RETRAINING | changes) as served:
        with pytest.raises(InputError, match=f"Nothing has been sent.*{fix}"):
            take_part(served.address, name="a", data=write_folder("site", bag=9), **options)
        assert served.status().waiting_for.endswith(f"a has refused this run's {setting}")
        assert not served.status().clients


@pytest.mark.parametrize(
    ("name", "data", "is_allowed"),
    [("mnist", None, True), ("mnist", Path("own"), False), ("custom", None, False)],
)
def test_only_a_public_shard_needs_no_consent(name, data, is_allowed):
    shards = Sharding(data=name, train=None, limit=None, partition="iid", shards=2, fingerprint="")
    plan = PLAN.model_copy(update={"retraining_folds": 3, "sharding": shards})
    try:
        check_retraining(plan, "accuracy", ClientOptions(NOWHERE, data=data))
    except InputError:
        assert not is_allowed
    else:
        assert is_allowed


def told(metric="accuracy", is_late=False, **changes):
    options = ClientOptions(NOWHERE, data=Path("own"))
    return " ".join(
        Disclosure(PLAN.model_copy(update=changes), options, 80, is_late, metric).lines()
    )


def test_the_list_says_what_retraining_sends_and_who_sees_it():
    assert "retraining" not in told()
    assert "3 models trained on its data alone" in (text := told(retraining_folds=3))
    assert "Every member is sent" in text
    assert "they learn its exact class counts." in text
    assert "by class and score" not in text
    assert "by class and score" in told("auprc", retraining_folds=3)
    assert "in spite of the noise" in told(retraining_folds=3, evidence="private", epsilon=2)
    assert "no payout" not in told(is_late=True, retraining_folds=3, evidence="samples")
    assert "scored on what the others send" in told(evidence="any")
    assert "scored on what the others send" not in told(evidence="any", retraining_folds=3)


def test_the_suggested_command_has_what_the_run_needs():
    def line(*assignments):
        return join_line("host:1", load_settings({"data": {"name": "custom"}}, assignments))

    assert "--share-models" not in line()
    assert line("scoring.method=retraining").endswith("--share-samples --share-models")
    assert "--validation" in line("scoring.method=retraining", "scoring.folds=1")


def test_the_suggested_command_shares_no_image_that_is_optional():
    settings = load_settings({"data": {"name": "custom"}}, ["scoring.evidence=any"])
    assert "--share-samples" not in join_line("host:1", settings)
    assert "--share-samples" in join_choices(settings)
