"""What `sample` and `evaluate` share."""

from dataclasses import fields
from pathlib import Path
from typing import Any

from ccdd.errors import require
from ccdd.sampling.settings import Sampler
from ccdd.storage import fingerprint


def output_folder(config: dict[str, Any], name: str) -> Path:
    """By default it is named after the settings, so that the same command finds it again and no other does."""
    folder = Path(str(config["output_dir"] or f"outputs/{name}-{fingerprint(config)[:6]}")).expanduser()
    blocking = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    require(blocking.is_dir(), f"{blocking} is a file, so it cannot hold the output. Set output_dir to a folder.")
    return folder


def split_sampler(config: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The sampler's options, and the others."""
    names = {field.name for field in fields(Sampler)}
    return {k: v for k, v in config.items() if k in names}, {k: v for k, v in config.items() if k not in names}
