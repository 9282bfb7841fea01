"""What the product logs, as a list of lines."""

import contextlib

from fedgant.common import logs


class _Lines(logs.LineHandler):
    def __init__(self, lines):
        super().__init__()
        self._lines = lines

    def emit(self, record):
        self._lines.append(self.format(record))


@contextlib.contextmanager
def collecting(lines):
    with logs.sent_to(_Lines(lines)):
        yield lines
