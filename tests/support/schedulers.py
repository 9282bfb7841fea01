"""The real systemd and a one-node Slurm cluster, each in namespaces of its own."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

from support import REPOSITORY
from support.commands import FEDGANT, eventually
from support.gateways import RECIPES, await_port, daemon

SOURCES = os.pathsep.join(
    str(REPOSITORY / root) for root in ("proto", "common", "server", "client", "cli")
)
_INSTALLATION = sys.base_prefix, sys.prefix, str(REPOSITORY)


@contextlib.contextmanager
def _control_groups():
    """Empty groups below this process's own, so that a container's systemd manages only those."""
    own = dict(line.split(":")[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    mounts = {"unified": "", "systemd": "name=systemd"} if "name=systemd" in own else {"": ""}
    groups = [
        Path("/sys/fs/cgroup", mount, own[key].lstrip("/"), f"fedgant-{os.getpid()}")
        for mount, key in mounts.items()
    ]
    for group in groups:
        group.mkdir()
    try:
        yield groups
    finally:
        for group in groups:
            for folder, _, _ in os.walk(group, topdown=False):
                Path(folder).rmdir()


class Machine:
    """A container that boots this system's /usr, with an /etc and a /var of its own."""

    def __init__(self, host, root):
        self._host, self.root = host, root
        for folder in ("usr", "etc/fedgant", "etc/systemd/system", "opt/fedgant/bin", "srv", "var"):
            (root / folder).mkdir(parents=True)
        # Python may be installed in root's home, which nspawn would close to other users.
        (root / "root").mkdir()
        for link in ("bin", "sbin", "lib", "lib64"):
            (root / link).symlink_to(f"usr/{link}")
        shutil.copy("/etc/os-release", root / "etc")
        # An empty one keeps systemd from taking this for a first boot, and enabling all services.
        (root / "etc/machine-id").touch()
        (root / "opt/fedgant/bin/fedgant").symlink_to(FEDGANT)
        shutil.copy(RECIPES / "fedgant-client@.service", units := root / "etc/systemd/system")
        # They may lie in /tmp, which the unit hides.
        (units / "fedgant-client@.service.d").mkdir()
        (units / "fedgant-client@.service.d/source.conf").write_text(
            f"[Service]\nBindReadOnlyPaths={' '.join(_INSTALLATION)}\n"
        )

    @contextlib.contextmanager
    def booted(self):
        shown = "/usr", "/etc/alternatives", *_INSTALLATION
        command = [
            *("nsenter", f"--net={self._host.path}", "systemd-nspawn", "--boot", "--quiet"),
            *("--register=no", "--keep-unit", "--resolv-conf=off", "--link-journal=no"),
            *(f"--directory={self.root}", f"--machine=fedgant-{os.getpid()}"),
            *(f"--bind-ro={path}" for path in shown),
        ]
        with _control_groups() as groups:
            moves = "".join(f"echo $$ > {group}/cgroup.procs; " for group in groups)
            with daemon(
                ["sh", "-ec", f'{moves}exec "$@"', "-", *command], stdout=subprocess.DEVNULL
            ) as nspawn:
                self._init = eventually(lambda: _booted_child(nspawn), patience=60)
                self.run("systemctl", "is-system-running", "--wait", check=False)
                yield self

    def run(self, *command, check=True):
        inside = "nsenter", f"--target={self._init}", "--all", *command
        ended = subprocess.run(inside, capture_output=True, text=True)
        assert not (check and ended.returncode), ended.stdout + ended.stderr
        return ended.stdout + ended.stderr

    def show(self, unit):
        return dict(line.split("=", 1) for line in self.run("systemctl", "show", unit).splitlines())

    def journal(self, unit):
        return self.run("journalctl", f"--unit={unit}", "--output=cat")


def _booted_child(nspawn):
    assert nspawn.poll() is None, "the container did not boot"
    children = subprocess.getoutput(f"ps -o pid=,comm= --ppid {nspawn.pid}").splitlines()
    for pid, name in (line.split(maxsplit=1) for line in children):
        if name == "systemd" and Path(f"/proc/{pid}/root/run/systemd/private").exists():
            return pid
    return None


_SLURM = """
ClusterName=test
SlurmctldHost=node({address})
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
SchedulerParameters=sched_interval=2
NodeName=node NodeAddr={address} CPUs=1
SlurmdParameters=config_overrides
PartitionName=all Nodes=node Default=YES
"""
_DAEMONS = """
hostname node
mungekey --create --keyfile munge.key
munged --force --origin=127.0.0.1 --key-file=$PWD/munge.key --socket=$PWD/munge.socket \
    --pid-file=$PWD/munge.pid --log-file=$PWD/munge.log --seed-file=$PWD/munge.seed
slurmctld -D 2> slurmctld.log &
slurmd -D 2> slurmd.log
"""


@contextlib.contextmanager
def slurm(host, address, folder):
    """Yields a function that runs one of Slurm's commands in the current folder."""
    (folder / "slurm.conf").write_text(_SLURM.format(folder=folder, address=address))
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    (folder / "spool").mkdir()
    variables = {
        "SLURM_CONF": str(folder / "slurm.conf"),
        "PATH": f"{Path(FEDGANT).parent}:/usr/sbin:/usr/bin",
        "PYTHONPATH": SOURCES,
        "HOME": str(folder),
    }

    def run(*command):
        return subprocess.check_output(host.inside(command), env=variables, text=True).strip()

    # Every daemon and job ends with the first process of their PID namespace.
    apart = "unshare", "--uts", "--pid", "--mount-proc", "--kill-child", "sh", "-ec", _DAEMONS
    with daemon(host.inside(apart), signal.SIGKILL, cwd=folder, env=variables):
        await_port(host, 6817)
        eventually(lambda: run("sinfo", "--noheader", "--format=%T") == "idle", patience=60)
        yield run
