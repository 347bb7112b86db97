"""From settings to the method and the model's spec, and to the objects that the user names by `_target_`."""

import logging
from dataclasses import fields, replace
from typing import Any, TypeVar

import tokenizers
from hydra.errors import InstantiationException
from hydra.utils import instantiate

from ccdd.backbones.architecture import ABILITIES, IMPORTED_FORMS, Architecture, Lora, matched_depth
from ccdd.common.errors import UserError, first_line, require
from ccdd.common.options import validated
from ccdd.common.registry import lookup
from ccdd.data.corpus import Source
from ccdd.data.tokenizers.tokenizer import Tokenizer
from ccdd.diffusion.tokens import TokenProcess
from ccdd.encoders.base import Encoder, LookupEncoder
from ccdd.methods.base import Method
from ccdd.methods.build import build_method, method_class
from ccdd.methods.objective import Objective
from ccdd.models.spec import ModelSpec
from ccdd.puzzles.source import PuzzleSource
from ccdd.puzzles.spelling import Spelling
from ccdd.training.settings import TARGET, TrainSettings

log = logging.getLogger(__name__)
CAUSAL_OFFERS, MASKED_OFFERS = {"causal", "no_latent"}, {"bidirectional", "latent", "no_latent", "blocks"}  # of a base
Built = TypeVar("Built")


def instantiated(options: dict[str, Any], key: str, kind: type[Built], *arguments: Any) -> Built:
    """The object that the user's own options under `key` name by `_target_`. A checkpoint's never come here."""
    try:
        built = instantiate(options, *arguments, _convert_="all")
    except InstantiationException as error:
        raise UserError(
            f"{key} cannot be made from {options[TARGET]}: {first_line(error.__cause__ or error)}\n"
            "Check the class's path and its arguments. For a module in the working folder, add 'plugins=[its_name]'."
        ) from error
    require(isinstance(built, kind), f"{key}.{TARGET} is {options[TARGET]}. Name a subclass of {kind.__name__}.")
    return built


def asked_spelling(settings: TrainSettings, source: Source) -> Spelling | None:
    return source.fixed_spelling("causal" in settings.needs) if isinstance(source, PuzzleSource) else None


def make_method(settings: TrainSettings, vocab_size: int, mask_id: int) -> Method:
    """Without a latent there is nothing to lag behind, so the tokens keep the one clock."""
    name, p_uniform = settings.model.name, settings.p_uniform if settings.noise == "gidd" else 0.0
    joint = {"lag": settings.schedule.lag, "latent_scale": settings.schedule.latent_scale, "path": settings.latent_path}
    joint["latents_only"] = method_class(name).latents_only
    schedule = (joint if "latent" in settings.needs else {}) | settings.schedule.options
    given = vars(settings) | vars(settings.loss)
    objective = {one.name: given[one.name] for one in fields(Objective)} | settings.loss.options
    return build_method(
        name,
        TokenProcess(vocab_size, mask_id, settings.noise, p_uniform),
        validated(lookup("schedule", settings.schedule.name), schedule, "schedule.options."),
        validated(lookup("objective", settings.loss.name), objective, "loss.options."),
        settings.method.options,
        settings.block_length,
    )


def _require_offered(method: Method, architecture: Architecture, name: str) -> None:
    if (base := architecture.base) is None:
        network, offers = f"the backbone {architecture.kind}", lookup("backbone", architecture.kind).offers
    else:
        network, offers = base.name, CAUSAL_OFFERS if base.causal else MASKED_OFFERS
    for need, meaning in ABILITIES.items():
        needed = need in method.needs or (need == "memory" and architecture.memory)
        require(
            not needed or need in offers,
            f"With these options model={name} needs a network that {meaning}, which {network} does not offer.",
        )


