"""From settings to the data, the encoder and the LightningModule."""

import logging
import re
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import tokenizers
import torch

from ccdd.backbones.architecture import IMPORTED_FORMS, matched_depth
from ccdd.callbacks.analysis import Analysis, InContextLearning, Probing
from ccdd.common.errors import UserError, require
from ccdd.common.options import validated
from ccdd.common.registry import Kind, lookup
from ccdd.common.storage import cache_root, human_bytes
from ccdd.data.corpus import Source
from ccdd.data.module import VALIDATION_BATCH, TextDataModule
from ccdd.data.prepare import load_tokenizer
from ccdd.data.tokenizers.tokenizer import Tokenizer
from ccdd.diffusion.process import Process
from ccdd.diffusion.tokens import TokenProcess
from ccdd.encoders.base import Encoder, LookupEncoder
from ccdd.encoders.blocks import by_blocks
from ccdd.encoders.build import build_encoder, restore_encoder
from ccdd.encoders.cache import LatentCache
from ccdd.encoders.contextual import encodes_in_bf16
from ccdd.models.likelihood import measures
from ccdd.models.spec import ModelSpec
from ccdd.modules.base import DiffusionModule
from ccdd.modules.models import MODULES
from ccdd.modules.settings import Recipe
from ccdd.puzzles.fixed.spelling import Spelling
from ccdd.puzzles.source import PuzzleSource
from ccdd.sampling.rules import make_rule
from ccdd.sampling.times import sampling_times
from ccdd.training.pretrained import on_base
from ccdd.training.settings import LossSettings, ScheduleSettings, TrainSettings

log = logging.getLogger(__name__)


def asked_spelling(settings: TrainSettings, source: Source) -> Spelling | None:
    causal = settings.model.kind.decoding == "causal"
    return source.fixed_spelling(causal) if isinstance(source, PuzzleSource) else None


def make_data(settings: TrainSettings, source: Source, earlier: ModelSpec | None) -> TextDataModule:
    """`earlier` is the model that is resumed or fine-tuned. Its tokenizer and targets are kept."""
    cache, chosen = cache_root(settings.cache_dir), settings.tokenizer
    spelling = asked_spelling(settings, source)
    if earlier is not None:
        tokenizer = earlier.tokenizer
        kept = "fixed" if isinstance(tokenizer, Spelling) else "chars"
        require(
            isinstance(tokenizer, Spelling) == (spelling is not None),
            f"The checkpoint keeps the spelling that it was trained with. Give it puzzles with data.spelling={kept}.",
        )
    elif spelling is not None:
        require(chosen.name is None, "data.spelling=fixed has its own tokens. Leave out tokenizer.name.")
        tokenizer = spelling
    else:
        name = chosen.name or source.default_tokenizer or settings.encoder.name or "bpe"
        revision = chosen.revision or (settings.encoder.revision if name == settings.encoder.name else None)
        tokenizer = load_tokenizer(name, source, settings.seq_len, cache, chosen.vocab_size, revision)
    return TextDataModule.from_config(asdict(settings), source, tokenizer)


def make_encoder(
    settings: TrainSettings, data: TextDataModule, earlier: ModelSpec | None, device: torch.device
) -> Encoder | None:
    if not settings.model.kind.has_latents:
        return None
    if earlier is not None and earlier.encoder is not None:
        encoder = restore_encoder(earlier.encoder, data.tokenizer, settings.encoder.name, settings.encoder.revision)
    else:
        cache = cache_root(settings.cache_dir)
        encoder = build_encoder(settings.encoder, data.tokenizer, data.sample_batch, settings.seq_len, cache, device)
    require(
        settings.latent_masking == "zero" or encoder.reads_masks,
        "latent_masking=reencode needs an encoder that knows the mask token, such as roberta or minilm, and that "
        "encoder's tokenizer. Use latent_masking=zero.",
    )
    return encoder


def _part(kind: Kind, chosen: LossSettings | ScheduleSettings, shared: dict[str, Any]) -> Any:
    """A registered dataclass, with the options that all of its kind take and with its own."""
    prefix = "loss.options." if kind == "objective" else "schedule.options."
    return validated(lookup(kind, chosen.name), shared | chosen.options, prefix)


