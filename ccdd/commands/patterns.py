"""`checkpoint=runs/study/*`: the checkpoints that a pattern stands for."""

import glob
import logging
import re
from collections.abc import Sequence
from pathlib import Path

from ccdd.common.errors import require

log = logging.getLogger(__name__)
SIGNS_OF_A_MODEL = ("checkpoints/*.ckpt", "last.ckpt", "config.json", "model.pt")


def _natural(name: str) -> list[str | int]:
    """Sorts seed=2 before seed=10."""
    return [int(part) if place % 2 else part for place, part in enumerate(re.split(r"(\d+)", name))]


def _matches(pattern: str) -> list[str]:
    """Other files are passed over in silence. A folder without a checkpoint may be a run that failed."""
    found = []
    for path in map(Path, sorted(glob.glob(str(Path(pattern).expanduser()), recursive=True), key=_natural)):
        if any(any(path.glob(sign)) for sign in SIGNS_OF_A_MODEL) if path.is_dir() else path.suffix == ".ckpt":
            found.append(str(path))
        elif path.is_dir() and not (path / "results.json").exists():
            log.warning(f"{path} holds no checkpoint, so it is left out.")
    require(found, f"{pattern} matches no run folder or .ckpt file. Check the path, and that training has saved one.")
    return found


def expand_patterns(names: Sequence[str]) -> list[str]:
    """Each checkpoint once, at its first mention. A path that exists is never a pattern."""
    is_pattern = {name: re.search(r"[*?\[]", name) and not Path(name).expanduser().exists() for name in names}
    return list(dict.fromkeys(match for name in names for match in (_matches(name) if is_pattern[name] else [name])))
