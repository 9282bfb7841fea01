import os

import pytest

from fedgant.common.errors import InputError
from fedgant.common.wire.network import Address
from fedgant.common.wire.proxy import Proxy, why_unused

TARGET = Address("coordinator.example.org", 443)


@pytest.fixture(autouse=True)
def _no_variables(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"HTTP_PROXY": "gate"}, "gate:80"),
        ({"HTTPS_PROXY": "a:1", "http_proxy": "HTTP://[fd00::1]:2/"}, "[fd00::1]:2"),
        ({"https_proxy": "a:1", "grpc_proxy": ""}, None),
        ({"https_proxy": "u:pass://word@a:1"}, "a:1"),
        ({"https_proxy": "socks5://a:1"}, None),
    ],
)
def test_which_proxy_applies(variables, expected, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    proxy = Proxy.for_calls_to(TARGET)
    assert (proxy and str(proxy.address)) == expected


@pytest.mark.parametrize(
    ("entries", "host", "is_direct"),
    [
        ("*", "a.example.org", True),
        ("localhost, *.Example.org", "a.example.org", True),
        ("example.com,,", "a.example.org", False),
        ("a.example.org:443", "a.example.org", True),
        ("10.1.0.0/16", "10.1.2.3", True),
        ("10.1.0.0/16,fd00::/8", "10.2.2.3", False),
    ],
)
def test_no_proxy(entries, host, is_direct, monkeypatch):
    monkeypatch.setenv("https_proxy", "gate:3128")
    monkeypatch.setenv("NO_PROXY", entries)
    assert (Proxy.for_calls_to(Address(host, 443)) is None) == is_direct
    assert ("$NO_PROXY covers" in why_unused(Address(host, 443))) == is_direct


@pytest.mark.parametrize("value", ["http://nurse:s3cr3t", "nurse:s3cr3t@", "u:s3cr3t@a:99999"])
def test_a_value_that_names_no_proxy_is_not_quoted(value, monkeypatch):
    monkeypatch.setenv("https_proxy", value)
    with pytest.raises(InputError, match=r"\$https_proxy does not name a proxy") as caught:
        Proxy.for_calls_to(TARGET)
    assert "s3cr3t" not in str(caught.value)
    assert Proxy.for_calls_to(Address("localhost", 7)) is None