def make_spec(
    settings: TrainSettings, tokenizer: Tokenizer, layout: str, encoder: Encoder | None, earlier: ModelSpec | None
) -> ModelSpec:
    kind = settings.model.kind
    architecture = settings.architecture(tokenizer.vocab_size, tokenizer.mask_id, 0 if encoder is None else encoder.dim)
    if earlier is not None and earlier.architecture.base is not None:
        architecture = on_base(settings, architecture, earlier.architecture, tokenizer, layout)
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
    objective = _part("objective", settings.loss, settings.objective_options())
    if objective.jumps:
        architecture = replace(architecture, jumps="table" if isinstance(encoder, LookupEncoder) else "contextual")
    schedule = _part("schedule", settings.schedule, settings.schedule_options())
    p_uniform = settings.p_uniform if settings.noise == "gidd" else 0.0
    noising = TokenProcess(tokenizer.vocab_size, tokenizer.mask_id, settings.noise, p_uniform)
    process = Process(noising, schedule, kind.decoding, settings.block_length)
    make_rule(settings.sampler, process)  # refuse now what the first validation would
    sampling_times(settings.sampler, schedule)
    spec = ModelSpec(
        name=settings.model.name,
        architecture=architecture,
        process=process,
        objective=objective,
        latent_masking=settings.latent_masking,
        sampler=settings.sampler,
        tokenizer=tokenizer,
        seq_len=settings.seq_len,
        layout=layout,
        encoder=None if encoder is None else encoder.stored(),
    )
    if spec.never_dropped_latent and not kind.latents_only:
        log.warning("With p_drop=0 the model never trains without its latent, so ppl_bound and guidance will be poor.")
    return spec


def untrained_spec(settings: TrainSettings, vocab_size: int) -> ModelSpec:
    """With numbered tokens and lookup latents, so that it needs no data and no download."""
    numbers = tokenizers.models.WordLevel({str(number): number for number in range(vocab_size - 2)}, "0")
    tokenizer, joint = Tokenizer(tokenizers.Tokenizer(numbers), "numbers"), settings.model.kind.has_latents
    encoder = LookupEncoder.random(vocab_size, settings.encoder.dim) if joint else None
    return make_spec(settings, tokenizer, "packed", encoder, None)


def choose_monitor(settings: TrainSettings, spec: ModelSpec, source: Source) -> str:
    """The validation figure that picks the best checkpoint."""
    figures = ["accuracy"] * isinstance(source, PuzzleSource) + measures(spec)
    monitor = settings.validation.monitor or figures[0]
    require(monitor in figures, f"validation.monitor is {monitor!r}. For this run, choose from {', '.join(figures)}.")
    return monitor


def make_module(
    settings: TrainSettings,
    spec: ModelSpec,
    encoder: Encoder | None,
    run: dict[str, Any],
    module_class: type[DiffusionModule] | None = None,
) -> DiffusionModule:
    chosen = module_class or MODULES[spec.name]
    require(chosen.name == spec.name, f"{chosen.__name__} is a model={chosen.name}, but the options give {spec.name}.")
    return chosen(spec, encoder, Recipe.from_config(asdict(settings)), run)


def make_analyses(settings: TrainSettings, source: Source) -> list[Analysis]:
    """Reads their data, so that a mistake in it shows before the run starts."""
    analyses: list[Analysis] = []
    rows = settings.micro_batch_size or VALIDATION_BATCH
    for name, make in (("probe", partial(Probing, source)), ("icl", InContextLearning)):
        options = getattr(settings, name)
        try:
            analyses += [make(rows, **asdict(options))] if options.every else []
        except UserError as error:
            raise UserError(re.sub(r"\btask\.(?=\w)", f"{name}.", str(error))) from error
    return analyses


def plan_cache(
    settings: TrainSettings, data: TextDataModule, encoder: Encoder | None, device: torch.device
) -> LatentCache | None:
    """The latent cache, if this run is to use one. Says what was decided, and why."""
    wanted = settings.encoder.cache
    if encoder is None or encoder.key is None or not wanted:
        return None
    if data.train is None or settings.latent_masking == "reencode":
        cause = "A stream's latents" if data.train is None else "Under latent_masking=reencode the latents"
        require(wanted == "auto", f"{cause} cannot be cached. Use encoder.cache=auto.")
        log.info(f"{cause} cannot be cached, so they are encoded on the fly.")
        return None
    cache = LatentCache(
        cache_root(settings.cache_dir), data.train, by_blocks(encoder, settings.block_length), encodes_in_bf16(device)
    )
    size = f"{human_bytes(cache.size)} ({2 * encoder.dim} bytes a token)"
    if not cache.fits():
        log.warning(
            f"The latent cache needs {size}, and {human_bytes(cache.free_bytes())} is free, so latents are encoded "
            "on the fly. Set cache_dir to a larger disk to train faster."
        )
        return None
    if wanted == "auto" and cache.missing() and settings.max_steps * settings.batch_size < len(data.train):
        log.info("This run reads less than one epoch, so latents are encoded on the fly.")
        return None
    log.info(f"Latent cache: {size} in {cache.folder}")
    data.fill_latents = cache.fill
    return cache
