"""Finding what `checkpoint=` names, and reading and writing checkpoint files. docs/checkpoints.md gives the format."""

import logging
import pickle
import re
import shutil
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ccdd.common.errors import UserError, first_line, require
from ccdd.common.hub import with_data_commit
from ccdd.common.storage import atomic_write
from ccdd.models.location import CONFIG, MERGED, Location

log = logging.getLogger(__name__)
FORMAT = 5
FOLDER, LAST, PREVIOUS, BEST = "checkpoints", "last.ckpt", "previous.ckpt", "best.ckpt"
COLLAPSED = "collapsed.txt"  # beside the checkpoints, while post-training's latest validation has found a collapse
ZIP_FOLDER_FLAG = 0x10
HUB_ID = re.compile(r"(?P<name>(\w[\w.-]*/)?\w[\w.-]*)(@(?P<revision>\S+))?", re.ASCII)
OURS = "diffusion/"  # where a merged export has our own files


class DamagedCheckpoint(UserError):
    pass


def find_checkpoint(location: str | Path) -> Path:
    """A `.ckpt` file, or the last checkpoint of a run folder, or its best if the last has collapsed."""
    path = Path(location).expanduser()
    require(path.exists(), f"There is no checkpoint at {path}. Give a run folder or a .ckpt file.")
    if path.is_file():
        return path
    folder = path / FOLDER if (path / FOLDER).is_dir() else path
    if (folder / COLLAPSED).exists() and (folder / BEST).is_file():
        log.warning(f"The last model of {path} has collapsed, so {folder / BEST} is used.")
        return folder / BEST
    others = ", ".join(sorted(str(file) for file in folder.glob("*.ckpt")))
    fix = f"Name one of its files: {others}." if others else "Give the folder of a run that has saved one."
    require((folder / LAST).is_file(), f"{path} holds no {LAST}. {fix}")
    return folder / LAST


def locate(checkpoint: str | Path) -> Location:
    """Reads no weights. A name whose first part is a folder here is a path, and is never sent to the hub."""
    path, match = Path(checkpoint).expanduser(), HUB_ID.fullmatch(str(checkpoint))
    is_path = isinstance(checkpoint, Path) or path.suffix == ".ckpt" or not match or Path(path.parts[0]).exists()
    if match and not is_path:
        location = Location("", match["name"], match["revision"])
    elif (path / "model.pt").is_file():
        return Location("reference", str(path))
    elif (path / CONFIG).is_file() and not (path / FOLDER).is_dir():
        location = Location("", str(path))
    else:
        return Location("ckpt", str(find_checkpoint(path)))
    config = location.json(CONFIG)
    require(isinstance(config.get("model_type"), str), f"The {CONFIG} of {location.name} names no model_type.")
    if config.get(MERGED) and location.file(OURS + CONFIG):  # a copy that transformers saved keeps only the mark
        return Location("ccdd", location.name, location.revision, location.json(OURS + CONFIG))
    return Location(config["model_type"], location.name, location.revision, config)


def _verify_archive(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        # No checksum covers these fields, and where they are wrong torch returns other bytes without a word.
        for entry in archive.infolist():
            if entry.external_attr & ZIP_FOLDER_FLAG or entry.compress_type != zipfile.ZIP_STORED:
                raise zipfile.BadZipFile(f"{entry.filename} is not stored as torch stores it")
        if broken := archive.testzip():
            raise zipfile.BadZipFile(f"{broken} fails its checksum")


def read_checkpoint(path: Path) -> dict[str, Any]:
    """The file's contents, after checking every checksum in it. Tensors are mapped, not copied."""
    import torch  # not at the top, so that a mistyped checkpoint is refused at once

    from ccdd.formats.migrate import migrated_checkpoint

    foreign = f"{path} is not a CCDD checkpoint. Give a run folder or a .ckpt file that `ccdd train` wrote."
    try:
        _verify_archive(path)
        contents = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError as error:  # it is whole, and holds objects that would have to be imported
        raise UserError(foreign) from error
    except PermissionError:
        raise
    except Exception as error:  # damage can surface as almost any error of Python's zip reader, or of torch's
        previous = path.with_name(PREVIOUS)
        fix = f"Use the one before it, {previous}." if previous != path and previous.exists() else "Copy it again."
        cause = f"{path} is cut off or damaged, or is not a checkpoint ({first_line(error)})."
        raise DamagedCheckpoint(f"{cause}\n{fix}") from error
    require(isinstance(contents, dict) and isinstance(contents.get("ccdd"), dict), foreign)
    version = contents["ccdd"].get("format")
    require(
        version in range(1, FORMAT + 1),
        f"{path} has format {version}, and this release reads 1 to {FORMAT}. Upgrade ccdd.",
    )
    return migrated_checkpoint(contents)


def lineage(config: dict[str, Any], path: str | Path = ".") -> Iterator[dict[str, Any]]:
    """A run's settings, then those of each run that it was tuned or branched from, as far as they are still found.

    A parent's path is stored as it was typed, so it is also tried from the folders above the run's own `path`.
    Its settings come with its `data_key`.
    """
    yield config
    seen: set[str | None] = {None}
    with suppress(UserError, OSError):
        while (parent := config.get("branch") or config.get("checkpoint")) not in seen:
            seen.add(parent)
            places = (folder / str(parent) for folder in (Path(), *Path(path).absolute().parents))
            stored = read_checkpoint(path := find_checkpoint(next(filter(Path.exists, places), str(parent))))["ccdd"]
            config = with_data_commit(stored["config"], stored.get("commits", {}))
            yield config | {"data_key": stored.get("data_key")}


def write_checkpoint(contents: dict[str, Any], path: Path, copies: Sequence[Path] = (), rotate: bool = True) -> None:
    """Replace `path`, keeping what it held as `previous.ckpt`. Killed at any moment, it leaves only whole files.

    The copies come first, so that a run resumed from `path` never believes in a best checkpoint that was not written.
    """
    import torch

    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as file:
        try:
            torch.save(contents, file)
        except RuntimeError as error:  # torch's writer hides a failed write behind an error of its own
            raise (error.__context__ if isinstance(error.__context__, OSError) else error) from None
        file.flush()
        for copy in copies:
            with open(file.name, "rb") as source, atomic_write(copy) as target:
                shutil.copyfileobj(source, target)
        if rotate and path.exists():
            (previous := path.with_name(PREVIOUS)).unlink(missing_ok=True)
            try:
                previous.hardlink_to(path)  # `path` stays in place until the new file replaces it
            except OSError:
                path.rename(previous)  # a file system without links
