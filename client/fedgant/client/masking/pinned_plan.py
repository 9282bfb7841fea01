"""Holding a coordinator to the plan under which a client began to mask.

The receipt pins only the terms, and it is the plan that a client acts on. Without this, a client
that rejoins could be told that the run has no masks, and would send its stored diff as it is.
"""

import json
from collections.abc import Iterable
from pathlib import Path

from fedgant.common.errors import FedgantError
from fedgant.common.files import sha256, write_atomically
from fedgant.common.plan import Plan


def pin_plan(folder: Path, plan: Plan, frozen: Iterable[str]) -> None:
    """Raises if this folder has known the run as a masked one with another plan or frozen list."""
    file = folder / f"masked-plan-{sha256(plan.run_id.encode())[:16]}"
    # Without its defaults, so that a setting added by an upgrade changes nothing.
    given = plan.model_dump(mode="json", exclude_defaults=True), sorted(frozen)
    digest = sha256(json.dumps(given, sort_keys=True).encode()).encode()
    if not file.exists():
        if plan.privacy.secure_aggregation:
            write_atomically(file, digest)
    elif file.read_bytes() != digest:
        change = "other settings" if plan.privacy.secure_aggregation else "no masks"
        raise FedgantError(
            f"This client joined run {plan.run_id} with secure aggregation, and the coordinator "
            f"now gives it {change}, going by {file}. The settings are meant to be fixed, and "
            "going on could let the coordinator read this client's diff. Tell the run's operator "
            "and the other members."
        )
