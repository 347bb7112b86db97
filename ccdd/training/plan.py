"""From a command's config to a run, as `ccdd train`, `prepare`, `check` and `ccdd.build` all settle it."""

import logging
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from ccdd.backbones.latent_evidence import EvidenceHead
from ccdd.callbacks.rewards import start_rewards
from ccdd.common.devices import pick_device, process_device, uses_bf16
from ccdd.common.errors import require
from ccdd.common.hub import with_data_commit
from ccdd.common.nested import get
from ccdd.common.storage import cache_root
from ccdd.data.prepare import load_tokenizer
from ccdd.data.sources.build import make_source, require_unseen
from ccdd.data.sources.hub import HubSource
from ccdd.data.tokenizers.tokenizer import Tokenizer
from ccdd.encoders.base import Encoder, EncoderSetup, build_encoder, restore_encoder
from ccdd.encoders.settings import EncoderSettings
from ccdd.formats.checkpoint import lineage, locate
from ccdd.formats.loading import OPENERS, open_model
from ccdd.formats.outside import open_as_base
from ccdd.methods.build import method_class
from ccdd.models.location import Loading
from ccdd.models.model import Model
from ccdd.models.spec import ModelSpec
from ccdd.modules.base import DiffusionModule
from ccdd.modules.data import VALIDATION_BATCH, TextDataModule
from ccdd.modules.models import MODULES
from ccdd.modules.settings import Recipe
from ccdd.options.layers import Merged, Request
from ccdd.puzzles.source import PuzzleSource
from ccdd.puzzles.spelling import Spelling
from ccdd.training import assemble
from ccdd.training.changes import check_resume, names_other_data, with_new_places, without_import_paths
from ccdd.training.disk import plan_caches
from ccdd.training.folder import RunFolder
from ccdd.training.options import derive, run_folder, with_parent, with_stored
from ccdd.training.rehearsal import rehearse
from ccdd.training.settings import TrainSettings, train_settings
from ccdd.training.start import calibrate_jumps, start_at_unigram, start_from, starting_config

log = logging.getLogger(__name__)


@dataclass
class Plan:
    """A run before any text is read."""

    merged: Merged  # the options as the run's files record them
    settings: TrainSettings
    folder: RunFolder
    parent: Model | None  # the model that is fine-tuned, until its weights are taken

    def __post_init__(self) -> None:
        trainer, stored = self.settings.trainer, self.folder.stored
        self.source, self.cache = make_source(self.settings.data), cache_root(self.settings.cache_dir)
        self.device = process_device(pick_device(trainer.accelerator), trainer.devices)
        # A run that began in float32, or uncompiled, stays so under `auto`.
        self.begun = stored.get("resolved", {"bf16": True, "compile": True})
        self.bf16 = uses_bf16(trainer.precision, self.device) and (trainer.precision != "auto" or self.begun["bf16"])
        # The model that is resumed or fine-tuned, whose tokenizer and targets are kept, and a resumed run's settings.
        self.earlier = ModelSpec.from_state(stored["model"]) if stored else self.parent.spec if self.parent else None
        self.before = with_new_places(stored["config"], self.merged.config, stored["model"]) if stored else {}
        self.make_optimizer = assemble.optimizer_maker(self.settings.optimizer.external)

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
        require_unseen(source, lineage(theirs), self.cache)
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

    def monitor(self, spec: ModelSpec) -> str | None:
        """The validation figure that picks the best checkpoint."""
        own = ["accuracy"] * isinstance(self.source, PuzzleSource) + ["merit"] * bool(self.settings.reward)
        figures = [*own, *spec.method.figures]
        monitor = self.settings.validation.monitor or next(iter(figures), None)
        require(
            monitor in (None, *figures),
            f"validation.monitor is {monitor!r}. For this run, choose from {', '.join(figures)}.",
        )
        return monitor

    def make_module(self, data: TextDataModule, module_class: type[DiffusionModule] | None = None) -> DiffusionModule:
        """With its first weights. The data is given the cache of its latents, if the run is to use one."""
        settings, earlier, parent, self.parent = self.settings, self.earlier, self.parent, None
        encoder = self._encoder(data) if "latent" in settings.needs else None
        spec = assemble.make_spec(settings, data.tokenizer, data.source.layout, encoder, earlier)
        if spec.never_dropped_latent and "ppl_bound" in spec.method.figures:
            log.warning(
                "With p_drop=0 the model never trains without its latent, so ppl_bound and guidance will be poor."
            )
        self.monitor(spec)
        run = {"config": without_import_paths(self.merged.config), "data_key": data.key, "valid_key": data.valid.key}
        run |= {"commits": self.folder.commits} if self.folder.commits else {}
        chosen = module_class or MODULES.get(spec.name, DiffusionModule)
        require(
            chosen.name in (None, spec.name),
            f"{chosen.__name__} is a model={chosen.name}, but the options give {spec.name}.",
        )
        module = chosen(spec, encoder, settings, run)
        module.make_optimizer, module.began_uncompiled = self.make_optimizer, not self.begun["compile"]
        if parent is not None:
            start_from(module, parent, str(settings.checkpoint))
        elif earlier is None and spec.architecture.modern:
            start_at_unigram(module.denoiser, data)
        unread = earlier is None or not earlier.architecture.jumps
        if isinstance(head := module.denoiser.head, EvidenceHead) and encoder is not None and unread:
            calibrate_jumps(head, data, encoder, self.device)
        start_rewards(module, data)
        self.latent_caches = plan_caches(settings, data, module, self.device, self.folder.path)
        return module


