"""The manual's table of what goes with what is the one that the code keeps."""

import re

import pytest

from fedgant.client import consent
from fedgant.client.options import ClientOptions
from fedgant.common.config.loader import load_settings
from fedgant.common.config.privacy_checks import CONFLICTS
from fedgant.common.errors import InputError
from fedgant.common.wire.channel import Destination
from support import REPOSITORY
from support.states import plan_for

TABLE = (
    (REPOSITORY / "docs/privacy.md").read_text().split("## What goes with what")[1].split("##")[0]
)
ROWS = [
    (dict(re.findall(r"`(\S+): (\S+)`", settings)), cells)
    for settings, *cells in re.findall(r"^\| (`.*?) \| (.*?) \| (.*?) \|$", TABLE, re.MULTILINE)
]
BASE = {"scoring.evidence": "none", "data.classes": ["a", "b"]}
PROTECTIONS = "privacy.epsilon=3", "privacy.secure_aggregation=true"


@pytest.mark.parametrize("column", range(2), ids=PROTECTIONS)
@pytest.mark.parametrize(("given", "cells"), ROWS, ids=[str(given) for given, _ in ROWS])
def test_each_cell(given, cells, column):
    try:
        settings = load_settings(given, [PROTECTIONS[column]], BASE)
    except InputError as error:
        reason = f": with {PROTECTIONS[column].partition('=')[0]}, "
        assert (cells[column], reason in str(error)) == ("no", True)  # noqa: PT017
        return
    plan = plan_for(settings, retraining_folds=3 * settings.scoring.retrains)
    options = ClientOptions(Destination.parse("127.0.0.1:1"))
    try:
        consent.check_secure_aggregation(plan, options)
        consent.check_retraining(plan, "accuracy", options)
    except consent.TermsRefusedError:
        assert cells[column] == "with `--share-models`"
    else:
        assert cells[column].startswith("yes")


def test_every_conflict_has_a_row():
    configs = [load_settings(given, defaults=BASE) for given, _ in ROWS]
    assert [c.key for c in CONFLICTS if not any(map(c.is_used, configs))] == []
