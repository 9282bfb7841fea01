"""A request that the coordinator will not carry out."""

from enum import Enum, auto

from fedgant.common.errors import FedgantError


class RefusalKind(Enum):
    """The kinds of refusal, which the gate maps to gRPC status codes."""

    INVALID = auto()
    NAME_TAKEN = auto()
    FULL = auto()
    NOT_CURRENT = auto()
    NOT_HELD = auto()
    UNKNOWN_CALLER = auto()
    EXPIRED = auto()
    NOT_ALLOWED = auto()
    BUSY = auto()


class RefusalError(FedgantError):
    def __init__(self, kind: RefusalKind, message: str) -> None:
        super().__init__(message)
        self.kind = kind
