"""Client names: any printable text of bounded length."""

from fedgant.common.errors import InputError

MAX_NAME_LENGTH = 100


def check_name(name: str) -> None:
    if not name.strip() or not name.isprintable() or len(name) > MAX_NAME_LENGTH:
        raise InputError(
            f"A client's name must be 1 to {MAX_NAME_LENGTH} printable characters, "
            f"and {name[: MAX_NAME_LENGTH + 1]!r} is not. Choose another with --name."
        )
