"""`task=speed`: tokens a second and memory, in training and in sampling, beside a dense baseline."""

import gc
import logging
import statistics
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, cast

import torch

from ccdd.backbones.kernels import fast_float32
from ccdd.common.devices import device_name, matmul_rate, peak_memory, seconds_for, uses_bf16
from ccdd.common.errors import require
from ccdd.common.options import validated
from ccdd.common.registry import register
from ccdd.common.storage import human_bytes
from ccdd.diffusion.denoiser import Denoiser
from ccdd.diffusion.noise import Noise
from ccdd.diffusion.settings import RewardOptions
from ccdd.evaluation.job import Job, Run
from ccdd.evaluation.settings import SpeedSettings
from ccdd.evaluation.tables import print_table
from ccdd.models.model import Model
from ccdd.models.spec import ModelSpec
from ccdd.modules.optimizing import build_optimizer, clip_gradients
from ccdd.modules.settings import Kernels, OptimizerSettings, Recipe
from ccdd.modules.trial import Dense, Trial
from ccdd.sampling.settings import Sampler
from ccdd.sampling.state import Template

log = logging.getLogger(__name__)
# By device: tokens in a training step and in a batch of samples, and training steps in one timing.
TRAIN_TOKENS, SAMPLE_TOKENS, STEPS = {"cpu": 1024, "cuda": 16_384}, {"cpu": 512, "cuda": 4096}, {"cpu": 1, "cuda": 10}
LONG_RUN = 1_000_000  # steps, for which `compile=auto` decides


