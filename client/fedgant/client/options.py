"""What a client's own command line says, which is all that it allows the coordinator to ask."""

from dataclasses import dataclass
from pathlib import Path

from fedgant.common.network import Address

DEFAULT_WAIT_SECONDS = 120.0


@dataclass(frozen=True)
class ClientOptions:
    address: Address
    name: str | None = None
    data: Path | None = None
    data_root: Path | None = None
    share_samples: bool = False
    model: str | None = None
    epochs: int | None = None
    device: str = "auto"
    state: Path | None = None
    wait: float = DEFAULT_WAIT_SECONDS
