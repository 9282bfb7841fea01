"""The form of a log line, which is the same on the coordinator and on a client."""

import json
import re
import time

from fedgant.common.text import printable


def log_line(round_number: int, client: str | None, text: str) -> str:
    """Round 0 is all that comes before round 1, and `-` is no client in particular."""
    name = client or "-"
    if client and not re.fullmatch(r"\w[\w.-]*", client):
        name = json.dumps(client, ensure_ascii=False)
    stamp = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
    text = " ".join(line.strip() for line in text.splitlines())
    return printable(f"{stamp} round={round_number} client={name} {text}")
