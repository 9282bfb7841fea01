import re
from pathlib import Path

import pytest

from fedgant.cli.init import write_config
from fedgant.common.config.loader import load_settings
from fedgant.common.config.settings import Settings
from fedgant.common.errors import InputError
from support.datasets import write_folder

FILE = Path("fedgant.yaml")


def test_the_config_holds_the_defaults_with_its_keys_commented_out_or_in(launch):
    assert "fedgant check fedgant.yaml" in launch("init").finish()
    assert load_settings(FILE) == Settings()
    text, keys = re.subn(r"(?m)^( *)# (\w+: )", r"\1\2", FILE.read_text())
    FILE.write_text(text)
    assert keys > 50
    assert load_settings(FILE) == Settings()


def test_classes_come_from_the_data_and_stay_text():
    sites = [write_folder("a", bag=1, trouser=1), write_folder("b", sneaker=1)]
    Path("a/bag").rename("a/null")
    Path("a/trouser").rename("a/猫, #1: x")
    chosen = [
        "data.partition={name: dirichlet, alpha: 2}",
        "scoring.gant.mu=0",
        "scoring.budget=9.50",
        "training.class_weights.null=2.5",
    ]
    write_config(FILE, sites, chosen)
    found = {"data.classes": ["null", "sneaker", "猫, #1: x"], "data.shape": [3, 32, 32]}
    assert load_settings(FILE) == load_settings(None, chosen, found | {"federation.clients": 2})


def test_a_file_is_never_overwritten():
    FILE.write_text("mine")
    with pytest.raises(InputError, match="already exists"):
        write_config(FILE, [], [])
    assert FILE.read_text() == "mine"
