"""`invite`, `revoke` and `stop`, with real processes and the very lines that they print."""

import json
import re
import shlex
import time
from pathlib import Path

import pytest

from fedgant.cli.hosting.listeners import ListenOptions, plan_listeners
from fedgant.cli.invite import InviteOptions, write_invite
from fedgant.cli.stop import stop_run
from fedgant.common.errors import InputError
from fedgant.common.wire.network import Address
from fedgant.server.storage.folders import RunFolder
from fedgant.server.storage.serve_command import ServeCommand
from support.commands import await_output, eventually, fedgant, free_port
from support.datasets import write_folder
from support.wire import coordinator

MODEL = "support.models:held_in_training"
CONFIG = """
data: {classes: [bag, sneaker, trouser], shape: [1, 8, 8]}
federation: {clients: 2, rounds: 10000, quorum: 1}
audition: {epochs: 2}
scoring: {gant: {steps: 2}}
"""


def printed(output, command):
    (line,) = re.findall(rf"^  fedgant ({command} .*)", output, re.MULTILINE)
    return line


@pytest.fixture(autouse=True)
def _sites():
    Path("my config.yaml").write_text(CONFIG)
    write_folder("north", bag=20, sneaker=20)
    write_folder("south", skip=20, sneaker=20, trouser=20)


def test_the_printed_lines_run_a_federation_that_is_then_stopped(launch):
    address = f"localhost:{free_port()}"

    def invite(name, *more):
        return fedgant("invite", "run", name, "--address", address, *more)

    def join(output, site):
        return launch(*shlex.split(printed(output, "join").replace("PATH", site)))

    before = invite("north", "--config", "my config.yaml")
    assert printed(before, "join") == "join north.invite --data PATH --share-samples"
    serve, north = launch(*shlex.split(printed(before, "serve"))), join(before, "north")
    eventually(lambda: "Audition accepted" in serve.output)
    assert "has no round to end on" in fedgant("stop", "run", code=2)

    after = invite("../Süd & co")
    assert "The running coordinator takes it now" in after
    assert printed(after, "serve") == printed(before, "serve")
    watch = launch(*shlex.split(printed(invite("eye", "--read-only"), "status")))
    assert "(invited: ../Süd & co)" in fedgant("status", "north.invite")
    south = join(after, "south")
    eventually(lambda: "Round     2/10000" in serve.output)

    fedgant("revoke", "run", "../Süd & co")
    assert "The invite of ../Süd & co has been revoked" in south.finish(code=2)
    assert "has been revoked" in fedgant("status", next(Path().glob("S-d*.invite")), code=2)
    assert json.loads(fedgant("status", "run", "--json"))["clients"][0]["revoked"]
    said = int(re.search(r"ends with round (\d+)", fedgant("stop", "run"))[1])
    assert "The share of north" in north.finish()
    for command in (serve, watch):
        assert "The operator stopped the run after round" in command.finish()
    assert len(json.loads(Path("run/report.json").read_text())["rounds"]) - said in (0, 1)
    (receipt,) = Path("fedgant-client").glob("*/north-*")
    assert "Verified" in launch("verify", "run", "--receipt", receipt).finish()

    assert "is finished" in fedgant("invite", "run", "late", "--address", address, code=2)

    log = Path("run/coordinator.log").read_text().splitlines()
    assert all(re.match(r"\S+Z round=\d+ client=\S", line) for line in log)
    assert set(log) <= set(serve.output.splitlines())
    assert any('client="../Süd & co" Its invite is revoked' in line for line in log)


def test_a_run_whose_clients_die_fails_in_time_and_can_be_resumed_or_stopped(launch):
    address = f"127.0.0.1:{free_port()}"
    serve = ["serve", "my config.yaml", "--out=run", f"--listen={address}"]
    serve += ["--set=federation.clients=1", "--set=federation.round_timeout=3"]
    serve += [f"--set=model={MODEL}", "--set=data.shape=[1,28,28]"]
    join = ["join", address, "--data=north", "--share-samples", f"--model={MODEL}"]
    store = RunFolder(Path("run")).store
    for _ in range(2):
        done = store.load().rounds_done if store.path.exists() else 0
        coordinator, client = launch(*serve), launch(*join, "--state=state")
        eventually(lambda done=done: store.path.exists() and store.load().rounds_done > done)
        # Killed between two heartbeats, it would be waited for until it had been silent for long.
        Path("hold").touch()
        eventually(Path("holding").exists)
        time.sleep(0.3)
        client.kill()
        for marker in ("hold", "holding"):
            Path(marker).unlink()
        output = coordinator.finish(code=1)
        assert "north: nothing within federation.round_timeout (3s)" in output
        assert "first run: fedgant stop run" in output
    done = store.load().rounds_done
    assert f"ends with round {done}," in fedgant("stop", "run")
    launch("score", "run").finish()
    assert json.loads(fedgant("status", "run", "--json"))["phase"] == "done"
    assert "Verified" in launch("verify", "run", "--receipt=state").finish()


