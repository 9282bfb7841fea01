"""Models as other libraries write them, through a whole run and the commands that follow it."""

from pathlib import Path

import pytest

from support.commands import QUICK, fedgant, flags
from support.datasets import write_folder


@pytest.mark.parametrize("model", ["support.ecosystem:with_versioned_layer"])
def test_a_model_is_checked_trained_scored_verified_and_used(model):
    sites = [f"--data={write_folder(name, bag=8, trouser=9)}" for name in ("a", "b")]
    settings = {"model": model, "data.shape": [1, 28, 28]}
    fedgant("check", sites[0], *flags(settings))
    quick = {key: QUICK[key] for key in QUICK if not key.startswith("data.")}
    fedgant("run", "--out=run", *sites, *flags(quick | settings | {"federation.clients": 2}))
    assert "Verified" in fedgant("verify", "run", "--model", model)
    fedgant("predict", "run", next(Path("a/bag").iterdir()), "--model", model)
