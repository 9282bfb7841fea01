"""Starting and ending the dashboard, by itself or beside `fedgant run`."""

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING

from fedgant.cli.dashboard.report import ReportFinder
from fedgant.cli.dashboard.site import Site
from fedgant.cli.dashboard.watcher import Watcher
from fedgant.cli.dashboard.web import WebServer
from fedgant.cli.following import open_source
from fedgant.cli.output.terminal import say
from fedgant.common.errors import FedgantError, InputError, ProxyLoginError
from fedgant.common.wire.invite import is_invite, read_invite
from fedgant.common.wire.network import Address

if TYPE_CHECKING:
    from fedgant.cli.hosting.jobs import Job


def show_dashboard(
    target: str, listen: str, hosts: Sequence[str], state: Path | None, exit_when_done: bool
) -> None:
    with (
        _listening(listen, hosts) as server,
        _showing(server, target, state, exit_when_done) as site,
    ):
        say(f"The dashboard is at {server.url}", "bold")
        with contextlib.suppress(KeyboardInterrupt):
            _stay(site, exit_when_done)


@contextlib.contextmanager
def beside_run(
    listen: str, host: Callable[[str], AbstractContextManager["Job"]]
) -> Iterator["Job"]:
    """Shows the run that `host` makes, which is told the page's address. The page outlasts it."""
    with _listening(listen, ()) as server, contextlib.ExitStack() as stack:
        site = None
        try:
            with host(server.url) as job:
                site = stack.enter_context(_showing(server, str(job.folder), None, False))
                yield job
        except FedgantError:
            if site:
                site.let_pages_finish()
            raise
        say(f"The dashboard is still at {server.url}. Press Ctrl-C to stop.", "bold")
        with contextlib.suppress(KeyboardInterrupt):
            _stay(site, until_over=False)


def _listening(listen: str, hosts: Sequence[str]) -> WebServer:
    if not re.search(r":\d+$", listen):
        raise InputError(f"{listen!r} has no port. Give HOST:PORT, as in 127.0.0.1:8050.")
    server = WebServer(Address.parse(listen), [Address.parse(name).host for name in hosts])
    if not server.address.is_loopback:
        say(
            f"The dashboard listens on {server.address}, with no password and no TLS. Anyone who "
            "can reach that sees all that it shows, the shares and the report too.",
            "yellow",
        )
    return server


@contextlib.contextmanager
def _showing(
    server: WebServer, target: str, state: Path | None, ends_with_run: bool
) -> Iterator[Site]:
    source = open_source(target)
    if state and Path(target).is_dir():
        raise InputError("--state is for an invite or an address. A run folder has its report.")
    if state and not state.is_dir():
        raise InputError(f"There is no folder {state}. Give the --state of `fedgant join`.")
    invite = read_invite(Path(target)) if is_invite(target) else None
    reports = ReportFinder(
        source, state, invite.name if invite and invite.role == "client" else None
    )
    with (
        contextlib.closing(Watcher(source)) as watcher,
        server.serving(site := Site(watcher, reports, ends_with_run)),
    ):
        yield site


def _stay(site: Site, until_over: bool) -> None:
    """A refusal ends the command, unless the page has a run to go on showing beside the reason."""
    told = ""
    for now in site.watcher.snapshots():
        if now.error and (until_over or not now.status or isinstance(now.error, ProxyLoginError)):
            site.let_pages_finish()
            raise now.error
        if now.trouble != told:
            told = now.trouble
            say(f"{told} The dashboard keeps trying." if told else "It has found the run.")
        if until_over and now.status and now.status.is_over:
            say("The run is over, so the dashboard ends.")
            site.let_pages_finish()
            return
