"""What differs on macOS, tried by pretending to be there."""

import errno
import fcntl
import os
import subprocess
import sys
from pathlib import Path

import pytest

from fedgant.common.files import write_atomically


@pytest.mark.parametrize("is_offered", [True, False])
def test_a_file_and_its_folder_are_flushed_from_the_drives_cache(is_offered, monkeypatch):
    calls = []

    def control(_, command):
        if not is_offered:
            raise OSError(errno.ENOTSUP, "a network file system")
        calls.append(command)

    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", control)
    monkeypatch.setattr(os, "fsync", lambda _: calls.append("fsync"))
    write_atomically(Path("file"), b"content")
    assert calls == 2 * [51 if is_offered else "fsync"]


@pytest.mark.parametrize(("platform", "resolver"), [("darwin", "native"), ("linux", "None")])
def test_names_are_resolved_by_the_system(platform, resolver, monkeypatch):
    monkeypatch.delenv("GRPC_DNS_RESOLVER", raising=False)
    code = f"import os, sys; sys.platform = '{platform}'; import fedgant.cli; "
    code += "print(os.getenv('GRPC_DNS_RESOLVER'))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == resolver
