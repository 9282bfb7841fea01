"""Which clients are alive. Kept in memory only."""

from collections.abc import Iterable

from fedgant.common.wire.network import SILENCE_SECONDS


class Presence:
    def __init__(self) -> None:
        self._heard_at: dict[str, float] = {}
        self.departed: set[str] = set()
        """Those that said that they were leaving."""

    def hear(self, name: str, now: float) -> None:
        self._heard_at[name] = now

    def lose(self, name: str) -> None:
        self._heard_at.pop(name, None)

    def connected(self, now: float) -> set[str]:
        return {name for name, at in self._heard_at.items() if now - at < SILENCE_SECONDS}

    def all_heard_since(self, names: Iterable[str], moment: float) -> bool:
        return all(self._heard_at.get(name, moment) > moment for name in names)
