"""The result of scoring."""

from dataclasses import dataclass

from fedgant.common.report import ClientResult


class ClientScore(ClientResult, frozen=False):
    """A client's entry in the report, while it is being filled in."""

    samples: int = 0
    """Left for the report to add."""


@dataclass(frozen=True)
class Scores:
    clients: list[ClientScore]
    notes: tuple[str, ...]
