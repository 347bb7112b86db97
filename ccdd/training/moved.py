"""A run may resume with its encoder or tokenizer in another place, as long as they are the same."""

import logging
from typing import Any

from ccdd.common.hub import is_commit
from ccdd.data.separator import load_separators
from ccdd.data.tokenizers.tokenizer import Tokenizer
from ccdd.encoders.settings import kind_of

log = logging.getLogger(__name__)


def with_new_places(before: dict[str, Any], config: dict[str, Any], model: dict[str, Any]) -> dict[str, Any]:
    """The run's settings `before`, with the names and revisions of `config` where those may stand in.

    `model` is the checkpoint's. A tokenizer is compared here, and an encoder's weights when it is restored.
    """
    encoder = model["encoder"]
    has_hash = encoder is not None and kind_of(encoder.get("kind"), encoder["name"]) == "contextual"
    moved = dict(before)
    for section in ("encoder", "tokenizer"):
        old, new = ({key: settings[section][key] for key in ("name", "revision")} for settings in (before, config))
        if old == new or {old["name"], new["name"]} & {None, "bpe", "chars"}:
            continue
        if section == "encoder" and encoder is not None:
            # Under the same name only a commit is looked up: for a branch, the stored commit would be loaded.
            accepted = has_hash and (new["name"] != old["name"] or is_commit(new["revision"] or old["revision"]))
        else:
            ours = Tokenizer.from_state(model["tokenizer"]).fingerprint
            accepted = any(theirs.fingerprint == ours for theirs in load_separators(new["name"], new["revision"]))
        if accepted:
            moved[section] = before[section] | new
            log.info(f"Looking for the run's {section} at {new['name']}.")
    return moved
