"""A run's settings, less the files that are the coordinator's and are not on this machine."""

from collections.abc import Sequence
from pathlib import Path

from fedgant.common.config.data import IMAGENET
from fedgant.common.config.loader import default_config, load_settings
from fedgant.common.config.settings import Settings
from fedgant.common.config.user_code import is_factory_path
from fedgant.common.errors import FedgantError, InputError
from fedgant.server.startup.starting_weights import read_starting_weights


def settings_here(
    config: Path | None, assignments: Sequence[str], sites: int
) -> tuple[Settings, dict[str, str]]:
    """Loads the settings, leaving out the coordinator's files that are not on this machine.

    It also returns each key that was left out, and why. One that --set names is never left out.
    """
    defaults: dict[str, object] = {"data.name": "custom"} if sites else {}
    if sites > 1:
        defaults["federation.clients"] = sites
    config = config or (None if sites else default_config(assignments))
    typed = {assignment.partition("=")[0].strip() for assignment in assignments}
    optional = sorted({"weights", "data.test", *(["data.train"] if sites else [])} - typed)

    def load_without(keys: Sequence[str]) -> Settings:
        changes = [f"{key}=null" for key in keys]
        if "data.test" in keys:
            changes.append("scoring.cross_check=false")
        return load_settings(config, [*assignments, *changes], defaults)

    # If the config is valid without them all, then any error that one of them brings is its own.
    load_without(optional)
    left_out = {}
    for key in optional:
        try:
            _reach(key, load_without([other for other in optional if other != key]))
        except FedgantError as error:
            reason = str(error).rpartition(f"\n  {key}: ")[2].rstrip(".")
            left_out[key] = f"{reason[0].upper()}{reason[1:]}."
    return load_without(list(left_out)), left_out


def _reach(key: str, settings: Settings) -> None:
    """Raises if a setting that is not a file cannot be used here. Files are checked on loading."""
    if key == "weights" and settings.weights == IMAGENET:
        try:
            read_starting_weights(IMAGENET, settings.model)
        except InputError:
            return  # The config is wrong, which building the model will report.
    if key == "data.test" and (test := settings.data.test) and is_factory_path(test):
        raise InputError(f"It is code, which is run only if you add --set data.test={test}")
