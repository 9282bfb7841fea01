"""One small run whose processes are started again whenever they are killed."""

import csv
import json
import re
import signal
import socket
import time
from collections import Counter, defaultdict

from benchmarks.faults.processes import Command
from fedgant.common.documents.statement import Signed
from fedgant.common.files import file_sha256
from fedgant.common.wire.network import Address
from fedgant.server.access.invites import invite
from fedgant.server.audit.receipts import read_receipt
from fedgant.server.logic import events
from fedgant.server.storage.folders import RunFolder

PATIENCE = 600


class Trial:
    """Its clients have invites, and train on shards."""

    operator = None
    """The operator's command that is under way, if there is one."""

    def __init__(self, folder, settings, prepare=None, join_flags=()):
        folder.mkdir(parents=True)
        self.folder, self.run = folder, RunFolder(folder / "run")
        self.rounds, self._is_private = settings["federation.rounds"], "privacy.epsilon" in settings
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.address = Address(*probe.getsockname())
        flags = [f"--set={key}={value}" for key, value in settings.items()]
        serve = ["serve", "--out=run", f"--listen={self.address}", "--device=cpu", *flags]
        self.coordinator, self.clients = Command(folder, "coordinator", serve, prepare), []
        for name in self._names(settings):
            join = ["join", *self._admit(name), f"--state={name}", "--device=cpu", *join_flags]
            self.clients.append(Command(folder, name, join, prepare))
        self.commands = [self.coordinator, *self.clients]

    def _names(self, settings):
        return "abcdefgh"[: settings["federation.clients"]]

    def _admit(self, name, address=None):
        """Gives the arguments with which that client joins."""
        file = self.folder / f"{name}.invite"
        invite(self.run, name, "client", address or self.address, file, None)
        return [file.name]

    def history(self):
        return self.run.store.read()[1] if self.run.holds_run else []

    def play(self, meddle=lambda: None):
        """`meddle` is called every few milliseconds, and may kill any of the processes."""
        deadline = time.monotonic() + PATIENCE
        try:
            for command in self.commands:
                command.start()
            while self._keep_going():
                if time.monotonic() > deadline:
                    raise AssertionError(f"The run in {self.folder} is stuck.")
                meddle()
                time.sleep(0.005)
        finally:
            for command in self.commands:
                command.kill()
        return self

    def _keep_going(self):
        for command in self.commands:
            # Read once, since the process may die between two looks.
            if (code := command.code) == -signal.SIGKILL:
                self._check_nothing_is_lost()
                if not self._had_finished(command):
                    command.start()
            elif code and not self._is_revoked(command):
                raise AssertionError(f"{command.log} ends with {code}:\n{command.output}")
        return self.coordinator.code is None or not self._had_finished(self.coordinator)

    def _had_finished(self, command):
        if not self.run.holds_run:
            return False
        state = self.run.store.load()
        return state.finished or command.title in state.collected

    def _is_revoked(self, command):
        return self.run.holds_run and command.title in self.run.store.load().revoked

    def resumed_transfers(self):
        """How many uploads and downloads went on from the middle of a file."""
        logs = "".join(client.output for client in self.clients)
        return Counter(re.findall(r"Resuming an? (upload|download) at byte", logs))

    def acknowledged(self):
        """Each (client, round) for which a client was told that its diff counts."""
        told = r"round=(\d+) client=(\w+) .*the coordinator has the diff"
        logs = "".join(client.output for client in self.clients)
        return {(name, int(number)) for number, name in re.findall(told, logs)}

    def accepted(self):
        return [e for e in self.history() if isinstance(e, events.DiffAccepted)]

    def _check_nothing_is_lost(self):
        # Before any restart, since a client that trained again would hide the loss.
        acknowledged = self.acknowledged()
        if lost := acknowledged - {(event.name, event.round) for event in self.accepted()}:
            raise AssertionError(f"{self.folder} has lost acknowledged diffs: {lost}")

    def differences(self, undisturbed):
        """What sets this run's outcome apart from that of a run that nobody meddled with."""
        mine, theirs = self._outcome(), undisturbed._outcome()
        found = [key for key in mine if mine[key] != theirs[key]]
        if max(mine["diffs"].values()) > 1:
            found.append("a diff counted twice")
        if any(self._unsigned(c) for c in self.clients if not self._is_revoked(c)):
            found.append("a gap in a receipt")
        # A revoked client keeps the part of a cut download, since it may be let back in.
        ended = [self.folder / c.title for c in self.clients if not self._is_revoked(c)]
        if any(list(folder.rglob("*.partial")) for folder in (self.run.path, *ended)):
            found.append("litter")
        if any("Traceback" in command.output for command in self.commands):
            found.append("a traceback")
        if self._is_private and any(len(files) > 1 for files in self._sent().values()):
            found.append("noise drawn twice")
        return found

    def verify(self, *flags):
        """What `fedgant verify` says against the run and its receipts, if anything."""
        receipts = [f"--receipt={client.title}" for client in self.clients]
        command = Command(self.folder, "verify", ["verify", "run", *receipts, *flags]).start()
        try:
            command.finish()
        except AssertionError:
            return [command.output]
        return []

    def _unsigned(self, client):
        """The hashes of the report and of the client's stored files that its receipt lacks."""
        own = (e.model_dump() for e in self.history() if getattr(e, "name", None) == client.title)
        files = {
            (event.get("diff") or event.get("sums") or event).get("file")
            for event in own
            if event["kind"] != "masking-answered"
        }
        signed = map(Signed.read, read_receipt(self.folder / client.title).signed)
        return {*files, file_sha256(self.run.report)} - {None, *(one.sha256 for one in signed)}

    def _sent(self):
        """The hashes of all that a client has begun to send as one file, by its own log."""
        hashes = defaultdict(set)
        for client in self.clients:
            with (self.folder / client.title / "sent.log").open() as log:
                for line in csv.DictReader(log, delimiter="\t", quoting=csv.QUOTE_NONE):
                    if '"size"' in line["fields"] or '"counts"' in line["fields"]:
                        what = line["what"].removesuffix(" (again)")
                        hashes[client.title, what].add(line["sha256"])
        return hashes

    def _outcome(self):
        report = json.loads(self.run.report.read_text())
        retraining = self.run.store.load().retraining
        is_masked = report["settings"]["privacy"]["secure_aggregation"]
        copies = [self.folder / client.title / "model.safetensors" for client in self.clients]
        attendance = {
            "reporters": [round_["reported"] for round_ in report["rounds"]],
            "amendments": [
                (one["changes"], one["revoked"]) for one in report.get("amendments", ())
            ],
            "paid": [client["share"] is not None for client in report["clients"]],
            "tested": [sorted(round_["held_out_by_site"]) for round_ in report["rounds"]],
            # A masked or noisy diff is random.
            "diffs": Counter(
                (
                    e.name,
                    e.round,
                    None if self._is_private or (is_masked and e.round) else e.diff.file,
                )
                for e in self.accepted()
            ),
        }
        if self._is_private:
            # No two private runs end alike.
            same = [
                copy.exists() and copy.read_bytes() == self.run.model.read_bytes()
                for copy in copies
            ]
            return attendance | {"clients' models": same}
        return attendance | {
            "model": self.run.model.read_bytes(),
            "clients' models": [copy.exists() and copy.read_bytes() for copy in copies],
            "scores": report["clients"],
            "evaluation": report["evaluation"],
            "held-out figures": [round_["held_out_by_site"] for round_ in report["rounds"]],
            "retrained": [(b.file, b.files) for b in retraining.tested] if retraining else None,
        }
