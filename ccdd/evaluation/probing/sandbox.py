"""Runs generated Python in its own process, with limits. It contains accidents, and is no defence against malice."""

import os
import secrets
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from ccdd.common.errors import require

SECONDS = 15  # of CPU time, so that a busy machine changes no verdict. Waiting is given three times as long
MEMORY_BYTES = 2**30
OUTPUT_BYTES = 2**20  # for what it prints, and for each file that it writes

# Success is a secret written after the last test, so that code which exits early does not pass.
RUNNER = """
import os, resource, sys
def main():
    seconds, memory, output, report = map(int, sys.argv[1:])
    limits = {"CPU": seconds, "AS": memory, "FSIZE": output, "CORE": 0, "NPROC": 0}
    for name, limit in limits.items():
        resource.setrlimit(getattr(resource, "RLIMIT_" + name), (limit, limit))
    secret, _, program = sys.stdin.buffer.read().partition(b"\\n")
    exec(compile(program, "answer.py", "exec", optimize=0), {"__name__": "answer"})
    os.write(report, secret)
main()
"""


def passes(program: str, seconds: int = SECONDS) -> bool:
    """Whether the program runs to its end within the limits."""
    require(sys.platform == "linux", "Generated code is run only on Linux, where its memory can be limited.")
    secret = secrets.token_hex(16).encode()
    with (
        tempfile.TemporaryDirectory(prefix="ccdd-code-", ignore_cleanup_errors=True) as scratch,
        tempfile.TemporaryFile() as report,
        Path(scratch, ".output").open("wb") as output,
    ):
        limits = (seconds, MEMORY_BYTES, OUTPUT_BYTES, report.fileno())
        process = subprocess.Popen(
            [sys.executable, "-I", "-B", "-c", RUNNER, *map(str, limits)],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            cwd=scratch,
            env={"HOME": scratch, "TMPDIR": scratch, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
            pass_fds=[report.fileno()],
            start_new_session=True,
        )
        try:
            with suppress(subprocess.TimeoutExpired):
                process.communicate(secret + b"\n" + program.encode(errors="replace"), 3 * seconds)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # and whatever it started
            process.wait()
        report.seek(0)
        return process.returncode == 0 and report.read() == secret
