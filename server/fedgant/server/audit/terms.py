"""Whether a result was made under the terms that its clients joined under."""

from collections.abc import Iterator
from typing import Any

from fedgant.common.config.loader import by_key
from fedgant.common.config.settings import WITH_SUMMARIES, Settings
from fedgant.common.documents.report import Report
from fedgant.common.documents.strict_json import parse_json
from fedgant.common.plan import ImageSpec
from fedgant.server.audit.differences import differences, shown
from fedgant.server.logic.state import Charter
from fedgant.server.logic.terms import public_settings, render_terms
from fedgant.server.report.record import METHOD_WITH_VALUES, RunRecord, pays_alike
from fedgant.server.scoring.methods import METHODS

_CAME_WITH_CROPS = "federation.patience"
"""No release that states this setting in its terms has made large test images from blends."""
_FIRST_METHODS = {"scoring.method": METHOD_WITH_VALUES, "training.scaffold": 8}
"""No release that states one of these has scored by an earlier method."""


def terms_problems(record: RunRecord, report: Report) -> Iterator[str]:
    charter = record.charter
    stated, used = parse_json(charter.terms), parse_json(render_terms(charter))
    keys = dict(by_key(stated["settings"]))
    broken = list(differences(stated, used, only_stated=True))
    if not broken:
        # A setting that came after the terms must have its default.
        agreed = {
            "settings": public_settings(Settings.model_validate(stated["settings"])),
            "is_untrained": stated.get("is_untrained", False),
            "images": ImageSpec.model_validate(stated["images"]).model_dump(mode="json"),
        }
        broken += differences(agreed, {"is_untrained": False} | used, only_stated=True)
    for line in broken:
        yield f"The terms that clients joined under were not kept: {line}"
    for line in _plan_differences(charter):
        yield f"evidence/record.json: {line} in its settings"
    in_report = dict(by_key(report.settings))
    for key in keys:
        if key not in in_report:
            yield f"report.json lacks {shown(key)}, a setting that clients joined under"
    if record.official and not pays_alike(record.scoring, charter.settings.scoring):
        yield "The result is marked official, but its scoring settings are not the run's"
    lacks_crops = _CAME_WITH_CROPS in keys and not METHODS[record.method].crops_large_images
    if lacks_crops or any(record.method < _FIRST_METHODS.get(key, 0) for key in keys):
        yield f"evidence/record.json: scoring method {record.method} is older than the run's terms"


def _plan_differences(charter: Charter) -> Iterator[str]:
    """The plan repeats some settings, and scoring reads it, but the terms do not hold it."""
    settings = charter.settings.model_dump(mode="json")
    scoring = settings["scoring"]
    expected: dict[str, Any] = {
        **{key: settings[key] for key in ("seed", "model", "training", "compression", "audition")},
        **{key: scoring[key] for key in ("evidence", "samples_per_client")},
        **{key: settings["evaluation"][key] for key in ("holdout", "share_scores")},
        "retraining_folds": scoring["folds"] if charter.settings.scoring.retrains else 0,
        "privacy": settings["privacy"],
        **charter.settings.private_tests,
        "rounds": settings["federation"]["rounds"],
        "epsilon": scoring["epsilon"] if scoring["evidence"] in WITH_SUMMARIES else None,
    }
    return differences(charter.plan.model_dump(mode="json", include={*expected}), expected, "plan")
