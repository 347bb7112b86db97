"""The error that the commands show without a traceback, and warnings that are not repeated."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache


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


@contextmanager
def located(place: str) -> Iterator[None]:
    """Put the place before any error."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{place}: {error}") from error


@cache
def warn_once(message: str) -> None:
    """A command lists and opens its files several times."""
    logging.getLogger(__name__).warning(message)
