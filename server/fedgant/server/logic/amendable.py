"""Reading and replacing the settings that can change during a run."""

from collections.abc import Mapping

from pydantic import ValidationError

from fedgant.common.config import problems
from fedgant.common.config.section import Section
from fedgant.common.config.settings import Settings
from fedgant.common.documents.amendment import AMENDABLE
from fedgant.common.errors import InputError
from fedgant.common.text import listed

Values = Mapping[str, float | None]
"""Of amendable settings, by dotted key."""


def amendable_values(settings: Settings) -> dict[str, float | None]:
    parts = {key: key.split(".") for key in AMENDABLE}
    return {key: getattr(getattr(settings, parts[key][0]), parts[key][1]) for key in AMENDABLE}


def amended(settings: Settings, values: Mapping[str, object]) -> Settings:
    """The settings with these values, which may be text. It raises as a config with them would."""
    sections: dict[str, dict[str, object]] = {}
    for key, value in values.items():
        if key not in AMENDABLE:
            raise InputError(_why_not(key))
        heading, name = key.split(".")
        section: Section = getattr(settings, heading)
        sections.setdefault(heading, section.model_dump(exclude_unset=True))[name] = value
    try:
        checked = Settings.model_validate(sections)
    except ValidationError as error:
        raise InputError(problems.describe(error, "The amendment", {})) from None
    return settings.model_copy(update={heading: getattr(checked, heading) for heading in sections})


def _why_not(key: str) -> str:
    can = f"Only {listed(AMENDABLE)} can be amended."
    if key.startswith(("scoring.", "privacy.")) and key in problems.known_keys():
        decided = "pay" if key.startswith("scoring.") else "privacy"
        return f"{key} decides {decided}, so it stays as the clients joined under it. {can}"
    if any(known.startswith(f"{key}.") for known in AMENDABLE):
        return f"{key} is a section. Give each setting by its whole key. {can}"
    if key in problems.known_keys():
        return f"{key} shapes the model or the shares, so only a new run can change it. {can}"
    return f"{key:.80} is not a setting. {can}"
