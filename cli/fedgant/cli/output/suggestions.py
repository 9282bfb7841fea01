"""Command lines for a user to copy."""

import shlex
from collections.abc import Iterator
from pathlib import Path

from fedgant.common.config.settings import Settings
from fedgant.common.config.user_code import is_factory
from fedgant.common.documents.amendment import AUDITION_TIMEOUT, QUORUM, ROUND_TIMEOUT
from fedgant.common.wire.network import Address
from fedgant.server.logic.amendable import Values
from fedgant.server.logic.attendance import Attendance
from fedgant.server.logic.state import State
from fedgant.server.storage.lookup import amend_words
from fedgant.server.storage.serve_command import ServeCommand


def as_argument(path: Path) -> str:
    return f"./{path}" if str(path).startswith("-") else str(path)


def join_choices(settings: Settings | None) -> str:
    """What a client may add to its join line, and what that line allows beyond the obvious."""
    if not settings or settings.data.name != "custom":
        return ""
    sentences = []
    if settings.scoring.evidence == "any":
        sentences.append(
            "A client that may share a few images adds --share-samples. One that may not even send "
            "a private summary adds --max-epsilon 0. The choice is fixed once it has joined."
        )
    if _has_unmasked_audition(settings):
        sentences.append(
            "--share-models lets the coordinator read a model trained on that client's data "
            "alone, which the scores need. Secure aggregation hides only the rounds' diffs."
        )
    return " ".join(sentences)


def _has_unmasked_audition(settings: Settings) -> bool:
    privacy = settings.privacy
    return privacy.secure_aggregation and settings.scoring.has_auditions and not privacy.epsilon


def amend_line(folder: Path, values: Values) -> str:
    return shlex.join(["fedgant", "amend", as_argument(folder), *amend_words(values)])


def ways_on(folder: Path, state: State, attendance: Attendance) -> Iterator[str]:
    """The commands that would let a failed run go on, when it is resumed."""
    settings, round_ = state.settings, state.open_round
    if not state.rounds:
        key, timeout = AUDITION_TIMEOUT, settings.audition.timeout
        have, silent = attendance.members(state), []
    elif state.has_all_rounds or (round_ and round_.stage == "training"):
        key, timeout = ROUND_TIMEOUT, settings.federation.round_timeout
        have = len(round_.answered) if round_ else 0
        silent = [name for name in round_.picked if round_.awaits(name)] if round_ else []
        silent = [name for name in silent if not attendance.is_revoked(name)]
    else:
        return
    if have and not settings.privacy.secure_aggregation:
        yield f"To go on with fewer clients, first run: {amend_line(folder, {QUORUM: have})}"
        if silent:
            name = ["--", silent[0]] if silent[0].startswith("-") else [silent[0]]
            revoke = shlex.join(["fedgant", "revoke", as_argument(folder), *name])
            yield f"To wait no more for a client that is gone for good, also run: {revoke}"
    if silent or not round_:
        yield f"To give the clients more time, first run: {amend_line(folder, {key: 2 * timeout})}"


def join_line(target: str, settings: Settings | None, data_root: Path | None = None) -> str:
    """Makes the `fedgant join` command line for a run's clients.

    `data_root` is for a client on this machine. PATH and DIR are the client's to fill in.
    """
    words = ["fedgant", "join", target]
    if not settings:
        return shlex.join(words)
    data = settings.data
    is_own = data.name == "custom"
    if is_own and not data.train:
        words += ["--data", "PATH"]
    elif data_root or is_own:
        words += ["--data-root", str(data_root or "DIR")]
    # Under `any`, a pasted line must not consent to more than the run needs.
    if is_own and settings.scoring.evidence == "samples":
        words += ["--share-samples"]
    if is_own and settings.scoring.evidence == "private":
        words += ["--max-epsilon", str(settings.scoring.epsilon)]
    if settings.privacy.secure_aggregation:
        words += ["--require-secure-aggregation"]
    if is_own and (settings.scoring.retrains or _has_unmasked_audition(settings)):
        words += ["--share-models"]
    if is_own and not data.train and settings.needs_validation:
        words += ["--validation", "HELD_OUT"]
    if is_factory(settings.model):
        words += ["--model", settings.model]
    return shlex.join(words)


def serve_line(folder: Path, note: ServeCommand) -> str:
    is_elsewhere = Path(note.directory) != Path.cwd()
    out = as_argument(folder.absolute() if is_elsewhere else folder)
    words = ["fedgant", "serve", *note.arguments, "--out", out, "--listen", str(note.listen)]
    words += ["--insecure"] if note.insecure else []
    words += ["--listen-tls", note.listen_tls] if note.listen_tls else []
    words += (
        ["--tls-cert", note.tls_cert, "--tls-key", note.tls_key]
        if note.tls_cert and note.tls_key
        else []
    )
    return (f"cd {shlex.quote(note.directory)} && " if is_elsewhere else "") + shlex.join(words)


def invite_line(folder: Path, listening_on: Address) -> str:
    address = f"HOST:{listening_on.port}" if listening_on.is_wildcard else str(listening_on)
    return shlex.join(["fedgant", "invite", as_argument(folder), "NAME", "--address", address])
