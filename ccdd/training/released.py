"""The training options that are newer than the first release, so that its runs are still found and resumed."""

from typing import Any

# Dotted key → the value that reproduces the first release. Stored settings that lack a key are read as having that
# value, and a key at that value is left out of the default folder's name.
ADDED_KEYS: dict[str, Any] = {
    "layers": "dit",
    "block_length": None,
    **dict.fromkeys(("lora.rank", "lora.alpha", "lora.targets")),
    "model.backbone": None,
    "model.options": {},
    "loss.name": "denoising",
    "loss.options": {},
    "loss.gamma_dropped": 0.0,
    "model.memory": False,
    "sampler.jumps": None,
    "sampler.noise_scale": 1.0,
    "schedule.name": "lagged",
    "schedule.options": {},
    "optimizer.name": "adamw",
    "optimizer._target_": None,
    "plugins": [],
    "data.bad_records": "refuse",
    "data.max_bad_records": 100,
    "data.reading": 1,
    "data.spelling": "chars",
    "data.chat": "auto",
    **{
        f"{section}.{option}": value
        for section in ("probe", "icl")
        for option, value in {"encoding": "utf-8", "delimiter": None, "quotes": None, "header": True}.items()
    },
    "encoder.kind": None,
    "encoder.options": {},
    "sampler.threshold": 0.9,
    "sampler.entropy_bound": 0.1,
    "trainer.background_checkpoints": "auto",
}