def _open_parent(asked: dict[str, Any]) -> Model:
    """The model to fine-tune."""
    location = locate(str(asked["checkpoint"]))
    if location.kind not in OPENERS:
        parent = open_as_base(location, causal="causal" in method_class(asked["model"]["name"]).needs)
        parent.config = starting_config(parent.spec.architecture, asked["model"]["name"], asked["lora"]["rank"])
        return parent
    parent = open_model(location, Loading(torch.device("cpu"), precision="bf16-mixed"))  # a base stays as stored
    require(not parent.spec.is_outside, f"{location.name} can be sampled and evaluated here, but not trained.")
    return parent


def all_layers(request: Request, folder: RunFolder) -> tuple[Merged, Model | None]:
    """The options with those of the run that resumes, or else of the model that is fine-tuned, which is opened."""
    asked = request.merge(final=False).config
    if asked["branch"] and not folder.stored:
        folder.branch_from(str(asked["branch"]))
    if folder.stored:
        return with_stored(request, folder.stored["config"], folder.step if folder.is_new_branch else None), None
    if asked["checkpoint"] is None:
        return request.merge(), None
    parent = _open_parent(asked)
    return with_parent(request, parent.config), parent


def _check_branch(settings: TrainSettings, parent: Recipe, step: int) -> None:
    """A branch is the run that would have had its schedule from the start."""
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


def plan_run(request: Request, open_folder: Callable[[Path], RunFolder] | None = RunFolder) -> Plan:
    """Without `open_folder` the run has none: nothing is resumed, and nothing written."""
    path = run_folder(request.merge(final=False))
    require(path.is_dir() or not path.exists(), f"output_dir={path} is a file. Give a folder.")
    folder = open_folder(path) if open_folder else RunFolder(path, is_used=False)
    merged, parent = all_layers(request, folder)
    with merged.explaining():
        # A Trainer of the user's own may only score, and a stored run goes on with the text that it has validated on.
        derive(merged, complete=True, holds_out=folder.is_used and not get(folder.stored, "config.data.valid"))
        settings = train_settings(merged.config)
        rehearse(settings, merged.typed, get(folder.stored, "config.sampler.time_grid"))
    plan = Plan(merged, settings, folder, parent)
    plan.check_changes()
    if folder.is_new_branch:
        _check_branch(settings, Recipe.stored(plan.before), folder.step)
    return plan
