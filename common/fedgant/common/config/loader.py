"""Reading the settings from a config file and --set flags."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from fedgant.common import logs
from fedgant.common.config import (
    compression,
    privacy_checks,
    problems,
    scaffold,
    scoring_checks,
    tutorial,
)
from fedgant.common.config.data import CUSTOM_KEYS
from fedgant.common.config.settings import ScoringSettings, Settings
from fedgant.common.config.yaml_text import MAX_DEPTH, naming_odd_spaces, parse_yaml
from fedgant.common.errors import InputError
from fedgant.common.text import counted, listed

_logger = logs.get_logger(__name__)

ConfigSource = Path | Mapping[str, Any] | None

DEMO_CONFIG = Path(__file__).with_name("demo.yaml")
MAX_CONFIG_BYTES = 1 << 20
_REVISABLE = (
    "scoring.gant",
    "scoring.local_model",
    "scoring.budget",
    "scoring.currency",
    "scoring.base",
    "scoring.max_share",
    "scoring.owners",
    "scoring.method",
    "scoring.weigh_by_count",
    "scoring.cross_check",
    "data.test",
    "data.root",
)
_BY_NAME = ("training.class_weights", "scoring.owners")
"""Their values are mappings whose keys are names, which may hold dots, and not settings."""
_CHOSEN_BY_NAME = ("partition", "server_optimizer")
_REPLACED_WHOLE = (*_CHOSEN_BY_NAME, "class_weights", "owners")


def load_settings(
    source: ConfigSource, assignments: Sequence[str] = (), defaults: Mapping[str, Any] | None = None
) -> Settings:
    """Reads and validates the settings.

    `assignments` are KEY=VALUE. They override the file, which overrides `defaults`, by dotted key.
    """
    if not isinstance(source, Path):
        return _settings_of(_as_if_typed(source or {}), "The config", assignments, defaults)
    origin = "The config" if source == DEMO_CONFIG else f"The config {source}"
    with naming_odd_spaces(content := _read(source)):
        config = parse_yaml(content, str(source)) or {}
        if not isinstance(config, dict):
            raise InputError(f"{source} should hold keys and values, such as `seed: 0`.")
        if not config:
            _logger.warning(f"Warning: {source} has no settings in it, so the defaults apply.")
        return _settings_of({str(k): v for k, v in config.items()}, origin, assignments, defaults)


def _settings_of(
    config: dict[str, Any],
    origin: str,
    assignments: Sequence[str],
    defaults: Mapping[str, Any] | None,
) -> Settings:
    overrides = dict(map(parse_assignment, assignments))
    spellings = {}
    if tutorial.is_tutorial(config):
        flat = {key: overrides.pop(key) for key in tutorial.FLAT_KEYS if key in overrides}
        config = tutorial.translate(config | flat, overrides.get("data.name"))
        spellings = {dotted: key for key, dotted in tutorial.FLAT_KEYS.items()}
    tree = _merge(defaults or {}, config, overrides)
    settings = _validate(tree, origin, spellings, {"check_this_machine": True})
    _check_scoring(settings, origin)
    return settings


def problems_across(settings: Settings) -> list[str]:
    """Where settings that are each valid do not go together."""
    checks = compression, scaffold, scoring_checks, privacy_checks
    return [problem for check in checks for problem in check.problems_with(settings)]


def _check_scoring(settings: Settings, origin: str) -> None:
    if found := problems_across(settings):
        raise InputError("\n  ".join([f"{origin} has {counted(len(found), 'problem')}:", *found]))
    for warning in scoring_checks.warnings_about(settings):
        _logger.warning(f"Warning: {warning}")


def revise_scoring(settings: Settings, assignments: Sequence[str]) -> Settings:
    """A finished run's settings, with changes to those that act after the rounds."""
    overrides = dict(map(parse_assignment, assignments))
    revised = _validate(_merge(settings.model_dump(mode="json"), overrides), "--set", {}, None)
    before, after = (dict(by_key(s.model_dump(mode="json"))) for s in (settings, revised))
    for key in after:
        if after[key] != before.get(key) and not key.startswith(_REVISABLE):
            raise InputError(
                f"{key} shaped the run itself, so it cannot change now. --set takes "
                f"{listed(_REVISABLE, most=len(_REVISABLE))}."
            )
    _check_method_allows(settings.scoring, revised.scoring)
    if "data.test" in overrides and not revised.scoring.cross_check:
        raise InputError("Only the cross-check uses data.test. Add --set scoring.cross_check=true.")
    if revised != settings:
        _check_scoring(revised, "--set")
    return revised


