"""The error that the commands show without a traceback."""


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
