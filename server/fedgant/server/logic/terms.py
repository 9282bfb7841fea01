"""The settings as clients are told them. They are fixed before anybody joins."""

import json
from typing import Any

from fedgant.common.config.settings import Settings
from fedgant.server.logic.state import Charter

# The coordinator's paths are none of the clients' business.
_LOCAL_PATHS = "weights data.root data.train data.test"

_ADDED_IN_FORMAT = {
    3: "federation.aggregator federation.trim federation.max_norm_ratio",
    4: "training.precision compression",
    5: "federation.patience federation.min_improvement training.optimizer training.weight_decay "
    "training.lr_schedule training.final_lr training.fedprox_mu training.freeze",
}


def public_settings(settings: Settings, as_in_format: int | None = None) -> dict[str, Any]:
    """Older terms and reports lack the keys that were added since."""
    newer = [keys for added, keys in _ADDED_IN_FORMAT.items() if added > (as_in_format or added)]
    tree = settings.model_dump(mode="json")
    for key in " ".join([_LOCAL_PATHS, *newer]).split():
        section, _, name = key.rpartition(".")
        del (tree[section] if section else tree)[name]
    return tree


def state_terms(charter: Charter, as_in_format: int | None = None) -> str:
    return json.dumps(
        {
            "run_id": charter.plan.run_id,
            "initial_model_sha256": charter.initial_model,
            "images": charter.plan.images.model_dump(mode="json"),
            "settings": public_settings(charter.settings, as_in_format),
        }
    )


def terms_of(charter: Charter) -> str:
    """A charter keeps this text, so that a setting added by an upgrade does not change it."""
    return charter.terms or state_terms(charter, as_in_format=1)
