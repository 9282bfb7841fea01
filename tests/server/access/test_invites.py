"""Invites as files, and the addresses and certificates with which they work."""

import json
import os
import socket
import ssl
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc._plugin_wrapping
import pytest
from cryptography.hazmat.primitives.asymmetric import ec

from benchmarks.faults.middlebox import Middlebox
from fedgant.cli.following import open_source
from fedgant.common.errors import InputError
from fedgant.common.wire.invite import read_invite
from fedgant.common.wire.network import Address
from fedgant.proto import coordinator_pb2 as pb
from fedgant.proto.coordinator_pb2_grpc import CoordinatorStub
from fedgant.server.access.certificates import read_key_pair
from fedgant.server.access.invites import invite, revoke
from fedgant.server.storage.folders import RunFolder
from support.certificates import write_certificates
from support.clients import take_part
from support.datasets import write_folder
from support.wire import HandClient, coordinator

RUN, FILE, SOMEWHERE = Path("run"), Path("a.invite"), Address("localhost", 7)


def has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


def phase_seen_with(folder, address, tls_ca=None):
    FILE.unlink(missing_ok=True)
    invite(
        folder, f"watcher {len(folder.invite_list.invitees())}", "watcher", address, FILE, tls_ca
    )
    return open_source(str(FILE)).now().phase


IPV6 = pytest.param("::1", marks=pytest.mark.skipif(not has_ipv6(), reason="no IPv6"))


@pytest.mark.parametrize("host", ["localhost", "127.0.0.1", IPV6])
def test_an_invite_works_by_name_or_by_either_kind_of_address(host):
    with coordinator(tls_host=host) as served:
        assert phase_seen_with(served.folder, served.tls) == "joining"


def test_an_invite_works_across_a_port_forward():
    with coordinator({"federation.clients": 1}) as served:
        forward = Middlebox(("127.0.0.1", served.tls.port))
        with forward.listening(socket.create_server(("127.0.0.1", 0))) as port:
            destination = served.invite("north", address=Address("localhost", port))
            output = take_part(destination, data=write_folder("site", bag=9, trouser=9))
    assert "will get, over TLS" in output
    assert "round=2 client=north The final model" in output


def test_an_operators_certificate_is_shown_and_both_kinds_of_invite_work():
    with coordinator(own=read_key_pair(*write_certificates())) as served:
        by_name = Address("localhost", served.tls.port)
        shown = ssl.get_server_certificate(("127.0.0.1", served.tls.port))
        assert shown == Path("cert.pem").read_text()
        assert phase_seen_with(served.folder, by_name, "ca.pem") == "joining"
        assert phase_seen_with(served.folder, by_name) == "joining"
        for address, authority in [(served.tls, "ca.pem"), (by_name, "public")]:
            with pytest.raises(InputError, match="not one that this invite trusts"):
                phase_seen_with(served.folder, address, authority)


@pytest.mark.parametrize(
    ("flaw", "expected"),
    [
        ({"days": -1}, "expired on"),
        ({"password": b"secret"}, "has a password"),
        ({"curve": ec.SECP384R1}, "Use RSA, or ECDSA P-256"),
    ],
)
def test_a_certificate_that_cannot_be_served_is_explained(flaw, expected):
    with pytest.raises(InputError, match=expected):
        read_key_pair(*write_certificates(**flaw))


def test_files_that_do_not_belong_together_are_explained():
    certificate, key = write_certificates()
    with pytest.raises(InputError, match="is not the key of the first certificate"):
        read_key_pair(Path("ca.pem"), key)
    with pytest.raises(InputError, match=r"key\.pem holds no certificate"):
        read_key_pair(key, certificate)


def test_a_client_at_the_wrong_door_is_told_at_once():
    with coordinator() as served:
        elsewhere = served.invite("a", folder=RunFolder(Path("other")))
        cases = {
            "not one that this invite trusts": elsewhere,
            "does not speak TLS": served.invite("b", address=served.address),
            "takes only invited callers": served.tls,
            "is read-only": served.invite("eye", "watcher"),
            "has been revoked": served.invite("gone"),
        }
        revoke(served.folder, "gone")
        for expected, where in cases.items():
            with pytest.raises(InputError, match=expected):
                take_part(where, wait=20)
        with pytest.raises(InputError, match="Leave out --name"):
            take_part(served.invite("c"), name="d")


