"""`fedgant invite`, `renew` and `revoke`, and what they tell the operator to type next."""

import shlex
import time
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from fedgant.cli.amend import say_what_it_costs, shut_out, warn_of_lost_quorum
from fedgant.cli.output.suggestions import as_argument, join_choices, join_line, serve_line
from fedgant.cli.output.terminal import say
from fedgant.common.config.loader import load_settings
from fedgant.common.config.settings import Settings
from fedgant.common.errors import InputError
from fedgant.common.expiry import Expiry
from fedgant.common.files import sha256
from fedgant.common.names import file_stem
from fedgant.common.text import counted, listed
from fedgant.common.wire.invite import SUFFIX, Role
from fedgant.common.wire.network import Address
from fedgant.server.access import invites
from fedgant.server.access.signing import run_fingerprint
from fedgant.server.logic.state import State
from fedgant.server.storage.folders import RunFolder
from fedgant.server.storage.lookup import folder_to_manage
from fedgant.server.storage.serve_command import ServeCommand

_TURN_TO_TLS_SECONDS = 0.5
"""A loopback listener needs this long to notice the first invite."""


@dataclass(frozen=True)
class InviteOptions:
    name: str
    address: Address
    output: Path | None
    read_only: bool
    config: Path | None
    tls_ca: str | None
    expires: datetime | None = None
    upstream: Address | None = None


def write_invite(path: Path, options: InviteOptions) -> None:
    folder, name = folder_to_manage(path), options.name
    state = folder.store.load() if folder.holds_run else None
    note, is_live = ServeCommand.read(folder.serving), bool(folder.is_in_use())
    if state:
        _check_invitable(folder, state, note, options)
    settings = state.settings if state else None
    if options.config and not state:
        settings = load_settings(options.config)
    output = options.output or _default_output(name)
    is_first = not folder.invite_list.invitees()
    role: Role = "watcher" if options.read_only else "client"
    invites.invite(
        folder,
        name,
        role,
        options.address,
        output,
        options.tls_ca,
        options.expires,
        options.upstream,
    )
    if is_live and is_first:
        time.sleep(_TURN_TO_TLS_SECONDS)
    say(f"Wrote {output}, for {folder.path}. Send it privately: whoever has it can act as {name}.")
    if options.expires:
        expiry = Expiry.of(options.expires)
        say(expiry.with_fix(name) if options.read_only else expiry.with_cost(name))
    say(f"It pins the run's signing key, {run_fingerprint(folder)}")
    if state and not options.read_only:
        _warn_about_seats(folder, state, note, name)
    _explain_serving(folder, note, is_live, options)
    _explain_joining(output, settings, options)


def _check_invitable(
    folder: RunFolder, state: State, note: ServeCommand | None, options: InviteOptions
) -> None:
    if note and not note.listen:
        raise InputError(
            f"{folder.path} belongs to `fedgant run`, which takes only its own clients. Start a "
            "run for remote ones with `fedgant serve`."
        )
    if state.finished and not folder.is_in_use():
        raise InputError(
            f"The run in {folder.path} is finished. Name a new folder or, to hand out its results, "
            "first serve it with --keep-serving."
        )
    if options.read_only and options.name in state.clients:
        raise InputError(f"{options.name} is a client of this run. Choose another name to watch.")
    if (
        options.read_only
        and not state.scores
        and (uninvited := _uninvited_clients(folder, state, note))
    ):
        raise InputError(
            f"A run with invites takes nobody without one, so this would shut out "
            f"{listed(uninvited)}. Invite those first, or resume the coordinator with --insecure "
            "and --listen-tls HOST:PORT, which takes both kinds."
        )


def _uninvited_clients(folder: RunFolder, state: State, note: ServeCommand | None) -> list[str]:
    """The clients that have joined without an invite, if the listener will not take them."""
    invited = {invitee.name for invitee in folder.invite_list.invitees()}
    return [] if note and note.insecure else sorted(state.clients.keys() - invited)


def _default_output(name: str) -> Path:
    stem = file_stem(name)
    if stem != name:
        stem = "-".join(filter(None, [stem, sha256(name.encode(errors="replace"))[:6]]))
    return Path(stem + SUFFIX)


