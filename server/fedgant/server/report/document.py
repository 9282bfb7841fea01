"""The content of report.json."""

from importlib.metadata import version
from typing import Any

from fedgant.common.names import natural_order
from fedgant.server.logic.overview import round_status
from fedgant.server.logic.state import State
from fedgant.server.scoring.scores import ClientScore, Scores

# Clients get the report, and the coordinator's paths are none of their business.
_LOCAL_PATHS: Any = {"weights": True, "data": {"root", "train", "test"}}


def build_report(state: State, scores: Scores | None) -> dict[str, Any]:
    plan = state.charter.plan
    test_set = scores.test_set if scores else None
    return {
        "run_id": plan.run_id,
        "fedgant_version": version("fedgant"),
        "model_sha256": state.model,
        "settings": state.settings.model_dump(mode="json", exclude=_LOCAL_PATHS),
        "images": plan.images.model_dump(mode="json"),
        "rounds": [round_status(state, round_).model_dump(mode="json") for round_ in state.rounds],
        "clients": [
            {"name": client.name, "samples": state.clients[client.name].samples}
            | client.model_dump(mode="json")
            for client in (scores.clients if scores else _unscored(state))
        ],
        "test_set_sizes": test_set.histogram(len(plan.images.classes)) if test_set else None,
        "notes": list(scores.notes) if scores else [],
    }


def _unscored(state: State) -> list[ClientScore]:
    return [
        ClientScore(name=name, rounds_picked=sum(name in r.picked for r in state.rounds))
        for name in sorted(state.clients, key=natural_order)
    ]