def _check_method_allows(before: ScoringSettings, after: ScoringSettings) -> None:
    if after.retrains and not before.retrains:
        raise InputError(
            "Retraining needs the clients to train and test many more models, so scoring.method "
            "cannot change to it now. Start a new run with it."
        )
    if before.retrains and not after.enabled:
        raise InputError(
            "This run had no auditions, so `votes` has nothing to score it by. Leave out "
            "scoring.method."
        )
    if after.retrains and after.owners != before.owners:
        raise InputError(
            "scoring.owners decided which models were retrained, so it cannot change now. Start a "
            f"new run{', or add --set scoring.method=votes' if after.has_auditions else ''}."
        )


def as_assignment(key: str, value: object) -> str:
    """Formats a key and a Python value as the KEY=VALUE that --set takes."""
    plain = json.loads(text := _as_json(value))
    return f"{key}={plain if isinstance(plain, str) else text}"


def by_key(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields each value of a nested config under its dotted key."""
    for key, value in tree.items():
        if isinstance(value, dict) and prefix + key not in _BY_NAME:
            yield from by_key(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _validate(
    tree: dict[str, Any], origin: str, spellings: dict[str, str], context: dict[str, bool] | None
) -> Settings:
    try:
        return Settings.model_validate(tree, context=context)
    except ValidationError as error:
        raise InputError(problems.describe(error, origin, spellings)) from None
    # pathlib raises these for a name that is too long, and for a ~name that is nobody's.
    except (OSError, RuntimeError) as error:
        raise InputError(f"{origin} names a path that cannot be used: {error!s:.200}") from None


def default_config(assignments: Sequence[str]) -> Path | None:
    """Chooses the config to use when none is given.

    It is the demo's, unless --set chooses other data, which the demo's uneven split would skew.
    """
    data = _merge(dict(map(parse_assignment, assignments))).get("data")
    if isinstance(data, dict) and (
        str(data.get("name", "demo")).lower() != "demo" or any(map(data.get, CUSTOM_KEYS))
    ):
        return None
    return DEMO_CONFIG


def _read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_CONFIG_BYTES + 1)
    except OSError as error:
        raise InputError(
            f"Cannot read the config {path}: {error.strerror}. Give a YAML or JSON file."
        ) from None
    if len(content) > MAX_CONFIG_BYTES:
        raise InputError(f"{path} is over 1 MiB, too large for a config. Is it the right file?")
    return content


def _as_if_typed(config: Mapping[str, Any]) -> dict[str, Any]:
    """Turns a dict's numbers and paths into text, so that it means what the same file would."""
    return dict(parse_yaml(_as_json(dict(config)), "The config"))


def _as_json(value: object) -> str:
    try:
        return json.dumps(value, default=_as_plain, ensure_ascii=False)
    except (RecursionError, TypeError, ValueError) as error:
        raise InputError(f"The config has a key or value that is no setting: {error}.") from None


def _as_plain(value: Any) -> object:
    """Converts what JSON cannot encode: paths, and NumPy's and torch's arrays."""
    return value.tolist() if hasattr(value, "tolist") else str(value)


def parse_assignment(assignment: str) -> tuple[str, Any]:
    key, equals, value = assignment.partition("=")
    if not (key and equals):
        raise InputError(f"--set {assignment} is not KEY=VALUE, as in --set federation.rounds=3.")
    # Only lists, sections and null are YAML, so that a path keeps its `#` and `:`.
    is_yaml = value.lstrip().startswith(("[", "{")) or value in ("", "null")
    return key.strip(), parse_yaml(value, f"--set {key}") if is_yaml else value


def _merge(*layers: Mapping[str, Any]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for layer in layers:
        # A name replaces its whole section, which would silently drop a parameter given before it.
        choices = (key for key in layer if key.rpartition(".")[2] in _CHOSEN_BY_NAME)
        named = {key: layer[key] for key in choices if isinstance(layer[key], str)}
        for key, value in {**named, **layer}.items():
            if key.count(".") >= MAX_DEPTH:
                raise InputError(
                    f"The key {key:.40}... has {key.count('.'):,} dots, and no setting has so "
                    "many. Remove it."
                )
            is_by_name = key.startswith(tuple(f"{setting}." for setting in _BY_NAME))
            _assign(tree, key.split(".", 2 if is_by_name else -1), value)
    return tree


def _assign(tree: dict[str, Any], path: list[str], value: Any) -> None:
    key, *rest = path
    is_section = isinstance(tree.get(key), dict) and key not in _REPLACED_WHOLE
    if rest:
        if not isinstance(section := tree.get(key), dict):
            # A parameter can be set on a choice that was given by its name alone.
            tree[key] = {"name": section} if key in _CHOSEN_BY_NAME and section else {}
        _assign(tree[key], rest, value)
    elif is_section and isinstance(value, dict | None):
        for inner_key, inner_value in (value or {}).items():
            _assign(tree[key], [inner_key], inner_value)
    else:
        tree[key] = value
