"""One command at a time writes a run's folder, and only its checkpoints decide whether it resumes."""

import errno
import fcntl
import shutil

import pytest

from ccdd import UserError
from ccdd.callbacks.progress import HistoryLogger
from ccdd.commands.main import main
from ccdd.common.history import read_history
from ccdd.training.plan import Plan
from tests.support.runs import stored, train, train_arguments

ROWS = {2: {"a": 1.5}, 4: {"a": 2.5, "b": 0.001}}


@pytest.mark.parametrize("has_flock", [True, False])
def test_a_command_that_starts_while_another_prepares_its_data_is_refused(tmp_path, capsys, monkeypatch, has_flock):
    make_data, statuses = Plan.make_data, []

    def slow(*arguments):
        monkeypatch.setattr(Plan, "make_data", make_data)
        statuses.append(main(train_arguments(tmp_path / "run", "max_steps=1", "seed=2")))
        return make_data(*arguments)

    def no_flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(Plan, "make_data", slow)
    if not has_flock:
        monkeypatch.setattr(fcntl, "flock", no_flock)
        monkeypatch.setattr("ccdd.common.locks.LEASE_SECONDS", 0.6)
    assert stored(train(tmp_path / "run", "max_steps=1"))["ccdd"]["config"]["seed"] == 1
    assert statuses == [1] and "Another process" in capsys.readouterr().err


def test_a_mark_quotes_and_an_unfinished_row_do_not_disturb_metrics(tmp_path):
    (tmp_path / "metrics.csv").write_bytes(b'\xef\xbb\xbf"step","a","b"\r\n2,1.5,\r\n4,2.5,1E-03\r\n6,3')
    assert read_history(tmp_path) == ROWS


@pytest.mark.parametrize(
    "content", [b"\xff\x00", b"a,b\n1,2\n", b"step,a\n2,good\n", b"step,a\n,1\n", b"step,a\n2,1,5\n"]
)
def test_unreadable_metrics_are_named(tmp_path, content):
    (tmp_path / "metrics.csv").write_bytes(content)
    with pytest.raises(UserError, match=r"metrics\.csv is not as training wrote it"):
        read_history(tmp_path)


def test_metrics_that_are_saved_over_or_blocked_during_a_run_lose_no_row(tmp_path):
    logger, path = HistoryLogger(tmp_path / "run", 0), tmp_path / "run/metrics.csv"
    logger.log_metrics({"a": 1.5}, 2)
    with pytest.raises(FileNotFoundError):
        logger.flush()
    path.parent.mkdir()
    logger.log_metrics(ROWS[4], 4)
    logger.flush()
    path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    logger.log_metrics({"a": 3.5}, 6)
    logger.flush()
    assert read_history(path.parent) == ROWS | {6: {"a": 3.5}}


def test_no_side_file_blocks_a_resume(trained, tmp_path, capsys):
    run = shutil.copytree(trained, tmp_path / "run")
    for name in ("metrics.csv", "config.yaml"):
        (run / name).write_bytes(b"\xff\x00 my notes")
    for name in ("loss.png", "training_samples.jsonl"):
        (run / name).unlink(missing_ok=True)
        (run / name).mkdir()
    (run / "checkpoints/.last.ckpt.0123456789abcdef.partial").write_bytes(b"left by a kill")
    assert stored(train(run, "max_steps=7", plot=True))["global_step"] == 7
    assert "metrics.1.csv" in capsys.readouterr().err and list(read_history(run)) == [7]
    assert (run / "metrics.1.csv").read_bytes() == (run / "config.1.yaml").read_bytes() == b"\xff\x00 my notes"
    assert not list(run.glob("checkpoints/*.partial"))
