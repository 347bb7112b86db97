"""Times our side of each comparison."""

from pathlib import Path

import torch

import ccdd
from ccdd.backbones import kernels
from ccdd.commands.main import keep_freed_memory
from ccdd.diffusion.settings import RewardOptions
from ccdd.models.huggingface import network
from ccdd.models.model import Model
from ccdd.models.spec import ModelSpec
from results.peers.timing import Job

CPU = torch.device("cpu")


def untrained(job: Job) -> ModelSpec:
    from ccdd.commands.config import read_request
    from ccdd.training.assemble import untrained_spec
    from ccdd.training.plan import settle

    size = [f"size.{name}={getattr(job, name)}" for name in ("width", "depth", "heads")]
    options = [f"model={job.model}", "size=small", *size, f"seq_len={job.length}", "p_prompt=0"]
    return untrained_spec(settle(read_request("train", options).merge()), job.vocab_size)


def train(job: Job) -> None:
    """The step that `task=speed` times."""
    from ccdd.evaluation.speed import training_step
    from ccdd.modules.settings import Kernels, OptimizerSettings, Recipe
    from ccdd.modules.trial import Trial

    keep_freed_memory()
    optimizer, kernels = OptimizerSettings(name="adamw", lr=3e-4), Kernels(compile=job.compile)
    recipe = Recipe(batch_size=job.batch, optimizer=optimizer, rewards=RewardOptions([]), trainer=kernels)
    job.time(training_step(Trial(untrained(job), recipe, CPU, job.bf16)))


def export(job: Job) -> None:
    from ccdd.formats.export import write_export
    from ccdd.models.networks import build_network

    spec = untrained(job)
    write_export(Model(job.model, build_network(spec.architecture), spec), Path(job.folder))


def sample(job: Job) -> None:
    """From the export, with the default options, so it is not compiled."""
    model = ccdd.load(job.folder, device="cpu", precision=job.precision)
    job.time(lambda: model.generate(job.batch, job.steps, job.guidance, reveal="ancestral"))


def generate(job: Job) -> None:
    """dllm's default sampler: greedy, and the surest tokens first."""
    model = ccdd.load(job.model, device="cpu", precision=job.precision)
    options = {"prompt": job.prompt, "new_tokens": job.length, "reveal": "confidence", "temperature": 0.0}
    job.time(lambda: model.generate(job.batch, job.steps, **options), lambda: model.generate(job.batch, 1, **options))


if __name__ == "__main__":
    job = Job.given()
    if job.mkl:
        kernels.IS_AMD = network.IS_AMD = False
    {"train": train, "export": export, "sample": sample, "generate": generate}[job.work](job)
