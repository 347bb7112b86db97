"""From a command's config to a run, as `ccdd train`, `prepare`, `check` and `ccdd.build` all settle it."""

import logging
from collections.abc import Collection
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.optim import Optimizer

from ccdd.callbacks.rewards import TextJudge
from ccdd.common.devices import pick_device, process_device, uses_bf16
from ccdd.common.errors import require
from ccdd.common.hub import with_data_commit
from ccdd.common.options import get
from ccdd.common.storage import cache_root
from ccdd.data.prepare import load_tokenizer
from ccdd.data.sources.build import make_source, require_unseen
from ccdd.data.sources.hub import HubSource
from ccdd.data.tokenizers.tokenizer import Tokenizer
from ccdd.encoders.base import Encoder, EncoderSetup, build_encoder, restore_encoder
from ccdd.encoders.settings import EncoderSettings
from ccdd.formats.checkpoint import lineage
from ccdd.models.model import Model
from ccdd.models.spec import ModelSpec
from ccdd.modules.base import DiffusionModule
from ccdd.modules.data import VALIDATION_BATCH, TextDataModule
from ccdd.modules.models import MODULES
from ccdd.modules.settings import Recipe
from ccdd.options.layers import Layer, Merged, Request
from ccdd.puzzles.source import PuzzleSource
from ccdd.puzzles.spelling import Spelling
from ccdd.training import assemble
from ccdd.training.disk import plan_caches
from ccdd.training.folder import RunFolder
from ccdd.training.options import (
    check_resume,
    derive,
    names_other_data,
    run_folder,
    with_new_places,
    with_parent,
    with_stored,
    without_import_paths,
)
from ccdd.training.rehearsal import VOCAB_SIZE, rehearse
from ccdd.training.settings import TrainSettings, train_settings
from ccdd.training.start import first_weights, open_parent

log = logging.getLogger(__name__)


def all_layers(request: Request, folder: RunFolder) -> tuple[Merged, Model | None]:
    """The options with those of the run that resumes, or else of the model that is fine-tuned, which is opened."""
    asked = request.merge(final=False).config
    if asked["branch"] and not folder.stored:
        folder.branch_from(str(asked["branch"]))
    if folder.stored:
        return with_stored(request, folder.stored["config"], folder.step if folder.is_new_branch else None), None
    if asked["checkpoint"] is None:
        return request.merge(), None
    parent = open_parent(asked)
    return with_parent(request, parent.config), parent


def settle(merged: Merged, holds_out: bool = True) -> TrainSettings:
    """The options with every value that follows from others. Nothing changes one afterwards.

    `holds_out` says that validation may not score the training text. `merged` keeps `sampler.reveal=auto`, so that a
    model that is tuned from this one picks its own rule.
    """
    derive(merged)
    config = merged.config
    require(
        None in (config["budget"], config["max_steps"]) or merged.layer("budget") < Layer.TYPED,
        "budget and max_steps both set the run's length. Give one of them.",
    )
    if holds_out and make_source(config["data"]).trains_on_validation:
        log.warning("data.train and data.valid are the same text, so its end is held out instead (data.holdout).")
        merged.derive("data.valid", None, "data.train")
    source = make_source(config["data"])
    config["data"] = source.settings()  # with absolute paths, so that a checkpoint finds its text from any folder
    for section in (config["encoder"], config["tokenizer"]):
        if isinstance(section["name"], str) and Path(section["name"]).expanduser().is_dir():
            section["name"] = str(Path(section["name"]).expanduser().resolve())
    given = train_settings(config)
    method = assemble.make_method(given, VOCAB_SIZE, mask_id=VOCAB_SIZE - 1)
    if config["max_steps"] is None:
        merged.derive("max_steps", max(1, round(config["budget"] / method.objective.cost(given.loops))), "budget")
    decay, room = given.optimizer.decay_steps, config["max_steps"] - given.optimizer.warmup_steps
    require(
        decay is None or decay <= room,
        f"optimizer.decay_steps is {decay}, but only {max(0, room)} steps follow the warm-up. Lower it.",
    )
    if (spelling := assemble.asked_spelling(given, source)) is not None:
        if "seq_len" in merged.typed and given.seq_len != spelling.length:
            log.warning(f"seq_len does nothing here: the rows of data.spelling=fixed have {spelling.length} tokens.")
        merged.derive("seq_len", spelling.length, "data.spelling")
    reveal = method.default_reveal if given.sampler.reveal == "auto" else given.sampler.reveal
    return train_settings(config | {"sampler": config["sampler"] | {"reveal": reveal}})


