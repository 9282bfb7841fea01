"""From the flags of `serve` to its listeners. Mistakes are found here, before any slow set-up."""

import re
from dataclasses import dataclass
from pathlib import Path

from fedgant.common.errors import InputError
from fedgant.common.wire.network import Address
from fedgant.server.access.certificates import KeyPair, read_key_pair
from fedgant.server.access.policy import Trust
from fedgant.server.listener import check_listenable


@dataclass(frozen=True)
class ListenOptions:
    listen: str
    insecure: bool = False
    listen_tls: str | None = None
    tls_cert: Path | None = None
    tls_key: Path | None = None


@dataclass(frozen=True)
class Listeners:
    """The addresses that `serve` is to listen on, each with whom it admits."""

    addresses: list[tuple[Address, Trust]]
    own: KeyPair | None = None
    """The operator's certificate."""


def plan_listeners(options: ListenOptions) -> Listeners:
    own = None
    if options.tls_cert and options.tls_key:
        own = read_key_pair(options.tls_cert, options.tls_key)
    elif options.tls_cert or options.tls_key:
        raise InputError("--tls-cert and --tls-key go together. Give both, or neither.")
    address = Address.parse(options.listen)
    trust: Trust = "anyone-until-invites" if address.is_loopback and not own else "invited"
    addresses: list[tuple[Address, Trust]] = [(address, "anyone" if options.insecure else trust)]
    if options.listen_tls:
        second = Address.parse(options.listen_tls)
        if second.port and second.port == address.port:
            raise InputError(
                f"--listen and --listen-tls both have port {second.port}. Give two ports, or only "
                "--listen, which is TLS beyond loopback."
            )
        addresses.append((second, "invited"))
    elif own and options.insecure:
        raise InputError("--insecure leaves --tls-cert no listener. Add --listen-tls, or drop one.")
    for address, _ in addresses:
        check_listenable(address)
    return Listeners(addresses, own)


def plan_metrics(given: str | None, beside: Listeners | None = None) -> Address | None:
    if given is None:
        return None
    # Without a port, an address has the coordinator's own.
    if not re.fullmatch(r".+:\d+", given.strip()):
        raise InputError(
            f"--metrics needs a host and a port, such as 127.0.0.1:9464, and was given {given!r}."
        )
    address = Address.parse(given)
    if address.port and beside and address.port in (taken.port for taken, _ in beside.addresses):
        raise InputError(f"Port {address.port} is for the clients. Give --metrics another.")
    check_listenable(address, "--metrics")
    return address
