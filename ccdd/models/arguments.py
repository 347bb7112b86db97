"""Checks what a caller gives to a `Model`, so that a mistake gets a message that names the argument."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, fields, replace
from numbers import Integral
from typing import TYPE_CHECKING, Any

from ccdd.common.errors import require
from ccdd.common.options import MOST, validated
from ccdd.common.registry import names
from ccdd.data.messages import SHAPE, Message, read_message
from ccdd.sampling.rules import rule_class
from ccdd.sampling.settings import LATENT_OPTIONS, RULE_OPTIONS, Sampler

if TYPE_CHECKING:
    from ccdd.models.model import Model


def require_whole(**arguments: Any) -> None:
    for name, value in arguments.items():
        is_whole = isinstance(value, Integral) and not isinstance(value, bool)
        require(is_whole, f"{name} is {value!r}. It must be a whole number, without a point.")


def require_positive(**arguments: Any) -> None:
    require_whole(**arguments)
    for name, value in arguments.items():
        require(1 <= value <= MOST, f"{name} is {value}. It must be at least 1, and at most {MOST:,}.")


def _require_characters(given: Any, name: str) -> None:
    found = re.search("[\ud800-\udfff]", json.dumps(given, ensure_ascii=False, default=str))
    require(not found, f"{name} holds half of a surrogate pair, which is no character. Repair or remove it.")


def text_of(value: Any, name: str) -> str:
    require(isinstance(value, str), f"{name} is {type(value).__name__}, not text. Give a string.")
    _require_characters(value, name)
    return value


def list_of(values: Any, name: str) -> list[Any]:
    is_list = isinstance(values, Iterable) and not isinstance(values, str | bytes | Mapping)
    require(is_list, f"{name} is one {type(values).__name__}. Put it in a list.")
    return list(values)


def texts_of(values: Any, name: str) -> list[str]:
    return [text_of(value, f"{name}[{place}]") for place, value in enumerate(list_of(values, name))]


def is_conversation(value: Any) -> bool:
    return isinstance(value, Sequence) and len(value) > 0 and isinstance(value[0], Mapping | Message)


def prompts_of(prompt: Any, messages: Any = None) -> list[str | list[Message]]:
    """From one prompt or a list of them. Each is a text, or a list of messages."""
    require(prompt is None or messages is None, "prompt and messages exclude each other. Give one.")
    given = next((value for value in (prompt, messages) if value is not None), "")
    several = isinstance(given, Iterable) and not isinstance(given, str | Mapping) and not is_conversation(given)
    prompts = list(given) if several else [given]
    require(
        messages is None or (prompts and all(map(is_conversation, prompts))),
        f"The messages must be a list like [{SHAPE}]. Give plain text as prompt=.",
    )
    require(prompts, "The list of prompts is empty. Give at least one, or none at all.")
    require(
        all(isinstance(one, str) or is_conversation(one) for one in prompts),
        f"A prompt must be a text, or a list of messages like [{SHAPE}].",
    )
    _require_characters(prompts, "The prompt")
    return [
        one if isinstance(one, str) else [read_message(item, f"messages[{place}]") for place, item in enumerate(one)]
        for one in prompts
    ]


def sampler_of(model: "Model", **options: Any) -> Sampler:
    """The model's own sampler, with the options that are not None."""
    spec, warn = model.spec, model.warn
    chosen = {key: value for key, value in options.items() if value is not None}
    validated(Sampler, chosen)  # before any is read
    stored, own = asdict(spec.sampler), chosen.pop("reveal_options", {})
    same_rule = chosen.get("reveal", stored["reveal"]) == stored["reveal"]
    own = (stored["reveal_options"] if same_rule else {}) | own
    sampler = validated(Sampler, stored | chosen | {"reveal_options": own})
    if spec.method.causal:  # it takes a step for each position
        sampler = replace(sampler, steps=spec.seq_len)
    rule = rule_class(sampler.reveal)
    if sampler.time_grid != spec.sampler.time_grid:
        sampler.require_grid_read(rule.pace)
    unread = LATENT_OPTIONS - {"guidance", *spec.method.latent_options}
    for name in sorted(unread | ({"time_grid", "start_time"} if spec.method.exact else set())):
        if getattr(sampler, name) != stored[name]:
            warn(f"{name} changes nothing, since this {spec.name} model does not read it.")
    for name in RULE_OPTIONS:
        if name in chosen and name not in rule.options:
            readers = [reveal for reveal in names("reveal") if name in rule_class(reveal).options]
            warn(f"{name} acts only under reveal={' or '.join(readers)}.")
            sampler = replace(sampler, **{name: getattr(spec.sampler, name)})
    for name in own.keys() - {field.name for field in fields(rule.Options)}:
        readers = [other for other in names("reveal") if name in {f.name for f in fields(rule_class(other).Options)}]
        require(readers, f"No reveal rule has the option reveal_options.{name}.")
        warn(f"reveal_options.{name} acts only under reveal={' or '.join(readers)}.")
        del sampler.reveal_options[name]
    require(
        sampler.prompt_guidance == 1 or (spec.method.predicts_one_mask and not spec.method.exact),
        f"prompt_guidance and negative_prompt are for masked diffusion, which {spec.name} is not. Leave them out.",
    )
    followed = spec.method.rule(sampler)  # refuses a rule that this model cannot follow
    if followed.adaptive and not rule_class(spec.sampler.reveal).adaptive and "steps" not in chosen:
        sampler = replace(sampler, steps=spec.seq_len)  # the checkpoint's steps are not meant as a limit
    if sampler.guidance != 1 and not spec.is_joint:
        warn(f"{model.path} has no latent, so guidance changes nothing.")
    elif sampler.guidance != 1 and spec.never_dropped_latent:
        warn(f"{model.path} was trained with p_drop=0, so guidance other than 1 uses an untrained branch.")
    return sampler
