"""The flat JSON config of the FedAvg tutorial in *Practicing Federated Learning*."""

import re
from typing import Any

from fedgant.common.config.catalogue import CIFAR_MEAN, CIFAR_STD

FLAT_KEYS = {
    "model_name": "model",
    "no_models": "federation.clients",
    "type": "data.name",
    "global_epochs": "federation.rounds",
    "local_epochs": "training.epochs",
    "k": "federation.per_round",
    "batch_size": "training.batch_size",
    "lr": "training.lr",
    "momentum": "training.momentum",
    "lambda": "federation.lambda",
}

# A stray top-level `lr` is a misplaced key. These are the tutorial's alone.
_TUTORIAL_ONLY_KEYS = {"model_name", "no_models", "global_epochs", "local_epochs"}

_GREY_SETS = re.compile("demo|mnist", re.IGNORECASE)


def is_tutorial(config: dict[str, Any]) -> bool:
    return not _TUTORIAL_ONLY_KEYS.isdisjoint(config)


def translate(flat: dict[str, Any], chosen_data: object) -> dict[str, Any]:
    """Translates the tutorial's flat config into the same settings by dotted key.

    Keys that are not the tutorial's come last, unchanged. `chosen_data` is the data.name that --set
    gives, if any.
    """
    dotted: dict[str, Any] = {"data.partition": {"name": "iid", "shuffle": False}}
    dotted |= {FLAT_KEYS[key]: value for key, value in flat.items() if key in FLAT_KEYS}
    if str(flat.get("type")).lower() == "cifar" and not _GREY_SETS.search(str(chosen_data)):
        # Spelt out, so that they still hold when --set swaps in a folder of CIFAR images.
        dotted |= {
            "data.name": "cifar10",
            "data.mean": CIFAR_MEAN,
            "data.std": CIFAR_STD,
            "data.augment": True,
        }
    return dotted | {key: value for key, value in flat.items() if key not in FLAT_KEYS}
