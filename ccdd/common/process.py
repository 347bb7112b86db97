"""Settings of the whole process, which our commands make. Importing ccdd leaves them alone."""

import ctypes
import os
import platform

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # from glibc's malloc.h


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
