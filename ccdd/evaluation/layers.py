"""`task=layers`: held-out token loss against latent loss, for runs whose targets come from different encoder layers."""

from typing import cast

import torch
from torch import Tensor

from ccdd.common.devices import shared_out
from ccdd.common.errors import UserError
from ccdd.common.registry import register
from ccdd.data.loaders import EvaluationBatches
from ccdd.data.store import Batch
from ccdd.diffusion.denoiser import Trainable
from ccdd.diffusion.noise import Noise
from ccdd.encoders.base import restore_encoder
from ccdd.evaluation.job import Job, Run
from ccdd.evaluation.plots import panels, plain, save
from ccdd.evaluation.settings import LayersSettings
from ccdd.evaluation.tables import show
from ccdd.methods.build import build_method
from ccdd.methods.objective import Objective
from ccdd.models.likelihood import clean_batch
from ccdd.models.model import Model

# One loss for all, whatever each run was trained with.
UNWEIGHTED = Objective(token_weight="constant", latent_weight="constant", p_r="uniform", p_drop=0.0, p_prompt=0.0)


@torch.no_grad()
def _measure(job: Job, model: Model, limit: int | None) -> Run:
    spec = model.spec
    if spec.encoder is None:
        raise UserError(f"{model.path} is {spec.name}, which has no latent targets. task=layers compares joint models.")
    encoder, (_, split) = restore_encoder(spec.encoder, spec.tokenizer, job.encoder_name), job.held_out(model)
    encoder.to(job.device)
    method = build_method(
        spec.name, spec.method.tokens, spec.method.schedule, UNWEIGHTED, block_length=spec.method.block_length
    )
    batches = EvaluationBatches(split, job.batch_size, limit, seed=job.seed)

    def sums(batch: Batch) -> Tensor:
        batch = batch.to(job.device)
        with model.autocast():
            clean, noise = clean_batch(batch, spec, encoder), Noise(batch.index, ("layers", job.seed))
            losses = method.loss(cast(Trainable, model.denoiser), clean._replace(step_rows=len(batches.rows)), noise)
        tokens, latents = (float(losses.terms[name].value) for name in ("token_loss", "latent_loss"))
        return torch.tensor([tokens, losses.head_rows, latents, int(batch.real.sum())])

    totals = torch.stack(shared_out(sums, batches)).double().sum(0)
    return {
        "layer": spec.encoder.get("layer"),
        "token_loss": float(totals[0] / totals[1]),
        "latent_loss": float(totals[2] / totals[3]) / spec.method.schedule.latent_scale**2,
        "data": split.info,
    }


@register("task", "layers")
def evaluate(job: Job, settings: LayersSettings) -> list[Run]:
    runs = job.labelled([entry | _measure(job, model, settings.limit) for model, entry in job.models()])
    figure, (panel,) = panels(1)
    for run in runs:
        point = (run["latent_loss"], run["token_loss"])
        panel.scatter(*point, label=plain(run["label"]))
        targets = "lookup" if run["layer"] is None else f"layer {run['layer']}"
        panel.annotate(targets, point, xytext=(6, 4), textcoords="offset points")
    panel.margins(0.2)
    panel.set(xlabel="latent loss (squared error a dimension)", ylabel="token loss (nats a masked token)")
    save(figure, job.new_file("layers.png"))
    columns = ("checkpoint", "layer", "token_loss:.4f", "latent_loss:.4f")
    show("Held-out losses, averaged over noise levels", runs, *columns)
    return runs
