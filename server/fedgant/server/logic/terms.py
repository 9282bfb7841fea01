"""The settings as clients are told them. They are fixed before anybody joins."""

import json
from typing import Any

from fedgant.common.config.settings import Settings
from fedgant.server.logic.state import Charter

# The coordinator's paths are none of the clients' business.
_LOCAL_PATHS: Any = {"weights": True, "data": {"root", "train", "test"}}

_ADDED_IN_FORMAT: dict[int, Any] = {
    3: {"federation": {"aggregator", "trim", "max_norm_ratio"}},
    4: {"training": {"precision"}, "compression": True},
}


def public_settings(settings: Settings, as_in_format: int | None = None) -> dict[str, Any]:
    """Older terms and reports lack the keys that were added since."""
    left_out = dict(_LOCAL_PATHS)
    for version, keys in _ADDED_IN_FORMAT.items():
        if as_in_format and as_in_format < version:
            left_out |= keys
    return settings.model_dump(mode="json", exclude=left_out)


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