def _warn_about_seats(
    folder: RunFolder, state: State, note: ServeCommand | None, name: str
) -> None:
    invited = set(folder.invite_list.attendance(connected=None).expected)
    seats = state.settings.federation.clients
    if name not in state.clients and len(invited | state.clients.keys()) > seats:
        say(
            f"The run has {counted(seats, 'seat')} (federation.clients), and more clients than "
            "that have joined or been invited. Whoever comes last is refused, unless "
            "`fedgant amend` adds a seat.",
            "yellow",
        )
    if uninvited := _uninvited_clients(folder, state, note):
        say(
            f"A run with invites takes nobody without one, so invite {listed(uninvited)} too, by "
            "the same name.",
            "yellow",
        )


def _explain_serving(
    folder: RunFolder, last: ServeCommand | None, is_live: bool, options: InviteOptions
) -> None:
    needed = _serving_for(folder, last, options)
    if not is_live:
        say("\nHere, start the coordinator with:")
    elif needed == last:
        say("\nThe running coordinator takes it now. If that stops, this resumes it:")
    else:
        say(
            "\nThe running coordinator does not listen for it. Press Ctrl-C there, and resume with:"
        )
    say(f"  {serve_line(folder.path, needed)}", "bold")
    if not (last or options.config):
        say("Put your config after `serve`, if you have one. Without it, the demo runs.")


def _serving_for(
    folder: RunFolder, last: ServeCommand | None, options: InviteOptions
) -> ServeCommand:
    """The last command line, changed only as far as the invites need."""
    address, invitees = options.upstream or options.address, folder.invite_list.valid()
    dialled = [Address.parse(invitee.address) for invitee in invitees]
    wanted = address if len({a.host for a in dialled}) == 1 else Address("localhost", address.port)
    if not all(other.is_loopback for other in dialled):
        wanted = Address("::" if ":" in address.host else "0.0.0.0", address.port)
    note = last or ServeCommand(
        directory=str(Path.cwd()),
        arguments=(as_argument(options.config),) if options.config else (),
        listen=str(wanted),
    )
    # A forward or a tunnel may lead to any port, so a TLS listener keeps its own.
    key = "listen_tls" if note.insecure or note.listen_tls else "listen"
    changes: dict[str, object] = {}
    if not (current := getattr(note, key)):
        is_taken = Address.parse(note.listen or "").port == wanted.port
        changes = {"insecure": False, "listen": str(wanted)} if is_taken else {key: str(wanted)}
    elif Address.parse(current).is_loopback and not wanted.is_loopback:
        changes = {key: str(wanted)}
    if not note.tls_cert and any(invitee.needs_own_certificate for invitee in invitees):
        changes |= {"tls_cert": "CERTIFICATE", "tls_key": "KEY"}
    return note.model_copy(update=changes)


def _explain_joining(output: Path, settings: Settings | None, options: InviteOptions) -> None:
    file = as_argument(Path(output.name))
    say(f"\nOn the host of {options.name}, in the folder with that file:")
    if options.read_only:
        say(f"  {shlex.join(['fedgant', 'status', file, '--watch'])}", "bold")
        return
    say(f"  {(line := join_line(file, settings))}", "bold")
    if not settings:
        say("A client with images of its own adds: --data PATH --share-samples")
    elif " --data PATH" in line:
        say("PATH is that client's image folder, .csv, .npz or .parquet file, or MODULE:FUNCTION.")
    elif " --data-root DIR" in line:
        say("DIR is the folder that holds that client's copy of data.train.")
    if choices := join_choices(settings):
        say(choices)


def renew_invite(path: Path, name: str, expires: datetime | None) -> None:
    invites.renew(folder_to_manage(path), name, expires)
    say(Expiry.of(expires).describe(name) if expires else f"The invite of {name} never expires.")
    say("Its holder keeps the same file. A client that is waiting for this goes on by itself.")


def revoke_invite(path: Path, name: str) -> None:
    folder = folder_to_manage(path)
    invited = {invitee.name for invitee in folder.invite_list.invitees()}
    state = folder.store.load() if folder.holds_run else None
    if state and name not in invited and (name in state.clients or not invited):
        shut_out(folder, name)
        return
    invites.revoke(folder, name)
    say(f"The invite of {name} no longer works, not even for a call in flight.")
    attendance = folder.invite_list.attendance(connected=None)
    if name not in attendance.withdrawn:
        return
    if state and name in state.clients:
        say_what_it_costs(state, name)
        say("A new invite under the same name gives it its seat back.")
    if not (state and state.rounds):
        say("Round 1 will not wait for it. To keep its seat, make the next invite at once.")
    if state:
        warn_of_lost_quorum(folder, state, attendance.under(state))
