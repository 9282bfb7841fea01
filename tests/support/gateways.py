"""A site that reaches the outside only through squid, and nginx outside, in network namespaces."""

import contextlib
import functools
import os
import shutil
import signal
import socket
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from benchmarks.faults import processes
from benchmarks.faults.namespaces import Host
from support import REPOSITORY
from support.certificates import write_certificates
from support.commands import eventually, shortcuts

RECIPES = REPOSITORY / "examples" / "hosting"
PROXY, OUTSIDE, NAME = "10.61.1.1", "10.61.2.2", "coordinator.example.org"
PASSWORD = "s3cr3t@:/#? é%"

_SQUID = """
http_port 3128
auth_param basic program /usr/lib/squid/basic_ncsa_auth {folder}/passwords
acl staff proxy_auth REQUIRED
acl allowed port 443 444
http_access deny !allowed
http_access allow staff
http_access deny all
hosts_file {folder}/hosts
dns_nameservers 127.0.0.1
visible_hostname proxy
pinger_enable off
cache deny all
access_log none
cache_log /dev/null
pid_filename none
netdb_filename none
shutdown_lifetime 0 seconds
"""


def needs(*programs):
    path = f"{os.environ['PATH']}:/usr/sbin"
    missing = [name for name in ("ip", *programs) if not shutil.which(name, path=path)]
    missing += ["root"] * (os.geteuid() != 0)
    return pytest.mark.skipif(bool(missing), reason=f"needs {', '.join(missing)}")


@contextlib.contextmanager
def open_folder():
    """For a server that gives up root, and so cannot enter pytest's folders."""
    with tempfile.TemporaryDirectory() as name:
        Path(name).chmod(0o755)
        yield Path(name)


@contextlib.contextmanager
def daemon(command, ending=signal.SIGTERM, **options):
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, **options) as process:
        try:
            yield process
        finally:
            process.send_signal(ending)


def await_port(host, port):
    def is_open():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    eventually(lambda: host.call(is_open), patience=60)


def command_on(host, folder, title, arguments, **variables):
    """A `fedgant` command in a namespace, with no proxy variables but those given."""
    prepare = functools.partial(_move, host, variables | {"XDG_STATE_HOME": str(folder)})
    return processes.Command(folder, title, arguments, shortcuts(prepare))


def _move(host, variables):
    host.enter()
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        del os.environ[name]
    os.environ.update(variables)


def squid_command(folder, outside):
    """Sets up in `folder` a squid that finds NAME at the address `outside`."""
    digest = subprocess.check_output(["openssl", "passwd", "-apr1", PASSWORD], text=True)
    (folder / "passwords").write_text(f"nurse:{digest}")
    (folder / "hosts").write_text(f"{outside} {NAME}\n")
    (folder / "squid.conf").write_text(_SQUID.format(folder=folder))
    return "squid", "-N", "-n", f"fedgant{os.getpid()}", "-f", folder / "squid.conf"


@contextlib.contextmanager
def network():
    """The gateway forwards no packets, and only its squid knows the outside's name."""
    with contextlib.ExitStack() as stack:
        site, gateway, outside = (
            stack.enter_context(Host(title).existing()) for title in ("site", "gateway", "outside")
        )
        gateway.wire_to(site, f"{PROXY}/24", "10.61.1.2/24")
        gateway.wire_to(outside, "10.61.2.1/24", f"{OUTSIDE}/24")
        folder = stack.enter_context(open_folder())
        stack.enter_context(daemon(gateway.inside(squid_command(folder, OUTSIDE)), cwd=folder))
        await_port(gateway, 3128)
        yield SimpleNamespace(site=site, gateway=gateway, outside=outside, folder=folder)


class Nginx:
    """nginx with the shipped config, set up as docs/networks.md says."""

    def __init__(self, host, folder):
        self._host, self._folder = host, folder
        (folder / "fedgant").mkdir()
        with contextlib.chdir(folder / "fedgant"):
            write_certificates(NAME)[0].rename("chain.pem")
        self.authority = folder / "fedgant" / "ca.pem"
        self.log = folder / "error.log"
        (folder / "nginx.conf").write_text(
            "daemon off; pid nginx.pid; error_log error.log notice; events {}\n"
            "http { access_log off; client_body_temp_path body; include recipe.conf; }\n"
        )

    def start(self, run):
        trusted = self._folder / "fedgant" / "run.pem"
        key = run / "state" / "access" / "server.pem"
        subprocess.check_call(["openssl", "x509", "-in", key, "-out", trusted])
        self._write()
        self.log.write_text("")
        command = "nginx", "-p", self._folder, "-c", "nginx.conf", "-e", self.log
        self._process = subprocess.Popen(self._host.inside(command), stdin=subprocess.DEVNULL)
        # Its port is open earlier, while a signal would still kill it.
        self._await_in_log("start worker process ", 0)

    def stop(self):
        self._process.terminate()
        self._process.wait()

    def reload(self, old="", new=""):
        """With `new` in place of `old` in the config. It returns when no old worker accepts."""
        before = self.log.read_text().count(retiring := "gracefully shutting down")
        self._write(old, new)
        self._process.send_signal(signal.SIGHUP)
        self._await_in_log(retiring, before)

    def _await_in_log(self, words, more_than):
        eventually(lambda: self.log.read_text().count(words) > more_than, patience=60)

    def _write(self, old="", new=""):
        recipe = (RECIPES / "nginx.conf").read_text()
        assert old in recipe
        self.is_changed = old != new
        (self._folder / "recipe.conf").write_text(recipe.replace(old, new))
