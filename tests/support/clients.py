"""The real client, within this process."""

from pathlib import Path

from fedgant.client.join import join
from fedgant.client.options import ClientOptions
from fedgant.common.wire.channel import Destination
from support.logs import collecting


def take_part(where, lines=None, **options):
    """`where` is an address or a destination. Gives all that the client said."""
    lines = [] if lines is None else lines
    destination = where if isinstance(where, Destination) else Destination(where)
    options = {"device": "cpu", "state": Path("state")} | options
    with collecting(lines):
        join(ClientOptions(destination, **options))
    return "\n".join(lines)
