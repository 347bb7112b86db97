"""Locks between processes, on any file system. A lock does not outlive its process, however that ends."""

import errno
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock, LeaseCompromise, SoftFileLease, Timeout

logger = logging.getLogger(__name__)

NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
LEASE_SECONDS = 60.0  # without flock, a holder that has not renewed its lock for this long counts as dead
QUIET_SECONDS = 5.0  # a longer wait is announced


class LockHeld(Exception):
    """Another process holds the lock."""


@contextmanager
def file_lock(path: Path, *, wait: bool = True, wait_for_expiry: bool = True) -> Iterator[None]:
    """Hold the lock `path`, whose folder must exist. With `wait=False`, raise `LockHeld` if another process has it.

    Without flock, the lock is a file that its holder renews. A holder that was killed on another machine is then known
    only by its silence, so even `wait=False` watches it for LEASE_SECONDS, unless `wait_for_expiry` is off.
    """
    lock: BaseFileLock = FileLock(path, fallback_to_soft=False)
    try:
        _acquire(lock, -1 if wait else 0)
    except OSError as error:
        if error.errno not in NO_FLOCK:
            raise
        lock = SoftFileLease(f"{path}.lease", lease_duration=LEASE_SECONDS, on_compromise=_stop_process)
        _acquire(lock, -1 if wait else 1.25 * LEASE_SECONDS if wait_for_expiry else 0)
    try:
        yield
    finally:
        lock.release()


def _acquire(lock: BaseFileLock, timeout: float) -> None:
    """A negative `timeout` has no end."""
    try:
        if not 0 <= timeout <= QUIET_SECONDS:
            with suppress(Timeout):
                lock.acquire(timeout=QUIET_SECONDS)
                return
            logger.info("Waiting for another process, which holds %s", lock.lock_file)
        lock.acquire(timeout=timeout)
    except Timeout:
        raise LockHeld(lock.lock_file) from None


def _stop_process(loss: LeaseCompromise) -> None:
    """Called on the renewing thread. Nothing may be saved on the way out, since the files may be another's by now."""
    logger.error(
        f"This process lost its lock {loss.lock_file}, as happens when it is suspended for over {LEASE_SECONDS:.0f} "
        "seconds and another takes over. It stops, so that the two do not write the same files. Repeat the command."
    )
    os._exit(1)
