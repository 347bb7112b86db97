"""What a command shows on the terminal: its log, and a user's mistake as a message and an exit status."""

import logging
import sys
from collections.abc import Callable

from ccdd.common.errors import UserError


class _Console(logging.Handler):
    """Prints above any progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        from tqdm.auto import tqdm

        tqdm.write(("Warning: " if record.levelno >= logging.WARNING else "") + record.getMessage(), sys.stderr)


def log_to_console() -> None:
    logger = logging.getLogger("ccdd")
    logger.handlers, logger.propagate = [_Console()], False
    logger.setLevel(logging.INFO)


def exit_status(command: str, work: Callable[[], None]) -> int:
    """Run `work`. An error that the user can fix is printed without a traceback."""
    try:
        work()
    except UserError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 1
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        return 141
    except OSError as error:
        if error.errno is None:
            raise
        where = f": {error.filename}" if error.filename else ""
        print(
            f"Error: {error.strerror}{where}\nCheck the path, its permissions and the free disk space.", file=sys.stderr
        )
        return 1
    except RuntimeError as error:
        if "out of memory" not in str(error) and "can't allocate memory" not in str(error):
            raise
        option = "micro_batch_size" if command == "train" else "batch_size"
        print(f"Error: the device ran out of memory. Set a lower {option}.", file=sys.stderr)
        return 1
    return 0
