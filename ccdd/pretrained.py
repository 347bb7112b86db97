"""A trained model, loaded from its checkpoint alone."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Literal

import torch
from tqdm.auto import tqdm

from ccdd.backbones.build import build_backbone
from ccdd.checkpoint import find_checkpoint, read_checkpoint
from ccdd.devices import Precision, pick_device, uses_bf16
from ccdd.errors import UserError, require
from ccdd.sampling.canvas import Canvas
from ccdd.sampling.generate import Sample, generate, window_starts
from ccdd.sampling.rules import make_rule
from ccdd.sampling.settings import Sampler
from ccdd.spec import ModelSpec
from ccdd.validation import validated

log = logging.getLogger(__name__)
Weights = Literal["auto", "ema", "raw"]


class LanguageModel:
    """What `ccdd.load` returns. `generate` is its public method."""

    def __init__(self, path: Path, weights: Weights, device: torch.device, precision: Precision = "auto") -> None:
        require(weights in ("auto", "ema", "raw"), f"weights is {weights!r}. Use auto, ema or raw.")
        contents = read_checkpoint(path)
        require(weights != "ema" or "ema" in contents, f"{path} was trained without EMA. Use weights=raw.")
        self.path, self.device = path, device
        self.spec = ModelSpec.from_state(contents["ccdd"]["model"])
        self.config: dict[str, Any] = contents["ccdd"]["config"]
        self.valid_key: str = contents["ccdd"]["valid_key"]
        self.bf16 = uses_bf16(precision, device)
        self.step: int = contents["global_step"]
        self.weights = "ema" if weights != "raw" and "ema" in contents else "raw"
        state = contents["ema" if self.weights == "ema" else "state_dict"]
        with torch.random.fork_rng(devices=[]):  # loading a model must not move the caller's random numbers
            self.denoiser = build_backbone(self.spec.architecture)
        try:
            self.denoiser.load_state_dict({key.removeprefix("denoiser."): value for key, value in state.items()})
        except RuntimeError as error:
            detail = " ".join(str(error).split())[:400]
            raise UserError(f"The weights in {path} do not fit its architecture: {detail}") from error
        self.denoiser.to(device).eval().requires_grad_(False)
        self._warned: set[str] = set()

    def generate(
        self,
        num_samples: int = 1,
        steps: int | None = None,
        guidance: float | None = None,
        prompt: str | Sequence[str] | None = None,
        *,
        template: str | None = None,
        length: int | None = None,
        seed: int = 0,
        batch_size: int = 64,
        **options: Any,
    ) -> list[str]:
        """`num_samples` texts for each prompt, prompt included.

        `options` are the other sampler settings of `ccdd sample`. Those left out are the checkpoint's own.
        """
        sampler = self.sampler(steps=steps, guidance=guidance, **options)
        canvases = self.canvases(num_samples, prompt, template, length)
        return [sample.text for sample in self.sample(canvases, sampler, seed, batch_size)]

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.bf16)

    def warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            log.warning(message)

    def sampler(self, **options: Any) -> Sampler:
        """The checkpoint's sampler, with the options that are not None."""
        chosen = {key: value for key, value in options.items() if value is not None}
        if self.spec.process.decoding == "causal" and chosen.get("steps") != 0:
            chosen["steps"] = self.spec.seq_len  # a step for each position, whatever was asked
        sampler = validated(Sampler, {**asdict(self.spec.sampler), **chosen})
        for name, rule in (("block_size", "block"), ("remask_rate", "remask")):
            if name in chosen and sampler.reveal != rule:
                self.warn(f"{name} acts only under reveal={rule}.")
                sampler = replace(sampler, **{name: getattr(self.spec.sampler, name)})
        make_rule(sampler, self.spec.process)  # refuses a rule that this model cannot follow
        if sampler.guidance != 1 and not self.spec.is_joint:
            self.warn(f"{self.path} has no latent, so guidance changes nothing.")
        elif sampler.guidance != 1 and self.spec.never_dropped_latent:
            self.warn(f"{self.path} was trained with p_drop=0, so guidance other than 1 uses an untrained branch.")
        return sampler

    def canvases(
        self,
        num_samples: int,
        prompt: str | Sequence[str] | None = None,
        template: str | None = None,
        length: int | None = None,
    ) -> list[Canvas]:
        spec, pairs = self.spec, self.spec.layout == "pairs"
        require(num_samples >= 1, f"num_samples is {num_samples}. It must be at least 1.")
        require(length is None or length >= 1, f"length is {length}. It must be at least 1.")
        if template is not None:
            require(prompt is None and length is None, "A template fixes the text and its length. Drop the others.")
            require(spec.process.decoding != "causal", "model=ar cannot see past a gap. Give it a prompt instead.")
            kinds = [Canvas.from_template(template, spec.tokenizer, spec.seq_len)]
        else:
            prompts = [prompt or ""] if prompt is None or isinstance(prompt, str) else prompt
            require(prompts, "The list of prompts is empty. Give at least one, or none at all.")
            length = length or spec.seq_len
            kinds = [Canvas.from_prompt(text, spec.tokenizer, spec.seq_len, length, pairs) for text in prompts]
        unprepared = not pairs and spec.objective.p_prompt == 0 and spec.process.decoding != "causal"
        if unprepared and any(canvas.given for canvas in kinds):
            self.warn(f"{self.path} was trained with p_prompt=0, so it has not seen clean text beside full noise.")
        return [canvas for canvas in kinds for _ in range(num_samples)]

    def sample(
        self,
        canvases: Sequence[Canvas],
        sampler: Sampler,
        seed: int,
        batch_size: int,
        recorded: int = 0,
        progress: bool = False,
    ) -> list[Sample]:
        require(batch_size >= 1, f"batch_size is {batch_size}. It must be at least 1.")
        windows = len(window_starts(max(len(canvas.tokens) for canvas in canvases), self.spec.seq_len))
        total = -(-len(canvases) // batch_size) * windows * (sampler.steps + sampler.corrections)
        bar = tqdm(desc="Sampling", total=total, unit="step", leave=False, disable=None if progress else True)
        with bar, self.autocast():
            return list(
                generate(
                    self.denoiser, self.spec, canvases, sampler, seed, batch_size, self.device, recorded, bar.update
                )
            )


def load(
    checkpoint: str | Path, *, weights: Weights = "auto", device: str = "auto", precision: Precision = "auto"
) -> LanguageModel:
    """Load a run folder or a `.ckpt` file. `weights="auto"` takes the EMA weights if there are any."""
    return LanguageModel(find_checkpoint(checkpoint), weights, pick_device(device), precision)
