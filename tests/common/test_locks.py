import errno
import fcntl
import os
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from ccdd.common import locks
from ccdd.common.locks import LockHeld, file_lock


def remove_flock(monkeypatch, code=errno.ENOSYS):
    def flock(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(locks, "LEASE_SECONDS", 0.5)


@pytest.mark.parametrize("code", [None, *locks.NO_FLOCK])
def test_one_holder_at_a_time_with_or_without_flock(tmp_path, monkeypatch, code):
    if code is not None:
        remove_flock(monkeypatch, code)
        monkeypatch.setattr(locks, "LEASE_SECONDS", 60.0)
    counter = tmp_path / "counter"
    counter.write_text("0")

    def add_one(_):
        with file_lock(tmp_path / "lock"):
            value = int(counter.read_text())
            time.sleep(0.01)
            counter.write_text(str(value + 1))

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(add_one, range(3)))
    assert counter.read_text() == "3"
    second = file_lock(tmp_path / "lock", wait=False, wait_for_expiry=False)
    with file_lock(tmp_path / "lock"), pytest.raises(LockHeld), second:
        pass


def test_without_flock_a_holder_killed_on_another_machine_is_replaced(tmp_path, monkeypatch):
    remove_flock(monkeypatch)
    lease = tmp_path / "lock.lease"
    with file_lock(tmp_path / "lock"):
        record = lease.read_text()
    assert socket.gethostname() in record
    lease.write_text(record.replace(socket.gethostname(), "another-node"))
    with pytest.raises(LockHeld), file_lock(tmp_path / "lock", wait=False, wait_for_expiry=False):
        pass
    with file_lock(tmp_path / "lock"):
        assert "another-node" not in lease.read_text()


def test_without_flock_a_process_that_lost_its_lock_stops(tmp_path, monkeypatch):
    remove_flock(monkeypatch)
    stopped = threading.Event()
    monkeypatch.setattr(os, "_exit", lambda status: stopped.set())
    with file_lock(tmp_path / "lock"):
        (tmp_path / "lock.lease").unlink()
        assert stopped.wait(30)
