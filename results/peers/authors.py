"""Times the CCDD authors' code. It runs inside their checkout, so `ccdd` here is their package and not ours."""

from importlib import import_module
from typing import Any

import torch
from omegaconf import OmegaConf

from results.peers.timing import Job

CONFIG = "configs/lm1b-ccdd-small-mdit-qwen3-vp-pr_1.yaml"


class Vocabulary:
    """All that their code asks of a tokenizer, when it is given ids."""

    def __init__(self, size: int) -> None:
        self.size, self.mask_token_id, self.pad_token_id = size, size - 1, 0

    def __len__(self) -> int:
        return self.size


def configured(job: Job) -> Any:
    """Their LM1B config at the job's size. Dropout is off, as on our side."""
    parts = {"model": "configs/model/small.yaml", "optimizer": "configs/optimizer/adam.yaml"}
    shape = {"hidden_size": job.width, "n_blocks": job.depth, "n_heads": job.heads, "max_seq_len": job.length}
    groups = {name: OmegaConf.load(file) for name, file in parts.items()}
    return OmegaConf.merge(groups, OmegaConf.load(CONFIG), {"model": shape | {"dropout": 0.0}})


def train(job: Job, config: Any, model: Any, vocabulary: Vocabulary, schedule: Any) -> None:
    """Their `get_loss` never returns the joint loss, so it is built directly."""
    loss = import_module("ccdd.loss").CoevolutionaryGiddLoss(config, vocabulary, schedule)
    trainer = import_module("ccdd.trainer").get_trainer(config, model, vocabulary, schedule, loss, job.dtype)
    compiled, chosen = torch.compile(trainer, disable=not job.compile), config.optimizer
    options = {"betas": tuple(chosen.betas), "eps": chosen.eps, "weight_decay": chosen.weight_decay}
    optimizer = torch.optim.AdamW(trainer.parameters(), chosen.lr, **options)

    def step() -> None:
        compiled(job.random_batch())[0].backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), chosen.grad_clip_norm)
        optimizer.step()
        optimizer.zero_grad()

    job.time(step)


def sample(job: Job, config: Any, model: Any, vocabulary: Vocabulary, schedule: Any) -> None:
    """`disc_type=mdlm` does the least work. Three steps compile the graphs of the first, a middle and the last."""
    sampler = import_module("ccdd.sampling").get_sampler(config, model.eval(), vocabulary, schedule, job.compile)
    options = {"decode": False, "show_progress": False, "dtype": job.dtype, "disc_type": "mdlm", "w": job.guidance}
    with torch.autocast("cpu", torch.bfloat16, enabled=job.bf16):
        job.time(
            lambda: sampler.generate(job.batch, job.steps, **options), lambda: sampler.generate(job.batch, 3, **options)
        )


def main() -> None:
    job = Job.given()
    torch.set_float32_matmul_precision("high")  # as their scripts do
    config, vocabulary = configured(job), Vocabulary(job.vocab_size)
    model = import_module("ccdd.modeling").get_model(config, vocabulary, dtype=job.dtype)
    lookup = torch.nn.Embedding(job.vocab_size, config.model.latent_dim, dtype=job.dtype)
    schedule = import_module("ccdd.diffusion_process").get_noise_schedule(config, vocabulary, lookup)
    (train if job.work == "train" else sample)(job, config, model, vocabulary, schedule)


if __name__ == "__main__":
    main()
