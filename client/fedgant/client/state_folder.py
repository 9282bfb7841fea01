"""What a client must not lose: a diff that is not yet acknowledged, its receipt and results."""

import hashlib
import json
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import TypeAdapter, ValidationError

from fedgant.common.documents.receipt import Receipt
from fedgant.common.documents.receipt_file import ReceiptWriter, load_receipt
from fedgant.common.errors import FedgantError, InputError
from fedgant.common.files import (
    Content,
    exclusive,
    file_sha256,
    open_to_overwrite,
    read_in_pieces,
    sha256,
    sync_folder,
    write_atomically,
)
from fedgant.common.names import file_stem
from fedgant.common.wire.resume_note import ResumeNote
from fedgant.proto import coordinator_pb2 as pb

if TYPE_CHECKING:
    # It loads torch, which the dashboard does without when it looks for a state folder.
    from fedgant.client.collecting import PulledReport

DEFAULT_PARENT = Path("fedgant-client")

_MODEL, _REPORT, _RECEIPT = "model.safetensors", "report.json", "receipt.json"
_NOTE = TypeAdapter(tuple[list[object], str, list[float], float])


class DamagedDiffError(FedgantError):
    """A diff has changed on the disk since it was made."""


@dataclass(frozen=True)
class Outgoing:
    """A diff that is saved and ready to send, with the figures that go with it."""

    diff: Path
    sha256: str
    epoch_losses: list[float]
    base_accuracy: float

    def check(self) -> None:
        if not _has_hash(self.diff, self.sha256):
            raise DamagedDiffError(f"{self.diff} is damaged")


def _has_hash(file: Path, digest: str) -> bool:
    with suppress(OSError):
        return file_sha256(file) == digest
    return False


def _write_over(path: Path, pieces: Iterable[bytes | memoryview]) -> str:
    digest = hashlib.sha256()
    with open_to_overwrite(path) as file:
        for piece in pieces:
            digest.update(piece)
            file.write(piece)
        file.truncate()
    return digest.hexdigest()


def default_run_path(run_id: str, parent: Path | None = None) -> Path:
    return (parent or DEFAULT_PARENT) / (file_stem(run_id) or "run")


def default_state_path(run_id: str, name: str, parent: Path | None = None) -> Path:
    return (
        default_run_path(run_id, parent)
        / f"{file_stem(name) or 'client'}-{sha256(name.encode())[:6]}"
    )


def default_state_paths(name: str, parent: Path | None = None) -> list[Path]:
    """Where this client's state would be, in each run that has a folder."""
    runs = sorted((parent or DEFAULT_PARENT).glob("*/"))
    return [default_state_path(run.name, name, parent) for run in runs]


def has_results(path: Path, name: str, key: str) -> bool:
    """Whether a state folder has all that this client gets from the run with this signing key."""
    with suppress(OSError, ValueError):
        receipt = load_receipt(path / _RECEIPT)
        is_whole = (path / _MODEL).exists() and file_sha256(path / _REPORT) == receipt.report_sha256
        return is_whole and (receipt.name, receipt.key) == (name, key)
    return False