def _on_base(
    settings: TrainSettings, ours: Architecture, earlier: Architecture, tokenizer: Tokenizer, layout: str
) -> Architecture:
    """`ours` is what the settings describe, and `earlier` is the outside model, or one that was tuned from it."""
    base, chosen = earlier.base, settings.lora
    assert base is not None
    require(
        settings.seq_len <= base.window,
        f"seq_len is {settings.seq_len}, but {base.name} reads only {base.window} tokens"
        + (" before LongRoPE rescales its positions. Lower it." if "longrope" in str(base.config) else ". Lower it."),
    )
    require(
        not chosen.rank or settings.optimizer.name != "muon",
        "Muon trains whole matrices, which lora.rank freezes. Use optimizer=adamw.",
    )
    end = tokenizer.chat.end if layout == "chat" and tokenizer.chat.end != tokenizer.eos_id else None
    added = (base.lora.experts, base.lora.end_of_turn) if base.lora else (True, end)
    lora = Lora(chosen.rank, chosen.alpha or chosen.rank, chosen.targets, *added) if chosen.rank else None
    require(
        lora == base.lora or earlier.kind == "outside" or (base.frozen and base.lora is None),
        f"{settings.checkpoint} was trained with other lora options. Leave them out, or start from its export:\n"
        f"ccdd export checkpoint={settings.checkpoint}",
    )
    if settings.model.dropout and lora is None:
        log.warning("model.dropout does nothing here: it needs lora.rank. The base keeps the dropout of its config.")
    require(
        base.causal == (settings.model.name == "ar"),
        f"{settings.checkpoint} has {'causal' if base.causal else 'full'} attention. Start from {base.name}.",
    )
    framed = layout != "chat" or tokenizer.chat.is_plain
    base = replace(base, lora=lora, frozen=lora is not None, framed=framed)
    return replace(ours, kind="pretrained", base=base, cond_dim=ours.cond_dim if ours.latent_dim else 0)


def make_spec(
    settings: TrainSettings, tokenizer: Tokenizer, layout: str, encoder: Encoder | None, earlier: ModelSpec | None
) -> ModelSpec:
    method = make_method(settings, tokenizer.vocab_size, tokenizer.mask_id)
    latent_dim = 0 if encoder is None else encoder.dim
    kind = settings.model.backbone or method.backbone
    architecture = settings.architecture(kind, tokenizer.vocab_size, tokenizer.mask_id, latent_dim)
    architecture = method.fitted(replace(architecture, loops=settings.loops), table=isinstance(encoder, LookupEncoder))
    if earlier is not None and earlier.architecture.base is not None:
        architecture = _on_base(settings, architecture, earlier.architecture, tokenizer, layout)
    elif earlier is not None:
        require(
            not settings.lora.rank,
            f"lora.rank is for transformers models, and {settings.checkpoint} is one of our own. Leave it out.",
        )
        positions = earlier.architecture.learned_positions
        require(
            not positions or settings.seq_len <= positions,
            f"seq_len is {settings.seq_len}, but the checkpoint has learned only {positions} positions. Lower it.",
        )
        kept = {name: getattr(earlier.architecture, name) for name in ("learned_positions", *IMPORTED_FORMS)}
        same_blocks = architecture.kind == earlier.architecture.kind
        depth = earlier.architecture.depth if same_blocks else matched_depth("mmdit", earlier.architecture.depth)
        architecture = replace(architecture, depth=depth, **kept)
    _require_offered(method, architecture, settings.model.name)
    validated(method.rule(settings.sampler).Options, settings.sampler.reveal_options, "sampler.reveal_options.")
    return ModelSpec(
        name=settings.model.name,
        architecture=architecture,
        method=method,
        latent_masking=settings.latent_masking,
        sampler=settings.sampler,
        tokenizer=tokenizer,
        seq_len=settings.seq_len,
        layout=layout,
        encoder=None if encoder is None else encoder.stored(),
    )


def untrained_spec(settings: TrainSettings, vocab_size: int, earlier: ModelSpec | None = None) -> ModelSpec:
    """With numbered tokens and lookup latents, so that it needs no data and no download."""
    numbers = tokenizers.models.WordLevel({str(number): number for number in range(vocab_size - 2)}, "0")
    tokenizer = earlier.tokenizer if earlier else Tokenizer(tokenizers.Tokenizer(numbers), "numbers")
    encoder = LookupEncoder.random(vocab_size, settings.encoder.dim) if "latent" in settings.needs else None
    return make_spec(settings, tokenizer, "packed", encoder, earlier)
