"""The shipped systemd unit and Slurm script, under the real programs. Run `make test-services`."""

import contextlib
import json
import os
import shutil
import signal
from pathlib import Path

import pytest

from benchmarks.faults.namespaces import Host
from support.commands import await_output, eventually, flags
from support.datasets import write_folder
from support.gateways import RECIPES, command_on, needs, open_folder
from support.schedulers import SOURCES, Machine, slurm
from support.wire import OWN_DATA

pytestmark = pytest.mark.services

SITE, OUTSIDE, ROUNDS = "10.62.0.2", "10.62.0.1", 4
SETTINGS = OWN_DATA | {"federation.rounds": ROUNDS, "federation.max_norm_ratio": "null"}


class Run:
    """A coordinator and the client south. North's invite is for the scheduler's client."""

    def __init__(self, stack):
        self._stack = stack
        self.site, self._outside = (stack.enter_context(Host(n).existing()) for n in ("in", "out"))
        self.site.wire_to(self._outside, f"{SITE}/24", f"{OUTSIDE}/24")
        for name in ("north", "south", "gone"):
            self._start(name, "invite", "run", name, f"--address={OUTSIDE}:50051").finish()
        self._start("revoke", "revoke", "run", "gone").finish()
        self._serve = self._start(
            "serve", "serve", "--out=run", "--listen=0.0.0.0:50051", *flags(SETTINGS)
        )
        data = write_folder("south", bag=9, sneaker=9)
        self._south = self._start("client", "join", "south.invite", f"--data={data}")
        await_output(self._south, "Joined run")
        os.kill(self._south.pid, signal.SIGSTOP)

    def _start(self, title, *arguments):
        command = command_on(self._outside, Path.cwd(), title, arguments).start()
        self._stack.callback(command.kill)
        return command

    def await_north(self):
        """Waits for its first diff. Until `finish`, the round then waits for south."""
        await_output(self._serve, "round=1 client=north Diff accepted")

    def finish(self):
        os.kill(self._south.pid, signal.SIGCONT)
        self._south.finish()
        self._serve.finish()
        status = json.loads(self._start("status", "status", "run", "--json").finish())
        assert [round_["reported"] for round_ in status["rounds"]] == [["north", "south"]] * ROUNDS


@pytest.fixture
def run():
    with contextlib.ExitStack() as stack:
        yield Run(stack)


def install(machine, name):
    machine.run("install", "-o", "fedgant", "-m", "600", f"/srv/{name}.invite", "/etc/fedgant")
    variables = f"JOIN=--data /srv/photos\nPYTHONPATH={SOURCES}\n"
    (machine.root / f"etc/fedgant/{name}.env").write_text(variables)
    machine.run("systemctl", "enable", "--now", unit := f"fedgant-client@{name}")
    return unit


def ending(machine, unit):
    eventually(lambda: machine.show(unit)["ActiveState"] in ("inactive", "failed"))
    shown = machine.show(unit)
    return shown["ActiveState"], shown["ExecMainStatus"]


@needs("systemd-nspawn")
def test_under_systemd_a_client_is_restarted_until_it_has_finished(run):
    machine = Machine(run.site, Path("machine").absolute())
    write_folder(machine.root / "srv/photos", bag=9, trouser=9)
    for invite in Path().glob("*.invite"):
        shutil.copy(invite, machine.root / "srv")
    with machine.booted():
        machine.run("systemd-sysusers", "--inline", "u fedgant")
        north, gone = install(machine, "north"), install(machine, "gone")
        assert machine.run("systemd-analyze", "verify", f"{north}.service") == ""
        assert ending(machine, gone) == ("failed", "2")
        run.await_north()
        machine.run("systemctl", "stop", north)
        assert ending(machine, north) == ("inactive", "1")
        machine.run("systemctl", "start", north)
        starts = 2
        for kill in ("KILL", "TERM"):
            eventually(lambda: machine.journal(north).count("Joined run") == starts)  # noqa: B023
            machine.run("systemctl", "kill", f"--signal={kill}", north)
            starts += 1
        run.finish()
        assert ending(machine, north) == ("inactive", "0")
        assert machine.journal(gone).count("has been revoked") == 1
        assert (machine.root / "var/lib/fedgant/north/report.html").exists()
    with machine.booted():
        eventually(lambda: "has its results already" in machine.journal(north))
        assert ending(machine, north) == ("inactive", "0")


@needs("slurmctld", "slurmd", "sbatch", "munged")
def test_a_slurm_job_is_requeued_by_hand_and_before_its_time_limit(run):
    data, script = write_folder("photos", bag=9, trouser=9), RECIPES / "client.sbatch"
    with open_folder() as folder, slurm(run.site, SITE, folder) as call:

        def submit(name):
            arguments = f"{name}.invite", "--data", data, "--state", f"state of {name}"
            return call("sbatch", "--parsable", script, *arguments)

        def shows(job, *facts):
            return eventually(lambda: {*facts} <= {*call("scontrol", "show", "job", job).split()})

        def await_joins(count):
            log = Path(f"slurm-{job}.out")
            eventually(lambda: log.exists() and log.read_text().count("Joined run") == count)

        shows(submit("gone"), "JobState=FAILED", "ExitCode=2:0", "Restarts=0")
        job = submit("north")
        run.await_north()
        call("scontrol", "requeue", job)
        await_joins(2)
        # Each time, the script's warning of two minutes falls due.
        for joins in (3, 4):
            call("scontrol", "update", f"JobId={job}", "TimeLimit=2")
            shows(job, f"Restarts={joins - 1}")
            call("scontrol", "update", f"JobId={job}", "TimeLimit=60")
            await_joins(joins)
        run.finish()
        shows(job, "JobState=COMPLETED", "ExitCode=0:0", "Restarts=3")
    assert Path("state of north/report.html").exists()
    assert "Traceback" not in Path(f"slurm-{job}.out").read_text()