def training_step(trial: Trial, dense: bool = False) -> Callable[[], int]:
    """Noise, both passes, clipping and AdamW. It returns its arithmetic. The baseline is neither compiled nor fused."""
    module = trial.module
    if dense:
        module.denoiser = Dense(trial.network)  # type: ignore[assignment]
        optimizer: Any = torch.optim.AdamW(module.parameters())
    else:
        optimizer = build_optimizer(module.recipe.optimizer, trial.network, trial.bf16, module.parameters())
        module.choose_kernels(module.device, trial.bf16, LONG_RUN)

    def step() -> int:
        with fast_float32(module.device, module.spec.architecture.width):
            trial.run()
        clip_gradients(optimizer, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return trial.flops(trial.network, module.recipe.batch_size * module.spec.seq_len)

    return step


class _Bench:
    """One model, with random weights and tokens, which take as long as any others."""

    def __init__(self, job: Job, settings: SpeedSettings, spec: ModelSpec, config: dict[str, Any]) -> None:
        self.job, self.settings, self.spec, self.device = job, settings, spec, job.device
        self.bf16 = uses_bf16(job.loading.precision, job.device)
        rewards = validated(RewardOptions, RewardOptions.gather(config))
        group = rewards.group if rewards.names else 1
        self.recipe = Recipe(
            batch_size=settings.train_batch or max(1, TRAIN_TOKENS[self.device.type] // spec.seq_len // group) * group,
            optimizer=OptimizerSettings(name="adamw", lr=3e-4),
            rewards=rewards,
            trainer=Kernels(compile=settings.compile, experts=settings.experts),
        )
        self.sample_rows = settings.sample_batch or max(1, SAMPLE_TOKENS[self.device.type] // spec.seq_len)

    def _timed(self, work: Callable[[], object]) -> tuple[float, int | None]:
        """The median after a first run, which compiles and allocates, and the peak memory of them all."""
        peak_memory(self.device)
        times = [seconds_for(work, self.device, 1) for _ in range(1 + self.settings.repeats)]
        return statistics.median(times[1:]), peak_memory(self.device)

    def train(self, dense: bool) -> Run:
        trial, steps = Trial(self.spec, self.recipe, self.device, self.bf16), STEPS[self.device.type]
        step, flops = training_step(trial, dense), list[int]()
        seconds, memory = self._timed(lambda: flops.extend(step() for _ in range(steps)))
        tokens = self.recipe.batch_size * self.spec.seq_len
        found = {"tokens_per_s": steps * tokens / seconds, "peak_bytes": memory, "compiled": trial.module.compiled}
        return found | {"flops_per_s": steps * statistics.mean(flops[steps:]) / seconds}

    def _sampling(self, dense: bool) -> tuple[Model, Sampler]:
        backbone = Trial(self.spec, self.recipe, self.device, self.bf16).network.eval().requires_grad_(False)
        if self.job.loading.compile and not dense:
            for block in backbone.blocks:
                block.compile()
        model = Model("it", cast(Denoiser, Dense(backbone)) if dense else backbone, self.spec, self.device, self.bf16)
        options = self.settings.sampler | ({} if self.spec.is_joint else {"guidance": None})
        return model, model.sampler(**options)

    def sample(self, dense: bool) -> Run:
        model, sampler = self._sampling(dense)
        canvases = model.canvases(self.sample_rows)
        passes: list[int] = []

        def work() -> None:
            passes[:] = [sample.nfe for sample in model.sample(canvases, sampler, self.job.seed, self.sample_rows)]

        seconds, memory = self._timed(work)
        written = sum(canvas.tokens.count(self.spec.tokenizer.mask_id) for canvas in canvases)
        return {"tokens_per_s": written / seconds, "peak_bytes": memory, "passes": statistics.mean(passes)}

    def cache(self) -> Run:
        """A block model's window with its cache, and with the earlier blocks computed again in each pass."""
        (model, sampler), spec = self._sampling(dense=False), self.spec
        template = torch.full((self.sample_rows, spec.seq_len), spec.tokenizer.mask_id, device=self.device)
        noise = Noise(torch.arange(self.sample_rows, device=self.device), ("speed", self.job.seed))
        asked = Template(template, spec.tokenizer.mask_id, sampler, model.denoiser.latent_dim)

        def rate(cached: bool) -> float:
            def work() -> None:
                with model.inference():
                    deque(spec.method.sample(model.denoiser, replace(asked, cached=cached), noise), 0)

            return template.numel() / self._timed(work)[0]

        cached, uncached = rate(cached=True), rate(cached=False)
        return {"cached_tokens_per_s": cached, "uncached_tokens_per_s": uncached, "cache_speedup": cached / uncached}

    def run(self, peak: float) -> Run:
        run: Run = {"seq_len": self.spec.seq_len, "vocab_size": self.spec.tokenizer.vocab_size}
        run |= {"train_batch": self.recipe.batch_size, "sample_batch": self.sample_rows, "matmul_flops_per_s": peak}
        run["encoder_timed"] = False
        for name, measure in (("sample", self.sample), ("train", self.train)):
            run[f"{name}_speedup"] = None
            has_baseline = name == "sample" or not (self.spec.architecture.jumps or self.recipe.rewards.names)
            for dense in (False, True)[: 1 + (self.settings.baseline and has_baseline)]:
                gc.collect()
                try:
                    found = measure(dense)
                except torch.OutOfMemoryError:
                    require(dense, f"The device ran out of memory. Set a lower task.{name}_batch.")
                    log.warning(f"The dense baseline ran out of memory. A lower task.{name}_batch would let it run.")
                    continue
                run |= {f"{'dense_' * dense}{name}_{key}": value for key, value in found.items()}
                if dense:
                    run[f"{name}_speedup"] = run[f"{name}_tokens_per_s"] / found["tokens_per_s"]
        if self.spec.method.block_length:
            run |= {"block_length": self.spec.method.block_length} | self.cache()
        torch.compiler.reset()  # each model compiles the same code anew, which would reach the limit on recompiling
        return run | {"matmul_share": run["train_flops_per_s"] / peak}


def _subjects(job: Job, settings: SpeedSettings) -> Iterator[tuple[Run, ModelSpec, dict[str, Any]]]:
    """Each model's entry in the results, and the settings that it was trained with."""
    yield from (({"checkpoint": name, "model": spec.name}, spec, {}) for name, spec in settings.specs)
    for model, entry in job.models():
        require(
            not model.spec.is_outside,
            f"{model.path} is an outside model, and task=speed times those that train here. "
            "Tune it for a step with max_steps=1, and time that run.",
        )
        spec, config = model.spec, model.config
        if spec.encoder is not None and spec.encoder["name"] is not None:
            log.info(f"{model.path} is timed without its encoder, as it trains from the latent cache.")
        vars(model).clear()  # its weights would count in the peak memory
        yield entry, spec, config


def _cells(run: Run, name: str) -> list[str]:
    """The columns that the tables of training and sampling share."""
    memory = [human_bytes(size) if (size := run.get(f"{side}{name}_peak_bytes")) else "-" for side in ("", "dense_")]
    batch, speedup = f"{run[f'{name}_batch']} × {run['seq_len']}", run[f"{name}_speedup"]
    return [
        run["checkpoint"],
        batch,
        f"{run[f'{name}_tokens_per_s']:,.0f}",
        f"{speedup:.2f}×" if speedup else "-",
        *memory,
    ]


@register("task", "speed")
def evaluate(job: Job, settings: SpeedSettings) -> list[Run]:
    bf16 = uses_bf16(job.loading.precision, job.device)
    with fast_float32(job.device, 2048):
        peak, runs = matmul_rate(job.device, torch.bfloat16 if bf16 else torch.float32, cpu_size=2048), []
    for entry, spec, config in _subjects(job, settings):
        log.info(f"Timing {entry['checkpoint']}")
        runs.append(entry | _Bench(job, settings, spec, config).run(peak))
    header = ["model", "batch", "tokens/s", "over dense", "peak memory", "dense's"]
    where = f"on {device_name(job.device)} in {'bf16' if bf16 else 'float32'}"
    rows = [[*_cells(run, "train"), f"{run['matmul_share']:.0%}"] for run in runs]
    print_table(f"Training {where}", [*header, f"of {peak / 1e12:.3g} TFLOPS"], rows)
    rows = [[*_cells(run, "sample"), f"{run['sample_passes']:.1f}"] for run in runs]
    print_table(f"Sampling {where}", [*header, "passes"], rows)
    line = "{block_length} {cached_tokens_per_s:,.0f} {uncached_tokens_per_s:,.0f} {cache_speedup:.1f}×"
    if rows := [[*_cells(run, "sample")[:2], *line.format(**run).split()] for run in runs if "block_length" in run]:
        print_table(f"Block sampling {where}", [*header[:2], "block", "tokens/s", "uncached", "over uncached"], rows)
    return runs
