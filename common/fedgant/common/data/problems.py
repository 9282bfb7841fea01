"""All that is wrong with some data, told at once."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from fedgant.common.errors import InputError

_MOST_SHOWN = 200


class DataError(InputError):
    def __init__(self, problems: Sequence[str]) -> None:
        super().__init__(problems)
        self.problems = list(problems)

    def __str__(self) -> str:
        if len(self.problems) == 1:
            return self.problems[0]
        lines = [f"The data has {len(self.problems):,} problems:", *self.problems[:_MOST_SHOWN]]
        if len(self.problems) > _MOST_SHOWN:
            lines.append(f"and {len(self.problems) - _MOST_SHOWN:,} more.")
        return "\n  ".join(lines)


@contextmanager
def noted_in(problems: list[str]) -> Iterator[None]:
    """Adds an InputError to `problems`, and goes on after the block."""
    try:
        yield
    except InputError as error:
        problems += error.problems if isinstance(error, DataError) else [str(error)]
