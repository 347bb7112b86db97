"""Mistakes that a command must refuse before it imports torch."""

import json
import subprocess
import sys
from pathlib import Path

_RUN_EACH = """
import contextlib, io, json, sys
from ccdd.commands.main import main
for arguments in sys.argv[1:]:
    with contextlib.redirect_stderr(io.StringIO()) as message:
        status = main(arguments.split())
    print(json.dumps([status, message.getvalue(), "torch" in sys.modules]))
"""


def assert_refused_without_torch(mistakes):
    """`mistakes` maps a command line to a part of its message. They all run in one fresh process."""
    command, root = [sys.executable, "-c", _RUN_EACH, *mistakes], Path(__file__).parents[2]
    lines = subprocess.run(command, cwd=root, check=True, capture_output=True, text=True).stdout.splitlines()
    for (arguments, named), (status, message, imported) in zip(mistakes.items(), map(json.loads, lines), strict=True):
        assert (status, imported) == (1, False) and named in message, (arguments, message)
