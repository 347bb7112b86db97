"""How Lightning reads and writes our checkpoints: verified, atomically, and if wanted while training goes on."""

from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

from lightning.pytorch.plugins.io import CheckpointIO
from lightning_utilities import apply_to_collection
from torch import Tensor

from ccdd.models.checkpoint import read_checkpoint, write_checkpoint


def _copied(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """In the host's memory, sharing nothing with the model or with a file."""
    return apply_to_collection(checkpoint, Tensor, lambda tensor: tensor.detach().to("cpu", copy=True))


class AtomicIO(CheckpointIO):
    """Writes on rank 0. It keeps a failure for `Checkpoints` to tell all ranks, which would otherwise wait for it."""

    def __init__(self, last: Path, rotate: bool, background: bool) -> None:
        """`last` is the file that the run resumes from. Any other is written for a callback of the user's."""
        self.last, self.background = last, background
        self.rotate = rotate  # false while the last checkpoint is damaged, and must not replace the one before it
        self.copies: list[Path] = []  # further places for the next checkpoint
        self._failure: str | None = None
        self._writing: Future[None] | None = None

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        copies, self.copies = self.copies, []
        if Path(path).resolve() != self.last.resolve():
            write_checkpoint(checkpoint, Path(path), rotate=False)
        elif self.background:
            self.wait()
            writer = ThreadPoolExecutor(1, "ccdd-checkpoint")
            self._writing = writer.submit(self._write, _copied(checkpoint), copies)
            writer.shutdown(wait=False)
        else:
            self._write(checkpoint, copies)

    def _write(self, checkpoint: dict[str, Any], copies: list[Path]) -> None:
        try:
            write_checkpoint(checkpoint, self.last, copies, self.rotate)
            self.rotate = True
        except OSError as error:
            self._failure = error.strerror or str(error)

    def has_failed(self) -> bool:
        """Does not wait for a write that is under way."""
        crashed = self._writing is not None and self._writing.done() and self._writing.exception() is not None
        return crashed or self._failure is not None

    def wait(self) -> str | None:
        """Until the last checkpoint is on disk. Returns the reason if it could not be written."""
        if self._writing is not None:
            self._writing.result()
        return self._failure

    def teardown(self) -> None:
        """Also after an error, so that nothing is written once the folder's lock is released."""
        if self._writing is not None:
            wait([self._writing])

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: Any = None) -> dict[str, Any]:
        return _copied(read_checkpoint(Path(path)))

    def remove_checkpoint(self, path: Any) -> None:
        Path(path).unlink(missing_ok=True)