class StateFolder:
    """The folder in which a client keeps what must survive a restart, and its results."""

    def __init__(
        self, path: Path, run_id: str, keeps_copies: bool = True, shows_receipt: bool = False
    ) -> None:
        self.path = path
        self._keeps_copies = keeps_copies
        self._run_id = run_id
        self._owner = path / "run-id"
        self._secret = path / "secret"
        self.pulled = path / "pulled-model"
        self.correction = path / "pulled-correction"
        self.changes = path / "pulled-changes"
        self.pulled_report = path / "pulled-report"
        self._unsent = path / "unsent-diff"
        self._masked = path / "masked-diff"
        self._audition = path / "audition-diff"
        self.audition_logits = path / "audition-logits"
        self._unsent_note = path / "unsent.json"
        self._model = path / _MODEL
        self._report = path / _REPORT
        self._signature = path / "report.sig"
        self._receipt = path / _RECEIPT
        self._receipt_writer = ReceiptWriter(self._receipt, secret=not shows_receipt)

    @property
    def _copies(self) -> list[Path]:
        solos = self.path.glob("solo-diff-*")
        return [self._masked, self._unsent, self._audition, self.pulled, *solos]

    @contextmanager
    def claimed(self) -> Iterator["StateFolder"]:
        with exclusive(self.path / "lock", self.path, "client", "--state"):
            is_ours = self._owner.exists() and self._owner.read_bytes() == self._run_id.encode()
            if not is_ours and (self._model.exists() or self._report.exists()):
                raise InputError(
                    f"{self.path} holds another run's results. Choose another --state."
                )
            if not is_ours:
                # A request names the file that was last pulled, and those are another run's.
                for file in (self.pulled, self.correction, self.changes, self.pulled_report):
                    ResumeNote(file).drop()
            write_atomically(self._owner, self._run_id.encode())
            try:
                yield self
            finally:
                # The log has it all, and an error here would hide the client's own.
                with suppress(OSError):
                    self._receipt_writer.close()

    def ticket(self, name: str | None) -> str:
        """Derives the ticket that identifies this client's calls.

        It is the same after a restart, so the coordinator need not wait for the old process to time
        out.
        """
        if not self._secret.exists():
            write_atomically(self._secret, secrets.token_hex(16).encode(), secret=True)
        return sha256(self._secret.read_bytes() + json.dumps([self._run_id, name]).encode())

    def open_receipt(self, name: str, terms: str) -> Receipt:
        """Starts a receipt, or continues the one from before a restart for this run and name."""
        receipt = Receipt(
            run_id=self._run_id, name=name, terms=terms, terms_sha256=sha256(terms.encode())
        )
        if self._receipt.exists():
            try:
                kept = load_receipt(self._receipt)
            except ValueError:
                kept = None
            if not kept or sha256(kept.terms.encode()) != kept.terms_sha256:
                raise InputError(f"{self._receipt} is damaged. Move it away, and rejoin.")
            if (kept.run_id, kept.name) == (self._run_id, name):
                receipt = kept
        if receipt.terms != terms:
            raise FedgantError(
                "The coordinator's settings have changed since this client joined, and they are "
                f"meant to be fixed. The first ones are in {self._receipt}."
            )
        self.save_receipt(receipt)
        return receipt

    def save_receipt(self, receipt: Receipt) -> None:
        self._receipt_writer.save(receipt)

    def save_signature(self, line: str) -> None:
        """Saves the coordinator's statement on the report. The receipt has it too."""
        write_atomically(self._signature, f"{line}\n".encode())

    def hold_unsent(
        self,
        name: str,
        task: pb.Task,
        diff: Iterable[bytes | memoryview],
        epoch_losses: list[float],
        base_accuracy: float,
    ) -> Outgoing:
        """Saves a diff until it is acknowledged, so that a restart need not train again.

        The note has the hash by which a half-written diff is detected. So neither waits for the
        disk: what a power cut loses is trained again.
        """
        path = self._diff_file(task)
        figures = _write_over(path, diff), epoch_losses, base_accuracy
        note = json.dumps([self._purpose(name, task), *figures])
        write_atomically(self._unsent_note, note.encode(), secret=True, durable=False)
        return Outgoing(path, *figures)

    def hold_masked(self, masked: Iterable[bytes | memoryview]) -> Outgoing:
        """It needs no note, since masking the same diff again gives the same bytes."""
        return Outgoing(self._masked, _write_over(self._masked, masked), [], 0)

    def find_unsent(self, name: str, task: pb.Task) -> Outgoing | None:
        try:
            purpose, digest, losses, accuracy = _NOTE.validate_json(self._unsent_note.read_bytes())
            if purpose == self._purpose(name, task) and _has_hash(self._diff_file(task), digest):
                return Outgoing(self._diff_file(task), digest, losses, accuracy)
        except (FileNotFoundError, ValidationError):
            pass  # Training again gives the same diff.
        return None

    def find_copy(self, digest: str, with_round_diff: bool = True) -> Path | None:
        """The file with this hash, if it is the pulled model or a diff that is still here."""
        files = (file for file in self._copies if with_round_diff or file != self._unsent)
        return next((file for file in files if _has_hash(file, digest)), None)

    def has_pulled(self, digest: str) -> bool:
        return _has_hash(self.pulled, digest)

    def drop_unsent(self) -> None:
        self._unsent_note.unlink(missing_ok=True)

    def free_space(self) -> None:
        """Deletes the pulled model and the diffs, unless they are kept as copies.

        A busy client does not call this, since writing over its files is faster.
        """
        self.drop_unsent()
        copies = () if self._keeps_copies else self._copies
        for file in (self.correction, self.changes, self.pulled_report, *copies):
            ResumeNote(file).drop()
            file.unlink(missing_ok=True)

    def save_results(self, report: "PulledReport", own_model: Content | None = None) -> None:
        """Saves the report and the final model, which is the site's own or the one last pulled."""
        write_atomically(self._model, own_model or read_in_pieces(self.pulled), bool(own_model))
        self._save_report(report)
        self.audition_logits.unlink(missing_ok=True)
        self._keeps_copies = False
        self.free_space()

    def _save_report(self, report: "PulledReport") -> None:
        """In a crowd it is one file with many names, since a thousand would take gigabytes."""
        if report.saved_at and not self._keeps_copies:
            # Not every file system has links, and a restarted client may have the file already.
            with suppress(OSError):
                self._report.hardlink_to(report.saved_at)
                sync_folder(self.path)
                return
        write_atomically(self._report, report.content)
        report.saved_at = self._report

    def _diff_file(self, task: pb.Task) -> Path:
        if self._keeps_copies and task.kind == pb.Task.SOLO:
            return self.path / f"solo-diff-{task.fold + 1}"
        is_kept_apart = self._keeps_copies and task.kind == pb.Task.AUDITION
        return self._audition if is_kept_apart else self._unsent

    def _purpose(self, name: str, task: pb.Task) -> list[object]:
        is_retraining = task.kind == pb.Task.SOLO or task.bundle
        step = [task.kind, task.fold, task.bundle] if is_retraining else []
        return [self._run_id, name, task.round, task.model, *step]
