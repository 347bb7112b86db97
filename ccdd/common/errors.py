"""The error that the commands show without a traceback."""

from collections.abc import Iterator
from contextlib import contextmanager


class UserError(Exception):
    """A problem that the user can fix. The message names the cause and the fix."""


def require(condition: object, message: str) -> None:
    """Raise `UserError(message)` unless the condition holds."""
    if not condition:
        raise UserError(message)


def first_line(error: BaseException) -> str:
    """A library's error, cut down to what fits inside one of our messages."""
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__


@contextmanager
def explained(cause: str, fix: str, errors: type[Exception] = Exception) -> Iterator[None]:
    """Show a library's error between our words. Those of the hub, of parsers and of Rust code share no base class."""
    try:
        yield
    except UserError:
        raise
    except errors as error:
        raise UserError(f"{cause}: {first_line(error)}\n{fix}") from error
