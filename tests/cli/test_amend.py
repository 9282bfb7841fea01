"""A real run that loses a client and is amended, and a coordinator that then forges its record."""

import contextlib
import json
import re
import shlex
import shutil
import time
from pathlib import Path

import openpyxl
import pytest
import torch

from fedgant.cli.verify import verify_folder
from fedgant.common.errors import FedgantError
from fedgant.common.files import file_sha256
from fedgant.server.presentation.comparison import differing_settings, read_run
from fedgant.server.storage.folders import RunFolder
from support.commands import await_output, eventually, fedgant, flags, forked, free_port
from support.forgery import editing, forge_a_run_to_match, report_of

RUN, RECORD = Path("run"), Path("run/evidence/record.json")
MODEL, LOST = "support.models:held_in_training", "<b>=west"
SETTINGS = {
    "model": MODEL,
    "data.limit": 240,
    "data.partition": "iid",
    "federation.clients": 3,
    "federation.rounds": 1,
    "federation.quorum": 3,
    "training.lr_schedule": "cosine",
    "evaluation.holdout": 0.2,
    "audition.epochs": 2,
    "scoring.budget": 900,
    "scoring.gant.steps": 2,
}
TOLD = [
    "Before round 1, the operator raised the number of rounds from 1 to 2.",
    "In round 1, the operator lowered the time for a round from 1h to 0.2s.",
    "In round 1, the operator lowered the quorum from 3 to 2.",
    f"In round 1, the operator shut out {LOST}.",
    "In round 1, the operator raised the time for a round from 0.2s to 1h and raised the number of "
    "rounds from 2 to 3.",
]


@pytest.fixture(scope="module")
def amended(tmp_path_factory):
    """Gives its folder, and all that each command printed."""
    with (
        contextlib.chdir(folder := tmp_path_factory.mktemp("amended")),
        contextlib.ExitStack() as s,
    ):
        address, store, said = f"127.0.0.1:{free_port()}", RunFolder(RUN).store, {}

        def start(title, *arguments, within=folder):
            s.callback((command := forked(within, title, [*arguments, "--device=cpu"])).kill)
            return command

        def serve(title, changes):
            return start(title, "serve", "--out=run", f"--listen={address}", *flags(changes))

        def join(name, state, within=folder):
            options = f"--name={name}", f"--state={folder / state}", f"--model={MODEL}"
            return start(name[-4:], "join", address, *options, within=within)

        first = serve("failing", SETTINGS)
        lost = join(LOST, "run/clients/3")
        await_output(lost, "Waiting for round 1")
        # Killed between two heartbeats, it would be waited for until it had been silent for long.
        time.sleep(0.3)
        lost.kill()
        fedgant("amend", "run", "--set=federation.rounds=2")
        clients = [join("north", "run/clients/1"), join("east", "run/clients/2")]
        eventually(lambda: (rounds := store.load().rounds) and len(rounds[0].diffs) == 2)
        said["status"] = fedgant("status", address, "--json")
        fedgant("amend", "run", "--set=federation.round_timeout=0.2")
        said["failure"] = first.finish(code=1)
        for client in clients:
            client.finish(code=1)
        for line in re.findall(
            r"(?:fewer clients|for good), \w+ run: fedgant (.*)", said["failure"]
        ):
            fedgant(*shlex.split(line))
        fedgant("amend", "run", "--set=federation.rounds=3", "--set=federation.round_timeout=1h")
        said["folder"] = fedgant("status", "run")
        # Its config has one value as amended, and the others as they began.
        second = serve("resumed", SETTINGS | {"federation.rounds": 3})
        clients = [join("north", "run/clients/1"), join("east", "run/clients/2")]
        said |= {"serve": second.finish(), "north": clients[0].finish()}
        clients[1].finish()
    return folder, said


@pytest.fixture
def said(amended):
    shutil.copytree(amended[0] / RUN, RUN)
    yield amended[1]
    torch.set_num_threads(1)


def verify(*receipts):
    verify_folder(RUN, [RUN / "clients" / str(number) for number in receipts], None)


def test_a_run_that_lost_its_quorum_is_amended_and_finishes(said, capsys):
    report = report_of(RUN)
    assert [r["reported"] for r in report["rounds"]] == [["east", "north"]] * 3
    assert all(r["held_out_by_site"].keys() == {"east", "north"} for r in report["rounds"])
    assert "Round 3/3  epoch" in said["north"]
    assert [report["settings"]["federation"][key] for key in ("rounds", "quorum")] == [1, 3]
    verify(1, 2, 3)
    output = capsys.readouterr().out
    assert "The receipt of north agrees. It covers the terms, 5 of the 5 amendments" in output
    assert f"That {LOST} had to be shut out of rounds 1, 2 and 3." in output
    assert all(line in output for line in TOLD)


