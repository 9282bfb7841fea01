import socket
from pathlib import Path

import pytest

from fedgant.cli.following import open_source
from fedgant.common.errors import InputError
from fedgant.common.wire import watching
from fedgant.server.storage.folders import RunFolder
from support.states import new_run


@pytest.fixture(autouse=True)
def _a_run_and_a_pretend_network(monkeypatch):
    def look_up(name, _):
        if name not in ("coordinator", "hospitls", "20261227"):
            raise socket.gaierror
        return [name]

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    monkeypatch.setattr(watching, "get", lambda target, **_: f"dialled {target}")
    with (folder := RunFolder(Path("runs/hospitals"))).claimed():
        folder.store.create(new_run().charter)


@pytest.mark.parametrize("slip", ["hospitals", "hospitls", "runs/hospital", "hospitals.2"])
def test_a_slip_in_a_folders_name_is_not_dialled(slip):
    with pytest.raises(InputError, match=f"no folder {slip}. Did you mean runs/hospitals"):
        open_source(slip)


@pytest.mark.parametrize("name", ["first", "20261227"])
def test_a_name_of_neither_a_folder_nor_a_host_is_not_dialled(name):
    with pytest.raises(InputError, match=f"no folder {name}. Give .* as in {name}:50051"):
        open_source(name)


@pytest.mark.parametrize("host", ["coordinator", "hospitals:50051", "a.example.org", "[::1]"])
def test_a_host_is_dialled(host):
    assert open_source(host).now() == f"dialled {host}"


def test_in_a_folder_of_runs_one_that_stands_still_gives_way_to_a_live_one():
    statuses = open_source("runs").statuses(brief=True)
    assert next(statuses).unattended
    with (folder := RunFolder(Path("runs/second"))).claimed():
        folder.store.create(new_run(clients=7).charter)
        assert next(statuses).total_clients == 7
