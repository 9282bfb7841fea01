"""A client that is started again after its run has ended, as a service is after a reboot."""

from pathlib import Path

import pytest

from fedgant.common.errors import FedgantError
from fedgant.server.storage.folders import RunFolder
from support.clients import take_part
from support.datasets import write_folder
from support.wire import coordinator


def test_only_the_whole_results_of_the_invites_run_need_no_coordinator():
    options = {"data": write_folder("site", bag=9, trouser=9), "wait": 0.1}
    with coordinator({"federation.clients": 1, "federation.rounds": 1}) as served:
        north, south = served.invite("north"), served.invite("south", "watcher")
        elsewhere = served.invite("north", folder=RunFolder(Path("other")))
        take_part(north, data=options["data"])
    assert "has its results already" in take_part(north, **options)
    for invite in (south, elsewhere):
        with pytest.raises(FedgantError, match="No coordinator answers"):
            take_part(invite, **options)
    Path("state/report.json").write_text("{}")
    with pytest.raises(FedgantError, match="No coordinator answers"):
        take_part(north, **options)


def test_the_results_are_also_found_in_a_folder_of_state_folders():
    data = write_folder("site", bag=9, trouser=9)
    options = {"data": data, "state": None, "states": Path("states")}
    with coordinator({"federation.clients": 1, "federation.rounds": 1}) as served:
        take_part(north := served.invite("north"), **options)
    assert "has its results already" in take_part(north, wait=0.1, **options)