def test_each_amendment_shows_everywhere(said):
    report = report_of(RUN)
    for text in (said["folder"], said["serve"], said["north"], report["notes"][0]):
        assert [line for line in TOLD if line not in text] == []
    status = json.loads(said["status"])
    assert (status["total_rounds"], status["amendments"]) == (2, report["amendments"][:1])
    assert report["amendments"][2]["changes"] == [
        {"key": "federation.quorum", "before": 3, "after": 2}
    ]
    receipt = json.loads((RUN / "clients/1/receipt.json").read_text())
    assert receipt["amendments"] == report["amendments"]
    (lost,) = (client for client in report["clients"] if client["name"] == LOST)
    assert "100% of its contribution would count, and not 0%" in lost["flags"][-1]
    page = (RUN / "report.html").read_text()
    assert "the operator shut out <bdi>&lt;b&gt;=west</bdi>." in page
    assert LOST not in page
    rows = [*openpyxl.load_workbook(RUN / "report.xlsx")["Amendments"].values][1:]
    assert [*dict.fromkeys(row[1] for row in rows)] == TOLD
    assert [row[2:] for row in rows[2:4]] == [
        ("federation.quorum", 3, 2, None),
        (None, None, None, LOST),
    ]


def test_compare_goes_by_the_settings_as_amended(said):
    shutil.copytree(RUN, "as-begun", ignore=shutil.ignore_patterns("state"))
    with editing("as-begun/report.json") as report:
        del report["amendments"]
    assert differing_settings([read_run(RUN), read_run(Path("as-begun"))]) == {
        "federation.rounds": ["3", "1"],
        "federation.quorum": ["2", "3"],
    }


def first(events, kind, **fields):
    return next(e for e in events if e["kind"] == kind and fields.items() <= e.items())


def insert(events, after, **event):
    events.insert(events.index(after) + 1, event | {"at": 0})


def amending(values, after="round-opened"):
    return lambda events: insert(
        events, first(events, after), kind="settings-amended", values=values
    )


def dropped_revocation(events):
    events.remove(first(events, "client-revoked"))


def dropped_deadline(events):
    events.remove(first(events, "settings-amended", values={"federation.round_timeout": 0.2}))
    del [e for e in events if e["kind"] == "settings-amended"][-1]["values"][
        "federation.round_timeout"
    ]


def dropped_rounds(events):
    del [e for e in events if e["kind"] == "settings-amended"][-1]["values"]["federation.rounds"]


def softened_deadline(events):
    cut = first(events, "settings-amended", values={"federation.round_timeout": 0.2})
    cut["values"]["federation.round_timeout"] = 3000


def backdated_revocation(events):
    events.remove(revocation := first(events, "client-revoked"))
    insert(events, first(events, "run-failed"), **revocation)


def invented_at_the_end(events):
    last = [event for event in events if event["kind"] == "round-opened"][-1]
    insert(events, last, kind="settings-amended", values={"federation.round_timeout": 7200})


def revocation_of_one_that_went_on(events):
    insert(events, first(events, "round-opened"), kind="client-revoked", name="north")


def rounds_past_a_clients_limit(events):
    for joining in (e for e in events if e["kind"] == "client-joined" and e["name"] == "east"):
        joining["max_rounds"] = 2


FORGERIES = {
    dropped_revocation: "The record lacks what north was told: In round 1, the operator shut out",
    dropped_deadline: "The record lacks what north was told: .* from 1h to 0.2s",
    softened_deadline: "The record lacks what north was told: .* from 1h to 0.2s",
    backdated_revocation: "The record lacks what north was told",
    invented_at_the_end: "The record has what north was never told: In round 3",
    dropped_rounds: "round 3 opens, and the run has 2",
    revocation_of_one_that_went_on: "north takes part while it is shut out",
    rounds_past_a_clients_limit: "could not take. federation.rounds: --max-rounds is 2 at east",
    amending({"federation.clients": 9}): "could not take. federation.clients: the data is split",
    amending({"audition.timeout": 1}): "could not take. audition.timeout: round 1 has begun",
    amending({"federation.quorum": 3}): "an amendment that changes nothing",
}


@pytest.mark.parametrize("forge", FORGERIES)
def test_a_forged_amendment_is_refused(said, forge):
    with editing(RECORD) as record:
        forge(record["events"])
    forge_a_run_to_match(RUN)
    with pytest.raises(FedgantError, match=FORGERIES[forge]):
        verify(1)


def test_an_amendment_of_pay_or_one_left_out_of_the_report_is_refused(said):
    honest = RECORD.read_bytes()
    for words, forge in {
        "scoring.budget decides pay": lambda r: amending({"scoring.budget": 1})(r["events"]),
        "has amendments, and claims to be older": lambda r: r["added_fields"].remove("amendments"),
    }.items():
        RECORD.write_bytes(honest)
        with editing(RECORD) as record:
            forge(record)
        with editing(RUN / "report.json") as report:
            report.pop("amendments", None)
            report["files"]["evidence/record.json"] = file_sha256(RECORD)
        with pytest.raises(FedgantError, match=words):
            verify()