class Plan:
    """A run before any text is read. Unless it `has_folder`, nothing is resumed, and nothing written."""

    def __init__(self, request: Request, has_folder: bool = True) -> None:
        self.folder = RunFolder(run_folder(request.merge(final=False)), has_folder)
        self.merged, self.parent = all_layers(request, self.folder)  # the parent is kept until its weights are taken
        self.config, stored = self.merged.config, self.folder.stored  # the options, as the run's files record them
        with self.merged.explaining(), torch.random.fork_rng(devices=[]):
            # A Trainer of the user's own may only score, and a stored run keeps the text that it has validated on.
            self.settings = settle(self.merged, holds_out=has_folder and not get(stored, "config.data.valid"))
            rehearse(self.settings, self.merged.typed, get(stored, "config.sampler.time_grid"))
        trainer = self.settings.trainer
        self.source, self.cache = make_source(self.settings.data), cache_root(self.settings.cache_dir)
        self.device = process_device(pick_device(trainer.accelerator), trainer.devices)
        # A run that began in float32, or uncompiled, stays so under `auto`.
        self.begun = stored.get("resolved", {"bf16": True, "compile": True})
        self.bf16 = uses_bf16(trainer.precision, self.device) and (trainer.precision != "auto" or self.begun["bf16"])
        # The model that is resumed or fine-tuned, whose tokenizer and targets are kept, and a resumed run's settings.
        self.earlier = ModelSpec.from_state(stored["model"]) if stored else self.parent.spec if self.parent else None
        self.before = with_new_places(stored["config"], self.config, stored["model"]) if stored else {}
        external = self.settings.optimizer.external
        self.make_optimizer: Any = external and partial(assemble.instantiated, external, "optimizer", Optimizer)
        if self.make_optimizer:  # tried on one weight, so that a mistake shows before the run
            self.make_optimizer(iter([torch.nn.Parameter(torch.zeros(2, 2))]))
        self.check_changes()
        if self.folder.is_new_branch:
            self._check_branch()

    def _check_branch(self) -> None:
        """A branch is the run that would have had its schedule from the start."""
        settings, parent, step = self.settings, Recipe.stored(self.before), self.folder.step
        require(
            settings.max_steps > step,
            f"The branch would end at step {settings.max_steps}, but {settings.branch} is at step {step} already. "
            "Give a higher max_steps, or only optimizer.decay_steps.",
        )
        ours, theirs = (one.optimizer.rate(step - 1, one.max_steps) for one in (settings, parent))
        cause = (
            f"The parent had lowered its rate by step {step}. Branch from an earlier milestone"
            if theirs < parent.optimizer.lr
            else f"The decay would begin before step {step}. Give fewer optimizer.decay_steps, or more max_steps"
        )
        require(
            ours == theirs or settings.allow_changes,
            f"{cause}.\nallow_changes=true goes on anyway, though the rate then jumps from {theirs:.3g} to {ours:.3g}.",
        )

    def check_changes(self, other_text: Collection[str] = ()) -> list[str]:
        """Refuses settings that are not the stored run's, and returns a line for each change that is allowed."""
        branch = self.settings.branch if self.folder.is_new_branch else None
        return check_resume(self.before, self.merged, branch or str(self.folder.path), other_text, bool(branch))

    def _pinned_encoder(self) -> EncoderSettings:
        """At the run's commit of it, unless a checkpoint holds that."""
        chosen, is_stored = self.settings.encoder, self.folder.stored or (self.earlier and self.earlier.encoder)
        if is_stored or chosen.name is None or chosen.kind not in (None, "contextual"):
            return chosen
        return replace(chosen, revision=self.folder.pin("model", chosen.name, chosen.revision) or chosen.revision)

    def _tokenizer(self) -> Tokenizer:
        settings, chosen, encoder = self.settings, self.settings.tokenizer, self._pinned_encoder()
        spelling = assemble.asked_spelling(settings, self.source)
        if self.earlier is not None:
            is_fixed = isinstance(self.earlier.tokenizer, Spelling)
            require(
                is_fixed == (spelling is not None),
                "The checkpoint keeps the spelling that it was trained with. Give it puzzles with "
                f"data.spelling={'fixed' if is_fixed else 'chars'}.",
            )
            return self.earlier.tokenizer
        if spelling is not None:
            require(chosen.name is None, "data.spelling=fixed has its own tokens. Leave out tokenizer.name.")
            return spelling
        name, revision = self.tokenizer_name, chosen.revision
        if name == encoder.name and revision is None:
            revision = encoder.revision
        elif name not in ("bpe", "chars"):
            revision = self.folder.pin("model", name, revision) or revision
        return load_tokenizer(name, self.source, settings.seq_len, self.cache, chosen.vocab_size, revision)

    @property
    def tokenizer_name(self) -> str:
        return self.settings.tokenizer.name or self.source.default_tokenizer or self.settings.encoder.name or "bpe"

    def make_data(self) -> TextDataModule:
        settings, source = self.settings, self.source
        for part in source.sources:
            if isinstance(part, HubSource):
                part.commit = self.folder.pin("dataset", part.name, part.revision)
        theirs = self.parent.config if self.parent else {}
        if self.folder.is_new_branch and names_other_data(self.before, self.merged):
            theirs = with_data_commit(self.before, self.folder.commits)
        require_unseen(source, lineage(theirs, self.parent.path if self.parent else "."), self.cache)
        sizes = settings.seq_len, settings.batch_size, settings.micro_batch_size or VALIDATION_BATCH
        limit, workers = settings.validation.limit, settings.workers
        return TextDataModule(source, self._tokenizer(), *sizes, settings.seed, self.cache, limit, workers)

    def _encoder(self, data: TextDataModule) -> Encoder:
        chosen = self._pinned_encoder()
        if self.earlier is not None and self.earlier.encoder is not None:
            encoder = restore_encoder(self.earlier.encoder, data.tokenizer, chosen.name, chosen.revision)
        else:
            encoder = build_encoder(
                EncoderSetup(chosen, data.tokenizer, data.sample_batch, data.seq_len, self.cache, self.device)
            )
        require(
            self.settings.latent_masking == "zero" or encoder.reads_masks,
            "latent_masking=reencode needs an encoder that knows the mask token, such as roberta or minilm, and that "
            "encoder's tokenizer. Use latent_masking=zero.",
        )
        return encoder

    def make_module(self, data: TextDataModule, module_class: type[DiffusionModule] | None = None) -> DiffusionModule:
        """With its first weights. The data is given the cache of its latents, if the run is to use one."""
        settings, earlier, parent, self.parent = self.settings, self.earlier, self.parent, None
        encoder = self._encoder(data) if "latent" in settings.needs else None
        spec = assemble.make_spec(settings, data.tokenizer, data.source.layout, encoder, earlier)
        if spec.never_dropped_latent and "ppl_bound" in spec.method.figures:
            log.warning("With p_drop=0 no sequence trains without its latent, so ppl_bound and guidance will be poor.")
        own = ["accuracy"] * isinstance(self.source, PuzzleSource) + ["merit"] * bool(settings.reward)
        figures = [*own, *spec.method.figures]
        self.monitor = settings.validation.monitor or next(iter(figures), None)  # which picks the best checkpoint
        require(
            self.monitor in (None, *figures),
            f"validation.monitor is {self.monitor!r}. For this run, choose from {', '.join(figures)}.",
        )
        run = {"config": without_import_paths(self.config), "data_key": data.key, "valid_key": data.valid.key}
        run |= {"commits": self.folder.commits} if self.folder.commits else {}
        module = (module_class or MODULES.get(spec.name, DiffusionModule))(spec, encoder, settings, run)
        module.make_optimizer, module.began_uncompiled = self.make_optimizer, not self.begun["compile"]
        first_weights(module, data, earlier, parent, self.device)
        if module.rewards is not None:
            module.rewards.begin(module.denoiser)
            functions = {name: weight for name, weight in settings.rewards.weighted.items() if name != "critic"}
            module.rewards.judge = TextJudge(functions, module, data) if functions else None
        self.latent_caches = plan_caches(settings, data, module, self.device, self.folder.path)
        return module
