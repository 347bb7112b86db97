"""The `ccdd` command. Nothing heavy is imported until the options have been read."""

import argparse
import importlib
import logging
import re
import sys

from ccdd import __version__
from ccdd.common.errors import UserError

COMMANDS = {
    "train": "Train a model, or resume or fine-tune one.",
    "sample": "Generate text from a checkpoint.",
    "evaluate": "Measure one or more checkpoints.",
    "export": "Write a checkpoint as a folder for sharing: safetensors, config, tokenizer and a model card.",
}


class _Console(logging.Handler):
    """Prints above any progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        from tqdm.auto import tqdm

        tqdm.write(("Warning: " if record.levelno >= logging.WARNING else "") + record.getMessage(), sys.stderr)


def _help(command: str, options: list[str]) -> str:
    from ccdd.commands.config import CONFIGS, group_options

    text = (CONFIGS / f"{command}.yaml").read_text(encoding="utf-8")
    defaults, _, own = text.partition("\n\n")
    groups = re.findall(r"^  - (\w+): (\w+)", defaults, re.MULTILINE)
    lines = [f"  {group}={default}  ({', '.join(group_options(group))})" for group, default in groups]
    usage = f"usage: ccdd {command} [--cfg] [--config-dir FOLDER] name=value ...\n\n{COMMANDS[command]}"
    flags = "--cfg prints the composed settings and stops. --help after a group's choice also explains its options."
    files = {
        option: CONFIGS / f"{option.replace('=', '/', 1)}.yaml"
        for option in options
        if re.fullmatch(r"\w+=\w+", option)
    }
    chosen = [f"{option}:\n{file.read_text(encoding='utf-8')}" for option, file in files.items() if file.is_file()]
    listing = ["Groups:\n" + "\n".join(lines)] if lines else []
    return "\n\n".join([usage, flags, *listing, own if groups else text, *chosen]).replace("# @package _global_\n", "")


def _run(command: str, arguments: list[str]) -> None:
    import yaml

    from ccdd.commands.config import read_settings

    parser = argparse.ArgumentParser(f"ccdd {command}", add_help=False, allow_abbrev=False)
    parser.add_argument("-h", "--help", action="store_true")
    parser.add_argument("--cfg", action="store_true")
    parser.add_argument("--config-dir")
    flags, options = parser.parse_known_args(arguments)
    if flags.cfg and "job" in options:  # Hydra's own spelling is `--cfg job`
        options.remove("job")
    if flags.help:
        print(_help(command, options))
        return
    config = read_settings(command, options, flags.config_dir)
    if flags.cfg:
        print(yaml.safe_dump(config, sort_keys=False, allow_unicode=True), end="")
        return
    logger = logging.getLogger("ccdd")
    logger.handlers, logger.propagate = [_Console()], False
    logger.setLevel(logging.INFO)
    importlib.import_module(f"ccdd.commands.{command}").run(config, [option.partition("=")[0] for option in options])


def main(arguments: list[str] | None = None) -> int:
    """Returns the exit status."""
    command, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if command == "--version":
        print(__version__)
        return 0
    if command not in COMMANDS:
        listing = "\n".join(f"  {name:10}{summary}" for name, summary in COMMANDS.items())
        asked = command in ("-h", "--help")
        text = f"usage: ccdd COMMAND name=value ...\n\n{listing}\n\n`ccdd COMMAND --help` lists its options."
        print(
            text if asked else f"Error: there is no command {command!r}.\n{text}",
            file=sys.stdout if asked else sys.stderr,
        )
        return 0 if asked else 2
    try:
        _run(command, rest)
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
    except KeyboardInterrupt:
        return 130
    except RuntimeError as error:
        if "out of memory" not in str(error) and "can't allocate memory" not in str(error):
            raise
        option = "micro_batch_size" if command == "train" else "batch_size"
        print(f"Error: the device ran out of memory. Set a lower {option}.", file=sys.stderr)
        return 1
    return 0
