"""Progress through a long loop, with the time left."""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from fedgant.common.status import Progress

Show = Callable[[Progress], None]
Item = TypeVar("Item")


def tracked(items: Sequence[Item], label: str, show: Show) -> Iterator[Item]:
    """Shows the progress about a hundred times as the items are used up."""
    total, start = len(items), time.monotonic()
    show(Progress(label=label, total=total))
    for done, item in enumerate(items, start=1):
        yield item
        if done % max(1, total // 100) == 0 or done == total:
            left = (time.monotonic() - start) / done * (total - done)
            show(Progress(label=label, done=done, total=total, seconds_left=left))