def test_a_failed_run_that_is_still_served_says_how_to_go_on(launch):
    flags = "--listen=127.0.0.1:0", "--set=audition.timeout=0.1", "--keep-serving"
    serve = launch("serve", "my config.yaml", "--out=run", *flags)
    await_output(serve, "Still serving")
    assert "The same command tries again from here" in serve.output


@pytest.mark.parametrize(
    ("last", "address", "expected"),
    [
        (None, "gpu.example:443", "--listen 0.0.0.0:443"),
        (None, "[2001:db8::1]:7", "--listen '[::]:7'"),
        ({"listen": "127.0.0.1:50051"}, "gpu.example:7", "--listen 0.0.0.0:7"),
        ({"listen": "0.0.0.0:50051"}, "forward.example:7", "--listen 0.0.0.0:50051"),
        ({"listen": "0.0.0.0:7", "insecure": True}, "gpu.example:7", "--listen 0.0.0.0:7"),
        (
            {"listen": "127.0.0.1:5", "insecure": True},
            "gpu.example:7",
            "--listen 127.0.0.1:5 --insecure --listen-tls 0.0.0.0:7",
        ),
    ],
)
def test_the_serve_line_listens_where_the_invite_leads(last, address, expected, capsys):
    """Nothing is dialled here."""
    if last:
        Path("run/state").mkdir(parents=True)
        note = ServeCommand(directory=str(Path.cwd()), arguments=(), **last)
        note.write(RunFolder(Path("run")).serving)
    write_invite(Path("run"), InviteOptions("a", Address.parse(address), None, False, None, None))
    assert printed(capsys.readouterr().out, "serve") == f"serve --out run {expected}"


@pytest.mark.parametrize(
    ("listen", "insecure", "trust"),
    [
        ("127.0.0.1:0", False, "anyone-until-invites"),
        ("0.0.0.0:0", False, "invited"),
        ("0.0.0.0:0", True, "anyone"),
    ],
)
def test_beyond_loopback_the_default_is_tls(listen, insecure, trust):
    assert plan_listeners(ListenOptions(listen, insecure)).addresses == [
        (Address.parse(listen), trust)
    ]


def test_stop_now_drops_a_round_that_nobody_will_finish():
    with coordinator({"federation.clients": 1, "federation.rounds": 9}) as served:
        a = served.seat("a")
        first = a.await_task("TRAIN", 1)
        a.push(first, a.filled(first, 0.001))
        a.await_task("TRAIN", 2)
        stop_run(Path("run"), at_once=False)
        eventually(lambda: served.status().total_rounds == 2)
        assert served.status().phase == "training"
        stop_run(Path("run"), at_once=True)
        a.await_task("COLLECT")
        assert len(served.status().rounds) == 1


def test_an_invite_that_would_ruin_a_run_is_refused():
    watcher = InviteOptions("eye", Address("localhost", 7), None, True, None, None)
    with coordinator(trust="anyone-until-invites") as served:
        served.seat("a")
        with pytest.raises(InputError, match="would shut out a"):
            write_invite(Path("run"), watcher)
    ServeCommand(directory=".", arguments=(), listen=None).write(served.folder.serving)
    with pytest.raises(InputError, match="belongs to `fedgant run`"):
        write_invite(Path("run"), watcher)
    with pytest.raises(InputError, match="no run in runs yet"):
        write_invite(Path("runs"), watcher)
    assert not list(Path().rglob("invites.json"))


def test_revoke_says_that_a_seat_is_given_up_even_before_the_run_has_started():
    fedgant("invite", "run", "nrth", "--address=localhost:7")
    assert "Round 1 will not wait for it" in fedgant("revoke", "run", "nrth")
