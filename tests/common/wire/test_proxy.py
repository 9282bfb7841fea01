import os

import pytest

from fedgant.common.wire.channel import Destination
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
        ({"http_proxy": "http://gate"}, "gate:443"),
        ({"HTTPS_PROXY": "http://a:1", "http_proxy": "HTTP://[fd00::1]:2/x"}, "[fd00::1]:2"),
        ({"https_proxy": "http://[fd00::1]"}, "[fd00::1]:443"),
        ({"https_proxy": "http://a:1", "grpc_proxy": ""}, None),
        ({"https_proxy": "http://a:1", "NO_PROXY": "example.org"}, "a:1"),
        ({"https_proxy": "http://u:pass://w@rd@a:1\n"}, "a:1"),
    ],
)
def test_which_proxy_applies(variables, expected, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    proxy = Proxy.for_calls_to(TARGET)
    assert (proxy and str(proxy.address), why_unused(TARGET)) == (expected, "")


@pytest.mark.parametrize(
    ("entries", "host", "is_direct"),
    [
        ("localhost, .Example.org", "a.example.org", True),
        (".example.org", "example.org", True),
        ("example.org", "badexample.org", False),
        ("*,*.example.org,a.example.org:443, ,", "a.example.org", False),
        ("10.1.0.0/16", "10.1.2.3", True),
        ("10.1.0.0/16,fd00::/8", "10.2.2.3", False),
    ],
)
def test_no_proxy(entries, host, is_direct, monkeypatch):
    monkeypatch.setenv("https_proxy", "http://gate:3128")
    monkeypatch.setenv("no_proxy", entries)
    assert (Proxy.for_calls_to(Address(host, 443)) is None) == is_direct
    assert ("$no_proxy covers" in why_unused(Address(host, 443))) == is_direct


@pytest.mark.parametrize(
    ("variable", "value", "advice"),
    [
        ("HTTPS_PROXY", "http://nurse:s3cr3t@a:1", "set $https_proxy, in lower case"),
        ("https_proxy", "nurse:s3cr3t@a:1", "the form http://"),
        ("https_proxy", "socks5://nurse:s3cr3t@a:1", "the form http://"),
        ("https_proxy", "http://nurse:s3cr3t@", "the form http://"),
        ("https_proxy", "http://nurse:s3cr3t", "the form http://"),
        ("https_proxy", "http://nurse:s3cr3t@a:99999", "the form http://"),
    ],
)
def test_a_proxy_that_grpc_would_not_use_is_not_used_or_quoted(
    variable, value, advice, monkeypatch
):
    monkeypatch.setenv(variable, value)
    assert Proxy.for_calls_to(TARGET) is None
    said = Destination(TARGET).explain_unreachable()
    assert f"that it is running. The proxy in ${variable} is not used" in said
    assert (advice in said, "s3cr3t" in said) == (True, False)
