"""The settings as clients are told them. They are fixed before anybody joins."""

import json
from collections.abc import Set
from typing import Any

from fedgant.common.config.settings import Settings
from fedgant.server.logic.state import Charter

# The coordinator's paths are none of the clients' business.
_LOCAL_PATHS: Any = {"weights": True, "data": {"root", "train", "test"}}

ADDED_IN_FORMAT_3 = frozenset({"aggregator", "trim", "max_norm_ratio"})
"""Keys of `federation`, which older terms and reports do not have."""


def public_settings(settings: Settings, without: Set[str] = frozenset()) -> dict[str, Any]:
    return settings.model_dump(mode="json", exclude=_LOCAL_PATHS | {"federation": without})


def state_terms(charter: Charter, without: Set[str] = frozenset()) -> str:
    return json.dumps(
        {
            "run_id": charter.plan.run_id,
            "initial_model_sha256": charter.initial_model,
            "images": charter.plan.images.model_dump(mode="json"),
            "settings": public_settings(charter.settings, without),
        }
    )


def terms_of(charter: Charter) -> str:
    """A charter keeps this text, so that a setting added by an upgrade does not change it."""
    return charter.terms or state_terms(charter, without=ADDED_IN_FORMAT_3)
