import pytest

from fedgant.common.errors import InputError
from fedgant.common.wire.channel import Destination
from fedgant.common.wire.network import Address


@pytest.mark.parametrize(
    ("text", "meant", "is_loopback"),
    [
        ("localhost", "localhost:50051", True),
        (" 127.0.0.2:7 ", "127.0.0.2:7", True),
        ("[::1]:7", "[::1]:7", True),
        ("Coordinator:7", "coordinator:7", False),
        ("0.0.0.0:7", "0.0.0.0:7", False),
        ("127.0.0.1.example:7", "127.0.0.1.example:7", False),
    ],
)
def test_addresses(text, meant, is_loopback):
    address = Address.parse(text)
    assert (str(address), address.is_loopback) == (meant, is_loopback)


@pytest.mark.parametrize("text", ["", ":7", "a:b", "a:70000", "http://a:7", "::1:7", "u@a:7"])
def test_what_is_not_an_address(text):
    with pytest.raises(InputError, match="Give HOST:PORT"):
        Address.parse(text)


@pytest.mark.parametrize("text", ["0.0.0.0:7", "[::]:7"])
def test_a_wildcard_is_not_dialled(text):
    with pytest.raises(InputError, match=r"127\.0\.0\.1:7 on its own machine"):
        Destination.parse(text).open_channel()


def test_a_proxy_is_named_only_where_it_applies(monkeypatch):
    monkeypatch.setenv("grpc_proxy", "http://127.0.0.1:1")
    assert "$grpc_proxy" in Destination.parse("coordinator:7").explain_unreachable()
    assert "proxy" not in Destination.parse("localhost:7").explain_unreachable()
