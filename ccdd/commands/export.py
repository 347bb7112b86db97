"""`ccdd export`."""

import json
import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from ccdd.commands.outputs import CheckpointOptions, output_folder
from ccdd.common.errors import UserError, first_line, require
from ccdd.common.locks import LockHeld, file_lock
from ccdd.common.options import validated
from ccdd.common.storage import read_json, write_text
from ccdd.models.location import CONFIG, Loading
from ccdd.options.layers import Request

log = logging.getLogger(__name__)
PARTIAL, MOVED = ".partial", "moved.json"


@dataclass(frozen=True, kw_only=True)
class Settings(CheckpointOptions):
    merge: bool = True  # a model on a transformers base becomes a transformers folder; false keeps only its adapters
    output_dir: str | None = None  # an empty or new folder; null is outputs/export-<hash of the settings>


def _require_empty(folder: Path) -> list[Path]:
    """Returns what an export that was killed left there, which does not count."""
    moved = (read_json(folder / PARTIAL / MOVED) or {}).get("names", [])
    found = list(folder.iterdir()) if folder.exists() else []
    is_empty = all(path.name.startswith(PARTIAL) or path.name in moved for path in found)
    require(is_empty, f"{folder} is not empty. Choose another output_dir.")
    return [path for path in found if path.name != PARTIAL]


@contextmanager
def _staged(folder: Path) -> Iterator[Path]:
    """A place to write, whose files then move into `folder`. The config goes last, so a folder with one is whole."""
    work, staging = folder / PARTIAL, folder / PARTIAL / "files"
    work.mkdir(parents=True, exist_ok=True)
    with file_lock(work / "lock", wait=False):
        for path in filter(Path.exists, [*_require_empty(folder), staging]):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        staging.mkdir()
        try:
            yield staging
            names = sorted({path.name for path in staging.iterdir()} - {CONFIG})
            write_text(work / MOVED, json.dumps({"names": names}))
        except BaseException:
            shutil.rmtree(work, ignore_errors=True)
            raise
        for name in (*names, CONFIG):
            (staging / name).rename(folder / name)
    shutil.rmtree(work)


def export(request: Request) -> None:
    config = request.merge().config
    settings, folder = validated(Settings, config), output_folder(config, "export").resolve()
    _require_empty(folder)
    location = settings.locate("export")

    # Imported only now, so that a bad option is refused without waiting for torch.
    from ccdd.common.devices import pick_device
    from ccdd.formats.export import write_export
    from ccdd.formats.loading import open_model

    model = open_model(location, Loading(pick_device("cpu"), settings.weights, "32-true"))
    require(not model.spec.is_outside, f"{model.path} is a transformers model already, so there is nothing to export.")
    base = model.spec.architecture.base
    require(
        settings.merge or base is None or base.lora,
        f"{model.path} has no adapters to keep apart from its base. Leave out merge=false.",
    )
    try:
        with _staged(folder) as staging:
            write_export(model, staging, settings.merge)
    except LockHeld:
        raise UserError(f"Another export is writing to {folder}. Wait for it, or choose another output_dir.") from None
    except Exception as error:  # safetensors and tokenizers wrap a failed write in errors of their own
        if not isinstance(error, OSError) and "os error" not in str(error):
            raise
        raise UserError(
            f"The export could not be written to {folder}: {first_line(error)}\n"
            "Check the free disk space, your quota and `ulimit -f`, then repeat the command."
        ) from error
    log.info(f"Exported the {model.weights} weights to {folder}")