def test_secrets_are_for_their_owner_alone_and_are_written_nowhere_else():
    with coordinator({"federation.clients": 1}) as served:
        destination = served.invite("north")
        output = take_part(destination, data=write_folder("site", bag=9, trouser=9))
    (file,) = Path().glob("*.invite")
    for secret in (
        file,
        served.folder.server_key,
        served.folder.invite_list.path,
        Path("state/secret"),
    ):
        assert secret.stat().st_mode & 0o777 == 0o600
    token = destination.invite.token
    assert token not in output + repr(destination)
    files = [path for path in Path().rglob("*") if path.is_file()]
    assert [path for path in files if token.encode() in path.read_bytes()] == [file]
    assert {path.name for path in files if b"PRIVATE KEY" in path.read_bytes()} == {
        "server.pem",
        "signing-key.pem",
    }


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_invite_survives_being_saved_by_an_editor(encoding):
    invite(RunFolder(RUN), "süd", "client", SOMEWHERE, FILE, None)
    original = read_invite(FILE)
    FILE.write_bytes(FILE.read_text().replace("\n", "\r\n").encode(encoding))
    assert read_invite(FILE) == original


def test_the_message_about_a_damaged_invite_does_not_quote_it():
    invite(RunFolder(RUN), "a", "client", SOMEWHERE, FILE, None)
    content = json.loads(FILE.read_text())
    FILE.write_text(json.dumps(content | {"authority": content["authority"][:200]}))
    with pytest.raises(InputError, match="damaged") as caught:
        read_invite(FILE)
    assert content["token"] not in str(caught.value)


def test_an_invite_replaces_only_a_revoked_one():
    folder = RunFolder(RUN)
    invite(folder, "a", "client", SOMEWHERE, FILE, None)
    first = read_invite(FILE)
    with pytest.raises(InputError, match="a already has an invite"):
        invite(folder, "a", "client", SOMEWHERE, Path("second"), None)
    with pytest.raises(InputError, match="would be overwritten"):
        invite(folder, "b", "client", SOMEWHERE, FILE, None)
    revoke(folder, "a")
    invite(folder, "a", "client", SOMEWHERE, FILE, None)
    assert folder.invite_list.holder_of(first.token).revoked
    assert not folder.invite_list.holder_of(read_invite(FILE).token).revoked


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_what_root_writes_stays_readable_to_the_coordinators_user():
    (RUN / "state").mkdir(parents=True)
    os.chown(RUN / "state", 1000, 1000)
    invite(RunFolder(RUN), "a", "client", SOMEWHERE, FILE, None)
    revoke(RunFolder(RUN), "a")
    assert {path.stat().st_uid for path in (RUN / "state").rglob("*")} == {1000}


def test_an_invited_client_may_change_its_data_until_round_one():
    sites = write_folder("wrong", bag=20), write_folder("right", bag=9, trouser=9)
    with coordinator({"scoring.evidence": "samples", "audition.epochs": 1}) as served:
        north = served.invite("north")
        stub = CoordinatorStub(served.dial(north))
        first = HandClient(stub, "north", samples=20)
        first.submit_histogram([20, 0, 0])
        stub.Leave(pb.LeaveRequest(ticket=first.ticket))
        with ThreadPoolExecutor() as pool:
            other = pool.submit(
                take_part, served.address, data=sites[0], share_samples=True, state=None
            )
            take_part(north, data=sites[1], share_samples=True)
            other.result()
        assert served.folder.store.load().clients["north"].histogram == (9, 0, 9)
        with pytest.raises(InputError, match=r"other data\. Give the same data as before"):
            take_part(north, data=sites[0], share_samples=True)


def test_no_python_code_is_handed_to_grpcs_native_threads(monkeypatch):
    """With call credentials a shutdown can deadlock, too rarely for a test to catch directly."""
    monkeypatch.setattr(grpc._plugin_wrapping, "metadata_plugin_call_credentials", None)
    with coordinator() as served:
        assert phase_seen_with(served.folder, served.tls) == "joining"


def test_no_invite_is_made_under_a_name_that_looks_like_another():
    with coordinator() as served:
        served.seat("south")
        served.invite("North")
        for name in ("north", "south "):
            with pytest.raises(InputError, match=f"'{name}' looks like"):
                served.invite(name)
        revoke(served.folder, "North")
        served.invite("north"), served.invite("south")
