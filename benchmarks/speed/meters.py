"""What processes and folders use, read from Linux's /proc."""

import contextlib
import os
import re
import time
from pathlib import Path


def cpu_seconds(pid):
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def family_cpu_seconds(pid):
    """Of a process and all its descendants, those that have ended included."""
    with contextlib.suppress(OSError):
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        own = sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK")
        lists = Path(f"/proc/{pid}/task").glob("*/children")
        return own + sum(family_cpu_seconds(c) for file in lists for c in file.read_text().split())
    return 0


def peak_bytes(pid):
    """The most that it has had resident, mapped libraries and files included."""
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) << 10


def family_bytes(pid):
    """Resident in a process and all its descendants. A page that they share counts for each."""
    with contextlib.suppress(OSError):
        own = int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        lists = Path(f"/proc/{pid}/task").glob("*/children")
        return own + sum(family_bytes(c) for file in lists for c in file.read_text().split())
    return 0


def peak_of_family(process):
    """Looks five times a second, until the process ends."""
    peak = 0
    while process.poll() is None:
        peak = max(peak, family_bytes(process.pid))
        time.sleep(0.2)
    return peak


def disk_bytes(folder):
    total = 0
    for path in folder.rglob("*"):
        with contextlib.suppress(FileNotFoundError):
            total += path.stat().st_size
    return total
