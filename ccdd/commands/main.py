"""The `ccdd` command: its flags, its log and its errors. Nothing heavy is imported until the options are read."""

import argparse
import atexit
import ctypes
import gc
import logging
import os
import platform
import sys
from collections.abc import Callable

from ccdd import __version__
from ccdd.common.errors import UserError

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # from glibc's malloc.h
USAGE = "%(prog)s [flags] name=value ..."
COMMANDS = {
    "train": "Train a model, or resume or fine-tune one.",
    "prepare": "Tokenize a run's text and encode its latents, before the job. It takes the options of `train`.",
    "sample": "Generate text from a checkpoint.",
    "chat": "Talk to a checkpoint in the terminal.",
    "evaluate": "Measure one or more checkpoints.",
    "export": "Write a checkpoint as a folder for sharing: safetensors, config, tokenizer and a model card.",
    "check": "Tell whether this machine is ready for a long run. The options of `train` name a job to check.",
}


def share_cores() -> None:
    """Make idle threads sleep soon. It must come before torch is imported, and yields to the user's own variables.

    OpenMP's threads spin while they wait for each other. On a busy machine they spin through the time that the one
    they wait for would need, and small operations become many times slower.
    """
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "10000")
        os.environ.setdefault("KMP_BLOCKTIME", "0")


def keep_freed_memory() -> None:
    """Let each step reuse the buffers of the one before. glibc would return the large ones, and fault them in again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, -1)


def collect_seldom() -> None:
    """A full garbage collection walks all that torch and Lightning have imported, and so would the one at exit."""
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    atexit.register(gc.freeze)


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
        return 0
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        return 141
    except UserError as error:
        message = str(error)
    except OSError as error:
        if error.errno is None:
            raise
        where = f": {error.filename}" if error.filename else ""
        message = f"{error.strerror}{where}\nCheck the path, its permissions and the free disk space."
    except RuntimeError as error:
        if "out of memory" not in str(error) and "can't allocate memory" not in str(error):
            raise
        message = f"the device ran out of memory. Set a lower {'micro_' * (command == 'train')}batch_size."
    print(f"Error: {message}", file=sys.stderr)
    return 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("ccdd", epilog="`ccdd COMMAND --help` lists its options.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        own = commands.add_parser(name, usage=USAGE, help=summary, description=summary, add_help=False)
        own.set_defaults(usage=own.format_help, multirun=False)
        own.add_argument("-h", "--help", action="store_true", help="list the options, also of a choice like data=text")
        if name not in ("chat", "prepare"):
            own.add_argument("-m", "--multirun", action="store_true", help="sweep over values such as seed=1,2,3")
        own.add_argument("--cfg", action="store_true", help="print the settings and where each comes from, and stop")
        own.add_argument("-cd", "--config-dir", metavar="FOLDER", help="your own config files, laid out like ours")
    return parser


def _run(flags: argparse.Namespace, options: list[str]) -> None:
    from ccdd.commands.config import help_text, read_request, run_command, settings_text

    command, folder = flags.command, flags.config_dir
    if flags.cfg and "job" in options:  # Hydra's own spelling is `--cfg job`
        options.remove("job")
    if flags.help:
        print(flags.usage(), help_text(command, options, folder), sep="\n")
        return
    log_to_console()
    share_cores()
    keep_freed_memory()
    collect_seldom()
    if flags.multirun:
        from ccdd.commands.multirun import plan_sweep

        sweep = plan_sweep(command, options, folder)
        requests, run = [job.request for job in sweep.jobs], sweep.run
    else:
        requests, run = [request := read_request(command, options, folder)], lambda: run_command(command, request)
    if flags.cfg:
        print("\n---\n".join(settings_text(command, request) for request in requests))
    else:
        run()


def main(arguments: list[str] | None = None) -> int:
    """Returns the exit status."""
    flags, options = _parser().parse_known_args((sys.argv[1:] if arguments is None else arguments) or ["--help"])
    try:
        return exit_status(flags.command, lambda: _run(flags, options))
    except KeyboardInterrupt:
        return 130
