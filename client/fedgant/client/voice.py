"""What a client prints. Once it has a name, each line says when, in which round, and who."""

from fedgant.common.logs import log_line
from fedgant.common.text import Say


class Voice:
    def __init__(self, say: Say) -> None:
        self._say = say
        self.name: str | None = None
        self.round = 0

    def __call__(self, text: str) -> None:
        self._say(log_line(self.round, self.name, text) if self.name else text)
