"""Run folders exactly as each released format wrote them. Add an archive, and never edit one.

Each holds `config.yaml`, its drawn `images.npz`, a `finished` run and an `unfinished` one that was
killed during the rounds. From format 3, `invited` is a TLS run with a revoked invite, a duplicate
push and a stop. Its invites lie beside it, and its key guards nothing.

`format-5-evaluated` holds one finished run with held-out images, class weights and a kept round.
`format-5-exports` holds one run's two results by scoring method 7, with an owner and a base.
"""

import json
import subprocess
from pathlib import Path

import pytest

from fedgant.server.storage.store import FORMAT_VERSION
from support.commands import eventually, fedgant, free_port


@pytest.fixture(autouse=True, params=range(1, FORMAT_VERSION + 1))
def format_version(request):
    archive = Path(__file__).with_name("released") / f"format-{request.param}.tar.xz"
    subprocess.check_call(["tar", "-xf", archive])
    return request.param


def report_of(folder):
    return json.loads(Path(folder, "report.json").read_text())


def assert_holds(rows, old_rows):
    """A later release may add fields."""
    for row, old in zip(rows, old_rows, strict=True):
        assert {key: row[key] for key in old} == old


def test_a_finished_run_shows_what_it_reported():
    status, report = json.loads(fedgant("status", "finished", "--json")), report_of("finished")
    assert status["phase"] == "done"
    assert_holds(status["rounds"], report["rounds"])
    assert [(row["name"], row["share"], row["gant"]) for row in status["contributions"]] == [
        (row["name"], row["share"], row["gant"]) for row in report["clients"]
    ]


def test_an_unfinished_run_resumes_and_keeps_its_rounds(format_version, launch):
    before = json.loads(fedgant("status", "unfinished", "--json"))
    assert "Resuming run" in launch("run", "config.yaml", "--out=unfinished").finish()
    report = report_of("unfinished")
    assert_holds(report["rounds"][:2], before["rounds"][:2])
    assert len(report["rounds"]) == 6
    assert report["settings"]["federation"]["max_weight"] == (1 if format_version == 1 else 0.5)
    assert sum(client["share"] for client in report["clients"]) == pytest.approx(1)
    assert "Verified" in launch("verify", "unfinished", "--receipt=unfinished/clients/1").finish()


def test_a_finished_run_is_scored_again_and_verifies(format_version, launch):
    before = report_of("finished")
    if format_version == 1:
        assert "kept no evidence" in launch("verify", "finished").finish(code=2)
    else:
        output = launch("verify", "finished", "--receipt=finished/clients/1").finish()
        assert "Verified" in output
        assert "report.html was NOT CHECKED" not in output
    launch("score", "finished").finish()
    assert report_of("finished") == before
    # Its clients agreed to an earlier scoring method.
    assert not report_of("finished/rescored/1")["official"]
    assert "Exported" in launch("export", "finished/rescored/1", "copy").finish()


def test_a_finished_run_is_purged_and_still_verifies(format_version, launch):
    output = launch("purge", "finished").finish()
    assert "Shared images: 2 files" in output
    assert len(list(Path("finished/state/files").iterdir())) == 2
    assert not Path("finished/gant").exists()
    if format_version == 1:
        assert "can never be verified" in output
        assert "has been purged" in launch("verify", "finished").finish(code=2)
    else:
        output = launch("verify", "finished", "--receipt=finished/clients/1").finish()
        assert "Verified" in output
        assert "report.html was NOT CHECKED" not in output


def test_invites_and_a_stop_still_hold(format_version, launch):
    if format_version < 3:
        pytest.skip("this format has no invites")
    address = f"127.0.0.1:{free_port()}"
    for file in Path().glob("*.invite"):
        file.write_text(json.dumps(json.loads(file.read_text()) | {"address": address}))
    serve = ["serve", "config.yaml", "--set=federation.rounds=1000", "--out=invited"]
    coordinator = launch(*serve, "--keep-serving", f"--listen={address}")
    eventually(lambda: "Still serving" in coordinator.output or coordinator.code)
    status = json.loads(fedgant("status", "north.invite", "--json"))
    assert status["total_rounds"] == len(report_of("invited")["rounds"]) < 1000
    assert "duplicate" in status["ignored"][0]["reason"]
    assert "has been revoked" in fedgant("status", "gone.invite", code=2)
    assert "Verified" in launch("verify", "invited").finish()


@pytest.mark.parametrize("format_version", ["5-evaluated"], indirect=True)
def test_a_run_with_tests_at_the_sites_keeps_its_figures(launch):
    status, report = json.loads(fedgant("status", "evaluated", "--json")), report_of("evaluated")
    assert_holds(status["rounds"], report["rounds"])
    sites = report["evaluation"]["sites"].values()
    assert [row["joint"] for row in status["clients"]] == [s["joint"]["auroc"] for s in sites]
    output = launch("verify", "evaluated", "--receipt=evaluated/clients/1").finish()
    assert "Verified" in output
    assert "NOT CHECKED" not in output
    launch("score", "evaluated").finish()
    pooled = report_of("evaluated/rescored/1")["evaluation"]["pooled"]
    assert_holds([pooled], [report["evaluation"]["pooled"]])


@pytest.mark.parametrize("format_version", ["5-exports"], indirect=True)
def test_shares_by_retraining_and_by_votes_are_found_again(launch):
    for arguments in (["retrained", "--receipt=receipt.json"], ["voted"]):
        output = launch("verify", *arguments).finish()
        assert "Verified" in output
        assert "NOT CHECKED" not in output
